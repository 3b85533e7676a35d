"""A scanner continues to process frames while it calibrates or builds tables in the background."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from dbrefocus import Beamformer, ImageGrid, InputError, Plan, Scanner
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.engine.wave.method import WaveMethod
from dbrefocus.imaging.metrics import bmode_db, correlation
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.scenes import Scene
from dbrefocus.simulation.simulator import ElementErrors, make_phase_screen, simulate
from tests.engine.wave.test_calibration import (
    ACQUISITION,
    PROBE,
    SCENE,
    compute_detrended_rms_ns,
    simulate_noisy_case,
    simulate_phase_screen_case,
    simulate_unaberrated_case,
)
from tests.support import DEVICE, compute_error_db, make_gaussian_noise

SECOND_ACQUISITION = with_sequence(PROBE, "random", 6, seed=1)


def create_scanner(**options):
    """Return a scanner with no images and no posterior samples, unless `options` request them."""
    return Scanner(Plan(ACQUISITION, device=DEVICE), **{"samples": 0, "image": False} | options)


def block_wave_method(monkeypatch, method_name):
    """Make `WaveMethod.<method_name>` wait until the returned event is set, for up to 120 s."""
    release_event = threading.Event()
    original_method = getattr(WaveMethod, method_name)

    def call_after_release(*args, **kwargs):
        return release_event.wait(120) and original_method(*args, **kwargs)

    monkeypatch.setattr(WaveMethod, method_name, call_after_release)
    return release_event


@pytest.mark.parametrize("recalibrate", [True, False])
def test_persistent_mismatch_is_flagged_and_calibrated_in_background(monkeypatch, recalibrate):
    unaberrated, _ = simulate_unaberrated_case()
    aberrated, truth = simulate_phase_screen_case()
    with create_scanner(recalibrate=recalibrate) as scanner:
        outputs = [scanner.process(frame) for frame in (0 * unaberrated, unaberrated)]
        release_event = block_wave_method(monkeypatch, "calibrate_model")
        outputs += map(scanner.process, (aberrated, unaberrated, aberrated, aberrated))
        assert scanner.wait(0)  # one or two consecutive mismatched frames start no calibration
        outputs += map(scanner.process, (aberrated, aberrated))
        assert scanner.wait(0) != recalibrate
        release_event.set()
        assert scanner.wait()
        last_output = scanner.process(aberrated)
    assert [output.is_stale for output in outputs] == [False, False, True, False] + [True] * 4
    delay_rms_ns = [
        compute_detrended_rms_ns(output.calibration.element_delays_s) for output in outputs
    ]
    assert max(delay_rms_ns) < 4
    assert (correlation(last_output.mean, truth) > 0.975) == recalibrate
    assert last_output.is_stale != recalibrate


def test_budgeted_scanner_detects_mismatch_at_reduced_step_count():
    unaberrated, _ = simulate_unaberrated_case()
    aberrated, _ = simulate_phase_screen_case()
    with create_scanner(budget_ms=1e-3) as scanner:
        scanner.process(unaberrated)
        outputs = [scanner.process(aberrated) for _ in range(3)]
        assert [(output.steps, output.is_stale) for output in outputs] == [(2, True)] * 3
        scanner.wait()
        last_output = scanner.process(aberrated)
    assert (last_output.steps, last_output.is_stale) == (2, False)
    assert compute_detrended_rms_ns(last_output.calibration.element_delays_s) > 20


@pytest.mark.parametrize("simulate_case", [simulate_unaberrated_case, simulate_phase_screen_case])
def test_decreasing_misfit_under_warm_start_is_not_a_mismatch(simulate_case):
    frame, _ = simulate_case()
    plan = Plan(ACQUISITION, device=DEVICE, iterations=2)
    with Scanner(plan, samples=0, image=False, warm_start=True) as scanner:
        outputs = [scanner.process(frame) for _ in range(8)]
        assert scanner.wait(0)
    assert outputs[0].estimates["misfit"] > 1.5 * outputs[-1].estimates["misfit"] + 0.02
    assert not any(output.is_stale for output in outputs)


@pytest.mark.parametrize("fault", ["attenuated half aperture", "clutter"])
def test_frames_after_poorly_coupled_first_frame_are_accurate_immediately(fault):
    frame, truth = simulate_unaberrated_case()
    if fault == "attenuated half aperture":
        gains = np.where(np.arange(32) < 16, 1, 0.05)
        faulty_frame, _ = simulate_noisy_case(element_errors=ElementErrors(0, gains, gains))
    else:
        spectrum = torch.fft.fft(frame, dim=1).abs().mean(dim=(0, 2))[:, None]
        clutter = torch.fft.ifft(make_gaussian_noise(*frame.shape) * spectrum, dim=1)
        faulty_frame = frame + 3 * clutter
    with create_scanner() as scanner:
        faulty_calibration = scanner.process(faulty_frame).calibration
        assert faulty_calibration.faulty_elements or faulty_calibration.trust.max() < 0.5
        outputs = [scanner.process(frame) for _ in range(2)]
        scanner.wait()
        outputs.append(scanner.process(frame))
    assert min(correlation(output.mean, truth) for output in outputs) > 0.985
    assert (outputs[0].is_stale, outputs[-1].is_stale) == (True, False)


def test_single_corrupted_frame_keeps_calibration():
    frame, _ = simulate_phase_screen_case()
    corrupted_frame = frame + 2 * frame.roll(30, dims=1).roll(1, dims=0)
    with create_scanner() as scanner:
        first_output = scanner.process(frame)
        assert scanner.process(corrupted_frame).is_stale
        last_output = scanner.process(frame)
    assert last_output.calibration is first_output.calibration
    assert not last_output.is_stale


def test_budgeted_scanner_uses_linear_fallback_until_model_is_transferred(monkeypatch):
    initial_frame, _ = simulate_unaberrated_case()
    frame, truth = simulate_noisy_case(SECOND_ACQUISITION)
    with create_scanner(budget_ms=1e-3) as scanner:
        calibration = scanner.process(initial_frame).calibration
        release_event = block_wave_method(monkeypatch, "transfer_model")
        scanner.set_sequence(SECOND_ACQUISITION)
        fallback_output = scanner.process(frame)
        release_event.set()
        scanner.wait()
        transferred_output = scanner.process(frame)

    assert (fallback_output.steps, fallback_output.is_stale) == (0, True)
    expected_fallback = Plan(SECOND_ACQUISITION, "tikhonov", device=DEVICE)(frame)
    assert compute_error_db(fallback_output.mean, expected_fallback.mean) < -20
    assert (transferred_output.steps, transferred_output.is_stale) == (2, False)
    assert transferred_output.calibration is calibration
    assert correlation(transferred_output.mean, truth) > 0.9


def test_budgeted_scanner_calibrates_in_background_after_depth_change():
    initial_frame, _ = simulate_unaberrated_case()
    deeper_acquisition = with_sequence(replace(PROBE, n_samples=150), "random", 8)
    frame, truth = simulate_noisy_case(deeper_acquisition)
    with create_scanner(budget_ms=1e7) as scanner:
        scanner.process(initial_frame)
        scanner.set_sequence(deeper_acquisition)
        assert scanner.process(frame).is_stale
        scanner.wait()
        assert correlation(scanner.process(frame).mean, truth) > 0.98


def test_calibration_error_fails_one_frame_and_close_cancels_running_calibration(monkeypatch):
    def raise_input_error(method, analysis, step_count, progress):
        raise InputError("calibration failed")

    def calibrate_until_cancelled(method, analysis, step_count, progress):
        while True:
            progress(0)  # raises once the task is cancelled

    unaberrated, _ = simulate_unaberrated_case()
    aberrated, _ = simulate_phase_screen_case()
    with create_scanner() as scanner:
        scanner.process(unaberrated)
        monkeypatch.setattr(WaveMethod, "calibrate_model", raise_input_error)
        for _ in range(3):
            scanner.process(aberrated)
        scanner.wait()
        monkeypatch.setattr(WaveMethod, "calibrate_model", calibrate_until_cancelled)
        errors = [scanner.process(aberrated).error for _ in range(2)]
        assert errors == ["calibration failed", None]
        assert not scanner.wait(0.01)
    assert scanner.wait(0)


def test_images_are_focused_with_calibration():
    wire_position_m = np.array([[0.001, 0, 0.015]])
    wire_amplitude = 15 * np.abs(SCENE.amplitudes).max() / 10
    scene = Scene(
        np.r_[SCENE.positions_m, wire_position_m], np.r_[SCENE.amplitudes, wire_amplitude]
    )
    phase_screen = make_phase_screen(32, 40e-9, seed=0)
    frame = add_noise(simulate(scene, ACQUISITION, flaws=phase_screen), snr_db=20)
    grid = ImageGrid(np.linspace(-4e-3, 6e-3, 81), np.linspace(0.012, 0.018, 49))
    with create_scanner(image=grid) as scanner:
        output = scanner.process(frame)

    calibrated_beamformer = Beamformer(PROBE, grid, calibration=output.calibration, device=DEVICE)
    calibrated_image = calibrated_beamformer(output.mean)
    uncalibrated_image = Beamformer(PROBE, grid, device=DEVICE)(output.mean)
    assert compute_error_db(output.bmode_db, bmode_db(calibrated_image)) < -50
    unaberrated_peak = float(Beamformer(PROBE, grid)(simulate(scene, PROBE)).abs().max())
    assert float(uncalibrated_image.abs().max()) < 0.6 * unaberrated_peak
    assert float(calibrated_image.abs().max()) > 0.9 * unaberrated_peak
