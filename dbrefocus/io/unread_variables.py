"""Rejects a file in which an unread variable could be a quantity that was given a default.

A variable could be a quantity if it has that quantity's shape, its values are plausible for it,
and they differ from the default. It is ignored if it repeats what was read, or if its name states
another quantity. A name that abbreviates the quantity makes values in any unit plausible.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dbrefocus.engine.acquisition.description import MAX_SAMPLES
from dbrefocus.errors import InputError
from dbrefocus.io import names
from dbrefocus.io.recording import Recording
from dbrefocus.io.source import Array
from dbrefocus.io.units import compute_duration_s, compute_max_start_s, compute_pitch_m

#: Values this close, relative to the largest, are equal. Typed constants have 3 or 4 digits.
_TOLERANCE = 2e-3
#: The frequency that is measured from RF echoes is within 12% of the nominal one in the tests.
_FREQUENCY_TOLERANCE = 0.2
_SOUND_SPEED_RANGE_M_S = 300, 7000  # air to aluminium
_FREQUENCY_RANGE_HZ = 1e5, 1e8
_MAX_PULSE_PERIODS = 100  # a 20 µs chirp at 10 MHz peaks this late
#: Words in a name that state a quantity which has no default. An omission causes a rejection,
#: never a wrong result.
_OTHER_QUANTITIES = re.compile(
    r"\b(n|num|number|count|size|length|rows?|cols?|columns?|frames?|samples?|id|seed|year|date"
    r"|version|serial|pitch|kerf|height|radius|depths?|spacing|step|d[xyz]|[xyz]|lambda|wavelengths?"
    r"|focus|focal|origins?|angles?|theta|deg|rad|prf|pri|prp|fps|rate|period|duration|interval"
    r"|bandwidth|bw|cutoff|percent|db|snr|noise|std|sigma|rms|mean|max|eps|epsilon|tol|tolerance"
    r"|threshold|scale|voltage|volts?|temperature|density|rho|impedance|attenuation|waveform"
    r"|(rx|receive) apod\w*)\b"
)
#: A name's last word, as the SI unit that it states and the factor that converts to it.
_UNIT_SUFFIXES = {
    prefix + unit: (unit, factor)
    for unit, factors in {
        "s": {"": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9},
        "m": {"": 1, "c": 1e-2, "m": 1e-3, "u": 1e-6},
        "hz": {"": 1, "k": 1e3, "m": 1e6},
    }.items()
    for prefix, factor in factors.items()
}


class _Quantity(NamedTuple):
    """How to recognise a quantity that has a default."""

    unit: str
    abbreviations: str  # a pattern for a name's words, in lower case and separated by spaces
    #: Takes the recording, the squeezed values, and whether the name is an abbreviation.
    is_plausible: Callable[[Recording, Array, bool], bool]


def check_unread_variables(recording: Recording) -> None:
    """Raise `InputError` naming the first unread variable that could replace a default."""
    source = recording.source
    explicit_keys = source.scan_values.keys() - source.default_keys
    explicit_keys |= {"t_peak"} if recording.has_pulse_peak else set()
    known_values = _list_known_values(recording) if source.unread_variables else []
    for path, values in source.unread_variables.items():
        _check_duplicate(recording, path, values)
        for key, quantity in _QUANTITIES.items():
            if key in explicit_keys:
                continue
            if _could_be_quantity(recording, path, values, quantity, known_values):
                raise InputError(
                    f"it has {path!r} but no {key}, and {path!r} could be that: save it as a "
                    f"top-level {key} in SI units if it is, or else add {key} or leave it out"
                )


def _check_duplicate(recording: Recording, path: str, values: NDArray[Any] | None) -> None:
    """Reject a quantity that has different values under zea's name and the API's."""
    key = names.API_NAMES.get(path.lower(), "")
    is_comparable = key not in ("t_peak", "time_to_next_transmit")  # the API defines them otherwise
    if values is not None and is_comparable and recording.has_scan_value(key):
        expected = recording.source.read_array(key)
        if values.size == expected.size and not _is_close(values.real.ravel(), expected.ravel()):
            raise InputError(f"{path} and {key} are one quantity with different values: keep one")


def _could_be_quantity(
    recording: Recording,
    path: str,
    stored: NDArray[Any] | None,
    quantity: _Quantity,
    known_values: list[Array],
) -> bool:
    """Return whether the variable at `path` could be `quantity`. `stored` is None in a pickle."""
    words = re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+", path.rpartition(".")[2])
    name = " ".join(words).lower()
    has_matching_name = bool(re.search(rf"\b({quantity.abbreviations})\b", name))
    if stored is None:
        return has_matching_name
    real_values = np.abs(stored) * np.sign(stored.real) if stored.dtype.kind == "c" else stored
    values = np.nan_to_num(np.squeeze(real_values).astype(float), posinf=0, neginf=0)
    if not values.any():
        return False
    if has_matching_name:
        return quantity.is_plausible(recording, values, True)
    if len(words) > 1 and not name.endswith(" m s"):
        unit, factor = _UNIT_SUFFIXES.get(words[-1].lower(), (quantity.unit, 1))
        if unit != quantity.unit:
            return False
        values = values * factor
    if _OTHER_QUANTITIES.search(name) or any(
        _is_duplicate(values, known_array) for known_array in known_values
    ):
        return False
    return quantity.is_plausible(recording, values, False)


def _list_known_values(recording: Recording) -> list[Array]:
    """Return the scan values that were read, and the values that derive from them."""
    acquisition = recording.acquisition
    source = recording.source
    scan_arrays = [
        source.read_array(key)
        for key in names.VARIABLE_KEYS
        if hasattr(source.scan_values.get(key), "shape")
    ]
    rates_hz = np.array([acquisition.sampling_frequency_hz, recording.center_frequency_hz])
    rates_hz = np.r_[rates_hz, acquisition.demodulation_frequency_hz]
    derived_values = [
        *(1 / rates_hz),
        *(acquisition.sound_speed_m_s / rates_hz),
        compute_pitch_m(acquisition),
        compute_duration_s(acquisition),
        *source.shape,
        *acquisition.element_positions_m.T,
        source.read_array("tx_apodizations") != 0,
        *(np.arange(size) + first_index for size in source.shape[1:] for first_index in (0, 1)),
    ]
    return [
        np.nan_to_num(np.squeeze(np.asarray(values, float)))
        for values in (*scan_arrays, *derived_values)
    ]


def _is_close(values: Any, expected: Any) -> bool:
    values = np.nan_to_num(values)
    expected = np.nan_to_num(expected)
    return bool(np.abs(values - expected).max() <= _TOLERANCE * np.abs(expected).max())


def _is_duplicate(values: Array, known: Array) -> bool:
    """Return whether `values` equal `known`. A non-constant array may differ by a scale factor."""
    if not known.size or not known.any():
        return False
    if not np.ptp(values) or not np.ptp(known):
        return not np.ptp(values) and not np.ptp(known) and _is_close(values.max(), known.max())
    scale = np.abs(known).max() / np.abs(values).max()
    return any(
        candidate.shape == known.shape and _is_close(candidate * scale, known)
        for candidate in (values, values.T)
    )


def _is_per_transmit(recording: Recording, values: Array) -> bool:
    return values.shape in ((), (recording.n_stored_transmits,))


def _broadcast_to_table(recording: Recording, values: Array, column_count: int) -> Array | None:
    """Return `values` as (transmit, column) if they are that, its transpose, or one row."""
    shape = recording.n_stored_transmits, column_count
    tables = (table for table in (values, values.T) if table.shape in (shape, shape[1:]))
    return next((np.broadcast_to(table, shape) for table in tables), None)


def _is_sample_axis(recording: Recording, values: Array) -> bool:
    """Return whether `values` are each sample's time or depth."""
    acquisition = recording.acquisition
    if values.shape != (acquisition.n_samples,):
        return False
    steps = np.outer([1, acquisition.sound_speed_m_s / 2], [1, 1e3, 1e6]).ravel()
    ramp = np.arange(len(values)) / acquisition.sampling_frequency_hz
    return any(_is_close(values - values[0], step * ramp) for step in steps)


