"""The CPU operator from a patch's pixels to its skeleton elements' spectra, and its adjoint.

Scattering, the FFT and transmit encoding are fused: all three process one block of 4 x 4 pairs
while it is in the CPU cache. `skeleton_spectra` is (image and half, patch, bin block, skeleton
element, column and bin of the block), as interleaved floats. A column is a transmit, or a second
skeleton element if there are no transmit weights.

A *trace group* is the eight traces of a block that one FFT transforms together.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dbrefocus.kernels.cpu.blocks import (
    PAIRS_PER_BLOCK,
    ScatterWorkspace,
    make_batch_dispatcher,
    scatter_block,
    sum_block,
)
from dbrefocus.kernels.cpu.compile import jit_helper, jit_inline, jit_kernel
from dbrefocus.kernels.cpu.fft import fft
from dbrefocus.kernels.cpu.simd import (
    LANES,
    accumulate_vector,
    broadcast_component,
    broadcast_scalar,
    conjugate,
    deinterleave,
    interleave,
    load,
    load_strided,
    multiply_by_i,
    multiply_complex,
    store,
    store_strided,
)
from dbrefocus.kernels.cpu.tasks import Array
from dbrefocus.kernels.slab import BIN_BLOCK_SIZE
from dbrefocus.kernels.table import ELEMENT_GROUP_SIZE

BIN_BLOCK_FLOATS = 2 * BIN_BLOCK_SIZE
_COMPLEX_LANES = LANES // 2  # traces or bins in a vector


class SkeletonWorkspace(NamedTuple):
    """A `Slab`'s tables as NumPy arrays, and one thread's scratch buffers."""

    pixel_indices: Array
    n_skeleton_elements: Array
    centre_bin: int
    bin_gains: Array  # flat floats
    twiddle_factors: Array
    transmit_weights: Array  # (half and patch, skeleton element, transmit, bin), flat; or empty
    fft_buffers: Array  # (2, float): one trace group, and the FFT's scratch
    block_spectra: Array  # (vector of bins, pair of the block, image, lane), flat
    pixel_values: Array  # (pixel, image) of one patch; in the adjoint, (pixel, tap, image)


@jit_kernel
def scatter_to_skeleton(
    patch_indices: Array,
    scatter_workspace: ScatterWorkspace,
    skeleton: SkeletonWorkspace,
    images: Array,
    skeleton_spectra: Array,
) -> None:
    """Overwrite `skeleton_spectra` with the echoes of these patches of `images` (image, pixel)."""
    pixel_indices = skeleton.pixel_indices
    n_halves = len(pixel_indices)
    batch_size = scatter_workspace.batch_size
    pixel_values = skeleton.pixel_values.view(np.complex64)
    fft_buffer = skeleton.fft_buffers[0]
    fft_scratch = skeleton.fft_buffers[1]
    fft_length = len(skeleton.twiddle_factors)
    scatter_workspace.slots[:] = 0
    for patch_position, patch in enumerate(patch_indices):
        for batch_index in range(batch_size):
            image = images[batch_index // n_halves]
            for i, pixel in enumerate(pixel_indices[batch_index % n_halves, patch]):
                pixel_values[i * batch_size + batch_index] = image[pixel] if pixel >= 0 else 0
            if len(skeleton.transmit_weights):
                skeleton_spectra[batch_index, patch_position] = 0
        n_groups = skeleton.n_skeleton_elements[patch] // ELEMENT_GROUP_SIZE
        for tx_group in range(n_groups):
            for rx_group in range(tx_group, n_groups):
                scatter_block(scatter_workspace, skeleton.pixel_values, patch, tx_group, rx_group)
                for trace_group in range(2 * batch_size):
                    _drain_slots(scatter_workspace, fft_buffer, trace_group, fft_length, 0)
                    fft(fft_buffer, fft_scratch, skeleton.twiddle_factors)
                    _extract_bins(skeleton, fft_buffer, trace_group, batch_size)
                for batch_index in range(batch_size):
                    _encode_block(
                        skeleton,
                        patch_spectra=skeleton_spectra[batch_index, patch_position],
                        weight_row=batch_index % n_halves * pixel_indices.shape[1] + patch,
                        batch_index=batch_index,
                        batch_size=batch_size,
                        tx_start=ELEMENT_GROUP_SIZE * tx_group,
                        rx_start=ELEMENT_GROUP_SIZE * rx_group,
                    )


@jit_kernel
def scatter_to_skeleton_adjoint(
    patch_indices: Array,
    scatter_workspace: ScatterWorkspace,
    skeleton: SkeletonWorkspace,
    images: Array,
    skeleton_spectra: Array,
) -> None:
    """Overwrite these patches of `images` with the adjoint of `scatter_to_skeleton`."""
    pixel_indices = skeleton.pixel_indices
    n_halves = len(pixel_indices)
    batch_size = scatter_workspace.batch_size
    tap_sums = skeleton.pixel_values.view(np.complex64)
    fft_buffer = skeleton.fft_buffers[0]
    fft_scratch = skeleton.fft_buffers[1]
    for patch_position, patch in enumerate(patch_indices):
        skeleton.pixel_values[:] = 0
        n_groups = skeleton.n_skeleton_elements[patch] // ELEMENT_GROUP_SIZE
        for tx_group in range(n_groups):
            for rx_group in range(tx_group, n_groups):
                for batch_index in range(batch_size):
                    _encode_block_adjoint(
                        skeleton,
                        patch_spectra=skeleton_spectra[batch_index, patch_position],
                        weight_row=batch_index % n_halves * pixel_indices.shape[1] + patch,
                        batch_index=batch_index,
                        batch_size=batch_size,
                        tx_start=ELEMENT_GROUP_SIZE * tx_group,
                        rx_start=ELEMENT_GROUP_SIZE * rx_group,
                    )
                for trace_group in range(2 * batch_size):
                    _insert_bins(skeleton, fft_buffer, trace_group, batch_size)
                    fft(fft_buffer, fft_scratch, skeleton.twiddle_factors)
                    _fill_slots(scatter_workspace, fft_buffer, trace_group, 0, 0)
                sum_block(scatter_workspace, skeleton.pixel_values, patch, tx_group, rx_group)
        for batch_index in range(batch_size):
            image = images[batch_index // n_halves]
            for i, pixel in enumerate(pixel_indices[batch_index % n_halves, patch]):
                if pixel >= 0:
                    early = tap_sums[2 * i * batch_size + batch_index]
                    late = tap_sums[(2 * i + 1) * batch_size + batch_index]
                    image[pixel] = early + late


def _make_drain_slots(batch_size: int) -> Callable[..., None]:
    tap_floats = 2 * batch_size
    slot_floats = 4 * batch_size
    n_pairs = _COMPLEX_LANES // batch_size  # in a trace group

    @jit_helper
    def drain_slots(
        workspace: ScatterWorkspace, fft_buffer: Array, trace_group: int, fft_length: int, _: int
    ) -> None:
        slots = workspace.slots
        pair_stride = workspace.slots_per_pair * slot_floats
        group_offset = trace_group * n_pairs * pair_stride
        zero = broadcast_scalar(0, LANES)
        previous_late = zero
        n_samples = min(workspace.slots_per_pair, fft_length)
        for sample in range(n_samples):
            low_offset = group_offset + sample * slot_floats
            high_offset = low_offset + n_pairs // 2 * pair_stride
            low = load_strided(slots, low_offset, pair_stride, slot_floats)
            high = load_strided(slots, high_offset, pair_stride, slot_floats)
            early, late = deinterleave(low, high, tap_floats)
            store(fft_buffer, sample * LANES, early + previous_late)
            previous_late = late
        for sample in range(n_samples, fft_length):
            store(fft_buffer, sample * LANES, zero)
        for offset in range(group_offset, (trace_group + 1) * n_pairs * pair_stride, slot_floats):
            store(slots, offset, broadcast_scalar(0, slot_floats))

    return drain_slots


def _make_fill_slots(batch_size: int) -> Callable[..., None]:
    tap_floats = 2 * batch_size
    slot_floats = 4 * batch_size
    n_pairs = _COMPLEX_LANES // batch_size  # in a trace group

    @jit_helper
    def fill_slots(
        workspace: ScatterWorkspace, fft_buffer: Array, trace_group: int, _: int, __: int
    ) -> None:
        slots = workspace.slots
        pair_stride = workspace.slots_per_pair * slot_floats
        for sample in range(workspace.slots_per_pair - 1):
            early = load(fft_buffer, sample * LANES, LANES, LANES)
            late = load(fft_buffer, (sample + 1) * LANES, LANES, LANES)
            low, high = interleave(early, late, tap_floats)
            low_offset = trace_group * n_pairs * pair_stride + sample * slot_floats
            high_offset = low_offset + n_pairs // 2 * pair_stride
            store_strided(slots, low_offset, pair_stride, slot_floats, low)
            store_strided(slots, high_offset, pair_stride, slot_floats, high)

    return fill_slots


#: Sum one trace group's taps into the lanes of `fft_buffer`, and zero its slots.
_drain_slots = make_batch_dispatcher(_make_drain_slots)
#: The adjoint: copy each sample of `fft_buffer` to both of its taps.
_fill_slots = make_batch_dispatcher(_make_fill_slots)


@jit_inline
def _transpose_vectors(rows: Any) -> Any:
    """Return the transpose of an 8 x 8 complex matrix that is a tuple of row vectors."""
    for _ in range(3):
        even0, odd0 = deinterleave(rows[0], rows[1], 2)
        even1, odd1 = deinterleave(rows[2], rows[3], 2)
        even2, odd2 = deinterleave(rows[4], rows[5], 2)
        even3, odd3 = deinterleave(rows[6], rows[7], 2)
        rows = even0, even1, even2, even3, odd0, odd1, odd2, odd3
    return rows


@jit_inline
def _load_eight_vectors(array: Array, offset: int, stride: int, period: int) -> Any:
    """Return eight vectors `stride` floats apart. Negative offsets wrap around by `period`."""

    def load_row(row: int) -> Any:
        row_offset = offset + row * stride
        return load(array, row_offset + period * (row_offset < 0), LANES, LANES)

    return (
        load_row(0),
        load_row(1),
        load_row(2),
        load_row(3),
        load_row(4),
        load_row(5),
        load_row(6),
        load_row(7),
    )


@jit_inline
def _load_four_vectors(array: Array, offset: int, stride: int) -> Any:
    """Return four vectors `stride` floats apart."""
    return (
        load(array, offset, LANES, LANES),
        load(array, offset + stride, LANES, LANES),
        load(array, offset + 2 * stride, LANES, LANES),
        load(array, offset + 3 * stride, LANES, LANES),
    )


@jit_helper
def _extract_bins(
    skeleton: SkeletonWorkspace, fft_buffer: Array, trace_group: int, batch_size: int
) -> None:
    """Copy the slab's bins from `fft_buffer` to `block_spectra`, scaled by `bin_gains`."""
    for bin_offset in range(0, len(skeleton.bin_gains), LANES):
        fft_offset = (bin_offset // 2 - skeleton.centre_bin) * LANES
        fft_floats = len(skeleton.twiddle_factors) * LANES
        spectra = _transpose_vectors(_load_eight_vectors(fft_buffer, fft_offset, LANES, fft_floats))
        gain = load(skeleton.bin_gains, bin_offset, LANES, LANES)
        offset = bin_offset * PAIRS_PER_BLOCK * batch_size + trace_group * _COMPLEX_LANES * LANES
        for i in range(_COMPLEX_LANES):
            store(skeleton.block_spectra, offset + i * LANES, multiply_complex(spectra[i], gain))


@jit_helper
def _insert_bins(
    skeleton: SkeletonWorkspace, fft_buffer: Array, trace_group: int, batch_size: int
) -> None:
    """Apply the adjoint of `_extract_bins`, negating frequencies so that `fft` is the inverse."""
    fft_length = len(skeleton.twiddle_factors)
    n_bins = len(skeleton.bin_gains) // 2
    for fft_bin in range(skeleton.centre_bin + 1, skeleton.centre_bin + 1 + fft_length - n_bins):
        store(fft_buffer, fft_bin * LANES, broadcast_scalar(0, LANES))
    for bin_offset in range(0, len(skeleton.bin_gains), LANES):
        offset = bin_offset * PAIRS_PER_BLOCK * batch_size + trace_group * _COMPLEX_LANES * LANES
        bins = _transpose_vectors(_load_eight_vectors(skeleton.block_spectra, offset, LANES, 0))
        for i in range(_COMPLEX_LANES):
            signed_bin = skeleton.centre_bin - bin_offset // 2 - i
            gain = load(skeleton.bin_gains, bin_offset + 2 * i, 2, LANES)
            fft_bin = signed_bin + fft_length * (signed_bin < 0)
            store(fft_buffer, fft_bin * LANES, multiply_complex(bins[i], conjugate(gain)))


@jit_helper
def _encode_block(
    skeleton: SkeletonWorkspace,
    patch_spectra: Array,
    weight_row: int,
    batch_index: int,
    batch_size: int,
    tx_start: int,
    rx_start: int,
) -> None:
    """Apply the transmit weights to one image's `block_spectra`, and add to `patch_spectra`.

    By reciprocity, a block off the diagonal also serves with transmit and receive swapped. With no
    weights, the pairs' spectra are copied.

    Args:
        weight_row: The index on the first axis of `transmit_weights`.
        tx_start, rx_start: The first skeleton element of each of the block's two groups.
    """
    block = skeleton.block_spectra
    weights = skeleton.transmit_weights
    spectrum_floats = len(skeleton.bin_gains)
    pair_stride = batch_size * LANES
    _, n_rows, row_floats = patch_spectra.shape
    n_columns = row_floats // BIN_BLOCK_FLOATS
    for bin_offset in range(0, spectrum_floats, LANES):
        block_offset = bin_offset * PAIRS_PER_BLOCK * batch_size + batch_index * LANES
        bin_block = bin_offset // BIN_BLOCK_FLOATS
        patch_offset = bin_block * n_rows * row_floats + bin_offset % BIN_BLOCK_FLOATS
        if tx_start == rx_start:  # mirror the upper triangle
            for tx in range(ELEMENT_GROUP_SIZE):
                for rx in range(tx):
                    upper_offset = block_offset + (ELEMENT_GROUP_SIZE * rx + tx) * pair_stride
                    lower_offset = block_offset + (ELEMENT_GROUP_SIZE * tx + rx) * pair_stride
                    store(block, lower_offset, load(block, upper_offset, LANES, LANES))
        for is_swapped in range(1 + (tx_start != rx_start)):
            first_tx, first_rx = (rx_start, tx_start) if is_swapped else (tx_start, rx_start)
            tx_stride = pair_stride if is_swapped else ELEMENT_GROUP_SIZE * pair_stride
            rx_stride = ELEMENT_GROUP_SIZE * pair_stride if is_swapped else pair_stride
            if not len(weights):
                for rx in range(ELEMENT_GROUP_SIZE):
                    for tx in range(ELEMENT_GROUP_SIZE):
                        pair_offset = block_offset + tx * tx_stride + rx * rx_stride
                        value = load(block, pair_offset, LANES, LANES)
                        row_offset = patch_offset + (first_rx + rx) * row_floats
                        store(patch_spectra, row_offset + (first_tx + tx) * BIN_BLOCK_FLOATS, value)
                continue
            for column in range(n_columns):
                weight_index = (weight_row * n_rows + first_tx) * n_columns + column
                weight_offset = weight_index * spectrum_floats + bin_offset
                tx_weights = _load_four_vectors(weights, weight_offset, n_columns * spectrum_floats)
                for rx in range(ELEMENT_GROUP_SIZE):
                    real_sum = imag_sum = broadcast_scalar(-0.0, LANES)
                    for tx in range(ELEMENT_GROUP_SIZE):
                        pair_offset = block_offset + tx * tx_stride + rx * rx_stride
                        value = load(block, pair_offset, LANES, LANES)
                        real_sum = real_sum + value * broadcast_component(tx_weights[tx], 0)
                        imag_sum = imag_sum + value * broadcast_component(tx_weights[tx], 1)
                    offset = patch_offset + (first_rx + rx) * row_floats + column * BIN_BLOCK_FLOATS
                    accumulate_vector(patch_spectra, offset, real_sum + multiply_by_i(imag_sum))


@jit_helper
def _encode_block_adjoint(
    skeleton: SkeletonWorkspace,
    patch_spectra: Array,
    weight_row: int,
    batch_index: int,
    batch_size: int,
    tx_start: int,
    rx_start: int,
) -> None:
    """Overwrite one image's `block_spectra` with the adjoint of `_encode_block`."""
    block = skeleton.block_spectra
    weights = skeleton.transmit_weights
    spectrum_floats = len(skeleton.bin_gains)
    pair_stride = batch_size * LANES
    _, n_rows, row_floats = patch_spectra.shape
    n_columns = row_floats // BIN_BLOCK_FLOATS
    weight_stride = n_columns * spectrum_floats
    zero = broadcast_scalar(-0.0, LANES)
    for bin_offset in range(0, spectrum_floats, LANES):
        block_offset = bin_offset * PAIRS_PER_BLOCK * batch_size + batch_index * LANES
        bin_block = bin_offset // BIN_BLOCK_FLOATS
        patch_offset = bin_block * n_rows * row_floats + bin_offset % BIN_BLOCK_FLOATS
        rx_row_offset = patch_offset + rx_start * row_floats
        for tx in range(ELEMENT_GROUP_SIZE):
            tx_element = tx_start + tx
            tx_row_offset = patch_offset + tx_element * row_floats
            if len(weights):
                sums = zero, zero, zero, zero
                for column in range(n_columns):
                    weight_index = weight_row * n_rows * n_columns + column
                    weight_offset = weight_index * spectrum_floats + bin_offset
                    column_offset = column * BIN_BLOCK_FLOATS
                    rx_weights = _load_four_vectors(
                        weights, weight_offset + rx_start * weight_stride, weight_stride
                    )
                    rx_echoes = _load_four_vectors(
                        patch_spectra, rx_row_offset + column_offset, row_floats
                    )
                    tx_weight = load(
                        weights, weight_offset + tx_element * weight_stride, LANES, LANES
                    )
                    tx_echo = load(patch_spectra, tx_row_offset + column_offset, LANES, LANES)
                    sums = (
                        _add_reciprocal_terms(
                            sums[0], rx_weights[0], rx_echoes[0], tx_weight, tx_echo
                        ),
                        _add_reciprocal_terms(
                            sums[1], rx_weights[1], rx_echoes[1], tx_weight, tx_echo
                        ),
                        _add_reciprocal_terms(
                            sums[2], rx_weights[2], rx_echoes[2], tx_weight, tx_echo
                        ),
                        _add_reciprocal_terms(
                            sums[3], rx_weights[3], rx_echoes[3], tx_weight, tx_echo
                        ),
                    )
            else:
                upper = _load_four_vectors(
                    patch_spectra, tx_row_offset + rx_start * BIN_BLOCK_FLOATS, BIN_BLOCK_FLOATS
                )
                lower = _load_four_vectors(
                    patch_spectra, rx_row_offset + tx_element * BIN_BLOCK_FLOATS, row_floats
                )
                sums = (
                    upper[0] + lower[0],
                    upper[1] + lower[1],
                    upper[2] + lower[2],
                    upper[3] + lower[3],
                )
            for rx in range(ELEMENT_GROUP_SIZE):
                # An element paired with itself was counted twice.
                scale = broadcast_scalar(0.5 if tx_element == rx_start + rx else 1.0, LANES)
                pair_offset = block_offset + (ELEMENT_GROUP_SIZE * tx + rx) * pair_stride
                store(block, pair_offset, sums[rx] * scale)


@jit_inline
def _add_reciprocal_terms(
    total: Any, rx_weight: Any, rx_echo: Any, tx_weight: Any, tx_echo: Any
) -> Any:
    """Return total + rx_echo·conj(tx_weight) + tx_echo·conj(rx_weight)."""
    rx_real_term = broadcast_component(rx_echo, 0) * conjugate(tx_weight)
    rx_imag_term = broadcast_component(rx_echo, 1) * multiply_by_i(conjugate(tx_weight))
    rx_term = rx_real_term + rx_imag_term
    return total + (
        rx_term
        + broadcast_component(rx_weight, 0) * tx_echo
        - broadcast_component(rx_weight, 1) * multiply_by_i(tx_echo)
    )
