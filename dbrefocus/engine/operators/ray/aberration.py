"""Distributed aberration: the effect of a slowness map on each element's wavefield.

Each wavefield is propagated outward in polar coordinates about its element, at the carrier, by the
split-step Fourier method (Stoffa et al., Split-step Fourier migration, 1990). Relative to the
uniform medium's wavefield it is smooth, so a coarse grid represents it at every angle.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from dbrefocus.engine.acquisition.calibration import SLOWNESS_SHAPE, Calibration
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.runtime.workspace import PATH_CHUNK_SIZE
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON

_ANGLE_COUNT = 128  # over the half plane; 224 gain nothing under a body wall
#: The map is tapered to zero over this angle at each end, because the angular FFT is periodic.
_EDGE_TAPER_RAD = 0.25
#: The map's depth is the smaller of these two. Deeper tissue affects a pixel's paths equally.
_MAX_RECORD_DEPTH_FRACTION = 0.6
_MAX_DEPTH_APERTURES = 2


@dataclass(frozen=True)
class Distortion:
    """How each one-way path differs from the uniform medium's. Both are (element, pixel)."""

    delay_s: Tensor  # along the straight ray, minus each pixel's mean
    gain: Tensor  # complex: refraction and diffraction


def compute_slowness_map_size_m(acquisition: Acquisition) -> np.ndarray:
    """Return the width and depth of the region in front of the array that a map covers."""
    aperture_m, _, sag_m = np.ptp(acquisition.element_positions_m, axis=0)
    duration_s = acquisition.n_samples / acquisition.sampling_frequency_hz
    end_s = acquisition.start_times_s.min() + duration_s
    record_limit_m = _MAX_RECORD_DEPTH_FRACTION * end_s * acquisition.sound_speed_m_s / 2
    depth_m = min(record_limit_m, _MAX_DEPTH_APERTURES * aperture_m) + sag_m
    return np.array([aperture_m + depth_m, depth_m])


