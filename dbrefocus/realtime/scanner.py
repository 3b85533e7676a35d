"""The streaming API: build a plan once, then push frames and pull their outputs."""

import inspect
import math
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Self

import torch

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.plan import WAVE_METHODS, Plan
from dbrefocus.engine.preprocessing.layout import Layout
from dbrefocus.engine.runtime.torch_modes import use_default_torch_modes
from dbrefocus.errors import InputError
from dbrefocus.imaging.beamformer import Beamformer, ImageGrid
from dbrefocus.imaging.bmode import DYNAMIC_RANGE_DB
from dbrefocus.imaging.levels import ReferenceLevelTracker
from dbrefocus.realtime.display import ImageRenderer, log_compress_outputs
from dbrefocus.realtime.output import Output
from dbrefocus.realtime.preprocessor import FramePreprocessor
from dbrefocus.realtime.queue import DROP_POLICIES, DroppingQueue
from dbrefocus.realtime.stream_processor import StreamOptions, StreamProcessor
from dbrefocus.realtime.upload import Upload, Uploader

MAX_STREAM_STEPS = 256  # one CUDA graph holds all of a frame's steps
_MAX_CACHED_SEQUENCE_COUNT = 8
_MAX_QUEUE_SIZE = 1024


@dataclass(frozen=True, eq=False)
class _Sequence:
    """The two stages that process the frames of one transmit sequence."""

    preprocessor: FramePreprocessor
    processor: StreamProcessor


@dataclass(frozen=True)
class _Job:
    """A submitted frame, with the sequence and the CUDA stream that were current at the time."""

    index: int
    submission_time_s: float  # from `time.perf_counter`
    sequence: _Sequence
    part: int
    stream: torch.cuda.Stream | None
    frame: Upload | InputError  # the error, if the frame was rejected on submission


