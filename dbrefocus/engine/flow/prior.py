"""The flow prior. The state is x = (1 − t)·clean + t·noise, and its velocity is noise − clean."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from dbrefocus.engine.flow.covariance import (
    Covariance,
    StructuredCovariance,
    WhiteCovariance,
    compute_conditional_variance,
)
from dbrefocus.engine.flow.domain import Domain
from dbrefocus.engine.flow.layouts import BeamLayout, PairLayout, count_channels
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import smooth_axis
from dbrefocus.kernels import Kernels
from dbrefocus.network.backends import NetworkFunction
from dbrefocus.network.checkpoint import load_network
from dbrefocus.network.unet import UNet

CHECKPOINT_PURPOSE = "a flow prior"
#: Logit-normal training puts 0.3% of its times outside this range, so the network is unreliable
#: there.
_TRAINED_TIME_RANGE = 0.05, 0.95


@dataclass(frozen=True)
class NetworkScales[Real: (float, Tensor)]:
    """The network's preconditioning: velocity = skip·x − output·network(input·x).

    The first term is exact for a white prior of `floor_variance`. The network therefore learns
    only the structure above that floor, and its layout can omit directions that have none.
    """

    input: Real
    skip: Real
    output: Real

    @classmethod
    def from_time(cls, t: Real, domain: Domain) -> Self:
        """Return the scales at flow time `t`."""
        signal_weight = 1 - t
        floor_variance = domain.normalisation.floor_variance
        state_variance = signal_weight**2 * floor_variance + t**2
        # Beam space concentrates the echo in fewer coefficients.
        coefficient_variance = 3 if domain.beam_offsets else 1
        return cls(
            input=(coefficient_variance * signal_weight**2 + t**2) ** -0.5,
            skip=(t - signal_weight * floor_variance) / state_variance,
            output=state_variance**-0.5,
        )


@dataclass(frozen=True)
class FlowPrior:
    """A trained network as a denoiser of states (sample, time, element, receiver)."""

    network: NetworkFunction
    domain: Domain
    layout: PairLayout | BeamLayout
    kernels: Kernels

    def __call__(self, x: Tensor, t: Tensor | float) -> Tensor:
        """Return the expected clean data, x − t·velocity.

        Outside the trained time range, the prediction at the nearest trained time is extrapolated
        to leading order. At high noise, the estimate is proportional to signal over noise. At low
        noise, the correction to x / (1 − t) is proportional to the noise variance.
        """
        layout = self.layout
        t = torch.as_tensor(t, dtype=torch.float64, device=x.device)
        clamped_t = t.clamp(*_TRAINED_TIME_RANGE)
        is_high_noise = t > clamped_t
        # Noise over signal at `t`, relative to that at `clamped_t`.
        noise_ratio = t * (1 - clamped_t) / (clamped_t * (1 - t))
        input_gain = torch.where(is_high_noise, clamped_t / t, (1 - clamped_t) / (1 - t))
        output_gain = torch.where(is_high_noise, 1 / noise_ratio, noise_ratio**2)
        bypass_gain = torch.where(t < clamped_t, (1 - output_gain) / (1 - t), 0)

        scales = NetworkScales.from_time(clamped_t, self.domain)
        coefficients = layout.to_coefficients(x)
        volume = layout.append_position_channels(coefficients * (input_gain * scales.input))
        prediction = self.network(volume, clamped_t.to(volume).expand(len(x)))
        skip_gain = bypass_gain + input_gain * output_gain * (1 - clamped_t * scales.skip)
        correction = prediction * (output_gain * clamped_t * scales.output)
        if isinstance(layout, BeamLayout):
            correction = _limit_correction(correction, coefficients, skip_gain, t)
        return layout.from_coefficients(correction).addcmul(x, skip_gain.to(x))

    def estimate_covariance(self, estimate: Tensor, t: Tensor) -> Covariance:
        """Return the covariance of the clean data about `estimate` at time `t`.

        In beam space, it is that of speckle with the estimate's local power. Otherwise it is white.
        """
        floor_variance = self.domain.normalisation.floor_variance
        white = WhiteCovariance(compute_conditional_variance(floor_variance, t))
        if not isinstance(self.layout, BeamLayout):
            return white
        power = self.layout.to_coefficients(estimate).square().unflatten(1, (-1, 2)).mean(dim=2)
        power = smooth_axis(self.kernels, power, 2.0, dim=3)  # along time
        power = smooth_axis(self.kernels, power, 1.5, dim=4)  # across beams
        excess = compute_conditional_variance(power + 2 * floor_variance, t) - white.variance
        deviation = torch.stack([excess.sqrt()] * 2, dim=2)  # for I and for Q
        return StructuredCovariance(white, self.layout, deviation.flatten(1, 2))


def _limit_correction(
    correction: Tensor, coefficients: Tensor, skip_gain: Tensor, t: Tensor
) -> Tensor:
    """Return `correction`, adjusted so that no voxel of the estimate exceeds x / (1 − t) in power.

    Denoising only shrinks. A network that amplified a bright beam slightly at each of some hundred
    steps would leave the range that it was trained on, and diverge.
    """
    estimate = correction + skip_gain * coefficients
    input_power = coefficients.square().sum(dim=1, keepdim=True)
    estimate_power = estimate.square().sum(dim=1, keepdim=True)
    power_ratio = ((1 - t) ** 2 * estimate_power / (input_power + DIVISION_EPSILON)).clamp(min=1)
    return correction.addcmul(estimate, power_ratio.rsqrt() - 1)


def load_weights(path: Path) -> tuple[UNet, Domain]:
    """Return the frozen network of a flow checkpoint, on the CPU, and its training domain."""

    def parse_domain(header: dict[str, dict[str, int]]) -> Domain:
        domain = Domain.from_header(header)
        expected = count_channels(domain)
        actual = header["architecture"]["inputs"], header["architecture"]["outputs"]
        if actual != expected:
            raise ValueError(f"the layout needs (inputs, outputs) = {expected}, got {actual}")
        return domain

    return load_network(path, CHECKPOINT_PURPOSE, parse_domain)
