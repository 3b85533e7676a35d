"""Compile every Triton kernel for one architecture, and print the assembler's reports as JSON.

Run as a program, because a process that interprets Triton cannot also compile it. Each kernel is
built with general arguments, and again as the launcher specialises it at the paper's size.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from dbrefocus.kernels.triton import algebra

ALIGNED_ARGUMENT_NAMES = (
    "m",
    "k",
    "a_bin_stride",
    "a_row_stride",
    "n_floats",
    "n_transmits",
    "n_elements",
)


def get_argument_type(name, constants):
    if name in constants:
        return "constexpr"
    if name.endswith("_ptr"):
        return "*fp32"
    return "fp32" if name.endswith("_sign") else "i32"


def compile_kernel_report(kernel, tile, architecture, aligned_argument_names):
    constants = {name: value for name, value in tile.items() if name.isupper()}
    options = {name: value for name, value in tile.items() if name.islower()}
    signature = {name: get_argument_type(name, constants) for name in kernel.arg_names}
    hints = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(kernel.arg_names)
        if name.endswith("_ptr") or name in aligned_argument_names
    }
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, hints),
        target=GPUTarget("cuda", architecture, 32),
        options=options,
    )
    target = f"sm_{architecture}" + ("a" if architecture == 90 else "")
    with tempfile.TemporaryDirectory() as build_directory:
        Path(build_directory, "kernel.ptx").write_text(compiled.asm["ptx"])
        command = [get_ptxas(architecture).path, "-v", f"--gpu-name={target}", "kernel.ptx"]
        result = subprocess.run(
            command, cwd=build_directory, check=True, capture_output=True, text=True
        )
    return {
        "kernel": kernel.__name__,
        "log": result.stderr,
        "shared_bytes": compiled.metadata.shared,
    }


if __name__ == "__main__":
    architecture = int(sys.argv[1])
    builds = [
        (algebra.matmul_kernel, algebra.MATMUL_TILE),
        (algebra.guidance_kernel, algebra.GUIDANCE_TILE),
    ]
    reports = [
        compile_kernel_report(kernel, tile, architecture, aligned_argument_names)
        for kernel, tile in builds
        for aligned_argument_names in ((), ALIGNED_ARGUMENT_NAMES)
    ]
    json.dump(reports, sys.stdout)
