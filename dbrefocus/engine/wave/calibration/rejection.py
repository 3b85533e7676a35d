"""Rejecting a frame whose holdout values cannot be predicted.

There are two predictors. The calibrated wave model covers motion, and reciprocity covers any
aberration or multiple scattering. Both are scored on the echo above the noise.
"""

import numpy as np
import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import WEAK_GAIN_THRESHOLD
from dbrefocus.engine.preprocessing.consistency.causes import check_consistency
from dbrefocus.engine.preprocessing.echo_detection import detect_echo, detect_spikes
from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.preprocessing.receiver_coherence import detect_receiver_coherence
from dbrefocus.engine.sequences import interleaved
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_depth_power, compute_power
from dbrefocus.engine.wave.calibration.trust import select_holdout_receivers
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.solver.fit import MIN_ITERATIONS, fit_frame
from dbrefocus.errors import InputError, UnexplainedFrameError

#: Either predictor passes from this correlation. Transmits in the wrong order reached 0.24 under
#: the model and 0.29 by reciprocity; copper with nine weak transmitters has 0.79 by reciprocity.
_MIN_CORRELATION = 0.5
#: The limit for the model where reciprocity cannot be measured, so that aberration is possible.
#: A body wall has lowered the model's correlation to 0.35.
_MIN_CORRELATION_WITHOUT_RECIPROCITY = 0.1
#: Below this fraction of echo, a frame is mostly noise, and no prediction is expected of it.
_MIN_ECHO_FRACTION = 0.3
_RECIPROCITY_TRANSMIT_COUNT = 16
_TESTED_SHIFTS = 1, -1, 2, -2
_MIN_REORDERED_RECIPROCITY = 0.85  # the right order shows 0.87 to 1, and a wrong one under 0.3
_RELATIVE_POWER_FLOOR = 1e-4  # depths that are weaker than this are muted, and are not equalised


def check_prediction(forward_model: ForwardModel, measurement: Measurement) -> bool:
    """Raise `UnexplainedFrameError` if the frame's signal contradicts its acquisition.

    Return False for a frame of only band-limited noise, which no model should explain, and
    otherwise True.
    """
    has_spikes = bool(detect_spikes(measurement))
    if not (has_spikes or detect_echo(measurement.noise_estimate.evidence)):
        return True
    period_samples = forward_model.encoding.acquisition.period_samples
    total_power = compute_depth_power(
        forward_model.encoding.kernels, measurement.frame, period_samples
    )
    depth_weights = (total_power + _RELATIVE_POWER_FLOOR * total_power.mean()).reciprocal()
    noise_power = measurement.noise_estimate.evidence.noise_floor * (not has_spikes)
    echo_power = (total_power - noise_power).clamp(min=0)
    if float(echo_power.sum() / total_power.sum()) < _MIN_ECHO_FRACTION:
        return True
    reciprocity = _measure_reciprocity(forward_model, measurement.frame, noise_power)
    if reciprocity is not None:
        if reciprocity >= _MIN_CORRELATION:
            return True
        _check_transmit_order(forward_model, measurement.frame, noise_power)
        balanced_frame = _balance_element_gains(forward_model, measurement.frame)
        balanced_reciprocity = _measure_reciprocity(forward_model, balanced_frame, noise_power)
        if balanced_reciprocity is not None and balanced_reciprocity >= _MIN_CORRELATION:
            return True
    # Each depth counts by its fraction of echo, so neither one strong echo nor the noise dominates.
    depth_weights *= echo_power * depth_weights
    correlation = _measure_model_prediction(forward_model, measurement, depth_weights, noise_power)
    is_lenient = reciprocity is None and not has_spikes
    min_correlation = _MIN_CORRELATION_WITHOUT_RECIPROCITY if is_lenient else _MIN_CORRELATION
    if correlation >= min_correlation:
        return True
    if not (has_spikes or detect_receiver_coherence(measurement.frame)):
        try:  # echoes in shuffled channels are incoherent too
            check_consistency(forward_model.encoding.acquisition, measurement.frame)
        except InputError as error:
            raise UnexplainedFrameError(str(error)) from error
        return False
    # One transmit has no order to be wrong, and nothing distinguishes a wrong description from
    # aberration: one valid plane wave through a body wall on 128 elements correlates 0.09.
    if forward_model.encoding.acquisition.n_transmits == 1 and not has_spikes:
        return True
    cause = (
        "it holds spikes in place of echoes"
        if has_spikes
        else "check the order, the codes and the delays of the transmits, and the channel order; "
        "motion beyond the aliasing speed looks the same"
    )
    raise UnexplainedFrameError(
        f"the model does not explain the frame: withheld traces correlate {correlation:.2f} with "
        f"their prediction, and at least {min_correlation} is required; {cause}"
    )


