"""A frame can be one CUDA graph. The CPU shows that it never needs the host; a GPU captures it."""

import gc
import threading
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import count

import numpy as np
import pytest
import torch

from dbrefocus import Calibration, FlowOptions, InputError, Plan, Scanner
from dbrefocus.engine.method import SolveRequest
from dbrefocus.engine.runtime.graphs import GraphedFunction, run_on_parallel_streams
from dbrefocus.engine.sequences import phased_array, with_sequence
from dbrefocus.imaging.beamformer import Beamformer, ImageGrid
from dbrefocus.realtime.display import ImageRenderer
from dbrefocus.realtime.stream_processor import StreamOptions, StreamProcessor
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.host_reads import HostReadRecorder
from tests.support import DEVICE, compute_error_db, make_probe, requires_gpu

SHORT_RECORD_PROBE = replace(phased_array(80, 24), start_times_s=np.full(80, 32e-6))
TIMED_ACQUISITION = replace(with_sequence(make_probe(8), "random", 4), time_to_next_transmit_s=2e-4)
TISSUE_CALIBRATION = replace(
    Calibration.from_acquisition(TIMED_ACQUISITION),
    largest_shift_s=5e-8,
    slowness_size_m=np.array([0.01, 0.004]),
    slowness=np.random.default_rng(0).normal(0, 0.01, (64, 128)),
)
CASES = {
    "tissue": (TIMED_ACQUISITION, {"iterations": 5, "calibration": TISSUE_CALIBRATION}, 1),
    "patched wave": (with_sequence(make_probe(80), "random", 4), {"iterations": 5}, 1),
    "rf wave": (with_sequence(make_probe(8, "rf"), "focused", 3), {"iterations": 5}, 3),
    "joined": (with_sequence(make_probe(8), "random", 2), {"method": "joined", "iterations": 8}, 0),
    "tikhonov": (with_sequence(make_probe(8), "plane", 8), {"method": "tikhonov"}, 0),
    "flower": (
        with_sequence(SHORT_RECORD_PROBE, "random", 8),
        {"flow": FlowOptions(steps=2, warm_start="previous")},
        2,
    ),
    "delayed flower": (
        with_sequence(SHORT_RECORD_PROBE, "diverging", 2),
        {"flow": FlowOptions(steps=2, warm_start="linear")},
        1,
    ),
    "dps": (
        with_sequence(SHORT_RECORD_PROBE, "random", 8),
        {"flow": FlowOptions("dps", steps=2)},
        1,
    ),
}
GRID = ImageGrid(
    torch.linspace(-0.01, 0.01, 9), torch.linspace(0.02, 0.03, 11), torch.ones(11, 9) > 0
)


@cache
def simulate_frames(name):
    clean = simulate(scenes.heart(202, depth_m=0.036, n_scatterers=1500), CASES[name][0])
    return [add_noise(clean * gain, seed=gain) for gain in (1, 3, 9)]


def make_plan(name, **overrides):
    acquisition, options, samples = CASES[name]
    method = {"method": "flow"} if "flow" in options else {}
    return Plan(acquisition, **method, **options, **{"device": DEVICE} | overrides), samples


@pytest.mark.parametrize("name", CASES)
def test_realtime_frame_has_no_host_read_and_a_fixed_sequence_of_operations(name):
    recorder = HostReadRecorder()
    plan, sample_count = make_plan(name, device=recorder.kernels)
    renderer = ImageRenderer(Beamformer(plan.multistatic, GRID, device=recorder.kernels))
    processor = StreamProcessor(plan, StreamOptions(sample_count, warm_start=True), renderer)
    first, second = map(plan.acquisition.view_frame, simulate_frames(name)[:2])
    solution = processor(first, 0).solution
    runner = processor.latest_runner
    if plan.method in ("wave", "joined"):
        frame_operator = runner.model.forward_model.operator.frame_operator
        assert ("patched" in name) == hasattr(frame_operator, "patch_operator")
    request = runner.build_request(processor.create_frame(second, 0), solution.step_count, True)
    compute = partial(runner.computation.compute_from_values, request)
    (reads, operations), zero_frame_record = (
        recorder.record_call(partial(compute, values, *solution.warm_start_state))
        for values in (second, 0 * second)
    )
    assert reads == []
    assert len(operations) > 50
    assert (reads, operations) == zero_frame_record


