"""The cells that are refused, and the checks that are known to fail.

`cells` has the form ANALYSIS-OUTCOME-MECHANISM-HAZARD, where each part is `*` or names separated by
`|`. Both tables are strict: an entry fails in each of its cells where it no longer occurs.
"""

from collections.abc import Callable
from typing import NamedTuple


class Refusal(NamedTuple):
    """A `FedasdError` that is the correct response in `cells`."""

    cells: str
    message_fragment: str
    reason: str


class Defect(NamedTuple):
    """A wrong result, for which `check` fails in `cells`. The cells' other checks must pass."""

    cells: str
    check: Callable
    description: str


REFUSALS = (
    Refusal(
        "normative-*-private-*",
        "a private study cannot fit norms",
        "A z-score depends on its site's other controls, and clipping distorts the tails.",
    ),
    Refusal(
        "normative-continuous|multiclass-exact-*",
        "needs a binary label or none",
        "Only a binary label says who the controls are.",
    ),
    Refusal(
        "associate-multiclass-*-*",
        "takes a binary or a continuous label",
        "An association is one slope for each feature, and a label with three classes has two.",
    ),
)

DEFECTS: tuple[Defect, ...] = ()


def select_entries(entries, cell):
    """Return the `entries` whose pattern matches `cell` in all four parts."""
    return [
        entry
        for entry in entries
        if all(
            pattern == "*" or value in pattern.split("|")
            for pattern, value in zip(entry.cells.split("-"), cell, strict=True)
        )
    ]
