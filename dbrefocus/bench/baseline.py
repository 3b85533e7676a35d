"""Comparison of a benchmark run with a saved one, case by case, in quality and in time."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dbrefocus.bench.frames import MIN_TIMED_FRAMES, find_non_finite_outputs
from dbrefocus.bench.labels import format_case_label
from dbrefocus.bench.sketch import is_within_distance
from dbrefocus.errors import InputError

type Row = Mapping[str, Any]
#: A status, and its cause if the status is a failure.
type ComparisonResult = tuple[str, str | None]
PASSING_STATUSES = "alike", "faster"

#: A case is slower if the lower bound of its time ratio is above this. Medians on an idle machine
#: vary by up to 10% from minute to minute, which a single run cannot detect.
_SLOWER_RATIO = 1.1
#: A case passes if the upper bound of its time ratio is below this. A true ratio between the two
#: thresholds may get either status. An unchanged case of 3 frames with a spread of 11%, the
#: largest in results/, just passes.
_MAX_PASSING_RATIO = 1.25
#: A larger ratio of FLOP rates indicates another machine or a busy one. Idle rates vary by 2%.
_MAX_RATE_RATIO = 2.0
#: Standard errors on each side of a ratio, for 95% confidence.
_CONFIDENCE_Z = 2.0
#: The ratio of a median's standard error to a mean's.
_MEDIAN_ERROR_FACTOR = math.sqrt(math.pi / 2)
#: The 99th percentile of a standard normal distribution.
_P99_Z = 2.33
#: In results/, a CPU and a GPU differ by 0.02 dB, and two more iterations of `wave` by 0.09 dB.
_MAX_QUALITY_LOSS_DB = 0.2
#: An uncorrelated error of this size worsens a −14 dB NMSE by about `_MAX_QUALITY_LOSS_DB`.
#: Correct `matmul` and `smooth` kernels that round differently change `wave` by −77 dB at most.
_MAX_OUTPUT_CHANGE_DB = -27.0


class Baseline:
    """The frame results of the `bench` record at `path`.

    Raises `InputError` if the record is invalid, or has another `scene_name` or `frame_shape`.
    """

    def __init__(self, path: Path, scene_name: str, frame_shape: tuple[int, ...]) -> None:
        from dbrefocus.bench.schema import StoredRun
        from dbrefocus.io.record_schema import read_validated_record

        stored = read_validated_record(path, "bench", StoredRun)
        stored_shape = tuple(stored.shape)
        if (stored.scene, stored_shape) != (scene_name, frame_shape):
            raise InputError(
                f"the baseline {path} timed {stored.scene} at shape {stored_shape}, "
                f"but this run times {scene_name} at shape {frame_shape}"
            )
        rows = [case.model_dump(exclude_unset=True) for case in stored.frames]
        self._rows = {_get_case_key(row): row for row in rows}
        self._machine = stored.machine
        self._gflop_s = stored.attainable.gflop_s.fp32

    def has_case(self, row: Row) -> bool:
        """Return whether the baseline contains the case that `row` measured."""
        return _get_case_key(row) in self._rows

    def compare_case(self, row: Row, gflop_s: float, machine_description: Row) -> dict[str, Any]:
        """Return the comparison fields to add to `row`, including `status` and `cause`.

        Args:
            row: A result of `FrameBench.measure_frame`.
            gflop_s: The current machine's attainable fp32 rate.
            machine_description: The current machine, from `describe_machine`.
        """
        baseline_row = self._rows.get(_get_case_key(row))
        if baseline_row is None:
            return {"status": "inconclusive", "cause": "the baseline lacks this case"}
        time_ratio = row["median_ms"] / baseline_row["median_ms"]
        rate_ratio = gflop_s / self._gflop_s
        ratio_error = math.hypot(_estimate_median_error(baseline_row), _estimate_median_error(row))
        margin = 1 + _CONFIDENCE_Z * ratio_error
        # A change in the machine's rate may or may not affect this case, so the bounds cover both.
        ratio_low = time_ratio * min(rate_ratio, 1) / margin
        ratio_high = time_ratio * max(rate_ratio, 1) * margin
        status, cause = (
            _compare_quality(row, baseline_row)
            or self._compare_machine(row, rate_ratio, machine_description)
            or _compare_time(ratio_low, ratio_high, min(row["frames"], baseline_row["frames"]))
        )
        return {
            "baseline_ms": baseline_row["median_ms"],
            "baseline_correlation": baseline_row["correlation"],
            "ratio": time_ratio,
            "ratio_low": ratio_low,
            "ratio_high": ratio_high,
            "status": status,
            "cause": cause,
        }

    def _compare_machine(
        self, row: Row, rate_ratio: float, machine: Row
    ) -> ComparisonResult | None:
        """Return a failure if times on `machine` are not comparable with the baseline's."""
        if machine["device"] != self._machine.device:
            return "inconclusive", f"the baseline is from another device, {self._machine.device}"
        if row["backend"].startswith("cpu") and machine["threads"] != self._machine.threads:
            return "inconclusive", (
                f"the baseline used {self._machine.threads} threads, not {machine['threads']}"
            )
        if not 1 / _MAX_RATE_RATIO <= rate_ratio <= _MAX_RATE_RATIO:
            return "inconclusive", f"the machine attains {rate_ratio:.3g} times the baseline's rate"
        return None


