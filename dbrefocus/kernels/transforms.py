"""Fast-time Fourier transforms in torch, for a GPU, for any length and in any precision.

Signals are (batch, row, sample, receiver) and spectra (batch, bin, row, receiver). Both transforms
are unitary, with `length` samples. Real signals keep only their non-negative frequencies.
"""

import torch
from torch import Tensor


def spectrum(signal: Tensor, length: int, bins: Tensor | None) -> Tensor:
    """Return the spectrum of the zero-padded `signal` at `bins`, or at every bin for `None`."""
    traces = signal.mT
    n_samples = signal.shape[2]
    padded = traces.new_empty(*traces.shape[:-1], length)
    padded[..., :n_samples] = traces
    padded[..., n_samples:].zero_()
    transform = torch.fft.fft if signal.is_complex() else torch.fft.rfft
    spectra = transform(padded)
    if bins is not None:
        spectra = spectra[..., bins]
    return _scale_to_unitary(spectra.movedim(3, 1), length)


def signal(
    spectrum: Tensor, length: int, bins: Tensor | None, n_samples: int, is_complex: bool
) -> Tensor:
    """Return the first `n_samples` of the inverse of `spectrum`, which is zero outside `bins`."""
    spectra = spectrum.movedim(1, 3)
    if bins is not None:
        n_bins = length if is_complex else length // 2 + 1
        spectra = spectra.new_zeros(*spectra.shape[:-1], n_bins).index_copy_(-1, bins, spectra)
    inverse_transform = torch.fft.ifft if is_complex else torch.fft.irfft
    traces = inverse_transform(spectra, length, norm="forward")
    return _scale_to_unitary(traces[..., :n_samples].mT, length)


def _scale_to_unitary(values: Tensor, length: int) -> Tensor:
    """Return `values / sqrt(length)` as a contiguous tensor, in one pass."""
    return torch.mul(values, length**-0.5, out=values.new_empty(values.shape))
