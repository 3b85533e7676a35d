"""Linear operators for custom methods: validated, batched and differentiable."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.runtime.torch_modes import use_default_torch_modes
from dbrefocus.engine.tensors.arrays import as_tensor
from dbrefocus.errors import InputError


@dataclass(frozen=True)
class TensorSpace:
    """The shape and data type of an operator's domain or range."""

    name: str  # for error messages; it lists the axes
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def from_acquisition(cls, acquisition: Acquisition) -> "TensorSpace":
        """Return the space of the frames of `acquisition`."""
        name = "a frame (transmit, sample, receiver)"
        return cls(name, acquisition.frame_shape, acquisition.dtype)

    @classmethod
    def from_multistatic(cls, multistatic: Acquisition) -> "TensorSpace":
        """Return the space of the data of a `multistatic` acquisition."""
        name = "multistatic data (element, sample, receiver)"
        return cls(name, multistatic.frame_shape, multistatic.dtype)


@dataclass(frozen=True)
class LinearOperator:
    """A linear map, called on one value of its `domain` or on a batch with any leading axes.

    `adjoint` is exact under the inner product Re⟨a, b⟩, which is the one that autograd uses.
    """

    domain: TensorSpace
    range: TensorSpace
    device: torch.device
    _forward: Callable[[Tensor], Tensor]  # both functions take exactly one batch axis
    _adjoint: Callable[[Tensor], Tensor]

    @property
    def adjoint(self) -> "LinearOperator":
        """The adjoint operator, from `range` to `domain`."""
        return LinearOperator(self.range, self.domain, self.device, self._adjoint, self._forward)

    @use_default_torch_modes()
    def __call__(self, values: Tensor | ArrayLike) -> Tensor:
        """Return the operator applied to `values` (..., *domain.shape), on `device`."""
        inputs = as_tensor(values)
        space = self.domain
        if inputs.shape[-len(space.shape) :] != space.shape:
            raise InputError(f"{space.name} must end in {space.shape}, not {tuple(inputs.shape)}")
        if inputs.is_complex() and not space.dtype.is_complex:
            raise InputError(f"{space.name} must be real, as the acquisition is RF")
        if not inputs.numel():
            raise InputError(f"the batch is empty: values has shape {tuple(inputs.shape)}")
        batch = inputs.to(self.device, space.dtype).reshape(-1, *space.shape)
        outputs = _LinearOperatorFunction.apply(batch, self)
        return outputs.reshape(*inputs.shape[: -len(space.shape)], *self.range.shape)


class _LinearOperatorFunction(torch.autograd.Function):
    """Applies a `LinearOperator` under autograd, with its adjoint as the backward pass."""

    @staticmethod
    def forward(context: Any, batch: Tensor, operator: LinearOperator) -> Tensor:
        context.operator = operator
        outputs = operator._forward(batch.detach().resolve_conj().resolve_neg().contiguous())
        return outputs.detach()  # autograd forbids changing a view in place, and this may be one

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return context.operator.adjoint(cotangent), None
