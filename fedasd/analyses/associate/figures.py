"""Plots of one point's rows of associations.csv."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fedasd.analyses.associate.table import FALSE_DISCOVERY_RATE
from fedasd.analyses.document import Row
from fedasd.cohort import Layout

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLUMN_TITLES = {"cohens_d": "Cohen's d", "estimate": "Estimate, in the feature's units"}
MAX_LABELLED_REGIONS, MAX_VOLCANO_LABELS, MAX_NAME_LENGTH = 30, 10, 44
LABEL_SPACING = 0.045  # as a fraction of the axes' height
NORMAL_QUANTILE = 1.959964  # of a 95% interval
POOLED_STYLE: Row = {"fmt": "o", "color": "#0072B2", "markersize": 4.5, "linewidth": 1.2}
META_STYLE: Row = {"fmt": "D", "color": "#D55E00", "markersize": 4, "linewidth": 1.2}


def plot_forest(rows: list[Row], column: str, axes: "Axes") -> None:
    """Plot each feature's `column` with its interval, and that of any meta-analysis below it."""
    values, lows, highs = (get_column(rows, column + suffix) for suffix in ("", "_low", "_high"))
    series = [("pooled", POOLED_STYLE, values, (highs - lows) / 2, get_column(rows, "q"))]
    if not np.isnan(meta_estimates := get_column(rows, "meta_estimate")).all():
        widths = get_column(rows, "estimate_high") - get_column(rows, "estimate_low")
        scales = (highs - lows) / widths  # from the feature's units to those of `column`
        half_widths = NORMAL_QUANTILE * get_column(rows, "meta_se") * scales
        q_values = get_column(rows, "meta_q")
        series.append(("meta-analysis", META_STYLE, meta_estimates * scales, half_widths, q_values))
    for index, (name, style, centers, half_widths, q_values) in enumerate(series):
        positions = np.arange(len(rows)) + 0.32 * (index - (len(series) - 1) / 2)
        is_significant = q_values < FALSE_DISCOVERY_RATE
        for mask, label, fill in (
            (is_significant, f"q < {FALSE_DISCOVERY_RATE}", style["color"]),
            (~is_significant, "others", "white"),
        ):
            label = f"{name}, {label}" if len(series) > 1 else label
            options: Row = style | {"markerfacecolor": fill, "label": label}
            axes.errorbar(centers[mask], positions[mask], xerr=half_widths[mask], **options)
    axes.axvline(0, color="#333333", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [shorten_name(row["feature"]) for row in rows], fontsize=9)
    axes.set(xlabel=f"{COLUMN_TITLES[column]}, with 95% interval", ylim=(len(rows) - 0.4, -0.6))
    axes.figure.legend(loc="outside lower center", ncols=2)


def plot_site_forest(site_rows: list[Row], pooled: Row, axes: "Axes") -> None:
    """Plot one feature's rows of associations_by_site.csv, above its row of associations.csv."""
    estimates, errors = get_column(site_rows, "estimate"), get_column(site_rows, "se")
    positions, weights = np.arange(len(site_rows)), 1 / (errors**2 + pooled["tau2"])
    axes.errorbar(
        estimates,
        positions,
        xerr=NORMAL_QUANTILE * errors,
        fmt="none",
        color="#555555",
        linewidth=1,
    )
    axes.scatter(
        estimates, positions, 60 * weights / weights.max(), "#555555", marker="s", linewidths=0
    )
    meta_position, pooled_position = len(site_rows) + 0.5, len(site_rows) + 1.5
    half_width = NORMAL_QUANTILE * pooled["meta_se"]
    axes.errorbar(pooled["meta_estimate"], meta_position, xerr=half_width, **META_STYLE)
    half_width = pooled["estimate_high"] - pooled["estimate"]
    axes.errorbar(pooled["estimate"], pooled_position, xerr=half_width, **POOLED_STYLE)
    names = [f"{shorten_name(row['site'])} ({row['people']:,})" for row in site_rows]
    ticks = [*positions, meta_position, pooled_position]
    axes.set_yticks(ticks, [*names, "Meta-analysis", "Pooled"], fontsize=9)
    axes.axvline(0, color="#333333", linewidth=0.8)
    axes.set_title(shorten_name(pooled["feature"]), fontsize=10.5)
    axes.set(xlabel=f"{COLUMN_TITLES['estimate']}, with 95% interval", ylim=(ticks[-1] + 0.8, -0.8))


