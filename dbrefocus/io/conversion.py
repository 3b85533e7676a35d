"""Converts a finished zea result to a MATLAB or a UFF file, one frame at a time."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dbrefocus.engine.acquisition.geometry import compute_element_normals
from dbrefocus.io.recording import Recording
from dbrefocus.io.result_group import GROUP_NAME, write_result_group
from dbrefocus.io.source import build_scan_values
from dbrefocus.io.uff_reader import RESULT_OBJECT_NAME

_MATLAB_HEADER = b"MATLAB 7.3 MAT-file, written by dbrefocus".ljust(116) + bytes(8) + b"\x00\x02IM"
_MATLAB_CLASSES = {"float32": "single", "float64": "double", "uint16": "char", "uint8": "uint8"}
_MATLAB_COMPLEX_DTYPE = np.dtype([("real", "<f4"), ("imag", "<f4")])
_UFF_VERSION = b"v1.2.0"
#: Result keys that an `Acquisition` does not determine. It reduces `_PULSE_KEYS` to one delay.
_PULSE_KEYS = "lens_thickness", "lens_sound_speed", "waveforms_one_way", "waveforms_two_way"
_GAIN_AND_TIMING_KEYS = "tgc_gain_curve", "time_to_next_transmit"


def write_mat(path: Path, result: Recording, zea_group: h5py.Group) -> None:
    """Write a MATLAB v7.3 file: the variables that `read_mat_73` reads, and a `dbrefocus` struct.

    `result` is the open zea result, and `zea_group` is its `custom/dbrefocus` group.
    """
    acquisition = result.acquisition
    scan = build_scan_values(acquisition, result.center_frequency_hz, None)
    scan |= _read_scan_values(result, _GAIN_AND_TIMING_KEYS)
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in scan.items():
            file[name] = np.atleast_2d(values.T)
        raw = file.create_dataset(
            "raw_data",
            _get_stored_shape(result),
            _MATLAB_COMPLEX_DTYPE if acquisition.is_iq else "<f4",
        )
        for index in range(result.n_frames):
            raw[index] = np.ascontiguousarray(_read_stored_frame(result, index)).view(raw.dtype)
        struct = write_result_group(
            file, zea_group, result.source, _read_scan_values(result, _PULSE_KEYS)
        )
        struct.attrs["MATLAB_class"] = np.bytes_("struct")
        for dataset in (*file.values(), *struct.values()):
            if isinstance(dataset, h5py.Dataset):
                matlab_class = _MATLAB_CLASSES.get(dataset.dtype.name, "single")
                dataset.attrs["MATLAB_class"] = np.bytes_(matlab_class)
        struct["settings"].attrs["MATLAB_int_decode"] = np.int32(2)
    with path.open("r+b") as binary_file:
        binary_file.write(_MATLAB_HEADER)


def write_uff(path: Path, result: Recording, zea_group: h5py.Group) -> None:
    """Write a UFF file with one `channel_data`, which has one wave for each element.

    Its times are relative to the pulse peak. The parameters are those of `write_mat`.
    """
    acquisition = result.acquisition
    start_s = float(acquisition.start_times_s[0]) - acquisition.pulse_delay_s
    carrier_hz = acquisition.demodulation_frequency_hz * acquisition.is_iq
    channel_data = _build_channel_data(result, start_s, carrier_hz)
    channel_data.write(str(path), RESULT_OBJECT_NAME, ignore_missing_compulsory_fields=True)
    with h5py.File(path, "r+") as file:
        _write_uff_samples(file[RESULT_OBJECT_NAME], result, start_s, carrier_hz)
        values = _read_scan_values(result, (*_PULSE_KEYS, *_GAIN_AND_TIMING_KEYS)) | {
            "demodulation_frequency": np.array(acquisition.demodulation_frequency_hz),
            "clock_offset_s": np.array(acquisition.pulse_delay_s),
        }
        _label_as_cell(write_result_group(file, zea_group, result.source, values))
        _convert_to_ustb_types(file)


def _build_channel_data(result: Recording, start_s: float, carrier_hz: float) -> Any:
    """Return the `ChannelData` that describes `result`, with placeholder samples."""
    import pyuff_ustb as uff

    acquisition = result.acquisition
    speed_m_s = acquisition.sound_speed_m_s
    positions_m = acquisition.element_positions_m
    n_elements = acquisition.n_elements
    normals = compute_element_normals(acquisition).numpy()
    widths_m = np.full((n_elements, 2), acquisition.effective_width_m)
    angles = np.c_[np.arctan2(normals[:, 0], normals[:, 2]), np.zeros(n_elements)]
    probe = uff.Probe(
        geometry=np.c_[positions_m, angles, widths_m].T, origin=_make_uff_point(np.zeros(3))
    )

    def build_wave(element: int) -> Any:
        source = _make_uff_point(positions_m[element])
        delay_sign = 1 if positions_m[element, 2] >= -1e-8 else -1
        return uff.Wave(
            wavefront=uff.Wavefront.spherical,
            source=source,
            origin=source,
            probe=probe,
            apodization=uff.Apodization(apodization_vector=np.eye(n_elements)[element]),
            delay=delay_sign * source.distance / speed_m_s,
            sound_speed=speed_m_s,
        )

    optional_fields = {"PRF": n_elements / result.frame_period_s} if result.frame_period_s else {}
    return uff.ChannelData(
        sampling_frequency=acquisition.sampling_frequency_hz,
        initial_time=start_s,
        sound_speed=speed_m_s,
        modulation_frequency=carrier_hz,
        probe=probe,
        sequence=[build_wave(element) for element in range(n_elements)],
        pulse=uff.Pulse(center_frequency=result.center_frequency_hz),
        data=np.zeros((1, 1), np.complex64 if carrier_hz else np.float32),
        **optional_fields,
    )


def _write_uff_samples(
    group: h5py.Group, result: Recording, start_s: float, carrier_hz: float
) -> None:
    """Replace the placeholder samples in `group`, one frame at a time."""
    datasets = []
    for name in ("data/real", "data/imag") if carrier_hz else ("data",):
        attributes = dict(group.pop(name).attrs)
        dataset = group.create_dataset(name, _get_stored_shape(result), "<f4")
        dataset.attrs.update(attributes)
        datasets.append(dataset)
    carrier_phasor = np.complex64(np.exp(-2j * np.pi * carrier_hz * start_s)) if carrier_hz else 1
    for index in range(result.n_frames):
        samples = _read_stored_frame(result, index) * carrier_phasor
        for dataset, component in zip(datasets, (samples.real, samples.imag), strict=False):
            dataset[index] = component


#: The writer for each output suffix that needs a conversion from zea's format.
CONVERTERS_BY_SUFFIX: dict[str, Callable[[Path, Recording, h5py.Group], None]] = {
    ".mat": write_mat,
    ".uff": write_uff,
}


def _make_uff_point(position_m: np.ndarray) -> Any:
    from pyuff_ustb import Point

    x_m, y_m, z_m = map(float, position_m)
    elevation = float(np.arctan2(y_m, np.hypot(x_m, z_m)))
    distance_m = float(np.linalg.norm(position_m))
    return Point(distance=distance_m, azimuth=float(np.arctan2(x_m, z_m)), elevation=elevation)


def _get_stored_shape(result: Recording) -> tuple[int, ...]:
    """Return (frame, transmit, receiver, sample), which MATLAB reads in reverse order."""
    n_frames, n_transmits, n_samples, n_receivers = result.source.shape
    return n_frames, n_transmits, n_receivers, n_samples


def _read_stored_frame(result: Recording, index: int) -> np.ndarray:
    """Return frame `index` as (transmit, receiver, sample), with the time gain still applied."""
    samples = result.source.read_frame(index, result.transmit_indices)
    return (samples.view(np.complex64)[..., 0] if result.source.is_iq else samples).mT


def _read_scan_values(result: Recording, keys: Iterable[str]) -> dict[str, np.ndarray]:
    return {key: result.source.read_array(key) for key in keys if result.has_scan_value(key)}


def _label_as_cell(group: h5py.Group) -> None:
    """Mark `group` as a cell: USTB reads every root group, and needs each item's name and class."""
    group.attrs.update({"name": GROUP_NAME, "class": "cell", "array": 1, "size": [1, len(group)]})
    for name, dataset in group.items():
        matlab_class = "char" if name == "settings" else "single"
        dataset.attrs.update({"name": name, "class": matlab_class, "complex": 0, "imaginary": 0})


def _convert_to_ustb_types(file: h5py.File) -> None:
    """Replace pyuff_ustb's integers and variable-length strings by the types that USTB writes."""
    file.attrs["version"] = np.array([_UFF_VERSION])  # an array, which MATLAB reads as a cell
    paths: list[str] = []
    file.visit(paths.append)
    for path in paths:
        item = file[path]
        attributes = dict(item.attrs)
        if isinstance(item, h5py.Dataset) and item.dtype.kind == "i":
            item = file.create_dataset(path, data=np.asarray(file.pop(path)[()], np.float64))
        for name, value in attributes.items():
            is_text = isinstance(value, str)
            item.attrs[name] = np.bytes_(value) if is_text else np.array(value, float, ndmin=1)
