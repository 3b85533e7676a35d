"""The damped pseudoinverse through torch's Cholesky factorisation."""

import torch
from torch import Tensor


def pseudoinverse(h: Tensor, damping: Tensor) -> Tensor:
    """Return (HᴴH + damping²·I)⁻¹Hᴴ for each frequency, by factoring the smaller Gram matrix."""
    if h.shape[1] > h.shape[2]:
        return pseudoinverse(h.mH, damping).mH.resolve_conj().contiguous()
    h = h.to(torch.cdouble)  # the Gram matrix squares the condition number
    gram = h @ h.mH
    gram.diagonal(dim1=1, dim2=2).add_(damping.double()[:, None] ** 2)
    solution = torch.cholesky_solve(h, torch.linalg.cholesky(gram))
    return solution.mH.to(torch.cfloat).contiguous()