def _is_start_time(recording: Recording, values: Array, has_matching_name: bool) -> bool:
    acquisition = recording.acquisition
    max_magnitude = np.abs(values).max()
    if _is_sample_axis(recording, values):  # which MATLAB users count from 0 or from 1
        return bool(abs(values[0]) > 1.5 * (values[1] - values[0]))
    low = 0.1 / acquisition.sampling_frequency_hz
    # A matching name allows any unit, up to a sample index, but not a timestamp.
    high = MAX_SAMPLES if has_matching_name else compute_max_start_s(acquisition)
    return _is_per_transmit(recording, values) and bool(low <= max_magnitude <= high)


def _is_pulse_delay(recording: Recording, values: Array, has_matching_name: bool) -> bool:
    periods = values * recording.center_frequency_hz
    is_in_range = has_matching_name or bool(
        periods.min() >= 0.1 and periods.max() <= _MAX_PULSE_PERIODS
    )
    return _is_per_transmit(recording, values) and is_in_range


def _is_sound_speed(recording: Recording, values: Array, has_matching_name: bool) -> bool:
    if values.size > 1:
        return False
    low, high = _SOUND_SPEED_RANGE_M_S
    speeds_m_s = values * np.array([1, 1e3] if has_matching_name else [1])
    default_m_s = recording.acquisition.sound_speed_m_s
    return any(low <= speed <= high and not _is_close(speed, default_m_s) for speed in speeds_m_s)


