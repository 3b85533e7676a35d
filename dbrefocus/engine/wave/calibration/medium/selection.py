"""Deciding whether a frame needs a motion model or a slowness map.

A frame that already fits well skips both searches. In each function, `fit` is that of `measurement`
under `forward_model`.
"""

import math
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.method import Estimates
from dbrefocus.engine.operators.motion import VelocityBasis
from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.runtime.progress import ProgressCallback
from dbrefocus.engine.wave.calibration.holdout import HoldoutValidation
from dbrefocus.engine.wave.calibration.medium.slowness import search_slowness
from dbrefocus.engine.wave.calibration.probe.search import compute_pixel_strength
from dbrefocus.engine.wave.diagnostics.misfit import compute_misfit_estimates
from dbrefocus.engine.wave.diagnostics.residual_tests import MAX_CLEAN_MOTION
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.solver import motion
from dbrefocus.engine.wave.solver.fit import MIN_ITERATIONS, FrameFit
from dbrefocus.engine.wave.solver.iteration import Solver

#: The misfit from which each model is tried. Uniform full-wave scenes leave 0.01 to 0.02, body
#: walls 0.3 or more, and motion of 10 cm/s over four transmits 0.1.
_MOTION_MISFIT_THRESHOLD = 0.005
_ABERRATION_MISFIT_THRESHOLD = 0.04
_MIN_SCAN_GAIN = 0.02  # that motion gains 0.14 in the velocity scan, and body walls up to 0.02
#: The fraction of the holdout error that each model must remove. Where they apply, they remove 0.9
#: and 0.5.
_MIN_MOTION_REDUCTION = 0.2
_MIN_SLOWNESS_REDUCTION = 0.25
_FAST_MOTION_ITERATION_COUNT = 3  # in validation; each costs several iterations of a static scene
#: In either direction, at the ends of the sequence. It takes twelve images for each iteration.
_MAX_PHASE_RAD = 14.0
_MAX_NYQUIST_FRACTION = 0.7  # of half a cycle from one transmit to the next
#: The velocity range covers this fraction of the echo's energy, and is then widened by the margin.
_COVERED_ENERGY_FRACTION = 0.95
_VELOCITY_RANGE_MARGIN = 1.4
_MAX_OUTER_ITERATIONS = 40
#: The slowness search stops when this many iterations together remove less than
#: `_MIN_REFINEMENT_REDUCTION` of the holdout error.
_STALL_ITERATION_COUNT = 6
_MIN_REFINEMENT_REDUCTION = 0.02


def select_motion_model(
    forward_model: ForwardModel,
    measurement: Measurement,
    fit: FrameFit,
    residual_statistics: Estimates,
) -> ForwardModel:
    """Return `forward_model`, or its version with motion if that predicts clearly better.

    `residual_statistics` is the result of `run_residual_tests` for `fit`.
    """
    transmit_count = forward_model.encoding.acquisition.n_transmits
    if transmit_count < 2:
        return forward_model
    # The score test detects slow motion. Fast motion is nonlinear, and needs a velocity scan.
    has_slow_motion = bool(residual_statistics["motion"] > MAX_CLEAN_MOTION)
    if not has_slow_motion:
        misfit = compute_misfit_estimates(forward_model, measurement.frame, fit)["misfit"]
        if not misfit > _MOTION_MISFIT_THRESHOLD:
            return forward_model
    max_phase_rad = min(_MAX_NYQUIST_FRACTION * math.pi * (transmit_count - 1) / 2, _MAX_PHASE_RAD)
    max_shift_s = max_phase_rad / (2 * math.pi * abs(forward_model.band.centre_hz))
    velocity_basis = VelocityBasis(forward_model.encoding, forward_model.band, max_shift_s)
    velocity, scan_gain = motion.scan_velocities(
        forward_model, velocity_basis, Solver(forward_model, measurement.frame[None], fit.weighting)
    )
    has_fast_motion = bool(scan_gain >= _MIN_SCAN_GAIN)
    if not (has_fast_motion or has_slow_motion):
        return forward_model

    speed = _compute_speed_quantile(velocity, compute_pixel_strength(forward_model, fit))
    shift_s = max_shift_s * min(_VELOCITY_RANGE_MARGIN * speed, 1)
    moving_model = forward_model.with_calibration(
        replace(forward_model.calibration, largest_shift_s=shift_s)
    )

    def validate_motion(iteration_count: int, required_fraction: float) -> bool:
        validation = HoldoutValidation(forward_model, measurement, fit, iteration_count)
        candidate = validation.fit_candidate(moving_model)
        return validation.is_better(candidate, validation.initial_candidate, required_fraction)

    # A few iterations reveal fast motion. Slow motion shows only once the other echo is fitted.
    if has_fast_motion and validate_motion(_FAST_MOTION_ITERATION_COUNT, _MIN_MOTION_REDUCTION):
        return moving_model
    if has_slow_motion and validate_motion(fit.iteration_count, 0.0):
        return moving_model
    return forward_model


