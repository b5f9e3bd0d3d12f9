"""Estimates from counts with Gaussian noise, with intervals that include the noise.

An interval holds each candidate value that the counts do not reject, given the noise and the
sampling of persons (Fieller's method). Unlike the delta method, it keeps its coverage when a
denominator is uncertain. Without noise, a proportion's interval is Wilson's.
"""

import numpy as np

from fedasd.families.metrics import Interval

Z_95 = 1.959963984540054
CANDIDATES = np.linspace(0, 1, 2001)
UNDEFINED_INTERVAL = (np.nan, 0.0, 1.0)


def estimate_noisy_proportion(
    successes: float,
    failures: float,
    success_variance: float,
    failure_variance: float,
    variance_fraction: float = 1.0,
) -> Interval:
    """Estimate successes / (successes + failures).

    It also estimates a mean of values in [0, 1] that have `variance_fraction` of the variance of
    values that are 0 or 1.
    """
    if (total := successes + failures) <= 0:
        return UNDEFINED_INTERVAL
    noise_variance = success_variance * (1 - CANDIDATES) ** 2 + failure_variance * CANDIDATES**2
    sampling_variance = variance_fraction * total * CANDIDATES * (1 - CANDIDATES)
    deviations = successes - CANDIDATES * total
    is_accepted = deviations**2 <= Z_95**2 * (noise_variance + sampling_variance)
    return _build_interval(successes / total, is_accepted)


def estimate_noisy_auc(histogram: np.ndarray, noise_sds: tuple[float, float]) -> Interval:
    """Estimate how often the second row of `histogram` (2, bins) is ranked above the first.

    Each row has its own noise. A pair in one bin counts half. The interval also allows that such
    pairs are ranked as well as all others, since wide bins would bias a good model's AUC downward.
    """
    (lower, upper), totals = histogram, histogram.sum(axis=1)
    if totals.min() <= 0:
        return UNDEFINED_INTERVAL
    lower_below, upper_above = lower.cumsum() - lower, upper.sum() - upper.cumsum()
    # The excess of correctly ranked pairs over a candidate AUC is linear in each count. Its
    # derivative is the first term, plus the tie weight times the second, minus the candidate times
    # the third.
    upper_terms = np.stack([lower_below, lower, np.full(len(lower), totals[0])])
    lower_terms = np.stack([upper_above, upper, np.full(len(upper), totals[1])])
    noise_covariance = (
        noise_sds[0] ** 2 * lower_terms @ lower_terms.T
        + noise_sds[1] ** 2 * upper_terms @ upper_terms.T
    )
    sampling_variance = totals.prod() * compute_newcombe_variance(CANDIDATES, max(totals.mean(), 1))
    is_accepted = np.zeros(len(CANDIDATES), bool)
    for tie_weight in (0.5, CANDIDATES):
        factors = np.column_stack(np.broadcast_arrays(1.0, tie_weight, -CANDIDATES))
        excess = factors @ (upper_terms @ upper)
        noise_variance = np.vecdot(factors @ noise_covariance, factors)
        is_accepted |= excess**2 <= Z_95**2 * (noise_variance + sampling_variance)
    return _build_interval((lower_below + lower / 2) @ upper / totals.prod(), is_accepted)


def average_intervals(intervals: list[Interval]) -> Interval:
    """Average the values and the ends, which keeps the coverage under any correlation."""
    value, low, high = np.mean(intervals, axis=0).tolist()
    return value, low, high


def compute_newcombe_variance(auc: np.ndarray, class_size: float) -> np.ndarray:
    """Return Newcombe's (2006) variance of an AUC, times the number of pairs."""
    return auc * (1 - auc) * (1 + (class_size - 1) * ((1 - auc) / (2 - auc) + auc / (1 + auc)))


def _build_interval(value: float, is_accepted: np.ndarray) -> Interval:
    """Return an interval that extends one candidate beyond the accepted ones."""
    if not is_accepted.any() and not 0 <= value <= 1:
        return UNDEFINED_INTERVAL
    value, step = float(np.clip(value, 0, 1)), CANDIDATES[1]
    accepted = np.append(CANDIDATES[is_accepted], value)
    return value, max(accepted.min() - step, 0.0), min(accepted.max() + step, 1.0)
