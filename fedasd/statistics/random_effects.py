"""How much an estimate differs between sites, from sums: DerSimonian and Laird's random effects."""

from dataclasses import dataclass

import numpy as np

from fedasd.tabulation import divide_or_nan

MIN_SITES_FOR_I_SQUARED = 3
# With fewer sites, the sums that random effects need could be solved for each site's estimate.
MIN_SITES_FOR_RANDOM_EFFECTS = 5


@dataclass(frozen=True)
class WeightedSums:
    """Sums over the sites that have an estimate, each weighted by the inverse of its variance."""

    site_count: np.ndarray
    weights: np.ndarray
    estimates: np.ndarray
    squared_estimates: np.ndarray
    squared_weights: np.ndarray

    @classmethod
    def from_estimate(cls, estimate: np.ndarray, variance: np.ndarray) -> "WeightedSums":
        """Return one site's terms, which are 0 where `estimate` is NaN."""
        is_defined = np.isfinite(estimate) & (variance > 0)
        weight = is_defined / np.where(is_defined, variance, 1)
        estimate = np.where(is_defined, estimate, 0)
        return cls(is_defined * 1.0, weight, weight * estimate, weight * estimate**2, weight**2)

    @property
    def cochrans_q(self) -> np.ndarray:
        """The weighted sum of squares about the weighted mean."""
        total_weight = np.where(self.weights > 0, self.weights, 1)
        return self.squared_estimates - self.estimates**2 / total_weight

    @property
    def i_squared(self) -> np.ndarray:
        """The fraction of the variation that sampling does not explain. NaN for one site."""
        fraction = 1 - (self.site_count - 1) / np.maximum(self.cochrans_q, 1e-300)
        return np.where(self.site_count > 1, np.maximum(fraction, 0), np.nan)

    @property
    def between_site_variance(self) -> np.ndarray:
        """The variance of the sites' true values."""
        scale = self.weights - divide_or_nan(self.squared_weights, self.weights)
        return divide_or_nan(np.maximum(self.cochrans_q - (self.site_count - 1), 0), scale)


def compute_prediction_interval(sums: WeightedSums, between_site_variance: float) -> np.ndarray:
    """Return Higgins, Thompson and Spiegelhalter's [mean, low, high] for a new site's true value.

    The weights of `sums` must include `between_site_variance` in each site's variance.
    """
    from scipy.special import stdtrit

    standard_error = np.sqrt(between_site_variance + 1 / sums.weights)
    half_width = stdtrit(sums.site_count - 2, 0.975) * standard_error
    return sums.estimates / sums.weights + half_width * np.array([0, -1, 1])
