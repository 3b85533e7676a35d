"""`dbrefocus simulate`: write a training corpus, with one multistatic file per subject."""

import json
import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from dbrefocus.cli.options import Device, Seed
from dbrefocus.cli.terminal import show_progress
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.flow.domain import SAMPLING_TO_CARRIER_RATIO
from dbrefocus.engine.runtime.progress import ProgressCallback, make_stage_progress
from dbrefocus.engine.sequences import phased_array
from dbrefocus.errors import InputError
from dbrefocus.io.atomic import write_atomically
from dbrefocus.io.bmode_reader import Subject, find_subjects, read_frames
from dbrefocus.io.formats import open_recording
from dbrefocus.io.zea_writer import write_simulated_frames
from dbrefocus.kernels import select_kernels
from dbrefocus.simulation import scenes, simulator
from dbrefocus.simulation.bmode import make_scene_from_bmode
from dbrefocus.training.subject_digest import check_subject_digest, store_subject_digest

DEFAULT_SUBJECT_COUNT = 32
MAX_SUBJECT_COUNT = 10**6


def simulate(
    output: Annotated[Path, typer.Option("--output", "-o", help="The corpus directory.")],
    images: Annotated[
        Path | None, typer.Option(help="B-mode images or videos to take the anatomy from.")
    ] = None,
    like: Annotated[Path | None, typer.Option(help="A recording whose probe to use.")] = None,
    subjects: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_SUBJECT_COUNT,
            help="Number of subjects.",
            show_default=f"{DEFAULT_SUBJECT_COUNT}, or all images",
        ),
    ] = None,
    frames: Annotated[int, typer.Option(min=1, max=100, help="Frames per subject.")] = 1,
    seed: Seed = 0,
    device: Device = "cpu",
) -> None:
    with show_progress("Simulating") as progress:
        subject_counts = simulate_corpus(
            output,
            images_path=images,
            template_path=like,
            n_subjects=subjects,
            n_frames=frames,
            seed=seed,
            progress=progress,
            device=device,
        )
    summary = ", ".join(f"{count} {split}" for split, count in subject_counts.items())
    print(f"Wrote {output} (subjects: {summary})")


def simulate_corpus(
    output_directory: Path,
    *,
    images_path: Path | None,
    template_path: Path | None,
    n_subjects: int | None,
    n_frames: int,
    seed: int,
    progress: ProgressCallback,
    device: str = "cpu",
) -> dict[str, int]:
    """Write the subjects missing from `output_directory`, and return each split's subject count.

    Args:
        images_path: B-mode images or videos that define the anatomy; None for generated scenes.
        template_path: A recording that defines the probe and depth; None for the paper's.
        n_subjects: None for every subject in `images_path`, or else `DEFAULT_SUBJECT_COUNT`.
        n_frames: Frames per subject.
    """
    acquisition = _read_template_acquisition(template_path) if template_path else phased_array()
    torch_device = select_kernels(device).device
    subjects = _list_subjects(images_path, n_subjects)
    splits = [subject.split or _assign_split(index) for index, subject in enumerate(subjects)]
    paths = [
        output_directory / split / f"{subject.name}.hdf5"
        for subject, split in zip(subjects, splits, strict=True)
    ]
    settings = json.dumps({"seed": seed, "frames": n_frames, "from_images": bool(images_path)})
    _check_existing_files(output_directory, paths, acquisition, settings)
    missing_indices = [index for index, path in enumerate(paths) if not path.exists()]
    _check_free_space(output_directory, acquisition, len(missing_indices) * n_frames)

    for completed_count, index in enumerate(missing_indices):
        subject_seed = MAX_SUBJECT_COUNT * (seed + 1) + index  # disjoint from test scenes' seeds
        subject_progress = make_stage_progress(progress, completed_count, len(missing_indices))
        frames = _simulate_subject(
            subjects[index], subject_seed, n_frames, acquisition, torch_device, subject_progress
        )
        paths[index].parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(paths[index], force=False) as temporary_path:
            write_simulated_frames(temporary_path, acquisition, frames, settings)
            store_subject_digest(temporary_path)
    return {split: splits.count(split) for split in ("train", "validation", "test")}


def _list_subjects(images_path: Path | None, n_subjects: int | None) -> list[Subject]:
    if images_path:
        return find_subjects(images_path)[:n_subjects]
    return [
        Subject(f"{index:06d}", [], None) for index in range(n_subjects or DEFAULT_SUBJECT_COUNT)
    ]


