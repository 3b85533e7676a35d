"""Targets for how well the default method's posterior samples predict its errors."""

import pytest

from bench.cases import SCENE_NAMES, simulate_benchmark_case
from dbrefocus import Plan
from dbrefocus.evaluation.uncertainty import (
    compute_uncertainty_scores,
    compute_variance_error_ratio,
)
from dbrefocus.imaging.beamformer import Beamformer

POSTERIOR_SAMPLE_COUNT = 4


def test_variance_matches_squared_error(benchmark, report, device):
    acquisition, frame, truth = simulate_benchmark_case("heart_112", "random", 4)
    result = benchmark.pedantic(Plan(acquisition, device=device), (frame, 2), rounds=1)
    ratio = compute_variance_error_ratio(result, truth)
    report(variance_over_error=ratio)
    assert 0.5 < ratio < 2


@pytest.mark.parametrize("n_transmits", [2, 8])
@pytest.mark.parametrize("scene_name", SCENE_NAMES)
def test_beamformed_deviation_predicts_error(benchmark, report, device, scene_name, n_transmits):
    acquisition, frame, truth = simulate_benchmark_case(scene_name, "focused", n_transmits)
    plan = Plan(acquisition, device=device)
    result = benchmark.pedantic(plan, (frame, POSTERIOR_SAMPLE_COUNT), rounds=1)
    scores = compute_uncertainty_scores(Beamformer(plan.multistatic, device=device), result, truth)
    report(**scores)
    assert 0.85 <= scores["coverage_90"] <= 0.95
    if n_transmits == 8:  # the paper's case
        assert scores["rho"] >= 0.9