def plot_volcano(rows: list[Row], column: str, axes: "Axes") -> None:
    """Plot each feature's p value against its `column`, and name the clearest features."""
    values, heights = get_column(rows, column), -np.log10(get_column(rows, "p").clip(min=1e-300))
    area = 4 if len(rows) > 500 else 14
    for mask, style in _split_by_significance(rows):
        axes.scatter(values[mask], heights[mask], area, linewidths=0, rasterized=True, **style)
    axes.axvline(0, color="#333333", linewidth=0.8)
    axes.set_xlabel(COLUMN_TITLES[column])
    axes.set_ylabel("\u2212log\u2081\u2080 p", loc="bottom")  # below the features' names
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, markerscale=2)
    axes.locator_params("x", nbins=5)
    clearest = np.argsort(-heights, kind="stable")[:MAX_VOLCANO_LABELS]
    for is_right in (False, True):
        indices = clearest[(values[clearest] > 0) == is_right]
        names = [shorten_name(rows[index]["feature"]) for index in indices]
        _annotate_points(names, values[indices], heights[indices], is_right, axes)


def _annotate_points(
    names: list[str], values: np.ndarray, heights: np.ndarray, is_right: bool, axes: "Axes"
) -> None:
    """Write `names` in a column beside `axes`, each near its point's height, without overlap."""
    (bottom, top), position = axes.get_ylim(), np.inf
    leader = {
        "arrowstyle": "-",
        "color": "#aaaaaa",
        "linewidth": 0.5,
        "relpos": (1 - is_right, 0.5),
    }
    for index, name in enumerate(names):
        min_position = LABEL_SPACING * (len(names) - index)
        position = min((heights[index] - bottom) / (top - bottom), position - LABEL_SPACING)
        position = max(position, min_position)
        axes.annotate(
            name,
            (values[index], heights[index]),
            (1.01 if is_right else -32, position),
            textcoords=("axes fraction" if is_right else "axes points", "axes fraction"),
            fontsize=8,
            horizontalalignment="left" if is_right else "right",
            verticalalignment="center",
            arrowprops=leader,
        )


def plot_matrix(rows: list[Row], scans: Layout, axes: "Axes") -> None:
    """Plot every connection's t below the diagonal, and that of the significant ones above it."""
    t, upper_indices = get_column(rows, "t"), np.triu_indices(scans.side, 1)
    matrix = np.full((scans.side, scans.side), np.nan)
    matrix.T[upper_indices] = t
    matrix[upper_indices] = np.where(get_column(rows, "q") < FALSE_DISCOVERY_RATE, t, np.nan)
    limit = np.abs(np.nan_to_num(t)).max() or 1
    extent = 0.5, scans.side + 0.5, scans.side + 0.5, 0.5  # regions are numbered from 1
    image = axes.imshow(
        matrix, "PuOr_r", vmin=-limit, vmax=limit, interpolation="nearest", extent=extent
    )
    axes.figure.colorbar(image, ax=axes, label="t", shrink=0.8)
    if scans.side <= MAX_LABELLED_REGIONS:
        ticks = range(1, scans.side + 1)
        names = [str(name)[:20] for name in scans.names or ticks]
        axes.set_xticks(ticks, names, rotation=90, fontsize=8)
        axes.set_yticks(ticks, names, fontsize=8)
    else:
        axes.set(xlabel="Region, in the atlas's order", ylabel="Region")


def _split_by_significance(rows: list[Row]) -> list[tuple[np.ndarray, dict[str, Any]]]:
    """Return a mask of `rows` and a style for the other features, and for the significant ones."""
    is_significant = get_column(rows, "q") < FALSE_DISCOVERY_RATE
    return [
        (~is_significant, {"label": "others", "color": "#999999"}),
        (is_significant, {"label": f"q < {FALSE_DISCOVERY_RATE}", "color": "#0072B2"}),
    ]


def get_column(rows: list[Row], name: str) -> np.ndarray:
    """Return the numbers in the column `name`, which are NaN where it is empty or absent."""
    return np.array([row.get(name) for row in rows], float)


def shorten_name(name: str) -> str:
    """Return `name`, without its middle if it exceeds `MAX_NAME_LENGTH`."""
    half_length = MAX_NAME_LENGTH // 2
    return (
        name if len(name) <= MAX_NAME_LENGTH else f"{name[:half_length]}\u2026{name[-half_length:]}"
    )


def split_axes(axes: "Axes", panel_count: int, column_count: int) -> list["Axes"]:
    """Replace `axes`, which fills its figure, by a grid of `panel_count` panels."""
    figure, row_count = axes.figure, -(-panel_count // column_count)
    axes.remove()
    grid = figure.add_gridspec(row_count, column_count)
    return [figure.add_subplot(grid[index]) for index in range(panel_count)]
