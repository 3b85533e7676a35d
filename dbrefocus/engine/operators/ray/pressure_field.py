"""The transmit weights of the paper's imaging chain, modelled on zea's pressure fields."""

from dataclasses import replace

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.geometry import compute_directivity, compute_ray_geometry
from dbrefocus.engine.operators.ray.paths import Paths
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON

_DOWNMIX_FACTOR = 4  # the field is computed at the carrier over this, which makes it smooth
_ZEROED_PIXEL_FRACTION = 0.1  # of each element's pixels, the weakest first


def build_transmit_receive_paths(acquisition: Acquisition, paths: Paths) -> Paths:
    """Return paths with each element twice: a pressure-weighted transmitter, then a receiver."""
    transmit_weights = compute_transmit_weights(
        acquisition, *compute_ray_geometry(acquisition, paths.positions_m)
    )
    amplitude = torch.cat([paths.amplitude * transmit_weights, paths.amplitude])
    return replace(paths, distance_m=paths.distance_m.repeat(2, 1), amplitude=amplitude)


def compute_transmit_weights(
    acquisition: Acquisition, distance_m: Tensor, obliquity_cosine: Tensor
) -> Tensor:
    """Return each element's pressure over the sum of all elements' pressures.

    The inputs and the result are (element, pixel). Each element's weakest pixels get zero.
    """
    wavelength_m = acquisition.wavelength_m
    downmixed_wavelength_m = _DOWNMIX_FACTOR * wavelength_m
    pressure = compute_directivity(acquisition, obliquity_cosine, downmixed_wavelength_m).abs()
    pressure *= distance_m.float().clamp(min=wavelength_m / 2).rsqrt()
    threshold_rank = max(round(_ZEROED_PIXEL_FRACTION * pressure.shape[1]), 1)
    pressure *= pressure >= pressure.kthvalue(threshold_rank, dim=1, keepdim=True).values
    return pressure / (pressure.sum(dim=0) + DIVISION_EPSILON)
