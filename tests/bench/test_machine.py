"""The benchmark timers. No test here asserts an upper bound on a time."""

import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from dbrefocus.bench.machine import measure_kernel_time_s, measure_wall_times_s

CPU = torch.device("cpu")


@pytest.mark.parametrize(("max_count", "expected_count"), [(2, 2), (9, 3)])
def test_wall_timer_makes_minimum_call_count_despite_time_limit(max_count, expected_count):
    operation = Mock()
    times_s = measure_wall_times_s(operation, CPU, max_count, time_limit_s=0, min_count=3)
    assert len(times_s) == operation.call_count == expected_count


def test_kernel_timer_keeps_caller_thread_count():
    thread_counts = set()

    def record_thread_count():
        thread_counts.add(torch.get_num_threads())
        time.sleep(0.002)

    initial_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert measure_kernel_time_s(record_thread_count, CPU) >= 0.002
        assert thread_counts == {2}
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(initial_count)


def test_kernel_timer_converts_triton_median_to_seconds(monkeypatch):
    do_bench_cudagraph = Mock(return_value=4.0)
    triton_testing = SimpleNamespace(do_bench_cudagraph=do_bench_cudagraph)
    monkeypatch.setitem(sys.modules, "triton.testing", triton_testing)
    monkeypatch.setattr("torch.cuda.synchronize", Mock())
    monkeypatch.setattr("torch.cuda.device", nullcontext)
    operation = Mock()
    assert measure_kernel_time_s(operation, torch.device("cuda")) == 0.004
    do_bench_cudagraph.assert_called_once_with(operation, return_mode="median")
