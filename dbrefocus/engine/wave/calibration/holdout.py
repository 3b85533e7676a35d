"""Comparing calibrations by their error on holdout values, which no search or fit uses."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.solver.fit import FrameFit, fit_frame

_SEGMENT_COUNT = 8  # each trace is split into this many segments, and one of them is held out
_MIN_STANDARD_ERRORS = 2  # for a reduction in the error to be significant


@dataclass(frozen=True)
class Candidate:
    """A forward model, with its fit to the training values."""

    forward_model: ForwardModel
    fit: FrameFit


class HoldoutValidation:
    """Splits `measurement` into training and holdout values, and compares models on that split.

    Args:
        forward_model: The model of `initial_candidate`.
        fit: The fit of that model to the whole frame. Its variance weights the holdout errors.
        iteration_count: For each candidate's fit; 0 uses that of `fit`.
    """

    def __init__(
        self,
        forward_model: ForwardModel,
        measurement: Measurement,
        fit: FrameFit,
        iteration_count: int = 0,
    ) -> None:
        self._forward_model = forward_model
        self._measurement = measurement
        self._holdout_mask = _build_holdout_mask(measurement.frame)
        self.training_measurement = measurement.with_holdout(self._holdout_mask)
        self._variance = fit.weighting.variance[:, None]
        self._iteration_count = iteration_count or fit.iteration_count

    @cached_property
    def initial_candidate(self) -> Candidate:
        """The candidate for the constructor's `forward_model`."""
        return self.fit_candidate(self._forward_model)

    def fit_candidate(self, forward_model: ForwardModel) -> Candidate:
        """Return `forward_model` with its fit to the training values."""
        fit = fit_frame(forward_model, self.training_measurement, self._iteration_count)
        return Candidate(forward_model, fit)

    def is_better(
        self, candidate: Candidate, reference: Candidate, required_fraction: float = 0.0
    ) -> bool:
        """Return whether `candidate` has a significantly lower holdout error than `reference`.

        The reduction must also exceed `required_fraction` of the reference's error above the noise.
        """
        forward_model = candidate.forward_model
        reference_errors = self._compute_errors(forward_model, reference.fit.residual)
        reductions = reference_errors - self._compute_errors(forward_model, candidate.fit.residual)
        independent_fraction = min(forward_model.whitener.echo_fraction, 1)
        standard_error = math.sqrt(float(reductions.double().square().sum()) / independent_fraction)
        excess_error = self.compute_excess_error(forward_model, reference.fit.residual)
        min_reduction = max(_MIN_STANDARD_ERRORS * standard_error, required_fraction * excess_error)
        return float(reductions.sum()) > min_reduction

    def compute_excess_error(self, forward_model: ForwardModel, residual: Tensor) -> float:
        """Return the weighted holdout energy of `residual`, minus that expected from the noise."""
        noise_variance = self._measurement.noise_variance[:, None]
        noise_energy = (noise_variance * self._compute_weights(forward_model)).sum()
        noise_energy = forward_model.whitener.band_fraction * noise_energy
        return float(self._compute_errors(forward_model, residual).sum() - noise_energy)

    def _compute_errors(self, forward_model: ForwardModel, residual: Tensor) -> Tensor:
        """Return each value's weighted squared in-band error, which is zero outside the holdout."""
        residual = forward_model.whitener.apply_bandpass(residual * self._measurement.valid_mask)
        return compute_power(residual) * self._compute_weights(forward_model)

    def _compute_weights(self, forward_model: ForwardModel) -> Tensor:
        data_weights = forward_model.compute_data_weights(self._measurement)
        return self._holdout_mask * data_weights**2 / self._variance


def _build_holdout_mask(frame: Tensor) -> Tensor:
    """Return a mask like `frame` of one segment in each trace, staggered between the traces."""
    transmits, samples, receivers = [
        torch.arange(size, device=frame.device) for size in frame.shape
    ]
    segments = samples[:, None] * _SEGMENT_COUNT // len(samples)
    return (segments + 3 * receivers + 5 * transmits[:, None, None]) % _SEGMENT_COUNT == 0
