"""The training loop: AdamW on a cosine schedule with an EMA, in one process or several.

Example k of a run depends on the seed and on k alone. A resumed run therefore needs no generator
state, and any number of processes see the same batches.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset, default_collate

from dbrefocus.errors import InputError
from dbrefocus.network.unet import UNet
from dbrefocus.training.presets import Recipe

_VALIDATION_EXAMPLE_COUNT = 32
_MAX_GRADIENT_NORM = 1.0


class TrainingExample(NamedTuple):
    """One example, whose loss is mean(weight·loss_function(network(volume, condition), target))."""

    volume: Tensor
    condition: float | Tensor
    target: Tensor
    weight: float | Tensor


#: Draws one example: from the validation frames if the flag is true, else from the training frames.
type ExampleSampler = Callable[[np.random.Generator, bool], TrainingExample]
#: Maps a prediction and its target to an elementwise loss.
type LossFunction = Callable[[Tensor, Tensor], Tensor]


def compute_squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the elementwise squared error."""
    return (prediction - target).square()


class _SeededDataset(Dataset[TrainingExample]):
    """An unbounded dataset in which each example depends only on `seed` and its index."""

    def __init__(self, example_sampler: ExampleSampler, seed: int, held_out: bool) -> None:
        self.example_sampler = example_sampler
        self.seed = seed
        self.held_out = held_out

    def __getitem__(self, index: int) -> TrainingExample:
        return self.example_sampler(np.random.default_rng([self.seed, index]), self.held_out)


class Trainer:
    """Trains `network` in place, and keeps a moving average of its weights in `ema_network`.

    Training is data-parallel if `torch.distributed` is initialised.

    Args:
        micro_batch_size: The number of examples in one forward and backward pass.
        worker_count: The number of processes that prepare examples. With 0, this process does.
    """

    def __init__(
        self,
        network: UNet,
        example_sampler: ExampleSampler,
        loss_function: LossFunction,
        recipe: Recipe,
        device: torch.device,
        micro_batch_size: int,
        worker_count: int = 0,
    ) -> None:
        is_distributed = distributed.is_initialized()
        self.rank = distributed.get_rank() if is_distributed else 0
        self.world_size = distributed.get_world_size() if is_distributed else 1
        if recipe.batch % self.world_size:
            raise InputError(
                f"a batch of {recipe.batch} does not divide among {self.world_size} processes"
            )
        self.example_sampler = example_sampler
        self.loss_function = loss_function
        self.recipe = recipe
        self.device = device
        self.micro_batch_size = micro_batch_size
        self.worker_count = worker_count
        self.step = 0  # the number of completed steps
        self.network = network.to(device)
        self.ema_network = deepcopy(self.network).requires_grad_(False)
        self._ddp_network = DistributedDataParallel(self.network) if is_distributed else None
        self._optimiser = torch.optim.AdamW(
            self.network.parameters(),
            betas=recipe.betas,
            weight_decay=recipe.weight_decay,
            fused=True,
        )

    def run_steps(self) -> Iterator[float]:
        """Take the remaining steps, and yield each one's loss."""
        recipe = self.recipe
        first_index = self.step * recipe.batch + self.rank
        loader = DataLoader(
            _SeededDataset(self.example_sampler, recipe.seed, held_out=False),
            batch_size=recipe.batch // self.world_size,
            sampler=range(first_index, recipe.steps * recipe.batch, self.world_size),
            num_workers=self.worker_count,
            generator=torch.Generator(),
        )
        for batch in loader:
            loss = self._accumulate_gradients(batch)
            norm = torch.nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM)
            if not norm.isfinite():
                raise InputError(f"training diverged at step {self.step}: lower the learning rate")
            self._optimiser.param_groups[0]["lr"] = compute_learning_rate(recipe, self.step)
            self._optimiser.step()
            self._optimiser.zero_grad()
            self.step += 1
            self._update_ema()
            yield loss

    @torch.no_grad()
    def compute_validation_loss(self) -> float:
        """Return the loss of `ema_network` on a fixed set of validation examples."""
        dataset = _SeededDataset(self.example_sampler, seed=0, held_out=True)
        losses = [
            self._compute_loss(self.ema_network, default_collate([dataset[index]]))
            for index in range(self.rank, _VALIDATION_EXAMPLE_COUNT, self.world_size)
        ]
        loss_sum = sum(losses, torch.zeros((), device=self.device))
        return self._sum_over_processes(loss_sum) / _VALIDATION_EXAMPLE_COUNT

    def get_state(self) -> dict[str, Tensor]:
        """Return the weights, their average and the optimiser's state, keyed as "part/name"."""
        tensors = {
            f"average/{name}": weight for name, weight in self.ema_network.state_dict().items()
        }
        for name, weight in self.network.named_parameters():
            tensors[f"network/{name}"] = weight.detach()
            for key, value in self._optimiser.state[weight].items():
                tensors[f"{key}/{name}"] = value
        return tensors

    def restore_state(self, tensors: dict[str, Tensor], step: int) -> None:
        """Load `tensors` from `get_state`, saved after `step` steps."""
        names = [name for name, _ in self.network.named_parameters()]
        for part, network in (("network", self.network), ("average", self.ema_network)):
            network.load_state_dict({name: tensors[f"{part}/{name}"] for name in names})
        moments = {
            index: {
                key: tensors[f"{key}/{name}"].clone() for key in ("step", "exp_avg", "exp_avg_sq")
            }
            for index, name in enumerate(names)
        }
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})
        self.step = step

    def _update_ema(self) -> None:
        # A low decay in the first steps discards the untrained weights.
        decay = min(self.recipe.ema, self.step / (self.step + 9))
        update_average = get_ema_multi_avg_fn(decay)
        update_average(list(self.ema_network.parameters()), list(self.network.parameters()), None)

    def _accumulate_gradients(self, batch: TrainingExample) -> float:
        """Back-propagate `batch` in micro-batches, and return the mean loss over all processes."""
        network = self._ddp_network or self.network
        example_count = len(batch.volume)
        total_loss = torch.zeros((), device=self.device)
        for start in range(0, example_count, self.micro_batch_size):
            stop = start + self.micro_batch_size
            micro_batch = TrainingExample(*(field[start:stop] for field in batch))  # type: ignore[index]
            is_last = stop >= example_count
            with (
                self._ddp_network.no_sync() if self._ddp_network and not is_last else nullcontext()
            ):
                loss = self._compute_loss(network, micro_batch)
                loss = loss * len(micro_batch.volume) / example_count
                loss.backward()
            total_loss += loss.detach()
        return self._sum_over_processes(total_loss) / self.world_size

    def _compute_loss(self, network: torch.nn.Module, batch: TrainingExample) -> Tensor:
        volume, condition, target, weight = (
            torch.as_tensor(field).to(self.device).float() for field in batch
        )
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.recipe.bf16):
            prediction = network(volume, condition)
        weight = weight.view(*weight.shape, *[1] * (target.ndim - weight.ndim))
        return (weight * self.loss_function(prediction.float(), target)).mean()

    def _sum_over_processes(self, value: Tensor) -> float:
        if self._ddp_network:
            distributed.all_reduce(value)
        return float(value)


def compute_learning_rate(recipe: Recipe, step: int) -> float:
    """Return the rate at `step`: a linear warm-up times a cosine decay to 1% of the peak."""
    cosine = (1 + math.cos(math.pi * step / recipe.steps)) / 2
    warmup = min((step + 1) / (recipe.warmup_steps + 1), 1)
    return recipe.learning_rate * warmup * (0.01 + 0.99 * cosine)
