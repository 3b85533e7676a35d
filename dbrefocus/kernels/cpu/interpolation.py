"""CPU interpolation from the skeleton elements' spectra to every element's, and its adjoint.

Both process one block of frequency bins at a time. `skeleton.py` defines the layout of
`skeleton_spectra`. `echoes` is (image, trace, bin), as interleaved floats.
"""

from typing import Any, NamedTuple

import numpy as np

from dbrefocus.kernels.cpu.compile import jit_helper, jit_inline, jit_kernel
from dbrefocus.kernels.cpu.simd import (
    WIDE_LANES,
    accumulate_vector,
    broadcast_scalar,
    conjugate,
    load,
    multiply_complex,
    store,
)
from dbrefocus.kernels.cpu.skeleton import BIN_BLOCK_FLOATS
from dbrefocus.kernels.cpu.tasks import Array
from dbrefocus.kernels.table import ELEMENT_GROUP_SIZE

# The modes of `_transfer_bin_block`. The forward kernel relies on _ACCUMULATE == _WRITE + 1.
_READ = 0
_WRITE = 1
_ACCUMULATE = 2


class InterpolationWorkspace(NamedTuple):
    """A `Slab`'s tables as NumPy arrays, and one thread's scratch buffers for one bin block."""

    # These four have (half, patch) as their leading axes.
    interpolation_matrices: Array
    fine_phasors: Array
    coarse_phasors: Array
    active_element_ranges: Array
    n_skeleton_elements: Array
    n_elements: int
    is_multistatic: bool  # there are no transmit weights, so the echoes are of element pairs
    delay_phasors: Array  # (element, bin)
    undelayed_column: Array  # (element, bin)
    one_sided_spectra: Array  # (element, skeleton element and bin), if `is_multistatic`
    element_spectra: Array  # (receiver, transmit and bin)


@jit_kernel
def interpolate_to_elements(
    patch_indices: Array,
    workspace: InterpolationWorkspace,
    skeleton_spectra: Array,
    echoes: Array,
    accumulate: bool,
) -> None:
    """Write the sum of these patches' echoes to `echoes`, or add it if `accumulate`."""
    n_halves = len(workspace.active_element_ranges)
    row_floats = skeleton_spectra.shape[4]
    element_spectra = workspace.element_spectra
    one_sided_spectra = workspace.one_sided_spectra
    for image, bin_block in np.ndindex(len(echoes), skeleton_spectra.shape[2]):
        element_spectra[:] = 0
        for half in range(n_halves):
            for patch_position, patch in enumerate(patch_indices):
                matrix = workspace.interpolation_matrices[half, patch]
                start, stop = workspace.active_element_ranges[half, patch]
                _update_delay_phasors(workspace, half, patch, bin_block)
                patch_spectra = skeleton_spectra[image * n_halves + half, patch_position, bin_block]
                rank = workspace.n_skeleton_elements[patch]
                if not workspace.is_multistatic:
                    _interpolate_columns(
                        workspace,
                        matrix,
                        rank,
                        start,
                        stop,
                        skeleton_values=patch_spectra,
                        skeleton_offset=0,
                        skeleton_stride=row_floats,
                        column_stride=BIN_BLOCK_FLOATS,
                        n_columns=row_floats // BIN_BLOCK_FLOATS,
                        element_values=element_spectra,
                        first_column=0,
                    )
                    continue
                # Interpolate one side of each pair, then the other for the lower triangle only.
                one_sided_spectra[start:stop] = 0
                _interpolate_columns(
                    workspace,
                    matrix,
                    rank,
                    start,
                    stop,
                    skeleton_values=patch_spectra,
                    skeleton_offset=0,
                    skeleton_stride=row_floats,
                    column_stride=BIN_BLOCK_FLOATS,
                    n_columns=rank,
                    element_values=one_sided_spectra,
                    first_column=0,
                )
                for group_start in range(start, stop, ELEMENT_GROUP_SIZE):
                    _interpolate_columns(
                        workspace,
                        matrix,
                        rank,
                        group_start,
                        stop,
                        skeleton_values=one_sided_spectra,
                        skeleton_offset=group_start * row_floats,
                        skeleton_stride=BIN_BLOCK_FLOATS,
                        column_stride=row_floats,
                        n_columns=ELEMENT_GROUP_SIZE,
                        element_values=element_spectra,
                        first_column=group_start,
                    )
        _transfer_bin_block(workspace, echoes[image], bin_block, _WRITE + accumulate)


