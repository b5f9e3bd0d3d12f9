"""Parser for delimiter-separated text files, such as CSV and TSV."""

import csv
import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fedasd.data.tables.column import TEXT_DTYPE
from fedasd.data.tables.grid import HEADER_SEARCH_ROWS, CellGrid
from fedasd.data.tables.table import check_table_size
from fedasd.errors import FedasdError

SEPARATORS = ",;\t|"
CHUNK_CELLS = 2**20  # bounds memory, because each parsed cell is a Python object until it is stored


def read_delimited(path: Path, encoding: str) -> CellGrid:
    """Read every cell as text, so that pandas does not interpret values such as 007 or NA."""
    import pandas as pd

    with path.open(encoding=encoding) as file:
        first_lines = list(islice(file, HEADER_SEARCH_ROWS))
        separator = max(SEPARATORS, key=lambda candidate: _score_separator(candidate, first_lines))
        file.seek(0)
        line_numbers, widths = _measure_rows(
            path, csv.reader(file, delimiter=separator, skipinitialspace=True)
        )
        row_count, max_width = len(line_numbers), int(widths.max(initial=0))
        check_table_size(path, row_count - HEADER_SEARCH_ROWS, max_width)
        if row_count * max_width > 10 * widths.sum() + CHUNK_CELLS:
            raise _make_width_error(
                path, line_numbers[widths.argmax()], "far more cells than the other lines"
            )
        cells, start = np.empty((row_count, max_width), TEXT_DTYPE), 0
        if cells.size:
            file.seek(0)
            chunks = pd.read_csv(
                file,
                sep=separator,
                names=range(max_width),
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
                chunksize=max(1, CHUNK_CELLS // max_width),
            )
            try:
                for chunk in chunks:
                    cells[start : start + len(chunk)] = chunk.to_numpy()
                    start += len(chunk)
            except pd.errors.ParserError:
                raise _make_quote_error(path, line_numbers[-1]) from None
    decimal_mark = "," if separator == ";" else "."
    grid = CellGrid(str(path), cells, line_numbers, decimal_mark).drop_empty_rows()
    if len(grid.line_numbers):
        _check_row_widths(path, grid, widths[np.searchsorted(line_numbers, grid.line_numbers)])
    return grid


def _score_separator(separator: str, lines: list[str]) -> tuple[int, int]:
    """Return how many `lines` have the modal non-zero count of `separator`, and that count."""
    histogram = Counter(re.sub(r'"[^"]*"', "", line).count(separator) for line in lines)
    scores = ((line_count, count) for count, line_count in histogram.items() if count)
    return max(scores, default=(0, 0))


def _measure_rows(path: Path, reader: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's first line number and cell count, neither of which pandas reports."""
    end_line_numbers, widths = [0], []
    try:
        for cells in reader:
            end_line_numbers.append(reader.line_num)
            widths.append(len(cells))
    except csv.Error:
        raise _make_quote_error(path, end_line_numbers[-1] + 1) from None
    return np.array(end_line_numbers[:-1], int) + 1, np.array(widths, int)


def _check_row_widths(path: Path, grid: CellGrid, widths: np.ndarray) -> None:
    """Raise if a row ends before the last named column, or has a value beyond the header."""
    header_row = grid.find_header_row()
    named_width = np.flatnonzero(np.strings.strip(grid.cells[header_row]) != "")[-1] + 1
    has_extra_cells = (np.strings.strip(grid.cells[:, widths[header_row] :]) != "").any(axis=1)
    is_ragged = ((widths < named_width) | has_extra_cells) & (np.arange(len(widths)) > header_row)
    if is_ragged.any():
        row = is_ragged.argmax()
        raise _make_width_error(
            path, grid.line_numbers[row], f"{widths[row]} cells under a header of {named_width}"
        )


def _make_width_error(path: Path, line_number: int, message: str) -> FedasdError:
    return FedasdError(
        f"{path}, line {line_number}: {message}. Correct or remove the line, and quote any cell "
        "that contains the separator."
    )


def _make_quote_error(path: Path, line_number: int) -> FedasdError:
    return FedasdError(f"{path}, line {line_number}: a quote is never closed. Close it.")
