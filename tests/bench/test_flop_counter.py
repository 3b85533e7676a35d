"""Counting floating-point operations and bytes."""

import torch

from dbrefocus import kernels
from dbrefocus.bench.flop_counter import FlopCounter
from tests.support import (
    make_gaussian_noise,
)


def test_flop_counter_counts_kernel_and_torch_products_once():
    a = make_gaussian_noise(3, 4, 5)
    b = make_gaussian_noise(3, 5, 6)
    counter = FlopCounter()
    for product in (counter.instrument_kernels(kernels.select_kernels()).matmul, torch.bmm):
        counter.flop_count = counter.byte_count = 0
        with counter:
            product(a, b)
        assert (counter.flop_count, counter.byte_count) == (
            8 * 3 * 4 * 5 * 6,
            8 * 3 * (20 + 30 + 24),
        )
