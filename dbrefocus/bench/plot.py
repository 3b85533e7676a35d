"""The plot of a benchmark run: the frame time of each case, and quality against time."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dbrefocus.bench.labels import format_case_label

#: The frame period of the paper's scanner, marked when the scene has no period.
_DEFAULT_FRAME_PERIOD_MS = 30


def save_plot(path: Path, record: Mapping[str, Any]) -> None:
    """Write the plot of `record`, a result of `run_bench`, to `path` as a PNG."""
    figure = Figure(figsize=(13, 5.5), layout="constrained")
    figure.suptitle(f"{record['machine']['device']}, {' × '.join(map(str, record['shape']))}")
    frame_axes, sweep_axes = figure.subplots(1, 2)
    _plot_frame_times(frame_axes, record["frames"])
    _plot_step_sweeps(sweep_axes, record["steps"])

    period_ms = record["frame_period_ms"] or _DEFAULT_FRAME_PERIOD_MS
    rate_label = f"{1e3 / period_ms:.3g} frames/s"
    for axes in (frame_axes, sweep_axes):
        axes.axvline(period_ms, color="grey", linestyle="--", label=rate_label)
        axes.set(xscale="log", xlabel="median ms for a frame")
    handles, labels = sweep_axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower right", ncols=4, fontsize=8)
    figure.savefig(path, format="png", dpi=100)


def _plot_frame_times(axes: Axes, rows: Sequence[Mapping[str, Any]]) -> None:
    labels = [
        format_case_label(row) + (f", {row['steps']} steps" if row["steps"] else "") for row in rows
    ]
    bars = axes.barh(labels, [row["median_ms"] for row in rows])
    axes.bar_label(bars, fmt=lambda ms: f" {ms:,.0f}" if ms >= 100 else f" {ms:.3g}")
    axes.invert_yaxis()
    axes.margins(x=0.2)


def _plot_step_sweeps(axes: Axes, rows: Sequence[Mapping[str, Any]]) -> None:
    for label, group in groupby(rows, format_case_label):
        sweep_rows = list(group)
        measured_rows = [row for row in sweep_rows if not row["extrapolated"]]
        times_ms = [row["median_ms"] for row in measured_rows]
        correlations = [row["correlation"] for row in measured_rows]
        (line,) = axes.plot(times_ms, correlations, "o-", label=label)
        for row in measured_rows:
            point = row["median_ms"], row["correlation"]
            axes.annotate(
                row["steps"], point, (0, 5), textcoords="offset points", ha="center", size=7
            )
        last_row = sweep_rows[-1]
        if last_row["extrapolated"]:
            axes.axvline(
                last_row["median_ms"],
                color=line.get_color(),
                linestyle=":",
                label=f"extrapolated time at {last_row['steps']} steps",
            )
    axes.set(ylabel="correlation with the truth", ylim=(0, 1.05), title="By number of steps")
