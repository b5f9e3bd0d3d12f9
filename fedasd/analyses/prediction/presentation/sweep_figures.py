"""Plots that compare the arms: against a swept setting, or side by side."""

from collections.abc import Sequence
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np

from fedasd.analyses.prediction.arms import ARMS, FEDERATED, Arm
from fedasd.analyses.prediction.presentation.labels import get_arm_label, get_ideal_value
from fedasd.analyses.sweeps import (
    SeedReplicates,
    format_setting_title,
    format_setting_value,
    format_settings,
)
from fedasd.evaluation.estimates import StoredInterval
from fedasd.families.metrics import Metric
from fedasd.study.files import CLIENTS_KEY, EPSILON_KEY

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Panels = dict[str, list[SeedReplicates]]  # by title, the groups along a panel's horizontal axis

MAX_PANELS = 12
PANEL_COLUMN_COUNT = 2
PANEL_HEIGHT = 3.3  # inches
LABEL_GAP = 0.07  # the least distance between two lines' labels, as a fraction of a panel's height
GROUP_GAP = 0.6  # between the arms of two settings, in rows
AXIS_LABELS = {
    CLIENTS_KEY: "Clients (people per client)",
    EPSILON_KEY: "ε (smaller is more private)",
}


def group_panels(groups: list[SeedReplicates], axis_key: str) -> Panels:
    """Assign `groups` to one panel for each combination of the settings other than `axis_key`."""
    panels: Panels = {}
    for replicates in groups:
        settings = {key: value for key, value in replicates.settings.items() if key != axis_key}
        panels.setdefault(format_settings(settings), []).append(replicates)
    return panels


def compute_panels_size(panel_count: int) -> tuple[float, float]:
    """Return the width and height in inches for `plot_panels`."""
    row_count = ceil(min(panel_count, MAX_PANELS) / PANEL_COLUMN_COUNT)
    return (6.4 if panel_count == 1 else 9.6), 0.3 + PANEL_HEIGHT * row_count


def compute_arms_size(groups: list[SeedReplicates]) -> tuple[float, float]:
    """Return the width and height in inches for `plot_arms`."""
    row_count = sum(len(replicates.points[0]["arms"]) + GROUP_GAP for replicates in groups)
    return 7.0, 0.9 + 0.3 * row_count


def plot_panels(panels: Panels, axis_key: str, metric: Metric, axes: "Axes") -> list["Axes"]:
    """Plot `metric` against `axis_key` with a labelled line for each arm. Return the subplots."""
    titles = list(panels)[:MAX_PANELS]
    subplots = _split_axes(axes, len(titles), min(len(titles), PANEL_COLUMN_COUNT))
    line_ends = []
    for subplot, title in zip(subplots, titles, strict=True):
        subplot.set_title(title, loc="left", fontsize=11)
        line_ends.append(_plot_panel(subplot, panels[title], axis_key, metric))
    if get_ideal_value(metric) == 1:
        bottom, top = subplots[0].get_ylim()
        subplots[0].set_ylim(min(bottom, top - 0.1), min(top, 1.01))
    for subplot, ends in zip(subplots, line_ends, strict=True):
        _add_line_labels(subplot, ends)
    for subplot in subplots[::PANEL_COLUMN_COUNT]:
        subplot.set_ylabel(metric.title)
    return subplots


def plot_arms(groups: list[SeedReplicates], metrics: Sequence[Metric], axes: "Axes") -> None:
    """Plot a row for each group and arm, in a panel for each of `metrics`."""
    rows, positions = list[tuple[str, SeedReplicates, Arm]](), []
    for group_index, replicates in enumerate(groups):
        point = replicates.points[0]
        for name in point["arms"]:
            parts = format_settings(replicates.settings), get_arm_label(ARMS[name], point)
            positions.append(len(rows) + GROUP_GAP * group_index)
            rows.append((": ".join(filter(None, parts)), replicates, ARMS[name]))
    plot_interval_rows(rows, positions, metrics, axes)


