"""The display names of a binary label's two classes, in the label's own words where it has any."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from fedasd.data.normalization import contains_autism_label, normalize_cell, normalize_name

DIAGNOSIS_LABELS = "control", "autism"
NEUTRAL_LABELS = "negative", "positive"
# Matches the normalised names of the columns in which a code such as 1 or yes means autism.
DIAGNOSIS_COLUMN = re.compile(r"^(class|label|diagnosis|dx|dxgroup)$|asd|autis")
# The readers' interpretation of the label, which is run.json's only record of its two values.
LABEL_INTERPRETATION = re.compile(r"\blabel .*?: (.+) is positive, (.+) is negative$")
VALUE_LABEL = re.compile(r"^\S+ \((.+)\)$")  # as in `1 (ASD)`, from an SPSS or Stata file


def infer_binary_labels(data: Mapping[str, Any], interpretations: Iterable[str]) -> tuple[str, str]:
    """Return the names of the negative and the positive class, given the study's `data` settings.

    Codes are named control and autism only in a diagnosis column, and never for a stand-in label.
    """
    if (directory := data.get("positive_folder")) and not contains_autism_label(directory):
        return NEUTRAL_LABELS
    match = next(filter(None, map(LABEL_INTERPRETATION.search, interpretations)), None)
    positive = _get_value_name(match[1]) if match else data["positive"]
    negative = _get_value_name(match[2]) if match else None
    if positive and not _is_code(positive):
        if negative and not _is_code(negative):
            return negative, positive
        return "control" if contains_autism_label(positive) else f"not {positive}", positive
    column = data["label"]
    if column is None or DIAGNOSIS_COLUMN.search(normalize_name(column)):
        return DIAGNOSIS_LABELS
    if positive is None:
        return NEUTRAL_LABELS
    negative_label = f"{column} = {negative}" if negative else f"{column} ≠ {positive}"
    return negative_label, f"{column} = {positive}"


def _get_value_name(value: str) -> str:
    return VALUE_LABEL.sub(r"\1", value)


def _is_code(value: str) -> bool:
    """Return whether `value` is a number, yes or no, in the first of its spellings."""
    return not any(map(str.isalpha, normalize_cell(value.partition("/")[0])))
