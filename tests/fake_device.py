"""A fake accelerator on the CPU. Like a GPU, it raises if its tensors are mixed with the host's.

A tensor is on the fake device if its storage carries a marker attribute, so views inherit it.
"""

from dataclasses import is_dataclass, replace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dbrefocus.kernels import KERNEL_NAMES, select_kernels

DEVICE = torch.device("cpu", 1)
_CROSS_DEVICE_FUNCTIONS = Tensor.copy_, Tensor.__setitem__, Tensor.expand_as, Tensor.view_as
_HOST_ONLY_FUNCTIONS = Tensor.numpy, Tensor.__array__


def _collect_leaves(values, leaf_type):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, leaf_type)]


def _is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "is_on_fake_device", False)


def _mark_on_device(values):
    """Mark every tensor in `values` as on the fake device, and return `values`."""
    for tensor in _collect_leaves(values, Tensor):
        tensor.untyped_storage().is_on_fake_device = True
    return values


def _unpack_dataclass(value):
    """Return a dataclass as nested lists of its fields, and any other value unchanged."""
    if is_dataclass(value):
        return [_unpack_dataclass(field) for field in vars(value).values()]
    return value


def _is_constructor(func):
    """Return whether `func` is a `Tensor.new_…` method, which accepts data from any device."""
    return getattr(func, "__name__", "").startswith("new_")


def _check_placement(func, args, tensors):
    """Raise as a GPU would for a call whose `tensors` include one on the fake device."""
    if func in _HOST_ONLY_FUNCTIONS:
        raise TypeError(f"{func} cannot convert a tensor on {DEVICE} to NumPy")
    # A device tensor accepts indices and zero-dimensional tensors from the host.
    is_indexing = func is Tensor.__getitem__ and _is_on_device(args[0])
    has_host_tensor = any(tensor.ndim and not _is_on_device(tensor) for tensor in tensors)
    accepts_host_tensors = is_indexing or _is_constructor(func) or func in _CROSS_DEVICE_FUNCTIONS
    if has_host_tensor and not accepts_host_tensors:
        raise RuntimeError(f"{func} received tensors on both {DEVICE} and the host")
    if func is Tensor.__setitem__ and not _is_on_device(args[0]):
        raise RuntimeError(f"cannot index or assign a host tensor with a tensor on {DEVICE}")


def _transfer_tensor(func, args, kwargs, tensors, devices):
    """Run `Tensor.to` or `Tensor.cpu`, and copy the result if it changes device."""
    targets_device = DEVICE in devices or (
        not devices and func is Tensor.to and _is_on_device(tensors[-1])
    )
    result = func(*args, **kwargs)
    if targets_device != _is_on_device(args[0]):
        result = result.clone()
    return _mark_on_device(result) if targets_device else result


class FakeDeviceMode(TorchFunctionMode):
    """Tracks which tensors are on `DEVICE`, and checks the placement of each call's arguments."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = _collect_leaves((args, kwargs), Tensor)
        devices = _collect_leaves((args, kwargs), torch.device)
        has_device_tensor = any(_is_on_device(tensor) for tensor in tensors)
        if func == Tensor.device.__get__:
            return DEVICE if has_device_tensor else func(*args)
        if func in (Tensor.to, Tensor.cpu):
            return _transfer_tensor(func, args, kwargs, tensors, devices)
        if has_device_tensor:
            _check_placement(func, args, tensors)

        result = func(*args, **kwargs)
        if devices:
            is_result_on_device = DEVICE in devices
        else:
            is_result_on_device = has_device_tensor and func is not Tensor.copy_
        if not is_result_on_device or func is torch.autograd.backward or func is Tensor.backward:
            return result
        if _is_constructor(func) or devices:  # the result may share the memory of a NumPy array
            result = result.detach().clone().requires_grad_(result.requires_grad)
        return _mark_on_device(result)


def _add_placement_check(kernel):
    """Return `kernel` wrapped to reject host tensors, and to mark its results as on the device."""

    def call_kernel(*args, **kwargs):
        fields = [_unpack_dataclass(argument) for argument in args]
        with torch._C.DisableTorchFunction():
            is_backward_pass = torch._C._current_graph_task_id() >= 0
            tensors = _collect_leaves((args, fields), Tensor)
            if not is_backward_pass and not all(map(_is_on_device, tensors)):
                raise RuntimeError(f"kernel {kernel.__name__} received a tensor on the host")
            return _mark_on_device(kernel(*args, **kwargs))

    return call_kernel


def build_fake_device_kernels():
    """Return the CPU kernels as those of `DEVICE`. Use them inside `FakeDeviceMode`."""
    cpu_kernels = select_kernels("cpu")
    kernels = {name: _add_placement_check(getattr(cpu_kernels, name)) for name in KERNEL_NAMES}
    return replace(cpu_kernels, device=DEVICE, **kernels)
