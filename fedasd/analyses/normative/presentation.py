"""The page, terminal summary, Methods paragraph and figures of `normative`."""

from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from fedasd.analyses.document import Element, Point, Row
from fedasd.analyses.normative.queries import CENTILES
from fedasd.analyses.normative.tables import CENTILE_COLUMNS
from fedasd.analyses.rendering import build_point_variables, render_elements, render_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PACKAGE = "fedasd.analyses.normative"
SEX_TITLES = {"f": "Female", "m": "Male", "all": ""}
BLUE, ORANGE = "#0072B2", "#D55E00"


def page(points: list[Point]) -> list[Element]:
    """Return the report's body: the result, the charts, the calibration and the deviations."""
    plots = {"plot_centiles": _plot_centiles, "plot_calibration": _plot_calibration}
    return render_elements(PACKAGE, "page.jinja", points, **plots)


def summary(points: list[Point]) -> list[Element]:
    """Return the result, and the least normal features."""
    return render_elements(PACKAGE, "summary.jinja", points)


def methods(point: Point) -> str:
    """Return the Methods paragraph."""
    return render_text(PACKAGE, "methods.jinja", **build_point_variables(point))


def _plot_centiles(rows: list[Row], age_column: str, axes: "Axes") -> None:
    """Replace `axes` by one panel for each sex, from one feature's rows of centiles.csv."""
    rows_by_sex = {sex: list(group) for sex, group in groupby(rows, lambda row: row["sex"])}
    figure = axes.figure
    figure.delaxes(axes)
    panels = figure.subplots(1, len(rows_by_sex), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (sex, sex_rows) in zip(panels, rows_by_sex.items(), strict=True):
        ages = [row["age"] for row in sex_rows]
        curves = np.array([[row[name] for row in sex_rows] for name in CENTILE_COLUMNS], float)
        for index in range(len(CENTILES) // 2):
            label = f"{CENTILES[index]:g} to {CENTILES[-1 - index]:g}%"
            style = {"color": str(0.9 - 0.12 * index), "linewidth": 0, "label": label}
            panel.fill_between(ages, curves[index], curves[-1 - index], **style)
        panel.plot(ages, curves[len(CENTILES) // 2], color=BLUE, label="Median")
        panel.set(title=SEX_TITLES.get(sex, sex), xlabel=age_column)
    panels[0].set_ylabel(rows[0]["feature"][:40])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)


def _plot_calibration(rows: list[Row], axes: "Axes") -> None:
    """Plot the SD against the skewness of each feature's z-scores among the held-out controls."""
    for shape, color in (("normal", BLUE), ("empirical", ORANGE)):
        values = [(row["skewness"], row["z_sd"]) for row in rows if row["shape"] == shape]
        if values:
            skewness, sds = np.transpose(values)
            axes.scatter(skewness, sds, 14, color, label=f"{shape} centiles", linewidths=0)
    axes.axhline(1, color="#333333", linewidth=0.8)
    axes.axvline(0, color="#333333", linewidth=0.8)
    axes.set(xlabel="Skewness of z", ylabel="SD of z")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
