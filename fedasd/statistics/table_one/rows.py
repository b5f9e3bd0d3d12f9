"""The rows of table1.csv, from summaries that either mechanism's estimator provides."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedasd.statistics.table_one.variables import Variable

Row = dict[str, Any]
# By category, or by None for a numeric variable: each group's columns.
Summaries = dict[str | None, list[Row]]

OVERALL = "overall"
SITE_TABLE = "table1_by_site"
SUMMARY_COLUMNS = ("people", "n", "missing", "mean", "sd", "median", "q1", "q3", "share")
QUARTILE_COLUMNS, QUARTILE_FRACTIONS = ("q1", "median", "q3"), (0.25, 0.5, 0.75)
SIGNIFICANT_DIGIT_COUNT = 3  # of the spread, to which an exact table is shown
MAX_DECIMAL_COUNT = 10


def build_variable_rows(
    variable: Variable, group_sizes: Mapping[str, int], summaries: Summaries
) -> list[Row]:
    """Return the rows of `variable`, overall and then by class, with standardised differences."""
    rows = build_group_rows("group", variable, group_sizes, summaries)
    differences = {
        category: _compute_standardised_difference(groups[1:])
        for category, groups in summaries.items()
    }
    return [
        row | {"smd": None if row["group"] == OVERALL else differences[row["category"]]}
        for row in rows
    ]


def build_group_rows(
    group_column: str, variable: Variable, group_sizes: Mapping[str, int], summaries: Summaries
) -> list[Row]:
    """Return a row for each category of `variable` and each group of `group_sizes`."""
    return [
        {"variable": variable.name, "category": category, group_column: group}
        | dict.fromkeys(SUMMARY_COLUMNS)
        | {"people": size, **summary}
        for category, groups in summaries.items()
        for (group, size), summary in zip(group_sizes.items(), groups, strict=True)
    ]


def count_decimals(scale: np.ndarray | float, digit_count: int) -> np.ndarray:
    """Return the decimals that show `digit_count` significant digits of `scale`, or of 1 for 0."""
    exponents = np.floor(np.log10(np.where(np.greater(scale, 0), scale, 1)))
    return np.clip(digit_count - 1 - exponents, 0, MAX_DECIMAL_COUNT).astype(int)


def count_quartile_decimals(
    sd: np.ndarray, q1: np.ndarray, q3: np.ndarray, digit_count: int = SIGNIFICANT_DIGIT_COUNT
) -> np.ndarray:
    """Return the decimals to show. A skewed variable's quartiles are far closer than its SD."""
    scale = np.where(sd > 0, sd, np.abs(q3))
    return count_decimals(np.where(q3 > q1, np.minimum(scale, q3 - q1), scale), digit_count)


def _compute_standardised_difference(summaries: list[Row]) -> float | None:
    """Return the second group's mean minus the first's, or among more, the largest in size."""
    if len(summaries) < 2:
        return None
    means, sds, shares = (
        np.array([summary.get(name) for summary in summaries], float)
        for name in ("mean", "sd", "share")
    )
    is_category = "share" in summaries[0]
    means, variances = (shares, shares * (1 - shares)) if is_category else (means, sds**2)
    first, second = np.triu_indices(len(means), 1)
    pooled_sds = np.sqrt((variances[first] + variances[second]) / 2)
    if not (pooled_sds > 0).all():
        return None
    differences = (means[second] - means[first]) / pooled_sds
    return float(differences[0] if len(means) == 2 else np.abs(differences).max())
