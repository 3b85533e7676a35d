"""The linear decoders as a `Method`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.linear import decoders
from dbrefocus.engine.linear.decoders import Decoding
from dbrefocus.engine.method import (
    CalibrationResult,
    FrameAnalysis,
    Method,
    Model,
    Solution,
    SolveRequest,
)
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.preprocessing.noise import estimate_noise
from dbrefocus.engine.runtime.progress import ProgressCallback


@dataclass(frozen=True)
class LinearModel(Model):
    """A decoder at one value of γ."""

    encoding: Encoding
    decoding: Decoding
    calibration: Calibration | None = None  # only images use it


class LinearMethod(Method):
    """The decoder `name`. Without `gamma`, Tikhonov's is chosen from each frame's noise."""

    def __init__(self, encoding: Encoding, name: str, gamma: float | None = None) -> None:
        self.name = name
        self.encoding = encoding
        self.estimate_names = ("gamma",) if name in decoders.REGULARISED_METHODS else ()
        self._decoder = decoders.LinearDecoder(encoding, name)
        self._gamma = gamma
        self._estimates_gamma = gamma is None and name == "tikhonov"

    def analyse_frame(self, frame: Tensor) -> FrameAnalysis:
        if not self._estimates_gamma:
            return FrameAnalysis(frame, frame.new_empty(0, dtype=torch.float32))
        noise_estimate = estimate_noise(self.encoding, frame)
        return FrameAnalysis(
            frame, decoders.estimate_tikhonov_errors(self.encoding, noise_estimate)
        )

    def select_model(
        self,
        statistics: Tensor,
        current_model: Model | None = None,
        latest_model: Model | None = None,
    ) -> LinearModel:
        gamma = self._gamma
        if self._estimates_gamma:
            latest_gamma = (
                latest_model.decoding.gamma if isinstance(latest_model, LinearModel) else None
            )
            gamma = decoders.select_gamma(statistics, latest_gamma)
        return LinearModel(self.encoding, self._decoder.get_decoding(gamma))

    def calibrate_model(
        self, analysis: FrameAnalysis, step_count: int | None, progress: ProgressCallback
    ) -> CalibrationResult:
        return CalibrationResult(self.select_model(analysis.statistics.cpu()))

    def solve_frame(
        self, analysis: FrameAnalysis, model: LinearModel, request: SolveRequest
    ) -> Solution:
        gamma = model.decoding.gamma
        estimates = {} if gamma is None else {"gamma": gamma}
        return Solution(mean=model.decoding(analysis.frame), step_count=0, estimates=estimates)

    def get_fallback_model(self, statistics: Tensor) -> LinearModel:
        return self.select_model(statistics)

    def recover_differences(
        self, frames: Tensor, model: LinearModel, step_count: int | None, progress: ProgressCallback
    ) -> Tensor:
        mean_frame = frames.mean(dim=0)
        return torch.stack([model.decoding(frame - mean_frame) for frame in frames])

    def predict_step_count(self, model: LinearModel, step_count: int | None) -> int:
        return 0
