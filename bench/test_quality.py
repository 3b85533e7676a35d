"""The wave prior's quality targets with default options. Each recovery is also timed."""

import math

import pytest

from bench.cases import SCENE_NAMES, simulate_benchmark_case
from dbrefocus import Plan
from dbrefocus.imaging.metrics import correlation, nmse_db
from dbrefocus.simulation.simulator import make_phase_screen

#: Family, transmit count, SNR in dB, and minimum correlation.
TARGETS = [
    ("random", 16, math.inf, 0.9991),
    ("random", 4, 10, 0.97),
    ("diverging", 4, 10, 0.97),
    ("plane", 8, 10, 0.97),
    ("hadamard", 4, 10, 0.94),
    ("focused", 8, 10, 0.88),
    ("focused", 32, 10, 0.99),
    ("hadamard", 80, 10, 0.995),
    ("hadamard", 80, math.inf, 1 - 1e-4),
]


@pytest.mark.parametrize(("family", "n_transmits", "snr_db", "target"), TARGETS)
@pytest.mark.parametrize("scene_name", SCENE_NAMES)
def test_wave_quality_meets_target(
    benchmark, report, device, scene_name, family, n_transmits, snr_db, target
):
    acquisition, frame, truth = simulate_benchmark_case(scene_name, family, n_transmits, snr_db)
    result = benchmark.pedantic(Plan(acquisition, device=device), (frame,), rounds=1)
    actual_correlation = correlation(result.mean, truth)
    error_db = nmse_db(result.mean, truth)
    tikhonov_correlation = correlation(
        Plan(acquisition, "tikhonov", device=device)(frame).mean, truth
    )
    report(
        correlation=actual_correlation,
        nmse_db=error_db,
        tikhonov=tikhonov_correlation,
        steps=result.estimates["iterations"],
    )
    assert actual_correlation >= target
    assert error_db <= 10 * math.log10(1 - target**2) + 0.5  # detects a wrong gain
    if n_transmits == 80 and snr_db == math.inf:
        assert error_db <= -40


@pytest.mark.parametrize(("fault", "target"), [("speed", 0.97), ("screen", 0.96), ("none", 0.99)])
@pytest.mark.parametrize("scene_name", SCENE_NAMES)
def test_self_calibration_meets_target(benchmark, report, device, scene_name, fault, target):
    element_errors = (
        make_phase_screen(80, 30e-9, int(scene_name[-3:])) if fault == "screen" else None
    )
    speed_m_s = 1480 if fault == "speed" else 1540
    acquisition, frame, truth = simulate_benchmark_case(
        scene_name, "random", 16, element_errors=element_errors, sound_speed_m_s=speed_m_s
    )
    result = benchmark.pedantic(Plan(acquisition, device=device), (frame,), rounds=1)
    actual_correlation = correlation(result.mean, truth)
    uncalibrated_correlation = correlation(
        Plan(acquisition, device=device, calibrate=False)(frame).mean, truth
    )
    report(
        correlation=actual_correlation,
        uncalibrated=uncalibrated_correlation,
        speed=result.calibration.sound_speed_m_s,
    )
    assert actual_correlation >= max(target, uncalibrated_correlation - 0.005)
    assert result.calibration.sound_speed_m_s == pytest.approx(speed_m_s, abs=10)
