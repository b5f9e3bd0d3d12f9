"""Plots of one model's training and test, from the points in run.json."""

from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from fedasd.analyses.document import Point, Row, format_decimal, get_class_labels, get_point_family
from fedasd.analyses.prediction.arms import ARMS, FEDERATED, LOCAL, PERSONALISED
from fedasd.analyses.prediction.presentation.labels import format_point_label, get_arm_label
from fedasd.analyses.prediction.presentation.sweep_figures import split_intervals
from fedasd.evaluation.estimates import get_row_interval
from fedasd.families.metrics import Metric
from fedasd.families.score_histograms import DECISION_THRESHOLDS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_CURVES = 8
COLOURS = list(dict.fromkeys(arm.colour for arm in ARMS.values()))[:MAX_CURVES]
LINE_STYLES = ("-", "--", ":", "-.")
DIAGONAL_STYLE: dict[str, Any] = {"color": "#bbbbbb", "linewidth": 0.8, "zorder": 0}


def plot_training_loss(points: list[Point], axes: "Axes") -> None:
    """Plot the final model's training loss for the first `MAX_CURVES` points."""
    for point, style in _get_point_styles(points):
        losses = point["curve"]
        if point["study"]["training"]["method"] == "exact":  # its line search rejects some trials
            losses = np.minimum.accumulate(losses)
        axes.plot(np.arange(len(losses)) + 1, losses, **style)
    axes.set(xlabel="Round, or exchange of the exact fit", ylabel="Training loss per person")
    axes.set_ylim(bottom=0)
    _format_round_axes(axes)


def plot_round_metric(points: list[Point], axes: "Axes") -> None:
    """Plot a test metric after each round for the first `MAX_CURVES` points."""
    family = get_point_family(points[0])
    metric = family.primary_metric
    if metric not in family.round_metrics:
        metric = family.round_metrics[0]
    for point, style in _get_point_styles(points):
        curve = [[row["round"], row[metric.name]] for row in point["tables"]["rounds"]]
        axes.plot(*np.array(curve, float).T, **style)
    axes.set(xlabel="Round", ylabel=f"{metric.title} on the test people")
    bottom, top = axes.get_ylim()
    axes.set_ylim(min(bottom, top - 0.1), top)  # so that noise does not look like a trend
    _format_round_axes(axes)


def plot_roc_curves(point: Point, axes: "Axes") -> None:
    """Plot each arm's ROC curve."""
    for record, style in _get_arm_styles(point):
        style["label"] += f", AUC {format_decimal(record['auc'][0])}"
        false_positive_rates = np.linspace(0, 1, len(record["roc"]))
        axes.plot([0, *false_positive_rates], [0, *record["roc"]], markersize=0, **style)
    _format_unit_square(axes, "1 \u2212 specificity", "Sensitivity")


def plot_calibration_curves(point: Point, axes: "Axes") -> None:
    """Plot each arm's observed fraction of the positive class against its predicted one."""
    for record, style in _get_arm_styles(point, "calibration"):
        curve = ([row[key] for row in record["calibration"]] for key in ("predicted", "observed"))
        axes.plot(*curve, markersize=4, **style)
    positive_label = get_class_labels(point)["positive"][:30]
    _format_unit_square(axes, "Predicted probability", f"Fraction labelled {positive_label}")


def plot_decision_curves(point: Point, axes: "Axes") -> None:
    """Plot each arm's net benefit, with that of referring everyone and nobody."""
    prevalence = point["arms"][FEDERATED.name]["prevalence"]
    odds = DECISION_THRESHOLDS / (1 - DECISION_THRESHOLDS)
    refer_all = prevalence - (1 - prevalence) * odds
    axes.plot(DECISION_THRESHOLDS, refer_all, color="#999999", linewidth=1, label="refer everyone")
    axes.axhline(0, color="#999999", linewidth=1, linestyle="--", label="refer nobody")
    for record, style in _get_arm_styles(point):
        axes.plot(DECISION_THRESHOLDS, record["net_benefit"], markersize=0, **style)
    limits = -0.15 * prevalence, 1.35 * prevalence
    axes.set(xlabel="Threshold probability", ylabel="Net benefit", xlim=(0, 1), ylim=limits)
    axes.legend(loc="upper right", ncols=2, columnspacing=1)


