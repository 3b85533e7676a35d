"""The `verify` command."""

import json
from dataclasses import replace

import pytest
import torch

from dbrefocus import kernels
from tests.support import (
    DEVICE,
)

VERIFY = "verify", "--device", DEVICE, "--no-networks"


def corrupt_kernel_output(monkeypatch, name, transform):
    """Make the commands use kernels in which `transform` is applied to the output of `name`."""
    tuned_kernels = kernels.select_kernels(DEVICE)
    kernel = getattr(tuned_kernels, name)
    corrupt_kernels = replace(
        tuned_kernels, **{name: lambda *operands: transform(kernel(*operands))}
    )
    monkeypatch.setattr(
        "dbrefocus.cli.custom_kernels.select_kernels", lambda device: corrupt_kernels
    )


def test_verify_passes_then_detects_regression_within_tolerance(
    run_cli, tmp_path, monkeypatch, capsys
):
    assert run_cli(*VERIFY, "-o", tmp_path / "before.json") == 0
    rows = json.loads((tmp_path / "before.json").read_text())["checks"]
    assert {row["subject"] for row in rows} > {*kernels.KERNEL_NAMES, "tikhonov", "wave"}
    assert all(row["error_db"] < row["tolerance_db"] for row in rows)
    corrupt_kernel_output(monkeypatch, "scatter", lambda traces: traces.mul_(1 + 2.8e-5))
    assert "checks failed: scatter on" in run_cli(*VERIFY, "--baseline", tmp_path / "before.json")
    stdout = capsys.readouterr().out
    assert "regression" in stdout
    assert "miss" not in stdout


@pytest.mark.parametrize(
    ("name", "transform"),
    [("matmul", torch.conj_physical), ("echo_adjoint", lambda x: x * torch.nan)],
)
def test_verify_detects_incorrect_kernel(run_cli, monkeypatch, name, transform):
    monkeypatch.setattr("dbrefocus.verify.run.build_engine_checks", lambda device: [])
    corrupt_kernel_output(monkeypatch, name, transform)
    assert f"checks failed: {name} on" in run_cli(*VERIFY)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[1", "not a JSON file"),
        ('{"kind": "dbrefocus bench"}', "not a file that 'dbrefocus verify' wrote"),
        ('{"kind": "dbrefocus verify", "format_version": 2}', "newer dbrefocus"),
        ('{"kind": "dbrefocus verify", "format_version": 1, "checks": [{}]}', "incomplete"),
    ],
)
def test_verify_rejects_invalid_baseline(run_cli, tmp_path, text, expected_message):
    (tmp_path / "baseline.json").write_text(text)
    assert expected_message in run_cli(*VERIFY, "--baseline", tmp_path / "baseline.json")
