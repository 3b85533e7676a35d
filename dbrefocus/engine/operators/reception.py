"""Decoding of recordings with a partial receive aperture, which may differ between transmits."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dbrefocus.engine.runtime.limits import check_memory
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON


class PartialApertureDecoder:
    """Solves for each receiver with the rows of H, the transmits, for which it was active.

    Receivers with the same transmits are solved together. A walking aperture has about as many
    such groups as elements, too many to store a decoder for each, so every frame factorises again.

    Args:
        receive_mask: (transmit, receiver): true where a receiver is active.
        matrix: H, as (frequency, transmit, element).
    """

    def __init__(self, receive_mask: NDArray[np.bool_], matrix: Tensor) -> None:
        self._matrix = matrix
        #: The transmit indices and the receiver indices of each group.
        self._groups: list[tuple[Tensor, Tensor]] = []
        patterns, pattern_indices = np.unique(receive_mask.T, axis=0, return_inverse=True)
        for index, pattern in enumerate(patterns):
            if pattern.any():
                transmits = torch.from_numpy(np.flatnonzero(pattern))
                receivers = torch.from_numpy(np.flatnonzero(pattern_indices == index))
                self._groups.append((transmits.to(matrix.device), receivers.to(matrix.device)))
        check_memory("decoding each receiver", 64 * matrix.numel())

    def decode_spectrum(self, spectrum: Tensor, damping: Tensor, truncate: bool = False) -> Tensor:
        """Decode (..., frequency, transmit, receiver) to (..., frequency, element, receiver).

        `damping` (frequency,) is added to the squared singular values. With `truncate`, those
        below it are dropped instead. Receivers that are never active get zeros.
        """
        n_elements = self._matrix.shape[2]
        damping = damping.double()[:, None] + DIVISION_EPSILON
        decoded = spectrum.new_zeros(*spectrum.shape[:-2], n_elements, spectrum.shape[-1])
        for transmits, receivers in self._groups:
            matrix = self._matrix.index_select(1, transmits).to(torch.cdouble)
            data = spectrum.index_select(-1, receivers).index_select(-2, transmits).to(matrix.dtype)
            # Use the smaller of the two Gram matrices.
            if len(transmits) > n_elements:
                solution = _solve_regularised(
                    matrix.mH @ matrix, matrix.mH @ data, damping, truncate
                )
            else:
                solution = matrix.mH @ _solve_regularised(
                    matrix @ matrix.mH, data, damping, truncate
                )
            decoded[..., receivers] = solution.to(decoded.dtype)
        return decoded


def _solve_regularised(
    gram: Tensor, right_hand_side: Tensor, damping: Tensor, truncate: bool
) -> Tensor:
    """Solve with `gram` truncated at `damping` (frequency, 1), or else damped in place by it."""
    if truncate:
        eigenvalues, vectors = torch.linalg.eigh(gram)
        inverse_eigenvalues = torch.where(eigenvalues >= damping, 1 / eigenvalues, 0)
        return vectors @ (inverse_eigenvalues[..., None] * (vectors.mH @ right_hand_side))
    gram.diagonal(dim1=1, dim2=2).add_(damping)
    return torch.cholesky_solve(right_hand_side, torch.linalg.cholesky_ex(gram).L)
