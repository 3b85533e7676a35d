"""Speed targets of the GPU kernels against the fastest plain torch, at a frame's size."""

from functools import cache

import pytest

from dbrefocus.bench.kernel_speed import benchmark_kernels
from dbrefocus.bench.scene import SimulatedScene
from dbrefocus.kernels import select_kernels
from tests.support import requires_gpu


@cache
def measure_kernel_rows():
    return list(benchmark_kernels(SimulatedScene(512), select_kernels("cuda")))


@requires_gpu
@pytest.mark.parametrize("n_transmits", [4, 16, 80])
@pytest.mark.parametrize(("kernel", "target"), [("pseudoinverse", 3), ("guidance", 2)])
def test_kernel_meets_speedup_target(report, kernel, target, n_transmits):
    rows = [
        row
        for row in measure_kernel_rows()
        if row["kernel"] == kernel and f" {n_transmits} x" in row["size"]
    ]
    speedup = min(row["ratio"] for row in rows)
    report(ratio=speedup)
    assert speedup >= target
