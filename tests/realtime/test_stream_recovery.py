"""After faulty frames, at the start or later, a scanner matches one that never received them."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from dbrefocus import Plan, Scanner
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.simulation import scenes
from dbrefocus.simulation.motion import compute_compression_velocity_m_s, simulate_moving_scene
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.scenes import Scene
from dbrefocus.simulation.simulator import ElementErrors, simulate
from tests.support import DEVICE, compute_error_db, make_gaussian_noise, make_probe, make_spikes

PROBE = make_probe(32, n_samples=140)
ACQUISITION = replace(with_sequence(PROBE, "random", 4, seed=2), time_to_next_transmit_s=2e-4)
SCENE = scenes.heart(232, depth_m=0.025, n_scatterers=3000)
ECHOES = simulate(SCENE, ACQUISITION)
TRUTH = simulate(SCENE, PROBE)
FRAME = add_noise(ECHOES, snr_db=20, ramp_db=0)
DEAD_EDGE_TRANSMIT_GAINS = np.r_[0.0, np.ones(31)]
#: Added to one of two frames that may be identical, to keep their error in dB finite.
COMPARISON_OFFSET = 1e-30


def simulate_point(depth_m, relative_peak):
    """Return the echoes of an on-axis point, at `relative_peak` times the peak of `ECHOES`."""
    echoes = simulate(Scene(np.array([[0, 0, depth_m]]), np.ones(1)), ACQUISITION)
    return echoes * (relative_peak * ECHOES.abs().max() / echoes.abs().max())


def make_faulty_frame(kind, seed):
    receiver_noise = 0.1 * ECHOES.std() * make_gaussian_noise(*ECHOES.shape, seed=seed)
    match kind:
        case "air":
            return receiver_noise
        case "air with ring-down":
            return receiver_noise + simulate_point(depth_m=0.001, relative_peak=3)
        case "wire":
            return receiver_noise + simulate_point(depth_m=0.015, relative_peak=3)
        case "spikes":
            return make_spikes(ECHOES, seed=seed)
        case "dead edge transmitter":
            element_errors = ElementErrors(0, DEAD_EDGE_TRANSMIT_GAINS, 1)
            return receiver_noise + simulate(SCENE, ACQUISITION, flaws=element_errors)


def create_scanner(method="wave", **options):
    return Scanner(Plan(ACQUISITION, method, device=DEVICE), samples=0, **options)


def process_frames(scanner, frames):
    """Return the output of each frame, waiting for any background calibration after each."""
    outputs = []
    for frame in frames:
        outputs.append(scanner.process(frame))
        scanner.wait()
    return outputs


@cache
def compute_reference_output(method="wave"):
    """Return the output of a new scanner for `FRAME`."""
    with create_scanner(method) as scanner:
        return scanner.process(FRAME)


def assert_matches_new_scanner(actual, method="wave"):
    """Compare the overall error, the error of transmit element 0 and the reference level."""
    expected = compute_reference_output(method)
    assert (actual.error, actual.has_contact) == (None, True)
    assert compute_error_db(actual.mean, TRUTH) < compute_error_db(expected.mean, TRUTH) + 0.5
    expected_edge_error_db = compute_error_db(expected.mean[0], TRUTH[0])
    assert compute_error_db(actual.mean[0], TRUTH[0]) < expected_edge_error_db + 1
    assert abs(20 * np.log10(actual.white / expected.white)) < 1


@pytest.mark.parametrize(
    "kind", ["air", "air with ring-down", "wire", "spikes", "dead edge transmitter"]
)
def test_scanner_recovers_from_faulty_first_frames(kind):
    faulty_frame_count = 4 if kind == "air" else 1
    faulty_frames = [make_faulty_frame(kind, seed) for seed in range(faulty_frame_count)]
    with create_scanner() as scanner:
        faulty_outputs = process_frames(scanner, faulty_frames)
        outputs = process_frames(scanner, [FRAME] * 5)
    if "air" in kind:
        assert {(output.error, output.has_contact) for output in faulty_outputs} == {(None, False)}
    if "dead" in kind:
        assert faulty_outputs[0].calibration.transmit_gains[0] < 0.5
    assert_matches_new_scanner(outputs[0])
    assert_matches_new_scanner(outputs[-1])
    assert not outputs[-1].is_stale


@pytest.mark.parametrize("kind", ["air", "wire", "dead edge transmitter"])
def test_output_after_faulty_interval_equals_output_before_it(kind):
    faulty_frames = [make_faulty_frame(kind, seed) for seed in range(5)]
    with create_scanner() as scanner:
        expected = scanner.process(FRAME)
        faulty_outputs = process_frames(scanner, faulty_frames)
        actual = scanner.process(FRAME)
    if kind == "air":
        contacts_and_levels = {(output.has_contact, output.white) for output in faulty_outputs}
        assert contacts_and_levels == {(False, expected.white)}
    if "dead" in kind:
        assert faulty_outputs[0].is_stale
        assert faulty_outputs[-1].calibration.transmit_gains[0] < 0.5
    assert not actual.is_stale
    assert compute_error_db(actual.mean, expected.mean) < -60
    assert_matches_new_scanner(actual)


def test_linear_method_reports_contact_and_recovers_from_start_in_air():
    with create_scanner("tikhonov") as scanner:
        air_output, tissue_output = process_frames(scanner, [make_faulty_frame("air", 0), FRAME])
    assert air_output.has_contact is False
    assert_matches_new_scanner(tissue_output, "tikhonov")


@pytest.mark.parametrize("peak_m_s", [0.01, 0.02])
def test_scanner_detects_onset_of_slow_motion(peak_m_s):
    scatterer_x_m, _, scatterer_z_m = SCENE.positions_m.T
    scatterer_velocity_m_s = compute_compression_velocity_m_s(
        scatterer_x_m, scatterer_z_m, seed=2, peak_m_s=peak_m_s
    )
    moving_echoes = simulate_moving_scene(SCENE, scatterer_velocity_m_s, ACQUISITION)
    moving_frame = add_noise(moving_echoes, snr_db=30)
    with create_scanner(image=False) as scanner:
        static_output = scanner.process(add_noise(ECHOES, snr_db=30))
        outputs = process_frames(scanner, [moving_frame] * 4)
        grid = scanner.plan.velocity_grid
    assert (outputs[0].is_stale, outputs[-1].is_stale) == (True, False)
    static_error_db = compute_error_db(static_output.mean, TRUTH)
    assert compute_error_db(outputs[-1].mean, TRUTH) < static_error_db + 1

    z_m, x_m = np.meshgrid(grid.z_m, grid.x_m, indexing="ij")
    region_mask = (abs(x_m) < 0.6 * z_m) & (z_m > 6e-3) & (np.hypot(x_m, z_m) < 0.022)
    expected_velocity_m_s = compute_compression_velocity_m_s(x_m, z_m, seed=2, peak_m_s=peak_m_s)
    errors_m_s = outputs[-1].velocity_m_s.cpu().numpy() - expected_velocity_m_s
    assert np.sqrt(np.mean(errors_m_s[region_mask] ** 2)) < 0.2 * peak_m_s


def test_budgeted_scanner_gives_equal_results_for_equal_frames():
    """Any difference between the results would pass a Doppler clutter filter as flow."""
    with create_scanner(image=False, budget_ms=1e-3) as scanner:
        outputs = process_frames(scanner, [FRAME] * 5)
    expected = outputs[1].mean  # the budget does not apply to the first frame
    errors_db = [
        compute_error_db(output.mean + COMPARISON_OFFSET, expected) for output in outputs[2:]
    ]
    assert max(errors_db) < -80
