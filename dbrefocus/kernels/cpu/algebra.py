"""CPU kernels for per-frequency linear algebra. MKL is slow on batches of small matrices."""

import numpy as np
import torch
from torch import Tensor

from dbrefocus.kernels.cpu.compile import jit_kernel
from dbrefocus.kernels.cpu.simd import (
    LANES,
    WIDE_LANES,
    broadcast_scalar,
    load,
    load_partial,
    multiply_by_i,
    store,
    store_partial,
)
from dbrefocus.kernels.cpu.tasks import (
    Array,
    allocate_aligned,
    choose_task_count,
    parallel_for,
    to_flat_floats,
)

_TILE_ROWS = 4  # output rows that are accumulated in registers together


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return the complex64 product of `a` (frequency, m, k) and `b` (..., frequency, k, n)."""
    n_bins, m, k = a.shape
    n = b.shape[-1]
    if b.shape[-3:] != (n_bins, k, n) or not a.dtype == b.dtype == torch.cfloat:
        raise ValueError(
            "expected complex64 a (frequency, m, k) and b (..., frequency, k, n), got "
            f"a {a.dtype} {tuple(a.shape)} and b {b.dtype} {tuple(b.shape)}"
        )
    out = b.new_empty(*b.shape[:-2], m, n)
    operands = to_flat_floats(a), to_flat_floats(b), to_flat_floats(out)
    n_tasks = choose_task_count(2 * (b.numel() + out.numel()))
    sizes = b.shape[:-2].numel(), n_bins, m, k, 2 * n

    def run_task(task: int) -> None:
        panel = allocate_aligned((2 * k + _TILE_ROWS + 1) * WIDE_LANES)
        _multiply_matrices(task, n_tasks, *operands, sizes, panel)

    parallel_for(run_task, n_tasks)
    return out


def guidance(h: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return Hᴴ(y − Hx) and each sample's ‖y − Hx‖. See `reference.guidance`."""
    residual = y - matmul(h, x)
    gradient = matmul(h.mH, residual)
    residual_energy = torch.view_as_real(residual).square().sum(dim=(1, 2, 3, 4))
    return gradient, residual_energy.sqrt()


@jit_kernel
def _multiply_matrices(
    task: int, n_tasks: int, a: Array, b: Array, out: Array, sizes: tuple[int, ...], panel: Array
) -> None:
    """Compute one task's matrices of the product.

    `panel` is scratch: `WIDE_LANES` floats of each row of b and of i·b, then one output tile.
    """
    n_matrices, n_bins, m, k, row_floats = sizes
    scratch = np.empty(LANES, np.float32)
    for matrix in range(task * n_matrices // n_tasks, (task + 1) * n_matrices // n_tasks):
        for column in range(0, row_floats, WIDE_LANES):
            for inner in range(k):
                for lane in range(0, WIDE_LANES, LANES):
                    b_offset = (matrix * k + inner) * row_floats + column + lane
                    value = load_partial(b, b_offset, row_floats - column - lane, scratch)
                    store(panel, 2 * inner * WIDE_LANES + lane, value)
                    store(panel, (2 * inner + 1) * WIDE_LANES + lane, multiply_by_i(value))
            for row in range(0, m, _TILE_ROWS):
                # Tile rows beyond the end of `a` repeat its last row, and are not written out.
                a_offset0 = 2 * k * (matrix % n_bins * m + row)
                last_row_offset = 2 * k * (m - 1 - row)
                a_offset1 = a_offset0 + min(2 * k, last_row_offset)
                a_offset2 = a_offset0 + min(4 * k, last_row_offset)
                a_offset3 = a_offset0 + min(6 * k, last_row_offset)
                sum0 = sum1 = sum2 = sum3 = broadcast_scalar(0, WIDE_LANES)
                for term in range(2 * k):
                    panel_row = load(panel, term * WIDE_LANES, WIDE_LANES, WIDE_LANES)
                    sum0 = sum0 + panel_row * load(a, a_offset0 + term, 1, WIDE_LANES)
                    sum1 = sum1 + panel_row * load(a, a_offset1 + term, 1, WIDE_LANES)
                    sum2 = sum2 + panel_row * load(a, a_offset2 + term, 1, WIDE_LANES)
                    sum3 = sum3 + panel_row * load(a, a_offset3 + term, 1, WIDE_LANES)
                for i, row_sum in enumerate((sum0, sum1, sum2, sum3)):
                    store(panel, (2 * k + i) * WIDE_LANES, row_sum)
                for i in range(min(_TILE_ROWS, m - row)):
                    for lane in range(0, WIDE_LANES, LANES):
                        value = load(panel, (2 * k + i) * WIDE_LANES + lane, LANES, LANES)
                        out_offset = (matrix * m + row + i) * row_floats + column + lane
                        store_partial(out, out_offset, row_floats - column - lane, scratch, value)
