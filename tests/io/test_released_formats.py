"""Files written by released versions must stay readable.

Add files to tests/stored for a new format version; never rewrite an existing one.
"""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from dbrefocus.engine.flow.domain import Domain, Normalisation, Probe
from dbrefocus.engine.flow.prior import load_weights
from dbrefocus.engine.runtime.progress import ignore_progress
from dbrefocus.evaluation.protocol import ExperimentCase
from dbrefocus.evaluation.store import ResultStore
from dbrefocus.imaging.metrics import correlation
from dbrefocus.io.formats import open_recording
from dbrefocus.network.architecture import Architecture
from dbrefocus.network.unet import UNet
from dbrefocus.simulation.scenes import Scene
from dbrefocus.simulation.simulator import simulate
from dbrefocus.training.presets import Recipe
from dbrefocus.training.run import TrainingRun
from dbrefocus.training.trainer import Trainer, TrainingExample, compute_squared_error
from tests.support import REPOSITORY_ROOT, compute_error_db

STORED_FILES_DIRECTORY = REPOSITORY_ROOT / "tests/stored"
DOMAIN = Domain(
    Probe(
        [[-1e-4, 0, 0], [1e-4, 0, 0]],
        sound_speed_m_s=1540,
        carrier_hz=4e6,
        sampling_frequency_hz=5e6,
    ),
    Normalisation(levelling_samples=None, clip=7, floor_variance=1),
    beam_offsets=None,
)
NETWORK_INPUT = torch.linspace(0, 50, 2 * 4 * 6 * 8).sin().view(2, 4, 6, 8)
#: The scene of the stored results.
POINT_SCENE = Scene(np.array([[0.001, 0, 0.008]]), np.ones(1))


def test_version_1_zea_result_is_read_completely():
    with open_recording(STORED_FILES_DIRECTORY / "result_v1.hdf5") as recording:
        values = recording.source.scan_values
        frame = recording.frame(0)
        assert values["format_version"][()] == 1
        assert json.loads(values["settings"][()])["transmits"] == [0, 1, 2]
        assert values["variance"].shape == (1, *frame.shape)
        assert values["iterations"][0] > 0
        assert recording.acquisition.start_times_s == pytest.approx([5e-6] * 4)
        expected = simulate(POINT_SCENE, replace(recording.acquisition, pulse_delay_s=0))
        assert correlation(frame, expected) > 0.99


@pytest.mark.parametrize(("suffix", "pulse_delay_s"), [("mat", 0.6e-6), ("uff", 0)])
def test_version_1_mat_and_uff_results_are_read_completely(suffix, pulse_delay_s):
    pytest.importorskip("pyuff_ustb")
    with open_recording(STORED_FILES_DIRECTORY / f"result_v1.{suffix}") as recording:
        values = recording.source.scan_values
        acquisition = recording.acquisition
        assert values["format_version"] == [1]
        assert json.loads(values["settings"].tobytes().decode("utf-16-le"))["method"] == "wave"
        assert values["variance"].shape == (1, 4, 4, 48)
        assert values["velocity_m_s"].shape == (1, 64, 64)
        assert values["deviation"].shape[1:] == (27, len(values["deviation_x_m"]))
        assert recording.frame_period_s == pytest.approx(8e-4)
        assert recording.time_gain.numpy() == pytest.approx(np.linspace(1, 2, 48))
        assert recording.calibration(0).pulse_delay_s == pytest.approx(pulse_delay_s, abs=1e-9)
        assert acquisition.pulse_delay_s == pytest.approx(pulse_delay_s)
        assert acquisition.start_times_s == pytest.approx([4.4e-6 + pulse_delay_s] * 4)
        assert compute_error_db(recording.frame(0), simulate(POINT_SCENE, acquisition)) < -30


