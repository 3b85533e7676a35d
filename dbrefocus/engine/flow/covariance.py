"""Gaussian approximations of the prior about an estimate, and their posteriors given a frame."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dbrefocus.engine.flow.likelihood import Likelihood
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON

#: Returns white noise of the requested shape for each sample, with unit variance in I and in Q.
type NoiseSource = Callable[[torch.Size], Tensor]


class Basis(Protocol):
    """Orthonormal directions in the space of states (sample, time, element, receiver)."""

    time_axis: int  # of the coefficients

    def to_coefficients(self, data: Tensor) -> Tensor:
        """Return the real coefficients (sample, ...) of `data`."""

    def from_coefficients(self, volume: Tensor) -> Tensor:
        """Apply the adjoint of `to_coefficients`."""


@dataclass(frozen=True)
class WhiteCovariance:
    """An isotropic covariance. `variance` is that of I or Q alone."""

    variance: Tensor

    def draw_sample(
        self, estimate: Tensor, noise_source: NoiseSource, noise_scale: Tensor
    ) -> Tensor:
        """Return `estimate` plus `noise_scale` times a zero-mean sample with this covariance."""
        noise = noise_source(estimate.shape[1:])
        return estimate.addcmul(noise, (noise_scale * self.variance**0.5).to(estimate))

    def compute_posterior_mean(
        self, x: Tensor, likelihood: Likelihood, jitter: Tensor | None
    ) -> Tensor:
        """Return the posterior mean for a prior with mean `x` and this covariance.

        `jitter` perturbs the measurement, as in `Likelihood.compute_correction`.
        """
        return x + likelihood.compute_correction(x, self.variance, jitter)


@dataclass(frozen=True)
class StructuredCovariance:
    """The sum of a white covariance and an independent one that is diagonal in `basis`."""

    white: WhiteCovariance
    basis: Basis
    deviation: Tensor  # the standard deviation of each coefficient
    iteration_count: int = 3  # of conjugate gradients

    def draw_sample(
        self, estimate: Tensor, noise_source: NoiseSource, noise_scale: Tensor
    ) -> Tensor:
        """Return `estimate` plus `noise_scale` times a zero-mean sample with this covariance."""
        coefficients = self.basis.to_coefficients(noise_source(estimate.shape[1:]))
        coefficients = coefficients * (noise_scale * self.deviation)
        perturbed = estimate + self.basis.from_coefficients(coefficients)
        return self.white.draw_sample(perturbed, noise_source, noise_scale)

    def compute_posterior_mean(
        self, x: Tensor, likelihood: Likelihood, jitter: Tensor | None
    ) -> Tensor:
        """Return the posterior mean for a prior with mean `x` and this covariance.

        Preconditioned conjugate gradients solve for the coefficients in `basis`, in units of
        `deviation`. The white component is solved in closed form at every iteration.
        """
        basis = self.basis
        deviation = self.deviation
        variance = self.white.variance
        correction = likelihood.compute_correction(x, variance, jitter)
        residual = basis.to_coefficients(correction) * deviation

        fraction = likelihood.compute_resolved_fraction(variance)
        fraction = fraction.view(-1, *[1] * (residual.ndim - 1 - basis.time_axis))
        preconditioner = 1 / (variance + fraction * deviation**2)

        direction = residual * preconditioner
        residual_energy = _compute_inner_products(residual, direction)
        coefficients = torch.zeros_like(direction)
        for _ in range(self.iteration_count):
            resolved = likelihood.compute_resolved_component(
                basis.from_coefficients(direction * deviation), variance
            )
            hessian_product = basis.to_coefficients(resolved) * deviation + variance * direction
            curvature = _compute_inner_products(direction, hessian_product)
            step_size = residual_energy / (curvature + DIVISION_EPSILON)
            coefficients += _scale_samples(step_size, direction)
            correction.addcmul_(resolved, step_size.view(-1, 1, 1, 1).to(resolved), value=-1)
            residual -= _scale_samples(step_size, hessian_product)

            previous_energy = residual_energy
            residual_energy = _compute_inner_products(residual, residual * preconditioner)
            beta = residual_energy / (previous_energy + DIVISION_EPSILON)
            direction = residual * preconditioner + _scale_samples(beta, direction)
        return correction.add_(x).add_(basis.from_coefficients(coefficients * deviation))


type Covariance = WhiteCovariance | StructuredCovariance


def compute_conditional_variance(variance: Tensor | float, t: Tensor) -> Tensor:
    """Return the variance of clean data of prior `variance`, given the flow's state at time `t`."""
    return variance * t**2 / ((1 - t) ** 2 * variance + t**2)


def _compute_inner_products(left: Tensor, right: Tensor) -> Tensor:
    """Return one real inner product for each sample."""
    return (left * right).sum(dim=tuple(range(1, left.ndim)))


def _scale_samples(factors: Tensor, samples: Tensor) -> Tensor:
    """Multiply `samples` (sample, ...) by `factors` (sample,)."""
    return factors.view(-1, *[1] * (samples.ndim - 1)) * samples
