"""A user-supplied velocity network or denoiser as the samplers' prior."""

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.flow.covariance import (
    Covariance,
    WhiteCovariance,
    compute_conditional_variance,
)
from dbrefocus.engine.flow.domain import Domain, Normalisation, Probe
from dbrefocus.engine.flow.options import CustomNetwork
from dbrefocus.errors import InputError


class CustomPrior:
    """Wraps `network`, which predicts the velocity if `is_velocity` and otherwise the clean data.

    It uses the paper's layout and normalisation, with the probe of `acquisition`.
    """

    def __init__(self, network: CustomNetwork, is_velocity: bool, acquisition: Acquisition) -> None:
        self._network = network
        self._is_velocity = is_velocity
        normalisation = Normalisation(levelling_samples=None, clip=torch.inf, floor_variance=1)
        self.domain = Domain(Probe.from_acquisition(acquisition), normalisation, beam_offsets=None)

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        """Return the expected clean data for states `x` at time `t`."""
        t = t.to(torch.float32)
        with torch.set_grad_enabled(x.requires_grad):
            prediction = self._network(x.clone(), t.expand(len(x)))
        name = "velocity" if self._is_velocity else "denoiser"
        if (
            not isinstance(prediction, Tensor)
            or prediction.shape != x.shape
            or not prediction.is_complex()
        ):
            raise InputError(f"the {name} must return a complex tensor of shape {tuple(x.shape)}")
        if x.requires_grad and not prediction.requires_grad:
            raise InputError(f"dps needs a {name} that autograd can pass through: use flower")
        prediction = prediction.to(x) if x.requires_grad else prediction.detach().to(x)
        return x - t * prediction if self._is_velocity else prediction

    def estimate_covariance(self, estimate: Tensor, t: Tensor) -> Covariance:
        """Return the covariance of a unit white prior, given the state at time `t`."""
        return WhiteCovariance(compute_conditional_variance(1.0, t))
