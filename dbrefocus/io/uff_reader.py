"""Reader for channel data in UFF, the format of the UltraSound ToolBox (USTB).

In UFF, time zero is when the peak of a wave's pulse crosses the origin.
"""

from dataclasses import replace
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from dbrefocus.engine.acquisition.description import check_size
from dbrefocus.errors import InputError
from dbrefocus.io.result_group import GROUP_NAME, add_result_group
from dbrefocus.io.source import (
    Array,
    Source,
    check_metadata_size,
    get_matlab_shape,
    read_matlab_frame,
    select_track_index,
)

#: The object in a result to which its `dbrefocus` group belongs.
RESULT_OBJECT_NAME = "channel_data"


def list_channel_data_names(file: h5py.File) -> list[str]:
    """Return the names of the `uff.channel_data` objects in the root of `file`."""
    classes = {name: np.ravel(file[name].attrs.get("class", ""))[0] for name in file}
    return [
        name
        for name, class_name in classes.items()
        if class_name in ("uff.channel_data", b"uff.channel_data")
    ]


def read_uff(file: h5py.File, track: str | None) -> Source:
    """Return the `Source` for the channel data named `track`, which is optional if there is one.

    Frames are read on demand, so `file` must stay open.
    """
    from pyuff_ustb import Uff

    names = list_channel_data_names(file)
    name = names[select_track_index(names, track)]
    data = file[name]["data"]
    components = [data["real"], data["imag"]] if isinstance(data, h5py.Group) else [data]
    axes = "(sample, receiver, wave, frame)"
    if not 2 <= components[0].ndim <= 4:
        raise InputError(f"data has shape {components[0].shape[::-1]}, not {axes}")
    shape = get_matlab_shape(components[0])
    check_size(*shape[1:])
    file[name].visititems(_check_item_size)
    channel_data = Uff(file.filename).read(name)
    values = _read_scan_values(channel_data, file[name])
    carrier_hz = float(channel_data.modulation_frequency or 0)
    is_iq = len(components) == 2
    if bool(carrier_hz) != is_iq:
        raise InputError(
            f"modulation_frequency is {carrier_hz:g} Hz: "
            "complex data need a modulation_frequency, and real data must have none"
        )
    carrier_phasor = np.exp(2j * np.pi * carrier_hz * float(channel_data.initial_time or 0))

    def read_frame(frame_index: int, transmit_indices: list[int]) -> NDArray[Any]:
        real = read_matlab_frame(components[0], frame_index, transmit_indices)
        if not is_iq:
            return real
        imag = read_matlab_frame(components[1], frame_index, transmit_indices)
        return (real + 1j * imag) * carrier_phasor

    source = Source(
        format="UFF",
        shape=shape,
        is_iq=is_iq,
        dtype=components[0].dtype,
        read_frame=read_frame,
        scan_values=values,
        axes_description=axes,
        track=name if len(names) > 1 else None,
    )
    if GROUP_NAME in file[name]:  # format version 1, with times relative to the pulse peak
        return add_result_group(source, file[name][GROUP_NAME])
    if name != RESULT_OBJECT_NAME or GROUP_NAME not in file:
        return source
    source = add_result_group(source, file[GROUP_NAME])
    start_times_s = values["initial_times"] + source.read_scalar("clock_offset_s")
    return replace(source, scan_values={**source.scan_values, "initial_times": start_times_s})


def _check_item_size(path: str, item: Any) -> None:
    if not path.startswith(("data", GROUP_NAME)):
        check_metadata_size(path, getattr(item, "shape", ()))


def _read_scan_values(channel_data: Any, group: h5py.Group) -> dict[str, Array]:
    """Return the values of `channel_data` under zea's keys. `group` is its HDF5 group."""
    for key in ("probe", "sequence", "sound_speed"):
        if getattr(channel_data, key) is None:
            raise InputError(f"{key} is missing")
    probe = channel_data.probe
    pulse = channel_data.pulse
    waves = channel_data.sequence
    waves = waves if isinstance(waves, list) else [waves]
    sequence = group["sequence"]
    is_single_wave = "source" in sequence
    wave_groups = [sequence] if is_single_wave else [sequence[name] for name in sorted(sequence)]
    paths_m = []
    apodization = []
    for wave, wave_group in zip(waves, wave_groups, strict=True):
        path_m, weights = _compute_transmit_geometry(wave, wave_group, probe.xyz)
        paths_m.append(path_m)
        apodization.append(weights)
    # The delays use the sound speed of each wave, which may differ from that of the medium.
    speeds_m_s = np.array([[float(wave.sound_speed)] for wave in waves])
    delays_s = np.array([float(wave.delay or 0) for wave in waves])
    firing_times_s = np.array(paths_m) / speeds_m_s
    if (np.count_nonzero(apodization, axis=1) == 1).all():
        # Multistatic data: move each transmit's time zero to the firing of its only element.
        active_times_s = firing_times_s[np.array(apodization) != 0]
        firing_times_s = 0 * firing_times_s
        delays_s = (delays_s - active_times_s).round(12)
    values = {
        "probe_geometry": probe.xyz,
        "element_width": np.median(probe.width),
        "t0_delays": firing_times_s,
        "tx_apodizations": apodization,
        "initial_times": (channel_data.initial_time or 0) + delays_s,
        "sampling_frequency": channel_data.sampling_frequency,
        "center_frequency": pulse and pulse.center_frequency,
        "demodulation_frequency": channel_data.modulation_frequency,
        "sound_speed": channel_data.sound_speed,
        "time_to_next_transmit": 1 / channel_data.PRF if channel_data.PRF else None,
        "t_peak": 0,
    }
    return {key: np.array(value, float) for key, value in values.items() if value is not None}


def _compute_transmit_geometry(
    wave: Any, wave_group: h5py.Group, elements_m: Array
) -> tuple[Array, Array]:
    """Return each element's path from time zero to its firing, in metres, and its apodization."""
    source = wave.source
    wave_apodization = wave.apodization
    if source is None or wave.wavefront.name == "photoacoustic":
        raise InputError("a wave has no source or is photoacoustic, so no element fires")
    azimuth = float(source.azimuth)
    elevation = float(source.elevation)
    cos_elevation = np.cos(elevation)
    direction = np.array(
        [np.sin(azimuth) * cos_elevation, np.sin(elevation), np.cos(azimuth) * cos_elevation]
    )
    is_active = np.ones(len(elements_m), dtype=bool)
    if wave.wavefront.name == "plane" or np.isinf(source.distance):
        path_m = elements_m @ direction
    else:
        source_m = source.distance * direction
        distances_m = np.linalg.norm(elements_m - source_m, axis=1)
        path_m = (distances_m - abs(source.distance)) * (1 if source_m[2] < -1e-8 else -1)
        if distances_m.min() < 1e-6:  # a source on an element means that only that element fires
            is_active = distances_m == distances_m.min()
    if wave_apodization is not None:
        vector = wave_apodization.apodization_vector
        if np.size(vector) == len(elements_m):
            return path_m, np.ravel(vector)
    weights = wave_group.get("apodization_values")
    if getattr(weights, "size", 0) == len(elements_m):
        return path_m, np.ravel(weights[()])
    window = wave_apodization.window if is_active.all() and wave_apodization is not None else None
    if window and window.name != "none":
        raise InputError(
            f"a wave's apodization is a {window.name} window, which does not say how "
            "strongly each element fired: save its values as apodization_vector"
        )
    return path_m, is_active.astype(float)
