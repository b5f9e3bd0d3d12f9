"""Plots of one point's rows of importance.csv."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedasd.analyses.document import Row
from fedasd.analyses.prediction.arms import FEDERATED
from fedasd.cohort import Layout

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_BAR_COUNT = 20
MAX_LABEL_LENGTH = 48
SMOOTHING_FRACTION = 1 / 48  # the SD of a map's Gaussian filter, as a fraction of the image's side
COLOUR_MAP = "YlOrRd"


def select_rows(rows: list[Row], kind: str, names: Sequence[str] | None = None) -> list[Row]:
    """Return the `rows` of `kind` and, if `names` is given, only the rows with those names."""
    name_set = None if names is None else set(names)
    return [
        row
        for row in rows
        if row["kind"] == kind and (name_set is None or row["feature"] in name_set)
    ]


def list_values(rows: list[Row], names: Sequence[str]) -> list[float]:
    """Return the importance of each of `names`."""
    importance_by_name = {row["feature"]: row["importance"] for row in rows}
    return [importance_by_name[name] for name in names]


def compute_bars_size(rows: list[Row]) -> tuple[float, float]:
    """Return the width and height in inches for `plot_bars`."""
    return 7.0, 1.0 + 0.24 * min(len(rows), MAX_BAR_COUNT)


def plot_bars(rows: list[Row], axes: "Axes") -> None:
    """Plot the importance of the first `MAX_BAR_COUNT` rows, with its SD across folds."""
    rows = rows[:MAX_BAR_COUNT]
    positions, values = np.arange(len(rows)), [row["importance"] for row in rows]
    errors = None if rows[0]["importance_sd"] is None else [row["importance_sd"] for row in rows]
    axes.barh(positions, values, 0.7, xerr=errors, color=FEDERATED.colour, ecolor="#333333")
    axes.set_yticks(positions, [row["feature"][:MAX_LABEL_LENGTH] for row in rows])
    axes.set(xlabel="Change in the score for one SD", ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlim(left=0)


def plot_image_map(rows: list[Row], mean_image: list[float], image: Layout, axes: "Axes") -> None:
    """Plot the pixels' smoothed importance over `mean_image`, and that image alone beside it."""
    from scipy.ndimage import gaussian_filter

    side = image.side
    background = np.reshape(mean_image, (side, side))
    values = np.reshape(list_values(rows, image.feature_names), (side, side))
    values = gaussian_filter(values, SMOOTHING_FRACTION * side)
    gap = side // 16
    for left in (0, side + gap):
        axes.imshow(
            background, "gray", extent=(left, left + side, side, 0), interpolation="bicubic"
        )
    opacity = 0.85 * (values - values.min()) / (np.ptp(values) or 1)
    extent = side + gap, 2 * side + gap, side, 0
    overlay = axes.imshow(values, COLOUR_MAP, alpha=opacity, extent=extent, interpolation="bicubic")
    axes.figure.colorbar(overlay, ax=axes, label="Change in the score for one SD", shrink=0.8)
    axes.set_xlim(0, 2 * side + gap)
    axes.set_axis_off()
