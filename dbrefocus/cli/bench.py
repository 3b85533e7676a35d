"""`dbrefocus bench`: measure the time and quality of frames, samplers and kernels."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from dbrefocus.bench.baseline import PASSING_STATUSES, Baseline
from dbrefocus.bench.frames import BenchCase, find_non_finite_outputs
from dbrefocus.bench.labels import format_case_label
from dbrefocus.bench.run import PARTS, build_requested_cases, run_bench
from dbrefocus.bench.scene import PRESETS, RECORDED_FAMILY, RecordedScene, Scene, SimulatedScene
from dbrefocus.cli.custom_kernels import CustomKernels, load_kernels
from dbrefocus.cli.escaping import escape_text
from dbrefocus.cli.options import Device, Force, Output, Track, parse_integer_list
from dbrefocus.cli.terminal import Columns, Row, show_progress, show_table
from dbrefocus.errors import InputError
from dbrefocus.io.atomic import check_output
from dbrefocus.io.records import read_record

_CASE_COLUMNS: Columns = {"case": format_case_label, "steps": "steps"}


def _make_case_option(help_text: str, default_text: str) -> Any:
    return typer.Option(
        help=help_text, show_default=default_text, rich_help_panel="Instead of the standard cases"
    )


def bench(
    source: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="A recording to time instead of a simulation."),
    ] = None,
    output: Output = Path("bench.json"),
    track: Track = None,
    preset: Annotated[
        str | None, typer.Option(help=f"One of {', '.join(PRESETS)}.", show_default="paper")
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(help="Fail if any case is slower or less accurate than in this saved run."),
    ] = None,
    parts: Annotated[
        str | None,
        typer.Option(
            help=f"A list from {', '.join(PARTS)}.",
            show_default="all; frames with FILE, --baseline or another preset",
        ),
    ] = None,
    methods: Annotated[
        str | None, _make_case_option("Methods to time; name flow by flower or dps.", "wave")
    ] = None,
    transmits: Annotated[
        str | None, _make_case_option("Counts and families, such as 4,80:focused.", "4:random")
    ] = None,
    samples: Annotated[
        str | None, _make_case_option("Posterior sample counts, such as 0,2.", "0")
    ] = None,
    networks: Annotated[
        str | None, _make_case_option("Network back ends, such as torch,tensorrt:fp16.", "torch")
    ] = None,
    depth: Annotated[
        int | None,
        typer.Option(min=16, max=4096, help="Samples per trace.", show_default="the preset's"),
    ] = None,
    frames: Annotated[int, typer.Option(min=1, help="Maximum frames to time per case.")] = 200,
    limit: Annotated[
        float, typer.Option(min=0, help="Seconds per case; later steps are extrapolated.")
    ] = 15,
    show: Annotated[
        Path | None, typer.Option(help="Print this saved result, and run nothing.")
    ] = None,
    device: Device = "cpu",
    kernels: CustomKernels = None,
    force: Force = False,
) -> None:
    if show:
        _show_saved_record(show)
        return
    scene = _build_scene(source, track, preset, depth)
    if not parts:
        parts = "frames" if baseline or source or scene.name != "paper" else ",".join(PARTS)
    baseline_run = Baseline(baseline, scene.name, scene.probe.frame_shape) if baseline else None
    for input_path in filter(None, (source, baseline)):
        check_output(output, force, input_path)
    cases = _parse_cases(scene, methods, transmits, samples, networks)
    with show_progress("Timing") as progress:
        record = run_bench(
            output,
            parts=parts.split(","),
            cases=cases,
            scene=scene,
            baseline=baseline_run,
            max_frame_count=frames,
            time_limit_s=limit,
            kernels=load_kernels(device, kernels),
            force=force,
            progress=progress,
        )
    show_bench_record(record)
    print(f"Wrote {output} and {output.with_suffix('.png')}")
    if baseline_run and not any(map(baseline_run.has_case, record["frames"])):
        raise InputError(f"{baseline} holds none of the cases that ran")
    if failures := _list_failures(record, baseline):
        sys.exit("error: " + escape_text("; ".join(failures)))


def _build_scene(
    source_path: Path | None, track: str | None, preset: str | None, sample_count: int | None
) -> Scene:
    has_inapplicable_option = (preset or sample_count) if source_path else track
    if has_inapplicable_option:
        raise InputError("--preset and --depth apply to a simulation, and --track to a file")
    if source_path:
        return RecordedScene(source_path, track)
    return SimulatedScene(sample_count, preset or "paper")


def _parse_cases(
    scene: Scene,
    methods: str | None,
    transmits: str | None,
    samples: str | None,
    networks: str | None,
) -> list[BenchCase] | None:
    """Return the cases that the options request, or None to run the standard cases."""
    if not (methods or transmits or samples or networks):
        return None
    default_count = 4
    default_family = "random"
    if isinstance(scene, RecordedScene):
        default_count = scene.acquisition.n_transmits
        default_family = RECORDED_FAMILY
    sequences = []
    for item in (transmits or str(default_count)).split(","):
        count_text, _, family = item.partition(":")
        transmit_count = parse_integer_list("--transmits", count_text)[0]
        sequences.append((transmit_count, family or default_family))
    return build_requested_cases(
        (methods or "wave").split(","),
        sequences,
        parse_integer_list("--samples", samples or "0"),
        (networks or "torch").split(","),
    )


def _list_failures(record: Row, baseline_path: Path | None) -> list[str]:
    """Return a message for each case that has non-finite outputs or fails against the baseline."""
    failures = []
    for row in (*record["frames"], *record["steps"]):
        if output_names := find_non_finite_outputs(row):
            failures.append(f"{format_case_label(row)} is not finite in {', '.join(output_names)}")
        elif "status" in row and row["status"] not in PASSING_STATUSES:
            status = row["status"]
            relation = "than in" if status in ("slower", "worse") else "against"
            failures.append(
                f"{format_case_label(row)}: {status} {relation} {baseline_path} ({row['cause']})"
            )
    return list(dict.fromkeys(failures))


def _show_saved_record(path: Path) -> None:
    record = read_record(path, "bench")
    try:
        show_bench_record(record)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path}: its results are incomplete or invalid: {error}") from error


def show_bench_record(record: Row) -> None:
    """Print the machine description and every non-empty table of a `run_bench` record."""
    _show_machine(record)
    _show_frame_times(record)
    _show_frame_rate_check(record)
    _show_baseline_comparison(record)
    _show_stage_times(record)
    _show_step_times(record)
    _show_kernel_times(record)
    _show_paper_network_times(record)


def _show_machine(record: Row) -> None:
    machine = record["machine"]
    limits = record["attainable"]
    compute_rates = ", ".join(
        f"{rate:,.0f} GFLOP/s in {precision}" for precision, rate in limits["gflop_s"].items()
    )
    shape = " x ".join(map(str, record["shape"]))
    provenance = [machine.get(key) for key in ("dbrefocus", "commit", "date")]
    print(escape_text(f"{machine['device']}, {machine['threads']} threads, {shape}"))
    print(escape_text(f"dbrefocus {', '.join(filter(None, provenance))}"))
    print(escape_text(f"Attainable: {compute_rates}, {limits['gb_s']:,.0f} GB/s"))


def _make_throughput_columns(record: Row) -> Columns:
    """Return columns of the achieved rates, each with its fraction of the attainable rate."""
    limits = record["attainable"]

    def format_rate(rate: float, attainable_rate: float) -> str:
        return f"{rate:,.0f} ({rate / attainable_rate:.0%})"

    return {
        "GFLOP/s": lambda row: format_rate(row["gflop_s"], limits["gflop_s"]["fp32"]),
        "GB/s": lambda row: format_rate(row["gb_s"], limits["gb_s"]),
    }


def _show_frame_times(record: Row) -> None:
    columns: Columns = {
        **_CASE_COLUMNS,
        "back end": "backend",
        "frames": "frames",
        "median ms": "median_ms",
        "p99 ms": "p99_ms",
        "frames/s": "frames_s",
        "correlation": "correlation",
        "peak MB": "peak_mb",
        **_make_throughput_columns(record),
    }
    show_table("Frames", record["frames"], columns)


def _show_frame_rate_check(record: Row) -> None:
    rows = record["frames"]
    if period_ms := record.get("frame_period_ms"):
        columns: Columns = {
            **_CASE_COLUMNS,
            "p99 over the period": lambda row: row["p99_ms"] / period_ms,
            "its rate is": lambda row: "met" if row["keeps_up"] else "not met",
        }
        show_table(f"The recording's {1e3 / period_ms:.4g} frames a second", rows, columns)
    elif rows and rows[0]["correlation"] is None:  # only a recording has no ground truth
        print("The recording does not give its frame rate, so there is none to meet")


def _show_baseline_comparison(record: Row) -> None:
    columns: Columns = {
        **_CASE_COLUMNS,
        "baseline ms": "baseline_ms",
        "median ms": "median_ms",
        "ratio": "ratio",
        "at least": "ratio_low",
        "at most": "ratio_high",
        "baseline correlation": "baseline_correlation",
        "correlation": "correlation",
        "status": "status",
    }
    compared_rows = [row for row in record["frames"] if "status" in row]
    show_table("Against the baseline", compared_rows, columns)


def _show_stage_times(record: Row) -> None:
    def make_stage_getter(stage: str) -> Callable[[Row], object]:
        return lambda row: row["stages_ms"].get(stage)

    rows = record["frames"]
    columns = {stage: make_stage_getter(stage) for row in rows for stage in row["stages_ms"]}
    title = "Stages, in ms, with no graph and a wait between them"
    show_table(title, rows, {**_CASE_COLUMNS, **columns})


def _show_step_times(record: Row) -> None:
    columns: Columns = {
        **_CASE_COLUMNS,
        "median ms": "median_ms",
        "correlation": "correlation",
        "NMSE dB": "nmse_db",
        "time is": lambda row: _format_timing_kind(row["extrapolated"]),
    }
    show_table("Steps", record["steps"], columns)


def _show_kernel_times(record: Row) -> None:
    columns: Columns = {
        "kernel": "kernel",
        "size": "size",
        "ms": "ms",
        **_make_throughput_columns(record),
        "peer": "peer",
        "its ms": "peer_ms",
        "ratio": "ratio",
    }
    show_table("Kernels", record["kernels"], columns)


def _show_paper_network_times(record: Row) -> None:
    columns: Columns = {
        "sampler": "sampler",
        "precision": "precision",
        "ms a step": "step_ms",
        "which is": lambda row: _format_timing_kind(row["step_extrapolated"]),
        "GFLOP/s": "gflop_s",
        "steps": "evaluations",
        "s a frame, extrapolated": "extrapolated_frame_s",
    }
    show_table("The paper's network", record["paper"], columns)


def _format_timing_kind(is_extrapolated: bool) -> str:
    return "extrapolated" if is_extrapolated else "measured"
