"""Determines which transmits a Verasonics `Event` list writes to which rows of which buffer."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbrefocus.errors import InputError
from dbrefocus.io.verasonics.probe import Array, Probe
from dbrefocus.io.verasonics.program import trace_events
from dbrefocus.io.verasonics.pulses import is_fundamental_suppressed, read_pulse
from dbrefocus.io.verasonics.structs import Struct

#: Whether each `Receive.sampleMode` stores interleaved I and −Q.
_IS_BASEBAND = {"NS200BW": False, "BS67BW": False, "custom": False, "BS100BW": True, "BS50BW": True}
#: The rows that a baseband mode stores in each period of `Receive.demodFrequency`.
_ROWS_PER_PERIOD = {"BS100BW": 2, "BS50BW": 1}
#: Modes that hold RF from zero to half the sampling rate, and not one band around the carrier.
_WIDEBAND_MODES = "NS200BW", "custom"


class TrackKey(NamedTuple):
    """The properties that all transmits of one track have in common."""

    buffer_number: int
    n_rows: int
    row_rate_hz: float
    sample_mode: str
    carrier_hz: float
    center_hz: float
    tgc_number: int
    pulse_shape: bytes
    is_fundamental_suppressed: bool

    @property
    def is_iq(self) -> bool:
        """Whether the buffer holds IQ data. An unsupported `sample_mode` raises `InputError`."""
        if self.sample_mode not in _IS_BASEBAND:
            raise InputError(
                f"Receive.sampleMode is '{self.sample_mode}', and not {', '.join(_IS_BASEBAND)}"
            )
        return _IS_BASEBAND[self.sample_mode]


@dataclass(frozen=True)
class TransmitRecord:
    """One transmit, and the buffer location of its echoes. Each array is (element,)."""

    delays_s: Array
    apodization: Array
    amplitude: float  # the waveform's maximum amplitude, which `apodization` includes
    peak_s: float
    start_s: float
    first_rows: NDArray[np.int64]
    channels: NDArray[np.int64]
    gains: Array
    time_s: float = math.nan  # of firing, since the first event; NaN if that is unknown
    next_event_time_s: float = math.nan  # the same, for the next event that fires

    def has_same_transmit(self, other: "TransmitRecord") -> bool:
        """Return whether the delays, apodization, pulse peak and start time are equal."""
        names = "delays_s", "apodization", "peak_s", "start_s"
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in names)

    def has_same_transmit_and_receive(self, other: "TransmitRecord") -> bool:
        """Return whether the transmit, the receive gains and the channels are equal."""
        has_same_receive = np.array_equal(
            [self.gains, self.channels], [other.gains, other.channels]
        )
        return has_same_receive and self.has_same_transmit(other)


#: The records that accumulate in each range of rows, by (buffer, frame, first row).
type _BufferContents = dict[tuple[int, int, int], list[tuple[TrackKey, TransmitRecord]]]


def collect_transmit_records(
    workspace: Struct, probe: Probe
) -> dict[TrackKey, list[list[TransmitRecord]]]:
    """Return the records of each track: one list for each buffer frame, in firing order."""
    records_by_track: dict[TrackKey, dict[int, list[list[TransmitRecord]]]] = {}
    for (buffer, frame, row), entries in _fill_buffers(workspace, probe).items():
        if len({track_key for track_key, _ in entries}) > 1:
            raise InputError(
                f"Receive.mode accumulates different waveforms or samplings in RcvData{{{buffer}}}"
                f" at row {row + 1} of frame {frame}"
            )
        track_key = entries[0][0]
        frames = records_by_track.setdefault(track_key, {})
        frames.setdefault(frame, []).append([record for _, record in entries])
    if not records_by_track:
        raise InputError("no Event both transmits and receives")
    return dict(
        _build_track(track_key, list(frames.values()), probe)
        for track_key, frames in records_by_track.items()
    )


def _fill_buffers(workspace: Struct, probe: Probe) -> _BufferContents:
    """Trace the events, and return the records that each range of buffer rows ends up with."""
    transmits = workspace.get_structs("TX")
    receives = workspace.get_structs("Receive")
    waveforms = workspace.get_structs("TW")
    contents: _BufferContents = {}
    records_by_event: dict[Struct, tuple[TrackKey, TransmitRecord]] = {}
    for steps in trace_events(workspace):
        routine_contents: _BufferContents = {}
        for event, repeat_count, time_s, interval_s in steps:
            if not (event.get_scalar("tx", 0) and event.get_scalar("rcv", 0)):
                continue
            receive = event.resolve_reference("rcv", receives, "Receive")
            if event not in records_by_event:
                transmit = event.resolve_reference("tx", transmits, "TX")
                waveform = Struct("TW", {})
                if waveforms:
                    waveform = transmit.resolve_reference("waveform", waveforms, "TW")
                records_by_event[event] = _read_transmit_record(probe, transmit, receive, waveform)
            track_key, record = records_by_event[event]
            record = replace(record, time_s=time_s, next_event_time_s=time_s + interval_s)
            location = (
                track_key.buffer_number,
                int(receive.get_scalar("framenum", 1)),
                int(record.first_rows[0]),
            )
            if receive.get_scalar("mode", 0):  # accumulate instead of overwriting
                record = replace(record, gains=repeat_count * record.gains)
                routine_contents.setdefault(location, []).append((track_key, record))
            else:
                routine_contents[location] = [(track_key, record)]
        # Rows that several routines write belong to the first, which begins at `startEvent`.
        for location, entries in routine_contents.items():
            contents.setdefault(location, entries)
    return contents


def _build_track(
    track_key: TrackKey, frames: list[list[list[TransmitRecord]]], probe: Probe
) -> tuple[TrackKey, list[list[TransmitRecord]]]:
    """Find the echoes' carrier, and sum each list of accumulated records.

    `Receive.demodFrequency` of wideband RF is a quarter of the sampling rate, wherever the echoes
    lie. They are taken to be a second harmonic only if the fundamental is absent from the record.
    """
    accumulations = [records for frame in frames for records in frame]
    pulses_cancel = any(map(_do_pulses_cancel, accumulations))
    if track_key.sample_mode in _WIDEBAND_MODES:
        is_harmonic_sampled = track_key.carrier_hz > math.sqrt(2) * track_key.center_hz
        is_harmonic = is_harmonic_sampled and (pulses_cancel or track_key.is_fundamental_suppressed)
        fundamental_hz = float(np.clip(track_key.center_hz, *probe.band_hz))
        track_key = track_key._replace(
            carrier_hz=2 * track_key.center_hz if is_harmonic else fundamental_hz
        )
    else:
        is_harmonic = abs(track_key.carrier_hz / track_key.center_hz - 2) < 0.25
    if pulses_cancel and not is_harmonic:
        raise InputError(
            "accumulated pulses cancel, and Receive.demodFrequency is not their second harmonic"
        )
    amplitude = max(record.amplitude for records in accumulations for record in records) or 1.0

    def normalise_record(record: TransmitRecord) -> TransmitRecord:
        apodization = record.apodization / amplitude
        # Pulse inversion does not change the sign of a second harmonic.
        return replace(record, apodization=np.abs(apodization) if is_harmonic else apodization)

    track_frames = []
    for frame in frames:
        summed = [reduce(_accumulate_records, map(normalise_record, records)) for records in frame]
        track_frames.append(_merge_receive_apertures(summed))
    return track_key, track_frames


def _do_pulses_cancel(records: list[TransmitRecord]) -> bool:
    """Return whether the accumulated `records` sum to zero, as in pulse inversion."""
    if len(records) == 1 or not any(record.apodization.any() for record in records):
        return False
    return not reduce(_accumulate_records, records).apodization.any()


def _read_transmit_record(
    probe: Probe, transmit: Struct, receive: Struct, waveform: Struct
) -> tuple[TrackKey, TransmitRecord]:
    """Return the track key and the record for one event's `TX`, `Receive` and `TW`."""
    pulse = read_pulse(probe, transmit, waveform)
    first_sample = int(receive.get_scalar("startSample"))
    last_sample = int(receive.get_scalar("endSample"))
    if not 1 <= first_sample <= last_sample:
        raise InputError(f"{receive.name} runs from sample {first_sample} to {last_sample}")
    sample_mode = receive.get_string("sampleMode", "NS200BW")
    row_rate_hz, demodulation_hz = _read_rates_hz(receive, sample_mode)
    track_key = TrackKey(
        buffer_number=int(receive.get_scalar("bufnum", 1)),
        n_rows=last_sample - first_sample + 1,
        row_rate_hz=row_rate_hz,
        sample_mode=sample_mode,
        carrier_hz=demodulation_hz,
        center_hz=pulse.center_hz,
        tgc_number=int(receive.get_scalar("TGC", 1)),
        pulse_shape=pulse.waveform_states,
        is_fundamental_suppressed=is_fundamental_suppressed(probe, receive, pulse.center_hz),
    )
    apodization = probe.get_element_values(transmit, "Apod") * pulse.amplitudes
    channels = probe.get_channel_indices(receive)
    period_s = 1 / probe.frequency_hz
    if receive.has_field("Apod"):
        gains = probe.get_element_values(receive, "Apod")
    else:
        gains = (channels >= 0).astype(float)
    element_counts = np.bincount(channels[gains != 0], minlength=1)
    if element_counts.max() > 1:
        raise InputError(
            f"{receive.name} sums {element_counts.max()} elements into channel "
            f"{element_counts.argmax() + 1}, and each element needs its own"
        )
    return track_key, TransmitRecord(
        delays_s=np.where(
            apodization != 0, probe.get_element_values(transmit, "Delay") * period_s, 0
        ),
        apodization=apodization,
        amplitude=float(np.abs(pulse.amplitudes).max()),
        peak_s=pulse.peak_s,
        start_s=2 * receive.get_scalar("startDepth") * period_s,
        first_rows=np.full(len(channels), first_sample - 1),
        channels=np.where(gains != 0, channels, 0),
        gains=gains,
    )


