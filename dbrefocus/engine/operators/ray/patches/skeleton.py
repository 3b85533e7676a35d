"""Fits a slab: each patch's skeleton elements (nodes), interpolation matrix and kernel tables.

The wavefronts of a narrow patch's pixels differ only slowly along the array. Once their common
delay is removed, every element's path is a fixed linear combination of the paths of a few skeleton
elements. This is directional interpolation, fitted by least squares as an interpolative
decomposition.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from dbrefocus.engine.acquisition.geometry import compute_carrier_phasor
from dbrefocus.engine.operators.fourier import find_fast_fft_length
from dbrefocus.engine.operators.ray.paths import SLAB_MARGIN_SAMPLES, BasebandSampling, Paths
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.kernels.slab import BIN_BLOCK_SIZE, Slab
from dbrefocus.kernels.table import ELEMENT_GROUP_SIZE, TravelTable

_FIT_SAMPLE_COUNT = 384  # (pixel, frequency) samples of each patch
#: The increments of a low-discrepancy sequence that spreads those samples evenly.
_PIXEL_INCREMENT = 0.7548776662
_FREQUENCY_INCREMENT = 0.5698402910
#: The samples' density grows as this power of frequency, because high frequencies determine the
#: number of skeleton elements. It gains 1.5 dB.
_FREQUENCY_DENSITY_EXPONENT = 4
_HISTOGRAM_STEP_COUNT = 127  # over the one-way distances, to find a slab's span
_MIN_HISTOGRAM_STEP_M = 1e-12
_INACTIVE_TOLERANCE_FRACTION = 0.3  # of the tolerance, spent on omitting the weakest elements
#: The skeleton elements' traces have an interpolation error, which the fit must not amplify.
_RIDGE = 1e-5


def fit_slab(
    paths: Paths, sampling: BasebandSampling, patches: list[Tensor], tolerance: float
) -> tuple[Slab, int] | None:
    """Return the slab and its first sample in `sampling`; None if it has no echo in that period.

    Args:
        paths: The paths of the whole image.
        sampling: The time axis on which slabs are summed.
        patches: For each patch, its indices into the pixel axis of `paths`.
        tolerance: The fraction of a one-way path's power that the interpolation may miss.
    """
    # (patch, pixel). Shorter patches are padded with their first pixel.
    path_indices = pad_sequence(patches, batch_first=True, padding_value=-1)
    is_pixel = path_indices >= 0
    path_indices = path_indices.where(is_pixel, path_indices[:, :1])

    common_m, common_phasor, fit_samples = _sample_paths(
        paths, sampling, path_indices, pixel_counts=is_pixel.sum(dim=1)
    )
    element_power = fit_samples.square().sum(dim=2)
    is_active = _select_active_elements(element_power, _INACTIVE_TOLERANCE_FRACTION * tolerance)
    if not is_active.any():
        return None
    gram = (fit_samples @ fit_samples.mT).mul_(is_active[:, None] & is_active[:, :, None])
    skeleton, skeleton_counts, interpolation_matrix = _fit_interpolative_decomposition(
        gram, (1 - _INACTIVE_TOLERANCE_FRACTION) * tolerance
    )

    # (patch, skeleton element, pixel): the paths, relative to the common delay and phase.
    table_indices = path_indices[:, None], skeleton[..., None]
    skeleton_ranks = torch.arange(skeleton.shape[1], device=skeleton.device)
    is_used = (skeleton_ranks < skeleton_counts[:, None])[..., None]
    skeleton_common_m = common_m.gather(1, skeleton)[..., None]
    offset_m = (paths.distance_m.T[table_indices] - skeleton_common_m) * is_used
    min_offset_m = offset_m.flatten(1).amin(dim=1, keepdim=True)
    offset_m = offset_m - min_offset_m[..., None]
    common_m = common_m + min_offset_m
    skeleton_phasor = common_phasor.gather(1, skeleton)[..., None]
    amplitude = paths.amplitude.T[table_indices] * skeleton_phasor.conj() * is_pixel[:, None]

    min_common_m = common_m[is_active].min()
    span_m = _estimate_two_way_span_m(common_m - min_common_m, element_power * is_active, tolerance)
    start_sample, bin_count = _compute_time_window(
        sampling, 2 * float(min_common_m), span_m + 2 * float(offset_m.max())
    )
    if start_sample >= sampling.length or start_sample + bin_count <= 0:
        return None

    speed_m_s = sampling.acquisition.sound_speed_m_s
    frequencies_hz = sampling.compute_frequencies_hz(bin_count)
    bin_width_hz = sampling.sample_rate_hz / bin_count
    centre_bin = int((frequencies_hz - sampling.band.centre_hz).abs().argmin())
    min_trace_length = max(math.ceil(sampling.band.trace_rate_hz / bin_width_hz), bin_count)
    trace_length = find_fast_fft_length(min_trace_length)
    wavelength_m = speed_m_s / float(frequencies_hz[centre_bin])
    weight = compute_carrier_phasor(offset_m, wavelength_m, amplitude * is_used)
    delay_samples = offset_m * (trace_length * bin_width_hz / speed_m_s)

    bins = torch.arange(bin_count, dtype=torch.float64)
    droop = torch.sinc((bins - centre_bin) / trace_length) ** 2  # of linear interpolation
    start_phasors = torch.exp(2j * math.pi * bins * start_sample / bin_count)
    bin_gains = sampling.compute_taper(bin_count) / droop * start_phasors

    # The phasor of the common delay is factorised: by bin within a block, and by block.
    common_delay_s = common_m.double() / speed_m_s - sampling.start_s / 2
    fine_phasors = _compute_delay_phasors(
        common_delay_s, bins[:BIN_BLOCK_SIZE] * bin_width_hz, is_active.float()
    )
    coarse_phasors = _compute_delay_phasors(
        common_delay_s, frequencies_hz[::BIN_BLOCK_SIZE], common_phasor
    )

    half_count = len(paths.pixel_indices)
    slab = Slab(
        travel_table=TravelTable.from_delays(delay_samples, weight),
        pixel_indices=paths.pixel_indices[:, path_indices].where(is_pixel, -1).contiguous(),
        n_skeleton_elements=skeleton_counts.int(),
        trace_length=trace_length,
        centre_bin=centre_bin,
        bin_gains=bin_gains.to(weight),
        n_elements=len(paths.amplitude),
        interpolation_matrix=_stack_halves(interpolation_matrix, half_count).contiguous(),
        fine_phasors=_stack_halves(fine_phasors, half_count),
        coarse_phasors=_stack_halves(coarse_phasors, half_count),
        active_element_range=_compute_active_element_range(is_active, half_count),
        image_size=paths.shape.numel(),
    )
    return slab, start_sample


def _sample_paths(
    paths: Paths, sampling: BasebandSampling, path_indices: Tensor, pixel_counts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each patch's common distance and common phasor, and the samples to fit.

    The first two are (patch, element). The samples are (patch, element, value): the real and then
    imaginary parts of the residual path responses, at a subset of pixels and frequencies.
    """
    band = sampling.band
    steps = torch.arange(_FIT_SAMPLE_COUNT, dtype=torch.float64, device=path_indices.device)
    positions_in_patch = (steps * _PIXEL_INCREMENT % 1 * pixel_counts[:, None]).long()
    pixels = path_indices.gather(1, positions_in_patch)
    density = (band.frequencies_hz / band.centre_hz).to(steps) ** _FREQUENCY_DENSITY_EXPONENT
    bins = torch.searchsorted(density.cumsum(0), (steps * _FREQUENCY_INCREMENT % 1) * density.sum())

    distance_m = paths.distance_m.T[pixels]  # (patch, sample, element)
    amplitude = paths.amplitude.T[pixels]
    common_m = distance_m.mean(dim=1)
    common_phasor = torch.ones_like(common_m)
    if amplitude.is_complex():
        # Average the squares, because the directivity can be negative.
        squared_phasor = amplitude.square().sum(dim=1).sgn()
        common_phasor = (squared_phasor + DIVISION_EPSILON).sqrt().sgn()
        amplitude = amplitude * common_phasor.conj()[:, None]

    # Normalise each sample, and weight it by the pulse's power over the sampling density.
    target_power = (band.pulse_spectrum**2 / density.float())[bins]
    sample_power = compute_power(amplitude).sum(dim=2) + DIVISION_EPSILON
    amplitude = amplitude * (target_power / sample_power).sqrt()[..., None]
    is_recorded = distance_m + distance_m.amin(dim=2, keepdim=True) < sampling.max_path_length_m
    amplitude *= is_recorded.any(dim=1, keepdim=True)

    cycles_per_m = (band.frequencies_hz / sampling.acquisition.sound_speed_m_s).to(common_m)
    offset_cycles = (distance_m - common_m[:, None]).mul_(cycles_per_m[bins, None])
    responses = compute_carrier_phasor(offset_cycles, 1.0, amplitude)
    return common_m, common_phasor, torch.cat([responses.real, responses.imag], dim=1).mT


