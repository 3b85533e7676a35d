"""Builds the `Setup` of a us4us sequence from the metadata that ARRUS returns on upload."""

from typing import Any

import numpy as np

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.preprocessing.layout import Layout, Setup
from dbrefocus.errors import InputError

#: The times of ARRUS's TGC curve points, in ticks of the ADC clock.
_FIRST_TGC_TICK = 359
_TGC_STEP_TICKS = 153
_DEFAULT_SOUND_SPEED_M_S = 1540.0


def from_arrus(metadata: Any, demodulation_frequency_hz: float | None = None) -> Setup:
    """Return the `Setup` for the raw buffer, before any ARRUS processing.

    Args:
        metadata: The metadata of one sequence, alone or in the list that `Session.upload` returns.
        demodulation_frequency_hz: The frequency of the hardware down-converter, which the
            metadata do not hold. It defaults to the pulse's centre frequency.
    """
    if isinstance(metadata, list | tuple):
        if len(metadata) != 1:
            raise InputError(
                f"metadata is a {type(metadata).__name__} of {len(metadata)} items: "
                "pass the item that describes the sequence to recover"
            )
        metadata = metadata[0]
    try:
        return _build_setup(metadata, demodulation_frequency_hz)
    except (AttributeError, KeyError) as error:
        raise InputError(f"these are not ARRUS's metadata of one raw sequence: {error}") from error


def _build_setup(metadata: Any, demodulation_frequency_hz: float | None) -> Setup:
    context = metadata.context
    description = metadata.data_description
    sequence = context.raw_sequence
    mapping = description.custom["frame_channel_mapping"]
    probes = np.ravel(context.device.probe)
    if len(probes) > 1:
        raise InputError(f"the device has {len(probes)} probes, and one is supported")
    probe = probes[0].model
    rate_hz = float(description.sampling_frequency)
    x_m = np.ravel(probe.element_pos_x)
    z_m = np.ravel(probe.element_pos_z)

    receive_indices = [index for index, op in enumerate(sequence.ops) if np.any(op.rx.aperture)]
    op_indices = [index for index in receive_indices if np.any(sequence.ops[index].tx.aperture)]
    ops = [sequence.ops[index] for index in op_indices]
    sample_counts = {op.rx.sample_range[1] - op.rx.sample_range[0] for op in ops}
    pulses = {(op.tx.excitation.center_frequency, op.tx.excitation.n_periods) for op in ops}
    if len(sample_counts) != 1 or len(pulses) != 1:
        raise InputError(
            "the sequence must transmit and receive, with one pulse and record length, but has "
            f"{len(pulses)} pulses and {len(sample_counts)} record lengths"
        )
    n_samples = int(sample_counts.pop())
    center_hz, n_periods = pulses.pop()
    carrier_hz = demodulation_frequency_hz or center_hz
    is_iq = len(metadata.input_shape) == 3
    is_fundamental = carrier_hz < 1.5 * center_hz

    frame_indices = _compute_buffer_frame_indices(mapping)
    channels = np.asarray(mapping.channels, np.int64)
    delays_s, apodization, gains = np.zeros((3, len(ops), len(x_m)))
    first_rows = np.zeros((len(frame_indices), *gains.shape), np.int64)
    columns = np.zeros(gains.shape, np.int64)
    rows_per_frame = n_samples * (1 + is_iq)
    maps_all_ops = len(mapping.frames) == len(sequence.ops)
    for transmit, (op_index, op) in enumerate(zip(op_indices, ops, strict=True)):
        tx_elements = np.flatnonzero(op.tx.aperture)
        rx_elements = np.flatnonzero(op.rx.aperture)
        # Pulse inversion does not change the sign of a second harmonic.
        is_inverted = op.tx.excitation.inverse and is_fundamental
        apodization[transmit, tx_elements] = -1 if is_inverted else 1
        delays_s[transmit, tx_elements] = op.tx.delays
        mapping_row = op_index if maps_all_ops else receive_indices.index(op_index)
        logical_channels = op.rx.padding[0] + np.arange(len(rx_elements))
        physical_channels = channels[mapping_row, logical_channels]
        physical_frames = frame_indices[:, mapping_row, logical_channels]
        gains[transmit, rx_elements] = physical_channels >= 0
        columns[transmit, rx_elements] = physical_channels.clip(0)
        first_rows[:, transmit, rx_elements] = physical_frames.clip(0) * rows_per_frame

    speed_m_s = _get_sound_speed_m_s(context)
    # `rx_offset` is the part of the down-converter's delay that the hardware does not remove.
    rx_offset_s = float(description.custom.get("rx_offset") or 0)
    pulse_delay_s = n_periods / center_hz / 2 + rx_offset_s + _get_layer_delay_s(probe, speed_m_s)
    times_s = np.cumsum([0, *(op.pri for op in sequence.ops)])
    acquisition = Acquisition(
        element_positions_m=np.stack([x_m, 0 * x_m, z_m], axis=1),
        delays_s=delays_s,
        apodization=apodization,
        start_times_s=np.array([op.rx.sample_range[0] for op in ops]) / rate_hz,
        n_samples=n_samples,
        sampling_frequency_hz=rate_hz,
        demodulation_frequency_hz=carrier_hz,
        is_iq=is_iq,
        sound_speed_m_s=speed_m_s,
        pulse_delay_s=pulse_delay_s,
        listening=gains != 0,
        time_to_next_transmit_s=np.diff(times_s[op_indices], append=0),
    )
    # The first module writes its counters over the first sample of each record.
    layout = Layout(first_rows, columns, gains, n_samples, q_sign=int(is_iq), header_samples=1)
    time_gain = _compute_time_gain(context, acquisition)
    frame_period_s = sequence.sri or float(times_s[-1])
    return Setup(acquisition, layout, time_gain, center_hz, frame_period_s)


