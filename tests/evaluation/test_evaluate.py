"""The `evaluate` command and its modules, on a probe small enough to run every experiment."""

import csv
import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from dbrefocus import Plan
from dbrefocus.engine.linear.decoders import GAMMA_CANDIDATES
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.errors import InputError
from dbrefocus.evaluation import protocol
from dbrefocus.evaluation.oracle import select_oracle_gamma
from dbrefocus.evaluation.scoring import Scorer
from dbrefocus.evaluation.store import ResultStore
from dbrefocus.evaluation.subject import Subject
from dbrefocus.evaluation.summary import find_baseline_shortfalls, select_best_zeta
from dbrefocus.imaging.metrics import correlation
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.support import REPOSITORY_ROOT, make_probe, make_small_heart_scene

TINY_PROTOCOL = protocol.EvaluationProtocol(
    experiments=protocol.PAPER_EXPERIMENTS[1:],
    methods=("wave",),
    n_elements=12,
    n_samples=48,
    test_frames=2,
    families=("focused", "hadamard"),
    counts=(2, 12),
    snrs_db=(10.0, math.inf),
    snr_counts=(12,),
    held_out_counts=(2,),
    variance_families=("focused",),
    variance_counts=(2,),
    draws=2,
)
OPTIONS = "evaluate", "--preset", "tiny", "--experiments", "transmits,snr,variance,held-out"
#: Runs the command line with the tiny preset, in a subprocess.
LAUNCHER = """from dbrefocus.cli import main
from tests.evaluation.test_evaluate import TINY_PROTOCOL, protocol
protocol.PRESETS["tiny"] = TINY_PROTOCOL
main()
"""


@pytest.fixture(autouse=True)
def register_tiny_preset(monkeypatch):
    monkeypatch.setitem(protocol.PRESETS, "tiny", TINY_PROTOCOL)


@pytest.fixture(scope="module")
def completed_directory(tmp_path_factory):
    """The output directory of an evaluation run by two processes."""
    directory = tmp_path_factory.mktemp("evaluation")
    script = directory / "launch.py"
    script.write_text(LAUNCHER)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", script, *OPTIONS, "--output", directory / "out"],
        env=os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)},
        check=True,
    )
    return directory / "out"


