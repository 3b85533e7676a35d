"""Procedural scenes of point scatterers: hearts and cysts."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dbrefocus.engine.acquisition.description import Acquisition

type Array = NDArray[np.float64]
HALF_ANGLE_RAD = np.pi / 4
#: Both ventricles, then both atria: the centre along and across the long axis, and the two
#: semi-axes, as fractions of the depth.
_CHAMBER_ELLIPSES = (
    (-0.10, 0.07, 0.23, 0.11),
    (-0.06, -0.17, 0.17, 0.07),
    (0.26, 0.07, 0.11, 0.09),
    (0.24, -0.15, 0.10, 0.07),
)


@dataclass(frozen=True)
class Scene:
    """Point scatterers with real amplitudes."""

    positions_m: Array  # (scatterer, xyz)
    amplitudes: Array  # (scatterer,)


def extent(acquisition: Acquisition) -> tuple[float, int]:
    """Return (depth_m, n_scatterers): the paper's values, scaled to `acquisition`'s record."""
    scale = acquisition.n_samples / 512
    return 0.1 * scale * acquisition.wavelength_m / 0.385e-3, round(60_000 * scale)


def make_speckle_scene(
    brightness: Callable[[Array, Array], Array],
    rng: np.random.Generator,
    depth_m: float,
    n_scatterers: int,
) -> Scene:
    """Fill a ±45° sector with scatterers, from `brightness(x, z)` with depth as the unit length.

    Amplitudes grow with range squared, which undoes spreading as a scanner's gain would.
    """
    radius = rng.uniform(0.04, 1.0, n_scatterers)
    angle = rng.uniform(-HALF_ANGLE_RAD, HALF_ANGLE_RAD, n_scatterers)
    x = radius * np.sin(angle)
    z = radius * np.cos(angle)
    amplitudes = brightness(x, z) * rng.standard_normal(n_scatterers) * radius**2
    return Scene(depth_m * np.stack([x, np.zeros_like(x), z], axis=1), amplitudes)


def heart(seed: int, depth_m: float = 0.1, n_scatterers: int = 60_000) -> Scene:
    """Return a random long-axis or apical view of a heart.

    It has dark chambers, brighter walls, valve leaflets and a pericardium.
    """
    rng = np.random.default_rng(seed)
    tilt_rad = rng.choice([0.0, np.pi / 2]) + rng.uniform(-0.35, 0.35)
    centre_x = rng.uniform(-0.06, 0.06)
    centre_z = rng.uniform(0.52, 0.62)
    scale = rng.uniform(0.85, 1.15)
    wall_thickness = rng.uniform(0.035, 0.07)
    chambers = np.array(_CHAMBER_ELLIPSES) * rng.uniform(0.85, 1.15, (4, 4)) * scale
    blood, muscle, tissue = 10 ** (rng.uniform([-34, -6, -16], [-22, 0, -8]) / 20)
    valve_rad = rng.uniform(0.1, 1.2)
    warp_x = _draw_smooth_field(rng, cycles=2)
    warp_z = _draw_smooth_field(rng, cycles=2)
    texture = _draw_smooth_field(rng, cycles=5)

    def compute_brightness(x: Array, z: Array) -> Array:
        dx = x - centre_x + 0.015 * warp_x(x, z)
        dz = z - centre_z + 0.015 * warp_z(x, z)
        u = dx * np.cos(tilt_rad) + dz * np.sin(tilt_rad)  # along the long axis
        v = dz * np.cos(tilt_rad) - dx * np.sin(tilt_rad)  # across it
        # The approximate signed distance to the nearest chamber, negative inside it.
        distance = np.min(
            [
                (np.hypot((u - centre_u) / radius_u, (v - centre_v) / radius_v) - 1) * radius_v
                for centre_u, centre_v, radius_u, radius_v in chambers
            ],
            axis=0,
        )
        level = np.select(
            [distance < 0, distance < wall_thickness, distance < wall_thickness + 0.012, z < 0.14],
            [blood, muscle, 1.8 * muscle, 0.7 * muscle],
            tissue,
        )
        centre_u, centre_v, radius_u, radius_v = chambers[0]
        inset = 0.7 * radius_v - np.abs(v - centre_v)
        leaflet_offset = np.abs(u - centre_u - 0.8 * radius_u + inset * np.tan(valve_rad))
        is_leaflet = leaflet_offset < 0.008 / np.cos(valve_rad)
        is_leaflet &= (inset > -0.3 * radius_v) & (inset < 0.7 * radius_v * np.cos(valve_rad))
        level[is_leaflet] = muscle
        return level * 10 ** (2.5 * texture(x, z) / 20)

    return make_speckle_scene(compute_brightness, rng, depth_m, n_scatterers)


def cysts(seed: int, depth_m: float = 0.1, n_scatterers: int = 60_000) -> Scene:
    """Return uniform speckle with three to seven round lesions, from anechoic to bright."""
    rng = np.random.default_rng(seed)
    lesions = rng.uniform([0.25, -0.6, 0.04, -45], [0.85, 0.6, 0.11, 10], (rng.integers(3, 8), 4))

    def compute_brightness(x: Array, z: Array) -> Array:
        level = np.ones_like(x)
        for distance, angle, radius, contrast_db in lesions:
            is_inside = (
                np.hypot(x - distance * np.sin(angle), z - distance * np.cos(angle)) < radius
            )
            level[is_inside] = 10 ** (contrast_db / 20)
        return level

    return make_speckle_scene(compute_brightness, rng, depth_m, n_scatterers)


def make_lesion_phantom(seed: int, probe: Acquisition, n_scatterers: int = 30_000) -> Scene:
    """Return speckle under the whole face of a linear or convex array, with five round lesions."""
    rng = np.random.default_rng(seed)
    tangents = np.gradient(probe.element_positions_m, axis=0)
    normals = tangents[:, ::-1] * [-1, 0, 1] / np.linalg.norm(tangents, axis=1, keepdims=True)
    end_s = probe.start_times_s.min() + probe.n_samples / probe.sampling_frequency_hz
    depth_m = end_s * probe.sound_speed_m_s / 2
    element_indices, relative_depths = rng.uniform(
        [0, 0.06], [probe.n_elements - 1, 1], (n_scatterers, 2)
    ).T

    def interpolate_vectors(vectors: Array) -> Array:
        """Interpolate `vectors` (element, xyz) at the fractional `element_indices`."""
        indices = np.arange(len(vectors))
        return np.stack([np.interp(element_indices, indices, axis) for axis in vectors.T], axis=1)

    face_m = interpolate_vectors(probe.element_positions_m)
    positions_m = face_m + interpolate_vectors(normals) * (relative_depths * depth_m)[:, None]
    amplitudes = rng.standard_normal(n_scatterers) * relative_depths**1.5
    lesions = rng.uniform([0.05, -40], [0.12, 8], (5, 2))
    for centre_m, (radius, contrast_db) in zip(positions_m[:5], lesions, strict=True):
        is_inside = np.linalg.norm(positions_m - centre_m, axis=1) < radius * depth_m
        amplitudes[is_inside] *= 10 ** (contrast_db / 20)
    return Scene(positions_m, amplitudes)


def _draw_smooth_field(rng: np.random.Generator, cycles: float) -> Callable[[Array, Array], Array]:
    """Return a random field f(x, z) of unit variance, with about `cycles` periods a unit length."""
    kx, kz = 2 * np.pi * cycles * rng.standard_normal((2, 18, 1))
    phase = rng.uniform(0, 2 * np.pi, (18, 1))
    return lambda x, z: np.cos(kx * x + kz * z + phase).sum(axis=0) / 3
