"""Covariances from a release of products, with replicates for the sampling and the noise.

A *stack* has the estimate at index 0 of its first axis, and `REPLICATE_COUNT` parametric bootstrap
replicates after it. Each quantity is one function of a stack, for exact and noisy releases alike.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedasd.analyses.document import Row
from fedasd.analyses.psychometrics.scale import ITEMS, Scale
from fedasd.cohort import MIN_CELL_COUNT

REPLICATE_COUNT = 1000
MIN_SIGNAL_TO_NOISE = 3.0  # a count or a variance is used if it is this many SDs above 0
MIN_VARIANCE = 1e-9  # below it, a variance is rounding error


@dataclass(frozen=True)
class ItemMoments:
    """The moments of one group's items and indicators, in their own units."""

    scale: Scale
    person_count: float
    count_noise_sd: float
    means: np.ndarray  # (variables,), with each item's about its midpoint
    scatter: np.ndarray  # a stack of centred products, whose replicates differ by noise alone
    rng: np.random.Generator
    variance_inflation: float = 1.0  # of the covariances' sampling variance, over normal scores'

    @classmethod
    def from_products(
        cls, scale: Scale, products: np.ndarray, noise_sd: float, rng: np.random.Generator
    ) -> "ItemMoments | None":
        """Decode a sum of `ItemProducts`, or return None if it is over too few persons."""
        weights = scale.weights
        first, second = np.triu_indices(len(weights))
        sums = np.empty((1 + REPLICATE_COUNT, len(weights), len(weights)))
        triangles = _add_noise(products, noise_sd, rng) / np.where(first == second, 1, 2**0.5)
        sums[:, first, second] = sums[:, second, first] = triangles
        sums /= np.outer(weights, weights)
        count = round(sums[0, 0, 0], 6)
        if count < MIN_CELL_COUNT or not is_resolved(sums[:, 0, 0]):
            return None
        means = sums[0, 0, 1:] / count
        return cls(scale, count, sums[:, 0, 0].std(), means, _centre_products(sums), rng)

    def remove_site_products(self, products: np.ndarray) -> "ItemMoments":
        """Return the moments within sites, from the sum of `SiteMeanProducts`."""
        products = products / np.outer(self.scale.weights, self.scale.weights)
        return replace(self, scatter=self.scatter - _centre_products(products[None]))

    def remove_site_sums(self, sums: np.ndarray, noise_sd: float) -> "ItemMoments":
        """Return the moments within sites, from a release (sites, 1 + variables) of their sums."""
        weights, centring = self.scale.weights, np.c_[-self.means, np.eye(len(self.means))]
        counts = np.maximum(sums[:, 0], MIN_SIGNAL_TO_NOISE * noise_sd) / weights[0]
        deviations = _add_noise(sums, noise_sd, self.rng) @ (centring / weights).T
        between = deviations.mT @ (deviations / counts[:, None])
        # Noise biases a square upward, and a replicate has the noise twice.
        bias = noise_sd**2 * (1 / counts).sum() * (centring / weights**2) @ centring.T
        between[1:] -= bias
        return replace(self, scatter=self.scatter - between + bias)

    def compute_influence_parameters(self) -> np.ndarray:
        """Return the ratio, the scale and the means (items + 2,) of a row of `AlphaInfluence`."""
        covariance = self.scatter[0, ITEMS, ITEMS] / (self.person_count - 1)
        ratio = covariance.trace() / max(covariance.sum(), MIN_VARIANCE)
        product = (np.eye(len(covariance)) - ratio) @ covariance
        normal_variance = 2 * (product * product.T).sum()  # of the influence
        scale = normal_variance**-0.5 if normal_variance > MIN_VARIANCE else 0
        return np.r_[ratio, scale, self.means[ITEMS] + self.scale.midpoints]

    def draw_covariances(self, is_independent: bool = False) -> np.ndarray:
        """Return the stack of covariances, or with `is_independent`, of uncorrelated variables."""
        covariances, size = self.scatter / (self.person_count - 1), len(self.means)
        degrees_of_freedom = max((self.person_count - 1) / self.variance_inflation, 2)
        if is_independent:
            covariances -= covariances[0] * (1 - np.eye(size))
        eigenvalues, vectors = np.linalg.eigh(covariances[0])
        root = vectors * np.sqrt(eigenvalues * (eigenvalues > MIN_VARIANCE)) @ vectors.T
        # Bartlett's factor of a Wishart matrix, which has fewer columns if persons are few.
        indices = np.arange(min(size, int(degrees_of_freedom)))
        factors = np.tril(self.rng.standard_normal((REPLICATE_COUNT, size, len(indices))), -1)
        squares = self.rng.chisquare(degrees_of_freedom - indices, (REPLICATE_COUNT, len(indices)))
        factors[:, indices, indices] = np.sqrt(squares)
        factors = root @ factors
        covariances[1:] += factors @ factors.mT / degrees_of_freedom - root @ root
        return covariances

    def estimate_total_range(self, sd_count: float) -> tuple[float, float]:
        """Return the total score's mean ± `sd_count` SDs, within its declared range."""
        mean = (self.means[ITEMS] + self.scale.midpoints).sum()
        variances = self.scatter[:, ITEMS, ITEMS].sum(axis=(1, 2)) / (self.person_count - 1)
        margin = sd_count * np.sqrt(max(variances[0], variances.std(), MIN_VARIANCE))
        low, high = self.scale.ranges.sum(axis=0)
        return np.fmax(mean - margin, low), np.fmin(mean + margin, high)


def is_resolved(stack: np.ndarray) -> np.ndarray:
    """Return whether the estimate of a count or a variance is clearly above 0."""
    return stack[0] > MIN_SIGNAL_TO_NOISE * stack.std(axis=0) + MIN_VARIANCE


def summarize_stack(name: str, stack: np.ndarray, low: float = -np.inf, high: float = 1) -> Row:
    """Return the columns of the estimate and its 95% percentile interval, clipped to the limits."""
    replicates, tail_count = stack[1:], len(stack) // 40
    # An undefined replicate could lie on either side.
    lows, highs = (
        sign * np.sort(np.where(np.isnan(replicates), -np.inf, sign * replicates), 0)[tail_count]
        for sign in (1, -1)
    )
    columns = np.clip(
        [stack[0], np.minimum(lows, stack[0]), np.maximum(highs, stack[0])], low, high
    )
    columns = np.where(np.isfinite(lows), columns, np.nan)
    return dict(zip((name, f"{name}_low", f"{name}_high"), columns.tolist(), strict=True))


def _add_noise(values: np.ndarray, noise_sd: float, rng: np.random.Generator) -> np.ndarray:
    stack = np.repeat(values[None], 1 + REPLICATE_COUNT, axis=0)
    stack[1:] += rng.normal(0, noise_sd, stack[1:].shape) if noise_sd else 0
    return stack


def _centre_products(sums: np.ndarray) -> np.ndarray:
    """Convert products (n, size, size) whose first variable is 1 to products about the means."""
    return sums[:, 1:, 1:] - sums[:, 1:, :1] * sums[:, :1, 1:] / sums[:, :1, :1].clip(min=1)
