"""Scatterer scenes whose echogenicity follows a B-mode image."""

import numpy as np
from scipy import ndimage

from dbrefocus.errors import InputError
from dbrefocus.simulation.scenes import Array, Scene, make_speckle_scene

_DYNAMIC_RANGE_DB = 50  # from black to white


def make_scene_from_bmode(
    greyscale_image: Array, seed: int, depth_m: float = 0.1, n_scatterers: int = 60_000
) -> Scene:
    """Return a scene from `greyscale_image` (row, column), with 0 for black and 1 for white.

    The image's sector is scaled to `depth_m`. Labels and marks around it are ignored.
    """
    apex_row, apex_column, height = _locate_sector(greyscale_image)

    def compute_brightness(x: Array, z: Array) -> Array:
        coordinates = [apex_row + z * height, apex_column + x * height]
        level = ndimage.map_coordinates(greyscale_image, coordinates, order=1)
        return 10 ** ((level - 1) * _DYNAMIC_RANGE_DB / 20)

    return make_speckle_scene(
        compute_brightness, np.random.default_rng(seed), depth_m, n_scatterers
    )


def _locate_sector(image: Array) -> tuple[int, float, int]:
    """Return the row and the column of the sector's apex, and its height, in pixels."""
    threshold = np.quantile(image, 0.05) + 0.02
    foreground = ndimage.binary_opening(image > threshold, iterations=1 + len(image) // 200)
    labels, component_count = ndimage.label(foreground)
    if component_count == 0:
        raise InputError(f"the image is blank: no region is brighter than {threshold:.2g}")
    areas = np.bincount(labels.ravel())[1:]
    large_labels = 1 + np.flatnonzero(areas >= 0.1 * areas.max())
    rows, columns = np.nonzero(np.isin(labels, large_labels))
    apex_row = int(rows.min())
    height = int(np.ptp(rows)) + 1
    return apex_row, float(np.median(columns[rows <= apex_row + 0.1 * height])), height
