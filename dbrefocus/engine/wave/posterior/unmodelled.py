"""The term e of the forward model: echo that single scattering cannot explain."""

from functools import reduce

import torch
from torch import Tensor

from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.preprocessing.noise import estimate_weak_mode_noise
from dbrefocus.engine.runtime.workspace import make_cache_sized_slices
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.pairs import unpack_symmetric
from dbrefocus.engine.tensors.smoothing import (
    compute_depth_power,
    compute_power,
    compute_quantile,
    make_triangular_windows,
    smooth_axis,
)
from dbrefocus.kernels.table import count_pairs

_DEPTH_BLOCK_COUNT = 8
#: The largest factor by which a residual may raise the noise estimate. Without it, data at −15 dB
#: lose 1.3 dB.
_MAX_NOISE_INCREASE = 2
#: Only power above this multiple of the noise counts as echo. Without it, those data lose 0.2 dB.
_NOISE_MARGIN = 1.1
_SMOOTHING_WIDTHS_PER_SPECTRUM = 100  # the bin count over the width that smooths a power spectrum
_RELATIVE_GAIN_FLOOR = 1e-8  # of the strongest mode's gain


class UnmodelledEcho:
    """A Gaussian model of e: white across element pairs, with a level for each depth and frequency.

    The levels are the power of a residual above its noise. Decoding under them is a Wiener filter,
    which tends to the pseudoinverse as the noise vanishes.

    Args:
        residual: (transmit, sample, receiver), from which the levels are estimated.
        noise: (sample,): its noise variance.
        reciprocal_gains: (element, receiver): the factors that predict U[t, r] from U[r, t].
    """

    def __init__(
        self, encoding: Encoding, residual: Tensor, noise: Tensor, reciprocal_gains: Tensor
    ) -> None:
        self.encoding = encoding
        self._reciprocal_gains = reciprocal_gains.to(torch.cfloat)
        self._power_spectrum = self._fit_filter(residual, noise)
        period_samples = encoding.acquisition.period_samples
        residual_power = compute_depth_power(encoding.kernels, residual, period_samples)
        self._depth_power = (residual_power - noise).clamp(min=0)
        encoding_gain = compute_power(encoding.matrix[0]).sum(dim=1).mean()
        #: The mean variance of e in one multistatic sample.
        self.variance = self._depth_power.mean() / encoding_gain

    def decode_residuals(self, residuals: Tensor) -> Tensor:
        """Return e as (batch, bin, element, receiver), from a batch of `residuals`.

        Reciprocity supplies the components that no transmit measured.
        """
        encoding = self.encoding
        reciprocal = self._apply_wiener_filter(residuals, is_transposed=True)
        reciprocal.mul_(self._reciprocal_gains)
        encoded = encoding.kernels.matmul(encoding.matrix, reciprocal)
        remainder = residuals - encoding.fourier.compute_signal(encoded, residuals.shape[-2])
        return self._apply_wiener_filter(remainder).add_(reciprocal)

    def draw_spectra(
        self, sample_count: int, power_gain: Tensor, generator: torch.Generator
    ) -> Tensor:
        """Return reciprocal draws of e, as (draw, bin, element, receiver).

        `power_gain` is a scalar factor on their variance.
        """
        multistatic = self.encoding.multistatic
        element_count, n_samples, _ = multistatic.frame_shape
        device = generator.device
        shape = sample_count, 1, n_samples, count_pairs(element_count)
        draws = torch.randn(shape, dtype=multistatic.dtype, device=device, generator=generator)

        # The depth power is indexed by frame sample, which lags the multistatic sample.
        indices = torch.arange(n_samples, device=device) + round(self.encoding.mean_lag_samples)
        depth_power = self._depth_power[indices.clamp(0, len(self._depth_power) - 1)]
        draws.mul_((depth_power / (depth_power.mean() + DIVISION_EPSILON)).sqrt()[:, None])
        spectra = self.encoding.fourier.compute_spectrum(draws)
        density = self._power_spectrum / (self._power_spectrum.mean() + DIVISION_EPSILON)
        spectra.mul_((power_gain * self.variance * density).sqrt())
        return unpack_symmetric(spectra[:, :, 0], element_count)

    def _fit_filter(self, residual: Tensor, noise: Tensor) -> Tensor:
        """Set up the Wiener filter, and return the power spectrum of e as (bin, 1, 1)."""
        encoding = self.encoding
        _, mode_gains = encoding.singular_modes
        windows = make_triangular_windows(_DEPTH_BLOCK_COUNT, residual.shape[1], residual.device)
        self._windows = windows[..., None]
        block_powers = [
            compute_power(self._project_onto_modes(residual, blocks)).mean(dim=3)
            for blocks in _partition_depth_blocks(residual)
        ]
        width_bins = len(mode_gains) / _SMOOTHING_WIDTHS_PER_SPECTRUM
        # (block, bin, mode)
        mode_power = smooth_axis(encoding.kernels, torch.cat(block_powers), width_bins, dim=1)

        white_noise = (noise * windows**2).sum(dim=1, keepdim=True) / encoding.fourier.length
        # Underestimated noise would be decoded as echo, so the residual may raise the estimate.
        median_power = compute_quantile(mode_power.mean(dim=2), 0.5)[:, None]
        white_noise = median_power.clamp(white_noise, _MAX_NOISE_INCREASE * white_noise)
        mode_noise = estimate_weak_mode_noise(mode_power, mode_gains)
        mode_noise = mode_noise.maximum(white_noise)[..., None]

        excess_power = (mode_power - _NOISE_MARGIN * mode_noise).mean(dim=2, keepdim=True)
        level = excess_power.clamp(min=0) / mode_gains.mean()
        echo_power = level * (mode_gains + _RELATIVE_GAIN_FLOOR * mode_gains[:, :1])
        self._filter_gains = (level / (echo_power + mode_noise + DIVISION_EPSILON))[..., None]
        return level.sum(dim=0)[..., None]

    def _project_onto_modes(self, frames: Tensor, blocks: slice) -> Tensor:
        """Return the spectra of the depth `blocks`, as (..., block, bin, mode, receiver)."""
        encoding = self.encoding
        mode_vectors, _ = encoding.singular_modes
        windowed = frames[..., None, :, :, :] * self._windows[blocks, None]
        return encoding.kernels.matmul(mode_vectors.mH, encoding.fourier.compute_spectrum(windowed))

    def _apply_wiener_filter(self, frames: Tensor, is_transposed: bool = False) -> Tensor:
        """Return multistatic spectra. `is_transposed` swaps their element and receiver axes."""
        encoding = self.encoding
        matmul = encoding.kernels.matmul
        mode_vectors, _ = encoding.singular_modes
        partial_sums = (
            self._project_onto_modes(frames, blocks).mul_(self._filter_gains[blocks]).sum(dim=-4)
            for blocks in _partition_depth_blocks(frames)
        )
        filtered = matmul(mode_vectors, reduce(Tensor.add_, partial_sums))
        if not is_transposed:
            return matmul(encoding.matrix.mH, filtered)
        # Transposing the thin factors costs less than transposing their product.
        batch_size = len(filtered)
        conjugates = encoding.matrix.conj().expand(batch_size, -1, -1, -1).flatten(0, 1)
        return matmul(filtered.flatten(0, 1).mT, conjugates).unflatten(0, (batch_size, -1))