def _compute_buffer_frame_indices(mapping: Any) -> np.ndarray:
    """Return (batch, op, logical channel): the index of each 32-channel frame in the raw buffer.

    Each module stores its frames consecutively, for the whole batch, before the next module.
    """
    modules = np.asarray(mapping.us4oems, np.int64)
    # Module 0 also stores a frame for each transmit that it does not receive.
    frames_per_module = np.asarray(mapping.n_frames, np.int64) // mapping.batch_size
    module_offsets = np.asarray(mapping.frame_offsets, np.int64)[modules]
    batch_offsets = np.arange(mapping.batch_size)[:, None, None] * frames_per_module[modules]
    return module_offsets + np.asarray(mapping.frames, np.int64) + batch_offsets


def _compute_time_gain(context: Any, acquisition: Acquisition) -> np.ndarray | None:
    """Return the linear gain at each sample, or None if the sequence has no TGC curve.

    Only a `TxRxSequence` copies its curve to `raw_sequence`, so both sequences are searched.
    """
    sample_times_s = np.arange(acquisition.n_samples) / acquisition.sampling_frequency_hz
    times_s = acquisition.start_times_s.min() + sample_times_s
    clock_hz = context.device.sampling_frequency
    ticks = np.arange(
        _FIRST_TGC_TICK, _FIRST_TGC_TICK + times_s[-1] * clock_hz + 1, _TGC_STEP_TICKS
    )
    knots_s = ticks / clock_hz

    start_db = getattr(context.sequence, "tgc_start", None)
    slope_db_m = getattr(context.sequence, "tgc_slope", None)
    curves = (getattr(context.sequence, "tgc_curve", None), context.raw_sequence.tgc_curve)
    curve = next(
        (np.asarray(points, float) for points in curves if points is not None and np.size(points)),
        None,
    )
    if start_db is not None and slope_db_m is not None:  # the slope is per metre of the round trip
        gains_db = start_db + slope_db_m * acquisition.sound_speed_m_s * knots_s
    elif curve is None:
        return None
    elif curve.ndim == 2:  # (times in seconds, gains)
        gains_db = np.interp(knots_s, *curve)
    else:
        gains_db = curve[np.arange(len(knots_s)).clip(max=len(curve) - 1)]
    return 10 ** (np.interp(times_s, knots_s, gains_db) / 20)


def _get_layer_delay_s(probe: Any, speed_m_s: float) -> float:
    """Return the two-way delay of the lens and the matching layer, beyond that of the medium."""
    layers = filter(None, (getattr(probe, name, None) for name in ("lens", "matching_layer")))
    return sum(2 * layer.thickness * (1 / layer.speed_of_sound - 1 / speed_m_s) for layer in layers)


def _get_sound_speed_m_s(context: Any) -> float:
    """Return the sound speed of the sequence, or else of the medium, or else the default.

    A `TxRxSequence` stores it on each `Tx`, and `raw_sequence` omits it.
    """
    sources = context.sequence, *(op.tx for op in getattr(context.sequence, "ops", ()))
    speeds_m_s = set(filter(None, (getattr(source, "speed_of_sound", None) for source in sources)))
    if len(speeds_m_s) == 1:
        return float(speeds_m_s.pop())
    medium_m_s = getattr(context.medium, "speed_of_sound", None)
    if medium_m_s:
        return float(medium_m_s)
    if speeds_m_s:
        raise InputError(
            f"Tx.speed_of_sound ranges from {min(speeds_m_s):g} to {max(speeds_m_s):g} m/s, "
            "and the session has no medium"
        )
    return _DEFAULT_SOUND_SPEED_M_S
