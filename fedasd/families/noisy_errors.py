"""A continuous label's metrics from noisy sums of its errors and its deviations from the mean."""

import numpy as np

from fedasd.families.fieller import Z_95
from fedasd.families.metrics import Interval
from fedasd.families.noisy_terms import NoisyTerms

# With e and d a row's error and label in their windows, the terms are 1, e, d, |e|, e², d², e⁴,
# e²d² and d⁴. The last three serve only the intervals.
TERM_WEIGHTS = np.array([0.25, 0.3, 0.3, 0.55, 1.0, 1.0, 0.2, 0.2, 0.2])
# A window's half width is as many SDs as keep the noise in a mean square near 2%.
MIN_WINDOW_SDS, MAX_WINDOW_SDS, SQUARE_NOISE = 3.0, 20.0, 0.02
# The windows come from a separate measurement, which a mean square is assumed not to be below by
# more than this factor. It bounds R² where the noise would not.
MIN_VARIANCE_FRACTION = 0.1


def compute_window_edges(
    centres: np.ndarray, sds: np.ndarray, signal_to_noise: float
) -> np.ndarray:
    """Return the two ends (2, 2) of the errors' window and of the label's."""
    sd_count = np.clip(np.sqrt(SQUARE_NOISE * signal_to_noise), MIN_WINDOW_SDS, MAX_WINDOW_SDS)
    return centres[:, None] + sd_count * sds[:, None] * [-1, 1]


def compute_error_terms(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the terms (rows, 9) of the errors and labels in `values` (rows, 2)."""
    centres, half_widths = _get_windows(edges)
    errors, deviations = ((values - centres) / half_widths).clip(-1, 1).T
    squares = errors**2, deviations**2
    terms = np.ones(len(values)), errors, deviations, np.abs(errors), *squares
    quartics = squares[0] ** 2, squares[0] * squares[1], squares[1] ** 2
    return TERM_WEIGHTS * np.column_stack([*terms, *quartics])


def estimate_errors(terms: NoisyTerms, is_within_site: bool) -> tuple[list[Interval], float]:
    """Return R², the mean absolute error and the root mean square error, and the person count."""
    noise_sds = terms.noise_sd / TERM_WEIGHTS
    count = max(terms.sums[0] / TERM_WEIGHTS[0], noise_sds[0], 1)
    means, noise_sds = terms.sums / TERM_WEIGHTS / count, noise_sds / count
    _, half_widths = _get_windows(terms.edges)
    sample_size = count / terms.variance_factor

    # Within sites the errors are about their own mean too, and the offsets' errors add to both.
    offset_variances = terms.offset_variances / half_widths**2
    centring = (means[1:3] ** 2 - noise_sds[1:3] ** 2).clip(min=0) * [is_within_site, 1]
    window_sds = np.sqrt(np.clip(SQUARE_NOISE / noise_sds[4], MIN_WINDOW_SDS**2, MAX_WINDOW_SDS**2))
    min_square = MIN_VARIANCE_FRACTION / window_sds**2
    squares = (means[4:6] - centring - offset_variances).clip([1e-12, min_square], 1)
    noise_variances = (
        noise_sds[4:6] ** 2 + offset_variances**2 + (2 * noise_sds[1:3]) ** 2 * centring
    )

    # As far as the noise hides a fourth moment, it is taken to be a normal distribution's. It errs
    # on the large side.
    normal_moments = np.array([3 * squares[0] ** 2, squares.prod(), 3 * squares[1] ** 2])
    reliabilities = normal_moments**2 / (normal_moments**2 + noise_sds[6:] ** 2)
    moments = normal_moments + reliabilities * (means[6:] - normal_moments + noise_sds[6:] / 2)
    covariance = (moments[[[0, 1], [1, 2]]] - np.outer(squares, squares)) / sample_size
    variances = np.maximum(covariance.diagonal(), 0.5 * squares**2 / sample_size)
    correlation = np.clip(covariance[0, 1] / np.sqrt(variances.prod()), 0, 1)

    ratios = _estimate_ratio(squares, variances, correlation, noise_variances, min_square)
    r2 = 1 - ratios[[0, 2, 1]] * (half_widths[0] / half_widths[1]) ** 2
    square_variance = variances[0] + noise_variances[0] + (squares[0] * noise_sds[0]) ** 2
    rmse = np.sqrt(_add_bounds(squares[0], square_variance))
    absolute = np.clip(means[3], 0, rmse[0])
    absolute_variance = max(squares[0] - absolute**2, squares[0] / 4) / sample_size
    absolute_variance += noise_sds[3] ** 2 + (absolute * noise_sds[0]) ** 2
    mae = np.minimum(_add_bounds(absolute, absolute_variance), rmse)
    return [tuple(ends) for ends in (r2, half_widths[0] * mae, half_widths[0] * rmse)], count


def _get_windows(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres and half widths. The errors' window is made symmetric about 0."""
    centres = np.array([0, edges[1].mean()])
    return centres, np.abs(edges - centres[:, None]).max(axis=1)


def _add_bounds(value: float, variance: float) -> np.ndarray:
    return (value + Z_95 * np.sqrt(variance) * np.array([0, -1, 1])).clip(min=0)


def _estimate_ratio(
    squares: np.ndarray,
    sampling_variances: np.ndarray,
    correlation: float,
    noise_variances: np.ndarray,
    min_divisor: float,
) -> np.ndarray:
    """Return the first of `squares` over the second, with Fieller's bounds."""
    (first, second), variances = squares, sampling_variances + noise_variances
    covariance = correlation * np.sqrt(sampling_variances.prod())
    ratio, max_ratio = first / second, _add_bounds(first, variances[0])[2] / min_divisor
    # The bounds are the roots of (first - ratio * second)² = z² times that difference's variance.
    quadratic = second**2 - Z_95**2 * variances[1]
    linear, constant = first * second - Z_95**2 * covariance, first**2 - Z_95**2 * variances[0]
    root = np.sqrt(max(linear**2 - quadratic * constant, 0))
    low = constant / (linear + root) if constant > 0 and linear + root > 0 else 0
    high = (linear + root) / quadratic if quadratic > 0 else np.inf
    return np.array([ratio, min(low, ratio), max(min(high, max_ratio), ratio)])
