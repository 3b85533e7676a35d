"""The NMSE gain of the joined prior over the wave prior, with the shipped weights."""

import pytest

from bench.cases import SCENE_NAMES, simulate_benchmark_case
from dbrefocus import Plan
from dbrefocus.imaging.metrics import nmse_db

TARGET_GAIN_DB = 1


@pytest.mark.parametrize("n_transmits", [1, 2, 4])
@pytest.mark.parametrize("family", ["random", "focused"])
@pytest.mark.parametrize("scene_name", SCENE_NAMES)
def test_joined_improves_on_wave(benchmark, report, device, scene_name, family, n_transmits):
    """`joined` runs more iterations, so only its gain at equal iterations is due to the network."""
    acquisition, frame, truth = simulate_benchmark_case(scene_name, family, n_transmits)
    joined = benchmark.pedantic(Plan(acquisition, "joined", device=device), (frame,), rounds=1)
    joined_db = nmse_db(joined.mean, truth)
    wave_db = nmse_db(Plan(acquisition, device=device)(frame).mean, truth)
    matched_plan = Plan(acquisition, device=device, iterations=int(joined.estimates["iterations"]))
    matched_wave_db = nmse_db(matched_plan(frame).mean, truth)
    report(
        wave_nmse_db=wave_db,
        gain_db=wave_db - joined_db,
        at_equal_steps_db=matched_wave_db - joined_db,
    )
    assert joined_db < wave_db
    assert matched_wave_db - joined_db >= TARGET_GAIN_DB
