"""Estimation of the pulse's magnitude spectrum, and of the band that its echoes occupy."""

import math

import numpy as np
import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.operators.band import Band
from dbrefocus.engine.operators.fourier import FourierTransform
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_depth_power, compute_power, smooth_axis
from dbrefocus.errors import InputError
from dbrefocus.kernels import Kernels

#: The band edge lies between these fractions of the peak power. It rises with the noise, since the
#: pixel count grows with the bandwidth. With the maximum always, low-noise frames lose 4 dB.
_MIN_EDGE_FRACTION = 10 ** (-28 / 10)
_MAX_EDGE_FRACTION = 10 ** (-20 / 10)
_MIN_BIN_COUNT = 4
#: The smoothing width over the carrier. Without smoothing, the lowest-noise frames lose 1.6 dB.
_RELATIVE_SMOOTHING_WIDTH = 0.012
_TAPER_FRACTION = 1 / 24  # of the record, at each end; it gains 0.2 dB
_NOMINAL_FRACTIONAL_BANDWIDTH = 0.6  # at −6 dB, as for a common probe
#: The weight of power one octave from the nominal carrier. A harmonic may be 20 dB below its
#: fundamental and still be the band that the file specifies.
_OCTAVE_WEIGHT = 10 ** (-25 / 10)
#: For `is_pulse_compatible`: the cosine similarity, and the fraction of measured bins covered.
_MIN_SIMILARITY = 0.98
_MIN_BAND_COVERAGE = 0.9


