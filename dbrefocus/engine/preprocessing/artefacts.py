"""Receiver artefacts: DC offsets, narrowband interference, clipping and zero traces.

Frames are (transmit, sample, receiver). Nothing here reads a value on the host.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from dbrefocus.engine.tensors.arrays import as_real, compute_mean_magnitude
from dbrefocus.engine.tensors.smoothing import compute_power

#: Added to an amplitude before its reciprocal is taken. That reciprocal is finite in float32.
AMPLITUDE_EPSILON = 1e-38
_SPECTRUM_FLOOR = 1e-20  # keeps the logarithm of a power spectrum finite
#: An interferer's power must exceed the spectrum 3 to 5 bins away by this factor.
_MIN_PROMINENCE = 10
#: Its complex amplitude must be this coherent across `_SEGMENT_COUNT` segments of the record.
_MIN_COHERENCE = 0.9
_SEGMENT_COUNT = 4
_MAX_INTERFERER_COUNT = 4
_ZERO_PADDING_FACTOR = 4
_DETECTION_TRACE_COUNT = 256  # approximate; whole transmits are selected
_MIN_SAMPLES = 64  # in a shorter record, an echo is as narrow in frequency as an interferer


def detect_zero_traces(frame: Tensor) -> Tensor:
    """Return a (transmit, 1, receiver) mask of all-zero traces; all false for an all-zero frame."""
    values = as_real(frame).flatten(2)
    extremes = values.amax(dim=1, keepdim=True).maximum(-values.amin(dim=1, keepdim=True))
    is_zero = extremes.unflatten(2, (frame.shape[2], -1)).amax(dim=3) == 0
    return is_zero & ~is_zero.all()


def detect_clipping(frame: Tensor) -> Tensor:
    """Return 1 or −1 where a value is clipped, and 0 elsewhere, shaped like `as_real(frame)`.

    Clipping makes the extreme value far more frequent than the next one, whereas an echo's values
    become rarer toward their extreme. Each depth is tested separately, so that clipping is still
    detected after a time gain has been removed.
    """
    values = as_real(frame)
    rows = values.transpose(0, 1).flatten(1)  # (sample, value)
    signed_rows = torch.stack([rows, -rows])
    peak = signed_rows.amax(dim=2, keepdim=True)
    is_peak = signed_rows == peak
    signed_rows.masked_fill_(is_peak, -math.inf)
    is_second = signed_rows == signed_rows.amax(dim=2, keepdim=True)
    peak_count = is_peak.sum(dim=2, keepdim=True, dtype=torch.int32)
    second_count = is_second.sum(dim=2, keepdim=True, dtype=torch.int32)
    is_saturated = (peak_count > 2 + 2 * second_count) & (peak > 0).all(dim=0)
    # A saturation level detected at some depths applies to all, if no value exceeds it.
    saturation_level = peak.where(is_saturated, math.inf).amin(dim=1, keepdim=True)
    is_saturated |= (peak == saturation_level) & (
        saturation_level == peak.amax(dim=1, keepdim=True)
    )
    is_high, is_low = is_peak & is_saturated
    clipping_sign = is_high.float() - is_low.float()
    return clipping_sign.view(values.transpose(0, 1).shape).transpose(0, 1).contiguous()


def remove_narrowband_interference(frame: Tensor) -> Tensor:
    """Return `frame` minus its stationary sinusoids, fitted to each trace. That includes DC."""
    n_samples = frame.shape[1]
    if n_samples < _MIN_SAMPLES:
        return frame
    time = torch.arange(n_samples, dtype=torch.float32, device=frame.device) - (n_samples - 1) / 2
    window = (math.pi / n_samples * time).cos() ** 2
    phasors, prominence = _detect_interferers(frame, time, window)
    # About the record's middle, a cosine and a sine are orthogonal under the window.
    basis = phasors if frame.is_complex() else torch.cat([phasors.real, phasors.imag])
    basis_energy = (compute_power(basis) * window).sum(dim=1, keepdim=True)
    projection = basis.conj() * (window / (basis_energy + 1e-3))
    amplitudes = _pool_amplitudes(projection @ frame, prominence)
    return torch.baddbmm(frame, basis.T.expand(len(frame), -1, -1), amplitudes, alpha=-1)


def remove_interference_preserving_clipping(frame: Tensor) -> Tensor:
    """Remove interference, then set each clipped value to its depth's extreme.

    `detect_clipping` therefore still finds those values in the result.
    """
    values = as_real(remove_narrowband_interference(frame))
    clipping_sign = detect_clipping(frame)
    low = torch.amin(values, dim=(0, 2, 3), keepdim=True)
    high = torch.amax(values, dim=(0, 2, 3), keepdim=True)
    values = torch.where(clipping_sign > 0, high, torch.where(clipping_sign < 0, low, values))
    return torch.view_as_complex(values) if frame.is_complex() else values[..., 0]


def _detect_interferers(frame: Tensor, time: Tensor, window: Tensor) -> tuple[Tensor, Tensor]:
    """Return the candidates' phasors (interferer, sample) and prominence (interferer,).

    A candidate that is not prominent or not stationary has zero phasors. `time` is in samples.
    """
    n_transmits, n_samples, n_receivers = frame.shape
    transmit_stride = math.ceil(n_transmits * n_receivers / _DETECTION_TRACE_COUNT)
    traces = frame[::transmit_stride].mT.flatten(0, 1)
    traces = traces * (compute_mean_magnitude(traces) + AMPLITUDE_EPSILON).reciprocal()
    cycles_per_sample, prominence = _find_spectral_peaks(
        traces * window, is_real=not frame.is_complex()
    )
    phasors = torch.exp(2j * math.pi * cycles_per_sample[:, None] * time)

    sample_count = n_samples // _SEGMENT_COUNT * _SEGMENT_COUNT
    demodulated = traces[:, None, :sample_count] * phasors[:, :sample_count].conj()
    segment_sums = demodulated.unflatten(2, (_SEGMENT_COUNT, -1)).sum(dim=3)
    coherent_power = compute_power(segment_sums.sum(dim=2)).sum(0)
    incoherent_power = compute_power(segment_sums).sum(dim=(0, 2))
    is_stationary = coherent_power > _MIN_COHERENCE * _SEGMENT_COUNT * incoherent_power
    return phasors * ((prominence > _MIN_PROMINENCE) & is_stationary)[:, None], prominence


def _pool_amplitudes(amplitudes: Tensor, prominence: Tensor) -> Tensor:
    """Average `amplitudes` (transmit, basis function, receiver) over transmits where they agree.

    A fit also removes the echo at its frequency, and a fit common to all transmits removes less.
    """
    mean_amplitudes = amplitudes.mean(dim=0)
    inverse_scale = (compute_mean_magnitude(amplitudes) + AMPLITUDE_EPSILON).reciprocal()

    def compute_interferer_energy(values: Tensor) -> Tensor:
        energy = compute_power(values * inverse_scale).sum(dim=(0, 2))
        return energy.view(-1, _MAX_INTERFERER_COUNT).sum(dim=0)

    deviation_energy = compute_interferer_energy(amplitudes - mean_amplitudes)
    total_energy = compute_interferer_energy(amplitudes)
    varies_by_transmit = deviation_energy * prominence > 2 * total_energy
    varies_by_transmit = varies_by_transmit.repeat(amplitudes.shape[1] // _MAX_INTERFERER_COUNT)
    return torch.where(varies_by_transmit[:, None], amplitudes, mean_amplitudes)


def _find_spectral_peaks(traces: Tensor, is_real: bool) -> tuple[Tensor, Tensor]:
    """Return the frequency, in cycles per sample, and prominence of the sharpest spectral peaks."""
    length = _ZERO_PADDING_FACTOR * traces.shape[1]
    spectrum = compute_power(torch.fft.fft(traces, length)).mean(dim=0) + _SPECTRUM_FLOOR
    shifts = [bin_offset * _ZERO_PADDING_FACTOR for bin_offset in (3, 4, 5)]
    power_below = torch.stack([spectrum.roll(shift) for shift in shifts]).mean(dim=0)
    power_above = torch.stack([spectrum.roll(-shift) for shift in shifts]).mean(dim=0)
    radius = 2 * _ZERO_PADDING_FACTOR
    wrapped = torch.cat([spectrum[-radius:], spectrum, spectrum[:radius]])[None]
    is_peak = spectrum == max_pool1d(wrapped, 2 * radius + 1, 1)[0]
    prominence = is_peak * spectrum / power_below.maximum(power_above)
    bin_count = length // 2 + 1 if is_real else length
    peak_prominence, peak_bins = prominence[:bin_count].topk(_MAX_INTERFERER_COUNT)
    # Refine each frequency with a parabola through the log power of three bins.
    left, centre, right = (spectrum[(peak_bins + offset) % length].log() for offset in (-1, 0, 1))
    vertex_offset = (right - left) / (4 * centre - 2 * left - 2 * right + 1e-9)
    cycles_per_sample = (peak_bins + vertex_offset.clamp(-0.5, 0.5)) / length
    return cycles_per_sample - cycles_per_sample.round(), peak_prominence
