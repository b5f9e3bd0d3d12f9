"""Detection of columns and sites that leak the label."""

from collections.abc import Iterable

import numpy as np

from fedasd.cohort import Cohort, binarize_outcome
from fedasd.data.diagnostics import LEAKAGE_ACCURACY_THRESHOLD, SITE_CONFOUNDING_WARNING
from fedasd.data.tables.column import Column
from fedasd.data.tables.names import TOTAL_SCORE_NAMES, get_canonical_name
from fedasd.tabulation import count_cells

MIN_ROW_COUNT = 20  # a pattern in fewer rows is not evidence
SIGNIFICANCE_LEVEL = 1e-6
MAX_PURITY_CATEGORIES = 10  # columns with more values are not tested for single-class values
PREDICTS_LABEL_MESSAGE = "predicts the label almost perfectly"


def find_label_leakage(
    columns: Iterable[Column], outcome: np.ndarray, item_sum: np.ndarray | None = None
) -> dict[Column, str]:
    """Map each of `columns` that may leak `outcome` to a description of the leak."""
    outcome = binarize_outcome(outcome)
    descriptions = {column: _describe_leakage(column, outcome, item_sum) for column in columns}
    return {column: description for column, description in descriptions.items() if description}


def check_site_confounding(cohort: Cohort) -> tuple[str, ...]:
    """Return a warning if the site almost determines the label, and otherwise an empty tuple."""
    outcome = binarize_outcome(cohort.outcome)
    counts = count_rows_by_class(cohort.sites, outcome, len(cohort.site_names))
    return (SITE_CONFOUNDING_WARNING,) if _is_label_predictable(counts) else ()


def count_rows_by_class(codes: np.ndarray, outcome: np.ndarray, code_count: int) -> np.ndarray:
    """Count the labelled rows by code and class, into an array of shape (code_count, 2)."""
    is_labelled = ~np.isnan(outcome)
    return count_cells((code_count, 2), codes[is_labelled], outcome[is_labelled].astype(int))


def compute_two_sided_auc(counts: np.ndarray) -> float:
    """Compute max(AUC, 1 - AUC) from class `counts` of shape (values, 2), sorted by value."""
    negatives_below = counts[:, 0].cumsum() - counts[:, 0] / 2
    auc = negatives_below @ counts[:, 1] / max(counts.sum(axis=0).prod(), 1)
    return max(auc, 1 - auc)


def _describe_leakage(
    column: Column, outcome: np.ndarray, item_sum: np.ndarray | None
) -> str | None:
    numbers, name = column.numeric_values, get_canonical_name(column.name)
    # A total score may be unique in each row, and its extreme values may occur in one class only.
    is_total_score = name in TOTAL_SCORE_NAMES or (
        item_sum is not None and np.mean(numbers[column.codes] == item_sum) > 0.9
    )
    if name == "id" or (_is_row_identifier(column) and not is_total_score):
        return "is an identifier"
    counts = count_rows_by_class(column.codes, outcome, len(numbers))
    class_sizes = counts.sum(axis=0)
    is_separating = (
        column.is_numeric
        and class_sizes.min() >= MIN_ROW_COUNT / 2
        and compute_two_sided_auc(counts[np.argsort(numbers)])
        >= (1 + LEAKAGE_ACCURACY_THRESHOLD) / 2
    )
    if is_separating or _is_label_predictable(counts):
        return PREDICTS_LABEL_MESSAGE
    if is_total_score or len(counts) > MAX_PURITY_CATEGORIES:
        return None
    is_significant = (class_sizes / max(class_sizes.sum(), 1)) ** counts < SIGNIFICANCE_LEVEL
    is_pure = (counts[:, ::-1] == 0) & (counts >= MIN_ROW_COUNT) & is_significant
    if not is_pure.any():
        return None
    return f"has a value that occurs in {counts[is_pure].max()} rows, all of one class"


def _is_row_identifier(column: Column) -> bool:
    """Return whether the values are unique, and are either text or integers in a narrow range."""
    numbers, row_count = column.numeric_values, len(column.codes)
    if not len(numbers) == row_count >= MIN_ROW_COUNT:
        return False
    return not column.is_numeric or (
        (numbers == numbers.round()).all() and np.ptp(numbers) < 2 * row_count
    )


def _is_label_predictable(counts: np.ndarray) -> bool:
    """Return whether a lookup from value to class has an almost perfect balanced accuracy."""
    class_sizes = counts.sum(axis=0)
    if class_sizes.min() < MIN_ROW_COUNT / 2 or len(counts) > class_sizes.sum() / 10:
        return False
    return (counts / class_sizes).max(axis=1).sum() / 2 >= LEAKAGE_ACCURACY_THRESHOLD
