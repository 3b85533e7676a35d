"""Readers for named arrays in MATLAB and NumPy files. Sizes are checked before loading."""

import math
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from io import SEEK_END, BytesIO
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from scipy.io import loadmat, whosmat
from scipy.io.matlab import varmats_from_mat

from dbrefocus.engine.acquisition.description import MAX_SAMPLES, check_size
from dbrefocus.engine.runtime.limits import check_memory
from dbrefocus.errors import InputError
from dbrefocus.io import names
from dbrefocus.io.result_group import GROUP_NAME, add_result_group
from dbrefocus.io.source import Source, check_metadata_size, get_matlab_shape, read_matlab_frame
from dbrefocus.io.variables import (
    Variable,
    has_scan_shape,
    is_pickled_none,
    list_array_variables,
    list_hdf5_variables,
    list_pickle_variables,
)

_MATLAB_AXES = "(sample, receiver, transmit, frame)"
_NUMPY_AXES = "(frame, transmit, sample, receiver)"
_ZEA_AXES = "(frame, transmit, sample, receiver, 1 for RF or 2 for IQ)"
_MAX_PICKLE_BYTES = 2**24  # the prefix of a pickle that is searched for variable names
_MAT_HEADER_BYTES = 136  # the file header (128 bytes) and the first variable's tag (8 bytes)
_MATLAB_NON_NUMERIC = "struct", "cell", "char", "sparse", "object", "function"

type Shape = tuple[int, ...]


def read_npz(path: Path) -> Source:
    """Return the `Source` for a NumPy `.npz` file, which is loaded whole without unpickling."""
    headers, pickles = _read_npz_headers(path)
    variable_names = names.match_variable_names(headers)
    for name in variable_names.values():
        _, dtype = headers[name]
        if dtype.kind not in "biufc":
            raise InputError(f"{name} must hold numbers, not {dtype}")
    shapes = {key: headers[name][0] for key, name in variable_names.items()}
    axes = _check_sizes(shapes, _NUMPY_AXES)
    axis_sizes = _list_axis_sizes(shapes)
    unread_variables: list[Variable] = []
    with np.load(path, allow_pickle=False) as archive:
        values = {key: archive[name] for key, name in variable_names.items()}
        for name in sorted(headers.keys() - set(variable_names.values())):
            shape, dtype = headers[name]
            if name in pickles:
                unread_variables += [(f"{name}.{field}", None) for field in dtype.names or ()]
                unread_variables += list_pickle_variables(name, pickles[name])
            elif dtype.names or has_scan_shape(shape, dtype, axis_sizes):
                check_memory(f"loading {name}", dtype.itemsize * math.prod(shape))
                unread_variables += list_array_variables(name, archive[name], axis_sizes)
    raw_data = values.pop("raw_data")
    has_iq_axis = (
        raw_data.dtype.kind != "c" and raw_data.shape[-1] == 2 and np.any(values.get("is_iq"))
    )
    if has_iq_axis and raw_data.ndim < 5:  # the frame layout of the Python API
        raw_data = raw_data.reshape((1, 1, 1, *raw_data.shape)[-5:])
        axes = _ZEA_AXES
    if raw_data.ndim == 5:
        raw_data = _drop_rf_axis(raw_data)
    else:
        raw_data = raw_data.reshape((1, 1, *raw_data.shape)[-4:])
    source = build_in_memory_source("NumPy", raw_data, {}, axes)
    return _add_variables(source, values, variable_names, unread_variables)


def _read_npz_headers(
    path: Path,
) -> tuple[dict[str, tuple[Shape, np.dtype[Any]]], dict[str, bytes]]:
    """Return each member's (shape, dtype), and the first bytes of each pickled member.

    A member that stores None gets no header, so it counts as absent.
    """
    headers = {}
    pickles = {}
    with zipfile.ZipFile(path) as archive:
        for filename in (name for name in archive.namelist() if name.endswith(".npy")):
            name = filename.removesuffix(".npy")
            with archive.open(filename) as member:
                if np.lib.format.read_magic(member) == (1, 0):
                    shape, _, dtype = np.lib.format.read_array_header_1_0(member)
                else:
                    shape, _, dtype = np.lib.format.read_array_header_2_0(member)
                if dtype.hasobject:
                    pickles[name] = member.read(_MAX_PICKLE_BYTES)
            if name not in pickles or not is_pickled_none(pickles[name]):
                headers[name] = shape, dtype
    return headers, pickles


