"""Detection of IQ data stored as RF, with I and Q in alternate samples."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power

_BAND_COUNT = 16
#: Both ends of the spectrum must exceed its middle by this ratio.
_MIN_END_RATIO = 3.0
#: The maximum difference between the spectrum's mirrored halves, as a fraction of its power.
_MAX_ASYMMETRY = 0.25


def has_interleaved_spectrum(frame: Tensor) -> bool:
    """Return whether RF samples have the spectrum of two interleaved baseband signals.

    That has equal lobes at zero and at half the sampling rate. RF echoes have one lobe between.
    """
    window = torch.hann_window(frame.shape[1], dtype=frame.dtype)[:, None]
    spectrum = compute_power(torch.fft.rfft(frame * window, dim=1)).mean(dim=(0, 2))
    bands = torch.nn.functional.adaptive_avg_pool1d(spectrum[None], _BAND_COUNT)[0]
    lower_half = bands[: _BAND_COUNT // 2]
    upper_half = bands[_BAND_COUNT // 2 :].flip(0)
    end_power = lower_half[:3].mean().minimum(upper_half[:3].mean())
    middle_power = lower_half[-2:].mean().maximum(upper_half[-2:].mean())
    asymmetry = (lower_half - upper_half).abs().sum() / (bands.sum() + DIVISION_EPSILON)
    return bool(end_power > _MIN_END_RATIO * middle_power and asymmetry < _MAX_ASYMMETRY)


def list_deinterleaved(
    acquisition: Acquisition, frame: Tensor
) -> Iterator[tuple[Acquisition, Tensor]]:
    """Yield the frame as IQ, with either sign of Q, at half the nominal rate and at that rate."""
    pair_count = acquisition.n_samples // 2
    iq = torch.complex(frame[:, : 2 * pair_count : 2], frame[:, 1 : 2 * pair_count : 2])
    for rate_hz in (
        max(acquisition.sampling_frequency_hz / 2, 1e4),
        acquisition.sampling_frequency_hz,
    ):
        iq_acquisition = replace(
            acquisition, is_iq=True, n_samples=pair_count, sampling_frequency_hz=rate_hz
        )
        yield iq_acquisition, iq
        yield iq_acquisition, iq.conj().resolve_conj()
