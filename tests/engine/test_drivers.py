"""`Plan` and `Scanner` run a frame through one path."""

import numpy as np
import pytest
import torch

from dbrefocus import DivergedError, FlowOptions, Plan, Scanner
from dbrefocus.engine.driver.frame_runner import FrameRunner
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.realtime.stream_processor import StreamOptions, StreamProcessor
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.support import make_probe

ACQUISITION = with_sequence(make_probe(16, n_samples=100), "random", 4, seed=2)
ECHOES = simulate(scenes.heart(242, depth_m=0.018, n_scatterers=1500), ACQUISITION)
#: The last frame is so clean that it needs more iterations than the first.
FRAMES = [add_noise(ECHOES, snr_db, seed) for seed, snr_db in enumerate((15, 15, 15, np.inf))]


@pytest.mark.parametrize(
    "options",
    [{}, {"iterations": 5}, {"calibrate": False}, {"method": "joined"}, {"method": "tikhonov"}],
    ids=str,
)
def test_plan_gives_equal_results_on_the_path_that_a_graph_takes(options, monkeypatch):
    sample_count = int(options.get("method") != "tikhonov")
    plan = Plan(ACQUISITION, **options)
    expected = [plan(frame, sample_count) for frame in FRAMES]

    initialise, replay_frame, replays = FrameRunner.__post_init__, FrameRunner.replay_frame, []

    def initialise_as_on_gpu(runner):
        initialise(runner)
        runner.uses_graphs = True  # on the CPU, a graphed function is simply called

    def record_replay(*arguments):
        replays.append(replay_frame(*arguments))
        return replays[-1]

    monkeypatch.setattr(FrameRunner, "__post_init__", initialise_as_on_gpu)
    monkeypatch.setattr(FrameRunner, "replay_frame", record_replay)
    plan = Plan(ACQUISITION, **options)
    for frame, expected_result in zip(FRAMES, expected, strict=True):
        actual = plan(frame, sample_count)
        assert actual.estimates == pytest.approx(expected_result.estimates)
        assert torch.equal(actual.mean, expected_result.mean)
        assert sample_count == 0 or torch.equal(actual.samples, expected_result.samples)
    assert len(replays) >= 3
    if not options:
        assert {replay.solution.is_converged for replay in replays} == {True, False}


def test_every_driver_raises_diverged_error():
    options = FlowOptions(steps=2, denoiser=lambda x, t: 1e6 * x)
    plans = [Plan(ACQUISITION, "flow", flow=options) for _ in range(3)]
    with pytest.raises(DivergedError) as raised:
        plans[0](FRAMES[0])
    with pytest.raises(DivergedError):
        StreamProcessor(plans[1], StreamOptions(2))(ACQUISITION.view_frame(FRAMES[0]), 0)
    with Scanner(plans[2], image=False) as scanner:
        assert scanner.process(FRAMES[0]).error == str(raised.value)


def test_plan_and_scanner_return_the_same_common_fields():
    recovery = Plan(ACQUISITION)(FRAMES[0], samples=1)
    with Scanner(Plan(ACQUISITION), image=False) as scanner:
        output = scanner.process(FRAMES[0])
    assert output.get_common_fields().keys() == recovery.get_common_fields().keys()
    assert output.estimates == recovery.estimates
    assert torch.equal(output.mean, recovery.mean)
    assert torch.equal(output.variance, recovery.variance)