def split_mat_variables(path: Path) -> dict[str, BytesIO]:
    """Return each variable of a MATLAB file (up to v7) as an in-memory MAT file, by name."""
    check_memory("reading the file", 2 * path.stat().st_size)
    with path.open("rb") as file:
        variables = varmats_from_mat(file)
    if variables:
        # Without this check, the variables after a truncated one would be treated as absent.
        name, stream = variables[-1]
        header = stream.read(_MAT_HEADER_BYTES)
        is_little_endian = header[126:128] == b"IM"
        declared_bytes = int.from_bytes(header[132:], "little" if is_little_endian else "big")
        if _count_bytes(stream) < _MAT_HEADER_BYTES + declared_bytes:
            raise EOFError(f"it ends in the middle of {name}")
    # The data of MATLAB objects have no name. Before SciPy 1.18, the objects have none either.
    return {name: stream for name, stream in variables if name not in ("", "None")}


def _count_bytes(stream: BytesIO) -> int:
    """Return the length of `stream`, and rewind it.

    This avoids `getbuffer`: a view that a traceback keeps alive makes closing `stream` fail.
    """
    byte_count = stream.seek(0, SEEK_END)
    stream.seek(0)
    return byte_count


def _read_mat_header(stream: BytesIO) -> tuple[Shape, str]:
    """Return a variable's shape and MATLAB class."""
    try:
        return whosmat(stream)[0][1:]
    except TypeError:  # an object, such as a string or a table, stores no shape
        return (), "object"


def read_mat(variable_streams: Mapping[str, BytesIO]) -> Source:
    """Return the `Source` for a MATLAB file up to v7, from the output of `split_mat_variables`."""
    variable_names = names.match_variable_names(variable_streams)
    headers = {name: _read_mat_header(stream) for name, stream in variable_streams.items()}
    matched_headers = {key: headers[name] for key, name in variable_names.items()}
    for key, (_, matlab_class) in matched_headers.items():
        if matlab_class in _MATLAB_NON_NUMERIC:
            raise InputError(
                f"{variable_names[key]} must be a plain array of numbers, not a {matlab_class}"
            )
    shapes = {key: shape for key, (shape, _) in matched_headers.items()}
    axes = _check_sizes(shapes, _MATLAB_AXES)
    axis_sizes = _list_axis_sizes(shapes)
    unread_variables: list[Variable] = []
    for name in sorted(headers.keys() - set(variable_names.values())):
        shape, matlab_class = headers[name]
        is_candidate = matlab_class == "cell" or matlab_class not in _MATLAB_NON_NUMERIC
        if matlab_class == "struct" or (
            is_candidate and has_scan_shape(shape, np.dtype(float), axis_sizes)
        ):
            check_memory(f"loading {name}", 16 * _count_bytes(variable_streams[name]))
            array = loadmat(variable_streams[name])[name]
            unread_variables += list_array_variables(name, array, axis_sizes)
    values = {key: loadmat(variable_streams[name])[name] for key, name in variable_names.items()}
    raw_data = values.pop("raw_data")
    # MATLAB stores whole doubles in the smallest integer type, which may be an unsigned one.
    _, raw_class = matched_headers["raw_data"]
    if raw_class == "double" and raw_data.dtype.kind == "u":
        raw_data = raw_data.astype(np.float32)
    if raw_data.ndim == 5:
        raw_data = _drop_rf_axis(raw_data)
    else:
        raw_data = raw_data.reshape((*raw_data.shape, 1, 1)[:4]).transpose(3, 2, 0, 1)
    source = build_in_memory_source("MATLAB", raw_data, {}, axes)
    return _add_variables(source, _convert_matlab_indices(values), variable_names, unread_variables)


