"""The output files of an evaluation: a CSV table, a figure for each experiment, an HTML report."""

import csv
from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from dbrefocus.evaluation.figures import save_figure
from dbrefocus.evaluation.summary import (
    EXPERIMENT_VIEWS,
    METRIC_LABELS,
    Row,
    aggregate_rows,
    find_baseline_shortfalls,
)
from dbrefocus.io.atomic import write_atomically


def write_report(
    output_directory: Path, results: Mapping[str, Sequence[Row]], metadata: Mapping[str, object]
) -> None:
    """Write `results.csv`, `report.html` and one PNG for each experiment, replacing older ones.

    Args:
        output_directory: An existing directory.
        results: The rows of each experiment, by its name.
        metadata: The labels and values of the table at the top of the report.
    """
    _write_csv(output_directory / "results.csv", results)
    sections = [_write_section(output_directory, name, rows) for name, rows in results.items()]
    loader = PackageLoader("dbrefocus.evaluation", "")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    html = environment.get_template("report.html").render(
        sections=sections, metadata=metadata, metric_labels=METRIC_LABELS
    )
    with write_atomically(output_directory / "report.html", force=True) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")


def _write_csv(path: Path, results: Mapping[str, Sequence[Row]]) -> None:
    table = [{"experiment": name, **row} for name, rows in results.items() for row in rows]
    column_names = list(dict.fromkeys(key for row in table for key in row))
    with (
        write_atomically(path, force=True) as temporary_path,
        temporary_path.open("w", newline="") as file,
    ):
        writer = csv.DictWriter(file, column_names)
        writer.writeheader()
        writer.writerows(table)


def _write_section(output_directory: Path, experiment: str, rows: Sequence[Row]) -> dict[str, Any]:
    """Write the figure of `experiment`, and return the template variables of its section."""
    with write_atomically(output_directory / f"{experiment}.png", force=True) as temporary_path:
        save_figure(temporary_path, experiment, rows)
        figure_base64 = b64encode(temporary_path.read_bytes()).decode()
    view = EXPERIMENT_VIEWS[experiment]
    return {
        "name": experiment,
        "view": view,
        "figure_base64": figure_base64,
        "panels": aggregate_rows(view, rows),
        "shortfalls": find_baseline_shortfalls(experiment, rows),
    }
