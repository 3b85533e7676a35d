"""The CPU kernel for one solver iteration: one pass for the inner products, and one to update."""

import numba
import numpy as np
from torch import Tensor

from dbrefocus.kernels.cpu.compile import jit_kernel
from dbrefocus.kernels.cpu.tasks import Array, choose_task_count, parallel_for
from dbrefocus.kernels.descent import ABSOLUTE_RIDGE, RELATIVE_RIDGE, check_descent_operands

_CHUNK_FLOATS = 2048  # each chunk is summed in float32, and the chunks' sums in float64


def descend(
    basis: Tensor,
    echoes: Tensor,
    weighted: Tensor,
    variance: Tensor,
    frame_weight: float,
    in_step: bool,
) -> None:
    """Take the optimal step in the span of `basis`, in place. See `reference.descend`."""
    check_descent_operands(basis, echoes, weighted, variance)
    operands = basis.numpy(), echoes.numpy(), weighted.numpy()
    n_tasks = choose_task_count(echoes.numel())
    task_products = np.zeros((n_tasks, 2, len(basis), 3, 4))

    def accumulate_task_products(task: int) -> None:
        _accumulate_products(task, n_tasks, *operands, variance.numpy(), task_products[task])

    parallel_for(accumulate_task_products, n_tasks)
    prior_products, data_products = task_products.sum(axis=0)
    prior_products[..., 3] = -prior_products[..., 2]
    system = prior_products + frame_weight * data_products
    if in_step:
        system = np.broadcast_to(system.sum(axis=0), system.shape)
    coefficients = _solve_normal_equations(system)
    parallel_for(lambda task: _apply_step(task, n_tasks, *operands, coefficients), n_tasks)


def _solve_normal_equations(system: Array) -> Array:
    """Return the float32 solutions (frame, 3) of the augmented matrices `system` (frame, 3, 4).

    Only the upper triangle is read. Cramer's rule propagates a frame's NaN instead of raising.
    """
    gram = np.triu(system[..., :3]) + np.triu(system[..., :3], 1).mT
    gram = gram * (1 + RELATIVE_RIDGE * np.eye(3)) + ABSOLUTE_RIDGE * np.eye(3)
    with np.errstate(all="ignore"):
        cofactors = np.cross(gram[:, [1, 2, 0]], gram[:, [2, 0, 1]])
        numerators = (cofactors * system[:, None, :, 3]).sum(axis=2)
        determinants = (cofactors * gram).sum(axis=2)
        return (numerators / determinants).astype(np.float32)


@jit_kernel
def _accumulate_products(
    task: int,
    n_tasks: int,
    basis: Array,
    echoes: Array,
    weighted: Array,
    variance: Array,
    products: Array,
) -> None:
    """Add one task's chunks to the upper triangles of `products` (prior or data, frame, 3, 4)."""
    scaled_basis = np.empty((3, _CHUNK_FLOATS), np.float32)
    precision = np.empty(_CHUNK_FLOATS, np.float32)
    for frame in range(len(basis)):
        for start in range(task * _CHUNK_FLOATS, basis.shape[2], n_tasks * _CHUNK_FLOATS):
            n_floats = min(_CHUNK_FLOATS, basis.shape[2] - start)
            chunk_variance = variance[start // 2 :]
            for pixel in range(n_floats // 2):
                pixel_precision = np.float32(1) / chunk_variance[pixel]
                precision[2 * pixel] = precision[2 * pixel + 1] = pixel_precision
            for i in range(3):
                row = basis[frame, i, start:]
                for index in range(n_floats):
                    scaled_basis[i, index] = row[index] * precision[index]
                for j in range(i, 3):
                    products[0, frame, i, j] += _compute_dot_product(
                        scaled_basis[i, :n_floats], basis[frame, j, start:]
                    )
        for start in range(task * _CHUNK_FLOATS, echoes.shape[2], n_tasks * _CHUNK_FLOATS):
            for i in range(3):
                for j in range(i, 4):
                    products[1, frame, i, j] += _compute_dot_product(
                        weighted[frame, i, start : start + _CHUNK_FLOATS], echoes[frame, j, start:]
                    )


@numba.njit(fastmath={"reassoc", "contract"})
def _compute_dot_product(a: Array, b: Array) -> np.float32:
    """Return the dot product of `a` with the first `len(a)` values of `b`."""
    total = np.float32(0)
    for index in range(len(a)):
        total += a[index] * b[index]
    return total


@jit_kernel
def _apply_step(
    task: int, n_tasks: int, basis: Array, echoes: Array, weighted: Array, coefficients: Array
) -> None:
    """Update the step, solution and residual rows in one task's chunks."""
    for rows in (basis, echoes, weighted):
        for frame in range(len(rows)):
            for start in range(task * _CHUNK_FLOATS, rows.shape[2], n_tasks * _CHUNK_FLOATS):
                direction = rows[frame, 0, start:]
                step = rows[frame, 1, start:]
                solution = rows[frame, 2, start:]
                n_floats = min(_CHUNK_FLOATS, len(direction))
                alpha, beta, gamma = coefficients[frame]
                for i in range(n_floats):
                    step[i] = alpha * direction[i] + beta * step[i] + gamma * solution[i]
                    solution[i] += step[i]
                if rows.shape[1] == 4:
                    residual = rows[frame, 3, start:]
                    for i in range(n_floats):
                        residual[i] -= step[i]
