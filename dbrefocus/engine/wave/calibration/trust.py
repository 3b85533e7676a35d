"""Estimating how well the forward model holds at each depth, and what its residual consists of.

`Calibration.trust` is the fraction of the echo that the fit explains, times the cross-validation
slope of that fit. Vectors of (depth,) have `TRUST_DEPTH_COUNT` entries.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import TRUST_DEPTH_COUNT
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power, make_triangular_windows
from dbrefocus.engine.wave.forward.layers import ToeplitzComponent
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.forward.weighting import compensate_missing_data
from dbrefocus.engine.wave.solver.fit import MIN_ITERATIONS, FrameFit, fit_frame

#: The fraction of the echo that remains unexplained even for full-wave data from a uniform medium.
_INTRINSIC_MISFIT = 0.03
#: With fewer transmits there are about as many cells as measurements, and any frame can be fitted.
_MIN_REDUNDANT_TRANSMIT_COUNT = 4
#: This slope counts as unbiased, since the holdout fit has fewer traces. At 1, a moving scene
#: loses 0.35 dB.
_UNBIASED_SLOPE = 0.85
_HOLDOUT_TRANSMIT_STRIDE = 4  # with no transmit held out, layers lose 0.2 dB
#: Two measured metal blocks show 0.09 to 0.4, and a full-wave body wall under 0.01. Below this
#: energy fraction, a Toeplitz component would only cost time.
_MIN_TOEPLITZ_FRACTION = 0.04
#: The size of the subset on which reciprocity is measured.
_RECIPROCITY_BIN_COUNT = 64
_RECIPROCITY_MODE_COUNT = 16


def estimate_trust(
    forward_model: ForwardModel, measurement: Measurement, fit: FrameFit
) -> ForwardModel:
    """Return `forward_model` with its calibration's `trust` estimated from `fit`.

    If the fit leaves echo unexplained or has too few transmits, also estimate `image_gains`,
    `reciprocity` and `layering`.
    """
    encoding = forward_model.encoding
    calibration = forward_model.calibration
    transmit_count = encoding.acquisition.n_transmits
    explained = _compute_explained_fraction(forward_model, measurement, fit).double().cpu().numpy()
    has_unexplained_echo = explained.min() < 1
    valid_transmit_count = measurement.valid_mask.mean() * transmit_count
    if has_unexplained_echo or valid_transmit_count < _MIN_REDUNDANT_TRANSMIT_COUNT - 0.5:
        toeplitz_fraction = 0.0
        if has_unexplained_echo and transmit_count > 1:
            toeplitz_fraction = _estimate_toeplitz_fraction(forward_model, fit)
        reciprocity = _measure_reciprocity(
            encoding, fit.residual * measurement.valid_mask, measurement.noise_variance
        )
        slopes = _compute_holdout_slopes(forward_model, measurement)
        calibration = replace(
            calibration,
            image_gains=(slopes / _UNBIASED_SLOPE).clamp(0, 1).double().cpu().numpy(),
            reciprocity=float(np.clip(reciprocity, 0, 1)),
            layering=toeplitz_fraction if toeplitz_fraction > _MIN_TOEPLITZ_FRACTION else 0.0,
        )
    trust = explained * calibration.image_gains
    return forward_model.with_calibration(replace(calibration, trust=trust))


def select_holdout_receivers(measurement: Measurement) -> Tensor:
    """Return a mask like the frame, of an eighth of the receivers in one off-centre block."""
    receiver_count = measurement.frame.shape[2]
    mask = torch.zeros_like(measurement.valid_mask, dtype=torch.bool)
    start = 5 * receiver_count // 16
    mask[..., start : start + max(receiver_count // 8, 1)] = True
    return mask


def _compute_explained_fraction(
    forward_model: ForwardModel, measurement: Measurement, fit: FrameFit
) -> Tensor:
    """Return (depth,): the fraction of in-band energy that is fitted. Noise counts as explained."""
    whitener = forward_model.whitener
    noise_variance = measurement.noise_variance
    windows = make_triangular_windows(TRUST_DEPTH_COUNT, len(noise_variance), noise_variance.device)

    def compute_depth_energy(frame: Tensor) -> Tensor:
        frame = whitener.apply_bandpass(compensate_missing_data(frame, fit.weighting.weights))
        return windows @ compute_power(frame).mean(dim=(0, 2))

    residual_energy = compute_depth_energy(fit.residual)
    total_energy = compute_depth_energy(measurement.frame)
    excess_energy = residual_energy - whitener.band_fraction * (windows @ noise_variance)
    unexplained_fraction = excess_energy / (total_energy + _estimate_leakage(total_energy))
    return ((1 - unexplained_fraction) / (1 - _INTRINSIC_MISFIT)).clamp(0, 1)


def _estimate_toeplitz_fraction(forward_model: ForwardModel, fit: FrameFit) -> float:
    """Return the Toeplitz component's fraction of the residual's energy, on a decimated band."""
    encoding = forward_model.encoding
    stride = forward_model.band.compute_bin_stride(encoding.acquisition.n_elements)
    band = forward_model.band.decimate_bins(stride)
    spectra = encoding.fourier.compute_spectrum(fit.residual * fit.weighting.weights, band.bins)
    residual = encoding.fourier.compute_signal(spectra, fit.residual.shape[1], band.bins)
    component = ToeplitzComponent(encoding, band, forward_model.calibration)
    return component.estimate_energy_fraction(residual)


def _compute_holdout_slopes(forward_model: ForwardModel, measurement: Measurement) -> Tensor:
    """Return (depth,): the regression slope of holdout traces on their prediction; 1 if unbiased.

    A block of receivers is held out, since a single one is predictable from its neighbours. So is
    every fourth transmit, to detect echo that is consistent only within one transmit, such as a
    reverberation.
    """
    frame = measurement.frame
    transmit_count, sample_count, _ = frame.shape
    holdout_mask = select_holdout_receivers(measurement)
    if transmit_count >= 3:
        holdout_mask[1::_HOLDOUT_TRANSMIT_STRIDE] = True
    fit = fit_frame(forward_model, measurement.with_holdout(holdout_mask), MIN_ITERATIONS)
    predicted = frame - fit.residual
    weights = holdout_mask * forward_model.compute_data_weights(measurement) ** 2
    cross_power = ((predicted.conj() * frame).real * weights).sum(dim=(0, 2))
    predicted_power = (compute_power(predicted) * weights).sum(dim=(0, 2))

    windows = make_triangular_windows(TRUST_DEPTH_COUNT, sample_count, frame.device)
    predicted_energy = windows @ predicted_power
    shrinkage = _estimate_leakage(predicted_energy)  # toward the whole frame's slope
    frame_slope = (cross_power.sum() + DIVISION_EPSILON) / (
        predicted_power.sum() + DIVISION_EPSILON
    )
    return (windows @ cross_power + shrinkage * frame_slope) / (predicted_energy + shrinkage)


def _estimate_leakage(depth_energy: Tensor) -> Tensor:
    """Return (depth,): the model's intrinsic error that leaks in from the adjacent depths.

    A depth with less echo than that cannot be evaluated, and its trust would be up to 0.18 too low.
    """
    local_maxima = torch.nn.functional.max_pool1d(depth_energy[None], 3, 1, 1)[0]
    return _INTRINSIC_MISFIT * local_maxima + DIVISION_EPSILON


def _measure_reciprocity(encoding: Encoding, frame: Tensor, noise_variance: Tensor) -> float:
    """Return the noise-corrected symmetry of `frame` between the encoding's modes; 1 if reciprocal.

    Without this estimate, non-reciprocal clutter loses 0.6 dB.
    """
    mode_vectors, mode_gains = encoding.singular_modes
    if encoding.partial_aperture_decoder:
        return 1.0
    bins = slice(None, None, max(len(mode_gains) // _RECIPROCITY_BIN_COUNT, 1))
    projection = mode_vectors[bins, :, :_RECIPROCITY_MODE_COUNT].mH
    mode_gains = mode_gains[bins, :_RECIPROCITY_MODE_COUNT]
    mode_spectra = projection @ encoding.fourier.compute_spectrum(frame)[bins]
    products = mode_spectra @ (projection @ encoding.matrix[bins]).mT  # (bin, mode, mode)
    off_diagonal = 1 - torch.eye(mode_gains.shape[1], device=mode_gains.device)
    noise_per_bin = noise_variance.sum() / encoding.fourier.length
    noise_energy = noise_per_bin * (mode_gains[:, None] * off_diagonal).sum()
    cross_energy = (products.conj() * products.mT).real.mul(off_diagonal).sum()
    total_energy = (products.conj() * products).real.mul(off_diagonal).sum()
    echo_energy = (total_energy - noise_energy).clamp(min=0)
    return float((cross_energy + DIVISION_EPSILON) / (echo_energy + DIVISION_EPSILON))
