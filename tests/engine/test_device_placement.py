"""Planning, calibrating and solving keep each tensor on the right device, checked without a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dbrefocus import Beamformer, ImageGrid, Plan, Scanner, TransmitChooser, from_arrus
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.engine.wave.calibration.medium import selection
from dbrefocus.imaging.stored_deviation import StoredDeviationEstimator, build_deviation_grid
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import make_phase_screen, simulate
from tests import fake_device
from tests.engine.operators.test_patches import force_patches, make_body_wall_calibration  # noqa: F401
from tests.scanners import (
    build_arrus_buffer_and_metadata,
    make_scanner_acquisition,
    simulate_adc_counts,
)
from tests.support import compute_error_db, make_convex_probe, make_probe, make_small_wire_scene

SCENE = scenes.heart(207, depth_m=0.02, n_scatterers=1500)


@pytest.fixture
def kernels(monkeypatch):
    """Activate the fake device, and yield its kernels."""
    host_generator_type = torch.Generator

    class FakeDeviceGenerator(host_generator_type):
        device = fake_device.DEVICE

    def create_generator(device="cpu"):
        return FakeDeviceGenerator() if device == fake_device.DEVICE else host_generator_type()

    monkeypatch.setattr(torch, "Generator", create_generator)
    with fake_device.FakeDeviceMode():
        yield fake_device.build_fake_device_kernels()


def test_fake_device_rejects_host_tensors(kernels):
    device_tensor = torch.ones(2, 2, 2, dtype=torch.cfloat, device=kernels.device)
    host_tensor = torch.ones(2)
    for invalid_call in (
        lambda: device_tensor * host_tensor,
        device_tensor.numpy,
        lambda: kernels.matmul(device_tensor, device_tensor.cpu()),
    ):
        with pytest.raises((RuntimeError, TypeError), match=r"host|NumPy"):
            invalid_call()
    assert (device_tensor * host_tensor.to(device_tensor)).cpu().numpy().sum() == 8


@pytest.mark.parametrize(
    "acquisition",
    [
        with_sequence(make_probe(16, n_samples=110), "random", 4),
        with_sequence(make_convex_probe(12), "focused", 2),
        replace(
            with_sequence(make_probe(8, "rf"), "plane", 3),
            listening=np.arange(24).reshape(3, 8) % 5 > 0,
        ),
    ],
    ids=["iq", "convex", "rf_partial_aperture"],
)
@pytest.mark.usefixtures("force_patches")
def test_recovery_and_imaging_stay_on_device(kernels, acquisition):
    frame = add_noise(simulate(SCENE, acquisition), 20)
    plan = Plan(acquisition, device=kernels)
    result = plan(frame, samples=1)
    _, batch_result = plan.batch([frame, frame])
    assert result.mean.device == kernels.device
    assert compute_error_db(batch_result.mean.cpu(), Plan(acquisition)(frame).mean) < -40
    for pressure_field in (False, True):
        beamformer = Beamformer(plan.multistatic, pressure_field=pressure_field, device=kernels)
        assert beamformer(result.mean).any()
    time_gain = torch.ones(plan.multistatic.n_samples)
    grid = build_deviation_grid(plan.multistatic)
    assert StoredDeviationEstimator(plan.multistatic, grid, time_gain, kernels)(result).any()
    assert len(TransmitChooser(acquisition.to_multistatic())(result, 2)) == 2
    assert plan.ensemble([frame, 2 * frame]).any()


def test_element_and_sound_speed_search_stays_on_device(kernels):
    acquisition = with_sequence(make_probe(24, n_samples=110), "random", 8)
    true_acquisition = replace(acquisition, sound_speed_m_s=1460)
    frame = add_noise(simulate(SCENE, true_acquisition, flaws=make_phase_screen(24, 30e-9, 1)), 30)
    assert Plan(acquisition, device=kernels)(frame).calibration.element_delays_s.std() > 15e-9


@pytest.mark.usefixtures("force_patches")
def test_motion_and_slowness_map_stay_on_device(kernels, monkeypatch):
    acquisition = with_sequence(make_probe(12, n_samples=110), "random", 4)
    acquisition = replace(acquisition, time_to_next_transmit_s=np.full(4, 2e-4))
    frame = add_noise(simulate(SCENE, acquisition), 20)
    calibration = replace(make_body_wall_calibration(acquisition), largest_shift_s=5e-8)
    result = Plan(acquisition, device=kernels, calibration=calibration)(frame, samples=1)
    assert result.velocity_m_s.any()
    beamformer = Beamformer(acquisition.to_multistatic(), calibration=calibration, device=kernels)
    assert beamformer(result.mean).any()

    # Force both searches to run, although the frame has neither motion nor aberration.
    monkeypatch.setattr(selection, "_MOTION_MISFIT_THRESHOLD", -1)
    monkeypatch.setattr(selection, "_MIN_SCAN_GAIN", -1)
    monkeypatch.setattr(selection, "_ABERRATION_MISFIT_THRESHOLD", -1)
    monkeypatch.setattr(selection, "_MAX_OUTER_ITERATIONS", 2)
    assert Plan(acquisition, device=kernels)(frame).mean.any()


@pytest.mark.parametrize("kind", ["rf", "iq"])
def test_scanner_with_raw_buffer_time_gain_and_grid_stays_on_device(kernels, kind):
    acquisition = make_scanner_acquisition(kind)
    frames = [simulate_adc_counts(acquisition)]
    buffer, metadata = build_arrus_buffer_and_metadata(acquisition, frames)
    setup = from_arrus(metadata)
    grid = ImageGrid(np.linspace(-2e-3, 2e-3, 9), np.linspace(0.01, 0.014, 9))
    time_gain = np.linspace(1, 2, acquisition.n_samples)
    plan = Plan(setup.acquisition, device=kernels)
    with Scanner(
        plan, layout=setup.layout, time_gain=time_gain, image=grid, multistatic=False
    ) as scanner:
        outputs = [scanner.process(buffer) for _ in range(2)]
    assert all(output.uncertainty_db.device == kernels.device for output in outputs)


def test_simulator_on_device_matches_host(kernels):
    acquisition = with_sequence(make_probe(8), "focused", 2)
    actual = simulate(make_small_wire_scene(), acquisition, device=kernels.device)
    assert actual.equal(simulate(make_small_wire_scene(), acquisition))
