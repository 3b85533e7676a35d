"""The wave method's model: a forward model, with the state that detects when it is stale."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.method import Estimates, Model
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.medium import MediumState
from dbrefocus.engine.wave.diagnostics.misfit import MisfitBaseline, exceeds_reference
from dbrefocus.engine.wave.forward.model import ForwardModel


@dataclass(frozen=True, eq=False)
class WaveModel(Model):
    """The result of calibrating the wave method on one frame."""

    forward_model: ForwardModel
    pulse: Tensor  # that the operator was built for, as `PulseEstimator` returns it, on the CPU
    baseline: MisfitBaseline | None = None  # None if frames are not checked
    #: The starting point of the calibration, if the result differs from it.
    nominal_forward_model: ForwardModel | None = None
    is_provisional: bool = False  # it is used only until a calibration is ready
    converged_iteration_count: int = 0  # of the calibration's frame
    has_contact: bool = True  # that frame held echoes from beyond the ring-down
    is_noise_only: bool = False  # its holdout test showed only band-limited noise
    is_calibration_estimated: bool = False  # False if the caller supplied the calibration

    @cached_property
    def encoding(self) -> Encoding:  # type: ignore[override]
        return self.forward_model.encoding

    @cached_property
    def calibration(self) -> Calibration:  # type: ignore[override]
        return self.forward_model.calibration

    @property
    def initial_medium(self) -> MediumState | None:
        if not self.forward_model.operator.accepts_medium:
            return None
        return MediumState.from_calibration(self.calibration, self.encoding.kernels.device)

    @property
    def is_refinable(self) -> bool:
        return self.is_calibration_estimated and self.calibration.has_aberration

    @property
    def is_restorable(self) -> bool:
        return bool(self.baseline) and self.has_contact and not self.is_noise_only

    def is_consistent_with(self, step_count: int, estimates: Estimates) -> bool:
        """Return whether a frame with these `estimates` fits as the calibration's frame did.

        A much better fit is also inconsistent, if recalibrating could raise `trust` or
        `receive_weights`.
        """
        if not self.baseline:
            return not self.is_provisional
        may_improve = self.calibration.trust.min() < 1 or self.calibration.receive_weights.min() < 1
        if self.is_calibration_estimated and may_improve and self.baseline.is_better(estimates):
            return False
        return not self.baseline.is_worse(step_count, estimates)

    def is_worse_than_uncalibrated(
        self, estimates: Estimates, uncalibrated_estimates: Estimates
    ) -> bool:
        """Return whether the uncalibrated model is preferable for a frame.

        It must fit no worse than this model, and clearly better than this model or its baseline.
        """
        beats_baseline = bool(self.baseline and self.baseline.is_better(uncalibrated_estimates))
        if exceeds_reference(uncalibrated_estimates, estimates):
            return False
        return beats_baseline or exceeds_reference(estimates, uncalibrated_estimates)

    @cached_property
    def uncalibrated_model(self) -> "WaveModel | None":
        if not self.nominal_forward_model:
            return None
        return WaveModel(self.nominal_forward_model, self.pulse, is_provisional=True)
