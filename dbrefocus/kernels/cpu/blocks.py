"""The innermost CPU loops: scattering and delay-and-sum for one block of 4 x 4 element pairs.

Neighbouring pixels map to unrelated samples, so a vector cannot span pixels. It spans the values
that have one address instead: both interpolation taps of up to four images, real and imaginary.
Each trace sample has one such aligned *slot* in a scratch buffer. A pixel and a pair then cost one
load and one store, and the sixteen pairs of a block are independent, so they pipeline.

The prefixes `tx` and `rx` denote the transmit and the receive element of a pair.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from dbrefocus.kernels.cpu.compile import jit_helper
from dbrefocus.kernels.cpu.simd import (
    accumulate_vector,
    broadcast_scalar,
    compute_slot_offsets,
    load,
    multiply_by_i,
)
from dbrefocus.kernels.cpu.tasks import Array, allocate_aligned, to_flat_floats
from dbrefocus.kernels.table import ELEMENT_GROUP_SIZE, FRACTION_BITS, TravelTable

PAIRS_PER_BLOCK = ELEMENT_GROUP_SIZE**2
_LOOKAHEAD_PIXELS = 16  # pixels whose offsets are computed together, in vector registers
_OFFSETS_PER_PIXEL = 2 * PAIRS_PER_BLOCK  # each pair's slot, then each pair's tap weights
_GROUP_FLOATS = 2 * ELEMENT_GROUP_SIZE  # the complex weights of one element group at one pixel


class ScatterWorkspace(NamedTuple):
    """A `TravelTable` as NumPy arrays, and one thread's scratch for `batch_size` images."""

    delay: Array
    weight: Array  # flat floats
    tap_table: Array  # interpolation weights (delay fraction, tap, image), as flat floats
    slots: Array  # (pair of the block, sample, tap, image), as flat floats
    offsets: Array  # (_LOOKAHEAD_PIXELS, _OFFSETS_PER_PIXEL), from `compute_slot_offsets`
    slots_per_pair: int  # the last slot of each pair stays empty
    batch_size: int


def create_scatter_workspace(table: TravelTable, batch_size: int) -> ScatterWorkspace:
    """Return a workspace with uninitialised slots for 1, 2 or 4 images."""
    slots_per_pair = (table.delay_bound_samples + 1) | 1
    return ScatterWorkspace(
        delay=table.delay.numpy(),
        weight=to_flat_floats(table.weight),
        tap_table=_compute_tap_weights(batch_size),
        slots=allocate_aligned(PAIRS_PER_BLOCK * slots_per_pair * 4 * batch_size),
        offsets=np.empty((_LOOKAHEAD_PIXELS, _OFFSETS_PER_PIXEL), np.uint32),
        slots_per_pair=slots_per_pair,
        batch_size=batch_size,
    )


def split_into_batches(image_count: int, max_batch_size: int = 4) -> Iterator[slice]:
    """Yield consecutive batches of 4, 2 or 1 images, whose slots have 512, 256 or 128 bits."""
    start = 0
    while start < image_count:
        size_limit = min(image_count - start, max_batch_size)
        batch_size = next(size for size in (4, 2, 1) if size <= size_limit)
        yield slice(start, start + batch_size)
        start += batch_size


@cache
def _compute_tap_weights(batch_size: int) -> Array:
    """Return the two linear-interpolation weights of each delay fraction, laid out as slots."""
    n_fractions = 1 << FRACTION_BITS
    fractions = torch.arange(n_fractions, dtype=torch.float32, device="cpu") / n_fractions
    weights = torch.stack([1 - fractions, fractions], dim=1)
    return to_flat_floats(weights.repeat_interleave(2 * batch_size, dim=1))


def _make_scatter_block(batch_size: int) -> Callable[..., None]:
    tap_floats = 2 * batch_size
    lanes = 4 * batch_size

    @jit_helper
    def scatter_block(
        workspace: ScatterWorkspace, image: Array, patch: int, tx_group: int, rx_group: int
    ) -> None:
        delay, weight, tap_table, slots, offsets, slots_per_pair, _ = workspace
        n_groups, n_pixels = delay.shape[1:3]
        tx_row = patch * n_groups + tx_group
        rx_row = patch * n_groups + rx_group
        for pixel in range(n_pixels):
            tx_offset = _GROUP_FLOATS * (tx_row * n_pixels + pixel)
            rx_offset = _GROUP_FLOATS * (rx_row * n_pixels + pixel)
            if pixel % _LOOKAHEAD_PIXELS == 0:
                for i in range(min(_LOOKAHEAD_PIXELS, n_pixels - pixel)):
                    compute_slot_offsets(
                        offsets,
                        _OFFSETS_PER_PIXEL * i,
                        delay,
                        tx_offset // 2 + ELEMENT_GROUP_SIZE * i,
                        rx_offset // 2 + ELEMENT_GROUP_SIZE * i,
                        slots_per_pair,
                        lanes,
                    )
            offset_row = np.uint64(pixel % _LOOKAHEAD_PIXELS)
            value = load(image, pixel * tap_floats, tap_floats, lanes)
            i_value = multiply_by_i(value)
            rx_real = (
                load(weight, rx_offset, 1, lanes),
                load(weight, rx_offset + 2, 1, lanes),
                load(weight, rx_offset + 4, 1, lanes),
                load(weight, rx_offset + 6, 1, lanes),
            )
            rx_imag = (
                load(weight, rx_offset + 1, 1, lanes),
                load(weight, rx_offset + 3, 1, lanes),
                load(weight, rx_offset + 5, 1, lanes),
                load(weight, rx_offset + 7, 1, lanes),
            )
            for tx in range(ELEMENT_GROUP_SIZE):
                tx_value = value * load(weight, tx_offset + 2 * tx, 1, lanes)
                tx_value = tx_value + i_value * load(weight, tx_offset + 2 * tx + 1, 1, lanes)
                i_tx_value = multiply_by_i(tx_value)
                for rx in range(ELEMENT_GROUP_SIZE):
                    if rx >= tx or tx_group != rx_group:
                        slot = offsets[offset_row, ELEMENT_GROUP_SIZE * tx + rx]
                        tap = offsets[offset_row, PAIRS_PER_BLOCK + ELEMENT_GROUP_SIZE * tx + rx]
                        echo = tx_value * rx_real[rx] + i_tx_value * rx_imag[rx]
                        accumulate_vector(slots, slot, echo * load(tap_table, tap, lanes, lanes))

    return scatter_block


