"""A private linear model in one step: ridge regression of the targets, from one noisy sum.

For classes this is linear discriminant analysis. Since the slopes are linear in the sum, a site can
subtract any person's own terms, so everyone both trains and is tested.
"""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from fedasd.analyses.prediction.private.one_step_queries import (
    COUNT_WEIGHT,
    MAX_GRAM_WEIGHT,
    MEAN_WEIGHT,
    TARGET_WEIGHT,
    LinearMoments,
    LinearTotals,
    OutputSpread,
    compress_squares,
)
from fedasd.analyses.prediction.private.preprocessing import Preprocessor
from fedasd.data.ranges import get_label_range
from fedasd.evaluation.noisy_queries import ScoredModel
from fedasd.families.score_maps import ScoreMoments
from fedasd.federation.session import QuerySession
from fedasd.models.batch import ModelBatch
from fedasd.models.influence import Influence, RowBounds
from fedasd.statistics.label_sums import LabelSummary
from fedasd.statistics.shrinkage import compute_limit_widening, compute_posterior_mean

# The products of features are summed in full while the largest eigenvalue of their noise is below
# the first fraction of their trace, and not at all above the second.
GRAM_NOISE_FRACTIONS = 0.04, 0.12
# Candidates for the R² that the slopes would give independent features.
PRIOR_SCALES = np.geomspace(0.01, 1000, 26)
# Without the products of features, the prior for the log of the scores' SD over what independent
# features would give.
LOG_SD_RATIO, LOG_SD_RATIO_SD = 0.15, 0.4
GRAM_RIDGE = 1.5  # in units of the largest eigenvalue of the noise in the products of features
R2_MARGIN = 4.0  # in errors of the log of the scores' SD
MIN_TRANSFER_FRACTION = 0.25  # of the training covariance, so that the slopes keep their sign


@dataclass(frozen=True)
class PrivateFit:
    """A model, and what its test needs to know."""

    model: ScoredModel
    output_sd: float | None = None  # if the fit measured it
    variance_factor: float = 1.0  # of a metric, since each person's score depends on the others


@dataclass(frozen=True)
class _Moments:
    """The released sums about their means, in the units of the scaled features and the targets."""

    person_count: float
    mean_row: np.ndarray
    target_means: np.ndarray
    products: np.ndarray  # (outputs, width)
    product_noise_sd: float
    gram: np.ndarray  # (width, width)
    gram_error: float  # the SD of the error in a quadratic form of a unit vector


def fit_in_one_step(
    session: QuerySession,
    untrained: ModelBatch,
    labels: LabelSummary,
    typical_norm: float,
    centring_error: float,
) -> PrivateFit:
    """Fit the model whose scaling is that of `untrained`.

    A scaled row has a norm of about `typical_norm`, and each feature a mean within about
    `centring_error` of 0.
    """
    family = session.plan.scope.study.family
    calibration = family.compute_calibration(np.array([labels.mean]), np.array([labels.sd]))
    untrained = replace(untrained, calibration=calibration)
    statistic, target_covariance = _build_statistic(session, untrained, labels, typical_norm)
    moments = _release_moments(session, statistic, labels, typical_norm, centring_error)

    eigenvalues, eigenvectors = np.linalg.eigh(moments.gram)
    noise_variance, has_gram = moments.product_noise_sd**2, statistic.gram_weight > 0
    ridge = GRAM_RIDGE * moments.gram_error * sqrt(2 * len(eigenvalues)) if has_gram else 0
    gains = _select_ridge_gains(
        moments.products @ eigenvectors,
        eigenvalues + ridge,
        target_covariance,
        noise_variance,
        typical_norm,
    )
    precision = (eigenvectors * gains) @ eigenvectors.T
    slopes = moments.products @ precision
    influence = Influence(
        statistic.bounds, moments.mean_row, precision, np.eye(len(slopes)), float(has_gram)
    )

    # The scores' covariance with the targets of persons who are left out.
    training_covariance = slopes @ moments.products.T
    sampling_part = gains @ eigenvalues * target_covariance.trace()
    chance_part = sampling_part + gains.sum() * noise_variance * max(len(slopes) - 1, 1)
    chance_fraction = chance_part / training_covariance.trace()
    cross_covariance = training_covariance * max(1 - chance_fraction, MIN_TRANSFER_FRACTION)
    raw_model = ScoredModel(_set_weights(untrained, slopes, -slopes @ moments.mean_row), influence)
    covariance, log_sd_error = _estimate_score_covariance(
        session, raw_model, slopes, moments, labels
    )
    score_moments = ScoreMoments(
        covariance, cross_covariance / moments.person_count, target_covariance
    )
    # An R² that noise has brought near 1 would make the model overconfident.
    score_moments = score_moments.limit_r2(1 / (1 + R2_MARGIN * log_sd_error))
    output_map, intercepts = family.fit_score_map(score_moments, moments.target_means)
    slopes = output_map @ slopes
    batch = _set_weights(untrained, slopes, intercepts - slopes @ moments.mean_row)
    output_variance = np.trace(output_map @ score_moments.covariance @ output_map.T) / len(slopes)
    return PrivateFit(
        ScoredModel(batch, replace(influence, output_map=output_map)),
        sqrt(output_variance),
        # Without signal, each pair of persons enters both their scores, which doubles the variance.
        1 + min(4 * chance_fraction, 1) * sqrt(sampling_part / chance_part),
    )


