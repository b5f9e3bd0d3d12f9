"""The sizes of a private `associate`'s residuals: roughly for clipping, and then for inference."""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from fedasd.analyses.associate.private.residual_queries import (
    MAX_RESIDUAL_RMS,
    PRESENCE_WEIGHT,
    ROW_SQUARE_WEIGHT,
    ResidualLevels,
    ResidualNorms,
    ResidualProducts,
    ResidualSquares,
)
from fedasd.federation.session import QuerySession
from fedasd.statistics.shrinkage import MAX_WIDENING, compute_posterior_mean, shrink_measurements
from fedasd.statistics.standardization import SD_PER_MEAN_ABSOLUTE_DEVIATION, ColumnScales

# A square's limit, in variances, rises once the noise in their sum is below this fraction.
MIN_SQUARE_LIMIT, LEVEL_NOISE, SHAPE_NOISE = 4.0, 0.025, 0.03
# How far, as a fraction, unequal variances between the classes may move the products' variance.
HETEROSCEDASTICITY_SD = 0.2
MIN_TRUE_FRACTION = 0.65  # of the residuals' variance; the rest may be the first fit's error


@dataclass(frozen=True)
class ResidualScale:
    """The typical size of a row's residuals, as a root mean square over the features."""

    common: float  # of the component that all features share
    specific: float
    person_count: float  # who have any feature
    # The lowest clip norm. Clipping a yes or a no would shrink a difference between proportions.
    min_norm: float

    def compute_damping(self, width: int) -> float:
        """Return the factor for the common component that minimises the noise in each feature."""
        return min(sqrt(self.specific / self.common / sqrt(width - 1)), 1.0) if width > 1 else 1.0

    @property
    def total(self) -> float:
        """The size of both components together."""
        return float(np.hypot(self.common, self.specific))


@dataclass(frozen=True)
class ResidualVariances:
    """What the standard errors and Cohen's d need, in the features' rough SDs."""

    products: np.ndarray  # (width,): the sampling variance of each sum of `ResidualProducts`
    rows: np.ndarray  # (width,): the variance of a row's residual
    response: float  # the mean derivative of a clipped residual by the residual
    response_error: float


def estimate_residual_scale(
    session: QuerySession, statistic: ResidualNorms, scales: ColumnScales, person_count: float
) -> ResidualScale:
    """Release `statistic`."""
    release, width = session.release_statistic(statistic), len(statistic.features.centre)
    totals, noise_sd = release.total, release.noise_sd
    present_count = float(totals.presence) / PRESENCE_WEIGHT
    count_margin = 2 * noise_sd / PRESENCE_WEIGHT
    if present_count > person_count - count_margin:
        present_count = person_count
    present_count = max(present_count, min(count_margin, person_count), 1)
    common, specific = (
        MAX_RESIDUAL_RMS * min(max(float(total), noise_sd) / present_count, 1)
        for total in (totals.common, totals.specific)
    )
    # These factors convert the mean of a normal vector's norm to its root mean square.
    specific *= 1 + 0.25 / (width - 1) if width > 1 else 0
    min_norm = float(np.max(scales.end_distances / scales.sds))
    return ResidualScale(SD_PER_MEAN_ABSOLUTE_DEVIATION * common, specific, present_count, min_norm)


def estimate_residual_variances(
    session: QuerySession,
    products: ResidualProducts,
    scale: ResidualScale,
    counts: np.ndarray,
    label_squares: np.ndarray,
    fit_variance: float,
) -> ResidualVariances:
    """Release `ResidualSquares` and `ResidualLevels`.

    The first gives each feature's variance relative to the others'. The second has far less noise
    and clipping, and gives their level. `counts` and `label_squares` (width,) are each feature's
    persons and the squares of their label's residuals. `fit_variance` is the first fit's error.
    """
    person_shapes, row_shapes = _estimate_variance_shapes(session, products, scale, counts)
    statistic = ResidualLevels(**vars(products), square_limit=1.0, product_limit=1.0)
    noise_sd, variance = session.compute_noise_sd(statistic), scale.total**2
    label_squares, clipping = np.maximum(label_squares, 1), products.clipping
    min_limit = max(MIN_SQUARE_LIMIT * variance, 2 * scale.min_norm**2 / len(counts))
    square_limit = max(min_limit, LEVEL_NOISE * variance * scale.person_count / noise_sd)
    product_limit = square_limit * min(clipping.label_limit, 1.2) ** 2
    totals = session(replace(statistic, square_limit=square_limit, product_limit=product_limit))

    def estimate_level(total: np.ndarray, shapes: np.ndarray) -> np.ndarray:
        prior_sum = np.mean(shapes * counts) * 1.15  # the shapes are clipped by about so much
        noise = noise_sd * square_limit
        level = compute_posterior_mean(total * square_limit, noise, prior_sum, prior_sum / 4)
        return shapes * max(level, prior_sum / 2) / np.mean(shapes * counts)

    row_variances = estimate_level(totals.row_square, row_shapes)
    expected = estimate_level(totals.person_square, person_shapes) * label_squares
    ratio = compute_posterior_mean(
        totals.product_square * product_limit / expected.mean(),
        noise_sd * product_limit / expected.mean(),
        1,
        HETEROSCEDASTICITY_SD,
    )
    # The first fit's errors are in the residuals, but their effect on the slopes is counted apart.
    true_fraction = max(1 - fit_variance / row_variances.mean(), MIN_TRUE_FRACTION)
    response_error = noise_sd / counts.mean()
    response = compute_posterior_mean(totals.response / counts.mean(), response_error, 0.85, 0.15)
    return ResidualVariances(
        true_fraction * max(ratio, 0.25) * expected,
        true_fraction * row_variances,
        float(np.clip(response, 0.1, 1)),
        min(response_error, 0.15),
    )


def _estimate_variance_shapes(
    session: QuerySession, products: ResidualProducts, scale: ResidualScale, counts: np.ndarray
) -> list[np.ndarray]:
    """Return each feature's mean squared residual by person and by row, both somewhat clipped."""
    statistic = ResidualSquares(**vars(products), square_limit=1.0)
    noise_sd, variance = session.compute_noise_sd(statistic), scale.total**2
    typical_norm = 2 * sqrt(len(counts))  # of the squares of a normal vector, in its variances
    headroom = SHAPE_NOISE * counts.mean() / (noise_sd * typical_norm)
    widening = np.clip(headroom**0.6, 1, MAX_WIDENING**2)
    square_limit = float(max(widening * typical_norm * variance, 1.5 * scale.min_norm**2))
    totals, shapes = session(replace(statistic, square_limit=square_limit)), []
    for sums, weight in ((totals.by_person, 1), (totals.by_row, ROW_SQUARE_WEIGHT)):
        factors = square_limit / weight / counts
        means, errors = shrink_measurements(sums * factors, noise_sd * factors, variance, variance)
        shapes.append(np.maximum(means, np.maximum(errors, means.mean() / 1e4)))
    return shapes
