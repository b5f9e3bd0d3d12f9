"""Left join of tables on the key (site, person, visit).

Keys are integer codes in a DataFrame with one row per table row. `ANY` in the place of a site or
a visit marks a person-level row, which matches all of that person's sites or visits.
"""

from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from fedasd.data.cache import combine_digests
from fedasd.data.ids import AmbiguousIdError, IdIndex, match_ids, normalize_visit
from fedasd.data.labels import find_label_column
from fedasd.data.normalization import normalize_name
from fedasd.data.tables.column import Column
from fedasd.data.tables.formats import from_columns
from fedasd.data.tables.key_columns import (
    factorize_column,
    find_site_column,
    find_visit_columns,
    list_present_values,
    match_id_names,
    split_ids,
)
from fedasd.data.tables.table import Table
from fedasd.errors import FedasdError
from fedasd.study import Data

if TYPE_CHECKING:
    from pandas import DataFrame

ANY = -1
LEVELS = ("site", "visit")


@dataclass(frozen=True)
class KeyedTable:
    """A table with the columns that hold its key."""

    table: Table
    person: Column
    site: Column | None
    visit: Column | None


class KeyEncoder:
    """Encodes the keys of several tables with common codes. Persons are those of `main`."""

    def __init__(self, main: KeyedTable) -> None:
        self._main = main
        self._index = IdIndex(split_ids(main.person)[0])
        self._person_codes = {key: code for code, key in enumerate(self._index.person_ids)}
        self._codes: dict[str, dict[str, int]] = {level: {} for level in LEVELS}
        self.spellings: dict[str, list[str]] = {level: [] for level in LEVELS}  # by code
        # The tables of one export usually have the same ids.
        self._match_ids = cache(partial(match_ids, reference=self._index))

    def encode_keys(self, keyed: KeyedTable) -> "DataFrame":
        """Return the columns `row`, `person`, `site` and `visit`. An unknown person is negative."""
        import pandas as pd

        ids, id_visits = split_ids(keyed.person)
        keys = pd.DataFrame({"row": np.arange(len(keyed.table))})
        keys["person"] = self._encode_persons(keyed, ids)[keyed.person.codes]
        keys["site"] = self._encode_column("site", keyed.site) if keyed.site else ANY
        if keyed.visit:
            keys["visit"] = self._encode_column("visit", keyed.visit)
        else:
            keys["visit"] = self._encode_values("visit", id_visits)[keyed.person.codes]
        for level in LEVELS:  # an empty cell is a value of its own only beside other values
            is_empty = keys[level] == self._codes[level].get("", ANY)
            keys.loc[is_empty.groupby(keys["person"]).transform("all"), level] = ANY
        return keys

    def _encode_persons(self, keyed: KeyedTable, ids: list[str]) -> np.ndarray:
        if keyed is self._main:
            return np.array([self._person_codes.get(key, -1) for key in ids])
        distinct_ids = tuple(dict.fromkeys(filter(None, ids)))
        try:
            matches = self._match_ids(distinct_ids)
        except AmbiguousIdError as error:
            raise keyed.person.make_error(
                (np.array(ids) == distinct_ids[error.index])[keyed.person.codes],
                f"this id does not match the ids in {self._main.table.origin} one to one. Spell "
                "the ids alike in both tables.",
            ) from None
        return np.array([self._person_codes.get(matches.get(key, ""), -2) for key in ids])

    def _encode_column(self, level: str, column: Column) -> np.ndarray:
        return self._encode_values(level, list_present_values(column))[column.codes]

    def _encode_values(self, level: str, values: list[str]) -> np.ndarray:
        normalize_key = normalize_visit if level == "visit" else normalize_name
        codes, code_by_value = self._codes[level], {}
        for value in dict.fromkeys(values):
            if (key := normalize_key(value)) not in codes:
                codes[key] = len(codes)
                self.spellings[level].append(value)
            code_by_value[value] = codes[key]
        return np.array([code_by_value[value] for value in values])


