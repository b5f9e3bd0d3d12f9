"""Selection of the columns that tell which rows are of one person."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from fedasd.cohort import binarize_outcome, count_distinct
from fedasd.data.label_leakage import compute_two_sided_auc, count_rows_by_class
from fedasd.data.labels import is_abide
from fedasd.data.tables.column import TEXT_DTYPE, Column
from fedasd.data.tables.key_columns import (
    MAX_VISIT_COUNT,
    factorize_column,
    factorize_person_ids,
    match_id_names,
    remove_visits,
)
from fedasd.data.tables.names import TOTAL_SCORE_NAMES, get_canonical_name
from fedasd.data.tables.table import Table
from fedasd.study import Data

MIN_INFERRED_ID_COUNT = 10  # distinct values
Z_THRESHOLD = 4.0
_ID_SUFFIX = re.compile(r"(?<=\d)(?:[\W_]+[^\W_]+|[^\W\d_]{1,2}\d?)$")


@dataclass(frozen=True)
class IdColumns:
    """The columns that link a table's rows."""

    persons: list[Column]  # rows that are equal in any of these are one person
    clusters: list[Column] = field(default_factory=list)  # these link rows as data.group does
    inferences: list[str] = field(default_factory=list)  # which a centre must reject


def select_id_columns(
    table: Table,
    data: Data,
    named_columns: list[Column],
    unused_columns: list[Column],
    outcome: np.ndarray,
    is_private: bool,
) -> IdColumns:
    """Select `data.id`, or else the `named_columns`. Infer ids only if none of those repeats.

    An id that never repeats may number the visits, and not the persons. In a private study a
    second column is an inference, since it could join two persons, who are then clipped as one.
    """
    is_declared = bool(data.id and table.match_columns(data.id)) or (is_private and is_abide(table))
    ids = named_columns[:1] if is_declared else named_columns
    inferred = []
    if all(count_distinct(factorize_person_ids(column, None)) == len(table) for column in ids):
        stems = [_remove_suffixes(column) for column in ids if column.is_text]
        inferred = infer_id_columns(stems if is_declared else stems + unused_columns, outcome)
        if is_declared and not is_private:
            return IdColumns(ids, named_columns[1:] + inferred)
    if not is_private:
        return IdColumns(ids + inferred)
    inferences = [
        f"the column {column.name!r} repeats as an id does. Give each person one id, and name "
        "that column in data.id"
        for column in inferred
    ]
    header_columns = match_id_names(table)
    if not is_declared and (len(header_columns) > 1 or header_columns != named_columns):
        names = " or ".join(repr(column.name) for column in header_columns)
        inferences.append(
            f"it is unclear whether {names} identifies a person. Set data.id, or rename the "
            "column if it does not"
        )
    inferences += [
        f"the column {column.name!r} has one id in very many rows. Clear those cells"
        for column in ids
        if (factorize_person_ids(column, None) != factorize_column(remove_visits(column))).any()
    ]
    return IdColumns(ids + inferred, inferences=inferences)


def infer_id_columns(columns: Iterable[Column], outcome: np.ndarray) -> list[Column]:
    """Return the `columns` that have many values, each repeated in a few rows of one class."""
    outcome = binarize_outcome(outcome)
    return [column for column in columns if _is_id_like(column, outcome)]


def _remove_suffixes(column: Column) -> Column:
    """Return the id `column` without the last part of each id, such as the `_2` of `P001_2`."""
    stems = [_ID_SUFFIX.sub("", identifier) for identifier in column.stripped_values]
    values, inverse = np.unique(stems, return_inverse=True)
    name = f"{column.name} without its suffix"
    return replace(column, name=name, values=values.astype(TEXT_DTYPE), codes=inverse[column.codes])


def _is_id_like(column: Column, outcome: np.ndarray) -> bool:
    has_repeats = MIN_INFERRED_ID_COUNT <= len(column.values) < len(outcome)
    if not has_repeats or get_canonical_name(column.name) in TOTAL_SCORE_NAMES:
        return False
    counts = count_rows_by_class(column.codes, outcome, len(column.values))
    repeat_counts = counts[column.is_value_present & (counts.sum(axis=1) > 1)]  # (values, 2)
    # A clinical score is often recorded for one class only, whereas every row has an id.
    is_complete = (
        column.is_row_present.mean() >= 0.95 and (repeat_counts > 0).sum(axis=0).min() >= 3
    )
    if not is_complete or len(repeat_counts) < MIN_INFERRED_ID_COUNT:
        return False
    visit_counts = repeat_counts.sum(axis=1)
    median_count = np.median(visit_counts)
    if median_count > MAX_VISIT_COUNT or visit_counts.max() > 5 * median_count:
        return False
    if not _has_pure_values(repeat_counts, counts.sum(axis=0) / counts.sum()):
        return False
    # A score's values can be pure too, but they rank the classes and have unequal frequencies.
    sorted_counts = counts[np.argsort(column.numeric_values)]
    return (
        not column.is_numeric
        or np.ptp(visit_counts) == 0
        or compute_two_sided_auc(sorted_counts) < 0.8
    )


def _has_pure_values(counts: np.ndarray, class_fractions: np.ndarray) -> bool:
    """Return whether nearly all values occur in one class only, significantly more than by chance.

    `counts` has shape (values, 2).
    """
    is_pure = counts.min(axis=1) == 0
    null_probabilities = (class_fractions ** counts.sum(axis=1, keepdims=True)).sum(axis=1)
    standard_error = np.sqrt((null_probabilities * (1 - null_probabilities)).sum())
    excess_count = is_pure.sum() - null_probabilities.sum()
    return is_pure.mean() >= 0.9 and excess_count > Z_THRESHOLD * standard_error