class Propagator:
    """Split-step propagation for the `sound_speed_m_s` and `slowness_size_m` of a calibration.

    Each element has a polar grid (ring, angle), with one ring for each row of the map.
    """

    def __init__(
        self, acquisition: Acquisition, calibration: Calibration, device: torch.device
    ) -> None:
        width_m, depth_m = calibration.slowness_size_m
        elements_xz_m = acquisition.element_positions_m[:, ::2]
        self._elements_xz_m = torch.from_numpy(elements_xz_m).to(device, torch.float32)
        self._carrier_rad_s = 2 * math.pi * acquisition.demodulation_frequency_hz
        wavenumber = self._carrier_rad_s / calibration.sound_speed_m_s  # rad/m
        self._ring_count = SLOWNESS_SHAPE[0]
        step_m = depth_m / self._ring_count
        self._step_m = step_m
        #: The phase of a path through the whole depth, were the slowness to double.
        self.full_depth_phase_rad = wavenumber * depth_m

        angle_indices = torch.arange(_ANGLE_COUNT, dtype=torch.float64)
        angle_rad = ((angle_indices + 0.5) / _ANGLE_COUNT - 0.5) * math.pi
        radius_m = (torch.arange(self._ring_count, dtype=torch.float64)[:, None] + 0.5) * step_m
        x_m, z_m = torch.from_numpy(elements_xz_m - elements_xz_m.min(axis=0)).T[..., None]
        map_x = (x_m - x_m.max() / 2 + (radius_m * angle_rad.sin())[:, None]) / (width_m / 2)
        map_z = (z_m + (radius_m * angle_rad.cos())[:, None]) / (depth_m / 2) - 1
        map_coordinates = torch.stack([map_x, map_z], dim=-1).flatten(0, 1)[None]
        #: (1, ring and element, angle, xz): the polar grids in the map's normalised coordinates.
        self._map_coordinates = map_coordinates.to(self._elements_xz_m)

        taper = ((math.pi / 2 - angle_rad.abs()) / _EDGE_TAPER_RAD).clamp(max=1)
        #: (angle,): the phase of one step for each unit of the map.
        self._step_phase_rad = (taper * wavenumber * step_m).to(self._elements_xz_m)

        angular_order = torch.fft.fftfreq(_ANGLE_COUNT, 1 / (2 * _ANGLE_COUNT), dtype=torch.float64)
        tangential_wavenumber = angular_order / (radius_m + step_m / 2)
        radial_wavenumber = (wavenumber**2 - tangential_wavenumber**2).to(torch.cdouble).sqrt()
        exponent_per_m = -1j * (radial_wavenumber.real - wavenumber) - radial_wavenumber.imag.abs()
        #: (ring, angular order): the diffraction of one step.
        self._transfer_functions = (exponent_per_m * step_m).exp().to(device, torch.cfloat)

    def propagate_wavefields(self, slowness: Tensor) -> Tensor:
        """Return (element, 3, ring, angle): the real and imaginary gain, and the delay in s.

        The delay is detached, so autograd attributes all of a change in `slowness` to the gain.
        """
        polar_slowness = _sample_bilinear(slowness[None, None], self._map_coordinates)
        phase_rad = polar_slowness.view(self._ring_count, -1, _ANGLE_COUNT) * self._step_phase_rad
        screens = torch.complex(phase_rad.cos(), -phase_rad.sin())
        wavefield = torch.ones_like(screens[0])
        rings = []
        for screen, transfer in zip(screens.unbind(), self._transfer_functions, strict=True):
            wavefield = torch.fft.ifft(torch.fft.fft(wavefield * screen) * transfer)
            rings.append(wavefield)
        ray_phase_rad = phase_rad.detach().cumsum(dim=0)
        ray_compensation = torch.complex(ray_phase_rad.cos(), ray_phase_rad.sin())
        gain = torch.view_as_real(torch.stack(rings) * ray_compensation)
        delay_s = ray_phase_rad[..., None] / self._carrier_rad_s
        return torch.cat([gain, delay_s], dim=-1).permute(1, 3, 0, 2)

    def compute_coordinates(self, pixels_m: Tensor) -> Tensor:
        """Return (element, 1, pixel, 2): normalised angle and radius, for (pixel, xyz)."""
        elements_xz_m = self._elements_xz_m
        x_m, z_m = pixels_m.T[::2, None].to(elements_xz_m) - elements_xz_m.T[..., None]
        # Each ring holds the wavefield at its outer edge.
        ring = torch.hypot(x_m, z_m) / self._step_m - 0.5
        radius = ring * (2 / self._ring_count) - 1
        angle = torch.atan2(x_m, z_m) * (2 / math.pi)
        return torch.stack([angle, radius], dim=-1)[:, None]

    def sample_distortion(
        self, wavefields: Tensor, coordinates: Tensor, amplitude: Tensor
    ) -> Distortion:
        """Return the distortion at `coordinates`, from `compute_coordinates`.

        Each pixel's mean delay, weighted by the square of `amplitude` (element, pixel), is removed
        so that the image is not displaced.
        """
        real, imag, delay_s = _sample_bilinear(wavefields, coordinates)[:, :, 0].unbind(1)
        weight = amplitude.to(real).square()
        delay_s = delay_s.detach()
        mean_delay_s = (delay_s * weight).sum(dim=0) / (weight.sum(dim=0) + DIVISION_EPSILON)
        return Distortion(delay_s - mean_delay_s, torch.complex(real, imag))


def compute_distortion(
    acquisition: Acquisition, calibration: Calibration, pixels_m: Tensor, amplitude: Tensor
) -> Distortion:
    """Return the distortion by `calibration.slowness`, on the device of `pixels_m` (pixel, xyz).

    `amplitude` (element, pixel) is as in `Propagator.sample_distortion`.
    """
    propagator = Propagator(acquisition, calibration, pixels_m.device)
    wavefields = propagator.propagate_wavefields(pixels_m.new_tensor(calibration.slowness).float())
    chunk_size = PATH_CHUNK_SIZE // acquisition.n_elements
    chunks = zip(pixels_m.split(chunk_size), amplitude.split(chunk_size, dim=1), strict=True)
    delays_s = []
    gains = []
    for chunk_pixels_m, chunk_amplitude in chunks:
        coordinates = propagator.compute_coordinates(chunk_pixels_m)
        distortion = propagator.sample_distortion(wavefields, coordinates, chunk_amplitude)
        delays_s.append(distortion.delay_s.T)
        gains.append(distortion.gain.T)
    return Distortion(torch.cat(delays_s).T, torch.cat(gains).T)


def _sample_bilinear(maps: Tensor, coordinates: Tensor) -> Tensor:
    return grid_sample(maps, coordinates, "bilinear", padding_mode="border", align_corners=False)
