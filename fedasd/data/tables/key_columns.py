"""The columns of a row's key (site, person, visit): declared ones first, then recognised ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedasd.data.ids import split_visit
from fedasd.data.tables.column import TEXT_DTYPE, Column
from fedasd.data.tables.table import Table
from fedasd.study import Data

# In order of preference.
VISIT_NAMES = (
    *("session_id", "session", "ses", "visit", "visit_id", "visit_no", "visit_number"),
    *("visit_name", "visit_label", "redcap_event_name", "event_name", "timepoint", "wave"),
)
MIN_NAMED_ID_COUNT = 8  # distinct values
MAX_VISIT_COUNT = 20  # times the median; an id in more rows is a placeholder


def find_site_column(table: Table, data: Data) -> Column | None:
    """Return `data.site`, or else a column named as a site to which no setting gives a role."""
    if data.site:
        return table.find_column(data.site)
    names = filter(
        None, [data.label, data.id, data.group, *(data.features or ()), *data.covariates]
    )
    if not (candidates := table.match_columns("site")):
        return None
    is_assigned = any(candidates[0] in table.match_columns(name) for name in names)
    return None if is_assigned else table.find_column("site")


def find_visit_columns(tables: Sequence[Table], declared_name: str | None) -> list[Column | None]:
    """Return each table's visit column, preferring a name that many of `tables` have."""
    recognised_names = sorted(
        VISIT_NAMES, key=lambda name: -sum(bool(table.match_columns(name)) for table in tables)
    )
    names = [declared_name] if declared_name else recognised_names
    return [next(filter(None, map(table.find_column, names)), None) for table in tables]


def find_named_id_columns(table: Table, declared: Column | None) -> list[Column]:
    """Return `declared`, then any column named `id`, then the other columns with an id-like name.

    A column with few distinct values, such as `respondent`, is categorical and is skipped.
    """
    named_columns = [
        column
        for column in match_id_names(table)
        if column.is_value_present.sum()
        >= min(MIN_NAMED_ID_COUNT, max(column.is_row_present.sum() / 4, 1))
    ]
    return list(dict.fromkeys(filter(None, [declared, *named_columns])))


def match_id_names(table: Table) -> list[Column]:
    """Return the columns whose name is that of a person id, whatever their values."""
    columns = *table.match_columns("id"), *table.get_columns_by_canonical_name("id")
    return list(dict.fromkeys(columns))


def list_present_values(column: Column) -> list[str]:
    """Return the text of each distinct value, or an empty string if it is missing."""
    values = zip(column.stripped_values, column.is_value_present.tolist(), strict=True)
    return [value if is_present else "" for value, is_present in values]


def split_ids(column: Column) -> tuple[list[str], list[str]]:
    """Return the casefolded person and the visit in each distinct value of the id `column`."""
    pairs = [split_visit(value) for value in list_present_values(column)]
    return [person.casefold() for person, _ in pairs], [visit for _, visit in pairs]


def remove_visits(column: Column) -> Column:
    """Return the id `column` without the visits that its ids contain."""
    if not column.is_text:
        return column
    ids = column.stripped_values
    persons = [split_visit(identifier)[0] for identifier in ids]
    return column if persons == ids else replace(column, values=np.array(persons, TEXT_DTYPE))


def factorize_column(column: Column, sites: np.ndarray | None = None) -> np.ndarray:
    """Encode equal cells as equal integers, separately per site if `sites` is passed.

    Each missing cell gets a unique negative integer.
    """
    if len(column.values) == len(column.codes) and _has_distinct_numbers(column):
        return np.arange(len(column.codes))
    keys = np.unique(column.normalized_values, return_inverse=True)[1][column.codes]
    if sites is not None:
        keys = keys * (int(sites.max()) + 1) + sites
    return np.where(column.is_row_present, keys, -1 - np.arange(len(keys)))


def factorize_person_ids(column: Column, sites: np.ndarray | None) -> np.ndarray:
    """Factorize the persons in `column`. A very frequent id, such as `unknown`, is missing."""
    keys = factorize_column(remove_visits(column), sites)
    _, inverse, row_counts = np.unique(keys, return_inverse=True, return_counts=True)
    is_placeholder = row_counts > max(MAX_VISIT_COUNT * np.median(row_counts), len(keys) / 20)
    return np.where(is_placeholder[inverse], -1 - np.arange(len(keys)), keys)


def _has_distinct_numbers(column: Column) -> bool:
    numbers = column.numeric_values
    return not np.isnan(numbers).any() and len(np.unique(numbers)) == len(numbers)
