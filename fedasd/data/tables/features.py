"""Encoding of table columns as numeric features."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from fedasd.cohort import MIN_CELL_COUNT, count_persons_by_cell
from fedasd.data.covariates import (
    SEX_CODES,
    mask_out_of_range,
    report_invalid_cells,
    resolve_sex_aliases,
)
from fedasd.data.diagnostics import DataIssue, Diagnostics, format_count, format_list
from fedasd.data.normalization import normalize_cell
from fedasd.data.tables.column import Column
from fedasd.data.tables.numbers import parse_number
from fedasd.study import Data

MAX_CATEGORIES = 200
MAX_ABSOLUTE_VALUE = 1e9
MAX_INVALID_FRACTION = 0.2  # more invalid values indicate a different coding, not entry errors
MAX_STRAY_CELLS = 2  # this many invalid cells are always taken for entry errors
MAX_LISTED_COLUMNS = 10


@dataclass(frozen=True)
class EncodedColumn:
    """The features that encode one column."""

    features: dict[str, np.ndarray]  # each of shape (rows,)
    invalid_mask: np.ndarray  # the rows whose cell was not empty but was read as missing
    is_category: bool = False

    @property
    def missing_mask(self) -> np.ndarray:
        """A mask of the rows whose encoded value is missing."""
        return np.isnan(next(iter(self.features.values())))


def encode_column(name: str, column: Column, data: Data) -> EncodedColumn:
    """Encode `column` as categorical if `name` is in `data.categories`, or else as numeric."""
    if name in data.categories:
        return _encode_categorical(name, column, data)
    return _encode_numeric(name, column, data.ranges.get(name))


def summarize_encoding(
    encoded_columns: dict[Column, EncodedColumn], row_mask: np.ndarray
) -> Diagnostics:
    """Count the invalid cells and the missing cells in `row_mask`, with a note for each column."""
    issue_counts, notes = Counter[DataIssue](), list[str]()
    for column, encoded in encoded_columns.items():
        if encoded.is_category:
            issue, description = DataIssue.UNKNOWN_CATEGORIES, "a rare or unknown category"
        else:
            issue, description = DataIssue.IMPOSSIBLE_VALUES, "an impossible value"
        issue_counts[issue] += int(encoded.invalid_mask.sum())
        issue_counts[DataIssue.MISSING_VALUES] += int((row_mask & ~column.is_row_present).sum())
        if encoded.missing_mask.any():
            error_mask = column.spreadsheet_error_mask
            notes += report_invalid_cells(column, encoded.invalid_mask, description).notes
            notes += report_invalid_cells(column, error_mask, "a spreadsheet error").notes
        if not encoded.is_category:
            notes += report_censored_cells(column).notes
    labelled_names = [
        repr(column.name)
        for column, encoded in encoded_columns.items()
        if encoded.is_category and column.has_labelled_categories
    ]
    message = (
        f"categories from the value labels of {format_list(labelled_names, MAX_LISTED_COLUMNS)}"
    )
    return Diagnostics(
        notes=tuple(notes),
        issue_counts=dict(issue_counts),
        interpretations=(message,) if labelled_names else (),
    )


def report_censored_cells(column: Column) -> Diagnostics:
    """Return a note that the censored cells of `column`, if any, were read at their limits."""
    if not (is_censored := column.is_value_censored).any():
        return Diagnostics()
    cells = format_count(int(column.counts[is_censored].sum()), "cell")
    return Diagnostics(
        notes=(
            f"Column {column.name!r} has a censored value (<, > or +) in {cells}, read at its "
            "limit. This understates the column's variance.",
        )
    )


def infer_categories(columns: list[Column], groups: list[np.ndarray]) -> tuple[str, ...]:
    """Return the values that at least `MIN_CELL_COUNT` persons have. The first is the reference.

    Value labels replace their codes, and are in the order of those. Other values are sorted.
    `columns` and `groups` have one entry per centre. `groups` identifies each row's person.
    """
    person_counts = Counter[str]()
    for column, centre_groups in zip(columns, groups, strict=True):
        column.require_plain_numbers()
        values, inverse = np.unique(resolve_sex_aliases(column, column.labels), return_inverse=True)
        centre_counts = count_persons_by_cell(centre_groups, values.shape, inverse[column.codes])
        person_counts.update(dict(zip(values.tolist(), centre_counts.tolist(), strict=True)))
    del person_counts[""]
    if set(person_counts) <= set(SEX_CODES):
        return SEX_CODES
    categories = sorted(value for value, count in person_counts.items() if count >= MIN_CELL_COUNT)
    covered_count = sum(person_counts[category] for category in categories)
    if 2 * covered_count < person_counts.total() or len(categories) > MAX_CATEGORIES:
        raise columns[0].make_error(
            None,
            f"a categorical feature needs up to {MAX_CATEGORIES} categories, most with "
            f"{MIN_CELL_COUNT} persons or more. If the values are numbers, save them without units "
            "or symbols, or declare data.ranges for numbers with value labels; otherwise remove "
            "the column from data.features.",
        )
    return _order_by_code(categories, columns)


def _order_by_code(categories: list[str], columns: list[Column]) -> tuple[str, ...]:
    """Sort the `categories` that are value labels by their lowest code, before the others."""
    codes = dict.fromkeys(categories, np.inf)
    for column in columns:
        for value, label in column.value_labels.items():
            if label in codes:
                codes[label] = np.fmin(codes[label], parse_number(value))
    # The labels no and yes are normalized to 0 and 1, which would be mistaken for codes.
    has_numbers = any(category.isdecimal() for category in {*categories} - {"0", "1"})
    is_labelled = np.isfinite(list(codes.values())).any()
    spellings = {"0": "no", "1": "yes"} if is_labelled and not has_numbers else {}
    return tuple(spellings.get(name, name) for name in sorted(codes, key=codes.__getitem__))


def _encode_numeric(name: str, column: Column, bounds: tuple[float, float] | None) -> EncodedColumn:
    numbers = mask_out_of_range(column.to_numbers(), bounds)
    is_invalid = np.isnan(numbers) & column.is_row_present
    if is_invalid.sum() > max(MAX_STRAY_CELLS, MAX_INVALID_FRACTION * column.is_row_present.sum()):
        expected = f"numbers from {bounds[0]:g} to {bounds[1]:g}" if bounds else "numbers"
        raise column.make_error(
            is_invalid,
            f"{is_invalid.sum()} cells are not {expected}. List their codes in data.missing, map "
            "them in data.centres, or set data.ranges.",
        )
    _require_bare_numbers(column)
    if (is_too_large := np.abs(numbers) > MAX_ABSOLUTE_VALUE).any():
        raise column.make_error(
            is_too_large,
            f"the magnitude exceeds {MAX_ABSOLUTE_VALUE:.0e}. Convert the column to a larger unit.",
        )
    return EncodedColumn({name: numbers}, is_invalid)


def _require_bare_numbers(column: Column) -> None:
    """Raise if more than a few cells are numbers with a unit or a symbol, such as (1.5) or 3 kg.

    Reading them as missing would remove a particular part of the distribution.
    """
    is_decorated = column.is_value_text
    for index in np.flatnonzero(is_decorated):
        is_decorated[index] = any(map(str.isdecimal, str(column.values[index])))
    if column.counts[is_decorated].sum() > MAX_STRAY_CELLS:
        raise column.make_error(
            is_decorated[column.codes],
            "several cells contain digits but are not numbers. Save numbers without units or "
            "symbols and with a leading minus sign, or list these cells in data.missing.",
        )


def _encode_categorical(name: str, column: Column, data: Data) -> EncodedColumn:
    categories = data.categories[name]
    keys = resolve_sex_aliases(column, list(map(normalize_cell, categories)))
    column.require_correct_decoding(keys)
    code_by_key = {key: code for code, key in enumerate(keys)}
    values = column.labels if _names_value_labels(categories, column) else column.normalized_values
    value_codes = [code_by_key.get(value, np.nan) for value in resolve_sex_aliases(column, values)]
    codes = np.array(value_codes, float)[column.codes]
    if np.isnan(codes).all() and column.is_row_present.sum() > MAX_STRAY_CELLS:
        _require_type_of_categories(column, keys)
    features = {name: codes}
    if data.encoding == "indicators" and len(categories) > 1:
        features = {
            f"{name}={category}": np.where(np.isnan(codes), np.nan, codes == code)
            for code, category in enumerate(categories[1:], 1)
        }
    return EncodedColumn(features, np.isnan(codes) & column.is_row_present, is_category=True)


def _names_value_labels(categories: tuple[str, ...], column: Column) -> bool:
    """Return whether `categories` lists the value labels of `column`, and not its codes.

    One decision for all values is needed, because the code 1 and the label yes normalize alike.
    """
    labels = set(column.value_labels.values())
    label_count = sum(normalize_cell(category) in labels for category in categories)
    return label_count > sum(category.casefold() in column.value_labels for category in categories)


def _require_type_of_categories(column: Column, keys: list[str]) -> None:
    """Raise if the column has only numbers and the categories are words, or the reverse."""
    if column.is_numeric == np.isnan(list(map(parse_number, keys))).any():
        raise column.make_error(
            None,
            "no value is one of the study's categories, so the coding differs. Map the codes in "
            "data.centres, or correct data.categories.",
        )
