"""Noise estimation from a single frame. All variances are per sample."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d

from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON, compute_mean_magnitude
from dbrefocus.engine.tensors.smoothing import compute_power

# Each loss below is the worst case's NMSE without the rule, on simulated, full-wave and measured
# data.
_SAMPLED_TRANSMIT_COUNT = 8  # 32 gain nothing
#: The receivers and the (frequency, mode) values in `mode_power`. All receivers gain nothing.
_SAMPLED_RECEIVER_COUNT = 8
_SAMPLED_MODE_VALUE_COUNT = 8192
_BAND_COUNT = 16
#: The spectrogram's window. With 64 samples, IQ data lose 2.5 dB where the noise rises steeply.
_IQ_WINDOW_SAMPLES = 32
_RF_WINDOW_SAMPLES = 64
#: A background counts as encoded if the strongest mode's power exceeds the weakest's by this ratio.
#: At 1, receiver noise passes the test (2 dB); with no test, such a background is removed (5 dB).
_MIN_ENCODED_POWER_RATIO = 4
#: A band must exceed the noise by this many standard errors. Without it, white data lose 38 dB.
_SIGNIFICANCE_THRESHOLD = 9
_MIN_RECIPROCITY_TRANSMITS = 4  # two give so few pairs that wire targets lose 0.9 dB
#: The fractions of the echo's peak power that bound the centre of its band, and the whole band.
_BAND_CENTRE_FRACTION = 0.5
_BAND_EDGE_FRACTION = 0.02
#: A band this far above the noise, of which this fraction is non-reciprocal, is not an echo.
#: Without the first limit, data at −15 dB lose 16 dB; without both, coloured data lose 37 dB.
_STRONG_BAND_RATIO = 3
_MAX_NON_RECIPROCAL_FRACTION = 0.7
#: The ratio of band-edge to band-centre power that is flat. Without it, filtered RF loses 8 dB.
_MIN_FLATNESS = 0.6
#: The factor by which the spectral estimate may exceed a flat non-reciprocal estimate. With no
#: margin, data at −5 dB lose 2.3 dB.
_MAX_SPECTRAL_EXCESS = 1.5
#: The limit on extrapolating the log of the variance. With none, data at −15 dB lose 5 dB.
_MAX_LOG_EXTRAPOLATION = 1.1
#: Log-likelihoods this close tie, and the lower noise is chosen. With none, exact data lose 44 dB.
_LIKELIHOOD_TOLERANCE = 0.1
_VARIANCE_FLOOR = 1e-12  # keeps the logarithm finite


@dataclass(frozen=True)
class NoiseEvidence:
    """The spectrogram that a noise estimate is based on, and the results of its tests."""

    spectrogram: Tensor  # (band, column): mean power
    column_noise: Tensor  # (column,): an upper bound on the noise power
    noise_floor: Tensor  # (sample,): `column_noise`, interpolated
    significant_ratio: float  # the smallest significant ratio of two spectrogram entries
    has_signal_band: Tensor  # boolean: some band is significantly stronger, so it is not white
    breaks_reciprocity: Tensor  # boolean: a strong band is not reciprocal

    @property
    def noise_variance(self) -> Tensor:
        """(sample,): `noise_floor`, or zero if echo and noise cannot be distinguished."""
        return self.noise_floor * (self.has_signal_band & ~self.breaks_reciprocity)


@dataclass(frozen=True)
class NoiseEstimate:
    """Statistics of a subset of a frame, after division by `scale`."""

    scale: Tensor  # about the frame's rms
    noise_variance: Tensor  # (sample,)
    mode_power: Tensor  # (sampled frequency, mode): the power in each singular mode of the encoding
    mode_gains: Tensor  # the same shape: the squared singular values
    record_edge_power: Tensor  # the echo power at the record's two ends
    evidence: NoiseEvidence


def estimate_noise(encoding: Encoding, frame: Tensor) -> NoiseEstimate:
    """Return the scale and the noise of `frame` (transmit, sample, receiver).

    The noise comes from all receivers of a few transmits, and the mode power from a few receivers
    of all transmits.
    """
    if encoding.receive_mask is not None:
        return _estimate_partial_aperture_noise(
            encoding, encoding.apply_receive_mask(frame), encoding.receive_mask.mean()
        )
    n_transmits, _, n_receivers = frame.shape
    sampled_count = min(_SAMPLED_TRANSMIT_COUNT, n_transmits)
    transmit_indices = torch.linspace(0, n_transmits - 1, sampled_count, device=frame.device).long()
    transmit_subset = frame.index_select(0, transmit_indices)
    receiver_subset = frame[..., :: max(n_receivers // _SAMPLED_RECEIVER_COUNT, 1)].contiguous()
    scale = compute_mean_magnitude(transmit_subset).maximum(compute_mean_magnitude(receiver_subset))
    scale = scale.where(scale > 0, 1)

    vectors, mode_gains = encoding.singular_modes
    bins = slice(None, None, max(mode_gains.numel() // _SAMPLED_MODE_VALUE_COUNT, 1))
    spectrum = encoding.fourier.compute_spectrum(divide_by_scale(receiver_subset, scale))
    mode_amplitudes = encoding.kernels.matmul(vectors[bins].mH, spectrum[bins])
    mode_power = compute_power(mode_amplitudes).mean(dim=2)
    # Receiver noise is equal in every mode, but an encoded background is lower in the weak ones.
    mode_floor = adaptive_avg_pool1d(mode_power.T, _BAND_COUNT).amin(dim=1)
    unencoded_fraction = (
        _MIN_ENCODED_POWER_RATIO * mode_floor[-1] / (mode_floor[0] + DIVISION_EPSILON)
    ).clamp(max=1)

    evidence = _analyse_noise(encoding, divide_by_scale(transmit_subset, scale), transmit_indices)
    noise_variance = evidence.noise_variance * unencoded_fraction
    return NoiseEstimate(
        scale=scale,
        noise_variance=noise_variance,
        mode_power=mode_power,
        mode_gains=mode_gains[bins],
        record_edge_power=_compute_record_edge_power(frame, scale, noise_variance),
        evidence=evidence,
    )


def estimate_snr_db(encoding: Encoding, frame: Tensor) -> float:
    """Return the whole frame's echo-to-noise ratio in dB; infinite if no noise is detected."""
    estimate = estimate_noise(encoding, frame)
    active_fraction = 1 if encoding.receive_mask is None else encoding.receive_mask.mean()
    normalised = divide_by_scale(encoding.apply_receive_mask(frame), estimate.scale)
    total_power = compute_power(normalised).mean() / active_fraction
    noise_power = estimate.noise_variance.mean()
    echo_power = (total_power - noise_power).clamp(min=1e-3 * noise_power)
    return float(10 * (echo_power / noise_power).log10())


