"""The architectures and training hyperparameters of the trainable networks."""

from dataclasses import dataclass, replace

from dbrefocus.engine.flow.domain import Domain, Normalisation, Probe
from dbrefocus.engine.flow.layouts import count_channels
from dbrefocus.engine.wave.solver.learned_variance import FEATURE_COUNT
from dbrefocus.network.architecture import Architecture


@dataclass(frozen=True)
class Recipe:
    """Training hyperparameters, stored in checkpoints."""

    steps: int
    batch: int  # examples in each step, over all processes
    crop_samples: int | None  # in depth; None trains on whole frames
    learning_rate: float  # the peak; it decays along a cosine to 1% of this
    warmup_steps: int
    betas: tuple[float, float]  # of AdamW
    ema: float  # the decay of the weights' exponential moving average
    weight_decay: float = 0.01
    bf16: bool = True  # autocast the forward pass
    seed: int = 0


@dataclass(frozen=True)
class FlowPreset:
    """A flow network's configuration, independent of the probe."""

    architecture: Architecture
    normalisation: Normalisation
    beam_offsets: int | None
    recipe: Recipe

    def configure_for_probe(self, probe: Probe) -> tuple[Architecture, Domain]:
        """Return the architecture and the domain of this preset for `probe`."""
        max_offsets = (len(probe.element_positions_m) + 1) // 2  # further diagonals are duplicates
        beam_offsets = self.beam_offsets and min(self.beam_offsets, max_offsets)
        domain = Domain(probe, self.normalisation, beam_offsets)
        inputs, outputs = count_channels(domain)
        return replace(self.architecture, inputs=inputs, outputs=outputs), domain


FLOW_PRESETS = {
    "small": FlowPreset(
        architecture=Architecture(
            inputs=51,
            outputs=48,
            stem=(1, 1, 1),
            kernel=(1, 3, 3),
            halvings=(0, 2, 2),
            widths=(64, 80, 96),
            blocks=(2, 1, 1),
            attention_from=2,
            attention_axes=(2,),
            heads=4,
            embedding=64,
            gated=True,
        ),
        normalisation=Normalisation(levelling_samples=48, clip=7, floor_variance=0.01),
        beam_offsets=24,
        recipe=Recipe(
            steps=4500,
            batch=4,
            crop_samples=48,
            learning_rate=2e-3,
            warmup_steps=200,
            betas=(0.9, 0.99),
            ema=0.999,
        ),
    ),
    "paper": FlowPreset(
        architecture=Architecture(
            inputs=2,
            outputs=2,
            stem=(1, 1, 4),
            kernel=(3, 3, 3),
            halvings=(3, 3, 2),
            widths=(96, 192, 384, 384),
            blocks=(4, 3, 3, 3),
            attention_from=1,
            attention_axes=(0, 1, 2),
            heads=8,
            embedding=768,
            gated=False,
        ),
        normalisation=Normalisation(levelling_samples=None, clip=7, floor_variance=1),
        beam_offsets=None,
        recipe=Recipe(
            steps=400_000,
            batch=32,
            crop_samples=None,
            learning_rate=1e-4,
            warmup_steps=0,
            betas=(0.9, 0.999),
            ema=0.9999,
        ),
    ),
}
_SMALL_PRESET = FLOW_PRESETS["small"]
FLOW_PRESETS["large"] = replace(
    _SMALL_PRESET,
    architecture=replace(
        _SMALL_PRESET.architecture,
        widths=(80, 96, 112),
        blocks=(2, 1, 2),
        attention_from=1,
        attention_axes=(1, 2),
        embedding=96,
    ),
    recipe=replace(_SMALL_PRESET.recipe, steps=8000, batch=32, warmup_steps=300),
)

JOINED_ARCHITECTURE = Architecture(
    inputs=FEATURE_COUNT,
    outputs=1,
    stem=(1, 1, 1),
    kernel=(1, 3, 3),
    halvings=(0, 3, 3),
    widths=(16, 24, 32, 48),
    blocks=(1, 1, 1, 1),
    attention_from=4,
    attention_axes=(),
    heads=1,
    embedding=8,
    gated=False,
)
JOINED_RECIPE = Recipe(
    steps=3500,
    batch=4,
    crop_samples=96,
    learning_rate=3e-3,
    warmup_steps=200,
    betas=(0.9, 0.99),
    ema=0.995,
)