def join_tables(origin: str, main_table: Table, other_tables: list[Table], data: Data) -> Table:
    """Append the columns of `other_tables` to `main_table`. `data` has the tables' column names.

    A person-level row of `main_table` becomes one row for each visit in `other_tables`.
    """
    tables = [main_table, *other_tables]
    main, *others = (
        KeyedTable(table, find_id_column(table, data.id), find_site_column(table, data), visit)
        for table, visit in zip(tables, find_visit_columns(tables, data.visit), strict=True)
    )
    encoder = KeyEncoder(main)
    main_keys, *other_keys = map(encoder.encode_keys, [main, *others])
    rows = main_keys
    for level in LEVELS:
        rows = _expand_rows(main, rows, other_keys, level)
    joined = _build_main_rows([main, *others], rows, encoder.spellings)
    for other, keys in zip(others, other_keys, strict=True):
        if main.site and not other.site:
            _require_study_wide_ids(main, main_keys, other, data)
        joined = _append_columns(joined, rows, main, other, keys)
    digests = [main_table.checksum, *sorted(table.checksum for table in other_tables)]
    return replace(joined, origin=origin, checksum=combine_digests(digests))


def find_id_column(table: Table, name: str | None) -> Column:
    """Return the column `name`, one with an id-like name, or else the first, as in FreeSurfer."""
    declared_columns = table.match_columns(name) if name else []
    return (declared_columns or match_id_names(table) or table.columns)[0]


def _match_keys(left: "DataFrame", right: "DataFrame") -> "DataFrame":
    """Return the index labels, `left` and `right`, of all pairs of rows whose keys match."""
    import pandas as pd

    left_parts, right_parts = (
        list(
            keys.reset_index(names=name).groupby(
                [keys[level].to_numpy() == ANY for level in LEVELS]
            )
        )
        for keys, name in ((left, "left"), (right, "right"))
    )
    pairs = [pd.DataFrame({"left": [], "right": []}, dtype=int)]
    for (left_is_any, left_part), (right_is_any, right_part) in product(left_parts, right_parts):
        is_any = np.logical_or(left_is_any, right_is_any)
        shared_levels = np.array(LEVELS)[~is_any].tolist()
        pairs.append(left_part.merge(right_part, on=["person", *shared_levels])[["left", "right"]])
    return pd.concat(pairs, ignore_index=True)


def _expand_rows(
    main: KeyedTable, rows: "DataFrame", other_keys: list["DataFrame"], level: str
) -> "DataFrame":
    """Replace each of `rows` that has `ANY` at `level` by one row per value in `other_keys`."""
    import pandas as pd

    candidates = pd.concat(other_keys).drop(columns="row").drop_duplicates(ignore_index=True)
    pairs = _match_keys(rows[rows[level] == ANY], candidates[candidates[level] != ANY])
    pairs[level] = candidates[level].to_numpy()[pairs["right"]]
    values = pairs.drop_duplicates(["left", level]).set_index("left")[level]
    is_ambiguous = rows.duplicated(["person", *LEVELS], keep=False).to_numpy()[values.index]
    if level == "site":  # one site is that of all the person's rows
        is_ambiguous = is_ambiguous & values.index.duplicated()
    if is_ambiguous.any():
        raise main.person.make_error(
            np.arange(len(main.table)) == rows["row"][values.index[is_ambiguous.argmax()]],
            f"this person has several rows with no {level}, which another table has. Name the "
            f"column that tells them apart in data.{level}, in both tables.",
        )
    expanded = pd.concat(
        [rows.drop(values.index), rows.loc[values.index].assign(**{level: values.to_numpy()})]
    )
    return expanded.sort_values(["row", *LEVELS], ignore_index=True)


