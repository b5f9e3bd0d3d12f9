"""A linear model's scores, loss and gradient, for a whole batch of models in one matrix product.

A weight vector holds each output's slopes and then its intercept, and applies to the model's scaled
features. The scaling is fused into the weights here, so the rows are never copied for each fold.
With stacked rows, every result has a site axis before the model axis.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedasd.families import Family
from fedasd.models.batch import ModelBatch
from fedasd.models.rows import FeatureRows


@dataclass(frozen=True)
class FusedScaling:
    """A batch's scaling as a transform of the weights. Both arrays are (models, 1, width + 1)."""

    scale: np.ndarray  # the inverse scales, and 1 for the intercept
    origin: np.ndarray  # the centred features of a row of zeros, and 1 for the intercept

    @classmethod
    def from_batch(cls, batch: ModelBatch) -> "FusedScaling":
        """Build the transform from `batch.mean` and `batch.inverse_scale`."""
        scale, origin = np.empty((2, *batch.fold.shape, 1, batch.mean.shape[-1] + 1))
        scale[..., -1] = origin[..., -1] = 1
        scale[..., 0, :-1] = batch.inverse_scale
        np.negative(batch.mean, out=origin[..., 0, :-1])
        return cls(scale, origin)

    def compute_scores(self, rows: FeatureRows, weights: np.ndarray) -> np.ndarray:
        """Return the scores (models, outputs, rows) under `weights` (models, weight_count)."""
        fused = weights.reshape(*weights.shape[:-1], -1, self.scale.shape[-1]) * self.scale
        scores = _multiply_per_site(fused[..., :-1], rows.values.mT)
        scores += np.vecdot(fused, self.origin)[..., None]
        if rows.missing is not None:
            scores -= _multiply_per_site((fused * self.origin)[..., :-1], rows.missing.mT)
        return scores

    def compute_gradient(self, rows: FeatureRows, residuals: np.ndarray) -> np.ndarray:
        """Return the sum of the scaled `rows`, weighted by `residuals` (models, outputs, rows)."""
        gradient = np.zeros((*residuals.shape[:-1], self.scale.shape[-1]))
        _multiply_per_site(residuals, rows.values, out=gradient[..., :-1])
        gradient += residuals.sum(axis=-1, keepdims=True) * self.origin
        if rows.missing is not None:
            gradient[..., :-1] -= (
                _multiply_per_site(residuals, rows.missing) * self.origin[..., :-1]
            )
        gradient *= self.scale
        return gradient.reshape(*gradient.shape[:-2], -1)


@dataclass(frozen=True)
class LinearObjective:
    """Each model's weighted sum of losses over `rows`, as a function of its weights."""

    family: Family
    rows: FeatureRows
    sample_weight: np.ndarray  # (models, rows)
    batch: ModelBatch
    scaling: FusedScaling

    @classmethod
    def from_batch(
        cls, family: Family, rows: FeatureRows, sample_weight: np.ndarray, batch: ModelBatch
    ) -> "LinearObjective":
        """Build the objective of the models in `batch`, under their own scaling."""
        return cls(family, rows, sample_weight, batch, FusedScaling.from_batch(batch))

    @cached_property
    def total_weight(self) -> np.ndarray:
        """The divisor (models, 1) that converts a sum to a mean. It is at least 1."""
        return np.maximum(self.sample_weight.sum(axis=-1, keepdims=True), 1.0)

    def compute_gradient(
        self, weights: np.ndarray, add_loss_to: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the gradient (models, weight_count) at `weights`, in a new array.

        The loss doubles the cost, so it is computed only to be added to `add_loss_to` (models,).
        """
        family, gradient = self.family, None
        for row_slice, chunk in self.rows.iterate_chunks(len(self.batch) * family.output_count):
            scores = self.scaling.compute_scores(chunk, weights)
            sample_weight = self.sample_weight[..., None, row_slice]
            targets = family.compute_targets(chunk.outcome, self.batch.calibration)
            means = family.compute_means(scores)
            if add_loss_to is not None:
                losses = family.compute_loss(scores, targets, means)
                add_loss_to += np.vecdot(losses, sample_weight).sum(axis=-1)
            residuals = np.subtract(means, targets, out=means)
            residuals *= sample_weight
            chunk_gradient = self.scaling.compute_gradient(chunk, residuals)
            gradient = chunk_gradient if gradient is None else gradient + chunk_gradient
        assert gradient is not None, "every site has at least one row"
        return gradient

    def limit_step(self, gradient: np.ndarray, rates: np.ndarray) -> np.ndarray:
        """Return the fraction (models, 1) of the step `rates * gradient` to take, at most 1.

        The shortened step does not overshoot the minimum along its direction. `gradient` is that of
        the mean loss.
        """
        step, curvature = rates * gradient, np.zeros(gradient.shape[:-1])
        for row_slice, chunk in self.rows.iterate_chunks(
            len(self.batch) * self.family.output_count
        ):
            squares = self.scaling.compute_scores(chunk, step) ** 2
            curvature += np.vecdot(squares, self.sample_weight[..., None, row_slice]).sum(axis=-1)
        curvature = curvature[..., None] * self.family.curvature / self.total_weight
        slope = np.vecdot(step, gradient)[..., None]
        return np.divide(slope, curvature, out=np.ones(slope.shape), where=curvature > slope)


def _multiply_per_site(
    stacked: np.ndarray, matrix: np.ndarray, out: np.ndarray | None = None
) -> np.ndarray:
    """Return `stacked @ matrix` with one product per site, where numpy would do one per model."""
    merged_out = None if out is None else _merge_model_axes(out)
    product = np.matmul(_merge_model_axes(stacked), matrix, out=merged_out)
    return product.reshape(*product.shape[:-2], *stacked.shape[-3:-1], -1)


def _merge_model_axes(stacked: np.ndarray) -> np.ndarray:
    """Return a view of `stacked` with its model and output axes flattened into one."""
    return stacked.reshape(*stacked.shape[:-3], -1, stacked.shape[-1])
