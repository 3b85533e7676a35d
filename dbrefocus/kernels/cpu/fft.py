"""A Stockham FFT of eight signals at once, one in each complex lane of a vector.

FFT libraries transform along the contiguous axis. Here the signals are interleaved, and are already
in the CPU cache of the calling kernel, so transposing them would cost more than the transform.

Each `_apply_radix…` function computes the butterflies that have the same twiddle factors. Its
offsets and strides count floats. It reads inputs `input_stride` apart, from `start` in `source`,
and writes outputs `output_stride` apart, from `start + output_shift` in `target`.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from dbrefocus.kernels.cpu.compile import jit_helper, jit_inline
from dbrefocus.kernels.cpu.simd import (
    LANES,
    broadcast_scalar,
    load,
    multiply_by_i,
    store,
    swap_real_imaginary,
)
from dbrefocus.kernels.cpu.tasks import Array

_SIN_120 = math.sin(2 * math.pi / 3)
_COS_72 = math.cos(2 * math.pi / 5)
_SIN_72 = math.sin(2 * math.pi / 5)
_COS_144 = math.cos(4 * math.pi / 5)
_SIN_144 = math.sin(4 * math.pi / 5)


@lru_cache(256)
def compute_twiddle_factors(length: int) -> Array:
    """Return (length, 4): each factor exp(−2πi·k / length) as (real, real, −imag, imag)."""
    if (2 * 3 * 5) ** length.bit_length() % length:
        raise ValueError(f"the FFT length must have no prime factor above 5, got length={length}")
    factors = np.exp(-2j * np.pi * np.arange(length) / length)
    columns = [factors.real, factors.real, -factors.imag, factors.imag]
    return np.stack(columns, axis=1).astype(np.float32)


@jit_helper
def fft(x: Array, y: Array, twiddle_factors: Array) -> None:
    """Transform the `len(twiddle_factors)` vectors of `x` in place, with `y` as scratch.

    For the unnormalised inverse, store each input bin at the index of its negative frequency.
    """
    sub_length = len(twiddle_factors)
    n_transforms = 1
    out = x
    while sub_length > 1:
        if sub_length % 4 == 0:
            radix = 4
        elif sub_length % 2 == 0:
            radix = 2
        elif sub_length % 3 == 0:
            radix = 3
        else:
            radix = 5
        sub_length //= radix
        # The last pass can run in place: it writes only the indices that it has just read.
        y = out if sub_length == 1 else y
        input_stride = LANES * sub_length * n_transforms
        output_stride = LANES * n_transforms
        for index in range(sub_length):
            start = index * output_stride
            shift = (radix - 1) * index * output_stride
            power = index * n_transforms
            if radix == 4:
                _apply_radix4(
                    x, y, twiddle_factors, start, shift, input_stride, output_stride, power
                )
            elif radix == 2:
                _apply_radix2(
                    x, y, twiddle_factors, start, shift, input_stride, output_stride, power
                )
            elif radix == 3:
                _apply_radix3(
                    x, y, twiddle_factors, start, shift, input_stride, output_stride, power
                )
            else:
                _apply_radix5(
                    x, y, twiddle_factors, start, shift, input_stride, output_stride, power
                )
        x, y = y, x
        n_transforms *= radix


@jit_inline
def _load_twiddle(twiddle_factors: Array, index: int) -> Any:
    """Return one factor as two vectors: its real part, and its signed imaginary part."""
    real = load(twiddle_factors, 4 * index, 1, LANES)
    signed_imag = load(twiddle_factors, 4 * index + 2, 2, LANES)
    return real, signed_imag


@jit_inline
def _apply_twiddle(value: Any, twiddle: Any) -> Any:
    return value * twiddle[0] + swap_real_imaginary(value) * twiddle[1]


@jit_inline
def _apply_radix2(
    source: Array,
    target: Array,
    twiddle_factors: Array,
    start: int,
    output_shift: int,
    input_stride: int,
    output_stride: int,
    twiddle_index: int,
) -> None:
    w1 = _load_twiddle(twiddle_factors, twiddle_index)
    for offset in range(start, start + output_stride, LANES):
        x0 = load(source, offset, LANES, LANES)
        x1 = load(source, offset + input_stride, LANES, LANES)
        target_offset = offset + output_shift
        store(target, target_offset, x0 + x1)
        store(target, target_offset + output_stride, _apply_twiddle(x0 - x1, w1))


@jit_inline
def _apply_radix3(
    source: Array,
    target: Array,
    twiddle_factors: Array,
    start: int,
    output_shift: int,
    input_stride: int,
    output_stride: int,
    twiddle_index: int,
) -> None:
    w1 = _load_twiddle(twiddle_factors, twiddle_index)
    w2 = _load_twiddle(twiddle_factors, 2 * twiddle_index)
    for offset in range(start, start + output_stride, LANES):
        x0 = load(source, offset, LANES, LANES)
        x1 = load(source, offset + input_stride, LANES, LANES)
        x2 = load(source, offset + 2 * input_stride, LANES, LANES)
        even = x0 - (x1 + x2) * broadcast_scalar(0.5, LANES)
        odd = multiply_by_i(x1 - x2) * broadcast_scalar(_SIN_120, LANES)
        target_offset = offset + output_shift
        store(target, target_offset, x0 + (x1 + x2))
        store(target, target_offset + output_stride, _apply_twiddle(even - odd, w1))
        store(target, target_offset + 2 * output_stride, _apply_twiddle(even + odd, w2))


@jit_inline
def _apply_radix4(
    source: Array,
    target: Array,
    twiddle_factors: Array,
    start: int,
    output_shift: int,
    input_stride: int,
    output_stride: int,
    twiddle_index: int,
) -> None:
    w1 = _load_twiddle(twiddle_factors, twiddle_index)
    w2 = _load_twiddle(twiddle_factors, 2 * twiddle_index)
    w3 = _load_twiddle(twiddle_factors, 3 * twiddle_index)
    for offset in range(start, start + output_stride, LANES):
        x0 = load(source, offset, LANES, LANES)
        x1 = load(source, offset + input_stride, LANES, LANES)
        x2 = load(source, offset + 2 * input_stride, LANES, LANES)
        x3 = load(source, offset + 3 * input_stride, LANES, LANES)
        odd = multiply_by_i(x1 - x3)
        target_offset = offset + output_shift
        store(target, target_offset, (x0 + x2) + (x1 + x3))
        store(target, target_offset + output_stride, _apply_twiddle((x0 - x2) - odd, w1))
        store(target, target_offset + 2 * output_stride, _apply_twiddle((x0 + x2) - (x1 + x3), w2))
        store(target, target_offset + 3 * output_stride, _apply_twiddle((x0 - x2) + odd, w3))


@jit_inline
def _apply_radix5(
    source: Array,
    target: Array,
    twiddle_factors: Array,
    start: int,
    output_shift: int,
    input_stride: int,
    output_stride: int,
    twiddle_index: int,
) -> None:
    w1 = _load_twiddle(twiddle_factors, twiddle_index)
    w2 = _load_twiddle(twiddle_factors, 2 * twiddle_index)
    w3 = _load_twiddle(twiddle_factors, 3 * twiddle_index)
    w4 = _load_twiddle(twiddle_factors, 4 * twiddle_index)
    cos1 = broadcast_scalar(_COS_72, LANES)
    sin1 = broadcast_scalar(_SIN_72, LANES)
    cos2 = broadcast_scalar(_COS_144, LANES)
    sin2 = broadcast_scalar(_SIN_144, LANES)
    for offset in range(start, start + output_stride, LANES):
        x0 = load(source, offset, LANES, LANES)
        x1 = load(source, offset + input_stride, LANES, LANES)
        x2 = load(source, offset + 2 * input_stride, LANES, LANES)
        x3 = load(source, offset + 3 * input_stride, LANES, LANES)
        x4 = load(source, offset + 4 * input_stride, LANES, LANES)
        even1 = x0 + (x1 + x4) * cos1 + (x2 + x3) * cos2
        odd1 = multiply_by_i((x1 - x4) * sin1 + (x2 - x3) * sin2)
        even2 = x0 + (x1 + x4) * cos2 + (x2 + x3) * cos1
        odd2 = multiply_by_i((x1 - x4) * sin2 - (x2 - x3) * sin1)
        target_offset = offset + output_shift
        store(target, target_offset, x0 + (x1 + x4) + (x2 + x3))
        store(target, target_offset + output_stride, _apply_twiddle(even1 - odd1, w1))
        store(target, target_offset + 2 * output_stride, _apply_twiddle(even2 - odd2, w2))
        store(target, target_offset + 3 * output_stride, _apply_twiddle(even2 + odd2, w3))
        store(target, target_offset + 4 * output_stride, _apply_twiddle(even1 + odd1, w4))
