"""The policy for when to calibrate again. `Plan`, `Scanner` and `recover` differ in its options."""

from dataclasses import dataclass

from torch import Tensor

from dbrefocus.engine.method import CalibrationResult, Estimates, FrameAnalysis, Method, Model
from dbrefocus.engine.runtime.progress import ProgressCallback, ignore_progress


@dataclass
class RecalibrationPolicy:
    """Holds the calibrated model of one sequence, and counts the frames that mismatch it.

    A frame mismatches if its pulse is not the model's, or if it fits the model differently from the
    frame that the model was calibrated on.
    """

    method: Method
    model: Model | None = None
    mismatch_frame_threshold: float = 1  # consecutive mismatched frames that trigger a calibration
    monitors_misfit: bool = True  # if not, only a new pulse is a mismatch
    #: Do not store a model whose calibration was triggered by a changed fit. A result then depends
    #: on no earlier solve.
    keeps_initial_model: bool = False
    is_consistency_checked: bool = False  # a frame has passed `Method.check_frame`
    mismatch_frame_count: int = 0  # consecutive, up to the latest frame
    _last_refined_model: Model | None = None  # the last one that a refinement was attempted on

    def select_model(self, statistics: Tensor, latest_model: Model | None = None) -> Model | None:
        """Return the model for a frame, or None if no available model matches its pulse.

        `Method.select_model` documents the arguments.
        """
        return self.method.select_model(statistics, self.model, latest_model)

    def is_calibration_due(
        self, selected_model: Model | None, step_count: int, estimates: Estimates
    ) -> bool:
        """Update `mismatch_frame_count` for a solved frame, and return whether to calibrate.

        Args:
            selected_model: The result of `select_model` for the frame.
            step_count: The steps that its solution took.
            estimates: The estimates of its solution.
        """
        is_match = selected_model is not None and (
            not self.monitors_misfit or selected_model.is_consistent_with(step_count, estimates)
        )
        self.mismatch_frame_count = 0 if is_match else self.mismatch_frame_count + 1
        return self.mismatch_frame_count >= self.mismatch_frame_threshold

    def is_refinement_due(self) -> bool:
        """Return True once for each refinable model, provided that the latest frame matches it.

        Refinement therefore repeats until an attempt gives no new model.
        """
        model = self.model
        if not (model and model.is_refinable and self.monitors_misfit) or self.mismatch_frame_count:
            return False
        is_new_model = model is not self._last_refined_model
        self._last_refined_model = model
        return is_new_model

    def check_frame(self, analysis: FrameAnalysis) -> None:
        """Raise `InputError` if the frame contradicts the acquisition.

        All-zero frames are not checked, and nor is any frame after one has passed.
        """
        if not self.is_consistency_checked and analysis.frame.any():
            self.method.check_frame(analysis)
            self.is_consistency_checked = True

    def calibrate_model(
        self,
        analysis: FrameAnalysis,
        step_count: int | None,
        progress: ProgressCallback = ignore_progress,
    ) -> CalibrationResult:
        """Check the frame and return its calibration. Only `set_model` stores the model."""
        self.check_frame(analysis)
        return self.method.calibrate_model(analysis, step_count, progress)

    def set_model(self, model: Model, is_triggered_by_misfit: bool = False) -> None:
        """Reset the mismatch count, and store `model` unless `keeps_initial_model` prevents it."""
        self.mismatch_frame_count = 0
        if not (is_triggered_by_misfit and self.keeps_initial_model):
            self.model = model
