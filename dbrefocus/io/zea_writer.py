"""Writes multistatic data in zea's HDF5 format, without importing zea."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.image_grid import ImageGrid
from dbrefocus.engine.result import Recovery
from dbrefocus.engine.tensors.arrays import as_real
from dbrefocus.io.recording import Recording
from dbrefocus.io.source import Array

#: The version of the layout under `custom/dbrefocus`; docs/files.md describes it.
FORMAT_VERSION = 1
_PROBE_KEYS = "probe_geometry", "element_width", "lens_thickness", "lens_sound_speed"
_ZEA_VERSION = "0.1.8"
RAW_DATA_PATH = "tracks/track_0/data/raw_data"
RESULT_GROUP = "custom/dbrefocus"
#: The dataset name and the description of each kind of map on an image grid.
_MAPS = {
    "velocity": ("velocity_m_s", "Toward the probe"),
    "deviation": ("deviation", "The picture's expected error"),
}
MAP_AXIS_NAMES = [f"{kind}_{axis}_m" for kind in _MAPS for axis in "xz"]
_PEAK_DESCRIPTION = "Seconds from firing to the pulse's peak, without the lens"


def preallocate_result_file(
    path: Path,
    recording: Recording,
    frame_indices: Sequence[int],
    settings: Mapping[str, Any],
    estimate_names: Sequence[str],
    has_variance: bool,
    has_calibration: bool,
    grids: Mapping[str, ImageGrid],
) -> None:
    """Write a result's metadata, and reserve contiguous storage for `ResultWriter` to fill.

    Args:
        path: The file to create.
        recording: The input.
        frame_indices: The input frames that the result holds, in order.
        settings: The options of the run, stored as JSON.
        estimate_names: The keys of `Recovery.estimates`, each one number for each frame.
        has_variance: Whether to reserve the variance of each sample.
        has_calibration: Whether to reserve a `Calibration` for each frame.
        grids: The image grid of each map to reserve, by kind: "velocity" or "deviation".
    """
    arrays = _list_frame_arrays(
        recording.acquisition.to_multistatic(), estimate_names, has_variance, has_calibration, grids
    )
    with h5py.File(path, "w") as file:
        file.attrs.update(recording.source.attributes, zea_version=_ZEA_VERSION)
        _copy_probe_and_metadata(file, recording, frame_indices)
        _create_track(file, _build_result_scan(recording, frame_indices))
        if recording.has_scan_value("t_peak"):
            _write_result_value(file, "t_peak", recording.pulse_peak_s, _PEAK_DESCRIPTION)
        elif not recording.has_scan_value("waveforms_two_way"):
            _write_result_value(file, "assumed_t_peak", recording.pulse_peak_s, _PEAK_DESCRIPTION)
        _write_result_value(file, "format_version", FORMAT_VERSION, "Layout version")
        _write_result_value(file, "settings", json.dumps(settings), "Settings, as JSON")
        for kind, grid in grids.items():
            _write_result_value(file, f"{kind}_x_m", grid.x_m.numpy(), "In metres")
            _write_result_value(file, f"{kind}_z_m", grid.z_m.numpy(), "In metres")
        for name, frame_shape, description in arrays:
            dataset = file.create_dataset(name, (len(frame_indices), *frame_shape), "<f4")
            _set_description(dataset, description)
            dataset[(-1,) * dataset.ndim] = 0  # HDF5 allocates a dataset on its first write


def _list_frame_arrays(
    multistatic: Acquisition,
    estimate_names: Sequence[str],
    has_variance: bool,
    has_calibration: bool,
    grids: Mapping[str, ImageGrid],
) -> list[tuple[str, tuple[int, ...], str]]:
    """Return the dataset path, the shape of one frame and the description of each array."""
    frame_shape = multistatic.frame_shape
    arrays: list[tuple[str, tuple[int, ...], str]] = [
        (RAW_DATA_PATH, (*frame_shape, 1 + multistatic.is_iq), "Recovered multistatic data")
    ]

    def add_array(name: str, shape: tuple[int, ...], description: str) -> None:
        arrays.append((f"{RESULT_GROUP}/{name}", shape, description))

    if has_variance:
        add_array("variance", frame_shape, "Expected squared error of raw_data")
    for name in estimate_names:
        add_array(name, (), "Chosen from each frame")
    add_array("valid", (), "1, or 0 for a frame whose values are all NaN")
    if has_calibration:
        for name, values in asdict(Calibration.from_acquisition(multistatic)).items():
            add_array(name, np.shape(values), "Calibration")
    for kind, grid in grids.items():
        name, description = _MAPS[kind]
        add_array(name, tuple(grid.inside.shape), f"{description}, by z and x")
    return arrays


class ResultWriter:
    """Fills a file from `preallocate_result_file` with raw byte writes.

    The writes touch no HDF5 metadata, so a killed process cannot corrupt the file, and several
    processes can write to it concurrently.
    """

    def __init__(self, path: Path, recording: Recording) -> None:
        self._path = path
        self._time_gain = recording.compute_multistatic_gain()[:, None]
        with h5py.File(path, locking=False) as file:
            arrays = {"mean": file[RAW_DATA_PATH], **file[RESULT_GROUP]}
            self._offsets = {name: array.id.get_offset() for name, array in arrays.items()}
            self._frame_shapes = {
                name: array.shape[1:]
                for name, array in arrays.items()
                if array.shape and name not in MAP_AXIS_NAMES
            }

    def write_frame(self, index: int, recovery: Recovery, deviation: torch.Tensor | None) -> None:
        """Write `recovery` at frame `index` of the result, with the time gain reapplied.

        `deviation` is the expected error of the image, as (z, x), or None.
        """
        mean = recovery.mean.cpu() * self._time_gain
        arrays = {"mean": as_real(mean), "valid": 1, **recovery.estimates}
        if recovery.variance is not None:
            arrays["variance"] = recovery.variance.cpu() * self._time_gain**2
        # A partial result from an older run has no deviation dataset.
        if deviation is not None and "deviation" in self._offsets:
            arrays["deviation"] = deviation.cpu()
        if recovery.velocity_m_s is not None:
            arrays["velocity_m_s"] = recovery.velocity_m_s.cpu()
        if recovery.calibration:
            arrays |= asdict(recovery.calibration)
        self._write_arrays(index, arrays)

    def write_invalid_frame(self, index: int) -> None:
        """Fill frame `index` with NaN and mark it invalid. Zeros would read as a valid frame."""
        arrays = {name: np.full(shape, np.nan, "<f4") for name, shape in self._frame_shapes.items()}
        self._write_arrays(index, arrays | {"valid": 0})

    def _write_arrays(self, index: int, arrays: Mapping[str, Any]) -> None:
        with self._path.open("r+b") as file:
            for name, values in arrays.items():
                floats = np.ascontiguousarray(np.asarray(values), "<f4")
                file.seek(self._offsets[name] + index * floats.nbytes)
                file.write(floats.data)
            file.flush()
            os.fsync(file.fileno())


def write_simulated_frames(
    path: Path, multistatic: Acquisition, frames: Sequence[torch.Tensor], description: str
) -> None:
    """Write multistatic IQ `frames`, each (transmit, sample, receiver), as a plain zea file."""
    with h5py.File(path, "w") as file:
        file.attrs.update(zea_version=_ZEA_VERSION, description=description)
        file["probe/probe_geometry"] = multistatic.element_positions_m.astype(np.float32)
        file["probe/element_width"] = np.float32(multistatic.effective_width_m)
        track = _create_track(
            file, _build_multistatic_scan(multistatic, multistatic.demodulation_frequency_hz)
        )
        _write_result_value(file, "t_peak", multistatic.pulse_delay_s, _PEAK_DESCRIPTION)
        track["data/raw_data"] = torch.view_as_real(torch.stack(list(frames))).numpy()


def _create_track(file: h5py.File, scan: Mapping[str, Any]) -> h5py.Group:
    for name in ("metadata", "metrics"):
        file.require_group(name)
    track = file.create_group("tracks/track_0")
    for key, values in scan.items():
        track[f"scan/{key}"] = np.asarray(values, dtype=np.float32)
    return track


def _copy_probe_and_metadata(
    file: h5py.File, recording: Recording, frame_indices: Sequence[int]
) -> None:
    """Copy the input's probe and metadata groups to `file`.

    Signal times become relative to the first selected frame, and annotations of other frames
    are dropped.
    """
    for name, group in recording.source.groups.items():
        file.copy(group, name)
    start_s = recording.source.first_transmit_s
    if recording.has_scan_value("time_to_next_transmit"):
        start_s += _compute_frame_durations_s(recording)[: frame_indices[0]].sum()
    for signal in file.get("metadata", {}).values():
        if isinstance(signal, h5py.Group) and "start_time_offset" in signal:
            signal["start_time_offset"][()] -= start_s
    for key in filter(recording.has_scan_value, _PROBE_KEYS):
        if f"probe/{key}" not in file:
            file[f"probe/{key}"] = recording.source.read_array(key).astype(np.float32)
    for name, labels in list(file.get("metadata/annotations", {}).items()):
        if getattr(labels, "shape", ())[:1] == (recording.n_frames,):
            selected_labels = labels[()][list(frame_indices)]
            attributes = dict(labels.attrs)
            dtype = labels.dtype
            path = f"metadata/annotations/{name}"
            del file[path]
            file.create_dataset(path, data=selected_labels, dtype=dtype).attrs.update(attributes)


def build_transmit_parameters(multistatic: Acquisition) -> dict[str, Any]:
    """Return zea's transmit parameters for `multistatic`, in which each element fires alone."""
    return {
        "initial_times": multistatic.start_times_s,
        "t0_delays": multistatic.delays_s,
        "tx_apodizations": multistatic.apodization,
        "transmit_origins": multistatic.element_positions_m,
        "focus_distances": np.zeros(multistatic.n_elements),
        "polar_angles": np.zeros(multistatic.n_elements),
    }


