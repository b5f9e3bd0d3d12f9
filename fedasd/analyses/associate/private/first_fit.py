"""A rough regression of each feature on the design, whose residuals the estimator then sums."""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from fedasd.analyses.associate.private.design import (
    REFINEMENT_COUNT,
    Design,
    compute_label_prior_sds,
)
from fedasd.analyses.associate.private.design_queries import TERM_WEIGHT, FeatureProducts
from fedasd.federation.session import QuerySession
from fedasd.statistics.shrinkage import (
    compute_limit_widening,
    compute_posterior_gains,
    compute_posterior_mean,
)

CLIP_RMS = 0.95  # of a row's standardised features, before widening
# Prior variances of a site's or a term's effect, in variances of a feature: the part that all
# features share, and each feature's own part. The sites' own part is then estimated.
COMMON_VARIANCE, SPECIFIC_VARIANCE, SPECIFIC_VARIANCE_SD = 0.4, 0.09, 0.1
CLIP_SHRINKAGE = 0.35  # of an effect, at the narrowest clip norm
# These were set in simulations with strong confounding. A squared error has a long tail.
STEP_ERROR_WEIGHT, SHARED_ERROR_WEIGHT = 0.6, 6.0
STRONG_LABEL_EFFECT = 0.6  # as a fraction of its prior SD


@dataclass(frozen=True)
class FirstFit:
    """The coefficients, and the size of their errors."""

    coefficients: np.ndarray  # (columns, width)
    bias_variances: np.ndarray  # (width,): of the errors' summed product with the label's residual
    squared_error: float  # a cautiously low estimate of the mean, in a row's fitted value


@dataclass(frozen=True)
class ProductRelease:
    """The noisy products of the features with the design's columns."""

    sums: np.ndarray  # (width, columns)
    noise_variances: np.ndarray  # (columns,)
    widening: float  # of the clip norm


def release_feature_products(
    session: QuerySession, statistic: FeatureProducts, counts: np.ndarray
) -> ProductRelease:
    """Release `statistic` with a clip norm that suits each feature's persons, `counts` (width,)."""
    width, site_count = len(counts), statistic.slot_count
    noise_per_norm = session.compute_noise_sd(statistic)
    widening = compute_limit_widening(
        sqrt(counts.mean() / site_count), noise_per_norm * sqrt(width)
    )
    clip_norm = CLIP_RMS * widening * sqrt(width)
    totals = session(replace(statistic, clip_norm=clip_norm))
    is_site = np.arange(site_count + len(totals.products)) < site_count
    units = clip_norm / np.where(is_site, 1, TERM_WEIGHT)
    sums = np.vstack([totals.by_site, totals.products]).T * units
    return ProductRelease(sums, (noise_per_norm * units) ** 2, widening)


def fit_features(
    release: ProductRelease, design: Design, counts: np.ndarray, centring_errors: np.ndarray
) -> FirstFit:
    """Solve the normal equations.

    `counts` and `centring_errors` (width,) are each feature's persons, and the error in its mean.
    """
    sums, noise_variances, widening = release.sums, release.noise_variances, release.widening
    is_site = np.arange(len(design.column_sds)) < design.site_count
    site_variance, reliability = _estimate_site_variance(design, sums, noise_variances[0])
    specific_variances = np.where(is_site, site_variance, SPECIFIC_VARIANCE) / design.column_sds**2
    prior = np.diag(specific_variances) + np.mean(centring_errors**2) * np.outer(is_site, is_site)
    coefficients, covariance = _solve_equations(design, sums, noise_variances, prior)

    covariance, matrices = covariance[:, :-1, :-1], design.gram.values[:, :-1, :-1]
    bias_variances = _compute_bias_variances(
        design, covariance, coefficients[:, :-1], CLIP_SHRINKAGE / widening**2
    )[design.design_indices]
    # Those who lack a feature that shares everyone's design may all be of one class.
    lacking_counts = counts * (1 - design.count_ratios)
    bias_variances += (lacking_counts * design.column_sds[-1] * centring_errors) ** 2
    error_sums = _trace_products(matrices, covariance)[design.design_indices]
    squared_error = reliability * max(error_sums @ design.count_ratios / counts.sum(), 0)
    return FirstFit(coefficients.T.copy(), bias_variances, squared_error)


