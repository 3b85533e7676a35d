"""Compresses a coded excitation, such as a chirp or a Barker code, into a short pulse."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # whose submodules load on first use
import torch
from numpy.typing import NDArray
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.operators.fourier import FourierTransform, find_fast_fft_length
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.io.pulses import WAVEFORM_RATE_HZ
from dbrefocus.io.source import Array

#: A waveform is coded if removing its spectral phase divides its rms duration by this factor.
#: The factor is 1 for a tone burst, and √2 for a decaying resonance.
_MIN_COMPRESSION_RATIO = 1.6
#: The spectral ripple of a code makes range sidelobes. It is equalised toward the power spectrum
#: smoothed over this fraction of the mean frequency, with this relative regularisation.
_SMOOTHING_FRACTION = 0.08
_REGULARISATION = 0.01
_OVERSAMPLING = 8  # of the waveform's spectrum, which is interpolated linearly


@dataclass(frozen=True)
class PulseCompressor:
    """A filter of about unit gain at every frequency, so that white noise stays white."""

    analytic_waveform: NDArray[np.complex128]  # at `WAVEFORM_RATE_HZ`
    peak_s: float  # the time in the waveform at which the compressed pulse peaks

    @classmethod
    def from_waveform(cls, waveform: Array, nominal_peak_s: float | None = None) -> Self | None:
        """Return the compressor for `waveform`, at `WAVEFORM_RATE_HZ`, or None if it is uncoded.

        The compressed pulse peaks at `nominal_peak_s` if that is within the span where the envelope
        exceeds half of its maximum, and otherwise at the energy centroid.
        """
        analytic = scipy.signal.hilbert(waveform, find_fast_fft_length(2 * len(waveform)))
        envelope = np.abs(analytic[: len(waveform)])
        if not envelope.any():
            return None
        zero_phase = np.fft.fftshift(np.fft.ifft(np.abs(np.fft.fft(analytic))))
        compressed_duration = _compute_rms_duration(np.abs(zero_phase))
        if _compute_rms_duration(envelope) <= _MIN_COMPRESSION_RATIO * compressed_duration:
            return None
        times_s = np.arange(len(waveform)) / WAVEFORM_RATE_HZ
        half_maximum_times_s = times_s[envelope > envelope.max() / 2]
        if (
            nominal_peak_s is None
            or not half_maximum_times_s[0] <= nominal_peak_s <= half_maximum_times_s[-1]
        ):
            nominal_peak_s = round(np.average(times_s, weights=envelope**2) * WAVEFORM_RATE_HZ)
            nominal_peak_s /= WAVEFORM_RATE_HZ
        return cls(analytic[: len(waveform)], nominal_peak_s)

    def compress_frame(self, acquisition: Acquisition, frame: Tensor, is_harmonic: bool) -> Tensor:
        """Filter `frame`, (transmit, sample, receiver), along fast time with no circular wrap.

        `is_harmonic` means that the echoes are the second harmonic of the waveform.
        """
        waveform = self.analytic_waveform
        # The second harmonic is the square, unless the stored waveform is already in its band.
        if (
            is_harmonic
            and _compute_mean_frequency_hz(waveform) < 0.75 * acquisition.demodulation_frequency_hz
        ):
            waveform = waveform**2
        padding = math.ceil(
            2 * len(waveform) * acquisition.sampling_frequency_hz / WAVEFORM_RATE_HZ
        )
        fft_length = find_fast_fft_length(acquisition.n_samples + padding)
        fourier = FourierTransform(acquisition, fft_length)
        response = self._compute_response(waveform, fourier.frequencies_hz.numpy())
        gains = torch.from_numpy(response).to(torch.cfloat)[:, None, None]
        spectrum = fourier.compute_spectrum(frame) * gains
        return fourier.compute_signal(spectrum, acquisition.n_samples)

    def compress_waveforms(self, waveforms: Array) -> Array:
        """Return the compressed `waveforms`, (transmit, sample) at `WAVEFORM_RATE_HZ`."""
        length = find_fast_fft_length(3 * waveforms.shape[1])
        frequencies_hz = np.fft.rfftfreq(length, 1 / WAVEFORM_RATE_HZ)
        response = self._compute_response(self.analytic_waveform, frequencies_hz)
        compressed = np.fft.irfft(np.fft.rfft(waveforms, length) * response, length)
        return compressed[:, : waveforms.shape[1]]

    def _compute_response(
        self, waveform: NDArray[np.complex128], frequencies_hz: NDArray[np.floating]
    ) -> NDArray[np.complex128]:
        """Return the gain at `frequencies_hz`, which are negative for mirrored bandpass RF."""
        length = find_fast_fft_length(_OVERSAMPLING * len(waveform))
        grid_hz = np.arange(length) * (WAVEFORM_RATE_HZ / length)
        spectrum = np.fft.fft(waveform, length) * np.exp(2j * np.pi * grid_hz * self.peak_s)
        power = np.abs(spectrum) ** 2
        width_bins = _SMOOTHING_FRACTION * _compute_mean_frequency_hz(waveform) / grid_hz[1]
        smoothed = (
            scipy.ndimage.gaussian_filter1d(power, width_bins) + DIVISION_EPSILON * power.max()
        )
        response = spectrum.conj() * np.sqrt(smoothed) / (power + _REGULARISATION * smoothed)
        response = np.interp(np.abs(frequencies_hz), grid_hz, response)
        return np.where(frequencies_hz < 0, response.conj(), response)


def _compute_rms_duration(envelope: Array) -> float:
    """Return the rms duration of `envelope`, in samples."""
    return math.sqrt(np.cov(np.arange(len(envelope)), aweights=envelope**2, bias=True))


def _compute_mean_frequency_hz(analytic_waveform: NDArray[np.complex128]) -> float:
    lag_product = np.vdot(analytic_waveform[:-1], analytic_waveform[1:])
    return float(abs(np.angle(lag_product))) / (2 * np.pi) * WAVEFORM_RATE_HZ
