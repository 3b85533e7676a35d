"""CPU kernels for the fast-time Fourier transforms, vectorised across receivers.

Two real receivers are transformed as one complex signal. See `reference.spectrum` for the shapes.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dbrefocus.kernels.cpu.compile import jit_kernel
from dbrefocus.kernels.cpu.fft import compute_twiddle_factors, fft
from dbrefocus.kernels.cpu.simd import (
    LANES,
    accumulate_vector,
    broadcast_scalar,
    conjugate,
    deinterleave,
    interleave,
    load,
    load_partial,
    multiply_by_i,
    store,
    store_partial,
)
from dbrefocus.kernels.cpu.tasks import (
    Array,
    allocate_aligned,
    choose_task_count,
    parallel_for,
    to_flat_floats,
)

#: Adjacent vectors that are copied together, since an isolated cache line is slow to fetch.
_TILE_VECTORS = 4


def spectrum(signal: Tensor, length: int, bins: Tensor | None) -> Tensor:
    """Return the spectrum of the zero-padded `signal` at `bins`, or at every bin for `None`."""
    batch_size, n_rows, _, n_receivers = signal.shape
    bin_indices = _resolve_bin_indices(length, bins, signal.is_complex())
    out = signal.new_empty(batch_size, len(bin_indices), n_rows, n_receivers, dtype=torch.cfloat)
    _run_transform(_compute_spectrum, signal, out, length, bin_indices)
    return out


def signal(
    spectrum: Tensor, length: int, bins: Tensor | None, n_samples: int, is_complex: bool
) -> Tensor:
    """Return the first `n_samples` of the inverse of `spectrum`, which is zero outside `bins`."""
    batch_size, _, n_rows, n_receivers = spectrum.shape
    dtype = torch.cfloat if is_complex else torch.float32
    out = spectrum.new_empty(batch_size, n_rows, n_samples, n_receivers, dtype=dtype)
    bin_indices = _resolve_bin_indices(length, bins, is_complex)
    _run_transform(_compute_signal, out, spectrum, length, bin_indices)
    return out


def _resolve_bin_indices(length: int, bins: Tensor | None, is_complex: bool) -> Array:
    """Return non-negative bin indices. NumPy's indexing rejects any that is out of range."""
    all_bins = np.arange(length if is_complex else length // 2 + 1)
    return all_bins if bins is None else all_bins[bins.numpy()]


def _run_transform(
    kernel: Callable[..., None], signal: Tensor, spectrum: Tensor, length: int, bins: Array
) -> None:
    if signal.shape[2] > length or spectrum.shape[1] != len(bins):
        raise ValueError(
            f"expected at most length={length} samples and exactly {len(bins)} bins, got "
            f"signal shape {tuple(signal.shape)} and spectrum shape {tuple(spectrum.shape)}"
        )
    if signal.dtype.to_real() != torch.float32 or spectrum.dtype != torch.cfloat:
        raise ValueError(
            "signal must be float32 or complex64 and spectrum complex64, got "
            f"{signal.dtype} and {spectrum.dtype}"
        )
    is_complex = signal.is_complex()
    row_floats = signal.shape[3] * (2 if is_complex else 1)
    signal_floats = to_flat_floats(signal).reshape(*signal.shape[:3], row_floats)
    operands = signal_floats, to_flat_floats(spectrum), bins, compute_twiddle_factors(length)
    n_tasks = choose_task_count(signal_floats.size)

    def run_task(task: int) -> None:
        # One buffer for each vector of a tile, and the FFT's scratch. An odd number of vectors in
        # each avoids cache conflicts between them.
        n_buffers = _TILE_VECTORS + 1
        buffers = allocate_aligned(n_buffers * (length | 1) * LANES).reshape(n_buffers, -1)
        kernel(task, n_tasks, *operands, buffers, is_complex)

    parallel_for(run_task, n_tasks)


@jit_kernel
def _compute_spectrum(
    task: int,
    n_tasks: int,
    signal: Array,
    out: Array,
    bins: Array,
    twiddle_factors: Array,
    buffers: Array,
    is_complex: bool,
) -> None:
    """Transform one task's jobs. A job is one tile of receivers in one row of one batch item."""
    batch_size, n_rows, n_samples, width = signal.shape
    length = len(twiddle_factors)
    samples = signal.reshape(-1)
    scratch = np.empty(LANES, np.float32)
    buffer_floats = buffers.shape[1]
    n_tiles = -(-width // (_TILE_VECTORS * LANES))
    unpacking_gain = 1 if is_complex else 2
    scale = broadcast_scalar(length**-0.5 / unpacking_gain, LANES)
    n_jobs = batch_size * n_rows * n_tiles
    for job in range(task * n_jobs // n_tasks, (task + 1) * n_jobs // n_tasks):
        row = job // n_tiles
        tile_start = job % n_tiles * _TILE_VECTORS * LANES
        n_vectors = min(-((tile_start - width) // LANES), _TILE_VECTORS)
        for sample in range(n_samples):
            for vector in range(n_vectors):
                column = tile_start + vector * LANES
                offset = (row * n_samples + sample) * width + column
                value = load_partial(samples, offset, width - column, scratch)
                store(buffers, vector * buffer_floats + sample * LANES, value * scale)
        buffers[:n_vectors, n_samples * LANES :] = 0
        for vector in range(n_vectors):
            fft(buffers[vector], buffers[_TILE_VECTORS], twiddle_factors)
        for position, fft_bin in enumerate(bins):
            row_offset = ((row // n_rows * len(bins) + position) * n_rows + row % n_rows) * width
            for vector in range(n_vectors):
                column = tile_start + vector * LANES
                offset = row_offset + column
                remaining = width - column
                value = load(buffers, vector * buffer_floats + fft_bin * LANES, LANES, LANES)
                if is_complex:
                    store_partial(out, offset, remaining, scratch, value)
                else:  # separate the two real receivers by conjugate symmetry
                    negative_bin = length - fft_bin if fft_bin else 0
                    mirror_offset = vector * buffer_floats + negative_bin * LANES
                    mirror = conjugate(load(buffers, mirror_offset, LANES, LANES))
                    low, high = interleave(value + mirror, multiply_by_i(mirror - value), 2)
                    store_partial(out, 2 * offset, 2 * remaining, scratch, low)
                    store_partial(out, 2 * offset + LANES, 2 * remaining - LANES, scratch, high)


@jit_kernel
def _compute_signal(
    task: int,
    n_tasks: int,
    out: Array,
    spectrum: Array,
    bins: Array,
    twiddle_factors: Array,
    buffers: Array,
    is_complex: bool,
) -> None:
    """Invert `_compute_spectrum`, by a forward FFT with each frequency negated."""
    batch_size, n_rows, n_samples, width = out.shape
    length = len(twiddle_factors)
    samples = out.reshape(-1)
    scratch = np.empty(LANES, np.float32)
    buffer_floats = buffers.shape[1]
    n_tiles = -(-width // (_TILE_VECTORS * LANES))
    scale = broadcast_scalar(length**-0.5, LANES)
    n_jobs = batch_size * n_rows * n_tiles
    for job in range(task * n_jobs // n_tasks, (task + 1) * n_jobs // n_tasks):
        row = job // n_tiles
        tile_start = job % n_tiles * _TILE_VECTORS * LANES
        n_vectors = min(-((tile_start - width) // LANES), _TILE_VECTORS)
        buffers[:n_vectors] = 0
        for position, fft_bin in enumerate(bins):
            row_offset = ((row // n_rows * len(bins) + position) * n_rows + row % n_rows) * width
            negative_bin = length - fft_bin if fft_bin else 0
            for vector in range(n_vectors):
                column = tile_start + vector * LANES
                offset = row_offset + column
                remaining = width - column
                target = vector * buffer_floats + negative_bin * LANES
                if is_complex:
                    store(buffers, target, load_partial(spectrum, offset, remaining, scratch))
                else:  # pack two real receivers into one complex signal
                    low = load_partial(spectrum, 2 * offset, 2 * remaining, scratch)
                    high = load_partial(
                        spectrum, 2 * offset + LANES, 2 * remaining - LANES, scratch
                    )
                    even, odd = deinterleave(low, high, 2)
                    # DC and Nyquist are their own negatives, so they are added twice.
                    gain = broadcast_scalar(0.5 if fft_bin == negative_bin else 1.0, LANES)
                    accumulate_vector(buffers, target, (even + multiply_by_i(odd)) * gain)
                    mirror = conjugate(even - multiply_by_i(odd)) * gain
                    accumulate_vector(buffers, vector * buffer_floats + fft_bin * LANES, mirror)
        for vector in range(n_vectors):
            fft(buffers[vector], buffers[_TILE_VECTORS], twiddle_factors)
        for sample in range(n_samples):
            for vector in range(n_vectors):
                column = tile_start + vector * LANES
                value = load(buffers, vector * buffer_floats + sample * LANES, LANES, LANES)
                offset = (row * n_samples + sample) * width + column
                store_partial(samples, offset, width - column, scratch, value * scale)
