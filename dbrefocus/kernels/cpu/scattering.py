"""The CPU kernels `scatter` and `delay_and_sum`, over all element pairs of a `TravelTable`."""

from collections.abc import Callable

import numba
import numpy as np
import torch
from torch import Tensor

from dbrefocus.kernels.cpu.blocks import (
    PAIRS_PER_BLOCK,
    ScatterWorkspace,
    create_scatter_workspace,
    scatter_block,
    split_into_batches,
    sum_block,
)
from dbrefocus.kernels.cpu.compile import jit_kernel
from dbrefocus.kernels.cpu.tasks import Array, parallel_for, to_flat_floats
from dbrefocus.kernels.table import ELEMENT_GROUP_SIZE, TravelTable

#: Each thread gets one more task for this many pixels times element groups squared.
_WORK_PER_EXTRA_TASK = 10_000_000
_MAX_TASKS_PER_THREAD = 6


def scatter(table: TravelTable, image: Tensor, out: Tensor) -> Tensor:
    """Overwrite and return `out` (batch, trace, sample): the traces of `image` (batch, pixel)."""
    table.check_operands(image, out)
    for batch in split_into_batches(len(image)):
        task_images = [to_flat_floats(image[batch].T)] * _choose_block_task_count(table)
        _run_block_tasks(_scatter_blocks, table, task_images, out[batch])
    return out


def delay_and_sum(table: TravelTable, traces: Tensor) -> Tensor:
    """Return the adjoint of `scatter`: an image (batch, pixel) from (batch, trace, sample)."""
    table.check_operands(traces=traces)
    image = traces.new_empty(len(traces), table.n_pixels)
    for batch in split_into_batches(len(traces)):
        batch_traces = traces[batch].resolve_conj().contiguous()
        n_tasks = _choose_block_task_count(table)
        sums = traces.new_zeros(n_tasks, table.n_pixels, 2, len(batch_traces))
        task_images = [to_flat_floats(task_sums) for task_sums in sums]
        _run_block_tasks(_sum_blocks, table, task_images, batch_traces)
        early_taps, late_taps = sums.sum(dim=0).unbind(1)
        image[batch] = torch.add(early_taps, late_taps).T
    return image


def _choose_block_task_count(table: TravelTable) -> int:
    """Return several tasks per thread for a large table, so that a slow core delays no other."""
    work = table.n_pixels * table.delay.shape[1] ** 2
    return torch.get_num_threads() * min(1 + work // _WORK_PER_EXTRA_TASK, _MAX_TASKS_PER_THREAD)


def _run_block_tasks(
    kernel: Callable[..., None], table: TravelTable, task_images: list[Array], traces: Tensor
) -> None:
    """Assign the blocks of 4 x 4 pairs round-robin to one task for each of `task_images`."""
    n_patches, n_groups = table.delay.shape[:2]
    n_tasks = len(task_images)
    # Each row is (patch, tx_group, rx_group), with tx_group <= rx_group.
    blocks = np.argwhere(np.triu(np.ones((n_patches, n_groups, n_groups))))

    def run_task(task: int) -> None:
        task_blocks = blocks[task::n_tasks].copy()
        workspace = create_scatter_workspace(table, len(traces))
        image = task_images[task].reshape(n_patches, -1)
        kernel(task_blocks, workspace, image, traces.numpy(), table.n_elements, table.first_sample)

    parallel_for(run_task, n_tasks)


@jit_kernel
def _scatter_blocks(
    blocks: Array,
    workspace: ScatterWorkspace,
    image: Array,
    traces: Array,
    n_elements: int,
    first_sample: int,
) -> None:
    """Overwrite the traces of the pairs in `blocks`."""
    slots = workspace.slots.view(np.complex64).reshape(PAIRS_PER_BLOCK, -1)
    batch_size = workspace.batch_size
    for patch, tx_group, rx_group in blocks:
        workspace.slots[:] = 0
        scatter_block(workspace, image[patch], patch, tx_group, rx_group)
        for slot_row, trace_index in _list_block_pairs(patch, tx_group, rx_group, n_elements):
            for batch_index in range(batch_size):
                _merge_taps(
                    slots[slot_row, batch_index:],
                    batch_size,
                    workspace.slots_per_pair,
                    traces[batch_index, trace_index],
                    first_sample,
                )


@jit_kernel
def _sum_blocks(
    blocks: Array,
    workspace: ScatterWorkspace,
    sums: Array,
    traces: Array,
    n_elements: int,
    first_sample: int,
) -> None:
    """Add the delay-and-sum of the pairs in `blocks` to `sums`."""
    slots = workspace.slots.view(np.complex64).reshape(PAIRS_PER_BLOCK, -1)
    batch_size = workspace.batch_size
    for patch, tx_group, rx_group in blocks:
        workspace.slots[:] = 0
        for slot_row, trace_index in _list_block_pairs(patch, tx_group, rx_group, n_elements):
            for batch_index in range(batch_size):
                _split_taps(
                    slots[slot_row, batch_index:],
                    batch_size,
                    workspace.slots_per_pair,
                    traces[batch_index, trace_index],
                    first_sample,
                )
        sum_block(workspace, sums[patch], patch, tx_group, rx_group)


@numba.njit(inline="always")
def _list_block_pairs(
    patch: int, tx_group: int, rx_group: int, n_elements: int
) -> list[tuple[int, int]]:
    """Return the slot row and trace index of each pair of a block with tx <= rx < n_elements."""
    first_trace = patch * (n_elements * (n_elements + 1) // 2)
    rx_start = rx_group * ELEMENT_GROUP_SIZE
    rx_stop = min((rx_group + 1) * ELEMENT_GROUP_SIZE, n_elements)
    return [
        (
            tx % ELEMENT_GROUP_SIZE * ELEMENT_GROUP_SIZE + rx % ELEMENT_GROUP_SIZE,
            first_trace + tx * n_elements - tx * (tx + 1) // 2 + rx,
        )
        for tx in range(tx_group * ELEMENT_GROUP_SIZE, (tx_group + 1) * ELEMENT_GROUP_SIZE)
        for rx in range(max(tx, rx_start), rx_stop)
    ]


@numba.njit(inline="always")
def _merge_taps(
    slots: Array, batch_size: int, n_slots: int, trace: Array, first_sample: int
) -> None:
    """Set each sample of `trace` to its slot's early tap plus the previous slot's late tap.

    The last slot is empty, so no late tap is lost.
    """
    trace[:] = 0
    if 0 <= first_sample < len(trace):
        trace[first_sample] = slots[0]
    for slot in range(max(1, -first_sample), min(n_slots, len(trace) - first_sample)):
        early = np.uint64(2 * batch_size * slot)
        previous_late = early - np.uint64(batch_size)
        trace[np.uint64(first_sample + slot)] = slots[early] + slots[previous_late]


@numba.njit(inline="always")
def _split_taps(
    slots: Array, batch_size: int, n_slots: int, trace: Array, first_sample: int
) -> None:
    """Apply the adjoint of `_merge_taps`: copy each sample of `trace` to both of its taps."""
    if 0 <= first_sample < len(trace):
        slots[0] = trace[first_sample]
    for slot in range(max(1, -first_sample), min(n_slots, len(trace) - first_sample)):
        early = np.uint64(2 * batch_size * slot)
        previous_late = early - np.uint64(batch_size)
        slots[early] = slots[previous_late] = trace[np.uint64(first_sample + slot)]
