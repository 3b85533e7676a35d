"""B-mode log compression, on any device and with no read on the host."""

import torch
from torch import Tensor

DYNAMIC_RANGE_DB = 50.0


def compute_reference_level(envelope: Tensor) -> Tensor:
    """Return the envelope shown as 0 dB: its 99.99th percentile, or 1 if that is zero."""
    rank = 1e-4 * (envelope.numel() - 1)
    largest = envelope.flatten().topk(min(int(rank) + 2, envelope.numel())).values[int(rank) :]
    level = largest[0].lerp(largest[-1], rank % 1)
    return level.where(level > 0, 1)


def log_compress_envelope(
    envelope: Tensor, reference_level: Tensor | float, range_db: float
) -> Tensor:
    """Return `envelope` in dB relative to `reference_level`, clamped to [−`range_db`, 0]."""
    return (20 * torch.log10(envelope / reference_level)).clamp(-range_db, 0)