def _build_main_rows(
    keyed_tables: list[KeyedTable], rows: "DataFrame", spellings: dict[str, list[str]]
) -> Table:
    """Return the first table with one row for each of `rows`, and the key's sites and visits."""
    main = keyed_tables[0]
    is_expanded = len(rows) > len(main.table)
    columns = {
        column: column.select_rows(rows["row"].to_numpy()) if is_expanded else column
        for column in main.table.columns
    }
    for level in LEVELS:
        key_column = next(filter(None, (getattr(keyed, level) for keyed in keyed_tables)), None)
        if key_column and key_column not in columns:
            values = np.array([*spellings[level], ""])[rows[level]]
            (column,) = from_columns(key_column.origin, [(key_column.name, values)]).columns
            columns[key_column] = column
    return replace(main.table, columns=tuple(columns.values()))


def _require_study_wide_ids(
    main: KeyedTable, keys: "DataFrame", other: KeyedTable, data: Data
) -> None:
    """Raise if an id at two sites of `main` is two persons, whom `other` cannot tell apart."""
    label = find_label_column(main.table, data.label) if data.outcome != "continuous" else None
    if label is None:
        return
    keys = keys.assign(label=factorize_column(label)).query("person >= 0 and label >= 0")
    is_ambiguous = (keys.groupby("person")[["site", "label"]].nunique() > 1).all(axis=1)
    if is_ambiguous.any():
        raise other.person.make_error(
            None,
            f"the sites in {main.table.origin} use the same ids for different persons. Add the "
            "site column to this table.",
        )


def _append_columns(
    joined: Table, rows: "DataFrame", main: KeyedTable, other: KeyedTable, keys: "DataFrame"
) -> Table:
    """Append the non-key columns of `other` to `joined`, whose keys are `rows`."""
    pairs = _match_keys(rows, keys)
    if pairs.empty:
        part = "ids" if (keys["person"] < 0).all() else "persons' sites and visits"
        raise FedasdError(
            f"{other.table.origin}: none of the {part} in {other.person.name!r} is in "
            f"{main.table.origin}. Check data.id, data.site and data.visit, or move the file out "
            "of the directory."
        )
    if len(duplicate_rows := pairs["right"][pairs["left"].duplicated()]):
        raise other.person.make_error(
            keys.index == duplicate_rows.min(),
            "this person has two rows for one visit, so the table cannot be joined. Name the "
            "visit's column in data.visit, remove one row, or move the file out of the directory.",
        )
    source_rows = np.full(len(rows), -1)
    source_rows[pairs["left"]] = pairs["right"]
    has_unknown_visit = (
        rows.duplicated(keep=False, subset=["person", *LEVELS]) & (rows["visit"] == ANY)
    ).to_numpy()
    columns = list(joined.columns)
    columns_by_name = {column.name: column for column in reversed(columns)}
    for column in other.table.columns:
        if column in (other.person, other.site, other.visit):
            continue
        aligned = column.select_rows(source_rows)
        if existing := columns_by_name.get(column.name):
            is_equal = _compare_cells(aligned, existing)
            if is_equal[source_rows >= 0].all():  # FreeSurfer writes eTIV to every table
                continue
            is_compared = has_unknown_visit & aligned.is_row_present & existing.is_row_present
            _require_no_visit_column(existing, source_rows, is_equal, is_compared)
        columns.append(aligned)  # using a name that two columns have raises an ambiguity error
    notes = joined.notes
    if unmatched_count := len(keys) - pairs["right"].nunique():
        notes += (f"Rows of a joined table whose key the main table lacks: {unmatched_count:,}.",)
    return replace(joined, columns=tuple(columns), notes=notes)


def _compare_cells(first: Column, second: Column) -> np.ndarray:
    return (
        np.array(first.normalized_values)[first.codes]
        == np.array(second.normalized_values)[second.codes]
    )


def _require_no_visit_column(
    column: Column, source_rows: np.ndarray, is_equal: np.ndarray, is_compared: np.ndarray
) -> None:
    """Raise if `column` shows that a joined row belongs to only some of the rows that it fills."""
    is_other_visit = (
        is_compared & ~is_equal & np.isin(source_rows, source_rows[is_compared & is_equal])
    )
    if is_other_visit.any():
        raise column.make_error(
            is_other_visit,
            "another table has this column too, with the value of another row of this person. If "
            "it identifies the visit, name it in data.visit; otherwise rename it in one table.",
        )
