"""Solving frames under one model: launch by launch, or as one CUDA graph for each frame."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import NON_FINITE_FRAME_MESSAGE
from dbrefocus.engine.method import Fault, FrameAnalysis, Method, Model, Solution, SolveRequest
from dbrefocus.engine.operators.medium import MediumState
from dbrefocus.engine.preprocessing.echo_detection import detect_contact
from dbrefocus.engine.preprocessing.noise import estimate_noise
from dbrefocus.engine.runtime.graphs import GraphedFunction
from dbrefocus.engine.runtime.progress import ProgressCallback, ignore_progress
from dbrefocus.errors import InputError

_MAX_GRAPH_COUNT = 3  # for one model; each holds the memory of one frame's work
#: Posterior samples in a `Plan`'s graph. Its pool and its warm-up each hold copies of them.
_MAX_GRAPHED_SAMPLE_COUNT = 2
_CONTACT_UNMEASURED = -1.0
#: Forms named images from a solution, with no read on the host.
type Renderer = Callable[[Solution], dict[str, Tensor]]


@dataclass
class PendingFrame:
    """One frame, and how it is to be solved."""

    method: Method
    values: Tensor  # on the device, as `Acquisition.view_frame` gives them, in a signed type
    seed: int = 0
    sample_count: int = 0  # posterior samples
    step_count: int | None = None  # None lets the method or the stream decide
    progress: ProgressCallback = ignore_progress
    #: A model, and the frame's fit under it, if that has been computed already.
    precomputed_fit: tuple[Model, Any] | None = None

    @cached_property
    def analysis(self) -> FrameAnalysis:
        """The frame's analysis outside a graph. It raises `InputError` for non-finite values."""
        acquisition = self.method.encoding.acquisition
        return self.method.analyse_frame(acquisition.convert_frame(self.values, self.values.device))

    def get_precomputed_fit(self, model: Model) -> Any:
        """Return the frame's fit under `model`, or None."""
        fitted_model, fit = self.precomputed_fit or (None, None)
        return fit if fitted_model is model else None


@dataclass(frozen=True)
class RunOptions:
    """What a runner computes and keeps."""

    use_graphs: bool = True  # on a GPU
    keep_multistatic: bool = True  # the mean and the variance
    keep_posterior_deviations: bool = True
    use_warm_start: bool = False  # even if the method does not require one


@dataclass(frozen=True)
class FrameResult:
    """A solution that no later frame overwrites, with its scalars on the host."""

    solution: Solution
    images: dict[str, Tensor]  # from the renderer
    statistics: Tensor  # `FrameAnalysis.statistics`, on the CPU
    has_contact: bool | None  # None if it was not measured
    is_stale: bool = False  # the model does not suit the frame
    is_pulse_stale: bool = False  # the reason is a new pulse


@dataclass(frozen=True)
class DeviceOutputs:
    """All that a frame computes on the device."""

    solution: Solution
    images: dict[str, Tensor]
    #: One vector for one transfer: contact, convergence, the faults, the estimates, the statistics.
    status: Tensor

    def read_result(self, must_copy: bool) -> FrameResult:
        """Wait for the status, and raise any fault. Set `must_copy` for a graph's own buffers."""
        solution, images = self.solution, self.images
        if must_copy:
            solution = _copy_tensors(solution)
            images = {name: image.clone() for name, image in images.items()}
        warm_start_state = tuple(part.clone() for part in solution.warm_start_state)
        counts = [2, len(solution.faults), len(solution.estimates)]
        flags, fault_flags, estimates, statistics = self.status.cpu().split(
            [*counts, len(self.status) - sum(counts)]
        )
        for fault, is_present in zip(solution.faults, fault_flags.tolist(), strict=True):
            if is_present:
                raise fault.error_type(fault.message)
        contact, is_converged = flags.tolist()
        solution = replace(
            solution,
            estimates=dict(zip(solution.estimates, estimates.tolist(), strict=True)),
            is_converged=bool(is_converged),
            warm_start_state=warm_start_state,
        )
        has_contact = None if contact == _CONTACT_UNMEASURED else bool(contact)
        return FrameResult(solution, images, statistics, has_contact)