def _read_rates_hz(receive: Struct, sample_mode: str) -> tuple[float, float]:
    """Return the rate of the buffer's rows, and the demodulation frequency."""
    rate_hz = 1e6 * receive.get_scalar("decimSampleRate")
    if not rate_hz > 0:
        raise InputError(f"{receive.name}.decimSampleRate is {1e-6 * rate_hz:g}, not positive")
    default_hz = rate_hz * (3 / 4 if sample_mode == "BS67BW" else 1 / 4)
    demodulation_hz = 1e6 * receive.get_scalar("demodFrequency", 0) or default_hz
    decimation = receive.get_scalar("quadDecim", 0)
    if decimation:
        return rate_hz / decimation, demodulation_hz
    if sample_mode in _ROWS_PER_PERIOD:  # NXT has no `quadDecim`
        return _ROWS_PER_PERIOD[sample_mode] * demodulation_hz, demodulation_hz
    return rate_hz, demodulation_hz


def _accumulate_records(previous: TransmitRecord, record: TransmitRecord) -> TransmitRecord:
    """Return the record equivalent to the scanner adding `record` to the rows of `previous`."""
    channels = np.maximum(previous.channels, record.channels)
    if previous.has_same_transmit(record):
        return replace(
            previous,
            gains=previous.gains + record.gains,
            channels=channels,
            next_event_time_s=record.next_event_time_s,
        )
    is_active_in_both = (previous.apodization != 0) & (record.apodization != 0)
    has_same_timing = (previous.peak_s, previous.start_s) == (record.peak_s, record.start_s)
    has_same_timing &= np.array_equal(
        previous.delays_s[is_active_in_both], record.delays_s[is_active_in_both]
    )
    scale = record.gains @ previous.gains / (previous.gains @ previous.gains or 1)
    if not (has_same_timing and np.allclose(previous.gains * scale, record.gains)):
        raise InputError("Receive.mode accumulates transmits with different delays or apertures")
    apodization = previous.apodization + scale * record.apodization
    apodization[np.isclose(previous.apodization, -scale * record.apodization, atol=0)] = 0
    delays_s = np.where(previous.apodization != 0, previous.delays_s, record.delays_s)
    return replace(
        previous,
        apodization=apodization,
        delays_s=delays_s,
        next_event_time_s=record.next_event_time_s,
    )


def _merge_receive_apertures(frame: list[TransmitRecord]) -> list[TransmitRecord]:
    """Merge consecutive repeats of a transmit that receive on different elements."""
    merged: list[TransmitRecord] = []
    for record in frame:
        previous = merged[-1] if merged else record
        is_new_element = (previous.gains == 0) & (record.gains != 0)
        if previous.has_same_transmit(record) and is_new_element.any():
            merged[-1] = replace(
                previous,
                first_rows=np.where(is_new_element, record.first_rows, previous.first_rows),
                channels=np.where(is_new_element, record.channels, previous.channels),
                gains=np.where(is_new_element, record.gains, previous.gains),
                next_event_time_s=record.next_event_time_s,
            )
        else:
            merged.append(record)
    return merged
