"""A training run's output directory: its resumable state, its weights and its loss curves."""

import csv
import hashlib
import json
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from dbrefocus.engine.runtime.progress import ProgressCallback
from dbrefocus.errors import InputError
from dbrefocus.io.atomic import write_atomically
from dbrefocus.network.checkpoint import read_tensors, save_network, write_tensors
from dbrefocus.training.trainer import Trainer

_STATE_PURPOSE = "a training state"
_HISTORY_COLUMNS = "step", "seconds", "training_loss", "validation_loss"


class TrainingRun:
    """Runs `trainer` with checkpoints in `output_directory`, and resumes from a state found there.

    `header` is added to the header of the weights file.
    """

    def __init__(self, output_directory: Path, trainer: Trainer, header: Mapping[str, Any]) -> None:
        self.output_directory = output_directory
        self.trainer = trainer
        self.weights_path = output_directory / "weights.safetensors"
        self._state_path = output_directory / "state.safetensors"
        self._header = {**header, "recipe": asdict(trainer.recipe)}
        settings = self._header | {"architecture": asdict(trainer.network.architecture)}
        self._settings = json.loads(json.dumps(settings))
        #: One row of `_HISTORY_COLUMNS` for each checkpoint.
        self.loss_history: list[list[float]] = []
        if self._state_path.exists():
            self._restore_checkpoint()
        elif self.weights_path.exists():
            raise InputError(
                f"{self.weights_path} exists, with no state to resume: choose a new directory"
            )
        output_directory.mkdir(exist_ok=True)

    def train_to_completion(self, checkpoint_interval: int, progress: ProgressCallback) -> None:
        """Take the remaining steps. Save after every `checkpoint_interval` steps and the last."""
        trainer = self.trainer
        losses = []
        interval_start_s = time.monotonic()
        for loss in trainer.run_steps():
            losses.append(loss)
            progress(trainer.step / trainer.recipe.steps)
            if trainer.step % checkpoint_interval == 0 or trainer.step == trainer.recipe.steps:
                validation_loss = trainer.compute_validation_loss()
                training_loss = sum(losses) / len(losses)
                now_s = time.monotonic()
                previous_s = self.loss_history[-1][1] if self.loss_history else 0
                elapsed_s = now_s - interval_start_s + previous_s
                self.loss_history.append([trainer.step, elapsed_s, training_loss, validation_loss])
                losses = []
                interval_start_s = now_s
                self._save_checkpoint()
        # An earlier process may have been killed between writing the last state and its weights.
        self._write_outputs()

    def _restore_checkpoint(self) -> None:
        tensors, header = read_tensors(self._state_path, _STATE_PURPOSE)
        try:
            _check_state(tensors, header)
            self._check_settings(header["settings"])
            self.loss_history = header["history"]
            self.trainer.restore_state(tensors, int(self.loss_history[-1][0]))
        except InputError:
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"{self._state_path} is damaged ({error}): restore it, or choose a new directory"
            ) from error

    def _check_settings(self, settings: Any) -> None:
        """Raise InputError if the stored `settings` differ from those of this run."""
        for key, requested in self._settings.items():
            stored = settings.get(key)
            if stored == requested:
                continue
            difference = key
            if key == "recipe":
                difference = ", ".join(
                    f"{name} ({value})"
                    for name, value in stored.items()
                    if requested.get(name) != value
                )
            raise InputError(
                f"{self.output_directory} holds a run with another {difference}: repeat its "
                "command to resume it, or choose a new directory"
            )

    def _save_checkpoint(self) -> None:
        if self.trainer.rank == 0:
            header = {
                "purpose": _STATE_PURPOSE,
                "settings": self._settings,
                "history": self.loss_history,
            }
            tensors = self.trainer.get_state()
            header["sha256"] = _compute_state_digest(tensors, header)
            with write_atomically(self._state_path, force=True) as temporary_path:
                write_tensors(temporary_path, tensors, header)
        self._write_outputs()

    def _write_outputs(self) -> None:
        """Write the averaged weights and the loss curves, on rank 0 only."""
        if self.trainer.rank != 0:
            return
        with write_atomically(self.weights_path, force=True) as temporary_path:
            header = self._header | {"trained_steps": self.trainer.step}
            save_network(temporary_path, self.trainer.ema_network, header)
        with (
            write_atomically(self.output_directory / "loss.csv", force=True) as temporary_path,
            temporary_path.open("w") as file,
        ):
            csv.writer(file, lineterminator="\n").writerows([_HISTORY_COLUMNS, *self.loss_history])
        self._plot_losses()

    def _plot_losses(self) -> None:
        steps, _, training, validation = zip(*self.loss_history, strict=True)
        figure = Figure(figsize=(6, 3.5), layout="constrained")
        axes = figure.add_subplot(xlabel="step", ylabel="loss", yscale="log")
        axes.plot(steps, training, ".-", label="training")
        axes.plot(steps, validation, ".-", label="validation, averaged weights")
        axes.legend()
        with write_atomically(self.output_directory / "loss.png", force=True) as temporary_path:
            figure.savefig(temporary_path)


def _compute_state_digest(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps([header["settings"], header["history"]]).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def _check_state(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Raise ValueError for a damaged state. Without a digest, only its structure is checked."""
    if "sha256" in header and header["sha256"] != _compute_state_digest(tensors, header):
        raise ValueError("its contents do not match their SHA-256")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ValueError("some tensors are not finite")
    if np.array(header["history"], float).shape[1:] != (len(_HISTORY_COLUMNS),):
        raise ValueError(f"its history is not rows of {', '.join(_HISTORY_COLUMNS)}")
