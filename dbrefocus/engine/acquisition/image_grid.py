"""The pixel grid of a B-mode image."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.runtime.limits import check_memory
from dbrefocus.engine.tensors.arrays import as_tensor
from dbrefocus.errors import InputError

_MAX_PIXELS_PER_SIDE = 600
#: The side of a square tile. The echoes of a tile's pixels are close together in every trace.
_TILE_PIXELS = 32


@dataclass(frozen=True, init=False)
class ImageGrid:
    """A rectilinear grid in the x–z plane, with a mask of the pixels to compute."""

    x_m: Tensor  # (column,)
    z_m: Tensor  # (row,)
    inside: Tensor  # (row, column): the pixels to compute

    def __init__(
        self,
        x_m: Tensor | ArrayLike,
        z_m: Tensor | ArrayLike,
        inside: Tensor | ArrayLike | None = None,
    ) -> None:
        """Accept any array type. By default every pixel is `inside`."""
        lateral_m = _validate_axis("x_m", x_m)
        axial_m = _validate_axis("z_m", z_m)
        shape = len(axial_m), len(lateral_m)
        check_memory(f"an image of {shape[0]} x {shape[1]} pixels", 64 * math.prod(shape))
        mask = as_tensor(np.ones(shape, bool) if inside is None else inside).cpu() != 0
        if mask.shape != shape:
            raise InputError(f"inside has shape {tuple(mask.shape)}, but (z, x) is {shape}")
        if not mask.any():
            raise InputError("no pixel of the grid is inside: every value of inside is False")
        for name, value in (("x_m", lateral_m), ("z_m", axial_m), ("inside", mask)):
            object.__setattr__(self, name, value)

    @classmethod
    def from_acquisition(
        cls, acquisition: Acquisition, pixels_per_wavelength: float = 3
    ) -> "ImageGrid":
        """Return a grid over the recorded depths.

        It is a ±45° sector for a convex array or a small steerable one, and otherwise a rectangle
        as wide as the array. The spacing grows if a side would exceed about 600 pixels.
        """
        x_m, _, z_m = torch.from_numpy(acquisition.element_positions_m).T
        speed_m_s = acquisition.sound_speed_m_s
        start_s = acquisition.start_times_s.min()
        end_s = start_s + acquisition.n_samples / acquisition.sampling_frequency_hz
        if end_s <= 0:
            raise InputError(
                "the record ends before the first firing, so there is nothing to image: "
                f"start_times_s and n_samples put its end at {end_s:g} s"
            )
        near_m = max(start_s, 0) * speed_m_s / 2
        far_m = end_s * speed_m_s / 2
        wavelength_m = speed_m_s / acquisition.demodulation_frequency_hz
        left_m, right_m = float(x_m.min()), float(x_m.max())
        aperture_m = right_m - left_m
        face_m = float(z_m.max())
        can_steer = acquisition.effective_width_m < 0.75 * wavelength_m
        is_convex = face_m - z_m.min() > wavelength_m
        is_sector = is_convex or (can_steer and far_m > 3 * aperture_m)
        centre_m = (left_m + right_m) / 2
        half_width_m = aperture_m / 2
        if is_sector:
            near_m = near_m / math.sqrt(2)
            half_width_m = half_width_m / 2 + max(half_width_m / 2, far_m / math.sqrt(2))
        spacing_m = max(
            wavelength_m / pixels_per_wavelength,
            max(2 * half_width_m, far_m - near_m) / _MAX_PIXELS_PER_SIDE,
        )
        half_columns = max(math.ceil(half_width_m / spacing_m), 1)
        lateral_m = torch.arange(-half_columns, half_columns + 1, dtype=torch.float64) * spacing_m
        axial_m = torch.arange(near_m, far_m + spacing_m, spacing_m, dtype=torch.float64)
        inside = torch.ones(len(axial_m), len(lateral_m), dtype=torch.bool)
        if is_sector:
            inside = lateral_m.abs() <= axial_m[:, None] + aperture_m / 2
            inside &= torch.hypot(lateral_m, axial_m[:, None]) <= far_m
        return cls(centre_m + lateral_m, face_m + axial_m, inside)

    def compute_positions_m(self, y_m: float) -> Tensor:
        """Return the pixel positions at elevation `y_m`, as (row, column, xyz)."""
        z_m, x_m = torch.meshgrid(self.z_m, self.x_m, indexing="ij")
        return torch.stack([x_m, torch.full_like(x_m, y_m), z_m], dim=2)

    def is_mirror_symmetric(self, centre_m: float, tolerance_m: float) -> bool:
        """Return whether the columns and `inside` are symmetric about x = `centre_m`."""
        is_centred = (self.x_m + self.x_m.flip(0) - 2 * centre_m).abs().max() < tolerance_m
        return bool(is_centred) and self.inside.equal(self.inside.flip(1))

    def compute_pixel_indices(self, is_mirrored: bool = False) -> Tensor:
        """Return the flat indices of the `inside` pixels as (half, pixel), tile by tile.

        This is the order of `Paths`. If `is_mirrored`, row 0 has the right half of the grid and
        row 1 the mirror images, with −1 for the centre column. Otherwise there is only row 0.
        """
        width = len(self.x_m)
        row, column = self.inside.nonzero().T
        tile_indices = row // _TILE_PIXELS * width + column // _TILE_PIXELS
        order = tile_indices.argsort(stable=True)
        if is_mirrored:
            order = order[column[order] >= width // 2]
        row, column = row[order], column[order]
        indices = row * width + column
        mirror_indices = (row * width + width - 1 - column).where(2 * column != width - 1, -1)
        return torch.stack([indices, mirror_indices] if is_mirrored else [indices])


def _validate_axis(name: str, values: Tensor | ArrayLike) -> Tensor:
    """Return a float64 CPU copy of `values`, which must be one-dimensional and finite."""
    axis_m = as_tensor(values if isinstance(values, Tensor) else np.asarray(values))
    axis_m = axis_m.detach().to("cpu", torch.float64, copy=True)
    if axis_m.ndim != 1 or not len(axis_m) or not axis_m.isfinite().all():
        raise InputError(
            f"{name} must be one axis of finite positions, got shape {tuple(axis_m.shape)} "
            f"with {int((~axis_m.isfinite()).sum())} non-finite values"
        )
    return axis_m