def test_recorder_detects_solver_that_decides_when_to_stop():
    recorder, frame = HostReadRecorder(), simulate_frames("joined")[0]
    plan = Plan(CASES["joined"][0], device=recorder.kernels, calibrate=False)
    analysis, model = plan.implementation.analyse_frame(frame), plan.calibrate(frame)
    solve = partial(plan.implementation.solve_frame, analysis, model, SolveRequest())
    solve()  # builds the lazily cached tables, as the warm-up of a graph does
    reads, _ = recorder.record_call(solve)
    assert set(reads) == {"__bool__", "_local_scalar_dense"}


@requires_gpu
@pytest.mark.parametrize("name", ["tissue", "patched wave", "joined", "tikhonov"])
def test_plan_replays_graphs_that_equal_single_launches(name, monkeypatch):
    replay_count, replay = count(), torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (next(replay_count), replay(g)))
    graphed, sample_count = make_plan(name)
    ungraphed, _ = make_plan(name, graphs=False)
    results = [graphed(frame, sample_count) for frame in simulate_frames(name)]
    assert next(replay_count) >= 2
    for actual, frame in zip(results, simulate_frames(name), strict=True):
        assert compute_error_db(actual.mean, ungraphed(frame, sample_count).mean) < -45


@requires_gpu
def test_replay_takes_new_inputs_and_fresh_noise():
    generator, calls = torch.Generator("cuda").manual_seed(3), []

    def add_fresh_noise(x):
        calls.append(x)
        return x + torch.randn(x.shape, device=x.device, generator=generator)

    ones = torch.ones(999, device="cuda")
    replay = GraphedFunction(add_fresh_noise, ones.device, [generator])
    actual = [replay(ones * k).clone() for k in range(3)]
    assert len(calls) == 2
    generator.manual_seed(3)
    assert all(torch.equal(actual[k], add_fresh_noise(ones * k)) for k in range(3))


@requires_gpu
@pytest.mark.parametrize("name", CASES)
def test_graphed_stream_equals_single_launches_and_allocates_nothing(name):
    graphed, ungraphed = (
        Scanner(plan, samples=samples, image=GRID)
        for plan, samples in (make_plan(name, graphs=use_graphs) for use_graphs in (True, False))
    )
    for frame in simulate_frames(name):
        actual, expected = graphed.process(frame), ungraphed.process(frame)
        for field in ("mean", "variance", "bmode_db", "uncertainty_db"):
            if getattr(expected, field) is not None:
                assert compute_error_db(getattr(actual, field), getattr(expected, field)) < -45, (
                    field
                )
    allocation_counts = []
    for frame in 3 * simulate_frames(name):
        assert graphed.process(frame).error is None
        allocation_counts.append(torch.cuda.memory_stats()["num_device_alloc"])
    assert len(set(allocation_counts[3:])) == 1


@requires_gpu
@pytest.mark.parametrize("name", ["flower", "delayed flower", "dps"])
def test_captured_sampler_step_serves_every_step_and_frame(name):
    graphed, ungraphed = (make_plan(name, graphs=use_graphs)[0] for use_graphs in (True, False))
    for seed, frame in enumerate(simulate_frames(name)):
        assert (
            compute_error_db(graphed(frame, 2, seed).samples, ungraphed(frame, 2, seed).samples)
            < -45
        )


