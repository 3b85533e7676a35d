"""Rejects values in the wrong unit, by their ratio to the recording's other quantities.

`Acquisition` limits each quantity alone, and a factor of 100 or 1000 can stay within its limits.
"""

import numpy as np

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.errors import InputError
from dbrefocus.io.recording import Recording

#: A record starts within this time of the first firing (37 cm of water), or within this many of
#: its own durations. The latest sample recording starts at 28 µs; 0.5 µs in ms reads as 0.5 ms.
_MAX_START_S = 5e-4
_MAX_START_RECORDS = 4
#: A frame's transmits are closer than this (20 Hz; 50 µs in ms reads as 0.05 s), or than this many
#: record durations, below which the value in ms would make the records overlap.
_MAX_TRANSMIT_INTERVAL_S = 0.05
_MAX_TRANSMIT_INTERVAL_RECORDS = 1000
#: A file with one transmit states only its frame period. Any interval in µs exceeds this.
_MAX_FRAME_INTERVAL_S = 10.0
#: Arrays have 0.1 to 5. A λ/2 pitch in cm reads as 50, and a 2λ pitch with kHz as 0.002.
_PITCH_RANGE_WAVELENGTHS = 0.01, 25.0
#: Beyond this, the sampled bandwidth is under 3%. Four samples a period in kHz read as 250.
_MAX_PERIODS_PER_SAMPLE = 32.0
#: Elements do not overlap. A width in cm reads as 90 pitches.
_MAX_WIDTH_PITCHES = 10.0
#: A 30 mm wedge at 10 MHz is 130. A 0.6 mm lens at 5 MHz in cm reads as 300.
_MAX_LENS_WAVELENGTHS = 200.0


def check_units(recording: Recording) -> None:
    """Raise `InputError` for a quantity that is implausible in SI units."""
    # A result's input was checked, and Verasonics fixes the units of a workspace.
    is_result = recording.has_scan_value("format_version")
    if is_result or recording.source.format.startswith("Verasonics"):
        return
    _check_ratios(recording)
    _check_start_times(recording.acquisition)
    if recording.has_scan_value("time_to_next_transmit"):
        _check_transmit_intervals(recording)


def compute_pitch_m(acquisition: Acquisition) -> float:
    """Return the median distance to the nearest other element, in any element order."""
    positions_m = acquisition.element_positions_m
    distances_m = np.linalg.norm(positions_m[:, None] - positions_m, axis=2)
    return float(np.median(np.where(distances_m > 0, distances_m, np.inf).min(axis=1)))


def compute_duration_s(acquisition: Acquisition) -> float:
    """Return the duration of one transmit's record."""
    return acquisition.n_samples / acquisition.sampling_frequency_hz


def compute_max_start_s(acquisition: Acquisition) -> float:
    """Return the latest plausible start of a record, relative to the first firing."""
    return max(_MAX_START_S, _MAX_START_RECORDS * compute_duration_s(acquisition))


def _check_ratios(recording: Recording) -> None:
    """Check the frequencies, pitch, element width and lens thickness against each other."""
    acquisition = recording.acquisition
    source = recording.source
    pitch_m = compute_pitch_m(acquisition)
    rate_hz = acquisition.sampling_frequency_hz
    for key, frequency_hz in (
        ("center_frequency", recording.center_frequency_hz),
        ("demodulation_frequency", acquisition.demodulation_frequency_hz),
    ):
        if frequency_hz > _MAX_PERIODS_PER_SAMPLE * rate_hz:
            raise InputError(
                f"sampling_frequency is {rate_hz:g} Hz, but {key} is {frequency_hz:g} Hz: "
                "is sampling_frequency in kilohertz?"
            )
        pitch_wavelengths = pitch_m * frequency_hz / acquisition.sound_speed_m_s
        low, high = _PITCH_RANGE_WAVELENGTHS
        if not low <= pitch_wavelengths <= high:
            cause = "probe_geometry in centimetres or millimetres"
            if pitch_wavelengths < low:
                cause = f"{key if recording.has_scan_value(key) else 'a frequency'} in kilohertz"
            raise InputError(
                f"the pitch of {pitch_m:g} m is {pitch_wavelengths:.3g} wavelengths at "
                f"{frequency_hz:g} Hz, outside {low:g} to {high:g}: is {cause}?"
            )
    width_m = acquisition.element_width_m or 0
    if width_m > _MAX_WIDTH_PITCHES * pitch_m:
        raise InputError(
            f"element_width is {width_m:g} m, but the pitch is {pitch_m:g} m: "
            "is it in centimetres or millimetres?"
        )
    thickness_m = source.read_scalar("lens_thickness", 0.0)
    if thickness_m:
        speed_m_s = source.read_scalar("lens_sound_speed", acquisition.sound_speed_m_s)
        wavelengths = thickness_m * recording.center_frequency_hz / speed_m_s
        if wavelengths > _MAX_LENS_WAVELENGTHS:
            raise InputError(
                f"lens_thickness is {thickness_m:g} m, or {wavelengths:.0f} wavelengths: "
                "is it in centimetres or millimetres?"
            )


def _check_start_times(acquisition: Acquisition) -> None:
    is_firing = acquisition.apodization != 0
    first_firing_s = np.where(is_firing, acquisition.delays_s, np.inf).min(axis=1)
    starts_s = (acquisition.start_times_s - first_firing_s)[is_firing.any(axis=1)]
    limit_s = compute_max_start_s(acquisition)
    if starts_s.max() > limit_s:
        raise InputError(
            f"initial_times starts a record {starts_s.max():g} s after the first firing, "
            f"beyond {limit_s:.3g} s: is it in milliseconds?"
        )
    end_s = starts_s.min() + compute_duration_s(acquisition) - acquisition.pulse_delay_s
    if end_s <= 0:
        raise InputError(
            f"a record ends {-end_s:.3g} s before its pulse is transmitted: "
            "is initial_times, t0_delays or t_peak in milliseconds?"
        )


def _check_transmit_intervals(recording: Recording) -> None:
    key = "time_to_next_transmit"
    transmit_count = recording.n_stored_transmits
    intervals_s = recording.source.read_array(key)
    if not np.isfinite(intervals_s).all() or intervals_s.sum() < 0:
        raise InputError(
            f"{key} must be finite and not negative, but sums to {intervals_s.sum():g} s"
        )
    is_order_detectable = (
        transmit_count > 1 and recording.n_frames > 1 and transmit_count != recording.n_frames
    )
    if is_order_detectable and intervals_s.shape == (transmit_count, recording.n_frames):
        raise InputError(
            f"{key} has shape {intervals_s.shape}, not (frame, transmit): its axes are swapped"
        )
    limit_s = _MAX_FRAME_INTERVAL_S
    if transmit_count > 1:  # the last interval of a frame may be any pause
        intervals_s = np.resize(intervals_s, transmit_count)[:-1]
        records_s = _MAX_TRANSMIT_INTERVAL_RECORDS * compute_duration_s(recording.acquisition)
        limit_s = min(max(_MAX_TRANSMIT_INTERVAL_S, records_s), limit_s)
    if not intervals_s.size:
        return
    median_s = np.median(np.abs(intervals_s))
    if median_s >= limit_s:
        hint = " UFF's PRF is in hertz" if recording.source.format == "UFF" else ""
        raise InputError(
            f"{key} is {median_s:g} s, and must be under {limit_s:.3g} s: "
            f"is it in milliseconds or microseconds?{hint}"
        )