def read_results(directory):
    with (directory / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def read_correlations(directory):
    return [float(row["correlation"]) for row in read_results(directory)]


def record_scored_cases(monkeypatch):
    """Return a list that receives every case passed to a `Scorer`."""
    cases = []
    score_case = Scorer.__call__

    def record_and_score(scorer, case, zeta):
        cases.append(case)
        return score_case(scorer, case, zeta)

    monkeypatch.setattr(Scorer, "__call__", record_and_score)
    return cases


def test_evaluate_scores_plots_and_reports_every_experiment(completed_directory):
    rows = read_results(completed_directory)
    page = (completed_directory / "report.html").read_text(encoding="utf-8")
    for name in TINY_PROTOCOL.experiments:
        experiment_rows = [row for row in rows if row["experiment"] == name]
        assert len(experiment_rows) == len(TINY_PROTOCOL.build_cases(name))
        assert (completed_directory / f"{name}.png").read_bytes()[1:4] == b"PNG"
        assert f'id="{name}"' in page
    assert page.count("<img") == page.count('src="data:image/png') == 4
    assert "http" not in page.replace("base64", "\0").split("\0")[0]

    def select_values(key, **case):
        return [float(row[key]) for row in rows if case.items() <= row.items()]

    two_transmits = {"experiment": "transmits", "transmits": "2"}
    assert min(select_values("correlation", **two_transmits, method="wave")) > 0.6
    assert max(select_values("correlation", **two_transmits, method="oracle")) < 0.45
    assert max(select_values("nmse_db", snr_db="inf", family="hadamard", method="adjoint")) < -80
    assert (
        max(
            select_values(
                "held_out_correlation", **two_transmits, family="hadamard", method="oracle"
            )
        )
        < 0.3
    )
    assert all(
        0.7 < coverage < 1 for coverage in select_values("coverage_90", experiment="variance")
    )


def test_single_process_resumes_and_matches_two_processes(
    run_cli, completed_directory, tmp_path, monkeypatch
):
    directory = shutil.copytree(completed_directory, tmp_path / "out")
    deleted_paths = list(directory.glob("cells/test_1_focused_2_*"))
    for path in (*deleted_paths, directory / "results.csv"):
        path.unlink()
    scored_cases = record_scored_cases(monkeypatch)
    assert run_cli(*OPTIONS, "-o", directory) == 0
    assert len(scored_cases) == len(deleted_paths) == 5
    assert read_correlations(directory) == pytest.approx(
        read_correlations(completed_directory), abs=1e-3
    )


def test_evaluate_rejects_directory_with_other_contents(
    run_cli, completed_directory, tmp_path, monkeypatch
):
    (tmp_path / "notes.txt").write_text("mine")
    assert "is not an evaluation directory" in run_cli(*OPTIONS, "-o", tmp_path, "--force")
    monkeypatch.setitem(protocol.PRESETS, "tiny", replace(TINY_PROTOCOL, n_samples=50))
    assert "another n_samples" in run_cli(*OPTIONS, "-o", completed_directory)
    assert json.loads((completed_directory / "evaluation.json").read_text())["format_version"] == 1


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--preset", "fast"], "unknown preset"),
        (["--methods", "wave,magic"], "unknown method 'magic'"),
        (["--experiments", "variance", "--methods", "tsvd"], "posterior samples"),
        (["--preset", "tiny", "--methods", "flower"], "80"),
        (["--weights", "x.safetensors"], "name one with --methods"),
    ],
)
def test_invalid_option_is_rejected_before_any_output(run_cli, tmp_path, options, expected_message):
    assert expected_message in run_cli("evaluate", "-o", tmp_path / "out", *options)
    assert not list(tmp_path.iterdir())


def test_sweep_selects_zeta_and_report_escapes_weights_name(run_cli, tmp_path, monkeypatch):
    weights = Path(
        shutil.copy(Plan(make_probe(80), "flow").weights, tmp_path / "<b>mine.safetensors")
    )
    short_protocol = replace(
        TINY_PROTOCOL,
        n_samples=16,
        methods=("dps",),
        families=("random",),
        counts=(16,),
        test_frames=1,
        tuning_frames=1,
        zetas=(0.01, 3.0, 1000.0),
        dps_steps=4,
        flow_samples=1,
    )
    monkeypatch.setitem(protocol.PRESETS, "tiny", short_protocol)
    options = "--preset", "tiny", "--experiments", "zeta,transmits", "--weights", weights
    assert run_cli("evaluate", "-o", tmp_path / "out", *options) == 0
    rows = [row for row in read_results(tmp_path / "out") if row["method"] == "dps"]
    assert [(row["split"], row["zeta"], row["diverged"]) for row in rows] == [
        ("tuning", "0.01", ""),
        ("tuning", "3.0", ""),
        ("tuning", "1000.0", "True"),
        ("test", "3.0", ""),
    ]
    assert "&lt;b&gt;mine" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_tuning_and_test_splits_have_different_scenes():
    tuning_truth = Subject(make_probe(4), "tuning", 0).truth
    test_truth = Subject(make_probe(4), "test", 0).truth
    assert not torch.equal(tuning_truth, test_truth)


def test_paper_preset_has_published_case_counts():
    paper = protocol.PRESETS["paper"]
    assert len({case.frame for case in paper.build_cases("zeta")}) == 50
    assert len(paper.build_cases("transmits")) == 100 * 6 * 8 * 5
    assert len(paper.build_cases("snr")) == 100 * 2 * 2 * 6 * 5


