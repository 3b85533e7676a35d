"""Resampling between a recording and the IQ band and rate that a network was trained on."""

import math

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from dbrefocus.engine.flow.domain import Probe
from dbrefocus.engine.operators.encoding import Encoding


class Baseband:
    """A subset of an encoding's frequency bins, interpreted as IQ data at the network's rate.

    Signals at that rate are (..., time, row, receiver). They span the encoding's support and are
    periodic, so H remains one matrix for each bin. Frequencies outside the band are dropped.
    """

    def __init__(self, encoding: Encoding, probe: Probe) -> None:
        self.fourier = fourier = encoding.fourier
        acquisition = encoding.acquisition
        device = encoding.kernels.device
        carrier_hz = probe.compute_matching_carrier_hz(acquisition)
        rate_hz = carrier_hz * probe.sampling_frequency_hz / probe.carrier_hz
        #: The number of times, and of frequency bins, at the network's rate.
        self.length = length = int(next_fast_len(round(rate_hz / fourier.bin_width_hz)))

        frequencies_hz = fourier.frequencies_hz
        self._is_mirrored = not acquisition.is_iq and bool(frequencies_hz[1] < 0)
        if self._is_mirrored:
            frequencies_hz = -frequencies_hz
        centre_hz = frequencies_hz[(frequencies_hz - carrier_hz).abs().argmin()]
        offsets = ((frequencies_hz - centre_hz) / fourier.bin_width_hz).round().long()
        is_in_band = (offsets >= -(length // 2)) & (offsets < (length + 1) // 2)
        bins = is_in_band.nonzero()[:, 0]
        self._recording_bins = bins.to(device)
        self._network_bins = (offsets[bins] % length).to(device)
        # These phasors move the start of the encoding's support to time index 0.
        shift_cycles = offsets[bins].double() * encoding.support.start / fourier.length
        shift_phasors = torch.exp(2j * math.pi * shift_cycles).to(device, torch.cfloat)
        self._shift_phasors = shift_phasors[:, None, None]

        positions = encoding.support.start + torch.arange(length).double() * fourier.length / length
        #: (time,): the fractional index of each time among the recording's samples.
        self.sample_positions = positions
        nearest_indices = positions.round().long().clamp(0, acquisition.n_samples - 1)
        self._nearest_indices = nearest_indices.to(device)
        start = int((positions < -0.5).sum())
        stop = int((positions < acquisition.n_samples - 0.5).sum())
        #: The times that the record covers.
        self.recorded_slice = slice(start, stop)
        start_s = encoding.multistatic.start_times_s[0]
        times_s = start_s + positions / acquisition.sampling_frequency_hz
        #: (time,): the range from which an echo returns at each time.
        self.range_wavelengths = times_s * carrier_hz / 2

    def select_bins(self, values: Tensor) -> Tensor:
        """Return (..., frequency, row, column) at the network's bins, zero at unrecorded ones."""
        return self._scatter_bins(
            self._conjugate_if_mirrored(values[..., self._recording_bins, :, :])
        )

    def select_nearest_samples(self, values: Tensor) -> Tensor:
        """Resample `values` (recording sample,) to (time,) by nearest neighbour."""
        return values[self._nearest_indices]

    def to_network(self, signal: Tensor) -> Tensor:
        """Resample a recording's (..., row, sample, receiver) to (..., time, row, receiver)."""
        spectrum = self.fourier.compute_spectrum(signal, self._recording_bins)
        spectrum = self._conjugate_if_mirrored(spectrum) * self._shift_phasors
        return torch.fft.ifft(self._scatter_bins(spectrum), dim=-3, norm="ortho").contiguous()

    def to_recording(self, signal: Tensor, n_samples: int) -> Tensor:
        """Invert `to_network` within the band, and return `n_samples` samples of each trace."""
        spectrum = torch.fft.fft(signal, dim=-3, norm="ortho")[..., self._network_bins, :, :]
        spectrum = self._conjugate_if_mirrored(spectrum * self._shift_phasors.conj())
        return self.fourier.compute_signal(spectrum, n_samples, self._recording_bins)

    def _scatter_bins(self, values: Tensor) -> Tensor:
        spectrum = values.new_zeros(*values.shape[:-3], self.length, *values.shape[-2:])
        return spectrum.index_copy_(values.ndim - 3, self._network_bins, values)

    def _conjugate_if_mirrored(self, values: Tensor) -> Tensor:
        """Conjugate `values` if the bins of an RF recording alias negative frequencies."""
        return values.conj().resolve_conj() if self._is_mirrored else values
