"""Table 1, formatted as a paper prints it. Every page that has table1.csv shows it."""

from math import isclose

import numpy as np

from fedasd.analyses.document import (
    MAX_DISPLAYED_ROWS,
    Point,
    Row,
    TextTable,
    format_sentence_case,
    get_class_labels,
)
from fedasd.statistics.table_one.rows import (
    MAX_DECIMAL_COUNT,
    OVERALL,
    SIGNIFICANT_DIGIT_COUNT,
    SITE_TABLE,
    count_decimals,
    count_quartile_decimals,
)
from fedasd.statistics.table_one.variables import get_label_name

SUPPRESSED, NO_VALUES = "not shown", "-"
MAX_SITE_COLUMNS = 5
NOISY_DIGIT_COUNT = 2

# One variable's rows, by category and then by column. A numeric variable's category is None.
VariableRows = dict[str | None, dict[str, Row]]


def build_participant_table(point: Point) -> TextTable:
    """Return Table 1, with a column for everyone, one for each class, and the SMD."""
    rows, labels = point["tables"]["table1"], get_class_labels(point)
    headers = {
        group: format_sentence_case(labels.get(group, group)) + _format_group_size(point, group)
        for group in dict.fromkeys([OVERALL, *(row["group"] for row in rows)])
    }
    return _build_table(_index_rows(rows, "group"), headers, has_smd=len(headers) > 2)


def build_site_tables(point: Point) -> list[TextTable]:
    """Return Table 1 by site, if the point has it, in parts that fit the width of a page."""
    rows, labels = point["tables"].get(SITE_TABLE, []), get_class_labels(point)
    variables = _index_rows(rows, "site")
    if classes := variables.get(name := get_label_name(point["study"]["data"]["label"])):
        variables[name] = {key and labels.get(key, key): sites for key, sites in classes.items()}
    headers = list(
        {row["site"]: row["site"] + _format_size(point, row["people"]) for row in rows}.items()
    )
    return [
        _build_table(variables, dict(headers[start : start + MAX_SITE_COLUMNS]), has_smd=False)
        for start in range(0, len(headers), MAX_SITE_COLUMNS)
    ]


def _index_rows(rows: list[Row], group_column: str) -> dict[str, VariableRows]:
    variables: dict[str, VariableRows] = {}
    for row in rows:
        categories = variables.setdefault(row["variable"], {})
        categories.setdefault(row["category"], {})[row[group_column]] = row
    return variables


def _build_table(
    variables: dict[str, VariableRows], headers: dict[str, str], has_smd: bool
) -> TextTable:
    """Return the first `MAX_DISPLAYED_ROWS` variables, with a column for each key of `headers`."""
    header = ["Variable", *headers.values(), *["SMD"] * has_smd]
    lines = [
        line
        for name, categories in list(variables.items())[:MAX_DISPLAYED_ROWS]
        for line in _format_variable(name, categories, list(headers))
    ]
    if len(variables) > MAX_DISPLAYED_ROWS:
        lines.append([f"and {len(variables) - MAX_DISPLAYED_ROWS:,} more", *[""] * len(header)])
    return TextTable(header, [line[: len(header)] for line in lines])


def _format_size(point: Point, size: int) -> str:
    return f" (N {'≈' if point['tables'].get('class_counts') else '='} {size:,})"


def _format_group_size(point: Point, group: str) -> str:
    """Format the size of `group`. A run that has no column `people` implies it, or omits it."""
    rows = [row for row in point["tables"]["table1"] if row["group"] == group]
    sizes = [row["people"] for row in rows if "people" in row]
    if noisy_counts := point["tables"].get("class_counts"):
        sizes.append(sum(row["people"] for row in noisy_counts if group in (OVERALL, row["group"])))
    for categories in _index_rows(rows, "group").values():
        rows = [rows_by_group[group] for rows_by_group in categories.values()]
        if None not in (counts := [rows[0]["missing"], *(row["n"] for row in rows)]):
            sizes.append(round(sum(counts)))
    return _format_size(point, sizes[0]) if sizes else ""


