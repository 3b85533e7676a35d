"""The solver's preconditioner: an approximate inverse of (HG)ᴴW(HG) + 1/Σ."""

import torch
from torch import Tensor

from dbrefocus.engine.tensors.smoothing import smooth_axis
from dbrefocus.kernels import Kernels

_PRECISION_FACTOR = 0.4  # at 1, focused beams converge more slowly
_PRECISION_SMOOTHING_PIXELS = 3.0
_SHARPENING_GAIN = 0.7  # below 1, the preconditioner stays positive definite
_SHARPENING_PIXELS = 0.9


class Preconditioner:
    """A diagonal scaling, with lateral sharpening wherever the data outweigh the prior.

    Many element pairs have a central midpoint and few an outer one. Low lateral frequencies are
    therefore measured many times, and would otherwise converge long before the high ones.
    `variance`, `precision` and `free_pixel_mask` are (row, column), as in `Solver`.
    """

    def __init__(
        self, kernels: Kernels, variance: Tensor, precision: Tensor, free_pixel_mask: Tensor
    ) -> None:
        self._kernels = kernels
        # A weakly insonified pixel is coupled to a strong neighbour, so its step must be as short.
        smoothed_precision = smooth_axis(kernels, precision, _PRECISION_SMOOTHING_PIXELS, dim=1)
        snr = _PRECISION_FACTOR * variance * precision.maximum(smoothed_precision)
        self._inverse_variance = variance.reciprocal()[..., None]
        self._diagonal_sqrt = ((variance / (1 + snr)).sqrt() * free_pixel_mask)[..., None]
        self._sharpening_weights = ((snr / (1 + snr)) ** 0.25 * free_pixel_mask)[..., None]

    def __call__(self, gradient: Tensor, images: Tensor) -> Tensor:
        """Return the search direction, from the data term's negative `gradient` at `images`."""
        gradient = torch.view_as_real(gradient)
        images = torch.view_as_real(images)
        direction = gradient.addcmul(images, self._inverse_variance, value=-1)
        direction.mul_(self._diagonal_sqrt)
        lowpass = smooth_axis(
            self._kernels, direction * self._sharpening_weights, _SHARPENING_PIXELS, dim=2
        )
        direction.addcmul_(lowpass, self._sharpening_weights, value=-_SHARPENING_GAIN)
        return torch.view_as_complex(direction.mul_(self._diagonal_sqrt))
