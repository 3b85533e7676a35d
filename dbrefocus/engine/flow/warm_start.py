"""The initial state and start time of a sampler, with or without an earlier estimate."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dbrefocus.engine.flow.likelihood import Likelihood
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power, smooth_axis

#: By kind of warm start. A less accurate estimate needs more noise to mask its errors.
START_TIMES = {"linear": 0.7, "wave": 0.2, "previous": 0.4}
_GAIN_SMOOTHING_SAMPLES = 6.0


@dataclass(frozen=True)
class InitialState:
    """An estimate of the clean data, from which a sampler starts."""

    estimate: Tensor  # (1, time, element, receiver)
    time: float  # the start time if `unexplained_fraction` is 0
    unexplained_fraction: Tensor  # of the frame's energy; 1 means that `estimate` is uninformative

    @classmethod
    def build_cold_start(cls, shape: torch.Size, device: torch.device) -> Self:
        """Return an uninformative zero estimate of `shape` (time, element, receiver)."""
        estimate = torch.zeros(1, *shape, dtype=torch.cfloat, device=device)
        return cls(estimate, 0, torch.ones((), dtype=torch.float64, device=device))

    @classmethod
    def from_estimate(cls, kind: str, estimate: Tensor, likelihood: Likelihood) -> Self:
        """Return a warm start from `estimate`. `kind` is a key of `START_TIMES`.

        Motion changes the phase of a previous frame, so that kind is first fitted to the new data.
        """
        if kind != "previous":
            return cls(estimate, START_TIMES[kind], estimate.new_zeros((), dtype=torch.float64))
        # A low-amplitude estimate would be lost to cancellation in `_fit_depth_gains`.
        estimate = estimate / (estimate.abs().max() + DIVISION_EPSILON)
        estimate = estimate * _fit_depth_gains(estimate, likelihood)[:, None, None]
        residual_energy = likelihood.compute_guidance(estimate)[1] ** 2
        fraction = residual_energy / (compute_power(likelihood.y).sum() + DIVISION_EPSILON)
        return cls(estimate, START_TIMES[kind], fraction[0].double().clamp(max=1))

    def compute_start_time(self, cold_start_time: float) -> Tensor:
        """Interpolate from `time` to `cold_start_time` by `unexplained_fraction`."""
        return self.time + self.unexplained_fraction * (cold_start_time - self.time)


def _fit_depth_gains(estimate: Tensor, likelihood: Likelihood) -> Tensor:
    """Return (time,): the smoothed complex least-squares gain from `estimate` to the frame."""

    def smooth_depth(values: Tensor) -> Tensor:
        return smooth_axis(likelihood.kernels, values, _GAIN_SMOOTHING_SAMPLES)

    measured, _ = likelihood.compute_guidance(torch.zeros_like(estimate))  # Aᴴy
    predicted = measured - likelihood.compute_guidance(estimate)[0]  # AᴴA·estimate
    correlation = (estimate.conj() * measured).sum(dim=(0, 2, 3))
    energy = (estimate.conj() * predicted).sum(dim=(0, 2, 3))
    correlation = torch.complex(smooth_depth(correlation.real), smooth_depth(correlation.imag))
    energy = smooth_depth(energy.real)
    return correlation / (energy.clamp(min=0) + 1e-3 * energy.abs().mean() + DIVISION_EPSILON)
