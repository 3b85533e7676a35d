"""Memory limits: reject work that cannot fit before allocating, and recognise allocation errors."""

import re
from pathlib import Path

import psutil
import torch

from dbrefocus.errors import InputError

#: A container's limit (cgroup v2 and v1). A process that exceeds it is killed without a message.
_CGROUP_LIMIT_PATHS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
#: torch's allocators and its backend libraries raise a plain RuntimeError with such a message.
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory|allocate memory|enough memory|bad_alloc|alloc_failed", re.I
)


def check_memory(task_description: str, required_bytes: float) -> None:
    """Raise `InputError` if `required_bytes` exceeds the memory that this process may use."""
    limit_bytes = _get_memory_limit_bytes()
    if required_bytes > limit_bytes:
        raise InputError(
            f"{task_description} needs about {required_bytes / 2**30:.3g} GiB of memory, "
            f"and this process may use {limit_bytes / 2**30:.3g} GiB"
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation, on the host or on a device."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


def _get_memory_limit_bytes() -> int:
    """Return the smallest of physical memory, the resource limits and the cgroup limits."""
    limits = [psutil.virtual_memory().total]
    if psutil.LINUX:
        for resource in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA):
            soft_limit, _ = psutil.Process().rlimit(resource)
            limits.append(soft_limit)
        for path in map(Path, _CGROUP_LIMIT_PATHS):
            text = path.read_text().strip() if path.exists() else ""
            if text.isdecimal():
                limits.append(int(text))
    return min(limit for limit in limits if limit > 0)
