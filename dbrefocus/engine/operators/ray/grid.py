"""The ray operator's pixel grid, in elliptic coordinates that suit any array."""

import math

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition

#: Columns for each lateral cycle. Below one, because the spectrum's corners hold little energy.
_COLUMNS_PER_CYCLE = 0.9
_MIN_OBLIQUITY_COSINE = 0.5  # of the paths that set the row spacing


def build_elliptic_grid(
    acquisition: Acquisition, band_hz: tuple[float, float], distance_range_m: tuple[float, float]
) -> Tensor:
    """Return pixel positions (row, column, xyz) in the half plane in front of the array.

    Rows are ellipses and columns hyperbolas, with their foci at the array's ends. Along a row,
    the path difference between those ends changes evenly, so every column adds the same amount
    of information. Close to the array the grid is Cartesian, as a linear array needs, and far
    from it polar, as a phased array needs. Columns are even in number, and mirror each other.

    Args:
        acquisition: Gives the element positions and the speed of sound.
        band_hz: The lowest and highest absolute frequency, which set the spacing.
        distance_range_m: The minimum and maximum distance from an element to cover.
    """
    positions_m = torch.from_numpy(acquisition.element_positions_m)
    min_cycles_per_m = band_hz[0] / acquisition.sound_speed_m_s
    max_cycles_per_m = band_hz[1] / acquisition.sound_speed_m_s
    min_x_m, max_x_m = map(float, positions_m[:, 0].aminmax())
    min_z_m, max_z_m = map(float, positions_m[:, 2].aminmax())
    focus_m = (max_x_m - min_x_m) / 2 + 1 / max_cycles_per_m  # from the centre to each focus

    # Two-way echoes have 4·focus / λ cycles for each unit of `lateral`, which runs from −1 to 1.
    column_count = 2 * math.ceil(_COLUMNS_PER_CYCLE * 4 * focus_m * max_cycles_per_m)
    lateral = (torch.arange(column_count, dtype=torch.float64) * 2 + 1) / column_count - 1

    near_m, far_m = distance_range_m
    max_depth_m = math.sqrt(far_m**2 + 2 * far_m * focus_m) + max_z_m - min_z_m
    depths_m = [max(near_m - 2 * focus_m, 0.5 / max_cycles_per_m)]
    while depths_m[-1] < max_depth_m:
        # Oblique paths stretch an echo, which extends the axial spectrum to lower frequencies.
        cosine = max(depths_m[-1] / math.hypot(depths_m[-1], focus_m), _MIN_OBLIQUITY_COSINE)
        row_spacing_m = 1 / (2 * (max_cycles_per_m - min_cycles_per_m * cosine))
        depths_m.append(depths_m[-1] + row_spacing_m)

    depth_m = torch.tensor(depths_m, dtype=torch.float64)[:, None]
    x_m = (min_x_m + max_x_m) / 2 + lateral * (depth_m**2 + focus_m**2).sqrt()
    y_m = torch.full_like(x_m, float(positions_m[:, 1].mean()))
    z_m = min_z_m + depth_m * (1 - lateral**2).sqrt()
    return torch.stack([x_m, y_m, z_m], dim=-1)
