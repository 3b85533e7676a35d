"""Per-stage timing of a frame, for benchmarks. Nothing is timed unless a timer is active."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class StageTimer:
    """Accumulates the time spent in each stage, excluding its nested stages.

    `synchronise_device` must block until the device has finished its queued work.
    """

    def __init__(self, synchronise_device: Callable[[], None]) -> None:
        self.stage_durations_s: defaultdict[str, float] = defaultdict(float)
        self._synchronise_device = synchronise_device
        self._stage = "other"
        self._stage_start_s = 0.0

    def switch_stage(self, stage: str) -> str:
        """Start timing `stage`, and return the name of the previous stage."""
        self._synchronise_device()
        now_s = time.perf_counter()
        previous_stage = self._stage
        self.stage_durations_s[previous_stage] += now_s - (self._stage_start_s or now_s)
        self._stage = stage
        self._stage_start_s = now_s
        return previous_stage


_active_timer: ContextVar[StageTimer | None] = ContextVar("stage_timer", default=None)


@contextmanager
def time_stage(stage: str) -> Iterator[None]:
    """Attribute the time in this block to `stage`, if a timer is active."""
    timer = _active_timer.get()
    previous_stage = timer.switch_stage(stage) if timer else ""
    yield
    if timer:
        timer.switch_stage(previous_stage)


@contextmanager
def use_stage_timer(stage_timer: StageTimer) -> Iterator[None]:
    """Activate `stage_timer` in this thread. It synchronises, so it cannot time a CUDA graph."""
    token = _active_timer.set(stage_timer)
    try:
        with time_stage("other"):
            yield
    finally:
        _active_timer.reset(token)
