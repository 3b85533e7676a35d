"""A Verasonics `TW`: the excitation of each element, and the band of its echoes."""

import math
from typing import NamedTuple

import numpy as np

from dbrefocus.errors import InputError
from dbrefocus.io.verasonics.probe import Array, Probe
from dbrefocus.io.verasonics.structs import Struct

#: Tissue returns a second harmonic about 20 dB below its fundamental.
_HARMONIC_AMPLITUDE = 0.1
_END_OF_STATES = 30  # the command that ends a waveform in `TW.States`


class Pulse(NamedTuple):
    """The excitation of one `TX`."""

    center_hz: float
    peak_s: float
    #: (element,): the signed amplitude of the excitation, without `TX.Apod`.
    amplitudes: Array
    #: The `TW.States` of a waveform that is not parametric, starting with a positive level.
    waveform_states: bytes


def read_pulse(probe: Probe, transmit: Struct, waveform: Struct) -> Pulse:
    """Return the `Pulse` of the `TX` struct `transmit`, whose `TW` struct is `waveform`.

    Raise `InputError` unless the active elements differ only in sign and amplitude.
    """
    is_active = probe.get_element_values(transmit, "Apod") != 0
    peak_s = waveform.get_scalar("peak", 0) / probe.frequency_hz
    if waveform.get_string("type", "") == "parametric":
        key = "Parameters"
        rows = np.atleast_2d(waveform.get_array("Parameters"))
        if rows.ndim != 2 or rows.shape[1] < 4 or not np.isfinite(rows).all():
            raise InputError(f"{waveform.name}.Parameters must be rows of four finite numbers")
        frequencies_mhz, duty_cycles, half_cycle_counts, polarities = rows.T[:4]
        # The fundamental of a three-level square wave is proportional to sin(duty cycle · π/2).
        amplitudes = np.sign(polarities) * np.sin(np.pi / 2 * duty_cycles) * (half_cycle_counts > 0)
        shapes = np.stack([frequencies_mhz, half_cycle_counts], axis=1)
    elif waveform.has_field("States"):
        key = "States"
        amplitudes, shapes = _split_states(waveform)
    else:
        return Pulse(probe.frequency_hz, peak_s, np.ones(len(is_active)), b"")

    row_indices = np.zeros(len(is_active), np.int64)
    if len(shapes) > 1:
        name = f"{waveform.name}.{key}"
        row_indices = probe.expand_to_elements(transmit, np.arange(len(shapes)), name).astype(int)
    amplitudes = amplitudes[row_indices]
    shapes = shapes[row_indices]
    active_shapes = shapes[is_active & (amplitudes != 0)]
    shape = active_shapes[0] if len(active_shapes) else shapes[0]
    if (active_shapes != shape).any():
        raise InputError(
            f"{waveform.name}.{key} gives the elements of {transmit.name} different waveforms: "
            "only their polarity and amplitude may differ"
        )
    if key == "Parameters":
        return Pulse(1e6 * float(shape[0]), peak_s, amplitudes, b"")
    return Pulse(probe.frequency_hz, peak_s, amplitudes, np.trim_zeros(shape, "b").tobytes())


def _split_states(waveform: Struct) -> tuple[Array, Array]:
    """Return each channel's initial polarity, and its flattened states divided by that."""
    states = waveform.get_array("States")
    states = np.atleast_3d(np.atleast_2d(states))
    if states.ndim != 3 or states.shape[1] != 2:
        raise InputError(f"{waveform.name}.States has shape {states.shape}, not (row, 2, channel)")
    levels, durations = states.transpose(1, 2, 0)  # each (channel, row)
    is_before_end = np.cumsum(np.abs(levels) == _END_OF_STATES, axis=1) == 0
    is_driven = (np.abs(levels) == 1) & is_before_end
    first_driven = is_driven.argmax(axis=1)[:, None]
    polarities = np.take_along_axis(levels * is_driven, first_driven, axis=1)
    levels = np.where(is_driven, levels * polarities, np.abs(levels))
    shapes = np.stack([levels, durations], axis=2) * is_before_end[..., None]
    return polarities[:, 0], shapes.reshape(len(shapes), -1)


def is_fundamental_suppressed(probe: Probe, receive: Struct, center_hz: float) -> bool:
    """Return whether the probe's band or `Receive.InputFilter` selects the second harmonic."""
    if probe.band_hz.mean() > math.sqrt(2) * center_hz:  # nearer the harmonic, in octaves
        return True
    if not receive.has_field("InputFilter"):
        return False
    # One half of a symmetric filter, with the centre tap last.
    taps = np.atleast_2d(receive.get_array("InputFilter"))[0, ::-1]
    lags = np.arange(len(taps))
    phases = 2 * np.pi * lags * center_hz / (1e6 * receive.get_scalar("decimSampleRate"))
    coefficients = taps * np.where(lags, 2, 1)
    fundamental_gain, harmonic_gain = np.abs(np.cos([phases, 2 * phases]) @ coefficients)
    return bool(fundamental_gain < _HARMONIC_AMPLITUDE * harmonic_gain)
