"""`dbrefocus evaluate`: run the paper's experiments on the tuning frames, then the test frames."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from dbrefocus import __version__
from dbrefocus.bench import machine
from dbrefocus.cli.options import Device, Weights, parse_name_list
from dbrefocus.cli.processes import ProcessGroup, join_process_group
from dbrefocus.cli.terminal import show_progress, show_table
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.flow import samplers
from dbrefocus.engine.flow.options import SAMPLERS
from dbrefocus.engine.flow.prior import load_weights
from dbrefocus.engine.runtime.progress import ProgressCallback, ignore_progress, make_stage_progress
from dbrefocus.engine.sequences import (
    TRANSMIT_FAMILIES,
    has_hadamard_matrix,
    phased_array,
    with_sequence,
)
from dbrefocus.errors import InputError
from dbrefocus.evaluation.protocol import (
    EXPERIMENTS,
    METHODS,
    PAPER_EXPERIMENTS,
    PRESETS,
    EvaluationProtocol,
    ExperimentCase,
)
from dbrefocus.evaluation.report import write_report
from dbrefocus.evaluation.scoring import Scorer
from dbrefocus.evaluation.store import ResultStore
from dbrefocus.evaluation.summary import find_baseline_shortfalls, select_best_zeta


def evaluate(
    output: Annotated[Path, typer.Option("--output", "-o", help="The output directory.")] = Path(
        "evaluation"
    ),
    preset: Annotated[str, typer.Option(help="quick, cpu, gpu or paper.")] = "quick",
    experiments: Annotated[
        str | None,
        typer.Option(
            help=f"A list from {', '.join(EXPERIMENTS)}.", show_default="all but the last three"
        ),
    ] = None,
    methods: Annotated[
        str | None,
        typer.Option(
            help="Methods to score; name flow by flower or dps.", show_default="the preset's"
        ),
    ] = None,
    frames: Annotated[
        int | None,
        typer.Option(min=1, max=10_000, help="Number of test frames.", show_default="the preset's"),
    ] = None,
    weights: Weights = None,
    device: Device = "cpu",
    force: Annotated[
        bool, typer.Option("--force", help="Discard a different evaluation in the directory.")
    ] = False,
) -> None:
    """Run it again to resume. Run it under torchrun to distribute the work over processes."""
    protocol = build_protocol(
        preset,
        experiments=None if experiments is None else parse_name_list(experiments),
        methods=None if methods is None else parse_name_list(methods),
        test_frame_count=frames,
    )
    with show_progress("Evaluating") as progress:
        results = run_evaluation(
            output, protocol, weights_path=weights, device=device, force=force, progress=progress
        )
    if results:
        shortfalls = [
            shortfall
            for experiment, rows in results.items()
            for shortfall in find_baseline_shortfalls(experiment, rows)
        ]
        columns = {key: key for row in shortfalls for key in row}
        show_table("Where a linear decoder is ahead", shortfalls, columns)
        print(f"Wrote {output / 'report.html'}, with results.csv and the figures beside it")


def build_protocol(
    preset: str,
    experiments: Sequence[str] | None,
    methods: Sequence[str] | None,
    test_frame_count: int | None,
) -> EvaluationProtocol:
    """Return the protocol of `preset`, overridden by each argument that is not None."""
    methods = ["flower" if name == "flow" else name for name in methods or ()]
    _check_names("preset", [preset], PRESETS)
    _check_names("experiment", experiments or (), EXPERIMENTS)
    _check_names("method", methods, METHODS)
    protocol = PRESETS[preset]
    requested_experiments = experiments or PAPER_EXPERIMENTS
    return replace(
        protocol,
        experiments=tuple(name for name in EXPERIMENTS if name in requested_experiments),
        methods=tuple(methods or protocol.methods),
        test_frames=test_frame_count or protocol.test_frames,
    )


def _check_names(kind: str, names: Sequence[str], valid_names: Collection[str]) -> None:
    for name in names:
        if name not in valid_names:
            raise InputError(f"unknown {kind} '{name}': use one of {', '.join(valid_names)}")


def run_evaluation(
    output_directory: Path,
    protocol: EvaluationProtocol,
    *,
    weights_path: Path | None,
    device: str,
    force: bool,
    progress: ProgressCallback,
) -> dict[str, list[dict[str, Any]]] | None:
    """Score the cases that no earlier run has scored, and write the report.

    Returns:
        On rank 0, the result rows of each experiment; on other ranks, None.
    """
    checkpoints = _assign_checkpoints(protocol, weights_path)
    probe = _build_probe(protocol, checkpoints.get("flow"))
    protocol = _adapt_protocol_to_probe(protocol, probe)
    cases_by_experiment = _build_experiment_cases(protocol)
    all_cases = sorted(
        {case for cases in cases_by_experiment.values() for case in cases},
        key=lambda case: (case.medium, case),
    )
    digest = hashlib.sha256(weights_path.read_bytes()).hexdigest() if weights_path else None
    settings = asdict(protocol) | {"dbrefocus_version": __version__, "weights_sha256": digest}
    with join_process_group(device, exchanges_tensors=False) as process_group:
        scorer = Scorer(protocol, probe, checkpoints, process_group.device)
        store = ResultStore(output_directory)
        # Reject a method that is incompatible with the probe before any work starts.
        for method in {case.method for case in all_cases}:
            scorer.build_plan(with_sequence(probe, TRANSMIT_FAMILIES[0], 1), method)
        if process_group.rank == 0:
            store.start_or_resume(settings, force)
        else:
            progress = ignore_progress

        zeta = samplers.DEFAULT_ZETA  # the "zeta" experiment replaces it, if requested
        for split_index, split in enumerate(("tuning", "test")):
            process_group.wait_at_barrier()
            shard = _select_shard(
                [case for case in all_cases if case.split == split], process_group
            )
            _score_cases(shard, zeta, scorer, store, make_stage_progress(progress, split_index, 2))
            process_group.wait_at_barrier()
            sweep_rows = (
                store.read_row(case, None) for case in cases_by_experiment.get("zeta", ())
            )
            zeta = select_best_zeta(sweep_rows) or zeta
        if process_group.rank != 0:
            return None

        results = {
            experiment: [store.read_row(case, zeta) for case in cases]
            for experiment, cases in cases_by_experiment.items()
        }
        backends = {row["backend"] for rows in results.values() for row in rows}
        weights_text = (
            f"{weights_path.name}, SHA-256 {digest}" if weights_path else "the shipped ones"
        )
        metadata = {
            "Test frames": protocol.test_frames,
            "Size": " × ".join(map(str, probe.frame_shape)),
            "Methods": ", ".join(protocol.methods),
            "Weights": weights_text,
            "Algorithm 1": f"{protocol.dps_steps} steps at ζ = {zeta:g}",
            "Samples behind a sampler's mean": protocol.flow_samples,
            "Samples behind a variance": protocol.draws,
            "Back end": ", ".join(sorted(backends)),
            "Machine": machine.describe_machine(process_group.device)["device"],
            "Version": __version__,
        }
        write_report(output_directory, results, metadata)
    return results


def _adapt_protocol_to_probe(
    protocol: EvaluationProtocol, probe: Acquisition
) -> EvaluationProtocol:
    """Return `protocol` with the probe's element count and the transmit families it supports."""
    families = tuple(
        family
        for family in protocol.families
        if family != "hadamard" or has_hadamard_matrix(probe.n_elements)
    )
    return replace(protocol, n_elements=probe.n_elements, families=families)


