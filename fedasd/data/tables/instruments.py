"""Detection of the supported screening questionnaires."""

from dataclasses import dataclass

import numpy as np

from fedasd.data.normalization import normalize_name
from fedasd.data.tables.column import Column
from fedasd.data.tables.table import Table
from fedasd.errors import FedasdError

MAX_INVALID_ITEM_FRACTION = 0.02  # more invalid responses indicate a different coding


@dataclass(frozen=True)
class Instrument:
    """A questionnaire, with the item names that one table uses."""

    setting: str  # the value of data.instrument
    title: str
    items: tuple[str, ...]
    max_score: float  # each item is scored from 0 to this value
    is_for_toddlers: bool


# The title, item count and maximum item score for each value of data.instrument.
INSTRUMENTS = {
    "aq-10": ("AQ-10", 10, 1),
    "q-chat-10": ("Q-CHAT-10", 10, 1),
    "q-chat-25": ("Q-CHAT-25", 25, 4),
}


def detect_instrument(
    table: Table, declared: str | None, checks_scores: bool = True
) -> Instrument | None:
    """Return the `declared` instrument, or else one that `table` identifies unambiguously.

    Without `checks_scores`, only the header decides.
    """
    if declared == "none":
        return None
    if declared:
        title, item_count, max_score = INSTRUMENTS[declared]
        if items := _find_items(table, "qchat", item_count) or _find_items(table, "A", item_count):
            return Instrument(declared, title, items, max_score, declared.startswith("q-chat"))
        raise FedasdError(
            f"{table.origin}: {title} needs exactly the items Q1 to Q{item_count}. Rename the "
            "columns, or remove data.instrument."
        )
    for setting in ("q-chat-25", "q-chat-10"):
        if _find_items(table, "qchat", INSTRUMENTS[setting][1]):
            return detect_instrument(table, setting)
    # Any questionnaire can have ten numbered items, so they must also be scored 0 or 1.
    items = _find_items(table, "A", 10)
    columns = [table.match_columns(item)[0] for item in items]
    if items and (not checks_scores or _has_binary_scores(columns)):
        return Instrument("aq-10", "AQ-10 or Q-CHAT-10", items, 1, False)
    return None


def _find_items(table: Table, prefix: str, item_count: int) -> tuple[str, ...]:
    """Return the item names if `table` has exactly `item_count` items with `prefix`, or else ()."""
    items = tuple(f"{prefix}{number}" for number in range(1, item_count + 1))
    is_complete = all(map(table.match_columns, items))
    return items if is_complete and not table.match_columns(f"{prefix}{item_count + 1}") else ()


def _has_binary_scores(columns: list[Column]) -> bool:
    """Return whether the responses are 0 or 1.

    A few invalid responses are tolerated under the public files' names (A1, A1_Score), but not
    under the generic Q1.
    """
    response_count = sum(column.is_row_present.sum() for column in columns)
    invalid_count = sum(
        column.counts[column.is_value_present & ~np.isin(column.numeric_values, (0, 1))].sum()
        for column in columns
    )
    has_public_names = normalize_name(columns[0].name).startswith("a")
    return invalid_count <= (MAX_INVALID_ITEM_FRACTION * response_count if has_public_names else 0)
