"""Partitions an image into slabs of depth, and those into patches, at the least estimated cost.

A patch needs a skeleton element for each cycle by which its pixels' wavefronts differ along the
array. Small patches have few skeleton pairs, but each patch must be interpolated to every element.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dbrefocus.engine.operators.ray.paths import BasebandSampling, Paths
from dbrefocus.kernels.slab import BIN_BLOCK_SIZE

_DEPTH_CELL_COUNT = 40  # a slab is a range of consecutive cells
_DEPTH_CELL_EXPONENT = 0.6  # below one, so that cells near the array are thinner
_DEPTH_EPSILON_M = 1e-12  # added to the range of depths before dividing by it
_SAMPLED_PIXEL_COUNT = 3000  # over all cells, for the cost model
_SAMPLE_INCREMENT = 0.618034  # of a low-discrepancy sequence, which spreads them evenly
_FINITE_DIFFERENCE_STEP = 1e-5  # in metres of depth, and in the lateral coordinate
#: The candidates for the number of patches in a slab.
_PATCH_COUNTS = np.array([1, 2, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 64, 96, 128])
_MIN_ACTIVE_AMPLITUDE = 0.02  # relative to a pixel's strongest path
_EXTRA_SKELETON_COUNT = 6  # beyond one skeleton element for each cycle
_MAX_COST_RATIO = 0.75  # of patches to the pairwise operator, for patches to justify their error
_MIN_PAIRWISE_COST_NS = 2e7  # below this, partitioning takes longer than a pairwise pass

#: Costs in nanoseconds on one Zen 5 core. Every device uses them, and so gets the same partition.
_PAIR_NS = 0.45  # for each pair and pixel
_TRACE_SAMPLE_NS = 0.65  # for each sample of a skeleton pair's trace
_ENCODING_PRODUCT_NS = 0.08  # for each product in the transmit encoding
_WEIGHT_READ_NS = 0.5  # for each weight that is read
_INTERPOLATION_PRODUCT_NS = 0.032  # for each product in the interpolation to the elements
_ACCUMULATION_NS = 0.2  # for each value that the interpolation accumulates
_SLAB_BIN_NS = 3.0  # for each value of a slab's transform
_SLAB_OVERHEAD_NS = 4e5  # for each slab
_PAIRWISE_SAMPLE_NS = 2.0  # for each sample of a trace without patches

type _FloatArray = NDArray[np.float64]


@dataclass(frozen=True)
class Partition:
    """The slabs and patches of an image, and the estimated time of one pass through them."""

    slabs: list[list[Tensor]]  # by slab and patch: indices into the pixel axis of the paths
    cost_ns: float


def estimate_pairwise_cost_ns(paths: Paths, sampling: BasebandSampling) -> float:
    """Return the estimated time of one pass of a `PairwiseOperator`."""
    trace_length = sampling.band.compute_trace_length(sampling.bin_width_hz)
    sample_count = trace_length * len(paths.pixel_indices)
    cost_per_pair_ns = paths.pixel_indices.numel() * _PAIR_NS + sample_count * _PAIRWISE_SAMPLE_NS
    return len(paths.amplitude) ** 2 / 2 * cost_per_pair_ns


def choose_multistatic_partition(paths: Paths, sampling: BasebandSampling) -> Partition | None:
    """Return the partition for multistatic data; None if it saves too little over every pair."""
    pairwise_cost_ns = estimate_pairwise_cost_ns(paths, sampling)
    if pairwise_cost_ns <= _MIN_PAIRWISE_COST_NS:
        return None
    partition = partition_pixels(paths, sampling, n_transmits=None)
    return partition if partition.cost_ns < _MAX_COST_RATIO * pairwise_cost_ns else None


def partition_pixels(
    paths: Paths, sampling: BasebandSampling, n_transmits: int | None
) -> Partition:
    """Return the cheapest partition for `n_transmits`, or for multistatic data if that is None."""
    depth_m, lateral = _EllipticCoordinates(sampling).from_cartesian(paths.positions_m)
    cells = _assign_depth_cells(depth_m)
    costs_ns = _CostModel(paths, sampling, depth_m, lateral, cells).estimate_costs_ns(n_transmits)
    total_cost_ns, cell_ranges = _choose_cell_ranges(costs_ns.min(axis=2))

    lateral_order = lateral.argsort(stable=True)
    sorted_cells = cells[lateral_order]
    slabs = []
    for first_cell, last_cell in cell_ranges:
        pixels = lateral_order[(sorted_cells >= first_cell) & (sorted_cells <= last_cell)]
        patch_count = int(_PATCH_COUNTS[costs_ns[first_cell, last_cell].argmin()])
        patches = pixels.tensor_split(min(patch_count, len(pixels)))
        slabs.append([patch.sort().values for patch in patches])
    return Partition(slabs, total_cost_ns)


def _assign_depth_cells(depth_m: Tensor) -> Tensor:
    """Return each pixel's cell index. Empty cells are skipped, so the indices are consecutive."""
    depth_fraction = (depth_m - depth_m.min()) / (depth_m.max() - depth_m.min() + _DEPTH_EPSILON_M)
    cells = (depth_fraction**_DEPTH_CELL_EXPONENT * _DEPTH_CELL_COUNT).long()
    return cells.clamp(max=_DEPTH_CELL_COUNT - 1).unique(return_inverse=True)[1]


