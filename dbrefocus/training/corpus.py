"""A training corpus: multistatic zea files in the subdirectories `train` and `validation`."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.errors import InputError
from dbrefocus.io.formats import open_recording


@dataclass(frozen=True)
class FrameReference:
    """The location of one frame: its file, and its index in that file."""

    path: Path
    index: int

    def read_frame(self) -> tuple[Acquisition, Tensor]:
        """Return the file's acquisition and the frame (element, sample, receiver)."""
        with open_recording(self.path) as recording:
            try:
                return recording.acquisition, recording.frame(self.index)
            except InputError as error:
                raise InputError(f"{self.path}: {error}") from error


@dataclass(frozen=True)
class Corpus:
    """The frames of both splits. All have the same probe and sampling."""

    acquisition: Acquisition  # of the first file
    training_frames: list[FrameReference]
    validation_frames: list[FrameReference]

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Index the corpus in `directory`. Raise InputError for an empty split or a mismatch."""
        splits: list[list[FrameReference]] = []
        reference: Acquisition | None = None
        for split_name in ("train", "validation"):
            frames: list[FrameReference] = []
            for path in _list_recordings(directory / split_name):
                with open_recording(path) as recording:
                    reference = reference or recording.acquisition
                    _check_acquisition(path, recording.acquisition, reference)
                    frames += [FrameReference(path, index) for index in range(recording.n_frames)]
            splits.append(frames)
        assert reference
        return cls(reference, *splits)

    @property
    def fingerprint(self) -> str:
        """A hash that changes if frames are added, removed or renamed, or the first is replaced."""
        names = [
            [(frame.path.name, frame.index) for frame in split]
            for split in (self.training_frames, self.validation_frames)
        ]
        _, first_frame = self.training_frames[0].read_frame()
        frame_bytes = first_frame.contiguous().numpy().tobytes()
        return hashlib.sha256(json.dumps(names).encode() + frame_bytes).hexdigest()[:16]


def _list_recordings(directory: Path) -> list[Path]:
    paths = sorted(path for path in directory.glob("[!.]*") if path.suffix in (".hdf5", ".h5"))
    if not paths:
        raise InputError(f"{directory} holds no .hdf5 files: see 'dbrefocus simulate'")
    return paths


def _check_acquisition(path: Path, actual: Acquisition, expected: Acquisition) -> None:
    """Raise InputError unless `actual` is multistatic with the probe and sampling of `expected`."""
    if actual.delays_s.any() or not np.array_equal(actual.apodization, np.eye(actual.n_elements)):
        raise InputError(f"{path}: not multistatic; each element must transmit alone, in order")
    if not (
        actual.frame_shape == expected.frame_shape
        and np.allclose(actual.element_positions_m, expected.element_positions_m, atol=1e-6)
        and np.isclose(actual.sampling_frequency_hz, expected.sampling_frequency_hz)
        and np.isclose(actual.demodulation_frequency_hz, expected.demodulation_frequency_hz)
    ):
        raise InputError(f"{path}: its probe or sampling differs from the corpus's first file")
