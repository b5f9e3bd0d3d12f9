"""Filling of a person's rows with the values that a table records only once per person."""

import numpy as np

from fedasd.data.labels import find_label_column
from fedasd.data.persons import link_rows
from fedasd.data.tables.column import Column
from fedasd.data.tables.key_columns import (
    factorize_column,
    factorize_person_ids,
    find_named_id_columns,
    find_site_column,
)
from fedasd.data.tables.names import is_item_name
from fedasd.data.tables.table import Table
from fedasd.study import Data

# REDCap leaves the first empty in the row of an event's non-repeating forms.
REDCAP_INSTANCE, REDCAP_EVENT = "redcap_repeat_instance", "redcap_event_name"


def fill_person_level_values(table: Table, data: Data) -> Table:
    """Fill empty cells from other rows of the same person, and never from another person's.

    The site, group, sex and class belong to the person. So does every value in a row that has no
    `data.visit`, or no REDCap instance.
    """
    declared_id = table.find_column(data.id) if data.id else None
    ids = [declared_id] if declared_id else find_named_id_columns(table, None)
    site = find_site_column(table, data)
    visit = table.find_column(REDCAP_INSTANCE) or (
        table.find_column(data.visit) if data.visit else None
    )
    columns = [
        *(table.match_columns(data.group) if data.group else ()),
        *table.get_columns_by_canonical_name("sex"),
        find_label_column(table, data.label) if data.outcome != "continuous" else None,
    ]
    if not ids or all(
        column.is_value_present.all() for column in [site, visit, *columns] if column
    ):
        return table

    def link_persons(sites: np.ndarray | None) -> np.ndarray:
        return link_rows(*(factorize_person_ids(column, sites) for column in ids))

    filled, sites = {}, None
    if site:
        filled[site] = _fill_column(site, link_persons(None), site.is_row_present)
        sites = np.maximum(factorize_column(filled[site]), -1) + 1
    persons = link_persons(sites)
    filled |= {
        column: _fill_column(column, persons, column.is_row_present) for column in columns if column
    }
    if visit and not visit.is_value_present.all():
        if event := table.find_column(REDCAP_EVENT):
            persons = link_rows(factorize_column(event, persons))
        filled = _fill_from_base_rows(table, data, persons, visit) | filled
    return table.replace_columns(filled)


def _fill_from_base_rows(
    table: Table, data: Data, persons: np.ndarray, visit: Column
) -> dict[Column, Column]:
    """Fill the rows that have a `visit` from the person's row that has none.

    Features move only to rows that have other features. Otherwise each of a person's rows from
    an unrelated form would become a copy of one record.
    """
    is_base = ~visit.is_row_present
    features = {
        column
        for name in table.expand_patterns(data.features or ())
        for column in table.match_columns(name)
    }
    if not features:  # those of a recognised instrument
        features = {column for column in table.columns if is_item_name(column.name)}
    is_measured = ~is_base & np.any([column.is_row_present for column in features], axis=0)
    is_moved = is_base & np.isin(persons, persons[is_measured])
    filled = {}
    for column in table.columns:
        if column is not visit and (is_source := is_base & column.is_row_present).any():
            rows = _find_source_rows(column, persons, is_source)
            if column in features:
                rows = np.where(is_measured, rows, np.where(is_moved, -1, np.arange(len(rows))))
            filled[column] = column.select_rows(rows)
    return filled


def _fill_column(column: Column, persons: np.ndarray, is_source: np.ndarray) -> Column:
    if column.is_value_present.all():
        return column
    return column.select_rows(_find_source_rows(column, persons, is_source))


def _find_source_rows(column: Column, persons: np.ndarray, is_source: np.ndarray) -> np.ndarray:
    """Return the row to take each cell from: its own, unless it is empty and has one source.

    A person has one source if all of their rows in `is_source` agree.
    """
    keys, source_by_person = factorize_column(column), np.full(len(persons), -1)
    source_by_person[persons[is_source]] = np.flatnonzero(is_source)
    source_by_person[persons[is_source & (keys != keys[source_by_person[persons]])]] = -1
    rows = source_by_person[persons]
    return np.where(column.is_row_present | (rows < 0), np.arange(len(rows)), rows)
