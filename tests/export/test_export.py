"""ONNX graphs against torch and autograd, and engines, which TensorRT-RTX builds with no GPU."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from dbrefocus import FlowOptions, InputError, Plan
from dbrefocus.engine.sequences import phased_array, with_sequence
from dbrefocus.export import tensorrt
from dbrefocus.export.spec import get_cache_directory
from dbrefocus.network import backends
from dbrefocus.network.architecture import Architecture
from dbrefocus.network.unet import UNet
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.files import write_zea
from tests.support import (
    DEVICE,
    REPOSITORY_ROOT,
    compute_error_db,
    make_gaussian_noise,
    requires_gpu,
)

onnx = pytest.importorskip("onnx")
CPU = torch.device("cpu")
ACQUISITION = with_sequence(
    replace(phased_array(80, 24), start_times_s=np.full(80, 32e-6)), "random", 16
)
FRAME = add_noise(simulate(scenes.heart(205, depth_m=0.036, n_scatterers=1500), ACQUISITION))


def make_miniature_network(seed=0):
    """Return a miniature of the paper's network, with every weight nonzero."""
    architecture = Architecture(
        inputs=2,
        outputs=2,
        stem=(1, 1, 2),
        kernel=(3, 3, 3),
        halvings=(1, 1, 0),
        widths=(8, 8),
        blocks=(1, 1),
        attention_from=1,
        attention_axes=(0, 2),
        heads=2,
        embedding=8,
        gated=False,
    )
    network = UNet.create_untrained(architecture, seed).requires_grad_(False)
    for index, weight in enumerate(network.parameters()):
        weight += 0.05 * make_gaussian_noise(*weight.shape, seed=index, dtype=torch.float32)
    return network


def sample_posterior(sampler, device="cpu", **options):
    plan = Plan(ACQUISITION, "flow", device=device, flow=FlowOptions(sampler, 4, **options))
    return plan(FRAME, 1)


@pytest.mark.parametrize("sampler", ["flower", "dps"])
def test_onnx_runtime_sampling_matches_torch(sampler):
    actual = sample_posterior(sampler, network="onnxruntime")
    expected = sample_posterior(sampler)
    assert (actual.backend, expected.backend) == ("cpu+onnxruntime", "cpu")
    assert compute_error_db(actual.mean, expected.mean) < -90
    if sampler == "dps":  # the gradient must affect the result
        assert compute_error_db(sample_posterior(sampler, zeta=0).mean, expected.mean) > -40


@pytest.mark.parametrize(("precision", "limit_db"), [("fp16", -45), ("bf16", -28)])
def test_half_precision_sampling_matches_fp32(precision, limit_db):
    actual = sample_posterior("flower", DEVICE, precision=precision)
    expected = sample_posterior("flower", DEVICE)
    assert -100 < compute_error_db(actual.mean, expected.mean) < limit_db


@pytest.mark.parametrize("is_gradient", [False, True])
@pytest.mark.parametrize(("precision", "limit_db"), [("fp32", -100), ("fp16", -45), ("bf16", -28)])
def test_exported_graph_matches_torch_and_builds_engine(precision, limit_db, is_gradient):
    network = make_miniature_network()
    spec = backends.build_graph_spec(network, (2, 2, 3, 5, 7), precision, is_gradient)
    path = backends.export_onnx_file(network, spec)
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    dtype_name = {"fp32": "FLOAT", "fp16": "FLOAT16", "bf16": "BFLOAT16"}[precision]
    kernel_dtypes = {
        tensor.data_type
        for tensor in model.graph.initializer
        if len(tensor.dims) == 5 and tensor.dims[2] == 3
    }
    assert kernel_dtypes == {getattr(onnx.TensorProto, dtype_name)}
    assert str(REPOSITORY_ROOT).encode() not in path.read_bytes()

    def run_reference_evaluator(*inputs):
        from onnx.reference import ReferenceEvaluator

        arrays = dict(zip(spec.input_shapes, (tensor.numpy() for tensor in inputs), strict=True))
        return torch.from_numpy(ReferenceEvaluator(model).run(None, arrays)[0])

    runtime = backends.import_backend("onnxruntime")
    graph = (
        run_reference_evaluator
        if precision == "bf16"
        else backends.load_graph(network, spec, runtime, CPU)
    )
    actual, expected = backends.evaluate_graph_and_reference(graph, network, spec, CPU)
    assert compute_error_db(actual, expected) < limit_db
    trt = pytest.importorskip("tensorrt_rtx")
    engine_path = backends.export_engine_file(network, spec, trt, CPU)
    assert engine_path.stat().st_size > path.stat().st_size / 10


