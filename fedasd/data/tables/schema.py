"""Resolution of each feature's categories or range, so that all centres encode it identically."""

from collections.abc import Callable

import numpy as np

from fedasd.data.covariates import (
    MAX_AGE_YEARS,
    SEX_CODES,
    UNITS_PER_YEAR,
    find_age_column,
    require_comparable_ages,
    resolve_sex_aliases,
)
from fedasd.data.ranges import make_undeclared_error
from fedasd.data.tables.column import Column
from fedasd.data.tables.features import MAX_STRAY_CELLS, infer_categories
from fedasd.data.tables.instruments import MAX_INVALID_ITEM_FRACTION, Instrument
from fedasd.data.tables.missing import require_no_outliers
from fedasd.data.tables.names import get_canonical_name
from fedasd.data.tables.numbers import parse_number
from fedasd.data.tables.table import Table
from fedasd.errors import FedasdError
from fedasd.study import Data

Categories = dict[str, tuple[str, ...]]
Ranges = dict[str, tuple[float, float]]


def resolve_schema(
    tables: list[Table],
    names: tuple[str, ...],
    instrument: Instrument | None,
    data: Data,
    is_private: bool,
    get_groups: Callable[[], list[np.ndarray]],
) -> tuple[Categories, Ranges]:
    """Return the categories and ranges of `names`, inferring undeclared ones from `tables`.

    `get_groups` returns the person of each row of each table. It is a callback because only text
    features need it.
    """
    categories = _expand_keys(tables[0], data.categories, names)
    ranges = _expand_keys(tables[0], data.ranges, names)
    undeclared_names = [name for name in names if name not in categories and name not in ranges]
    items = [
        name
        for name in undeclared_names
        if instrument and get_canonical_name(name) in instrument.items
    ]
    if instrument and items:
        for table in tables:
            _check_item_scores(instrument, [table.need(item, "data.features") for item in items])
    if len(tables) > 1:
        require_comparable_ages(tables, data)
        for name in names:
            _require_equal_units(
                [column for table in tables for column in table.match_columns(name)]
            )
    if data.outcome == "continuous" and data.label and data.label not in ranges and not is_private:
        for table in tables:
            _require_single_type(table.need(data.label, "data.label"))
    for name in undeclared_names:
        columns = [table.need(name, "data.features") for table in tables]
        if instrument and name in items:
            ranges[name] = (0.0, float(instrument.max_score))
        elif is_private and _is_age(name) and name not in (data.features or ()):
            pairs = zip(tables, columns, strict=True)
            units = (_find_age_unit(table, column, data, True) for table, column in pairs)
            max_age = MAX_AGE_YEARS * max(UNITS_PER_YEAR[unit or "months"] for unit in units)
            ranges[name] = (0.0, max_age)
        elif is_private:
            if not all(map(_has_only_sex_codes, columns)):
                raise make_undeclared_error(name)
            categories[name] = SEX_CODES
        elif not _is_numeric_feature(columns):
            categories[name] = infer_categories(columns, get_groups())
        elif _is_age(name):
            pairs = zip(tables, columns, strict=True)
            ranges[name] = (0.0, max(_get_max_age(table, column, data) for table, column in pairs))
    return categories, ranges


def _has_only_sex_codes(column: Column) -> bool:
    values = {*resolve_sex_aliases(column, column.labels)} - {""}
    return bool(values) and values <= {*SEX_CODES}


def _is_age(name: str) -> bool:
    return get_canonical_name(name) in ("age", "age_years", "age_months")


def _find_age_unit(table: Table, column: Column, data: Data, is_private: bool) -> str | None:
    age_column, unit = find_age_column(table, data, is_private)
    if column is age_column:
        return unit
    return {"age_years": "years", "age_months": "months"}.get(get_canonical_name(column.name))


def _get_max_age(table: Table, column: Column, data: Data) -> float:
    """Return the maximum valid age in the column's unit.

    Raise if the unit is ambiguous and some age is valid only in months.
    """
    unit = _find_age_unit(table, column, data, False)
    ages, max_age = column.to_numbers(), MAX_AGE_YEARS * UNITS_PER_YEAR[unit or "years"]
    if unit is None and (ages > max_age).any():
        raise column.make_error(
            ages > max_age, "this age is impossible in years, but not in months. Set data.age_unit."
        )
    require_no_outliers(column, np.where((ages >= 0) & (ages <= max_age), ages, np.nan))
    return max_age


def _expand_keys(table: Table, declarations: dict, names: tuple[str, ...]) -> dict:
    """Expand the patterns among the keys of `data.categories` or `data.ranges` against `names`."""
    expanded: dict = {}
    for key, value in declarations.items():
        candidates = table.expand_patterns([key]) if table.is_pattern(key) else [key]
        matches = [name for name in candidates if name in names]
        if not matches:
            raise FedasdError(
                f"data.categories or data.ranges names {key!r}, which the study does not use. "
                "Spell it as in data.features or data.covariates."
            )
        expanded |= dict.fromkeys(matches, value)
    return expanded


