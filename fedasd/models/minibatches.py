"""The minibatch schedule: the rows that each of many models trains on at each step.

The order comes from a counter-based hash, not from a stateful generator. A model's minibatches
therefore depend on its own seed and rows alone, and any step can be drawn without those before it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def hash_integers(seeds: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Return SplitMix64's output number `counters` from the states `seeds`, broadcast together."""
    values = seeds.astype(np.uint64) + (counters + 1).astype(np.uint64) * GOLDEN_GAMMA
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


@dataclass(frozen=True)
class Minibatches:
    """Consecutive steps of several models. A short minibatch is padded with its model's rows."""

    row_indices: np.ndarray  # (steps, models, row_capacity)
    row_mask: np.ndarray  # (steps, models, row_capacity): False for padding
    seeds: np.ndarray  # (steps, models): for the step's dropout and noise


@dataclass(frozen=True)
class MinibatchSchedule:
    """Each epoch shuffles a model's rows, and splits them into minibatches of nearly equal size."""

    row_mask: np.ndarray  # (models, rows): the rows that each model trains on
    seeds: np.ndarray  # (models,)
    batch_size: int  # the maximum row count of a step, or 0 for full batches
    epoch_count: int

    @cached_property
    def row_counts(self) -> np.ndarray:
        """The number of training rows, shaped (models,)."""
        return np.count_nonzero(self.row_mask, axis=1)

    @cached_property
    def steps_per_epoch(self) -> np.ndarray:
        """The number of minibatches, shaped (models,). It is 0 for a model without rows."""
        return -(-self.row_counts // (self.batch_size or self.row_mask.shape[1]))

    @cached_property
    def step_counts(self) -> np.ndarray:
        """The number of steps over all epochs, shaped (models,)."""
        return self.steps_per_epoch * self.epoch_count

    def select_models(self, indices: np.ndarray) -> "MinibatchSchedule":
        """Return the schedule of the models at `indices`."""
        return MinibatchSchedule(
            self.row_mask[indices], self.seeds[indices], self.batch_size, self.epoch_count
        )

    def draw_minibatches(self, steps: np.ndarray, row_capacity: int) -> Minibatches:
        """Return the minibatches at `steps`, which are consecutive and count from 0.

        A model whose last step has passed continues with further epochs.
        """
        row_indices = np.zeros((len(steps), len(self.seeds), row_capacity), np.int64)
        row_mask = np.zeros(row_indices.shape, bool)
        for epoch_length in set(self.steps_per_epoch.tolist()) - {0}:
            models = np.flatnonzero(self.steps_per_epoch == epoch_length)
            epochs, minibatch_indices = np.divmod(steps[:, None, None], epoch_length)
            permutations = self._shuffle_rows(models, np.arange(epochs.min(), epochs.max() + 1))
            positions = minibatch_indices + epoch_length * np.arange(row_capacity)
            row_counts = self.row_counts[models, None]
            row_mask[:, models] = positions < row_counts
            row_indices[:, models] = permutations[
                epochs - epochs.min(), np.arange(len(models))[:, None], positions % row_counts
            ]
        return Minibatches(row_indices, row_mask, hash_integers(~self.seeds, steps[:, None]))

    def _shuffle_rows(self, models: np.ndarray, epochs: np.ndarray) -> np.ndarray:
        """Return row indices (epochs, models, rows), with each model's training rows first."""
        row_mask = self.row_mask[models]
        row_mask = row_mask[:, : np.flatnonzero(row_mask.any(axis=0))[-1] + 1]
        epoch_seeds = hash_integers(self.seeds[models], epochs[:, None])
        keys = hash_integers(epoch_seeds[..., None], np.arange(row_mask.shape[1]))
        keys[:, ~row_mask] = np.iinfo(np.uint64).max
        return keys.argsort(axis=-1)
