"""Conversion of a latency budget into the number of solver steps for each frame."""

import statistics
from collections.abc import Callable
from copy import copy
from typing import Self

_TARGET_BUDGET_FRACTION = 0.9  # so that jitter seldom causes an overrun
_FRAMES_PER_UPDATE = 8
#: The assumed cost of a new model's frames, relative to the previous model's. A step of 16
#: transmits takes 1.9 times as long as one of 4.
_NEW_MODEL_COST_FACTOR = 2
_MIN_STEP_TIME_FRACTION = 1e-3  # of the longest frame, so that the step time is positive


class LatencyBudget:
    """Keeps `step_count` at the largest number of steps that fits in a budget.

    The time of a frame is modelled as load × (fixed time + step count × step time). The two times
    are measured once, and the load factor follows the recorded frame times.

    Args:
        budget_s: The time that a frame may take.
        min_step_count: The lower limit, which applies even if it exceeds the budget.
        max_step_count: The upper limit, beyond which more steps would gain nothing.
        measure_frame_s: Returns the time of a frame with a given number of steps.
    """

    def __init__(
        self,
        budget_s: float,
        min_step_count: int,
        max_step_count: int,
        measure_frame_s: Callable[[int], float],
    ) -> None:
        self._budget_s = budget_s
        self._min_step_count = min(min_step_count, max_step_count)
        self._max_step_count = max_step_count
        short_frame_s = measure_frame_s(self._min_step_count)
        long_frame_s = measure_frame_s(max_step_count)
        extra_step_count = max(max_step_count - self._min_step_count, 1)
        measured_step_s = (long_frame_s - short_frame_s) / extra_step_count
        self._step_s = max(measured_step_s, _MIN_STEP_TIME_FRACTION * long_frame_s)
        self._fixed_s = max(short_frame_s - self._min_step_count * self._step_s, 0)
        self._frame_times_s: list[float] = []  # since the last update
        self._frames_per_update = _FRAMES_PER_UPDATE
        self._load_factor = 1.0
        self.step_count = self._compute_step_count(self._load_factor)

    @classmethod
    def create_unmeasured(cls, budget_s: float, min_step_count: int) -> Self:
        """Return a budget that assumes, until frames are timed, that `min_step_count` fills it."""
        return cls(
            budget_s,
            min_step_count,
            max_step_count=min_step_count + 1,
            measure_frame_s=lambda step_count: budget_s * step_count / min_step_count,
        )

    def copy_for_new_model(self, max_step_count: int, is_conservative: bool) -> Self:
        """Return a copy for another model, which updates its load factor after one frame.

        With `is_conservative`, the predicted cost of that frame includes `_NEW_MODEL_COST_FACTOR`.
        """
        budget = copy(self)
        budget._max_step_count = max_step_count
        budget._frame_times_s = []
        budget._frames_per_update = 1
        cost_factor = _NEW_MODEL_COST_FACTOR if is_conservative else 1
        budget.step_count = budget._compute_step_count(self._load_factor * cost_factor)
        return budget

    def compute_step_count_under_load(self, task_count: int) -> int:
        """Return the steps of a frame that shares the cores with `task_count` background tasks."""
        return self._compute_step_count((1 + task_count) * self._load_factor)

    @property
    def slack_s(self) -> float:
        """The time that a first frame with a conservative step count can wait for its model."""
        step_count = self._compute_step_count(_NEW_MODEL_COST_FACTOR * self._load_factor)
        frame_s = self._load_factor * self._predict_unloaded_frame_s(step_count)
        return max(_TARGET_BUDGET_FRACTION * self._budget_s - frame_s, 0)

    def record_frame_time(self, frame_s: float) -> None:
        """Record the time of a frame of `step_count` steps, and periodically update `step_count`.

        A change needs a new CUDA graph. So `step_count` falls only after an overrun, and rises only
        by two or more, or to the maximum.
        """
        self._frame_times_s.append(frame_s)
        if len(self._frame_times_s) != self._frames_per_update:
            return
        median_s = statistics.median(self._frame_times_s)
        self._frame_times_s = []
        self._frames_per_update = _FRAMES_PER_UPDATE
        self._load_factor = median_s / self._predict_unloaded_frame_s(self.step_count)
        step_count = self._compute_step_count(self._load_factor)
        increase_threshold = min(self.step_count + 2, self._max_step_count)
        if median_s > self._budget_s or step_count >= increase_threshold:
            self.step_count = step_count

    def _predict_unloaded_frame_s(self, step_count: int) -> float:
        return self._fixed_s + step_count * self._step_s

    def _compute_step_count(self, load_factor: float) -> int:
        available_s = _TARGET_BUDGET_FRACTION * self._budget_s / load_factor - self._fixed_s
        step_count = int(available_s / self._step_s)
        return min(max(step_count, self._min_step_count), self._max_step_count)
