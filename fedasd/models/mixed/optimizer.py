"""Minimisation of every feature's REML criterion over positive semidefinite covariances.

It takes Fisher scoring steps far from the minimum and Newton steps near it. The boundary is handled
by an active set of eigenvalues, so that a singular Γ is reached exactly.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedasd.models.mixed.likelihood import RemlProfile, solve_generalized_eigenproblem
from fedasd.models.mixed.sums import (
    compute_step_units,
    get_symmetric_basis,
    get_triangle_indices,
    pack_symmetric,
    unpack_symmetric,
)

MAX_RELATIVE_VARIANCE = 1e8  # beyond it, rounding takes half of the residual variance's digits
ZERO_EIGENVALUE = 1e-12  # in step units
SINGULAR_EIGENVALUE = 1e-10  # in step units too
# A decrement is the criterion's predicted decrease, and so a squared distance in standard errors.
CONVERGED_DECREMENT = 1e-13
NEWTON_DECREMENT = 0.05
EARLY_NEWTON_DECREMENT = 1.0  # where scoring is slow, since the Hessian is unlike its expectation
MAX_INCREASE = 1e-6  # of the criterion in an accepted step, so that rounding rejects none
MAX_SCORING_RATE = 0.6  # the fraction of the error that a scoring step leaves
MIN_CURVATURE_RATIO = 0.02  # of the Hessian to its expectation, along any direction
MIN_VARIANCE_RATIO = 1e-3  # of σ² after a scoring step to σ² before it
BACKTRACKING_FACTOR = 0.3

# Maps feature indices, and each level's Γ for those features, to their profile.
ProfileEvaluator = Callable[[np.ndarray, list[np.ndarray]], RemlProfile]


@dataclass(frozen=True)
class RemlOptimum:
    """The last accepted point of each feature."""

    covariances: list[np.ndarray]  # each level's Γ (features, size, size)
    profile: RemlProfile
    is_identified: np.ndarray
    is_converged: np.ndarray

    @property
    def is_singular(self) -> np.ndarray:
        """Whether any Γ has a zero eigenvalue: a variance of 0, or a correlation of ±1."""
        smallest_eigenvalues = [
            np.linalg.eigvalsh(covariance)[:, 0] / compute_step_units(covariance)
            for covariance in self.covariances
        ]
        return np.min(smallest_eigenvalues, axis=0) < SINGULAR_EIGENVALUE


def minimize_criterion(
    evaluate_profile: ProfileEvaluator,
    level_sizes: Sequence[int],
    row_counts: np.ndarray,
    max_evaluation_count: int,
) -> RemlOptimum:
    """Iterate from Γ = I at every level. A feature that has stopped is not evaluated again."""
    feature_count = len(row_counts)
    covariances = [np.tile(np.eye(size), (feature_count, 1, 1)) for size in level_sizes]
    profile = evaluate_profile(np.arange(feature_count), covariances)
    is_identified = profile.find_identified_features()
    step_sizes, is_converged = np.ones(feature_count), np.zeros(feature_count, bool)
    indices = np.flatnonzero(is_identified)
    for evaluation_count in range(1, max_evaluation_count + 1):
        current = [covariance[indices] for covariance in covariances]
        steps, decrements = _compute_steps(
            current, profile.select_features(indices), step_sizes[indices]
        )
        units = np.max([compute_step_units(covariance) for covariance in current], axis=0)
        # The features have unit scale, so σ² is what cancellation leaves of each square.
        rounding_errors = 1e-14 * np.maximum(units, 1 / profile.residual_variance[indices])
        tolerances = CONVERGED_DECREMENT + row_counts[indices] * rounding_errors**2
        is_converged[indices] = (decrements < tolerances) & (units < MAX_RELATIVE_VARIANCE)
        is_pending = ~is_converged[indices] & (units < MAX_RELATIVE_VARIANCE)
        if evaluation_count == max_evaluation_count or not is_pending.any():
            break
        candidates = [
            _clip_eigenvalues(covariance + step)[is_pending]
            for covariance, step in zip(current, steps, strict=True)
        ]
        indices = indices[is_pending]
        trial = evaluate_profile(indices, candidates)
        increases = trial.criterion - profile.criterion[indices]
        is_accepted = increases < MAX_INCREASE + row_counts[indices] * rounding_errors[is_pending]
        profile.assign_features(indices[is_accepted], trial.select_features(is_accepted))
        for covariance, candidate in zip(covariances, candidates, strict=True):
            covariance[indices[is_accepted]] = candidate[is_accepted]
        step_sizes[indices] = np.where(is_accepted, 1, BACKTRACKING_FACTOR * step_sizes[indices])
    return RemlOptimum(covariances, profile, is_identified, is_converged)


def _clip_eigenvalues(matrices: np.ndarray) -> np.ndarray:
    eigenvalues, vectors = np.linalg.eigh(matrices)
    eigenvalues = np.clip(eigenvalues, 0, MAX_RELATIVE_VARIANCE)
    return vectors * eigenvalues[:, None] @ vectors.swapaxes(1, 2)


def _list_parameter_slices(covariances: list[np.ndarray]) -> list[slice]:
    counts = [len(get_symmetric_basis(covariance.shape[1])) for covariance in covariances]
    return [slice(end - count, end) for count, end in zip(counts, np.cumsum(counts), strict=True)]


def _compute_steps(
    covariances: list[np.ndarray], profile: RemlProfile, step_sizes: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the step of each level's Γ, and the decrements (features,)."""
    model = _QuadraticModel.from_profile(covariances, profile)
    is_diagonal = model.larger_indices == model.smaller_indices
    is_active = is_diagonal & (model.eigenvalues == 0) & (model.gradient > 0)
    while True:
        steps = model.compute_step(is_active, step_sizes)
        is_crossing = is_diagonal & ~is_active & (model.eigenvalues + steps < 0)
        if not is_crossing.any():
            break
        # One at a time, since the others may turn negative only to compensate for the first.
        is_active |= is_crossing & (is_crossing.cumsum(axis=1) == 1)
    decrements = np.abs(model.gradient * steps).sum(axis=1) / step_sizes
    steps = np.einsum("fkc,fc->fk", model.rotation, steps)
    return [
        compute_step_units(covariance)[:, None, None] * unpack_symmetric(steps[:, parameters])
        for covariance, parameters in zip(
            covariances, _list_parameter_slices(covariances), strict=True
        )
    ], decrements


