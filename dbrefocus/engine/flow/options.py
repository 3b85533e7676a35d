"""The options of the flow method, and their validation."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from dbrefocus.engine.flow import warm_start
from dbrefocus.errors import InputError
from dbrefocus.network.backends import check_backend_and_precision

SAMPLERS = ("flower", "dps")
MAX_STEPS = 100_000
#: Maps complex states (sample, time, element, receiver) and times (sample,) to a tensor like the
#: states.
type CustomNetwork = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class FlowOptions:
    """Options for `Plan(method="flow")`. An invalid value raises InputError."""

    sampler: str = "flower"  # one of `SAMPLERS`
    steps: int | None = None  # network evaluations for each sample; None is the sampler's default
    warm_start: str | None = None  # "linear", "wave" or "previous"
    zeta: float | None = None  # the weight of the data term in dps
    memory_gib: float = 2.0  # limits the number of samples in a batch, which is at least one
    network: str = "torch"  # the back end that runs the network
    precision: str = "fp32"  # of the network alone
    velocity: CustomNetwork | None = None  # replaces the weights; predicts noise − clean
    denoiser: CustomNetwork | None = None  # replaces the weights; predicts the clean data

    @property
    def has_custom_prior(self) -> bool:
        """Whether `velocity` or `denoiser` replaces the weights."""
        return self.velocity is not None or self.denoiser is not None

    def __post_init__(self) -> None:
        if self.sampler not in SAMPLERS:
            raise InputError(f"unknown sampler '{self.sampler}': use {' or '.join(SAMPLERS)}")
        if self.warm_start not in (None, *warm_start.START_TIMES):
            choices = ", ".join(warm_start.START_TIMES)
            raise InputError(f"unknown warm start '{self.warm_start}': use one of {choices}")
        if self.steps is not None and not 1 <= self.steps <= MAX_STEPS:
            raise InputError(f"steps must be from 1 to {MAX_STEPS}, not {self.steps}")
        if self.zeta is not None and (self.sampler != "dps" or not 0 <= self.zeta <= 1000):
            raise InputError(
                "zeta applies to the dps sampler only, and must be from 0 to 1000: "
                f"got zeta={self.zeta}, sampler='{self.sampler}'"
            )
        if not 0 < self.memory_gib < math.inf:
            raise InputError(f"the memory budget must be positive, not {self.memory_gib:g} GiB")
        check_backend_and_precision(self.network, self.precision)
        self._check_custom_prior()

    def _check_custom_prior(self) -> None:
        functions = [value for value in (self.velocity, self.denoiser) if value is not None]
        if len(functions) > 1 or not all(map(callable, functions)):
            raise InputError(
                "give one function, as velocity or as denoiser: got velocity of type "
                f"{type(self.velocity).__name__}, denoiser of type {type(self.denoiser).__name__}"
            )
        if functions and (self.network, self.precision) != ("torch", "fp32"):
            raise InputError(
                "network and precision apply to weights, not to a network of your own: "
                f"got network='{self.network}', precision='{self.precision}'"
            )
