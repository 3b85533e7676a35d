"""The point-scatterer simulator, its scenes and its noise model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dbrefocus.engine.sequences import with_sequence
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate, simulate_truth_and_frame
from tests.support import compute_error_db, make_probe, make_small_wire_scene


def test_single_scatterer_returns_delayed_tone_burst():
    array = make_probe(2, "rf", element_width_m=1e-9)
    scene = scenes.Scene(np.array([[0.004, 0, 0.02]]), np.array([3.0]))
    distances_m = np.linalg.norm(array.element_positions_m - scene.positions_m, axis=1)
    time_s = np.arange(769) / 16e6 - distances_m.sum() / 1540
    burst = (
        np.cos(np.pi * time_s / 1e-6) ** 2
        * np.cos(2 * np.pi * 4e6 * time_s)
        * (abs(time_s) < 0.5e-6)
    )
    expected = 3 * 1e-6 / distances_m.prod() * burst
    assert compute_error_db(simulate(scene, array, scatter_exponent=0)[0, :, 1], expected) < -45


def test_iq_equals_rf_demodulated_from_first_sample():
    starts_s = np.full(4, 3.07e-6)
    rf, iq = (
        simulate(
            make_small_wire_scene(),
            make_probe(4, "rf", start_times_s=starts_s, is_iq=is_iq),
            pulse_cycles=8,
        )
        for is_iq in (False, True)
    )
    remodulated = (iq * torch.exp(0.5j * torch.pi * torch.arange(769))[:, None]).real
    assert compute_error_db(remodulated, rf) < -50


def test_noise_matches_published_snr_profile():
    frame = torch.ones(80, 512, 80, dtype=torch.cfloat)
    power = (add_noise(frame) - frame).abs().square().mean(dim=(0, 2))
    snr_db = -10 * torch.stack([power[0], power[-1], power.mean()]).log10()
    assert snr_db.tolist() == pytest.approx([35.95, 0.94, 10], abs=0.15)


@pytest.mark.parametrize("make_scene", [scenes.heart, scenes.cysts])
def test_scenes_are_seeded_varied_and_inside_sector(make_scene):
    scene = make_scene(1)
    same_seed = make_scene(1)
    other_seed = make_scene(2)
    assert np.array_equal(scene.amplitudes, same_seed.amplitudes)
    assert abs(np.corrcoef(scene.amplitudes, other_seed.amplitudes)[0, 1]) < 0.7
    x_m, _, z_m = scene.positions_m.T
    assert np.all((abs(x_m) <= z_m) & (np.hypot(x_m, z_m) <= 0.1))


@pytest.mark.parametrize("kind", ["iq", "rf"])
def test_combined_simulation_matches_separate_simulations(kind):
    acquisition = with_sequence(make_probe(8, kind), "focused", 3)
    acquisition = replace(
        acquisition, start_times_s=[0, 2e-6, -1e-6], listening=np.arange(24).reshape(3, 8) % 5 > 0
    )
    scene = make_small_wire_scene()
    truth, frame = simulate_truth_and_frame(scene, acquisition)
    assert compute_error_db(truth, simulate(scene, acquisition.to_multistatic())) < -50
    assert compute_error_db(frame, simulate(scene, acquisition)) < -50
