"""Removal of covariate effects and site effects (ComBat) from the features.

An adjustment is shaped (terms + 2, width). Its rows are the terms' slopes, the intercept, and the
standard deviation of the residuals. A site's effects are shaped (2, width): the shift and the scale
of its standardized residuals.
"""

from dataclasses import dataclass

import numpy as np

from fedasd.cohort import Cohort
from fedasd.errors import FedasdError
from fedasd.models.least_squares import CrossProducts, sweep_columns

MIN_TRAINING_ROW_COUNT = 2
MIN_NEW_SITE_ROW_COUNT = 10
MIN_PRIOR_FEATURE_COUNT = 3
MAX_ITERATION_COUNT = 500
RELATIVE_TOLERANCE = 1e-7
UNNAMED_SITE = "all"  # the readers' name for the site of data without a site column

SiteEffects = dict[str, np.ndarray]  # by site name


@dataclass(frozen=True)
class AffineAdjustment:
    """An adjustment at one site, as `features * gain + terms @ slopes + offset`."""

    gain: np.ndarray  # (width,)
    slopes: np.ndarray  # (terms, width)
    offset: np.ndarray  # (width,)

    @classmethod
    def from_fit(
        cls, method: str, adjustment: np.ndarray, width: int, effects: np.ndarray | None
    ) -> "AffineAdjustment":
        """Build the map of `data.adjust = method`. Only ComBat has a site's `effects`."""
        if method == "none":
            return cls(np.ones(width), np.zeros((0, width)), np.zeros(width))
        *_, intercept, residual_sd = adjustment = adjustment.reshape(-1, width)
        if effects is None:
            return cls(np.ones(width), -adjustment[:-2], -intercept)
        shift, scale = effects
        gain = (residual_sd > 0) / scale
        offset = intercept * (1 - gain) - shift * residual_sd * gain
        return cls(gain, adjustment[:-2] * (1 - gain), offset)


@dataclass(frozen=True)
class CombatModel:
    """The `SiteEffectModel` of a predictor with data.adjust='combat'."""

    adjustment: np.ndarray

    def fit_site_effects(self, cohort: Cohort) -> SiteEffects:
        """Estimate each site's shift and scale from all its rows."""
        return fit_site_effects(cohort, "combat", self.adjustment, np.ones(len(cohort), bool))

    def select_reference(self, cohort: Cohort) -> Cohort:
        """Return `cohort`, or raise if one of its sites has a single value of the label."""
        for site in np.unique(cohort.sites):
            labels = cohort.outcome[cohort.sites == site]
            # The range is NaN, and so truthy, if any row is unlabelled.
            if len(labels) >= MIN_NEW_SITE_ROW_COUNT and not np.ptp(labels):
                raise FedasdError(
                    f"{format_reference_name(cohort.site_names[site])} has only one value of the "
                    "label, so ComBat would remove the label's effect as the site's. Use a sample "
                    "with a case mix like the training data's."
                )
        return cohort


def format_reference_name(site_name: str) -> str:
    """Return the subject of an error about the reference sample of `site_name`."""
    return "The reference" if site_name == UNNAMED_SITE else f"The reference for {site_name!r}"


def fit_adjustment(sums: CrossProducts) -> np.ndarray:
    """Regress each feature on the covariates, given the training rows' cross products `sums`."""
    regression = sweep_columns(sums.build_matrices(), len(sums.totals) - 1)
    slopes, row_counts = regression.slopes[:, :, 0].T, np.maximum(sums.rows, 1)
    intercept = (sums.totals[-1] - (slopes * sums.totals[:-1]).sum(axis=0)) / row_counts
    residual_sd = np.sqrt(regression.residual[:, 0, 0].clip(min=0) / row_counts)
    exceeds_rounding_error = residual_sd > 1e-12 * np.abs(intercept)
    return np.vstack([slopes, intercept, np.where(exceeds_rounding_error, residual_sd, 0)])


