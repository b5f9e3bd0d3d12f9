"""A generalised linear model, and its local training."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedasd.arrays import Array
from fedasd.families import Family, Gaussian
from fedasd.models.batch import ModelBatch
from fedasd.models.linear_loss import FusedScaling, LinearObjective
from fedasd.models.local_update import DescentOptions, LocalUpdate
from fedasd.models.minibatches import MinibatchSchedule
from fedasd.models.rows import FeatureRows
from fedasd.models.weight_specs import WeightSpec
from fedasd.study import Training

POWER_ITERATION_COUNT = 8


class ZeroTargetGaussian(Gaussian):
    """The squared loss with targets of 0, whose gradient X'X w is one power iteration."""

    def compute_targets(self, labels: np.ndarray, calibration: np.ndarray) -> np.ndarray:
        return np.zeros(())


@dataclass
class LinearLearner:
    """A `Learner` that also provides the full-batch gradient for the exact fit."""

    family: Family
    training: Training
    width: int

    def __post_init__(self) -> None:
        output_count = self.family.output_count
        self.weight_count = (self.width + 1) * output_count
        self.state_count = self.parameter_count = self.weight_count
        self.weight_specs: tuple[WeightSpec, ...] = (
            WeightSpec("weight", (output_count, self.width)),
            WeightSpec("bias", (output_count,)),
        )

    def split_weights(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Return views of the slopes and the intercepts, under the names of `nn.Linear`."""
        by_output = values.reshape(*values.shape[:-1], self.family.output_count, self.width + 1)
        return {"weight": by_output[..., :-1], "bias": by_output[..., -1]}

    def create_initial_weights(self) -> np.ndarray:
        """Return zeros, shaped (weight_count,)."""
        return np.zeros(self.weight_count)

    def move_to_device(self, values: Array) -> np.ndarray:
        """Return `values` unchanged, since the linear model computes in numpy."""
        return values

    def compute_logits(
        self, rows: FeatureRows, batch: ModelBatch, row_mask: np.ndarray | None = None
    ) -> np.ndarray:
        """Score all `rows` regardless of `row_mask`, since one product is faster than indexing."""
        scaling = FusedScaling.from_batch(batch)
        chunks = rows.iterate_chunks(len(batch) * self.family.output_count)
        scores = [scaling.compute_scores(chunk, batch.weights) for _, chunk in chunks]
        return batch.calibrate_scores(np.concatenate(scores, axis=-1))

    def compute_gradient(
        self, rows: FeatureRows, sample_weight: np.ndarray, batch: ModelBatch
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the unpenalised gradient (models, weight_count) and summed loss (models,)."""
        loss = np.zeros(sample_weight.shape[:-1])
        objective = LinearObjective.from_batch(self.family, rows, sample_weight, batch)
        return objective.compute_gradient(batch.weights, add_loss_to=loss), loss

    def compute_row_scores(self, features: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Score each row by a dot product. A matrix product's rounding depends on the row index."""
        output_weights = weights.reshape(self.family.output_count, -1)
        scores = np.vecdot(features[:, None], output_weights[:, :-1]) + output_weights[:, -1]
        return scores[:, 0] if len(output_weights) == 1 else scores

    def compute_row_gradients(
        self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Return each row's gradient (rows, weight_count): its residual times its features."""
        shape = len(features), self.family.output_count, 1
        gradients = np.empty((*shape[:2], self.width + 1))
        means = self.family.compute_means(self.compute_row_scores(features, weights).reshape(shape))
        gradients[..., -1:] = means - targets.reshape(shape)
        np.multiply(features[:, None], gradients[..., -1:], out=gradients[..., :-1])
        return gradients.reshape(len(features), self.weight_count)

    def compute_input_gradients(self, features: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the slopes, shaped (1, outputs, width)."""
        return weights.reshape(1, self.family.output_count, -1)[..., :-1]

    @property
    def is_slope(self) -> np.ndarray:
        """A mask (weight_count,) of the weights that a penalty applies to."""
        return np.arange(1, self.weight_count + 1) % (self.width + 1) > 0

    def estimate_eigenvalues(
        self, rows: FeatureRows, sample_weight: np.ndarray, batch: ModelBatch
    ) -> np.ndarray:
        """Return the largest eigenvalue (..., models) of X'X for the scaled features X."""
        objective = LinearObjective.from_batch(ZeroTargetGaussian(), rows, sample_weight, batch)
        vectors = np.tile(np.random.default_rng(0).uniform(0, 1, self.width + 1), (len(batch), 1))
        for _ in range(POWER_ITERATION_COUNT):
            vectors[..., -1] = 0  # the intercept has a separate rate
            norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
            vectors = objective.compute_gradient(vectors / np.maximum(norms, 1e-300))
        return np.linalg.norm(vectors[..., :-1], axis=-1)

    def compute_slope_rates(self, eigenvalues: np.ndarray, row_counts: np.ndarray) -> np.ndarray:
        """Return the reciprocal of the mean loss's maximum curvature along the slopes.

        The intercept keeps `training.rate`: its curvature is at most 1 for every outcome.
        """
        mean_eigenvalues = np.where(eigenvalues > 0, eigenvalues, 1) / np.maximum(row_counts, 1)
        return 1 / (mean_eigenvalues * self.family.curvature)

    def train_locally(
        self,
        rows: FeatureRows,
        sample_weight: np.ndarray,
        batch: ModelBatch,
        descent: DescentOptions,
    ) -> LocalUpdate:
        """Run one round of gradient descent. The slopes use `descent.rates`, if it is set."""
        base_rate: Array = self.training.rate
        if descent.rates is not None:
            base_rate = np.where(self.is_slope, descent.rates[..., None], base_rate)
        limits_steps = descent.rates is not None and not self.family.has_bounded_gradient
        # The penalty and the proximal term are applied implicitly, which is stable at any strength.
        decay = (batch.penalty / np.maximum(batch.people, 1))[..., None] * self.is_slope
        decay += descent.proximal
        rate, shrinkage = base_rate, 1 / (1 + base_rate * decay)
        objective = LinearObjective.from_batch(self.family, rows, sample_weight, batch)
        weights, loss = batch.weights, np.zeros(sample_weight.shape[:-1])
        step_counts, fraction = np.zeros(loss.shape, int), np.ones(())
        gradient_sum = fraction_sum = np.zeros(())
        anchor = batch.weights if descent.anchor is None else descent.anchor
        for minibatch, is_active, is_first_epoch in self._iterate_minibatches(objective, descent):
            step_loss = np.zeros(loss.shape) if is_first_epoch.any() else None
            gradient = minibatch.compute_gradient(weights, step_loss)
            if step_loss is not None:
                loss += step_loss * is_first_epoch
            step_counts += is_active
            gradient /= minibatch.total_weight
            uncorrected_gradient = gradient
            if descent.correction is not None:
                gradient = gradient + descent.correction
            if limits_steps:
                fraction = minibatch.limit_step(gradient, base_rate)
                rate = base_rate * fraction
                shrinkage = 1 / (1 + rate * decay)
            if descent.correction is not None:  # weighted by the fraction of the step that is taken
                gradient_sum = gradient_sum + fraction * uncorrected_gradient
                fraction_sum = fraction_sum + fraction * is_active[..., None]
            if descent.proximal:
                gradient -= descent.proximal * anchor
            gradient *= rate
            next_weights = np.subtract(weights, gradient, out=gradient)
            next_weights *= shrinkage
            if not is_active.all():
                next_weights = np.where(is_active[..., None], next_weights, weights)
            weights = next_weights
        mean_gradient = None if descent.correction is None else gradient_sum / fraction_sum
        return LocalUpdate(weights - batch.weights, loss, step_counts, mean_gradient)

    def _iterate_minibatches(
        self, objective: LinearObjective, descent: DescentOptions
    ) -> Iterator[tuple[LinearObjective, np.ndarray, np.ndarray]]:
        """Yield each step's objective, with masks (sites, 1) of active and of first-epoch sites.

        A site's models share its minibatches, so one matrix product serves all of them.
        """
        rows, training = objective.rows, self.training
        if not 0 < training.batch < len(rows):
            for epoch in range(training.epochs):
                yield objective, np.array([[True]]), np.array([[epoch == 0]])
            return
        row_mask = objective.sample_weight.max(axis=1) > 0
        row_mask[~row_mask.any(axis=1), 0] = True  # a site without rows takes one empty step
        schedule = MinibatchSchedule(row_mask, descent.seeds, training.batch, training.epochs)
        steps = np.arange(schedule.step_counts.max())
        minibatches = schedule.draw_minibatches(steps, training.batch)
        site_indices = np.arange(len(row_mask))[:, None]
        for step, row_indices, is_real_row in zip(
            steps, minibatches.row_indices, minibatches.row_mask, strict=True
        ):
            is_active = step < schedule.step_counts[:, None]
            index = site_indices, row_indices
            missing = None if rows.missing is None else rows.missing[index]
            minibatch_rows = FeatureRows(rows.values[index], missing, rows.outcome[index])
            sample_weight = np.take_along_axis(objective.sample_weight, row_indices[:, None], 2)
            sample_weight = sample_weight * (is_real_row & is_active)[:, None]
            minibatch = replace(objective, rows=minibatch_rows, sample_weight=sample_weight)
            yield minibatch, is_active, step < schedule.steps_per_epoch[:, None]
