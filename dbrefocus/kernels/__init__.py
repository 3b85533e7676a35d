"""The compute kernels, and the selection of a device's back end."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cache
from importlib import import_module
from typing import Any, Self

import torch
from torch import Tensor

from dbrefocus.errors import InputError
from dbrefocus.kernels import cholesky
from dbrefocus.kernels.slab import Slab
from dbrefocus.kernels.table import TravelTable


@dataclass(frozen=True)
class Kernels:
    """One back end's kernels on one device.

    `reference.py` specifies each kernel's operands and result. Kernels take positional arguments.
    """

    name: str
    device: torch.device
    matmul: Callable[[Tensor, Tensor], Tensor]
    guidance: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    pseudoinverse: Callable[[Tensor, Tensor], Tensor]
    smooth: Callable[[Tensor, float], Tensor]
    descend: Callable[[Tensor, Tensor, Tensor, Tensor, float, bool], None]
    spectrum: Callable[[Tensor, int, Tensor | None], Tensor]
    signal: Callable[[Tensor, int, Tensor | None, int, bool], Tensor]
    echo: Callable[[Slab, Tensor | None, Tensor], Tensor]
    echo_adjoint: Callable[[Slab, Tensor | None, Tensor, Tensor], Tensor]
    scatter: Callable[[TravelTable, Tensor, Tensor], Tensor]
    delay_and_sum: Callable[[TravelTable, Tensor], Tensor]
    sum_by_element: Callable[[TravelTable, Tensor], Tensor]

    @classmethod
    def on(cls, device: str | torch.device = "cpu") -> "Kernels":
        """Return the built-in kernels for `device`: `cpu`, `cuda` or `cuda:N`."""
        return select_kernels(device)

    def replacing(self, label: str, /, **kernels: Callable[..., Any]) -> Self:
        """Return a copy with custom kernels.

        Args:
            label: Appended to the back end's name, which results report.
            kernels: The replacement functions, keyed by kernel name.
        """
        for name, kernel in kernels.items():
            if name not in KERNEL_NAMES or not callable(kernel):
                raise InputError(
                    f"'{name}' is no kernel: expected a function for one of "
                    f"{', '.join(KERNEL_NAMES)}, got {name} of type {type(kernel).__name__}"
                )
        return replace(self, name=f"{self.name}+{label}", **kernels)  # type: ignore[arg-type]

    @classmethod
    def from_providers(cls, name: str, device: torch.device, *providers: object) -> Self:
        """Build a back end, taking each kernel from the first of `providers` that defines it."""
        kernels = [_find_kernel(kernel_name, providers) for kernel_name in KERNEL_NAMES]
        return cls(name, device, *kernels)


#: Every field of `Kernels` after `name` and `device`.
KERNEL_NAMES = tuple(field.name for field in fields(Kernels)[2:])


def select_kernels(device: str | torch.device | Kernels = "cpu") -> Kernels:
    """Return the built-in kernels for `cpu`, `cuda` or `cuda:N`, or `device` if it is a `Kernels`.

    An unavailable device raises `InputError`: there is no fallback to another device.
    """
    if isinstance(device, Kernels):
        return device
    device_type, _, device_index = str(device).partition(":")
    has_valid_index = device_index.isdecimal() or str(device) == device_type
    if device_type not in ("cpu", "cuda") or not has_valid_index:
        raise InputError(f"unknown device '{device}': use cpu, cuda or cuda:N")
    if device_type == "cpu":
        return _cpu()
    device_count = torch.cuda.device_count()
    if int(device_index or 0) >= device_count:
        raise InputError(
            f"device '{device}' is not available: torch sees {device_count} CUDA devices"
        )
    return _gpu(int(device_index or torch.cuda.current_device()))


def _find_kernel(name: str, providers: tuple[object, ...]) -> Any:
    return next(getattr(provider, name) for provider in providers if hasattr(provider, name))


@cache
def _cpu() -> Kernels:
    """Import and return the Numba back end."""
    names = "algebra", "smooth", "descent", "transforms", "slabs", "scattering", "elements"
    modules = [import_module(f"dbrefocus.kernels.cpu.{name}") for name in names]
    return Kernels.from_providers("cpu", torch.device("cpu"), *modules, cholesky)


@cache
def _gpu(device_index: int) -> Kernels:
    """Import and return the Triton and CuPy back end for one CUDA device."""
    try:
        triton_algebra = import_module("dbrefocus.kernels.triton.algebra")
        cupy_launch = import_module("dbrefocus.kernels.cuda.cupy_launch")
        cuda_kernels = cupy_launch.create_cuda_kernels(device_index)
    except ModuleNotFoundError as error:
        raise InputError(f"CUDA needs '{error.name}': install dbrefocus's 'cuda' extra") from error
    device = torch.device("cuda", device_index)
    providers = *cuda_kernels.kernel_providers, triton_algebra
    return Kernels.from_providers("triton+cupy", device, *providers)