def _select_ridge_gains(
    products: np.ndarray,
    eigenvalues: np.ndarray,
    target_covariance: np.ndarray,
    noise_variance: float,
    typical_norm: float,
) -> np.ndarray:
    """Return the factors from `products` (outputs, eigenvectors) to the posterior mean slopes.

    The slopes have the normal prior that makes the products most likely.
    """
    target_variance = target_covariance.trace() / len(target_covariance)
    prior_variances = PRIOR_SCALES[:, None] * target_variance / typical_norm**2
    error_variances = target_variance * eigenvalues + noise_variance
    variances = prior_variances * eigenvalues**2 + error_variances
    deviances = (np.log(variances) + np.mean(products**2, axis=0) / variances).sum(axis=1)
    best = np.argmin(deviances)
    return prior_variances[best] * eigenvalues / variances[best]


def _build_statistic(
    session: QuerySession, model: ModelBatch, labels: LabelSummary, typical_norm: float
) -> tuple[LinearMoments, np.ndarray]:
    """Return the statistic with limits that suit the noise, and the targets' covariance."""
    family, width, count = labels.study.family, model.mean.shape[1], labels.person_count
    means, covariance, limit = family.describe_targets(labels.moments.mean)
    preprocessor = Preprocessor(model.mean[0], model.inverse_scale[0])
    statistic = LinearMoments(preprocessor, RowBounds(means, 1.0, 1.0), model.calibration, 0.0)
    noise_sd = session.compute_noise_sd(statistic)
    gram_noise_fraction = sqrt(2 * width) * noise_sd / MAX_GRAM_WEIGHT / count
    gram_weight = float(np.interp(gram_noise_fraction, GRAM_NOISE_FRACTIONS, [MAX_GRAM_WEIGHT, 0]))
    gram_weight *= gram_weight > MAX_GRAM_WEIGHT / 2
    widening = sqrt(compute_limit_widening(sqrt(count / width), noise_sd * sqrt(width)))
    target_limit = limit * (widening if family.has_label_units else 1)
    bounds = RowBounds(means, target_limit, typical_norm * widening)
    return replace(statistic, bounds=bounds, gram_weight=gram_weight), covariance