def plot_binned_predictions(point: Point, axes: "Axes") -> None:
    """Plot the mean of a continuous label against the mean prediction, in bins of the latter."""
    bins, label = point["by_prediction"], (point["study"]["data"]["label"] or "label")[:40]
    predicted, observed, row_counts = (
        np.array([row[key] for row in bins]) for key in ("predicted", "observed", "n")
    )
    areas = 15 + 200 * row_counts / row_counts.max(initial=1)
    axes.scatter(predicted, observed, areas, FEDERATED.colour)
    origin = predicted[0] if bins else 0
    axes.axline((origin, origin), slope=1, **DIAGONAL_STYLE)
    axes.set(xlabel=f"Predicted {label} (larger dots hold more people)", ylabel=f"Observed {label}")


def plot_confusion_matrix(point: Point, axes: "Axes") -> None:
    """Plot the fraction of each true class that was predicted as each class."""
    fractions = np.nan_to_num(np.array(point["confusion"], float))
    names = [name[:20] for name in get_class_labels(point).values()]
    font_size = 10 if len(names) < 9 else 6
    axes.imshow(fractions, "Blues", vmin=0, vmax=1)
    for (row, column), fraction in np.ndenumerate(fractions):
        text, colour = f"{fraction:.0%}", "white" if fraction > 0.6 else "black"
        axes.text(column, row, text, ha="center", va="center", color=colour, size=font_size)
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Predicted", ylabel="True class")


def plot_site_metric(point: Point, metric: Metric, overall_metric: Metric, axes: "Axes") -> None:
    """Draw a forest plot of `metric` by site and arm, with each arm's `overall_metric` dotted."""
    row_counts = {row["site"]: row["n"] for row in point["tables"]["sites"]}
    ticks = {site: tick for tick, site in enumerate(row_counts)}
    arms = [arm for arm in (FEDERATED, PERSONALISED, LOCAL) if arm.name in point["arms"]]
    for index, arm in enumerate(arms):
        rows = [row for row in point["tables"]["sites"] if row["arm"] == arm.name]
        values, errors = split_intervals([get_row_interval(row, metric.name) for row in rows])
        offset = 0.7 * ((index + 0.5) / len(arms) - 0.5)
        positions = [ticks[row["site"]] + offset for row in rows]
        style: dict[str, Any] = {"fmt": arm.marker, "color": arm.colour, "linewidth": 1}
        axes.errorbar(values, positions, xerr=errors, label=get_arm_label(arm, point), **style)
        if (overall := point["arms"][arm.name][overall_metric.name][0]) is not None:
            axes.axvline(overall, color=arm.colour, linewidth=0.8, linestyle=":")
    tick_labels = [f"{site[:28]} ({row_count})" for site, row_count in row_counts.items()]
    axes.set_yticks(range(len(ticks)), tick_labels)
    axes.set(xlabel=f"{metric.title}, with 95% interval", ylim=(len(ticks) - 0.4, -0.6))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(arms))


def _get_point_styles(points: list[Point]) -> list[tuple[Point, Row]]:
    """Pair each of the first `MAX_CURVES` points with the keywords of its line."""
    return [
        (point, {"label": format_point_label(point), "color": colour, "linestyle": line_style})
        for point, colour, line_style in zip(points, COLOURS, cycle(LINE_STYLES))
    ]


def _get_arm_styles(point: Point, curve_name: str = "roc") -> list[tuple[Row, Row]]:
    """Pair the record of each arm that has the curve with the keywords of its line."""
    arms = [ARMS[name] for name, record in point["arms"].items() if curve_name in record]
    return [
        (
            point["arms"][arm.name],
            {
                "label": get_arm_label(arm, point),
                "color": arm.colour,
                "marker": arm.marker,
                "linestyle": line_style,
            },
        )
        for arm, line_style in zip(arms, cycle(LINE_STYLES))
    ]


def _format_round_axes(axes: "Axes") -> None:
    axes.locator_params(axis="x", integer=True)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _format_unit_square(axes: "Axes", x_label: str, y_label: str) -> None:
    axes.plot([0, 1], [0, 1], **DIAGONAL_STYLE)
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.legend(loc="lower right")
