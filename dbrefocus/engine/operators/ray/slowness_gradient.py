"""The ray operator as a differentiable function of the slowness map."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.operators.band import Band
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.ray.aberration import (
    Distortion,
    Propagator,
    compute_slowness_map_size_m,
)
from dbrefocus.engine.operators.ray.field_of_view import FieldOfView
from dbrefocus.engine.operators.ray.frame_operators import MultistaticFrameOperator
from dbrefocus.engine.operators.ray.pairwise import PairwiseOperator
from dbrefocus.engine.operators.ray.scattering import MultistaticScattering, build_pairwise_operator
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power

#: Each gradient uses one pixel in this many, in rotation. Using all of them gains 0.002 of
#: correlation, for four transmits under a full-wave body wall.
_PIXEL_STRIDE = 8
_GAIN_REGULARISATION = 1e-3  # added to a path's power before dividing by it


@dataclass(frozen=True)
class _LinearisationPoint:
    slowness: Tensor  # a leaf of autograd
    pixels: FieldOfView  # the subset that the gradient uses
    distortion: Distortion  # of those pixels' paths, tracked by autograd
    scattering: MultistaticScattering
    frame_operator: MultistaticFrameOperator


class RaySlownessLinearisation:
    """The ray operator's `SlownessLinearisation`. `pixels` must have no mirrored half."""

    _point: _LinearisationPoint

    def __init__(
        self, encoding: Encoding, band: Band, pixels: FieldOfView, calibration: Calibration
    ) -> None:
        acquisition, device = encoding.acquisition, encoding.kernels.device
        if not calibration.has_aberration:
            map_size_m = compute_slowness_map_size_m(acquisition)
            calibration = replace(calibration, slowness_size_m=map_size_m)
        self.calibration = calibration
        self.pixel_mask = pixels.to_image(torch.ones(1, dtype=torch.bool, device=device))
        self._encoding, self._band, self._pixels = encoding, band, pixels
        self._propagator = Propagator(acquisition, calibration, device)
        self.full_depth_phase_rad = self._propagator.full_depth_phase_rad
        self._coordinates = self._propagator.compute_coordinates(pixels.positions_m)
        self._evaluation_count = 0

    def build_frame_operator(self, slowness: Tensor) -> MultistaticFrameOperator:
        """Return HG through `slowness`, and make that the point of linearisation."""
        propagator = self._propagator
        subset = slice(self._evaluation_count % _PIXEL_STRIDE, None, _PIXEL_STRIDE)
        self._evaluation_count += 1
        gradient_pixels = self._pixels.select_pixels(subset)
        with torch.enable_grad():
            slowness = slowness.detach().requires_grad_()
            wavefields = propagator.propagate_wavefields(slowness)
            tracked_distortion = propagator.sample_distortion(
                wavefields, self._coordinates[:, :, subset], gradient_pixels.amplitude
            )
        distortion = propagator.sample_distortion(
            wavefields.detach(), self._coordinates, self._pixels.amplitude
        )
        pair_operator = self._build_pair_operator(self._pixels, distortion)
        scattering = MultistaticScattering(self._encoding, self._band, pair_operator)
        scattering = scattering.with_calibration(self.calibration)
        frame_operator = MultistaticFrameOperator(self._encoding, self._band, scattering)
        self._point = _LinearisationPoint(
            slowness, gradient_pixels, tracked_distortion, scattering, frame_operator
        )
        return frame_operator

    def compute_gradient(self, image: Tensor, weighted_residuals: Tensor) -> Tensor:
        """Return the direction in the map that lowers the misfit of `image` (row, column)."""
        point = self._point
        residual_spectra = point.frame_operator.encode_spectra_adjoint(weighted_residuals)
        pair_spectra = point.scattering.reduce_to_pair_spectra(residual_spectra)
        # (element, pixel): what scaling each one-way path would gain.
        pair_operator = self._build_pair_operator(point.pixels, point.distortion)
        path_slopes = pair_operator.compute_adjoint_per_element(pair_spectra)
        path_slopes *= image.flatten()[point.pixels.pixel_indices[0]].conj()
        if self._band.centre_hz < 0:
            path_slopes = path_slopes.conj().resolve_conj()
        # A factor that is common to all of a pixel's paths belongs to the image.
        gain = point.distortion.gain.detach()
        path_power = compute_power(gain) * point.pixels.amplitude**2
        common_slope = path_slopes.sum(dim=0) / (path_power.sum(dim=0) + DIVISION_EPSILON)
        path_slopes -= path_power * common_slope
        cotangent = path_slopes * gain / (compute_power(gain) + _GAIN_REGULARISATION)
        (gradient,) = torch.autograd.grad(point.distortion.gain, point.slowness, cotangent)
        return gradient

    def _build_pair_operator(self, pixels: FieldOfView, distortion: Distortion) -> PairwiseOperator:
        distorted = pixels.apply_distortion(self._encoding, self._band, distortion)
        return build_pairwise_operator(self._encoding, self._band, distorted)
