"""The U-Net, the layouts of its input and its checkpoints."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from dbrefocus import InputError
from dbrefocus.engine.flow.domain import Probe
from dbrefocus.engine.flow.layouts import build_layout
from dbrefocus.engine.flow.prior import CHECKPOINT_PURPOSE, load_weights
from dbrefocus.engine.sequences import phased_array
from dbrefocus.network.checkpoint import BUNDLED_WEIGHTS_DIRECTORY, save_network
from dbrefocus.network.unet import UNet
from dbrefocus.training.presets import FLOW_PRESETS
from tests.support import compute_error_db, make_gaussian_noise

WEIGHTS_PATH = BUNDLED_WEIGHTS_DIRECTORY / "small.safetensors"


def test_paper_preset_matches_published_size_and_shapes():
    with torch.device("meta"):
        network = UNet(FLOW_PRESETS["paper"].architecture)
        shapes = []
        level = network.body
        while level is not None:
            level.down[0].register_forward_hook(lambda _, __, out: shapes.append(out.shape[1:]))
            level = getattr(level, "inner", None)
        assert network(torch.zeros(1, 2, 80, 512, 80), torch.ones(1)).shape == (1, 2, 80, 512, 80)
    parameter_count = sum(weight.numel() for weight in network.parameters())
    assert parameter_count == pytest.approx(146.7e6, rel=0.05)
    assert shapes == [(96, 80, 512, 20), (192, 40, 256, 10), (384, 20, 128, 5), (384, 10, 64, 5)]


@pytest.mark.parametrize("preset", FLOW_PRESETS)
def test_unet_accepts_any_size_and_uses_every_weight(preset):
    preset_architecture = FLOW_PRESETS[preset].architecture
    architecture = replace(
        preset_architecture, widths=(16,) * len(preset_architecture.widths), heads=2, embedding=8
    )
    state = torch.get_rng_state()
    network = UNet.create_untrained(architecture)
    assert torch.equal(state, torch.get_rng_state())
    for seed, weight in enumerate(network.parameters()):
        weight.data += 0.02 * make_gaussian_noise(*weight.shape, seed=seed, dtype=torch.float32)
    volume = make_gaussian_noise(2, architecture.inputs, 9, 13, 19, dtype=torch.float32)
    output = network(volume, torch.tensor([0.2, 0.7]))
    assert output.shape == (2, architecture.outputs, 9, 13, 19)
    unbatched = network(volume[1:], torch.tensor([0.7]))
    assert compute_error_db(unbatched.detach(), output[1:].detach()) < -90
    output.square().sum().backward()
    assert all(weight.grad.any() for weight in network.parameters())


@pytest.mark.parametrize("preset", FLOW_PRESETS)
@pytest.mark.parametrize("n_elements", [7, 12, 80])
def test_layout_is_orthonormal_projection(preset, n_elements):
    _, domain = FLOW_PRESETS[preset].configure_for_probe(
        Probe.from_acquisition(phased_array(n_elements))
    )
    layout = build_layout(domain, torch.linspace(-3, 200, 5), torch.device("cpu"))
    data = make_gaussian_noise(2, 5, n_elements, n_elements)
    volume = make_gaussian_noise(*layout.to_coefficients(data).shape, seed=1, dtype=torch.float32)
    assert compute_error_db(layout.to_coefficients(layout.from_coefficients(volume)), volume) < -110
    forward_product = (layout.to_coefficients(data) * volume).sum()
    adjoint_product = (data.conj() * layout.from_coefficients(volume)).real.sum()
    assert float(forward_product) == pytest.approx(float(adjoint_product), abs=1e-3)


def test_checkpoint_round_trips(tmp_path):
    network, domain = load_weights(WEIGHTS_PATH)
    header = {"purpose": CHECKPOINT_PURPOSE, "trained_steps": 1, **domain.to_header()}
    save_network(tmp_path / "copy.safetensors", network, header)
    loaded, loaded_domain = load_weights(tmp_path / "copy.safetensors")
    assert (loaded_domain, loaded.architecture) == (domain, network.architecture)
    assert all(map(torch.equal, loaded.parameters(), network.parameters()))


def test_bundled_weights_match_preset_and_size_limit():
    network, domain = load_weights(WEIGHTS_PATH)
    assert WEIGHTS_PATH.stat().st_size <= 10e6
    assert (network.architecture, domain) == FLOW_PRESETS["small"].configure_for_probe(domain.probe)


@pytest.mark.parametrize(
    ("corrupt_checkpoint", "message"),
    [
        (lambda header, _: header.update(trained_steps=0), "untrained"),
        (lambda header, _: header.update(format_version=2), "newer dbrefocus"),
        (lambda header, _: header.update(purpose="a training state"), "not a flow prior"),
        (lambda header, _: header.clear(), "not a checkpoint that dbrefocus wrote"),
        (lambda header, _: header.pop("probe"), "incomplete"),
        (lambda header, _: header.update(beam_offsets=3), "does not match"),
        (lambda header, _: header["architecture"].update(blocks=[10**9] * 3), "does not match"),
        (lambda _, tensors: tensors.popitem(), "does not match"),
        (lambda _, tensors: tensors["stem.bias"].fill_(torch.nan), "not finite"),
    ],
)
def test_invalid_checkpoint_is_rejected(tmp_path, corrupt_checkpoint, message):
    with safe_open(WEIGHTS_PATH, "pt") as file:
        header = json.loads(file.metadata()["dbrefocus"])
    tensors = {name: tensor.clone() for name, tensor in load_file(WEIGHTS_PATH).items()}
    corrupt_checkpoint(header, tensors)
    save_file(tensors, tmp_path / "bad.safetensors", {"dbrefocus": json.dumps(header)})
    with pytest.raises(InputError, match=message):
        load_weights(tmp_path / "bad.safetensors")


def test_pickled_and_truncated_files_are_rejected(tmp_path):
    torch.save({"weight": torch.ones(3)}, tmp_path / "pickle.pt")
    (tmp_path / "truncated.safetensors").write_bytes(WEIGHTS_PATH.read_bytes()[:100_000])
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="not a whole safetensors file"):
            load_weights(path)
