"""`dbrefocus verify`: check the accuracy of each back end, and any regression from a baseline."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import torch
import typer

from dbrefocus.bench import machine
from dbrefocus.cli.custom_kernels import CustomKernels, load_kernels
from dbrefocus.cli.escaping import escape_text
from dbrefocus.cli.options import Force
from dbrefocus.cli.terminal import Row, show_progress, show_table
from dbrefocus.engine.runtime.progress import make_stage_progress
from dbrefocus.errors import InputError
from dbrefocus.io.atomic import write_atomically
from dbrefocus.io.records import write_record
from dbrefocus.verify.run import BaselineErrors, collect_checks, get_check_key, run_checks

_COLUMNS = {
    "back end": "backend",
    "subject": "subject",
    "case": "case",
    "error dB": "error_db",
    "tolerance dB": "tolerance_db",
    "baseline dB": "baseline_db",
    "status": "status",
}


def verify(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the errors as a baseline.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="Also fail on a regression from this baseline.")
    ] = None,
    networks: Annotated[bool, typer.Option(help="Also check exported networks.")] = True,
    device: Annotated[
        str | None, typer.Option(help="Check only this device.", show_default="all")
    ] = None,
    kernels: CustomKernels = None,
    force: Force = False,
) -> None:
    if kernels:  # custom kernels are written for one device
        device = device or "cpu"
    devices, skip_reasons = _select_devices(device)
    backends = [load_kernels(name, kernels) for name in devices]
    baseline_errors = _read_baseline(baseline) if baseline else {}
    output_context = (
        write_atomically(output, force, baseline, [".json"]) if output else nullcontext()
    )
    rows = []
    with show_progress("Verifying") as progress, output_context as temporary_path:
        for backend_index, backend in enumerate(backends):
            checks, backend_skip_reasons = collect_checks(backend, networks)
            skip_reasons += backend_skip_reasons
            keys = (get_check_key({"backend": backend.name, **vars(check)}) for check in checks)
            if baseline and baseline_errors.keys().isdisjoint(keys):
                raise InputError(f"{baseline} holds none of the checks of back end {backend.name}")
            backend_progress = make_stage_progress(progress, backend_index, len(backends))
            for completed_count, row in enumerate(run_checks(checks, backend, baseline_errors), 1):
                rows.append(row)
                backend_progress(completed_count / len(checks))
        if temporary_path:
            machines = {
                backend.name: machine.describe_machine(backend.device) for backend in backends
            }
            record = {"machines": machines, "checks": rows, "skipped": skip_reasons}
            write_record(temporary_path, "verify", record)

    show_table("Checks", rows, _COLUMNS)
    for reason in skip_reasons:
        print(f"Not checked: {reason}")
    new_check_count = sum(get_check_key(row) not in baseline_errors for row in rows)
    if baseline and new_check_count:
        print(f"Held to their tolerance alone: {new_check_count} checks that the baseline lacks")
    _exit_on_failure(rows)
    print(f"All {len(rows)} checks passed")


def _select_devices(requested_device: str | None) -> tuple[list[str], list[str]]:
    """Return the devices to check, and the reason for each back end that is skipped."""
    if requested_device:
        return [requested_device], []
    if torch.cuda.is_available():
        return ["cpu", "cuda"], []
    return ["cpu"], ["triton+cupy and TensorRT: there is no CUDA device"]


def _read_baseline(path: Path) -> BaselineErrors:
    from dbrefocus.verify.baseline import read_baseline_errors  # imports pydantic

    return read_baseline_errors(path)


def _exit_on_failure(rows: Sequence[Row]) -> None:
    if failed_rows := [row for row in rows if row["status"] != "ok"]:
        subjects = dict.fromkeys(f"{row['subject']} on {row['backend']}" for row in failed_rows)
        names = escape_text(", ".join(subjects))
        sys.exit(f"error: {len(failed_rows)} of {len(rows)} checks failed: {names}")