@pytest.mark.parametrize("suffix", ["mat", "uff"])
def test_version_1_calibration_keeps_the_pulse_delay(run_cli, tmp_path, suffix):
    pytest.importorskip("pyuff_ustb")
    options = "--calibration", STORED_FILES_DIRECTORY / f"result_v1.{suffix}", "--samples", 0
    input_path = STORED_FILES_DIRECTORY / "result_v1.mat"
    assert run_cli("recover", input_path, "-o", tmp_path / "out.hdf5", *options) == 0
    with open_recording(tmp_path / "out.hdf5") as recording:
        assert recording.calibration(0).pulse_delay_s == pytest.approx(0.6e-6, abs=1e-9)


def test_version_1_evaluation_resumes(tmp_path):
    store = ResultStore(shutil.copytree(STORED_FILES_DIRECTORY / "evaluation_v1", tmp_path / "out"))
    store.start_or_resume({"n_samples": 512, "dps_steps": 16, "test_frames": 9}, force=False)
    row = store.read_row(ExperimentCase("test", 0, "random", 4, 10.0, "wave"), None)
    assert row["correlation"] == pytest.approx(0.983, abs=0.002)


def make_tiny_training_run(output_directory):
    """Return the four-step run whose state and weights were stored after step 2."""
    architecture = Architecture(
        inputs=2,
        outputs=2,
        stem=(1, 1, 2),
        kernel=(3, 3, 3),
        halvings=(1, 1, 0),
        widths=(2, 4),
        blocks=(1, 1),
        attention_from=1,
        attention_axes=(1,),
        heads=1,
        embedding=4,
        gated=False,
    )
    recipe = Recipe(
        steps=4,
        batch=1,
        crop_samples=None,
        learning_rate=0.05,
        warmup_steps=0,
        betas=(0.9, 0.99),
        ema=0.5,
        bf16=False,
    )
    example = TrainingExample(
        NETWORK_INPUT, condition=0.3, target=NETWORK_INPUT.flip(0), weight=1.0
    )
    trainer = Trainer(
        UNet.create_untrained(architecture),
        lambda *_: example,
        compute_squared_error,
        recipe,
        torch.device("cpu"),
        micro_batch_size=1,
    )
    return TrainingRun(output_directory, trainer, {"purpose": "a flow prior", **DOMAIN.to_header()})


def test_version_1_weights_give_the_same_output():
    network, domain = load_weights(STORED_FILES_DIRECTORY / "weights_v1.safetensors")
    assert domain == DOMAIN
    actual = network(NETWORK_INPUT[None], torch.tensor([0.3]))[0, :, 1, 2, 3]
    assert actual.tolist() == pytest.approx([1.137592, 0.933929], rel=1e-4)


def test_version_1_training_state_resumes(tmp_path):
    shutil.copy(STORED_FILES_DIRECTORY / "state_v1.safetensors", tmp_path / "state.safetensors")
    training_run = make_tiny_training_run(tmp_path)
    assert training_run.trainer.step == 2
    training_run.train_to_completion(2, ignore_progress)
    assert [row[-1] for row in training_run.loss_history] == pytest.approx(
        [0.141921, 0.098231], rel=1e-3
    )


def test_version_1_benchmark_report_shows_all_sections(run_cli, capsys):
    assert run_cli("bench", "--show", STORED_FILES_DIRECTORY / "bench_v1.json") == 0
    report = capsys.readouterr().out
    for expected_text in (
        "wave, 4 random",
        "Stages",
        "extrapolated",
        "torch.matmul",
        "paper's network",
    ):
        assert expected_text in report


def test_verify_compares_with_version_1_baseline(run_cli, capsys):
    baseline_path = STORED_FILES_DIRECTORY / "verify_v1.json"
    assert run_cli("verify", "--baseline", baseline_path, "--device", "cpu", "--no-networks") == 0
    baseline_checks = json.loads(baseline_path.read_text())["checks"]
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "m=4 k=80" in line]
    assert [row[-3:] for row in rows] == [["-110", f"{baseline_checks[1]['error_db']:.4g}", "ok"]]
