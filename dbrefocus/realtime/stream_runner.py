"""A stream's runner: a fixed number of steps for each frame, within a latency budget."""

import time
from dataclasses import dataclass, replace
from functools import partial

import torch

from dbrefocus.engine.driver.frame_runner import FrameResult, FrameRunner, PendingFrame
from dbrefocus.realtime.budget import LatencyBudget

_GPU_TIMING_REPEAT_COUNT = 4  # the first one captures the graph


@dataclass
class StreamRunner(FrameRunner):
    """Without a `step_count`, its first frame runs until it converges, and so sets that count."""

    budget_s: float | None = None
    step_count: int | None = None
    budget: LatencyBudget | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._calibration = self.model.calibration

    def run_frame(self, frame: PendingFrame) -> FrameResult:
        """Return the result in the steps that the budget allows, or else in `step_count`."""
        if self.step_count is None:
            return self._run_first_frame(frame)
        return self.run_steps(frame, self.budget.step_count if self.budget else self.step_count)

    def run_steps(self, frame: PendingFrame, step_count: int) -> FrameResult:
        """Return the result of a real-time solve in `step_count` steps."""
        result = self._advance_state(self.replay_frame(frame, step_count))
        # A real-time solve cannot measure the gains of an exact inverse; the first frame did.
        return replace(result, solution=replace(result.solution, calibration=self._calibration))

    def warm_up_graph(self, sample_count: int) -> None:
        """On a GPU, capture the graph from an all-zero frame. `step_count` must be set."""
        if not self.uses_graphs:
            return
        method = self.computation.method
        acquisition = method.encoding.acquisition
        zeros = torch.zeros(acquisition.frame_shape, dtype=acquisition.dtype, device=self._device)
        frame = PendingFrame(
            method, acquisition.view_frame(zeros), sample_count=sample_count, step_count=1
        )
        # The graph's inputs need the shapes of a warm start, and the medium must not change.
        first_result = self.launch_frame(frame, is_realtime=True)
        self.warm_start_state = first_result.solution.warm_start_state
        self._capture_graph(frame)

    def _run_first_frame(self, frame: PendingFrame) -> FrameResult:
        method = self.computation.method
        is_realtime = not method.monitors_convergence
        result = self._advance_state(self.launch_frame(frame, is_realtime))
        self.step_count = result.solution.step_count
        self._calibration = result.solution.calibration
        if self.budget_s and self.step_count:
            measure_frame_s = partial(self._measure_frame_s, frame)
            self.budget = LatencyBudget(
                self.budget_s, method.min_step_count, self.step_count, measure_frame_s
            )
        if self.uses_graphs:
            self._capture_graph(frame)
        return result

    def _capture_graph(self, frame: PendingFrame) -> None:
        """Capture the graph that the next frame will replay."""
        self.replay_frame(frame, self.budget.step_count if self.budget else self.step_count or 0)

    def _measure_frame_s(self, frame: PendingFrame, step_count: int) -> float:
        times_s = []
        for _ in range(_GPU_TIMING_REPEAT_COUNT if frame.values.is_cuda else 1):
            start_s = time.perf_counter()
            self.replay_frame(frame, step_count)
            times_s.append(time.perf_counter() - start_s)
        return min(times_s)
