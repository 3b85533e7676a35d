"""Constants and operand validation that every back end's `descend` kernel uses."""

import torch
from torch import Tensor

#: Relative diagonal loading of the 3 x 3 Gram matrix. The matrix is singular in the first
#: iterations, when the basis vectors are zero and then linearly dependent.
RELATIVE_RIDGE = 1e-5
#: Absolute diagonal loading, for a basis vector that is exactly zero.
ABSOLUTE_RIDGE = 1e-30


def check_descent_operands(
    basis: Tensor, predicted_data: Tensor, weighted_data: Tensor, variance: Tensor
) -> None:
    """Raise `ValueError` for operands that a kernel would read or write out of bounds."""
    n_frames = len(basis)
    n_pixels = len(variance)
    data_shape = n_frames, 4, predicted_data.shape[-1]
    for name, operand, shape in (
        ("basis", basis, (n_frames, 3, 2 * n_pixels)),
        ("predicted_data", predicted_data, data_shape),
        ("weighted_data", weighted_data, data_shape),
        ("variance", variance, (n_pixels,)),
    ):
        if operand.shape != shape or operand.dtype != torch.float32 or not operand.is_contiguous():
            raise ValueError(
                f"{name} must be contiguous float32 of shape {shape}, got {operand.dtype} of "
                f"shape {tuple(operand.shape)} with strides {operand.stride()}"
            )
