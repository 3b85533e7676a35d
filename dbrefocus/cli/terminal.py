"""Progress reports and tables for terminals and logs."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import rich.progress
from rich.console import Console
from rich.table import Column, Table

from dbrefocus.cli.escaping import escape_text
from dbrefocus.engine.runtime.progress import ProgressCallback

type Row = Mapping[str, Any]
#: Maps each column heading to a row key, or to a function that computes the cell from the row.
type Columns = Mapping[str, str | Callable[[Row], object]]

_LOG_INTERVAL_S = 5
_LOG_LINE_WIDTH = 200  # avoids wrapping table rows when the output is not a terminal


@contextmanager
def show_progress(label: str) -> Iterator[ProgressCallback]:
    """Yield a callback that shows the completed fraction and the remaining time on stderr.

    A terminal gets a progress bar, and any other stream gets a line every few seconds.
    """
    console = Console(stderr=True)
    with rich.progress.Progress(
        console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(label, total=None)
        start_s = time.monotonic()
        last_log_s = start_s

        def report_progress(fraction: float) -> None:
            nonlocal last_log_s
            bar.update(task, total=1, completed=fraction)
            if bar.disable and time.monotonic() > last_log_s + _LOG_INTERVAL_S:
                last_log_s = time.monotonic()
                print(_format_progress(label, fraction, last_log_s - start_s), file=sys.stderr)

        yield report_progress


def _format_progress(label: str, fraction: float, elapsed_s: float) -> str:
    line = f"{label}: {fraction:.0%}"
    if fraction:
        remaining_s = elapsed_s * (1 - fraction) / fraction
        line += f", about {timedelta(seconds=round(remaining_s))} left"
    return line


def show_table(title: str, rows: Sequence[Row], columns: Columns) -> None:
    """Print `rows` as a table with escaped cells, or nothing if `rows` is empty."""
    if not rows:
        return
    headings = (Column(escape_text(heading), overflow="fold") for heading in columns)
    table = Table(*headings, title=title, title_justify="left", box=None, padding=(0, 1, 0, 0))
    for row in rows:
        values = [
            row.get(column) if isinstance(column, str) else column(row)
            for column in columns.values()
        ]
        table.add_row(*map(_format_cell, values))
    width = None if Console().is_terminal else _LOG_LINE_WIDTH
    Console(markup=False, emoji=False, width=width).print("", table)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else escape_text(str(value))
