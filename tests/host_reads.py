"""Recording what a computation would need from the host, were it captured in a CUDA graph."""

from dataclasses import replace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from dbrefocus.kernels import KERNEL_NAMES, select_kernels

_READING_METHODS = {"item", "tolist", "numpy", "cpu"} | {
    f"__{name}__" for name in ("bool", "float", "int", "index", "array")
}
_SYNCHRONISING_OPERATORS = "_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "equal"


class HostReadRecorder:
    """Lists host reads, and every operation with its shapes. It ignores those inside `kernels`."""

    def __init__(self):
        self.is_in_kernel = False
        tuned = select_kernels("cpu")
        wrapped = {name: self._wrap_kernel(getattr(tuned, name)) for name in KERNEL_NAMES}
        self.kernels = replace(tuned, **wrapped)

    def _wrap_kernel(self, kernel):
        def call_kernel(*operands):
            self.is_in_kernel = True
            result = kernel(*operands)
            self.is_in_kernel = False
            return result

        return call_kernel

    def record_call(self, function):
        """Return the host reads and the operations of `function()`."""
        recorder, reads, operations = self, [], []

        class FunctionRecorder(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                if getattr(func, "__name__", "") in _READING_METHODS and not recorder.is_in_kernel:
                    reads.append(func.__name__)
                return func(*args, **kwargs or {})

        class OperatorRecorder(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                name = func.overloadpacket.__name__
                if not recorder.is_in_kernel:
                    indexes_by_mask = name.rstrip("_") in ("index", "index_put") and any(
                        index is not None and index.dtype == torch.bool for index in args[1]
                    )
                    if (
                        name in _SYNCHRONISING_OPERATORS
                        or indexes_by_mask
                        or "linalg_check" in name
                    ):
                        reads.append(name)
                    operations.append((name, [getattr(arg, "shape", None) for arg in args]))
                return func(*args, **kwargs or {})

        with FunctionRecorder(), OperatorRecorder():
            function()
        return reads, operations