def _choose_cell_ranges(slab_costs_ns: _FloatArray) -> tuple[float, list[tuple[int, int]]]:
    """Return the minimum total cost and each slab's (first cell, last cell).

    `slab_costs_ns` is (first cell, last cell). Entry i of the dynamic programme's two lists is the
    optimum for the first i cells.
    """
    best_costs_ns = [0.0]
    best_ranges: list[list[tuple[int, int]]] = [[]]
    for last_cell in range(len(slab_costs_ns)):
        totals_ns = slab_costs_ns[: last_cell + 1, last_cell] + best_costs_ns
        first_cell = int(totals_ns.argmin())
        best_costs_ns.append(float(totals_ns[first_cell]))
        best_ranges.append([*best_ranges[first_cell], (first_cell, last_cell)])
    return best_costs_ns[-1], best_ranges[-1]


class _EllipticCoordinates:
    """Coordinates with foci at the array's ends, in which beams are narrow at every depth.

    The depth is the semi-minor axis of a pixel's ellipse. The lateral coordinate runs along the
    ellipse from −1 to 1.
    """

    def __init__(self, sampling: BasebandSampling) -> None:
        x_m, y_m, z_m = sampling.acquisition.element_positions_m.T
        self._centre_m = float(x_m.min() + x_m.max()) / 2, float(y_m.mean()), float(z_m.min())
        self._focus_m = float(np.ptp(x_m)) / 2 + sampling.acquisition.wavelength_m

    def from_cartesian(self, positions_m: Tensor) -> tuple[Tensor, Tensor]:
        """Return the depth and the lateral coordinate of `positions_m` (pixel, xyz)."""
        x_m, _, z_m = (positions_m - positions_m.new_tensor(self._centre_m)).T
        left_m = torch.hypot(x_m + self._focus_m, z_m)
        right_m = torch.hypot(x_m - self._focus_m, z_m)
        depth_m = ((left_m + right_m) ** 2 / 4 - self._focus_m**2).clamp(min=0).sqrt()
        return depth_m, (left_m - right_m) / (2 * self._focus_m)

    def to_cartesian(self, depth_m: Tensor, lateral: Tensor) -> Tensor:
        """Return positions (..., xyz) in metres."""
        x_m = lateral * (depth_m**2 + self._focus_m**2).sqrt()
        z_m = depth_m * (1 - lateral**2).clamp(min=0).sqrt()
        return torch.stack([x_m, 0 * x_m, z_m], dim=-1) + x_m.new_tensor(self._centre_m)


class _CostModel:
    """Estimates the cost of every candidate slab from a sample of each depth cell's pixels.

    `depth_m`, `lateral` and `cells` are (pixel,). The stored arrays are (first cell, last cell, 1).
    """

    def __init__(
        self,
        paths: Paths,
        sampling: BasebandSampling,
        depth_m: Tensor,
        lateral: Tensor,
        cells: Tensor,
    ) -> None:
        self._sampling = sampling
        self._half_count = len(paths.pixel_indices)
        pixel_counts = cells.bincount()
        sampled = _sample_cell_pixels(cells, pixel_counts)

        distance_m = paths.distance_m.T[sampled]  # (cell, sampled pixel, element)
        magnitude = paths.amplitude.T[sampled].abs()
        nearest_m = distance_m.amin(dim=2, keepdim=True)
        is_strong = magnitude >= _MIN_ACTIVE_AMPLITUDE * magnitude.amax(dim=2, keepdim=True)
        is_recorded = distance_m + nearest_m < sampling.max_path_length_m
        is_active = is_strong & (is_recorded | (distance_m == nearest_m))

        cycles_per_m, cycles_per_lateral_unit = _estimate_cycle_rates(
            sampling, depth_m[sampled], lateral[sampled], is_active
        )
        depth_extent_m = _compute_cell_extents(depth_m, cells, len(pixel_counts))
        lateral_extent = _compute_cell_extents(lateral, cells, len(pixel_counts))
        self._pixel_count = _accumulate_over_cell_ranges(pixel_counts, np.add)

        def average_over_pixels(values: Tensor) -> _FloatArray:
            return _accumulate_over_cell_ranges(values * pixel_counts, np.add) / self._pixel_count

        self._axial_cycles = _accumulate_over_cell_ranges(cycles_per_m * depth_extent_m, np.add)
        self._lateral_cycles = average_over_pixels(cycles_per_lateral_unit * lateral_extent)
        self._active_element_count = average_over_pixels(is_active.sum(dim=2).double().mean(dim=1))
        max_distance_m = (distance_m * is_active).amax(dim=(1, 2))
        self._span_m = _accumulate_over_cell_ranges(max_distance_m, np.maximum)
        self._span_m -= _accumulate_over_cell_ranges(nearest_m.amin(dim=(1, 2)), np.minimum)

    def estimate_costs_ns(self, n_transmits: int | None) -> _FloatArray:
        """Return (first cell, last cell, index into `_PATCH_COUNTS`)."""
        sampling = self._sampling
        element_count = sampling.acquisition.n_elements
        active_count = self._active_element_count
        cycle_count = self._axial_cycles + self._lateral_cycles / _PATCH_COUNTS
        rank = np.minimum(cycle_count + _EXTRA_SKELETON_COUNT, element_count + 2)  # skeleton size
        span_s = 2 * self._span_m / sampling.acquisition.sound_speed_m_s
        bin_count = span_s * sampling.sample_rate_hz
        bin_count += sampling.padding_samples + BIN_BLOCK_SIZE / 2

        oversampling = sampling.band.trace_rate_hz / sampling.sample_rate_hz
        patch_bin_ns = rank * (rank + 4) / 2 * oversampling * _TRACE_SAMPLE_NS
        if n_transmits:
            patch_bin_ns += n_transmits * rank * (rank * _ENCODING_PRODUCT_NS + _WEIGHT_READ_NS)
            output_count = n_transmits * active_count
            trace_count = n_transmits * element_count
        else:
            patch_bin_ns += rank**2 * _WEIGHT_READ_NS
            output_count = active_count * (rank + active_count / 2)
            trace_count = element_count * element_count // 2
        patch_bin_ns += output_count * (rank * _INTERPOLATION_PRODUCT_NS + _ACCUMULATION_NS)

        scatter_ns = self._pixel_count * rank * (rank + 1) / 2 * _PAIR_NS
        half_ns = scatter_ns + _PATCH_COUNTS * bin_count * patch_bin_ns
        transform_ns = trace_count * bin_count * _SLAB_BIN_NS
        return self._half_count * half_ns + transform_ns + _SLAB_OVERHEAD_NS