def _copy_tensors(solution: Solution) -> Solution:
    names = "mean", "variance", "velocity_m_s", "posterior_deviations"
    tensors = {name: getattr(solution, name) for name in names}
    copies = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    if design := solution.design_statistics:
        pixel_statistics = design.pixel_statistics.clone()
        copies["design_statistics"] = replace(design, pixel_statistics=pixel_statistics)
    if solution.medium:
        copies["medium"] = MediumState(*(part.clone() for part in solution.medium))
    return replace(solution, **copies)


@dataclass(frozen=True)
class FrameComputation:
    """A frame's work on the device. For a real-time request, none of it reads on the host."""

    method: Method
    model: Model
    options: RunOptions
    renderer: Renderer | None

    def compute_from_values(
        self, request: SolveRequest, values: Tensor, *state: Tensor
    ) -> DeviceOutputs:
        """Analyse and solve unchecked float32 `values`. This is the function that a graph holds.

        `state` is the medium's tensors, if `request` has a medium, and then the warm start's.
        """
        medium_count = len(request.medium or ())
        medium = MediumState(*state[:medium_count]) if medium_count else None
        request = replace(request, medium=medium, warm_start_state=state[medium_count:])
        is_iq = self.method.encoding.acquisition.is_iq
        analysis = self.method.analyse_frame(torch.view_as_complex(values) if is_iq else values)
        is_finite = torch.stack(values.aminmax()).isfinite().all()
        non_finite = Fault(InputError, NON_FINITE_FRAME_MESSAGE, ~is_finite)
        return self.compute_from_analysis(request, analysis, (non_finite,))

    def compute_from_analysis(
        self, request: SolveRequest, analysis: FrameAnalysis, faults: tuple[Fault, ...] = ()
    ) -> DeviceOutputs:
        """Solve an analysed frame, and render its images."""
        solution = self.method.solve_frame(analysis, self.model, request)
        images = self.renderer(solution) if self.renderer else {}
        solution = self._select_outputs(replace(solution, faults=faults + solution.faults))
        scalars = [
            self._detect_contact(analysis),
            solution.is_converged,
            *(fault.is_present for fault in solution.faults),
            *solution.estimates.values(),
        ]
        statistics = analysis.statistics
        scalar_tensors = [
            value.float() if isinstance(value, Tensor) else statistics.new_full((), float(value))
            for value in scalars
        ]
        return DeviceOutputs(solution, images, torch.cat([torch.stack(scalar_tensors), statistics]))

    def _select_outputs(self, solution: Solution) -> Solution:
        options = self.options
        if options.keep_multistatic:
            solution = replace(solution, variance=solution.compute_variance(self.method.encoding))
        else:
            solution = replace(solution, mean=solution.mean.new_empty(0))
        if not options.keep_posterior_deviations:
            solution = replace(solution, posterior_deviations=None)
        if not (options.use_warm_start or self.method.requires_warm_start):
            solution = replace(solution, warm_start_state=())
        return solution

    def _detect_contact(self, analysis: FrameAnalysis) -> Tensor | float:
        """A linear method measures the noise for this only beside images, which cost far more."""
        if analysis.has_contact is not None:
            return analysis.has_contact
        if not self.renderer:
            return _CONTACT_UNMEASURED
        encoding = self.method.encoding
        return detect_contact(
            encoding.acquisition, estimate_noise(encoding, analysis.frame).evidence
        )


