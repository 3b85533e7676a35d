"""Reader for zea's HDF5 files, in both the track layout and the earlier flat layout."""

from dataclasses import replace
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from dbrefocus.errors import InputError
from dbrefocus.io.names import match_variable_names
from dbrefocus.io.source import Array, Source, check_metadata_size, select_track_index
from dbrefocus.io.variables import list_hdf5_variables

_INHERITED_ATTRIBUTES = "description", "us_machine", "acquisition_time"
_INHERITED_GROUPS = "probe", "metadata"
_AXES = "(frame, transmit, sample, receiver, 1 for RF or 2 for IQ)"
_LEGACY_LENS_SPEED_M_S = 1000.0  # zea's assumption for a lens specified in wavelengths


def read_zea(file: h5py.File, track: str | None) -> Source:
    """Return the `Source` for the track labelled `track`, which is optional if there is one.

    Frames are read on demand, so `file` must stay open.
    """
    is_flat = "tracks" not in file
    names = sorted(file.get("tracks", ()), key=lambda name: (len(name), name))
    groups = [file] if is_flat else [file["tracks"][name] for name in names]
    if not groups:
        raise InputError("its 'tracks' group is empty")
    labels = [_read_label(group, f"track_{index}") for index, group in enumerate(groups)]
    track_index = _select_receiving_track(groups, labels, track)
    group = groups[track_index]
    raw_data = group.get("data/raw_data")
    if not isinstance(raw_data, h5py.Dataset) or raw_data.shape is None:
        raise InputError("data/raw_data is missing")
    if raw_data.ndim != 5 or raw_data.shape[4] not in (1, 2):
        raise InputError(f"raw_data has shape {raw_data.shape}, not {_AXES}")
    is_iq = raw_data.shape[4] == 2

    def read_frame(frame_index: int, transmit_indices: list[int]) -> NDArray[Any]:
        samples = raw_data[frame_index, transmit_indices]
        return samples if is_iq else samples[..., 0]

    values, unread_variables = _collect_scan_values(file, group, raw_data.shape)
    source = Source(
        format="zea, before 0.1" if is_flat else "zea",
        shape=raw_data.shape[:4],
        is_iq=is_iq,
        dtype=raw_data.dtype,
        read_frame=read_frame,
        scan_values=values,
        axes_description=_AXES,
        track=labels[track_index] if len(labels) > 1 or "label" in group else None,
        attributes={name: file.attrs[name] for name in _INHERITED_ATTRIBUTES if name in file.attrs},
        groups={
            name: file[name] for name in _INHERITED_GROUPS if isinstance(file.get(name), h5py.Group)
        },
        unread_variables=unread_variables,
    )
    # `source` refers to `values`, so the in-place updates below apply to it.
    if is_flat:
        values |= _convert_legacy_values(source)
    if "track_schedule" in file and all(
        "scan/time_to_next_transmit" in track_group for track_group in groups
    ):
        times_s, end_s = _compute_scheduled_times_s(file["track_schedule"], groups, track_index)
        values["time_to_next_transmit"] = np.diff(times_s, append=end_s + times_s[0])
        source = replace(source, first_transmit_s=float(times_s[0]))
    return source


def _select_receiving_track(groups: list[h5py.Group], labels: list[str], track: str | None) -> int:
    """Return the index of `track` in `labels`. Transmit-only tracks cannot be selected."""
    receiving_labels = [
        label for label, group in zip(labels, groups, strict=True) if not _is_transmit_only(group)
    ]
    if track in labels and track not in receiving_labels:
        raise InputError(f"track {track!r} only transmits, and holds no echoes")
    candidates = receiving_labels or labels
    return labels.index(candidates[select_track_index(candidates, track)])


def _collect_scan_values(
    file: h5py.File, group: h5py.Group, raw_shape: tuple[int, ...]
) -> tuple[dict[str, Any], dict[str, NDArray[Any] | None]]:
    """Return the `Source.scan_values` and `Source.unread_variables` of the track `group`."""
    values: dict[str, Any] = {}
    for container in (file.get("probe"), group.get("scan")):
        if isinstance(container, h5py.Group):
            values.update(container)
    variable_names = match_variable_names(values, accepts_api_names=False)
    geometry_shape = getattr(values.get("probe_geometry"), "shape", None) or ()
    axis_sizes = {*raw_shape, *geometry_shape}
    unread_variables = {
        path: array
        for name in sorted(values.keys() - set(variable_names.values()))
        for path, array in list_hdf5_variables(name, values[name], axis_sizes)
    }
    values |= {key: values[name] for key, name in variable_names.items()}
    return {**file.get("custom/dbrefocus", {}), **values}, unread_variables


def _is_transmit_only(group: h5py.Group) -> bool:
    return "transmit_only" in group and "data/raw_data" not in group


def _compute_scheduled_times_s(
    schedule: h5py.Dataset, groups: list[h5py.Group], index: int
) -> tuple[Array, float]:
    """Return the firing times of track `index`, and the end time of the whole schedule.

    In a file with a schedule, `time_to_next_transmit` is the time to the next one of any track.
    """
    check_metadata_size("track_schedule", schedule.shape)
    track_indices = np.ravel(schedule[()])
    intervals_s = np.zeros(len(track_indices))
    for track_index, group in enumerate(groups):
        dataset = group["scan/time_to_next_transmit"]
        check_metadata_size("time_to_next_transmit", dataset.shape)
        is_in_track = track_indices == track_index
        intervals_s[is_in_track] = np.resize(dataset[()], np.count_nonzero(is_in_track))
    return (intervals_s.cumsum() - intervals_s)[track_indices == index], float(intervals_s.sum())


def _read_label(group: h5py.Group, default: str) -> str:
    if "label" not in group:
        return default
    check_metadata_size("label", group["label"].shape)
    label = np.ravel(group["label"][()])[0]
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def _convert_legacy_values(source: Source) -> dict[str, Any]:
    """Return the values of a flat file that need converting to the current definitions.

    Flat files store each distinct waveform once, and specify the lens in wavelengths.
    """
    values = source.scan_values
    converted = {}
    for key in ("waveforms_one_way", "waveforms_two_way"):
        if key in values and "tx_waveform_indices" in values:
            converted[key] = _expand_waveforms(source, key)
    if "lens_correction" in values:
        lens_wavelengths = source.read_scalar("lens_correction")
        one_way_s = lens_wavelengths / source.read_array("center_frequency").mean()
        converted["lens_thickness"] = np.array(one_way_s * _LEGACY_LENS_SPEED_M_S)
        converted["lens_sound_speed"] = np.array(_LEGACY_LENS_SPEED_M_S)
    return converted


def _expand_waveforms(source: Source, key: str) -> NDArray[Any]:
    """Return (transmit, sample): the waveform of each transmit, zero-padded to the longest."""
    stored = source.scan_values[key]
    indices = source.read_array("tx_waveform_indices").ravel().astype(int)
    is_group = isinstance(stored, h5py.Group)
    waveforms = [stored[name] for name in sorted(stored)] if is_group else source.read_array(key)
    max_length = max(map(len, waveforms))
    check_metadata_size(key, (len(indices), max_length))
    selected = [waveforms[index] for index in indices]
    return np.stack(
        [np.pad(np.ravel(waveform), (0, max_length - len(waveform))) for waveform in selected]
    )
