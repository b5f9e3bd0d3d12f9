"""Conversion of result tables to the rows of run.json and to CSV."""

import csv
import math
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pydantic_core

from fedasd.analyses.document import Point, Row, build_swept_columns, collect_table_rows
from fedasd.errors import escape_control_characters
from fedasd.storage import replace_atomically

FORMULA_PREFIXES = ("=", "+", "-", "@")  # a spreadsheet evaluates cells that start with these


def add_sweep_columns(rows: Iterable[Row], point: Point, point_number: int) -> list[Row]:
    """Return `rows` with the columns that identify their sweep point, and with its warnings."""
    trailing_columns = build_swept_columns(point["swept"])
    trailing_columns |= {"point": point_number, "caution": " ".join(point["cautions"])}
    return [{"clients": point["clients"]} | row | trailing_columns for row in rows]


def collect_tables(record: Row) -> dict[str, list[Row]]:
    """Return the per-point tables of `record`, concatenated, and its sweep-level tables."""
    points = record["points"]
    names = dict.fromkeys(name for point in points for name in point["tables"])
    return {name: collect_table_rows(points, name) for name in names} | record.get("tables", {})


def align_columns(rows: list[Row]) -> list[Row]:
    """Return `rows` with the same keys in the same order, and None for a missing key."""
    empty_row = dict.fromkeys(key for row in rows for key in row)
    return [empty_row | row for row in rows]


def convert_to_json(value: Any) -> Any:
    """Convert `value` to JSON types. NaN and infinity become None, and a DataFrame a row list.

    An object of any other type becomes its `str`, with escapes for what UTF-8 cannot encode.
    """
    if isinstance(value, (float, np.floating)):  # `tolist` leaves a longdouble unchanged
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str):
        return _convert_to_text(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, dict):
        return {_convert_to_text(key): convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return convert_to_json(value.tolist())
    if hasattr(value, "columns"):  # detects a DataFrame without importing pandas
        has_labels = value.index.names != [None] or value.index.dtype.kind not in "iu"
        return convert_to_json(value.reset_index(drop=not has_labels).to_dict("records"))
    return _convert_to_text(value)


def _convert_to_text(value: object) -> str:
    text = str(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def serialize_json(value: Any) -> bytes:
    """Return a result of `convert_to_json` as ASCII JSON, several times faster than `json`."""
    return pydantic_core.to_json(value, ensure_ascii=True)


def write_csv(path: Path, rows: Iterable[Row], private: bool = False) -> None:
    """Write `rows`, which must have identical keys, atomically. `private` sets mode 0600."""
    escape_text = lru_cache(maxsize=256)(_escape_text)  # most columns of text repeat a few values

    def escape_cells(cells: Iterable[Any]) -> list[Any]:
        return [escape_text(cell) if isinstance(cell, str) else cell for cell in cells]

    with (
        replace_atomically(path, private) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        for index, row in enumerate(rows):
            if index == 0:
                writer.writerow(escape_cells(row))
            writer.writerow(escape_cells(row.values()))


def _escape_text(text: str) -> str:
    """Escape control characters, and prefix a possible formula with an apostrophe."""
    text = escape_control_characters(text)
    return f"'{text}" if text.lstrip().startswith(FORMULA_PREFIXES) else text
