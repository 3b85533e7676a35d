"""`Scanner`: outputs, input arrays, queues, sequence changes, CUDA streams and shutdown."""

import gc
import threading
import time
from dataclasses import replace
from functools import cache

import numpy as np
import psutil
import pytest
import torch

from dbrefocus import InputError, Plan, Scanner
from dbrefocus.engine.operators.ray.tables import RayTables
from dbrefocus.engine.sequences import phased_array, with_sequence
from dbrefocus.imaging.beamformer import Beamformer
from dbrefocus.realtime.stream_processor import StreamProcessor
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.realtime.support import DIVERGING_ACQUISITION
from tests.support import (
    DEVICE,
    compute_error_db,
    make_probe,
    make_small_heart_scene,
    make_small_wire_scene,
    make_wire_scene,
    requires_gpu,
)

ACQUISITION = with_sequence(make_probe(16), "random", 4)
HEART_SCENE = scenes.heart(204, depth_m=0.036, n_scatterers=3000)
DLPACK_CUDA_MANAGED_DEVICE_TYPE = 13


@cache
def simulate_case(acquisition=ACQUISITION, shift_m=0.0):
    """Return a noiseless frame and its multistatic data, with the scene `shift_m` deeper."""
    displacement_m = np.array([0.3, 0, 1]) * shift_m
    scene = replace(HEART_SCENE, positions_m=HEART_SCENE.positions_m + displacement_m)
    return simulate(scene, acquisition), simulate(scene, acquisition.to_multistatic())


def make_noisy_frame(seed=0):
    noiseless_frame, _ = simulate_case()
    return add_noise(noiseless_frame, seed=seed)


def create_scanner(acquisition=ACQUISITION, method="wave", iterations=None, **options):
    """Return a scanner with no images and no posterior samples, unless `options` request them."""
    plan = Plan(acquisition, method, device=DEVICE, iterations=iterations)
    return Scanner(plan, **{"image": False, "samples": 0} | options)


