"""Estimates the peak time and relative gain of each transmit's pulse from stored waveforms."""

import numpy as np
import scipy  # whose submodules load on first use; `signal` takes 0.4 s

from dbrefocus.errors import InputError
from dbrefocus.io.source import Array

WAVEFORM_RATE_HZ = 250e6
#: At this normalised correlation, the first pulse explains all but a fifth of the echo.
_MIN_CORRELATION = 0.9


def compute_envelope_peak_s(waveform: Array) -> float:
    """Return the time of the envelope's maximum, for a `waveform` at `WAVEFORM_RATE_HZ`."""
    return float(np.abs(scipy.signal.hilbert(waveform)).argmax()) / WAVEFORM_RATE_HZ


def estimate_relative_gains_and_delays(waveforms: Array) -> tuple[Array, Array]:
    """Return each transmit's gain and delay in seconds, relative to the first transmit.

    `waveforms` is (transmit, sample). Waveforms that differ in shape raise `InputError`.
    """
    unique_waveforms, waveform_indices = np.unique(waveforms, axis=0, return_inverse=True)
    gains = np.ones(len(unique_waveforms))
    delays_s = np.zeros(len(unique_waveforms))
    reference = waveforms[0]
    for index, waveform in enumerate(unique_waveforms):
        if np.array_equal(waveform, reference):
            continue
        correlation = np.pad(scipy.signal.correlate(waveform, reference), 1)
        peak_index = int(np.abs(correlation).argmax())
        if not abs(correlation[peak_index]) > _MIN_CORRELATION * np.linalg.norm(
            waveform
        ) * np.linalg.norm(reference):
            raise InputError(
                "the waveform's shape differs between transmits: "
                "select transmits of one shape with --transmits"
            )
        before, peak, after = correlation[peak_index - 1 : peak_index + 2]
        parabolic_offset = (after - before) / (4 * peak - 2 * before - 2 * after)
        lag = peak_index - len(reference) + parabolic_offset
        gains[index] = peak / (reference @ reference)
        delays_s[index] = lag / WAVEFORM_RATE_HZ
    return gains[waveform_indices.ravel()], delays_s[waveform_indices.ravel()]