def _format_variable(name: str, categories: VariableRows, groups: list[str]) -> list[list[str]]:
    """Return one variable's lines, each with a title, a cell for each group, and the SMD."""
    lines = []
    for category, rows_by_group in categories.items():
        rows = [rows_by_group[group] for group in groups]
        smd = "" if rows[-1].get("smd") is None else f"{rows[-1]['smd']:+z.2f}"
        if category is not None:
            lines.append([f"{name}: {category}", *map(_format_fraction, rows), smd])
        elif _is_indicator(list(rows_by_group.values())):
            lines.append([f"{name} = 1", *map(_format_indicator, rows), smd])
        else:
            statistic = "mean" if "mean_low" in rows[0] else "mean (SD)"
            lines.append([f"{name}, {statistic}", *_format_means(rows), smd])
            lines.append([f"{name}, median (quartiles)", *_format_medians(rows), ""])
    if any(map(_has_missing_values, rows)):
        lines.append([f"{name}, missing", *map(_format_missing_count, rows), ""])
    return lines


def _is_indicator(rows: list[Row]) -> bool:
    """Return whether the exact summaries in `rows` are those of a variable that is 0 or 1."""
    rows = [row for row in rows if row["mean"] is not None and "mean_low" not in row]
    return bool(rows) and all(
        isclose(
            row["sd"] ** 2 * (row["n"] - 1) / row["n"],
            row["mean"] * (1 - row["mean"]),
            rel_tol=1e-6,
            abs_tol=1e-12,
        )
        for row in rows
    )


def _format_empty_cell(row: Row) -> str:
    return NO_VALUES if row["n"] == 0 else SUPPRESSED


def _has_missing_values(row: Row) -> bool:
    """Return whether the count is positive, and with noise, by about three SDs."""
    count = row["missing"] or 0
    return 3 * (row.get("missing_low", count) or 0) > count


def _format_missing_count(row: Row) -> str:
    if "missing_low" in row:
        return f"{row['missing']:,} ({row['missing_low']:,} to {row['missing_high']:,})"
    return f"{row['missing']:,}"


def _format_indicator(row: Row) -> str:
    if row["mean"] is None:
        return _format_empty_cell(row)
    count = round(row["n"] * row["mean"])
    return f"{count:,} ({count / row['n']:.1%})"


def _format_fraction(row: Row) -> str:
    if row["share"] is None:
        return _format_empty_cell(row)
    if "share_low" in row:
        return f"{row['share']:.0%} ({row['share_low']:.0%} to {row['share_high']:.0%})"
    return f"{row['n']:,.{int(row['n'] % 1 > 0)}f} ({row['share']:.1%})"


def _format_means(rows: list[Row]) -> list[str]:
    """Format a line's cells with the same decimals, which follow from the smallest spread."""
    if "mean_low" in rows[0]:
        template, columns = "{} ({} to {})", ["mean", "mean_low", "mean_high"]
    else:
        template, columns = "{} ({})", ["mean", "sd"]
    shown_rows = [row for row in rows if row["mean"] is not None]
    spreads = [row["sd"] or row.get("mean_high", 0) - row.get("mean_low", 0) for row in shown_rows]
    scale = min(filter(None, spreads or [1]), default=None) or abs(shown_rows[0]["mean"])
    decimal_count = int(count_decimals(scale, _get_digit_count(rows[0])))
    return [_format_cell(template, row, columns, decimal_count) for row in rows]


def _format_medians(rows: list[Row]) -> list[str]:
    """Format a line's cells with the same decimals, unless their spreads differ widely."""
    columns = ["median", "q1", "q3"]
    values = np.array([[row[column] for column in columns] for row in rows], float)
    sds, is_shown = np.array([row["sd"] or 0 for row in rows]), ~np.isnan(values[:, 0])
    decimal_counts = count_quartile_decimals(
        sds, values[:, 1], values[:, 2], _get_digit_count(rows[0])
    )
    min_count = decimal_counts[is_shown].min(initial=MAX_DECIMAL_COUNT)
    decimal_counts[decimal_counts == min_count + 1] = min_count
    exact_count = MAX_DECIMAL_COUNT  # beyond this, every digit is 0
    while exact_count and np.array_equal(values.round(exact_count - 1), values, equal_nan=True):
        exact_count -= 1
    return [
        _format_cell("{} ({} to {})", row, columns, min(count, exact_count))
        for row, count in zip(rows, decimal_counts.tolist(), strict=True)
    ]


def _get_digit_count(row: Row) -> int:
    return NOISY_DIGIT_COUNT if "mean_low" in row else SIGNIFICANT_DIGIT_COUNT


def _format_cell(template: str, row: Row, columns: list[str], decimal_count: int) -> str:
    if row[columns[0]] is None:
        return _format_empty_cell(row)
    return template.format(*(f"{row[column]:z,.{decimal_count}f}" for column in columns))
