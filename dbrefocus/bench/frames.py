"""Benchmarks of whole frames: their latency, memory, throughput and recovery quality."""

import gc
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from scipy.stats import median_abs_deviation

from dbrefocus.bench import machine
from dbrefocus.bench.flop_counter import FlopCounter
from dbrefocus.bench.memory import track_peak_memory
from dbrefocus.bench.scene import Scene
from dbrefocus.bench.sketch import compute_sketch
from dbrefocus.engine.driver.frame_runner import FrameResult
from dbrefocus.engine.flow.options import SAMPLERS, FlowOptions
from dbrefocus.engine.plan import Plan
from dbrefocus.engine.runtime.stages import StageTimer, use_stage_timer
from dbrefocus.imaging.beamformer import Beamformer
from dbrefocus.imaging.bmode import DYNAMIC_RANGE_DB
from dbrefocus.imaging.levels import ReferenceLevelTracker
from dbrefocus.imaging.metrics import correlation, nmse_db
from dbrefocus.kernels import Kernels
from dbrefocus.realtime.display import ImageRenderer, log_compress_outputs
from dbrefocus.realtime.stream_processor import StreamOptions, StreamProcessor

#: The results of one case, under the keys of a benchmark report.
Row = dict[str, Any]
#: The fewest frames whose times have a median and a spread that one outlier does not determine.
MIN_TIMED_FRAMES = 3
#: The outputs of a frame that depend on the kernels, and are compared with a baseline's.
_SKETCHED_OUTPUTS = "mean", "variance", "image", "deviation"
_SWEEP_TIME_LIMIT_S = 0.3  # for the timed frames of one step count


def find_non_finite_outputs(row: Mapping[str, Any]) -> list[str]:
    """Return the names of the scores and outputs in `row` that hold NaN or infinity."""
    scores = {name: [row.get(name) or 0] for name in ("correlation", "nmse_db")}
    outputs = scores | row.get("sketches", {})
    return [name for name, values in outputs.items() if not all(map(math.isfinite, values))]


@dataclass(frozen=True)
class BenchCase:
    """One configuration to benchmark. Its field names are keys of a `Row`."""

    method: str  # a method, or a sampler of the flow method
    transmits: int  # the number in a frame
    family: str = "random"  # of the transmits
    samples: int = 0  # posterior samples
    steps: int | None = None  # None lets the method decide
    gamma: float | None = None  # as in `Plan`
    network: str = "torch"  # as in `FlowOptions`
    precision: str = "fp32"  # as in `FlowOptions`
    image: bool = False  # also form the images
    graphs: bool = True  # use CUDA graphs on a GPU


