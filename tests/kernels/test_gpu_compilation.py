"""The GPU kernels compile for the A100 and the H100, with no register spills."""

import json
import os
import subprocess
import sys

import pytest

from dbrefocus.kernels.cuda.launches import CUDA_SOURCE
from tests.support import REPOSITORY_ROOT

NO_SPILLS = " 0 bytes spill stores, 0 bytes spill loads"
pytestmark = pytest.mark.parametrize("architecture", [80, 90])


def test_triton_kernels_compile_without_register_spills(architecture):
    pytest.importorskip("triton")
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.compile_triton", str(architecture)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=REPOSITORY_ROOT,
    )
    reports = json.loads(output)
    assert len({report["kernel"] for report in reports}) == 2
    for report in reports:
        assert NO_SPILLS in report["log"], report
        assert report["shared_bytes"] <= 99 * 1024, report  # the lowest limit of any Ampere GPU


def test_cuda_kernels_compile_without_register_spills(architecture):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(CUDA_SOURCE.encode(), b"kernels.cu", 0, [], [])
    options = [f"-arch=sm_{architecture}".encode(), b"--ptxas-options=-v"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    assert log.decode().count(NO_SPILLS) == CUDA_SOURCE.count("__global__"), log.decode()
