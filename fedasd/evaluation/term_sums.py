"""Summing a family's metric terms, and each row's influence on the metrics by the delta method.

A row's influence is the metric's gradient times the row's terms. Summed over a person's rows,
squared and added up, it gives the metric's variance: DeLong's for the AUC, and the sandwich
estimate for the others.
"""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from fedasd.families import Family
from fedasd.families.metrics import (
    HeldOutPredictions,
    Metric,
    MetricGradient,
    TermBlock,
    TermGrid,
    TermSums,
    get_metric_names,
)


def get_arm_indices(predictions: HeldOutPredictions) -> np.ndarray:
    """Return the set indices (arms, rows) that make each arm one set."""
    arm_indices = np.arange(predictions.arm_count)[:, None]
    return np.broadcast_to(arm_indices, predictions.thresholds.shape)


def sum_terms(
    terms: Mapping[str, TermBlock], set_indices: np.ndarray, set_count: int
) -> dict[str, np.ndarray]:
    """Sum `terms` into `set_count` sets, by `set_indices` (copies, rows)."""
    sums = {}
    for name, (size, indices, values) in terms.items():
        cells = set_indices * size + indices
        weights = np.broadcast_to(values, cells.shape).ravel() if np.ndim(values) else None
        sums[name] = np.bincount(cells.ravel(), weights, set_count * size).reshape(set_count, size)
    return sums


def join_blocks(sums: TermSums) -> np.ndarray:
    """Return `sums` as one array (sets, terms), for a reply or a parameter."""
    return np.concatenate(list(sums.values()), axis=-1)


def split_blocks(family: Family, joined: np.ndarray, bin_count: int) -> dict[str, np.ndarray]:
    """Invert `join_blocks`."""
    sizes = get_block_sizes(family, bin_count)
    blocks = np.split(joined, np.cumsum(list(sizes.values()))[:-1], axis=-1)
    return dict(zip(sizes, blocks, strict=True))


@cache
def get_block_sizes(family: Family, bin_count: int) -> dict[str, int]:
    """Return the size of each of the family's blocks, in order."""
    no_scores, no_rows = np.zeros((1, 0, family.output_count + 1)), np.zeros(0, int)
    predictions = HeldOutPredictions.from_scores(no_scores, no_rows, no_rows)
    terms = family.compute_metric_terms(predictions, TermGrid(bin_count))
    return {name: block.size for name, block in terms.items()}


def compute_gradients(
    family: Family, sums: TermSums, metrics: Sequence[Metric]
) -> list[MetricGradient]:
    """Return the gradient of each of `metrics` at `sums`."""
    names = get_metric_names(metrics)
    gradients = family.compute_metric_gradients(sums, names)
    return [gradients[name] for name in names]


def compute_influence(
    gradients: Sequence[MetricGradient], terms: Mapping[str, TermBlock], set_indices: np.ndarray
) -> np.ndarray:
    """Return the rows' influence (metrics, copies, rows), which is 0 on an undefined metric."""
    influence = np.zeros((len(gradients), *set_indices.shape))
    for metric_influence, gradient in zip(influence, gradients, strict=True):
        for name, derivatives in gradient.items():
            metric_influence += derivatives[set_indices, terms[name].indices] * terms[name].values
    influence[np.isnan(influence)] = 0
    return influence
