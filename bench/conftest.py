"""Fixtures and the terminal summary of the benchmark suite."""

import os

import pytest
import torch

os.environ["KERAS_BACKEND"] = "torch"


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def report(benchmark, record_property):
    """Return a function that saves measurements with the benchmark's results, for the summary."""

    def record_measurements(**measurements):
        benchmark.extra_info.update(measurements)
        summary = "  ".join(f"{name}={value:.4g}" for name, value in measurements.items())
        record_property("figures", summary)

    return record_measurements


def pytest_terminal_summary(terminalreporter):
    for outcome in ("passed", "failed"):
        for test_report in terminalreporter.getreports(outcome):
            for _, summary in test_report.user_properties:
                terminalreporter.write_line(f"{test_report.head_line}  {summary}")
