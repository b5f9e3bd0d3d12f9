"""Harmonization of a centre's column names, codes and units, and the row filter data.keep."""

from dataclasses import replace

import numpy as np

from fedasd.data.covariates import normalize_sex_values
from fedasd.data.normalization import normalize_cell
from fedasd.data.tables.column import Column
from fedasd.data.tables.missing import mask_missing_codes
from fedasd.data.tables.names import get_canonical_name
from fedasd.data.tables.table import Table
from fedasd.study import CentreMapping, Data
from fedasd.study.settings import ValueLimits


def rename_columns(table: Table, mapping: CentreMapping) -> Table:
    """Rename the centre's columns to the study's names, according to `mapping.columns`."""
    new_names = {
        table.need(local_name, "the centre's columns"): name
        for local_name, name in mapping.columns.items()
    }
    return table.replace_columns(
        {column: replace(column, name=name) for column, name in new_names.items()}
    )


def harmonize_table(
    table: Table, mapping: CentreMapping, data: Data, for_training: bool, is_private: bool
) -> Table:
    """Apply `mapping.codes`, mask missing-value codes, and then apply `mapping.scale`.

    Scaling comes last, because a scaled missing-value code would not be recognised.
    """
    recodings = {
        table.need(name, "the centre's codes"): codes for name, codes in mapping.codes.items()
    }
    table = table.replace_columns(
        {column: column.recode_values(codes) for column, codes in recodings.items()}
    )
    if for_training and isinstance(data.missing, dict):
        for name in table.expand_patterns(data.missing):
            table.need(name, "data.missing")
    exempt_columns = set(table.get_columns_by_canonical_name("id"))
    for name in filter(None, [data.id, data.site or "site", data.group, data.photo or "photo"]):
        exempt_columns.update(table.match_columns(name))
    table = mask_missing_codes(table, data, exempt_columns, is_private)
    factors = {
        table.need(name, "the centre's scale"): factor for name, factor in mapping.scale.items()
    }
    return table.replace_columns(
        {column: column.scale_values(factor) for column, factor in factors.items()}
    )


def compute_keep_mask(table: Table, data: Data) -> np.ndarray:
    """Return a mask of the rows that satisfy every rule in `data.keep`. Missing values fail."""
    row_mask = np.ones(len(table), bool)
    for name, rule in data.keep.items():
        column = table.need(name, "data.keep")
        if isinstance(rule, ValueLimits):
            row_mask &= _match_rows_by_limits(column, rule)
        else:
            row_mask &= _match_rows_by_values(column, rule, table)
        if not row_mask.any():
            raise column.make_error(None, "no rows remain after this rule. Check data.keep.")
    return row_mask


def report_unmatched_keep_values(table: Table, data: Data) -> list[str]:
    """Return a note for each value in `data.keep` that no row has.

    This is not an error, because the value may occur at another centre.
    """
    return [
        f"No row has {value!r} in the column {name!r}, which data.keep lists."
        for name, rule in data.keep.items()
        if not isinstance(rule, ValueLimits)
        for value in rule
        if not _match_rows_by_values(table.need(name, "data.keep"), (value,), table).any()
    ]


def _match_rows_by_limits(column: Column, limits: ValueLimits) -> np.ndarray:
    low = -np.inf if limits.min is None else limits.min
    high = np.inf if limits.max is None else limits.max
    numbers, sides = column.to_numbers(), column.censored_values[1][column.codes]
    numbers = np.nextafter(numbers, numbers + sides)  # `<70` does not satisfy min = 70
    return (numbers >= low) & (numbers <= high)


def _match_rows_by_values(column: Column, values: tuple[str, ...], table: Table) -> np.ndarray:
    is_match = column.match_values(values)
    if get_canonical_name(column.name) == "sex":
        is_match |= np.isin(normalize_sex_values(column, table), list(map(normalize_cell, values)))
    return is_match[column.codes]