def _sample_cell_pixels(cells: Tensor, pixel_counts: Tensor) -> Tensor:
    """Return pixel indices (cell, sampled pixel), evenly spread and equally many in each cell."""
    steps = torch.arange(_SAMPLED_PIXEL_COUNT // _DEPTH_CELL_COUNT, device=cells.device).double()
    fractions = steps * _SAMPLE_INCREMENT % 1
    cell_starts = pixel_counts.cumsum(0) - pixel_counts
    sorted_indices = cell_starts[:, None] + (fractions * pixel_counts[:, None]).long()
    return cells.argsort(stable=True)[sorted_indices]


def _estimate_cycle_rates(
    sampling: BasebandSampling, depth_m: Tensor, lateral: Tensor, is_active: Tensor
) -> tuple[Tensor, Tensor]:
    """Return (cell,) twice: the cycles by which a wavefront changes along the active elements.

    The first is for each metre of depth, and the second for each unit of the lateral coordinate.
    `depth_m` and `lateral` are (cell, sampled pixel), and `is_active` adds an element axis.
    """
    acquisition = sampling.acquisition
    max_frequency_hz = abs(sampling.band.centre_hz) + 2 * sampling.band.rms_width_hz
    max_cycles_per_m = max_frequency_hz / acquisition.sound_speed_m_s
    coordinates = _EllipticCoordinates(sampling)
    elements_m = depth_m.new_tensor(acquisition.element_positions_m)

    def compute_wavefront_slopes_m(depth_offset_m: float, lateral_offset: float) -> Tensor:
        positions_m = coordinates.to_cartesian(depth_m + depth_offset_m, lateral + lateral_offset)
        return torch.cdist(positions_m, elements_m[None]).diff(dim=2) * is_active[..., 1:]

    slopes_m = compute_wavefront_slopes_m(0, 0)

    def compute_rate(depth_offset_m: float, lateral_offset: float) -> Tensor:
        change_m = compute_wavefront_slopes_m(depth_offset_m, lateral_offset) - slopes_m
        return change_m.abs().sum(dim=2).mean(dim=1) * (max_cycles_per_m / _FINITE_DIFFERENCE_STEP)

    return compute_rate(_FINITE_DIFFERENCE_STEP, 0), compute_rate(0, -_FINITE_DIFFERENCE_STEP)


def _compute_cell_extents(values: Tensor, cells: Tensor, cell_count: int) -> Tensor:
    """Return (cell,): the maximum minus the minimum of `values` (pixel,) in each cell."""
    zeros = values.new_zeros(cell_count)
    maximum = zeros.scatter_reduce(0, cells, values, "amax", include_self=False)
    minimum = zeros.scatter_reduce(0, cells, values, "amin", include_self=False)
    return maximum - minimum


def _accumulate_over_cell_ranges(values: Tensor, reduction: np.ufunc) -> _FloatArray:
    """Return (first cell, last cell, 1): `values` (cell,) reduced over each inclusive range.

    Entries with the first cell after the last are one, and are not used.
    """
    cell_values = values.double().cpu().numpy()
    cell_count = len(cell_values)
    accumulated = np.ones((cell_count, cell_count, 1))
    for first_cell in range(cell_count):
        accumulated[first_cell, first_cell:, 0] = reduction.accumulate(cell_values[first_cell:])
    return accumulated
