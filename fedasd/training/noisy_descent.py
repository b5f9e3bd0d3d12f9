"""Solvers for private studies: a fixed number of noisy steps, with a linearly decaying rate."""

from collections.abc import Callable

import numpy as np

# Takes the step index and the weights (weight_count,), and returns the gradient there.
NoisyGradient = Callable[[int, np.ndarray], np.ndarray]

MAX_SCORE_NOISE_SD = 0.3  # in logits: the noise that a linear model's steps may accumulate
ADAM_BETA_1, ADAM_BETA_2 = 0.7, 0.9  # suited to tens of steps rather than thousands


def run_gradient_descent(
    compute_gradient: NoisyGradient, weights: np.ndarray, step_count: int, mean_rate: float
) -> np.ndarray:
    """Return `weights` after `step_count` gradient steps, whose rates average `mean_rate`."""
    for step, decay in enumerate(_compute_decay_schedule(step_count)):
        weights = weights - 2 * mean_rate * decay * compute_gradient(step, weights)
    return weights


def run_adam(
    compute_gradient: NoisyGradient, weights: np.ndarray, step_count: int, initial_rate: float
) -> np.ndarray:
    """Return `weights` after `step_count` Adam steps, whose rate decays from `initial_rate`."""
    first_moment, second_moment = np.zeros((2, len(weights)))
    for step, decay in enumerate(_compute_decay_schedule(step_count)):
        gradient = compute_gradient(step, weights)
        first_moment += (1 - ADAM_BETA_1) * (gradient - first_moment)
        second_moment += (1 - ADAM_BETA_2) * (gradient**2 - second_moment)
        denominator = np.sqrt(second_moment / (1 - ADAM_BETA_2 ** (step + 1))) + 1e-12
        bias_correction = 1 - ADAM_BETA_1 ** (step + 1)
        weights = weights - initial_rate * decay * first_moment / bias_correction / denominator
    return weights


def compute_linear_rate(noise_sd: float, step_count: int, width: int) -> float:
    """Return the mean rate for rows of unit norm, given the `noise_sd` of a mean gradient's values.

    Early stopping replaces a penalty: noisier gradients give a lower rate, and so smaller weights.
    """
    noise_limit = MAX_SCORE_NOISE_SD / (noise_sd * np.sqrt(step_count))
    return min(noise_limit, _compute_max_stable_rate(width))


def compute_intercept_feature(width: int) -> float:
    """Return the constant feature that multiplies the intercept, small enough for stable steps."""
    return min(0.4, float(np.sqrt(2 / _compute_max_stable_rate(width))))


def _compute_max_stable_rate(width: int) -> float:
    """Return the rate limit. More features divide a row's norm, which lowers the curvature."""
    return 4 + 0.6 * width**0.5


def _compute_decay_schedule(step_count: int) -> np.ndarray:
    return 1 - (np.arange(step_count) + 0.5) / step_count