def _build_multistatic_scan(multistatic: Acquisition, center_frequency_hz: float) -> dict[str, Any]:
    return build_transmit_parameters(multistatic) | {
        "sampling_frequency": multistatic.sampling_frequency_hz,
        "center_frequency": center_frequency_hz,
        "demodulation_frequency": multistatic.demodulation_frequency_hz,
        "sound_speed": multistatic.sound_speed_m_s,
    }


def _build_result_scan(recording: Recording, frame_indices: Sequence[int]) -> dict[str, Any]:
    scan = _build_multistatic_scan(
        recording.acquisition.to_multistatic(), recording.center_frequency_hz
    )
    n_elements = recording.acquisition.n_elements
    if recording.has_scan_value("tgc_gain_curve"):
        scan["tgc_gain_curve"] = recording.compute_multistatic_gain().numpy()
    for key in filter(recording.has_scan_value, ("waveforms_one_way", "waveforms_two_way")):
        scan[key] = np.tile(recording.read_effective_waveforms(key)[0], (n_elements, 1))
    if recording.has_scan_value("time_to_next_transmit"):
        # Each frame lasts until the next selected frame.
        durations_s = _compute_frame_durations_s(recording)[: max(frame_indices) + 1]
        spans_s = np.add.reduceat(durations_s, list(frame_indices))
        scan["time_to_next_transmit"] = np.tile(spans_s[:, None] / n_elements, (1, n_elements))
    return scan


def _compute_frame_durations_s(recording: Recording) -> Array:
    """Return (frame,): the time from each frame to the next. zea may omit the last interval."""
    shape = recording.n_frames, recording.n_stored_transmits
    return np.resize(recording.source.read_array("time_to_next_transmit"), shape).sum(axis=1)


def _write_result_value(file: h5py.File, name: str, value: Any, description: str) -> None:
    _set_description(file.create_dataset(f"{RESULT_GROUP}/{name}", data=value), description)


def _set_description(dataset: h5py.Dataset, description: str) -> None:
    dataset.attrs.update(description=description, unit="–")
