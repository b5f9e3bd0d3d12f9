"""Federated cross-validation: fit every candidate, and select one model per fold."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fedasd import models
from fedasd.analyses.prediction.batching import count_folds_per_batch
from fedasd.analyses.prediction.candidates import TrainingJob, build_candidates, select_models
from fedasd.analyses.prediction.federated_rounds import fit_in_rounds
from fedasd.analyses.prediction.queries.gradient import Gradient, GradientSums
from fedasd.analyses.prediction.queries.train_gan import GanQuality, TrainGan
from fedasd.federation.query import Query
from fedasd.models.batch import ModelBatch
from fedasd.training import exact


@dataclass(frozen=True)
class TrainedFolds:
    """The selected model of each fold in one batch of folds."""

    batch: ModelBatch
    loss_curve: np.ndarray  # (steps, folds): mean training loss
    converged: bool
    is_degenerate: np.ndarray  # (folds,): True if there were too few classes or rows to fit
    class_counts: np.ndarray  # (folds, classes): training rows
    table_weight: np.ndarray  # (folds,)
    augmentation: GanQuality | None


def train_folds(job: TrainingJob, folds: np.ndarray) -> Iterator[TrainedFolds]:
    """Train `folds` in batches of `count_folds_per_batch`, and yield each batch's result."""
    learner = models.build_learner(job.arm_study, job.layout)
    batch_size = count_folds_per_batch(job.arm_study, learner)
    for start in range(0, len(folds), batch_size):
        batch_job = replace(job, name=f"{job.arm.name}-{start}")
        yield _train_fold_batch(batch_job, folds[start : start + batch_size], learner)


def build_checkpointed_objective(
    job: TrainingJob, batch: ModelBatch, build_query: Callable[[ModelBatch], Query[GradientSums]]
) -> exact.GradientFunction:
    """Return the gradient function for `exact.solve_models`, which checkpoints every step.

    A resumed run replays the stored steps without querying the sites.
    """

    def query_gradient(
        step: int, model_indices: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        key = f"{job.name}-gradient-{step}"
        if (sums := job.checkpoints.get(key)) is None:
            query = build_query(batch.select_models(model_indices).replace_weights(weights))
            sums = vars(job.run_query(query))
            job.checkpoints.put(key, sums)
        return sums["gradient"], sums["loss"]

    return query_gradient


def _train_fold_batch(job: TrainingJob, folds: np.ndarray, learner: models.Learner) -> TrainedFolds:
    study = job.arm_study
    candidates = build_candidates(job, folds, learner.create_initial_weights())
    batch, converged = candidates.batch, np.ones(len(candidates.batch), bool)
    augmentation = job.run_query(TrainGan(job.arm.name, batch)) if study.augment.samples else None
    if study.training.method == "exact" or study.uses_derived_rate:
        candidates.initialize_intercepts(learner.family)
    selected_indices: np.ndarray | None = None if study.inner_fold_count else np.arange(len(batch))

    def select_once(weights: np.ndarray) -> np.ndarray:
        """Run the selection on the first call. L-BFGS calls early, to drop the other models."""
        nonlocal batch, selected_indices
        if selected_indices is None:
            batch, selected_indices = select_models(
                job, batch.replace_weights(weights), candidates.class_counts, len(folds)
            )
        return selected_indices

    if study.training.method == "exact":
        solution = exact.solve_models(
            build_checkpointed_objective(job, batch, partial(Gradient, job.arm.name)),
            batch,
            candidates.variance,
            ~candidates.is_degenerate,
            learner.family,
            choose_models=select_once if study.inner_fold_count else None,
        )
        weights, loss_curve, converged = solution.batch.weights, solution.curve, solution.converged
    else:
        weights, loss_curve = batch.weights, fit_in_rounds(job, batch, learner)
    indices = select_once(weights)
    batch = batch.replace_weights(weights)
    if job.round_recorder:
        job.round_recorder.finalize_scores(job.name, batch, indices)
    return TrainedFolds(
        batch=batch.select_models(indices),
        loss_curve=loss_curve[:, indices],
        converged=bool(converged[indices].all()),
        is_degenerate=candidates.is_degenerate[indices],
        class_counts=candidates.class_counts[indices],
        table_weight=candidates.table_weight[indices],
        augmentation=augmentation,
    )
