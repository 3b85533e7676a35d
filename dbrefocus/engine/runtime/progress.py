"""Progress callbacks for long-running work."""

from collections.abc import Callable

#: Called with the completed fraction of the work, from 0 to 1.
ProgressCallback = Callable[[float], None]


def ignore_progress(fraction: float) -> None:
    """Discard a progress report."""


def make_stage_progress(
    progress: ProgressCallback, stage_index: int, stage_count: int
) -> ProgressCallback:
    """Return a callback for stage `stage_index` of `stage_count` equally weighted stages."""
    return lambda fraction: progress((stage_index + fraction) / stage_count)


def make_progress_monotonic(progress: ProgressCallback) -> ProgressCallback:
    """Return a callback that reports the maximum fraction so far, for work that may restart."""
    max_fraction = 0.0

    def report_progress(fraction: float) -> None:
        nonlocal max_fraction
        max_fraction = max(max_fraction, fraction)
        progress(max_fraction)

    return report_progress
