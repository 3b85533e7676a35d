"""Every built-in kernel agrees with its float64 reference.

With a GPU, the `gpu` back end is the real one. Without, Triton's interpreter runs the same
kernels and the CUDA source is compiled for the CPU.
"""

import shutil
from dataclasses import replace

import pytest
import torch

from dbrefocus import InputError, Plan, kernels
from dbrefocus.engine.sequences import phased_array, with_sequence
from dbrefocus.kernels import reference
from dbrefocus.kernels.cpu import tasks as cpu_tasks
from dbrefocus.kernels.table import TravelTable, build_pair_indices
from dbrefocus.simulation.simulator import simulate
from dbrefocus.verify.kernel_checks import (
    build_kernel_checks,
    build_random_slab,
    build_random_table,
)
from tests.emulation import build_emulated_gpu_kernels
from tests.support import compute_error_db, make_gaussian_noise, make_wire_scene


@pytest.fixture(scope="module")
def gpu_backend(tmp_path_factory):
    if torch.cuda.is_available():
        return kernels.select_kernels("cuda")
    pytest.importorskip("triton")
    if not shutil.which("g++"):
        pytest.skip("running CUDA source on the CPU needs g++")
    return build_emulated_gpu_kernels(tmp_path_factory.mktemp("cuda"))


@pytest.fixture(params=["cpu", "gpu"])
def backend(request):
    if request.param == "cpu":
        return kernels.select_kernels("cpu")
    return request.getfixturevalue("gpu_backend")


@pytest.mark.parametrize(
    "check", build_kernel_checks(), ids=lambda check: f"{check.subject} {check.case}"
)
def test_kernel_matches_reference(backend, check):
    assert check.measure_error_db(backend) < check.tolerance_db


@pytest.mark.parametrize("has_openmp", [True, False], ids=["openmp", "thread_pool"])
def test_cpu_kernels_match_reference_with_odd_thread_count(monkeypatch, has_openmp):
    if not has_openmp:
        monkeypatch.setattr(cpu_tasks, "_gomp_parallel", None)
    backend = kernels.select_kernels()
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for check in build_kernel_checks():
            assert check.measure_error_db(backend) < check.tolerance_db, (check.subject, check.case)
        values = make_gaussian_noise(5, 301, 99).abs()
        assert compute_error_db(backend.smooth(values, 2), reference.smooth(values, 2)) < -120
        with pytest.raises(ZeroDivisionError):
            cpu_tasks.parallel_for(lambda task: 1 / (task - 4), 7)
    finally:
        torch.set_num_threads(original_thread_count)


def test_kernel_checks_cover_every_kernel():
    assert {check.subject for check in build_kernel_checks()} == set(kernels.KERNEL_NAMES)


def test_matmul_accepts_batched_strided_and_conjugated_views(backend):
    a = make_gaussian_noise(3, 7, 5).to(backend.device).mH
    b = make_gaussian_noise(2, 2, 3, 18, 7, seed=1).to(backend.device).mH[..., ::2]
    assert compute_error_db(backend.matmul(a, b), reference.matmul(a, b)) < -110


def test_scatter_neither_overflows_nor_underflows(backend):
    """All pixels add coherently in one sample, and the second image is 200 dB weaker."""
    values = torch.full((2, 2048), 3.0, device=backend.device)
    table = TravelTable.from_delays(delay_samples=values, weight=values)
    image = torch.tensor([[1e4], [1e-6j]], device=backend.device).expand(2, 2048)
    traces = backend.scatter(table, image, image.new_empty(2, 3, 8))
    assert compute_error_db(traces[:, :, 6] / image[:, :1], torch.full((2, 3), 9 * 2048)) < -90


def test_reference_scatter_writes_echo_at_two_way_delay():
    table = TravelTable.from_delays(torch.tensor([[1.0], [2.25]]), torch.tensor([[2j], [3 + 0j]]))
    traces = reference.scatter(table, torch.ones(1, 1), torch.empty(1, 3, 6, dtype=torch.cdouble))
    assert traces[0, build_pair_indices(2)[1, 0]].tolist() == [0, 0, 0, 4.5j, 1.5j, 0]
    assert traces[0, build_pair_indices(2)[0, 0]].tolist() == [0, 0, -4, 0, 0, 0]


def test_kernels_reject_operands_that_mismatch_table(backend):
    table = build_random_table(5, 37, 41, backend.device)
    traces = make_gaussian_noise(1, table.n_traces, 41).to(backend.device)
    with pytest.raises(ValueError, match="image has shape"):
        backend.scatter(table, make_gaussian_noise(1, 36).to(backend.device), traces)
    with pytest.raises(ValueError, match="complex64"):
        backend.delay_and_sum(table, traces.cdouble())
    with pytest.raises(ValueError, match="has shape"):
        backend.echo(*build_random_slab(1, 5, 4, 2, backend.device), traces[0])


@pytest.mark.parametrize("options", [{"method": "tikhonov"}, {"iterations": 2, "calibrate": False}])
def test_recovered_frame_agrees_between_backends(gpu_backend, monkeypatch, options):
    acquisition = replace(with_sequence(phased_array(4, 24), "random", 2), start_times_s=[0, 0])
    frame = simulate(make_wire_scene(0, depth_m=0.003), acquisition)
    expected = Plan(acquisition, **options)(frame)
    monkeypatch.setattr("dbrefocus.engine.plan.select_kernels", lambda device: gpu_backend)
    actual = Plan(acquisition, **options)(frame)
    assert (actual.backend, expected.backend) == (gpu_backend.name, "cpu")
    assert compute_error_db(actual.mean, expected.mean) < -60


@pytest.mark.parametrize(("device", "message"), [("tpu", "unknown"), ("cuda:99", "not available")])
def test_select_kernels_rejects_unavailable_device(device, message):
    with pytest.raises(InputError, match=message):
        kernels.select_kernels(device)
