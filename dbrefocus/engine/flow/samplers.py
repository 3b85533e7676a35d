"""Posterior samplers, as functions of a prior, a likelihood and a schedule.

A schedule holds the decreasing times t at which the prior is evaluated. A sampler takes the state
x = (1 − t)·clean + t·noise at the first time, and returns posterior samples of the same shape,
(sample, time, element, receiver). A step takes its times as float64 scalars on the device and never
branches on them, so one CUDA graph serves every step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from dbrefocus.engine.flow.covariance import Covariance, NoiseSource
from dbrefocus.engine.flow.likelihood import Likelihood
from dbrefocus.engine.runtime.progress import ProgressCallback, ignore_progress

#: Maps a state and its time to the expected clean data.
type Prior = Callable[[Tensor, Tensor], Tensor]
#: Maps that expectation and the time to the covariance of the clean data about it.
type CovarianceFunction = Callable[[Tensor, Tensor], Covariance]
#: Maps a state, its time and the next time to the next state.
type SamplerStep = Callable[[Tensor, Tensor, Tensor], Tensor]
type Schedule = Tensor | Sequence[float]

DEFAULT_ZETA = 0.35
FLOWER_START_TIME = 0.8
_FLOWER_END_TIME = 0.1
_DPS_EPSILON = 1e-8


def dps(
    prior: Prior, likelihood: Likelihood, schedule: Schedule, x: Tensor, zeta: float = DEFAULT_ZETA
) -> Tensor:
    """Return samples by diffusion posterior sampling, with guidance weight `zeta`.

    This is Algorithm 1 of Penninga and van Sloun: x ← x + ζ·JᴴAᴴr / √(‖r‖² + ε) + v·Δt.
    """
    return run_schedule(partial(take_dps_step, prior, likelihood, zeta), schedule, x)


def take_dps_step(
    prior: Prior, likelihood: Likelihood, zeta: float, x: Tensor, t: Tensor, next_time: Tensor
) -> Tensor:
    """Return the state at `next_time` after one step of `dps` from `x` at time `t`."""
    with torch.enable_grad():
        leaf = x.detach().requires_grad_()
        clean = prior(leaf, t)
    guidance, residual_norm = likelihood.compute_guidance(clean.detach())
    (gradient,) = torch.autograd.grad(clean, leaf, guidance)
    x = mix_with_noise(x, clean.detach(), (t - next_time) / t)  # v = (x − clean) / t
    step_size = zeta * (residual_norm**2 + _DPS_EPSILON).rsqrt()
    return x.addcmul_(gradient, step_size[:, None, None, None].to(x.dtype))


def flower(
    prior: Prior,
    covariance: CovarianceFunction,
    likelihood: Likelihood,
    schedule: Schedule,
    x: Tensor,
    noise: NoiseSource,
) -> Tensor:
    """Return samples by repeated denoising, Gaussian posterior sampling and renoising.

    With a white Gaussian, this is the covariance variant of Flower (Pourya, El Rawas and Unser,
    arXiv:2509.26287). The last step omits the Gaussian's own sample, which would only add noise.
    """
    return run_schedule(
        partial(take_flower_step, prior, covariance, likelihood, noise), schedule, x
    )


def take_flower_step(
    prior: Prior,
    covariance: CovarianceFunction,
    likelihood: Likelihood,
    noise: NoiseSource,
    x: Tensor,
    t: Tensor,
    next_time: Tensor,
) -> Tensor:
    """Return the state at `next_time` after one step of `flower` from `x` at time `t`."""
    estimate = prior(x, t)
    return draw_posterior_state(likelihood, estimate, covariance(estimate, t), next_time, noise)


def run_schedule(
    step: SamplerStep, schedule: Schedule, x: Tensor, progress: ProgressCallback = ignore_progress
) -> Tensor:
    """Apply `step` to `x` at each time of `schedule`, and return the state at time 0."""
    times = torch.as_tensor(schedule, dtype=torch.float64, device=x.device)
    for index, (t, next_time) in enumerate(pairwise(torch.nn.functional.pad(times, (0, 1)))):
        progress(index / len(times))
        x = step(x, t, next_time)
    return x


def draw_posterior_state(
    likelihood: Likelihood, estimate: Tensor, covariance: Covariance, t: Tensor, noise: NoiseSource
) -> Tensor:
    """Return a state at time `t`, sampled from the posterior of N(`estimate`, `covariance`)."""
    x = covariance.compute_posterior_mean(
        covariance.draw_sample(estimate, noise, t > 0), likelihood, noise(likelihood.y.shape)
    )
    return mix_with_noise(x, noise(x.shape[1:]), t)


def mix_with_noise(clean: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    """Return (1 − t)·clean + t·noise."""
    return clean.lerp(noise, t.to(clean))


def build_dps_schedule(steps: int, start_time: Tensor | float = 1.0) -> Tensor:
    """Return `steps` equally spaced times from `start_time` toward 0. Time 1 is pure noise."""
    return start_time * (1 - _compute_step_fractions(steps, start_time))


def build_flower_schedule(steps: int, start_time: Tensor | float = FLOWER_START_TIME) -> Tensor:
    """Return the midpoints of `steps` equal intervals from `start_time` to `_FLOWER_END_TIME`."""
    midpoints = _compute_step_fractions(steps, start_time) + 0.5 / steps
    return start_time + (_FLOWER_END_TIME - start_time) * midpoints


def _compute_step_fractions(step_count: int, start_time: Tensor | float) -> Tensor:
    """Return index / `step_count` for each step, on the device of `start_time`."""
    device = torch.as_tensor(start_time).device
    return torch.arange(step_count, dtype=torch.float64, device=device) / step_count
