"""`dbrefocus recover`: convert a recording into a multistatic file, frame by frame."""

import hashlib
from dataclasses import astuple, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from dbrefocus import __version__
from dbrefocus.cli.frame_recovery import format_frame_errors, recover_frames
from dbrefocus.cli.options import (
    Device,
    Force,
    Output,
    Seed,
    Source,
    Track,
    Weights,
    parse_integer_list,
)
from dbrefocus.cli.processes import join_process_group
from dbrefocus.cli.terminal import show_progress
from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.flow.options import FlowOptions
from dbrefocus.engine.plan import METHODS, WAVE_METHODS, Plan
from dbrefocus.errors import InputError
from dbrefocus.io.atomic import check_output
from dbrefocus.io.conversion import CONVERTERS_BY_SUFFIX
from dbrefocus.io.formats import open_recording
from dbrefocus.io.recording import Recording
from dbrefocus.network.backends import NETWORK_BACKENDS

DEFAULT_SAMPLE_COUNT = 2
_OUTPUT_SUFFIXES = (".hdf5", ".h5", ".hdf", *CONVERTERS_BY_SUFFIX)
_LOW_TRUST_THRESHOLD = 0.9


def _make_flow_option(help_text: str, default_text: str) -> Any:
    return typer.Option(
        help=help_text, show_default=default_text, rich_help_panel="With --method flow"
    )


def recover(
    source: Source,
    output: Output,
    method: Annotated[str, typer.Option(help=f"One of {', '.join(METHODS)}.")] = "wave",
    track: Track = None,
    frames: Annotated[str | None, typer.Option(help="Frame indices, such as 0,5,10-19.")] = None,
    transmits: Annotated[str | None, typer.Option(help="Transmit indices, such as 0,3,6.")] = None,
    samples: Annotated[
        int | None,
        typer.Option(
            help="Posterior samples for the variance; 0 stores no variance.",
            show_default=f"{DEFAULT_SAMPLE_COUNT}, or 8 for dps",
        ),
    ] = None,
    gamma: Annotated[float | None, typer.Option(help="A fixed γ for tikhonov or tsvd.")] = None,
    iterations: Annotated[
        int | None, typer.Option(help="A fixed iteration count for wave.")
    ] = None,
    calibrate: Annotated[bool, typer.Option(help="Calibrate the medium and the elements.")] = True,
    calibration: Annotated[
        Path | None,
        typer.Option(help="Use the calibration of this result file, and estimate none."),
    ] = None,
    weights: Weights = None,
    sampler: Annotated[
        str | None, _make_flow_option("flower, or dps for the paper's Algorithm 1.", "flower")
    ] = None,
    steps: Annotated[
        int | None, _make_flow_option("Network evaluations for each sample.", "16, or 1000 for dps")
    ] = None,
    warm_start: Annotated[
        str | None, _make_flow_option("linear, wave or previous.", "none")
    ] = None,
    zeta: Annotated[
        float | None, _make_flow_option("The data term's weight in dps.", "0.35")
    ] = None,
    memory: Annotated[
        float | None, _make_flow_option("Memory in GiB for batched samples.", "2")
    ] = None,
    network: Annotated[
        str | None, _make_flow_option(f"One of {', '.join(NETWORK_BACKENDS)}.", "torch")
    ] = None,
    precision: Annotated[
        str | None, _make_flow_option("Network precision: fp32, fp16 or bf16.", "fp32")
    ] = None,
    seed: Seed = 0,
    device: Device = "cpu",
    force: Force = False,
) -> None:
    """The output is a zea file, unless it ends in .mat or .uff. Run it again to resume.
    Run it under torchrun to distribute the frames over processes."""
    transmit_indices = None if transmits is None else parse_integer_list("--transmits", transmits)
    frame_indices = None if frames is None else sorted(set(parse_integer_list("--frames", frames)))
    flow_options = _build_flow_options(
        sampler=sampler,
        steps=steps,
        warm_start=warm_start,
        zeta=zeta,
        memory_gib=memory,
        network=network,
        precision=precision,
    )
    with (
        show_progress("Recovering") as progress,
        open_recording(source, transmit_indices, track) as recording,
        join_process_group(device, exchanges_tensors=False) as process_group,
    ):
        input_calibration = None
        if calibration:
            input_calibration = _read_calibration(calibration, recording.acquisition)
        check_output(output, force, source, _OUTPUT_SUFFIXES)
        for frame_index in frame_indices or ():
            recording.check_frame_index(frame_index)
        if process_group.world_size > 1 and flow_options and flow_options.warm_start == "previous":
            raise InputError("--warm-start previous needs the frames in order: use one process")
        first_index = recording.find_first_nonzero_frame(frame_indices)
        if first_index is not None:
            # Reading a frame rejects data that contradict the metadata, before any file is written.
            recording.frame(first_index)
        plan = Plan(
            recording.acquisition,
            method=method,
            device=process_group.device,
            gamma=gamma,
            iterations=iterations,
            calibrate=calibrate,
            calibration=input_calibration,
            weights=weights,
            flow=flow_options,
            independent_frames=True,  # so that resumed and distributed runs give the same result
        )
        plan.recalibration_policy.is_consistency_checked = recording.is_consistency_checked
        if samples is None:
            samples = DEFAULT_SAMPLE_COUNT if method in WAVE_METHODS else plan.default_sample_count
        plan.check_sample_count(samples)
        settings = _build_settings(source, recording, plan, samples, seed) | {
            "frames": frame_indices
        }
        frame_errors = recover_frames(
            recording, plan, settings, process_group, output, force, progress
        )
    if frame_errors:
        raise InputError(
            f"{format_frame_errors(frame_errors)}. {output} has the rest, with these marked invalid"
        )
    if process_group.rank == 0:
        _show_summary(output, plan, len(recording.transmit_indices))


