"""Metric definitions, and the per-row terms that metrics are functions of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedasd.cohort import count_distinct
from fedasd.families.score_histograms import MAX_LOGIT, get_bin_indices
from fedasd.tabulation import divide_or_nan

MIN_RANK_SCALE = 1e-6  # a smaller SD is lost to cancellation in a sum of squares

Interval = tuple[float, float, float]  # a value, and the ends of its 95% interval
# By block name, the summed terms (sets, block size). A set of rows is an arm or a subgroup.
TermSums = Mapping[str, np.ndarray]
# By block name, a metric's derivatives by that block's sums. Omitted blocks have none.
MetricGradient = Mapping[str, np.ndarray]


class IntervalMethod(Enum):
    """How a metric's variance becomes an interval."""

    PROPORTION = "Wilson's, never narrower than its denominator's count allows"
    UNIT_RANGE = "Wilson's, at the effective sample size"
    WALD = "symmetric"
    LOG = "symmetric for the logarithm"
    LOG_COMPLEMENT = "symmetric for the logarithm of 1 minus the value"


@dataclass(frozen=True)
class Metric:
    """A measure of predictive performance."""

    name: str  # its column in results.csv
    title: str
    interval_method: IntervalMethod
    chance_value: float | None = None  # without predictive signal, where that is a constant


ACCURACY = Metric("accuracy", "Accuracy", IntervalMethod.PROPORTION)
AUC = Metric("auc", "AUC", IntervalMethod.UNIT_RANGE, 0.5)
AUC_WITHIN_SITE = Metric("auc_within_site", "AUC within sites", IntervalMethod.UNIT_RANGE, 0.5)
BALANCED_ACCURACY = Metric("balanced_accuracy", "Balanced accuracy", IntervalMethod.UNIT_RANGE)
LOG_LOSS = Metric("log_loss", "Log loss", IntervalMethod.LOG)


@dataclass(frozen=True)
class HeldOutPredictions:
    """Several arms' predictions for the same test rows."""

    scores: np.ndarray  # (arms, outputs, rows): logits, or values of a continuous label
    thresholds: np.ndarray  # (arms, rows): the logit from which the positive class is predicted
    labels: np.ndarray  # (rows,)
    person_ids: np.ndarray  # (rows,)
    # Broadcasts to `scores`: the part of a score that is due only to the class fractions of its
    # fold's training rows. It is subtracted before rows of different folds are ranked.
    prior_shifts: np.ndarray = field(default_factory=lambda: np.zeros((1, 1, 1)))

    @classmethod
    def from_scores(
        cls, scores: np.ndarray, labels: np.ndarray, person_ids: np.ndarray
    ) -> "HeldOutPredictions":
        """Build from `scores` (arms, rows, outputs + 1), whose last column is the threshold."""
        return cls(scores[..., :-1].mT, scores[..., -1], labels, person_ids)

    def select_first_arm(self) -> "HeldOutPredictions":
        """Return the predictions of the first arm alone."""
        return HeldOutPredictions(
            self.scores[:1],
            self.thresholds[:1],
            self.labels,
            self.person_ids,
            self.prior_shifts[:1],
        )

    @property
    def arm_count(self) -> int:
        """The number of arms."""
        return len(self.scores)

    @cached_property
    def person_count(self) -> int:
        """The number of distinct persons."""
        return count_distinct(self.person_ids)


@dataclass(frozen=True)
class TermGrid:
    """How scores are binned. Each family reads the fields that apply to it."""

    bin_count: int  # of a histogram of logits
    label_mean: float = 0.0  # of a continuous label
    label_sd: float = 1.0
    # Both broadcast to (arms, ranked classes, 1), and standardise the values that an AUC ranks.
    rank_centres: np.ndarray = field(default_factory=lambda: np.zeros((1, 1, 1)))
    rank_scales: np.ndarray = field(default_factory=lambda: np.ones((1, 1, 1)))

    def fit_rank_bins(self, moment_sums: np.ndarray) -> "TermGrid":
        """Return a grid that resolves values with `sum_rank_moments`, however narrow they are."""
        row_counts, sums, squares = moment_sums
        means, mean_squares = np.array([sums, squares]) / np.maximum(row_counts, 1)
        # A wide distribution keeps a scale of 1, so that outliers cannot coarsen the bins.
        scales = np.sqrt((mean_squares - means**2).clip(MIN_RANK_SCALE**2, 1))
        return replace(self, rank_centres=means[..., None], rank_scales=scales[..., None])

    def get_rank_bins(self, values: np.ndarray) -> np.ndarray:
        """Return the bin of each of `values` (arms, ranked classes, rows)."""
        return get_bin_indices((values - self.rank_centres) / self.rank_scales, self.bin_count)

    def select_first_arm(self) -> "TermGrid":
        """Return the grid of the first arm alone."""
        return replace(self, rank_centres=self.rank_centres[:1], rank_scales=self.rank_scales[:1])


def sum_rank_moments(values: np.ndarray) -> np.ndarray:
    """Return the count, sum and sum of squares (3, arms, ranked classes) of `values` over rows."""
    clipped = values.clip(-MAX_LOGIT, MAX_LOGIT)
    return np.array([(clipped**power).sum(axis=-1) for power in range(3)])


class TermBlock(NamedTuple):
    """A block of `size` sums, to one of which each row adds a value.

    `indices` and `values` broadcast to (arms, rows).
    """

    size: int
    indices: np.ndarray | int = 0
    values: np.ndarray | float = 1.0


class WithinSiteTerms(NamedTuple):
    """One site's terms (arms,) of a metric that is a ratio of sums over sites."""

    numerator: np.ndarray
    denominator: np.ndarray


@dataclass(frozen=True)
class CellRatio:
    """A ratio of two sums over the cells of a flattened confusion table."""

    numerator_mask: np.ndarray  # (cells,)
    denominator_mask: np.ndarray  # (cells,)

    def compute_value(self, confusion: np.ndarray) -> np.ndarray:
        """Return the ratio (sets,) for `confusion` (sets, cells)."""
        return divide_or_nan(confusion @ self.numerator_mask, confusion @ self.denominator_mask)

    def compute_gradient(self, confusion: np.ndarray) -> np.ndarray:
        """Return the ratio's derivatives (sets, cells) by each count."""
        residuals = self.numerator_mask - np.outer(
            self.compute_value(confusion), self.denominator_mask
        )
        return divide_or_nan(residuals, (confusion @ self.denominator_mask)[:, None])


def get_metric_names(metrics: Sequence[Metric]) -> tuple[str, ...]:
    """Return the names of `metrics`."""
    return tuple(metric.name for metric in metrics)
