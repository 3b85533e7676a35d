"""The `train` command, its presets and its training examples."""

import csv
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from dbrefocus import Kernels, Plan
from dbrefocus.engine.flow.domain import Probe
from dbrefocus.engine.flow.layouts import build_layout
from dbrefocus.engine.flow.prior import FlowPrior, NetworkScales
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.io.zea_writer import write_simulated_frames
from dbrefocus.network.unet import UNet
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from dbrefocus.training.corpus import Corpus
from dbrefocus.training.flow_examples import FlowExamples
from dbrefocus.training.presets import FLOW_PRESETS
from dbrefocus.training.trainer import compute_learning_rate
from tests.files import read_frame, write_zea
from tests.support import compute_error_db, make_gaussian_noise, make_probe

PROBE = make_probe(12, n_samples=48)
CROP_OPTIONS = "--crop", "16", "--no-bf16"
CHECKPOINT_OPTIONS = "--save-every", "3"
SHORT_RUN_OPTIONS = "--steps", "12", *CHECKPOINT_OPTIONS, *CROP_OPTIONS


def make_scene(seed):
    return scenes.cysts(seed, depth_m=0.01, n_scatterers=1000)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    for split, seeds in (("train", range(6)), ("validation", [6])):
        (directory / split).mkdir()
        frames = [simulate(make_scene(seed), PROBE) for seed in seeds]
        write_simulated_frames(directory / split / "subject.hdf5", PROBE, frames, "")
    return directory


def read_losses(directory):
    with (directory / "loss.csv").open() as file:
        return [
            [float(row["training_loss"]), float(row["validation_loss"])]
            for row in csv.DictReader(file)
        ]


def read_state_vector(directory):
    tensors = load_file(directory / "state.safetensors")
    return torch.cat([tensor.flatten() for _, tensor in sorted(tensors.items())])


def test_weights_trained_for_new_probe_outperform_tikhonov(run_cli, corpus, tmp_path):
    directory = tmp_path / "run"
    acquisition = with_sequence(PROBE, "random", 4)
    assert (
        run_cli("train", corpus, "-o", directory, "--steps", 120, "--save-every", 40, *CROP_OPTIONS)
        == 0
    )
    curves = read_losses(directory)
    assert len(curves) == 3
    assert curves[-1][1] < 0.7 * curves[0][1]
    assert (directory / "loss.png").stat().st_size > 5000

    source = write_zea(tmp_path / "in.hdf5", acquisition, [simulate(make_scene(99), acquisition)])
    errors_db = []
    for method in (["tikhonov"], ["flow", "--weights", directory / "weights.safetensors"]):
        assert (
            run_cli("recover", source, "-o", tmp_path / "out.hdf5", "--force", "--method", *method)
            == 0
        )
        errors_db.append(
            compute_error_db(read_frame(tmp_path / "out.hdf5"), simulate(make_scene(99), PROBE))
        )
    assert errors_db[1] < errors_db[0] - 1


def test_joined_prior_trains_and_recovers(run_cli, corpus, tmp_path):
    options = "--preset", "joined", "--steps", 80, "--save-every", 40, *CROP_OPTIONS
    assert run_cli("train", corpus, "-o", tmp_path, *options) == 0
    assert read_losses(tmp_path)[1][1] < read_losses(tmp_path)[0][1]
    acquisition = with_sequence(PROBE, "random", 4)
    frame = add_noise(simulate(make_scene(99), acquisition))
    plan = Plan(acquisition, "joined", weights=tmp_path / "weights.safetensors")
    assert compute_error_db(plan(frame).mean, simulate(make_scene(99), PROBE)) < -5


@pytest.mark.parametrize("preset", ["small", "joined"])
def test_workers_support_spawn_start_method(run_cli, corpus, tmp_path, monkeypatch, preset):
    make_spawning_loader = partial(torch.utils.data.DataLoader, multiprocessing_context="spawn")
    monkeypatch.setattr("dbrefocus.training.trainer.DataLoader", make_spawning_loader)
    options = "--preset", preset, "--steps", 2, "--workers", 1, *CROP_OPTIONS
    assert run_cli("train", corpus, "-o", tmp_path, *options) == 0
    assert len(read_losses(tmp_path)) == 1


def test_killed_run_resumes_exactly(run_cli, corpus, tmp_path):
    options = "--steps", "40", *CHECKPOINT_OPTIONS, *CROP_OPTIONS
    killed = tmp_path / "killed"
    uninterrupted = tmp_path / "uninterrupted"
    command = [sys.executable, "-m", "dbrefocus", "train", corpus, "-o", killed, *options]
    with subprocess.Popen(command) as process:
        while not (killed / "loss.csv").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert len(read_losses(killed)) < 14
    for directory in (killed, uninterrupted):
        assert run_cli("train", corpus, "-o", directory, *options) == 0
    assert torch.equal(read_state_vector(killed), read_state_vector(uninterrupted))
    assert read_losses(killed) == read_losses(uninterrupted)


