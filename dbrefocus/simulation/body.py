"""A procedural body wall over an organ with two cysts, as a map of the speed of sound."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.simulation.scenes import Array

GRID_SPACING_M = 1e-4
_ORGAN_M_S = 1540
_FAT_M_S = 1470
_MUSCLE_M_S = 1580
_SEPTUM_M_S = 1610
_FASCIA_M_S = 1700
_SPECKLE_RMS = 0.01  # of each cell's speed, relative to its tissue's


def make_abdominal_array(n_elements: int = 64, n_samples: int = 200) -> Acquisition:
    """Return a multistatic IQ acquisition: 0.3 mm pitch at 2.7 MHz. 200 samples reach 43 mm."""
    return Acquisition(
        element_positions_m=np.outer(np.arange(n_elements) - (n_elements - 1) / 2, [3e-4, 0, 0]),
        delays_s=np.zeros((n_elements, n_elements)),
        apodization=np.eye(n_elements),
        start_times_s=np.zeros(n_elements),
        n_samples=n_samples,
        sampling_frequency_hz=3.6e6,
        demodulation_frequency_hz=2.7e6,
        is_iq=True,
    )


@dataclass(frozen=True)
class BodyPhantom:
    """A 2D speed-of-sound map on a grid of `GRID_SPACING_M`, and the cysts in it."""

    speeds_m_s: Array  # (z, x), starting at the array's face and centred on the array
    cysts_m: Array  # (cyst, 3): x, z and radius


def make_body_phantom(seed: int, probe: Acquisition, has_wall: bool = True) -> BodyPhantom:
    """Return a phantom as deep as `probe`'s record.

    With `has_wall`, the first two fifths are a body wall: lobules of fat between septa, then
    marbled muscle between two sheets of fascia, which reflect specularly.
    """
    rng = np.random.default_rng(seed)
    depth_m = probe.n_samples / probe.sampling_frequency_hz * (_ORGAN_M_S / 2)
    half_width_m = probe.element_positions_m[:, 0].max() + 0.3 * depth_m
    half_columns = round(half_width_m / GRID_SPACING_M)
    rows = slice(round(depth_m / GRID_SPACING_M))
    columns = slice(-half_columns, half_columns + probe.n_elements % 2)
    z_m, x_m = np.mgrid[rows, columns] * GRID_SPACING_M

    def draw_smooth_field(sigma_z_m: float, sigma_x_m: float) -> Array:
        sigma_cells = np.divide((sigma_z_m, sigma_x_m), GRID_SPACING_M)
        values = gaussian_filter(rng.standard_normal(z_m.shape), sigma_cells)
        return values / values.std()

    cysts_m = depth_m * np.array([[-0.11, 0.58, 0.07], [0.11, 0.76, 0.07]])
    is_echoic = np.all([np.hypot(x_m - x, z_m - z) > radius for x, z, radius in cysts_m], axis=0)
    texture = 1 + _SPECKLE_RMS * rng.standard_normal(z_m.shape) * is_echoic
    speeds_m_s = np.full(z_m.shape, float(_ORGAN_M_S))
    if has_wall:
        fat_depth_m = depth_m * (0.2 + 0.015 * draw_smooth_field(1, 4e-3)[0])
        wall_depth_m = depth_m * (0.4 + 0.015 * draw_smooth_field(1, 4e-3)[0])
        muscle_m_s = np.where(draw_smooth_field(3e-4, 1.2e-3) > 0.8, _FAT_M_S, _MUSCLE_M_S)
        fat_m_s = np.where(np.abs(draw_smooth_field(8e-4, 8e-4)) < 0.2, _SEPTUM_M_S, _FAT_M_S)
        speeds_m_s = np.where(z_m < wall_depth_m, muscle_m_s, speeds_m_s)
        speeds_m_s = np.where(z_m < fat_depth_m, fat_m_s, speeds_m_s)
        speeds_m_s = gaussian_filter(speeds_m_s, 1.5)
        for fascia_depth_m in (fat_depth_m, wall_depth_m):
            profile = np.exp(-(((z_m - fascia_depth_m) / 1e-4) ** 2))
            speeds_m_s += (_FASCIA_M_S - speeds_m_s) * profile / 2
    # A layer of gel at the face puts all elements in one homogeneous medium.
    tissue_fraction = np.clip(z_m / 1e-3 - 0.5, 0, 1)
    return BodyPhantom(_ORGAN_M_S + (speeds_m_s * texture - _ORGAN_M_S) * tissue_fraction, cysts_m)
