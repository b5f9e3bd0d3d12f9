"""Training of one batch of models across the sites, in the rounds of a strategy."""

from dataclasses import replace

import numpy as np

from fedasd import models
from fedasd.analyses.prediction.candidates import TrainingJob
from fedasd.analyses.prediction.queries.curvature import Curvature
from fedasd.analyses.prediction.queries.update import ClientUpdate, Update, UpdateSums
from fedasd.models.batch import ModelBatch
from fedasd.models.linear import LinearLearner
from fedasd.storage import NullStore
from fedasd.training import averaging
from fedasd.training.strategies import get_strategy


def fit_in_rounds(job: TrainingJob, batch: ModelBatch, learner: models.Learner) -> np.ndarray:
    """Train `batch.weights` in place by the study's strategy. Return the loss (rounds, models)."""
    study, strategy = job.arm_study, get_strategy(job.arm_study)
    rates = _derive_slope_rates(job, batch, learner) if study.uses_derived_rate else None

    def train_round(round_number: int, server_state: list[np.ndarray]) -> averaging.RoundMeans:
        participants = averaging.sample_clients(study, job.site_names, round_number)
        parameters = job.arm.name, batch, round_number, participants, rates, np.array(server_state)
        if not strategy.needs_updates:
            return _compute_means(job, batch, participants, job.run_query(Update(*parameters)))
        replies = job.run_query(ClientUpdate(*parameters))
        means = _compute_means(job, batch, participants, _sum_updates(replies))
        losses = replies.loss / np.where(replies.sample_weight_sum, replies.sample_weight_sum, 1)
        clients = averaging.ClientUpdates(replies.change, replies.aggregation_weight, losses)
        return replace(means, clients=clients)

    def record_round(round_number: int) -> None:
        if job.round_recorder:
            job.round_recorder.record_round(job.name, round_number, batch)

    # Training restarts at round 1 if an interruption loses state that no checkpoint holds.
    has_site_state = strategy.site_state or strategy.keeps_site_weights
    must_restart = strategy.flower_adapter or (has_site_state and not job.is_site_state_persistent)
    checkpoints, key = NullStore() if must_restart else job.checkpoints, f"{job.name}-averaging"
    return averaging.run_rounds(
        train_round, batch.weights, study, learner, checkpoints, key, record_round
    )


def _sum_updates(replies: UpdateSums) -> UpdateSums:
    """Return what `Update` would, from the `replies` (clients, ...) to `ClientUpdate`."""
    weights = replies.aggregation_weight
    return UpdateSums(
        np.einsum("cm,cm...->m...", weights, replies.change),
        np.einsum("cm,cm...->m...", weights, replies.extra),
        weights.sum(axis=0),
        replies.loss.sum(axis=0),
        replies.sample_weight_sum.sum(axis=0),
    )


def _compute_means(
    job: TrainingJob, batch: ModelBatch, participants: tuple[str, ...] | None, sums: UpdateSums
) -> averaging.RoundMeans:
    total_weight = np.where(sums.aggregation_weight > 0, sums.aggregation_weight, 1)[:, None]
    if job.arm_study.training.weighting == "samples":
        participation = sums.aggregation_weight / np.maximum(batch.people, 1)
    else:
        site_fraction = len(participants) / len(job.site_names) if participants else 1.0
        participation = np.full(len(batch), site_fraction)
    return averaging.RoundMeans(
        change=np.divide(sums.change, total_weight, out=sums.change),
        extra=sums.extra / total_weight if sums.extra.size else None,
        participation=participation,
        loss=sums.loss / np.maximum(sums.sample_weight_sum, 1),
    )


def _derive_slope_rates(job: TrainingJob, batch: ModelBatch, learner: models.Learner) -> np.ndarray:
    """Return each model's learning rate, from the mean curvature of the sites' training loss."""
    assert isinstance(learner, LinearLearner)
    study = job.arm_study
    scalings = batch.select_models(slice(None, None, study.models_per_scaling))
    eigenvalues = job.run_query(Curvature(job.arm.name, scalings)).eigenvalues
    rates = learner.compute_slope_rates(eigenvalues, scalings.people)
    rates *= get_strategy(study).compute_rate_factor(study.training)
    return rates.repeat(study.models_per_scaling)
