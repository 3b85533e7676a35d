"""Buffer reuse and cache blocking for the CPU. Neither applies to a GPU."""

import math
import threading

import torch
from torch import Tensor

#: The number of element–pixel paths computed at once, which bounds the size of temporaries.
PATH_CHUNK_SIZE = 2**21
_CACHE_CHUNK_BYTES = 2_500_000


class Workspace(threading.local):
    """A thread-local complex64 buffer, reused on the CPU: new pages cost more than filling them."""

    def __init__(self, device: torch.device) -> None:
        self._buffer = torch.empty(0, dtype=torch.cfloat, device=device)

    def __call__(self, shape: tuple[int, ...]) -> Tensor:
        """Return an uninitialised tensor of `shape`. On the CPU, later calls reuse its memory."""
        if self._buffer.is_cuda:
            return self._buffer.new_empty(shape)
        if len(self._buffer) < math.prod(shape):
            with torch.inference_mode(False):  # a later call may come outside that mode
                self._buffer = self._buffer.new_empty(math.prod(shape))
        return self._buffer[: math.prod(shape)].view(shape)


def make_cache_sized_slices(row_count: int, total_bytes: int, device: torch.device) -> list[slice]:
    """Return slices of `row_count` rows, which occupy `total_bytes` together.

    On the CPU each slice has about 2.5 MB, to fit the cache. Other devices get a single slice.
    """
    chunk_rows = row_count
    if device.type == "cpu":
        chunk_rows = max(row_count * _CACHE_CHUNK_BYTES // total_bytes, 1)
    return [slice(start, start + chunk_rows) for start in range(0, row_count, chunk_rows)]