class Scanner:
    """Recovers a stream of frames, and forms their B-mode images.

    `push` queues a frame for a worker thread and never waits for its result. `pull` and `ready`
    return the outputs. `process` recovers a frame in the calling thread instead. The first frame
    with echoes compiles and calibrates, which takes seconds: pass it to `process` before
    streaming. Use the scanner as a context manager, or call `close`.

    A frame is (transmit, sample, receiver) of any numeric type, from NumPy, CuPy, torch or DLPack.
    IQ data are complex, or have I and Q along a fourth axis. A bad frame gives an `Output` with an
    `error`, and does not affect later frames. Any other exception in the worker stops the scanner,
    and `push` and `pull` raise it.

    Only `range_db` and `white` can be assigned after construction.

    Args:
        plan: The acquisition, method and device. The scanner takes ownership of it.
        samples: Posterior samples for each frame, each about as costly as the mean. The default is
            1 for `wave` and `joined`, and otherwise the plan's. `flow` needs 2 for a variance.
        budget_ms: The time that a frame may take, in milliseconds, excluding time in the queue.
            Frames take as many steps as fit in 90% of it, but at least the method's minimum, so
            it can be exceeded. With None, they take as many as the first frame needed to converge.
        warm_start: With `budget_ms` or the plan's `iterations`, start `wave` from the previous
            reflectivity wherever the two frames agree. This helps B-mode, but a Doppler filter
            mistakes its convergence for flow. The `flow` method uses `FlowOptions.warm_start`.
        recalibrate: Calibrate again, in the background, when the fit of the frames changes.
        image: True for images on the default grid, an `ImageGrid`, or False for no images.
        multistatic: If False, outputs have images but no `mean` or `variance`. With an `ImageGrid`,
            only the samples that hold the echoes of its pixels are then recovered.
        range_db: The dynamic range of the images, from 1 to 200 dB.
        white: The magnitude of `Output.image` that is shown as 0 dB. None tracks the images.
        layout: The location of frames in a raw (row, channel) buffer. With it, `push` and `process`
            take such buffers.
        time_gain: The hardware's gain as (sample,) linear factors. It is divided out before the
            recovery, and applied again to the images, but not to `mean` or `variance`.
        queue_size: The maximum number of waiting frames, and of waiting outputs, from 1 to 1024.
        drop: The entry that a full queue discards: "oldest" or "newest".
        stream: The CUDA stream to work on: a torch or CuPy stream, or a raw handle. The default is
            the stream that is current when each frame is submitted.
        seed: The frame with index n draws its posterior samples with `seed` + n.

    Raises:
        InputError: An option is invalid, or the plan has more than `MAX_STREAM_STEPS` steps.
    """

    @use_default_torch_modes()
    def __init__(
        self,
        plan: Plan,
        *,
        samples: int | None = None,
        budget_ms: float | None = None,
        warm_start: bool = False,
        recalibrate: bool = True,
        image: bool | ImageGrid = True,
        multistatic: bool = True,
        range_db: float = DYNAMIC_RANGE_DB,
        white: float | None = None,
        layout: Layout | None = None,
        time_gain: Any = None,
        queue_size: int = 2,
        drop: str = "oldest",
        stream: Any = None,
        seed: int = 0,
    ) -> None:
        _check_scheduling_options(drop, queue_size, budget_ms)
        self.range_db = range_db
        _check_plan(plan, stream)
        _check_output_options(image, multistatic)
        if samples is None:
            samples = 1 if plan.method in WAVE_METHODS else plan.default_sample_count

        self._options = StreamOptions(
            sample_count=samples,
            budget_s=None if budget_ms is None else budget_ms / 1e3,
            warm_start=warm_start,
            recalibrate=recalibrate,
            multistatic=multistatic,
        )
        self._image = image
        self._level_tracker = ReferenceLevelTracker(white)
        preprocessor = self._create_preprocessor(plan, plan.acquisition, layout, time_gain)
        if not preprocessor.acquisition.is_equal_to(plan.acquisition):
            plan = plan.with_sequence(preprocessor.acquisition)
        processor = StreamProcessor(plan, self._options, self._create_renderer(plan, preprocessor))
        #: The cached sequences, least recently used first. The last is the current one.
        self._sequences = [_Sequence(preprocessor, processor)]

        self._uploader = Uploader(plan.kernels.device, stream)
        self._seed = seed
        self._frame_indices = count()
        self._jobs: DroppingQueue[_Job] = DroppingQueue(queue_size, drop)
        self._outputs: DroppingQueue[Output] = DroppingQueue(queue_size, drop)
        self._processing_lock = threading.Lock()
        self._submission_lock = threading.Lock()
        self._worker: threading.Thread | None = None
        self._worker_error: BaseException | None = None
        self._is_closed = False
        # Stop the worker if the scanner is garbage-collected without `close`.
        weakref.finalize(self, self._jobs.close)

    @property
    def plan(self) -> Plan:
        """The plan of the current sequence."""
        return self._sequences[-1].processor.plan

    @property
    def grid(self) -> ImageGrid | None:
        """The grid of the current sequence's (row, column) images; None with `image=False`."""
        renderer = self._sequences[-1].processor.renderer
        return renderer.beamformer.grid if renderer else None

    @property
    def white(self) -> float | None:
        """The magnitude shown as 0 dB, or None to track the images. Settable while frames run."""
        return self._level_tracker.fixed_level

    @white.setter
    def white(self, white: float | None) -> None:
        self._level_tracker.fixed_level = white

    @property
    def range_db(self) -> float:
        """The dynamic range of the images, from 1 to 200 dB. Settable while frames run."""
        return self._range_db

    @range_db.setter
    def range_db(self, range_db: float) -> None:
        if not 1 <= range_db <= 200:
            raise InputError(
                f"the dynamic range must be from 1 to 200 dB, got range_db={range_db:g}"
            )
        self._range_db = range_db

    def __setattr__(self, name: str, value: object) -> None:
        """Reject an option that is assigned after construction and would have no effect."""
        if name in _FIXED_OPTIONS:
            raise AttributeError(f"{name} is fixed when a Scanner is created: pass it to Scanner()")
        super().__setattr__(name, value)

    @property
    def dropped(self) -> int:
        """The number of frames and outputs that full queues have discarded so far."""
        return self._jobs.dropped_count + self._outputs.dropped_count

    def process(self, frame: Any, part: int = 0) -> Output:
        """Recover one frame in the calling thread, and return its output.

        Args:
            frame: (transmit, sample, receiver), or a raw buffer if the sequence has a `layout`.
                One that is already on the plan's device is read in place.
            part: The index of the frame in a raw buffer, below `Layout.n_parts`.
        """
        return self._run_job(self._create_job(frame, part, must_copy=False))

    def push(self, frame: Any, part: int = 0) -> int:
        """Queue a copy of one frame for the worker thread, and return its `Output.index`.

        Args:
            frame: (transmit, sample, receiver), or a raw buffer if the sequence has a `layout`.
                Its memory may be reused as soon as this returns.
            part: The index of the frame in a raw buffer, below `Layout.n_parts`.
        """
        with self._submission_lock:  # `close` takes effect either before or after this block
            job = self._create_job(frame, part, must_copy=True)
            if not self._worker:
                self._worker = threading.Thread(
                    target=_run_jobs,
                    args=(weakref.ref(self), self._jobs),
                    name="dbrefocus",
                    daemon=True,
                )
                self._worker.start()
            self._jobs.put(job)
        return job.index

    def pull(self, timeout_s: float | None = None) -> Output | None:
        """Return the oldest output, waiting up to `timeout_s` seconds, or without limit if None.

        Return None after the timeout, or once the scanner is closed and no output is left. The
        output's tensors are on the plan's device, and no later frame overwrites them.
        """
        output = self._outputs.get(timeout_s)
        if output is None and self._worker_error:
            raise self._worker_error
        return output

    def ready(self) -> Iterator[Output]:
        """Return an iterator over the waiting outputs, oldest first. It never blocks."""
        return iter(lambda: self.pull(0), None)

    def set_sequence(
        self, acquisition: Acquisition, layout: Layout | None = None, time_gain: Any = None
    ) -> None:
        """Change the transmit sequence for later frames. Queued frames keep their sequence.

        The last eight sequences are cached. A new one keeps the calibration if its geometry and
        sampling are those of the current one.

        Args:
            acquisition: The description of the frames that are submitted from now on.
            layout: Their raw buffer's layout. None keeps the current one.
            time_gain: Their gain as (sample,) linear factors. None keeps the current one.
        """
        sequence = self._get_or_create_sequence(acquisition, layout, time_gain, is_prepared=False)
        other_sequences = [cached for cached in self._sequences if cached is not sequence]
        self._sequences = [*other_sequences, sequence][-_MAX_CACHED_SEQUENCE_COUNT:]

    def prepare(
        self, acquisition: Acquisition, layout: Layout | None = None, time_gain: Any = None
    ) -> bool:
        """Build a sequence's tables in the background, without changing to it.

        Return True once `set_sequence` with the same arguments would not stall the stream. Call
        this again to poll. `set_sequence` documents the arguments.
        """
        sequence = self._get_or_create_sequence(acquisition, layout, time_gain, is_prepared=True)
        *inactive_sequences, current_sequence = self._sequences
        if sequence not in self._sequences:
            sequences = [*inactive_sequences, sequence, current_sequence]
            self._sequences = sequences[-_MAX_CACHED_SEQUENCE_COUNT:]
        task = sequence.processor.background_task
        return not task or task.wait(0) or bool(sequence.processor.latest_runner)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Wait for the current sequence's background work: its tables, or a calibration.

        Return False if it is still running after `timeout_s` seconds. None waits without limit.
        """
        task = self._sequences[-1].processor.background_task
        return not task or task.wait(timeout_s)

    def close(self) -> None:
        """Finish the queued frames, and cancel background work. Outputs can still be pulled.

        Afterwards, `push`, `process`, `set_sequence` and `prepare` raise `InputError`.
        """
        with self._submission_lock:
            self._is_closed = True
            self._jobs.close()
        if self._worker:
            self._worker.join()
        self._outputs.close()
        for sequence in self._sequences:
            if task := sequence.processor.background_task:
                task.cancel()
                task.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise InputError("the scanner is closed")

    @use_default_torch_modes()
    def _get_or_create_sequence(
        self, acquisition: Acquisition, layout: Layout | None, time_gain: Any, is_prepared: bool
    ) -> _Sequence:
        """Return an equal cached sequence, or a new one with the current one's compatible state."""
        self._check_open()
        current = self._sequences[-1]
        layout = layout or current.preprocessor.layout
        if time_gain is None:
            time_gain = current.preprocessor.time_gain
        preprocessor = self._create_preprocessor(self.plan, acquisition, layout, time_gain)
        for cached in self._sequences:
            if cached.preprocessor.is_equal_to(preprocessor):
                return cached

        plan = self.plan.with_sequence(preprocessor.acquisition, carry_model=False)
        renderer = current.processor.renderer
        state = current.processor.stream_state
        is_compatible = self.plan.acquisition.has_same_geometry_and_sampling(
            preprocessor.acquisition
        )
        if not is_compatible:
            state = replace(state, model=None)
        if not (is_compatible and preprocessor.has_same_time_gain(current.preprocessor)):
            renderer = self._create_renderer(plan, preprocessor)
            state = replace(state, renderer=None)
        processor = StreamProcessor(plan, self._options, renderer, state, is_prepared)
        return _Sequence(preprocessor, processor)

    def _create_preprocessor(
        self, plan: Plan, acquisition: Acquisition, layout: Layout | None, time_gain: Any
    ) -> FramePreprocessor:
        region = None
        if isinstance(self._image, ImageGrid) and not self._options.multistatic:
            region = self._image
        return FramePreprocessor(
            acquisition,
            layout=layout,
            time_gain=time_gain,
            region=region,
            device=plan.kernels.device,
            graphs=plan.graphs,
        )

    def _create_renderer(self, plan: Plan, preprocessor: FramePreprocessor) -> ImageRenderer | None:
        if not self._image:
            return None
        grid = self._image if isinstance(self._image, ImageGrid) else None
        beamformer = Beamformer(plan.multistatic, grid, device=plan.kernels)
        return ImageRenderer(beamformer, preprocessor.image_gain)

    @use_default_torch_modes()
    def _create_job(self, frame: Any, part: int, must_copy: bool) -> _Job:
        """Validate `frame` and start its upload. A rejected frame still gets a job and an index."""
        if self._worker_error:
            raise self._worker_error
        self._check_open()
        submission_time_s = time.perf_counter()
        sequence = self._sequences[-1]
        stream = self._uploader.get_caller_stream()
        upload: Upload | InputError
        with torch.cuda.stream(stream):
            try:
                values = sequence.preprocessor.view_input(frame, part)
                upload = self._uploader(values, isinstance(frame, torch.Tensor), must_copy)
            except InputError as error:
                upload = error
        return _Job(next(self._frame_indices), submission_time_s, sequence, part, stream, upload)

    @use_default_torch_modes()
    def _run_job(self, job: _Job) -> Output:
        """Return the job's output. An `InputError` becomes its `error`."""
        try:
            fields = self._compute_output_fields(job)
        except InputError as error:
            fields = {"error": str(error)}
        return Output(
            index=job.index,
            backend=job.sequence.processor.plan.backend,
            latency_s=time.perf_counter() - job.submission_time_s,
            **fields,
        )

    def _compute_output_fields(self, job: _Job) -> dict[str, Any]:
        if isinstance(job.frame, InputError):
            raise job.frame
        with self._processing_lock, torch.cuda.stream(job.stream):
            values = job.sequence.preprocessor(job.frame.get_values_on_current_stream(), job.part)
            result = job.sequence.processor(values, self._seed + job.index)
            image_fields = log_compress_outputs(result, self._level_tracker, self._range_db)
            if job.stream and "white" in image_fields:
                job.stream.synchronize()
        fields: dict[str, Any] = {
            "is_stale": result.is_stale,
            "is_pulse_stale": result.is_pulse_stale,
            "has_contact": result.has_contact,
            "steps": result.solution.step_count,
            **result.solution.get_common_fields(),
            **image_fields,
        }
        if not self._options.multistatic:
            fields["mean"] = None
        return fields

    def _run_queued_job(self, job: _Job) -> bool:
        """Put the job's output in the queue. Return False if the scanner has failed."""
        try:
            self._outputs.put(self._run_job(job))
        except BaseException as error:  # not caused by the frame, so `push` and `pull` raise it
            self._worker_error = error
            self._outputs.close()
        return self._worker_error is None


