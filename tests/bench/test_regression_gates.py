"""`bench` and `verify` as regression gates. The clock is a mock, so no test depends on a time."""

import json
import math
import subprocess
import sys
from functools import reduce
from operator import getitem

import pytest

from dbrefocus import InputError
from dbrefocus.bench.baseline import Baseline
from dbrefocus.bench.frames import BenchCase
from dbrefocus.bench.machine import RooflineLimits
from dbrefocus.bench.sketch import compute_sketch, is_within_distance
from dbrefocus.cli.custom_kernels import load_kernels
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.simulation.scenes import heart
from dbrefocus.simulation.simulator import simulate
from dbrefocus.verify.baseline import read_baseline_errors
from dbrefocus.verify.kernel_checks import build_kernel_checks
from tests.files import write_zea
from tests.support import REPOSITORY_ROOT, make_gaussian_noise, make_probe, make_small_wire_scene

BENCH_V1 = REPOSITORY_ROOT / "tests/stored/bench_v1.json"
VERIFY_V1 = REPOSITORY_ROOT / "tests/stored/verify_v1.json"
SHAPE = 80, 512, 80
SIMULATED_CASE = (
    "--methods",
    "tikhonov",
    "--transmits",
    "4:focused",
    "--depth",
    16,
    "--parts",
    "frames",
)
VERIFY = "verify", "--device", "cpu", "--no-networks"
CONTROL_SEQUENCES = "\x1b]0;title\x07\x1b[2J\x9b31m[/bold]"


@pytest.fixture(autouse=True)
def shorten_commands(monkeypatch):
    """Mock the clock and the machine, use few scatterers, and run only the `matmul` checks."""
    checks = [check for check in build_kernel_checks() if check.subject == "matmul"]
    monkeypatch.setattr("dbrefocus.verify.run.build_kernel_checks", checks.copy)
    monkeypatch.setattr("dbrefocus.verify.run.build_engine_checks", lambda device: [])
    monkeypatch.setattr(
        RooflineLimits, "from_device", lambda device: RooflineLimits({"fp32": 9}, 9)
    )
    monkeypatch.setattr("dbrefocus.bench.machine.measure_wall_times_s", lambda *_, **__: [0.01] * 3)
    monkeypatch.setattr("dbrefocus.bench.run.save_plot", lambda path, record: path.touch())
    monkeypatch.setattr("dbrefocus.bench.scene.heart", lambda *args, **kwargs: heart(1, 0.1, 300))
    monkeypatch.setattr("cpuinfo.get_cpu_info", dict)


@pytest.fixture
def write_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # rewrites may share an mtime and size

    def write_kernels(source):
        path = tmp_path / "custom.py"
        path.write_text(source)
        return path

    return write_kernels


@pytest.fixture
def recording(tmp_path):
    acquisition = with_sequence(make_probe(8), "plane", 4)
    return write_zea(
        tmp_path / "in.hdf5", acquisition, [simulate(make_small_wire_scene(), acquisition)]
    )


def write_edited_record(source, directory, field, value):
    """Copy the record at `source` with `value` at the dotted path `field`."""
    record = json.loads(source.read_text())
    *parents, last = (int(part) if part.isdecimal() else part for part in field.split("."))
    reduce(getitem, parents, record)[last] = value
    path = directory / "edited.json"
    path.write_text(json.dumps(record))
    return path


@pytest.mark.parametrize("is_recording", [False, True])
def test_bench_fails_incorrect_kernel_and_passes_correct_kernel(
    run_cli, tmp_path, recording, write_kernels, is_recording
):
    case = (recording, "--methods", "tikhonov") if is_recording else SIMULATED_CASE
    assert run_cli("bench", *case, "-o", tmp_path / "old.json") == 0
    options = "-o", tmp_path / "new.json", "--force", "--baseline", tmp_path / "old.json"

    def compare_kernel(expression):
        path = write_kernels(f"def matmul(a, b):\n    return {expression}\n")
        return run_cli("bench", *case, *options, "--kernels", path)

    assert compare_kernel("a @ b") == 0
    assert ("changed against" if is_recording else "worse than") in compare_kernel("0 * (a @ b)")
    # The NMSE here is near 0 dB, so neither score detects a wrong sign.
    assert "changed against" in compare_kernel("-(a @ b)")


def test_bench_fails_kernel_that_breaks_only_the_image(
    run_cli, tmp_path, recording, write_kernels, monkeypatch
):
    case = BenchCase("tikhonov", 4, "recorded", image=True)
    monkeypatch.setattr("dbrefocus.bench.run.build_default_cases", lambda *_: [case])
    assert run_cli("bench", recording, "-o", tmp_path / "old.json") == 0
    path = write_kernels(
        "from dbrefocus import Kernels\n"
        "delay_and_sum = lambda table, traces: Kernels.on().delay_and_sum(table, traces).flip(-1)"
    )
    options = "-o", tmp_path / "new.json", "--baseline", tmp_path / "old.json"
    assert "dB: image)" in run_cli("bench", recording, *options, "--kernels", path)