class MaskedUnmodelledEcho(UnmodelledEcho):
    """The model of e under a partial receive aperture. Its filter does not depend on depth."""

    def _fit_filter(self, residual: Tensor, noise: Tensor) -> Tensor:
        encoding = self.encoding
        _, mode_gains = encoding.singular_modes
        white_noise = noise.sum() / encoding.fourier.length
        power = compute_power(encoding.fourier.compute_spectrum(residual)).mean(dim=(1, 2))
        width_bins = len(mode_gains) / _SMOOTHING_WIDTHS_PER_SPECTRUM
        power = smooth_axis(encoding.kernels, power, width_bins)
        level = (power - _NOISE_MARGIN * white_noise).clamp(min=0) / mode_gains.mean()
        # Delays shift echoes past the record's ends, and no weak mode is available to measure that.
        min_relative_damping = 1e-4 if encoding.delay_span_samples else 1e-7
        noise_ratio = white_noise.double() / (level.double() + DIVISION_EPSILON)
        self._damping = noise_ratio + min_relative_damping * mode_gains[:, 0]
        return level[:, None, None]

    def _apply_wiener_filter(self, frames: Tensor, is_transposed: bool = False) -> Tensor:
        assert self.encoding.partial_aperture_decoder
        spectra = self.encoding.partial_aperture_decoder.decode_spectrum(
            self.encoding.fourier.compute_spectrum(frames), self._damping
        )
        return spectra.mT.contiguous() if is_transposed else spectra


def _partition_depth_blocks(frames: Tensor) -> list[slice]:
    """Return slices of the depth blocks, such that each slice's windowed frames fit in cache."""
    byte_count = _DEPTH_BLOCK_COUNT * frames.nbytes
    return make_cache_sized_slices(_DEPTH_BLOCK_COUNT, byte_count, frames.device)
