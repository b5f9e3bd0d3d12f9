"""Batched scoring of many networks, each on its own rows."""

import numpy as np
import torch

from fedasd.arrays import convert_to_numpy, convert_to_tensor
from fedasd.models.batched.chunks import MIN_ROW_CAPACITY, gather_rows
from fedasd.models.batched.features import scale_features
from fedasd.models.batched.graphs import StepRunner
from fedasd.models.batched.objective import compute_scores
from fedasd.models.batched.slots import ModelSlots

UNPADDED_BLOCK_ROWS = 128


class Scorer:
    """Fills each slot with one model and one block of its rows. A model may use many slots."""

    def __init__(self, slots: ModelSlots) -> None:
        self._slots = slots
        self._block_rows = MIN_ROW_CAPACITY if slots.is_padded else UNPADDED_BLOCK_ROWS
        self._runner = StepRunner(slots.device, slots.is_padded)

    def score_rows(
        self,
        features: torch.Tensor,
        row_indices: list[np.ndarray],
        weights: torch.Tensor,
        scaling: torch.Tensor,
    ) -> np.ndarray:
        """Return the scores (all rows, outputs) of each model's `row_indices`, concatenated."""
        slots, scores, loaded_models = self._slots, [], None
        blocks = [
            (model % len(weights), rows[start : start + self._block_rows])
            for model, rows in enumerate(row_indices)
            for start in range(0, len(rows), self._block_rows)
        ]
        slots.module.set_training(False)
        for start in range(0, len(blocks), slots.count):
            chunk = blocks[start : start + slots.count]
            slot_blocks = chunk + chunk[-1:] * (slots.count - len(chunk))
            models = np.array([model for model, _ in slot_blocks])
            if not np.array_equal(models, loaded_models):  # type: ignore[arg-type]
                slots.load_weights(gather_rows(weights, models))
                loaded_models = models
            row_count = self._block_rows if slots.is_padded else len(chunk[0][1])
            rows = np.array([rows[np.arange(row_count) % len(rows)] for _, rows in slot_blocks])
            inputs = features.index_select(0, convert_to_tensor(rows.ravel(), slots.device))
            output = self._runner.run_step(
                self._score_blocks, inputs.view(*rows.shape, -1), gather_rows(scaling, models)
            ).clone()
            scores += [output[slot, : len(rows)] for slot, (_, rows) in enumerate(chunk)]
        return convert_to_numpy(torch.cat(scores))

    @torch.no_grad()
    def _score_blocks(self, features: torch.Tensor, scaling: torch.Tensor) -> torch.Tensor:
        scaled = scale_features(features, scaling)
        row_mask = scaled.new_ones(scaled.shape[:2])
        random_offsets = scaled.new_zeros(len(scaled), dtype=torch.int64)
        return self._slots.call_models(compute_scores, row_mask, random_offsets, scaled)
