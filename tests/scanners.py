"""Verasonics and ARRUS data structures in their documented layouts, with simulated echoes."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import h5py
import numpy as np
import torch

from dbrefocus.engine.sequences import with_sequence
from dbrefocus.simulation.simulator import simulate
from tests.support import make_probe, make_small_wire_scene

PERIOD_S = 0.25e-6
WAVELENGTH_M = 0.385e-3
N_ELEMENTS = 12
_CHANNEL_COUNT = 16
#: The zero-based receive channel of each element.
CONNECTOR_CHANNELS = np.random.default_rng(0).permutation(_CHANNEL_COUNT)[:N_ELEMENTS]
_PEAK_ADC_COUNT = 4000


def make_scanner_acquisition(kind="rf", n_transmits=3):
    """Return the diverging-wave acquisition that the structures in this module describe."""
    n_samples, sampling_frequency_hz = {
        "rf": (512, 16e6),
        "iq": (128, 4e6),
        "bandpass": (192, 16e6 / 3),
    }[kind]
    probe = replace(
        make_probe(N_ELEMENTS, kind, pulse_delay_s=3.5 * PERIOD_S),
        n_samples=n_samples,
        sampling_frequency_hz=sampling_frequency_hz,
        start_times_s=np.full(N_ELEMENTS, 10 * PERIOD_S),
    )
    return with_sequence(probe, "diverging", n_transmits)


def simulate_adc_counts(acquisition, gain=1):
    """Return int16 counts as (transmit, sample, element), with a last axis of I and Q for IQ.

    `gain` is a scalar or one factor per sample.
    """
    time_gain = torch.as_tensor(gain).reshape(-1, 1).float()
    frame = simulate(make_small_wire_scene(), acquisition) * time_gain
    frame = torch.view_as_real(frame) if acquisition.is_iq else frame
    return (frame * (_PEAK_ADC_COUNT / frame.abs().max())).round().short().numpy()


def simulate_quadrature_counts(acquisition):
    """Return two frames of int16 IQ counts of one scene, stacked on the first axis.

    In the first, Q is sampled a quarter of a period after I, as a Vantage does. In the second, I
    and Q are simultaneous.
    """
    frame = simulate(make_small_wire_scene(), acquisition)
    delayed = replace(acquisition, start_times_s=acquisition.start_times_s + PERIOD_S / 4)
    # The phase of the delayed frame refers to its first sample; -1j refers it to that of `frame`.
    delayed_frame = -1j * simulate(make_small_wire_scene(), delayed)
    frames = torch.stack([torch.complex(frame.real, delayed_frame.imag), frame])
    scale = _PEAK_ADC_COUNT / frame.abs().max()
    return torch.view_as_real(frames * scale).round().short().numpy()


def _build_receive_sequence(acquisition, frames, mode, ensemble_size):
    """Return the receive buffer as (row, channel, buffer frame), `Receive` and `Event`."""
    rows_per_sample = 1 + acquisition.is_iq
    rows_per_record = acquisition.n_samples * rows_per_sample
    unused_row_count = 77
    row_count = rows_per_record * acquisition.n_transmits * ensemble_size + unused_row_count
    buffer = np.zeros((row_count, _CHANNEL_COUNT, len(frames) // ensemble_size), np.int16)
    receives = []
    events = []
    for frame_index, frame in enumerate(frames):
        buffer_frame_index, ensemble_index = divmod(frame_index, ensemble_size)
        for transmit_index, record in enumerate(frame):
            start_row = (ensemble_index * len(frame) + transmit_index) * rows_per_record
            end_row = start_row + rows_per_record
            if acquisition.is_iq:  # rows alternate between I and -Q
                record = (record * [1, -1]).transpose(0, 2, 1).reshape(rows_per_record, -1)
            buffer[start_row:end_row, CONNECTOR_CHANNELS, buffer_frame_index] = record
            receives.append(
                {
                    "Apod": np.ones(N_ELEMENTS),
                    "startDepth": 5.0,
                    "TGC": 1.0,
                    "bufnum": 1.0,
                    "framenum": buffer_frame_index + 1.0,
                    "sampleMode": mode,
                    "mode": 0.0,
                    "decimSampleRate": 16.0,
                    "demodFrequency": 4.0,
                    "startSample": start_row + 1.0,
                    "quadDecim": 16e6 / acquisition.sampling_frequency_hz / rows_per_sample,
                    "endSample": float(end_row),
                }
            )
            events.append(
                {"tx": transmit_index + 1.0, "rcv": float(len(receives)), "seqControl": 1.0}
            )
        events.append({"tx": 0.0, "rcv": 0.0, "seqControl": 2.0})
    return buffer, receives, [event | {"info": "event"} for event in events]


def build_verasonics_workspace(
    acquisition, frames, units="wavelengths", mode="NS200BW", ensemble_size=1
):
    """Return the variables of a Verasonics workspace, by name.

    The pulse peaks after 1.5 periods, and the lens delays it by one period each way.

    Args:
        frames: Counts from `simulate_adc_counts`. They fill the receive buffer in order.
        units: `Trans.units`, "wavelengths" or "mm".
        mode: `Receive.sampleMode`.
        ensemble_size: The number of `frames` in each frame of the buffer.
    """
    unit_m = 1e-3 if units == "mm" else WAVELENGTH_M
    buffer, receives, events = _build_receive_sequence(acquisition, frames, mode, ensemble_size)
    buffer_frame_count = float(buffer.shape[2])
    buffer_cells = np.empty((1, 1), object)
    buffer_cells[0, 0] = buffer.squeeze()
    element_angles = np.zeros((N_ELEMENTS, 2))
    return {
        "RcvData": buffer_cells,
        "Trans": {
            "units": units,
            "frequency": 4.0,
            "ConnectorES": np.arange(1.0, N_ELEMENTS + 1)[:, None],
            "Connector": CONNECTOR_CHANNELS[:, None] + 1.0,
            "ElementPos": np.c_[acquisition.element_positions_m / unit_m, element_angles],
            "elementWidth": acquisition.effective_width_m / unit_m,
            "lensCorrection": WAVELENGTH_M / unit_m,
        },
        "Resource": {
            "Parameters": {"speedOfSound": 1540.0},
            "RcvBuffer": {"numFrames": buffer_frame_count, "lastFrame": buffer_frame_count},
        },
        "TW": [{"type": "parametric", "Parameters": np.array([4, 0.67, 2, 1]), "peak": 1.5}],
        "TX": [
            {"waveform": 1.0, "Apod": apodization, "Delay": delays_s / PERIOD_S}
            for apodization, delays_s in zip(
                acquisition.apodization, acquisition.delays_s, strict=True
            )
        ],
        "Receive": receives,
        "Event": events,
        "TGC": {"Waveform": np.zeros(512)},
        "SeqControl": [
            {"command": "timeToNextAcq", "argument": 200.0},
            {"command": "jump", "argument": 1.0},
        ],
    }


def _build_struct_array(structs):
    """Return a list of dictionaries as the record array that SciPy saves as a struct array."""
    field_names = list(structs[0])
    records = np.empty((1, len(structs)), [(name, object) for name in field_names])
    for index, fields in enumerate(structs):
        records[0, index] = tuple(fields[name] for name in field_names)
    return records


def save_workspace_v7(path, variables):
    """Write `variables` as a compressed MATLAB 7 file and return `path`."""
    from scipy.io import savemat

    matlab_variables = {
        name: _build_struct_array(value) if isinstance(value, list) else value
        for name, value in variables.items()
    }
    savemat(path, matlab_variables, do_compression=True)
    return path


def save_workspace_v73(path, variables):
    """Write `variables` as a MATLAB 7.3 (HDF5) file and return `path`."""
    reference_numbers = itertools.count()

    def write_references(group, name, values):
        targets = group.file["#refs#"]
        references = [
            write_value(targets, f"r{next(reference_numbers)}", value).ref for value in values
        ]
        return group.create_dataset(name, data=np.array(references, h5py.ref_dtype)[:, None])

    def write_value(group, name, value):
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if isinstance(value, dict):
            item = group.create_group(name)
            matlab_class = "struct"
            for key, field in value.items():
                write_value(item, key, field)
        elif isinstance(value, list):
            item = group.create_group(name)
            matlab_class = "struct"
            for key in value[0]:
                write_references(item, key, [fields[key] for fields in value])
        elif isinstance(value, str):
            code_units = np.uint16([[ord(character)] for character in value])
            item = group.create_dataset(name, data=code_units)
            matlab_class = "char"
        elif np.asarray(value).dtype.hasobject:
            item = write_references(group, name, value.ravel())
            matlab_class = "cell"
        else:
            item = group.create_dataset(name, data=np.atleast_2d(value).T)
            matlab_class = "int16" if item.dtype == np.int16 else "double"
        item.attrs["MATLAB_class"] = np.bytes_(matlab_class)
        return item

    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_group("#refs#")
        for name, value in variables.items():
            write_value(file, name, value)
    with open(path, "r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


def _build_arrus_buffer(acquisition, frames):
    """Return the raw buffer of a batch of `frames`, and its frame channel mapping."""
    n_transmits, n_samples, n_elements = acquisition.frame_shape
    logical_channels = np.arange(n_elements + 1)
    physical_frame_counts = np.array([2 * n_transmits + 1, 2 * n_transmits])
    physical_channels = np.where(logical_channels, 31 - logical_channels, -1)
    mapping = SimpleNamespace(
        us4oems=np.tile(logical_channels % 2, (n_transmits, 1)).astype(np.uint8),
        frames=(2 * np.arange(n_transmits)[:, None] + logical_channels // 2 % 2).astype(np.int16),
        channels=np.tile(physical_channels, (n_transmits, 1)).astype(np.int8),
        frame_offsets=np.array([0, physical_frame_counts[0] * len(frames)], np.uint32),
        n_frames=(physical_frame_counts * len(frames)).astype(np.uint32),
        batch_size=len(frames),
    )
    record_shape = n_samples, *frames[0].shape[3:], 32
    modules = [
        np.zeros((len(frames), count, *record_shape), np.int16) for count in physical_frame_counts
    ]
    for frame_index, transmit, element in np.ndindex(len(frames), n_transmits, n_elements):
        logical_index = transmit, element + 1
        record = modules[mapping.us4oems[logical_index]][frame_index, mapping.frames[logical_index]]
        record[..., mapping.channels[logical_index]] = frames[frame_index][transmit, :, element]
    modules[0][:, :, 0] = 31000  # module 0 writes counters over the first sample
    buffer = np.concatenate([module.reshape(-1, *record_shape[1:]) for module in modules])
    return buffer, mapping


def build_arrus_buffer_and_metadata(acquisition, frames):
    """Return an ARRUS raw buffer that holds a batch of `frames`, and its metadata.

    There are two modules, and each takes two physical frames per transmit. Module 0 stores one more
    physical frame, in which it does not receive. The first logical channel is padding.
    """
    _, n_samples, n_elements = acquisition.frame_shape
    buffer, mapping = _build_arrus_buffer(acquisition, frames)
    first_sample = round(acquisition.start_times_s[0] * acquisition.sampling_frequency_hz)
    pulse = SimpleNamespace(center_frequency=4e6, n_periods=7, inverse=False)
    operations = [
        SimpleNamespace(
            tx=SimpleNamespace(
                aperture=np.ones(n_elements, bool), excitation=pulse, delays=delays_s
            ),
            rx=SimpleNamespace(
                aperture=np.ones(n_elements, bool),
                sample_range=(first_sample, first_sample + n_samples),
                padding=(1, 0),
            ),
            pri=2e-4,
        )
        for delays_s in acquisition.delays_s
    ]
    x_m, _, z_m = acquisition.element_positions_m.T
    model = SimpleNamespace(element_pos_x=x_m, element_pos_z=z_m[None])
    return buffer, SimpleNamespace(
        input_shape=buffer.shape,
        data_description=SimpleNamespace(
            sampling_frequency=acquisition.sampling_frequency_hz,
            custom={"frame_channel_mapping": mapping},
        ),
        context=SimpleNamespace(
            device=SimpleNamespace(probe=SimpleNamespace(model=model), sampling_frequency=65e6),
            sequence=SimpleNamespace(speed_of_sound=None),
            medium=SimpleNamespace(speed_of_sound=1540.0),
            raw_sequence=SimpleNamespace(ops=operations, tgc_curve=np.array([]), sri=0.05),
        ),
    )
