"""An in-memory table, with column lookup by exact name, normalized name or alias."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

import numpy as np

from fedasd.data.diagnostics import Diagnostics, make_inferences, make_interpretation
from fedasd.data.encoding import ENCODING_HINT
from fedasd.data.normalization import normalize_name
from fedasd.data.tables.column import Column
from fedasd.data.tables.names import get_canonical_name, get_natural_sort_key
from fedasd.errors import FedasdError, format_suggestion

MAX_ROWS = 5_000_000
MAX_COLUMNS = 25_000
MAX_BYTES = 2**30

# Lookup keys of a column name, in order of precedence.
_KEY_FUNCTIONS: tuple[Callable[[str], str], ...] = (str, normalize_name, get_canonical_name)


@dataclass(frozen=True)
class Table:
    """Columns of equal length."""

    origin: str  # the file or directory name, for error messages
    columns: tuple[Column, ...]
    checksum: str
    notes: tuple[str, ...] = ()  # describe the rows that were skipped during reading

    def __post_init__(self) -> None:
        if not self.columns or not len(self):
            raise FedasdError(
                f"{self.origin}: no rows. The table needs a header line and one row per record."
            )
        check_table_size(self.origin, len(self), len(self.columns))

    def __len__(self) -> int:
        return len(self.columns[0].codes)

    def match_columns(self, name: str) -> list[Column]:
        """Return the columns that match `name` exactly, or else when normalized, or by alias."""
        for get_key, index in self._indexes.items():
            if matches := index.get(get_key(name)):
                return matches
        age_alias = {"age": "age_years", "age_years": "age"}.get(get_canonical_name(name))
        return self.get_columns_by_canonical_name(age_alias) if age_alias else []

    def get_columns_by_canonical_name(self, name: str) -> list[Column]:
        """Return every column whose canonical name is `name`."""
        return self._indexes[get_canonical_name].get(name, [])

    def find_column(self, name: str) -> Column | None:
        """Return the column that matches `name`, or None. Raise if several columns match."""
        matches = self.match_columns(name)
        if len(matches) > 1:
            first, second = matches[:2]
            origins = " and ".join(dict.fromkeys([first.origin, second.origin]))
            raise FedasdError(
                f"{origins}: columns {first.name!r} and {second.name!r} could both be {name!r}. "
                "Rename one, or use the exact column name in the study."
            )
        return matches[0] if matches else None

    def need(self, name: str, setting: str) -> Column:
        """Return the column that matches `name`, or raise an error that refers to `setting`."""
        if column := self.find_column(name):
            return column
        for column in self.columns:
            encoding = column.text_encoding
            if encoding and encoding.could_be_misdecoded(column.name.casefold(), name.casefold()):
                raise column.make_error(
                    None, f"decoded as {encoding.name}, this is not {name!r}. {ENCODING_HINT}"
                )
        hint = format_suggestion(name, (column.name for column in self.columns))
        raise FedasdError(f"{self.origin}: no column {name!r}. Add it, or set {setting}.{hint}")

    def is_pattern(self, name: str) -> bool:
        """Return whether `name` has the glob syntax `*`, `?` or `[...]` and names no column.

        Headers such as `Points?` and `weight [kg]` contain those characters too.
        """
        if name in self._indexes[str] or not has_glob_syntax(name):
            return False
        return "*" in name or bool(self._match_glob(name))

    def match_pattern(self, name: str) -> list[Column]:
        """Return the columns that match `name`, which may be a glob pattern."""
        return self._match_glob(name) if self.is_pattern(name) else self.match_columns(name)

    def _match_glob(self, pattern: str) -> list[Column]:
        pattern = pattern.casefold()
        return [column for column in self.columns if fnmatchcase(column.name.casefold(), pattern)]

    def expand_patterns(
        self, names: Iterable[str], excluded_columns: Iterable[Column] = ()
    ) -> tuple[str, ...]:
        """Replace each glob pattern in `names`, such as `lh_*`, with the matching column names.

        Matches are sorted naturally, so the result is independent of the file's column order. A
        pattern that starts with `!` removes its matches from the preceding names.
        """
        excluded_columns = set(excluded_columns)
        exact_names, expanded = self._indexes[str], list[str]()
        for name in names:
            if name.startswith("!") and name not in exact_names:
                pattern = name[1:].casefold()
                expanded = [
                    item
                    for item in expanded
                    if item.casefold() != pattern and not fnmatchcase(item.casefold(), pattern)
                ]
                continue
            if not self.is_pattern(name):
                expanded.append(name)
                continue
            matches = [
                column.name for column in self._match_glob(name) if column not in excluded_columns
            ]
            if not matches:
                raise FedasdError(
                    f"{self.origin}: no column matches {name!r}. Correct the pattern."
                )
            expanded += sorted(matches, key=get_natural_sort_key)
        return tuple(dict.fromkeys(expanded))

    def report_text_encodings(self) -> Diagnostics:
        """Report the encoding of each text file that the columns were read from."""
        encodings = {
            column.origin: column.text_encoding for column in self.columns if column.text_encoding
        }
        diagnostics, is_uniform = Diagnostics(), len(set(encodings.values())) == 1
        for origin, encoding in encodings.items():
            location = "" if is_uniform else f" in {Path(origin).name}"
            message = f"text encoding {encoding.name}{location}"
            diagnostics += make_interpretation(message, "text_encoding")
        if any(encoding.is_detected_code_page for encoding in encodings.values()):
            diagnostics += make_inferences(
                "a file's code page was detected from all of its rows. Set data.text_encoding, or "
                "text_encoding in the centre's mapping"
            )
        return diagnostics

    def select_rows(self, rows: np.ndarray) -> "Table":
        """Return the rows at the indices `rows`."""
        return replace(self, columns=tuple(column.select_rows(rows) for column in self.columns))

    def replace_columns(self, replacements: dict[Column, Column]) -> "Table":
        """Return the table with each key of `replacements` replaced by its value."""
        if not replacements:
            return self
        columns = tuple(replacements.get(column, column) for column in self.columns)
        return replace(self, columns=columns)

    @cached_property
    def _indexes(self) -> dict[Callable[[str], str], dict[str, list[Column]]]:
        """The columns grouped by key, for each of `_KEY_FUNCTIONS`."""
        indexes: dict[Callable[[str], str], dict[str, list[Column]]] = {}
        for get_key in _KEY_FUNCTIONS:
            index = indexes[get_key] = {}
            for column in self.columns:
                index.setdefault(get_key(column.name), []).append(column)
        return indexes


def has_glob_syntax(name: str) -> bool:
    """Return whether `name` contains a wildcard or a character class."""
    return any(character in name for character in "*?[")


def check_table_size(origin: object, row_count: int, column_count: int) -> None:
    """Raise if a table exceeds `MAX_ROWS` or `MAX_COLUMNS`."""
    if row_count > MAX_ROWS or column_count > MAX_COLUMNS:
        raise FedasdError(
            f"{origin}: over the limit of {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns. "
            "Remove rows or columns."
        )
