"""The page, terminal summary, Methods paragraph and figures of `psychometrics`."""

from typing import TYPE_CHECKING

import numpy as np

from fedasd.analyses import sweeps
from fedasd.analyses.document import Element, Point, Row
from fedasd.analyses.psychometrics.items import FALSE_DISCOVERY_RATE
from fedasd.analyses.psychometrics.moments import REPLICATE_COUNT
from fedasd.analyses.rendering import build_point_variables, render_elements, render_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PACKAGE = "fedasd.analyses.psychometrics"
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#777777"


def page(points: list[Point]) -> list[Element]:
    """Return the report's body."""
    return render_elements(PACKAGE, "page.jinja", points, **VARIABLES)


def summary(points: list[Point]) -> list[Element]:
    """Return the result and the table of reliability."""
    return render_elements(PACKAGE, "summary.jinja", points, **VARIABLES)


def methods(point: Point) -> str:
    """Return the Methods paragraph."""
    return render_text(PACKAGE, "methods.jinja", **build_point_variables(point), **VARIABLES)


def plot_scree(rows: list[Row], axes: "Axes") -> None:
    """Plot the rows of eigenvalues.csv."""
    numbers, eigenvalues, thresholds = _get_columns(rows, "number", "eigenvalue", "threshold")
    axes.plot(numbers, eigenvalues, "o-", color=BLUE, markersize=4, label="Observed")
    axes.plot(numbers, thresholds, "--", color=GREY, label="Independent items, 95th percentile")
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="Component", ylabel="Eigenvalue")
    axes.legend()


def plot_dif(rows: list[Row], axes: "Axes") -> None:
    """Plot the differential functioning of the rows of items.csv."""
    values, lows, highs = _get_columns(rows, "dif", "dif_low", "dif_high")
    colors = [ORANGE if row["dif_q"] < FALSE_DISCOVERY_RATE else GREY for row in rows]
    axes.hlines(range(len(rows)), lows, highs, colors, linewidth=1.2)
    axes.scatter(values, range(len(rows)), 16, colors)
    axes.axvline(0, color="#333333", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row["item"][:36] for row in rows])
    axes.set(
        xlabel="Male less female, in item SDs, with 95% interval", ylim=(len(rows) - 0.4, -0.6)
    )


def plot_cutoffs(rows: list[Row], axes: "Axes") -> None:
    """Plot the rows of cutoffs.csv."""
    cutoffs, is_selected = _get_columns(rows, "cutoff", "selected")
    for name, color in (("sensitivity", BLUE), ("specificity", ORANGE)):
        values, lows, highs = _get_columns(rows, name, f"{name}_low", f"{name}_high")
        axes.plot(cutoffs, values, "o-", color=color, markersize=4, label=name.capitalize())
        axes.fill_between(cutoffs, lows, highs, color=color, alpha=0.15, linewidth=0)
    axes.axvline(cutoffs[is_selected.argmax()], color=GREY, linestyle="--", label="Youden's")
    axes.set(xlabel="Cut-off: the lowest total score that is positive", ylim=(0, 1.02))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)


def _get_columns(rows: list[Row], *names: str) -> np.ndarray:
    return np.array([[row[name] for row in rows] for name in names], float)


VARIABLES = {
    "FALSE_DISCOVERY_RATE": FALSE_DISCOVERY_RATE,
    "REPLICATE_COUNT": REPLICATE_COUNT,
    "sweeps": sweeps,
    "plot_scree": plot_scree,
    "plot_dif": plot_dif,
    "plot_cutoffs": plot_cutoffs,
}
