"""Inference of the channel order from the spatial coherence of neighbouring elements."""

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power, smooth_axis
from dbrefocus.kernels import select_kernels

_MAX_TRANSMIT_COUNT = 16
_DEPTH_WINDOW_COUNT = 4
_BLOCKS_PER_WINDOW = 4  # of consecutive samples, for each of the two interleaved subsets


def compute_channel_coherence(frame: Tensor, period_samples: float) -> Tensor:
    """Return the squared correlation between channels as (2, channel, channel).

    The first axis has two interleaved subsets of the samples. Each is averaged over a few depth
    windows, and has a zero diagonal. `period_samples` is the carrier's period.
    """
    transmit_stride = -(-len(frame) // _MAX_TRANSMIT_COUNT)
    frame = frame[::transmit_stride]
    if not frame.is_complex():  # use the analytic signal
        frame = torch.fft.ifft(torch.fft.rfft(frame, dim=1), frame.shape[1], dim=1)
    depth_power = compute_power(frame).mean(dim=(0, 2))
    depth_power = smooth_axis(select_kernels("cpu"), depth_power, 4 * period_samples)
    frame = frame * (depth_power + 0.01 * depth_power.mean() + DIVISION_EPSILON).rsqrt()[:, None]
    blocks = frame.tensor_split(2 * _DEPTH_WINDOW_COUNT * _BLOCKS_PER_WINDOW, dim=1)
    flat_blocks = (block.flatten(0, 1) for block in blocks)
    covariances = torch.stack([block.mH @ block for block in flat_blocks])
    covariances = covariances.unflatten(0, (_DEPTH_WINDOW_COUNT, _BLOCKS_PER_WINDOW, 2)).sum(dim=1)
    energy = covariances.diagonal(dim1=2, dim2=3).real
    energy_products = (energy[..., None] * energy[..., None, :]).sum(dim=0)
    coherence = compute_power(covariances).sum(dim=0) / (energy_products + DIVISION_EPSILON)
    return coherence * (1 - torch.eye(frame.shape[2]).float())


def infer_channel_order(similarity: Tensor) -> list[int]:
    """Return a path through all channels, built greedily from `similarity` (channel, channel)."""
    channel_count = len(similarity)
    adjacency: list[list[int]] = [[] for _ in range(channel_count)]
    components = DisjointSet(range(channel_count))
    rows, columns = np.triu_indices(channel_count, 1)
    for edge_index in np.argsort(-similarity.numpy()[rows, columns], kind="stable"):
        first, second = int(rows[edge_index]), int(columns[edge_index])
        are_endpoints = len(adjacency[first]) < 2 and len(adjacency[second]) < 2
        if are_endpoints and components.merge(first, second):
            adjacency[first].append(second)
            adjacency[second].append(first)
            if components.n_subsets == 1:
                break
    order = [next(channel for channel in range(channel_count) if len(adjacency[channel]) == 1)]
    while len(order) < channel_count:
        order.append(next(channel for channel in adjacency[order[-1]] if channel not in order[-2:]))
    return order
