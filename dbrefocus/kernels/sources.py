"""A digest of source files, used as the cache key of code compiled from them."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def compute_source_digest(*packages: str) -> str:
    """Return 16 hex digits of the SHA-256 of the Python files in these dbrefocus subpackages."""
    root = Path(__file__).parents[1]
    paths = [path for package in packages for path in sorted((root / package).rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]
