"""What a private test sums and releases, and the estimates that follow for classes.

A family maps each row to a few *test values*: for classes, the logit of each ranked class against
the rest. The test sums bounded terms of those values, in bins or windows that are placed first.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from fedasd.families import fieller
from fedasd.families.logistic import compute_probability
from fedasd.families.metrics import Interval

MIN_BIN_COUNT, MAX_BIN_COUNT = 4, 64
MIN_SITE_PREVALENCE = 0.02
MAX_CALIBRATION_POINTS, MIN_CALIBRATION_POINTS = 10, 3
MAX_CALIBRATION_NOISE = 0.06  # the SD that noise may give a point's observed fraction


@dataclass(frozen=True)
class NoisyTerms:
    """The released sums of `Family.compute_bounded_terms`."""

    sums: np.ndarray
    noise_sd: float
    edges: np.ndarray  # (test values, edges), ascending; a value on an edge is in the upper bin
    variance_factor: float = 1.0  # above 1 if the persons' scores are correlated
    # Within sites: the mean square (test values,) of the error in the sites' offsets.
    offset_variances: np.ndarray | float = 0.0


@dataclass(frozen=True)
class SiteAdjustment:
    """What makes the test values of different sites comparable."""

    offsets: np.ndarray  # (sites, test values): subtracted from each value
    # (sites, test values, 2): for the rest and for the ranked class. With them, both have the same
    # mix of sites, so that a model which only tells the sites apart ranks by chance.
    class_weights: np.ndarray

    @classmethod
    def create_identity(cls, site_count: int, value_count: int) -> "SiteAdjustment":
        """Return the adjustment that changes nothing."""
        return cls(np.zeros((site_count, value_count)), np.ones((site_count, value_count, 2)))


def compute_quantile_edges(
    centres: np.ndarray, sds: np.ndarray, signal_to_noise: float
) -> np.ndarray:
    """Return edges (test values, bins - 1) of bins that hold about equally many persons.

    Each bin adds noise, so there are only as many as the persons fill well above it.
    """
    bin_count = int(np.clip(np.sqrt(signal_to_noise / 2), MIN_BIN_COUNT, MAX_BIN_COUNT))
    return centres[:, None] + sds[:, None] * NormalDist().quantiles(bin_count)


def compute_bin_midpoints(edges: np.ndarray) -> np.ndarray:
    """Return a typical value (bins,) for each bin between `edges` (bins - 1,)."""
    outer_width = (edges[-1] - edges[0]) / np.sqrt(len(edges)) / 2
    return np.concatenate(
        [edges[:1] - outer_width, (edges[1:] + edges[:-1]) / 2, edges[-1:] + outer_width]
    )


def compute_histogram_terms(
    values: np.ndarray, is_ranked: np.ndarray, edges: np.ndarray, class_weights: np.ndarray
) -> np.ndarray:
    """Return weighted indicators (rows, test values, 2, bins) of each value's class and bin.

    `values` and `is_ranked` are (rows, test values), and `class_weights` (test values, 2).
    """
    bins = (values[:, :, None] >= edges).sum(axis=2)
    in_bin = bins[:, :, None] == np.arange(edges.shape[1] + 1)
    in_class = np.stack([~is_ranked, is_ranked], axis=2) * class_weights
    return in_class[:, :, :, None] * in_bin[:, :, None]


def build_class_adjustment(
    counts: np.ndarray, sums: np.ndarray, ranked_classes: np.ndarray
) -> SiteAdjustment:
    """Build it from persons (sites, classes) and their summed values (sites, classes, values).

    A site's offset is that of its two classes alike, and not the part that its prevalence explains.
    """
    sizes = np.maximum(counts.sum(axis=1, keepdims=True), 1)
    prevalences = (counts[:, ranked_classes] / sizes).clip(
        MIN_SITE_PREVALENCE, 1 - MIN_SITE_PREVALENCE
    )
    totals, ranked_totals = sums.sum(axis=1), sums[:, ranked_classes, np.arange(sums.shape[2])]
    differences = (ranked_totals - prevalences * totals).sum(axis=0)
    differences /= (sizes * prevalences * (1 - prevalences)).sum(axis=0)
    offsets = totals / sizes - prevalences * differences.clip(-2, 2)
    fractions = np.stack([prevalences, 1 - prevalences], axis=2)
    weights = fractions / np.average(fractions, 0, sizes[:, 0])
    return SiteAdjustment(offsets, weights / weights.max(axis=2, keepdims=True))


def estimate_mean_auc(histograms: np.ndarray, terms: NoisyTerms) -> Interval:
    """Estimate the mean AUC of `histograms` (test values, 2, bins), with the noise of `terms`.

    Where the noise hides a whole class, the value is chance and the interval is from 0 to 1.
    """
    noise_sd = terms.noise_sd / terms.variance_factor
    intervals = [
        fieller.estimate_noisy_auc(counts, (noise_sd, noise_sd))
        for counts in histograms / terms.variance_factor
    ]
    value, low, high = fieller.average_intervals(np.nan_to_num(intervals, nan=0.5).tolist())
    if terms.variance_factor > 1:
        # Where the slopes are near 0, removing a person's own terms turns them against that person.
        high = max(high, 0.5 + (high - value) / 2)
    return value, low, min(high, 1.0)


def estimate_proportion(
    counts: np.ndarray, variances: np.ndarray, masks: np.ndarray, variance_factor: float
) -> Interval:
    """Estimate the part of the noisy `counts` in `masks[0]`, among those in it or in `masks[1]`.

    The value is from counts that are all positive, so the proportions of one table are consistent.
    """
    successes, failures = masks @ np.maximum(counts, np.minimum(np.sqrt(variances) / 4, 0.5) + 1e-9)
    _, low, high = fieller.estimate_noisy_proportion(
        *masks @ counts / variance_factor, *masks @ variances / variance_factor**2
    )
    value = float(successes / (successes + failures))
    return value, min(low, value), max(high, value)


def build_calibration_curve(histogram: np.ndarray, terms: NoisyTerms) -> list[dict[str, float]]:
    """Return a binary label's curve from `histogram` (2, bins), or nothing if it is too noisy."""
    probabilities = compute_probability(compute_bin_midpoints(terms.edges[0]))
    for point_count in range(MAX_CALIBRATION_POINTS, MIN_CALIBRATION_POINTS - 1, -1):
        groups = np.array_split(np.arange(histogram.shape[1]), point_count)
        curve = [
            {
                "n": round(count),
                "predicted": round(float(np.average(probabilities[bins], weights=weights)), 4),
                "observed": round(float(np.clip(histogram[1, bins].sum() / count, 0, 1)), 4),
            }
            for bins in groups
            if (count := histogram[:, bins].sum()) * MAX_CALIBRATION_NOISE
            > max(terms.noise_sd * np.sqrt(len(bins)), 1)
            for weights in [histogram[:, bins].sum(axis=0).clip(min=0)]
        ]
        if len(curve) >= max(0.75 * point_count, MIN_CALIBRATION_POINTS):
            return curve
    return []