def fit_site_effects(
    cohort: Cohort, method: str, adjustment: np.ndarray, training_mask: np.ndarray
) -> SiteEffects:
    """Estimate each site's effects from its rows in `training_mask` (rows,), if `method` is ComBat.

    A site that is held out entirely is its own reference, if it has `MIN_NEW_SITE_ROW_COUNT` rows.
    A site with too few rows gets a shift of 0 and a scale of 1.
    """
    if method != "combat":
        return {}
    adjustment = adjustment.reshape(-1, cohort.layout.width)
    residual_sd, site_effects = adjustment[-1], {}
    for site in np.unique(cohort.sites):
        site_mask = cohort.sites == site
        fit_mask, min_row_count = site_mask & training_mask, MIN_TRAINING_ROW_COUNT
        if not fit_mask.any():
            fit_mask, min_row_count = site_mask, MIN_NEW_SITE_ROW_COUNT
        effects = np.repeat([[0.0], [1.0]], cohort.layout.width, axis=1)
        site_effects[cohort.site_names[site]] = effects
        if fit_mask.sum() < min_row_count:
            continue
        fitted_values = cohort.design_matrix[fit_mask] @ adjustment[:-2] + adjustment[-2]
        residuals = cohort.features[fit_mask] - fitted_values
        residuals /= np.where(residual_sd > 0, residual_sd, np.inf)
        for block in cohort.layout.block_slices:
            shift, variance = _estimate_site_effects(residuals[:, block], residual_sd[block] > 0)
            effects[:, block] = shift, np.sqrt(variance)
    return site_effects


def adjust_features(
    cohort: Cohort, method: str, adjustment: np.ndarray, site_effects: SiteEffects
) -> np.ndarray:
    """Return the features (rows, width) of `cohort` under `data.adjust = method`.

    Each row depends only on that row. For ComBat, `site_effects` must hold every site with rows.
    """
    if method == "none":
        return cohort.features
    features, terms = np.empty(cohort.features.shape), np.nan_to_num(cohort.design_matrix)
    for site in np.unique(cohort.sites):
        effects = site_effects[cohort.site_names[site]] if method == "combat" else None
        affine = AffineAdjustment.from_fit(method, adjustment, cohort.layout.width, effects)
        site_mask = cohort.sites == site
        features[site_mask] = cohort.features[site_mask] * affine.gain + affine.offset
        features[site_mask] += terms[site_mask] @ affine.slopes
    return features


def _estimate_site_effects(
    standardized: np.ndarray, has_variance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the empirical Bayes shift and variance (width,) of one site's `standardized` rows.

    As in Johnson, Li and Rabinovic (2007), each feature's estimates are shrunk towards a normal
    prior for the shift and an inverse gamma prior for the variance, fitted over all features.
    """
    is_present = ~np.isnan(standardized)
    row_counts = is_present.sum(axis=0)
    mean = np.sum(standardized, axis=0, where=is_present) / np.maximum(row_counts, 1)
    sum_of_squares = np.sum((standardized - mean) ** 2, axis=0, where=is_present)
    variance = np.where(sum_of_squares > 1e-20, sum_of_squares / np.maximum(row_counts - 1, 1), 1.0)
    is_estimable = has_variance & (row_counts > 1)
    if is_estimable.sum() < MIN_PRIOR_FEATURE_COUNT or not np.ptp(variance[is_estimable]):
        return mean, variance
    prior_mean, prior_variance = mean[is_estimable].mean(), mean[is_estimable].var(ddof=1)
    mean_of_variances = variance[is_estimable].mean()
    variance_of_variances = variance[is_estimable].var(ddof=1)
    prior_shape = 2 + mean_of_variances**2 / variance_of_variances
    prior_scale = mean_of_variances + mean_of_variances**3 / variance_of_variances
    data_weight = prior_variance * row_counts
    for _ in range(MAX_ITERATION_COUNT):
        shift = (data_weight * mean + variance * prior_mean) / (data_weight + variance)
        residual_squares = sum_of_squares + row_counts * (mean - shift) ** 2
        previous_variance = variance
        variance = (residual_squares / 2 + prior_scale) / (row_counts / 2 + prior_shape - 1)
        if np.abs(variance / previous_variance - 1).max() < RELATIVE_TOLERANCE:
            break
    return shift, variance
