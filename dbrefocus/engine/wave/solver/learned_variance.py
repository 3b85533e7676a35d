"""The network of the `joined` method: a hook that corrects the variance map Σ."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.engine.wave.solver.variance_map import VarianceState, compute_resolved_fraction
from dbrefocus.network.checkpoint import load_network

CHECKPOINT_PURPOSE = "a joined prior"
FEATURE_COUNT = 6
#: The pixels in a resolution cell, as the features and training targets of stored weights assume.
NOMINAL_PIXELS_PER_CELL = 1.5
_MAX_LOG_FACTOR = 6


class LearnedVariance:
    """A `VarianceHook` that multiplies Σ by a factor that a network predicts.

    If `n_elements` differs from that of the training probe, the network mispredicts pixels that no
    transmit insonifies. Each pixel's correction is then scaled by its resolved fraction.
    """

    def __init__(self, weights_path: Path, n_elements: int, device: torch.device) -> None:
        network, trained_element_count = load_network(
            weights_path, CHECKPOINT_PURPOSE, _read_element_count
        )
        self._network = network.to(device)
        self._matches_training_probe = trained_element_count == n_elements

    def __call__(self, state: VarianceState) -> Tensor:
        """Return the corrected Σ, as (row, column)."""
        features = compute_features(state)[None]
        log_factor = self._network(features, features.new_zeros(1))[0, 0, 0]
        log_factor = log_factor.clamp(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)
        if not self._matches_training_probe:
            log_factor *= compute_resolved_fraction(
                state.variance, state.precision, state.pixels_per_cell
            )
        return state.variance * log_factor.exp()


def compute_features(state: VarianceState) -> Tensor:
    """Return the network's input, as (feature, 1, row, column).

    The features are dimensionless and hold no position, so they apply to any probe.
    """
    mean_variance = compute_weighted_mean_variance(state)
    maps = (
        (state.variance / mean_variance + 1e-4).log() / 4,
        (compute_power(state.image) / mean_variance + 1e-4).log() / 4,
        (state.precision * mean_variance + 1e-3).log() / 4,
        (compute_power(state.image) / state.variance).sqrt().clamp(max=6),
        1 - compute_resolved_fraction(state.variance, state.precision, NOMINAL_PIXELS_PER_CELL),
        state.facing,
    )
    return (torch.stack(maps) * (state.energy > 0))[:, None]


def compute_weighted_mean_variance(state: VarianceState) -> Tensor:
    """Return the mean of Σ, weighted by each pixel's echo energy."""
    return (state.variance * (state.energy / state.energy.sum())).sum()


def _read_element_count(header: dict[str, Any]) -> int:
    """Return the training probe's element count, after checking the network's channel counts."""
    architecture = header["architecture"]
    channel_counts = architecture["inputs"], architecture["outputs"]
    if channel_counts != (FEATURE_COUNT, 1):
        raise ValueError(
            "the features do not match the network: expected (inputs, outputs) = "
            f"({FEATURE_COUNT}, 1), got {channel_counts}"
        )
    return len(header["probe"]["element_positions_m"])
