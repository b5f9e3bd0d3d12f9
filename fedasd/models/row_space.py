"""A wide linear problem, reparameterised in the span of its training rows.

An L2 penalty does not depend on the basis, and the optimal slopes lie in that span. So a problem
with far more features than rows has the same solution in as many coordinates as it has rows.
"""

from dataclasses import replace

import numpy as np

from fedasd.models.batch import ModelBatch
from fedasd.models.linear_loss import FusedScaling
from fedasd.models.rows import FeatureRows

MIN_CELL_COUNT = 2**13  # smaller sites gain nothing, and may be stacked
MAX_ROWS_PER_MODEL = 40  # beyond this, the decomposition costs more than it saves
RANK_TOLERANCE = 1e-12  # relative to the largest eigenvalue


def is_row_space_faster(row_count: int, width: int, models_per_scaling: int) -> bool:
    """Return whether a decomposition shared by `models_per_scaling` models saves time."""
    max_row_count = min(width // 2, MAX_ROWS_PER_MODEL * models_per_scaling)
    return row_count <= max_row_count and row_count * width >= MIN_CELL_COUNT


class RowSpace:
    """One site's rows in the principal axes of each of several scalings' training rows."""

    def __init__(self, rows: FeatureRows, scalings: ModelBatch, training_masks: np.ndarray) -> None:
        """Decompose `rows`, a stack of one site, for `training_masks` (scalings, rows)."""
        self._rows, self._scalings, row_count = rows, scalings, len(rows)
        self._eigenvalues = np.zeros((len(scalings), row_count))
        self._eigenvectors = np.zeros((len(scalings), row_count, row_count))
        for index, row_mask in enumerate(training_masks):
            features = rows.select_rows(row_mask).scale_features(
                scalings.mean[index], scalings.inverse_scale[index]
            )
            eigenvalues, eigenvectors = np.linalg.eigh(features[0] @ features[0].T)
            eigenvalues[eigenvalues <= RANK_TOLERANCE * eigenvalues.max(initial=0)] = 0
            self._eigenvalues[index, : len(eigenvalues)] = eigenvalues
            self._eigenvectors[index, row_mask, : len(eigenvalues)] = eigenvectors

    def project_problems(
        self, scaling_indices: np.ndarray, batch: ModelBatch
    ) -> tuple[FeatureRows, ModelBatch, np.ndarray]:
        """Return the rows, models and feature variances, each stacked by scaling.

        `batch` has equally many models for each index in `scaling_indices`, with zero slopes.
        """
        eigenvalues = self._eigenvalues[scaling_indices, None]
        shape = len(batch), len(self._rows)
        outcome = np.repeat(self._rows.outcome, len(scaling_indices), axis=0)
        rows = FeatureRows(
            self._eigenvectors[scaling_indices] * np.sqrt(eigenvalues), None, outcome
        )
        intercepts = batch.weights.reshape(len(batch), -1, batch.mean.shape[1] + 1)[..., -1]
        weights = np.zeros((*intercepts.shape, len(self._rows) + 1))
        weights[..., -1] = intercepts
        batch = replace(batch, mean=np.zeros(shape), inverse_scale=np.ones(shape))
        batch = batch.replace_weights(weights.reshape(len(batch), -1))
        groups = np.split(np.arange(len(batch)), len(scaling_indices))
        batch = ModelBatch.stack_batches([batch.select_models(group) for group in groups])
        row_counts = np.maximum(self._scalings.people[scaling_indices], 1)[:, None, None]
        return rows, batch, np.broadcast_to(eigenvalues / row_counts, batch.mean.shape)

    def restore_weights(self, scaling_indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Map the projected `weights` back to the feature space, shaped (models, weight_count)."""
        weights = weights.reshape(*weights.shape[:2], -1, len(self._rows) + 1)
        eigenvalues = self._eigenvalues[scaling_indices, None]
        inverse_axes = self._eigenvectors[scaling_indices] / np.sqrt(
            np.where(eigenvalues, eigenvalues, np.inf)
        )
        row_weights = weights[..., :-1] @ inverse_axes.mT[:, None]
        scalings = self._scalings.select_models(scaling_indices.repeat(weights.shape[1]))
        row_weights = row_weights.reshape(1, -1, *row_weights.shape[2:])
        # The slopes are a weighted sum of the scaled rows, which is what a gradient computes.
        restored = FusedScaling.from_batch(scalings).compute_gradient(self._rows, row_weights)[0]
        restored.reshape(*weights.shape[:-1], -1)[..., -1] = weights[..., -1]
        return restored