@dataclass(frozen=True)
class _QuadraticModel:
    """The criterion's derivatives in coordinates that diagonalise every Γ, in ascending order."""

    rotation: np.ndarray  # (features, parameters, coordinates)
    eigenvalues: np.ndarray  # (features, coordinates): in step units, and 0 off the diagonal
    larger_indices: np.ndarray  # (coordinates,): the diagonal coordinate in the same row
    smaller_indices: np.ndarray  # (coordinates,): the diagonal coordinate in the same column
    gradient: np.ndarray
    traces: np.ndarray
    hessian: np.ndarray
    expected_hessian: np.ndarray

    @classmethod
    def from_profile(cls, covariances: list[np.ndarray], profile: RemlProfile) -> "_QuadraticModel":
        rotation, eigenvalues = np.zeros_like(profile.hessian), np.zeros_like(profile.gradient)
        larger_indices, smaller_indices = np.zeros((2, eigenvalues.shape[1]), int)
        for covariance, level in zip(covariances, _list_parameter_slices(covariances), strict=True):
            size = covariance.shape[1]
            scaled = covariance / compute_step_units(covariance)[:, None, None]
            # The gradient breaks ties, so that a descent direction in a null space is an axis.
            slopes = unpack_symmetric(profile.gradient[:, level]) * (1 + np.eye(size))
            slopes /= np.abs(slopes).max(axis=(1, 2), keepdims=True, initial=1e-300)
            vectors = np.linalg.eigh(scaled - ZERO_EIGENVALUE * slopes)[1]
            axes = vectors[:, None] @ get_symmetric_basis(size) @ vectors[:, None].swapaxes(2, 3)
            rotation[:, level, level] = pack_symmetric(axes).swapaxes(1, 2)
            rows, columns = get_triangle_indices(size)
            rotated = pack_symmetric(vectors.swapaxes(1, 2) @ scaled @ vectors)
            eigenvalues[:, level] = rotated * ((rows == columns) & (rotated >= ZERO_EIGENVALUE))
            diagonal = level.start + np.flatnonzero(rows == columns)
            larger_indices[level], smaller_indices[level] = diagonal[rows], diagonal[columns]
        return cls(
            rotation,
            eigenvalues,
            larger_indices,
            smaller_indices,
            np.einsum("fk,fkc->fc", profile.gradient, rotation),
            np.einsum("fk,fkc->fc", profile.traces, rotation),
            rotation.swapaxes(1, 2) @ profile.hessian @ rotation,
            rotation.swapaxes(1, 2) @ profile.expected_hessian @ rotation,
        )

    def compute_step(self, is_active: np.ndarray, step_sizes: np.ndarray) -> np.ndarray:
        """Return the step (features, coordinates) that takes the `is_active` eigenvalues to 0."""
        larger_eigenvalues = self.eigenvalues[:, self.larger_indices]
        is_tangent = is_active[:, self.smaller_indices]
        is_fixed = is_tangent & (is_active[:, self.larger_indices] | (larger_eigenvalues == 0))
        fixed_steps = -self.eigenvalues * is_active
        # A step x between the eigenvalues d and 0 makes the latter -x²/d, which clipping undoes.
        boundary_curvatures = 2 * np.maximum(self.gradient[:, self.smaller_indices], 0) * is_tangent
        boundary_curvatures /= np.maximum(larger_eigenvalues, ZERO_EIGENVALUE)
        identity, is_fixed_pair = np.eye(is_fixed.shape[1]), is_fixed[:, None] | is_fixed[..., None]
        observed, expected = (
            np.where(is_fixed_pair, identity, hessian + boundary_curvatures[:, None] * identity)
            for hessian in (self.hessian, self.expected_hessian)
        )
        ratios, axes = solve_generalized_eigenproblem(observed, expected)
        gradient = self.gradient + np.einsum("fkl,fl->fk", self.expected_hessian, fixed_steps)
        slopes = np.einsum("fk,fkc->fc", gradient * ~is_fixed, axes)
        newton_steps = slopes / np.maximum(np.abs(ratios), MIN_CURVATURE_RATIO)
        is_slow = np.abs(ratios - 1).max(axis=1, keepdims=True) > MAX_SCORING_RATE
        max_decrements = np.where(is_slow, EARLY_NEWTON_DECREMENT, NEWTON_DECREMENT)
        is_near = (slopes**2).sum(axis=1, keepdims=True) < max_decrements
        steps = -np.einsum("fkc,fc->fk", axes, np.where(is_near, newton_steps, slopes))
        steps *= step_sizes[:, None]
        # Scoring also rescales σ², which makes one step exact for a balanced design.
        variance_ratios = 1 - (self.traces * steps).sum(axis=1, keepdims=True)
        steps /= np.where(is_near, 1, np.maximum(variance_ratios, MIN_VARIANCE_RATIO))
        return np.where(is_fixed, fixed_steps, steps)
