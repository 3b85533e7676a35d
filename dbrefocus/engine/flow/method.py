"""The flow method: posterior sampling with a learned prior, from and to the recording's units."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.flow import samplers, warm_start
from dbrefocus.engine.flow.baseband import Baseband
from dbrefocus.engine.flow.covariance import WhiteCovariance
from dbrefocus.engine.flow.custom_prior import CustomPrior
from dbrefocus.engine.flow.layouts import build_layout
from dbrefocus.engine.flow.likelihood import CodedLikelihood, DelayedLikelihood
from dbrefocus.engine.flow.options import FlowOptions
from dbrefocus.engine.flow.prior import FlowPrior, load_weights
from dbrefocus.engine.method import (
    CalibrationResult,
    Fault,
    FrameAnalysis,
    Method,
    Model,
    Solution,
    SolveRequest,
)
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.preprocessing.echo_detection import detect_contact
from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.preprocessing.noise import divide_by_scale
from dbrefocus.engine.runtime.graphs import GraphedFunction
from dbrefocus.engine.runtime.limits import check_memory
from dbrefocus.engine.runtime.progress import ProgressCallback, make_stage_progress
from dbrefocus.engine.runtime.stages import time_stage
from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.errors import BadFrameError, DivergedError, InputError
from dbrefocus.network.backends import prepare_network

_DEFAULT_STEP_COUNTS = {"flower": 16, "dps": 1000}
_DEFAULT_SAMPLE_COUNTS = {"flower": 2, "dps": 8}
#: A sampler has diverged at this mean power. It is in the network's units, where the prior's is 2.
_DIVERGENCE_POWER = 1e3
_BYTES_PER_STATE_VALUE = 120.0  # a sampler's working memory, excluding the network's activations
NON_LINEAR_MESSAGE = "a sampler is not linear: recover an ensemble with wave or tikhonov"
MISSING_TRACES_MESSAGE = "flow needs every element to receive every transmit: use wave"
type FrameLikelihood = CodedLikelihood | DelayedLikelihood


@dataclass(frozen=True)
class FlowModel(Model):
    """The flow method has no calibration, so its model only wraps that of the warm start."""

    encoding: Encoding
    warm_start_model: Model | None  # the model of `warm_start_method`
    calibration: Calibration | None = None


class FlowMethod(Method):
    """Draws posterior samples with the flower or dps sampler, and averages them.

    A sampler's state `x` is complex (posterior sample, time, element, receiver), in the network's
    units. `Method` documents the methods that this class overrides.

    Args:
        encoding: The transmits.
        weights_path: The prior's weights; None for `options.velocity` or `options.denoiser`.
        options: The sampler and its settings.
        warm_start_method: Gives the initial estimate for a "linear" or "wave" warm start.
        use_graphs: On a GPU, capture one sampler step and replay it for every step of every frame.
    """

    name = "flow"
    min_step_count = 1
    min_variance_sample_count = 2
    estimate_names = ("noise_rms",)

    @torch.inference_mode(False)  # dps back-propagates, whatever mode its caller is in
    def __init__(
        self,
        encoding: Encoding,
        weights_path: Path | None,
        options: FlowOptions,
        warm_start_method: Method | None,
        use_graphs: bool,
    ) -> None:
        self.encoding = encoding
        self.options = options
        self._warm_start_method = warm_start_method
        self.needs_calibration = bool(warm_start_method and warm_start_method.needs_calibration)
        self.requires_warm_start = options.warm_start == "previous"
        self.steps = options.steps or _DEFAULT_STEP_COUNTS[options.sampler]
        self.default_step_count = self.steps
        self.default_sample_count = _DEFAULT_SAMPLE_COUNTS[options.sampler]
        self._is_dps = options.sampler == "dps"
        self.zeta = samplers.DEFAULT_ZETA if options.zeta is None and self._is_dps else options.zeta

        self.prior: FlowPrior | CustomPrior
        if weights_path:
            network, domain = load_weights(weights_path)
        else:
            self.prior = _build_custom_prior(encoding, options)
            domain = self.prior.domain
        self._baseband = Baseband(encoding, domain.probe)
        n_elements = encoding.acquisition.n_elements
        self._state_shape = torch.Size([self._baseband.length, n_elements, n_elements])

        sample_bytes = _BYTES_PER_STATE_VALUE * self._state_shape.numel()
        if weights_path:
            input_shape = self._state_shape[:2] if domain.beam_offsets else self._state_shape
            activation_bytes = network.architecture.estimate_activation_bytes(input_shape)
            # Back-propagation keeps every block's activations; inference only the skip connections.
            copy_count = 10 if self._is_dps else 2
            sample_bytes += copy_count * activation_bytes
        check_memory("one flow sample", sample_bytes)
        self.batch_size = max(int(options.memory_gib * 2**30 / sample_bytes), 1)

        device = encoding.kernels.device
        if weights_path:
            layout = build_layout(domain, self._baseband.range_wavelengths, device)
            run_network = prepare_network(network, options.network, options.precision, device)
            timed_network = time_stage("network")(run_network)
            self.prior = FlowPrior(timed_network, domain, layout, encoding.kernels)
        self._likelihood_graph = GraphedFunction(self._build_likelihood, device, enabled=use_graphs)
        #: For each batch size: the graph of one step, and the generators that it draws from.
        self._step_graphs: dict[int, tuple[GraphedFunction[Tensor], list[torch.Generator]]] = {}

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that are stored with a result, so that it can be reproduced."""
        return {
            "sampler": self.options.sampler,
            "steps": self.steps,
            "zeta": self.zeta,
            "warm_start": self.options.warm_start,
            "precision": self.options.precision,
        }

    @time_stage("survey")
    def analyse_frame(self, frame: Tensor) -> FrameAnalysis:
        """Return the warm start method's analysis, with this method's measurement appended."""
        if self._warm_start_method:
            analysis = self._warm_start_method.analyse_frame(frame)
        else:
            analysis = FrameAnalysis(frame, statistics=frame.new_empty(0, dtype=torch.float32))
        measurement = Measurement.from_frame(self.encoding, frame)
        has_contact = detect_contact(self.encoding.acquisition, measurement.noise_estimate.evidence)
        return replace(
            analysis, measurements=(*analysis.measurements, measurement), has_contact=has_contact
        )

    def select_model(
        self,
        statistics: Tensor,
        current_model: FlowModel | None,
        latest_model: FlowModel | None = None,
    ) -> Model | None:
        if not self._warm_start_method:
            return FlowModel(self.encoding, None)
        warm_start_model = self._warm_start_method.select_model(
            statistics,
            current_model.warm_start_model if current_model else None,
            latest_model.warm_start_model if latest_model else None,
        )
        return self._wrap_model(warm_start_model)

    def calibrate_model(
        self, analysis: FrameAnalysis, step_count: int | None, progress: ProgressCallback
    ) -> CalibrationResult:
        if not self._warm_start_method:
            return CalibrationResult(FlowModel(self.encoding, None))
        result = self._warm_start_method.calibrate_model(analysis, None, progress)
        return CalibrationResult(FlowModel(self.encoding, result.model))

    def transfer_model(self, model: FlowModel) -> Model | None:
        if not self._warm_start_method:
            return None
        return self._wrap_model(self._warm_start_method.transfer_model(model.warm_start_model))

    def get_fallback_model(self, statistics: Tensor) -> Model | None:
        if not self._warm_start_method:
            return None
        return self._wrap_model(self._warm_start_method.get_fallback_model(statistics))

    def recover_differences(
        self, frames: Tensor, model: FlowModel, step_count: int | None, progress: ProgressCallback
    ) -> Tensor:
        """Raise `InputError`, because a sampler is not a linear operator."""
        raise InputError(NON_LINEAR_MESSAGE)

    def derive_seeds(self, seed: int, sample_count: int) -> list[int]:
        """Return one seed for each posterior sample, so that batching changes no random draw."""
        return [
            int(np.random.default_rng([seed, sample_index]).integers(2**63))
            for sample_index in range(max(sample_count, 1))
        ]

    @torch.inference_mode(False)
    def solve_frame(
        self, analysis: FrameAnalysis, model: FlowModel, request: SolveRequest
    ) -> Solution:
        """Return the mean of `request.sample_count` posterior samples, or of one if that is 0."""
        measurement = analysis.measurements[-1]
        noise_estimate = measurement.noise_estimate
        noise_variance = _compute_effective_noise_variance(measurement)
        initial_estimate = self._compute_initial_estimate(analysis, model, request)
        build_likelihood = self._build_likelihood if request.is_realtime else self._likelihood_graph
        likelihood = build_likelihood(measurement.frame, noise_variance)
        initial_state = self._build_initial_state(initial_estimate, measurement, likelihood)

        sample_count = max(request.sample_count, 1)
        samples = analysis.frame.new_empty(sample_count, *self.encoding.multistatic.frame_shape)
        max_power = self._fill_samples(samples, likelihood, initial_state, request)
        mean = samples.mul_(noise_estimate.scale).mean(dim=0)
        return Solution(
            mean=mean,
            step_count=request.step_count or self.steps,
            estimates={
                "noise_rms": noise_estimate.noise_variance.mean().sqrt() * noise_estimate.scale
            },
            posterior_deviations=samples.sub_(mean) if request.sample_count else None,
            # The error of a sample mean has the posterior's variance plus its sampling variance.
            variance_inflation=(sample_count + 1) / (sample_count - 1) if sample_count > 1 else 0,
            warm_start_state=(mean,) if self.options.warm_start == "previous" else (),
            faults=self._detect_faults(measurement, max_power),
        )

    def _wrap_model(self, warm_start_model: Model | None) -> Model | None:
        return FlowModel(self.encoding, warm_start_model) if warm_start_model else None

    def _build_likelihood(self, frame: Tensor, noise_variance: Tensor) -> FrameLikelihood:
        likelihood_type = CodedLikelihood if self.encoding.is_pure_code else DelayedLikelihood
        return likelihood_type(
            self.encoding, self._baseband, self.prior.domain.normalisation, frame, noise_variance
        )

    def _compute_initial_estimate(
        self, analysis: FrameAnalysis, model: FlowModel, request: SolveRequest
    ) -> Tensor | None:
        """Return the warm start method's mean, or else the previous frame's, or else None."""
        if not self._warm_start_method:
            return request.warm_start_state[0] if request.warm_start_state else None
        warm_start_request = SolveRequest(is_realtime=request.is_realtime)
        return self._warm_start_method.solve_frame(
            analysis, model.warm_start_model, warm_start_request
        ).mean

    def _build_initial_state(
        self, estimate: Tensor | None, measurement: Measurement, likelihood: FrameLikelihood
    ) -> warm_start.InitialState:
        """Return the sampler's start, from multistatic data in the recording's units, if any."""
        if estimate is None or not self.options.warm_start:
            device = measurement.frame.device
            return warm_start.InitialState.build_cold_start(self._state_shape, device)
        scale = measurement.noise_estimate.scale
        baseband_estimate = self._baseband.to_network(divide_by_scale(estimate, scale))[None]
        return warm_start.InitialState.from_estimate(
            self.options.warm_start, baseband_estimate / likelihood.reference_amplitude, likelihood
        )

    def _fill_samples(
        self,
        samples: Tensor,
        likelihood: FrameLikelihood,
        initial_state: warm_start.InitialState,
        request: SolveRequest,
    ) -> Tensor:
        """Fill `samples` (posterior sample, element, sample, receiver), in the measurement's units.

        Return the largest mean power of a batch, in the network's units.
        """
        batches = samples.split(self.batch_size)
        batch_powers = []
        for batch_index, batch in enumerate(batches):
            first_index = batch_index * self.batch_size
            generators = request.generators[first_index : first_index + len(batch)]
            with time_stage("solver"):
                progress = make_stage_progress(request.progress, batch_index, len(batches))
                x = self._run_sampler(likelihood, initial_state, generators, request, progress)
            batch_powers.append(compute_power(x).mean())
            with time_stage("output"):
                amplitude = likelihood.reference_amplitude
                batch.copy_(self._baseband.to_recording(x * amplitude, samples.shape[2]))
        return torch.stack(batch_powers).amax()

    def _run_sampler(
        self,
        likelihood: FrameLikelihood,
        initial_state: warm_start.InitialState,
        generators: Sequence[torch.Generator],
        request: SolveRequest,
        progress: ProgressCallback,
    ) -> Tensor:
        """Return the final states of one batch, which has one sample for each of `generators`."""
        draw_noise = partial(_draw_white_noise, generators)
        step_count = request.step_count or self.steps
        if self._is_dps:
            schedule = samplers.build_dps_schedule(step_count, initial_state.compute_start_time(1))
            x = samplers.mix_with_noise(
                initial_state.estimate, draw_noise(self._state_shape), schedule[0]
            )
        else:
            start_time = initial_state.compute_start_time(samplers.FLOWER_START_TIME)
            schedule = samplers.build_flower_schedule(step_count, start_time)
            covariance = WhiteCovariance(initial_state.unexplained_fraction)
            x = samplers.draw_posterior_state(
                likelihood, initial_state.estimate, covariance, schedule[0], draw_noise
            )
        if request.is_realtime or not self._likelihood_graph.uses_graph:
            take_step = partial(self._take_step, likelihood, generators)
            return samplers.run_schedule(take_step, schedule, x, progress)
        step_graph = self._prepare_step_graph(likelihood, generators, x.device)
        return samplers.run_schedule(step_graph, schedule, x, progress)

    def _prepare_step_graph(
        self,
        likelihood: FrameLikelihood,
        generators: Sequence[torch.Generator],
        device: torch.device,
    ) -> GraphedFunction[Tensor]:
        """Return the graph of one step, set to continue the random sequences of `generators`.

        A graph draws from the generators that it was captured with. It reads `likelihood` in
        place, from the output buffers of `_likelihood_graph`.
        """
        batch_size = len(generators)
        if batch_size not in self._step_graphs:
            graph_generators = [torch.Generator(device) for _ in generators]
            take_step = partial(self._take_step, likelihood, graph_generators)
            step_graph = GraphedFunction(take_step, device, graph_generators)
            self._step_graphs[batch_size] = step_graph, graph_generators
        step_graph, graph_generators = self._step_graphs[batch_size]
        for graph_generator, generator in zip(graph_generators, generators, strict=True):
            graph_generator.set_state(generator.get_state())
        return step_graph

    def _take_step(
        self,
        likelihood: FrameLikelihood,
        generators: Sequence[torch.Generator],
        x: Tensor,
        t: Tensor,
        next_t: Tensor,
    ) -> Tensor:
        """Return the states at time `next_t`, from the states `x` at time `t`."""
        if self._is_dps:
            return samplers.take_dps_step(self.prior, likelihood, self.zeta or 0, x, t, next_t)
        draw_noise = partial(_draw_white_noise, generators)
        return samplers.take_flower_step(
            self.prior, self.prior.estimate_covariance, likelihood, draw_noise, x, t, next_t
        )

    def _detect_faults(self, measurement: Measurement, max_power: Tensor) -> tuple[Fault, ...]:
        """Return the faults for traces that only some transmits have, and for divergence."""
        trace_mask = measurement.valid_mask.amax(dim=1)
        has_missing_traces = (trace_mask.amax(dim=0) > trace_mask).any()
        is_bounded = max_power < _DIVERGENCE_POWER  # False for NaN
        remedy = "lower zeta, or use flower" if self._is_dps else "use the wave method"
        divergence_message = f"the {self.options.sampler} sampler diverged: {remedy}"
        return (
            Fault(BadFrameError, MISSING_TRACES_MESSAGE, has_missing_traces),
            Fault(DivergedError, divergence_message, ~is_bounded),
        )


def _build_custom_prior(encoding: Encoding, options: FlowOptions) -> CustomPrior:
    network = options.denoiser if options.velocity is None else options.velocity
    assert network is not None
    is_velocity = options.velocity is not None
    return CustomPrior(time_stage("network")(network), is_velocity, encoding.acquisition)


def _compute_effective_noise_variance(measurement: Measurement) -> Tensor:
    """Return the noise variance as (sample,), plus the mean power of the invalid values.

    The likelihood cannot omit a value, so a clipped one counts as noise at its depth.
    """
    invalid_power = compute_power(measurement.frame) * (1 - measurement.valid_mask)
    return measurement.noise_estimate.noise_variance + invalid_power.mean(dim=(0, 2))


def _draw_white_noise(generators: Sequence[torch.Generator], shape: torch.Size) -> Tensor:
    """Return complex (generator, *shape) noise, whose real and imaginary parts have variance 1."""
    device = generators[0].device
    values = torch.empty(len(generators), *shape, 2, dtype=torch.float32, device=device)
    for sample, generator in zip(values, generators, strict=True):
        sample.normal_(generator=generator)
    return torch.view_as_complex(values)
