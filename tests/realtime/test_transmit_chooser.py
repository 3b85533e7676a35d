"""Adaptive transmit selection with `TransmitChooser`, alone and in a scanner's closed loop."""

import runpy
from dataclasses import replace

import numpy as np
import pytest

from dbrefocus import InputError, Plan, TransmitChooser
from dbrefocus.engine.sequences import interleaved, with_sequence
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.realtime.support import create_linear_scanner, simulate_tissue_frame
from tests.support import (
    DEVICE,
    REPOSITORY_ROOT,
    compute_error_db,
    make_probe,
    make_small_heart_scene,
)

BRIGHT_SECTOR_ANGLE_RAD = 0.4


def make_bright_sector_scene():
    """Return a scene that is attenuated beyond 0.12 rad from `BRIGHT_SECTOR_ANGLE_RAD`."""
    scene = make_small_heart_scene()
    x_m, _, z_m = scene.positions_m.T
    is_in_sector = abs(np.arctan2(x_m, z_m) - BRIGHT_SECTOR_ANGLE_RAD) < 0.12
    return replace(scene, amplitudes=scene.amplitudes * np.where(is_in_sector, 1, 0.03))


def test_chooser_selects_beams_in_bright_sector():
    candidates = with_sequence(make_probe(), "focused", 32)
    beam_angles_rad = np.linspace(-np.pi / 4, np.pi / 4, 32)
    scene = make_bright_sector_scene()
    echoes = simulate(scene, candidates)
    truth = simulate(scene, make_probe())
    uniform_beams = interleaved(2, 32)
    noise = add_noise(echoes[uniform_beams]) - echoes[uniform_beams]

    def recover_beams(beams):
        return Plan(candidates.select(beams), device=DEVICE)(echoes[beams] + noise)

    uniform_result = recover_beams(uniform_beams)
    chooser = TransmitChooser(candidates)
    selected_beams = chooser(uniform_result, 2)
    assert all(abs(beam_angles_rad[selected_beams] - BRIGHT_SECTOR_ANGLE_RAD) < 0.13)
    selected_error_db = compute_error_db(recover_beams(selected_beams).mean, truth)
    assert selected_error_db < compute_error_db(uniform_result.mean, truth) - 2

    additional_beams = chooser(uniform_result, 3, kept=selected_beams)
    assert set(additional_beams).isdisjoint(selected_beams)

    with pytest.raises(InputError, match="1 to 32 transmits"):
        chooser(uniform_result, 33)
    with pytest.raises(InputError, match="result of the wave prior"):
        chooser(create_linear_scanner().process(simulate_tissue_frame()), 2)


def test_closed_loop_example_switches_beams():
    example = runpy.run_path(str(REPOSITORY_ROOT / "examples/closed_loop.py"))
    probe = make_probe(16, n_samples=120)
    history = example["closed_loop"](probe, count=2, n_frames=12, device=DEVICE)
    beams_by_frame = [beams for beams, _ in history]
    assert beams_by_frame[0] == [4, 12]
    assert beams_by_frame[-1] != [4, 12]
    assert all(nmse_db < -3 for _, nmse_db in history)
