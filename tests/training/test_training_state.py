"""Resuming from a damaged training state raises an error that names the file."""

import shutil

import pytest
import torch

from dbrefocus import InputError
from dbrefocus.engine.runtime.progress import ignore_progress
from dbrefocus.network.checkpoint import read_tensors, write_tensors
from tests.io.test_released_formats import STORED_FILES_DIRECTORY, make_tiny_training_run


@pytest.mark.parametrize(
    "apply_damage",
    [
        lambda data: data[:-8],
        lambda data: data[:-4] + bytes([data[-4] ^ 1]) + data[-3:],
        lambda data: data.replace(b"[[4,", b"[[3,"),
    ],
    ids=["truncated", "tensor bit", "history"],
)
def test_damaged_state_is_rejected(tmp_path, apply_damage):
    make_tiny_training_run(tmp_path).train_to_completion(4, ignore_progress)
    assert make_tiny_training_run(tmp_path).trainer.step == 4
    path = tmp_path / "state.safetensors"
    path.write_bytes(apply_damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"state\.safetensors(: not a whole| is damaged)"):
        make_tiny_training_run(tmp_path)


@pytest.mark.parametrize(
    "apply_damage",
    [
        lambda tensors, header: tensors.popitem(),
        lambda tensors, header: next(iter(tensors.values())).fill_(torch.nan),
        lambda tensors, header: header.update(history=[]),
        lambda tensors, header: header.update(settings=None),
    ],
    ids=["missing tensor", "NaN", "empty history", "null settings"],
)
def test_malformed_state_without_digest_is_rejected(tmp_path, apply_damage):
    tensors, header = read_tensors(
        STORED_FILES_DIRECTORY / "state_v1.safetensors", "a training state"
    )
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    apply_damage(tensors, header)
    write_tensors(tmp_path / "state.safetensors", tensors, header)
    with pytest.raises(InputError, match=r"state\.safetensors is damaged"):
        make_tiny_training_run(tmp_path)


def test_damaged_weights_and_curves_are_rewritten_from_state(tmp_path):
    make_tiny_training_run(tmp_path / "intact").train_to_completion(4, ignore_progress)
    directory = shutil.copytree(tmp_path / "intact", tmp_path / "damaged")
    names = "weights.safetensors", "loss.csv"
    for name in names:
        (directory / name).write_bytes(b"")
    make_tiny_training_run(directory).train_to_completion(4, ignore_progress)
    for name in names:
        assert (directory / name).read_bytes() == (tmp_path / "intact" / name).read_bytes()
