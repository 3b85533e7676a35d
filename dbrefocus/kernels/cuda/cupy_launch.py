"""Launching the CUDA kernels through CuPy, on torch's memory and stream."""

from functools import cache
from typing import Any

import cupy
import numpy as np
import torch
from torch import Tensor

from dbrefocus.kernels.cuda.launches import CUDA_SOURCE, CudaKernels
from dbrefocus.kernels.triton.algebra import guidance


def create_cuda_kernels(device_index: int) -> CudaKernels:
    """Return the CUDA kernels for one device. CuPy compiles them at the first launch."""
    device = cupy.cuda.Device(device_index)
    max_shared_memory_bytes = device.attributes["MaxSharedMemoryPerBlockOptin"]
    module = cupy.RawModule(code=CUDA_SOURCE, options=("--std=c++17",))

    @cache
    def get_kernel(name: str) -> Any:
        function = module.get_function(name)
        function.max_dynamic_shared_size_bytes = max_shared_memory_bytes
        return function

    def launch_kernel(
        name: str,
        grid: tuple[int, ...],
        n_threads: int,
        shared_bytes: int,
        operands: tuple[Tensor | float, ...],
    ) -> None:
        stream = cupy.cuda.Stream.from_external(torch.cuda.current_stream(device_index))
        with cupy.cuda.Device(device_index), stream:
            arguments = tuple(map(_to_kernel_argument, operands))
            get_kernel(name)(grid, (n_threads,), arguments, shared_mem=shared_bytes)

    return CudaKernels(launch_kernel, max_shared_memory_bytes, fallback_guidance=guidance)


def _to_kernel_argument(operand: Tensor | float) -> np.generic:
    """Return a tensor's device pointer, or a scalar as float32 or int32."""
    if isinstance(operand, Tensor):
        return np.uintp(operand.data_ptr())
    return np.float32(operand) if isinstance(operand, float) else np.int32(operand)
