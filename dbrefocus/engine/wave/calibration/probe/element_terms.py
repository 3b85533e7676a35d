"""One Gauss–Newton step for the element delays, the element gains and the uniform medium.

The image is held fixed. The Jacobians are approximate and the residual is exact, so the Jacobians
affect only the rate of convergence.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Array, Calibration, Medium
from dbrefocus.engine.operators.interface import PULSE_DELAY_INDEX, SOUND_SPEED_INDEX
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.engine.wave.forward.model import ForwardModel

# Each loss below is the worst case's NMSE without the rule, on simulated, full-wave and measured
# data.

#: Prior standard deviations of a delay and of a gain. They fix the terms that no data determine.
_DELAY_STD_PERIODS = 0.15
_GAIN_STD = 0.2
#: The same for the difference between an element's transmit and receive gains; it gains 0.6 dB.
_GAIN_DIFFERENCE_STD = 0.1
#: With fewer transmits, `_GAIN_DIFFERENCE_STD` is reduced in proportion; that gains 0.5 dB.
_SUFFICIENT_TRANSMIT_COUNT = 4
#: A term of the medium leaves its nominal value only if it adds this fraction to the reduction by
#: the other terms, and removes the following fraction of the misfit. Without any one of the three
#: limits, searches take 6 to 8% longer.
_MIN_RELATIVE_TERM_REDUCTION = 0.3
_MIN_TERM_REDUCTIONS = {PULSE_DELAY_INDEX: 3e-3, SOUND_SPEED_INDEX: 1e-2}
#: The factor on the reduction that is expected from pure noise. At 0, searches take 24% longer.
_NULL_REDUCTION_FACTOR = 1.5
#: An element's delay jumps to a correlation peak within this range, if that lowers the misfit by
#: `_MIN_JUMP_REDUCTION` variances. An inverted peak is scaled by `_INVERTED_PEAK_FACTOR`. Together
#: they gain 0.6 dB under strong layers.
_MAX_JUMP_PERIODS = 1.5
_MIN_JUMP_REDUCTION = 50
_INVERTED_PEAK_FACTOR = 0.97
_JUMP_LAG_COUNT = 49
_LINEAR_RANGE_PERIODS = 0.25  # a Gauss–Newton step reaches a peak within this range
_GRAM_BIN_COUNT = 64
#: The largest step in the logarithm of the speed, and in the pulse delay in periods. No measured
#: case needs this; it bounds the size of the tables that a diverging search would request.
_MAX_MEDIUM_STEPS = 0.03, 4.0
_FIXED_TERM_PRECISION = 1e20  # a prior precision that holds a term constant
_TRACE_WEIGHT_EPSILON = 1e-6


@dataclass(frozen=True)
class GaussNewtonStep:
    """The result of `LinearisedModel.compute_step`."""

    calibration: Calibration  # with the element terms updated, and the medium unchanged
    delay_updates: Tensor  # in periods for each element, followed by the medium's two terms
    predicted_reduction: float  # as a fraction of the misfit


class LinearisedModel:
    """The predicted frame, linearised in the element terms and the medium, on a decimated band.

    Args:
        calibration: The point of linearisation.
        spectra_and_derivatives: Gρ and its derivatives, from `UniformMediumLinearisation`.
        residual: (transmit, sample, receiver), with the same depth weighting as Gρ.
        weights: Shaped like `residual`: each value's weight, from 0 to 1.
    """

    def __init__(
        self,
        forward_model: ForwardModel,
        calibration: Calibration,
        spectra_and_derivatives: list[Tensor],
        residual: Tensor,
        weights: Tensor,
    ) -> None:
        encoding = forward_model.encoding
        full_band = forward_model.band
        self._element_count = encoding.acquisition.n_elements
        self._transmit_count = encoding.acquisition.n_transmits
        band = full_band.decimate_bins(full_band.compute_bin_stride(self._element_count))
        self._kernels = encoding.kernels
        self._calibration = calibration
        self._period_s = 1 / abs(full_band.centre_hz)
        self._matrix = encoding.matrix[band.bins]

        def to_device(values: Array) -> Tensor:
            return torch.from_numpy(values).to(self._matrix.real)

        radians_per_period = 2 * math.pi * self._period_s * band.frequencies_hz
        self._radians_per_period = radians_per_period.to(self._matrix.real)
        self._transmit_gains = to_device(calibration.transmit_gains)
        self._receive_gains = to_device(calibration.receive_gains)
        delays_periods = to_device(calibration.element_delays_s / self._period_s)
        phasors = torch.exp(-1j * self._radians_per_period[:, None] * delays_periods)
        pair_phasors = phasors[:, :, None] * phasors[:, None]
        self._trace_weights = weights.square().mean(dim=1).sqrt()
        residual = encoding.fourier.compute_spectrum(residual * weights**2, band.bins)
        residual = residual / (self._trace_weights + _TRACE_WEIGHT_EPSILON)

        # The prior shrinks the image. Undo that, or it would appear as a gain and lengthen steps.
        incident = self._encode_spectra(
            spectra_and_derivatives[0] * pair_phasors * self._transmit_gains[:, None]
        )
        predicted = incident * self._receive_gains
        predicted_energy = compute_power(predicted).sum() + DIVISION_EPSILON
        shrinkage = float((predicted.conj() * residual).real.sum() / predicted_energy)
        corrected = [part * pair_phasors * (1 + shrinkage) for part in spectra_and_derivatives]
        #: (bin, element, receiver): Gρ and its derivatives, with the delays and without the gains.
        self._spectra = corrected[0]
        self._medium_derivatives = corrected[1:]
        #: (bin, transmit, receiver): the predicted frame before the receive gains.
        self._incident = incident * (1 + shrinkage)
        self._residual = residual - shrinkage * predicted
        self._residual_energy = float(compute_power(self._residual).sum()) + DIVISION_EPSILON

        bin_power = compute_power(self._residual).mean(dim=(1, 2))
        pulse_power = band.pulse_spectrum**2
        mean_power = (bin_power @ pulse_power) / pulse_power.sum()
        #: The variance of one real measurement, averaged over the pulse's spectrum.
        self._variance = float(mean_power / self._trace_weights.square().mean()) / 2

    def compute_step(
        self, nominal_medium: Medium, free_terms: Collection[int] | None
    ) -> GaussNewtonStep:
        """Return the next step. The arguments are as for `search_calibration`.

        If any element's delay must jump to another correlation peak, the step does only that.
        """
        calibration = self._calibration
        count = self._element_count
        if jumped_calibration := self._correct_cycle_skips():
            no_updates = torch.zeros(count + 2, dtype=torch.float64)
            return GaussNewtonStep(jumped_calibration, no_updates, predicted_reduction=1.0)
        delay_updates, delay_reduction = self._compute_delay_step(nominal_medium, free_terms)
        gain_updates, gain_reduction = self._compute_gain_step()
        transmit_gains = calibration.transmit_gains + gain_updates[:count].numpy()
        receive_gains = calibration.receive_gains + gain_updates[count:].numpy()
        delay_updates_s = delay_updates[:count].numpy() * self._period_s
        calibration = replace(
            calibration,
            element_delays_s=calibration.element_delays_s + delay_updates_s,
            transmit_gains=transmit_gains / np.median(np.abs(transmit_gains)),
            receive_gains=receive_gains / np.median(np.abs(receive_gains)),
        )
        predicted_reduction = (delay_reduction + gain_reduction) / self._residual_energy
        return GaussNewtonStep(calibration, delay_updates, predicted_reduction)

    def _compute_delay_step(
        self, nominal_medium: Medium, free_terms: Collection[int] | None
    ) -> tuple[Tensor, float]:
        """Return `GaussNewtonStep.delay_updates`, and the predicted reduction in energy."""
        count = self._element_count
        pair_gains = self._transmit_gains[:, None] * self._receive_gains
        delay_derivative = -1j * self._radians_per_period[:, None, None]
        gram, gradient = self._build_normal_equations(
            self._spectra * pair_gains * delay_derivative,
            self._incident * self._receive_gains * delay_derivative,
            [self._encode_spectra(part * pair_gains) for part in self._medium_derivatives],
        )
        # Each element has one delay, for both transmit and receive.
        identity = torch.eye(count, dtype=torch.float64)
        expansion = torch.block_diag(torch.cat([identity, identity]), identity[:2, :2])
        gram = expansion.T @ gram @ expansion
        gradient = expansion.T @ gradient
        precision = gram.new_tensor([_DELAY_STD_PERIODS] * count + [math.inf] * 2).pow(-2).diag()
        offset = torch.from_numpy(np.r_[self._calibration.element_delays_s / self._period_s, 0, 0])
        step, reduction = self._solve_regularised(gram, gradient, precision, offset)

        for term, min_fraction in _MIN_TERM_REDUCTIONS.items():
            fixed_precision = precision.clone()
            fixed_precision[count + term, count + term] = _FIXED_TERM_PRECISION
            fixed_step, fixed_reduction = self._solve_regularised(
                gram, gradient, fixed_precision, offset
            )
            if self._transmit_count < 2:  # one transmit cannot separate the medium from the scene
                is_fixed = True
            elif free_terms is not None:
                is_fixed = term not in free_terms
            else:
                min_reduction = max(
                    min_fraction * self._residual_energy,
                    _MIN_RELATIVE_TERM_REDUCTION * fixed_reduction,
                )
                is_nominal = self._calibration.medium[term] == nominal_medium[term]
                is_fixed = is_nominal and reduction - fixed_reduction < min_reduction
            if is_fixed:
                step = fixed_step.where(fixed_precision.diag() < _FIXED_TERM_PRECISION, 0)
                reduction = fixed_reduction
                precision = fixed_precision
        limit_ratio = (step[count:].abs() / step.new_tensor(_MAX_MEDIUM_STEPS)).max()
        return step / limit_ratio.clamp(min=1), reduction

    def _compute_gain_step(self) -> tuple[Tensor, float]:
        """Return the step in the transmit and then the receive gains, and its reduction."""
        gram, gradient = self._build_normal_equations(
            self._spectra * self._receive_gains, self._incident, []
        )
        identity = torch.eye(self._element_count, dtype=torch.float64)
        # A few transmits barely determine a transmit gain, so it is tied to the receive gain.
        transmit_ratio = min(self._transmit_count / _SUFFICIENT_TRANSMIT_COUNT, 1)
        difference_std = _GAIN_DIFFERENCE_STD * transmit_ratio
        difference = torch.cat([identity, -identity], dim=1) / difference_std
        receive_precision = torch.block_diag(0 * identity, identity / _GAIN_STD**2)
        precision = difference.T @ difference + receive_precision
        gains = np.r_[self._calibration.transmit_gains, self._calibration.receive_gains]
        return self._solve_regularised(gram, gradient, precision, torch.from_numpy(gains) - 1)

    def _encode_spectra(self, multistatic_spectra: Tensor) -> Tensor:
        return self._kernels.matmul(self._matrix, multistatic_spectra) * self._trace_weights

    def _build_normal_equations(
        self,
        transmit_derivative: Tensor,
        receive_derivative: Tensor,
        global_derivatives: list[Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Return JᴴJ and Jᴴr in double precision on the CPU, with the terms in argument order.

        Args:
            transmit_derivative: Multistatic spectra. Row t is the derivative by transmit term t.
            receive_derivative: Encoded spectra. Column r is the derivative by receive term r.
            global_derivatives: Encoded spectra, one for each further term.
        """
        weights = self._trace_weights
        count = self._element_count

        def apply_jacobian_adjoint(encoded: Tensor, bins: slice) -> Tensor:
            encoded = encoded[bins]
            correlations = transmit_derivative[bins] @ (encoded * weights).mH
            transmit_terms = (self._matrix[bins].mT * correlations).sum(dim=(0, 2)).real
            receive_terms = (receive_derivative[bins].conj() * encoded).sum(dim=(0, 1)).real
            global_terms = [
                (derivative[bins].conj() * encoded).sum().real[None]
                for derivative in global_derivatives
            ]
            return torch.cat([transmit_terms, receive_terms, *global_terms])

        # Adjacent bins contribute almost equally to JᴴJ, so a subset of them suffices.
        stride = max(len(self._matrix) // _GRAM_BIN_COUNT, 1)
        bins = slice(None, None, stride)
        matrix = self._matrix[bins]
        transmit_part = transmit_derivative[bins]
        receive_part = receive_derivative[bins]
        weighted_part = transmit_part * weights.amax(dim=0)
        transmit_block = ((matrix.mH @ matrix) * (weighted_part.conj() @ weighted_part.mT)).sum(0)
        cross_block = (transmit_part.conj() * (matrix.mH @ (receive_part * weights))).sum(0)

        term_count = 2 * count + len(global_derivatives)
        transmit = slice(0, count)
        receive = slice(count, 2 * count)
        gram = matrix.real.new_zeros(term_count, term_count)
        gram[transmit, transmit] = transmit_block.real
        gram[transmit, receive] = cross_block.real
        gram[receive, transmit] = cross_block.real.T
        gram[receive, receive] = compute_power(receive_part).sum(dim=(0, 1)).diag()
        for index, derivative in enumerate(global_derivatives, start=2 * count):
            gram[index] = gram[:, index] = apply_jacobian_adjoint(derivative, bins)
        gradient = apply_jacobian_adjoint(self._residual, slice(None))
        return stride * gram.double().cpu(), gradient.double().cpu()

    def _solve_regularised(
        self, gram: Tensor, gradient: Tensor, prior_precision: Tensor, offset: Tensor
    ) -> tuple[Tensor, float]:
        """Return the step, and its reduction in energy beyond that expected from pure noise.

        `offset` is the current value of the terms minus their prior mean.
        """
        ridge = self._variance * prior_precision
        identity = torch.eye(len(gram), dtype=gram.dtype)
        inverse = torch.linalg.inv(gram + ridge + DIVISION_EPSILON * identity)
        step = inverse @ (gradient - ridge @ offset)
        null_reduction = _NULL_REDUCTION_FACTOR * self._variance * (inverse @ gram).trace()
        return step, float(step @ gram @ step - null_reduction)

    def _correct_cycle_skips(self) -> Calibration | None:
        """Return the calibration with cycle-skipped delays moved to their correlation peak.

        The gradient vanishes for a delay that is about half a cycle wrong. None if there is none.
        """
        incident = self._incident
        lags = torch.linspace(-_MAX_JUMP_PERIODS, _MAX_JUMP_PERIODS, _JUMP_LAG_COUNT)
        lags = lags.to(self._radians_per_period)
        incident_energy = compute_power(incident).sum(dim=(0, 1)) + DIVISION_EPSILON
        measured = self._residual + incident * self._receive_gains
        cross_spectrum = (incident.conj() * measured).sum(dim=1)
        phasors = torch.exp(1j * lags[:, None] * self._radians_per_period)
        gains = (phasors @ cross_spectrum).real / incident_energy  # (lag, receiver)
        scores = torch.where(gains < 0, -_INVERTED_PEAK_FACTOR * gains, gains)
        peak_scores, peak_indices = scores.max(dim=0)
        local_scores = scores[lags.abs() <= _LINEAR_RANGE_PERIODS].amax(dim=0)
        reductions = (peak_scores**2 - local_scores**2) * incident_energy
        jump_mask = reductions > _MIN_JUMP_REDUCTION * self._variance
        if not jump_mask.any():
            return None
        peak_gains = gains.gather(0, peak_indices[None])[0]
        inversion_mask = jump_mask & (peak_gains * self._receive_gains < 0)
        signs = torch.where(inversion_mask, -1, 1).cpu().numpy()
        jumps_periods = (lags[peak_indices] * jump_mask).cpu().numpy()
        calibration = self._calibration
        return replace(
            calibration,
            element_delays_s=calibration.element_delays_s + jumps_periods * self._period_s,
            transmit_gains=calibration.transmit_gains * signs,
            receive_gains=calibration.receive_gains * signs,
        )
