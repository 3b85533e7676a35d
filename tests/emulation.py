"""The GPU back end without a GPU: Triton's interpreter, and the CUDA source under g++."""

import ctypes
import subprocess
from pathlib import Path

import torch

from dbrefocus.kernels import Kernels
from dbrefocus.kernels.cuda import launches as cuda

A100_SHARED_BYTES = 163 * 1024


def build_emulated_gpu_kernels(build_directory):
    """Return a `Kernels` that runs the GPU back end's source on CPU tensors."""
    from dbrefocus.kernels.triton import algebra as triton_algebra

    library = compile_cuda_for_cpu(build_directory)

    def launch_kernel(name, grid, n_threads, shared_bytes, operands):
        arguments = [to_c_argument(operand) for operand in operands]
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        grid_3d = (ctypes.c_int * 3)(*(*grid, 1, 1)[:3])
        overrun_bytes = library[f"launch_{name}"](grid_3d, n_threads, shared_bytes, pointers)
        assert overrun_bytes == 0

    cuda_kernels = cuda.CudaKernels(launch_kernel, A100_SHARED_BYTES, triton_algebra.guidance)
    providers = *cuda_kernels.kernel_providers, triton_algebra
    return Kernels.from_providers("emulated", torch.device("cpu"), *providers)


def compile_cuda_for_cpu(build_directory):
    (build_directory / "kernels.cu").write_text(cuda.CUDA_SOURCE)
    flags = "-std=c++20", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-I", build_directory
    source_path = Path(__file__).with_name("cuda_on_cpu.cpp")
    library_path = build_directory / "kernels.so"
    subprocess.run(["g++", *flags, source_path, "-o", library_path], check=True)
    return ctypes.CDLL(str(library_path))


def to_c_argument(operand):
    if torch.is_tensor(operand):
        return ctypes.c_void_p(operand.data_ptr())
    c_type = {int: ctypes.c_int, float: ctypes.c_float}[type(operand)]
    return c_type(operand)
