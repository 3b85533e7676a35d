"""`dbrefocus validate`: score methods on held-out transmits, without ground truth."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer
from torch import Tensor

from dbrefocus.cli.options import (
    Device,
    Frame,
    Source,
    Track,
    Weights,
    parse_integer_list,
    parse_name_list,
)
from dbrefocus.cli.terminal import show_progress, show_table
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.plan import SHIPPED_WEIGHTS, Plan
from dbrefocus.engine.preprocessing.noise import estimate_snr_db
from dbrefocus.engine.runtime.progress import ProgressCallback, make_stage_progress
from dbrefocus.errors import InputError
from dbrefocus.evaluation.held_out import HoldoutSplit
from dbrefocus.io.formats import open_recording
from dbrefocus.kernels import select_kernels

_PAPER_TRANSMIT_COUNTS = (8, 16, 32, 64)
_MAX_REPORTED_SNR_DB = 40
_COLUMNS = {
    "transmits kept": "kept",
    "method": "method",
    "back end": "backend",
    "correlation": "correlation",
    "NMSE dB": "unscaled_nmse_db",
    "after a gain": "nmse_db",
}


def validate(
    source: Source,
    track: Track = None,
    frame: Frame = 0,
    keep: Annotated[
        str | None,
        typer.Option(help="Numbers of transmits to recover from.", show_default="8,16,32,64"),
    ] = None,
    methods: Annotated[str, typer.Option(help="Methods to score.")] = "wave,tikhonov,adjoint,ramp",
    weights: Weights = None,
    device: Device = "cpu",
) -> None:
    input_counts = None if keep is None else parse_integer_list("--keep", keep)
    with show_progress("Validating") as progress, open_recording(source, track=track) as recording:
        acquisition = recording.acquisition
        samples = recording.frame(frame)
        if acquisition.n_transmits < 2:
            raise InputError(f"{source} has one transmit, so none can be held out and predicted")
        if not samples.any():
            raise InputError(f"frame {frame} is silent (all zero), so there is nothing to predict")
        rows = _score_methods(
            acquisition, samples, input_counts, parse_name_list(methods), weights, device, progress
        )
    show_table("The withheld transmits, against their prediction", rows, _COLUMNS)
    _show_noise_limit(acquisition, samples)


def _show_noise_limit(acquisition: Acquisition, frame: Tensor) -> None:
    """Print the correlation that an exact prediction would reach against the noisy `frame`."""
    snr_db = estimate_snr_db(Encoding(acquisition, select_kernels("cpu")), frame)
    if snr_db < _MAX_REPORTED_SNR_DB:
        max_correlation = (1 + 10 ** (-snr_db / 10)) ** -0.5
        print(
            f"Their own noise (SNR about {snr_db:.0f} dB) "
            f"caps the correlation near {max_correlation:.3f}."
        )


def _score_methods(
    acquisition: Acquisition,
    frame: Tensor,
    input_counts: Sequence[int] | None,
    methods: Sequence[str],
    weights_path: Path | None,
    device: str,
    progress: ProgressCallback,
) -> list[dict[str, Any]]:
    """Return a row of holdout scores for each count of input transmits and each method."""
    if weights_path and not any(method in SHIPPED_WEIGHTS for method in methods):
        raise InputError("--weights apply to flow and joined: name one with --methods")
    input_counts = input_counts or _select_default_counts(acquisition.n_transmits)
    splits = [HoldoutSplit(acquisition, count) for count in input_counts]

    def build_plan(split: HoldoutSplit, method: str) -> Plan:
        method_weights = weights_path if method in SHIPPED_WEIGHTS else None
        return Plan(split.acquisition, method, device=device, weights=method_weights)

    for method in methods:  # reject an unsupported method before any work starts
        build_plan(splits[0], method)
    rows = []
    for case_index, (split, method) in enumerate(product(splits, methods)):
        case_progress = make_stage_progress(progress, case_index, len(splits) * len(methods))
        plan = build_plan(split, method)
        # The complete frame was checked when it was read.
        plan.recalibration_policy.is_consistency_checked = True
        recovery = plan(frame[split.input_indices], progress=case_progress)
        case = {"kept": len(split.input_indices), "method": method, "backend": recovery.backend}
        rows.append(case | split.score_prediction(recovery.mean, frame))
    return rows


def _select_default_counts(n_transmits: int) -> list[int]:
    """Return the paper's transmit counts below `n_transmits`, or else half of `n_transmits`."""
    counts = [count for count in _PAPER_TRANSMIT_COUNTS if count < n_transmits]
    return counts or [(n_transmits + 1) // 2]
