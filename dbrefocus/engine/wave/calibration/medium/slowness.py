"""Fitting a slowness map to one frame, by alternating updates of the map and of the image."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from dbrefocus.engine.acquisition.calibration import (
    MAX_RELATIVE_SLOWNESS,
    SLOWNESS_SHAPE,
    Calibration,
)
from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.wave.calibration.probe.search import (
    build_subset_solver,
    compute_pixel_strength,
)
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.solver.fit import FrameFit

# The correlations below are for four transmits under a full-wave body wall.

#: The map is a sum of levels with these decimation factors. Without the finest it loses 0.04.
_PYRAMID_FACTORS = 1, 2, 4, 8
#: The largest phase change of a path from one level's step. From 1 to 1.7 changes under 0.003.
_STEP_RAD = 1.3
_REFINEMENT_STEP_FACTOR = 0.4  # when starting from an existing map
#: Adam's β₁ and β₂. The image absorbs much of each step, so the map oscillates at β₁ = 0.5.
_FIRST_MOMENT_DECAY = 0.8
_SECOND_MOMENT_DECAY = 0.9
#: Adam's ε, relative to a level's largest gradient. Cells with weaker gradients take shorter steps.
_RELATIVE_EPSILON = 0.03
#: Steps decay by e over this fraction of the depth, since the data constrain the near field best.
#: It gains 0.02 in ten iterations.
_STEP_DECAY_DEPTH_FRACTION = 0.65
#: Factor on the reflectivity in each outer iteration. It removes aberration fitted into the image.
_IMAGE_DECAY_FACTOR = 0.9


def search_slowness(
    forward_model: ForwardModel, measurement: Measurement, fit: FrameFit
) -> Iterator[tuple[Calibration, Tensor]]:
    """Yield a calibration and its residual after each outer iteration, indefinitely.

    The search starts from the map of `forward_model`, and from its `fit` to `measurement`. The next
    iteration overwrites the residual.
    """
    linearisation = forward_model.operator.linearise_slowness(
        compute_pixel_strength(forward_model, fit)
    )
    calibration = linearisation.calibration
    solver, image = build_subset_solver(forward_model, measurement, fit, linearisation.pixel_mask)
    initial_slowness = torch.from_numpy(calibration.slowness).to(fit.variance)
    optimiser = _PyramidOptimiser(initial_slowness, linearisation.full_depth_phase_rad)
    while True:
        with torch.enable_grad():
            slowness = optimiser.compute_slowness()
        solver.restart_from_image(
            image * _IMAGE_DECAY_FACTOR, linearisation.build_frame_operator(slowness)
        )
        weights = forward_model.compute_data_weights(measurement, solver.residuals[0])
        solver.update_weighting(weights, fit.weighting.iteration_index)
        solver.step()
        solver.refine_variance()
        image = solver.images[0]
        host_slowness = slowness.detach().double().cpu().numpy()
        yield replace(calibration, slowness=host_slowness), solver.residuals[0]
        optimiser.step(slowness, linearisation.compute_gradient(image, solver.weighted_residuals))


class _PyramidOptimiser:
    """Adam, on a multiresolution pyramid that is added to `initial_slowness`.

    The first moment has no bias correction, so that the first steps do not overshoot.
    """

    def __init__(self, initial_slowness: Tensor, full_depth_phase_rad: float) -> None:
        self._initial_slowness = initial_slowness
        self._learning_rate = _STEP_RAD / full_depth_phase_rad
        if initial_slowness.any():
            self._learning_rate *= _REFINEMENT_STEP_FACTOR
        self._step_count = 0
        row_count, column_count = SLOWNESS_SHAPE
        self._levels = [
            initial_slowness.new_zeros(1, 1, row_count // factor, column_count // factor)
            for factor in _PYRAMID_FACTORS
        ]
        for level in self._levels:
            level.requires_grad_()
        self._first_moments = [torch.zeros_like(level) for level in self._levels]
        self._second_moments = [torch.zeros_like(level) for level in self._levels]
        log_weights = torch.linspace(0, -1 / _STEP_DECAY_DEPTH_FRACTION, len(initial_slowness))
        self._depth_weights = log_weights.exp().to(initial_slowness)[:, None]

    def compute_slowness(self) -> Tensor:
        """Return the current map, which is differentiable with respect to the pyramid."""
        levels = [interpolate(level, SLOWNESS_SHAPE, mode="bilinear") for level in self._levels]
        slowness = self._initial_slowness + torch.cat(levels).sum(dim=(0, 1)) * self._depth_weights
        return slowness.clamp(-MAX_RELATIVE_SLOWNESS, MAX_RELATIVE_SLOWNESS)

    def step(self, slowness: Tensor, descent_direction: Tensor) -> None:
        """Back-propagate `descent_direction` through `slowness`, and take one step along it."""
        self._step_count += 1
        bias_correction = 1 - _SECOND_MOMENT_DECAY**self._step_count
        gradients = torch.autograd.grad(slowness, self._levels, descent_direction)
        for level, first_moment, second_moment, gradient in zip(
            self._levels, self._first_moments, self._second_moments, gradients, strict=True
        ):
            first_moment.lerp_(gradient, 1 - _FIRST_MOMENT_DECAY)
            second_moment.lerp_(gradient**2, 1 - _SECOND_MOMENT_DECAY)
            rms = (second_moment / bias_correction).sqrt()
            update = first_moment / (rms + _RELATIVE_EPSILON * rms.max() + DIVISION_EPSILON)
            level.detach().add_(update, alpha=self._learning_rate)
