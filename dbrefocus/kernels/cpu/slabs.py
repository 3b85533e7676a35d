"""The CPU kernels `echo` and `echo_adjoint`, which partition a slab's patches among threads."""

import math
import threading
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from dbrefocus.kernels.cpu.blocks import (
    PAIRS_PER_BLOCK,
    create_scatter_workspace,
    split_into_batches,
)
from dbrefocus.kernels.cpu.fft import compute_twiddle_factors
from dbrefocus.kernels.cpu.interpolation import (
    InterpolationWorkspace,
    interpolate_to_elements,
    interpolate_to_elements_adjoint,
)
from dbrefocus.kernels.cpu.simd import LANES
from dbrefocus.kernels.cpu.skeleton import (
    BIN_BLOCK_FLOATS,
    SkeletonWorkspace,
    scatter_to_skeleton,
    scatter_to_skeleton_adjoint,
)
from dbrefocus.kernels.cpu.tasks import Array, allocate_aligned, parallel_for, to_flat_floats
from dbrefocus.kernels.slab import BIN_BLOCK_SIZE, Slab

#: The size limit of one thread's skeleton spectra. Patches are processed in chunks that fit.
_MAX_BUFFER_FLOATS = 2**22
#: Keeps that buffer between calls, because faulting in new pages costs more than filling them.
_thread_state = threading.local()


def echo(slab: Slab, weights: Tensor | None, images: Tensor) -> Tensor:
    """Return the echo spectra of `images` at the elements. See `Slab` for the shapes."""
    slab.check_operands(weights, images)
    task_patches = _partition_patches(slab)
    shape = len(images), *slab.get_echo_shape(weights)
    task_echoes = [images.new_empty(shape) for _ in task_patches]
    _apply_operator(slab, weights, images, task_echoes, task_patches, is_adjoint=False)
    return reduce(Tensor.add_, task_echoes)


def echo_adjoint(slab: Slab, weights: Tensor | None, echoes: Tensor, images: Tensor) -> Tensor:
    """Write the adjoint of `echo` over the slab's pixels of `images`, and return `images`."""
    slab.check_operands(weights, images, echoes)
    task_patches = _partition_patches(slab)
    task_echoes = [echoes] * len(task_patches)
    _apply_operator(slab, weights, images, task_echoes, task_patches, is_adjoint=True)
    return images


def _partition_patches(slab: Slab) -> list[Array]:
    """Return each task's patch indices, balanced by `n_skeleton_elements` in serpentine order.

    One thread runs every stage of a patch, since cores may have no cache in common.
    """
    order = np.argsort(-slab.n_skeleton_elements.numpy(), kind="stable")
    n_tasks = min(torch.get_num_threads(), len(order))
    cycle_position = np.arange(len(order)) % (2 * n_tasks)
    assigned_task = np.minimum(cycle_position, 2 * n_tasks - 1 - cycle_position)
    return [order[assigned_task == task] for task in range(n_tasks)]


