"""Conversion of DataFrames and arrays from Python into a table, and any images or scans."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedasd.data.tables.formats import from_columns, from_frame
from fedasd.data.tables.table import Table
from fedasd.errors import FedasdError

LABEL_NAME = "class"
FORMS_MESSAGE = (
    "expected a path, a DataFrame, or a pair (X, y) in which y has one label, or one row of a "
    "DataFrame, for each row, image or scan in X."
)


def is_array_pair(data: Any) -> bool:
    """Return whether `data` is a tuple (X, y), and not a tuple of two centres' data."""
    if not (isinstance(data, tuple) and len(data) == 2):
        return False
    features, labels = data
    return _count_dimensions(labels) == 1 or (
        _is_frame(labels) and (_is_array(features) or is_array_stack(features))
    )


def is_array_stack(data: Any) -> bool:
    """Return whether `data` is a sequence of images or scans, which may differ in shape."""
    has_array_items = isinstance(data, list | tuple) and all(map(_is_array, data))
    return _count_dimensions(data) > 2 and (_is_array(data) or has_array_items)


def get_feature_names(features: Any) -> list[str]:
    """Return the column names of a DataFrame, or x1, x2 and so on for an array."""
    default_names = [f"x{index + 1}" for index in range(np.shape(features)[1])]
    return [str(name) for name in getattr(features, "columns", default_names)]


def convert_data(name: str, data: Any) -> tuple[Table, Sequence[np.ndarray] | None]:
    """Return the table of `data`, and its images or scans, which have one table row each."""
    features, labels = data if is_array_pair(data) else (data, None)
    is_valid = _count_dimensions(features) == 2 or is_array_stack(features)
    if not (is_valid and (labels is None or len(labels) == len(features))):
        raise FedasdError(f"{name}: {FORMS_MESSAGE}")
    if _is_frame(features) and labels is None:
        return from_frame(name, features), None
    label_columns = []
    if labels is not None:
        label_columns = list(labels.items()) if _is_frame(labels) else [(LABEL_NAME, labels)]
    if not is_array_stack(features):
        values = (
            [cells for _, cells in features.items()]
            if _is_frame(features)
            else np.asarray(features).T
        )
        columns = zip(get_feature_names(features), values, strict=True)
        return from_columns(name, [*columns, *label_columns]), None
    arrays = [np.asarray(array) for array in features]
    if any(array.dtype.kind not in "iuf" for array in arrays):
        raise FedasdError(f"{name}: the images or scans in X must be arrays of numbers.")
    return from_columns(name, label_columns or [("row", np.arange(len(arrays)))]), arrays


def _count_dimensions(data: Any) -> int:
    """Count the axes of an array, or of nested lists along their first items."""
    if isinstance(data, list | tuple):
        return 1 + _count_dimensions(data[0]) if data else 1
    return getattr(data, "ndim", 0)


def _is_frame(data: Any) -> bool:
    return hasattr(data, "columns")


def _is_array(data: Any) -> bool:
    return hasattr(data, "ndim") and not _is_frame(data)
