"""The units and value labels in a table's JSON sidecar, as BIDS defines it."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedasd.data.cache import combine_digests, hash_file
from fedasd.data.file_snapshot import track_files
from fedasd.data.normalization import is_autism_label, is_control_label, normalize_cell
from fedasd.data.tables.column import Column
from fedasd.data.tables.table import Table
from fedasd.errors import FedasdError

TIME_UNIT_PATTERNS = {
    "years": "years?|yrs?|y",
    "months": "months?|mos?",
    "weeks": "weeks?|wks?",
    "days": "days?|d",
}


def apply_sidecar(table: Table, path: Path) -> Table:
    """Attach the `Units` and `Levels` of the JSON file that has the stem of `path`, if any."""
    sidecar_path = path.with_suffix(".json")
    track_files([sidecar_path])
    if sidecar_path == path or not sidecar_path.is_file():
        return table
    entries = _load_entries(sidecar_path)
    replacements = {
        column: _describe_column(column, entry)
        for column in table.columns
        if isinstance(entry := entries.get(column.name), dict) and {"Units", "Levels"} & set(entry)
    }
    if not replacements:
        return table
    checksum = combine_digests([table.checksum, hash_file(sidecar_path)])
    return replace(table.replace_columns(replacements), checksum=checksum)


def _load_entries(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise FedasdError(
            f"{path}{line}: the sidecar is not valid JSON in UTF-8. Correct or remove it."
        ) from None
    return content if isinstance(content, dict) else {}


def _describe_column(column: Column, entry: dict[str, Any]) -> Column:
    unit, levels = entry.get("Units"), entry.get("Levels")
    value_labels = _parse_levels(levels) if isinstance(levels, dict) else {}
    return replace(
        column,
        unit=_normalize_unit(unit) if isinstance(unit, str) else None,
        value_labels=column.value_labels | value_labels,
    )


def _normalize_unit(unit: str) -> str | None:
    unit = normalize_cell(unit)
    names = (name for name, pattern in TIME_UNIT_PATTERNS.items() if re.fullmatch(pattern, unit))
    return next(names, unit or None)


def _parse_levels(levels: dict[str, Any]) -> dict[str, str]:
    """Return the value labels. A level is a description, or an object that may contain one.

    Descriptions are often whole sentences, so a code that is already a word, such as ASD, is
    replaced only by a recognised sex or diagnosis.
    """
    value_labels = {}
    for code, level in levels.items():
        description = level.get("Description") if isinstance(level, dict) else level
        value = normalize_cell(code)
        label = normalize_cell(description) if isinstance(description, str) else value
        is_word = any(map(str.isalpha, code))
        if not is_word or (_is_recognised(label) and not _is_recognised(value)):
            value_labels[value] = label
    value_labels.pop("", None)
    return value_labels


def _is_recognised(text: str) -> bool:
    return text in ("f", "m") or is_autism_label(text) or is_control_label(text)
