"""The per-pixel standard deviation of an image, from the images of a few posterior errors."""

import torch
from torch import Tensor

from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power, smooth_axis
from dbrefocus.imaging.beamformer import Beamformer

#: The smoothing width. A few samples cannot estimate one pixel's variance, but can a region's.
_POOLING_WAVELENGTHS = 2


class ImageDeviationEstimator:
    """Estimates the standard deviation on the grid of `beamformer`, with spatial pooling."""

    def __init__(self, beamformer: Beamformer) -> None:
        grid = beamformer.grid
        self._kernels = beamformer.kernels
        pooling_m = _POOLING_WAVELENGTHS * beamformer.acquisition.wavelength_m
        self._pooling_widths = [
            pooling_m * len(axis_m) / max(float(axis_m.max() - axis_m.min()), pooling_m)
            for axis_m in (grid.z_m, grid.x_m)
        ]
        inside = grid.inside.to(self._kernels.device, torch.float32)
        self._edge_gain = inside / self._pool_variance(inside).clamp(min=1e-6)

    def __call__(self, error_images: Tensor, variance_inflation: float) -> Tensor:
        """Return the standard deviation as (row, column), with no read on the host.

        `error_images` is complex (sample, row, column). `variance_inflation` scales their power.
        """
        # Normalise by the peak, whose square could overflow.
        scale = torch.view_as_real(error_images).abs().amax() + DIVISION_EPSILON
        variance = self._pool_variance(compute_power(error_images * scale.reciprocal()).mean(dim=0))
        return (variance * self._edge_gain * variance_inflation).sqrt_().mul_(scale)

    def _pool_variance(self, image: Tensor) -> Tensor:
        for dim, width in enumerate(self._pooling_widths):
            image = smooth_axis(self._kernels, image, width, dim)
        return image
