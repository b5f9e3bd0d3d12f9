"""Diagnostics from reading data. They name columns, codes and counts, but never a person."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum

import numpy as np

from fedasd.cohort import COUNT_GROUP_COUNT

LEAKAGE_ACCURACY_THRESHOLD = 0.98  # a predictor with this balanced accuracy leaks the label
GENERATED_DATA_WARNING = "Generated data: these figures describe no real people."
SITE_CONFOUNDING_WARNING = (
    "The site predicts the label almost perfectly, so the model may recognise sites and not autism."
)


class ExclusionReason(IntEnum):
    """Reason why an input is excluded.

    The values index count arrays that are summed across sites. The member names are written to
    reports and prediction files.
    """

    USED = 0
    NO_LABEL = 1
    A_GAP = 2
    NO_ANSWERS = 3
    EXCLUDED_SITE = 4
    NO_SCAN = 5
    SCAN_NOT_IN_THE_TABLE = 6
    NO_PHOTO = 7
    UNREADABLE_PHOTO = 8
    PHOTO_OVER_THE_LIMIT_OF_120_MEGAPIXELS = 9
    NO_FACE = 10
    SEVERAL_FACES = 11
    COPY_OF_ANOTHER_PHOTO = 12
    SAME_PHOTO_IN_BOTH_CLASSES = 13
    NOT_KEPT = 14
    NOT_IN_THE_TABLE_OF_FEATURES = 15
    MOST_ANSWERS_MISSING = 16
    AN_EXTREME_VALUE = 17
    A_COVARIATE_MISSING = 18
    AGE_OUTSIDE_THE_FITTED_RANGE = 19
    TOO_FEW_CONTROLS_WITH_SUCH_COVARIATES = 20
    TOO_FEW_CONTROLS_AT_THE_SITE = 21

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class DataIssue(IntEnum):
    """Condition that readers count without excluding the row. The counts are summed over sites."""

    GENERATED_ROWS = 0
    MISSING_VALUES = 1
    IMPOSSIBLE_VALUES = 2
    UNKNOWN_CATEGORIES = 3
    PEOPLE_WITH_A_FLAT_REGION = 4
    PEOPLE_WITH_SEVERAL_RUNS = 5


def _make_zero_counts() -> np.ndarray:
    return np.zeros((len(ExclusionReason), COUNT_GROUP_COUNT), int)


@dataclass(frozen=True)
class Diagnostics:
    """Messages and counts from reading data. The `+` operator merges two instances."""

    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # problems that may invalidate the estimates
    issue_counts: dict[DataIssue, int] = field(default_factory=dict)
    exclusion_counts: np.ndarray = field(default_factory=_make_zero_counts)  # (reasons, classes)
    interpretations: tuple[str, ...] = ()  # how the data was read where no setting declared it
    unused_columns: tuple[str, ...] = ()
    applied_settings: frozenset[str] = frozenset()  # data settings that applied to some column
    # Each way in which one person's reading depended on other persons' rows, with its remedy. A
    # centre rejects a private study that has any.
    inferences: tuple[str, ...] = ()

    def __add__(self, other: "Diagnostics") -> "Diagnostics":
        return Diagnostics(
            notes=tuple(dict.fromkeys(self.notes + other.notes)),
            warnings=self.warnings + other.warnings,
            issue_counts={
                issue: self.issue_counts.get(issue, 0) + other.issue_counts.get(issue, 0)
                for issue in DataIssue
            },
            exclusion_counts=self.exclusion_counts + other.exclusion_counts,
            interpretations=tuple(dict.fromkeys(self.interpretations + other.interpretations)),
            unused_columns=tuple(dict.fromkeys(self.unused_columns + other.unused_columns)),
            applied_settings=self.applied_settings | other.applied_settings,
            inferences=self.inferences + other.inferences,
        )

    def prefix_centre_name(self, name: str, common_messages: Collection[str]) -> "Diagnostics":
        """Prefix `name` to each note and interpretation that is not in `common_messages`."""

        def add_prefix(messages: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(
                message if message in common_messages else f"{name}: {message}"
                for message in messages
            )

        return replace(
            self, notes=add_prefix(self.notes), interpretations=add_prefix(self.interpretations)
        )


def make_notes(*notes: str) -> Diagnostics:
    """Build diagnostics that contain only `notes`."""
    return Diagnostics(notes=notes)


def make_interpretation(message: str, *settings: str) -> Diagnostics:
    """Build diagnostics with one interpretation, and mark the `settings` that apply to it."""
    return Diagnostics(interpretations=(message,), applied_settings=frozenset(settings))


def make_inferences(*messages: str) -> Diagnostics:
    """Build diagnostics that contain only the inferences `messages`."""
    return Diagnostics(inferences=messages)


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, as in `1 cell` or `1,200 cells`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Iterable[object], max_count: int) -> str:
    """Format the first `max_count` items and count the remainder, as in `a, b and 3 more`."""
    items = list(items)
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(map(str, items[:max_count])) + suffix