@requires_gpu
def test_live_graphs_have_distinct_streams_and_survive_release_of_others():
    device, stream_handles = torch.device("cuda", torch.cuda.current_device()), []
    x = torch.randn(64, 4096, device=device)

    def multiply_by_transpose(x):
        stream_handles[-1].add(torch.cuda.current_stream().cuda_stream)
        return x @ x.T

    def capture_graph():
        stream_handles.append(set())
        replay = GraphedFunction(
            lambda x: sum(run_on_parallel_streams(device, [lambda: multiply_by_transpose(x)] * 2)),
            device,
        )
        replay(x)
        return replay

    replays = [capture_graph() for _ in range(40)]  # more than torch has streams of one priority
    assert len(set().union(*stream_handles)) == 80
    del replays[1:]
    torch.cuda.empty_cache()
    replays.append(capture_graph())
    assert stream_handles[-1] in stream_handles[1:-1]
    assert all(compute_error_db(replay(2 * x), 8 * x @ x.T) < -100 for replay in replays)


@requires_gpu
def test_graph_draws_from_more_generators_than_torch_default_limit():
    generators = [torch.Generator("cuda").manual_seed(seed) for seed in range(20)]

    def draw_noise(x):
        return x + torch.stack([torch.randn(5, device=x.device, generator=g) for g in generators])

    zeros = torch.zeros(20, 5, device="cuda")
    actual = GraphedFunction(draw_noise, zeros.device, generators)(zeros).clone()
    for seed, generator in enumerate(generators):
        generator.manual_seed(seed)
    assert torch.equal(actual, draw_noise(zeros))


@requires_gpu
def test_capture_does_not_synchronise_collect_garbage_or_empty_caches(monkeypatch):
    for module, name in ((gc, "collect"), (torch.cuda, "synchronize"), (torch.cuda, "empty_cache")):
        monkeypatch.setattr(module, name, lambda *_, name=name: pytest.fail(f"called {name}"))
    ones = torch.ones(9, device="cuda")
    assert torch.equal(GraphedFunction(torch.neg, ones.device)(ones), -ones)


@requires_gpu
def test_graph_released_during_another_capture_does_not_invalidate_it():
    ones, call_count = torch.ones(9, device="cuda"), count()
    evicted = [GraphedFunction(torch.neg, ones.device)]
    evicted[0](ones)

    def release_graph(x):
        if next(call_count) == 1:
            evicted.clear()
        return 2 * x

    assert torch.equal(GraphedFunction(release_graph, ones.device)(ones), 2 * ones)
    assert next(call_count) == 2  # the warm-up and one capture


@requires_gpu
def test_evicted_graphs_do_not_accumulate_device_memory():
    values, reserved_bytes = torch.ones(2**24, device="cuda"), []
    live = GraphedFunction(torch.neg, values.device)
    live(values)
    for _ in range(6):
        assert GraphedFunction(lambda x: (2 * x + 1).sum(), values.device)(values) == 3 * len(
            values
        )
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert reserved_bytes[-1] == reserved_bytes[1]


@requires_gpu
def test_capture_is_retried_after_host_thread_synchronises_device():
    ones, call_count = torch.ones(9, device="cuda"), count()
    generator = torch.Generator("cuda").manual_seed(3)

    def synchronise_device():
        with suppress(RuntimeError):
            torch.cuda.synchronize()

    def add_noise_once_disturbed(x):
        x = sum(run_on_parallel_streams(x.device, [lambda: x + 1, lambda: x - 1]))
        if next(call_count) == 1:
            (host := threading.Thread(target=synchronise_device)).start()
            host.join()
        return x + torch.randn(9, device=x.device, generator=generator)

    actual = GraphedFunction(add_noise_once_disturbed, ones.device, [generator])(ones)
    assert next(call_count) == 3  # the warm-up and two captures
    assert torch.equal(
        actual, 2 + torch.randn(9, device="cuda", generator=generator.manual_seed(3))
    )
    assert torch.randn(9, device="cuda").isfinite().all()  # the host's generator still works


@requires_gpu
def test_host_read_during_capture_is_rejected_by_cause():
    ones = torch.ones(9, device="cuda")
    with pytest.raises(InputError, match="graphs=False"):
        GraphedFunction(lambda x: x * float(x.sum()), ones.device)(ones)
    assert torch.randn(9, device="cuda").isfinite().all()
    assert torch.equal(GraphedFunction(torch.neg, ones.device)(ones), -ones)
