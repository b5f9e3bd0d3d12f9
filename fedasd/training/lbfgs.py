"""L-BFGS for many convex problems at once, with one evaluation of each per iteration.

scipy's minimisers solve one problem through a callback. Here an evaluation is a query to every
site, so all folds and penalties must advance in lockstep.
"""

import numpy as np

MIN_HISTORY_LENGTH, MAX_HISTORY_LENGTH = 8, 64
MAX_HISTORY_CELLS = 2**22  # shortens the history of very many or very wide problems
ARMIJO_CONSTANT = 1e-4


class Lbfgs:
    """Evaluate at `trial`, pass the results to `update_trial`, and repeat. `best` is the result."""

    def __init__(self, initial: np.ndarray, curvature: np.ndarray, group_size: int) -> None:
        """Start at `initial` (problems, size), where `curvature` approximates diag(Hessian).

        The history length depends on `group_size` and not on the problem count, so adding a group
        of problems changes no result.
        """
        problem_count, size = initial.shape
        affordable_length = MAX_HISTORY_CELLS // (group_size * size)
        history_length = int(np.clip(affordable_length, MIN_HISTORY_LENGTH, MAX_HISTORY_LENGTH))
        self.best, self.trial = initial.copy(), initial.copy()
        self._best_value = np.full(problem_count, np.inf)
        self._best_gradient = np.zeros(initial.shape)
        self._inverse_diagonal = 1 / curvature
        self._gamma = np.ones(problem_count)
        # The history holds pairs of a step s and a gradient change y, in a ring buffer.
        self._steps, self._gradient_changes = np.zeros((2, problem_count, history_length, size))
        self._pair_products = np.zeros((problem_count, history_length))  # s'y
        # The inverse of the triangular part of S'Y.
        self._inverse_triangle = np.zeros((problem_count, history_length, history_length))
        self._pair_count = 0

    def update_trial(self, value: np.ndarray, gradient: np.ndarray) -> None:
        """Choose the next `trial`, given the current one's `value` (problems,) and `gradient`."""
        step, gradient_change = self.trial - self.best, gradient - self._best_gradient
        best_slope, trial_slope = np.vecdot(step, self._best_gradient), np.vecdot(step, gradient)
        # Near the optimum values differ by less than their rounding error, so the slopes decide.
        rounding_error = 1e-9 * (1 + np.abs(value))
        meets_armijo = value <= self._best_value + ARMIJO_CONSTANT * best_slope - rounding_error
        meets_slope = (value <= self._best_value + rounding_error) & (trial_slope <= -best_slope)
        is_accepted, slope_change = meets_armijo | meets_slope, trial_slope - best_slope
        if np.isfinite(self._best_value).any():
            self._record_pair(step, gradient_change, is_accepted & (slope_change > 0))
        self.best[is_accepted] = self.trial[is_accepted]
        self._best_value[is_accepted] = value[is_accepted]
        self._best_gradient[is_accepted] = gradient[is_accepted]
        # A rejected step backtracks to the zero of the secant through the two slopes.
        fraction = np.clip(-best_slope / np.where(slope_change > 0, slope_change, 1), 0.1, 0.5)
        self.trial = self.best + np.where(
            is_accepted[:, None], -self._compute_newton_step(), fraction[:, None] * step
        )

    def select_problems(self, problem_mask: np.ndarray) -> None:
        """Discard the problems outside `problem_mask`. The others' iterates are unaffected."""
        indices, filled = np.flatnonzero(problem_mask), slice(self._pair_count)
        self.best, self.trial = self.best[indices], self.trial[indices]
        self._best_value = self._best_value[indices]
        self._best_gradient = self._best_gradient[indices]
        self._inverse_diagonal = self._inverse_diagonal[indices]
        self._gamma, self._pair_products = self._gamma[indices], self._pair_products[indices]
        # The history is large and mostly empty, so only its filled part is compacted, in place.
        prefix = slice(len(indices))
        self._steps[prefix, filled] = self._steps[indices, filled]
        self._gradient_changes[prefix, filled] = self._gradient_changes[indices, filled]
        inverse = self._inverse_triangle
        inverse[prefix, filled, filled] = inverse[indices, filled, filled]
        self._steps, self._gradient_changes = self._steps[prefix], self._gradient_changes[prefix]
        self._inverse_triangle = inverse[prefix]

    def _record_pair(
        self, step: np.ndarray, gradient_change: np.ndarray, is_valid: np.ndarray
    ) -> None:
        """Overwrite the oldest pair. A problem outside the mask `is_valid` gets a pair of zeros."""
        index = self._pair_count % self._pair_products.shape[1]
        self._pair_count += 1
        filled = slice(self._pair_count)
        steps, inverse = self._steps[:, filled], self._inverse_triangle[:, filled, filled]
        steps[:, index] = step * is_valid[:, None]
        self._gradient_changes[:, index] = gradient_change * is_valid[:, None]
        product = np.where(is_valid, np.vecdot(step, gradient_change), 1.0)
        inverse[:, index], inverse[:, :, index] = 0, 0
        new_column = _multiply_vectors(steps, self._gradient_changes[:, index])
        inverse[:, :, index] = -_multiply_vectors(inverse, new_column) / product[:, None]
        inverse[:, index, index] = is_valid / product
        self._pair_products[:, index] = product
        squared_norm = np.vecdot(gradient_change * self._inverse_diagonal, gradient_change)
        np.divide(product, squared_norm, out=self._gamma, where=is_valid)

    def _compute_newton_step(self) -> np.ndarray:
        """Run the two-loop recursion, in Byrd, Nocedal and Schnabel's compact matrix form."""
        filled, gradient = slice(self._pair_count), self._best_gradient
        steps, changes = self._steps[:, filled], self._gradient_changes[:, filled]
        inverse = self._inverse_triangle[:, filled, filled]
        alpha = _multiply_vectors(inverse, _multiply_vectors(steps, gradient))
        residual = gradient - _multiply_vectors(changes.mT, alpha)
        direction = self._gamma[:, None] * self._inverse_diagonal * residual
        difference = self._pair_products[:, filled] * alpha - _multiply_vectors(changes, direction)
        return direction + _multiply_vectors(steps.mT, _multiply_vectors(inverse.mT, difference))


def _multiply_vectors(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return `matrices[i] @ vectors[i]` for each problem i."""
    return (matrices @ vectors[:, :, None])[:, :, 0]
