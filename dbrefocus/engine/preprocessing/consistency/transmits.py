"""Errors in the description of the transmits: their clock, their aperture and their amplitude.

Such an error may break reciprocity only slightly. So a hypothesis is judged by the fraction of
the reciprocity error that it removes, beyond what motion or unequal elements can account for.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.preprocessing.artefacts import detect_zero_traces
from dbrefocus.engine.preprocessing.consistency.reciprocity import ReciprocityTest
from dbrefocus.engine.preprocessing.consistency.ring_down import mute_ring_down
from dbrefocus.engine.tensors.smoothing import compute_power

#: A hypothesis must reach this correlation, and divide the error (one minus it) by this factor.
_MIN_CORRELATION = 0.7
_MIN_ERROR_RATIO = 2.5
_MIN_ERROR_RATIO_OVER_ELEMENTS = 1.5  # lower, since a gain for each element also fits noise
#: Echoes cut off by the record's ends cause errors up to this, in a correct file.
_MIN_ERROR = 0.01
#: From this correlation with the transmit index, a clock error resembles steady motion.
_LINEAR_CORRELATION_THRESHOLD = 0.9
_VELOCITY_STEP = 0.03  # relative
_APERTURE_SHIFTS = -1, 1, -2, 2
#: Amplitudes must differ by this, beyond what an undeclared time gain over the record can cause.
_MIN_AMPLITUDE_STEP_DB = 2.0
_MAX_TIME_GAIN_DB = 60.0
#: Receivers are weak if this quantile of their energy is below this fraction of the median.
_WEAK_RECEIVER_QUANTILE = 0.1
_WEAK_RECEIVER_RATIO = 0.1
_MIN_CLOCK_DIFFERENCE_PERIODS = 0.05  # clock hypotheses closer than this are duplicates
_MIN_PAIR_COUNT = 2  # a single pair of transmits fits a few moving targets by chance


def find_transmit_error(acquisition: Acquisition, frame: Tensor) -> str | None:
    """Return the cause of a reciprocity error, if a hypothesis on the transmits removes it."""
    if acquisition.n_transmits < 3 or acquisition.listening is not None or not frame.any():
        return None
    muted = mute_ring_down(acquisition, frame)
    nominal = ReciprocityTest(acquisition, muted)
    if 1 - nominal.compute_correlation() < _MIN_ERROR or detect_zero_traces(frame).all(dim=2).any():
        return None
    # Muting is itself not reciprocal, so the whole frame must confirm each hypothesis.
    unmuted = ReciprocityTest(acquisition, frame)
    cause = _find_clock_or_aperture_error(acquisition, nominal, unmuted)
    if cause:
        return cause
    if _has_weak_receivers(muted):
        return None
    return _find_amplitude_error(acquisition, nominal, unmuted)


def _find_clock_or_aperture_error(
    acquisition: Acquisition, nominal: ReciprocityTest, unmuted: ReciprocityTest
) -> str | None:
    """Return the message of the best hypothesis, if that explains the reciprocity error."""
    hypotheses = [*_list_clock_hypotheses(acquisition), *_list_aperture_hypotheses(acquisition)]
    if not hypotheses:
        return None
    correlations = [
        _score_hypothesis(nominal, acquisition, hypothesis) for hypothesis, _ in hypotheses
    ]
    best_hypothesis, cause = hypotheses[int(np.argmax(correlations))]
    best_correlation = max(correlations)
    if not _is_explained(nominal.compute_correlation(is_moving=True), best_correlation):
        return None
    unmuted_before = unmuted.compute_correlation(is_moving=True)
    unmuted_after = unmuted.with_transmits(best_hypothesis).compute_correlation(is_moving=True)
    if unmuted_after > unmuted_before and not _is_explained_by_elements(nominal, best_correlation):
        return cause
    return None


def _score_hypothesis(
    nominal: ReciprocityTest, acquisition: Acquisition, hypothesis: Acquisition
) -> float:
    """Return the correlation under `hypothesis`, or zero if steady motion fits better.

    Steady motion delays each transmit in proportion to its index. A clock error of that form must
    predict the phases too, and better than a slightly different velocity does.
    """
    offsets_s = hypothesis.start_times_s - acquisition.start_times_s
    indices = range(hypothesis.n_transmits)
    if (
        not np.ptp(offsets_s)
        or abs(np.corrcoef(offsets_s, indices)[0, 1]) < _LINEAR_CORRELATION_THRESHOLD
    ):
        return nominal.with_transmits(hypothesis).compute_correlation(is_moving=True)

    def compute_correlation(velocity_step: float) -> float:
        start_times_s = hypothesis.start_times_s + velocity_step * offsets_s
        perturbed = replace(hypothesis, start_times_s=start_times_s)
        return nominal.with_transmits(perturbed).compute_correlation()

    correlation = compute_correlation(0)
    perturbed_correlation = max(
        compute_correlation(-_VELOCITY_STEP), compute_correlation(_VELOCITY_STEP)
    )
    return correlation if correlation > perturbed_correlation else 0.0


def _has_weak_receivers(frame: Tensor) -> bool:
    """Return whether enough receivers are weak to be mistaken for an amplitude error.

    They attenuate some transmits more than others, and no gain restores a dead one.
    """
    energy = compute_power(frame).sum(dim=(0, 1))
    return bool(energy.quantile(_WEAK_RECEIVER_QUANTILE) < _WEAK_RECEIVER_RATIO * energy.median())


def _is_explained(before: float, after: float) -> bool:
    """Return whether a rise of the correlation from `before` to `after` explains the error."""
    return after > _MIN_CORRELATION and 1 - before > max(_MIN_ERROR_RATIO * (1 - after), _MIN_ERROR)


def _is_explained_by_elements(
    nominal: ReciprocityTest, hypothesis_correlation: float, pair_mask: Tensor | None = None
) -> bool:
    """Return whether calibrating the elements leaves little more error than a hypothesis does."""
    error = 1 - nominal.equalise_receivers().compute_correlation(
        is_moving=True, pair_mask=pair_mask
    )
    hypothesis_error = 1 - hypothesis_correlation
    return error < max(_MIN_ERROR_RATIO_OVER_ELEMENTS * hypothesis_error, _MIN_ERROR / 2)


def _list_clock_hypotheses(acquisition: Acquisition) -> Iterator[tuple[Acquisition, str]]:
    """Yield (acquisition, message) for start times that count from an event in each transmit."""
    delays_s = np.ma.masked_array(acquisition.delays_s, acquisition.apodization == 0)
    if not acquisition.apodization.any(axis=1).all():
        return
    x_m = acquisition.element_positions_m[:, 0]
    order = np.argsort(x_m)
    centre_m = (x_m.min() + x_m.max()) / 2
    at_centre_s = np.array(
        [np.interp(centre_m, x_m[order][~row.mask], row.compressed()) for row in delays_s[:, order]]
    )
    first_s, last_s = delays_s.min(axis=1).filled(), delays_s.max(axis=1).filled()
    events_s = {
        "as each wave crosses the array's centre": at_centre_s,
        "at each transmit's first firing": first_s,
        "midway between each transmit's first and last firing": (first_s + last_s) / 2,
        "at each transmit's last firing": last_s,
    }
    tested_s: list[NDArray[np.float64]] = [np.zeros(acquisition.n_transmits)]
    for event, event_s in events_s.items():
        if all(
            np.ptp(event_s - previous_s) * acquisition.demodulation_frequency_hz
            > _MIN_CLOCK_DIFFERENCE_PERIODS
            for previous_s in tested_s
        ):
            tested_s.append(event_s)
            yield (
                replace(acquisition, start_times_s=acquisition.start_times_s + event_s),
                f"the records' clock starts {event}, not at the zero of t0_delays: "
                "add each transmit's delay at that moment to its initial_times",
            )
    if np.ptp(acquisition.start_times_s):
        start_times_s = np.full(acquisition.n_transmits, acquisition.start_times_s.mean())
        yield (
            replace(acquisition, start_times_s=start_times_s),
            "every record starts at the same time on the clock of t0_delays, "
            "but initial_times differ between transmits",
        )


def _list_aperture_hypotheses(acquisition: Acquisition) -> Iterator[tuple[Acquisition, str]]:
    """Yield (acquisition, message) for shifted transmit apertures, with or without their delays."""
    if not np.ptp(acquisition.apodization, axis=1).any():
        return
    elements = np.arange(acquisition.n_elements)
    for shift in _APERTURE_SHIFTS:
        sources = (elements - shift).clip(0, elements[-1])
        apodization = acquisition.apodization[:, sources] * (sources == elements - shift)
        if not apodization.any():
            continue
        unit = "elements" if abs(shift) > 1 else "element"
        direction = "lower" if shift < 0 else "higher"
        cause = (
            f"the aperture that fired is {abs(shift)} {unit} "
            f"{direction} than tx_apodizations states, relative to the "
            "receive channels: check whether element indices count from 0 or from 1"
        )
        delays_s = acquisition.delays_s[:, sources]
        yield replace(acquisition, apodization=apodization, delays_s=delays_s), cause
        if delays_s.any():  # a nominally inactive element has no delay, so use the shifted one
            delays_s = np.where(acquisition.apodization != 0, acquisition.delays_s, delays_s)
            yield replace(acquisition, apodization=apodization, delays_s=delays_s), cause


def _find_amplitude_error(
    acquisition: Acquisition, nominal: ReciprocityTest, unmuted: ReciprocityTest
) -> str | None:
    """Return a message if a gain on each transmit explains the reciprocity error, or None."""
    active = acquisition.apodization[nominal.transmit_slice] != 0
    # The amplitude of a single-element transmit is that element's gain, which is calibrated.
    if active.sum(axis=1).min() < 2:
        return None
    gains = nominal.fit_transmit_gains()
    gains_db = 20 * gains.log10()
    lags_s = (acquisition.delays_s - acquisition.start_times_s[:, None])[nominal.transmit_slice]
    mean_lags = np.mean(lags_s, axis=1, where=active) * acquisition.sampling_frequency_hz
    time_gain_db = torch.from_numpy(mean_lags * _MAX_TIME_GAIN_DB / acquisition.n_samples)
    tolerance_db = _MIN_AMPLITUDE_STEP_DB + (time_gain_db[:, None] - time_gain_db).abs()
    pair_mask = (gains_db[:, None] - gains_db).abs() > tolerance_db
    if pair_mask.triu().sum() < _MIN_PAIR_COUNT:
        return None

    def compute_correlation(test: ReciprocityTest) -> float:
        return test.compute_correlation(is_moving=True, pair_mask=pair_mask)

    scaled_correlation = compute_correlation(nominal.scale_transmits(gains))
    if (
        not _is_explained(compute_correlation(nominal), scaled_correlation)
        or compute_correlation(unmuted.scale_transmits(gains)) < compute_correlation(unmuted)
        or _is_explained_by_elements(nominal, scaled_correlation, pair_mask)
    ):
        return None
    weakest = nominal.transmit_slice.start + int(gains.argmin())
    strongest = nominal.transmit_slice.start + int(gains.argmax())
    return (
        f"the transmits differ in strength (voltage or receive gain): transmit {weakest} has "
        f"{float(gains.min() / gains.max()):.2f} of the amplitude of transmit {strongest}: "
        "scale each transmit's row of tx_apodizations by its amplitude"
    )
