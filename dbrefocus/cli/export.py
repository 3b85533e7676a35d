"""`dbrefocus export`: convert a checkpoint to a directory of ONNX graphs and TensorRT engines."""

import math
import reprlib
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from dbrefocus.cli.options import Device, Force, parse_integer_list
from dbrefocus.cli.terminal import show_progress
from dbrefocus.engine.flow import prior
from dbrefocus.engine.flow.baseband import Baseband
from dbrefocus.engine.flow.domain import Domain
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.plan import SHIPPED_WEIGHTS
from dbrefocus.engine.wave.solver import learned_variance
from dbrefocus.errors import InputError
from dbrefocus.io.atomic import check_output, write_atomically
from dbrefocus.io.formats import open_recording
from dbrefocus.kernels import select_kernels
from dbrefocus.network import backends
from dbrefocus.network.checkpoint import load_network

_PAPER_SAMPLE_COUNT = 512
_PAPER_GRID_SHAPE = (466, 274)
_MAX_VOXEL_COUNT = 2**31


def export(
    weights: Annotated[
        str, typer.Argument(help="A checkpoint file, or flow or joined for the shipped weights.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The output directory.")],
    precision: Annotated[str, typer.Option(help="fp32, fp16 or bf16.")] = "fp32",
    like: Annotated[Path | None, typer.Option(help="A recording whose shape to use.")] = None,
    shape: Annotated[
        str | None, typer.Option(help="The input volume's three sizes, such as 1,512,80.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, max=256, help="The graph's batch size.")] = 1,
    gradient: Annotated[bool, typer.Option(help="Also export the input gradient, for dps.")] = True,
    engine: Annotated[
        str | None, typer.Option(help="Also build engines with tensorrt or tensorrt-rtx.")
    ] = None,
    device: Device = "cpu",
    force: Force = False,
) -> None:
    requested_shape = parse_integer_list("--shape", shape) if shape else None
    backends.check_backend_and_precision("torch", precision)
    torch_device = select_kernels(device).device
    _check_engine(engine, torch_device)
    tensorrt = backends.import_backend(engine) if engine else None
    network, domain = load_network(
        SHIPPED_WEIGHTS.get(weights, Path(weights)),
        (prior.CHECKPOINT_PURPOSE, learned_variance.CHECKPOINT_PURPOSE),
        _read_flow_domain,
    )
    volume_shape = _select_volume_shape(domain, like, requested_shape)
    input_shape = (batch, network.architecture.inputs, *volume_shape)
    graph_names = ["network", "gradient"] if gradient else ["network"]
    suffixes = [".onnx", ".engine"] if tensorrt else [".onnx"]
    specs = {
        name: backends.build_graph_spec(network, input_shape, precision, name == "gradient")
        for name in graph_names
    }
    output_paths = [output / (name + suffix) for name in graph_names for suffix in suffixes]
    for path in output_paths if output.exists() else [output]:
        check_output(path, force)

    cached_paths = {}
    with show_progress("Exporting"):
        for path in output_paths:
            spec = specs[path.stem]
            if tensorrt and path.suffix == ".engine":
                cached_paths[path] = backends.export_engine_file(
                    network, spec, tensorrt, torch_device
                )
            else:
                cached_paths[path] = backends.export_onnx_file(network, spec)
    output.mkdir(exist_ok=True)
    with ExitStack() as stack:  # no file is committed until all have been copied
        for path, cached_path in cached_paths.items():
            shutil.copyfile(cached_path, stack.enter_context(write_atomically(path, force)))

    is_cuda = torch_device.type == "cuda"
    for path in output_paths:
        details = [precision, " x ".join(map(str, input_shape))]
        if path.suffix == ".engine":
            details.append("agrees with torch" if is_cuda else "not run: no GPU was named")
        print(f"Wrote {path} ({', '.join(details)})")


def _check_engine(engine: str | None, device: torch.device) -> None:
    if engine not in (None, "tensorrt", "tensorrt-rtx"):
        raise InputError(f"unknown engine '{engine}': use tensorrt or tensorrt-rtx")
    if engine == "tensorrt" and device.type != "cuda":
        raise InputError("TensorRT builds for a GPU: pass --device cuda, or use tensorrt-rtx")


def _read_flow_domain(header: dict[str, Any]) -> Domain | None:
    """Return the domain of a flow checkpoint, or None for a joined checkpoint."""
    return Domain.from_header(header) if header["purpose"] == prior.CHECKPOINT_PURPOSE else None


def _select_volume_shape(
    domain: Domain | None, template_path: Path | None, requested_shape: Sequence[int] | None
) -> Sequence[int]:
    """Return the three spatial input sizes, from `--shape`, `--like` or the paper's setup."""
    if requested_shape:
        if template_path:
            raise InputError("give --like or --shape, not both")
        if (
            len(requested_shape) != 3
            or min(requested_shape) < 1
            or math.prod(requested_shape) > _MAX_VOXEL_COUNT
        ):
            raise InputError(
                "--shape takes three positive sizes, whose product is at most 2^31, "
                f"not {reprlib.repr(requested_shape)}"
            )
        return requested_shape
    if domain is None:
        if template_path:
            raise InputError(
                "a joined prior's grid depends on the pulse: give --shape 1,ROWS,COLUMNS"
            )
        return 1, *_PAPER_GRID_SHAPE
    sample_count = _PAPER_SAMPLE_COUNT
    if template_path:
        with open_recording(template_path) as recording:
            encoding = Encoding(recording.acquisition, select_kernels("cpu"))
            sample_count = Baseband(encoding, domain.probe).length
    n_elements = len(domain.probe.element_positions_m)
    leading_size = 1 if domain.beam_offsets else n_elements
    return leading_size, sample_count, n_elements