def _build_flow_options(**options: Any) -> FlowOptions | None:
    """Return `FlowOptions` from the `options` that are not None, or None if there are none."""
    specified_options = {name: value for name, value in options.items() if value is not None}
    return FlowOptions(**specified_options) if specified_options else None


def _read_calibration(path: Path, acquisition: Acquisition) -> Calibration:
    """Return the first calibration stored in the result file `path`, for use with `acquisition`."""
    with open_recording(path) as result:
        calibrations = map(result.calibration, range(result.n_frames))
        calibration = next(filter(None, calibrations), None)
        if not calibration:
            raise InputError(f"{path} holds no calibration: give a result of wave or joined")
        if result.source.format == "UFF" and result.source.read_scalar("format_version") == 1:
            # This version stores the pulse delay relative to the nominal delay of its input.
            pulse_delay_s = calibration.pulse_delay_s + acquisition.pulse_delay_s
            return replace(calibration, pulse_delay_s=pulse_delay_s)
    return calibration


def _show_summary(output_path: Path, plan: Plan, transmit_count: int) -> None:
    print(
        f"Wrote {output_path} (method {plan.method}, back end {plan.backend}, "
        f"transmits used: {transmit_count})"
    )
    if plan.is_calibration_enabled:
        with open_recording(output_path) as result:
            show_calibration(result.calibration(0))


def show_calibration(calibration: Calibration | None) -> None:
    """Print the first frame's calibration, with any aberration, motion, faults and low trust."""
    if calibration is None:
        return
    print(
        f"First frame: sound speed {calibration.sound_speed_m_s:.0f} m/s, "
        f"pulse delay {1e6 * calibration.pulse_delay_s:.2f} µs, "
        f"element delays {1e9 * calibration.element_delays_s.std():.0f} ns rms"
    )
    if calibration.has_aberration:
        print("  distributed aberration, fitted with a slowness map")
    if calibration.largest_shift_s:
        print("  motion between transmits; the result is that of the sequence's middle")
    for fault, elements in calibration.faulty_elements.items():
        print(f"  {fault}: {', '.join(map(str, elements))}")
    if calibration.trust.min() < _LOW_TRUST_THRESHOLD:
        percentages = ", ".join(f"{trust:.0%}" for trust in calibration.trust)
        print(f"  trust in the wave model, from near to far: {percentages}")
        print("  Where it is low, echoes are absent or unexplained, and the result is more linear.")


def _build_settings(
    source_path: Path, recording: Recording, plan: Plan, posterior_sample_count: int, seed: int
) -> dict[str, Any]:
    """Return the settings that the result stores, and that a resumed run must match."""
    settings = {
        "dbrefocus_version": __version__,
        "source": source_path.name,
        "track": recording.source.track,
        "transmits": recording.transmit_indices,
        "method": plan.method,
        "backend": plan.backend,
        "gamma": plan.gamma,
        "iterations": plan.iterations,
        "calibrate": plan.is_calibration_enabled,
        "samples": posterior_sample_count,
        "seed": seed,
    }
    if calibration := plan.calibration:
        values = np.concatenate([np.ravel(value) for value in astuple(calibration)])
        settings |= {"calibration_sha256": hashlib.sha256(values.tobytes()).hexdigest()}
    if plan.weights:
        digest = hashlib.sha256(plan.weights.read_bytes()).hexdigest()
        settings |= {"weights": plan.weights.name, "weights_sha256": digest}
    return settings | (plan.flow.settings if plan.flow else {})
