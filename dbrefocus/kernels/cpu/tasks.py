"""Running Numba kernels on torch's memory and on torch's OpenMP threads.

After each operation, torch's OpenMP threads busy-wait for several milliseconds. A second thread
pool would wait that long for a core, which is longer than most of these kernels take. Numba's
thread pool would also reset torch's thread count.
"""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

Array = np.ndarray

_CACHE_LINE_BYTES = 64
_FLOAT_BYTES = 4
#: With less work than this, waking another thread takes longer than the work itself.
_FLOATS_PER_TASK = 50_000
_OpenMPCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
#: Runs a callback on every thread of the OpenMP team. Windows builds of torch do not have it.
_gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def to_flat_floats(values: Tensor) -> Array:
    """Return `values` as a 1-D float32 array: a view, unless it is strided or lazily conjugated."""
    return values.resolve_conj().contiguous().numpy().reshape(-1).view(np.float32)


def allocate_aligned(float_count: int) -> Array:
    """Return an uninitialised float32 array that starts on a cache line."""
    buffer = np.empty(float_count + _CACHE_LINE_BYTES // _FLOAT_BYTES, np.float32)
    address = buffer.__array_interface__["data"][0]
    start = -address % _CACHE_LINE_BYTES // _FLOAT_BYTES
    return buffer[start : start + float_count]


def choose_task_count(n_floats: int) -> int:
    """Return the number of tasks for an operation on `n_floats`: at most one per thread."""
    return min(torch.get_num_threads(), 1 + n_floats // _FLOATS_PER_TASK)


def parallel_for(run_task: Callable[[int], None], n_tasks: int) -> None:
    """Call `run_task` for each index below `n_tasks` in parallel, and re-raise the first error."""
    pending_tasks = iter(range(n_tasks))
    n_threads = torch.get_num_threads() if n_tasks > 1 else 1
    errors = []
    started_thread_ids = set()

    def run_worker(_: object) -> None:
        try:
            started_thread_ids.add(threading.get_ident())
            for task in pending_tasks:
                run_task(task)
        except BaseException as error:  # ctypes would print the exception and discard it
            errors.append(error)

    if _gomp_parallel:
        _gomp_parallel(_OpenMPCallback(run_worker), None, n_threads, 0)
        if threading.get_ident() not in started_thread_ids:
            # A signal interrupted the callback before it entered its `try` block.
            raise KeyboardInterrupt
    else:
        with ThreadPoolExecutor(n_threads) as pool:
            list(pool.map(run_worker, range(n_threads)))
    if errors:
        raise errors[0]
