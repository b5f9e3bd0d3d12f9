"""The exact fit: L-BFGS on the sum of the sites' gradients, which is the pooled gradient."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedasd.families import Family
from fedasd.models.batch import NO_INNER_FOLD, ModelBatch
from fedasd.training.lbfgs import Lbfgs

# A model has converged when its next step would change a typical logit by less than this. Inner
# models only rank penalties, so they need less precision.
TOLERANCE, INNER_TOLERANCE = 5e-8, 1e-3
MAX_STEPS = 300

# Takes the step index and some models' indices and weights. Returns their gradient and summed loss.
GradientFunction = Callable[[int, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
# Takes all models' weights, and returns the indices of the models that are still needed.
ModelSelector = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class ExactSolution:
    """The fitted models and their convergence diagnostics."""

    batch: ModelBatch
    curve: np.ndarray  # (steps, models): the mean loss per row
    converged: np.ndarray  # a mask (models,)
    separated: np.ndarray  # a mask (models,): the classes are separable, so there is no optimum


def solve_models(
    compute_gradient: GradientFunction,
    batch: ModelBatch,
    variance: np.ndarray,
    is_active: np.ndarray,
    family: Family,
    models_per_site: int | None = None,
    choose_models: ModelSelector | None = None,
) -> ExactSolution:
    """Minimise each model's summed loss plus its penalty times half its squared slopes.

    `variance` (models, width) is that of the scaled features, and `is_active` masks the models to
    fit. Pass `models_per_site` if `batch` holds several sites' separate models. `choose_models` is
    called once the inner models have finished, and the models that it omits stop early.
    """
    is_slope = np.tile(np.append(np.ones(variance.shape[1]), 0), family.output_count)
    variance = np.tile(np.column_stack([variance, np.ones(len(batch))]), family.output_count)
    penalty = np.outer(batch.penalty, is_slope)
    curvature = variance * batch.people[:, None] * family.curvature
    factors = _compute_rank_factors(
        curvature, penalty, is_slope, batch.people * family.output_count
    )
    curvature = (curvature + penalty) * np.where(is_slope, factors, 1)
    optimizer = Lbfgs(
        batch.weights, np.where(curvature > 0, curvature, 1.0), models_per_site or len(batch)
    )
    tolerance = np.where(batch.inner == NO_INNER_FOLD, TOLERANCE, INNER_TOLERANCE)

    weights, latest_losses = batch.weights.copy(), np.zeros(len(batch))
    separated, loss_curve = np.zeros(len(batch), bool), list[np.ndarray]()
    unfinished = np.flatnonzero(is_active)
    optimizer.select_problems(is_active)
    while len(unfinished) and len(loss_curve) < MAX_STEPS:
        gradient, loss = compute_gradient(len(loss_curve), unfinished, optimizer.trial)
        latest_losses[unfinished], weights[unfinished] = loss, optimizer.trial
        loss_curve.append(latest_losses / np.maximum(batch.people, 1))
        penalty_gradient = penalty[unfinished] * optimizer.trial
        penalized_loss = loss + np.vecdot(penalty_gradient, optimizer.trial) / 2
        optimizer.update_trial(penalized_loss, gradient + penalty_gradient)
        # A total loss below log 2 means that every row is classified correctly.
        is_separated = (
            (family.class_count > 1) & (batch.penalty[unfinished] == 0) & (loss < np.log(2))
        )
        separated[unfinished] = is_separated
        squared_step = np.vecdot(variance[unfinished], (optimizer.trial - optimizer.best) ** 2)
        has_converged = ~is_separated & ~(squared_step > tolerance[unfinished] ** 2)
        weights[unfinished[has_converged]] = optimizer.trial[has_converged]
        should_continue = ~(is_separated | has_converged)
        if choose_models and (batch.inner[unfinished[should_continue]] == NO_INNER_FOLD).all():
            should_continue &= np.isin(unfinished, choose_models(weights))
            choose_models = None
        if not should_continue.all():
            unfinished = unfinished[should_continue]
            optimizer.select_problems(should_continue)
    weights[unfinished] = optimizer.best
    converged = ~np.isin(np.arange(len(batch)), unfinished)
    curve = np.array(loss_curve).reshape(-1, len(batch))
    return ExactSolution(batch.replace_weights(weights), curve, converged, separated)


def _compute_rank_factors(
    loss_curvature: np.ndarray, penalty: np.ndarray, is_slope: np.ndarray, max_ranks: np.ndarray
) -> np.ndarray:
    """Return the factor (models, 1) by which the Hessian's diagonal understates the curvature.

    With more features than rows, the loss's Hessian has at most `max_ranks` nonzero eigenvalues.
    """
    concentration = np.count_nonzero(loss_curvature * is_slope, axis=1) / np.maximum(max_ranks, 1)
    loss_trace = np.vecdot(loss_curvature, is_slope)
    loss_fraction = loss_trace / np.maximum(loss_trace + penalty.sum(axis=1), np.finfo(float).tiny)
    return 1 + (loss_fraction * np.maximum(concentration - 1, 0))[:, None]
