"""Aggregating each experiment's scores over frames, and comparing methods with the baselines."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dbrefocus.evaluation.protocol import BASELINES

#: The fields of one `ExperimentCase`, merged with its scores.
type Row = Mapping[str, Any]
#: The mean, minimum and maximum over frames, by metric.
type MetricStatistics = dict[str, tuple[float, float, float]]
#: Statistics by method and x value.
type _Panel = dict[str, dict[float, MetricStatistics]]

METRIC_LABELS = {
    "correlation": "correlation",
    "nmse_db": "NMSE, dB",
    "psnr_db": "PSNR, dB",
    "ssim": "SSIM",
    "rho": "ρ, pooled over 1 mm",
    "rho_by_pixel": "ρ by pixel",
    "coverage_50": "in the 50% interval",
    "coverage_90": "in the 90% interval",
    "variance_over_error": "variance over error",
    "held_out_correlation": "correlation",
    "held_out_nmse_db": "NMSE, dB",
    "velocity_error": "velocity error over peak",
}
_QUALITY_METRICS = "correlation", "nmse_db", "psnr_db", "ssim"
#: A method has a shortfall if a baseline is better by more than this. The sign is the direction
#: in which the metric improves.
_SHORTFALL_MARGINS = {"nmse_db": -0.1, "psnr_db": 0.1, "ssim": 0.005}
#: Results beyond these are exact for any use, and differ only by rounding and the record's ends.
_SATURATION_VALUES = {"nmse_db": -40, "psnr_db": 60, "ssim": 1}


@dataclass(frozen=True)
class ExperimentView:
    """The text and layout of one experiment in figures and the report."""

    title: str
    description: str
    x_key: str  # the row key on the x-axis
    panel_keys: tuple[str, ...]  # the row keys whose values identify a panel
    metrics: tuple[str, ...] = _QUALITY_METRICS


EXPERIMENT_VIEWS = {
    "zeta": ExperimentView(
        title="The weight of the data, ζ",
        description="Algorithm 1 on the tuning frames. Test frames use the best value.",
        x_key="zeta",
        panel_keys=("family", "transmits"),
    ),
    "transmits": ExperimentView(
        title="Families and numbers of transmits",
        description="At 10 dB SNR.",
        x_key="transmits",
        panel_keys=("family",),
    ),
    "snr": ExperimentView(
        title="Noise",
        description="The SNR is that of the whole measured frame.",
        x_key="snr_db",
        panel_keys=("family", "transmits"),
    ),
    "variance": ExperimentView(
        title="Variance against error",
        description=(
            "Spearman's ρ between the beamformed deviation and error, and the fraction of I and Q "
            "values within their interval. The last ratio is in channel data."
        ),
        x_key="transmits",
        panel_keys=("family",),
        metrics=("rho", "rho_by_pixel", "coverage_50", "coverage_90", "variance_over_error"),
    ),
    "held-out": ExperimentView(
        title="Held-out transmits",
        description=(
            "The other transmits of each family, predicted from the recovered data and compared "
            "with their noiseless echoes."
        ),
        x_key="transmits",
        panel_keys=("family",),
        metrics=("held_out_correlation", "held_out_nmse_db"),
    ),
    "tissue": ExperimentView(
        title="Through a body wall",
        description=(
            "Finite-difference scenes at 20 dB SNR. In the reverberant one, the probe's face "
            "reflects."
        ),
        x_key="transmits",
        panel_keys=("medium", "family"),
        metrics=("correlation", "nmse_db", "coverage_90"),
    ),
    "motion": ExperimentView(
        title="Motion between transmits",
        description=(
            "Hearts at up to 10 cm/s, 200 µs between transmits, at 20 dB SNR. The ground truth is "
            "at the midpoint of the sequence."
        ),
        x_key="transmits",
        panel_keys=("family",),
        metrics=("correlation", "nmse_db", "coverage_90", "velocity_error"),
    ),
    "next-transmit": ExperimentView(
        title="Choosing the next transmits",
        description=(
            "Evenly spaced beams, and those chosen from such a frame, under the same noise power."
        ),
        x_key="transmits",
        panel_keys=("family",),
    ),
}


def aggregate_rows(
    view: ExperimentView, rows: Iterable[Row]
) -> dict[str, dict[str, dict[float, MetricStatistics]]]:
    """Return statistics by panel title, method and x value. They are empty if a frame diverged."""
    groups = defaultdict(list)
    for row in rows:
        title = ", ".join(str(row[key]) for key in view.panel_keys)
        groups[title, row["method"], row[view.x_key]].append(row)
    panels: dict[str, _Panel] = defaultdict(lambda: defaultdict(dict))
    for (title, method, x), group in groups.items():
        panels[title][method][x] = _compute_statistics(group, view.metrics)
    return panels


def _compute_statistics(rows: Sequence[Row], metrics: Sequence[str]) -> MetricStatistics:
    if any(row.get("diverged") for row in rows):
        return {}
    statistics = {}
    for metric in metrics:
        if metric in rows[0]:
            values = [row[metric] for row in rows]
            statistics[metric] = float(np.mean(values)), min(values), max(values)
    return statistics


def select_best_zeta(rows: Iterable[Row]) -> float | None:
    """Return the ζ with the highest mean correlation and no diverged frame, or None if none."""
    for panel in aggregate_rows(EXPERIMENT_VIEWS["zeta"], rows).values():
        correlations = {
            zeta: statistics["correlation"][0]
            for zeta, statistics in panel["dps"].items()
            if statistics
        }
        return max(correlations, key=correlations.__getitem__, default=None)
    return None


def find_baseline_shortfalls(experiment: str, rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Return a table row for each point and metric where a linear decoder beats a method's mean."""
    view = EXPERIMENT_VIEWS[experiment]
    shortfalls: list[dict[str, Any]] = []
    for title, panel in aggregate_rows(view, rows).items():
        baselines = [name for name in BASELINES if name in panel]
        if not baselines:
            continue
        for method, points in panel.items():
            if method in baselines:
                continue
            for x, statistics in points.items():
                case = {"method": method, "case": f"{title}; {view.x_key} = {x:g}"}
                baseline_statistics = {name: panel[name].get(x, {}) for name in baselines}
                for shortfall in _find_point_shortfalls(statistics, baseline_statistics):
                    shortfalls.append(case | shortfall)
    return shortfalls


def _find_point_shortfalls(
    statistics: MetricStatistics, baseline_statistics: Mapping[str, MetricStatistics]
) -> Iterator[dict[str, Any]]:
    for metric, margin in _SHORTFALL_MARGINS.items():
        if metric not in statistics:
            continue
        # After division by the signed margin, higher is better and the margin is 1.
        mean = statistics[metric][0]
        baseline_means = {name: point[metric][0] for name, point in baseline_statistics.items()}
        best_score, best_name = max(
            (value / margin, name) for name, value in baseline_means.items()
        )
        if min(best_score, _SATURATION_VALUES[metric] / margin) > mean / margin + 1:
            yield {
                "metric": METRIC_LABELS[metric],
                "value": mean,
                "decoder": best_name,
                "its value": baseline_means[best_name],
            }
