"""The Fourier transform along fast time, for both RF and IQ data."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.kernels import Kernels, transforms


def find_fast_fft_length(min_length: int) -> int:
    """Return the smallest length from `min_length` whose only prime factors are 2, 3 and 5."""
    return int(next_fast_len(min_length, real=True))


@dataclass(frozen=True)
class FourierTransform:
    """A unitary transform of `length` samples.

    Signals are (..., row, sample, receiver). Spectra are (..., frequency, row, receiver), so that
    each frequency is one matrix; RF keeps only its non-negative bins.
    """

    acquisition: Acquisition
    length: int
    #: They need single precision and a length from `find_fast_fft_length`. None uses torch.
    kernels: Kernels | None = None

    @property
    def bin_width_hz(self) -> float:
        return self.acquisition.sampling_frequency_hz / self.length

    @property
    def n_bins(self) -> int:
        return self.length if self.acquisition.is_iq else self.length // 2 + 1

    @property
    def bins_per_frequency(self) -> int:
        """2 for RF, whose conjugate bins are not stored, and 1 for IQ."""
        return 1 if self.acquisition.is_iq else 2

    @property
    def frequencies_hz(self) -> Tensor:
        """The physical frequency of each bin, in float64.

        RF sampled below twice its carrier is aliased. Every second Nyquist zone is mirrored, and
        the bins then hold the negative frequencies.
        """
        rate_hz = self.acquisition.sampling_frequency_hz
        carrier_hz = self.acquisition.demodulation_frequency_hz
        if self.acquisition.is_iq:
            return torch.fft.fftfreq(self.length, 1 / rate_hz, dtype=torch.float64) + carrier_hz
        zone = int(2 * carrier_hz / rate_hz)
        shift = -(zone + 1) // 2 if zone % 2 else zone // 2
        return torch.fft.rfftfreq(self.length, 1 / rate_hz, dtype=torch.float64) + shift * rate_hz

    @property
    def fft_function(self) -> Callable[..., Tensor]:
        """torch's forward transform for this data type: `fft` for IQ, `rfft` for RF."""
        return torch.fft.fft if self.acquisition.is_iq else torch.fft.rfft

    def compute_spectrum(self, signal: Tensor, bins: Tensor | None = None) -> Tensor:
        """Return the spectrum of the zero-padded `signal`, at `bins` or else at every bin."""
        spectrum = (self.kernels or transforms).spectrum(
            _flatten_batch_axes(signal), self.length, bins
        )
        return spectrum.view(*signal.shape[:-3], *spectrum.shape[1:])

    def compute_signal(
        self, spectrum: Tensor, n_samples: int, bins: Tensor | None = None
    ) -> Tensor:
        """Return the first `n_samples` of the inverse transform, with zeros outside `bins`."""
        signal = (self.kernels or transforms).signal(
            _flatten_batch_axes(spectrum), self.length, bins, n_samples, self.acquisition.is_iq
        )
        return signal.view(*spectrum.shape[:-3], *signal.shape[1:])


def _flatten_batch_axes(values: Tensor) -> Tensor:
    """Return `values` with exactly one batch axis before its last three axes."""
    return values.reshape(values.shape[:-3].numel(), *values.shape[-3:])
