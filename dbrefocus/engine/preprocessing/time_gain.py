"""Time gain compensation. It does not commute with transmit delays, so it is removed first."""

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.preprocessing.artefacts import remove_interference_preserving_clipping
from dbrefocus.errors import InputError


def validate_time_gain(name: str, gain: Tensor, n_samples: int) -> Tensor:
    """Return `gain` (sample,) in float32. `name` identifies it in the error message."""
    if gain.shape != (n_samples,) or not 0 < gain.max() < torch.inf or not gain.min() >= 0:
        raise InputError(
            f"{name} must hold one finite gain for each sample, none negative and not all zero: "
            f"its shape is {tuple(gain.shape)}, and n_samples is {n_samples}"
        )
    return gain.float()


def remove_time_gain(frame: Tensor, gain: Tensor) -> Tensor:
    """Return `frame` divided by `gain` (sample,), with zeros where the gain is zero.

    Interference is removed first, because a DC offset is constant only before the division.
    """
    filtered = remove_interference_preserving_clipping(frame)
    return filtered * torch.where(gain > 0, 1 / gain, 0)[:, None]


def compute_multistatic_gain(acquisition: Acquisition, gain: Tensor) -> Tensor:
    """Return `gain` at each sample of the multistatic window, with its end values repeated."""
    multistatic = acquisition.to_multistatic()
    offset_s = multistatic.start_times_s[0] - acquisition.start_times_s.min()
    offset_samples = round(offset_s * multistatic.sampling_frequency_hz)
    indices = torch.arange(multistatic.n_samples, device=gain.device) + offset_samples
    return gain[indices.clamp(0, len(gain) - 1)]