@torch.inference_mode(False)  # the search back-propagates, whatever mode its caller is in
def select_slowness_model(
    forward_model: ForwardModel, measurement: Measurement, fit: FrameFit, progress: ProgressCallback
) -> ForwardModel:
    """Return `forward_model`, or one with a new or refined slowness map that predicts better."""
    acquisition = forward_model.encoding.acquisition
    if acquisition.n_transmits < 2 or not forward_model.operator.supports_slowness_search:
        return forward_model
    misfit = compute_misfit_estimates(forward_model, measurement.frame, fit)["misfit"]
    if misfit < _ABERRATION_MISFIT_THRESHOLD:
        return forward_model
    validation = HoldoutValidation(forward_model, measurement, fit, MIN_ITERATIONS)
    reference = validation.initial_candidate
    initial_calibration = forward_model.calibration
    start = reference
    if not (initial_calibration.has_aberration or initial_calibration.has_ideal_elements):
        # The map replaces the phase screen. With both, a body wall correlates 0.02 lower.
        without_screen = _remove_phase_screen(initial_calibration)
        start = validation.fit_candidate(forward_model.with_calibration(without_screen))

    best_calibration = initial_calibration
    errors: list[float] = []
    iterates = search_slowness(start.forward_model, validation.training_measurement, start.fit)
    for calibration, residual in islice(iterates, _MAX_OUTER_ITERATIONS):
        progress(len(errors) / _MAX_OUTER_ITERATIONS)
        errors.append(validation.compute_excess_error(forward_model, residual))
        if errors[-1] == min(errors):
            best_calibration = calibration
        earlier_error = min(errors[:-_STALL_ITERATION_COUNT], default=math.inf)
        if min(errors) >= (1 - _MIN_REFINEMENT_REDUCTION) * earlier_error:
            break

    is_refinement = initial_calibration.has_aberration
    required_fraction = _MIN_REFINEMENT_REDUCTION if is_refinement else _MIN_SLOWNESS_REDUCTION
    reference_error = validation.compute_excess_error(forward_model, reference.fit.residual)
    if min(errors) > (1 - required_fraction) * reference_error:
        return forward_model
    candidate = validation.fit_candidate(forward_model.with_calibration(best_calibration))
    if validation.is_better(candidate, reference, required_fraction):
        return candidate.forward_model
    return forward_model


def _compute_speed_quantile(velocity: Tensor, pixel_energy: Tensor) -> float:
    """Return the |velocity| below which `_COVERED_ENERGY_FRACTION` of `pixel_energy` lies."""
    speeds, order = velocity.abs().flatten().sort()
    cumulative_energy = pixel_energy.flatten()[order].cumsum(0)
    is_covered = cumulative_energy < _COVERED_ENERGY_FRACTION * cumulative_energy[-1]
    return float(speeds[is_covered.sum()])


def _remove_phase_screen(calibration: Calibration) -> Calibration:
    """Return `calibration` with zero element delays, and unit gains unless an element is faulty."""
    element_count = len(calibration.element_delays_s)
    result = replace(calibration, element_delays_s=np.zeros(element_count))
    if calibration.faulty_elements:
        return result
    unit_gains = np.ones(element_count)
    return replace(result, transmit_gains=unit_gains, receive_gains=unit_gains)