def _apply_operator(
    slab: Slab,
    weights: Tensor | None,
    images: Tensor,
    task_echoes: list[Tensor],
    task_patches: list[Array],
    is_adjoint: bool,
) -> None:
    """Run one task for each entry of `task_patches`, between `images` and its `task_echoes`."""
    # Tensors are converted to NumPy once, on the calling thread. The tasks allocate only scratch.
    n_halves, n_patches, n_pixels = slab.pixel_indices.shape
    n_rows, max_rank = slab.interpolation_matrix.shape[1:]
    is_multistatic = weights is None
    row_floats = (max_rank if weights is None else weights.shape[2]) * BIN_BLOCK_FLOATS
    patch_shape = slab.n_bins // BIN_BLOCK_SIZE, max_rank, row_floats
    # Multistatic rows have an odd number of bin blocks, to avoid cache conflicts within a column.
    element_row_floats = (n_rows + 1) * BIN_BLOCK_FLOATS if is_multistatic else row_floats

    n_skeleton_elements = slab.n_skeleton_elements.numpy()
    transmit_weights = np.empty(0, np.float32) if weights is None else to_flat_floats(weights)
    pixel_indices = slab.pixel_indices.numpy()
    bin_gains = to_flat_floats(slab.bin_gains)
    twiddle_factors = compute_twiddle_factors(slab.trace_length)
    table_shape = n_halves, n_patches, n_rows, -1
    interpolation_matrices = to_flat_floats(slab.interpolation_matrix).reshape(table_shape)
    fine_phasors = to_flat_floats(slab.fine_phasors).reshape(table_shape)
    coarse_phasors = to_flat_floats(slab.coarse_phasors).reshape(table_shape)
    active_element_ranges = slab.active_element_range.numpy().reshape(n_halves, -1, 2)
    image_array = images.numpy()
    echo_arrays = [
        to_flat_floats(echoes).reshape(len(echoes), -1, 2 * slab.n_bins) for echoes in task_echoes
    ]

    def create_interpolation_workspace() -> InterpolationWorkspace:
        return InterpolationWorkspace(
            interpolation_matrices=interpolation_matrices,
            fine_phasors=fine_phasors,
            coarse_phasors=coarse_phasors,
            active_element_ranges=active_element_ranges,
            n_skeleton_elements=n_skeleton_elements,
            n_elements=slab.n_elements,
            is_multistatic=is_multistatic,
            delay_phasors=_allocate_matrix(n_rows, BIN_BLOCK_FLOATS),
            undelayed_column=_allocate_matrix(n_rows, BIN_BLOCK_FLOATS),
            one_sided_spectra=_allocate_matrix(n_rows, row_floats if is_multistatic else 0),
            element_spectra=_allocate_matrix(n_rows, element_row_floats),
        )

    def create_skeleton_workspace(batch_size: int) -> SkeletonWorkspace:
        return SkeletonWorkspace(
            pixel_indices=pixel_indices,
            n_skeleton_elements=n_skeleton_elements,
            centre_bin=slab.centre_bin,
            bin_gains=bin_gains,
            twiddle_factors=twiddle_factors,
            transmit_weights=transmit_weights,
            fft_buffers=_allocate_matrix(2, (slab.trace_length | 1) * LANES),
            block_spectra=allocate_aligned(2 * slab.n_bins * PAIRS_PER_BLOCK * batch_size),
            pixel_values=allocate_aligned(4 * n_pixels * batch_size),
        )

    def run_task(task: int) -> None:
        interpolation = create_interpolation_workspace()
        for batch in split_into_batches(len(images), max_batch_size=4 // n_halves):
            batch_size = (batch.stop - batch.start) * n_halves
            batch_images = image_array[batch]
            batch_echoes = echo_arrays[task][batch]
            scattering = create_scatter_workspace(slab.travel_table, batch_size)
            skeleton = create_skeleton_workspace(batch_size)
            chunk_size = max(_MAX_BUFFER_FLOATS // (batch_size * math.prod(patch_shape)), 1)
            for start in range(0, len(task_patches[task]), chunk_size):
                patches = task_patches[task][start : start + chunk_size]
                spectra = _get_thread_buffer(batch_size, len(patches), *patch_shape)
                if is_adjoint:
                    interpolate_to_elements_adjoint(patches, interpolation, spectra, batch_echoes)
                    scatter_to_skeleton_adjoint(
                        patches, scattering, skeleton, batch_images, spectra
                    )
                else:
                    scatter_to_skeleton(patches, scattering, skeleton, batch_images, spectra)
                    accumulate = start > 0
                    interpolate_to_elements(
                        patches, interpolation, spectra, batch_echoes, accumulate
                    )

    parallel_for(run_task, len(task_patches))


def _allocate_matrix(n_rows: int, row_floats: int) -> Array:
    return allocate_aligned(n_rows * row_floats).reshape(n_rows, row_floats)


def _get_thread_buffer(*shape: int) -> Array:
    """Return an uninitialised view of this thread's buffer, which grows as needed."""
    n_floats = math.prod(shape)
    if len(getattr(_thread_state, "buffer", ())) < n_floats:
        _thread_state.buffer = allocate_aligned(n_floats)
    return _thread_state.buffer[:n_floats].reshape(shape)