def estimate_weak_mode_noise(mode_power: Tensor, mode_gains: Tensor) -> Tensor:
    """Return the lowest noise power at each frequency that explains the encoding's weak modes.

    `mode_power` is (..., frequency, mode). A mode with the squared singular value `mode_gains`
    (frequency, mode) should have the power echo·gain + noise. Any excess in a weak mode would be
    amplified without bound: noise, clipping, or echoes truncated by the record's ends. If all
    modes have equal gains, the result is almost zero.
    """
    tiny = torch.finfo(mode_gains.dtype).tiny
    relative_ratios = torch.logspace(-10, 1, 34, dtype=mode_gains.dtype, device=mode_gains.device)
    noise_to_echo_ratios = relative_ratios[:, None] * mode_gains.mean()
    relative_power = mode_gains + noise_to_echo_ratios[..., None]
    echo_power = (mode_power[..., None, :, :] / relative_power).mean(dim=-1)
    negative_log_likelihood = relative_power.log().mean(dim=-1) + (echo_power + tiny).log()
    threshold = negative_log_likelihood.amin(dim=-2, keepdim=True) + _LIKELIHOOD_TOLERANCE
    ratio_index = (negative_log_likelihood <= threshold).int().argmax(dim=-2, keepdim=True)
    return (echo_power * noise_to_echo_ratios).gather(-2, ratio_index)[..., 0, :]


def divide_by_scale(values: Tensor, scale: Tensor) -> Tensor:
    """Return `values` / `scale` for a real `scale`, which complex division would square."""
    return values * scale.reciprocal()


