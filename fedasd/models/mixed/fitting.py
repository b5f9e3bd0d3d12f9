"""The coordinator's side of the mixed models: from the clients' sums to estimates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from fedasd.models.mixed.likelihood import RemlProfile, solve_generalized_eigenproblem
from fedasd.models.mixed.optimizer import RemlOptimum, minimize_criterion
from fedasd.models.mixed.sums import MixedModelSums

MAX_EVALUATION_COUNT = 24

# Maps feature indices, and each level's Γ for those features, to the sums over all clients.
SumsEvaluator = Callable[[np.ndarray, list[np.ndarray]], MixedModelSums]


class FitStatus(StrEnum):
    """The outcome of one feature's fit. Only the first two have estimates."""

    CONVERGED = "converged"
    SINGULAR = "singular"
    NOT_CONVERGED = "not converged"
    NOT_IDENTIFIED = "not identified"


@dataclass(frozen=True)
class MixedModelFits:
    """Each feature's fit, in the units of the sums. Without an estimate, its values are NaN."""

    statuses: np.ndarray  # (features,): values of `FitStatus`
    estimates: np.ndarray  # (features, contrasts)
    covariance: np.ndarray  # (features, contrasts, contrasts)
    degrees_of_freedom: np.ndarray  # (features, contrasts)
    residual_variances: np.ndarray  # (features,): σ²
    random_covariances: list[np.ndarray]  # each level's σ²Γ (features, size, size)
    criteria: np.ndarray  # (features,): the REML criterion, as lme4 defines it


def fit_by_reml(
    evaluate_sums: SumsEvaluator,
    level_sizes: Sequence[int],
    is_independent: np.ndarray,
    residual_counts: np.ndarray,
    contrasts: np.ndarray,
) -> MixedModelFits:
    """Estimate `contrasts` (count, terms), in at most `MAX_EVALUATION_COUNT` evaluations.

    The features and each level's `level_sizes` random-effect columns must have about unit scale.
    `is_independent` and `residual_counts` are those of `RemlProfile.from_sums`.
    """

    def evaluate_profile(indices: np.ndarray, covariances: list[np.ndarray]) -> RemlProfile:
        sums = evaluate_sums(indices, covariances)
        return RemlProfile.from_sums(sums, is_independent[indices], residual_counts[indices])

    optimum = minimize_criterion(
        evaluate_profile, level_sizes, residual_counts, MAX_EVALUATION_COUNT
    )
    statuses = np.select(
        [~optimum.is_identified, ~optimum.is_converged, optimum.is_singular],
        [FitStatus.NOT_IDENTIFIED, FitStatus.NOT_CONVERGED, FitStatus.SINGULAR],
        FitStatus.CONVERGED,
    )
    profile, validity = optimum.profile, np.where(optimum.is_converged, 1, np.nan)
    variances = validity * profile.residual_variance
    return MixedModelFits(
        statuses,
        validity[:, None] * profile.estimates @ contrasts.T,
        validity[:, None, None] * contrasts @ profile.covariances @ contrasts.T,
        compute_satterthwaite_degrees(optimum, contrasts, residual_counts),
        variances,
        [variances[:, None, None] * covariance for covariance in optimum.covariances],
        validity * profile.criterion,
    )


def compute_satterthwaite_degrees(
    optimum: RemlOptimum, contrasts: np.ndarray, residual_counts: np.ndarray
) -> np.ndarray:
    """Return the degrees of freedom (features, contrasts) of each row of `contrasts`.

    They are lmerTest's, except in a singular fit. There lmerTest treats a zero variance as known,
    which gives a between-site contrast the rows' degrees of freedom. Here it stays a free
    parameter, with its expected information, since the observed one can be negative.
    """
    is_converged = optimum.is_converged
    profile = optimum.profile.select_features(is_converged)
    ratios, axes = solve_generalized_eigenproblem(profile.hessian, profile.expected_hessian)
    is_interior = ~optimum.is_singular[is_converged] & (ratios[:, 0] > 0)
    variances = np.einsum("fci,ci->fc", contrasts @ profile.covariances, contrasts)
    gradients = np.einsum("fkci,ci->fck", contrasts @ profile.covariance_gradients, contrasts)
    gradients /= np.where(variances > 0, variances, np.inf)[:, :, None]
    # This replaces the slope of log σ² by its expectation, which it equals at an interior minimum.
    gradients -= (profile.gradient / residual_counts[is_converged, None])[:, None]
    curvatures = np.where(is_interior[:, None], ratios, 1)[:, None]
    reciprocals = np.full((len(is_converged), len(contrasts)), np.nan)
    reciprocals[is_converged] = ((gradients @ axes) ** 2 / curvatures).sum(axis=2)
    return np.maximum(1 / (reciprocals + 1 / residual_counts[:, None]), 1)
