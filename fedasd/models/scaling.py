"""Mean imputation and feature scaling, fitted from sums over the training rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedasd.cohort import Layout
from fedasd.models.rows import FeatureRows

# A variance below this fraction of the squared mean has fewer than eight significant digits.
CANCELLATION_THRESHOLD = 1e-8

# Takes an origin or None, and returns `compute_moment_sums` about it, summed over all sites.
MomentSumFunction = Callable[[np.ndarray | None], np.ndarray]


@dataclass(frozen=True)
class FeatureScaling:
    """The scaling of each fold. Each array is shaped (folds, width)."""

    mean: np.ndarray
    inverse_scale: np.ndarray  # 0 for a constant or excluded feature
    variance: np.ndarray  # of the scaled features
    has_large_offsets: bool  # whether the sums had to be recomputed about a feature's mean


def compute_moment_sums(
    rows: FeatureRows, training_masks: np.ndarray, origin: np.ndarray | None = None
) -> np.ndarray:
    """Return each feature's count, sum and sum of squares, shaped (3, folds, width).

    `training_masks` is shaped (folds, rows). Any `origin` (width,) is subtracted first.
    """
    moment_sums = np.zeros((3, len(training_masks), rows.values.shape[1]))
    for row_slice, chunk in rows.iterate_chunks(len(training_masks)):
        row_weights = training_masks[:, row_slice].astype(float)
        if origin is None:
            values = chunk.values.astype(float, copy=False)
        else:
            values = chunk.scale_features(origin, np.ones(len(origin)))
        if chunk.missing is None:
            moment_sums[0] += row_weights.sum(axis=1, keepdims=True)
        else:
            moment_sums[0] += row_weights @ ~chunk.missing
        moment_sums[1] += row_weights @ values
        moment_sums[2] += row_weights @ values**2
    return moment_sums


def fit_scaling(
    sum_moments: MomentSumFunction,
    row_counts: np.ndarray,
    feature_mask: np.ndarray,
    method: str,
    table_width: int = 0,
) -> FeatureScaling:
    """Fit `data.scaling = method` to the features in `feature_mask` (width,), for each fold.

    `row_counts` (folds,) counts the training rows. The first `table_width` columns precede a scan's
    or an image's features, and are scaled as a separate block.

    The variance of a feature such as 20,200,615 +- 4 is lost to cancellation in its sum of squares.
    `sum_moments` is then called a second time, with that feature's mean as the origin.
    """
    mean, variance = _compute_moments(sum_moments(None), row_counts)
    has_cancellation = (feature_mask & (variance < CANCELLATION_THRESHOLD * mean**2)).any(axis=0)
    rounding_error = 1e-13 * mean**2
    if has_cancellation.any():
        origin = np.where(has_cancellation, mean[0], 0.0)
        offset, variance = _compute_moments(sum_moments(origin), row_counts)
        mean = origin + offset
        rounding_error = 1e-13 * offset**2 + (1e-14 * mean) ** 2
    has_variance = feature_mask & (variance > rounding_error)
    variance = np.where(has_variance, variance, 0.0)
    divisors = _compute_variance_divisors(variance, method, table_width)
    inverse_scale = has_variance / np.sqrt(np.where(has_variance, divisors, 1.0))
    scaled_variance = variance * inverse_scale**2
    return FeatureScaling(mean, inverse_scale, scaled_variance, bool(has_cancellation.any()))


def get_table_block_width(layout: Layout) -> int:
    """Return the `table_width` argument of `fit_scaling` for `layout`."""
    return layout.table_width if layout.form == "mixed" else 0


def _compute_variance_divisors(variance: np.ndarray, method: str, table_width: int) -> np.ndarray:
    """Return each feature's squared scale (folds, width).

    Under "shared", each block's rows get a mean squared norm of 1. A table's columns have different
    units, so they are standardised first.
    """
    if method != "shared":
        return variance if method == "feature" else np.ones(variance.shape)
    table_variance, other_variance = np.split(variance, [table_width], axis=1)
    table_divisors = table_variance * np.count_nonzero(table_variance, axis=1, keepdims=True)
    total_variance = other_variance.sum(axis=1, keepdims=True)
    return np.hstack([table_divisors, np.broadcast_to(total_variance, other_variance.shape)])


def _compute_moments(
    moment_sums: np.ndarray, row_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and variance after imputation. An imputed value has a deviation of 0."""
    present_counts, sums, squares = moment_sums
    mean = sums / np.maximum(present_counts, 1)
    return mean, (squares - sums * mean) / np.maximum(row_counts, 1)[:, None]
