"""Logistic regression of a binary label on a score, from counts by class and score."""

import numpy as np

from fedasd.families.logistic import compute_log_loss, compute_probability
from fedasd.families.score_histograms import get_bin_midpoints

MAX_NEWTON_STEPS, TOLERANCE = 100, 1e-10


def fit_platt_scaling(
    histogram: np.ndarray, scores: np.ndarray, slope_range: tuple[float, float] = (-np.inf, np.inf)
) -> tuple[float, float]:
    """Return the slope, within `slope_range`, and the intercept for the bins' `scores` (bins,)."""
    design = np.column_stack([scores, np.ones(len(scores))])
    slope, intercept = _maximize_likelihood(histogram, design, np.zeros(len(scores)))
    if slope_range[0] <= slope <= slope_range[1]:
        return float(slope), float(intercept)
    slope = np.clip(slope, *slope_range)
    return float(slope), _fit_intercept(histogram, slope * scores)


def measure_calibration(histogram: np.ndarray) -> tuple[float, float]:
    """Return the slope, and the intercept at a slope of 1, for a histogram (2, bins) of logits.

    Both are NaN if a class is empty, and the slope is NaN if the classes do not overlap.
    """
    negative_bins, positive_bins = (np.flatnonzero(counts) for counts in histogram)
    if not (len(negative_bins) and len(positive_bins)):
        return np.nan, np.nan
    is_occupied = histogram.any(axis=0)
    counts, logits = histogram[:, is_occupied], get_bin_midpoints(histogram.shape[1])[is_occupied]
    has_overlap = positive_bins[0] < negative_bins[-1] and negative_bins[0] < positive_bins[-1]
    slope = fit_platt_scaling(counts, logits)[0] if has_overlap else np.nan
    return slope, _fit_intercept(counts, logits)


def compute_calibration_gradients(histogram: np.ndarray) -> np.ndarray:
    """Return the derivatives (2, 2, bins) of `measure_calibration` by each count."""
    slope, intercept = measure_calibration(histogram)
    logits, gradients = get_bin_midpoints(histogram.shape[1]), np.zeros((2, *histogram.shape))
    design = np.column_stack([logits, np.ones(len(logits))])
    if np.isfinite(slope):
        fitted_logits = slope * logits + _fit_intercept(histogram, slope * logits)
        gradients[0] = _compute_first_weight_gradient(histogram, design, fitted_logits)
    if np.isfinite(intercept):
        gradients[1] = _compute_first_weight_gradient(histogram, design[:, 1:], logits + intercept)
    return gradients


def _fit_intercept(histogram: np.ndarray, logits: np.ndarray) -> float:
    """Return the shift of `logits` (bins,) that predicts as many positives as were observed."""
    return float(_maximize_likelihood(histogram, np.ones((len(logits), 1)), logits)[0])


def _maximize_likelihood(
    histogram: np.ndarray, design: np.ndarray, offset: np.ndarray
) -> np.ndarray:
    """Return the weights (terms,) for `design` (bins, terms), by damped Newton steps."""
    row_counts, positive_counts = histogram.sum(axis=0), histogram[1]
    positive_fractions = positive_counts / np.maximum(row_counts, 1e-300)

    def compute_loss(weights: np.ndarray) -> float:
        return row_counts @ compute_log_loss(offset + design @ weights, positive_fractions)

    weights = np.zeros(design.shape[1])
    for _ in range(MAX_NEWTON_STEPS):
        probabilities = compute_probability(offset + design @ weights)
        hessian = (design.T * row_counts * probabilities * (1 - probabilities)) @ design
        gradient = design.T @ (positive_counts - row_counts * probabilities)
        step, loss = np.linalg.lstsq(hessian, gradient)[0], compute_loss(weights)
        while compute_loss(weights + step) > loss and np.abs(step).max() > TOLERANCE:
            step /= 2
        weights += step
        if np.abs(step).max() <= TOLERANCE:
            break
    return weights


def _compute_first_weight_gradient(
    histogram: np.ndarray, design: np.ndarray, fitted_logits: np.ndarray
) -> np.ndarray:
    probabilities = compute_probability(fitted_logits)
    hessian = (design.T * histogram.sum(axis=0) * probabilities * (1 - probabilities)) @ design
    return (np.arange(2)[:, None] - probabilities) * (design @ np.linalg.pinv(hessian)[0])
