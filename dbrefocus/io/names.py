"""Matches a file's variable names to the keys that are read.

A name that resembles a missing key raises an error, so a misspelling never selects a default.
"""

from collections.abc import Collection, Iterable
from difflib import SequenceMatcher

from dbrefocus.errors import InputError

#: The keys whose values are two-dimensional.
TABLE_KEYS = (
    "probe_geometry",
    "t0_delays",
    "tx_apodizations",
    "rx_aperture_indices",
    "waveforms_one_way",
    "waveforms_two_way",
)
VARIABLE_KEYS = (
    "raw_data",
    *TABLE_KEYS,
    "sampling_frequency",
    "center_frequency",
    "demodulation_frequency",
    "initial_times",
    "sound_speed",
    "element_width",
    "t_peak",
    "lens_thickness",
    "lens_sound_speed",
    "tgc_gain_curve",
    "time_to_next_transmit",
)
#: The key for each name in the Python API. The last three have no key in zea.
API_NAMES = {
    "element_positions_m": "probe_geometry",
    "delays_s": "t0_delays",
    "apodization": "tx_apodizations",
    "start_times_s": "initial_times",
    "sampling_frequency_hz": "sampling_frequency",
    "center_frequency_hz": "center_frequency",
    "demodulation_frequency_hz": "demodulation_frequency",
    "sound_speed_m_s": "sound_speed",
    "element_width_m": "element_width",
    "pulse_delay_s": "t_peak",
    "time_to_next_transmit_s": "time_to_next_transmit",
    "time_gain": "tgc_gain_curve",
    "frame_period_s": "frame_period_s",
    "listening": "listening",
    "is_iq": "is_iq",
}
#: zea's keys for other quantities. They resemble `VARIABLE_KEYS`, but are not misspellings.
_UNREAD_ZEA_KEYS = "probe_center_frequency", "element_height", "lens_correction"
#: A name this similar to a key is a misspelling of it, such as `demod_frequency`.
_MIN_SIMILARITY = 0.8


def match_variable_names(names: Collection[str], accepts_api_names: bool = True) -> dict[str, str]:
    """Return the variable name for each key that the file has, ignoring letter case.

    Args:
        names: The variable names in the file.
        accepts_api_names: Whether `API_NAMES` also match. zea's names take precedence.
    """
    names_by_key: dict[str, str] = {}
    spellings = {key: key for key in VARIABLE_KEYS} | (API_NAMES if accepts_api_names else {})
    for spelling, key in spellings.items():
        candidates = [name for name in names if name.lower() == spelling]
        candidates = [spelling] if spelling in candidates else candidates
        if len(candidates) > 1:
            raise InputError(f"{candidates[0]} and {candidates[1]} both stand for {key}: keep one")
        if candidates:
            names_by_key.setdefault(key, candidates[0])
    for name in names:
        if name in names_by_key.values():
            continue
        similar_key = _find_similar_key(name)
        if similar_key and similar_key not in names_by_key:
            raise InputError(
                f"it has {name!r} but no {similar_key}: "
                "rename it if it is that, or else leave it out"
            )
    return names_by_key


def check_nested_variables(paths: Iterable[str], matched_keys: Collection[str]) -> None:
    """Raise `InputError` if a struct field resembles a key that is not in `matched_keys`.

    `paths` are dotted. Names without an underscore are skipped: scanners' structs use camel case.
    """
    for path in paths:
        struct_name = path.partition(".")[0]
        name = path.rpartition(".")[2]
        if "." not in path or "_" not in name:
            continue
        key = _find_similar_key(name)
        if key and key not in matched_keys:
            raise InputError(
                f"{name!r} is inside {struct_name!r}, where it is not read: "
                f"save it as a variable of its own, named {key}"
            )


def _find_similar_key(name: str) -> str | None:
    similarity, key = max(
        (_compute_similarity(name.lower(), key), key) for key in (*VARIABLE_KEYS, *_UNREAD_ZEA_KEYS)
    )
    return key if similarity >= _MIN_SIMILARITY and key in VARIABLE_KEYS else None


def _compute_similarity(name: str, key: str) -> float:
    if set(name.split("_")) - {"of"} == set(key.split("_")):
        return 1.0
    return SequenceMatcher(None, name.replace("_", ""), key.replace("_", "")).ratio()
