"""The specification of an exported graph, and the cache that stores its files."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from dbrefocus.kernels.sources import compute_source_digest

#: Of the exported graphs' interface. It is in the cache key, so increment it when `UNet` changes.
FORMAT_VERSION = 1


@dataclass(frozen=True)
class GraphSpec:
    """Identifies an exported graph: its weights, input shape, precision and direction.

    The forward graph maps (volume, condition) to output. The gradient graph also takes a cotangent
    shaped like that output, and returns the gradient with respect to the volume. All are float32.
    """

    weights_sha256: str
    shape: tuple[int, ...]  # of the volume: (batch, channel, a, b, c)
    n_outputs: int  # channels
    precision: str
    is_gradient: bool

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each input by name, in call order."""
        cotangent = {"cotangent": self._forward_output_shape} if self.is_gradient else {}
        return {"volume": self.shape, "condition": self.shape[:1], **cotangent}

    @property
    def output_name(self) -> str:
        """The name of the graph's only output."""
        return "gradient" if self.is_gradient else "output"

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the graph's only output."""
        return self.shape if self.is_gradient else self._forward_output_shape

    @property
    def metadata(self) -> dict[str, str]:
        """The specification as ONNX metadata."""
        return {"dbrefocus": json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})}

    def get_or_create_cache_file(
        self, suffix: str, write_file: Callable[[Path], None], *extra_key_parts: str
    ) -> Path:
        """Return the cache path for this graph, and create the file atomically if it is missing.

        Args:
            suffix: The file name extension.
            write_file: Writes the file to its argument. If it raises, nothing is cached.
            extra_key_parts: Anything else that the contents depend on, such as library versions.
        """
        key_parts = [self.metadata, *extra_key_parts, compute_source_digest("network", "export")]
        key = hashlib.sha256(json.dumps(key_parts).encode()).hexdigest()[:32]
        path = get_cache_directory() / (key + suffix)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=path.parent) as temporary_directory:
                temporary_path = Path(temporary_directory, path.name)
                write_file(temporary_path)
                temporary_path.replace(path)
        return path

    @property
    def _forward_output_shape(self) -> tuple[int, ...]:
        return self.shape[0], self.n_outputs, *self.shape[2:]


def get_cache_directory() -> Path:
    """Return `$DBREFOCUS_CACHE` if it is set, or else the platform's user cache directory."""
    override = os.environ.get("DBREFOCUS_CACHE")
    if override:
        return Path(override)
    from platformdirs import user_cache_path  # lazy: the engine must import without it

    return user_cache_path("dbrefocus", appauthor=False)
