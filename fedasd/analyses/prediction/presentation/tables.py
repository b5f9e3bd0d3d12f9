"""The tables of results, for the page and for the terminal."""

from collections.abc import Sequence

from fedasd.analyses.document import (
    Point,
    Row,
    TextTable,
    build_swept_columns,
    collect_table_rows,
    format_decimal,
    format_interval,
    get_point_family,
)
from fedasd.analyses.prediction.arms import ARMS, FEDERATED
from fedasd.analyses.prediction.presentation.labels import (
    get_arm_label,
    get_inline_title,
    get_short_title,
)
from fedasd.analyses.sweeps import describe_point, group_replicates
from fedasd.evaluation.estimates import get_row_interval
from fedasd.families import Family
from fedasd.families.metrics import Metric
from fedasd.study.files import EPSILON_KEY

TERMINAL_INTERVAL_COUNT = 2  # more columns with an interval would not fit a line


def has_within_site_metrics(points: list[Point]) -> bool:
    """Return whether any point's clients are real sites or skewed, and were evaluated apart."""
    return any(point.get("within_site") for point in points)


def list_leading_metrics(points: list[Point]) -> list[Metric]:
    """Return the metrics that are plotted, starting with the within-site one if it applies."""
    family = get_point_family(points[0])
    within_site = [family.within_site_metric] if has_within_site_metrics(points) else []
    return _select_measured_metrics([*within_site, *family.headline_metrics], points)


def build_terminal_table(points: list[Point]) -> TextTable:
    """Return one row of results.csv for each point and arm."""
    swept, results = points[0]["swept"], collect_table_rows(points, "results")
    model = ["model"] if "model.kind" in swept else []
    epsilon = ["epsilon"] if results[0].get("epsilon") and EPSILON_KEY not in swept else []
    keys = ["clients", "method", *model, *build_swept_columns(swept), *epsilon, "arm", "n"]
    leading = list_leading_metrics(points)
    with_interval = leading[:TERMINAL_INTERVAL_COUNT]
    titles = {metric.name: metric.name.upper() for metric in leading[TERMINAL_INTERVAL_COUNT:]}
    for metric in _list_secondary_metrics(points):
        titles[metric.name] = get_short_title(metric).lower()
    results = [
        row | {"n": f"≈ {row['n']}"} if row.get("epsilon") and row["arm"] == FEDERATED.name else row
        for row in results
    ]
    rows = [
        [
            *("-" if row[key] is None else row[key] for key in keys),
            *(format_interval(get_row_interval(row, metric.name)) for metric in with_interval),
            *(format_decimal(row[name]) for name in titles),
        ]
        for row in results
    ]
    interval_titles = [f"{get_inline_title(metric)} (95%)" for metric in with_interval]
    return TextTable([*keys, *interval_titles, *titles.values()], rows)


def build_arm_table(points: list[Point]) -> TextTable:
    """Return one row for each setting and arm, summarised over the seeds."""
    leading, secondary = list_leading_metrics(points), _list_secondary_metrics(points)
    groups, rows, emphasised = group_replicates(points), list[list[str]](), []
    for replicates in groups:
        point = replicates.points[0]
        for index, arm in enumerate(point["arms"]):
            if arm == FEDERATED.name:
                emphasised.append(len(rows))
            values = (replicates.compute_estimate(arm, metric.name)[0] for metric in secondary)
            rows.append(
                [
                    describe_point(point, points) if index == 0 else "",
                    get_arm_label(ARMS[arm], point),
                    *(replicates.format_estimate(arm, metric.name) for metric in leading),
                    *map(format_decimal, values),
                ]
            )
    titles = [*(metric.title for metric in leading), *map(get_short_title, secondary)]
    start = 1 if len(groups) == 1 else 0  # one group has no setting to show
    return TextTable(["Setting", "Arm", *titles][start:], [row[start:] for row in rows], emphasised)


def format_stratum_cells(row: Row, metrics: Sequence[Metric]) -> list[str]:
    """Format the `metrics` in a row of subgroups.csv. A suppressed row has no `n`."""
    intervals = (get_row_interval(row, metric.name) for metric in metrics)
    return [format_interval(interval) if row["n"] else "-" for interval in intervals]


def list_class_counts(row: Row, family: Family) -> list[int]:
    """Return the count of each class in a row of site_counts.csv."""
    return [row[name] for name in family.class_names]


def format_odds_ratio(row: Row) -> str:
    """Format a row of odds_ratios.csv with enough digits that the interval's ends differ."""
    _, low, high = interval = row["ratio"], row["ratio_low"], row["ratio_high"]
    digit_count = next((n for n in range(3, 12) if (high - low) / high > 10.0 ** (2 - n)), 12)
    return "{} ({} to {})".format(*(f"{end:#.{digit_count}g}".rstrip(".") for end in interval))


def _list_secondary_metrics(points: list[Point]) -> list[Metric]:
    return _select_measured_metrics([*get_point_family(points[0]).secondary_metrics], points)


def _select_measured_metrics(metrics: list[Metric], points: list[Point]) -> list[Metric]:
    """Drop the `metrics` that no arm has, since a private test releases only some."""
    names = {name for point in points for record in point["arms"].values() for name in record}
    return [metric for metric in metrics if metric.name in names]
