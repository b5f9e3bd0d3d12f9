"""Metrics on rows that one process holds: a site's own, or those of `fedasd predict`."""

from collections.abc import Sequence

import numpy as np

from fedasd.evaluation.intervals import compute_interval
from fedasd.evaluation.term_sums import (
    compute_gradients,
    compute_influence,
    get_arm_indices,
    sum_terms,
)
from fedasd.families import Family
from fedasd.families.metrics import (
    HeldOutPredictions,
    Metric,
    TermBlock,
    TermGrid,
    TermSums,
    get_metric_names,
    sum_rank_moments,
)
from fedasd.families.score_histograms import BIN_COUNT
from fedasd.tabulation import sum_by_person


def compute_local_metrics(
    family: Family, predictions: HeldOutPredictions, metrics: Sequence[Metric]
) -> dict[str, np.ndarray]:
    """Return at least the values (arms,) of `metrics`, without intervals."""
    terms = _compute_terms(family, predictions)
    sums = sum_terms(terms, get_arm_indices(predictions), predictions.arm_count)
    return family.compute_metrics(sums, get_metric_names(metrics))


def estimate_local_metrics(
    family: Family,
    predictions: HeldOutPredictions,
    metrics: Sequence[Metric],
    inflation: np.ndarray | float = 1.0,
) -> np.ndarray:
    """Return the intervals (arms, metrics, 3), with each arm's variances times `inflation`."""
    terms, arm_indices = _compute_terms(family, predictions), get_arm_indices(predictions)
    sums = sum_terms(terms, arm_indices, predictions.arm_count)
    influence = compute_influence(compute_gradients(family, sums, metrics), terms, arm_indices)
    variances = (sum_by_person(influence, predictions.person_ids) ** 2).sum(axis=2)
    values = family.compute_metrics(sums, get_metric_names(metrics))
    return compute_intervals(
        family, metrics, sums, values, variances, predictions.person_count, inflation
    )


def compute_intervals(
    family: Family,
    metrics: Sequence[Metric],
    sums: TermSums,
    values: dict[str, np.ndarray],
    variances: np.ndarray,
    person_counts: np.ndarray | float,
    inflation: np.ndarray | float,
) -> np.ndarray:
    """Return the intervals (sets, metrics, 3), from the `variances` (metrics, sets)."""
    intervals = []
    for metric, metric_variances in zip(metrics, variances, strict=True):
        counts = person_counts * family.compute_denominator_fraction(sums, metric)
        arguments = np.broadcast(values[metric.name], metric_variances, counts, inflation)
        intervals.append([compute_interval(metric, *map(float, row)) for row in arguments])
    return np.array(intervals).swapaxes(0, 1)


def _compute_terms(family: Family, predictions: HeldOutPredictions) -> dict[str, TermBlock]:
    label_mean = predictions.labels.sum() / max(len(predictions.labels), 1)
    moment_sums = sum_rank_moments(family.compute_rank_values(predictions))
    grid = TermGrid(BIN_COUNT, label_mean).fit_rank_bins(moment_sums)
    return family.compute_metric_terms(predictions, grid)
