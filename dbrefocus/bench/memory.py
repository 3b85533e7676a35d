"""Measuring the peak tensor memory of a block of code, excluding earlier allocations."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@contextmanager
def track_peak_memory(device: torch.device) -> Iterator[Callable[[], float]]:
    """Yield a function that returns the peak size, in MB, of the tensors allocated in the block."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        yield lambda: (torch.cuda.max_memory_allocated(device) - initial_bytes) / 1e6
    else:
        with _AllocationTracker() as tracker:
            yield lambda: tracker.peak_bytes / 1e6


class _AllocationTracker(TorchDispatchMode):
    """Tracks CPU storages. torch has no CPU statistics, and the resident set hides reused pages."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._allocated_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        input_storages = _collect_storages((args, kwargs))
        for storage_id, storage in _collect_storages(result).items():
            if storage_id not in input_storages:
                self._add_bytes(storage.nbytes())
                weakref.finalize(storage, self._add_bytes, -storage.nbytes()).atexit = False
        return result

    def _add_bytes(self, byte_count: int) -> None:
        self._allocated_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self._allocated_bytes)


def _collect_storages(values: Any) -> dict[int, torch.UntypedStorage]:
    """Return the storages of the tensors nested in `values`, by `id`."""
    storages = [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    return {id(storage): storage for storage in storages}
