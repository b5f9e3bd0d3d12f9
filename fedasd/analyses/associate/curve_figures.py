"""Plots of fitted_curves.csv."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from fedasd.analyses.associate.figures import NORMAL_QUANTILE, get_column, shorten_name, split_axes
from fedasd.analyses.document import Row
from fedasd.study.formula import LABEL

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
LEVEL_SPACING = 0.08  # between the points of two lines at one level of a factor


def plot_curves(rows: list[Row], curve: Row, class_labels: Mapping[str, str], axes: "Axes") -> None:
    """Plot the `rows` of one `curve`, with a panel for each feature."""
    features = list(dict.fromkeys(row["feature"] for row in rows))
    levels = list(dict.fromkeys(row["level"] for row in rows))
    categories = list(dict.fromkeys(row["value"] for row in rows if isinstance(row["value"], str)))
    panels = split_axes(axes, len(features), min(len(features), 2))
    for feature, panel in zip(features, panels, strict=True):
        for index, level in enumerate(levels):
            line = [row for row in rows if (row["feature"], row["level"]) == (feature, level)]
            name = class_labels.get(level, level) if curve["moderator"] == LABEL else level
            offset = LEVEL_SPACING * (index - (len(levels) - 1) / 2)
            _plot_line(line, categories, offset, name, COLOURS[index % len(COLOURS)], panel)
        if categories:
            panel.set_xticks(range(len(categories)), [shorten_name(name) for name in categories])
            panel.set_xlim(-0.5, len(categories) - 0.5)
        panel.set_title(shorten_name(feature), fontsize=9.5)
        panel.set_xlabel(curve["covariate"])
    for panel in panels[::2]:
        panel.set_ylabel("Difference from the mean" if curve["is_relative"] else "Fitted mean")
    if curve["moderator"]:
        handles, names = panels[0].get_legend_handles_labels()
        title = (
            None
            if curve["moderator"] == LABEL and levels[0] in class_labels
            else curve["moderator"]
        )
        panels[0].figure.legend(handles, names, loc="outside lower center", ncols=4, title=title)


def _plot_line(
    rows: list[Row],
    categories: list[str],
    offset: float,
    name: str | None,
    colour: str,
    axes: "Axes",
) -> None:
    means, lows, highs = (get_column(rows, f"estimate{end}") for end in ("", "_low", "_high"))
    if categories or len(rows) == 1:
        positions = [
            categories.index(row["value"]) + offset if categories else row["value"] for row in rows
        ]
        errors = np.array([means - lows, highs - means])
        axes.errorbar(positions, means, errors, fmt="o-", color=colour, linewidth=1.2, label=name)
        return
    values, person_sds = get_column(rows, "value"), get_column(rows, "person_sd")
    axes.plot(values, means, color=colour, label=name)
    axes.fill_between(values, lows, highs, color=colour, alpha=0.2, linewidth=0)
    for sign in (-1, 1) if name is None else ():  # these limits would obscure a group difference
        axes.plot(
            values, means + sign * NORMAL_QUANTILE * person_sds, ":", color=colour, linewidth=1
        )
