"""Calibration of a least-squares model's scores, from their first two moments alone."""

from dataclasses import dataclass, replace

import numpy as np

MAX_CLASS_R2 = 0.9  # of class indicators on the scores, which bounds the logits' scale
SINGULAR_TOLERANCE = 1e-9


@dataclass(frozen=True)
class ScoreMoments:
    """Covariances (outputs, outputs) of centred scores and targets, for held-out persons."""

    covariance: np.ndarray
    cross_covariance: np.ndarray  # of each score with each target
    target_covariance: np.ndarray

    @property
    def regression(self) -> np.ndarray:
        """The slopes of the scores on the targets."""
        return self.cross_covariance @ invert_covariance(self.target_covariance)

    def limit_r2(self, max_r2: float) -> "ScoreMoments":
        """Raise `covariance` until the targets explain at most `max_r2` in any direction."""
        explained = self.regression @ self.cross_covariance.T
        r2 = np.linalg.eigvals(invert_covariance(self.covariance) @ explained).real.max()
        return replace(self, covariance=self.covariance * max(r2 / max_r2, 1))


def invert_covariance(covariance: np.ndarray) -> np.ndarray:
    """Return the pseudo-inverse. The indicators of all classes have a singular covariance."""
    return np.linalg.pinv(covariance, SINGULAR_TOLERANCE, hermitian=True)


def fit_discriminant(
    moments: ScoreMoments, class_targets: np.ndarray, probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's slopes (classes, outputs) on the scores, and its intercept.

    `class_targets` (classes, outputs) are the centred targets. The scores are taken to be normal
    within each class, with one covariance.
    """
    moments = moments.limit_r2(MAX_CLASS_R2)
    class_means = class_targets @ moments.regression.T
    within_covariance = moments.covariance - moments.regression @ moments.cross_covariance.T
    slopes = class_means @ invert_covariance(within_covariance)
    return slopes, np.log(probabilities) - np.vecdot(slopes, class_means) / 2