def test_bench_fails_non_finite_result_without_baseline(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("dbrefocus.bench.frames.nmse_db", lambda *_: math.nan)
    assert "not finite in nmse_db" in run_cli("bench", *SIMULATED_CASE, "-o", tmp_path / "run.json")


@pytest.mark.parametrize(
    ("changes", "expected_status"),
    [
        ({}, "alike"),
        ({"median_ms": 50}, "faster"),
        ({"median_ms": 130}, "slower"),
        ({"median_ms": 200, "spread_ms": 160, "frames": 3}, "inconclusive"),
        ({"spread_ms": 30, "frames": 4}, "inconclusive"),
        ({"spread_ms": 30, "frames": 200}, "alike"),
        ({"frames": 1}, "inconclusive"),
        ({"transmits": 5}, "inconclusive"),
        ({"device": "another"}, "inconclusive"),
        ({"threads": 64}, "inconclusive"),
        ({"rate_ratio": 1 / 86, "median_ms": 5000}, "inconclusive"),
        ({"rate_ratio": 1 / 1.5, "median_ms": 150}, "inconclusive"),
        ({"rate_ratio": 1.5}, "inconclusive"),
        ({"correlation": 0.98, "nmse_db": -14}, "alike"),
        ({"correlation": 0.23, "median_ms": 50}, "worse"),
        ({"correlation": 0.97, "device": "another"}, "worse"),
        ({"nmse_db": -12.5}, "worse"),
        ({"correlation": math.nan}, "worse"),
        ({"sketches": {"variance": [math.inf]}}, "worse"),
    ],
)
def test_comparison_returns_expected_status(tmp_path, changes, expected_status):
    record = json.loads(BENCH_V1.read_text())
    row = record["frames"][0] | {"median_ms": 100, "spread_ms": 1, "fixed_steps": 7}
    baseline = Baseline(write_edited_record(BENCH_V1, tmp_path, "frames.0", row), "paper", SHAPE)
    gflop_s = record["attainable"]["gflop_s"]["fp32"] * changes.get("rate_ratio", 1)
    actual = baseline.compare_case(row | changes, gflop_s, record["machine"] | changes)
    assert actual["status"] == expected_status


@pytest.mark.parametrize(("gain_db", "expected_status"), [(0, "changed"), (1, "alike")])
def test_changed_mean_passes_only_if_better(tmp_path, gain_db, expected_status):
    record = json.loads(BENCH_V1.read_text())
    path = write_edited_record(BENCH_V1, tmp_path, "frames.0.sketches", {"mean": [1] * 32})
    row = record["frames"][0] | {"sketches": {"mean": [1.1] * 32}, "spread_ms": 0}
    row["nmse_db"] -= gain_db
    actual = Baseline(path, "paper", SHAPE).compare_case(row, 171, record["machine"])
    assert actual["status"] == expected_status


def test_baseline_without_quality_is_inconclusive(tmp_path):
    record = json.loads(BENCH_V1.read_text())
    row = record["frames"][0]
    path = write_edited_record(BENCH_V1, tmp_path, "frames.0.correlation", None)
    for actual in (row, row | {"correlation": None}):  # a simulation, and a recording
        comparison = Baseline(path, "paper", SHAPE).compare_case(actual, 171, record["machine"])
        assert comparison["status"] == "inconclusive"


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, "1", [], True])
@pytest.mark.parametrize(
    "field",
    [
        "frames.0.median_ms",
        "frames.0.p99_ms",
        "frames.0.spread_ms",
        "frames.0.correlation",
        "frames.0.nmse_db",
        "attainable.gflop_s.fp32",
        "checks.0.error_db",
    ],
)
def test_invalid_number_in_baseline_is_named(run_cli, tmp_path, field, value):
    is_verify = field.startswith("checks")
    path = write_edited_record(VERIFY_V1 if is_verify else BENCH_V1, tmp_path, field, value)
    command = VERIFY if is_verify else ("bench", "-o", tmp_path / "run.json")
    assert f"{path} is incomplete or invalid: {field}" in run_cli(*command, "--baseline", path)


@pytest.mark.parametrize("field", ["frames", "frames.0", "frames.0.backend", "machine", "shape"])
def test_null_field_is_rejected_by_baseline_and_show(run_cli, tmp_path, field):
    path = write_edited_record(BENCH_V1, tmp_path, field, None)
    assert f"invalid: {field}" in run_cli("bench", "-o", tmp_path / "run.json", "--baseline", path)
    assert "incomplete or invalid" in run_cli("bench", "--show", path)


