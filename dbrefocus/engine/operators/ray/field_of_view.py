"""The ray operator's field of view: the pixels whose echoes reach the record, and their paths."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.geometry import (
    compute_directivity,
    compute_ray_geometry,
    is_mirror_symmetric,
)
from dbrefocus.engine.operators.band import Band
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.ray.aberration import Distortion
from dbrefocus.engine.operators.ray.grid import build_elliptic_grid
from dbrefocus.engine.operators.ray.paths import SYMMETRY_TOLERANCE_WAVELENGTHS, Paths
from dbrefocus.engine.runtime.limits import check_memory
from dbrefocus.engine.runtime.workspace import make_cache_sized_slices
from dbrefocus.errors import InputError

#: A pixel is kept only if some element exceeds each of these.
_MIN_OBLIQUITY_COSINE = math.cos(math.radians(70))
_MIN_AMPLITUDE = 0.05
_SUBSAMPLE_ROW_STRIDE = 12
#: The echoes of a tile's pixels share cache lines.
_TILE_ROW_COUNT = 4
_TILE_COLUMN_COUNT = 16


@dataclass(frozen=True)
class FieldOfView(Paths):
    """The paths to the pixels that can be observed. `amplitude` is directivity and spreading."""

    obliquity_cosine: Tensor  # (pixel,): of the smallest angle off any element's axis

    @classmethod
    def from_encoding(
        cls, encoding: Encoding, band: Band, sound_speed_m_s: float, pulse_delay_s: float
    ) -> Self:
        """Return the field of view of `encoding` in a uniform medium.

        Raises `InputError` if it has no pixel.
        """
        acquisition = replace(encoding.acquisition, sound_speed_m_s=sound_speed_m_s)
        device = encoding.kernels.device
        wavelength_m = sound_speed_m_s / abs(band.centre_hz)
        start_s, end_s = encoding.support_s
        near_m = (start_s - pulse_delay_s) * sound_speed_m_s / 2
        far_m = (end_s - pulse_delay_s) * sound_speed_m_s / 2
        grid_m = build_elliptic_grid(acquisition, band.limits_hz, (near_m, max(far_m, 0)))
        grid_m = grid_m.to(device)
        pixel_indices = _build_pixel_indices(acquisition, grid_m.shape[:2], wavelength_m, device)
        pixel_count = pixel_indices.shape[1]
        check_memory("the field of view's table", 24 * acquisition.n_elements * pixel_count)

        positions_m = grid_m.flatten(0, 1)[pixel_indices[0]].float()
        distances_m = positions_m.new_empty(pixel_count, acquisition.n_elements)
        amplitudes = positions_m.new_empty(pixel_count, acquisition.n_elements)
        max_cosines = positions_m.new_empty(pixel_count)
        kept_by_chunk = []
        kept_count = 0
        for chunk in make_cache_sized_slices(pixel_count, 3 * amplitudes.nbytes, device):
            distance_m, cosine = compute_ray_geometry(acquisition, positions_m[chunk])
            nearest_m = distance_m.amin(dim=0)
            farthest_m = distance_m.amax(dim=0)
            amplitude = compute_directivity(acquisition, cosine, wavelength_m)
            amplitude *= cosine.sqrt().sqrt_()  # between a rigid baffle and a soft one
            amplitude.mul_(nearest_m + 2 * wavelength_m).div_(distance_m + 2 * wavelength_m)
            max_cosines[chunk] = cosine.amax(dim=0)

            is_kept = (nearest_m < far_m) & (farthest_m > near_m)
            is_kept &= max_cosines[chunk] > _MIN_OBLIQUITY_COSINE
            is_kept &= amplitude.abs().amax(dim=0) > _MIN_AMPLITUDE
            kept = is_kept.nonzero()[:, 0]

            # Express the delay as a distance at the acquisition's nominal speed.
            distance_m.add_(pulse_delay_s * sound_speed_m_s / 2)
            distance_m.mul_(encoding.acquisition.sound_speed_m_s / sound_speed_m_s)
            output_rows = slice(kept_count, kept_count + len(kept))
            torch.index_select(distance_m.T, 0, kept, out=distances_m[output_rows])
            torch.index_select(amplitude.T, 0, kept, out=amplitudes[output_rows])
            kept_by_chunk.append(kept + chunk.start)
            kept_count += len(kept)
        if not kept_count:
            raise InputError(
                f"no echo can reach the record, which spans {start_s:.3g} to {end_s:.3g} s after "
                "the transmit: check start_times_s and element_positions_m"
            )
        kept = torch.cat(kept_by_chunk)
        return cls(
            pixel_indices=pixel_indices[:, kept],
            distance_m=distances_m[:kept_count].T,
            amplitude=amplitudes[:kept_count].T,
            grid_m=grid_m,
            obliquity_cosine=max_cosines[kept],
        )

    @cached_property
    def row_subsample(self) -> Self:
        """The pixels of one row in `_SUBSAMPLE_ROW_STRIDE`."""
        rows = self.pixel_indices[0] // self.shape[1]
        return self.select_pixels((rows % _SUBSAMPLE_ROW_STRIDE == 0).nonzero()[:, 0])

    def expand_symmetry(self) -> Self:
        """Return the same pixels with no mirrored half, so that each has explicit paths."""
        if len(self.pixel_indices) == 1:
            return self
        return type(self)(
            pixel_indices=self.pixel_indices.reshape(1, -1),
            distance_m=_append_mirrored_paths(self.distance_m),
            amplitude=_append_mirrored_paths(self.amplitude),
            grid_m=self.grid_m,
            obliquity_cosine=self.obliquity_cosine.repeat(2),
        )

    def apply_distortion(self, encoding: Encoding, band: Band, distortion: Distortion) -> Self:
        """Return the paths with `distortion` applied. There must be no mirrored half."""
        gain = distortion.gain.detach()
        amplitude = self.amplitude * (gain.conj() if band.centre_hz < 0 else gain)
        distance_m = self.distance_m + distortion.delay_s * encoding.acquisition.sound_speed_m_s
        return replace(self, distance_m=distance_m, amplitude=amplitude)

    def select_strongest_pixels(self, strength: Tensor, pixel_count: int) -> Self:
        """Return the `pixel_count` pixels with the greatest `strength` (row, column).

        A pixel and its mirror image are selected together, and count as two.
        """
        path_strength = strength.flatten()[self.pixel_indices].sum(dim=0)
        count_per_half = max(pixel_count // len(self.pixel_indices), 1)
        strongest = path_strength.topk(min(count_per_half, len(path_strength))).indices
        return self.select_pixels(strongest.sort().values)

    def select_pixels(self, path_indices: Tensor | slice) -> Self:
        """Return a subset. `path_indices` index the tables' pixel axis, not an image."""
        return type(self)(
            pixel_indices=self.pixel_indices[:, path_indices],
            distance_m=self.distance_m.T[path_indices].T,
            amplitude=self.amplitude.T[path_indices].T,
            grid_m=self.grid_m,
            obliquity_cosine=self.obliquity_cosine[path_indices],
        )

    def to_image(self, values: Tensor) -> Tensor:
        """Return (row, column) from `values` (pixel,) or (half, pixel), with zeros elsewhere."""
        image = values.new_zeros(self.shape.numel())
        image[self.pixel_indices] = values
        return image.view(self.shape)


def _build_pixel_indices(
    acquisition: Acquisition, shape: torch.Size, wavelength_m: float, device: torch.device
) -> Tensor:
    """Return (half, pixel): every flat index into an image of `shape`, ordered by tile."""
    pixel_indices = torch.arange(shape.numel(), device=device).view(1, *shape)
    if is_mirror_symmetric(acquisition, SYMMETRY_TOLERANCE_WAVELENGTHS * wavelength_m):
        left, right = pixel_indices.chunk(2, dim=2)
        pixel_indices = torch.cat([right, left.flip(2)])
    _, row_count, column_count = pixel_indices.shape
    tile_rows = torch.arange(row_count, device=device) // _TILE_ROW_COUNT
    tile_columns = torch.arange(column_count, device=device) // _TILE_COLUMN_COUNT
    tile_indices = tile_rows[:, None] * column_count + tile_columns
    return pixel_indices.flatten(1)[:, tile_indices.flatten().argsort(stable=True)]


def _append_mirrored_paths(table: Tensor) -> Tensor:
    """Return `table` (element, pixel), followed on the pixel axis by its element-reversed copy."""
    return torch.cat([table.T, table.T.flip(1)]).T
