"""Array geometry, and the propagation paths between elements and pixels."""

import math

import numpy as np
import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.errors import InputError


def check_axes(acquisition: Acquisition) -> None:
    """Raise `InputError` unless the array extends along x and faces z."""
    extent_m = np.ptp(acquisition.element_positions_m, axis=0)
    x_m, y_m, z_m = extent_m
    if z_m > x_m or x_m < 0.02 * y_m or (z_m < 0.02 * y_m and _is_curved_in_elevation(acquisition)):
        extents_mm = ", ".join(f"{1e3 * size_m:.3g}" for size_m in extent_m)
        raise InputError(
            f"the elements span {extents_mm} mm in x, y and z, so their axes look swapped: "
            "x must run along the array, and z into the medium"
        )


def is_matrix_array(acquisition: Acquisition) -> bool:
    """Return whether the elements span over a quarter wavelength in y, and so resolve elevation."""
    return bool(np.ptp(acquisition.element_positions_m[:, 1]) > acquisition.wavelength_m / 4)


def _is_curved_in_elevation(acquisition: Acquisition) -> bool:
    """Return whether the elements form a single smooth row along x that curves in y."""
    x_m, y_m, _ = acquisition.element_positions_m.T
    if len(x_m) < 8 or not is_matrix_array(acquisition):
        return False
    return bool(np.abs(np.diff([x_m, y_m], 2)).max() < 0.1 * acquisition.effective_width_m)


def compute_element_normals(acquisition: Acquisition) -> Tensor:
    """Return unit normals (element, xyz): along z, or radial for a convex array."""
    x_m, _, z_m = torch.from_numpy(acquisition.element_positions_m).T
    angle = torch.zeros_like(x_m)
    if len(x_m) > 2 and z_m.max() - z_m.min() > 1e-3 * (x_m.max() - x_m.min()):
        # The least-squares circle: x² + z² = 2·cx·x + 2·cz·z + constant.
        design_matrix = torch.stack([2 * x_m, 2 * z_m, torch.ones_like(x_m)], dim=1)
        centre_x_m, centre_z_m, _ = torch.linalg.pinv(design_matrix) @ (x_m**2 + z_m**2)
        angle = torch.atan((x_m - centre_x_m) / (z_m - centre_z_m)).nan_to_num()
    return torch.stack([angle.sin(), torch.zeros_like(angle), angle.cos()], dim=1)


def compute_ray_geometry(acquisition: Acquisition, pixels_m: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distance in metres and the obliquity cosine, both (element, pixel).

    `pixels_m` is (pixel, xyz). Both results are on its device. The distance has its precision, and
    the cosine is float32, clamped to [0, 1].
    """
    elements_m = pixels_m.new_tensor(acquisition.element_positions_m)
    x_m, y_m, z_m = (
        pixels_m[:, axis, None] - elements_m[:, axis].contiguous() for axis in range(3)
    )
    normal_x, _, normal_z = compute_element_normals(acquisition).to(pixels_m).T.contiguous()
    distance_m = y_m.square_().addcmul_(x_m, x_m).addcmul_(z_m, z_m).sqrt_().clamp_(min=1e-9)
    axial_distance_m = z_m.mul_(normal_z).addcmul_(x_m, normal_x)
    return distance_m.T, axial_distance_m.div_(distance_m).float().clamp_(0, 1).T


def compute_directivity(acquisition: Acquisition, cosine: Tensor, wavelength_m: float) -> Tensor:
    """Return a flat element's sinc directivity at each obliquity `cosine`."""
    sinc_argument = (
        (1 - cosine**2).sqrt_().mul_(math.pi * acquisition.effective_width_m / wavelength_m)
    )
    return sinc_argument.add_(1e-10).sin().div_(sinc_argument)  # torch.sinc is not vectorised


def compute_carrier_phasor(distance_m: Tensor, wavelength_m: float, amplitude: Tensor) -> Tensor:
    """Return `amplitude`·exp(−2πi·`distance_m` / `wavelength_m`).

    The phase is reduced to one cycle before it is converted to float32.
    """
    phase = (distance_m / wavelength_m).frac_().float().mul_(-2 * math.pi)
    if amplitude.is_complex():
        return torch.complex(phase.cos(), phase.sin()).mul_(amplitude)
    return torch.complex(amplitude * phase.cos(), amplitude * phase.sin())


def is_mirror_symmetric(acquisition: Acquisition, tolerance_m: float) -> bool:
    """Return whether reflecting x about the array's centre reverses the order of its elements."""
    positions_m = torch.from_numpy(acquisition.element_positions_m)
    centred_m = positions_m - positions_m.mean(dim=0)
    mirrored_m = centred_m.flip(0) * torch.tensor([-1, 1, 1])
    return bool((mirrored_m - centred_m).abs().max() < tolerance_m)
