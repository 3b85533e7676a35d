"""`dbrefocus train`: train a preset's network on a corpus, in one process or under torchrun."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from dbrefocus.cli.options import Device, Seed
from dbrefocus.cli.processes import join_process_group
from dbrefocus.cli.terminal import show_progress
from dbrefocus.engine.flow import prior
from dbrefocus.engine.flow.domain import Probe
from dbrefocus.engine.runtime.progress import ignore_progress
from dbrefocus.engine.wave.solver import learned_variance
from dbrefocus.errors import InputError
from dbrefocus.network.unet import UNet
from dbrefocus.training.corpus import Corpus
from dbrefocus.training.flow_examples import FlowExamples
from dbrefocus.training.joined_examples import JoinedExamples, compute_itakura_saito_divergence
from dbrefocus.training.presets import FLOW_PRESETS, JOINED_ARCHITECTURE, JOINED_RECIPE
from dbrefocus.training.run import TrainingRun
from dbrefocus.training.trainer import ExampleSampler, LossFunction, Trainer, compute_squared_error

PRESETS = *FLOW_PRESETS, "joined"


def train(
    corpus: Annotated[Path, typer.Argument(help="A directory with train and validation splits.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The run's directory.")],
    preset: Annotated[str, typer.Option(help=f"One of {', '.join(PRESETS)}.")] = "small",
    steps: Annotated[
        int | None, typer.Option(min=1, help="Optimiser steps.", show_default="the preset's")
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Batch size over all processes.")] = None,
    crop: Annotated[int | None, typer.Option(min=8, help="Crop depth, in samples.")] = None,
    learning_rate: Annotated[float | None, typer.Option(min=1e-9, max=1)] = None,
    bf16: Annotated[bool, typer.Option(help="Use bfloat16; slow on CPUs that lack it.")] = True,
    micro_batch: Annotated[int, typer.Option(min=1, help="Examples in memory at once.")] = 4,
    workers: Annotated[int, typer.Option(min=0, help="Processes that prepare examples.")] = 0,
    save_every: Annotated[int, typer.Option(min=1, help="Steps between checkpoints.")] = 500,
    seed: Seed = 0,
    device: Device = "cpu",
) -> None:
    if preset not in PRESETS:
        raise InputError(f"unknown preset '{preset}': use one of {', '.join(PRESETS)}")
    training_corpus = Corpus.from_directory(corpus)
    flow_preset = FLOW_PRESETS.get(preset)
    options: dict[str, Any] = {
        "steps": steps,
        "batch": batch,
        "crop_samples": crop,
        "learning_rate": learning_rate,
        "bf16": bf16,
        "seed": seed,
    }
    overrides = {name: value for name, value in options.items() if value is not None}
    recipe = replace(flow_preset.recipe if flow_preset else JOINED_RECIPE, **overrides)
    probe = Probe.from_acquisition(training_corpus.acquisition)

    examples: ExampleSampler
    loss_function: LossFunction
    if flow_preset:
        architecture, domain = flow_preset.configure_for_probe(probe)
        examples = FlowExamples(training_corpus, domain, recipe.crop_samples)
        loss_function = compute_squared_error
        header = {"purpose": prior.CHECKPOINT_PURPOSE, **domain.to_header()}
    else:
        assert recipe.crop_samples
        architecture = JOINED_ARCHITECTURE
        examples = JoinedExamples(training_corpus, recipe.crop_samples)
        loss_function = compute_itakura_saito_divergence
        header = {"purpose": learned_variance.CHECKPOINT_PURPOSE, "probe": asdict(probe)}

    with (
        show_progress("Training") as progress,
        join_process_group(device, exchanges_tensors=True) as process_group,
    ):
        network = UNet.create_untrained(architecture, recipe.seed)
        trainer = Trainer(
            network, examples, loss_function, recipe, process_group.device, micro_batch, workers
        )
        run = TrainingRun(output, trainer, header | {"corpus": training_corpus.fingerprint})
        run.train_to_completion(save_every, progress if trainer.rank == 0 else ignore_progress)
    if trainer.rank == 0:
        print(f"Wrote {run.weights_path} (validation loss {run.loss_history[-1][-1]:.4g})")
