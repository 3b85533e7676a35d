"""The preconditioned iteration that the fit, the posterior samples and the searches all use."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dbrefocus.engine.operators.interface import FrameOperator
from dbrefocus.engine.runtime.stages import time_stage
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.forward.weighting import Weighting
from dbrefocus.engine.wave.solver import variance_map
from dbrefocus.engine.wave.solver.descent import SubspaceDescent
from dbrefocus.engine.wave.solver.preconditioner import Preconditioner

#: Maps a search direction (batch, row, column) to the one that the step uses.
type DirectionTransform = Callable[[Tensor], Tensor]


class Solver:
    """Fits images to a batch of frames, under a W and a Σ that may change between steps.

    Nothing here reads a value on the host.

    Args:
        frames: (batch, transmit, sample, receiver).
        free_pixel_mask: (row, column): the pixels to solve for. The default is the field of view.
        has_shared_coefficients: As for `SubspaceDescent`.
    """

    _variance: Tensor

    def __init__(
        self,
        forward_model: ForwardModel,
        frames: Tensor,
        weighting: Weighting,
        free_pixel_mask: Tensor | None = None,
        has_shared_coefficients: bool = False,
    ) -> None:
        self._forward_model = forward_model
        self._kernels = forward_model.encoding.kernels
        self.weighting = weighting
        self.frame_operator: FrameOperator = forward_model.operator
        if free_pixel_mask is None:
            free_pixel_mask = forward_model.grid.field_of_view_mask
        self._free_pixel_mask = free_pixel_mask
        self._descent = SubspaceDescent(
            self._kernels,
            frames,
            image_shape=forward_model.grid.shape,
            frame_weight=1 / forward_model.encoding.fourier.bins_per_frequency,
            apply_weighting=weighting,
            has_shared_coefficients=has_shared_coefficients,
        )
        #: (row, column): the diagonal of (HG)ᴴW(HG).
        self.precision = forward_model.compute_normal_diagonal(weighting)
        self.pixels_per_cell = self.precision.new_ones(())
        self._preconditioner: Preconditioner | None = None

    @property
    def images(self) -> Tensor:
        """ρ, as (batch, row, column)."""
        return self._descent.images

    @property
    def residuals(self) -> Tensor:
        """The frames minus HGρ."""
        return self._descent.residuals

    @property
    def weighted_residuals(self) -> Tensor:
        """W applied to `residuals`."""
        return self._descent.weighted_residuals

    @property
    def variance(self) -> Tensor:
        """Σ, as (row, column). Set it before the first step."""
        return self._variance

    @variance.setter
    def variance(self, variance: Tensor) -> None:
        self._variance = variance
        self._preconditioner = None

    def compute_data_gradient(self) -> Tensor:
        """Return (HG)ᴴW·residuals, the data term's negative gradient, as (batch, row, column)."""
        with time_stage("adjoint"):
            return self.frame_operator.adjoint(self.weighted_residuals)

    def step(self) -> None:
        """Take one step."""
        self.step_batch([self])

    @staticmethod
    def step_batch(
        solvers: Sequence["Solver"],
        gradients: Sequence[Tensor] | None = None,
        transform_direction: DirectionTransform | None = None,
    ) -> None:
        """Take one step of each of `solvers`, which must have the same `frame_operator`.

        Args:
            gradients: Each solver's `compute_data_gradient`, if already computed.
            transform_direction: Applied to each preconditioned direction.
        """
        operator = solvers[0].frame_operator
        with time_stage("adjoint"):
            if not gradients:
                residuals = [solver.weighted_residuals for solver in solvers]
                gradients = operator.adjoint(_concatenate_batches(residuals)).chunk(len(solvers))
        directions = [
            solver._compute_direction(gradient)
            for solver, gradient in zip(solvers, gradients, strict=True)
        ]
        if transform_direction:
            directions = [transform_direction(direction) for direction in directions]
        with time_stage("forward"):
            predictions = operator.forward(_concatenate_batches(directions)).chunk(len(solvers))
        for solver, direction, predicted_data in zip(solvers, directions, predictions, strict=True):
            solver._descent.step(direction, predicted_data, solver.variance)

    def compute_last_step_energy(self) -> Tensor:
        """Return ‖HG·step‖²_W of the last step, averaged over the batch."""
        return self._descent.compute_predicted_energy(last_step_only=True) / len(self.images)

    def update_weighting(self, weights: Tensor, iteration_index: int) -> None:
        """Re-estimate W from the first frame's residual. The arguments are `Weighting` fields."""
        self.weighting = self.weighting.with_residual(self.residuals[0], weights, iteration_index)
        self._descent.set_weighting(self.weighting)
        self.precision = self._forward_model.compute_normal_diagonal(self.weighting)
        self._preconditioner = None

    def refine_variance(self) -> None:
        """Re-estimate `pixels_per_cell` and Σ from the images."""
        powers = compute_power(self.images)
        precision = self.precision * self._free_pixel_mask
        # The pixels of one cell add in phase, so ‖HGρ‖²_W exceeds the sum of the pixels' energies.
        incoherent_energy = (precision * powers).sum() + DIVISION_EPSILON
        coherent_energy = self._descent.compute_predicted_energy()
        self.pixels_per_cell = coherent_energy / incoherent_energy + DIVISION_EPSILON
        self.variance = variance_map.refine_variance(
            self._kernels, self.variance, powers.mean(dim=0), precision, self.pixels_per_cell
        )

    def restart_from_image(
        self, image: Tensor, frame_operator: FrameOperator, keep_momentum: bool = False
    ) -> None:
        """Continue from `image` (row, column) under `frame_operator`. Call `update_weighting` next.

        `keep_momentum` is as for `SubspaceDescent.restart_from_images`.
        """
        self.frame_operator = frame_operator
        images = torch.clone(image[None])
        self._descent.restart_from_images(images, frame_operator.forward(images), keep_momentum)

    def _compute_direction(self, gradient: Tensor) -> Tensor:
        if self._preconditioner is None:
            self._preconditioner = Preconditioner(
                self._kernels, self.variance, self.precision, self._free_pixel_mask
            )
        return self._preconditioner(gradient, self.images)


def _concatenate_batches(batches: list[Tensor]) -> Tensor:
    """Return `batches` concatenated, with no copy if there is only one."""
    return torch.cat(batches) if len(batches) > 1 else batches[0]
