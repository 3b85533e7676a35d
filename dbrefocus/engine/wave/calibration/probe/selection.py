"""Selecting element terms and a uniform medium from the search's results, by holdout error."""

from collections.abc import Collection

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.method import Estimates
from dbrefocus.engine.operators.interface import PULSE_DELAY_INDEX, SOUND_SPEED_INDEX
from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.runtime.progress import ProgressCallback, make_stage_progress
from dbrefocus.engine.wave.calibration.holdout import Candidate, HoldoutValidation
from dbrefocus.engine.wave.calibration.probe.search import search_calibration
from dbrefocus.engine.wave.diagnostics.misfit import (
    compute_misfit_estimates,
    estimate_receive_gain_mismatch,
)
from dbrefocus.engine.wave.diagnostics.residual_tests import MAX_CLEAN_TRANSMIT_DRIFT
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.solver.fit import FrameFit
from dbrefocus.errors import InputError

#: Below both limits no search runs. Of 40 cases, clean ones had a receive gain mismatch of up to
#: 0.005, and each that a search improved 0.011 or more, down to a speed that was 15 m/s off.
_MAX_CLEAN_MISFIT = 0.02
_MAX_CLEAN_GAIN_MISMATCH = 0.004
_MAX_SEARCH_PASSES = 3  # 2 lose 0.5 dB on a late pulse, and 1 loses 5 dB
#: The speed and the pulse delay displace the image. So each must remove this fraction of the
#: holdout error, above the noise, of the best calibration without it.
_MIN_MEDIUM_REDUCTION = 0.25
_MEDIUM_TERMS = SOUND_SPEED_INDEX, PULSE_DELAY_INDEX
_STAGE_COUNT = 4  # searches with both terms of the medium, with neither, and with each alone


def select_forward_model(
    forward_model: ForwardModel,
    measurement: Measurement,
    fit: FrameFit,
    residual_statistics: Estimates,
    progress: ProgressCallback,
) -> ForwardModel:
    """Return `forward_model`, or one with other element terms or medium that predicts better.

    `fit` is that of `measurement` under `forward_model`, and `residual_statistics` is its result
    from `run_residual_tests`.
    """
    if _is_fit_clean(forward_model, measurement, fit, residual_statistics):
        return forward_model
    medium = forward_model.calibration.medium
    if next(search_calibration(forward_model, measurement, fit, medium), None) is None:
        return forward_model
    search = _ValidatedSearch(forward_model, measurement, fit)
    best = search.find_best_candidate(None, make_stage_progress(progress, 0, _STAGE_COUNT))
    if not search.has_varied_medium:
        return best.forward_model

    # The element terms alone must predict clearly worse, and each medium term must be needed.
    elements_only = search.find_best_candidate((), make_stage_progress(progress, 1, _STAGE_COUNT))
    changed_terms = search.find_changed_terms(best)
    if not changed_terms or not search.is_better(best, elements_only, _MIN_MEDIUM_REDUCTION):
        return elements_only.forward_model

    def search_single_term(term: int) -> Candidate:
        if changed_terms == {term}:
            return best
        stage_progress = make_stage_progress(progress, 2 + term, _STAGE_COUNT)
        return search.find_best_candidate({term}, stage_progress)

    speed_only = search_single_term(SOUND_SPEED_INDEX)
    delay_only = search_single_term(PULSE_DELAY_INDEX)
    # A delay only shifts the image and a speed stretches it, so a tie goes to the delay.
    single_term = speed_only if search.is_better(speed_only, delay_only) else delay_only
    needs_both_terms = search.is_better(best, single_term, _MIN_MEDIUM_REDUCTION)
    return best.forward_model if needs_both_terms else single_term.forward_model


def _is_fit_clean(
    forward_model: ForwardModel,
    measurement: Measurement,
    fit: FrameFit,
    residual_statistics: Estimates,
) -> bool:
    """Return whether the misfit and the gain errors are all too small to justify a search."""
    frame = measurement.frame
    return bool(
        compute_misfit_estimates(forward_model, frame, fit)["misfit"] < _MAX_CLEAN_MISFIT
        and residual_statistics["transmit_drift"] < MAX_CLEAN_TRANSMIT_DRIFT
        and estimate_receive_gain_mismatch(forward_model, frame, fit) < _MAX_CLEAN_GAIN_MISMATCH
    )


class _ValidatedSearch(HoldoutValidation):
    """Runs `search_calibration` on the training values, and compares its results on the holdout."""

    has_varied_medium = False  # whether any search so far has changed the medium

    def find_best_candidate(
        self, free_terms: Collection[int] | None, progress: ProgressCallback
    ) -> Candidate:
        """Return the best result of repeated searches, with `free_terms` as in those."""
        best = self.initial_candidate
        for pass_index in range(_MAX_SEARCH_PASSES):
            progress(pass_index / _MAX_SEARCH_PASSES)
            candidate = self._run_search(best, free_terms)
            if candidate is None or not self.is_better(candidate, best):
                break
            best = candidate
        # A search can leave delays half a cycle or a whole cycle wrong, at a cost of 7 dB.
        period_s = 1 / abs(best.forward_model.band.centre_hz)
        unwrapped = best.forward_model.calibration.unwrap_delays(period_s)
        if not unwrapped:
            return best
        alternative = self._fit_calibration(best, unwrapped)
        alternative = self._run_search(alternative, ()) or alternative
        return best if self.is_better(best, alternative) else alternative

    def find_changed_terms(self, candidate: Candidate) -> set[int]:
        """Return the indices of the medium's terms that `candidate` changed from nominal."""
        nominal_medium = self.initial_candidate.forward_model.calibration.medium
        medium = candidate.forward_model.calibration.medium
        return {term for term in _MEDIUM_TERMS if medium[term] != nominal_medium[term]}

    def _run_search(self, start: Candidate, free_terms: Collection[int] | None) -> Candidate | None:
        """Return the result of one search from `start`; None if it takes no step, or diverges."""
        nominal_medium = self.initial_candidate.forward_model.calibration.medium
        calibrations = list(
            search_calibration(
                start.forward_model,
                self.training_measurement,
                start.fit,
                nominal_medium,
                free_terms,
            )
        )
        if not calibrations:
            return None
        calibration = calibrations[-1]
        self.has_varied_medium |= calibration.medium != start.forward_model.calibration.medium
        try:
            return self._fit_calibration(start, calibration)
        except InputError:  # the search diverged to a medium with an empty field of view
            return None

    def _fit_calibration(self, start: Candidate, calibration: Calibration) -> Candidate:
        calibration = calibration.remove_piston_and_tilt()
        return self.fit_candidate(start.forward_model.with_calibration(calibration))