def test_tensorrt_rejects_unsupported_operator(tmp_path):
    trt = pytest.importorskip("tensorrt_rtx")
    helper = onnx.helper
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [2, 2])]
    outputs = [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [])]
    graph = helper.make_graph(
        [helper.make_node("Det", ["x"], ["y"])], "determinant", inputs, outputs
    )
    onnx.save(helper.make_model(graph), tmp_path / "det.onnx")
    with pytest.raises(InputError, match="cannot read"):
        tensorrt.build_engine(trt, tmp_path / "det.onnx")


def test_cache_distinguishes_keys_and_discards_failed_files():
    spec = backends.build_graph_spec(make_miniature_network(), (1, 2, 4, 4, 4), "fp32", False)
    written = []

    def write_file(path):
        written.append(path.write_text("whole"))

    variants = (
        backends.build_graph_spec(make_miniature_network(1), spec.shape, "fp32", False),
        replace(spec, shape=(2, 2, 4, 4, 4)),
        replace(spec, precision="fp16"),
        replace(spec, is_gradient=True),
    )
    paths = {
        variant.get_or_create_cache_file(".engine", write_file, "11.4", "H100")
        for variant in (spec, spec, *variants)
    }
    paths |= {
        spec.get_or_create_cache_file(".engine", write_file, *key_parts)
        for key_parts in (("11.5", "H100"), ("11.4", "A100"))
    }
    assert len(paths) == len(written) == 7

    def write_invalid_file(path):
        write_file(path)
        backends.check_graph(make_miniature_network(1), make_miniature_network(), spec, CPU)

    for _ in range(2):
        with pytest.raises(InputError, match="differs from torch"):
            spec.get_or_create_cache_file(".engine", write_invalid_file)


def test_cache_directory_prefers_environment_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("DBREFOCUS_CACHE", str(tmp_path))
    monkeypatch.setitem(sys.modules, "platformdirs", None)  # importing it would now fail
    assert get_cache_directory() == tmp_path


def test_cache_directory_defaults_to_user_cache(monkeypatch):
    from platformdirs import user_cache_path

    monkeypatch.delenv("DBREFOCUS_CACHE", raising=False)
    assert get_cache_directory() == user_cache_path("dbrefocus", appauthor=False)


def test_export_command_writes_graphs_and_engines_for_recording(run_cli, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    source = write_zea(tmp_path / "in.hdf5", ACQUISITION, [FRAME])
    output_directory = tmp_path / "out"
    arguments = (
        "export",
        "flow",
        "-o",
        output_directory,
        "--like",
        source,
        "--engine",
        "tensorrt-rtx",
    )
    assert run_cli(*arguments) == 0
    names = "gradient.engine gradient.onnx network.engine network.onnx"
    assert sorted(path.name for path in output_directory.iterdir()) == names.split()
    (entry,) = onnx.load(output_directory / "gradient.onnx").metadata_props
    metadata = json.loads(entry.value)
    assert metadata["format_version"] == 1
    assert metadata["shape"] == [1, 51, 1, 24, 80]
    assert "--force" in run_cli(*arguments)


def test_export_command_accepts_joined_prior(run_cli, tmp_path):
    assert run_cli("export", "joined", "-o", tmp_path, "--shape", "1,9,11", "--no-gradient") == 0
    (output,) = onnx.load(tmp_path / "network.onnx").graph.output
    assert [axis.dim_value for axis in output.type.tensor_type.shape.dim] == [1, 1, 1, 9, 11]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.safetensors"], "no such file"),
        (["flow", "--precision", "int4"], "unknown precision"),
        (["flow", "--shape", "4,4"], "three positive sizes"),
        (["flow", "--engine", "tensorrt"], "--device cuda"),
    ],
)
def test_export_command_rejects_invalid_arguments_without_writing(
    run_cli, tmp_path, arguments, message
):
    assert message in run_cli("export", *arguments, "-o", tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": "tensorrt"}, "does not run on cpu"),
        ({"network": "onnxruntime", "precision": "bf16"}, "no bf16"),
    ],
)
def test_unsupported_backend_raises_without_fallback(options, message):
    with pytest.raises(InputError, match=message):
        sample_posterior("flower", **options)


@requires_gpu
@pytest.mark.parametrize("sampler", ["flower", "dps"])
@pytest.mark.parametrize("network", ["tensorrt", "tensorrt-rtx"])
def test_tensorrt_matches_torch_inside_cuda_graph(network, sampler):
    pytest.importorskip(network.replace("-", "_"))
    actual = sample_posterior(sampler, "cuda", network=network)
    assert actual.backend == f"triton+cupy+{network}"
    assert compute_error_db(actual.mean, sample_posterior(sampler, "cuda").mean) < -45
