"""Quality targets in tissue: under body walls, and with motion between transmits."""

from dataclasses import replace

import pytest

from dbrefocus import Beamformer, Plan
from dbrefocus.engine.sequences import phased_array, with_sequence
from dbrefocus.evaluation.subject import Subject
from dbrefocus.evaluation.uncertainty import compute_uncertainty_scores
from dbrefocus.imaging.metrics import correlation
from dbrefocus.io.formats import open_recording
from dbrefocus.simulation.noise import add_noise
from tests.support import get_sample_path

CASES = ("random", 4), ("random", 16), ("diverging", 8)


def recover_and_check_coverage(benchmark, report, plan, frame, truth):
    recovery = benchmark.pedantic(plan, (add_noise(frame, 20), 4))
    beamformer = Beamformer(plan.multistatic, device=plan.kernels)
    coverage = compute_uncertainty_scores(beamformer, recovery, truth)["coverage_90"]
    report(correlation=correlation(recovery.mean, truth), coverage_90=coverage)
    assert 0.85 <= coverage <= 0.95
    return recovery


@pytest.mark.parametrize("wall", ["wall_a", "wall_b"])
@pytest.mark.parametrize(("case", "target"), list(zip(CASES, (0.85, 0.93, 0.9), strict=True)))
def test_body_wall_recovery_meets_target(benchmark, report, device, wall, case, target):
    with open_recording(get_sample_path(f"fullwave/{wall}.hdf5")) as recording:
        probe = replace(recording.acquisition, pulse_delay_s=0.0)
        truth = recording.frame(0)
    plan = Plan(with_sequence(probe, *case, seed=7), device=device)
    recovery = recover_and_check_coverage(benchmark, report, plan, plan.encode(truth).cpu(), truth)
    assert correlation(recovery.mean, truth) >= target


@pytest.mark.parametrize(("case", "target"), list(zip(CASES, (0.95, 0.9, 0.95), strict=True)))
def test_moving_scene_recovery_meets_target(benchmark, report, device, case, target):
    subject = Subject(phased_array(64, 220), "test", 50, "moving")
    acquisition, frame = subject.simulate_frame(*case)
    plan = Plan(acquisition, device=device)
    recovery = recover_and_check_coverage(benchmark, report, plan, frame, subject.truth)
    velocity_error = subject.compute_velocity_error(recovery.velocity_m_s, plan.velocity_grid)
    report(velocity_error=velocity_error)
    assert correlation(recovery.mean, subject.truth) >= target
    assert velocity_error <= 0.1
