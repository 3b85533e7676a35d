"""The calibration stages, in order: motion, the elements and medium, aberration, and trust.

In each function, `iteration_count` applies to the fits of the whole frame, and None iterates until
convergence. `pulse` is stored as `WaveModel.pulse`.
"""

from dataclasses import replace

from torch import Tensor

from dbrefocus.engine.preprocessing.echo_detection import detect_spikes
from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.runtime.progress import ProgressCallback, ignore_progress, make_stage_progress
from dbrefocus.engine.wave.calibration.medium.selection import (
    select_motion_model,
    select_slowness_model,
)
from dbrefocus.engine.wave.calibration.probe.selection import select_forward_model
from dbrefocus.engine.wave.calibration.rejection import check_prediction
from dbrefocus.engine.wave.calibration.trust import estimate_trust
from dbrefocus.engine.wave.diagnostics.misfit import MisfitBaseline, compute_misfit_estimates
from dbrefocus.engine.wave.diagnostics.residual_tests import run_residual_tests
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.model import WaveModel
from dbrefocus.engine.wave.solver.fit import (
    FrameFit,
    FrameFitter,
    estimate_progress_fraction,
    fit_frame,
)

_STAGE_COUNT = 3  # that report progress: the first fit, the element search and the slowness search


def calibrate_model(
    nominal_forward_model: ForwardModel,
    pulse: Tensor,
    measurement: Measurement,
    iteration_count: int | None,
    progress: ProgressCallback,
) -> tuple[WaveModel, FrameFit]:
    """Return the calibrated model of a frame, and the frame's fit under it.

    The search starts from `nominal_forward_model`, so the result depends on no earlier frame.
    Raise `UnexplainedFrameError` if the frame fails `check_prediction`.
    """
    if detect_spikes(measurement):  # no calibration explains spikes, so check before searching
        check_prediction(nominal_forward_model, measurement)
    fit_progress, element_progress, slowness_progress = [
        make_stage_progress(progress, index, _STAGE_COUNT) for index in range(_STAGE_COUNT)
    ]
    best = nominal_forward_model
    fit, history = _fit_with_history(best, measurement, iteration_count, fit_progress)
    statistics = run_residual_tests(best, fit)

    def adopt_forward_model(selected: ForwardModel) -> None:
        nonlocal best, fit, history, statistics
        if selected is not best:
            best = selected
            fit, history = _fit_with_history(best, measurement, iteration_count, ignore_progress)
            statistics = run_residual_tests(best, fit)

    # Motion comes first, since both searches need a motion-compensated frame.
    adopt_forward_model(select_motion_model(best, measurement, fit, statistics))
    adopt_forward_model(select_forward_model(best, measurement, fit, statistics, element_progress))
    adopt_forward_model(select_slowness_model(best, measurement, fit, slowness_progress))

    forward_model = estimate_trust(best, measurement, fit)
    has_reduced_trust = forward_model.calibration.trust.min() < 1
    may_hold_echoes = True
    if has_reduced_trust:
        may_hold_echoes = check_prediction(best, measurement)
        statistics = run_residual_tests(forward_model, fit)
    has_changed = best is not nominal_forward_model or has_reduced_trust
    model = WaveModel(
        forward_model,
        pulse,
        baseline=MisfitBaseline.from_estimates(history, statistics),
        nominal_forward_model=nominal_forward_model if has_changed else None,
        converged_iteration_count=fit.iteration_count,
        is_calibration_estimated=True,
        is_noise_only=not may_hold_echoes,
    )
    return model, fit


def validate_input_calibration(
    forward_model: ForwardModel,
    pulse: Tensor,
    measurement: Measurement,
    iteration_count: int | None,
    progress: ProgressCallback,
) -> tuple[WaveModel, FrameFit]:
    """Return the model of a frame under the unchanged `forward_model`, and the frame's fit.

    Raise `UnexplainedFrameError` if the frame fails `check_prediction`.
    """
    fit, history = _fit_with_history(forward_model, measurement, iteration_count, progress)
    may_hold_echoes = check_prediction(forward_model, measurement)
    model = WaveModel(
        forward_model,
        pulse,
        baseline=MisfitBaseline.from_estimates(history, run_residual_tests(forward_model, fit)),
        converged_iteration_count=fit.iteration_count,
        is_noise_only=not may_hold_echoes,
    )
    return model, fit


def refine_slowness_model(
    model: WaveModel,
    measurement: Measurement,
    iteration_count: int | None,
    progress: ProgressCallback,
) -> WaveModel | None:
    """Return `model` with its slowness map refined on a frame; None if that predicts no better."""
    fit = fit_frame(model.forward_model, measurement, iteration_count)
    refined = select_slowness_model(model.forward_model, measurement, fit, progress)
    if refined is model.forward_model:
        return None
    fit, history = _fit_with_history(refined, measurement, iteration_count, lambda _: progress(1.0))
    forward_model = estimate_trust(refined, measurement, fit)
    baseline = MisfitBaseline.from_estimates(history, run_residual_tests(forward_model, fit))
    return replace(model, forward_model=forward_model, baseline=baseline)


def _fit_with_history(
    forward_model: ForwardModel,
    measurement: Measurement,
    iteration_count: int | None,
    progress: ProgressCallback,
) -> tuple[FrameFit, list[dict[str, Tensor]]]:
    """Return the frame's fit, and its misfit estimates after each iteration."""

    def report_progress(completed_count: float) -> None:
        progress(estimate_progress_fraction(completed_count, iteration_count))

    fitter = FrameFitter(forward_model, measurement)
    history = [
        compute_misfit_estimates(forward_model, measurement.frame, fit)
        for fit in fitter.run_iterations(iteration_count, report_progress)
    ]
    return fitter.current_fit, history
