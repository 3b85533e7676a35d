"""The flow prior's quality targets, with the shipped weights."""

import pytest

from bench.cases import SCENE_NAMES, simulate_benchmark_case
from dbrefocus import FlowOptions, Plan
from dbrefocus.engine.linear.decoders import GAMMA_CANDIDATES
from dbrefocus.evaluation.uncertainty import compute_variance_error_ratio
from dbrefocus.imaging.metrics import correlation, nmse_db


def compute_oracle_correlation(acquisition, frame, truth, device):
    """Return Tikhonov's best correlation over the paper's 26 values of γ."""
    plans = (
        Plan(acquisition, "tikhonov", gamma=gamma, device=device) for gamma in GAMMA_CANDIDATES
    )
    return max(correlation(plan(frame).mean, truth) for plan in plans)


@pytest.mark.parametrize(
    ("family", "n_transmits", "target"),
    [("random", 16, 0.90), ("diverging", 8, 0.75), ("focused", 32, 0.88)],
)
@pytest.mark.parametrize("scene_name", SCENE_NAMES)
def test_flow_meets_correlation_target(
    benchmark, report, device, scene_name, family, n_transmits, target
):
    acquisition, frame, truth = simulate_benchmark_case(scene_name, family, n_transmits)
    plan = Plan(acquisition, "flow", device=device)
    result = benchmark.pedantic(plan, (frame,), rounds=1)
    actual_correlation = correlation(result.mean, truth)
    report(
        correlation=actual_correlation,
        one_sample=correlation(result.samples[0], truth),
        nmse_db=nmse_db(result.mean, truth),
        variance_over_error=compute_variance_error_ratio(result, truth),
        oracle_tikhonov=compute_oracle_correlation(acquisition, frame, truth, device),
        wave=correlation(Plan(acquisition, device=device)(frame).mean, truth),
    )
    assert plan.flow.steps <= 32
    assert actual_correlation >= target


def test_flower_matches_dps_and_dps_beats_tikhonov(benchmark, report, device):
    """Each sampler draws one sample, because the paper's eight take hours on a CPU."""
    acquisition, frame, truth = simulate_benchmark_case("heart_111", "random", 16)
    plan = Plan(acquisition, "flow", device=device, flow=FlowOptions(sampler="dps"))
    dps_mean = benchmark.pedantic(plan, (frame, 1), rounds=1).mean
    flower_mean = Plan(acquisition, "flow", device=device)(frame, 1).mean
    oracle_correlation = compute_oracle_correlation(acquisition, frame, truth, device)
    report(
        dps=correlation(dps_mean, truth),
        dps_nmse_db=nmse_db(dps_mean, truth),
        flower=correlation(flower_mean, truth),
        flower_nmse_db=nmse_db(flower_mean, truth),
        oracle_tikhonov=oracle_correlation,
    )
    assert plan.flow.steps == 1000
    assert correlation(dps_mean, truth) > oracle_correlation
    assert correlation(flower_mean, truth) >= correlation(dps_mean, truth) - 0.01
