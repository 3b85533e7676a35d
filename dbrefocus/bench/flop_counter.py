"""Counting the floating-point operations and memory traffic of torch operations and kernels."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from dbrefocus.kernels import Kernels
from dbrefocus.kernels.slab import Slab
from dbrefocus.kernels.table import TravelTable

#: A complex weight and two real interpolation taps, for one image, element pair and pixel.
_FLOPS_PER_PATH = 14


def _count_table_flops(table: TravelTable, values: Tensor, *_: Tensor) -> float:
    return _FLOPS_PER_PATH * len(values) * table.n_traces * table.delay.shape[2]


def _count_fft_flops(values: Tensor, length: int, is_complex: bool) -> float:
    """Count one FFT of `length` points for each trace along dimension 2 of `values`."""
    return (5 if is_complex else 2.5) * values[:, :, 0].numel() * length * math.log2(length)


def _count_echo_flops(slab: Slab, weights: Tensor | None, values: Tensor, *_: Tensor) -> float:
    """Count scattering, FFTs, transmit encoding and interpolation, for the elements in use."""
    skeleton_counts = slab.n_skeleton_elements.double().repeat(len(slab.pixel_indices))
    active_counts = slab.active_element_range.diff()[:, 0].double()

    pair_counts = skeleton_counts * (skeleton_counts + 1) / 2
    fft_flops = 5 * slab.trace_length * math.log2(slab.trace_length)
    flops_per_pair = _FLOPS_PER_PATH * slab.pixel_indices.shape[2] + fft_flops

    column_counts = skeleton_counts + active_counts / 2 if weights is None else weights.shape[2]
    interpolation_flops = active_counts * (4 * skeleton_counts + 8)
    encoding_flops = (weights is not None) * 8 * skeleton_counts**2
    flops_per_bin = column_counts * (interpolation_flops + encoding_flops)

    flops_per_patch = pair_counts * flops_per_pair + slab.n_bins * flops_per_bin
    return len(values) * float(flops_per_patch.sum())


def _count_pseudoinverse_flops(matrices: Tensor, _: Tensor) -> float:
    short_side, long_side = sorted(matrices.shape[1:])
    return 8 * len(matrices) * short_side**2 * (1.5 * long_side + short_side / 6)


#: For each kernel, a function from its operands to its number of floating-point operations.
KERNEL_FLOPS: dict[str, Callable[..., float]] = {
    "matmul": lambda a, b: 8 * a.shape[1] * b.numel(),
    "guidance": lambda h, x, y: 16 * h.shape[1] * x.numel(),
    "pseudoinverse": _count_pseudoinverse_flops,
    "spectrum": lambda signal, length, _: _count_fft_flops(signal, length, signal.is_complex()),
    "signal": lambda spectrum, length, _bins, _n_samples, is_complex: _count_fft_flops(
        spectrum.transpose(1, 2), length, is_complex
    ),
    "descend": lambda basis, echoes, *_: 7 * basis.numel() + 8 * echoes.numel(),
    "echo": _count_echo_flops,
    "echo_adjoint": _count_echo_flops,
    "scatter": _count_table_flops,
    "delay_and_sum": _count_table_flops,
    "sum_by_element": _count_table_flops,
}


class FlopCounter(TorchDispatchMode):
    """A context manager that adds each torch operation to `flop_count` and `byte_count`.

    `byte_count` ignores caches: it assumes one read of each operand and one write of each result.
    Kernels are counted only if they come from `instrument_kernels`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.flop_count = 0.0
        self.byte_count = 0.0
        self._is_in_kernel = False

    def instrument_kernels(self, kernels: Kernels) -> Kernels:
        """Return a copy of `kernels` whose calls are counted by the formulas in `KERNEL_FLOPS`."""

        def wrap_kernel(name: str) -> Any:
            def call_and_count(*operands: Any) -> Any:
                self._is_in_kernel = True
                result = getattr(kernels, name)(*operands)
                self._is_in_kernel = False
                self.flop_count += KERNEL_FLOPS[name](*operands)
                self.byte_count += count_operand_bytes(operands, result)
                return result

            return call_and_count

        return replace(kernels, **{name: wrap_kernel(name) for name in KERNEL_FLOPS})

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if self._is_in_kernel or func.is_view or "empty" in name or name == "_unsafe_view":
            return result
        self.flop_count += _count_torch_flops(func, args, kwargs, result)
        self.byte_count += count_operand_bytes(args, result)
        return result


def _count_torch_flops(operator: Any, args: Any, kwargs: Any, result: Any) -> float:
    """Count an operator in torch's registry, an FFT or a pointwise operator. Others count as 0."""
    tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
    is_complex = any(tensor.is_complex() for tensor in tensors)
    name = operator.overloadpacket.__name__
    if formula := flop_registry.get(operator.overloadpacket):
        return formula(*args, **kwargs, out_val=result) * (4 if is_complex else 1)
    if name.startswith("_fft"):
        larger_tensor = max(args[0], result, key=Tensor.numel)
        length = math.prod(larger_tensor.shape[dim] for dim in args[1])
        return (5 if name == "_fft_c2c" else 2.5) * larger_tensor.numel() * math.log2(length)
    if torch.Tag.pointwise in operator.tags and tensors:
        return tensors[-1].numel() * (2 if is_complex else 1)
    return 0


def count_operand_bytes(*operands: Any) -> int:
    """Return the size of the distinct tensors in `operands`, including tables' and slabs'."""
    leaves = tree_leaves(operands)
    leaves += [leaf.travel_table for leaf in leaves if isinstance(leaf, Slab)]
    table_fields = [vars(leaf) for leaf in leaves if isinstance(leaf, TravelTable | Slab)]
    all_leaves = tree_leaves([leaves, table_fields])
    tensors_by_id = {id(leaf): leaf for leaf in all_leaves if isinstance(leaf, Tensor)}
    return sum(tensor.nbytes for tensor in tensors_by_id.values())