def _select_active_elements(element_power: Tensor, omitted_fraction: float) -> Tensor:
    """Return a mask (patch, element) that omits the weakest `omitted_fraction` of the power."""
    sorted_power, order = element_power.sort(dim=1)
    omitted_power = omitted_fraction * sorted_power.sum(dim=1, keepdim=True)
    is_active_sorted = sorted_power.cumsum(dim=1) > omitted_power
    return is_active_sorted.scatter(1, order, is_active_sorted)


def _fit_interpolative_decomposition(
    gram: Tensor, tolerance: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the skeleton's element indices, each patch's count, and the interpolation matrix.

    `gram` is (patch, element, element). The results are (patch, skeleton element), (patch,) and
    (patch, element, skeleton element). Selection is greedy: each skeleton element explains the most
    of the residual. Groups are added until the residual's fraction of the trace is within
    `tolerance`.
    """
    patch_count, element_count, _ = gram.shape
    ridge = _RIDGE / element_count
    patches = torch.arange(patch_count, device=gram.device)
    gram = gram / (gram.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None] + DIVISION_EPSILON)
    residual = gram.clone()
    diagonal = residual.diagonal(dim1=1, dim2=2)  # a view, which follows the updates
    is_unconverged = torch.ones_like(patches, dtype=torch.bool)
    is_selected = torch.zeros_like(diagonal, dtype=torch.bool)
    skeleton_counts = torch.zeros_like(patches)
    pivots: list[Tensor] = []
    while is_unconverged.any() and len(pivots) < element_count:
        skeleton_counts += ELEMENT_GROUP_SIZE * is_unconverged
        for _ in range(ELEMENT_GROUP_SIZE):
            squared_norms = torch.linalg.vector_norm(residual, dim=2).square()
            explained_power = squared_norms / (diagonal.abs() + ridge)
            pivot = explained_power.masked_fill(is_selected, -1).argmax(dim=1)
            pivot_power = diagonal[patches, pivot, None].abs() + ridge
            column = residual[patches, pivot] * pivot_power.rsqrt()
            residual.addcmul_(column[:, :, None], column[:, None], value=-1)
            is_selected[patches, pivot] = True
            pivots.append(pivot)
        is_unconverged &= diagonal.sum(dim=1) > tolerance

    skeleton = torch.stack(pivots, dim=1)
    skeleton_ranks = torch.arange(len(pivots), device=gram.device)
    is_used = skeleton_ranks < skeleton_counts.clamp(max=element_count)[:, None]
    skeleton_rows = gram[patches[:, None], skeleton].double() * is_used[..., None]
    skeleton_gram = skeleton_rows.take_along_dim(skeleton[:, None], dim=2) * is_used[:, None]
    skeleton_gram.diagonal(dim1=1, dim2=2).add_(ridge)
    return skeleton, skeleton_counts, torch.linalg.solve(skeleton_gram, skeleton_rows).mT.float()


def _estimate_two_way_span_m(distance_m: Tensor, power: Tensor, tolerance: float) -> float:
    """Return the two-way distance that contains all but `tolerance` of the echoes' power.

    The rest wraps around the slab's transform. The result is far less than twice the maximum of
    `distance_m` (patch, element), because long paths have little `power`.
    """
    step_m = float(distance_m.max()) / _HISTOGRAM_STEP_COUNT + _MIN_HISTOGRAM_STEP_M
    step_indices = (distance_m / step_m).round().long().clamp(min=0)
    histograms = power.new_zeros(len(power), 2 * _HISTOGRAM_STEP_COUNT + 2)
    histograms = histograms.scatter_add_(1, step_indices, power).double()
    # The two-way histogram is the one-way histogram convolved with itself.
    two_way_histogram = torch.fft.irfft(torch.fft.rfft(histograms).square().sum(dim=0))
    cumulative = two_way_histogram.cumsum(0)
    return step_m * int((cumulative < (1 - tolerance) * cumulative[-1]).sum())


def _compute_time_window(
    sampling: BasebandSampling, min_path_length_m: float, span_m: float
) -> tuple[int, int]:
    """Return the first sample and the length of a transform centred on a range of two-way paths."""
    speed_m_s = sampling.acquisition.sound_speed_m_s
    rate_hz = sampling.sample_rate_hz
    required_length = span_m / speed_m_s * rate_hz + sampling.padding_samples
    length = BIN_BLOCK_SIZE * math.ceil(required_length / BIN_BLOCK_SIZE)
    first_arrival_s = min_path_length_m / speed_m_s + sampling.transmit_delay_range_s[0]
    first_arrival_sample = (first_arrival_s - sampling.start_s) * rate_hz
    return round(
        first_arrival_sample - SLAB_MARGIN_SAMPLES - (length - required_length) / 2
    ), length


def _compute_delay_phasors(delay_s: Tensor, frequencies_hz: Tensor, amplitude: Tensor) -> Tensor:
    """Return (patch, element, frequency), from `delay_s` and `amplitude` (patch, element)."""
    cycles = delay_s[..., None] * frequencies_hz.to(delay_s)
    return compute_carrier_phasor(cycles, 1.0, amplitude[..., None])


def _compute_active_element_range(is_active: Tensor, half_count: int) -> Tensor:
    """Return int32 (half and patch, 2): the active elements' start and stop, in whole groups."""
    by_group = _stack_halves(is_active[..., None], half_count).unflatten(
        1, (-1, ELEMENT_GROUP_SIZE)
    )
    is_group_active = by_group.any(dim=2)[..., 0].int()
    start_group = is_group_active.argmax(dim=1)
    stop_group = is_group_active.shape[1] - is_group_active.flip(1).argmax(dim=1)
    return (ELEMENT_GROUP_SIZE * torch.stack([start_group, stop_group], dim=1)).int()


def _stack_halves(values: Tensor, half_count: int) -> Tensor:
    """Return (half and patch, element, n) from (patch, element, n).

    The mirrored half has its elements reversed. Elements are then zero-padded to whole groups.
    """
    stacked = torch.cat([values, values.flip(1)][:half_count])
    return pad(stacked, (0, 0, 0, -values.shape[1] % ELEMENT_GROUP_SIZE))
