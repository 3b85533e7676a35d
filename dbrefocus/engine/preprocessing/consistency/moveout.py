"""The moveout test: among pairs with a common midpoint, an echo's delay grows with the offset."""

import math

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.geometry import compute_element_normals
from dbrefocus.engine.operators.fourier import FourierTransform, find_fast_fft_length
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power, smooth_axis
from dbrefocus.kernels import select_kernels

_MAX_ELEMENT_COUNT = 32  # the central elements are used
_TIME_COUNT = 512  # evenly spaced over the record
_CELL_SHAPE = 8, 32  # (midpoint, depth); the cells are treated as independent


def compute_moveout_gains(acquisition: Acquisition, frame: Tensor) -> tuple[Tensor, float]:
    """Return the moveout gains (cell,) and the semblance of a common-midpoint stack.

    A gain is the stack's power under the expected moveout minus its power under the opposite
    moveout, relative to the traces' energy. The semblance, from 0 to 1, is for the expected one.
    The transmits must be spatial codes, which resolve each transmit element.
    """
    first_element = max(acquisition.n_elements - _MAX_ELEMENT_COUNT, 0) // 2
    elements = slice(first_element, first_element + _MAX_ELEMENT_COUNT)
    pairs, carrier_hz = _decode_pair_traces(acquisition, frame, elements)
    stacks, fold, trace_energy = _stack_common_midpoints(acquisition, pairs, carrier_hz, elements)
    gains = compute_power(stacks[0]) - compute_power(stacks[1])
    cell_means = torch.nn.functional.adaptive_avg_pool2d(gains[None], _CELL_SHAPE).flatten()
    semblance = float((compute_power(stacks[0]) / fold.clamp(min=1)).sum()) / trace_energy
    return cell_means * (gains.numel() / math.prod(_CELL_SHAPE) / trace_energy), semblance


def _decode_pair_traces(
    acquisition: Acquisition, frame: Tensor, elements: slice
) -> tuple[Tensor, float]:
    """Return symmetric baseband traces (element, receiver, sample), and their carrier in Hz."""
    codes = torch.from_numpy(acquisition.apodization[:, elements]).float()
    transmits = codes.abs().sum(dim=1).topk(min(_MAX_ELEMENT_COUNT, len(codes))).indices
    signal, carrier_hz = _convert_to_baseband(acquisition, frame[transmits][..., elements])
    pairs = torch.einsum("ne,nrs->ers", codes[transmits].to(torch.cfloat), signal)
    pairs = pairs + pairs.transpose(0, 1)
    # Equalise the depths by half, in dB, so that neither a bright echo nor deep noise dominates.
    depth_power = compute_power(pairs).mean(dim=(0, 1))
    depth_power = smooth_axis(select_kernels("cpu"), depth_power, pairs.shape[2] / 50)
    pairs *= (depth_power + 1e-3 * depth_power.mean() + DIVISION_EPSILON) ** -0.25
    return pairs, carrier_hz


def _stack_common_midpoints(
    acquisition: Acquisition, pairs: Tensor, carrier_hz: float, elements: slice
) -> tuple[Tensor, Tensor, float]:
    """Return the stacks, their fold (the trace count at each point) and the traces' energy.

    The stacks are (2, midpoint, time): under the expected moveout, and under its opposite.
    """
    element_count, _, sample_count = pairs.shape
    midpoint_count = 2 * element_count
    start_s = acquisition.start_times_s[0] - acquisition.delays_s.max() - acquisition.pulse_delay_s
    step_s = acquisition.n_samples / acquisition.sampling_frequency_hz / sample_count
    times_s = start_s + step_s * torch.linspace(
        0, sample_count - 1, _TIME_COUNT, dtype=torch.float64
    )
    positions_m = torch.from_numpy(acquisition.element_positions_m[elements])
    pitch_m = float(positions_m.diff(dim=0).norm(dim=1).median())
    normals = compute_element_normals(acquisition)[elements]
    angular_pitch = float(normals.diff(dim=0).norm(dim=1).median())
    speed_m_s = acquisition.sound_speed_m_s
    # Under a convex array, the moveout grows with depth over the radius of curvature.
    curvature_factor = 1 + times_s.clamp(min=0) * speed_m_s / 2 * angular_pitch / pitch_m

    stacks = pairs.new_zeros(2, midpoint_count, _TIME_COUNT)
    fold = torch.zeros(midpoint_count, _TIME_COUNT, dtype=torch.float32)
    trace_energy = DIVISION_EPSILON
    for offset in range(1, element_count):
        offset_s = offset * pitch_m / speed_m_s
        moveout_s = (times_s**2 + curvature_factor * offset_s**2).sqrt() - times_s
        shifts_s = torch.stack([moveout_s, -moveout_s])
        indices = ((times_s + shifts_s - start_s) / step_s).round().long()
        is_valid = (times_s > offset_s) & (indices[0] < sample_count) & (indices[1] >= 0)
        phasors = (torch.exp(2j * math.pi * carrier_hz * shifts_s) * is_valid).to(torch.cfloat)
        shifted = pairs.diagonal(offset).T[:, indices.clamp(0, sample_count - 1)]
        traces = (shifted * phasors).transpose(0, 1)
        midpoints = slice(offset, midpoint_count - offset, 2)
        stacks[:, midpoints] += traces
        fold[midpoints] += is_valid
        trace_energy += float(compute_power(traces).sum()) / 2
    return stacks, fold, trace_energy


def _convert_to_baseband(acquisition: Acquisition, frame: Tensor) -> tuple[Tensor, float]:
    """Return the oversampled envelope (transmit, receiver, sample), complex, and its carrier."""
    fourier = FourierTransform(acquisition, acquisition.n_samples)
    spectrum = fourier.compute_spectrum(frame)
    frequencies_hz = fourier.frequencies_hz
    weights = compute_power(spectrum).sum(dim=(1, 2)).double() ** 2
    centroid_hz = weights @ frequencies_hz / weights.sum()
    carrier_hz = float(frequencies_hz[int((frequencies_hz - centroid_hz).abs().argmin())])
    bin_offsets = ((frequencies_hz - carrier_hz) / fourier.bin_width_hz).round().long()
    half_band_bins = max(round(0.35 * abs(carrier_hz) / fourier.bin_width_hz), 1)
    is_in_band = bin_offsets.abs() <= half_band_bins
    padded = spectrum.new_zeros(find_fast_fft_length(6 * half_band_bins), *spectrum.shape[1:])
    padded[bin_offsets[is_in_band]] = spectrum[is_in_band]
    return torch.fft.ifft(padded.permute(1, 2, 0)), carrier_hz
