"""Histograms of logits by class, and the metrics and curves that derive from them.

A histogram is indexed [..., class, bin].
"""

from functools import cache

import numpy as np

from fedasd.families.logistic import compute_probability
from fedasd.tabulation import divide_or_nan

BIN_COUNT = 2048
MAX_LOGIT = 30.0
# Bins are uniform in asinh(logit / resolution): of equal width within the resolution of 0, and in
# proportion to the logit beyond it. With this one they are 0.0008 wide near 0.
DEFAULT_RESOLUTION = 0.125
DECISION_THRESHOLDS = np.arange(1, 50) / 50  # the probabilities along a decision curve
CALIBRATION_BIN_COUNT = 10
ROC_POINT_COUNT = 101  # too coarse to show any one person's score


def get_bin_indices(
    logits: np.ndarray, bin_count: int = BIN_COUNT, resolution: float = DEFAULT_RESOLUTION
) -> np.ndarray:
    """Return each logit's bin, of `bin_count` bins from -`MAX_LOGIT` to `MAX_LOGIT`."""
    fraction = np.arcsinh(logits / resolution) / np.arcsinh(MAX_LOGIT / resolution)
    return np.clip((fraction + 1) * (bin_count / 2), 0, bin_count - 1).astype(int)


def get_bin_edges(resolution: float = DEFAULT_RESOLUTION) -> np.ndarray:
    """Return the logits (BIN_COUNT + 1,) between the bins."""
    limit = np.arcsinh(MAX_LOGIT / resolution)
    return resolution * np.sinh(np.linspace(-limit, limit, BIN_COUNT + 1))


@cache
def get_bin_midpoints(
    bin_count: int = BIN_COUNT, resolution: float = DEFAULT_RESOLUTION
) -> np.ndarray:
    """Return the logit in the middle of each of `bin_count` bins."""
    edges = get_bin_edges(resolution)[:: BIN_COUNT // bin_count]
    return (edges[1:] + edges[:-1]) / 2


@cache
def get_calibration_bins() -> np.ndarray:
    """Return the tenth of probability that each bin lies in, shaped (BIN_COUNT,)."""
    tenths = (compute_probability(get_bin_midpoints()) * CALIBRATION_BIN_COUNT).astype(int)
    return np.minimum(tenths, CALIBRATION_BIN_COUNT - 1)


@cache
def get_squared_errors(bin_count: int) -> np.ndarray:
    """Return the Brier score (2, bin_count) of a row in each class and bin."""
    return (np.arange(2)[:, None] - compute_probability(get_bin_midpoints(bin_count))) ** 2


def compute_placements(histogram: np.ndarray) -> np.ndarray:
    """Return, by class and bin, the fraction of the other class that is ranked correctly."""
    fractions = divide_or_nan(histogram, histogram.sum(axis=-1, keepdims=True))
    below = fractions.cumsum(axis=-1) - fractions / 2
    return np.stack([1 - below[..., 1, :], below[..., 0, :]], axis=-2)


def compute_auc(histogram: np.ndarray) -> np.ndarray:
    """Return the fraction of correctly ranked pairs. A pair in one bin counts half."""
    negatives, positives = histogram[..., 0, :], histogram[..., 1, :]
    below = negatives.cumsum(axis=-1) - negatives / 2
    pair_count = negatives.sum(axis=-1) * positives.sum(axis=-1, dtype=float)
    return divide_or_nan((positives * below).sum(axis=-1), pair_count)


def compute_auc_gradient(histogram: np.ndarray) -> np.ndarray:
    """Return the AUC's derivative by each count. Its squares sum to DeLong's variance."""
    deviations = compute_placements(histogram) - compute_auc(histogram)[..., None, None]
    return divide_or_nan(deviations, histogram.sum(axis=-1, keepdims=True))


def find_threshold(
    positive_counts: np.ndarray, sensitivity: float, resolution: float = DEFAULT_RESOLUTION
) -> np.ndarray:
    """Return the highest edge with `sensitivity` of `positive_counts` (..., BIN_COUNT) above it."""
    counts_above = positive_counts[..., ::-1].cumsum(axis=-1)[..., ::-1]
    is_sufficient = counts_above >= sensitivity * counts_above[..., :1]
    edges = get_bin_edges(resolution)[is_sufficient.sum(axis=-1) - 1]
    return np.where(counts_above[..., 0] > 0, edges, 0.0)


def compute_roc_curve(histogram: np.ndarray) -> np.ndarray:
    """Return the sensitivity at `ROC_POINT_COUNT` evenly spaced false positive rates."""
    false_positive_rate, true_positive_rate = (
        np.append(0, counts[::-1].cumsum()) / max(counts.sum(), 1) for counts in histogram
    )
    return np.interp(np.linspace(0, 1, ROC_POINT_COUNT), false_positive_rate, true_positive_rate)


def compute_calibration_curve(histogram: np.ndarray) -> np.ndarray:
    """Return the rows, summed probability and positives (10, 3) in each tenth of probability."""
    row_counts = histogram.sum(axis=0)
    columns = row_counts, row_counts * compute_probability(get_bin_midpoints()), histogram[1]
    return np.column_stack(
        [np.bincount(get_calibration_bins(), values, CALIBRATION_BIN_COUNT) for values in columns]
    )


def compute_net_benefit(histogram: np.ndarray) -> np.ndarray:
    """Return Vickers and Elkin's net benefit at each of `DECISION_THRESHOLDS`."""
    is_referred = compute_probability(get_bin_midpoints())[:, None] >= DECISION_THRESHOLDS
    false_positives, true_positives = histogram @ is_referred / max(histogram.sum(), 1)
    return true_positives - false_positives * DECISION_THRESHOLDS / (1 - DECISION_THRESHOLDS)
