"""A regularised least-squares solver whose weights may change between steps."""

from collections.abc import Callable

import torch
from torch import Tensor

from dbrefocus.kernels import Kernels

type Operator = Callable[[Tensor], Tensor]

#: Indices along the second axis of the solver's buffers. The `descend` kernel depends on them.
_DIRECTION, _PREVIOUS_STEP, _SOLUTION, _RESIDUAL = range(4)


class SubspaceDescent:
    """Minimises ‖y − Ax‖²_W + Σ|x|²/variance, for a batch of frames y.

    Each step takes the best combination of a new direction, the previous step and x itself. With
    fixed weights and preconditioned gradients as directions, that is conjugate gradients. Unlike
    them it needs no restart when W or the variance is re-estimated, and still applies A once.

    Args:
        frames: y, with the batch on the first axis.
        image_shape: The shape of one x.
        frame_weight: The factor on the data term. It is ½ for real frames, in which each bin
            represents two frequencies.
        apply_weighting: W. It must accept further leading axes.
        has_shared_coefficients: All frames use the same combination in each step, so that one
            linear map takes every y to its x.
    """

    def __init__(
        self,
        kernels: Kernels,
        frames: Tensor,
        image_shape: torch.Size,
        frame_weight: float,
        apply_weighting: Operator,
        has_shared_coefficients: bool = False,
    ) -> None:
        self._kernels = kernels
        self._has_shared_coefficients = has_shared_coefficients
        self._frame_weight = frame_weight
        self._apply_weighting = apply_weighting
        # The direction, the previous step and x.
        self._basis = frames.new_zeros(len(frames), 3, *image_shape, dtype=torch.cfloat)
        # A applied to those three, followed by the residual.
        self._data = frames.new_zeros(len(frames), 4, *frames.shape[1:])
        self._weighted_data = torch.zeros_like(self._data)
        self._data[:, _RESIDUAL] = frames
        self._weighted_data[:, _RESIDUAL] = apply_weighting(frames)

    @property
    def images(self) -> Tensor:
        """x, as a view that each step overwrites."""
        return self._basis[:, _SOLUTION]

    @property
    def residuals(self) -> Tensor:
        """y − Ax, as a view that each step overwrites."""
        return self._data[:, _RESIDUAL]

    @property
    def weighted_residuals(self) -> Tensor:
        """W(y − Ax), as a view that each step overwrites."""
        return self._weighted_data[:, _RESIDUAL]

    def compute_predicted_energy(self, last_step_only: bool = False) -> Tensor:
        """Return ‖Ax‖²_W summed over the batch, or with `last_step_only` ‖A·step‖²_W."""
        index = _PREVIOUS_STEP if last_step_only else _SOLUTION
        data = _flatten_as_real(self._data[:, index : index + 1])
        weighted_data = _flatten_as_real(self._weighted_data[:, index : index + 1])
        return data.flatten() @ weighted_data.flatten() * self._frame_weight

    def restart_from_images(
        self, images: Tensor, predicted_data: Tensor, keep_momentum: bool = False
    ) -> None:
        """Continue from x = `images` under a changed A. Call `set_weighting` next.

        Args:
            predicted_data: The new A applied to `images`.
            keep_momentum: Keep the previous step and its data under the old A, which is accurate
                enough for a small change of A.
        """
        self._data[:, _RESIDUAL] += self._data[:, _SOLUTION] - predicted_data
        for buffer, solution in ((self._basis, images), (self._data, predicted_data)):
            if not keep_momentum:
                buffer[:, _PREVIOUS_STEP].zero_()
            buffer[:, _SOLUTION] = solution

    def set_weighting(self, apply_weighting: Operator) -> None:
        """Replace W, and apply it to the stored data."""
        self._apply_weighting = apply_weighting
        self._weighted_data[:, _PREVIOUS_STEP:] = apply_weighting(self._data[:, _PREVIOUS_STEP:])

    def step(self, direction: Tensor, predicted_data: Tensor, variance: Tensor) -> None:
        """Take one step with the new `direction`, where `predicted_data` is A·direction."""
        self._basis[:, _DIRECTION] = direction
        self._data[:, _DIRECTION] = predicted_data
        self._weighted_data[:, _DIRECTION] = self._apply_weighting(predicted_data)
        self._kernels.descend(
            _flatten_as_real(self._basis),
            _flatten_as_real(self._data),
            _flatten_as_real(self._weighted_data),
            variance.flatten(),
            self._frame_weight,
            self._has_shared_coefficients,
        )


def _flatten_as_real(values: Tensor) -> Tensor:
    """Return a real view of `values` as (batch, vector, component)."""
    return (torch.view_as_real(values) if values.is_complex() else values).flatten(2)