def plot_interval_rows(
    rows: list[tuple[str, SeedReplicates, Arm]],
    positions: Sequence[float],
    metrics: Sequence[Metric],
    axes: "Axes",
) -> None:
    """Plot each (label, replicates, arm) of `rows` at its position, from the top down."""
    subplots = _split_axes(axes, len(metrics), len(metrics))
    for subplot, metric in zip(subplots, metrics, strict=True):
        for position, (_, replicates, arm) in zip(positions, rows, strict=True):
            value, errors = split_intervals([replicates.compute_estimate(arm.name, metric.name)])
            subplot.errorbar(value, position, xerr=errors, linewidth=1.4, **_get_style(arm))
        subplot.set_xlabel(metric.title)
        subplot.grid(axis="x", color="#eeeeee")
        subplot.locator_params(axis="x", nbins=4)
    subplots[0].set_yticks(positions, [label for label, _, _ in rows])
    subplots[0].set_ylim(positions[-1] + 0.6, -0.6)


def split_intervals(intervals: list[StoredInterval]) -> tuple[np.ndarray, np.ndarray]:
    """Return the values (n,) and the lengths (2, n) of their error bars, with NaN if undefined."""
    values, lows, highs = np.array(intervals, float).reshape(-1, 3).T
    return values, np.clip([values - lows, highs - values], 0, None)


def _split_axes(axes: "Axes", panel_count: int, column_count: int) -> list["Axes"]:
    """Replace `axes` by `panel_count` subplots that share their vertical scale."""
    figure, row_count = axes.figure, ceil(panel_count / column_count)
    axes.remove()
    subplots = figure.subplots(row_count, column_count, sharey=True, squeeze=False).ravel()
    for unused_subplot in subplots[panel_count:]:
        unused_subplot.remove()
    return list(subplots[:panel_count])


def _plot_panel(
    axes: "Axes", groups: list[SeedReplicates], axis_key: str, metric: Metric
) -> dict[tuple[str, str], float]:
    """Plot one line for each arm. Return each line's last value by its label and colour."""
    if all(isinstance(group.settings[axis_key], int | float) for group in groups):
        groups = sorted(groups, key=lambda group: group.settings[axis_key])
    arms = list(dict.fromkeys(ARMS[name] for group in groups for name in group.points[0]["arms"]))
    ticks, line_ends = np.arange(len(groups)), {}
    for index, arm in enumerate(arms):
        estimates = [group.compute_estimate(arm.name, metric.name) for group in groups]
        values, errors = split_intervals(estimates)
        offset = 0.05 * (index - (len(arms) - 1) / 2)  # so that equal lines do not hide each other
        width, style = 2.2 if arm is FEDERATED else 1.1, _get_style(arm)
        axes.errorbar(ticks + offset, values, errors, linewidth=width, elinewidth=0.8, **style)
        if len(defined_values := values[~np.isnan(values)]):
            line_ends[get_arm_label(arm, groups[0].points[0]), arm.colour] = defined_values[-1]
    axes.set_xticks(ticks, [_format_tick(group, axis_key) for group in groups])
    axes.set_xlabel(AXIS_LABELS.get(axis_key, format_setting_title(axis_key)))
    axes.set_xlim(-0.3, len(groups) - 0.75)
    axes.tick_params(labelleft=True)
    axes.grid(axis="y", color="#eeeeee")
    return line_ends


def _add_line_labels(axes: "Axes", line_ends: dict[tuple[str, str], float]) -> None:
    """Write each label beside its line's end, at least `LABEL_GAP` from the next."""
    bottom, top = axes.get_ylim()
    lines = sorted(line_ends, key=lambda line: -line_ends[line])
    gaps = LABEL_GAP * (top - bottom) * np.arange(len(lines))
    ends = np.array([line_ends[line] for line in lines])
    positions = np.maximum(np.minimum.accumulate(ends + gaps), gaps[-1:] + bottom) - gaps
    transform = axes.get_yaxis_transform()
    for (label, colour), position in zip(lines, positions, strict=True):
        axes.text(1.01, position, label, color=colour, va="center", transform=transform)


def _format_tick(replicates: SeedReplicates, axis_key: str) -> str:
    value, point = replicates.settings[axis_key], replicates.points[0]
    if axis_key != CLIENTS_KEY:
        return format_setting_value(value)[:24]
    rows_per_client = point["people"] / point["clients"]
    return f"{value}\n({rows_per_client:,.{0 if rows_per_client >= 10 else 1}f})"


def _get_style(arm: Arm) -> dict[str, Any]:
    return {"color": arm.colour, "marker": arm.marker, "markersize": 5}
