"""The frame processor of a stream: it calibrates in the background, while frames go on."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from dbrefocus.engine.driver.frame_processor import FrameProcessor
from dbrefocus.engine.driver.frame_runner import (
    FrameComputation,
    FrameResult,
    FrameRunner,
    PendingFrame,
    RunOptions,
)
from dbrefocus.engine.linear.method import LinearModel
from dbrefocus.engine.method import Model
from dbrefocus.engine.plan import Plan
from dbrefocus.engine.runtime.progress import ProgressCallback
from dbrefocus.engine.tensors.arrays import to_signed_float
from dbrefocus.errors import UnexplainedFrameError
from dbrefocus.realtime.background import BackgroundTask
from dbrefocus.realtime.budget import LatencyBudget
from dbrefocus.realtime.display import ImageRenderer
from dbrefocus.realtime.stream_runner import StreamRunner

_MISMATCH_FRAME_THRESHOLD = 3  # consecutive frames, so that one glitch costs no calibration
#: A mismatched frame gets the error of the last rejected frame, unless its misfit is under this
#: fraction of that frame's.
_SIMILAR_MISFIT_RATIO = 0.7


@dataclass(frozen=True)
class StreamOptions:
    """The options of `Scanner` that apply to every transmit sequence."""

    sample_count: int = 0  # posterior samples
    budget_s: float | None = None
    warm_start: bool = False
    recalibrate: bool = True
    multistatic: bool = True


@dataclass(frozen=True)
class StreamState:
    """What a stream has learnt. A new model or sequence starts from it."""

    model: Model | None = None
    step_count: int | None = None
    budget: LatencyBudget | None = None
    renderer: ImageRenderer | None = None


class StreamProcessor(FrameProcessor):
    """Processes the frames of one transmit sequence, and takes over the plan's policy.

    Args:
        plan: The sequence's plan.
        options: The scanner's options.
        renderer: Forms the images, if there are any.
        previous_state: From another sequence on the same probe.
        is_prepared: Take as many steps as that sequence did, so that the first frame costs no
            more than any other.
    """

    latest_runner: StreamRunner | None

    def __init__(
        self,
        plan: Plan,
        options: StreamOptions,
        renderer: ImageRenderer | None = None,
        previous_state: StreamState | None = None,
        is_prepared: bool = False,
    ) -> None:
        plan.check_sample_count(options.sample_count)
        policy = plan.recalibration_policy
        policy.mismatch_frame_threshold = _MISMATCH_FRAME_THRESHOLD
        policy.monitors_misfit = options.recalibrate
        policy.keeps_initial_model = False
        run_options = RunOptions(
            use_graphs=plan.graphs,
            keep_multistatic=options.multistatic,
            keep_posterior_deviations=False,
            # A solver that converges in each frame gains nothing from a warm start.
            use_warm_start=options.warm_start and bool(options.budget_s or plan.iterations),
        )
        super().__init__(policy, run_options)
        self.plan = plan
        self.renderer = renderer
        self.stream_state = previous_state or StreamState()
        self.background_task: BackgroundTask[StreamRunner | None] | None = None
        self._stream_options = options
        #: The last model with contact that a calibration replaced. The scene may return to it.
        self._previous_model: Model | None = None
        #: The misfit of the frame that is being calibrated on in the background.
        self._submitted_misfit = 0.0
        #: The misfit and the error message of the last frame that calibration rejected.
        self._rejection: tuple[float, str] | None = None
        if self.stream_state.model and self.method.needs_calibration:
            self._start_task(partial(self._transfer_model, self.stream_state.model, is_prepared))

    def __call__(self, values: Tensor, seed: int) -> FrameResult:
        """Return the result for `values` on the device, as `Acquisition.view_frame` gives them."""
        self._collect_task()
        return self.process_frame(self.create_frame(values, seed))

    def create_frame(self, values: Tensor, seed: int) -> PendingFrame:
        """Return `values` with this stream's sample count and step count."""
        return PendingFrame(
            self.method,
            values if values.dtype.is_signed else to_signed_float(values),
            seed,
            self._stream_options.sample_count,
            self.plan.iterations,
        )

    @property
    def _must_meet_budget(self) -> bool:
        """False for a scanner's first calibration, and for any without a budget."""
        return bool(self._stream_options.budget_s and self.stream_state.step_count is not None)

    # The steps of `FrameProcessor.process_frame`.

    def _select_speculative_runner(self, frame: PendingFrame) -> FrameRunner | None:
        is_ready = self.policy.is_consistency_checked or self._must_meet_budget
        return self.latest_runner if is_ready else None

    def _check_frame(self, frame: PendingFrame) -> None:
        if not self._must_meet_budget:  # otherwise, the next calibration checks its frame
            super()._check_frame(frame)

    def _select_model(
        self, frame: PendingFrame, statistics: Tensor, speculative_result: FrameResult | None
    ) -> tuple[Model | None, bool]:
        policy = self.policy
        has_contact = (speculative_result or frame.analysis).has_contact
        if policy.model and not policy.model.has_contact and has_contact:
            self._discard_model()
        latest_model = self.latest_runner.model if self.latest_runner else None
        if model := policy.select_model(statistics, latest_model):
            return model, False
        if previous_model := self._select_previous_model(statistics):
            self._adopt_runner(self._get_runner(previous_model))
            return previous_model, False
        has_tables = not isinstance(policy.model, LinearModel)
        return (policy.model if has_tables else None), True

    def _run_frame(self, runner: FrameRunner, frame: PendingFrame) -> FrameResult:
        assert isinstance(runner, StreamRunner)
        budget, task_count = runner.budget, BackgroundTask.count_running_tasks()
        if budget and task_count and not runner.uses_graphs:  # fewer steps would be a new graph
            return runner.run_steps(frame, budget.compute_step_count_under_load(task_count))
        start_s = time.perf_counter()
        result = runner.run_frame(frame)
        is_typical = runner is self.latest_runner and not task_count
        if budget and is_typical and not BackgroundTask.count_running_tasks():
            budget.record_frame_time(time.perf_counter() - start_s)
        return result

    def _handle_missing_model(self, frame: PendingFrame, statistics: Tensor) -> FrameResult:
        fallback = self.method.get_fallback_model(statistics) if self._must_meet_budget else None
        if not fallback:
            return super()._handle_missing_model(frame, statistics)
        if not self.background_task:
            self._submitted_misfit = 0.0
            self._start_task(partial(self._calibrate_model, self._copy_frame(frame)))
        if self._rejection:
            _, message = self._rejection
            raise UnexplainedFrameError(message)
        runner = self._get_runner(fallback)
        self._set_latest_runner(runner)
        return replace(runner.run_frame(frame), is_stale=True)

    def _handle_fit(
        self, frame: PendingFrame, model: Model, result: FrameResult, is_calibration_due: bool
    ) -> FrameResult:
        policy, solution = self.policy, result.solution
        is_consistent = model.is_consistent_with(solution.step_count, solution.estimates)
        is_pulse_stale = result.is_pulse_stale
        if not is_consistent and policy.monitors_misfit and policy.mismatch_frame_count == 1:
            if restored_result := self._try_previous_model(frame, result.statistics):
                return restored_result
            if uncalibrated_result := self._try_uncalibrated_model(frame, model, result):
                result, is_calibration_due = uncalibrated_result, True

        misfit = float(result.solution.estimates.get("misfit", 0.0))
        if is_calibration_due and not self.background_task:
            self._submitted_misfit = misfit
            self._start_task(partial(self._calibrate_model, self._copy_frame(frame)))
        elif model is policy.model and not self.background_task and policy.is_refinement_due():
            self._start_task(partial(self._refine_model, model, self._copy_frame(frame)))

        is_stale = is_pulse_stale or not is_consistent
        if not is_stale:
            self._rejection = None
            if model.is_noise_only:
                result = replace(result, has_contact=False)
        elif self._rejection:
            rejected_misfit, message = self._rejection
            if misfit > _SIMILAR_MISFIT_RATIO * rejected_misfit:
                raise UnexplainedFrameError(message)
        return replace(result, is_stale=is_stale, is_pulse_stale=is_pulse_stale)

    # Models that are already at hand.

    def _discard_model(self) -> None:
        """Drop a model that was calibrated without contact, and all that was learnt under it."""
        if self.background_task:
            self.background_task.cancel()
            self.background_task.wait()
            self.background_task = None
        self.policy.model = self._rejection = None
        if self._previous_model:
            self._adopt_runner(self._get_runner(self._previous_model))
        else:
            self.stream_state = StreamState()

    def _select_previous_model(self, statistics: Tensor) -> Model | None:
        """Return the previous model, if it suits the pulse of a frame with these `statistics`."""
        model = self._previous_model
        return model if model and self.method.select_model(statistics, model) is model else None

    def _try_previous_model(self, frame: PendingFrame, statistics: Tensor) -> FrameResult | None:
        """Return the result under the previous model, and adopt that, if the frame fits it."""
        if not (model := self._select_previous_model(statistics)):
            return None
        runner = self._get_runner(model)
        result = runner.run_frame(frame)
        if not model.is_consistent_with(result.solution.step_count, result.solution.estimates):
            return None
        self._adopt_runner(runner)
        return result

    def _try_uncalibrated_model(
        self, frame: PendingFrame, model: Model, result: FrameResult
    ) -> FrameResult | None:
        """Return the uncalibrated model's result, and adopt that model, if `model` is worse."""
        if not model.uncalibrated_model:
            return None
        runner = self._get_runner(model.uncalibrated_model)
        assert isinstance(runner, StreamRunner)
        uncalibrated_result = runner.run_steps(frame, result.solution.step_count)
        if not model.is_worse_than_uncalibrated(
            result.solution.estimates, uncalibrated_result.solution.estimates
        ):
            return None
        self._adopt_runner(runner)
        return uncalibrated_result

    # Runners.

    def _create_runner(self, model: Model, step_count: int | None = None) -> StreamRunner:
        """With a `step_count`, the runner's first frame costs no more than any other."""
        options = self._stream_options
        computation = FrameComputation(self.method, model, self._options, self._get_renderer(model))
        runner = StreamRunner(computation, options.budget_s, step_count or None)
        if step_count and options.budget_s:
            budget = self.stream_state.budget or LatencyBudget.create_unmeasured(
                options.budget_s, self.method.min_step_count
            )
            runner.budget = budget.copy_for_new_model(
                step_count, is_conservative=not runner.uses_graphs
            )
        if step_count:
            runner.warm_up_graph(options.sample_count)
        return runner

    def _get_runner(self, model: Model) -> FrameRunner:
        if model not in self._runners and not isinstance(model, LinearModel):
            self._cache_runner(self._create_runner(model, self.stream_state.step_count))
        return super()._get_runner(model)

    def _get_renderer(self, model: Model) -> ImageRenderer | None:
        """Return a renderer that focuses through the model's calibration, reusing one if it can."""
        if not (self.renderer and model.calibration):
            return self.renderer
        for renderer in (self.renderer, self.stream_state.renderer):
            if renderer and renderer.beamformer.calibration.has_same_focusing(model.calibration):
                return renderer
        return self.renderer.with_calibration(model.calibration)

    def _adopt_runner(self, runner: FrameRunner, is_triggered_by_misfit: bool = False) -> None:
        self._rejection = None
        if self._previous_model is runner.model:
            self._previous_model = None
        super()._adopt_runner(runner, is_triggered_by_misfit)

    def _release_model(self, model: Model | None) -> None:
        if model and model.is_restorable and model is not self.policy.model:
            self._previous_model = model

    def _get_retained_models(self) -> tuple[Model | None, ...]:
        return self.policy.model, self._previous_model

    def _set_latest_runner(self, runner: FrameRunner) -> None:
        assert isinstance(runner, StreamRunner)
        self.latest_runner = runner
        if runner.model == self.policy.model:
            renderer = runner.computation.renderer
            self.stream_state = StreamState(
                runner.model,
                runner.step_count or self.stream_state.step_count or 0,
                runner.budget or self.stream_state.budget,
                renderer if isinstance(renderer, ImageRenderer) else None,
            )

    # Background tasks. Each returns a runner to adopt, or None.

    def _transfer_model(
        self, source_model: Model, is_prepared: bool, progress: ProgressCallback
    ) -> StreamRunner | None:
        if not (model := self.method.transfer_model(source_model)):
            return None
        keeps_step_count = is_prepared or self._must_meet_budget
        return self._create_runner(
            model, self.stream_state.step_count if keeps_step_count else None
        )

    def _calibrate_model(self, frame: PendingFrame, progress: ProgressCallback) -> StreamRunner:
        calibrated = self.policy.calibrate_model(frame.analysis, frame.step_count, progress)
        if isinstance(calibrated.model, LinearModel):
            return self._create_runner(calibrated.model)
        step_count = frame.step_count or calibrated.step_count or self.stream_state.step_count
        return self._create_runner(calibrated.model, step_count or self.method.default_step_count)

    def _refine_model(
        self, model: Model, frame: PendingFrame, progress: ProgressCallback
    ) -> StreamRunner | None:
        refined = self.method.refine_model(frame.analysis, model, frame.step_count, progress)
        return self._create_runner(refined, self.stream_state.step_count) if refined else None

    def _copy_frame(self, frame: PendingFrame) -> PendingFrame:
        """Return a frame that the caller's next buffer cannot overwrite."""
        return self.create_frame(frame.values.clone(), frame.seed)

    def _start_task(self, task: Callable[[ProgressCallback], StreamRunner | None]) -> None:
        self.background_task = BackgroundTask(task, self.plan.kernels.device)

    def _collect_task(self) -> None:
        """Adopt a finished task's runner. With no model yet, wait as long as the budget allows."""
        if not (task := self.background_task):
            return
        timeout_s: float | None = None
        if not self.policy.model and self.stream_state.budget:
            timeout_s = self.stream_state.budget.slack_s
        elif self.policy.model or self._must_meet_budget:
            timeout_s = 0.0
        if not task.wait(timeout_s):
            return
        self.background_task = None
        try:
            runner = task.get_result()
        except UnexplainedFrameError as error:  # of an earlier frame; this one may be sound
            self._rejection = self._submitted_misfit, str(error)
            # The traceback is a reference cycle that holds the rejected calibration's tables.
            error.__traceback__ = error.__cause__ = error.__context__ = None
            return
        if runner:
            self._adopt_runner(runner)