def _run_jobs(scanner_reference: weakref.ref[Scanner], jobs: DroppingQueue[_Job]) -> None:
    """Run the worker thread. While it waits, it keeps neither the scanner nor a frame alive."""

    def run_next_job() -> bool:
        job = jobs.get()
        scanner = scanner_reference()
        return bool(job and scanner and scanner._run_queued_job(job))

    while run_next_job():
        pass


def _check_scheduling_options(drop: str, queue_size: int, budget_ms: float | None) -> None:
    if drop not in DROP_POLICIES:
        raise InputError(f"unknown drop policy '{drop}': use {' or '.join(DROP_POLICIES)}")
    if not 1 <= queue_size <= _MAX_QUEUE_SIZE:
        raise InputError(
            f"the queue size must be from 1 to {_MAX_QUEUE_SIZE}, got queue_size={queue_size}"
        )
    if budget_ms is not None and not 0 < budget_ms < math.inf:
        raise InputError(
            f"the latency budget must be positive and finite, got budget_ms={budget_ms:g}"
        )


def _check_plan(plan: Plan, stream: Any) -> None:
    step_count = plan.flow.steps if plan.flow else (plan.iterations or 0)
    if step_count > MAX_STREAM_STEPS:
        raise InputError(
            f"a scanner takes at most {MAX_STREAM_STEPS} steps, but the plan has {step_count}"
        )
    device = plan.kernels.device
    if stream is not None and device.type != "cuda":
        raise InputError(
            f"a stream applies to a plan on a CUDA device only, but the plan's device is '{device}'"
        )


def _check_output_options(image: bool | ImageGrid, multistatic: bool) -> None:
    if not isinstance(image, bool | ImageGrid):
        raise InputError(f"image must be True, False or an ImageGrid, not {type(image).__name__}")
    if not (image or multistatic):
        raise InputError("with image=False and multistatic=False, there is nothing to return")


_FIXED_OPTIONS = frozenset(inspect.signature(Scanner).parameters) - {"white", "range_db"}
