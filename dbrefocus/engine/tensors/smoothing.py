"""Local averages, for estimating power from one frame."""

import torch
from torch import Tensor

from dbrefocus.kernels import Kernels


def smooth_axis(kernels: Kernels, values: Tensor, width: float, dim: int = -1) -> Tensor:
    """Return a Gaussian average along `dim`; `width` is its standard deviation in samples."""
    dim %= values.ndim
    lines = values.reshape(values.shape[:dim].numel(), values.shape[dim], -1)
    return kernels.smooth(lines, width).reshape(values.shape)


def smooth_2d(kernels: Kernels, maps: Tensor, width: float) -> Tensor:
    """Return `maps` with `smooth_axis` applied along each of the last two axes."""
    return smooth_axis(kernels, smooth_axis(kernels, maps, width, dim=-2), width, dim=-1)


def compute_quantile(values: Tensor, fraction: float) -> Tensor:
    """Return the `fraction` quantile of the last axis, with no interpolation or host read."""
    return values.sort().values[..., int(fraction * (values.shape[-1] - 1))]


def compute_power(values: Tensor) -> Tensor:
    """Return |values|², without the square root that `abs` computes."""
    if not values.is_complex():
        return values.square()
    return values.real.square().addcmul_(values.imag, values.imag)


def compute_depth_power(kernels: Kernels, frame: Tensor, period_samples: float) -> Tensor:
    """Return a frame's mean power as (sample,), smoothed over a period to remove the carrier."""
    return smooth_axis(kernels, compute_power(frame).mean(dim=(0, 2)), max(period_samples, 3.0))


def make_triangular_windows(n_blocks: int, n_samples: int, device: torch.device) -> Tensor:
    """Return overlapping triangular windows (block, sample) that sum to one at every sample."""
    position = torch.linspace(0, n_blocks - 1, n_samples, dtype=torch.float32, device=device)
    return (1 - (position - torch.arange(n_blocks, device=device)[:, None]).abs()).clamp(min=0)