def _compute_bias_variances(
    design: Design, covariance: np.ndarray, effects: np.ndarray, clip_shrinkage: float
) -> np.ndarray:
    """Return the mean square (designs,) of the product of the label's and the features' errors.

    `effects` (width, columns - 1) and `covariance` are the first fit's. Clipping has shrunk those
    effects by an unknown fraction of about `clip_shrinkage`.
    """
    matrices, label_fit = design.gram.values[:, :-1, :-1], design.label_fit
    effect_moments = effects.T @ effects / len(effects)
    covariance = covariance + clip_shrinkage**2 * effect_moments
    independent_variances = _trace_products(matrices @ label_fit.covariance @ matrices, covariance)

    # Other errors may have the same sign in every column: those from the label's prior, and those
    # from a column's noisy count or squares, which shorten or lengthen both fits' steps alike.
    sizes, size_errors, label_variances, feature_variances = (
        np.abs(values.diagonal(axis1=1, axis2=2))
        for values in (
            matrices,
            design.gram.noise_sds[:, :-1, :-1],
            label_fit.covariance,
            covariance,
        )
    )
    prior_errors = (
        STRONG_LABEL_EFFECT * label_variances / compute_label_prior_sds(design.column_sds)
    )
    step_errors = np.abs(label_fit.coefficients) * np.minimum(size_errors / sizes, 1) ** 2
    products = (prior_errors + STEP_ERROR_WEIGHT * step_errors) * np.sqrt(feature_variances)
    is_covariate = np.arange(len(effect_moments)) >= design.site_count
    shared_products = is_covariate * step_errors * np.sqrt(effect_moments.diagonal())
    shared_variances = np.sum((SHARED_ERROR_WEIGHT * sizes * shared_products) ** 2, axis=1)
    return independent_variances + np.vecdot(sizes, products) ** 2 + shared_variances


def _trace_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the trace (designs,) of each product of two symmetric matrices."""
    return np.einsum("dij,dij->d", first, second)


def _estimate_site_variance(
    design: Design, sums: np.ndarray, noise_variance: float
) -> tuple[float, float]:
    """Return the variance of a site's effect between features, and the data's weight in it."""
    if (width := len(sums)) == 1:
        return SPECIFIC_VARIANCE, 0.0
    site_count = design.site_count
    sizes = design.gram.values.diagonal(axis1=1, axis2=2)[design.design_indices, :site_count]
    squared_sizes = np.mean((sizes * design.count_ratios[:, None]).clip(min=1) ** 2, axis=0)
    estimates = (sums[:, :site_count].var(axis=0, ddof=1) - noise_variance) / squared_sizes
    precisions = (width - 1) / 2 / (noise_variance / squared_sizes + SPECIFIC_VARIANCE) ** 2
    estimate, error = np.average(estimates, weights=precisions), precisions.sum() ** -0.5
    variance = compute_posterior_mean(estimate, error, SPECIFIC_VARIANCE, SPECIFIC_VARIANCE_SD)
    reliability = compute_posterior_mean(1, error, 0, SPECIFIC_VARIANCE_SD)
    return float(np.clip(variance, min(error, SPECIFIC_VARIANCE), 1)), reliability


def _solve_equations(
    design: Design, sums: np.ndarray, noise_variances: np.ndarray, specific_prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return coefficients (width, columns) for `sums`, and their covariance in each design.

    The effects that all features share have far less noise, and are fitted first.
    """
    gram, indices, width = design.gram, design.design_indices, len(sums)
    design_weights = np.bincount(indices, design.count_ratios, len(gram.values)) / width
    mean_matrix = np.tensordot(design_weights, gram.values, 1)
    common_prior = np.diag(COMMON_VARIANCE / design.column_sds**2) + specific_prior / width
    common_squares, specific_squares = common_prior.diagonal(), specific_prior.diagonal()
    for _ in range(REFINEMENT_COUNT):
        gram_variances = design_weights**2 @ gram.compute_error_variances(common_squares)
        gains, common_covariance = compute_posterior_gains(
            mean_matrix, noise_variances / width + gram_variances, common_prior
        )
        common = gains @ sums.mean(axis=0)
        common_squares = common**2 + common_covariance.diagonal()

        gains, covariance = compute_posterior_gains(
            gram.values,
            noise_variances + gram.compute_error_variances(specific_squares),
            specific_prior * (1 - 1 / width) + common_covariance,
        )
        specific = sums / design.count_ratios[:, None] - (gram.values @ common)[indices]
        for index in np.unique(indices):
            specific[indices == index] = specific[indices == index] @ gains[index].T
        specific_squares = np.mean(specific**2, axis=0) + covariance[0].diagonal()
    return common + specific, covariance
