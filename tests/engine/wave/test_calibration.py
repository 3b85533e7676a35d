"""Self-calibration and `trust` on small probes. `bench/test_quality.py` has the paper's size."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from dbrefocus import Plan
from dbrefocus.cli.recover import show_calibration
from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.imaging.metrics import correlation
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.scenes import Scene
from dbrefocus.simulation.simulator import ElementErrors, make_phase_screen, simulate
from tests.support import DEVICE, compute_error_db, make_gaussian_noise, make_probe

PROBE = make_probe(32, n_samples=140)
ACQUISITION = with_sequence(PROBE, "random", 8)
SCENE = scenes.heart(205, depth_m=0.025, n_scatterers=3000)
PHASE_SCREEN = make_phase_screen(32, 30e-9, seed=5)


def simulate_noisy_case(acquisition=ACQUISITION, element_errors=None, **true_parameters):
    """Return a noisy frame and its multistatic data; `true_parameters` override `acquisition`."""
    true_acquisition = replace(acquisition, **true_parameters)
    frame = simulate(SCENE, true_acquisition, flaws=element_errors)
    truth = simulate(SCENE, true_acquisition.to_multistatic(), flaws=element_errors)
    return add_noise(frame), truth


@cache
def simulate_unaberrated_case():
    return simulate_noisy_case()


@cache
def simulate_phase_screen_case():
    return simulate_noisy_case(element_errors=PHASE_SCREEN)


def recover_frame(frame, **options):
    return Plan(ACQUISITION, device=DEVICE, **options)(frame)


def compute_detrended_rms_ns(delays_s):
    """Return the rms of `delays_s` without piston and tilt, which only displace the scene."""
    indices = np.arange(len(delays_s))
    return 1e9 * (delays_s - np.polyval(np.polyfit(indices, delays_s, 1), indices)).std()


def test_calibration_estimates_sound_speed():
    frame, truth = simulate_noisy_case(sound_speed_m_s=1480)
    result = recover_frame(frame)
    uncalibrated = recover_frame(frame, calibrate=False)
    assert result.calibration.sound_speed_m_s == pytest.approx(1480, abs=12)
    assert correlation(result.mean, truth) > 0.98 > correlation(uncalibrated.mean, truth)


@pytest.mark.parametrize("kind", ["iq", "rf", "bandpass"])
def test_calibration_estimates_phase_screen_for_every_sampling(kind):
    array = make_probe(32, kind)
    acquisition = with_sequence(replace(array, n_samples=array.n_samples * 7 // 10), "random", 8)
    frame, truth = simulate_noisy_case(acquisition, PHASE_SCREEN)
    result = Plan(acquisition, device=DEVICE)(frame)
    assert compute_detrended_rms_ns(result.calibration.element_delays_s - PHASE_SCREEN.delays_s) < 4
    assert correlation(result.mean, truth) > 0.975


def test_calibration_estimates_pulse_delay():
    frame, truth = simulate_noisy_case(pulse_delay_s=2e-6)
    result = recover_frame(frame)
    assert result.calibration.pulse_delay_s == pytest.approx(2e-6, abs=0.4e-6)
    assert correlation(result.mean, truth) > 0.975


def test_faulty_elements_are_reported_and_others_are_recovered():
    transmit_gains, receive_gains = np.ones((2, 32))
    transmit_gains[[3, 12, 25]] = 0, 0.25, -1
    receive_gains[[3, 18, 25]] = 0, 0, -1
    element_errors = ElementErrors(0, transmit_gains, receive_gains)
    frame, truth = simulate_noisy_case(element_errors=element_errors)
    frame[..., 8] += 3 * frame.std() * make_gaussian_noise(8, 140)
    result = recover_frame(frame)
    assert result.calibration.faulty_elements == {
        "noisy receivers": [8],
        "dead transmitters": [3],
        "weak transmitters": [12],
        "inverted transmitters": [25],
        "dead receivers": [3, 18],
        "inverted receivers": [25],
    }
    assert correlation(result.mean, truth) > 0.97


def test_calibration_does_not_degrade_unaberrated_data():
    frame, truth = simulate_unaberrated_case()
    result = recover_frame(frame)
    uncalibrated = recover_frame(frame, calibrate=False)
    assert correlation(result.mean, truth) > correlation(uncalibrated.mean, truth) - 0.001
    assert not result.calibration.faulty_elements
    assert result.calibration.trust.min() == 1


def test_plan_reuses_calibration_until_misfit_changes():
    plan = Plan(ACQUISITION, device=DEVICE)
    frame, truth = simulate_phase_screen_case()
    plan(0 * frame)
    calibration = plan(frame).calibration
    assert compute_detrended_rms_ns(calibration.element_delays_s) > 20
    assert plan(2 * frame).calibration is calibration

    other_sequence = with_sequence(PROBE, "random", 6, seed=1)
    other_frame, _ = simulate_noisy_case(other_sequence, PHASE_SCREEN)
    other_result = plan.with_sequence(other_sequence)(other_frame)
    assert other_result.calibration is calibration
    assert correlation(other_result.mean, truth) > 0.975

    recalibrated = plan(simulate_unaberrated_case()[0]).calibration
    assert compute_detrended_rms_ns(recalibrated.element_delays_s) < 4


def simulate_layered_medium():
    """Return multistatic data of three depth layers, each with its own speed and phase screen."""
    layer_indices = np.digitize(np.linalg.norm(SCENE.positions_m, axis=1), [0.009, 0.017])
    multistatic = 0
    for layer_index, speed_m_s in enumerate((1400, 1700, 1450)):
        mask = layer_indices == layer_index
        multistatic = multistatic + simulate(
            Scene(SCENE.positions_m[mask], SCENE.amplitudes[mask]),
            replace(PROBE, sound_speed_m_s=speed_m_s),
            flaws=make_phase_screen(32, 80e-9, layer_index),
        )
    return multistatic


@cache
def simulate_model_mismatch(kind):
    """Return multistatic data that violate the wave model. The caller adds any motion."""
    if kind == "layers":
        return simulate_layered_medium()
    truth = simulate_unaberrated_case()[1]
    spectrum = torch.fft.fft(truth, dim=1).abs().mean(dim=(0, 2))[:, None]
    clutter = torch.fft.ifft(make_gaussian_noise(*truth.shape, seed=3) * spectrum, dim=1)
    return {
        "reverberation": truth + 0.8 * torch.nn.functional.pad(truth, (0, 0, 30, -30)),
        "clutter": 0.3 * truth + clutter + clutter.transpose(0, 2),
        "one-way clutter": clutter,
        "motion": truth,
    }[kind]


@pytest.mark.parametrize(
    ("family", "transmit_count"), [("random", 2), ("focused", 6), ("hadamard", 24)]
)
@pytest.mark.parametrize(
    "kind", ["reverberation", "clutter", "one-way clutter", "motion", "layers"]
)
def test_wave_is_no_worse_than_tikhonov_under_model_mismatch(kind, family, transmit_count):
    acquisition = with_sequence(PROBE, family, transmit_count)
    truth = simulate_model_mismatch(kind)
    tikhonov_plan = Plan(acquisition, "tikhonov", device=DEVICE)
    frame = tikhonov_plan.encoding.forward(truth.to(DEVICE)).cpu()
    if kind == "motion":  # a sixth of a wavelength toward the probe, over the frame
        frame *= torch.exp(1j * torch.linspace(-1, 1, transmit_count))[:, None, None]
    frame = add_noise(frame, 20)
    wave_error_db = compute_error_db(Plan(acquisition, device=DEVICE)(frame).mean, truth)
    assert wave_error_db < compute_error_db(tikhonov_plan(frame).mean, truth) + 0.05


def test_low_trust_reduces_error_on_clutter_and_is_reported():
    acquisition = with_sequence(PROBE, "random", 2)
    truth = simulate_model_mismatch("one-way clutter")
    plan = Plan(acquisition, device=DEVICE)
    frame = plan.encoding.forward(truth.to(DEVICE))
    result = plan(frame)
    uncalibrated = Plan(acquisition, device=DEVICE, calibrate=False)(frame)
    assert result.calibration.trust.max() < 0.3
    assert compute_error_db(result.mean, truth) < compute_error_db(uncalibrated.mean, truth) - 0.1
    # A frame that fits the model restores the trust.
    assert plan(simulate_noisy_case(acquisition)[0]).calibration.trust.min() > 0.8


def test_low_trust_is_printed_by_depth(capsys):
    nominal = Calibration.from_acquisition(PROBE)
    show_calibration(nominal)
    assert "trust" not in capsys.readouterr().out
    show_calibration(replace(nominal, trust=np.array([0, 1, 1, 1, 0.5, 0.25])))
    assert "near to far: 0%, 100%, 100%, 100%, 50%, 25%\n" in capsys.readouterr().out


@pytest.mark.parametrize("seed", [0, 8, 9, 21, 22])
def test_strong_phase_screen_causes_no_false_inversion_or_tilt(seed):
    acquisition = with_sequence(PROBE, "random", 8, seed)
    phase_screen = make_phase_screen(32, 40e-9, seed)
    frame, _ = simulate_noisy_case(acquisition, phase_screen)
    calibration = Plan(acquisition, device=DEVICE)(frame).calibration
    assert not calibration.faulty_elements
    assert calibration.medium == (1540, 0)
    assert compute_detrended_rms_ns(calibration.element_delays_s - phase_screen.delays_s) < 8
    assert abs(np.polyfit(np.arange(32), calibration.element_delays_s, 1)[0]) < 1e-9


def test_long_chirp_changes_pulse_delay_and_not_sound_speed():
    array = make_probe(32)
    acquisition = with_sequence(array, "random", 8)
    offsets_hz = torch.fft.fftfreq(512, 1 / array.sampling_frequency_hz) + 1.5e6
    chirp = torch.exp(-1j * torch.pi * 8e-6 / 3e6 * offsets_hz**2)[:, None]
    frame = torch.fft.ifft(torch.fft.fft(simulate(SCENE, acquisition), 512, dim=1) * chirp, dim=1)
    calibration = Plan(acquisition, device=DEVICE)(add_noise(frame[:, :200], 20)).calibration
    assert calibration.sound_speed_m_s == 1540
    assert calibration.pulse_delay_s == pytest.approx(4.3e-6, abs=0.7e-6)


@pytest.mark.parametrize("snr_db", [np.inf, 20])
def test_first_frame_with_zero_traces_does_not_affect_later_frames(snr_db):
    frame, truth = simulate_unaberrated_case()
    plan = Plan(ACQUISITION, device=DEVICE)
    first_result = plan(add_noise(frame * (torch.arange(32) < 16), snr_db))
    assert first_result.calibration.medium == (1540, 0)
    second_result = plan(frame)
    assert second_result.calibration.medium == (1540, 0)
    assert not second_result.calibration.faulty_elements
    assert correlation(second_result.mean, truth) > 0.985