def _make_sum_block(batch_size: int) -> Callable[..., None]:
    lanes = 4 * batch_size

    @jit_helper
    def sum_block(
        workspace: ScatterWorkspace, sums: Array, patch: int, tx_group: int, rx_group: int
    ) -> None:
        delay, weight, tap_table, slots, offsets, slots_per_pair, _ = workspace
        n_groups, n_pixels = delay.shape[1:3]
        tx_row = patch * n_groups + tx_group
        rx_row = patch * n_groups + rx_group
        zero = broadcast_scalar(-0.0, lanes)  # the exact additive identity, which LLVM folds away
        for pixel in range(n_pixels):
            tx_offset = _GROUP_FLOATS * (tx_row * n_pixels + pixel)
            rx_offset = _GROUP_FLOATS * (rx_row * n_pixels + pixel)
            if pixel % _LOOKAHEAD_PIXELS == 0:
                for i in range(min(_LOOKAHEAD_PIXELS, n_pixels - pixel)):
                    compute_slot_offsets(
                        offsets,
                        _OFFSETS_PER_PIXEL * i,
                        delay,
                        tx_offset // 2 + ELEMENT_GROUP_SIZE * i,
                        rx_offset // 2 + ELEMENT_GROUP_SIZE * i,
                        slots_per_pair,
                        lanes,
                    )
            offset_row = np.uint64(pixel % _LOOKAHEAD_PIXELS)
            # The products with the weights' real and imaginary parts are summed separately.
            tx_real_sum = tx_imag_sum = zero
            for tx in range(ELEMENT_GROUP_SIZE):
                real_sum = imag_sum = zero
                for rx in range(ELEMENT_GROUP_SIZE):
                    if rx >= tx or tx_group != rx_group:
                        # Edits here can change which products LLVM fuses, and so the rounding.
                        slot = offsets[offset_row, ELEMENT_GROUP_SIZE * tx + rx]
                        tap = offsets[offset_row, PAIRS_PER_BLOCK + ELEMENT_GROUP_SIZE * tx + rx]
                        echo = load(slots, slot, lanes, lanes) * load(tap_table, tap, lanes, lanes)
                        real_sum = real_sum + echo * load(weight, rx_offset + 2 * rx, 1, lanes)
                        imag_sum = imag_sum + echo * load(weight, rx_offset + 2 * rx + 1, 1, lanes)
                rx_sum = real_sum - multiply_by_i(imag_sum)
                tx_real_sum = tx_real_sum + rx_sum * load(weight, tx_offset + 2 * tx, 1, lanes)
                tx_imag_sum = tx_imag_sum + rx_sum * load(weight, tx_offset + 2 * tx + 1, 1, lanes)
            accumulate_vector(sums, pixel * lanes, tx_real_sum - multiply_by_i(tx_imag_sum))

    return sum_block


def make_batch_dispatcher(factory: Callable[[int], Callable[..., None]]) -> Callable[..., None]:
    """Return a helper that calls the specialisation `factory(workspace.batch_size)`.

    Vector widths must be compile-time constants, so batch sizes 1, 2 and 4 compile separately.
    Numba needs a fixed signature: a workspace, an array and three integers.
    """
    run_batch_of_1 = factory(1)
    run_batch_of_2 = factory(2)
    run_batch_of_4 = factory(4)

    @jit_helper
    def dispatch(
        workspace: ScatterWorkspace, values: Array, arg0: int, arg1: int, arg2: int
    ) -> None:
        if workspace.batch_size == 1:
            run_batch_of_1(workspace, values, arg0, arg1, arg2)
        elif workspace.batch_size == 2:
            run_batch_of_2(workspace, values, arg0, arg1, arg2)
        else:
            run_batch_of_4(workspace, values, arg0, arg1, arg2)

    return dispatch


#: Add the echoes of a patch's `image` (pixel, image) to the slots. A block on the diagonal
#: (tx_group == rx_group) computes only the pairs with tx <= rx.
scatter_block = make_batch_dispatcher(_make_scatter_block)
#: Add the adjoint of `scatter_block` to `sums` (pixel, tap, image).
sum_block = make_batch_dispatcher(_make_sum_block)
