"""Detection of the label column, and encoding of its values with autism as the positive class."""

from collections import Counter

import numpy as np

from fedasd.cohort import MIN_CELL_COUNT
from fedasd.data.diagnostics import Diagnostics, make_interpretation
from fedasd.data.normalization import (
    is_autism_label,
    is_control_label,
    normalize_cell,
    normalize_label,
    normalize_name,
)
from fedasd.data.tables.column import Column
from fedasd.data.tables.names import get_natural_sort_key
from fedasd.data.tables.table import Table
from fedasd.errors import FedasdError
from fedasd.study.settings import MAX_CLASSES

MAX_LABEL_VALUES = 20  # a column with more distinct raw values is not a candidate for the label
MULTICLASS_HINT = "set data.outcome to 'multiclass'."
CONTINUOUS_HINT = "For a score or an age, set data.outcome to 'continuous'."


def find_label_column(table: Table, name: str | None) -> Column | None:
    """Find the label by `name`, by a standard label name, or as the only diagnosis column."""
    if name or table.match_columns("class"):
        return table.find_column(name or "class")
    candidates = [column for column in table.columns if _is_diagnosis_column(column)]
    return candidates[0] if len(candidates) == 1 else None


def require_label_column(table: Table, name: str | None) -> Column:
    """Find the label as `find_label_column` does, and raise `FedasdError` if there is none."""
    if column := table.need(name, "data.label") if name else find_label_column(table, None):
        return column
    raise FedasdError(f"{table.origin}: cannot identify the label column. Set data.label.")


def is_abide(table: Table) -> bool:
    """Return whether `table` has ABIDE's label column, and so codes autism and male as 1."""
    return any(map(_is_abide_label, table.get_columns_by_canonical_name("class")))


def read_labels(column: Column, positive: str | None) -> tuple[np.ndarray, Diagnostics]:
    """Encode a binary label (rows,) as 1 for autism, 0 for the other value and NaN if missing."""
    is_positive = match_positive_values(column, positive)
    is_negative = column.is_value_present & ~is_positive
    keys = np.array([normalize_label(label) for label in column.labels])
    distinct_keys, inverse = np.unique(keys[is_negative], return_inverse=True)
    row_counts = np.bincount(inverse, column.counts[is_negative])
    negative_keys = distinct_keys[np.argsort(-row_counts, kind="stable")].tolist()
    if len(negative_keys) > MAX_CLASSES // 2 and column.is_numeric:
        raise column.make_error(None, f"too many values for a binary label. {CONTINUOUS_HINT}")
    if positive is None and negative_keys:
        _require_unambiguous_coding(column, negative_keys, bool(is_positive.any()))
    if len(negative_keys) > 1:
        if not is_positive.any():
            raise column.make_error(
                None, f"no value is recognised as autism. Set data.positive, or {MULTICLASS_HINT}"
            )
        raise column.make_error(
            (keys == negative_keys[-1])[column.codes],
            "a third value in a binary label. List it in data.missing, select two values in "
            f"data.keep, map it in data.centres, or {MULTICLASS_HINT}",
        )
    diagnostics = make_interpretation(
        f"label {column.name!r}: {_format_values(column, is_positive)} is positive, "
        f"{_format_values(column, is_negative)} is negative"
    )
    return np.where(column.is_value_present, is_positive, np.nan)[column.codes], diagnostics


def infer_classes(columns: list[Column]) -> tuple[str, ...]:
    """Collect the classes of a multiclass label from `columns`, which has one column per centre."""
    row_counts = Counter[str]()
    for column in columns:
        for index in np.flatnonzero(column.is_value_present):
            row_counts[column.labels[index]] += int(column.counts[index])
    classes = [name for name, row_count in row_counts.items() if row_count]
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise columns[0].make_error(
            None,
            f"a multiclass label needs 2 to {MAX_CLASSES} values; got {len(classes)}. "
            f"{CONTINUOUS_HINT}",
        )
    if min(row_counts[name] for name in classes) < MIN_CELL_COUNT:
        raise columns[0].make_error(
            None,
            f"a class has under {MIN_CELL_COUNT} rows. Map it to another class in data.centres, "
            "or exclude it with data.keep.",
        )
    return tuple(sorted(classes, key=get_natural_sort_key))


def read_classes(column: Column, classes: tuple[str, ...]) -> tuple[np.ndarray, Diagnostics]:
    """Encode a multiclass label (rows,) as indices into `classes`, with NaN if missing."""
    index_by_class = {normalize_cell(name): index for index, name in enumerate(classes)}
    class_indices = [
        index_by_class.get(label, index_by_class.get(value, np.nan))
        for label, value in zip(column.labels, column.normalized_values, strict=True)
    ]
    outcome = np.where(column.is_value_present, class_indices, np.nan)[column.codes]
    if (is_unlisted := np.isnan(outcome) & column.is_row_present).any():
        raise column.make_error(
            is_unlisted, "data.classes lacks this value. Add it, or list it in data.missing."
        )
    message = f"label {column.name!r}, with the classes {', '.join(classes)}"
    return outcome, make_interpretation(message)


def match_positive_values(column: Column, positive: str | None) -> np.ndarray:
    """Return a mask of the distinct values that equal `positive`, by default any autism label."""
    if positive is None:
        return np.array([is_autism_label(label) for label in column.labels], bool)
    positive_key = normalize_label(positive)
    pairs = zip(column.normalized_values, column.labels, strict=True)
    is_match = np.array([positive_key in map(normalize_label, pair) for pair in pairs], bool)
    return is_match & column.is_value_present


def _require_unambiguous_coding(
    column: Column, negative_keys: list[str], has_positive: bool
) -> None:
    """Raise unless the positive class is clear. `negative_keys` is in descending frequency.

    With 0 or -1 as the other value, 1 is autism. With 2, it is autism in ABIDE and could be either
    class elsewhere.
    """
    modal_key = negative_keys[0]
    if is_control_label(modal_key) or (modal_key == "2" and _is_abide_label(column)):
        return
    if not has_positive or modal_key.lstrip("-").replace(".", "").isdecimal():
        suffix = f", or {MULTICLASS_HINT}" if len(negative_keys) + has_positive > 2 else "."
        raise column.make_error(
            None, f"cannot determine which code means autism. Set data.positive{suffix}"
        )


def _format_values(column: Column, value_mask: np.ndarray) -> str:
    """Format the distinct values in `value_mask`, each in one spelling and with its value label."""
    spellings: dict[str, str] = {}
    for index in np.flatnonzero(value_mask):
        value = column.normalized_values[index]
        spelling = str(column.values[index]).strip() if column.is_text else value
        if value in column.value_labels:
            spelling += f" ({column.value_labels[value]})"
        spellings.setdefault(value, spelling)
    return "/".join(dict.fromkeys(spellings.values())) or "no value"


def _is_abide_label(column: Column) -> bool:
    return normalize_name(column.name) == "dxgroup"


def _is_diagnosis_column(column: Column) -> bool:
    """Return whether `column` has two values, one of which names autism (ASD, ASC, autistic)."""
    if len(column.values) > MAX_LABEL_VALUES:
        return False
    keys = {normalize_label(label) for label in column.labels} - {""}
    return len(keys) == 2 and any(is_autism_label(key) and key.startswith("a") for key in keys)