@jit_kernel
def interpolate_to_elements_adjoint(
    patch_indices: Array, workspace: InterpolationWorkspace, skeleton_spectra: Array, echoes: Array
) -> None:
    """Overwrite `skeleton_spectra` with the adjoint of `interpolate_to_elements` on `echoes`."""
    n_halves = len(workspace.active_element_ranges)
    row_floats = skeleton_spectra.shape[4]
    element_spectra = workspace.element_spectra
    one_sided_spectra = workspace.one_sided_spectra
    element_spectra[:] = 0
    for image, bin_block in np.ndindex(len(echoes), skeleton_spectra.shape[2]):
        _transfer_bin_block(workspace, echoes[image], bin_block, _READ)
        for half in range(n_halves):
            for patch_position, patch in enumerate(patch_indices):
                matrix = workspace.interpolation_matrices[half, patch]
                start, stop = workspace.active_element_ranges[half, patch]
                _update_delay_phasors(workspace, half, patch, bin_block)
                patch_spectra = skeleton_spectra[image * n_halves + half, patch_position, bin_block]
                rank = workspace.n_skeleton_elements[patch]
                if not workspace.is_multistatic:
                    _interpolate_columns_adjoint(
                        workspace,
                        matrix,
                        rank,
                        start,
                        stop,
                        skeleton_values=patch_spectra,
                        skeleton_offset=0,
                        skeleton_stride=row_floats,
                        column_stride=BIN_BLOCK_FLOATS,
                        n_columns=row_floats // BIN_BLOCK_FLOATS,
                        element_values=element_spectra,
                        first_column=0,
                    )
                    continue
                for group_start in range(start, stop, ELEMENT_GROUP_SIZE):
                    _interpolate_columns_adjoint(
                        workspace,
                        matrix,
                        rank,
                        group_start,
                        stop,
                        skeleton_values=one_sided_spectra,
                        skeleton_offset=group_start * row_floats,
                        skeleton_stride=BIN_BLOCK_FLOATS,
                        column_stride=row_floats,
                        n_columns=ELEMENT_GROUP_SIZE,
                        element_values=element_spectra,
                        first_column=group_start,
                    )
                _interpolate_columns_adjoint(
                    workspace,
                    matrix,
                    rank,
                    start,
                    stop,
                    skeleton_values=patch_spectra,
                    skeleton_offset=0,
                    skeleton_stride=row_floats,
                    column_stride=BIN_BLOCK_FLOATS,
                    n_columns=rank,
                    element_values=one_sided_spectra,
                    first_column=0,
                )


@jit_helper
def _update_delay_phasors(
    workspace: InterpolationWorkspace, half: int, patch: int, bin_block: int
) -> None:
    """Fill `workspace.delay_phasors` for one patch's active elements."""
    start, stop = workspace.active_element_ranges[half, patch]
    fine_phasors = workspace.fine_phasors[half, patch]
    coarse_phasors = workspace.coarse_phasors[half, patch]
    for element in range(start, stop):
        coarse_offset = element * coarse_phasors.shape[1] + 2 * bin_block
        coarse = load(coarse_phasors, coarse_offset, 2, BIN_BLOCK_FLOATS)
        fine = load(fine_phasors, element * BIN_BLOCK_FLOATS, BIN_BLOCK_FLOATS, BIN_BLOCK_FLOATS)
        store(workspace.delay_phasors, element * BIN_BLOCK_FLOATS, multiply_complex(fine, coarse))


@jit_helper
def _transfer_bin_block(
    workspace: InterpolationWorkspace, echoes: Array, bin_block: int, mode: int
) -> None:
    """Read one bin block of `echoes` into `element_spectra`, or write or add it from there."""
    spectra = workspace.element_spectra
    n_elements = workspace.n_elements
    is_multistatic = workspace.is_multistatic
    trace_floats = echoes.shape[1]
    echo_offset = bin_block * BIN_BLOCK_FLOATS
    for outer in range(n_elements):
        start = outer if is_multistatic else 0
        stop = n_elements if is_multistatic else spectra.shape[1] // BIN_BLOCK_FLOATS
        for inner in range(start, stop):
            receiver, transmit = (inner, outer) if is_multistatic else (outer, inner)
            offset = receiver * spectra.shape[1] + transmit * BIN_BLOCK_FLOATS
            if mode == _READ:
                value = load(echoes, echo_offset, BIN_BLOCK_FLOATS, BIN_BLOCK_FLOATS)
                store(spectra, offset, value)
            elif mode == _WRITE:
                value = load(spectra, offset, BIN_BLOCK_FLOATS, BIN_BLOCK_FLOATS)
                store(echoes, echo_offset, value)
            else:
                value = load(spectra, offset, BIN_BLOCK_FLOATS, BIN_BLOCK_FLOATS)
                accumulate_vector(echoes, echo_offset, value)
            echo_offset += trace_floats


