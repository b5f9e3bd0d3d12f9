"""Loading of a `Table` from any supported file format, a DataFrame or arrays."""

import codecs
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from fedasd.data.cache import hash_file
from fedasd.data.encoding import ENCODING_HINT, TextEncoding, detect_encoding
from fedasd.data.normalization import normalize_cell
from fedasd.data.tables import arff
from fedasd.data.tables.column import TEXT_DTYPE, Column
from fedasd.data.tables.delimited import read_delimited
from fedasd.data.tables.grid import build_grid
from fedasd.data.tables.numbers import is_grouped_number
from fedasd.data.tables.sidecar import apply_sidecar
from fedasd.data.tables.table import MAX_BYTES, Table, check_table_size
from fedasd.errors import FedasdError

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".arff")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
# The pyreadstat function for each suffix of SPSS, Stata and SAS.
READSTAT_READERS = {
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".dta": "read_dta",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
BINARY_SUFFIXES = (*SPREADSHEET_SUFFIXES, *READSTAT_READERS, ".parquet")


def read_table(path: Path, text_encoding: str | None = None) -> Table:
    """Read `path` in the format of its suffix, with its JSON sidecar if it has one.

    A file with any other suffix is read as text, in `text_encoding` or else a detected one.
    """
    if path.stat().st_size > MAX_BYTES:
        raise FedasdError(
            f"{path}: over the limit of {MAX_BYTES >> 30} GiB. Remove unused columns."
        )
    readers = {
        **dict.fromkeys(SPREADSHEET_SUFFIXES, _read_spreadsheet),
        **dict.fromkeys(READSTAT_READERS, _read_with_readstat),
        ".parquet": _read_parquet,
    }
    read_file = readers.get(path.suffix.lower(), partial(_read_text, declared=text_encoding))
    return apply_sidecar(read_file(path, hash_file(path)), path)


def from_frame(origin: str, frame: Any) -> Table:
    """Build a table from a DataFrame. Named index levels become columns."""
    check_table_size(origin, *frame.shape)
    index_levels = [
        (name, frame.index.get_level_values(name))
        for name in frame.index.names
        if name is not None and name not in frame.columns
    ]
    return from_columns(origin, [*index_levels, *frame.items()])


def from_columns(origin: str, named_arrays: Iterable[tuple[str, Any]]) -> Table:
    """Build a table from (name, array) pairs. Error messages number its rows from 1."""
    columns, digest, line_numbers = [], sha256(), np.arange(0)
    for name, cells in named_arrays:
        cells = np.asarray(cells)
        is_exact_as_float = cells.dtype.kind in "iub" and np.abs(cells).max(initial=0) < 2**53
        if cells.dtype.kind == "f" or is_exact_as_float:
            values, codes = np.unique(cells.astype(float), return_inverse=True)
        else:
            texts = ["" if cell is None else str(cell) for cell in cells]
            values, codes = np.unique(np.array(texts, str), return_inverse=True)
        digest.update(str(name).encode() + values.tobytes() + codes.tobytes())
        if len(line_numbers) != len(codes):  # the columns share one array
            line_numbers = np.arange(1, len(codes) + 1)
        values = values if values.dtype.kind == "f" else values.astype(TEXT_DTYPE)
        columns.append(
            Column(str(name).strip(), origin, values, codes.astype(np.int32), line_numbers)
        )
    return Table(origin, tuple(columns), digest.hexdigest())


def _read_text(path: Path, checksum: str, declared: str | None) -> Table:
    try:
        name = codecs.lookup(declared).name if declared else detect_encoding(path.read_bytes())
        table = _parse_text(path, name, checksum)
    except UnicodeError:
        if declared:
            raise FedasdError(f"{path}: not text in {declared}. {ENCODING_HINT}") from None
        raise FedasdError(
            f"{path}: neither text nor a file with one of the suffixes "
            f"{', '.join(BINARY_SUFFIXES)}. Save it as 'CSV UTF-8'."
        ) from None
    encoding = TextEncoding(name, is_declared=bool(declared))
    columns = tuple(replace(column, text_encoding=encoding) for column in table.columns)
    return replace(table, columns=columns)


def _parse_text(path: Path, encoding: str, checksum: str) -> Table:
    codec = "utf-8-sig" if encoding == "utf-8" else encoding  # a byte-order mark is optional
    with path.open(encoding=codec) as file:
        if "\0" in file.read(2**16):
            raise UnicodeError
        file.seek(0)
        if arff.is_arff(file):
            file.seek(0)
            return arff.read_arff(path, file, checksum)
    return read_delimited(path, codec).to_table(checksum)


def _read_spreadsheet(path: Path, checksum: str) -> Table:
    """Read the largest visible sheet.

    This calls calamine directly, because pandas exposes neither sheet visibility nor error cells.
    """
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        workbook = CalamineWorkbook.from_path(path)
        sheets = [
            workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
            for sheet in workbook.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible
        ]
    except CalamineError:
        raise FedasdError(
            f"{path}: cannot be opened as a spreadsheet. Save it again without a password."
        ) from None
    if not sheets:
        raise FedasdError(f"{path}: every sheet is hidden. Unhide the sheet that has the data.")
    largest, *others = sorted(sheets, key=lambda sheet: -sheet.height * sheet.width)
    # A small sheet of notes is common and is ignored. A second large sheet is ambiguous.
    if others and 4 * others[0].height * others[0].width > largest.height * largest.width:
        raise FedasdError(
            f"{path}: sheets {largest.name!r} and {others[0].name!r} both contain tables. Hide "
            "one, or save the sheet that has the data as a separate file."
        )
    check_table_size(path, largest.height, largest.width)
    typed_rows = largest.to_python(skip_empty_area=False, preserve_errors=True)
    rows = [
        [str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row]
        for row in typed_rows
    ]
    texts = {cell for row in typed_rows for cell in row if isinstance(cell, str)}
    grid = replace(
        build_grid(str(path), rows, range(1, len(rows) + 1)),
        text_numbers=frozenset(text for text in texts if is_grouped_number(normalize_cell(text))),
    )
    return grid.drop_empty_rows().to_table(checksum)


def _read_with_readstat(path: Path, checksum: str) -> Table:
    import pyreadstat

    read_file = getattr(pyreadstat, READSTAT_READERS[path.suffix.lower()])
    try:
        try:
            frame, metadata = read_file(path)
        except (OverflowError, ValueError):  # a date outside the years 1 to 9999, often a code
            frame, metadata = read_file(path, disable_datetime_conversion=True)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError):
        raise FedasdError(
            f"{path}: cannot be opened as an SPSS, Stata or SAS file. Export it again."
        ) from None
    columns = []
    for column in from_frame(str(path), frame).columns:
        value_labels = {
            normalize_cell(value): normalize_cell(label)
            for value, label in metadata.variable_value_labels.get(column.name, {}).items()
        }
        columns.append(replace(column, value_labels=value_labels))
    return Table(str(path), tuple(columns), checksum)


def _read_parquet(path: Path, checksum: str) -> Table:
    import pandas as pd
    from pyarrow import ArrowException, parquet

    try:
        metadata = parquet.read_metadata(path)
        check_table_size(path, metadata.num_rows, metadata.num_columns)
        frame = pd.read_parquet(path)
    except ArrowException:
        raise FedasdError(f"{path}: cannot be opened as a Parquet file. Export it again.") from None
    return replace(from_frame(str(path), frame), checksum=checksum)
