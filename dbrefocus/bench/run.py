"""Selecting benchmark cases, running them, and writing the record and its plot."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from dbrefocus.bench import machine
from dbrefocus.bench.baseline import Baseline
from dbrefocus.bench.frames import BenchCase, FrameBench, Row
from dbrefocus.bench.kernel_speed import benchmark_kernels
from dbrefocus.bench.paper_network import benchmark_paper_network
from dbrefocus.bench.plot import save_plot
from dbrefocus.bench.scene import RECORDED_FAMILY, RecordedScene, Scene
from dbrefocus.engine.flow.options import SAMPLERS, FlowOptions
from dbrefocus.engine.linear.decoders import LINEAR_METHODS
from dbrefocus.engine.plan import WAVE_METHODS
from dbrefocus.engine.runtime.progress import ProgressCallback
from dbrefocus.errors import InputError
from dbrefocus.io.atomic import write_atomically
from dbrefocus.io.records import write_record
from dbrefocus.kernels import Kernels

PARTS = "frames", "steps", "kernels", "paper"
BENCH_METHODS = *WAVE_METHODS, *SAMPLERS, *LINEAR_METHODS
_TIMING_ATTEMPTS = 2
_STEP_COUNTS = [2**exponent for exponent in range(9)]
_DPS_STEP_COUNTS = [*_STEP_COUNTS, 1000]

#: One of `PARTS`, and a function that measures some of its rows.
type _Task = tuple[str, Callable[[], Iterable[Row]]]


def build_requested_cases(
    methods: Sequence[str],
    transmits: Sequence[tuple[int, str]],
    sample_counts: Sequence[int],
    networks: Sequence[str],
) -> list[BenchCase]:
    """Return the distinct cases among all combinations of the arguments.

    Args:
        methods: Names from `BENCH_METHODS`.
        transmits: Pairs of a transmit count and a family.
        sample_counts: Posterior sample counts. Linear methods draw none, samplers at least one.
        networks: The samplers' back ends, as `backend` for fp32, or `backend:precision`.
    """
    cases = []
    combinations = product(methods, transmits, sample_counts, networks)
    for method, (n_transmits, family), sample_count, network in combinations:
        if method not in BENCH_METHODS:
            raise InputError(f"unknown method '{method}': use one of {', '.join(BENCH_METHODS)}")
        backend, _, precision = network.partition(":")
        precision = precision or "fp32"
        FlowOptions(network=backend, precision=precision)  # validates both names
        case = BenchCase(method, n_transmits, family)
        if method in SAMPLERS:
            case = replace(case, samples=max(sample_count, 1), network=backend, precision=precision)
        elif method not in LINEAR_METHODS:
            case = replace(case, samples=sample_count)
        cases.append(case)
    return list(dict.fromkeys(cases))


def build_standard_cases(is_gpu: bool) -> list[BenchCase]:
    """Return the cases for the paper's probe. A GPU repeats some without graphs, for comparison."""
    tikhonov = BenchCase("tikhonov", 80, "focused", gamma=0.1)
    wave = BenchCase("wave", 4)
    flower = BenchCase("flower", 4, samples=1)
    cases = [
        tikhonov,
        replace(tikhonov, gamma=None),
        replace(tikhonov, family="hadamard"),
        replace(wave, steps=7),
        wave,
        replace(wave, samples=1, image=True),
        BenchCase("joined", 4),
        BenchCase("wave", 8, "focused"),
        BenchCase("wave", 16),
        flower,
    ]
    if is_gpu:
        cases += [BenchCase("wave", 32, "focused"), replace(flower, precision="fp16")]
        cases += [replace(case, graphs=False) for case in (tikhonov, wave, flower)]
    return cases


def build_default_cases(n_transmits: int, family: str) -> list[BenchCase]:
    """Return the cases for a recording, or for a probe other than the paper's."""
    wave = BenchCase("wave", n_transmits, family)
    return [BenchCase("tikhonov", n_transmits, family), wave, replace(wave, samples=1, image=True)]


