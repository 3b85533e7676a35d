"""Rejection of a frame that contradicts its acquisition in a way that a known cause explains.

A cause is reported only if correcting it restores a law that the frame broke: reciprocity, or the
expected moveout. Noise, aberration and motion break those laws too, but no correction then
restores them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.geometry import is_matrix_array
from dbrefocus.engine.preprocessing.artefacts import (
    AMPLITUDE_EPSILON,
    detect_zero_traces,
    remove_narrowband_interference,
)
from dbrefocus.engine.preprocessing.consistency import neighbours
from dbrefocus.engine.preprocessing.consistency.interleaving import (
    has_interleaved_spectrum,
    list_deinterleaved,
)
from dbrefocus.engine.preprocessing.consistency.moveout import compute_moveout_gains
from dbrefocus.engine.preprocessing.consistency.reciprocity import ReciprocityTest
from dbrefocus.engine.preprocessing.consistency.ring_down import mute_ring_down
from dbrefocus.engine.preprocessing.consistency.transmits import find_transmit_error
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON, as_real
from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.errors import InputError

_MIN_ELEMENTS = 8
_MIN_SAMPLES = 64
#: Reciprocity holds above this correlation.
_MIN_CORRELATION = 0.7
#: A correction must divide the reciprocity error (one minus the correlation) by this factor.
_MIN_ERROR_RATIO = 4
#: Above this correlation, a transmit offset is no evidence of a walking aperture.
_MAX_BROKEN_CORRELATION = 0.9
#: A hypothesis's moveout gain must be this many standard errors, and this multiple of the nominal
#: gain. At the correct rate, IQ data gain at least 1.9 times as much as at half of that rate.
_MIN_SIGNIFICANCE = 3.5
_MIN_GAIN_RATIO = 1.5
_MIN_SEMBLANCE_RATIO = 1.1  # a smaller increase is no evidence
#: With one transmit, a few point targets can make any channels of a smaller array coherent.
_MIN_SINGLE_TRANSMIT_ELEMENTS = 32
_CHANNEL_ORDER_MESSAGE = (
    "the channels are not in the order of the elements: "
    "sort them, or give each one's element in rx_aperture_indices"
)


@dataclass(frozen=True)
class _Hypothesis:
    """One interpretation of the stored samples. The nominal one is the input, unchanged."""

    acquisition: Acquisition
    frame: Tensor

    @cached_property
    def reciprocity(self) -> ReciprocityTest:
        return ReciprocityTest(self.acquisition, self.frame)

    @cached_property
    def _moveout_result(self) -> tuple[Tensor, float]:
        return compute_moveout_gains(self.acquisition, self.frame)

    @property
    def moveout_gains(self) -> Tensor:
        return self._moveout_result[0]

    @property
    def semblance(self) -> float:
        return self._moveout_result[1]

    def scale_sampling_rate(self, factor: float) -> "_Hypothesis":
        """Return the hypothesis that the samples were taken at `factor` times this rate."""
        rate_hz = factor * self.acquisition.sampling_frequency_hz
        return _Hypothesis(replace(self.acquisition, sampling_frequency_hz=rate_hz), self.frame)

    def has_focus_maximum(self) -> bool:
        """Return whether the moveout gain has a local maximum at about this sampling rate.

        Under any wrong sound speed the gain only increases toward this rate. Oblique echoes put
        the maximum at a slightly lower rate.
        """

        def compute_gain(factor: float) -> Tensor:
            return self.scale_sampling_rate(factor).moveout_gains.sum()

        inner_gain = max(compute_gain(0.85), compute_gain(0.97))
        outer_gain = max(compute_gain(0.65), compute_gain(1.05))
        return bool(inner_gain > outer_gain)

    def restores_reciprocity(self, nominal: "_Hypothesis", is_moving: bool = True) -> bool:
        """Return whether reciprocity is broken under `nominal` and holds under this hypothesis.

        If `is_moving`, the error that motion could explain does not count against `nominal`.
        """
        if self.acquisition.n_transmits < 2 or nominal.acquisition.listening is not None:
            return False
        correlation = self.reciprocity.compute_correlation()
        is_broken = nominal.reciprocity.compute_correlation() < _MIN_CORRELATION
        return is_broken and _is_corrected(
            nominal.reciprocity.compute_correlation(is_moving), correlation
        )

    def improves_focus(self, nominal: "_Hypothesis") -> bool:
        """Return whether the moveout gain is significantly higher than under `nominal`."""
        if not _has_spatial_codes(nominal.acquisition) or is_matrix_array(nominal.acquisition):
            return False
        has_transmit_pairs = self.acquisition.n_transmits > 1
        if has_transmit_pairs and self.reciprocity.compute_correlation() < _MIN_CORRELATION:
            return False
        # On a small array, excess curvature can have a high moveout gain but a lower semblance.
        if self.semblance < _MIN_SEMBLANCE_RATIO * nominal.semblance:
            return False
        improvements = self.moveout_gains - nominal.moveout_gains
        z_score = min(_compute_z_score(improvements), _compute_z_score(self.moveout_gains))
        return bool(
            z_score > _MIN_SIGNIFICANCE
            and self.moveout_gains.sum() > _MIN_GAIN_RATIO * nominal.moveout_gains.sum()
        )

    def is_better_than(self, nominal: "_Hypothesis") -> bool:
        """Return whether this hypothesis restores reciprocity or improves the focus."""
        return self.restores_reciprocity(nominal) or self.improves_focus(nominal)


def check_consistency(acquisition: Acquisition, frame: Tensor) -> None:
    """Raise `InputError`, with the cause, if `frame` contradicts `acquisition`.

    `frame` is (transmit, sample, receiver). The check runs on the CPU, and skips very small frames.
    """
    if acquisition.n_elements < _MIN_ELEMENTS or acquisition.n_samples < _MIN_SAMPLES:
        return
    frame = frame.cpu()
    inverse_peak = (as_real(frame).abs().max() + AMPLITUDE_EPSILON).reciprocal()
    frame = remove_narrowband_interference(frame * inverse_peak)
    cause = _find_cause(acquisition, frame)
    if cause:
        # If the ring-down has most of the energy, the echoes after it must show a cause too.
        muted = mute_ring_down(acquisition, frame)
        if compute_power(muted).sum() < compute_power(frame).sum() / 2:
            cause = _find_cause(acquisition, muted)
    cause = cause or find_transmit_error(acquisition, frame)
    if cause:
        raise InputError(f"the echoes contradict the scan's description: {cause}")


def _find_cause(acquisition: Acquisition, frame: Tensor) -> str | None:
    """Return the message of the first cause that the frame supports, or None."""
    if not frame.any():
        return None
    nominal = _Hypothesis(acquisition, frame)
    if _has_interleaved_iq(nominal):
        return (
            "the samples are interleaved I and Q, not RF: store each pair of rows as one complex "
            "sample, with the rate of the pairs as sampling_frequency"
        )
    for hypothesis, cause in _list_layout_hypotheses(nominal):
        if hypothesis.is_better_than(nominal):
            return cause
    if _has_phase_from_firing(nominal):
        return (
            "the IQ phase counts from firing, and must count from each record's first sample: "
            "multiply by exp(2πi · demodulation_frequency · that sample's time since then)"
        )
    if _has_permuted_channels(nominal):
        return _CHANNEL_ORDER_MESSAGE
    return _find_sampling_rate_error(nominal) or _find_walking_aperture_error(nominal)


def _has_interleaved_iq(nominal: _Hypothesis) -> bool:
    """Return whether samples described as RF are alternating I and Q."""
    if nominal.acquisition.is_iq:
        return False
    return has_interleaved_spectrum(nominal.frame) or any(
        _Hypothesis(acquisition, frame).restores_reciprocity(nominal)
        for acquisition, frame in list_deinterleaved(nominal.acquisition, nominal.frame)
    )


def _list_layout_hypotheses(nominal: _Hypothesis) -> Iterator[tuple[_Hypothesis, str]]:
    """Yield (hypothesis, message) for swapped axes, a conjugate and common channel orders."""
    acquisition, frame = nominal.acquisition, nominal.frame
    if acquisition.n_transmits == acquisition.n_elements:
        transposed = replace(
            acquisition, delays_s=acquisition.delays_s.T, apodization=acquisition.apodization.T
        )
        yield (
            _Hypothesis(transposed, frame),
            "t0_delays and tx_apodizations have their axes swapped: use (transmit, element)",
        )
        yield (
            _Hypothesis(acquisition, frame.transpose(0, 2)),
            "the samples have their transmit and receiver axes swapped",
        )
    if acquisition.is_iq:
        yield (
            _Hypothesis(acquisition, frame.conj().resolve_conj()),
            "Q is negated, or I and Q are swapped: take the complex conjugate of the samples",
        )
    indices = np.arange(acquisition.n_elements)
    reversed_order = indices[::-1].copy()
    swapped_halves = np.roll(indices, len(indices) // 2)
    even_then_odd = np.r_[indices[::2], indices[1::2]]
    for order in (reversed_order, swapped_halves, even_then_odd, np.argsort(even_then_odd)):
        yield _Hypothesis(acquisition, frame[..., order]), _CHANNEL_ORDER_MESSAGE


def _has_phase_from_firing(nominal: _Hypothesis) -> bool:
    """Return whether the IQ phase refers to the firing time instead of the first sample.

    Motion also shifts each transmit's phase, so the hypothesis must fit better than any steady
    motion of up to one period per transmit.
    """
    acquisition, frame = nominal.acquisition, nominal.frame
    if not acquisition.is_iq or acquisition.n_transmits < 3:
        return False
    first_firing_s = np.where(acquisition.apodization != 0, acquisition.delays_s, 1).min(axis=1)
    carrier_hz = acquisition.demodulation_frequency_hz
    transmit_indices = np.arange(len(frame))[:, None]

    def compute_motion_correlation(periods_per_transmit: float) -> float:
        delays_s = acquisition.delays_s + transmit_indices * periods_per_transmit / carrier_hz
        return ReciprocityTest(replace(acquisition, delays_s=delays_s), frame).compute_correlation()

    for elapsed_s in (acquisition.start_times_s, acquisition.start_times_s - first_firing_s):
        phasors = torch.from_numpy(np.exp(2j * np.pi * carrier_hz * elapsed_s)).to(torch.cfloat)
        hypothesis = _Hypothesis(acquisition, frame * phasors[:, None, None])
        if np.ptp(elapsed_s) and hypothesis.restores_reciprocity(nominal, is_moving=False):
            motion_correlation = max(map(compute_motion_correlation, np.linspace(-1, 1, 201)))
            return hypothesis.reciprocity.compute_correlation() > motion_correlation
    return False


def _has_permuted_channels(nominal: _Hypothesis) -> bool:
    """Return whether the coherence between channels shows that they are in another order."""
    acquisition, frame = nominal.acquisition, nominal.frame
    if is_matrix_array(acquisition) or detect_zero_traces(frame).any():
        return False
    x_order = np.argsort(acquisition.element_positions_m[:, 0], kind="stable")
    coherence = neighbours.compute_channel_coherence(
        frame[..., x_order], acquisition.period_samples
    )
    inferred_order = np.array(neighbours.infer_channel_order(coherence.sum(dim=0)))
    if (np.abs(np.diff(inferred_order)) == 1).all():
        return False
    for order in (inferred_order, inferred_order[::-1]):
        hypothesis = _Hypothesis(acquisition, frame[..., x_order[order][np.argsort(x_order)]])
        if hypothesis.is_better_than(nominal):
            return True
    # One wrong link in the inferred order makes both of those hypotheses fail.
    return _has_distant_coherent_channels(nominal, coherence)


def _has_distant_coherent_channels(nominal: _Hypothesis, coherence: Tensor) -> bool:
    """Return whether most inferred neighbours are far apart, and more coherent than nominal ones.

    `coherence` is (2, channel, channel). Its first half infers the order, and its second tests it.
    """
    order = np.array(neighbours.infer_channel_order(coherence[0]))
    holdout_coherence = coherence[1]
    inferred_coherence = holdout_coherence[order[:-1], order[1:]].quantile(0.35)
    nominal_coherence = holdout_coherence.diagonal(1).median()
    distant_fraction = np.mean(np.abs(np.diff(order)) > 2)
    significant_ratio = 1 + 2.5 / len(order) ** 0.5  # four standard errors
    if not (distant_fraction > 0.7 and inferred_coherence > significant_ratio * nominal_coherence):
        return False
    if nominal.acquisition.n_transmits > 1:
        return nominal.reciprocity.compute_correlation(is_moving=True) < 0.5
    return bool(
        len(order) >= _MIN_SINGLE_TRANSMIT_ELEMENTS
        and nominal_coherence < _MIN_GAIN_RATIO * holdout_coherence.median()
    )


def _find_sampling_rate_error(nominal: _Hypothesis) -> str | None:
    """Return a message if the sampling frequency is wrong by a factor of two, or None."""
    acquisition = nominal.acquisition
    for factor, ratio_name in ((2, "half"), (0.5, "twice")):
        if not 1e4 <= factor * acquisition.sampling_frequency_hz <= 1e10:
            continue
        hypothesis = nominal.scale_sampling_rate(factor)
        if hypothesis.restores_reciprocity(nominal) or (
            hypothesis.improves_focus(nominal) and hypothesis.has_focus_maximum()
        ):
            message = f"sampling_frequency is {ratio_name} the rate at which they were sampled"
            if _has_spatial_codes(acquisition):
                message += ", or sound_speed is far from the medium's"
            return message
    return None


def _find_walking_aperture_error(nominal: _Hypothesis) -> str | None:
    """Return a message if an aperture around each beam's axis restores reciprocity, or None."""
    acquisition = nominal.acquisition
    if acquisition.n_transmits < 4 or acquisition.listening is not None:
        return None
    nominal_correlations = nominal.reciprocity.compute_correlation_by_offset()
    delays_s = acquisition.delays_s
    is_focused = np.diff(delays_s, 2).mean() < 0
    axis_elements = (delays_s if is_focused else -delays_s).argmax(axis=1)
    is_reciprocal = nominal_correlations.min() > _MAX_BROKEN_CORRELATION
    if is_reciprocal or not np.ptp(axis_elements) or not acquisition.apodization.all():
        return None
    min_corrected_count = min(2, len(nominal_correlations) // 2)
    best_correlation = _MIN_CORRELATION
    best_width = 0
    for width, aperture in _list_walking_apertures(axis_elements, acquisition.n_elements):
        correlations = nominal.reciprocity.compute_correlation_by_offset(aperture)
        corrected = [
            after
            for before, after in zip(
                nominal_correlations.tolist(), correlations.tolist(), strict=True
            )
            if before < _MAX_BROKEN_CORRELATION and _is_corrected(before, after)
        ]
        if len(corrected) >= min_corrected_count and max(corrected) > best_correlation:
            best_correlation = max(corrected)
            best_width = width
    if not best_width:
        return None
    return (
        f"a walking aperture of about {best_width} elements fired, not the whole array: "
        "state it in tx_apodizations"
    )


def _list_walking_apertures(
    axis_elements: NDArray[np.intp], n_elements: int
) -> Iterator[tuple[int, Tensor]]:
    """Yield candidate widths, each with a (transmit, element) mask centred on `axis_elements`."""
    widths = np.geomspace(max(n_elements // 16, 2), 0.8 * n_elements, 16)
    for width in np.unique(widths.round().astype(int)):
        for centred_start in (axis_elements - width // 2, axis_elements - (width - 1) // 2):
            # At the array's ends, the aperture is either truncated or shifted inward.
            for start in (centred_start, centred_start.clip(0, n_elements - width)):
                offsets = np.arange(n_elements) - start[:, None]
                yield int(width), torch.from_numpy((offsets >= 0) & (offsets < width))


def _compute_z_score(values: Tensor) -> Tensor:
    """Return the sum of independent `values` in standard errors, under a zero-mean hypothesis."""
    return values.sum() / (values.norm() + DIVISION_EPSILON)


def _is_corrected(before: float, after: float) -> bool:
    """Return whether a rise of the correlation from `before` to `after` restores reciprocity."""
    return after > _MIN_CORRELATION and 1 - before > _MIN_ERROR_RATIO * (1 - after)


def _has_spatial_codes(acquisition: Acquisition) -> bool:
    """Return whether all elements fire at once, with weights uncorrelated between neighbours."""
    weights = acquisition.apodization
    if np.ptp(acquisition.delays_s[weights != 0]) or np.ptp(acquisition.start_times_s):
        return False
    neighbour_product = (weights[:, 1:] * weights[:, :-1]).sum()
    return bool(abs(neighbour_product) < 0.3 * (weights**2).sum())