class DLPackArray:
    """An array of an unknown library, which exposes only the DLPack protocol."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


def test_outputs_match_plan_and_beamformer():
    plan = Plan(ACQUISITION, device=DEVICE, iterations=9)
    beamformer = Beamformer(plan.multistatic, device=DEVICE)
    with create_scanner(
        iterations=9, image=True, samples=None, warm_start=False, seed=5
    ) as scanner:
        for seed in (0, 1):
            scanner.push(make_noisy_frame(seed))
        outputs = [scanner.pull(), scanner.pull()]

    for index, actual in enumerate(outputs):
        expected = plan(make_noisy_frame(index), samples=1, seed=5 + index)
        assert (actual.index, actual.error, actual.steps) == (index, None, 9)
        assert actual.backend == expected.backend
        assert actual.estimates == pytest.approx(expected.estimates, rel=1e-3)
        assert compute_error_db(actual.mean, expected.mean) < -60
        assert compute_error_db(actual.variance, expected.variance) < -50
        assert compute_error_db(actual.image, beamformer(expected.mean)) < -45
        expected_bmode_db = (20 * (actual.image.abs() / actual.white).log10()).clamp(-50, 0)
        assert compute_error_db(actual.bmode_db.clamp(-50, 0), expected_bmode_db) < -80

    # The uncertainty image predicts the norm of the image's error.
    _, truth = simulate_case()
    image = beamformer(outputs[-1].mean).cpu()
    true_image = beamformer(truth).cpu()
    image_error = (image - true_image) / image.abs().quantile(0.9999)
    predicted_error = 10 ** (outputs[-1].uncertainty_db.cpu() / 20) * scanner.grid.inside
    assert 0.6 < predicted_error.norm() / image_error.norm() < 1.6


@pytest.mark.parametrize("kind", ["iq", "rf"])
def test_all_array_types_give_same_result_and_are_reusable_after_push(kind):
    acquisition = with_sequence(make_probe(8, kind), "focused", 5)
    values = acquisition.view_frame(simulate(make_small_wire_scene(), acquisition))
    counts = (values * (32767 / values.abs().max())).round().short()
    double_frame = torch.view_as_complex(counts.double()) if kind == "iq" else counts.double()
    expected = Plan(acquisition, "tsvd")(double_frame).mean

    read_only_counts = np.frombuffer(counts.numpy().tobytes(), np.int16).reshape(counts.shape)
    device_counts = counts.to(DEVICE, copy=True)
    writable_buffers = [counts.clone().numpy(), double_frame.numpy().copy(order="F"), device_counts]
    arrays = [
        *writable_buffers,
        DLPackArray(device_counts),
        read_only_counts,
        read_only_counts.astype(">i2"),  # big-endian
        read_only_counts[::-1].copy()[::-1],  # negative stride
    ]
    if DEVICE == "cuda":
        cupy_counts = pytest.importorskip("cupy").asarray(read_only_counts)
        writable_buffers.append(cupy_counts)
        arrays.append(cupy_counts)

    with create_scanner(acquisition, "tsvd", queue_size=len(arrays)) as scanner:
        outputs = [scanner.process(array) for array in arrays]
        for array in arrays:
            scanner.push(array)
        for buffer in writable_buffers:
            buffer[...] = 0
    outputs += scanner.ready()
    assert len(outputs) == 2 * len(arrays)
    assert max(compute_error_db(output.mean, expected) for output in outputs) < -90


@pytest.mark.parametrize("insertion_index", [0, 2])
def test_invalid_frame_is_reported_and_does_not_affect_later_frames(insertion_index):
    nan_frame = make_noisy_frame()
    nan_frame[1, 5, 2] = torch.nan
    invalid_frames_by_message = {
        "non-finite": nan_frame,
        "shape": make_noisy_frame()[:3],
        "must be complex": make_noisy_frame().real,
        "not an array": "x",
    }
    reference_scanner = create_scanner(iterations=4)
    scanner = create_scanner(iterations=4)
    for index in range(3):
        if index == insertion_index:
            for expected_message, invalid_frame in invalid_frames_by_message.items():
                scanner.push(invalid_frame)
                output = scanner.pull()
                assert expected_message in output.error
                assert output.mean is None
        actual = scanner.process(make_noisy_frame(index)).mean
        expected = reference_scanner.process(make_noisy_frame(index)).mean
        assert compute_error_db(actual, expected) < -60
    scanner.close()


@pytest.mark.parametrize(("drop", "expected_indices"), [("oldest", [4, 5]), ("newest", [0, 1])])
def test_full_queue_applies_drop_policy(monkeypatch, drop, expected_indices):
    worker_started = threading.Event()
    worker_released = threading.Event()
    process_frame = StreamProcessor.__call__
    processed_indices = []

    def process_after_release(self, values, seed):
        worker_started.set()
        assert worker_released.wait(60)
        processed_indices.append(seed)  # with the scanner's seed at 0, this is the frame index
        return process_frame(self, values, seed)

    monkeypatch.setattr(StreamProcessor, "__call__", process_after_release)
    with create_scanner(method="adjoint", drop=drop) as scanner:
        for index in range(6):
            assert scanner.push(make_noisy_frame()) == index
            assert worker_started.wait(60)
        assert (scanner.dropped, scanner.pull(timeout_s=0.01)) == (3, None)
        worker_released.set()
    assert processed_indices == {"oldest": [0, 4, 5], "newest": [0, 1, 2]}[drop]
    assert [output.index for output in iter(scanner.pull, None)] == expected_indices
    assert scanner.dropped == 4
    with pytest.raises(InputError, match="closed"):
        scanner.push(make_noisy_frame())


def test_worker_exception_propagates_to_pull_and_push(monkeypatch):
    def raise_internal_error(self, values, seed):
        raise ZeroDivisionError

    monkeypatch.setattr(StreamProcessor, "__call__", raise_internal_error)
    with create_scanner() as scanner:
        scanner.push(make_noisy_frame())
        with pytest.raises(ZeroDivisionError):
            scanner.pull()
        with pytest.raises(ZeroDivisionError):
            scanner.push(make_noisy_frame())


@pytest.mark.parametrize(
    ("shift_per_frame_m", "min_improvement_db"), [(1e-5, 0.7), (1e-4, -0.1), (2e-3, -0.15)]
)
def test_warm_start_improves_slow_motion_and_tolerates_fast_motion(
    shift_per_frame_m, min_improvement_db
):
    warm_scanner = create_scanner(iterations=3, warm_start=True)
    cold_scanner = create_scanner(iterations=3, warm_start=False)
    for index in range(3):
        noiseless_frame, truth = simulate_case(shift_m=index * shift_per_frame_m)
        warm_output = warm_scanner.process(add_noise(noiseless_frame, seed=index))
        cold_output = cold_scanner.process(add_noise(noiseless_frame, seed=index))
    cold_error_db = compute_error_db(cold_output.mean, truth)
    assert compute_error_db(warm_output.mean, truth) < cold_error_db - min_improvement_db


def test_scanner_handles_zero_frames_and_pulse_change():
    scanner = create_scanner()
    _, truth = simulate_case()
    other_pulse_frame = simulate(
        make_small_wire_scene(), ACQUISITION, center_frequency_hz=3e6, pulse_cycles=10
    )
    frames = [make_noisy_frame(seed) for seed in range(3)]

    first_zero_output = scanner.process(0 * other_pulse_frame)
    scanner.process(other_pulse_frame)
    stale_outputs = [scanner.process(frame) for frame in frames]
    scanner.wait()
    recalibrated_output = scanner.process(make_noisy_frame(2))
    last_zero_output = scanner.process(0 * other_pulse_frame)

    assert not first_zero_output.mean.any()
    assert not last_zero_output.mean.any()
    stale_flags = [output.is_pulse_stale for output in (*stale_outputs, recalibrated_output)]
    assert stale_flags == [True, True, True, False]
    plan_error_db = compute_error_db(Plan(ACQUISITION)(make_noisy_frame(2)).mean, truth)
    assert compute_error_db(recalibrated_output.mean, truth) < plan_error_db + 0.3


def test_tikhonov_scanner_adapts_to_noise_level():
    acquisition = with_sequence(make_probe(16), "focused", 16)
    scanner = create_scanner(acquisition, "tikhonov")
    plan = Plan(acquisition, "tikhonov")
    noiseless_frame, _ = simulate_case(acquisition)
    for snr_db in (40, -5, 40):
        frame = add_noise(noiseless_frame, snr_db)
        assert compute_error_db(scanner.process(frame).mean, plan(frame).mean) < -80


@pytest.mark.parametrize(("max_delay_s", "expected_build_count"), [(4e-6, 1), (0, 2)])
def test_sequence_change_reuses_ray_tables(monkeypatch, max_delay_s, expected_build_count):
    build_count = 0
    build_tables = RayTables.__init__

    def build_and_count_tables(*args, **kwargs):
        nonlocal build_count
        build_tables(*args, **kwargs)
        build_count += 1

    monkeypatch.setattr(RayTables, "__init__", build_and_count_tables)
    sequences = [
        with_sequence(make_probe(16), "random", 4, seed=0),
        with_sequence(make_probe(16), "random", 5, seed=1),
        with_sequence(make_probe(16), "diverging", 4, seed=0),
        with_sequence(make_probe(16), "random", 4, seed=0),
    ]
    plan = Plan(sequences[0], device=DEVICE, max_delay_s=max_delay_s)
    with Scanner(plan, samples=0, image=False) as scanner:
        for acquisition in sequences:
            scanner.set_sequence(acquisition)
            noiseless_frame, truth = simulate_case(acquisition)
            scanner.push(add_noise(noiseless_frame))
            scanner.set_sequence(sequences[0])  # does not apply to the queued frame
            assert compute_error_db(scanner.pull().mean, truth) < -11
    assert build_count == expected_build_count
    assert scanner.plan is plan


def test_prepared_sequence_starts_without_fallback_model():
    scene = make_small_heart_scene()
    focused_acquisition = with_sequence(make_probe(16), "focused", 4)
    diverging_frame = add_noise(simulate(scene, DIVERGING_ACQUISITION), snr_db=20)
    focused_frame = add_noise(simulate(scene, focused_acquisition), snr_db=20)
    plan = Plan(DIVERGING_ACQUISITION, device=DEVICE, max_delay_s=3e-6)
    with Scanner(plan, samples=0, image=False) as scanner:
        step_count = scanner.process(diverging_frame).steps
        deadline_s = time.monotonic() + 120
        while not scanner.prepare(focused_acquisition) and time.monotonic() < deadline_s:
            assert scanner.process(diverging_frame).steps == step_count
        assert scanner.plan.acquisition.is_equal_to(DIVERGING_ACQUISITION)
        scanner.set_sequence(focused_acquisition)
        assert scanner.wait(0)
        actual = scanner.process(focused_frame)
    assert (actual.steps, actual.is_stale) == (step_count, False)
    assert compute_error_db(actual.mean, simulate(scene, make_probe(16))) < -6


def test_budget_limits_step_count_after_first_frame():
    unlimited_step_count = create_scanner().process(make_noisy_frame()).steps
    for budget_ms, expected_step_count in ((1e-3, 2), (1e9, unlimited_step_count)):
        scanner = create_scanner(budget_ms=budget_ms)
        step_counts = [scanner.process(make_noisy_frame()).steps for _ in range(2)]
        assert step_counts == [unlimited_step_count, expected_step_count]


def measure_memory_usage():
    """Return the Python object count, the allocated device bytes and the resident host bytes."""
    gc.collect()
    device_bytes = torch.cuda.memory_allocated() if DEVICE == "cuda" else 0
    return len(gc.get_objects()), device_bytes, psutil.Process().memory_info().rss


def test_memory_usage_is_constant_over_1000_frames():
    acquisition = with_sequence(phased_array(4, 32), "random", 2)
    frame = add_noise(simulate(make_wire_scene(0, depth_m=0.005), acquisition))
    memory_usages = []
    with create_scanner(acquisition, iterations=1, image=True, samples=0) as scanner:
        for index in range(1000):
            scanner.push(frame)
            assert scanner.pull().steps == 1
            if index in (199, 999):
                memory_usages.append(measure_memory_usage())
    growth = np.diff(memory_usages, axis=0)[0]
    assert all(growth <= [200, 0, 8e6]), memory_usages


@pytest.mark.parametrize(
    "options",
    [
        {"drop": "some"},
        {"queue_size": 0},
        {"budget_ms": 0},
        {"samples": -1},
        {"iterations": 999},
        {"range_db": 0},
    ],
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(InputError):
        create_scanner(**options)


@requires_gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_work_is_ordered_on_caller_cuda_stream(library):
    """The frame is written after a long kernel, so any other CUDA stream would read zeros."""
    cupy = pytest.importorskip("cupy")
    if library == "torch":
        caller_stream = torch.cuda.Stream()
        torch_stream = caller_stream
    else:
        caller_stream = cupy.cuda.Stream(non_blocking=True)
        torch_stream = torch.cuda.get_stream_from_external(caller_stream.ptr)
    device_frame = make_noisy_frame().cuda()
    buffer = torch.zeros_like(make_noisy_frame(), device="cuda")

    with create_scanner(method="adjoint", stream=caller_stream) as scanner:

        def push_and_pull_frame(frame):
            scanner.push(frame)
            return scanner.pull()

        expected = scanner.process(make_noisy_frame()).mean
        for process_frame in (scanner.process, push_and_pull_frame):
            buffer.zero_()
            torch.cuda.synchronize()
            array = buffer if library == "torch" else cupy.from_dlpack(buffer)
            with torch.cuda.stream(torch_stream):
                torch.cuda._sleep(200_000_000)
                buffer.copy_(device_frame)
            assert compute_error_db(process_frame(array).mean, expected) < -100


@requires_gpu
def test_pinned_and_managed_memory_is_accepted():
    cupy = pytest.importorskip("cupy")
    frame = make_noisy_frame()
    managed = cupy.ndarray(frame.shape, cupy.complex64, cupy.cuda.malloc_managed(frame.nbytes))
    managed[...] = cupy.asarray(frame.numpy())
    assert managed.__dlpack_device__()[0] == DLPACK_CUDA_MANAGED_DEVICE_TYPE
    with create_scanner(method="adjoint") as scanner:
        expected = scanner.process(frame).mean
        for array in (managed, DLPackArray(managed), DLPackArray(frame.pin_memory())):
            assert compute_error_db(scanner.process(array).mean, expected) < -100


def assert_concurrent_close_loses_no_frame(frame, close_delay_s):
    """Close a scanner while a thread pushes; each accepted frame is output or counted dropped."""
    scanner = create_scanner(method="adjoint", queue_size=3)
    accepted_indices = []
    errors = []

    def push_until_error():
        try:
            while True:
                accepted_indices.append(scanner.push(frame))
        except Exception as error:
            errors.append(error)

    producer = threading.Thread(target=push_until_error)
    producer.start()
    time.sleep(close_delay_s)
    scanner.close()
    producer.join()
    assert [str(error) for error in errors] == ["the scanner is closed"]
    assert len(list(scanner.ready())) + scanner.dropped == len(accepted_indices)


def test_close_during_concurrent_push_loses_no_frame():
    frame = make_noisy_frame()
    for trial_index in range(60):
        assert_concurrent_close_loses_no_frame(frame, close_delay_s=trial_index % 6 * 5e-4)
