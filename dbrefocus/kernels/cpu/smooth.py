"""The CPU kernel for a Gaussian-weighted moving average, with its accumulators in registers."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dbrefocus.kernels.cpu.compile import jit_inline, jit_kernel
from dbrefocus.kernels.cpu.simd import WIDE_LANES, broadcast_scalar, load, store
from dbrefocus.kernels.cpu.tasks import Array, choose_task_count, parallel_for, to_flat_floats

_TILE_FLOATS = 4 * WIDE_LANES  # outputs that are accumulated together


def smooth(values: Tensor, width: float) -> Tensor:
    """Smooth `values` (batch, row, column) along axis 1. See `reference.smooth`."""
    values = values.float().contiguous()
    out = torch.empty_like(values)
    n_tasks = choose_task_count(values.numel())
    weights, gains = _compute_window(values.shape[1], width)
    operands = to_flat_floats(values), to_flat_floats(out), tuple(values.shape), weights, gains
    kernel = _smooth_long_rows if values.shape[2] >= _TILE_FLOATS else _smooth_short_rows
    parallel_for(lambda task: kernel(task, n_tasks, *operands), n_tasks)
    return out


@lru_cache(256)
def _compute_window(n_rows: int, width: float) -> tuple[Array, Array]:
    """Return the Gaussian weights, and for each row the reciprocal of their in-bounds sum."""
    radius = min(int(2.5 * width) + 1, n_rows - 1)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / width) ** 2)
    weight_sums = np.convolve(np.ones(n_rows), weights)[radius : radius + n_rows]
    return weights.astype(np.float32), (1 / weight_sums).astype(np.float32)


@jit_kernel
def _smooth_long_rows(
    task: int,
    n_tasks: int,
    values: Array,
    out: Array,
    shape: tuple[int, ...],
    weights: Array,
    gains: Array,
) -> None:
    """Smooth rows of at least `_TILE_FLOATS`. A row's last tile overlaps the one before it."""
    batch_size, n_rows, n_columns = shape
    radius = len(weights) // 2
    n_tiles = -(-n_columns // _TILE_FLOATS)
    n_jobs = batch_size * n_tiles
    for job in range(task * n_jobs // n_tasks, (task + 1) * n_jobs // n_tasks):
        column = min(job % n_tiles * _TILE_FLOATS, n_columns - _TILE_FLOATS)
        tile_offset = job // n_tiles * n_rows * n_columns + column
        for row in range(n_rows):
            start_tap = max(radius - row, 0)
            stop_tap = min(len(weights), n_rows + radius - row)
            window_offset = tile_offset + (row - radius) * n_columns
            sums = _sum_taps(values, window_offset, n_columns, weights, start_tap, stop_tap)
            store(out, tile_offset + row * n_columns, sums * load(gains, row, 1, _TILE_FLOATS))


@jit_kernel
def _smooth_short_rows(
    task: int,
    n_tasks: int,
    values: Array,
    out: Array,
    shape: tuple[int, ...],
    weights: Array,
    gains: Array,
) -> None:
    """Smooth a zero-padded copy of each matrix, so that a tile can span several rows."""
    batch_size, n_rows, n_columns = shape
    radius = len(weights) // 2
    matrix_size = n_rows * n_columns
    repeated_gains = gains.repeat(n_columns)
    padded = np.zeros(matrix_size + 2 * radius * n_columns + _TILE_FLOATS, np.float32)
    sums = np.empty(matrix_size + _TILE_FLOATS, np.float32)
    for matrix in range(task * batch_size // n_tasks, (task + 1) * batch_size // n_tasks):
        source = values[matrix * matrix_size :]
        target = out[matrix * matrix_size :]
        interior = padded[radius * n_columns :]
        for index in range(matrix_size):
            interior[index] = source[index]
        for offset in range(0, matrix_size, _TILE_FLOATS):
            store(sums, offset, _sum_taps(padded, offset, n_columns, weights, 0, len(weights)))
        for index in range(matrix_size):
            target[index] = sums[index] * repeated_gains[index]


@jit_inline
def _sum_taps(
    values: Array, offset: int, stride: int, weights: Array, start_tap: int, stop_tap: int
) -> Any:
    """Return the sum over the taps of `weights[tap]` times the tile at `offset + tap * stride`."""
    sums = broadcast_scalar(0, _TILE_FLOATS)
    for tap in range(start_tap, stop_tap):
        tile = load(values, offset + tap * stride, _TILE_FLOATS, _TILE_FLOATS)
        sums = sums + tile * load(weights, tap, 1, _TILE_FLOATS)
    return sums
