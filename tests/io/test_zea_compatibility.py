"""The simulator, linear decoders, result files and pipeline operation, checked against zea."""

import json
import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch

from dbrefocus import Plan
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.simulation.scenes import Scene
from dbrefocus.simulation.simulator import simulate
from tests.files import write_zea
from tests.io.test_conventions import make_pulse_waveforms
from tests.support import REPOSITORY_ROOT, compute_error_db, make_probe, make_small_wire_scene

zea = pytest.importorskip("zea")


def make_float_tensors(**values):
    return {name: torch.as_tensor(value, dtype=torch.float32) for name, value in values.items()}


def add_channel_axis(frame):
    """Return `frame` with zea's last axis: I and Q for complex data, length 1 for RF."""
    return torch.view_as_real(frame) if frame.is_complex() else frame[..., None]


def build_transmit_tensors(acquisition):
    """Return the transmit parameters and the probe geometry under zea's names."""
    return make_float_tensors(
        t0_delays=acquisition.delays_s,
        tx_apodizations=acquisition.apodization,
        initial_times=acquisition.start_times_s,
        probe_geometry=acquisition.element_positions_m,
    )


def run_pipeline(pipeline, data, parameters):
    return pipeline(data=torch.as_tensor(data), **pipeline.prepare_parameters(parameters))["data"]


@pytest.mark.parametrize("family", ["focused", "random"])
def test_simulator_matches_zea(family):
    acquisition = replace(
        with_sequence(make_probe(12, "rf"), family, 3), start_times_s=[0, 1e-6, 2.3e-6]
    )
    scene = make_small_wire_scene()
    scene.positions_m[0, 1] = 0.003
    expected = zea.simulator.simulate_rf(
        **build_transmit_tensors(acquisition),
        **make_float_tensors(
            scatterer_positions=scene.positions_m, scatterer_magnitudes=scene.amplitudes
        ),
        apply_lens_correction=False,
        lens_thickness=0,
        lens_sound_speed=1000,
        sound_speed=1540,
        n_ax=769,
        center_frequency=4e6,
        sampling_frequency=16e6,
        element_width=0.225e-3,
        attenuation_coef=0,
        t_peak=torch.zeros(3),
    )
    assert compute_error_db(add_channel_axis(simulate(scene, acquisition)), expected) < -60


@pytest.mark.parametrize("kind", ["iq", "rf"])
@pytest.mark.parametrize("family", ["hadamard", "random", "plane", "focused"])
@pytest.mark.parametrize(
    ("method", "gamma", "zea_arguments"),
    [
        ("adjoint", None, ("adjoint", 0)),
        ("ramp", None, ("adjoint", None)),
        ("tikhonov", 0.01, ("tikhonov", 0.01)),
        ("tsvd", None, ("tsvd", None)),
    ],
)
def test_linear_decoders_match_zea(method, gamma, zea_arguments, family, kind):
    """zea is exact only without circular wrap-around, so it gets the plan's zero padding."""
    acquisition = with_sequence(make_probe(12, kind), family, 7)
    plan = Plan(acquisition, method, gamma=gamma)
    frame = simulate(make_small_wire_scene(), acquisition)
    frame -= frame.mean(dim=1, keepdim=True)  # zea removes DC from RF
    padding = plan.encoding.fourier.length - acquisition.n_samples
    refocus = zea.ops.Refocus(*zea_arguments, with_batch_dim=False, jit_compile=False)
    expected = refocus(
        data=add_channel_axis(torch.nn.functional.pad(frame, (0, 0, 0, padding))),
        sampling_frequency=acquisition.sampling_frequency_hz,
        demodulation_frequency=4e6,
        **build_transmit_tensors(acquisition),
    )["data"]
    actual = add_channel_axis(plan(frame).mean)
    assert compute_error_db(actual, expected[:, : acquisition.n_samples]) < -80