def read_mat_73(file: h5py.File) -> Source:
    """Return the `Source` for a MATLAB v7.3 file, which is HDF5 with the axes reversed.

    Frames are read on demand, so `file` must stay open.
    """
    variable_names = names.match_variable_names(list(file))
    datasets = {key: file[name] for key, name in variable_names.items()}
    for key, dataset in datasets.items():
        _check_plain_array(variable_names[key], dataset)
    shapes = {key: dataset.shape[::-1] for key, dataset in datasets.items()}
    axes = _check_sizes(shapes, _MATLAB_AXES, is_loaded_whole=False)
    axis_sizes = _list_axis_sizes(shapes)
    is_result = f"{GROUP_NAME}/format_version" in file
    unread_variables: list[Variable] = []
    for name in sorted(set(file) - set(variable_names.values())):
        # Names that start with # are internal to MATLAB.
        if not name.startswith("#") and not (is_result and name == GROUP_NAME):
            unread_variables += list_hdf5_variables(name, file[name], axis_sizes)
    raw_data = datasets.pop("raw_data")
    is_complex = raw_data.dtype.names == ("real", "imag")

    def read_frame(frame_index: int, transmit_indices: list[int]) -> NDArray[Any]:
        if raw_data.ndim == 5:
            samples = _drop_rf_axis(raw_data[:, :, :, transmit_indices, frame_index].T)
        else:
            samples = read_matlab_frame(raw_data, frame_index, transmit_indices)
        return np.stack([samples["real"], samples["imag"]], axis=-1) if is_complex else samples

    values = {
        key: dataset[()].T
        for key, dataset in datasets.items()
        if not dataset.attrs.get("MATLAB_empty")
    }
    shape = raw_data.shape[:0:-1] if raw_data.ndim == 5 else get_matlab_shape(raw_data)
    has_iq_axis = raw_data.ndim == 5 and raw_data.shape[0] == 2
    _check_iq_representation(has_iq_axis, is_complex)
    dtype = raw_data.dtype[0] if is_complex else raw_data.dtype
    source = Source(
        format="MATLAB v7.3",
        shape=shape,
        is_iq=is_complex or has_iq_axis,
        dtype=dtype,
        read_frame=read_frame,
        scan_values={},
        axes_description=axes,
    )
    source = _add_variables(
        source, _convert_matlab_indices(values), variable_names, unread_variables
    )
    return add_result_group(source, file[GROUP_NAME]) if is_result else source


def _check_plain_array(name: str, item: Any) -> None:
    if not isinstance(item, h5py.Dataset) or item.dtype.kind == "O":
        raise InputError(f"{name} must be a plain array of numbers, not a struct or a cell")
    if item.attrs.get("MATLAB_class") in (b"char", b"string"):
        raise InputError(f"{name} must be a plain array of numbers, not text")


def build_in_memory_source(
    format_name: str, raw_data: NDArray[Any], scan_values: Mapping[str, Any], axes_description: str
) -> Source:
    """Return a `Source` for samples that are already in memory.

    Args:
        format_name: The value of `Source.format`.
        raw_data: (frame, transmit, sample, receiver), optionally with I and Q along a fifth axis.
        scan_values: Arrays under zea's keys. `initial_times` and `tx_apodizations` have defaults.
        axes_description: The axis order of the original data, for error messages.
    """
    n_frames, n_transmits, n_samples, n_receivers = raw_data.shape[:4]
    is_complex = raw_data.dtype.kind == "c"
    has_iq_axis = raw_data.ndim == 5
    _check_iq_representation(has_iq_axis, is_complex)
    return Source(
        format=format_name,
        shape=(n_frames, n_transmits, n_samples, n_receivers),
        is_iq=is_complex or has_iq_axis,
        dtype=raw_data.real.dtype,
        read_frame=lambda frame_index, transmit_indices: raw_data[frame_index, transmit_indices],
        scan_values=_fill_defaults(scan_values),
        axes_description=axes_description,
    )


def _check_iq_representation(has_iq_axis: bool, is_complex: bool) -> None:
    if has_iq_axis and is_complex:
        raise InputError("raw_data is complex and also has I and Q along a last axis: use one")


def _drop_rf_axis(samples: NDArray[Any]) -> NDArray[Any]:
    return samples[..., 0] if samples.shape[-1] == 1 else samples