@dataclass
class FrameRunner:
    """Runs a `FrameComputation`, and carries the medium and the warm start from frame to frame.

    The host waits once for each real-time frame, at its end. A frame that raises changes no state.
    """

    computation: FrameComputation
    #: The next frame's medium. Replacing it needs no new model, beamformer or graph.
    medium: MediumState | None = field(init=False)
    warm_start_state: tuple[Tensor, ...] = field(init=False, default=())

    def __post_init__(self) -> None:
        encoding = self.computation.method.encoding
        self.model = self.computation.model
        self.medium = self.model.initial_medium
        self._device = encoding.kernels.device
        # Receivers with encodings of their own are factorised in each frame, which no graph can do.
        can_capture = self._device.type == "cuda" and not encoding.partial_aperture_decoder
        self.uses_graphs = self.computation.options.use_graphs and can_capture
        self._generators: list[torch.Generator] = []
        self._graphs: dict[tuple[int, int, bool], GraphedFunction[DeviceOutputs]] = {}

    def run_frame(self, frame: PendingFrame) -> FrameResult:
        """Return the result in `frame.step_count` steps, or in as many as the method chooses.

        A graph of the predicted number of steps serves wherever that gives the same result.
        """
        if (step_count := self.predict_step_count(frame)) is not None:
            checks_convergence = frame.step_count is None
            result = self.replay_frame(frame, step_count, checks_convergence)
            if result.solution.is_converged:
                return self._advance_state(result)
        return self._advance_state(self.launch_frame(frame))

    def predict_step_count(self, frame: PendingFrame) -> int | None:
        """Return the steps of the graph that would run `frame`; None if no graph can."""
        if not self.uses_graphs or frame.sample_count > _MAX_GRAPHED_SAMPLE_COUNT:
            return None
        if frame.get_precomputed_fit(self.model) is not None:
            return None
        return self.computation.method.predict_step_count(self.model, frame.step_count)

    def launch_frame(self, frame: PendingFrame, is_realtime: bool = False) -> FrameResult:
        """Return the result with no graph around the frame. It leaves the state alone."""
        request = replace(
            self.build_request(frame, frame.step_count),
            is_realtime=is_realtime,
            progress=frame.progress,
            fit=frame.get_precomputed_fit(self.model),
        )
        outputs = self.computation.compute_from_analysis(request, frame.analysis)
        return outputs.read_result(must_copy=False)

    def replay_frame(
        self, frame: PendingFrame, step_count: int, checks_convergence: bool = False
    ) -> FrameResult:
        """Return the result of a real-time solve, as one graph on a GPU. The state is unchanged."""
        request = self.build_request(frame, step_count, checks_convergence)
        compute = partial(self.computation.compute_from_values, request)
        state = *(self.medium or ()), *self.warm_start_state
        if not self.uses_graphs:
            return compute(frame.values.float().contiguous(), *state).read_result(must_copy=False)
        values, key = frame.values, (step_count, frame.sample_count, checks_convergence)
        if key in self._graphs:  # the graph's buffer converts the values
            return self._graphs[key](values, *state).read_result(must_copy=True)
        graph = GraphedFunction(compute, self._device, request.generators)
        outputs = graph(values.float().contiguous(), *state)
        self._graphs = dict([*self._graphs.items(), (key, graph)][-_MAX_GRAPH_COUNT:])
        return outputs.read_result(must_copy=True)

    def build_request(
        self, frame: PendingFrame, step_count: int | None, checks_convergence: bool = False
    ) -> SolveRequest:
        """Return a real-time request for `frame`, and seed the generators for it."""
        return SolveRequest(
            sample_count=frame.sample_count,
            generators=self._seed_generators(frame),
            step_count=step_count,
            medium=self.medium,
            warm_start_state=self.warm_start_state,
            is_realtime=True,
            checks_convergence=checks_convergence,
        )

    def _advance_state(self, result: FrameResult) -> FrameResult:
        self.medium = result.solution.medium
        self.warm_start_state = result.solution.warm_start_state
        return result

    def _seed_generators(self, frame: PendingFrame) -> Sequence[torch.Generator]:
        """Graphs draw from the generators that they were captured with, so these are reused."""
        seeds = self.computation.method.derive_seeds(frame.seed, frame.sample_count)
        missing_count = len(seeds) - len(self._generators)
        self._generators += [torch.Generator(self._device) for _ in range(missing_count)]
        return [
            generator.manual_seed(seed)
            for generator, seed in zip(self._generators, seeds, strict=False)
        ]