def write_point_target_with_zea(path, kind):
    """Write two plane-wave frames of a target at x = 4 mm, z = 17 mm with zea's writer."""
    acquisition = replace(
        with_sequence(make_probe(24, kind), "plane", 5), start_times_s=np.linspace(6e-6, 8.1e-6, 5)
    )
    frame = simulate(Scene(np.array([[0.004, 0, 0.017]]), np.ones(1)), acquisition)
    scan = {name: value.numpy() for name, value in build_transmit_tensors(acquisition).items()}
    geometry = scan.pop("probe_geometry")
    waveform = np.hanning(250) * np.cos(2 * np.pi * 4 / 250 * np.arange(250))
    waveform_peak_s = 0.5e-6
    scan |= {
        "initial_times": scan["initial_times"] + waveform_peak_s,
        "waveforms_two_way": np.tile(waveform, (5, 1)).astype(np.float32),
        "time_to_next_transmit": np.full((2, 5), 1e-4, np.float32),
        "sampling_frequency": acquisition.sampling_frequency_hz,
        "center_frequency": 4e6,
        "demodulation_frequency": 4e6,
        "transmit_origins": np.zeros((5, 3), np.float32),
        "polar_angles": np.zeros(5, np.float32),
        "focus_distances": np.zeros(5, np.float32),
    }
    raw_data = np.stack([add_channel_axis(frame).numpy()] * 2)
    zea.File.create(
        path,
        data={"raw_data": raw_data},
        scan=scan,
        probe={"probe_geometry": geometry, "name": "P"},
        metadata={"credit": "=A lab"},
    )


@pytest.mark.parametrize("kind", ["iq", "rf"])
def test_zea_validates_and_beamforms_result_file(run_cli, tmp_path, kind):
    input_path = tmp_path / "in.hdf5"
    output_path = tmp_path / "out.hdf5"
    write_point_target_with_zea(input_path, kind)
    assert run_cli("recover", input_path, "-o", output_path) == 0

    with zea.File(output_path) as file:
        file.validate()
        file.validate_spec()
        result_group = file.custom["dbrefocus"]
        data = file.data.raw_data[1]
        assert json.loads(result_group["settings"].data)["method"] == "wave"
        assert result_group["variance"].data.shape == (2, *data.shape[:3])
        assert file["metadata/credit"][()] == b"=A lab"
        parameters = file.load_parameters(xlims=(-0.01, 0.01), zlims=(0.01, 0.025))
    assert parameters.time_to_next_transmit.sum(axis=1) == pytest.approx([5e-4, 5e-4])
    pipeline = zea.Pipeline.from_default(
        baseband=kind == "iq", with_batch_dim=False, jit_options=None
    )
    image = run_pipeline(pipeline, data, parameters)
    peak_m = parameters.grid.reshape(-1, 3)[int(image.argmax())]
    assert peak_m == pytest.approx([0.004, 0, 0.017], abs=2e-4)


@pytest.mark.parametrize("kind", ["rf", "iq"])
def test_pipeline_example_matches_multistatic_image(tmp_path, kind):
    probe = make_probe(24, kind, pulse_delay_s=0.25e-6)
    plane_waves = replace(with_sequence(probe, "plane", 5), start_times_s=np.full(5, 7.03e-6))
    scene = Scene(np.array([[0.001, 0, 0.018], [-0.001, 0, 0.025]]), np.array([1.0, 1]))
    example = runpy.run_path(str(REPOSITORY_ROOT / "examples/zea_pipeline.py"))

    def compute_image_db(file_name, acquisition):
        path = write_zea(tmp_path / file_name, acquisition, [simulate(scene, acquisition)])
        return example["bmode_db"](path)

    actual = compute_image_db("plane.hdf5", plane_waves)
    expected = compute_image_db("multistatic.hdf5", plane_waves.to_multistatic())
    bright_mask = expected > -20
    assert 0 < bright_mask.mean() < 0.1
    assert np.abs(actual - expected)[bright_mask].mean() < 1


