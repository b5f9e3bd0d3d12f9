"""Shrinking noisy measurements towards a prior."""

from typing import Any

import numpy as np

MIN_POOLED_COUNT = 8  # fewer measurements say too little about their own distribution
MAX_SHRINKAGE = 2.0  # in noise SDs, so that a true outlier stays one
MIN_MISSING_SIGNAL_TO_NOISE = 3.0
# A limit is widened from its typical value once the noise is below this part of the sampling error.
NOISE_TO_SAMPLING_RATIO, MAX_WIDENING = 0.3, 12.0


def compute_posterior_mean(measurement: Any, noise_sd: Any, prior_mean: Any, prior_sd: Any) -> Any:
    """Return the posterior mean for a normal prior and a `measurement` with normal noise."""
    return prior_mean + (measurement - prior_mean) * prior_sd**2 / (prior_sd**2 + noise_sd**2)


def compute_limit_widening(sampling_sd: float, noise_sd: float) -> float:
    """Return the factor by which to widen a clipping limit, at which a sum has `noise_sd`.

    It grows more slowly than the noise falls, so both the noise and the clipping vanish with it.
    """
    headroom = NOISE_TO_SAMPLING_RATIO * sampling_sd / noise_sd
    return float(np.clip(headroom**0.75, 1, MAX_WIDENING))


def shrink_measurements(
    measurements: np.ndarray, noise_sds: np.ndarray, prior_means: Any, prior_sds: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior means and SDs of `measurements` (count,) of similar quantities.

    From `MIN_POOLED_COUNT` measurements on, the prior is estimated from them (empirical Bayes).
    """
    if (count := len(measurements)) >= MIN_POOLED_COUNT:
        weights = noise_sds**-2 / np.sum(noise_sds**-2)
        noise_variance, prior_means = weights @ noise_sds**2, weights @ measurements
        excess_variance = weights @ (measurements - prior_means) ** 2 - noise_variance
        prior_sds = np.sqrt(max(excess_variance, noise_variance * (2 / count) ** 0.5))
    means = compute_posterior_mean(measurements, noise_sds, prior_means, prior_sds)
    limits = MAX_SHRINKAGE * np.hypot(noise_sds, noise_sds**2 / prior_sds)
    sds = noise_sds * prior_sds / np.hypot(noise_sds, prior_sds)
    return means.clip(measurements - limits, measurements + limits), sds


def denoise_missing_counts(counts: np.ndarray, noise_sds: Any) -> np.ndarray:
    """Estimate each column's missing values from noisy `counts` (width,), most of which are 0.

    Columns that do not stand out from the noise share their mean, if that stands out.
    """
    limits = np.broadcast_to(MIN_MISSING_SIGNAL_TO_NOISE * noise_sds, counts.shape)
    is_distinct = np.abs(counts - np.median(counts)) > limits
    if is_distinct.all():
        return np.where(counts > limits, counts, 0.0)
    shared_count = counts[~is_distinct].mean()
    if shared_count <= np.linalg.norm(limits[~is_distinct]) / np.count_nonzero(~is_distinct):
        shared_count = 0.0
    return np.where(is_distinct, np.where(counts > limits, counts, 0.0), shared_count)


def compute_posterior_gains(
    matrices: np.ndarray, noise_variances: np.ndarray, prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gains and the posterior covariance of x, where `targets = matrices @ x + noise`.

    The posterior mean is `gains @ targets`. `matrices` and the covariance `prior` of x about 0 are
    (..., size, size). A matrix may be singular or, from its own noise, indefinite.
    """
    cross_covariance = matrices @ prior
    noise_covariance = noise_variances[..., None] * np.eye(prior.shape[-1])
    covariance = cross_covariance @ matrices.mT + noise_covariance
    gains = np.linalg.solve(covariance, cross_covariance).mT
    return gains, prior - gains @ cross_covariance
