"""The wave method: a reflectivity fit, or the Tikhonov inverse where that is accurate enough."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.geometry import check_axes
from dbrefocus.engine.linear import decoders
from dbrefocus.engine.linear.method import LinearMethod, LinearModel
from dbrefocus.engine.method import (
    CalibrationResult,
    FrameAnalysis,
    Method,
    Model,
    Solution,
    SolveRequest,
)
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.registry import get_operator_type
from dbrefocus.engine.operators.wave_operator import WaveOperator
from dbrefocus.engine.preprocessing.consistency.causes import check_consistency
from dbrefocus.engine.preprocessing.echo_detection import detect_contact, detect_spikes
from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.preprocessing.noise import draw_noise
from dbrefocus.engine.preprocessing.pulse import PulseEstimator, is_pulse_compatible
from dbrefocus.engine.preprocessing.receiver_coherence import detect_receiver_coherence
from dbrefocus.engine.runtime.graphs import run_on_parallel_streams
from dbrefocus.engine.runtime.progress import ProgressCallback, ignore_progress, make_stage_progress
from dbrefocus.engine.runtime.stages import time_stage
from dbrefocus.engine.wave.calibration.probe.autofocus import estimate_autofocus_calibration
from dbrefocus.engine.wave.calibration.procedure import (
    calibrate_model,
    refine_slowness_model,
    validate_input_calibration,
)
from dbrefocus.engine.wave.diagnostics.misfit import compute_misfit_estimates
from dbrefocus.engine.wave.diagnostics.residual_tests import run_residual_tests
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.forward.velocity import build_velocity_grid
from dbrefocus.engine.wave.model import WaveModel
from dbrefocus.engine.wave.posterior.ensemble import recover_ensemble_differences
from dbrefocus.engine.wave.posterior.sampling import Posterior
from dbrefocus.engine.wave.solver.fit import (
    HOOK_ITERATION_COUNT,
    MIN_ITERATIONS,
    FrameFit,
    fit_frame,
    fit_frame_batch,
    predict_iteration_count,
)
from dbrefocus.engine.wave.solver.variance_map import VarianceHook
from dbrefocus.engine.wave.solver.warm_start import WarmStart
from dbrefocus.engine.wave.transmit_chooser import compute_design_statistics
from dbrefocus.errors import InputError

_SAMPLE_BATCH_SIZE = 2  # with their mirror images, these posterior samples fill a 512-bit vector
#: The linear inverse is used below this expected NMSE. The wave model is accurate to about −30 dB.
_MAX_LINEAR_NMSE = 1e-3
#: The wave model is far better than the inverse at echoes that delays shift out of the record.
_MAX_LINEAR_NMSE_WITH_DELAYS = 5e-5
FIT_ESTIMATE_NAMES = "misfit", "drift", "transmit_drift", "motion"


class WaveMethod(Method):
    """Recovers multistatic data as the echo of a fitted reflectivity image.

    Args:
        is_calibration_enabled: Check frames against the acquisition and the model, and estimate a
            calibration unless there is an `input_calibration`.
        input_calibration: A calibration to use unchanged.
        hook: Corrects the variance map Σ in the last iterations of each fit.
    """

    name = "wave"
    estimate_names = ("iterations", "noise_rms", *FIT_ESTIMATE_NAMES)
    needs_calibration = True
    monitors_convergence = True

    def __init__(
        self,
        encoding: Encoding,
        is_calibration_enabled: bool,
        input_calibration: Calibration | None = None,
        hook: VarianceHook | None = None,
    ) -> None:
        acquisition = encoding.acquisition
        check_axes(acquisition)
        self.encoding = encoding
        self._hook = hook
        self._hook_iteration_count = HOOK_ITERATION_COUNT if hook else 0
        self._linear_method = LinearMethod(encoding, "tikhonov")
        self._pulse_meter = PulseEstimator(encoding.fourier, encoding.kernels)
        self._checks_frames = is_calibration_enabled
        self._estimates_calibration = is_calibration_enabled and input_calibration is None
        self._nominal_calibration = Calibration.from_acquisition(acquisition)
        if input_calibration is not None:
            self._nominal_calibration = Calibration.validate_and_copy(
                input_calibration, acquisition
            )
        self.velocity_grid = build_velocity_grid(acquisition)
        self.min_step_count = 2 + self._hook_iteration_count
        self.default_step_count = MIN_ITERATIONS + self._hook_iteration_count

    @time_stage("survey")
    def analyse_frame(self, frame: Tensor) -> FrameAnalysis:
        """Return the frame's measurement, with the statistics that `_split_statistics` reads."""
        measurement = Measurement.from_frame(self.encoding, frame)
        has_contact = detect_contact(self.encoding.acquisition, measurement.noise_estimate.evidence)
        statistics = run_on_parallel_streams(
            frame.device,
            [
                lambda: self._estimate_linear_errors(measurement),
                lambda: self._pulse_meter(measurement.frame, measurement.noise_variance),
                lambda: torch.stack([measurement.frame.any(), has_contact]).float(),
            ],
        )
        return FrameAnalysis(frame, torch.cat(statistics), (measurement,), has_contact)

    def select_model(
        self, statistics: Tensor, current_model: Model | None, latest_model: Model | None = None
    ) -> Model | None:
        """Return a linear model if it suffices, `current_model` if it still applies, or None."""
        linear_errors, pulse, is_nonzero, has_contact = _split_statistics(statistics)
        # An all-zero frame cannot be calibrated on, and the linear inverse maps it to zero.
        if not is_nonzero or (current_model and self._is_linear_inverse_accurate(linear_errors)):
            calibration = current_model.calibration if current_model else self._nominal_calibration
            linear_model = self._linear_method.select_model(linear_errors, None, latest_model)
            return replace(linear_model, calibration=calibration)
        if not isinstance(current_model, WaveModel):
            return None
        if has_contact and not current_model.has_contact:
            return None
        return current_model if is_pulse_compatible(current_model.pulse, pulse) else None

    def check_frame(self, analysis: FrameAnalysis) -> None:
        if self._checks_frames:
            check_consistency(self.encoding.acquisition, analysis.measurements[0].frame)

    def calibrate_model(
        self, analysis: FrameAnalysis, step_count: int | None, progress: ProgressCallback
    ) -> CalibrationResult:
        """Return the frame's linear or wave model. Raise `InputError` for an all-zero frame."""
        linear_errors, pulse, is_nonzero, _ = _split_statistics(analysis.statistics.cpu())
        if not is_nonzero:
            raise InputError(f"cannot calibrate: {_describe_zero_frame(analysis.frame)}")
        measurement = analysis.measurements[0]
        if self._is_linear_inverse_accurate(linear_errors):
            calibration = self._estimate_initial_calibration(measurement)
            linear_model = self._linear_method.select_model(linear_errors)
            return CalibrationResult(replace(linear_model, calibration=calibration))
        return self._calibrate_wave_model(measurement, pulse, step_count, progress)

    def refine_model(
        self,
        analysis: FrameAnalysis,
        model: Model,
        step_count: int | None,
        progress: ProgressCallback,
    ) -> Model | None:
        """Return `model` with a refined slowness map, or None if that predicts no better."""
        assert isinstance(model, WaveModel)
        iteration_count = self._select_calibration_iteration_count(step_count)
        return refine_slowness_model(model, analysis.measurements[0], iteration_count, progress)

    def transfer_model(self, model: Model) -> Model | None:
        if not isinstance(model, WaveModel):
            return None
        pulse = model.pulse
        if model.encoding.lag_range == self.encoding.lag_range:
            forward_model = ForwardModel(model.forward_model.operator.with_encoding(self.encoding))
        else:
            pulse = self._pulse_meter.resample_pulse(model.forward_model.band)
            forward_model = self._build_forward_model(pulse, model.calibration)
        nominal = model.nominal_forward_model
        if nominal and nominal.calibration.has_same_paths(model.calibration):
            nominal = forward_model.with_calibration(nominal.calibration)
        else:  # building the tables of a second medium would double the latency
            nominal = None
        return replace(
            model,
            forward_model=forward_model,
            pulse=pulse,
            nominal_forward_model=nominal,
            converged_iteration_count=0,
        )

    def get_fallback_model(self, statistics: Tensor) -> Model:
        """Return the Tikhonov inverse for the frame's noise level."""
        linear_errors, *_ = _split_statistics(statistics)
        linear_model = self._linear_method.select_model(linear_errors)
        return replace(linear_model, calibration=self._nominal_calibration)

    def derive_seeds(self, seed: int, sample_count: int) -> list[int]:
        return [seed]

    def solve_frame(self, analysis: FrameAnalysis, model: Model, request: SolveRequest) -> Solution:
        measurement = analysis.measurements[0]
        with time_stage("solver"):
            if isinstance(model, LinearModel):
                solution = self._solve_linear_model(measurement, model, request)
            else:
                assert isinstance(model, WaveModel)
                solution = self._solve_wave_model(measurement, model, request)
        # The measurement is normalised, so restore the input's units.
        scale = measurement.noise_estimate.scale
        solution.mean.mul_(scale)
        if solution.posterior_deviations is not None:
            solution.posterior_deviations.mul_(scale)
        estimates: dict[str, Tensor | float] = {
            "iterations": solution.step_count,
            "noise_rms": measurement.noise_variance.mean().sqrt() * scale,
            **solution.estimates,
        }
        return replace(solution, estimates=estimates)

    def fit_batch(
        self, analyses: Sequence[FrameAnalysis], model: Model, step_count: int | None
    ) -> list[FrameFit] | None:
        """Return each frame's fit, or None if the frames must be fitted one at a time.

        Motion gives each frame a different operator, and a hook must be called in frame order.
        """
        if not isinstance(model, WaveModel) or model.forward_model.velocity_basis or self._hook:
            return None
        measurements = [analysis.measurements[0] for analysis in analyses]
        return fit_frame_batch(
            model.forward_model, measurements, step_count, model.converged_iteration_count
        )

    def predict_step_count(self, model: Model, step_count: int | None) -> int | None:
        if not isinstance(model, WaveModel):  # the linear inverse estimates the gains on the host
            return None if self._estimates_calibration else 0
        if step_count:
            return step_count
        return predict_iteration_count(model.converged_iteration_count) + self._hook_iteration_count

    def recover_differences(
        self, frames: Tensor, model: Model, step_count: int | None, progress: ProgressCallback
    ) -> Tensor:
        if isinstance(model, LinearModel):
            return self._linear_method.recover_differences(frames, model, step_count, progress)
        assert isinstance(model, WaveModel)
        return recover_ensemble_differences(model.forward_model, frames, step_count, progress)

    def build_operator(self, analysis: FrameAnalysis | None) -> WaveOperator:
        if analysis is None:
            pulse = self._pulse_meter.make_nominal_pulse()
            forward_model = self._build_forward_model(pulse, self._nominal_calibration)
            return WaveOperator(forward_model.operator)
        _, pulse, is_nonzero, _ = _split_statistics(analysis.statistics.cpu())
        if not is_nonzero:
            raise InputError(f"cannot estimate a pulse: {_describe_zero_frame(analysis.frame)}")
        result = self._calibrate_wave_model(analysis.measurements[0], pulse, None, ignore_progress)
        assert isinstance(result.model, WaveModel)
        return WaveOperator(result.model.forward_model.operator)

    def _estimate_linear_errors(self, measurement: Measurement) -> Tensor:
        """Return Tikhonov's expected NMSE for each γ; at least 1 if the frame is implausible."""
        errors = decoders.estimate_tikhonov_errors(self.encoding, measurement.noise_estimate)
        errors = errors + measurement.missing_fraction
        acquisition = self.encoding.acquisition
        if self._checks_frames and acquisition.n_transmits >= acquisition.n_elements:
            breaks_reciprocity = measurement.noise_estimate.evidence.breaks_reciprocity
            is_misdescribed = breaks_reciprocity & detect_receiver_coherence(measurement.frame)
            errors = errors + (is_misdescribed | detect_spikes(measurement))
        return errors

    def _is_linear_inverse_accurate(self, linear_errors: Tensor) -> bool:
        has_delays = self.encoding.delay_span_samples
        max_nmse = _MAX_LINEAR_NMSE_WITH_DELAYS if has_delays else _MAX_LINEAR_NMSE
        return bool(linear_errors.min() < max_nmse) and not self.encoding.partial_aperture_decoder

    def _estimate_initial_calibration(self, measurement: Measurement) -> Calibration:
        if not self._estimates_calibration:
            return self._nominal_calibration
        return estimate_autofocus_calibration(
            self.encoding.acquisition, measurement.frame, self.encoding.kernels
        )

    def _build_forward_model(self, pulse: Tensor, calibration: Calibration) -> ForwardModel:
        band = self._pulse_meter.build_band(pulse)
        return ForwardModel(get_operator_type()(self.encoding, band, calibration))

    def _calibrate_wave_model(
        self,
        measurement: Measurement,
        pulse: Tensor,
        step_count: int | None,
        progress: ProgressCallback,
    ) -> CalibrationResult:
        pulse = pulse.clone()
        calibration = self._estimate_initial_calibration(measurement)
        forward_model = self._build_forward_model(pulse, calibration)
        evidence = measurement.noise_estimate.evidence
        has_contact = bool(detect_contact(self.encoding.acquisition, evidence))
        if not self._checks_frames:
            return CalibrationResult(WaveModel(forward_model, pulse, has_contact=has_contact))
        build_model = calibrate_model if self._estimates_calibration else validate_input_calibration
        iteration_count = self._select_calibration_iteration_count(step_count)
        model, fit = build_model(forward_model, pulse, measurement, iteration_count, progress)
        is_fit_reusable = iteration_count == step_count and not self._hook
        return CalibrationResult(
            model=replace(model, has_contact=has_contact),
            fit=fit if is_fit_reusable else None,
            step_count=fit.iteration_count + self._hook_iteration_count,
        )

    def _select_calibration_iteration_count(self, step_count: int | None) -> int | None:
        """Return the iteration count for a calibration's fits; None iterates until convergence.

        Too few iterations leave echo in the residual, which a calibration would appear to explain.
        """
        return None if self._hook or (step_count or 0) < MIN_ITERATIONS else step_count

    def _solve_linear_model(
        self, measurement: Measurement, model: LinearModel, request: SolveRequest
    ) -> Solution:
        frame = measurement.frame
        mean = model.decoding(frame)
        deviations = [
            model.decoding(draw_noise(frame, measurement.noise_variance, request.generators[0]))
            for _ in range(request.sample_count)
        ]
        calibration = model.calibration
        if calibration and self._estimates_calibration and not request.is_realtime:
            calibration = calibration.with_estimated_gains(mean)
        return Solution(
            mean=mean,
            step_count=0,
            estimates=dict.fromkeys(FIT_ESTIMATE_NAMES, 0.0),
            posterior_deviations=torch.stack(deviations) if deviations else None,
            calibration=calibration,
            velocity_m_s=self._convert_velocity(None, None),
        )

    def _solve_wave_model(
        self, measurement: Measurement, model: WaveModel, request: SolveRequest
    ) -> Solution:
        forward_model = model.forward_model.with_medium(request.medium)
        batch_sizes = [
            min(_SAMPLE_BATCH_SIZE, request.sample_count - start)
            for start in range(0, request.sample_count, _SAMPLE_BATCH_SIZE)
        ]
        stage_count = 1 + len(batch_sizes)  # the fit, and each batch of posterior samples
        default_count = self.default_step_count if request.is_realtime else None
        warm_start = WarmStart(*request.warm_start_state) if request.warm_start_state else None
        fit = request.fit or fit_frame(
            forward_model,
            measurement,
            iteration_count=request.step_count or default_count,
            progress=make_stage_progress(request.progress, 0, stage_count),
            hook=self._hook,
            warm_start=warm_start,
            min_iteration_count=model.converged_iteration_count,
            checks_convergence=request.checks_convergence,
        )
        estimates = compute_misfit_estimates(forward_model, measurement.frame, fit)
        posterior = Posterior(forward_model, measurement, fit)
        estimates |= run_residual_tests(forward_model, fit, posterior.scattered_spectra)
        deviations = []
        for stage_index, batch_size in enumerate(batch_sizes, start=1):
            progress = make_stage_progress(request.progress, stage_index, stage_count)
            deviations.append(posterior.draw_errors(batch_size, request.generators[0], progress))
        return Solution(
            mean=posterior.mean,
            step_count=fit.iteration_count,
            estimates=estimates,
            posterior_deviations=torch.cat(deviations) if deviations else None,
            medium=request.medium,
            is_converged=fit.is_converged,
            warm_start_state=fit.warm_start,
            calibration=forward_model.calibration,
            velocity_m_s=self._convert_velocity(forward_model, fit.normalised_velocity),
            design_statistics=compute_design_statistics(forward_model, fit),
        )

    def _convert_velocity(
        self, forward_model: ForwardModel | None, normalised_velocity: Tensor | None
    ) -> Tensor | None:
        """Return m/s on `velocity_grid`: zeros if no motion is modelled, or None without a grid."""
        if not self.velocity_grid:
            return None
        if normalised_velocity is None or not (forward_model and forward_model.velocity_converter):
            shape = self.velocity_grid.inside.shape
            return torch.zeros(shape, dtype=torch.float32, device=self.encoding.kernels.device)
        return forward_model.velocity_converter(normalised_velocity)


def _split_statistics(statistics: Tensor) -> tuple[Tensor, Tensor, bool, bool]:
    """Return Tikhonov's expected NMSEs, the pulse, and the flags `is_nonzero` and `has_contact`."""
    linear_errors, pulse, flags = statistics.tensor_split([len(decoders.GAMMA_CANDIDATES), -2])
    is_nonzero, has_contact = flags
    return linear_errors, pulse, bool(is_nonzero), bool(has_contact)


def _describe_zero_frame(frame: Tensor) -> str:
    return f"the frame is silent: every sample of frame (shape {tuple(frame.shape)}) is zero"
