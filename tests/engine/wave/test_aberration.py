"""Distributed aberration and its slowness map, on small probes. `bench` has the quality targets."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from dbrefocus import Beamformer, Calibration, ImageGrid, Plan, Scanner
from dbrefocus.engine.operators.ray.aberration import compute_distortion
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.imaging.metrics import compute_cyst_gcnr, correlation
from dbrefocus.io.formats import open_recording
from dbrefocus.simulation.body import make_abdominal_array, make_body_phantom
from dbrefocus.simulation.fullwave import simulate_fullwave
from dbrefocus.simulation.noise import add_noise
from tests.files import write_zea
from tests.support import DEVICE, compute_error_db, make_gaussian_noise

ARRAY = make_abdominal_array(32, 90)
ACQUISITION = with_sequence(ARRAY, "random", 6)


@cache
def recover_body_wall_case():
    """Return a full-wave frame through a body wall, its multistatic data, and its recovery."""
    pytest.importorskip("deepwave")
    truth = simulate_fullwave(make_body_phantom(2, ARRAY), ARRAY)
    plan = Plan(ACQUISITION, device=DEVICE)
    frame = add_noise(plan.encode(truth).cpu(), 20)
    return frame, truth, plan(frame, samples=2)


def test_uniform_full_wave_scene_needs_no_calibration():
    pytest.importorskip("deepwave")
    array = make_abdominal_array(16, 70)
    truth = simulate_fullwave(make_body_phantom(3, array, has_wall=False), array)
    assert compute_error_db(truth.transpose(0, 2), truth) < -40
    plan = Plan(with_sequence(array, "random", 6), device=DEVICE)
    result = plan(add_noise(plan.encode(truth).cpu(), 20))
    assert correlation(result.mean, truth) > 0.98
    assert result.calibration.medium == (1540, 0)
    assert not result.calibration.has_aberration
    assert not result.calibration.largest_shift_s


def test_slow_layer_delays_paths_and_slow_lens_focuses_them():
    nominal = replace(Calibration.from_acquisition(ARRAY), slowness_size_m=np.array([0.04, 0.016]))
    pixel_m = torch.tensor([[0.0, 0, 0.03]], dtype=torch.float64)

    def compute_pixel_distortion(slowness):
        calibration = replace(nominal, slowness=slowness)
        return compute_distortion(ARRAY, calibration, pixel_m, torch.ones(32, 1))

    uniform = compute_pixel_distortion(nominal.slowness + 0.04)
    assert compute_error_db(uniform.gain, torch.ones(32, 1)) < -25

    is_in_layer = np.arange(64)[:, None] < 32  # the first 8 mm
    layer = compute_pixel_distortion(nominal.slowness + 0.04 * is_in_layer)
    delays_s = 0.04 * 8e-3 / 1540 * np.hypot(ARRAY.element_positions_m[:, :1], 0.03) / 0.03
    assert compute_error_db(1e9 * layer.delay_s, 1e9 * (delays_s - delays_s.mean())) < -10

    z_m, x_m = np.mgrid[:64, -63.5:64] * np.array([2.5e-4, 0.04 / 128])[:, None, None]
    lens = compute_pixel_distortion(0.03 * np.exp(-(x_m**2 + (z_m - 6e-3) ** 2) / 2e-3**2))
    assert lens.gain[15].abs() > 1.1


def test_body_wall_is_fitted_and_variance_matches_error():
    frame, truth, result = recover_body_wall_case()
    uncalibrated = Plan(ACQUISITION, device=DEVICE, calibrate=False)(frame)
    assert result.calibration.has_aberration
    assert not result.calibration.largest_shift_s
    assert compute_error_db(result.mean, truth) < compute_error_db(uncalibrated.mean, truth) - 3
    mean_squared_error = (result.mean.cpu() - truth).abs().square().mean()
    assert 0.6 < result.variance.mean().cpu() / mean_squared_error < 1.6


def test_inference_mode_does_not_change_slowness_map():
    frame, _, expected = recover_body_wall_case()
    with torch.inference_mode():
        actual = Plan(ACQUISITION, device=DEVICE)(frame)
    assert actual.calibration.has_aberration
    assert compute_error_db(actual.mean, expected.mean) < -25


def test_body_wall_is_fitted_and_beamformed_from_mirrored_bandpass_rf():
    _, iq, iq_result = recover_body_wall_case()
    offsets_hz = torch.fft.fftfreq(90, 1 / 3.6e6)[:, None]
    iq = torch.fft.ifft(torch.fft.fft(iq, dim=1) * (offsets_hz.abs() < 0.85e6), dim=1)
    truth = (iq * torch.exp(1.5j * torch.pi * torch.arange(90))[:, None]).real.contiguous()
    acquisition = replace(ACQUISITION, is_iq=False)
    plan = Plan(acquisition, device=DEVICE)
    frame = add_noise(plan.encode(truth).cpu(), 20)
    uncalibrated = Plan(acquisition, device=DEVICE, calibrate=False)(frame)
    uncalibrated_error_db = compute_error_db(uncalibrated.mean, truth)
    assert compute_error_db(plan(frame).mean, truth) < uncalibrated_error_db - 2

    grid = ImageGrid(np.linspace(-4e-3, 4e-3, 50), np.linspace(0.009, 0.016, 60))
    rf_image = Beamformer(plan.multistatic, grid, calibration=iq_result.calibration)(truth)
    iq_image = Beamformer(ARRAY, grid, calibration=iq_result.calibration)(iq)
    assert compute_error_db(rf_image, iq_image) < -25


def test_slowness_map_is_stored_and_improves_focusing(run_cli, tmp_path):
    frame, truth, result = recover_body_wall_case()
    input_path = write_zea(tmp_path / "in.hdf5", ACQUISITION, [frame])
    output_path = tmp_path / "out.hdf5"
    assert run_cli("recover", input_path, "-o", output_path, "--samples", 0) == 0
    with open_recording(output_path) as recording:
        stored_calibration = recording.calibration(0)
        stored_mean = recording.frame(0)
    assert stored_calibration.has_aberration
    with open_recording(input_path) as recording:
        plan = Plan(recording.acquisition, device=DEVICE, calibration=stored_calibration)
        actual = plan(frame)
    assert compute_error_db(actual.mean, stored_mean) < -35

    grid = ImageGrid(np.linspace(-4e-3, 4e-3, 50), np.linspace(0.009, 0.018, 60))
    uncorrected_image = Beamformer(ARRAY, grid)(truth)
    corrected_image = Beamformer(ARRAY, grid, calibration=result.calibration)(truth)
    assert corrected_image.norm() > 1.05 * uncorrected_image.norm()


def test_scanner_refines_slowness_map_until_convergence():
    frame, truth, _ = recover_body_wall_case()
    with Scanner(Plan(ACQUISITION, device=DEVICE), samples=0, image=False) as scanner:
        calibration = scanner.process(frame).calibration

        # Install half of the fitted map, with a misfit baseline that accepts its fit.
        policy = scanner.plan.recalibration_policy
        model = policy.model
        degraded_calibration = replace(calibration, slowness=0.5 * calibration.slowness)
        forward_model = model.forward_model.with_calibration(degraded_calibration)
        policy.model = replace(model, forward_model=forward_model, baseline=None)
        degraded = scanner.process(frame)
        baseline = model.baseline.from_estimates([degraded.estimates], {})
        policy.model = replace(policy.model, baseline=baseline)

        for _ in range(6):
            refined = scanner.process(frame)
            scanner.wait()
        assert scanner.process(frame).calibration is refined.calibration
        assert scanner.wait(0)
    assert compute_error_db(refined.mean, truth) < compute_error_db(degraded.mean, truth) - 0.5


def test_gcnr_is_zero_for_equal_and_one_for_disjoint_distributions():
    axis_m = np.linspace(-0.01, 0.01, 300)
    grid = ImageGrid(axis_m, axis_m)
    cysts = [[0, 0, 6e-3]]
    speckle = make_gaussian_noise(300, 300)
    is_outside = torch.hypot(grid.x_m, grid.z_m[:, None]) > 6e-3
    assert compute_cyst_gcnr(speckle, grid, cysts) < 0.05
    assert compute_cyst_gcnr(speckle * (is_outside + 1e-3), grid, cysts) > 0.99


def test_tissue_demo_recovers_body_wall(run_cli, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("dbrefocus.cli.demo_tissue.make_abdominal_array", lambda: ARRAY)
    monkeypatch.setattr(
        "dbrefocus.cli.demo_tissue.simulate_fullwave", lambda *_, **__: recover_body_wall_case()[1]
    )
    assert run_cli("demo", "--tissue", "--count", 4, "-o", tmp_path / "wall.png") == 0
    assert (tmp_path / "wall.png").read_bytes()[1:4] == b"PNG"
    assert float(capsys.readouterr().out.split("correlate ")[1].split()[0]) > 0.9
