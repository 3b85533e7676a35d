"""The benchmark machine: its description, timers, and measured roofline limits."""

import json
import logging
import platform
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import cpuinfo
import torch

from dbrefocus import __version__

if TYPE_CHECKING:
    from torch.utils.benchmark import Timer


def describe_machine(device: torch.device) -> dict[str, Any]:
    """Return the hardware, software versions and date that a record stores under `machine`."""
    processor = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "processor": processor,
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "dbrefocus": __version__,
        "commit": _find_commit(),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def _find_commit() -> str | None:
    """Return the commit of a checkout or of an installation from one, or None for a wheel."""
    root = Path(__file__).parents[2]
    if (root / ".git").exists() and shutil.which("git"):
        command = "git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"
        process = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
        return process.stdout.strip() or None
    for distribution in distributions(name="dbrefocus"):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None


def synchronise_device(device: torch.device) -> None:
    """Wait for all queued work on `device`. On a CPU, return immediately."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def measure_wall_times_s(
    operation: Callable[[], object],
    device: torch.device,
    max_count: int,
    time_limit_s: float,
    min_count: int = 1,
) -> list[float]:
    """Return the wall time of each call of `operation`, including device synchronisation.

    `torch.utils.benchmark.Timer` is unsuitable for latency percentiles. Its autorange methods
    average blocks of calls, its `timeit` adds two untimed calls to each measurement, and both
    disable the garbage collector, whose pauses belong in a frame's p99.

    Args:
        operation: The function to time. There is no warm-up call.
        device: The device that `operation` runs on.
        max_count: The maximum number of calls.
        time_limit_s: Stop when another call would take the total time to this limit.
        min_count: The number of calls to make regardless of `time_limit_s`.
    """
    times_s: list[float] = []
    synchronise_device(device)
    while len(times_s) < max_count:
        if len(times_s) >= min_count and sum(times_s) + times_s[-1] >= time_limit_s:
            break
        start_s = time.perf_counter()
        operation()
        synchronise_device(device)
        times_s.append(time.perf_counter() - start_s)
    return times_s


def measure_kernel_time_s(
    operation: Callable[[], object], device: torch.device, use_graph: bool = True
) -> float:
    """Return the median time of one call of `operation` after a warm-up.

    Args:
        operation: The function to time. It runs with the caller's thread count.
        device: The device that `operation` runs on.
        use_graph: On a GPU, replay the calls in a CUDA graph, which excludes launch overhead.
    """
    if use_graph and device.type == "cuda":
        from triton.testing import do_bench_cudagraph

        synchronise_device(device)  # Triton's new stream does not wait for the operands
        with torch.cuda.device(device):
            return do_bench_cudagraph(operation, return_mode="median") / 1e3

    def read_clock_s() -> float:
        # Timer's default clock synchronises the current GPU, whichever device is being timed.
        synchronise_device(device)
        return time.perf_counter()

    timer = _import_torch_timer()(
        "operation()",
        globals={"operation": operation},
        timer=read_clock_s,
        num_threads=torch.get_num_threads(),  # the default is 1
    )
    return timer.blocked_autorange().median


def _import_torch_timer() -> "type[Timer]":
    """Import `Timer` without its C++ builder's warning that there is no CUDA runtime."""
    logger = logging.getLogger("torch.utils.cpp_extension")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        from torch.utils.benchmark import Timer
    finally:
        logger.disabled = was_disabled
    return Timer


@dataclass(frozen=True)
class RooflineLimits:
    """A device's measured rates in a large matrix product and in a large copy."""

    gflop_s: dict[str, float]  # by precision; fp32 excludes TF32 unless the host program allows it
    gb_s: float  # bytes read plus bytes written

    @classmethod
    def from_device(cls, device: torch.device) -> Self:
        """Measure the limits of `device`: in fp32, and on a GPU also in bf16."""
        is_gpu = device.type == "cuda"
        matrix_size = 8192 if is_gpu else 1024
        copy_length = 2**28 if is_gpu else 2**25
        dtypes = {"fp32": torch.float32} | ({"bf16": torch.bfloat16} if is_gpu else {})
        generator = torch.Generator(device).manual_seed(0)

        gflop_s = {}
        for precision, dtype in dtypes.items():
            matrix = torch.randn(
                matrix_size, matrix_size, dtype=dtype, device=device, generator=generator
            )
            multiply = partial(torch.mm, matrix, matrix)
            product_s = measure_kernel_time_s(multiply, device, use_graph=False)
            gflop_s[precision] = 2e-9 * matrix_size**3 / product_s

        source, target = torch.rand(2, copy_length, device=device, generator=generator)
        copy_s = measure_kernel_time_s(lambda: target.copy_(source), device)
        return cls(gflop_s, gb_s=2e-9 * source.nbytes / copy_s)
