"""Power Doppler from recovered frames and from `Plan.ensemble`, on a small probe."""

from functools import cache

import numpy as np
import pytest
import torch

from dbrefocus import Beamformer, ImageGrid, InputError, Plan, Scanner
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.scenes import Scene
from dbrefocus.simulation.simulator import simulate
from tests.engine.wave.test_calibration import PROBE, simulate_unaberrated_case
from tests.support import DEVICE, compute_error_db

GRID = ImageGrid(np.linspace(-7e-3, 7e-3, 57), np.linspace(6e-3, 22e-3, 81))
VESSEL_DEPTH_M = 0.014


@cache
def simulate_vessel_ensemble(family, snr_db):
    """Return an acquisition and eight frames of static tissue, with blood 30 dB below it."""
    rng = np.random.default_rng(7)
    acquisition = with_sequence(PROBE, family, 4)
    positions_m = rng.uniform([-0.012, 0, 0.003], [0.012, 0, 0.025], (3000, 3))
    amplitudes = rng.standard_normal(3000) * positions_m[:, 2] ** 2
    is_blood = np.abs(positions_m[:, 2] - VESSEL_DEPTH_M) < 1.5e-3
    tissue_frame = simulate(Scene(positions_m[~is_blood], amplitudes[~is_blood]), acquisition)
    frames = []
    for frame_index in range(8):
        displacement_m = np.array([2e-4, 0, 3e-5]) * frame_index
        blood = Scene(positions_m[is_blood] + displacement_m, amplitudes[is_blood] / 10**1.5)
        frame = tissue_frame + simulate(blood, acquisition)
        frames.append(add_noise(frame, snr_db, frame_index, ramp_db=0))
    return acquisition, frames


def compute_doppler_contrast_db(beamformer, frames):
    """Return the slow-time variance inside the vessel, relative to that of the tissue."""
    images = torch.stack([beamformer(frame) for frame in frames]).cpu()
    power_by_depth = images.var(dim=0).mean(dim=1)
    distance_m = (GRID.z_m - VESSEL_DEPTH_M).abs()
    vessel_power = power_by_depth[distance_m < 1e-3].mean()
    tissue_power = power_by_depth[distance_m > 3e-3].mean()
    return float(10 * (vessel_power / tissue_power).log10())


@pytest.mark.parametrize("family", ["random", "diverging"])
def test_plan_and_scanner_add_no_spurious_flow(family):
    acquisition, frames = simulate_vessel_ensemble(family, np.inf)
    beamformer = Beamformer(PROBE, GRID, device=DEVICE)
    min_contrast_db = compute_doppler_contrast_db(Beamformer(acquisition, GRID), frames) - 1

    with Scanner(Plan(acquisition, device=DEVICE), samples=0, image=False) as scanner:
        scanner_means = [scanner.process(frame).mean for frame in frames]
    assert compute_doppler_contrast_db(beamformer, scanner_means) > min_contrast_db

    plan = Plan(acquisition, device=DEVICE)
    plan_means = [plan(frame).mean for frame in frames]
    assert compute_doppler_contrast_db(beamformer, plan_means) > min_contrast_db


@pytest.mark.parametrize("method", ["wave", "tikhonov"])
def test_ensemble_is_linear_in_frame_differences(method):
    acquisition, frames = simulate_vessel_ensemble("random", 45)
    plan = Plan(acquisition, method, device=DEVICE)
    means = plan.ensemble([*frames[:3], frames[0] + 2 * (frames[1] - frames[2])])
    assert compute_error_db(means[3] - means[0], 2 * (means[1] - means[2])) < -45


def test_ensemble_has_higher_doppler_contrast_than_delay_and_sum():
    acquisition, frames = simulate_vessel_ensemble("random", 45)
    means = Plan(acquisition, device=DEVICE).ensemble(torch.stack(frames).numpy())
    baseline_db = compute_doppler_contrast_db(Beamformer(acquisition, GRID), frames)
    actual_db = compute_doppler_contrast_db(Beamformer(PROBE, GRID, device=DEVICE), means)
    assert actual_db > baseline_db + 3


def test_ensemble_recovers_equal_or_opposite_frames_and_rejects_single_frame():
    frame, truth = simulate_unaberrated_case()
    plan = Plan(with_sequence(PROBE, "random", 8), device=DEVICE)
    for sign in (-1, 1):
        assert compute_error_db(plan.ensemble([frame, sign * frame])[1], sign * truth) < -14
    with pytest.raises(InputError, match="two frames"):
        plan.ensemble([frame])
