"""Estimating a velocity map from one frame, with no read on the host.

Velocities are (row, column), and normalised to the range −1 to 1 of a `VelocityBasis`.
"""

import math

import torch
from torch import Tensor

from dbrefocus.engine.operators.motion import MovingFrameOperator, VelocityBasis
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power, smooth_2d
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.solver.iteration import Solver

#: At 5, the velocity's error is a quarter greater at 20 dB, and about as great at 5 dB.
_FINE_SMOOTHING_PIXELS = 3.0
_COARSE_SMOOTHING_PIXELS = 16.0
_COARSE_SCALE_WEIGHT = 0.01  # the coarse scale dominates only where the fine one has no echo
_SCAN_STEP_RAD = 0.5
_RELATIVE_PRECISION_FLOOR = 0.1
#: The image absorbs part of a velocity error, so a Gauss–Newton step is too short. From 1 to 2
#: changes the error by 1% of the peak; 3.5 diverges.
_OVERRELAXATION_FACTOR = 1.3
#: Within this range, Gauss–Newton steps converge from zero velocity. A scan errs by 0.1 to 0.3 rad,
#: which costs more than 1 cm/s does over four transmits.
_LINEAR_RANGE_RAD = 1.0


def estimate_initial_velocity(
    forward_model: ForwardModel, velocity_basis: VelocityBasis, solver: Solver
) -> Tensor:
    """Return the velocity map that a fit starts from."""
    if velocity_basis.max_phase_rad <= _LINEAR_RANGE_RAD:
        return torch.zeros_like(solver.precision)
    return scan_velocities(forward_model, velocity_basis, solver)[0]


def scan_velocities(
    forward_model: ForwardModel, velocity_basis: VelocityBasis, solver: Solver
) -> tuple[Tensor, Tensor]:
    """Return the velocities that maximise the local backprojected power, and the gain in power.

    The gain is the relative increase over zero velocity, for the whole image. `solver` must not
    have taken a step yet.
    """
    basis_images = velocity_basis.compute_adjoint_per_velocity(
        forward_model.operator, solver.weighted_residuals
    )[0]
    precision_floor = _RELATIVE_PRECISION_FLOOR * solver.precision.mean()
    basis_images = basis_images * (solver.precision + precision_floor + DIVISION_EPSILON).rsqrt()

    zero_index = max(math.ceil(velocity_basis.max_phase_rad / _SCAN_STEP_RAD), 2)
    candidates = torch.linspace(
        -1, 1, 2 * zero_index + 1, dtype=torch.float32, device=basis_images.device
    )
    weights = velocity_basis.compute_interpolation_weights(candidates)[0].conj()
    scores = _smooth_maps(
        forward_model, compute_power(torch.tensordot(weights, basis_images, ([0], [0])))
    )

    # Interpolate a parabola through the best score and its two neighbours.
    best_index = scores.argmax(dim=0, keepdim=True).clamp(1, 2 * zero_index - 1)
    lower, peak, upper = [scores.gather(0, best_index + shift)[0] for shift in (-1, 0, 1)]
    curvature = (2 * peak - lower - upper).clamp(min=DIVISION_EPSILON)
    offset = ((upper - lower) / (2 * curvature)).clamp(-1, 1)
    velocity = (best_index[0] + offset) / zero_index - 1
    velocity = _average_velocity(forward_model, velocity * peak, peak)
    power_gain = scores.amax(dim=0).sum() / (scores[zero_index].sum() + DIVISION_EPSILON) - 1
    return velocity, power_gain


def refine_velocity(
    forward_model: ForwardModel,
    velocity_basis: VelocityBasis,
    solver: Solver,
    frame_operator: MovingFrameOperator,
) -> Tensor:
    """Return the velocity of `frame_operator` after one locally averaged Gauss–Newton step."""
    image = solver.images[0]
    derivative_image = frame_operator.compute_derivative_adjoint(solver.weighted_residuals)[0]
    gradient = (image.conj() * derivative_image).real
    curvature_factor = solver.pixels_per_cell * velocity_basis.mean_square_phase_rad2
    curvature = compute_power(image) * solver.precision * curvature_factor
    weighted_velocity = (
        curvature * frame_operator.normalised_velocity + _OVERRELAXATION_FACTOR * gradient
    )
    return _average_velocity(forward_model, weighted_velocity, curvature)


def _average_velocity(
    forward_model: ForwardModel, weighted_velocity: Tensor, weights: Tensor
) -> Tensor:
    """Return the local weighted mean of a velocity, from its product with `weights`."""
    numerator, denominator = _smooth_maps(forward_model, torch.stack([weighted_velocity, weights]))
    return (numerator / (denominator + DIVISION_EPSILON)).clamp(-1, 1)


def _smooth_maps(forward_model: ForwardModel, maps: Tensor) -> Tensor:
    kernels = forward_model.encoding.kernels
    fine = smooth_2d(kernels, maps, _FINE_SMOOTHING_PIXELS)
    return fine + _COARSE_SCALE_WEIGHT * smooth_2d(kernels, maps, _COARSE_SMOOTHING_PIXELS)
