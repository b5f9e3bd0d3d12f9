"""A private model's coefficients, from the slopes of its terms in their basis."""

from dataclasses import dataclass

import numpy as np

from fedasd.analyses.associate.private.terms import TermScales
from fedasd.statistics.standardization import ColumnScales

MIN_CORRELATION_EIGENVALUE = 0.01


@dataclass(frozen=True)
class TermSlopes:
    """One term's slope in each feature's model. Arrays are (width,), and NaN if unknown."""

    estimates: np.ndarray
    variances: np.ndarray
    sampling_sds: np.ndarray  # the part of the error that other terms' slopes share
    residual_variances: np.ndarray
    term_coefficients: np.ndarray  # (terms - 1,): its standardised regression on the other terms


def combine_slopes(
    slopes_by_index: dict[int, TermSlopes],
    terms: TermScales,
    features: ColumnScales,
    person_counts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the estimates (width, 1 + terms) and covariance of the intercept and the terms."""
    indices, slopes = list(slopes_by_index), list(slopes_by_index.values())
    values = np.column_stack([item.estimates for item in slopes])
    variances = np.nan_to_num(np.column_stack([item.variances for item in slopes]))
    sampling_sds = np.nan_to_num(np.column_stack([item.sampling_sds for item in slopes]))
    regressions = [np.insert(item.term_coefficients, i, 0) for i, item in slopes_by_index.items()]
    correlations = _estimate_correlations(np.array(regressions)[:, indices])
    covariance = sampling_sds[:, :, None] * correlations * sampling_sds[:, None]
    covariance[:, *np.diag_indices(len(indices))] = variances

    weights = terms.basis.copy()
    weights[0] -= terms.means
    is_missing = np.ones((len(values), len(terms.means)), bool)
    is_missing[:, indices], values = np.isnan(values), np.nan_to_num(values)
    estimates = np.where(is_missing @ (weights != 0).T, np.nan, values @ weights[:, indices].T)
    covariance = weights[:, indices] @ covariance @ weights[:, indices].T

    # The intercept is the feature's mean less the terms' part. Their means are over everyone, so
    # those who lack the feature may shift them.
    missing_fractions = features.missing_counts / (person_counts + features.missing_counts)
    mean_variances = terms.mean_errors**2 + np.outer(missing_fractions, terms.sds) ** 2
    residual_variances = np.mean([item.residual_variances for item in slopes], axis=0)
    estimates[:, 0] += features.means
    covariance[:, 0, 0] += features.mean_errors**2 + residual_variances / person_counts
    covariance[:, 0, 0] += np.vecdot(mean_variances[:, indices], values**2)
    return estimates, covariance


def _estimate_correlations(term_coefficients: np.ndarray) -> np.ndarray:
    """Return the correlations of the slopes, which are minus the terms' partial correlations."""
    products = term_coefficients * term_coefficients.T
    partial_correlations = np.sign(term_coefficients) * np.sqrt(products.clip(0, 1))
    eigenvalues, vectors = np.linalg.eigh(np.eye(len(products)) - partial_correlations)
    matrix = vectors * eigenvalues.clip(min=MIN_CORRELATION_EIGENVALUE) @ vectors.T
    return matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