def draw_noise(template: Tensor, noise_variance: Tensor, generator: torch.Generator) -> Tensor:
    """Return white Gaussian noise like the frames `template`, with `noise_variance` (sample,)."""
    unit_noise = torch.randn(
        template.shape, dtype=template.dtype, device=template.device, generator=generator
    )
    return unit_noise * noise_variance.sqrt()[:, None]


def _estimate_partial_aperture_noise(
    encoding: Encoding, frame: Tensor, active_fraction: Tensor
) -> NoiseEstimate:
    """Estimate the noise of a frame in which only `active_fraction` of the traces were recorded.

    Neither reciprocity nor the mode power can be measured, so the mode power is modelled.
    """
    scale = compute_mean_magnitude(frame) / active_fraction
    scale = scale.where(scale > 0, 1)
    compensated = divide_by_scale(frame, scale * active_fraction.sqrt())
    _, mode_gains = encoding.singular_modes
    evidence = _analyse_noise(encoding, compensated, None)
    noise_variance = evidence.noise_variance
    bin_noise = noise_variance.sum() / encoding.fourier.length
    bin_power = compute_power(encoding.fourier.compute_spectrum(compensated)).mean(dim=(1, 2))
    echo_power = (bin_power - bin_noise).clamp(min=0)[:, None]
    mode_power = echo_power * mode_gains / (mode_gains.mean() + DIVISION_EPSILON) + bin_noise
    edge_power = _compute_record_edge_power(frame, scale * active_fraction.sqrt(), noise_variance)
    return NoiseEstimate(
        scale=scale,
        noise_variance=noise_variance,
        mode_power=mode_power,
        mode_gains=mode_gains,
        record_edge_power=edge_power,
        evidence=evidence,
    )


def _compute_record_edge_power(frame: Tensor, scale: Tensor, noise_variance: Tensor) -> Tensor:
    """Return the mean echo power of `frame` / `scale` in its first two and last two samples."""
    indices = torch.arange(-2, 2, device=frame.device)
    total_power = compute_power(divide_by_scale(frame[:, indices], scale)).mean()
    return (total_power - noise_variance[indices].mean()).clamp(min=0)