def _is_frequency(recording: Recording, values: Array, has_matching_name: bool) -> bool:
    if not _is_per_transmit(recording, values):
        return False
    low, high = _FREQUENCY_RANGE_HZ
    frequencies_hz = values.max() * np.array([1, 1e6] if has_matching_name else [1])
    deviations = np.abs(frequencies_hz / recording.center_frequency_hz - 1)
    is_in_range = (low <= frequencies_hz) & (frequencies_hz <= high)
    return bool((is_in_range & (deviations > _FREQUENCY_TOLERANCE)).any())


def _is_element_width(recording: Recording, values: Array, has_matching_name: bool) -> bool:
    if values.size > 1:
        return False
    pitch_m = compute_pitch_m(recording.acquisition)
    default_m = recording.acquisition.effective_width_m
    widths_m = values * np.array([1, 1e-3] if has_matching_name else [1])
    return any(
        0.5 < width_m / pitch_m < 1 + _TOLERANCE and not _is_close(width_m, default_m)
        for width_m in widths_m
    )


def _is_apodization(recording: Recording, values: Array, has_matching_name: bool) -> bool:
    table = _broadcast_to_table(recording, values, recording.acquisition.n_elements)
    max_magnitude = np.abs(values).max()
    if table is None:  # a polarity for each transmit
        is_polarity = bool((np.abs(values) == 1).all() and np.ptp(values))
        return _is_per_transmit(recording, values) and is_polarity
    # Weights peak near 1. A table with larger values is a code; one with smaller values is delays.
    is_in_range = has_matching_name or (
        max_magnitude >= 0.1 and (max_magnitude <= 1 or values.ndim == 2)
    )
    default = recording.source.read_array("tx_apodizations")
    return is_in_range and not _is_close(table / max_magnitude * default, default)


def _is_receive_mask(recording: Recording, values: Array, has_matching_name: bool) -> bool:
    acquisition = recording.acquisition
    table = _broadcast_to_table(recording, values, acquisition.n_elements)
    if (
        table is None
        or not (has_matching_name or values.ndim == 2)
        or not np.isin(table, (0, 1)).all()
    ):
        return False
    default = True if acquisition.listening is None else acquisition.listening
    return bool((table[recording.transmit_indices] != default).any())


def _is_channel_map(recording: Recording, values: Array, has_matching_name: bool) -> bool:
    n_receivers = recording.source.shape[3]
    table = _broadcast_to_table(recording, values, n_receivers)
    if table is None:
        return False
    is_permutation = bool((np.sort(table) - table.min() == np.arange(n_receivers)).all())
    return is_permutation and table.min() in (0, 1) and bool((np.diff(table) < 0).any())


def _is_time_gain(recording: Recording, values: Array, has_matching_name: bool) -> bool:
    if values.shape != (recording.acquisition.n_samples,) or _is_sample_axis(recording, values):
        return False
    is_rising = values.min() >= 0 and (np.diff(values) >= 0).all()
    return bool(np.ptp(values) and (has_matching_name or is_rising))


#: Each quantity that has a default, by key.
_QUANTITIES = {
    "initial_times": _Quantity(
        "s",
        r"t ?(0|zero)|(t|time) ?(start|offset|zero|0)|(start|first|initial) ?(time|sample|depth)s?"
        r"|(acq\w*|rx|receive|trigger|adc) ?(delay|offset)s?",
        _is_start_time,
    ),
    "tx_apodizations": _Quantity(
        "", r"(?<!rx )(?<!receive )(tx ?)?apo(d\w*)?|codes?|encoding", _is_apodization
    ),
    "sound_speed": _Quantity("m/s", r"^c ?0?$|sos|speed|velocity", _is_sound_speed),
    "center_frequency": _Quantity("hz", r"f ?[c0]|cent(er|re) ?freq\w*", _is_frequency),
    "demodulation_frequency": _Quantity("hz", r"f?demod\w*|carrier", _is_frequency),
    "t_peak": _Quantity("s", r"pulse ?delay|(t|time) ?(to )?peak|peak ?time", _is_pulse_delay),
    "element_width": _Quantity("m", r"width", _is_element_width),
    "rx_aperture_indices": _Quantity("", r"connector|channel ?(map|order)", _is_channel_map),
    "listening": _Quantity("", r"listening|(rx|receive) ?mask", _is_receive_mask),
    "tgc_gain_curve": _Quantity("", r"tgc|tvg|gains?", _is_time_gain),
}