def _compare_quality(row: Row, baseline_row: Row) -> ComparisonResult | None:
    """Return a failure if the scores against the truth are worse, or an output has changed."""
    if non_finite_names := find_non_finite_outputs(row):
        return "worse", f"not finite: {', '.join(non_finite_names)}"
    expected_sketches = dict(baseline_row.get("sketches", {}))
    if row["correlation"] is not None:
        if baseline_row["correlation"] is None or baseline_row["nmse_db"] is None:
            return "inconclusive", "the baseline's correlation or nmse_db is null"
        if _has_lower_quality(row, baseline_row):
            return "worse", (
                f"correlation {baseline_row['correlation']:.4g} → {row['correlation']:.4g}, "
                f"NMSE {baseline_row['nmse_db']:.4g} → {row['nmse_db']:.4g} dB"
            )
        if _has_lower_quality(baseline_row, row):  # an improved mean is allowed to differ
            expected_sketches.pop("mean", None)
    elif "mean" not in expected_sketches:
        return "inconclusive", "the baseline has no sketch of the result: save a new one"
    changed_names = [
        name
        for name, expected in expected_sketches.items()
        if name not in row["sketches"]
        or not is_within_distance(row["sketches"][name], expected, _MAX_OUTPUT_CHANGE_DB)
    ]
    if changed_names:
        return "changed", (
            f"differs by over {_MAX_OUTPUT_CHANGE_DB:g} dB: {', '.join(changed_names)}"
        )
    return None


def _has_lower_quality(row: Row, reference_row: Row) -> bool:
    """Return whether `row` is worse than `reference_row` by more than `_MAX_QUALITY_LOSS_DB`.

    The NMSE detects a wrong gain. Where it is near 0 dB, only the correlation r detects a loss.
    The correlation is compared as the signal-to-error ratio r² / (1 − r²).
    """
    if row["nmse_db"] > reference_row["nmse_db"] + _MAX_QUALITY_LOSS_DB:
        return True
    actual_r2 = row["correlation"] ** 2
    expected_r2 = reference_row["correlation"] ** 2
    allowed_factor = 10 ** (_MAX_QUALITY_LOSS_DB / 10)
    return allowed_factor * actual_r2 * (1 - expected_r2) < expected_r2 * (1 - actual_r2)


def _compare_time(ratio_low: float, ratio_high: float, frame_count: int) -> ComparisonResult:
    """Return the status for these bounds on the ratio of this run's time to the baseline's."""
    if frame_count < MIN_TIMED_FRAMES:
        return "inconclusive", f"a run timed fewer than {MIN_TIMED_FRAMES} frames: raise --frames"
    interval = f"{ratio_low:.3g} to {ratio_high:.3g} times the baseline's time"
    if ratio_low > _SLOWER_RATIO:
        return "slower", interval
    if ratio_high < 1 / _SLOWER_RATIO:
        return "faster", None
    if ratio_high <= _MAX_PASSING_RATIO:
        return "alike", None
    return "inconclusive", f"{interval}: raise --frames and --limit, or use an idle machine"


def _get_case_key(row: Row) -> tuple[str, str, int | None]:
    """Return the key of a case. Custom kernels have the key of the back end that they replace."""
    # Older files have no `fixed_steps`. Their only standard case with fixed steps is `wave` at 7.
    default_fixed_steps = 7 if (row["method"], row["steps"]) == ("wave", 7) else None
    built_in_backend = row["backend"].split("+")[0]
    return format_case_label(row), built_in_backend, row.get("fixed_steps", default_fixed_steps)


def _estimate_median_error(row: Row) -> float:
    """Return the standard error of the median time, as a fraction of it."""
    return _MEDIAN_ERROR_FACTOR * _estimate_relative_spread(row) / math.sqrt(row["frames"])


def _estimate_relative_spread(row: Row) -> float:
    """Return the standard deviation of the frame times, as a fraction of their median."""
    if "spread_ms" in row:
        return row["spread_ms"] / row["median_ms"]
    return (row["p99_ms"] / row["median_ms"] - 1) / _P99_Z