def _balance_element_gains(forward_model: ForwardModel, frame: Tensor) -> Tensor:
    """Return `frame` as if each element received with its transmit gain, which is reciprocal."""
    calibration = forward_model.calibration
    receive_gains = np.maximum(np.abs(calibration.receive_gains), WEAK_GAIN_THRESHOLD)
    factors = np.abs(calibration.transmit_gains) / receive_gains
    return frame * torch.from_numpy(factors).to(frame.device, torch.float32)


def _check_transmit_order(forward_model: ForwardModel, frame: Tensor, noise_power: Tensor) -> None:
    """Raise `UnexplainedFrameError` if another order of the transmits is clearly reciprocal.

    The model alone can miss this: inverted transmitters explain half of rolled Hadamard codes.
    """
    order = torch.arange(len(frame), device=frame.device)
    candidates = {f"rolled by {shift}": order.roll(-shift) for shift in _TESTED_SHIFTS}
    candidates["reversed"] = order.flip(0)
    for description, candidate in candidates.items():
        reciprocity = _measure_reciprocity(forward_model, frame[candidate], noise_power)
        if reciprocity is not None and reciprocity >= _MIN_REORDERED_RECIPROCITY:
            raise UnexplainedFrameError(
                f"the model does not explain the frame: its transmit order is {description}, "
                f"and undoing that raises its reciprocity to {min(reciprocity, 1):.2f}"
            )


def _measure_model_prediction(
    forward_model: ForwardModel,
    measurement: Measurement,
    depth_weights: Tensor,
    noise_power: Tensor,
) -> float:
    """Return the correlation of holdout receivers' echo with its prediction from the others."""
    holdout_mask = select_holdout_receivers(measurement)
    frame = measurement.frame
    fit = fit_frame(forward_model, measurement.with_holdout(holdout_mask), MIN_ITERATIONS)
    predicted = frame - fit.residual
    data_weights = forward_model.compute_data_weights(measurement)
    weights = holdout_mask * data_weights**2 * depth_weights[:, None]
    cross_energy = ((predicted.conj() * frame).real * weights).sum()
    predicted_energy = (compute_power(predicted) * weights).sum()
    echo_energy = ((compute_power(frame) - noise_power[:, None]) * weights).sum()
    norm_product = predicted_energy.sqrt() * echo_energy.clamp(min=0).sqrt()
    return float(cross_energy / (norm_product + DIVISION_EPSILON))


def _measure_reciprocity(
    forward_model: ForwardModel, frame: Tensor, noise_power: Tensor
) -> float | None:
    """Return the correlation of YHᵀ with its transpose off the diagonal, corrected for noise.

    None if the transmits do not overlap enough to measure it, or if receivers are missing.
    """
    encoding = forward_model.encoding
    band = forward_model.band
    transmit_count = encoding.acquisition.n_transmits
    if transmit_count < 2 or encoding.partial_aperture_decoder:
        return None
    transmits = interleaved(min(transmit_count, _RECIPROCITY_TRANSMIT_COUNT), transmit_count)
    matrix = encoding.matrix[band.bins][:, transmits] * band.pulse_spectrum[:, None, None]
    products = encoding.fourier.compute_spectrum(frame[transmits], band.bins) @ matrix.mT
    off_diagonal = 1 - torch.eye(len(transmits), dtype=torch.float32, device=products.device)
    cross_energy = ((products * products.mT.conj()).real * off_diagonal).sum()
    energy = (compute_power(products) * off_diagonal).sum()
    noise_per_bin = noise_power.sum() / encoding.fourier.length
    echo_energy = energy - noise_per_bin * compute_power(matrix).sum() * (len(transmits) - 1)
    if echo_energy <= _MIN_ECHO_FRACTION * energy:
        return None
    return float(cross_energy / echo_energy)
