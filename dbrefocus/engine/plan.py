"""The engine's entry point: plan for an acquisition, calibrate on a frame, and solve."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.image_grid import ImageGrid
from dbrefocus.engine.driver.frame_processor import FrameProcessor
from dbrefocus.engine.driver.frame_runner import (
    FrameComputation,
    FrameRunner,
    PendingFrame,
    RunOptions,
)
from dbrefocus.engine.driver.recalibration import RecalibrationPolicy
from dbrefocus.engine.flow.method import MISSING_TRACES_MESSAGE, NON_LINEAR_MESSAGE, FlowMethod
from dbrefocus.engine.flow.options import SAMPLERS, FlowOptions
from dbrefocus.engine.linear import decoders
from dbrefocus.engine.linear.method import LinearMethod
from dbrefocus.engine.method import Method, Model, Solution
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.linear_operator import LinearOperator, TensorSpace
from dbrefocus.engine.operators.wave_operator import WaveOperator
from dbrefocus.engine.preprocessing.pulse import compute_margin_samples
from dbrefocus.engine.result import Recovery
from dbrefocus.engine.runtime.limits import check_memory
from dbrefocus.engine.runtime.progress import (
    ProgressCallback,
    ignore_progress,
    make_progress_monotonic,
    make_stage_progress,
)
from dbrefocus.engine.runtime.torch_modes import use_default_torch_modes
from dbrefocus.engine.tensors.arrays import to_signed_float
from dbrefocus.engine.wave.method import WaveMethod
from dbrefocus.engine.wave.solver.learned_variance import LearnedVariance
from dbrefocus.engine.wave.solver.variance_map import VarianceHook
from dbrefocus.errors import InputError
from dbrefocus.kernels import Kernels, select_kernels
from dbrefocus.network.checkpoint import BUNDLED_WEIGHTS_DIRECTORY

WAVE_METHODS = "wave", "joined"
METHODS = (*WAVE_METHODS, "flow", *decoders.LINEAR_METHODS)
SHIPPED_WEIGHTS = {
    "flow": BUNDLED_WEIGHTS_DIRECTORY / "small.safetensors",
    "joined": BUNDLED_WEIGHTS_DIRECTORY / "joined.safetensors",
}
MAX_POSTERIOR_SAMPLES = 256
_BYTES_PER_MULTISTATIC_VALUE = 24  # a complex value, and two temporaries like it
type Frame = Tensor | ArrayLike


class Plan:
    """Recovers multistatic data from the frames of one acquisition.

    `calibrate` turns a frame into a model, and `solve` recovers a frame under one. Neither changes
    the plan. Calling the plan does both, and keeps the model for as long as it suits the frames.
    A frame is any array (transmit, sample, receiver). Give each thread a plan of its own.

    Args:
        acquisition: The probe, the transmits and the sampling.
        method: One of `METHODS`.
        device: `cpu`, `cuda`, `cuda:N`, or a set of `Kernels`.
        gamma: For `tikhonov` and `tsvd`: regularisation, relative to the largest singular value.
        iterations: For `wave` and `joined`: a fixed number of solver iterations.
        weights: For `flow` and `joined`: a checkpoint in place of the shipped one.
        flow: The sampler's options.
        max_delay_s: Room in the tables for the transmit delays of other sequences.
        graphs: On a GPU, replay CUDA graphs in place of single launches.
        calibrate: Estimate the medium and the elements, and check each frame against the model.
        calibration: A fixed calibration, in place of the search.
        variance_map: For `wave`: a hook that replaces the last updates of the variance map.
        independent_frames: Start every frame from the first frame's calibration.
    """

    @use_default_torch_modes()
    def __init__(
        self,
        acquisition: Acquisition,
        method: str = "wave",
        *,
        device: str | torch.device | Kernels = "cpu",
        gamma: float | None = None,
        iterations: int | None = None,
        weights: str | Path | None = None,
        flow: FlowOptions | None = None,
        max_delay_s: float = 0.0,
        graphs: bool = True,
        calibrate: bool = True,
        calibration: Calibration | None = None,
        variance_map: VarianceHook | None = None,
        independent_frames: bool = False,
    ) -> None:
        if method in SAMPLERS:
            raise InputError(f"{method} is a sampler: use --method flow --sampler {method}")
        if method not in METHODS:
            raise InputError(f"unknown method '{method}': use one of {', '.join(METHODS)}")
        for value, subject, supported_methods in (
            (gamma, "gamma applies", decoders.REGULARISED_METHODS),
            (flow, "samplers and their options apply", ["flow"]),
            (weights, "weights apply", SHIPPED_WEIGHTS),
            (calibration, "a calibration applies", WAVE_METHODS),
            (variance_map, "a variance map applies", ["wave"]),
        ):
            if value is not None and method not in supported_methods:
                raise InputError(f"{subject} to {' and '.join(supported_methods)}, not to {method}")
        if gamma is not None and not 1e-6 <= gamma <= 1e3:
            raise InputError(f"gamma must lie between 1e-6 and 1000, not {gamma:g}")
        if iterations is not None and (method not in WAVE_METHODS or iterations < 1):
            raise InputError(
                "iterations apply to wave and joined only, and must be at least 1; "
                f"got iterations={iterations} with method={method}"
            )
        if not 0 <= max_delay_s <= 0.01:
            raise InputError(f"max_delay_s must be from 0 to 0.01 s, not {max_delay_s:g}")
        self.weights = SHIPPED_WEIGHTS.get(method) if weights is None else Path(weights)
        if flow and flow.has_custom_prior:
            if weights is not None:
                raise InputError(f"give weights ({weights}) or a network of your own, not both")
            self.weights = None
        self.method = method
        self.iterations = iterations
        self.graphs = graphs
        self.is_calibration_enabled = calibrate and method in WAVE_METHODS
        self.gamma = decoders.TSVD_GAMMA if gamma is None and method == "tsvd" else gamma
        self.kernels = select_kernels(device)
        self.calibration = calibration
        self._flow_options = flow or FlowOptions()
        self._variance_hook = variance_map
        self._max_delay_s = max_delay_s
        self._independent_frames = independent_frames
        self._plan_sequence(acquisition)

    @property
    def backend(self) -> str:
        """The name of the kernels that run, and of any network back end beside torch."""
        network = self._flow_options.network
        return self.kernels.name + ("" if network == "torch" else f"+{network}")

    @property
    def velocity_grid(self) -> ImageGrid | None:
        """The grid of each result's `velocity_m_s`; None if results have no velocity."""
        return self.implementation.velocity_grid

    @property
    def encode(self) -> LinearOperator:
        """H: from multistatic data to the frame that this acquisition records of them."""
        return LinearOperator(
            TensorSpace.from_multistatic(self.multistatic),
            TensorSpace.from_acquisition(self.acquisition),
            self.kernels.device,
            self.encoding.forward,
            self.encoding.adjoint,
        )

    @property
    def encode_adjoint(self) -> LinearOperator:
        """Hᴴ: from a frame to multistatic data."""
        return self.encode.adjoint

    @use_default_torch_modes()
    def __call__(
        self,
        frame: Frame,
        samples: int | None = None,
        seed: int = 0,
        progress: ProgressCallback = ignore_progress,
    ) -> Recovery:
        """Return the recovery of `frame`, with `samples` posterior samples drawn from `seed`.

        By default only `flow` draws any, and its mean is theirs. `progress` gets the fraction done.
        """
        return self._recover_frame(self._create_frame(frame, samples, seed, progress))

    def batch(
        self,
        frames: Sequence[Frame],
        samples: int | None = None,
        seeds: Sequence[int] | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> Iterator[Recovery]:
        """Yield what calling the plan on each frame gives. `wave` shares operator passes."""
        with use_default_torch_modes():  # not across a yield, where the caller's code runs
            frames_and_seeds = zip(frames, seeds or [0] * len(frames), strict=True)
            pending_frames = [
                self._create_frame(
                    frame, samples, seed, make_stage_progress(progress, index, len(frames))
                )
                for index, (frame, seed) in enumerate(frames_and_seeds)
            ]
            if not self._captures_frames:  # a graph is faster
                self._fit_together(pending_frames)
        while pending_frames:
            yield self._recover_frame(pending_frames.pop(0))

    @use_default_torch_modes()
    def calibrate(self, frame: Frame, progress: ProgressCallback = ignore_progress) -> Model:
        """Return the model of `frame`: its pulse, its `calibration`, and the tables for them."""
        pending = self._create_frame(frame, progress=progress)
        self.implementation.check_frame(pending.analysis)
        return self.implementation.calibrate_model(
            pending.analysis, self.iterations, pending.progress
        ).model

    @use_default_torch_modes()
    def solve(
        self,
        frame: Frame,
        model: Model,
        samples: int | None = None,
        seed: int = 0,
        progress: ProgressCallback = ignore_progress,
    ) -> Recovery:
        """Return the recovery of `frame` under `model`, however well that suits it."""
        if not isinstance(model, Model) or model.encoding is not self.encoding:
            raise InputError(
                "the model must come from this plan's calibrate; "
                "to reuse a calibration, pass it to Plan as calibration"
            )
        pending = self._create_frame(frame, samples, seed, progress)
        computation = FrameComputation(self.implementation, model, RunOptions(), renderer=None)
        result = FrameRunner(computation).launch_frame(pending)
        return self._create_recovery(result.solution, pending.progress)

    @use_default_torch_modes()
    def ensemble(
        self, frames: Iterable[Frame], progress: ProgressCallback = ignore_progress
    ) -> Tensor:
        """Return (frame, element, sample, receiver) for Doppler processing.

        The frames' mean is recovered as usual. One linear operator recovers all their differences
        from it.
        """
        if self.flow:
            raise InputError(NON_LINEAR_MESSAGE)
        converted = [self.acquisition.convert_frame(frame, self.kernels.device) for frame in frames]
        if len(converted) < 2:
            raise InputError(f"an ensemble needs two frames or more, not {len(converted)}")
        check_memory("the ensemble", len(converted) * self._multistatic_frame_bytes)
        stack = torch.stack(converted)
        mean = self(stack.mean(dim=0), progress=make_stage_progress(progress, 0, 2)).mean
        # The mean's own model will not do: the mean is zero for pulse inversion or pure flow.
        policy = self.recalibration_policy
        statistics = self._create_frame(stack[0]).analysis.statistics.cpu()
        model = policy.select_model(statistics) or policy.model or self.calibrate(stack[0])
        differences = self.implementation.recover_differences(
            stack, model, self.iterations, make_stage_progress(progress, 1, 2)
        )
        return differences.add_(mean)

    @use_default_torch_modes()
    def with_sequence(self, acquisition: Acquisition, *, carry_model: bool = True) -> Self:
        """Return a plan with these options for other transmits.

        It shares the tables that apply, and with `carry_model` the calibration too.
        """
        plan = copy(self)
        is_compatible = self.acquisition.has_same_geometry_and_sampling(acquisition)
        plan._plan_sequence(acquisition, self.encoding.lag_range if is_compatible else ())
        if is_compatible and carry_model and (model := self.recalibration_policy.model):
            plan.recalibration_policy.model = plan.implementation.transfer_model(model)
        return plan

    @use_default_torch_modes()
    def wave_operator(self, frame: Frame | None = None) -> WaveOperator:
        """Return the operator from a reflectivity to a frame, with the calibration of `frame`.

        Without a frame, the pulse is a Gaussian of 60% bandwidth about the nominal carrier.
        """
        analysis = None if frame is None else self._create_frame(frame).analysis
        return self.implementation.build_operator(analysis)

    @use_default_torch_modes()
    def skip_frame(self, read_frame: Callable[[], Frame]) -> None:
        """With `independent_frames`, leave the plan as recovering that frame would have."""
        if not self.implementation.needs_calibration:
            return
        policy, analysis = self.recalibration_policy, self._create_frame(read_frame()).analysis
        if not policy.select_model(analysis.statistics.cpu()):
            policy.set_model(policy.calibrate_model(analysis, self.iterations).model)

    def check_sample_count(self, sample_count: int) -> None:
        """Raise `InputError` unless this plan can draw that many posterior samples."""
        if not 0 <= sample_count <= MAX_POSTERIOR_SAMPLES:
            raise InputError(
                f"samples must be from 0 to {MAX_POSTERIOR_SAMPLES}, not {sample_count}"
            )
        if sample_count and self.method in decoders.LINEAR_METHODS:
            raise InputError(f"{self.method} has no posterior to sample: use wave or flow")
        if sample_count:
            check_memory(f"{sample_count} samples", sample_count * self._multistatic_frame_bytes)

    @property
    def _captures_frames(self) -> bool:
        """Whether calls replay graphs. A custom hook or kernel may need the host."""
        if not (self.graphs and self.kernels.device.type == "cuda") or self._variance_hook:
            return False
        return self.kernels is select_kernels(self.kernels.device)

    @property
    def _multistatic_frame_bytes(self) -> int:
        return _BYTES_PER_MULTISTATIC_VALUE * math.prod(self.multistatic.frame_shape)

    def _plan_sequence(self, acquisition: Acquisition, lag_range: tuple[float, ...] = ()) -> None:
        """Build all that depends on the transmits. `lag_range` is that of tables to share."""
        self.acquisition = acquisition
        self.flow: FlowMethod | None = None
        self.implementation: Method
        if self.method in WAVE_METHODS:
            self.implementation = self._create_wave_method(lag_range)
        elif self.method == "flow":
            self.implementation = self.flow = self._create_flow_method()
        else:
            encoding = Encoding(acquisition, self.kernels)
            self.implementation = LinearMethod(encoding, self.method, self.gamma)
        self.encoding = self.implementation.encoding
        #: The acquisition that describes the results.
        self.multistatic = self.encoding.multistatic
        self.default_sample_count = self.implementation.default_sample_count
        self.recalibration_policy = RecalibrationPolicy(
            self.implementation, keeps_initial_model=self._independent_frames
        )
        self._processor = FrameProcessor(
            self.recalibration_policy, RunOptions(use_graphs=self._captures_frames)
        )

    def _create_wave_method(self, lag_range: tuple[float, ...]) -> WaveMethod:
        acquisition = self.acquisition
        if self._max_delay_s:
            lag_range = *lag_range, 0.0, self._max_delay_s * acquisition.sampling_frequency_hz
        margin_samples = compute_margin_samples(acquisition)
        encoding = Encoding(acquisition, self.kernels, margin_samples, lag_range)
        hook = self._variance_hook
        if self.weights:
            hook = LearnedVariance(self.weights, acquisition.n_elements, self.kernels.device)
        return WaveMethod(encoding, self.is_calibration_enabled, self.calibration, hook)

    def _create_flow_method(self) -> FlowMethod:
        if self.acquisition.listening is not None:
            raise InputError(MISSING_TRACES_MESSAGE)
        options, warm_start_method = self._flow_options, None
        if name := {"linear": "tikhonov", "wave": "wave"}.get(options.warm_start or ""):
            plan = Plan(self.acquisition, name, device=self.kernels, calibrate=False)
            warm_start_method = plan.implementation
        encoding = Encoding(self.acquisition, self.kernels)
        return FlowMethod(encoding, self.weights, options, warm_start_method, self.graphs)

    def _create_frame(
        self,
        frame: Frame,
        sample_count: int | None = 0,
        seed: int = 0,
        progress: ProgressCallback = ignore_progress,
    ) -> PendingFrame:
        if sample_count is None:
            sample_count = self.default_sample_count
        self.check_sample_count(sample_count)
        values = to_signed_float(self.acquisition.view_frame(frame).to(self.kernels.device))
        return PendingFrame(
            self.implementation,
            values,
            seed,
            sample_count,
            self.iterations,
            make_progress_monotonic(progress),
        )

    def _fit_together(self, frames: Sequence[PendingFrame]) -> None:
        """Precompute the frames' fits in one batch, if the calibrated model suits them all."""
        policy = self.recalibration_policy
        analyses = [frame.analysis for frame in frames]
        models = {policy.select_model(analysis.statistics.cpu()) for analysis in analyses}
        if policy.model and models == {policy.model}:
            fits = self.implementation.fit_batch(analyses, policy.model, self.iterations)
            for frame, fit in zip(frames, fits or (), strict=False):
                frame.precomputed_fit = policy.model, fit

    @use_default_torch_modes()
    def _recover_frame(self, frame: PendingFrame) -> Recovery:
        progress = frame.progress
        return self._create_recovery(self._processor.process_frame(frame).solution, progress)

    def _create_recovery(self, solution: Solution, progress: ProgressCallback) -> Recovery:
        deviations = solution.posterior_deviations
        samples = None if deviations is None else deviations.add_(solution.mean)
        progress(1.0)
        return Recovery(
            **solution.get_common_fields(),
            method=self.method,
            backend=self.backend,
            samples=samples,
        )
