"""The interface of every recovery method.

A method is built for one encoding, and never changes afterwards. `calibrate_model` turns a frame
into a model, and `solve_frame` recovers a frame under a model. The driver decides when to do which.

`analyse_frame` and a real-time `solve_frame` read no value on the host. The driver captures them as
one CUDA graph under the previous frame's model, and checks that model afterwards.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.image_grid import ImageGrid
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.medium import MediumState
from dbrefocus.engine.operators.wave_operator import WaveOperator
from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.result import FrameEstimate
from dbrefocus.engine.runtime.progress import ProgressCallback, ignore_progress
from dbrefocus.engine.tensors.smoothing import compute_power, smooth_axis
from dbrefocus.errors import InputError

type Estimates = Mapping[str, Tensor | float]
#: The standard deviations of the window that pools a variance: in time, and across elements.
_POOLING_PERIODS, _POOLING_ELEMENTS = 2, 1.5


class Model:
    """All that a method assumes about a frame. Equal models give equal results."""

    encoding: Encoding
    calibration: Calibration | None
    has_contact: bool = True  # the frame that it was calibrated on held echoes
    is_noise_only: bool = False  # that frame had a band, but its holdout test showed only noise

    def is_consistent_with(self, step_count: int, estimates: Estimates) -> bool:
        """Return whether a frame with these `estimates` fits as the calibration's frame did."""
        return True

    def is_worse_than_uncalibrated(
        self, estimates: Estimates, uncalibrated_estimates: Estimates
    ) -> bool:
        """Return whether a frame fits better under `uncalibrated_model` than under this one."""
        return False

    @property
    def is_refinable(self) -> bool:
        """Whether further frames could improve it."""
        return False

    @property
    def is_restorable(self) -> bool:
        """Whether a stream may return to it after another model has replaced it."""
        return False

    @property
    def uncalibrated_model(self) -> "Model | None":
        """The model that the acquisition alone gives, if this one differs from it."""
        return None

    @property
    def initial_medium(self) -> MediumState | None:
        """The medium that its first frame starts from; None if the medium is part of the model."""
        return None


@dataclass(frozen=True)
class FrameAnalysis:
    """What a frame shows before any model is applied."""

    frame: Tensor  # (transmit, sample, receiver), in single precision on the device
    statistics: Tensor  # all that `select_model` depends on, as one float32 vector
    measurements: tuple[Measurement, ...] = ()
    has_contact: Tensor | None = None  # a boolean scalar, if the method has measured the noise


@dataclass(frozen=True)
class CalibrationResult:
    """A model, with the work on its own frame that need not be repeated."""

    model: Model
    fit: Any = None  # for `SolveRequest.fit`
    step_count: int | None = None  # that the frame took to converge


@dataclass(frozen=True)
class SolveRequest:
    """How to solve one frame."""

    sample_count: int = 0  # posterior samples
    generators: Sequence[torch.Generator] = ()  # one for each of `Method.derive_seeds`
    step_count: int | None = None  # None lets the method decide
    medium: MediumState | None = None  # if the model has an `initial_medium`
    warm_start_state: tuple[Tensor, ...] = ()  # from an earlier solution
    is_realtime: bool = False  # nothing may be read on the host
    checks_convergence: bool = False  # set `Solution.is_converged`
    progress: ProgressCallback = ignore_progress
    fit: Any = None  # of this very frame, from `calibrate_model` or `fit_batch`


class Fault(NamedTuple):
    """An error that the driver raises once it can read `is_present` on the host."""

    error_type: type[InputError]
    message: str
    is_present: Tensor  # a boolean scalar


@dataclass(frozen=True, kw_only=True)
class Solution(FrameEstimate[Tensor, Tensor | float]):
    """A method's result. The driver fills in `variance`, and reads the scalars."""

    step_count: int  # 0 for a linear inverse
    posterior_deviations: Tensor | None = None  # (posterior sample, ...): samples less the mean
    #: The mean's expected squared error over that of `posterior_deviations`; 0 if it is unknown.
    variance_inflation: float = 1.0
    medium: MediumState | None = None  # that the images and the next frame use
    warm_start_state: tuple[Tensor, ...] = ()
    faults: tuple[Fault, ...] = ()
    #: Whether the method would have stopped after `step_count` steps of its own accord.
    is_converged: Tensor | bool = True

    def compute_variance(self, encoding: Encoding) -> Tensor | None:
        """Return the variance of the mean, pooled over neighbours so that a few samples suffice."""
        if self.posterior_deviations is None or not self.variance_inflation:
            return None
        pooled = compute_power(self.posterior_deviations).mean(dim=0)
        time_width = _POOLING_PERIODS * encoding.acquisition.period_samples
        for dim, width in ((1, time_width), (0, _POOLING_ELEMENTS), (2, _POOLING_ELEMENTS)):
            pooled = smooth_axis(encoding.kernels, pooled, width, dim)
        return pooled.contiguous().mul_(self.variance_inflation)


