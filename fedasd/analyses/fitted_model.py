"""The interface of a saved model that its own analysis applies, and of its output."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedasd.analyses.document import Row
from fedasd.cohort import Cohort
from fedasd.data.diagnostics import ExclusionReason
from fedasd.models.adjustment import SiteEffects
from fedasd.storage import Arrays


@dataclass(frozen=True)
class PersonTable:
    """Values for each row of a cohort. They are personal data, and stay where the rows are."""

    columns: Arrays  # each shaped (rows,), with NaN for an empty cell
    reasons: np.ndarray | None = None  # (rows,): each `ExclusionReason`, if a row can have one
    warnings: tuple[str, ...] = ()

    def iter_rows(self, ids: np.ndarray) -> Iterator[Row]:
        """Yield `id`, the columns and `reason` for each row. A row with a reason has no values."""
        reasons = np.zeros(len(ids), int) if self.reasons is None else self.reasons
        columns = {name: values.tolist() for name, values in self.columns.items()}
        for index, (row_id, reason) in enumerate(zip(ids.tolist(), reasons.tolist(), strict=True)):
            cells = {
                name: None if reason or values[index] != values[index] else values[index]
                for name, values in columns.items()
            }
            yield {"id": row_id, **cells, "reason": str(ExclusionReason(reason)) if reason else ""}


class SiteEffectModel(Protocol):
    """A model that needs values for each site. They are fitted at the site, and stay there."""

    def fit_site_effects(self, cohort: Cohort) -> SiteEffects:
        """Return an array of one shape for each site of `cohort`, by name."""

    def select_reference(self, cohort: Cohort) -> Cohort:
        """Return the rows of new sites to fit on, or raise `FedasdError` if they are unsuitable."""


class FittedModel(Protocol):
    """What an analysis's `build_model` makes of the arrays in its `Result.model`.

    If its `has_site_effects` is true, it is also a `SiteEffectModel`.
    """

    def score_rows(self, cohort: Cohort, site_effects: SiteEffects) -> PersonTable:
        """Return the output of `fedasd predict`. Each row's values depend on that row alone."""
