"""Builds the `Setup` of a Verasonics sequence from the structs of its workspace."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.preprocessing.layout import Layout, Setup
from dbrefocus.errors import InputError
from dbrefocus.io.source import select_track_index
from dbrefocus.io.verasonics.events import TrackKey, TransmitRecord, collect_transmit_records
from dbrefocus.io.verasonics.probe import Array, Probe
from dbrefocus.io.verasonics.structs import Struct

#: The contents of each required struct, for error messages.
_REQUIRED_STRUCTS = {
    "Trans": "the probe",
    "TX": "each transmit's delays and apodization",
    "Receive": "the sampling",
    "Event": "the order of firing",
}
STRUCT_NAMES = *_REQUIRED_STRUCTS, "Resource", "TW", "TGC", "SeqControl"
_TGC_STEP_S = 0.8e-6  # between the points of `TGC.Waveform`
_TGC_DB_PER_LEVEL = 40 / 1023


def from_verasonics(workspace: Mapping[str, Any], track: str | None = None) -> Setup:
    """Return the `Setup` of a Verasonics sequence.

    Args:
        workspace: The structs by name, as dictionaries or lists of dictionaries.
        track: The label of a track, such as "buffer_1". It is required if there are several.
    """
    return VerasonicsSequence(workspace, track).setup


class VerasonicsSequence:
    """One track of a workspace: the acquisitions in one buffer with the same `TrackKey`.

    The parameters are those of `from_verasonics`.
    """

    def __init__(self, workspace: Mapping[str, Any], track: str | None) -> None:
        structs = Struct("", workspace)
        _check_required_structs(structs)
        self.resource = structs.get_struct("Resource")
        speed_m_s = self.resource.get_struct("Parameters").get_scalar("speedOfSound", 1540)
        if not speed_m_s > 0:
            raise InputError(f"Resource.Parameters.speedOfSound is {speed_m_s:g}, not positive")
        probe = Probe(structs.get_struct("Trans"), speed_m_s)
        frames_by_track = collect_transmit_records(structs, probe)
        labels = _build_track_labels([track_key.buffer_number for track_key in frames_by_track])
        track_index = select_track_index(labels, track)
        track_key, frames = list(frames_by_track.items())[track_index]
        self.buffer_number = track_key.buffer_number
        self.track = labels[track_index] if len(labels) > 1 else None
        _check_frames_match(frames)

        # A buffer frame may hold an ensemble: several repeats (parts) of the same transmits.
        frame = frames[0]
        n_transmits = next(
            period for period in range(1, len(frame) + 1) if _is_periodic(frame, period)
        )
        acquisition = _build_acquisition(track_key, frame[:n_transmits], probe, speed_m_s)
        layout = _build_layout(track_key, frame, acquisition)
        time_gain = _compute_time_gain(structs.get_structs("TGC"), track_key, acquisition, probe)
        frame_period_s = _compute_frame_period_s(frames, n_transmits)
        self.setup = Setup(acquisition, layout, time_gain, track_key.center_hz, frame_period_s)


def _check_required_structs(structs: Struct) -> None:
    missing = [
        f"{name} ({contents})"
        for name, contents in _REQUIRED_STRUCTS.items()
        if not structs.has_field(name)
    ]
    if missing:
        raise InputError(
            f"the Verasonics workspace lacks {' and '.join(missing)}: "
            f"save {', '.join(STRUCT_NAMES)} beside RcvData"
        )


def _check_frames_match(frames: list[list[TransmitRecord]]) -> None:
    for frame in frames[1:]:
        matches = map(TransmitRecord.has_same_transmit_and_receive, frames[0], frame)
        if len(frame) != len(frames[0]) or not all(matches):
            raise InputError("the frames of the buffer do not all fire the same transmits")


def _stack_field(records: list[TransmitRecord], name: str) -> Any:
    return np.array([getattr(record, name) for record in records])


def _build_acquisition(
    track_key: TrackKey, records: list[TransmitRecord], probe: Probe, speed_m_s: float
) -> Acquisition:
    """Return the acquisition with one transmit for each of `records`."""
    times_s = _stack_field(records, "time_s")
    peaks_s = _stack_field(records, "peak_s")
    has_valid_times = (np.diff(times_s) > 0).all()
    rows_per_sample = 1 + track_key.is_iq
    return Acquisition(
        element_positions_m=probe.positions_m,
        delays_s=_stack_field(records, "delays_s") + (peaks_s - peaks_s[0])[:, None],
        apodization=_stack_field(records, "apodization"),
        start_times_s=_stack_field(records, "start_s"),
        n_samples=track_key.n_rows // rows_per_sample,
        sampling_frequency_hz=track_key.row_rate_hz / rows_per_sample,
        demodulation_frequency_hz=track_key.carrier_hz,
        is_iq=track_key.is_iq,
        sound_speed_m_s=speed_m_s,
        element_width_m=probe.width_m,
        pulse_delay_s=float(peaks_s[0]) + probe.lens_delay_s,
        listening=_stack_field(records, "gains") != 0,
        time_to_next_transmit_s=np.diff(times_s, append=0) if has_valid_times else None,
    )


def _build_layout(
    track_key: TrackKey, frame: list[TransmitRecord], acquisition: Acquisition
) -> Layout:
    """Return the layout of a buffer frame, whose records may repeat `acquisition` several times."""
    first_part = frame[: acquisition.n_transmits]
    # Q is sampled a quarter of the carrier's period after I.
    q_delay_samples = (
        track_key.is_iq * acquisition.sampling_frequency_hz / (4 * track_key.carrier_hz)
    )
    return Layout(
        first_rows=_stack_field(frame, "first_rows").reshape(-1, *acquisition.delays_s.shape),
        channels=_stack_field(first_part, "channels"),
        gains=_stack_field(first_part, "gains"),
        n_samples=acquisition.n_samples,
        q_sign=-track_key.is_iq,
        q_delay_samples=q_delay_samples,
    )


def _compute_frame_period_s(frames: list[list[TransmitRecord]], n_transmits: int) -> float | None:
    """Return the time from the first `n_transmits` records to the next, or None if unknown."""
    records = [record for frame in frames for record in frame]
    if len(records) > n_transmits:
        end_s = records[n_transmits].time_s
    else:
        end_s = records[-1].next_event_time_s
    period_s = end_s - records[0].time_s
    return period_s if period_s > 0 else None


def _build_track_labels(buffer_numbers: list[int]) -> list[str]:
    """Return "buffer_N" for each track, or "buffer_N_K" if buffer N holds several tracks."""
    track_counts = Counter(buffer_numbers)
    labels = []
    for index, number in enumerate(buffer_numbers):
        occurrence = buffer_numbers[: index + 1].count(number)
        suffix = f"_{occurrence}" if track_counts[number] > 1 else ""
        labels.append(f"buffer_{number}{suffix}")
    return labels


def _is_periodic(frame: list[TransmitRecord], period: int) -> bool:
    """Return whether `frame` consists of whole repeats of its first `period` transmits."""
    return len(frame) % period == 0 and all(
        map(TransmitRecord.has_same_transmit_and_receive, frame, frame[period:])
    )


def _compute_time_gain(
    curves: list[Struct], track_key: TrackKey, acquisition: Acquisition, probe: Probe
) -> Array | None:
    """Return the linear gain at each sample, or None if the track has no `TGC` struct."""
    if not 1 <= track_key.tgc_number <= len(curves):
        return None
    curve = curves[track_key.tgc_number - 1]
    rate_hz = acquisition.sampling_frequency_hz
    if curve.has_field("Waveform"):
        levels = curve.get_array("Waveform").ravel()
        step_s = _TGC_STEP_S
    else:
        levels = curve.get_array("CntrlPts").ravel()
        step_s = 2 * curve.get_scalar("rangeMax") / probe.frequency_hz / max(len(levels) - 1, 1)
    times_s = acquisition.start_times_s.min() + np.arange(acquisition.n_samples) / rate_hz
    return 10 ** (
        _TGC_DB_PER_LEVEL * np.interp(times_s, step_s * np.arange(len(levels)), levels) / 20
    )