def run_bench(
    output_path: Path,
    *,
    parts: Sequence[str],
    cases: Sequence[BenchCase] | None,
    scene: Scene,
    baseline: Baseline | None,
    max_frame_count: int,
    time_limit_s: float,
    kernels: Kernels,
    force: bool,
    progress: ProgressCallback,
) -> dict[str, Any]:
    """Run the benchmark, write its record and plot, and return the record.

    Args:
        output_path: The JSON record. The plot has the same name with the suffix `.png`.
        parts: The subset of `PARTS` to run.
        cases: The cases to time, or None for the scene's defaults.
        scene: The source of the frames.
        baseline: A saved run to compare the frames with.
        max_frame_count: The maximum number of timed frames for each case.
        time_limit_s: The limit on the total time of those frames.
        kernels: The kernels to run, which also determine the device.
        force: Whether to overwrite existing files.
        progress: Receives the fraction of tasks completed.
    """
    _validate_request(output_path, parts, scene)
    frame_cases, sweep_cases = _select_cases(cases, scene, is_gpu=kernels.device.type == "cuda")
    for case in frame_cases:
        scene.build_sequence(case.family, case.transmits)  # validates both before any timing
    if baseline and "frames" not in parts:
        raise InputError(f"--baseline compares frames: add that part to --parts {','.join(parts)}")

    with (
        write_atomically(output_path, force) as temporary_record_path,
        write_atomically(output_path.with_suffix(".png"), force) as temporary_plot_path,
    ):
        bench = FrameBench(scene, kernels, max_frame_count, time_limit_s)
        limits = machine.RooflineLimits.from_device(kernels.device)
        description = machine.describe_machine(kernels.device)

        tasks: list[_Task] = []
        for case in frame_cases:
            measure_case = partial(_measure_case, bench, case, baseline, limits, description)
            tasks.append(("frames", measure_case))
        for case in sweep_cases:
            step_counts = _DPS_STEP_COUNTS if case.method == "dps" else _STEP_COUNTS
            tasks.append(("steps", partial(bench.sweep_step_counts, case, step_counts)))
        tasks.append(("kernels", partial(benchmark_kernels, scene, kernels)))
        measure_network = partial(
            benchmark_paper_network, scene.probe.frame_shape, kernels.device, limits, time_limit_s
        )
        tasks.append(("paper", measure_network))
        tasks = [(part, measure_rows) for part, measure_rows in tasks if part in parts]

        record: dict[str, Any] = {
            "machine": description,
            "scene": scene.name,
            "frame_period_ms": 1e3 * scene.frame_period_s or None,
            "shape": scene.probe.frame_shape,
            "attainable": asdict(limits),
            **{part: [] for part in PARTS},
        }
        for completed_count, (part, measure_rows) in enumerate(tasks):
            progress(completed_count / len(tasks))
            record[part] += measure_rows()
        write_record(temporary_record_path, "bench", record)
        save_plot(temporary_plot_path, record)
    return record


def _validate_request(output_path: Path, parts: Sequence[str], scene: Scene) -> None:
    if unknown_parts := set(parts) - set(PARTS):
        raise InputError(f"unknown part '{unknown_parts.pop()}': use any of {', '.join(PARTS)}")
    if output_path.suffix != ".json":
        raise InputError(
            f"the output {output_path} must end in .json; the plot takes its name with .png"
        )
    if isinstance(scene, RecordedScene) and set(parts) != {"frames"}:
        raise InputError(
            f"a recording has no ground truth, so --parts must be frames, not {','.join(parts)}"
        )


def _select_cases(
    cases: Sequence[BenchCase] | None, scene: Scene, is_gpu: bool
) -> tuple[Sequence[BenchCase], list[BenchCase]]:
    """Return the cases of the `frames` part and those of the `steps` part."""
    if isinstance(scene, RecordedScene):
        cases = cases or build_default_cases(scene.acquisition.n_transmits, RECORDED_FAMILY)
    elif scene.name != "paper":
        cases = cases or build_default_cases(4, "random")
    if cases:
        return cases, [case for case in cases if case.method not in LINEAR_METHODS]
    sampler_cases = [BenchCase(sampler, 4, samples=1) for sampler in SAMPLERS]
    return build_standard_cases(is_gpu), [BenchCase("wave", 4), *sampler_cases]


def _measure_case(
    bench: FrameBench,
    case: BenchCase,
    baseline: Baseline | None,
    limits: machine.RooflineLimits,
    machine_description: dict[str, Any],
) -> Iterator[Row]:
    """Yield the row of `case`. A failed time comparison is retried, as load may be transient."""
    for _ in range(_TIMING_ATTEMPTS):
        row = bench.measure_frame(case)
        if not baseline:
            break
        row |= baseline.compare_case(row, limits.gflop_s["fp32"], machine_description)
        if row["status"] not in ("slower", "inconclusive") or not baseline.has_case(row):
            break
    yield row
