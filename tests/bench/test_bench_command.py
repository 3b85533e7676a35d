"""The `bench` command. No test here asserts a measured time."""

import json
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest
from matplotlib.image import imread

from dbrefocus.bench.baseline import Baseline
from dbrefocus.bench.machine import RooflineLimits
from dbrefocus.bench.scene import PRESETS, SimulatedScene
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.simulation.scenes import Scene, heart
from dbrefocus.simulation.simulator import simulate
from dbrefocus.training.presets import FLOW_PRESETS
from tests.files import write_zea
from tests.support import (
    DEVICE,
    REPOSITORY_ROOT,
    make_probe,
    make_small_wire_scene,
)


def test_bench_records_every_part_and_labels_extrapolated_rows(
    run_cli, tmp_path, monkeypatch, capsys
):
    paper = FLOW_PRESETS["paper"]
    small_architecture = replace(
        paper.architecture, widths=(8, 8, 8, 8), blocks=(1, 1, 1, 1), embedding=8, heads=1
    )
    monkeypatch.setitem(FLOW_PRESETS, "paper", replace(paper, architecture=small_architecture))
    monkeypatch.setattr(
        "dbrefocus.bench.scene.heart", lambda seed, depth_m: heart(seed, depth_m, 6000)
    )
    output = tmp_path / "run.json"
    options = ("--depth", 24, "--limit", 0, "--device", DEVICE)
    assert run_cli("bench", "-o", output, "--methods", "wave,flower,tikhonov", *options) == 0
    record = json.loads(output.read_text())
    stdout = capsys.readouterr().out
    wave, flower, tikhonov = record["frames"]
    assert wave["correlation"] > 0.8 > 0.4 > tikhonov["correlation"]
    assert {"survey", "forward", "adjoint", "solver", "output"} < wave["stages_ms"].keys()
    assert "network" in flower["stages_ms"]
    for row in record["frames"]:
        assert row["frames_s"] == pytest.approx(1e3 / row["median_ms"], rel=1e-4)
        assert min(row[key] for key in ("p99_ms", "peak_mb", "gflop_s", "gb_s")) > 0
    for row in record["steps"]:
        assert row["extrapolated"] == (row["steps"] > 2) == ("correlation" not in row)
    assert stdout.count(" extrapolated") >= 2 * 7 + 2
    assert {row["peer"] for row in record["kernels"]} >= {"torch.matmul", "torch.linalg.pinv"}
    assert [row["step_extrapolated"] for row in record["paper"]] == [True, True]
    assert imread(tmp_path / "run.png").std() > 0.05
    assert "--force" in run_cli("bench", "-o", output)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--methods", "flow"], "unknown method"),
        (["--transmits", "81"], "1 to 80 transmits"),
        (["--transmits", "4:spiral"], "unknown transmit family"),
        (["--networks", "torch:fp4"], "unknown precision"),
        (["--parts", "all"], "unknown part"),
    ],
)
def test_bench_rejects_invalid_option_before_any_output(
    run_cli, tmp_path, options, expected_message
):
    assert expected_message in run_cli("bench", "-o", tmp_path / "run.json", *options)
    assert not any(tmp_path.iterdir())


def test_bench_times_recording_and_fails_on_slowdown(run_cli, tmp_path, monkeypatch, capsys):
    acquisition = with_sequence(make_probe(8), "plane", 4)
    frames = [simulate(make_small_wire_scene(), acquisition)]
    transmit_intervals_s = np.full((1, 4), 0.005)
    source = write_zea(
        tmp_path / "in.hdf5", acquisition, frames, time_to_next_transmit=transmit_intervals_s
    )
    monkeypatch.setattr(
        "dbrefocus.bench.run.machine.RooflineLimits.from_device",
        lambda _: RooflineLimits({"fp32": 9}, 9),
    )
    monkeypatch.setattr("dbrefocus.bench.run.save_plot", lambda path, record: path.touch())
    monkeypatch.setattr("cpuinfo.get_cpu_info", dict)

    def run_mocked_bench(name, *runs_ms, options=()):
        """Run `bench` with a mock timer. Each list in `runs_ms` holds one attempt's frame times."""
        runs_s = iter(np.array(runs_ms) / 1e3)
        monkeypatch.setattr(
            "dbrefocus.bench.machine.measure_wall_times_s", lambda *_, **__: list(next(runs_s))
        )
        return run_cli(
            "bench", source, "--methods", "tikhonov", "-o", tmp_path / name, "--force", *options
        )

    assert run_mocked_bench("old.json", [10, 10, 10]) == 0
    record = json.loads((tmp_path / "old.json").read_text())
    (row,) = record["frames"]
    baseline_options = "--baseline", tmp_path / "old.json"
    assert (row["transmits"], row["keeps_up"], row["correlation"]) == (4, True, None)
    assert 0.1 < row["peak_mb"] < 20
    assert datetime.fromisoformat(record["machine"]["date"]) <= datetime.now(UTC)
    assert "commit" in record["machine"]
    assert "50 frames a second" in capsys.readouterr().out
    assert "slower than" in run_mocked_bench(
        "new.json", [25, 25, 25], [26, 26, 26], options=baseline_options
    )
    assert "not met" in capsys.readouterr().out
    assert (
        run_mocked_bench("new.json", [25, 25, 25], [10, 10, 11], options=baseline_options) == 0
    )  # transient load
    assert "inconclusive" in run_mocked_bench(
        "new.json", [9, 13, 17], [9, 13, 17], options=baseline_options
    )
    assert "is the input" in run_mocked_bench("old.json", options=baseline_options)
    assert "none of the cases" in run_mocked_bench(
        "new.json", [9, 9], options=(*baseline_options, "--transmits", 2)
    )
    assert "1 to 4" in run_mocked_bench("new.json", options=("--transmits", 5))
    assert "timed in.hdf5" in run_cli("bench", "-o", tmp_path / "x.json", *baseline_options)


def test_version_1_record_works_as_baseline():
    path = REPOSITORY_ROOT / "tests/stored/bench_v1.json"
    record = json.loads(path.read_text())
    baseline = Baseline(path, "paper", tuple(record["shape"]))
    row = record["frames"][0]
    unchanged_row = row | {"spread_ms": 0, "fixed_steps": 7}
    rate = record["attainable"]["gflop_s"]["fp32"]
    slower_row = unchanged_row | {"median_ms": 5 * row["median_ms"]}
    actual = [
        baseline.compare_case(new_row, gflop_s, record["machine"])["status"]
        for new_row, gflop_s in ((unchanged_row, rate), (slower_row, rate), (slower_row, rate / 5))
    ]
    assert actual == ["alike", "slower", "inconclusive"]


@pytest.mark.parametrize("name", PRESETS)
def test_preset_has_echoes_on_every_element(name):
    scene = SimulatedScene(16, name)
    scene._scene = Scene(scene._scene.positions_m[:2000], scene._scene.amplitudes[:2000])
    levels = scene.get_frame("random", 1)[1].abs().mean(dim=(0, 1))
    assert levels.min() > 0.15 * levels.mean() > 0
