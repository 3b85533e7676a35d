"""Searching for the element terms and the uniform medium, by alternating with image updates."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Array, Calibration, Medium
from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power, compute_quantile
from dbrefocus.engine.wave.calibration.probe.element_terms import LinearisedModel
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.solver.fit import FrameFit
from dbrefocus.engine.wave.solver.iteration import Solver

_MAX_OUTER_ITERATIONS = 12  # 6 leave a long chirp's delay a quarter short
_INNER_ITERATION_COUNT = 2  # solver steps in each outer iteration; 1 loses 0.5 dB
#: The fraction of the misfit that the first step, and each later one, must be predicted to remove.
#: With the second for both, searches take 25% longer; with the first, strong layers lose 2 dB.
_MIN_FIRST_REDUCTION = 0.012
_MIN_LATER_REDUCTION = 0.001
#: A channel is noisy if its residual power exceeds this multiple of the reference quantile over all
#: channels. Weighting such channels down gains 12 dB with faulty elements.
_NOISY_POWER_RATIO = 4
_REFERENCE_QUANTILE = 0.75
#: A larger change of a channel's weight forces a step. At 0, searches take 11% longer.
_WEIGHT_CHANGE_THRESHOLD = 0.6


def search_calibration(
    forward_model: ForwardModel,
    measurement: Measurement,
    fit: FrameFit,
    nominal_medium: Medium,
    free_terms: Collection[int] | None = None,
) -> Iterator[Calibration]:
    """Yield the calibration after each Gauss–Newton step, until a step would gain too little.

    Args:
        fit: That of `measurement` under `forward_model`, where the search starts.
        nominal_medium: The speed of sound and the pulse delay before any search.
        free_terms: The indices of the medium's terms that may change. With None, a term leaves its
            nominal value only if that is predicted to reduce the misfit enough.
    """
    linearisation = forward_model.operator.linearise_uniform_medium(
        compute_pixel_strength(forward_model, fit)
    )
    if linearisation is None:
        return
    calibration = forward_model.calibration
    residual = fit.residual
    weighting = fit.weighting
    solver, image = build_subset_solver(forward_model, measurement, fit, linearisation.pixel_mask)
    for iteration_index in range(_MAX_OUTER_ITERATIONS):
        depth_weights = weighting.variance.rsqrt()
        residual = residual * depth_weights[:, None]
        receive_weights = _estimate_receive_weights(residual, measurement.valid_mask)
        weight_change = np.abs(receive_weights - calibration.receive_weights).max()
        calibration = replace(calibration, receive_weights=receive_weights)
        device_weights = torch.from_numpy(receive_weights).to(measurement.valid_mask)
        weights = measurement.compute_active_set(residual) * device_weights

        spectra = linearisation.compute_spectra_and_derivatives(
            image * forward_model.grid.sample_at_echo_times(depth_weights)
        )
        linearised_model = LinearisedModel(forward_model, calibration, spectra, residual, weights)
        step = linearised_model.compute_step(nominal_medium, free_terms)
        del linearised_model  # free its spectra before the solver runs
        min_reduction = _MIN_LATER_REDUCTION if iteration_index else _MIN_FIRST_REDUCTION
        is_useful = (
            weight_change > _WEIGHT_CHANGE_THRESHOLD or step.predicted_reduction >= min_reduction
        )
        if not (is_useful and step.delay_updates.isfinite().all()):
            return
        speed_m_s, pulse_delay_s = linearisation.update_medium(step.delay_updates[-2:])
        calibration = replace(
            step.calibration, sound_speed_m_s=speed_m_s, pulse_delay_s=pulse_delay_s
        )
        yield calibration

        solver.restart_from_image(image, linearisation.build_frame_operator(calibration))
        solver.update_weighting(weights, weighting.iteration_index)
        for _ in range(_INNER_ITERATION_COUNT):
            solver.step()
        solver.refine_variance()
        image = solver.images[0]
        residual = solver.residuals[0]
        weighting = solver.weighting


def compute_pixel_strength(forward_model: ForwardModel, fit: FrameFit) -> Tensor:
    """Return each pixel's part of the weighted echo energy, as (row, column)."""
    return fit.variance * forward_model.compute_normal_diagonal(fit.weighting)


def build_subset_solver(
    forward_model: ForwardModel, measurement: Measurement, fit: FrameFit, is_free: Tensor
) -> tuple[Solver, Tensor]:
    """Return a solver for the pixels in the mask `is_free` (row, column), and their part of ρ.

    The solver's frame is motion-compensated, and the fitted echo of all other pixels is subtracted.
    """
    image = fit.image * is_free
    frame = measurement.frame
    has_motion = fit.normalised_velocity is not None
    if has_motion or (is_free != forward_model.grid.field_of_view_mask).any():
        frame = fit.residual + forward_model.operator.forward(image[None])[0]
    solver = Solver(forward_model, frame[None], fit.weighting, free_pixel_mask=is_free)
    solver.variance = fit.variance
    return solver, image


def _estimate_receive_weights(residual: Tensor, valid_mask: Tensor) -> Array:
    """Return (receiver,): 1, or for a noisy channel the factor that equalises its residual.

    The reference is a high quantile, since half of the channels may be dead.
    """
    valid_counts = valid_mask.sum(dim=(0, 1))
    power = (compute_power(residual) * valid_mask).sum(dim=(0, 1)) / valid_counts.clamp(min=1)
    reference_power = compute_quantile(power[valid_counts > 0], _REFERENCE_QUANTILE)
    ratio = power / (reference_power + DIVISION_EPSILON)
    return torch.where(ratio > _NOISY_POWER_RATIO, ratio.rsqrt(), 1).double().cpu().numpy()
