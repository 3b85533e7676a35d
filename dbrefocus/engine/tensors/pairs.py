"""Conversion between packed reciprocal data (one value per element pair) and full matrices."""

import torch
from torch import Tensor

from dbrefocus.engine.runtime.workspace import make_cache_sized_slices
from dbrefocus.kernels.table import build_pair_indices


def unpack_symmetric(pair_values: Tensor, n_elements: int) -> Tensor:
    """Expand (batch, bin, pair), with any strides, to (batch, bin, element, receiver)."""
    pair_indices = build_pair_indices(n_elements, pair_values.device).flatten()
    output = pair_values.new_empty(*pair_values.shape[:2], len(pair_indices))
    for bins in make_cache_sized_slices(output.shape[1], pair_values.nbytes, output.device):
        chunk = pair_values[:, bins].contiguous()
        torch.gather(chunk, 2, pair_indices.expand(*chunk.shape[:2], -1), out=output[:, bins])
    return output.unflatten(2, (n_elements, n_elements))


def sum_reciprocal_pairs(spectra: Tensor) -> Tensor:
    """Return the adjoint of `unpack_symmetric`, transposed to (batch, pair, bin).

    `spectra` is (batch, bin, element, receiver). Each off-diagonal pair is U[t, r] + U[r, t].
    """
    batch_size, n_bins, n_elements, _ = spectra.shape
    flat_spectra = spectra.flatten(2)
    rows, columns = torch.triu_indices(n_elements, n_elements, device=spectra.device)
    output = spectra.new_empty(batch_size, len(rows), n_bins)
    upper_indices = rows * n_elements + columns
    lower_indices = columns * n_elements + rows
    is_off_diagonal = (rows != columns).to(spectra)
    for bins in make_cache_sized_slices(n_bins, spectra.nbytes, output.device):
        chunk = flat_spectra[:, bins]
        upper = chunk.gather(2, upper_indices.expand(*chunk.shape[:2], -1))
        lower = chunk.gather(2, lower_indices.expand(*chunk.shape[:2], -1))
        output[..., bins] = upper.addcmul_(lower, is_off_diagonal).mT
    return output