def test_operation_is_registered_and_returns_matching_iq_and_parameters():
    import dbrefocus.zea_op  # noqa: F401

    acquisition = replace(
        with_sequence(make_probe(8), "hadamard", 8), start_times_s=np.full(8, 5.1e-6)
    )
    operation = zea.ops.get_ops("dbrefocus")(method="tikhonov", with_batch_dim=False)
    assert operation.get_dict()["params"]["method"] == "tikhonov"
    outputs = operation(
        data=add_channel_axis(simulate(make_small_wire_scene(), acquisition)),
        **build_transmit_tensors(acquisition),
        sampling_frequency=acquisition.sampling_frequency_hz,
        demodulation_frequency=4e6,
    )
    output_acquisition = replace(
        acquisition,
        delays_s=outputs["t0_delays"],
        apodization=outputs["tx_apodizations"],
        start_times_s=outputs["initial_times"],
    )
    expected = add_channel_axis(simulate(make_small_wire_scene(), output_acquisition))
    assert compute_error_db(outputs["data"], expected) < -50


def test_operation_accounts_for_downsampling_and_lens_delay(tmp_path):
    from dbrefocus.zea_op import DBRefocus

    lens_delay_s = 2 * 1.5e-3 * (1 / 1000 - 1 / 1540)
    pulse_delay_s = 0.25e-6 + lens_delay_s
    acquisition = with_sequence(make_probe(16, "rf", pulse_delay_s=pulse_delay_s), "random", 6)
    gain = torch.logspace(0, 1, 769)[:, None]
    input_path = write_zea(
        tmp_path / "in.hdf5",
        acquisition,
        [simulate(make_small_wire_scene(), acquisition) * gain],
        probe={"lens_thickness": 1.5e-3, "lens_sound_speed": 1000},
        tgc_gain_curve=gain[:, 0],
    )
    with zea.File(input_path) as file:
        data = file.data.raw_data[0]
        parameters = file.load_parameters()
    operation = DBRefocus()
    operations = [zea.ops.Demodulate(), zea.ops.Downsample(4), operation]
    pipeline = zea.Pipeline(operations, with_batch_dim=False, jit_options=None)
    actual = run_pipeline(pipeline, data, parameters)
    assert operation.latest.calibration.pulse_delay_s == pytest.approx(pulse_delay_s, rel=1e-4)
    downsampled = replace(
        acquisition.to_multistatic(), is_iq=True, sampling_frequency_hz=4e6, n_samples=193
    )
    expected = add_channel_axis(simulate(make_small_wire_scene(), downsampled) * gain[::4])
    assert compute_error_db(actual, expected) < -15


def test_operation_applies_pulse_polarity_of_selected_transmits(tmp_path):
    from dbrefocus.zea_op import DBRefocus

    hadamard = with_sequence(make_probe(4, "rf", pulse_delay_s=1e-6), "hadamard", 4)
    acquisition = replace(
        hadamard,
        delays_s=np.zeros((6, 4)),
        apodization=hadamard.apodization[[0, 1, 2, 3, 0, 1]],
        start_times_s=np.zeros(6),
    )
    signs = torch.tensor([1, -1, 1, -1, -1, 1])[:, None]
    frame = simulate(make_small_wire_scene(), acquisition) * signs[..., None]
    waveforms = make_pulse_waveforms(1e-6, 6) * signs.numpy()
    input_path = write_zea(tmp_path / "in.hdf5", acquisition, [frame], waveforms_two_way=waveforms)
    with zea.File(input_path) as file:
        parameters = file.load_parameters().set_transmits([0, 1, 2, 3])
    pipeline = zea.Pipeline([DBRefocus("tsvd")], with_batch_dim=False, jit_options=None)
    actual = run_pipeline(pipeline, add_channel_axis(frame[:4]), parameters)
    expected = add_channel_axis(simulate(make_small_wire_scene(), hadamard.to_multistatic()))
    assert compute_error_db(actual, expected) < -50
