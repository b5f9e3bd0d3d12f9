"""Row-wise centring, scaling and smoothing for private queries, from released statistics."""

from dataclasses import dataclass

import numpy as np

from fedasd.federation.site import Site
from fedasd.models.rows import FeatureRows
from fedasd.storage import hash_arrays

# The smoother's gain for the k-th of n eigenvectors is (1 + DECAY_RATE * k / n) ** -DECAY_EXPONENT.
DECAY_RATE, DECAY_EXPONENT = 10.0, 0.4


@dataclass(frozen=True)
class Preprocessor:
    """A transform whose output for a row does not depend on any other row."""

    mean: np.ndarray  # (width,)
    inverse_scale: np.ndarray  # (width,)
    smoother: np.ndarray | None = None  # (regions, regions)

    def transform_rows(self, site: Site, row_indices: np.ndarray) -> np.ndarray:
        """Return `site`'s transformed rows at `row_indices`. A missing value becomes 0."""
        if (smoother := self.smoother) is None:
            return self._scale_rows(site, row_indices)

        def smooth_all_rows() -> np.ndarray:
            features = self._scale_rows(site, np.arange(len(site.cohort)))
            return smooth_connectivity(features, smoother)

        return site.get_or_build(hash_arrays(vars(self)), smooth_all_rows)[row_indices]

    def _scale_rows(self, site: Site, row_indices: np.ndarray) -> np.ndarray:
        features = site.cohort.features[row_indices].astype(float, copy=False)
        rows = FeatureRows.from_features(features, site.cohort.outcome[row_indices])
        return rows.scale_features(self.mean, self.inverse_scale)


def denoise_connectivity(mean: np.ndarray, noise_sd: float, region_count: int) -> np.ndarray:
    """Denoise a `mean` connectivity (width,) with `noise_sd` per value, by eigenvalue shrinkage.

    The error of the mean adds to the norm of every centred row, and so increases clipping. Noise
    alone gives eigenvalues up to `noise_edge`. Larger ones are corrected for its inflation, and the
    others are multiplied by the fraction of their variance that is signal.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(_build_symmetric_matrix(mean, region_count))
    magnitudes, noise_edge = np.abs(eigenvalues), 2 * noise_sd * np.sqrt(region_count)
    spike_estimates = np.sqrt(np.maximum(eigenvalues**2 - noise_edge**2, 0))
    bulk_variance = np.mean(eigenvalues[magnitudes <= noise_edge + magnitudes.mean()] ** 2)
    bulk_estimates = magnitudes * max(1 - noise_edge**2 / (4 * bulk_variance), 0)
    shrunk_eigenvalues = np.sign(eigenvalues) * np.maximum(spike_estimates, bulk_estimates)
    matrix = (eigenvectors * shrunk_eigenvalues) @ eigenvectors.T
    return matrix[np.triu_indices(region_count, 1)]


def build_smoother(mean: np.ndarray, region_count: int) -> np.ndarray:
    """Return a symmetric filter that amplifies the leading eigenvectors of `mean` (width,).

    Persons differ mostly along those eigenvectors, whereas the noise is isotropic. The gains have
    a mean square of 1, so the filter preserves the noise's variance.
    """
    eigenvectors = np.linalg.eigh(_build_symmetric_matrix(mean, region_count))[1][:, ::-1]
    gains = (1 + DECAY_RATE * np.arange(region_count) / region_count) ** -DECAY_EXPONENT
    return (eigenvectors * gains / np.sqrt(np.mean(gains**2))) @ eigenvectors.T


def smooth_connectivity(connections: np.ndarray, smoother: np.ndarray) -> np.ndarray:
    """Replace each row's matrix M in `connections` (rows, width) by S M S, for `smoother` S.

    The map is self-adjoint, so applying it to weights for smoothed rows gives weights for raw rows.
    """
    upper_mask = np.triu(np.ones(smoother.shape, bool), 1)
    for row in connections:
        row[:] = (smoother @ _build_symmetric_matrix(row, len(smoother)) @ smoother)[upper_mask]
    return connections


def _build_symmetric_matrix(connections: np.ndarray, region_count: int) -> np.ndarray:
    """Return the symmetric matrix with the upper triangle `connections` and a zero diagonal."""
    upper = np.zeros((region_count, region_count))
    upper[~np.tri(region_count, dtype=bool)] = connections
    return upper + upper.T