@pytest.mark.parametrize(("family", "snr_db"), [("focused", 10), ("random", 30)])
def test_oracle_selects_gamma_with_best_correlation(family, snr_db):
    acquisition = with_sequence(make_probe(12), family, 12)
    truth = simulate(make_small_heart_scene(), make_probe(12))
    frame = add_noise(simulate(make_small_heart_scene(), acquisition), snr_db)
    scores = {
        gamma: correlation(Plan(acquisition, "tikhonov", gamma=gamma)(frame).mean, truth)
        for gamma in GAMMA_CANDIDATES
    }
    selected_gamma = select_oracle_gamma(Plan(acquisition, "adjoint").encoding, frame, truth)
    assert scores[selected_gamma] > max(scores.values()) - 1e-4 > min(scores.values()) + 0.05


def test_shortfall_is_listed_and_diverged_zeta_is_never_selected():
    def make_row(method, nmse_db, **overrides):
        scores = {"correlation": 0.9, "nmse_db": nmse_db, "psnr_db": 20, "ssim": 0.5}
        return {"family": "wide", "transmits": 4, "method": method, **scores, **overrides}

    baseline_rows = [make_row("adjoint", -1), make_row("oracle", -9)]
    assert not find_baseline_shortfalls("transmits", [make_row("wave", -8.95), *baseline_rows])
    (shortfall,) = find_baseline_shortfalls("transmits", [make_row("wave", -8), *baseline_rows])
    assert (shortfall["decoder"], shortfall["its value"]) == ("oracle", -9)
    sweep = [
        make_row("dps", 0, zeta=1),
        make_row("dps", 0, zeta=9, correlation=1),
        make_row("dps", 0, zeta=9, diverged=True),
    ]
    assert select_best_zeta(sweep) == 1


def test_tissue_and_motion_are_scored_on_request(run_cli, tmp_path, monkeypatch):
    pytest.importorskip("deepwave")
    monkeypatch.setitem(
        protocol.PRESETS, "tiny", replace(TINY_PROTOCOL, test_frames=1, n_samples=64)
    )
    options = "--preset", "tiny", "--experiments", "tissue,motion", "-o", tmp_path / "out"
    assert run_cli("evaluate", *options) == 0
    rows = [row for row in read_results(tmp_path / "out") if row["method"] == "wave"]
    assert {row["medium"] for row in rows} == {"uniform", "wall", "reverberant wall", "moving"}
    assert all(float(row["correlation"]) > 0.8 for row in rows)
    assert all(float(row["velocity_error"]) < 0.3 for row in rows if row["medium"] == "moving")
    assert (tmp_path / "out/motion.png").exists()


def test_corrupt_score_files_are_recomputed(run_cli, completed_directory, tmp_path, monkeypatch):
    directory = shutil.copytree(completed_directory, tmp_path / "out")
    empty, edited, without_digest, copied, intact = directory.glob("cells/test_1_focused_2_*")
    empty.write_bytes(b"")
    record = json.loads(edited.read_text())
    record["scores"]["correlation"] = 0.123
    edited.write_text(json.dumps(record))
    without_digest.write_text('{"kind": "dbrefocus evaluate", "format_version": 1, "scores": {}}')
    shutil.copy(intact, copied)
    scored_cases = record_scored_cases(monkeypatch)
    assert run_cli(*OPTIONS, "-o", directory) == 0
    assert len(scored_cases) == 4
    assert read_correlations(directory) == pytest.approx(
        read_correlations(completed_directory), abs=1e-3
    )


@pytest.mark.parametrize("text", [None, "", '{"kind": "dbrefocus evaluate", "format_version": 1}'])
def test_corrupt_settings_are_reported_and_force_restarts(completed_directory, tmp_path, text):
    store = ResultStore(shutil.copytree(completed_directory, tmp_path / "out"))
    path = tmp_path / "out/evaluation.json"
    path.unlink()
    if text is not None:
        path.write_text(text)
    with pytest.raises(InputError, match=r"evaluation\.json.*--force"):
        store.start_or_resume({"n_samples": 48}, force=False)
    assert any(tmp_path.glob("out/cells/*"))
    store.start_or_resume({"n_samples": 48}, force=True)
    assert json.loads(path.read_text())["settings"] == {"n_samples": 48}
    assert not any(tmp_path.glob("out/cells/*"))
