"""Measuring a frame's misfit, and comparing it with that of the calibration's frame."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dbrefocus.engine.method import Estimates
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.engine.wave.diagnostics.residual_tests import (
    MAX_CLEAN_MOTION,
    MAX_CLEAN_TRANSMIT_DRIFT,
)
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.solver.fit import FrameFit

_MAX_TRANSMIT_COUNT = 4  # the estimates use an evenly spaced subset of the transmits
#: (ratio, offset): an estimate exceeds its reference if it is above ratio × reference + offset.
_TOLERANCES = {
    "misfit": (1.5, 0.02),
    "drift": (2.0, 0.002),
    "transmit_drift": (1.5, MAX_CLEAN_TRANSMIT_DRIFT),
    "motion": (2.0, MAX_CLEAN_MOTION),
}
_PER_ITERATION_ESTIMATE_NAMES = "misfit", "drift"  # cheap enough to compute at every iteration
#: A fit is also worse if it explains under this fraction of what the reference does. That decides
#: above a misfit of 0.4: under an uncorrected wall, a wrong transmit order raises it to only 0.8.
_MIN_EXPLAINED_RATIO = 0.6


class _Energies(NamedTuple):
    """Weighted energies within the band, as scalars."""

    frame: Tensor
    residual: Tensor
    noise: Tensor
    gain_mismatch: Tensor  # the part of the residual that a complex gain per receiver would remove


def compute_misfit_estimates(
    forward_model: ForwardModel, frame: Tensor, fit: FrameFit
) -> dict[str, Tensor]:
    """Return two fractions of the in-band energy of `frame`, with no read on the host.

    `misfit` is the residual above the noise. `drift` is the receive gain mismatch: the part of the
    residual that a complex gain for each receiver would remove.
    """
    energies = _compute_energies(forward_model, frame, fit)
    return {
        "misfit": (energies.residual - energies.noise).clamp(min=0) / energies.frame,
        "drift": energies.gain_mismatch / energies.frame,
    }


def estimate_receive_gain_mismatch(
    forward_model: ForwardModel, frame: Tensor, fit: FrameFit
) -> float:
    """Return the fraction of the residual that receive gains would remove, corrected for bias."""
    energies = _compute_energies(forward_model, frame, fit)
    transmit_count = len(frame[_select_transmits(frame)])
    null_fraction = 1 / (transmit_count * len(forward_model.band.bins))  # expected of pure noise
    return float(energies.gain_mismatch / (energies.residual + DIVISION_EPSILON)) - null_fraction


def _select_transmits(frame: Tensor) -> slice:
    return slice(None, None, math.ceil(len(frame) / _MAX_TRANSMIT_COUNT))


def _compute_energies(forward_model: ForwardModel, frame: Tensor, fit: FrameFit) -> _Energies:
    transmits = _select_transmits(frame)
    weighting = fit.weighting
    fourier = forward_model.encoding.fourier
    weights = weighting.variance.rsqrt()[:, None] * weighting.weights[transmits]
    signals = torch.stack([frame[transmits], fit.residual[transmits]]) * weights
    spectra = fourier.compute_spectrum(signals, forward_model.band.bins)
    frame_energy, residual_energy = (
        compute_power(spectra).sum(dim=(1, 2, 3)) * fourier.bins_per_frequency
    )
    noise_energy = (weighting.noise[:, None] * weights**2).sum()

    # Each receiver's least-squares gain error, relative to the gain error common to all.
    measured, residual = spectra
    predicted = measured - residual
    predicted_energy = compute_power(predicted).sum(dim=(0, 1))
    cross_energy = (predicted.conj() * residual).sum(dim=(0, 1))
    common_error = cross_energy.sum() * (predicted_energy.sum() + DIVISION_EPSILON).reciprocal()
    gain_errors = cross_energy * (predicted_energy + DIVISION_EPSILON).reciprocal() - common_error
    mismatch_energy = (compute_power(gain_errors) * predicted_energy).sum()
    return _Energies(
        frame=frame_energy + DIVISION_EPSILON,
        residual=residual_energy,
        noise=noise_energy * forward_model.whitener.band_fraction,
        gain_mismatch=mismatch_energy * fourier.bins_per_frequency,
    )


@dataclass(frozen=True)
class MisfitBaseline:
    """The estimates of the calibration's frame after each iteration of a cold start."""

    estimates_by_iteration: tuple[Estimates, ...]

    @classmethod
    def from_estimates(
        cls, estimates_by_iteration: Sequence[Estimates], final_estimates: Estimates
    ) -> Self:
        """Return the baseline, with its values on the host.

        `final_estimates` holds those computed only after the last iteration, which apply to all.
        """
        rows = [{**final_estimates, **estimates} for estimates in estimates_by_iteration]
        return cls(tuple({name: float(row[name]) for name in _TOLERANCES} for row in rows))

    def is_worse(self, iteration_count: int, estimates: Estimates) -> bool:
        """Return whether `estimates` clearly exceed the baseline at the same `iteration_count`."""
        index = min(iteration_count, len(self.estimates_by_iteration)) - 1
        return exceeds_reference(estimates, self.estimates_by_iteration[index])

    def is_better(self, estimates: Estimates) -> bool:
        """Return whether `estimates` are clearly below those of the baseline's last iteration.

        The last applies because a warm start can reach it in any number of iterations.
        """
        final_estimates = self.estimates_by_iteration[-1]
        return exceeds_reference(final_estimates, estimates, _PER_ITERATION_ESTIMATE_NAMES)


def exceeds_reference(
    estimates: Estimates,
    reference_estimates: Estimates,
    estimate_names: Collection[str] = _TOLERANCES.keys(),
) -> bool:
    """Return whether `estimates` show a clearly worse fit than `reference_estimates`.

    They do if far less is explained, or if any of `estimate_names` is beyond its tolerance.
    """
    explained = 1 - float(estimates["misfit"])
    reference_explained = 1 - float(reference_estimates["misfit"])
    if explained < _MIN_EXPLAINED_RATIO * reference_explained:
        return True
    for name in estimate_names:
        ratio, offset = _TOLERANCES[name]
        if float(estimates[name]) > ratio * float(reference_estimates[name]) + offset:
            return True
    return False
