"""Oracle Tikhonov: selecting the regularisation parameter γ with the ground truth."""

import torch
from torch import Tensor

from dbrefocus.engine.linear.decoders import GAMMA_CANDIDATES
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.tensors.smoothing import compute_power


def select_oracle_gamma(encoding: Encoding, frame: Tensor, truth: Tensor) -> float:
    """Return the γ of `GAMMA_CANDIDATES` whose estimate from `frame` best correlates with `truth`.

    The correlations are computed in the singular modes of `encoding`, without decoding `frame`.
    `frame` is (transmit, sample, receiver), and `truth` is multistatic.
    """
    left_vectors, mode_gains = encoding.singular_modes
    fourier = encoding.fourier
    device = encoding.kernels.device
    measured_modes = left_vectors.mH @ fourier.compute_spectrum(frame.to(device))
    true_modes = left_vectors.mH @ (encoding.matrix @ fourier.compute_spectrum(truth.to(device)))
    cross_power = (measured_modes.conj() * true_modes).sum(dim=2).to(torch.cdouble)
    measured_power = compute_power(measured_modes).sum(dim=2)

    mode_gains = mode_gains.double()
    gammas = mode_gains.new_tensor(GAMMA_CANDIDATES)[:, None, None]
    inverse_gains = 1 / (mode_gains + gammas**2 * mode_gains[:, :1])  # (γ, bin, mode)
    estimate_norms = (inverse_gains**2 * mode_gains * measured_power).sum(dim=(1, 2)).sqrt()
    # These omit the norm of `truth`, which is the same for every γ.
    correlations = (inverse_gains * cross_power).sum(dim=(1, 2)).abs() / estimate_norms
    return GAMMA_CANDIDATES[int(correlations.argmax())]
