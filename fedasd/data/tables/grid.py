"""Conversion of a grid of text cells, from a file or a sheet, into named columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedasd.data.normalization import normalize_cell
from fedasd.data.tables.column import TEXT_DTYPE, Column
from fedasd.data.tables.numbers import find_decimal_mark, parse_number
from fedasd.data.tables.table import Table

HEADER_SEARCH_ROWS = 50  # the header must be within this many rows
MIN_HEADER_FILL_FRACTION = 0.6  # of the columns; title rows above the header fill fewer
MAX_DESCRIPTION_ROWS = 2  # Qualtrics writes two below the header, and the NDA writes one
# Bounds on the sample of cells that a possible description row is compared with.
MIN_SAMPLE_ROWS = 10
MAX_SAMPLE_SIZE = 200  # both rows and columns
# The captions of summary rows below a table.
SUMMARY_CAPTIONS = {
    *("total", "totals", "grand total", "sum", "mean", "average", "median", "sd", "std"),
    *("summe", "gesamt", "mittelwert", "totale", "moyenne"),
}
AMBIGUOUS_SUMMARY_CAPTIONS = {"min", "max", "count"}  # names too, so only after one of the others


@dataclass(frozen=True)
class CellGrid:
    """Text cells of shape (rows, columns), with the line number of each row in its file."""

    origin: str
    cells: np.ndarray
    line_numbers: np.ndarray
    decimal_mark: str = "."  # the format's convention
    text_numbers: frozenset[str] | None = None  # as in `Column`

    def drop_empty_rows(self) -> "CellGrid":
        """Return the grid without the rows that contain only whitespace."""
        has_content = np.zeros(len(self.cells), bool)
        for cells in self.cells.T:
            has_content[~has_content] = _is_nonblank(cells[~has_content])
            if has_content.all():
                return self
        return self.select_rows(has_content)

    def select_rows(self, rows: np.ndarray | slice) -> "CellGrid":
        """Return the grid of the `rows`, which are a mask or a slice."""
        return replace(self, cells=self.cells[rows], line_numbers=self.line_numbers[rows])

    def find_header_row(self) -> int:
        """Return the index of the first row in which most cells are not blank."""
        cell_counts = _is_nonblank(self.cells[:HEADER_SEARCH_ROWS]).sum(axis=1)
        return int(np.argmax(cell_counts > MIN_HEADER_FILL_FRACTION * cell_counts.max()))

    def to_table(self, checksum: str) -> Table:
        """Build a table from the rows below the header, skipping those that are not records."""
        if not len(self.cells):
            return Table(self.origin, (), checksum)
        header_row = self.find_header_row()
        names = [name.strip().strip("'") for name in self.cells[header_row].tolist()]
        start, notes = header_row + 1, []
        for row in range(start, start + MAX_DESCRIPTION_ROWS):
            if not self._is_description_row(row):
                break
            notes.append(
                f"Line {self.line_numbers[row]} describes the columns, and is not a person."
            )
            start += 1
        stop = self._find_summary_start(start)
        if stop < len(self.cells):
            notes.append(
                f"From line {self.line_numbers[stop]} on, the rows summarise the columns, and are "
                "not persons."
            )
        body = self.select_rows(slice(start, stop))
        if (is_header := body._match_rows(self.cells[header_row])).any():
            notes.append(
                f"The header is repeated, first on line {body.line_numbers[is_header][0]}."
            )
            body = body.select_rows(~is_header)
        sample = body.cells[:MAX_SAMPLE_SIZE, :MAX_SAMPLE_SIZE].ravel().tolist()
        decimal_mark = find_decimal_mark(sample, self.decimal_mark)
        columns = tuple(
            replace(column, decimal_mark=decimal_mark, text_numbers=self.text_numbers)
            for column in body.build_columns(names, slice(None))
        )
        return Table(self.origin, columns, checksum, tuple(notes))

    def build_columns(self, names: Sequence[str], rows: slice) -> tuple[Column, ...]:
        """Build a column from `rows` for each of `names`, skipping unnamed empty columns."""
        import pandas as pd

        columns, line_numbers = [], self.line_numbers[rows]
        for number, (name, cells) in enumerate(zip(names, self.cells[rows].T, strict=False), 1):
            if name or _is_nonblank(cells).any():
                codes, values = pd.factorize(cells.astype(object))
                # If all cells are distinct, as measurements are, the view avoids a copy.
                values = cells if len(values) == len(cells) else values.astype(TEXT_DTYPE)
                name, codes = name or f"column {number}", codes.astype(np.int32)
                columns.append(Column(name, self.origin, values, codes, line_numbers))
        return tuple(columns)

    def _match_rows(self, expected_cells: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that equal `expected_cells` (columns,)."""
        is_match = np.ones(len(self.cells), bool)
        for cells, expected in zip(self.cells.T, expected_cells, strict=True):
            is_match[is_match] = cells[is_match] == expected
            if not is_match.any():
                break
        return is_match

    def _find_summary_start(self, start: int) -> int:
        """Return the index of the first summary row after row `start`, or else the row count.

        Summary rows end the table. Each has a caption that no record has, and then only numbers.
        """
        summary_start = len(self.cells)
        for row in range(len(self.cells) - 1, start, -1):
            index = int(_is_nonblank(self.cells[row]).argmax())
            caption = normalize_cell(self.cells[row, index]).rstrip(":")
            if caption not in SUMMARY_CAPTIONS | AMBIGUOUS_SUMMARY_CAPTIONS:
                break
            texts = map(normalize_cell, self.cells[row, index + 1 :].tolist())
            has_text = any(
                any(map(str.isalpha, text)) and np.isnan(parse_number(text)) for text in texts
            )
            if has_text or (self.cells[start:row, index] == self.cells[row, index]).any():
                break
            if caption in SUMMARY_CAPTIONS:
                summary_start = row
        return summary_start

    def _is_description_row(self, row: int) -> bool:
        """Return whether `row` has only text, none of which occurs in the rows below it.

        Some of that text must be in columns that are otherwise numeric or categorical.
        """
        if row >= len(self.cells):
            return False
        if np.strings.find(self.cells[row : row + 2, :MAX_SAMPLE_SIZE], '{"ImportId"').max() >= 0:
            return True
        if set(np.strings.strip(self.cells[row]).tolist()) <= {"", "-"}:  # a row of no units
            return True
        names = ["?"] * min(MAX_SAMPLE_SIZE, self.cells.shape[1])
        sample_rows = slice(row + MAX_DESCRIPTION_ROWS, row + MAX_SAMPLE_SIZE)
        if len(self.cells[sample_rows]) < MIN_SAMPLE_ROWS:
            return False
        mismatch_count = 0
        row_cells = self.build_columns(names, slice(row, row + 1))
        for cell, sample in zip(row_cells, self.build_columns(names, sample_rows), strict=True):
            if not np.isnan(cell.numeric_values[0]):
                return False
            if cell.is_value_present[0] and sample.is_value_present.any():
                if cell.normalized_values[0] in sample.normalized_values:
                    return False
                is_categorical = 2 * sample.is_value_present.sum() <= sample.is_row_present.sum()
                mismatch_count += sample.is_numeric or is_categorical
        is_sparse = 2 * _is_nonblank(self.cells[row]).sum() < self.cells.shape[1]
        return mismatch_count >= (1 if is_sparse else 2)


def build_grid(origin: str, rows: Sequence[Sequence[str]], line_numbers: Sequence[int]) -> CellGrid:
    """Build a grid from `rows`, which must all have the same length."""
    cells = np.array(rows, TEXT_DTYPE).reshape(len(rows), -1 if rows else 0)
    return CellGrid(origin, cells, np.array(line_numbers, int))


def _is_nonblank(cells: np.ndarray) -> np.ndarray:
    return (cells != "") & ~np.strings.isspace(cells)
