"""The figure of one experiment, with a row for each metric and a column for each panel."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer
from matplotlib.figure import Figure

from dbrefocus.evaluation.protocol import ADAPTIVE_TRANSMIT_METHOD, BASELINES, METHODS
from dbrefocus.evaluation.summary import (
    EXPERIMENT_VIEWS,
    METRIC_LABELS,
    MetricStatistics,
    Row,
    aggregate_rows,
)

_X_LABELS = {"zeta": "ζ", "transmits": "transmits", "snr_db": "SNR, dB"}
#: The grey level and line style of each baseline.
_BASELINE_STYLES = dict(zip(BASELINES, (("0.7", ":"), ("0.5", "-."), ("black", "--")), strict=True))
#: Values are clipped to these ranges, because near-exact results would dominate the y-axis.
_METRIC_RANGES = {"nmse_db": (-60, 5), "held_out_nmse_db": (-60, 5), "psnr_db": (0, 80)}


def save_figure(path: Path, experiment: str, rows: Sequence[Row]) -> None:
    """Write a PNG of `rows`. Lines are means over frames, and bars span minimum to maximum."""
    view = EXPERIMENT_VIEWS[experiment]
    panels = aggregate_rows(view, rows)
    x_values = sorted({row[view.x_key] for row in rows})
    tick_labels = [f"{x:g}".replace("inf", "∞") for x in x_values]
    size_inches = max(2.3 * len(panels), 4) + 0.6, 1.9 * len(view.metrics) + 0.9
    figure = Figure(size_inches, layout="constrained")
    grid = figure.subplots(len(view.metrics), len(panels), sharex=True, sharey="row", squeeze=False)

    handles: dict[str, Any] = {}  # the stubs of `legend` omit containers
    for column, (title, points_by_method) in zip(grid.T, panels.items(), strict=True):
        column[0].set_title(title)
        column[-1].set_xlabel(_X_LABELS[view.x_key])
        column[-1].set_xlim(-0.4, len(x_values) - 0.6)  # includes the ticks of diverged points
        column[-1].set_xticks(range(len(x_values)), tick_labels)
        for axes, metric in zip(column, view.metrics, strict=True):
            axes.grid(alpha=0.3)
            for method, points in points_by_method.items():
                handles[method] = _plot_method(axes, method, metric, points, x_values)
    for axes, metric in zip(grid[:, 0], view.metrics, strict=True):
        axes.set_ylabel(METRIC_LABELS[metric])

    labels = [method.replace("oracle", "oracle Tikhonov") for method in handles]
    figure.legend(handles.values(), labels, loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, format="png", dpi=90)


def _plot_method(
    axes: Axes,
    method: str,
    metric: str,
    points: Mapping[float, MetricStatistics],
    x_values: Sequence[float],
) -> ErrorbarContainer:
    """Plot one method's `metric` at evenly spaced ticks, with a gap at each missing point."""
    statistics = np.array([points.get(x, {}).get(metric, [np.nan] * 3) for x in x_values])
    mean, minimum, maximum = statistics.clip(*_METRIC_RANGES.get(metric, (None, None))).T
    colour, line_style = _get_method_style(method)
    return axes.errorbar(
        range(len(x_values)),
        mean,
        yerr=np.abs([mean - minimum, maximum - mean]),
        color=colour,
        linestyle=line_style,
        marker="o",
        markersize=3,
        capsize=2,
        linewidth=1.3,
    )


def _get_method_style(method: str) -> tuple[str, str]:
    if method in _BASELINE_STYLES:
        return _BASELINE_STYLES[method]
    colour_index = (*METHODS, ADAPTIVE_TRANSMIT_METHOD).index(method)
    return f"C{colour_index}", "-"
