"""Matching of scan files to the rows of a phenotype table, by person and visit."""

from collections import defaultdict

import numpy as np

from fedasd.data.fmri.scan_files import ScanFile, group_by_row
from fedasd.data.ids import IdIndex, normalize_visit
from fedasd.data.source import Source
from fedasd.data.tables.column import Column
from fedasd.data.tables.key_columns import (
    find_named_id_columns,
    find_visit_columns,
    list_present_values,
    split_ids,
)
from fedasd.study import Data


class RowIndex:
    """Lookup of a scan's row in the table that has the columns `ids` and `visits`."""

    def __init__(self, ids: Column, visits: Column | None, row_mask: np.ndarray) -> None:
        self._ids, self._row_mask = ids, row_mask
        persons, id_visits = split_ids(ids)
        visit_values = list_present_values(visits) if visits else id_visits
        self._visits = np.array(list(map(normalize_visit, visit_values)))[(visits or ids).codes]
        self._person_index = IdIndex(persons)
        self._rows_by_person = defaultdict[str, list[int]](list)
        for row, code in enumerate(ids.codes.tolist()):
            self._rows_by_person[persons[code]].append(row)

    def find_row(self, scan: ScanFile) -> int | None:
        """Return the row with the person and session of `scan`, preferring one in `row_mask`."""
        matches = map(self._person_index.match_inside, (scan.stem, *reversed(scan.directory_names)))
        rows = [
            row
            for person in next(filter(None, matches), [])
            for row in self._rows_by_person[person]
        ]
        if "ses" in scan.entities and any(self._visits[rows]):
            session = normalize_visit(scan.entities["ses"])
            rows = [row for row in rows if self._visits[row] == session]
        if len(selected_rows := [row for row in rows if self._row_mask[row]]) > 1:
            raise self._ids.make_error(
                np.arange(len(self._row_mask)) == selected_rows[0],
                "one scan matches two rows. Remove one, select a visit with data.keep, or name "
                "the column that has the scans' sessions in data.visit.",
            )
        return next(iter(selected_rows or rows), None)


def match_scans(
    source: Source, data: Data, scans: list[ScanFile]
) -> tuple[list[list[ScanFile]], list[ScanFile]]:
    """Return the runs of each row of `source.table`, and the scans that match no row."""
    table = source.unfiltered_table
    id_columns = [table.need(data.id, "data.id")] if data.id else find_named_id_columns(table, None)
    (visits,) = find_visit_columns([table], data.visit)
    for id_column in id_columns or [table.need("id", "data.id")]:
        row_index = RowIndex(id_column, visits, source.row_mask)
        runs_by_row, unmatched_scans = group_by_row(scans, row_index.find_row, data)
        if runs_by_row:
            rows = np.flatnonzero(source.row_mask).tolist()
            return [runs_by_row.get(row, []) for row in rows], unmatched_scans
    hint = (
        f" with the session in {visits.name!r}. Check data.id and data.visit"
        if visits
        else ". Check data.id"
    )
    raise id_column.make_error(None, f"no scan's path contains any of these ids{hint}.")