def _check_item_scores(instrument: Instrument, items: list[Column]) -> None:
    """Raise if so many responses are outside the instrument's scale that the coding must differ."""
    invalid_masks = {}
    for item in items:
        numbers = item.numeric_values[item.codes]
        is_in_range = (numbers >= 0) & (numbers <= instrument.max_score)
        invalid_masks[item] = item.is_row_present & ~is_in_range
    response_count = sum(item.is_row_present.sum() for item in items)
    invalid_count = sum(mask.sum() for mask in invalid_masks.values())
    if invalid_count > max(2, MAX_INVALID_ITEM_FRACTION * response_count):
        worst_item = max(invalid_masks, key=lambda item: invalid_masks[item].sum())
        raise worst_item.make_error(
            invalid_masks[worst_item],
            f"many responses are not numbers from 0 to {instrument.max_score:g}, the scale of "
            f"{instrument.title}. List missing codes in data.missing, map the codes in "
            "data.centres, or set data.instrument to 'none'.",
        )


def _require_equal_units(columns: list[Column]) -> None:
    """Raise if the centres' sidecars declare different units for one feature."""
    columns = [column for column in columns if column.unit]
    for column in columns:
        if column.unit != columns[0].unit:
            raise column.make_error(
                None,
                f"the sidecar declares the unit {column.unit!r}, but that of {columns[0].origin} "
                f"declares {columns[0].unit!r}. Convert one with scale in data.centres.",
            )


def _is_numeric_feature(columns: list[Column]) -> bool:
    """Return whether a feature is numeric, and raise if its type differs between centres."""
    nonempty_columns = [column for column in columns if column.is_value_present.any()]
    numeric_columns = list(filter(_is_numeric_column, nonempty_columns))
    categorical_columns = [column for column in nonempty_columns if column not in numeric_columns]
    if numeric_columns and categorical_columns:
        minority, majority = sorted([numeric_columns, categorical_columns], key=len)
        content = "numbers" if minority is numeric_columns else "text or value labels"
        raise minority[0].make_error(
            None,
            f"the column contains {content}, unlike that of {majority[0].origin}. Map its codes "
            "in data.centres, or declare data.categories or data.ranges.",
        )
    return not categorical_columns


def _is_numeric_column(column: Column) -> bool:
    """Return whether `column` has numbers, or yes and no, with at most a few stray texts."""
    if column.has_labelled_categories:
        return False
    _require_single_type(column)
    text_count = column.counts[column.is_value_text].sum()
    number_count = column.counts[~np.isnan(column.numeric_values)].sum()
    return text_count <= MAX_STRAY_CELLS and text_count < number_count


def has_single_type(column: Column) -> bool:
    """Return whether `column` can be a feature without a declared range or categories."""
    return not (_mixes_numbers_and_text(column) or _find_labelled_codes(column).any())


def _require_single_type(column: Column) -> None:
    """Raise if numbers are mixed with texts or labelled codes, which may or may not be missing."""
    if _mixes_numbers_and_text(column):
        column.require_plain_numbers()
        is_text = column.is_value_text[column.codes]
        raise column.make_error(
            is_text,
            f"{is_text.sum():,} cells are text, and the others numbers. If the text means that "
            "the value is missing, list it in data.missing; if the column is categorical, list "
            "its values in data.categories. Save numbers without units or symbols.",
        )
    if (is_code := _find_labelled_codes(column)).any():
        raise column.make_error(
            is_code[column.codes],
            "this number has a value label, and most others do not. If it is a missing-value "
            "code, list it in data.missing; otherwise declare the column's range in data.ranges.",
        )


def _mixes_numbers_and_text(column: Column) -> bool:
    """Return whether more than a few cells are text, and more than a few numbers in digits."""
    counts = column.counts
    if counts[column.is_value_text].sum() <= MAX_STRAY_CELLS:
        return False
    has_digits = np.array([any(map(str.isdecimal, text)) for text in column.stripped_values])
    return counts[has_digits & ~np.isnan(column.numeric_values)].sum() > MAX_STRAY_CELLS


def _find_labelled_codes(column: Column) -> np.ndarray:
    """Return a mask of the few distinct numbers that have a label and are not a scale's anchors."""
    is_number = ~np.isnan(column.numeric_values)
    is_labelled = column.is_value_labelled & is_number
    others = column.numeric_values[is_number & ~is_labelled]
    if not is_labelled.any() or len(others) < is_labelled.sum() or not column.is_numeric:
        return np.zeros_like(is_labelled)
    # A rating scale labels both of its ends, and a negative code is rarely one of them.
    codes = np.array(list(map(parse_number, column.value_labels)))
    low_codes = codes[(codes < others.min()) & ((codes >= 0) | (others.min() < 0))]
    high_codes = codes[codes > others.max()]
    if not (low_codes.size and high_codes.size):
        return is_labelled
    numbers = column.numeric_values
    return is_labelled & ((numbers < low_codes.max()) | (numbers > high_codes.min()))