@pytest.mark.parametrize("error_db", [None, 300])
def test_verify_is_inconclusive_where_baseline_check_had_no_result(
    run_cli, tmp_path, capsys, error_db
):
    path = write_edited_record(VERIFY_V1, tmp_path, "checks.0.error_db", error_db)
    assert "1 of 4 checks failed" in run_cli(*VERIFY, "--baseline", path)
    assert "inconclusive" in capsys.readouterr().out


def test_verify_rejects_baseline_of_another_back_end(run_cli):
    assert "none of the checks" in run_cli(
        *VERIFY, "--baseline", REPOSITORY_ROOT / "results/nvidia-h200/verify.json"
    )


def test_verify_compares_custom_kernel_with_built_in_baseline(run_cli, write_kernels, capsys):
    options = *VERIFY, "--baseline", VERIFY_V1, "--kernels"
    assert run_cli(*options, write_kernels("matmul = lambda a, b: a @ b")) == 0
    lossy = write_kernels("matmul = lambda a, b: a @ b * (1 + 2e-6)")  # −114 dB, within tolerance
    assert "matmul on cpu+custom" in run_cli(*options, lossy)
    assert "regression" in capsys.readouterr().out


@pytest.mark.parametrize(
    "source",
    [
        "def smoth(values, width): pass",
        "das = lambda table, traces: None",
        "from operator import add as echo_adj",
        "def Smooth(values, width): pass\nSmooth(0, 0)",
    ],
)
def test_misspelt_kernel_beside_valid_one_is_rejected(run_cli, tmp_path, write_kernels, source):
    path = write_kernels(f"from torch import matmul\n{source}")
    for command in (VERIFY, ("bench", "-o", tmp_path / "run.json")):
        assert "is not a kernel name" in run_cli(*command, "--kernels", path)


def test_kernel_file_may_hold_helpers_and_imports(write_kernels):
    path = write_kernels(
        "from scipy import signal\nfrom torch import Tensor, bmm\nBLOCK = 8\n"
        "def _unused(): pass\ndef matmul_kernel(a, b): return bmm(a, b)\n"
        "def matmul(a, b): return matmul_kernel(a, b)\n"
    )
    assert load_kernels("cpu", path).matmul.__module__ == "dbrefocus_kernels_custom"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("machine.device", CONTROL_SEQUENCES),
        ("machine.dbrefocus", CONTROL_SEQUENCES),
        ("attainable.gflop_s", {"fp32": 1, CONTROL_SEQUENCES: 1}),
        ("frames.0.family", CONTROL_SEQUENCES),
        ("frames.0.stages_ms", {CONTROL_SEQUENCES: 1}),
        ("format_version", CONTROL_SEQUENCES),
        ("scene", CONTROL_SEQUENCES),
    ],
)
def test_stored_text_is_printed_escaped(run_cli, tmp_path, capsys, field, value):
    path = write_edited_record(BENCH_V1, tmp_path, field, value)
    option = "--baseline" if field == "scene" else "--show"
    text = (
        str(run_cli("bench", "-o", tmp_path / "run.json", option, path)) + capsys.readouterr().out
    )
    assert r"\x1b]0;title\x07\x1b[2J\x9b31m[/bold]" in text
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "path", sorted(REPOSITORY_ROOT.glob("results/*/*.json")), ids=lambda path: path.parent.name
)
def test_published_result_opens_as_baseline(path):
    record = json.loads(path.read_text())
    if "checks" in record:
        assert len(read_baseline_errors(path)) == len(record["checks"])
    else:
        assert all(map(Baseline(path, "paper", SHAPE).has_case, record["frames"]))
        with pytest.raises(InputError, match="timed paper"):
            Baseline(path, "linear128", SHAPE)


def test_sketch_estimates_distance():
    expected, error = make_gaussian_noise(2, 50, 400)
    for error_db, is_within in ((-33, True), (-21, False)):
        actual = compute_sketch(expected + 10 ** (error_db / 20) * error)
        assert is_within_distance(actual, compute_sketch(expected), -27) == is_within


def test_only_baseline_needs_pydantic():
    program = (
        "import sys; sys.modules['pydantic'] = None\n"
        "import dbrefocus.api, dbrefocus.cli.bench, dbrefocus.cli.verify, dbrefocus.cli.evaluate\n"
        "dbrefocus.cli.main()"
    )
    command = [sys.executable, "-c", program, *VERIFY, "--baseline", VERIFY_V1]
    completed = subprocess.run(
        command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=False
    )
    assert completed.stderr.startswith("error: this command needs the module 'pydantic'")