def _build_experiment_cases(protocol: EvaluationProtocol) -> dict[str, Sequence[ExperimentCase]]:
    """Return the cases of each requested experiment that has any."""
    cases_by_experiment: dict[str, Sequence[ExperimentCase]] = {}
    for experiment in protocol.experiments:
        if cases := protocol.build_cases(experiment):
            cases_by_experiment[experiment] = cases
    if not cases_by_experiment:
        raise InputError(
            "the variance experiment needs a method that draws posterior samples, "
            f"but --methods is {','.join(protocol.methods)}"
        )
    return cases_by_experiment


def _select_shard(cases: list[ExperimentCase], process_group: ProcessGroup) -> list[ExperimentCase]:
    """Return this process's cases. Cases that use the same simulation stay in one process."""
    groups = groupby(cases, lambda case: (case.frame, case.medium or case.family, case.zeta))
    shard: list[ExperimentCase] = []
    for group_index, ((frame_index, _, _), group) in enumerate(groups):
        # The offset by frame index distributes the most expensive family over all processes.
        if (group_index + frame_index) % process_group.world_size == process_group.rank:
            shard.extend(group)
    return shard


def _score_cases(
    cases: list[ExperimentCase],
    zeta: float,
    scorer: Scorer,
    store: ResultStore,
    progress: ProgressCallback,
) -> None:
    for completed_count, case in enumerate(cases):
        progress(completed_count / len(cases))
        if not store.has_scores(case, zeta):
            store.write_scores(case, zeta, scorer(case, zeta))


def _assign_checkpoints(protocol: EvaluationProtocol, weights_path: Path | None) -> dict[str, Path]:
    """Return `weights_path` under the key of the method that uses it, "flow" or "joined"."""
    if not weights_path:
        return {}
    has_sampler = any(method in SAMPLERS for method in protocol.methods)
    if "joined" in protocol.methods and not has_sampler:
        return {"joined": weights_path}
    if not has_sampler and protocol.experiments != ("zeta",):
        raise InputError("--weights apply to flower, dps or joined: name one with --methods")
    return {"flow": weights_path}


def _build_probe(protocol: EvaluationProtocol, flow_weights_path: Path | None) -> Acquisition:
    """Return the probe that the flow checkpoint was trained for, or by default the paper's."""
    if not flow_weights_path:
        return phased_array(protocol.n_elements, protocol.n_samples)
    training_probe = load_weights(flow_weights_path)[1].probe
    positions_m = np.array(training_probe.element_positions_m)
    return replace(
        phased_array(len(positions_m), protocol.n_samples),
        element_positions_m=positions_m - [0, 0, positions_m[:, 2].max()],
        sound_speed_m_s=training_probe.sound_speed_m_s,
        demodulation_frequency_hz=training_probe.carrier_hz,
        sampling_frequency_hz=training_probe.sampling_frequency_hz,
    )
