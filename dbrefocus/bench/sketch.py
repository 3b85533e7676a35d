"""Fixed-size random projections, for estimating the distance between two large tensors."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from dbrefocus.engine.tensors.arrays import as_real

#: The estimate of a squared distance has a relative deviation of √(2 / 32), about 1 dB.
SKETCH_SIZE = 32


def compute_sketch(tensor: Tensor) -> list[float]:
    """Return a CountSketch: the values of `tensor`, with fixed random signs, summed in buckets."""
    values = as_real(tensor.detach().cpu()).numpy().ravel()
    # RandomState's stream is frozen, so a sketch stays comparable across NumPy releases.
    generator = np.random.RandomState(0)
    buckets = generator.randint(2 * SKETCH_SIZE, size=values.size, dtype=np.uint8)
    positive, negative = np.bincount(buckets, values, 2 * SKETCH_SIZE).reshape(2, -1)
    with np.errstate(invalid="ignore"):  # ∞ − ∞ is NaN, which the caller reports
        return (positive - negative).tolist()


def is_within_distance(actual: Sequence[float], expected: Sequence[float], limit_db: float) -> bool:
    """Return whether ‖actual − expected‖ / ‖expected‖ is at most `limit_db`, for two sketches."""
    max_distance = 10 ** (limit_db / 20) * math.hypot(*expected)
    return math.isfinite(max_distance) and math.dist(actual, expected) <= max_distance
