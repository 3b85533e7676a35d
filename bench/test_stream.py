"""Streaming targets: time is linear in the number of frames, and memory is constant."""

import subprocess
import sys
import time

import psutil
import pytest
import torch

from dbrefocus import Plan, Scanner
from dbrefocus.engine.sequences import phased_array, with_sequence
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.scenes import heart
from dbrefocus.simulation.simulator import simulate
from tests.files import write_zea

ACQUISITION = with_sequence(phased_array(), "random", 4)


@pytest.fixture(scope="module")
def frames():
    clean = simulate(heart(101), ACQUISITION)
    return [add_noise(clean, seed=seed) for seed in range(5)]


def test_scanner_has_linear_time_and_constant_memory(report, device, frames):
    """Frames come from the host, and two are in flight, so that uploads overlap with compute."""
    base_count = 100 if device == "cuda" else 4
    durations_s = []
    memory_sizes = []
    with Scanner(Plan(ACQUISITION, device=device), samples=0, image=False) as scanner:
        for frame_count in (3, base_count, 10 * base_count):
            start_s = time.perf_counter()
            scanner.push(frames[0])
            for index in range(1, frame_count + 1):
                if index < frame_count:
                    scanner.push(frames[index % len(frames)])
                assert scanner.pull().error is None
            durations_s.append(time.perf_counter() - start_s)
            gpu_bytes = torch.cuda.memory_reserved() if device == "cuda" else 0
            memory_sizes.append(psutil.Process().memory_info().rss + gpu_bytes)
    assert scanner.dropped == 0
    assert_linear_scaling(
        report, durations_s[1:], memory_sizes[1:], frame_ms=100 * durations_s[2] / base_count
    )


def test_recover_has_linear_time_and_constant_memory(report, device, frames, tmp_path):
    """A run of one frame measures start-up and planning, and its time is subtracted."""
    durations_s = []
    peaks_kib = []
    for frame_count in (1, 13, 121):
        source = write_zea(tmp_path / "in.hdf5", ACQUISITION, (frames * 25)[:frame_count])
        arguments = ["recover", str(source), "-o", str(tmp_path / "out.hdf5"), "--force"]
        arguments += ["--samples", "0", "--device", device]
        program = f"""
import pathlib, dbrefocus.cli
dbrefocus.cli.build_application()({arguments!r}, standalone_mode=False)
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
        start_s = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-c", program])
        peaks_kib.append(int(output.split()[-1]))
        durations_s.append(time.perf_counter() - start_s)
    assert_linear_scaling(
        report, [duration_s - durations_s[0] for duration_s in durations_s[1:]], peaks_kib[1:]
    )


def assert_linear_scaling(report, durations_s, memory_sizes, **measurements):
    """Compare a short run, at index 0, with a run of ten times the frames, at index 1."""
    report(
        time_ratio=durations_s[1] / durations_s[0],
        memory_ratio=memory_sizes[1] / memory_sizes[0],
        **measurements,
    )
    assert durations_s[1] / durations_s[0] < 12.5
    assert memory_sizes[1] / memory_sizes[0] < 1.1
