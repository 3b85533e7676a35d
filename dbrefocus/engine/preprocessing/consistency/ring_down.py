"""Muting of the transducer's ring-down, which is not an echo and need not obey reciprocity."""

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition

_RING_DOWN_PERIODS = 12  # muted after the last firing, and faded in over as many again


def mute_ring_down(acquisition: Acquisition, frame: Tensor) -> Tensor:
    """Return `frame` with zeros until shortly after the last firing, in at most half the record."""
    last_firing_s = acquisition.delays_s.max() - acquisition.start_times_s.min()
    ramp_samples = _RING_DOWN_PERIODS * acquisition.period_samples
    pulse_peak_samples = (
        last_firing_s + acquisition.pulse_delay_s
    ) * acquisition.sampling_frequency_hz
    first_sample = min(pulse_peak_samples + ramp_samples, acquisition.n_samples / 2)
    ramp = (torch.arange(acquisition.n_samples) - first_sample) / ramp_samples
    taper = (ramp.float().clamp(0, 1) * (torch.pi / 2)).sin().square()
    return frame * taper[:, None]
