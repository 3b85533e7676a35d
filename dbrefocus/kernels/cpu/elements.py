"""The CPU kernel for per-element delay-and-sum."""

import math

import numpy as np
import torch
from torch import Tensor

from dbrefocus.kernels.cpu.compile import jit_kernel
from dbrefocus.kernels.cpu.tasks import Array, parallel_for
from dbrefocus.kernels.table import FRACTION_BITS, TravelTable

_PIXELS_PER_TASK = 1024  # all elements' delays and weights for one task fit in the CPU cache
_PADDING_SAMPLES = 2  # zeros at each end of a trace, to which out-of-range samples are clamped


def sum_by_element(table: TravelTable, traces: Tensor) -> Tensor:
    """Return each element's delay-and-sum, (element, pixel). See `reference.sum_by_element`."""
    table.check_single_patch_traces(traces)
    delay = table.delay[0].mT.flatten(0, 1)[: table.n_elements]
    weight = table.weight[0].mT.flatten(0, 1)[: table.n_elements]
    out = torch.empty_like(weight, memory_format=torch.contiguous_format)
    padding = _PADDING_SAMPLES, _PADDING_SAMPLES
    padded_traces = torch.nn.functional.pad(traces[0].resolve_conj(), padding).numpy()
    delay_offset = (table.first_sample + _PADDING_SAMPLES) << FRACTION_BITS

    def run_task(task: int) -> None:
        pixels = slice(task * _PIXELS_PER_TASK, (task + 1) * _PIXELS_PER_TASK)
        task_delay = delay[:, pixels].contiguous().numpy()
        task_weight = weight[:, pixels].contiguous().numpy()
        sums = np.zeros_like(task_weight)
        _sum_pixel_block(task_delay, task_weight.conj(), padded_traces, delay_offset, sums)
        out.numpy()[:, pixels] = sums

    parallel_for(run_task, math.ceil(table.n_pixels / _PIXELS_PER_TASK))
    return out


@jit_kernel
def _sum_pixel_block(
    delay: Array, weight: Array, traces: Array, delay_offset: int, sums: Array
) -> None:
    """Add each pair's interpolated and weighted sample to both of its elements' `sums`."""
    n_elements, n_pixels = delay.shape
    max_sample = traces.shape[1] - 2
    pair = 0
    for tx in range(n_elements):
        for rx in range(tx, n_elements):
            trace = traces[pair]
            pair += 1
            for pixel in range(n_pixels):
                position = delay[tx, pixel] + delay[rx, pixel] + delay_offset
                sample = np.uint64(min(max(position >> FRACTION_BITS, 0), max_sample))
                fixed_fraction = position & ((1 << FRACTION_BITS) - 1)
                fraction = np.float32(fixed_fraction) * np.float32(0.5**FRACTION_BITS)
                early = trace[sample]
                slope = trace[sample + np.uint64(1)] - early
                value = early + np.complex64(complex(slope.real * fraction, slope.imag * fraction))
                value *= weight[tx, pixel] * weight[rx, pixel]
                sums[tx, pixel] += value
                sums[rx, pixel] += value
