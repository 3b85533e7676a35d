"""The inputs of the pairwise and patch operators: one-way paths, and the sampling of echoes."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.operators.band import Band
from dbrefocus.engine.operators.fourier import find_fast_fft_length

#: Spare samples at each end of a slab's transform, for the ringing of its band.
SLAB_MARGIN_SAMPLES = 6
#: The largest position error at which mirror symmetry is still used.
SYMMETRY_TOLERANCE_WAVELENGTHS = 1e-3
#: The guard band on each side, as a fraction of the band, over which the slabs' spectra taper. The
#: maximum is for a flat pulse spectrum. With no guard band, the error is −25 dB where sampling
#: truncates the pulse's spectrum.
_MIN_GUARD_FRACTION = 0.03
_MAX_GUARD_FRACTION = 0.12


@dataclass(frozen=True)
class Paths:
    """One-way paths from every element to a subset of an image's pixels.

    For a symmetric array only the right half of the image is tabulated. The left half is the same
    with the elements in reverse order. A pixel's paths are contiguous in memory.
    """

    #: (half, pixel): flat indices into an image; −1 in the mirrored half for a pixel on the axis.
    pixel_indices: Tensor
    distance_m: Tensor  # (element, pixel): the delay times the acquisition's speed of sound
    amplitude: Tensor  # (element, pixel): real or complex
    grid_m: Tensor  # (row, column, xyz)

    @property
    def shape(self) -> torch.Size:
        """The (row, column) shape of an image."""
        return self.grid_m.shape[:2]

    @property
    def positions_m(self) -> Tensor:
        """(pixel, xyz): the positions of the tabulated half."""
        return self.grid_m.flatten(0, 1)[self.pixel_indices[0]]


@dataclass(frozen=True)
class BasebandSampling:
    """The time axis on which the slabs' echoes are summed.

    It is one period of the frame's Fourier transform, sampled just densely enough for `band`.
    """

    acquisition: Acquisition
    band: Band
    bin_width_hz: float
    start_s: float  # of the first sample, after the transmit
    #: The minimum and maximum transmit delay. A slab's transform is lengthened by their difference.
    transmit_delay_range_s: tuple[float, float] = 0.0, 0.0

    @cached_property
    def length(self) -> int:
        """The number of samples, and of bins: the band and a guard band on each side."""
        edge_level = float(self.band.pulse_spectrum[[0, -1]].max())
        guard_range = _MAX_GUARD_FRACTION - _MIN_GUARD_FRACTION
        guard_fraction = _MIN_GUARD_FRACTION + edge_level * guard_range
        return find_fast_fft_length(math.ceil(len(self.band.bins) * (1 + 2 * guard_fraction)))

    @cached_property
    def window_start_s(self) -> float:
        """The start of the multistatic window, which is the time origin of spectra."""
        return float(self.acquisition.to_multistatic().start_times_s[0])

    @property
    def sample_rate_hz(self) -> float:
        return self.length * self.bin_width_hz

    @property
    def band_slice(self) -> slice:
        """The band's bins among the `length` bins."""
        guard_bin_count = (self.length - len(self.band.bins)) // 2
        return slice(guard_bin_count, guard_bin_count + len(self.band.bins))

    @cached_property
    def first_frequency_hz(self) -> float:
        """The frequency of the first bin of the lower guard band."""
        return float(self.band.frequencies_hz[0]) - self.band_slice.start * self.bin_width_hz

    @property
    def max_path_length_m(self) -> float:
        """The longest two-way path whose echo arrives within the period."""
        end_s = self.start_s + 1 / self.bin_width_hz - self.transmit_delay_range_s[0]
        return end_s * self.acquisition.sound_speed_m_s

    @property
    def padding_samples(self) -> float:
        """The length that a slab's transform needs beyond the span of its echoes."""
        min_delay_s, max_delay_s = self.transmit_delay_range_s
        return (max_delay_s - min_delay_s) * self.sample_rate_hz + 2 * SLAB_MARGIN_SAMPLES

    def compute_frequencies_hz(self, n_bins: int) -> Tensor:
        """Return the frequencies of a slab's transform of length `n_bins`, on the CPU."""
        bins = torch.arange(n_bins, dtype=torch.float64)
        return self.first_frequency_hz + bins * (self.sample_rate_hz / n_bins)

    def compute_taper(self, n_bins: int) -> Tensor:
        """Return (n_bins,): one within the band, and a raised cosine over each guard band."""
        position = torch.arange(n_bins, dtype=torch.float64) * (self.length / n_bins)
        edge_distance = (position + 0.5).minimum(self.length - 0.5 - position)
        rise = edge_distance / (self.band_slice.start + 0.5)
        return (rise.clamp(0, 1) * (math.pi / 2)).sin() ** 2
