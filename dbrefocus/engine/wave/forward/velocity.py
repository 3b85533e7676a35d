"""Converting the solver's normalised velocities to m/s on a small Cartesian grid."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.image_grid import ImageGrid
from dbrefocus.engine.operators.interface import ScatteringOperator

_GRID_SIZE = 64  # cells along each axis
#: At the array's face, no element's ray is parallel to the ray from its centre.
_MIN_PROJECTION_COSINE = 0.5


def build_velocity_grid(acquisition: Acquisition) -> ImageGrid | None:
    """Return the grid of `velocity_m_s`; None without transmit times or with only one transmit."""
    if acquisition.transmit_times_s is None or acquisition.n_transmits < 2:
        return None
    full_grid = ImageGrid.from_acquisition(acquisition.to_multistatic())
    row_count, column_count = full_grid.inside.shape
    rows = np.linspace(0, row_count - 1, _GRID_SIZE).round().astype(int)
    columns = np.linspace(0, column_count - 1, _GRID_SIZE).round().astype(int)
    x_m = np.linspace(float(full_grid.x_m[0]), float(full_grid.x_m[-1]), _GRID_SIZE)
    z_m = np.linspace(float(full_grid.z_m[0]), float(full_grid.z_m[-1]), _GRID_SIZE)
    return ImageGrid(x_m, z_m, full_grid.inside[rows][:, columns])


class VelocityConverter:
    """Resamples a velocity map from the pixels of `operator` to `grid`, and scales it to m/s."""

    def __init__(self, operator: ScatteringOperator, grid: ImageGrid) -> None:
        acquisition = operator.encoding.acquisition
        calibration = operator.calibration
        device = operator.encoding.kernels.device
        assert acquisition.transmit_times_s is not None

        visible_indices = operator.grid.field_of_view_mask.flatten().nonzero()[:, 0].cpu()
        positions_m = operator.grid.positions_m.flatten(0, 1).cpu()
        cell_positions_m = torch.cartesian_prod(grid.z_m, grid.x_m).flip(1)
        _, nearest = KDTree(positions_m[visible_indices][:, ::2]).query(cell_positions_m)
        pixel_indices = visible_indices[nearest]
        self._pixel_indices = pixel_indices.view(grid.inside.shape).to(device)

        max_displacement_m = calibration.largest_shift_s * calibration.sound_speed_m_s / 2
        max_speed_m_s = float(max_displacement_m / acquisition.transmit_times_s.max())
        # An element measures only the projection on its ray of a motion toward the array's centre.
        element_positions_m = torch.from_numpy(acquisition.element_positions_m)
        rays_m = positions_m[pixel_indices] - element_positions_m[:, None]
        cosines = torch.cosine_similarity(rays_m, rays_m.mean(dim=0, keepdim=True), dim=2)
        weights = operator.compute_element_intensities(pixel_indices)
        mean_cosine = (cosines * weights).sum(dim=0) / weights.sum(dim=0)
        mean_cosine = mean_cosine.clamp(min=_MIN_PROJECTION_COSINE)
        # A positive normalised velocity points away from the probe.
        scale_m_s = grid.inside * -max_speed_m_s / mean_cosine.view(grid.inside.shape)
        self._scale_m_s = scale_m_s.to(device, torch.float32)

    def __call__(self, normalised_velocity: Tensor) -> Tensor:
        """Return the velocity toward the probe in m/s, with no read on the host."""
        return normalised_velocity.flatten()[self._pixel_indices] * self._scale_m_s
