"""The `codes` and `scale` of data.centres, for sites that are values of one table's site column."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedasd.data.normalization import normalize_name
from fedasd.data.tables.column import Column
from fedasd.data.tables.key_columns import find_site_column
from fedasd.data.tables.table import Table
from fedasd.errors import FedasdError, format_suggestion
from fedasd.study import CentreMapping, Data
from fedasd.study.seeds import normalize_site_name

SiteMappings = dict[str, CentreMapping]  # by site name


def list_site_names(column: Column) -> list[str]:
    """Return the site that each distinct value of the site `column` names."""
    names = column.stripped_values
    if normalize_name(column.name) == "siteid":  # ABIDE has two samples each for these three sites
        return [re.sub(r"(?i)^(leuven|ucla|um)_\d$", r"\1", name) for name in names]
    return names


def require_mapped_sites(table: Table, data: Data, mappings: SiteMappings) -> None:
    """Raise if a mapping names no site of `table`, or sets what applies only to a whole file."""
    for name, mapping in mappings.items():
        if not compute_site_mask(table, data, name).any():
            column = find_site_column(table, data)
            raise FedasdError(
                f"data.centres.{name}: no data source or site has that name. Pass --data "
                f"{name}=PATH, or name a value of the site column."
                + format_suggestion(name, list_site_names(column) if column else [])
            )
        if mapping.columns or mapping.text_encoding:
            raise FedasdError(
                f"data.centres.{name}: `columns` and `text_encoding` apply to a whole file, but "
                f"{name!r} is one site in {table.origin}. Remove them."
            )


def recode_site_values(table: Table, data: Data, mappings: SiteMappings) -> Table:
    """Apply each mapping's `codes` to the rows of its site."""
    for row_mask, mapping in _iterate_sites(table, data, mappings):
        for name, codes in mapping.codes.items():
            column = table.need(name, "the centre's codes")
            merged = _merge_columns(row_mask, column.recode_values(codes), column.recode_values({}))
            table = table.replace_columns(
                {column: replace(merged, value_labels=column.value_labels)}
            )
    return table


def scale_site_values(table: Table, data: Data, mappings: SiteMappings) -> Table:
    """Apply each mapping's `scale` to the rows of its site."""
    for row_mask, mapping in _iterate_sites(table, data, mappings):
        for name, factor in mapping.scale.items():
            column = table.need(name, "the centre's scale")
            merged = _merge_columns(row_mask, column.scale_values(factor), column.scale_values(1))
            table = table.replace_columns({column: merged})
    return table


def compute_site_mask(table: Table, data: Data, name: str) -> np.ndarray:
    """Return a mask of the rows at the site `name`. Without a site column, no row is."""
    if not (column := find_site_column(table, data)):
        return np.zeros(len(table), bool)
    keys = np.array(list(map(normalize_site_name, list_site_names(column))))
    return (keys == normalize_site_name(name))[column.codes]


def _iterate_sites(
    table: Table, data: Data, mappings: SiteMappings
) -> Iterator[tuple[np.ndarray, CentreMapping]]:
    for name, mapping in mappings.items():
        is_for_file = mapping.columns or mapping.text_encoding
        if not is_for_file and (row_mask := compute_site_mask(table, data, name)).any():
            yield row_mask, mapping


def _merge_columns(row_mask: np.ndarray, selected: Column, other: Column) -> Column:
    """Take the rows in `row_mask` from `selected`, and the rest from `other`."""
    cells = np.where(row_mask, selected.values[selected.codes], other.values[other.codes])
    values, codes = np.unique(cells, return_inverse=True)
    return replace(other, values=values, codes=codes.astype(np.int32))