def _assign_split(subject_index: int) -> str:
    """Assign 1 in 16 subjects to validation and 1 in 16 to test. Two subjects suffice to train."""
    return {1: "validation", 9: "test"}.get(subject_index % 16, "train")


def _simulate_subject(
    subject: Subject,
    seed: int,
    n_frames: int,
    acquisition: Acquisition,
    device: torch.device,
    progress: ProgressCallback,
) -> list[torch.Tensor]:
    # The pulse varies slightly between probes of one model.
    frequency_ratio, pulse_cycles = np.random.default_rng([seed, 1]).uniform([0.95, 3], [1.05, 5])
    center_frequency_hz = frequency_ratio * acquisition.demodulation_frequency_hz
    return [
        simulator.simulate(
            scene,
            acquisition,
            center_frequency_hz,
            pulse_cycles,
            progress=make_stage_progress(progress, frame_index, n_frames),
            device=device,
        )
        for frame_index, scene in enumerate(_generate_scenes(subject, seed, n_frames, acquisition))
    ]


def _generate_scenes(
    subject: Subject, seed: int, n_frames: int, acquisition: Acquisition
) -> Iterator[scenes.Scene]:
    """Yield up to `n_frames` scenes, from evenly spaced files of the subject if it has any."""
    depth_m, scatterer_count = scenes.extent(acquisition)
    frame_seeds = [seed + frame_index * MAX_SUBJECT_COUNT**3 for frame_index in range(n_frames)]
    if not subject.paths:
        make_scene = scenes.cysts if seed % 8 == 7 else scenes.heart
        for frame_seed in frame_seeds:
            yield make_scene(frame_seed, depth_m, scatterer_count)
        return
    file_count = min(n_frames, len(subject.paths))
    for file_index in range(file_count):
        path = subject.paths[file_index * len(subject.paths) // file_count]
        file_seeds = frame_seeds[file_index::file_count]
        for image, frame_seed in zip(read_frames(path, len(file_seeds)), file_seeds, strict=False):
            try:
                yield make_scene_from_bmode(image, frame_seed, depth_m, scatterer_count)
            except InputError as error:
                raise InputError(f"{path}: {error}") from error


def _read_template_acquisition(path: Path) -> Acquisition:
    """Return a multistatic IQ acquisition from time zero, with the recording's probe and depth."""
    with open_recording(path) as recording:
        multistatic = recording.acquisition.to_multistatic()
    end_s = multistatic.start_times_s[0] + multistatic.n_samples / multistatic.sampling_frequency_hz
    rate_hz = multistatic.demodulation_frequency_hz * SAMPLING_TO_CARRIER_RATIO
    positions_m = multistatic.element_positions_m
    origin_m = [*positions_m[:, :2].mean(axis=0), positions_m[:, 2].max()]
    return replace(
        multistatic,
        element_positions_m=positions_m - origin_m,
        start_times_s=np.zeros(multistatic.n_elements),
        n_samples=round(end_s * rate_hz),
        sampling_frequency_hz=rate_hz,
        is_iq=True,
        pulse_delay_s=0.0,
    )


def _check_existing_files(
    directory: Path, paths: list[Path], acquisition: Acquisition, settings: str
) -> None:
    """Raise InputError unless each existing file is in `paths`, with these settings and shape."""
    if not directory.parent.is_dir():
        raise InputError(f"the output directory {directory.parent} does not exist")
    expected_paths = set(paths)
    for path in sorted(directory.glob("[!.]*/[!.]*.hdf5")):
        if path in expected_paths:
            check_subject_digest(path)
        with open_recording(path) as recording:
            has_same_settings = recording.source.attributes.get("description") == settings
            has_same_shape = recording.acquisition.frame_shape == acquisition.frame_shape
        if not (path in expected_paths and has_same_settings and has_same_shape):
            raise InputError(f"{path} belongs to another corpus: choose a new directory")


def _check_free_space(directory: Path, acquisition: Acquisition, frame_count: int) -> None:
    required_bytes = torch.complex64.itemsize * frame_count * math.prod(acquisition.frame_shape)
    free_bytes = shutil.disk_usage(directory.parent).free
    if required_bytes > free_bytes:
        raise InputError(
            f"{directory} needs {required_bytes / 1e9:.3g} GB, but {free_bytes / 1e9:.3g} is free"
        )
