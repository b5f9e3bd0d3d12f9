"""A dictionary-encoded table column, and the parsing of its values."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fedasd.data.encoding import ENCODING_HINT, TextEncoding
from fedasd.data.normalization import SPREADSHEET_ERRORS, normalize_cell
from fedasd.data.tables.numbers import (
    DECIMAL_MARKS,
    is_grouped_number,
    parse_censored_number,
    parse_number,
)
from fedasd.errors import FedasdError

# numpy's variable-width string dtype. A shared StringDType() instance would never free the strings
# of the first array that uses it.
TEXT_DTYPE = "T"
MIN_NUMERIC_FRACTION = 0.8  # of the non-missing cells; the remainder count as data-entry errors
MAX_MAGNITUDE_RATIO = 10  # 4.112 among integers that are this many times larger is ambiguous


@dataclass(frozen=True, eq=False)
class Column:
    """Cells stored as indices into the distinct values, so that each value is parsed once."""

    name: str
    origin: str  # the file name, for error messages
    values: np.ndarray  # (distinct,): raw text, or floats if the file format is typed
    codes: np.ndarray  # (rows,): indices into values
    line_numbers: np.ndarray  # (rows,): the line in the file, or 0 for a row that a join added
    decimal_mark: str | None = "."  # the file's, or None if its cells contradict its format
    # In a spreadsheet, the numbers that are stored as text. Elsewhere None, for all of them.
    text_numbers: frozenset[str] | None = None
    value_labels: dict[str, str] = field(default_factory=dict)  # keyed by normalized value
    missing_code_counts: dict[str, int] = field(default_factory=dict)  # masked cells by code
    text_encoding: TextEncoding | None = None  # None unless the column is from a text file
    unit: str | None = None  # as a sidecar declares it

    @property
    def is_text(self) -> bool:
        """Whether `values` contains raw text rather than floats."""
        return self.values.dtype.kind != "f"

    @cached_property
    def normalized_values(self) -> list[str]:
        """The result of `normalize_cell` for each distinct value."""
        return [normalize_cell(value) for value in self.values.tolist()]

    @property
    def stripped_values(self) -> list[str]:
        """The raw text of each distinct value, without surrounding whitespace."""
        if not self.is_text:
            return self.normalized_values
        return [value.strip() for value in self.values.tolist()]

    @cached_property
    def labels(self) -> list[str]:
        """The value label of each distinct value, or its normalized text if it has no label."""
        return [self.value_labels.get(value, value) for value in self.normalized_values]

    @property
    def is_value_labelled(self) -> np.ndarray:
        """A mask of the distinct values that have a value label."""
        if not self.value_labels:
            return np.zeros(len(self.values), bool)
        return np.isin(self.normalized_values, list(self.value_labels))

    @property
    def has_labelled_categories(self) -> bool:
        """Whether most distinct values have a value label, so that the numbers are only codes.

        0 and 1 with the labels no and yes are their own numbers.
        """
        is_labelled = self.is_value_labelled
        is_majority = 2 * is_labelled.sum() > self.is_value_present.sum()
        return bool(is_majority) and self.labels != self.normalized_values

    @property
    def counts(self) -> np.ndarray:
        """The row count of each distinct value."""
        return np.bincount(self.codes, minlength=len(self.values))

    @property
    def numeric_values(self) -> np.ndarray:
        """Each distinct value as a float, or NaN if it is not a number."""
        return self._parsed_values[0]

    @property
    def is_value_present(self) -> np.ndarray:
        """A mask of the distinct values that are not missing-value tokens."""
        return self._parsed_values[1]

    @property
    def is_row_present(self) -> np.ndarray:
        """A mask of the rows whose cell is not missing."""
        return self.is_value_present[self.codes]

    @property
    def censored_values(self) -> tuple[np.ndarray, np.ndarray]:
        """The limit and side of each distinct value, as `parse_censored_number` returns them."""
        is_unparsed = self.is_value_present & np.isnan(self.numeric_values)
        limits, sides = np.full(len(self.values), np.nan), np.zeros(len(self.values), np.int8)
        for index in np.flatnonzero(is_unparsed):
            limits[index], sides[index] = parse_censored_number(normalize_cell(self.values[index]))
        return limits, sides

    @property
    def is_value_censored(self) -> np.ndarray:
        """A mask of the distinct values that are limits, such as `>90`."""
        return ~np.isnan(self.censored_values[0])

    @property
    def is_value_text(self) -> np.ndarray:
        """A mask of the distinct values that are neither missing, nor numbers, nor censored."""
        return self.is_value_present & np.isnan(self.numeric_values) & ~self.is_value_censored

    @cached_property
    def is_numeric(self) -> bool:
        """Whether at least `MIN_NUMERIC_FRACTION` of the non-missing cells are numbers."""
        counts = self.counts
        number_count = counts[~np.isnan(self.numeric_values)].sum()
        return number_count >= MIN_NUMERIC_FRACTION * counts[self.is_value_present].sum()

    @property
    def spreadsheet_error_mask(self) -> np.ndarray:
        """A mask of the rows whose cell is a spreadsheet error, such as #DIV/0!."""
        is_error = np.zeros(len(self.values), bool)
        for index in np.flatnonzero(~self.is_value_present):
            is_error[index] = str(self.values[index]).strip().lower() in SPREADSHEET_ERRORS
        return is_error[self.codes]

    def to_numbers(self) -> np.ndarray:
        """Return the cells as floats of shape (rows,), with NaN for missing values and text.

        A censored value is read at its limit.
        """
        self.require_plain_numbers()
        return np.fmax(self.numeric_values, self.censored_values[0])[self.codes]

    def text(self) -> np.ndarray:
        """Return the raw text of each cell, without surrounding whitespace."""
        return np.array(self.stripped_values, str)[self.codes]

    def select_rows(self, rows: np.ndarray) -> "Column":
        """Select the indices `rows`, where -1 gives an empty cell, and drop unused values."""
        empty_value = np.array([""], TEXT_DTYPE) if self.is_text else np.array([np.nan])
        codes = np.append(self.codes, len(self.values))[rows]
        used_codes, codes = np.unique(codes, return_inverse=True)
        return replace(
            self,
            values=np.concatenate([self.values, empty_value])[used_codes],
            codes=codes.astype(np.int32),
            line_numbers=np.append(self.line_numbers, 0)[rows],
        )

    def match_values(self, targets: tuple[str, ...]) -> np.ndarray:
        """Return a mask of the distinct values that match `targets` by number, text or label."""
        keys = list({normalize_cell(target) for target in targets} - {""})
        numbers = [parse_number(key) for key in keys]
        is_match = np.isin(self.numeric_values, numbers)
        if np.isnan(numbers).any():
            self.require_correct_decoding(keys)
            is_match |= np.isin(self.normalized_values, keys) | np.isin(self.labels, keys)
        return is_match

    def recode_values(self, replacements: dict[str, str]) -> "Column":
        """Return a copy in which each key of `replacements` is replaced by its value."""
        values = np.array(self.values if self.is_text else self.normalized_values, TEXT_DTYPE)
        for old_value, new_value in replacements.items():
            values[self.match_values((old_value,))] = new_value
        return replace(self, values=values, value_labels={})

    def mask_values(self, is_code: np.ndarray) -> "Column":
        """Set the distinct values in `is_code` to missing, and update `missing_code_counts`."""
        values, code_counts = self.values.copy(), dict(self.missing_code_counts)
        row_counts = self.counts
        for index in np.flatnonzero(is_code):
            code = normalize_cell(values[index])
            code_counts[code] = code_counts.get(code, 0) + int(row_counts[index])
        values[is_code] = "" if self.is_text else np.nan
        return replace(self, values=values, missing_code_counts=code_counts)

    def scale_values(self, factor: float) -> "Column":
        """Return a copy with every number multiplied by `factor`."""
        self.require_plain_numbers()
        if (is_text := self.is_value_text).any():
            raise self.make_error(is_text[self.codes], "text cannot be scaled. Correct the cell.")
        values = self.numeric_values * factor
        if (is_censored := self.is_value_censored).any():
            limits, sides = self.censored_values
            signs = np.array(["<", "≥", ">"], TEXT_DTYPE)[sides + 1]
            prefixes = np.where(is_censored, signs, "")
            values = prefixes + np.strings.mod("%.16e", np.fmax(values, limits * factor))
        return replace(self, values=values, value_labels={}, unit=None)

    def make_error(self, row_mask: np.ndarray | None, message: str) -> FedasdError:
        """Build an error that gives the line of the first row in `row_mask`, but not its value."""
        line = "" if row_mask is None else f", line {self.line_numbers[np.argmax(row_mask)]}"
        return FedasdError(f"{self.origin}{line}, column {self.name!r}: {message}")

    def require_correct_decoding(self, expected_values: Iterable[str]) -> None:
        """Raise if the column has one of the normalized `expected_values` only in garbled form."""
        encoding = self.text_encoding
        candidates = [value for value in expected_values if not value.isascii()]
        if not (encoding and candidates):
            return
        for expected in set(candidates).difference(self.normalized_values):
            # The raw text is compared, because NFKC turns some garbled characters into ASCII.
            texts = (text.casefold() for text in self.stripped_values)
            is_garbled = np.array([encoding.could_be_misdecoded(text, expected) for text in texts])
            if is_garbled.any():
                raise self.make_error(
                    is_garbled[self.codes],
                    f"decoded as {encoding.name}, this value differs only in its non-ASCII "
                    "characters from one in the study or at another centre, so one of the files "
                    f"has another encoding. {ENCODING_HINT}",
                )

    def require_plain_numbers(self) -> None:
        """Raise if a number such as 1,234 could have a thousands separator."""
        if self.is_text and (ambiguous_indices := self._find_ambiguous_numbers()):
            raise self.make_error(
                np.isin(self.codes, ambiguous_indices),
                "the number may have a thousands separator or a decimal mark. Save it with no "
                "thousands separator, and with the decimal mark of the other cells.",
            )

    def _find_ambiguous_numbers(self) -> list[np.intp]:
        """Return the indices of the distinct values in which a mark may separate thousands.

        A mark is a decimal mark if it is the file's, or if a number such as 1,5 shows it, unless
        the column also has the other mark, or integers that are far larger.
        """

        def is_grouped(index: np.intp) -> bool:
            return is_grouped_number(normalize_cell(self.values[index]))

        numbers = self.numeric_values
        is_number = ~np.isnan(numbers)
        if indices := list(filter(is_grouped, np.flatnonzero(~is_number & self.is_value_present))):
            return indices
        masks = {
            mark: is_number & (np.strings.find(self.values, mark) >= 0) for mark in DECIMAL_MARKS
        }
        has_both_marks = all(mask.any() for mask in masks.values())
        has_no_mark = is_number & ~masks["."] & ~masks[","]
        max_integer = np.abs(numbers[has_no_mark]).max(initial=0)
        for mark, mask in masks.items():
            indices = list(np.flatnonzero(mask))
            is_far_smaller = (
                MAX_MAGNITUDE_RATIO * np.abs(numbers[mask]).max(initial=0) < max_integer
            )
            is_doubtful = mark != self.decimal_mark or is_far_smaller
            if has_both_marks or (is_doubtful and all(map(is_grouped, indices))):
                indices = [index for index in indices if self._is_stored_as_text(index)]
                if indices := list(filter(is_grouped, indices)):
                    return indices
        return []

    def _is_stored_as_text(self, index: np.intp) -> bool:
        return self.text_numbers is None or self.values[index] in self.text_numbers

    @cached_property
    def _parsed_values(self) -> tuple[np.ndarray, np.ndarray]:
        """The pair of `numeric_values` and `is_value_present`."""
        # A vectorized cast is tried first, because `normalize_cell` is too slow for wide tables.
        values = self.values
        if self.is_text:
            values = np.where((values == "") | (values == "NA") | (values == "?"), "nan", values)
            values = np.strings.replace(values, ",", ".")
        with suppress(ValueError):
            # Python would parse 1_2 as 12.
            if not (self.is_text and (np.strings.find(values, "_") >= 0).any()):
                numbers = values.astype(float)
                return np.where(np.isinf(numbers), np.nan, numbers), ~np.isnan(numbers)
        texts = [normalize_cell(value) for value in self.values.tolist()]
        return np.array(list(map(parse_number, texts))), np.array(list(map(bool, texts)), bool)
