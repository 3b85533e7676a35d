"""The labels of benchmark cases in tables and plots."""

from collections.abc import Mapping
from typing import Any


def format_case_label(row: Mapping[str, Any]) -> str:
    """Return a label with every setting that identifies the case in `row`, except its steps."""
    parts = [f"{row['method']}, {row['transmits']} {row['family']}"]
    if sample_count := row["samples"]:
        parts.append(f"{sample_count} {'samples' if sample_count > 1 else 'sample'}")
    if row["gamma"]:
        parts.append("fixed γ")
    if row["image"]:
        parts.append("images")
    if row["network"] != "torch":
        parts.append(row["network"])
    if row["precision"] != "fp32":
        parts.append(row["precision"])
    if not row["graphs"] and not row["backend"].startswith("cpu"):
        parts.append("no graph")
    return ", ".join(filter(None, parts))
