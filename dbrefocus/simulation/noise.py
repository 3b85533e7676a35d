"""The paper's measurement noise."""

import torch
from torch import Tensor


def add_noise(frame: Tensor, snr_db: float = 10.0, seed: int = 0, ramp_db: float = 35.0) -> Tensor:
    """Add white Gaussian noise that grows by `ramp_db` from the first sample to the last.

    `frame` is (..., sample, receiver), and `snr_db` is its total power over the total noise power.
    """
    power = 10 ** (torch.linspace(0, ramp_db, frame.shape[-2], dtype=torch.float32) / 10)
    power *= frame.abs().square().mean().cpu() / 10 ** (snr_db / 10) / power.mean()
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(frame.shape, dtype=frame.dtype, generator=generator)
    return frame + (noise * power.sqrt()[:, None]).to(frame.device)
