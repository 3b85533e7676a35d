"""The weighting W of the data term: an approximate inverse covariance of noise plus mismatch.

The mismatch is the part of the echo that the forward model does not explain.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor

from dbrefocus.engine.operators.band import Band
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.tensors.smoothing import compute_depth_power, smooth_axis

_WHITENING_FLOOR = 0.1  # modes below this fraction of a typical one are not amplified further
_MODEL_ERROR_FRACTION = 3e-4  # of the echo's power: the minimum mismatch of any fit
_MIN_MISMATCH_VARIANCE = 1e-12
#: An early residual is mostly echo that the solver has not fitted yet. This fraction of it counts
#: as mismatch at first, and grows with each iteration. Starting at 0.1 costs hearts 0.001.
_INITIAL_MISMATCH_FRACTION = 0.3
_MISMATCH_FRACTION_GROWTH = 1.2
#: About the length of an echo under a wide array. Without this smoothing, a measured plate's
#: weights are so steep that four transmits correlate over 0.2 lower.
_ECHO_LENGTH_PERIODS = 24
_MIN_VALID_FRACTION = 1e-6  # of a depth's values; it keeps the scale finite where there are none


class Whitener:
    """Flattens the spectrum that the pulse and the encoding give to a white mismatch."""

    def __init__(self, encoding: Encoding, band: Band) -> None:
        self.encoding = encoding
        self.band = band
        mode_vectors, mode_gains = encoding.singular_modes
        mode_vectors = mode_vectors[band.bins]
        density = band.pulse_spectrum[:, None] ** 2 * mode_gains[band.bins]  # (band bin, mode)
        density = density * density.sum() / density.square().sum()
        weights = 1 / (density + _WHITENING_FLOOR)
        weights *= density.sum() / (density * weights).sum()
        self._matrix = (mode_vectors * weights[:, None] @ mode_vectors.mH).contiguous()
        bin_count = encoding.fourier.length / encoding.fourier.bins_per_frequency
        #: The fraction of all measurements that lie in the band.
        self.band_fraction = len(band.bins) / bin_count
        #: The effective fraction of all measurements that carry echo.
        self.echo_fraction = float(density.sum()) / (bin_count * encoding.acquisition.n_transmits)

    def __call__(self, frames: Tensor) -> Tensor:
        """Return `frames` (..., transmit, sample, receiver) times the inverse spectral density."""
        fourier = self.encoding.fourier
        whitened = self.encoding.kernels.matmul(
            self._matrix, fourier.compute_spectrum(frames, self.band.bins)
        )
        return fourier.compute_signal(whitened, frames.shape[-2], self.band.bins)

    def apply_bandpass(self, frames: Tensor) -> Tensor:
        """Return `frames` without the bins outside the band."""
        fourier = self.encoding.fourier
        spectra = fourier.compute_spectrum(frames, self.band.bins)
        return fourier.compute_signal(spectra, frames.shape[-2], self.band.bins)

    def estimate_echo_power(self, frame: Tensor, noise: Tensor) -> Tensor:
        """Return the in-band power of `frame` above the `noise` variance. Both are (sample,)."""
        period_samples = self.encoding.acquisition.period_samples
        total_power = compute_depth_power(
            self.encoding.kernels, self.apply_bandpass(frame), period_samples
        )
        return (total_power - noise * self.band_fraction).clamp(min=0)


@dataclass(frozen=True)
class Weighting:
    """W: an approximate inverse of the covariance of noise plus mismatch.

    The noise is white and the mismatch has the echo's spectrum; both vary with depth. Each depth
    combines the two inverses in proportion to their fractions of its variance.
    """

    whitener: Whitener
    noise: Tensor  # (sample,): the noise variance
    echo_power: Tensor  # (sample,): the frame's in-band power above the noise
    residual_power: Tensor  # (sample,): the residual's in-band power above the noise
    weights: Tensor  # shaped like a frame: from 0, for an excluded value, to 1
    iteration_index: int = 0  # of the solver, when the residual was measured

    @classmethod
    def from_frame(cls, whitener: Whitener, frame: Tensor, noise: Tensor, weights: Tensor) -> Self:
        """Return the weighting before the first iteration, when the residual is `frame`."""
        echo_power = whitener.estimate_echo_power(compensate_missing_data(frame, weights), noise)
        return cls(whitener, noise, echo_power, echo_power, weights)

    def with_residual(self, residual: Tensor, weights: Tensor, iteration_index: int) -> Self:
        """Return the weighting re-estimated from the `residual` at `iteration_index`."""
        power = self.whitener.estimate_echo_power(
            compensate_missing_data(residual, weights), self.noise
        )
        return replace(self, residual_power=power, weights=weights, iteration_index=iteration_index)

    @cached_property
    def mismatch_variance(self) -> Tensor:
        """The variance of the mismatch as (sample,), as a density within the echo's band.

        It follows the residual's power and is not inflated: a larger value would shrink the image,
        and so raise the next residual. Half of it is smoothed over the length of an echo, since an
        error in one pixel affects that pixel's whole echo.
        """
        encoding = self.whitener.encoding
        growth = _MISMATCH_FRACTION_GROWTH**self.iteration_index
        mismatch_fraction = min(_INITIAL_MISMATCH_FRACTION * growth, 1)
        power = mismatch_fraction * self.residual_power + _MODEL_ERROR_FRACTION * self.echo_power
        density = power / self.whitener.echo_fraction
        # The floor keeps W finite where the record is muted.
        density = density + _MODEL_ERROR_FRACTION * density.mean() + _MIN_MISMATCH_VARIANCE
        echo_length_samples = _ECHO_LENGTH_PERIODS * encoding.acquisition.period_samples
        return (density + smooth_axis(encoding.kernels, density, echo_length_samples)) / 2

    @cached_property
    def variance(self) -> Tensor:
        """The variance of noise plus mismatch, as (sample,)."""
        return self.noise + self.mismatch_variance

    @cached_property
    def _factors(self) -> tuple[Tensor, Tensor]:
        """The diagonals M and N, shaped like a frame, for which W = M·whitener·M + N."""
        mismatch_factor = self.mismatch_variance.sqrt() / self.variance
        noise_factor = self.noise / self.variance**2
        mismatch_factor = mismatch_factor[:, None] * self.weights
        noise_factor = noise_factor[:, None] * self.weights**2
        dtype = self.whitener.encoding.acquisition.dtype  # or else each product would convert them
        return mismatch_factor.to(dtype), noise_factor.to(dtype)

    def __call__(self, frames: Tensor) -> Tensor:
        """Return W·frames, for `frames` (..., transmit, sample, receiver)."""
        mismatch_factor, noise_factor = self._factors
        weighted = self.whitener(mismatch_factor * frames).mul_(mismatch_factor)
        return weighted.addcmul_(noise_factor, frames)


def compensate_missing_data(frames: Tensor, weights: Tensor) -> Tensor:
    """Return `frames` times `weights`, rescaled so that each depth's mean power is unbiased."""
    valid_fraction = weights.square().mean(dim=(0, 2), keepdim=True)
    return frames * (weights * (valid_fraction + _MIN_VALID_FRACTION).rsqrt())