@dataclass(frozen=True)
class FrameBench:
    """Times frames from their input on the device to their results there, with no warm start."""

    scene: Scene
    kernels: Kernels
    max_frame_count: int  # timed frames for one case
    time_limit_s: float  # for the timed frames of one case

    def measure_frame(self, case: BenchCase) -> Row:
        """Return the row of `case`, with frames processed as a `Scanner` processes them."""
        device = self.kernels.device
        flop_counter = FlopCounter()
        gc.collect()
        self.scene.get_frame(case.family, case.transmits)  # cache it before memory is tracked
        with track_peak_memory(device) as get_peak_mb:
            plan, values = self._build_plan(case, flop_counter.instrument_kernels(self.kernels))
            renderer = None
            if case.image:
                renderer = ImageRenderer(Beamformer(plan.multistatic, device=plan.kernels))
            processor = StreamProcessor(plan, StreamOptions(case.samples), renderer)
            first_result = processor(values, 0)
            peak_mb = get_peak_mb()

        step_count = first_result.solution.step_count
        frame_times_s = self._time_stream(processor, values)
        row = self._build_timing_row(case, plan, step_count, frame_times_s)
        row["peak_mb"] = peak_mb
        if period_s := self.scene.frame_period_s:
            row["keeps_up"] = row["p99_ms"] <= 1e3 * period_s

        result = processor(values, 0) if device.type == "cuda" else first_result
        row |= self._compute_scores(result.solution.mean)
        row["sketches"] = _compute_sketches(result)

        stage_times_s = self._profile_frame(processor, values, step_count, flop_counter)
        median_s = statistics.median(frame_times_s)
        return row | {
            "stages_ms": {name: 1e3 * time_s for name, time_s in stage_times_s.items()},
            "gflop_s": flop_counter.flop_count / median_s / 1e9,
            "gb_s": flop_counter.byte_count / median_s / 1e9,
        }

    def sweep_step_counts(self, case: BenchCase, step_counts: Sequence[int]) -> Iterator[Row]:
        """Yield a row of `case` for each of the increasing `step_counts`.

        A frame that would exceed `time_limit_s` is not run. Its time is extrapolated from the last
        two measurements, and its row has no scores.
        """
        measurements: list[tuple[int, float]] = []  # the step count, and the median time in s
        plan, values = self._build_plan(replace(case, steps=1), self.kernels)
        plan(values, case.samples)  # warm-up
        for step_count in step_counts:
            if len(measurements) >= 2:
                expected_s = _extrapolate_frame_time_s(measurements, step_count)
                if expected_s > self.time_limit_s:
                    row = self._build_timing_row(case, plan, step_count, [expected_s])
                    yield row | {"extrapolated": True, "frames": 0, "p99_ms": None}
                    continue
            frame_times_s, mean = self._time_fixed_steps(plan, values, case.samples, step_count)
            measurements.append((step_count, statistics.median(frame_times_s)))
            row = self._build_timing_row(case, plan, step_count, frame_times_s)
            yield row | self._compute_scores(mean)

    def _time_stream(self, processor: StreamProcessor, values: torch.Tensor) -> list[float]:
        """Return the time of each frame in seconds, including log compression."""
        seeds = count()
        level_tracker = ReferenceLevelTracker()

        def process_frame() -> None:
            log_compress_outputs(processor(values, next(seeds)), level_tracker, DYNAMIC_RANGE_DB)

        return machine.measure_wall_times_s(
            process_frame,
            self.kernels.device,
            max_count=self.max_frame_count,
            time_limit_s=self.time_limit_s,
            min_count=MIN_TIMED_FRAMES,
        )

    def _profile_frame(
        self,
        processor: StreamProcessor,
        values: torch.Tensor,
        step_count: int,
        flop_counter: FlopCounter,
    ) -> Mapping[str, float]:
        """Return each stage's time in seconds, and leave one frame's work in `flop_counter`.

        The times and the work come from one more frame each, run without a graph.
        """
        runner = processor.latest_runner
        assert runner
        request = runner.build_request(processor.create_frame(values, 0), step_count)
        compute_frame = partial(
            runner.computation.compute_from_values, request, values, *(runner.medium or ())
        )
        stage_timer = StageTimer(partial(machine.synchronise_device, self.kernels.device))
        with use_stage_timer(stage_timer):
            compute_frame()
        flop_counter.flop_count = 0
        flop_counter.byte_count = 0
        with flop_counter:
            compute_frame()
        return stage_timer.stage_durations_s

    def _time_fixed_steps(
        self, plan: Plan, values: torch.Tensor, sample_count: int, step_count: int
    ) -> tuple[list[float], torch.Tensor]:
        """Return the time in seconds of each frame of `step_count` steps, and the last mean.

        On a GPU, a sampler replays the graph of one step, and `wave` that of a whole frame.
        """
        processor = StreamProcessor(plan, StreamOptions(sample_count))
        plan.iterations = step_count
        latest_mean: torch.Tensor | None = None

        def process_frame() -> None:
            nonlocal latest_mean
            if plan.flow:
                latest_mean = plan(values, sample_count).mean
            else:
                latest_mean = processor(values, 0).solution.mean

        if values.is_cuda and not plan.flow:
            process_frame()  # warm-up
        frame_times_s = machine.measure_wall_times_s(
            process_frame,
            values.device,
            max_count=self.max_frame_count,
            time_limit_s=min(self.time_limit_s, _SWEEP_TIME_LIMIT_S),
        )
        assert latest_mean is not None
        return frame_times_s, latest_mean

    def _build_plan(self, case: BenchCase, kernels: Kernels) -> tuple[Plan, torch.Tensor]:
        """Return the plan of `case`, and its frame on the device."""
        acquisition, frame = self.scene.get_frame(case.family, case.transmits)
        options: dict[str, Any]
        if case.method in SAMPLERS:
            flow_options = FlowOptions(
                sampler=case.method,
                steps=case.steps,
                network=case.network,
                precision=case.precision,
            )
            options = {"method": "flow", "flow": flow_options}
        else:
            options = {"method": case.method, "gamma": case.gamma, "iterations": case.steps}
        plan = Plan(acquisition, device=kernels, graphs=case.graphs, **options)
        return plan, acquisition.view_frame(frame).to(kernels.device)

    def _build_timing_row(
        self, case: BenchCase, plan: Plan, step_count: int, frame_times_s: list[float]
    ) -> Row:
        median_s = statistics.median(frame_times_s)
        return asdict(case) | {
            "backend": plan.backend,
            "graphs": case.graphs and self.kernels.device.type == "cuda",
            "steps": step_count,
            "fixed_steps": case.steps,
            "frames": len(frame_times_s),
            "median_ms": 1e3 * median_s,
            "spread_ms": 1e3 * float(median_abs_deviation(frame_times_s, scale="normal")),
            "p99_ms": 1e3 * float(np.percentile(frame_times_s, 99)),
            "frames_s": 1 / median_s,
            "extrapolated": False,
        }

    def _compute_scores(self, mean: torch.Tensor) -> Row:
        """Return the scores of `mean` against the scene's truth. Without one, they are None."""
        truth = self.scene.truth
        if truth is None:
            return {"correlation": None, "nmse_db": None}
        return {"correlation": correlation(mean, truth), "nmse_db": nmse_db(mean, truth)}


def _compute_sketches(result: FrameResult) -> dict[str, list[float]]:
    outputs = {"mean": result.solution.mean, **result.images}
    if result.solution.variance is not None:
        outputs["variance"] = result.solution.variance
    return {name: compute_sketch(outputs[name]) for name in _SKETCHED_OUTPUTS if name in outputs}


def _extrapolate_frame_time_s(measurements: Sequence[tuple[int, float]], step_count: int) -> float:
    """Return the time for `step_count`, linearly from the last two (step count, time) pairs."""
    previous_step_count, previous_s = measurements[-2]
    last_step_count, last_s = measurements[-1]
    increase_s = max(last_s - previous_s, 0)
    extra_step_count = step_count - last_step_count
    return last_s + extra_step_count * increase_s / (last_step_count - previous_step_count)
