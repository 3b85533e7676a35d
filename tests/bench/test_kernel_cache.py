"""Invalidation of the cache of compiled CPU kernels."""

import shutil
import subprocess
import sys
from pathlib import Path

import dbrefocus


def test_kernel_source_edit_invalidates_compiled_cache(tmp_path):
    shutil.copytree(
        Path(dbrefocus.__file__).parent,
        tmp_path / "dbrefocus",
        ignore=shutil.ignore_patterns("__pycache__", "weights"),
    )
    program = (
        "from dbrefocus.kernels import select_kernels\n"
        "from dbrefocus.verify.kernel_checks import build_kernel_checks\n"
        "checks = [check for check in build_kernel_checks() if check.subject == 'matmul']\n"
        "print(checks[-1].measure_error_db(select_kernels()))"
    )

    def measure_error_db():
        return float(subprocess.check_output([sys.executable, "-B", "-c", program], cwd=tmp_path))

    assert measure_error_db() < -120
    assert list((tmp_path / "dbrefocus/kernels/cpu/__pycache__").glob("*.nbi"))
    simd = tmp_path / "dbrefocus/kernels/cpu/simd.py"
    simd.write_text(simd.read_text().replace("1, (True, False)", "1, (False, True)"))
    assert measure_error_db() > -10