def _analyse_noise(
    encoding: Encoding, frame: Tensor, transmit_indices: Tensor | None
) -> NoiseEvidence:
    """Estimate the noise at each sample from the weakest band and, if possible, from reciprocity.

    `frame` holds all receivers of the transmits `transmit_indices`. None skips reciprocity.
    """
    n_samples = frame.shape[1]
    window_samples = _IQ_WINDOW_SAMPLES if frame.is_complex() else _RF_WINDOW_SAMPLES
    window_samples = min(n_samples // 2, window_samples)
    spectrogram = _compute_spectrogram(frame, window_samples)
    significant_ratio = math.exp(_SIGNIFICANCE_THRESHOLD / math.sqrt(len(frame) * frame.shape[2]))
    column_noise = spectrogram.amin(dim=0)
    # If no band is significantly stronger, there is no evidence that any of the frame is noise.
    has_signal_band = (spectrogram.amax(dim=0) > significant_ratio * column_noise).any()
    breaks_reciprocity = torch.zeros_like(has_signal_band)
    if transmit_indices is not None and len(transmit_indices) >= _MIN_RECIPROCITY_TRANSMITS:
        non_reciprocal_power = _compute_spectrogram(
            _compute_non_reciprocal_signal(encoding, frame, transmit_indices), window_samples
        )
        column_noise, breaks_reciprocity = _refine_noise_by_reciprocity(
            column_noise, spectrogram, non_reciprocal_power
        )
    return NoiseEvidence(
        spectrogram=spectrogram,
        column_noise=column_noise,
        noise_floor=_interpolate_columns(column_noise, window_samples, n_samples),
        significant_ratio=significant_ratio,
        has_signal_band=has_signal_band,
        breaks_reciprocity=breaks_reciprocity,
    )


def _refine_noise_by_reciprocity(
    spectral_noise: Tensor, total_power: Tensor, non_reciprocal_power: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the noise (column,), and whether a strong band breaks reciprocity.

    Two things hold no echo: the weakest band, `spectral_noise` (column,), and the non-reciprocal
    part of the data. A wideband echo biases the first upward and unequal elements the second, so
    the lower is used. But where the second is flat across the echo's band it is certainly noise,
    even if a filter has removed the rest of the spectrum. Both powers are (band, column).
    """
    echo_power = (total_power - spectral_noise).sum(dim=1, keepdim=True)
    is_centre = echo_power >= _BAND_CENTRE_FRACTION * echo_power.max()
    is_in_band = echo_power >= _BAND_EDGE_FRACTION * echo_power.max()
    non_reciprocal_centre = _average_bands(non_reciprocal_power, is_centre)
    non_reciprocal_edge = _average_bands(non_reciprocal_power, is_in_band & ~is_centre)
    total_centre = _average_bands(total_power, is_centre)
    # A strong band that is not reciprocal is not an echo.
    is_strong = echo_power.max() > _STRONG_BAND_RATIO * spectral_noise.sum()
    breaks_reciprocity = is_strong & (
        non_reciprocal_centre.sum() > _MAX_NON_RECIPROCAL_FRACTION * total_centre.sum()
    )
    is_flat = non_reciprocal_edge > _MIN_FLATNESS * non_reciprocal_centre
    in_band_noise = _average_bands(non_reciprocal_power, is_in_band)
    # Delays reduce the non-reciprocal power near the record's ends, where the spectral estimate
    # is more accurate.
    column_noise = torch.where(
        is_flat,
        spectral_noise.clamp(in_band_noise, _MAX_SPECTRAL_EXCESS * in_band_noise),
        spectral_noise.minimum(non_reciprocal_power.amin(dim=0)),
    )
    return column_noise, breaks_reciprocity


def _average_bands(spectrogram: Tensor, band_mask: Tensor) -> Tensor:
    """Return the mean of `spectrogram` (band, column) over the bands in `band_mask` (band, 1)."""
    return (spectrogram * band_mask).sum(dim=0) / band_mask.sum()


def _compute_non_reciprocal_signal(
    encoding: Encoding, frame: Tensor, transmit_indices: Tensor
) -> Tensor:
    """Return YHᵀ − HYᵀ as (1, sample, transmit pair), scaled to the noise variance of Y.

    It is zero if U = Uᵀ.
    """
    fourier = encoding.fourier
    matrix = encoding.matrix.index_select(1, transmit_indices)
    product = encoding.kernels.matmul(fourier.compute_spectrum(frame), matrix.mT)
    transmit_count = len(transmit_indices)
    first, second = torch.triu_indices(transmit_count, transmit_count, 1, device=frame.device)
    energy = compute_power(matrix[0]).sum(dim=1)
    scale = (energy[first] + energy[second]).clamp(min=DIVISION_EPSILON).rsqrt()
    antisymmetric = ((product[:, first, second] - product[:, second, first]) * scale)[:, None]
    signal = fourier.compute_signal(antisymmetric, fourier.length)
    signal = signal.roll(-round(encoding.mean_lag_samples), dims=1)
    return signal[:, : frame.shape[1]]


def _compute_spectrogram(signal: Tensor, window_samples: int) -> Tensor:
    """Return the mean power of `signal` (row, sample, receiver) as (band, column).

    The columns are Hann windows that overlap by half.
    """
    window = torch.hann_window(window_samples, dtype=torch.float32, device=signal.device)
    columns = signal.unfold(1, window_samples, window_samples // 2) * (window / window.norm())
    spectra = torch.fft.fft(columns) if signal.is_complex() else torch.fft.rfft(columns)[..., 1:]
    return adaptive_avg_pool1d(compute_power(spectra).mean(dim=(0, 2)), _BAND_COUNT).T


def _interpolate_columns(column_power: Tensor, window_samples: int, n_samples: int) -> Tensor:
    """Interpolate `column_power` to (sample,), logarithmically.

    Beyond the outer columns the trend is extrapolated, by at most a factor of 3.
    """
    log_power = (column_power + _VARIANCE_FLOOR).log()
    samples = torch.arange(n_samples, dtype=column_power.dtype, device=column_power.device)
    position = (samples - window_samples / 2) / (window_samples // 2)
    left_index = position.floor().long().clamp(0, len(log_power) - 2)
    left, right = log_power[left_index], log_power[left_index + 1]
    low = left.minimum(right) - _MAX_LOG_EXTRAPOLATION
    high = left.maximum(right) + _MAX_LOG_EXTRAPOLATION
    return left.lerp(right, position - left_index).clamp(low, high).exp()