@jit_helper
def _interpolate_columns(
    workspace: InterpolationWorkspace,
    matrix: Array,
    rank: int,
    start: int,
    stop: int,
    skeleton_values: Array,
    skeleton_offset: int,
    skeleton_stride: int,
    column_stride: int,
    n_columns: int,
    element_values: Array,
    first_column: int,
) -> None:
    """Add delay_phasors[e] · Σₛ matrix[e, s] · skeleton[s, c] to element_values[e, c].

    Args:
        rank: The number of skeleton elements s.
        start, stop: The range of elements e.
        skeleton_values: Holds skeleton[s, c] at the float offset
            `skeleton_offset + s * skeleton_stride + c * column_stride`.
        n_columns: The number of columns c.
        first_column: The column of `element_values` for c = 0.
    """
    matrix_width = matrix.shape[1]
    for column in range(n_columns):
        for group_start in range(start, stop, ELEMENT_GROUP_SIZE):
            for lane in range(0, BIN_BLOCK_FLOATS, WIDE_LANES):
                sums = _multiply_four_rows(
                    matrix,
                    matrix_offset=group_start * matrix_width,
                    row_stride=matrix_width,
                    term_stride=1,
                    values=skeleton_values,
                    value_offset=skeleton_offset + column * column_stride + lane,
                    value_stride=skeleton_stride,
                    n_terms=rank,
                )
                for i in range(ELEMENT_GROUP_SIZE):
                    element = group_start + i
                    phasor_offset = element * BIN_BLOCK_FLOATS + lane
                    phasor = load(workspace.delay_phasors, phasor_offset, WIDE_LANES, WIDE_LANES)
                    row_offset = element * element_values.shape[1]
                    offset = row_offset + (first_column + column) * BIN_BLOCK_FLOATS + lane
                    accumulate_vector(element_values, offset, multiply_complex(sums[i], phasor))


@jit_helper
def _interpolate_columns_adjoint(
    workspace: InterpolationWorkspace,
    matrix: Array,
    rank: int,
    start: int,
    stop: int,
    skeleton_values: Array,
    skeleton_offset: int,
    skeleton_stride: int,
    column_stride: int,
    n_columns: int,
    element_values: Array,
    first_column: int,
) -> None:
    """Overwrite `skeleton_values` with the adjoint of `_interpolate_columns`."""
    matrix_width = matrix.shape[1]
    undelayed = workspace.undelayed_column
    for column in range(n_columns):
        for element in range(start, stop):
            offset = element * element_values.shape[1] + (first_column + column) * BIN_BLOCK_FLOATS
            echo = load(element_values, offset, BIN_BLOCK_FLOATS, BIN_BLOCK_FLOATS)
            row_offset = element * BIN_BLOCK_FLOATS
            phasor = load(workspace.delay_phasors, row_offset, BIN_BLOCK_FLOATS, BIN_BLOCK_FLOATS)
            store(undelayed, row_offset, multiply_complex(echo, conjugate(phasor)))
        for group_start in range(0, rank, ELEMENT_GROUP_SIZE):
            for lane in range(0, BIN_BLOCK_FLOATS, WIDE_LANES):
                sums = _multiply_four_rows(
                    matrix,
                    matrix_offset=start * matrix_width + group_start,
                    row_stride=1,
                    term_stride=matrix_width,
                    values=undelayed,
                    value_offset=start * BIN_BLOCK_FLOATS + lane,
                    value_stride=BIN_BLOCK_FLOATS,
                    n_terms=stop - start,
                )
                for i in range(ELEMENT_GROUP_SIZE):
                    row_offset = skeleton_offset + (group_start + i) * skeleton_stride
                    store(skeleton_values, row_offset + column * column_stride + lane, sums[i])


@jit_inline
def _multiply_four_rows(
    matrix: Array,
    matrix_offset: int,
    row_stride: int,
    term_stride: int,
    values: Array,
    value_offset: int,
    value_stride: int,
    n_terms: int,
) -> Any:
    """Return the products of four rows of a real matrix with `n_terms` vectors of `values`."""
    sum0 = sum1 = sum2 = sum3 = broadcast_scalar(0, WIDE_LANES)
    for term in range(n_terms):
        value = load(values, value_offset + term * value_stride, WIDE_LANES, WIDE_LANES)
        offset = matrix_offset + term * term_stride
        sum0 = sum0 + value * load(matrix, offset, 1, WIDE_LANES)
        sum1 = sum1 + value * load(matrix, offset + row_stride, 1, WIDE_LANES)
        sum2 = sum2 + value * load(matrix, offset + 2 * row_stride, 1, WIDE_LANES)
        sum3 = sum3 + value * load(matrix, offset + 3 * row_stride, 1, WIDE_LANES)
    return sum0, sum1, sum2, sum3
