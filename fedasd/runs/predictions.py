"""A model's scores on new data, as output rows and as metrics against any labels."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedasd.analyses.document import Row
from fedasd.analyses.fitted_model import PersonTable
from fedasd.data.dataset import Dataset
from fedasd.evaluation.estimates import round_interval
from fedasd.evaluation.local import estimate_local_metrics
from fedasd.families.metrics import HeldOutPredictions, get_metric_names
from fedasd.storage import Arrays
from fedasd.study import Study


@dataclass(frozen=True)
class ModelOutput:
    """The columns that a model gives for every row of `dataset`."""

    dataset: Dataset
    columns: Arrays

    def iter_rows(self) -> Iterator[Row]:
        """Yield one output row per input row. An excluded row has a reason and no values."""
        table = PersonTable(self.columns, self.dataset.exclusion_reasons)
        return table.iter_rows(self.dataset.cohort.ids)

    def compute_metrics(self) -> tuple[int, dict[str, list]] | None:
        """Return None, since only a predictor has metrics against the label."""
        return None


@dataclass(frozen=True)
class Predictions(ModelOutput):
    """A predictor's output, with its scores, which are NaN for an excluded row."""

    study: Study
    logits: np.ndarray  # (rows,) or (rows, classes); the predicted values for a continuous outcome
    threshold: float

    def compute_probabilities(self) -> np.ndarray:
        """Return probabilities of shape (rows, classes), with a binary outcome's positive last."""
        return self.study.family.compute_probabilities(self.logits)

    def compute_metrics(self) -> tuple[int, dict[str, list]] | None:
        """Return the labelled row count and each metric's [value, low, high], or None if 0."""
        cohort = self.dataset.cohort
        labelled_mask = self.dataset.usable_mask & ~np.isnan(cohort.outcome)
        if not (row_count := int(labelled_mask.sum())):
            return None
        scores = np.column_stack([self.logits, np.full(len(cohort), self.threshold)])
        predictions = HeldOutPredictions.from_scores(
            scores[None, labelled_mask], cohort.outcome[labelled_mask], cohort.groups[labelled_mask]
        )
        family = self.study.family
        (intervals,) = estimate_local_metrics(family, predictions, family.pooled_metrics)
        names = get_metric_names(family.pooled_metrics)
        return row_count, dict(zip(names, map(round_interval, intervals), strict=True))
