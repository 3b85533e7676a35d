"""Numba's disk cache, changed so that a damaged or unwritable one only costs a compilation."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.serialize import dumps


def open_cache(function: Callable[..., Any]) -> Any:
    """Return the disk cache of `function`, or a null cache if no cache directory is writable."""
    try:
        return _KernelCache(function)
    except RuntimeError:  # Numba's "no locator available"
        return NullCache()


class _VerifiedCacheFile(IndexDataCacheFile):
    """Stores each entry with its key and SHA-256, because damaged machine code would be run."""

    def save(self, key: Any, data: Any) -> None:
        payload = dumps((key, data))
        super().save(key, (hashlib.sha256(payload).digest(), payload))

    def load(self, key: Any) -> Any:
        entry = super().load(key)
        if entry is None:
            return None
        digest, payload = entry
        if hashlib.sha256(payload).digest() != digest:
            raise ValueError("the cache entry does not match its SHA-256")
        stored_key, data = pickle.loads(payload)
        if stored_key != key:
            raise ValueError("the cache index points to the entry of another signature")
        return data


class _KernelCache(FunctionCache):
    """Treats an unreadable entry as a cache miss, and ignores write errors."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _VerifiedCacheFile(
            self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling damaged bytes can raise any type
            try:
                self.flush()
            except OSError:
                self.disable()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # a full disk, or a directory that is no longer writable
            super().save_overload(sig, data)
