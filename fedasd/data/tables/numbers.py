"""The spellings of a number in a cell: decimal marks, thousands separators and censoring."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

DECIMAL_MARKS = (".", ",")

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")
_GROUPED_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}([., ']\d{3})+([.,]\d+)?")
_CENSORED_NUMBER = re.compile(r"(?P<sign>[<>]=?|[≤≥]) ?(?P<limit>.+)|(?P<minimum>.+?) ?\+")


def parse_number(text: str) -> float:
    """Parse normalized `text` with either decimal mark, or return NaN."""
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else np.nan
    return number if np.isfinite(number) else np.nan


def parse_censored_number(text: str) -> tuple[float, int]:
    """Parse normalized `text` such as `>90`, `≤5` or `89+` into its limit, or NaN, and its side.

    The side is -1 or 1 if the value is strictly below or above the limit, and otherwise 0.
    """
    match = _CENSORED_NUMBER.fullmatch(text)
    if not match or is_grouped_number(limit := match["limit"] or match["minimum"]):
        return np.nan, 0
    return parse_number(limit), {"<": -1, ">": 1}.get(match["sign"], 0)


def is_grouped_number(text: str) -> bool:
    """Return whether normalized `text`, such as `4.112`, could have a thousands separator."""
    return bool(_GROUPED_NUMBER.fullmatch(text))


def find_decimal_mark(cells: Iterable[str], default: str) -> str | None:
    """Return the format's `default` mark, or None if most unambiguous decimals have the other."""
    cells = list(cells)
    text = "".join(cells)
    if all(mark == default or mark not in text for mark in DECIMAL_MARKS):
        return default
    counts = Counter(
        mark
        for cell in map(str.strip, cells)
        for mark in DECIMAL_MARKS
        if mark in cell and _NUMBER.fullmatch(cell) and not is_grouped_number(cell)
    )
    return default if 2 * counts[default] >= counts.total() else None
