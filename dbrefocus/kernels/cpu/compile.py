"""Decorators that compile Numba kernels, with a disk cache keyed on the whole package's source.

Numba checks only the modification time and size of the file that defines a kernel. These kernels
inline code and constants from other files, so each is cached under a digest of all of them.
"""

from collections.abc import Callable
from typing import Any

import numba

from dbrefocus.kernels.cpu.cache import open_cache
from dbrefocus.kernels.sources import compute_source_digest


def jit_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` as a cached kernel that is callable from Python and releases the GIL."""
    # Numba derives its cache file names from __qualname__.
    function.__qualname__ += "_" + compute_source_digest("kernels")
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    dispatcher._cache = open_cache(function)  # as `cache=True` does with Numba's cache class
    return dispatcher


#: For functions that only kernels call. They cannot allocate, so arrays skip reference counting.
jit_helper = numba.njit(
    _nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)
#: For helpers in innermost loops, which are always inlined.
jit_inline = numba.njit(
    _nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
)