def _release_moments(
    session: QuerySession,
    statistic: LinearMoments,
    labels: LabelSummary,
    typical_norm: float,
    centring_error: float,
) -> _Moments:
    release, bounds = session.release_statistic(statistic), statistic.bounds
    totals = LinearTotals(*(sums * statistic.unit for sums in vars(release.total).values()))
    noise_sd, width = release.noise_sd * statistic.unit, len(totals.features)
    person_count, count_noise_sd = labels.person_count, noise_sd / COUNT_WEIGHT
    count = compute_posterior_mean(
        totals.weight[0] / COUNT_WEIGHT, count_noise_sd, 0.9 * person_count, 0.1 * person_count
    )
    unit = bounds.feature_limit / MEAN_WEIGHT / count
    mean_row = compute_posterior_mean(totals.features * unit, noise_sd * unit, 0, centring_error)
    target_unit = bounds.target_limit / TARGET_WEIGHT / person_count
    shifts = compute_posterior_mean(
        totals.targets * target_unit, noise_sd * target_unit, 0, _get_target_error(labels)
    )
    product_unit = bounds.feature_limit * bounds.target_limit
    products = totals.products * product_unit - count * np.outer(shifts, mean_row)
    if len(products) > 1:  # the centred indicators of the classes add up to 0
        products -= products.mean(axis=0)

    eigenvalue, gram_error = count * typical_norm**2 / width, np.inf
    gram = eigenvalue * np.eye(width)
    if statistic.gram_weight:
        first, second, pair_weights = statistic.list_feature_pairs()
        gram[first, second] = gram[second, first] = (
            totals.gram / pair_weights * bounds.feature_limit**2
        )
        gram_error = noise_sd / statistic.gram_weight * bounds.feature_limit**2
        gram = _denoise_gram(gram - count * np.outer(mean_row, mean_row), gram_error, eigenvalue)
    return _Moments(
        count,
        mean_row,
        bounds.target_means + shifts,
        products,
        noise_sd * product_unit,
        gram,
        gram_error,
    )


def _get_target_error(labels: LabelSummary) -> float:
    """Return the SD of the census's noise in a target's mean."""
    low, high = get_label_range(labels.study.data)
    unit = (high - low) / labels.sd if labels.study.family.has_label_units else 1
    return unit * labels.noise_sd / sqrt(2) / labels.person_count


def _denoise_gram(gram: np.ndarray, noise_sd: float, expected_eigenvalue: float) -> np.ndarray:
    """Remove the spread that noise of `noise_sd` on the diagonal adds to the eigenvalues."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    width, noise_edge = len(gram), noise_sd * sqrt(2 * len(gram))
    mean = compute_posterior_mean(
        eigenvalues.mean(), noise_sd / sqrt(width), expected_eigenvalue, expected_eigenvalue / 2
    )
    deviations = eigenvalues - eigenvalues.mean()
    deviations = np.sign(deviations) * np.sqrt(np.maximum(deviations**2 - noise_edge**2, 0))
    eigenvalues = np.maximum(mean + deviations - deviations.mean(), noise_edge / 4)
    return (eigenvectors * eigenvalues) @ eigenvectors.T


def _estimate_score_covariance(
    session: QuerySession,
    model: ScoredModel,
    slopes: np.ndarray,
    moments: _Moments,
    labels: LabelSummary,
) -> tuple[np.ndarray, float]:
    """Correct the covariance that the products of features imply, by `OutputSpread`.

    Also return the error in the log of the scores' SD.
    """
    from scipy.special import gammaincinv

    covariance = slopes @ moments.gram @ slopes.T / moments.person_count
    prior_sd = moments.gram_error * np.sum(slopes**2) / moments.person_count / covariance.trace()
    prior_sd = min(prior_sd * sqrt(slopes.shape[1]) / 2, LOG_SD_RATIO_SD)
    prior_mean = LOG_SD_RATIO if np.isinf(moments.gram_error) else 0.0
    typical_norm = float(np.sqrt(covariance.trace()) * np.exp(prior_mean))
    site_names = OutputSpread.list_sites(session.plan.scope)
    release = session.release_statistic(OutputSpread(site_names, model, typical_norm))

    # Invert the statistic's mean for normal scores, and weigh it against the prior.
    rank = max(len(slopes) - 1, 1)
    squares = 2 * gammaincinv(rank / 2, (np.arange(100) + 0.5) / 100) / rank
    log_ratios = np.linspace(-2, 2, 81)
    expected = compress_squares(np.outer(np.exp(2 * log_ratios), squares)).mean(axis=1)
    log_ratio = np.interp(release.total.total / labels.person_count, expected, log_ratios)
    # The second term allows for scores that are not normal.
    error = np.hypot(
        release.noise_sd / labels.person_count / np.gradient(expected, log_ratios).max(), 0.1
    )
    log_ratio = prior_mean + compute_posterior_mean(log_ratio, error, 0, prior_sd)
    return covariance * np.exp(2 * log_ratio), error * prior_sd / np.hypot(error, prior_sd)


def _set_weights(model: ModelBatch, slopes: np.ndarray, intercepts: np.ndarray) -> ModelBatch:
    return replace(model, weights=np.column_stack([slopes, intercepts]).reshape(1, -1))