class Method(ABC):
    """A recovery method for one encoding. The defaults suit one that needs no calibration."""

    name: str  # for error messages
    encoding: Encoding
    min_step_count = 0  # the fewest that are worth taking
    default_step_count = 0  # for a frame that cannot be monitored until it converges
    default_sample_count = 0  # posterior samples
    min_variance_sample_count = 1  # the fewest posterior samples that give a variance
    estimate_names: tuple[str, ...] = ()  # the keys of `Solution.estimates`
    needs_calibration = False  # if not, no frame affects another
    requires_warm_start = False  # each frame takes the previous one's `warm_start_state`
    monitors_convergence = False  # without a step count, it reads on the host when to stop
    velocity_grid: ImageGrid | None = None  # that of `Solution.velocity_m_s`

    @abstractmethod
    def analyse_frame(self, frame: Tensor) -> FrameAnalysis:
        """Return what `frame` (transmit, sample, receiver) shows before any model is applied."""

    @abstractmethod
    def select_model(
        self, statistics: Tensor, current_model: Any, latest_model: Any = None
    ) -> Model | None:
        """Return the model for a frame, or None if that takes a calibration.

        Args:
            statistics: The frame's `FrameAnalysis.statistics`, on the CPU.
            current_model: The last calibrated model.
            latest_model: The model of a stream's previous frame, which wins a tie.
        """

    @abstractmethod
    def calibrate_model(
        self, analysis: FrameAnalysis, step_count: int | None, progress: ProgressCallback
    ) -> CalibrationResult:
        """Return the model of a frame that will be solved in `step_count` steps."""

    @abstractmethod
    def solve_frame(self, analysis: FrameAnalysis, model: Any, request: SolveRequest) -> Solution:
        """Return the frame's multistatic data under `model`."""

    @abstractmethod
    def get_fallback_model(self, statistics: Tensor) -> Model | None:
        """Return a model that is ready at once, for a stream that cannot wait for a better one."""

    @abstractmethod
    def recover_differences(
        self, frames: Tensor, model: Any, step_count: int | None, progress: ProgressCallback
    ) -> Tensor:
        """Return multistatic data for each frame's difference from the mean of `frames`.

        All differences pass through one linear operator.
        """

    def check_frame(self, analysis: FrameAnalysis) -> None:
        """Raise `InputError` if the frame contradicts the acquisition."""
        return None

    def transfer_model(self, model: Any) -> Model | None:
        """Return this encoding's version of a model for other transmits on the same probe."""
        return None

    def refine_model(
        self,
        analysis: FrameAnalysis,
        model: Any,
        step_count: int | None,
        progress: ProgressCallback,
    ) -> Model | None:
        """Return a better version of a model that `is_refinable`, if the frame gives one."""
        return None

    def fit_batch(
        self, analyses: Sequence[FrameAnalysis], model: Any, step_count: int | None
    ) -> Sequence[Any] | None:
        """Return a `SolveRequest.fit` for each frame, if fitting them together saves time."""
        return None

    def predict_step_count(self, model: Any, step_count: int | None) -> int | None:
        """Return the steps of a real-time solve that equals the ordinary one if it `is_converged`.

        None if no real-time solve can replace it.
        """
        return None

    def derive_seeds(self, seed: int, sample_count: int) -> list[int]:
        """Return the seed of each generator that `solve_frame` draws from."""
        return []

    def build_operator(self, analysis: FrameAnalysis | None) -> WaveOperator:
        """Return the wave operator for a frame's pulse and calibration, or for nominal ones."""
        raise InputError(f"the wave operator belongs to wave and joined, not to {self.name}")
