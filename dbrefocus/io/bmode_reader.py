"""Finds the subjects in a directory of B-mode images and videos, and reads their frames."""

import csv
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import imageio.v3 as iio
import numpy as np
from numpy.typing import NDArray
from skimage.color import rgb2gray
from skimage.util import img_as_float64

from dbrefocus.errors import InputError

_IMAGE_SUFFIXES = ".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".gif"
_VIDEO_SUFFIXES = ".avi", ".mp4", ".mov"
BMODE_SUFFIXES = *_IMAGE_SUFFIXES, *_VIDEO_SUFFIXES, ".npz"
_ECHONET_SPLITS = {"train": "train", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class Subject:
    """The files of one subject, which all belong to the same dataset split."""

    name: str
    paths: list[Path]
    split: str | None  # if the dataset prescribes one


def find_subjects(input_path: Path) -> list[Subject]:
    """Return the subjects in `input_path`, a file or a directory, sorted by name.

    Each subdirectory is a subject, and so is each top-level file. EchoNet-LVH's Batch directories
    are an exception: each video in them is a subject, with its split from MeasurementsList.csv.
    """
    if not input_path.exists():
        raise InputError(f"{input_path}: no such file or directory")
    root = input_path if input_path.is_dir() else input_path.parent
    splits = _read_echonet_splits(input_path / "MeasurementsList.csv")
    paths_by_subject: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(input_path.rglob("*")) if input_path.is_dir() else [input_path]:
        parts = path.relative_to(root).parts
        is_hidden = any(part.startswith(".") for part in parts)
        if path.suffix.lower() in BMODE_SUFFIXES and not is_hidden:
            is_in_batch = parts[0].rstrip("0123456789") == "Batch"
            is_single_file_subject = len(parts) == 1 or splits or is_in_batch
            paths_by_subject[path.stem if is_single_file_subject else parts[0]].append(path)
    if not paths_by_subject:
        raise InputError(f"{input_path} holds no B-mode files ({', '.join(BMODE_SUFFIXES)})")
    return [
        Subject(name, paths, splits.get(name)) for name, paths in sorted(paths_by_subject.items())
    ]


def read_frames(path: Path, max_frame_count: int) -> list[NDArray[np.float64]]:
    """Return up to `max_frame_count` evenly spaced frames as (row, column), scaled to [0, 1]."""
    try:
        frames = _decode_frames(path)
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise InputError(f"{path}: cannot be read: {str(error).splitlines()[0]}") from error
    frame_count = min(max_frame_count, len(frames))
    frame_indices = [
        (2 * index + 1) * len(frames) // (2 * frame_count) for index in range(frame_count)
    ]
    selected_frames = [img_as_float64(frames[index]) for index in frame_indices]
    frame_shape = selected_frames[0].shape if selected_frames else ()
    if len(frame_shape) not in (2, 3) or min(frame_shape[:2]) < 16:
        raise InputError(
            f"{path}: frames of shape {frames.shape} are not images of at least 16 by 16 pixels"
        )
    grey_frames = [_convert_to_grey(frame) for frame in selected_frames]
    if not all(np.isfinite(grey).all() for grey in grey_frames):
        raise InputError(f"{path}: some pixels are not finite")
    return [(grey - grey.min()) / (np.ptp(grey) or 1) for grey in grey_frames]


def _decode_frames(path: Path) -> NDArray[np.generic]:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            return arrays["frames"]
    if suffix in _VIDEO_SUFFIXES:
        return iio.imread(path, plugin="FFMPEG")
    return np.stack(list(iio.imiter(path, plugin="pillow", rotate=True)))


def _convert_to_grey(frame: NDArray[np.float64]) -> NDArray[np.float64]:
    if frame.ndim == 2:
        return frame
    return rgb2gray(frame[..., :3]) if frame.shape[2] >= 3 else frame[..., 0]


def _read_echonet_splits(path: Path) -> dict[str, str]:
    """Return each video's split by file stem, or an empty dictionary if `path` is not a file."""
    if not path.is_file():
        return {}
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        splits = {}
        for row in rows:
            name = row["HashedFileName"].removesuffix(".avi")
            splits[name] = _ECHONET_SPLITS[row["split"].strip().lower()]
        return splits
    except (KeyError, AttributeError, UnicodeError, csv.Error) as error:
        raise InputError(
            f"{path}: needs the columns HashedFileName and split (train, val or test)"
        ) from error
