"""Reliability and factor analysis, as functions of stacks of covariance matrices."""

from dataclasses import dataclass, replace

import numpy as np

from fedasd.analyses.psychometrics.moments import MIN_VARIANCE, ItemMoments, is_resolved
from fedasd.analyses.psychometrics.scale import ITEMS

MAX_ITERATION_COUNT, REPLICATE_ITERATION_COUNT = 500, 30
TOLERANCE = 1e-9
NULL_REPLICATE_COUNT = 200


@dataclass(frozen=True)
class Scree:
    """The eigenvalues of the item correlations, and Horn's parallel analysis of them."""

    eigenvalues: np.ndarray  # descending; NaN if the item variances are too uncertain
    thresholds: np.ndarray  # their 95th percentiles for independent items with the same noise

    @classmethod
    def from_moments(cls, moments: ItemMoments) -> "Scree":
        """Compare the eigenvalues of `moments` with those of independent items."""
        null = replace(moments, variance_inflation=1).draw_covariances(is_independent=True)
        null = null[:NULL_REPLICATE_COUNT, ITEMS, ITEMS]
        null[0] = moments.scatter[0, ITEMS, ITEMS] / (moments.person_count - 1)
        values = np.linalg.eigvalsh(compute_correlations(null))[:, ::-1]
        if is_resolved(get_variances(null)).mean() < 0.5:
            values *= np.nan
        return cls(values[0], np.quantile(values[1:], 0.95, axis=0))

    @property
    def factor_count(self) -> int:
        """The leading eigenvalues that exceed their thresholds, up to an identifiable number."""
        count = np.cumprod(self.eigenvalues > self.thresholds).sum()
        return int(min(count, (len(self.eigenvalues) - 1) // 2))


def get_variances(covariances: np.ndarray) -> np.ndarray:
    """Return the diagonals (n, variables)."""
    return np.diagonal(covariances, axis1=1, axis2=2)


def divide_by_variance(values: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return the quotients, or NaN where a variance is not positive."""
    return values / np.where(variances > MIN_VARIANCE, variances, np.nan)


def compute_correlations(covariances: np.ndarray) -> np.ndarray:
    """Return the correlations. A variable without variance is uncorrelated with the others."""
    scales = np.nan_to_num(np.sqrt(divide_by_variance(np.ones(1), get_variances(covariances))))
    correlations = (covariances * scales[:, None] * scales[..., None]).clip(-1, 1)
    return np.where(np.eye(covariances.shape[1]), 1, correlations)


def compute_alpha(item_variance: np.ndarray, total_variance: np.ndarray, count: int) -> np.ndarray:
    """Return Cronbach's alpha of `count` items, from their summed variances and their sum's."""
    return count / (count - 1) * (1 - divide_by_variance(item_variance, total_variance))


def compute_omega(covariances: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Return McDonald's omega of the item sum, from standardised one-factor `loadings`."""
    variances = get_variances(covariances).clip(min=0)
    common = (loadings * np.sqrt(variances)).sum(axis=1) ** 2
    return divide_by_variance(common, common + (variances * (1 - loadings**2)).sum(axis=1))


def fit_common_factor(covariances: np.ndarray) -> np.ndarray:
    """Return the stack of standardised loadings (n, items) on a single factor."""
    correlations = compute_correlations(covariances)
    loadings = np.repeat(fit_factors(correlations[0], 1)[None], len(correlations), axis=0)
    for _ in range(REPLICATE_ITERATION_COUNT):
        loadings[1:] = _update_loadings(correlations[1:], loadings[1:])
    return loadings[..., 0]


def fit_factors(correlations: np.ndarray, factor_count: int) -> np.ndarray:
    """Return the varimax rotation of the minimum residual loadings (items, factor_count)."""
    eigenvalues, vectors = np.linalg.eigh(correlations)
    loadings = (vectors * np.sqrt(eigenvalues.clip(min=0)))[:, -factor_count:]
    for _ in range(MAX_ITERATION_COUNT):
        previous, loadings = loadings, _update_loadings(correlations, loadings)
        if np.abs(loadings - previous).max() < TOLERANCE:
            break
    rotated = loadings
    for _ in range(MAX_ITERATION_COUNT * (factor_count > 1)):
        left, _, right = np.linalg.svd(loadings.T @ (rotated * (rotated**2 - (rotated**2).mean(0))))
        rotated = loadings @ left @ right
    # Most items load positively, and with a tie, their sum does.
    votes = np.sign(rotated).sum(axis=0) * (factor_count == 1) + np.tanh(rotated.sum(axis=0)) / 2
    return (rotated * np.where(votes < 0, -1, 1))[:, np.argsort(-(rotated**2).sum(axis=0))]


def _update_loadings(correlations: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Take a damped step of alternating least squares, and limit each communality to 1."""
    uniquenesses = 1 - (loadings**2).sum(axis=-1, keepdims=True)
    gram = loadings.mT @ loadings + TOLERANCE * np.eye(loadings.shape[-1])
    fitted = (correlations @ loadings - uniquenesses * loadings) @ np.linalg.inv(gram)
    loadings = (loadings + fitted) / 2
    return loadings / np.sqrt((loadings**2).sum(axis=-1, keepdims=True).clip(min=1))
