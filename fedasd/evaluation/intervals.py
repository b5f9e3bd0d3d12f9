"""95% intervals that treat each person, or each group of related rows, as one draw."""

from statistics import NormalDist

import numpy as np

from fedasd.families.fieller import Z_95
from fedasd.families.metrics import Interval, IntervalMethod, Metric

MIN_VARIANCE = 1e-18  # below it, a variance is rounding error
MAX_LOG_RATIO = 50.0  # between an interval's end and its value


def compute_interval(
    metric: Metric, value: float, variance: float, person_count: float, inflation: float
) -> Interval:
    """Return the interval of `metric`, with its `variance` multiplied by `inflation`.

    `person_count` is the number of persons in the metric's denominator.
    """
    method = metric.interval_method
    if method is IntervalMethod.WALD:
        return compute_wald_interval(value, variance * inflation)
    if method is IntervalMethod.LOG:
        return value, *_compute_log_bounds(value, variance * inflation)
    if method is IntervalMethod.LOG_COMPLEMENT:
        low, high = _compute_log_bounds(1 - value, variance * inflation)
        return value, 1 - high, 1 - low
    effective_count = person_count
    if variance > MIN_VARIANCE and 0 < value < 1:
        effective_count = value * (1 - value) / variance
    if method is IntervalMethod.PROPORTION:
        effective_count = min(effective_count, person_count)
    return value, *compute_wilson_bounds(value, effective_count / inflation)


def compute_wald_interval(value: float, variance: float) -> Interval:
    """Return the interval that is symmetric about `value`."""
    half_width = Z_95 * np.sqrt(max(variance, 0))
    return value, value - half_width, value + half_width


def compute_wilson_bounds(proportion: float, count: float) -> tuple[float, float]:
    """Return Wilson's bounds for a `proportion` of `count` independent persons."""
    if not count > 0:
        return np.nan, np.nan
    centre, divisor = proportion + Z_95**2 / (2 * count), 1 + Z_95**2 / count
    half_width = Z_95 * np.sqrt(proportion * (1 - proportion) / count + Z_95**2 / (4 * count**2))
    return (centre - half_width) / divisor, (centre + half_width) / divisor


def compute_variance_inflation(
    fold_count: int, training_auc: float = 1.0, test_auc: float = 0.5
) -> float:
    """Return the factor for a variance, given that each fold's test rows train the other folds.

    Nadeau and Bengio's factor, 1 + K / (K - 1), is about right when the models have fitted only
    noise, and too large when they have fitted signal. So its excess over 1 is scaled by how much of
    the training rows' separation is lost in the test rows. The default AUCs give the whole factor.
    """
    if fold_count < 2:
        return 1.0
    training, test = (_compute_separation(auc) for auc in (training_auc, test_auc))
    noise_fraction = np.clip(1 - test / training, 0, 1) if min(training, test) > 0 else 1.0
    return float(1 + fold_count / (fold_count - 1) * np.sqrt(noise_fraction))


def _compute_log_bounds(value: float, variance: float) -> tuple[float, float]:
    """Return bounds for a positive and skewed `value`, such as an error."""
    _, low, high = compute_wald_interval(0.0, variance / max(value**2, 1e-300))
    return value * np.exp(low), value * np.exp(min(high, MAX_LOG_RATIO))


def _compute_separation(auc: float) -> float:
    """Return the distance between two normal distributions with this `auc`, up to a factor."""
    return NormalDist().inv_cdf(float(np.clip(np.nan_to_num(auc, nan=0.5), 1e-4, 1 - 1e-4)))
