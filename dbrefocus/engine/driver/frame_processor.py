"""The path of one frame: select a model, solve, and assess the fit.

`Plan` and `recover` use `FrameProcessor` as it is, and so calibrate before they return. `Scanner`
and `bench` use a subclass that calibrates beside the stream, by overriding the `_handle_…` methods.
"""

from dataclasses import replace

from torch import Tensor

from dbrefocus.engine.driver.frame_runner import (
    FrameComputation,
    FrameResult,
    FrameRunner,
    PendingFrame,
    RunOptions,
)
from dbrefocus.engine.driver.recalibration import RecalibrationPolicy
from dbrefocus.engine.method import Model
from dbrefocus.engine.runtime.progress import make_stage_progress

_MAX_RUNNER_COUNT = 3


class FrameProcessor:
    """Recovers the frames of one transmit sequence. Use it from one thread at a time."""

    def __init__(self, policy: RecalibrationPolicy, options: RunOptions) -> None:
        self.policy = policy
        self.method = policy.method
        self._options = options
        self._runners: dict[Model, FrameRunner] = {}
        #: The runner of the previous frame.
        self.latest_runner: FrameRunner | None = None

    def process_frame(self, frame: PendingFrame) -> FrameResult:
        """Return the frame's result. A frame that raises `InputError` leaves the model alone."""
        # Selecting a model takes the frame's statistics on the host. To wait for the device only
        # once, run the frame under the latest model first, and run it again if that was wrong.
        speculative_runner = self._select_speculative_runner(frame)
        result = None
        if speculative_runner:
            result = self._run_frame(speculative_runner, frame)
            statistics = result.statistics
        else:
            self._check_frame(frame)
            statistics = frame.analysis.statistics.cpu()

        model, is_pulse_stale = self._select_model(frame, statistics, result)
        if model is None:
            return self._handle_missing_model(frame, statistics)
        runner = self._get_runner(model)
        if result is None or runner is not speculative_runner:
            result = self._run_frame(runner, frame)
        self._set_latest_runner(runner)

        solution = result.solution
        is_calibration_due = self.policy.is_calibration_due(
            None if is_pulse_stale else model, solution.step_count, solution.estimates
        )
        result = replace(result, is_pulse_stale=is_pulse_stale)
        return self._handle_fit(frame, model, result, is_calibration_due)

    def _select_speculative_runner(self, frame: PendingFrame) -> FrameRunner | None:
        runner = self.latest_runner
        if not (runner and self.policy.is_consistency_checked):
            return None
        # A result that a misfit triggered may be under a model that the policy did not keep.
        is_current = runner.model == self.policy.model or not self.method.needs_calibration
        return runner if is_current and runner.predict_step_count(frame) is not None else None

    def _check_frame(self, frame: PendingFrame) -> None:
        self.policy.check_frame(frame.analysis)

    def _select_model(
        self, frame: PendingFrame, statistics: Tensor, speculative_result: FrameResult | None
    ) -> tuple[Model | None, bool]:
        """Return the model to run under, if any, and whether it is one for another pulse."""
        return self.policy.select_model(statistics), False

    def _run_frame(self, runner: FrameRunner, frame: PendingFrame) -> FrameResult:
        return runner.run_frame(frame)

    def _handle_missing_model(self, frame: PendingFrame, statistics: Tensor) -> FrameResult:
        """Return the result of a frame for which no model is at hand."""
        return self._calibrate_and_run(frame, is_triggered_by_misfit=False)

    def _handle_fit(
        self, frame: PendingFrame, model: Model, result: FrameResult, is_calibration_due: bool
    ) -> FrameResult:
        """Return the final result of a frame that gave `result` under `model`."""
        if is_calibration_due:
            return self._calibrate_and_run(frame, is_triggered_by_misfit=True)
        return result

    def _calibrate_and_run(self, frame: PendingFrame, is_triggered_by_misfit: bool) -> FrameResult:
        calibration_progress = make_stage_progress(frame.progress, 0, 2)
        calibrated = self.policy.calibrate_model(
            frame.analysis, frame.step_count, calibration_progress
        )
        frame.precomputed_fit = calibrated.model, calibrated.fit
        frame.progress = make_stage_progress(frame.progress, 1, 2)
        runner = self._create_runner(calibrated.model)
        result = runner.run_frame(frame)
        self._adopt_runner(runner, is_triggered_by_misfit)
        return replace(result, has_contact=False) if runner.model.is_noise_only else result

    def _create_runner(self, model: Model) -> FrameRunner:
        return FrameRunner(FrameComputation(self.method, model, self._options, renderer=None))

    def _get_runner(self, model: Model) -> FrameRunner:
        if model not in self._runners:
            self._cache_runner(self._create_runner(model))
        return self._runners[model]

    def _adopt_runner(self, runner: FrameRunner, is_triggered_by_misfit: bool = False) -> None:
        """Make the runner's model the calibrated one, if the policy keeps it."""
        replaced_model = self.policy.model
        self.policy.set_model(runner.model, is_triggered_by_misfit)
        if self.policy.model is runner.model:
            self._release_model(replaced_model)
            self._cache_runner(runner)
            self._set_latest_runner(runner)

    def _release_model(self, model: Model | None) -> None:
        """Free the tables and graphs of a model that a calibration has replaced."""
        if model:
            self._runners.pop(model, None)

    def _set_latest_runner(self, runner: FrameRunner) -> None:
        self.latest_runner = runner

    def _get_retained_models(self) -> tuple[Model | None, ...]:
        """Return the models whose runners are never evicted."""
        return (self.policy.model,)

    def _cache_runner(self, runner: FrameRunner) -> None:
        """Keep the runners of the retained models, and the latest few others."""
        self._runners.pop(runner.model, None)
        self._runners[runner.model] = runner
        if len(self._runners) > _MAX_RUNNER_COUNT:
            retained = self._get_retained_models()
            del self._runners[next(model for model in self._runners if model not in retained)]
