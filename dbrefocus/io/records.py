"""Saved measurements: JSON with a kind and a format version. docs/benchmarks.md has the layout."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dbrefocus.errors import InputError

FORMAT_VERSION = 1


def write_record(path: Path, kind: str, content: Mapping[str, Any]) -> None:
    """Write `content` as the JSON record of command `kind`, with 6 significant digits."""
    record = {"kind": f"dbrefocus {kind}", "format_version": FORMAT_VERSION, **content}
    rounded = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.6g}"))
    path.write_text(json.dumps(rounded, indent=1) + "\n")


def read_record(path: Path, kind: str) -> dict[str, Any]:
    """Return the record at `path`. Raise `InputError` if its kind or format version differs."""
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: not a JSON file ({error})") from error
    if not isinstance(record, dict) or record.get("kind") != f"dbrefocus {kind}":
        raise InputError(f"{path}: not a file that 'dbrefocus {kind}' wrote")
    version = record.get("format_version")
    if version != FORMAT_VERSION:
        raise InputError(f"{path}: format {version} needs a newer dbrefocus")
    return record
