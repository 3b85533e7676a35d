"""Conversion of arbitrary arrays to tensors, and of tensors to real floating-point values."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

#: DLPack's device types for CUDA pinned and managed memory. NumPy imports both; torch neither.
_DLPACK_PINNED = 3
_DLPACK_MANAGED = 13
#: Added to a denominator that may be zero. It is far below the power of any normalised frame.
DIVISION_EPSILON = 1e-30


def as_tensor(array: Any) -> Tensor:
    """Return a view of `array`, or a copy if it is read-only, reversed, swapped or misaligned."""
    if hasattr(array, "__dlpack__") and not isinstance(array, Tensor | np.ndarray):
        if _has_fractional_strides(array):  # DLPack counts strides in items, so export the bytes
            dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
            return _copy_bytes(as_tensor(array[..., None].view(np.uint8)), dtype)
        device_type, device_index = array.__dlpack_device__()
        if device_type not in (_DLPACK_PINNED, _DLPACK_MANAGED):
            return from_dlpack(array)
        array = np.from_dlpack(array)
        if device_type == _DLPACK_MANAGED and torch.cuda.is_available():
            # The producer ordered its writes on the default stream.
            torch.cuda.default_stream(device_index).synchronize()
    if isinstance(array, np.ndarray):
        is_writeable_and_native = array.flags.writeable and array.dtype.isnative
        is_misaligned = _has_fractional_strides(array) or array.ctypes.data % (array.itemsize or 1)
        if not is_writeable_and_native or is_misaligned or min(array.strides, default=0) < 0:
            array = array.astype(array.dtype.newbyteorder("="), "C")
    return torch.as_tensor(array)


def as_aligned_tensor(array: Any) -> Tensor:
    """Return a detached tensor whose address is a multiple of its item size, as kernels assume.

    A tensor or a DLPack array that views a packet's payload can start at any byte.
    """
    values = as_tensor(array).detach()
    if values.data_ptr() % values.itemsize:
        return _copy_bytes(values[..., None].view(torch.uint8), values.dtype)
    return values


def align_pairs(pairs: Tensor) -> Tensor:
    """Return (..., 2) I/Q pairs, copied if their offset or a stride rules out a complex view."""
    strides = pairs.stride()[:-1]
    is_odd = pairs.storage_offset() % 2 or any(stride % 2 for stride in strides)
    if is_odd or pairs.data_ptr() % (2 * pairs.itemsize):
        return pairs.clone(memory_format=torch.contiguous_format)
    return pairs


def _has_fractional_strides(array: Any) -> bool:
    """Return whether a byte stride is not a multiple of the item size, as in packed records."""
    item_bytes = getattr(array, "itemsize", None) or 1
    return any(stride % item_bytes for stride in getattr(array, "strides", None) or ())


def _copy_bytes(item_bytes: Tensor, dtype: torch.dtype) -> Tensor:
    """Return an aligned tensor of `dtype` from uint8 (..., byte of the item)."""
    return item_bytes.clone(memory_format=torch.contiguous_format).view(dtype)[..., 0]


def to_signed_float(values: Tensor) -> Tensor:
    """Return `values` in float32, with the zero level of unsigned ADC counts subtracted.

    The zero level is the median, or the nearest power of two (an ADC's mid-scale) if that is
    within 0.05 standard deviations of the median.
    """
    if values.dtype.is_signed or values.dtype == torch.bool:
        return values.float()
    counts = values.double() if values.itemsize > 2 else values.float()
    subset = counts.flatten()[:: max(counts.numel() // 2**20, 1) | 1]
    median = subset.median()
    mid_scale = median.clamp(min=1).log2().round().exp2()
    zero_level = mid_scale.where((median - mid_scale).abs() < 0.05 * subset.std(), median)
    return (counts - zero_level).float()


def as_real(values: Tensor) -> Tensor:
    """Return a real view with a new last axis: (I, Q) if complex, otherwise of length one."""
    return torch.view_as_real(values) if values.is_complex() else values[..., None]


def compute_mean_magnitude(values: Tensor) -> Tensor:
    """Return the mean absolute component: about the rms, with no square to over- or underflow."""
    return as_real(values).abs().mean()
