"""Estimating the prior: the variance map Σ, which is the expected |ρ|² of each pixel.

All maps are (row, column). `precision` is the diagonal of (HG)ᴴW(HG), and `pixels_per_cell` is the
number of pixels in one resolution cell.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import smooth_2d, smooth_axis
from dbrefocus.errors import InputError
from dbrefocus.kernels import Kernels

#: The smoothing widths, from coarse to fine. Without the middle one a measured block lost 0.003.
_SCALES_PIXELS = 16.0, 4.0, 1.0
#: The weight of the coarser scale, relative to a finer one whose pixels are all resolved. From
#: 0.015 to 0.05 changes correlations by under 0.001; at 0.15 dark regions fill in and lose 0.003.
_COARSE_SCALE_WEIGHT = 0.03
_INITIAL_SMOOTHING_PIXELS = 3.5
_PRECISION_SMOOTHING_PIXELS = 2.0
_ROW_MEAN_WEIGHT = 0.1  # regularises the initial estimate at weakly insonified pixels
_MIN_RELATIVE_VARIANCE = 1e-9


@dataclass(frozen=True)
class VarianceState:
    """The input of a `VarianceHook`. Maps are (row, column), and must not be modified."""

    variance: Tensor  # Σ, as the evidence update has just set it
    image: Tensor  # ρ, complex, for the frame at about unit power
    precision: Tensor  # the diagonal of (HG)ᴴW(HG)
    pixels_per_cell: Tensor  # a scalar: the pixels in one resolution cell
    energy: Tensor  # of a unit pixel in the multistatic data; zero outside the field of view
    facing: Tensor  # the cosine of the angle off the best element's axis
    positions_m: Tensor  # (row, column, xyz)


#: Returns the Σ that the next iterations use.
VarianceHook = Callable[[VarianceState], Tensor]


def apply_hook(hook: VarianceHook, state: VarianceState) -> Tensor:
    """Return the Σ from `hook`. Raise `InputError` unless it is real and has the shape of Σ."""
    variance = hook(state)
    expectation = f"the variance map must be a real tensor of {tuple(state.variance.shape)}"
    if not isinstance(variance, Tensor):
        raise InputError(f"{expectation}, got {type(variance).__name__}")
    if variance.shape != state.variance.shape or variance.is_complex():
        raise InputError(f"{expectation}, got {variance.dtype} of {tuple(variance.shape)}")
    return _apply_variance_floor(variance.detach().to(state.variance))


def estimate_initial_variance(
    kernels: Kernels,
    image_power: Tensor,
    precision: Tensor,
    obliquity_cosine: Tensor,
    echo_energy: Tensor,
) -> Tensor:
    """Return Σ from the `image_power` of a delay-and-sum image.

    It is scaled to predict `echo_energy`, the frame's echo energy under W. Oblique and weakly
    insonified pixels are attenuated, since they show mostly clutter.
    """
    row_mean = smooth_axis(kernels, (precision**2).mean(dim=1), _PRECISION_SMOOTHING_PIXELS)
    sensitivity = smooth_2d(kernels, precision**2, _PRECISION_SMOOTHING_PIXELS)
    sensitivity = sensitivity + _ROW_MEAN_WEIGHT * row_mean[:, None]
    smoothed_power = smooth_2d(kernels, image_power, _INITIAL_SMOOTHING_PIXELS)
    relative_variance = smoothed_power / (sensitivity + DIVISION_EPSILON) * obliquity_cosine**4
    scale = echo_energy / ((relative_variance * precision).sum() + DIVISION_EPSILON)
    return _apply_variance_floor(relative_variance * scale)


def refine_variance(
    kernels: Kernels,
    variance: Tensor,
    image_power: Tensor,
    precision: Tensor,
    pixels_per_cell: Tensor,
) -> Tensor:
    """Return the next Σ: the local mean of `image_power` over that of the resolved fraction.

    This is MacKay's evidence update, with each scale shrunk toward the next coarser one. A patch
    that the data resolve keeps its level, however low. An unresolved patch takes the level of its
    surroundings, instead of decaying to zero.
    """
    cell_power = pixels_per_cell * image_power
    resolved_fraction = compute_resolved_fraction(variance, precision, pixels_per_cell)
    total_resolved = (resolved_fraction * precision).sum() + DIVISION_EPSILON
    estimate = (cell_power * precision).sum() / total_resolved
    maps = torch.stack([cell_power, resolved_fraction])
    for width in _SCALES_PIXELS:
        power, fraction = smooth_2d(kernels, maps, width)
        estimate = (power + _COARSE_SCALE_WEIGHT * estimate) / (fraction + _COARSE_SCALE_WEIGHT)
    return _apply_variance_floor(estimate)


def compute_resolved_fraction(
    variance: Tensor, precision: Tensor, pixels_per_cell: Tensor | float
) -> Tensor:
    """Return the fraction of each pixel's prior variance that the data remove."""
    snr = pixels_per_cell * variance * precision
    return snr / (1 + snr)


def _apply_variance_floor(variance: Tensor) -> Tensor:
    """Return `variance` bounded from below, since the solver divides by it in single precision."""
    return variance.clamp(min=_MIN_RELATIVE_VARIANCE * variance.max() + DIVISION_EPSILON)
