"""A band of frequencies, and the pulse's spectrum within it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dbrefocus.engine.operators.fourier import find_fast_fft_length

#: The kernels' trace rate over the rms bandwidth. The interpolation error is an estimated −37 dB.
_OVERSAMPLING = 13
#: The size limit of the multistatic spectra used to calibrate. The paper's size has 2.6 million.
_MAX_CALIBRATION_VALUES = 4_000_000


@dataclass(frozen=True)
class Band:
    """The frequency bins that a pulse occupies, and its magnitude in each."""

    bins: Tensor  # indices into a spectrum, in ascending frequency and without gaps
    frequencies_hz: Tensor  # float64 on the CPU; negative for mirrored bandpass RF
    pulse_spectrum: Tensor  # magnitude with a peak of one; the reflectivity absorbs its phase
    requested_trace_rate_hz: float | None = None  # overrides the default of `trace_rate_hz`

    @cached_property
    def limits_hz(self) -> tuple[float, float]:
        """The lowest and highest absolute frequency."""
        return float(self.frequencies_hz.abs().min()), float(self.frequencies_hz.abs().max())

    @cached_property
    def centre_index(self) -> int:
        """The index into `bins` of the pulse's power centroid."""
        indices = torch.arange(len(self.bins), device=self.pulse_spectrum.device)
        power = self.pulse_spectrum**2
        return round(float((indices * power).sum() / power.sum()))

    @cached_property
    def centre_hz(self) -> float:
        """The frequency at `centre_index`."""
        return float(self.frequencies_hz[self.centre_index])

    @cached_property
    def rms_width_hz(self) -> float:
        """The power-weighted rms distance of the frequencies from `centre_hz`."""
        power = self.pulse_spectrum.cpu() ** 2
        variance = (power * (self.frequencies_hz - self.centre_hz) ** 2).sum() / power.sum()
        return float(variance) ** 0.5

    def sample_frequencies(self, frequency_count: int) -> list[tuple[float, float]]:
        """Return `frequency_count` pairs of (frequency in Hz, fraction of the pulse's power).

        Their density follows the square root of the magnitude, and the fractions sum to one.
        """
        pulse = self.pulse_spectrum.cpu()
        cumulative_density = pulse.sqrt().cumsum(0)
        quantiles = (torch.arange(frequency_count) + 0.5) / frequency_count
        indices = torch.searchsorted(cumulative_density, quantiles * cumulative_density[-1])
        weights = pulse[indices] ** 1.5
        fractions = weights / weights.sum()
        return list(zip(self.frequencies_hz[indices].tolist(), fractions.tolist(), strict=True))

    def decimate_bins(self, bin_stride: int) -> "Band":
        """Return every `bin_stride`-th bin: enough for statistics, but not for an operator."""
        return Band(
            self.bins[::bin_stride],
            self.frequencies_hz[::bin_stride],
            self.pulse_spectrum[::bin_stride],
        )

    def compute_bin_stride(self, n_elements: int) -> int:
        """Return the stride that makes multistatic spectra small enough to calibrate on."""
        return math.ceil(n_elements**2 * len(self.bins) / _MAX_CALIBRATION_VALUES)

    def interpolate_pulse_spectrum(self, frequencies_hz: Tensor) -> Tensor:
        """Return the pulse's magnitude at `frequencies_hz`, on the CPU; zero outside the band."""
        pulse = np.interp(
            frequencies_hz, self.frequencies_hz, self.pulse_spectrum.cpu(), left=0, right=0
        )
        return torch.from_numpy(pulse)

    @cached_property
    def trace_rate_hz(self) -> float:
        """The minimum sampling rate of a kernel's traces."""
        low_hz, high_hz = self.limits_hz
        if self.requested_trace_rate_hz:
            return max(self.requested_trace_rate_hz, high_hz - low_hz)
        return max(_OVERSAMPLING * self.rms_width_hz, 2 * (high_hz - low_hz))

    def compute_trace_length(self, bin_width_hz: float) -> int:
        """Return the sample count of a kernel's trace that spans 1 / `bin_width_hz` seconds."""
        min_length = self.trace_rate_hz / bin_width_hz + 2
        return 4 * find_fast_fft_length(math.ceil(min_length / 4))  # odd factors are slow