class PulseEstimator:
    """Estimates a pulse: its magnitude in each candidate bin, with a peak of one.

    The candidate bins of `fourier` lie between 0.25 and 2.5 times the carrier, in ascending order
    of frequency. A pulse is zero outside its band.
    """

    def __init__(self, fourier: FourierTransform, kernels: Kernels) -> None:
        self._fourier = fourier
        self._kernels = kernels
        carrier_hz = fourier.acquisition.demodulation_frequency_hz
        frequencies_hz, bins = fourier.frequencies_hz.sort()
        magnitudes_hz = frequencies_hz.abs()
        is_candidate = (magnitudes_hz > 0.25 * carrier_hz) & (magnitudes_hz < 2.5 * carrier_hz)
        if fourier.acquisition.is_iq:
            is_candidate &= frequencies_hz > 0
        else:
            is_candidate &= (bins > 0) & (2 * bins < fourier.length)
        self._frequencies_hz = frequencies_hz[is_candidate]
        self._bins = bins[is_candidate].to(kernels.device)
        octaves = (self._frequencies_hz.abs() / carrier_hz).log2()
        self._carrier_weights = (_OCTAVE_WEIGHT ** (octaves**2)).to(kernels.device, torch.float32)
        self._smoothing_bins = max(
            _RELATIVE_SMOOTHING_WIDTH * carrier_hz / fourier.bin_width_hz, 0.5
        )

    def __call__(self, frame: Tensor, noise: Tensor) -> Tensor:
        """Return the pulse of `frame`, whose noise variance is `noise` (sample,).

        The band surrounds the strongest frequency near the carrier. The result is empty if there
        are too few candidate bins.
        """
        if len(self._bins) < _MIN_BIN_COUNT:
            return noise[:0]
        period_samples = self._fourier.acquisition.period_samples
        depth_power = compute_depth_power(self._kernels, frame, period_samples)
        echo_power = self._estimate_echo_spectrum(frame, noise, depth_power)
        peak_power, peak_index = self._find_peak(echo_power)
        noise_fraction = noise.sum() / (depth_power.sum() + DIVISION_EPSILON)
        edge_fraction = (noise_fraction / len(frame)).clamp(_MIN_EDGE_FRACTION, _MAX_EDGE_FRACTION)
        offsets = torch.arange(len(echo_power), device=echo_power.device) - peak_index
        is_above_edge = (echo_power >= edge_fraction * peak_power) | (offsets.abs() <= 2)
        band_power = echo_power * _select_contiguous_run(is_above_edge, offsets)
        return (band_power / band_power.max()).sqrt()

    def _estimate_echo_spectrum(
        self, frame: Tensor, noise_variance: Tensor, depth_power: Tensor
    ) -> Tensor:
        """Return the smoothed power in each candidate bin, minus the noise."""
        fourier = self._fourier
        # Depths dominated by noise get a lower weight, and the record's ends are tapered.
        echo_fraction = 1 - noise_variance / depth_power.clamp(min=DIVISION_EPSILON)
        weights = echo_fraction.clamp(min=1e-3) ** 2
        ramp = torch.linspace(
            0, 1 / _TAPER_FRACTION, len(weights), dtype=weights.dtype, device=frame.device
        )
        weights *= ramp.minimum(ramp.flip(0)).clamp(max=1).sqrt()
        power = compute_power(fourier.compute_spectrum(frame * weights[:, None])).mean(dim=(1, 2))
        bin_noise = (noise_variance * weights**2).sum() / fourier.length
        smoothed_power = smooth_axis(self._kernels, power[self._bins], self._smoothing_bins)
        return (smoothed_power - bin_noise).clamp(min=DIVISION_EPSILON)

    def _find_peak(self, echo_power: Tensor) -> tuple[Tensor, Tensor]:
        """Return the power and index of the maximum of the lobe that the carrier weights select.

        That lobe is the run of bins with at least half of the selected bin's power.
        """
        selected_index = (echo_power * self._carrier_weights).argmax()
        offsets = torch.arange(len(echo_power), device=echo_power.device) - selected_index
        selected_power = (echo_power * (offsets == 0)).sum()  # indexing would read on the host
        is_in_lobe = _select_contiguous_run(echo_power >= 0.5 * selected_power, offsets)
        peak_power, peak_index = (echo_power * is_in_lobe).max(dim=0)
        return peak_power, peak_index

    def make_nominal_pulse(self) -> Tensor:
        """Return a Gaussian pulse centred on the nominal carrier, on the CPU."""
        carrier_hz = self._fourier.acquisition.demodulation_frequency_hz
        relative_offsets = self._frequencies_hz.abs() / carrier_hz - 1
        pulse = 0.5 ** (relative_offsets / (_NOMINAL_FRACTIONAL_BANDWIDTH / 2)) ** 2
        return (pulse * (pulse**2 >= _MIN_EDGE_FRACTION)).float()

    def resample_pulse(self, band: Band) -> Tensor:
        """Return the pulse of `band`, from another transform, at the candidate bins on the CPU."""
        return band.interpolate_pulse_spectrum(self._frequencies_hz).float()

    def build_band(self, pulse: Tensor) -> Band:
        """Return the band from the first to the last non-zero bin of `pulse`."""
        if len(pulse) < _MIN_BIN_COUNT:
            raise InputError(
                "the record is too short for the wave prior: it spans only a few periods "
                f"(n_samples={self._fourier.acquisition.n_samples})"
            )
        nonzero_indices = pulse.cpu().nonzero()[:, 0]
        band_slice = slice(int(nonzero_indices[0]), int(nonzero_indices[-1]) + 1)
        return Band(
            bins=self._bins[band_slice],
            frequencies_hz=self._frequencies_hz[band_slice],
            pulse_spectrum=pulse[band_slice].to(self._bins.device, copy=True),
        )


def compute_margin_samples(acquisition: Acquisition) -> int:
    """Return the padding that the encoding needs for pulses that overlap an end of the record."""
    return math.ceil(4 * acquisition.period_samples) + 8


def _select_contiguous_run(mask: Tensor, offsets: Tensor) -> Tensor:
    """Return `mask`, restricted to the run of true values that contains `offsets` == 0."""
    run_indices = (~mask).cumsum(0)
    return mask & (run_indices == (run_indices * (offsets == 0)).sum())


def is_pulse_compatible(planned_pulse: Tensor, measured_pulse: Tensor) -> bool:
    """Return whether tables built for `planned_pulse` suit `measured_pulse`. Both are on the CPU.

    The two must be similar, and the planned band must not be much narrower.
    """
    planned, measured = planned_pulse.numpy(), measured_pulse.numpy()
    min_product = _MIN_SIMILARITY * np.linalg.norm(planned) * np.linalg.norm(measured)
    min_common_bins = _MIN_BAND_COVERAGE * np.count_nonzero(measured)
    is_similar = planned @ measured > min_product
    return bool(is_similar and np.count_nonzero(planned * measured) > min_common_bins)