def test_distributed_micro_batches_match_single_process(run_cli, corpus, tmp_path):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    train = "train", corpus, *SHORT_RUN_OPTIONS
    command = *torchrun, "--local-addr=127.0.0.1", "-m", "dbrefocus", *train, "--micro-batch=1"
    subprocess.run([*command, "-o", tmp_path / "two"], check=True, timeout=200)
    assert run_cli(*train, "-o", tmp_path / "one") == 0
    assert np.allclose(read_losses(tmp_path / "two"), read_losses(tmp_path / "one"), rtol=1e-4)
    assert (
        compute_error_db(read_state_vector(tmp_path / "two"), read_state_vector(tmp_path / "one"))
        < -80
    )


def test_bf16_with_workers_matches_fp32_loss(run_cli, corpus, tmp_path):
    options = "--steps", 3, "--batch", 1, "--crop", 8, "--learning-rate", 0.1
    assert run_cli("train", corpus, "-o", tmp_path / "a", *options, "--workers", 1) == 0
    assert run_cli("train", corpus, "-o", tmp_path / "b", *options, "--no-bf16") == 0
    assert read_losses(tmp_path / "a") != read_losses(tmp_path / "b")
    assert np.allclose(read_losses(tmp_path / "a"), read_losses(tmp_path / "b"), rtol=0.01)


def test_narrowed_paper_preset_trains_and_recovers(run_cli, corpus, tmp_path, monkeypatch):
    paper = FLOW_PRESETS["paper"]
    narrow = replace(paper.architecture, widths=(8, 8, 8, 8), blocks=(1, 1, 1, 1), heads=1)
    monkeypatch.setitem(FLOW_PRESETS, "paper", replace(paper, architecture=narrow))
    options = "--preset", "paper", "--steps", 2, "--batch", 2, "--no-bf16"
    assert run_cli("train", corpus, "-o", tmp_path / "run", *options) == 0
    source = corpus / "validation/subject.hdf5"
    output = tmp_path / "out.hdf5"
    options = "--method", "flow", "--steps", 2, "--weights", tmp_path / "run/weights.safetensors"
    assert run_cli("recover", source, "-o", output, *options) == 0
    assert compute_error_db(read_frame(output), read_frame(source)) < -30


@pytest.mark.parametrize("preset", FLOW_PRESETS)
def test_exact_target_prediction_denoises_perfectly(corpus, preset):
    _, domain = FLOW_PRESETS[preset].configure_for_probe(Probe.from_acquisition(PROBE))
    example_sampler = FlowExamples(Corpus.from_directory(corpus), domain, crop_samples=None)
    example = example_sampler(np.random.default_rng(0), held_out=False)
    layout = build_layout(domain, torch.arange(48) * 0.48, torch.device("cpu"))
    t = example.condition
    scales = NetworkScales.from_time(t, domain)
    x = example.volume[None, : len(example.target)] / scales.input

    def predict_target(volume, _):
        assert compute_error_db(volume[0], example.volume) < -80
        return example.target[None]

    clean = FlowPrior(predict_target, domain, layout, Kernels.on("cpu"))(
        layout.from_coefficients(x), t
    )
    implied_noise = (x - (1 - t) * layout.to_coefficients(clean)) / t
    assert float(implied_noise.std()) == pytest.approx(1, abs=0.03)
    assert abs(float((implied_noise * layout.to_coefficients(clean)).mean())) < 0.05


def test_paper_preset_matches_published_learning_rate():
    recipe = FLOW_PRESETS["paper"].recipe
    actual = [compute_learning_rate(recipe, step) for step in (0, 200_000, 400_000)]
    assert actual == pytest.approx([1e-4, 5.05e-5, 1e-6])


def test_finished_run_is_not_overwritten_by_other_settings(run_cli, corpus, tmp_path):
    assert run_cli("train", corpus, "-o", tmp_path, *SHORT_RUN_OPTIONS) == 0
    expected_bytes = (tmp_path / "weights.safetensors").read_bytes()
    assert "another seed (0)" in run_cli(
        "train", corpus, "-o", tmp_path, *SHORT_RUN_OPTIONS, "--seed", 1
    )
    assert run_cli("train", corpus, "-o", tmp_path, *SHORT_RUN_OPTIONS) == 0
    (tmp_path / "state.safetensors").unlink()
    assert "no state to resume" in run_cli("train", corpus, "-o", tmp_path, *SHORT_RUN_OPTIONS)
    assert (tmp_path / "weights.safetensors").read_bytes() == expected_bytes


@pytest.mark.parametrize(
    ("acquisition", "message"),
    [(with_sequence(PROBE, "hadamard", 12), "not multistatic"), (make_probe(8), "differs")],
)
def test_inconsistent_corpus_is_rejected(run_cli, corpus, tmp_path, acquisition, message):
    mixed = shutil.copytree(corpus, tmp_path / "mixed")
    write_zea(mixed / "train/z.hdf5", acquisition, [make_gaussian_noise(*acquisition.frame_shape)])
    assert message in run_cli("train", mixed, "-o", tmp_path / "run")
    assert "no .hdf5 files" in run_cli("train", mixed / "train", "-o", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_large_preset_fits_in_ten_megabytes():
    network = UNet.create_untrained(FLOW_PRESETS["large"].architecture)
    assert 9e6 < sum(values.nbytes for values in network.state_dict().values()) < 1e7