def _add_variables(
    source: Source,
    variables: Mapping[str, NDArray[Any]],
    variable_names: Mapping[str, str],
    unread_variables: list[Variable],
) -> Source:
    """Return `source` with `variables` converted to zea's shapes and definitions.

    `variables` and `variable_names` map each key to its values and to its name in the file.
    """
    names.check_nested_variables((path for path, _ in unread_variables), variable_names)
    transmit_count = source.shape[1]
    values = {}
    for key, array in variables.items():
        # A vector may be a row or a column, and so may the table of a single transmit.
        is_table = key in (*names.TABLE_KEYS, "listening")
        is_vector = not is_table or (transmit_count == 1 and array.shape[1:] == (1,))
        if array.size:
            values[key] = array.squeeze() if is_vector else array
    if "is_iq" in values and bool(values.pop("is_iq").any()) != source.is_iq:
        raise InputError(
            f"is_iq is {not source.is_iq}, but raw_data is "
            + ("IQ" if source.is_iq else "real, with no last axis of I and Q")
        )
    if variable_names.get("t_peak", "").lower() == "pulse_delay_s":  # which includes the lens
        values.pop("lens_thickness", None)
    source = replace(source, scan_values=values)
    key = "time_to_next_transmit"
    has_api_intervals = key in values and variable_names[key].lower() != key
    if has_api_intervals or "frame_period_s" in values:
        values[key] = _compute_intervals_s(source)
    filled = _fill_defaults(values)
    default_keys = frozenset(filled.keys() - values.keys())
    return replace(
        source,
        scan_values=filled,
        unread_variables=dict(unread_variables),
        default_keys=default_keys,
    )


def _compute_intervals_s(source: Source) -> NDArray[np.float64]:
    """Convert the API's intervals and `frame_period_s` to zea's `time_to_next_transmit`.

    In zea's definition, the last interval lasts until the next frame.
    """
    key = "time_to_next_transmit"
    transmit_count = source.shape[1]
    period_s = source.read_scalar("frame_period_s", 0.0)
    if key in source.scan_values:
        input_intervals_s = source.read_array(key)
    else:
        input_intervals_s = np.array(period_s / transmit_count)
    if input_intervals_s.ndim == 2 or (transmit_count == 1 and not period_s):
        return input_intervals_s
    if input_intervals_s.size not in (1, transmit_count):
        raise InputError(
            f"{key} has {input_intervals_s.size} values, but there are {transmit_count} transmits"
        )
    intervals_s = np.resize(input_intervals_s, transmit_count - 1)
    # Without a period, frames are taken to follow each other with no pause.
    period_s = period_s or np.ptp(np.r_[0, intervals_s.cumsum()]) + np.median(np.abs(intervals_s))
    return np.r_[intervals_s, period_s - intervals_s.sum()]


def _fill_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with defaults: records start at 0 s, and elements with a delay fire."""
    filled = {"initial_times": np.zeros(())} | dict(values)
    if "tx_apodizations" not in filled and "t0_delays" in filled:
        filled["tx_apodizations"] = np.isfinite(filled["t0_delays"].astype(float))
    return filled


def _check_sizes(shapes: Mapping[str, Shape], axes: str, is_loaded_whole: bool = True) -> str:
    """Validate the variables' `shapes`, by key, and return the axis description of raw_data.

    That is `axes`, the format's own order, unless raw_data has zea's five axes.
    """
    if "raw_data" not in shapes:
        raise InputError(f"it has no variable raw_data, which holds the samples as {axes}")
    shape = shapes["raw_data"]
    if len(shape) == 5 and shape[4] in (1, 2):
        shape = shape[:4]
        axes = _ZEA_AXES
    if not 2 <= len(shape) <= 4:
        raise InputError(f"raw_data has shape {shape}, not {axes} or {_ZEA_AXES}")
    # Only upper limits are checked here. A short axis may mean swapped axes, reported later.
    if max(shape) > MAX_SAMPLES:
        if axes == _MATLAB_AXES:
            n_samples, n_receivers, n_transmits = (*shape, 1)[:3]
        else:
            n_transmits, n_samples, n_receivers = (1, 1, *shape)[-3:]
        check_size(n_transmits, n_samples, n_receivers)
    check_memory("loading raw_data", 16 * is_loaded_whole * math.prod(shape))
    for key in shapes.keys() - {"raw_data"}:
        check_metadata_size(key, shapes[key])
    return axes


def _list_axis_sizes(shapes: Mapping[str, Shape]) -> set[int]:
    """Return the lengths that an axis of a scan value can have."""
    return {*shapes["raw_data"], *shapes.get("probe_geometry", ())}


def _convert_matlab_indices(values: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Return `values` with `rx_aperture_indices` converted from 1-based to 0-based."""
    return {
        key: array.astype(float) - 1 if key == "rx_aperture_indices" else array
        for key, array in values.items()
    }
