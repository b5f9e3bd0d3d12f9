"""Assigning models to slots, and uploading their minibatches to the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from fedasd.arrays import convert_to_tensor
from fedasd.models.batched.layers import RANDOM_TABLE_SIZE
from fedasd.models.batched.slots import ModelSlots
from fedasd.models.minibatches import MinibatchSchedule

MIN_ROW_CAPACITY = 32
ROW_ALIGNMENT = 8  # so that every slot's rows start at an equally aligned address
STEPS_PER_UPLOAD = 1024


@dataclass(frozen=True)
class ChunkStep:
    """One minibatch for each slot. All tensors are on the device, and have the slots first."""

    index: int
    features: torch.Tensor  # (slots, rows, width)
    row_mask: torch.Tensor  # (slots, rows): 0.0 for padding
    random_offsets: torch.Tensor  # (slots,)
    row_values: list[torch.Tensor]  # each (slots, rows, ...)
    finished_slots: slice | None  # the slots whose models finish at this step


@dataclass(frozen=True)
class Chunk:
    """The models that occupy the slots at one time, in descending order of their step counts.

    Unused slots repeat the last model, and a finished model's slot keeps stepping. Callers read a
    slot at its model's last step, so no step needs a mask of the active models.
    """

    slots: ModelSlots
    row_capacity: int
    models: np.ndarray  # (slots,): indices into the schedule that was split
    model_count: int  # without the unused slots
    schedule: MinibatchSchedule  # of `models`

    def select_models(self, matrix: torch.Tensor) -> torch.Tensor:
        """Return each slot's row of `matrix`, whose rows may be shared by all sites."""
        return gather_rows(matrix, self.models % len(matrix))

    @contextmanager
    def write_results(self, matrix: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield a buffer with a row for each slot, and copy it to the models' rows of `matrix`."""
        if self.slots.count == 1:
            yield self.select_models(matrix)
            return
        buffer = matrix.new_zeros(self.slots.count, *matrix.shape[1:])
        yield buffer
        rows = [matrix[model] for model in self.models[: self.model_count].tolist()]
        torch._foreach_copy_(rows, list(buffer[: self.model_count]))

    def iterate_steps(
        self,
        features: torch.Tensor,
        first_rows: np.ndarray,
        row_values: Sequence[np.ndarray],
        first_step: int = 0,
    ) -> Iterator[ChunkStep]:
        """Yield each step, with one upload for many steps and no device synchronization.

        A model's rows start at `first_rows[model]` of `features` (all rows, width). Each of
        `row_values` is shaped (models, rows, ...), and is gathered as float32 like the features.
        """
        step_counts, device = self.schedule.step_counts[: self.model_count], self.slots.device
        finished_slots = {
            count - 1: slice(start, start + length)
            for count, start, length in zip(
                *(part.tolist() for part in np.unique(step_counts, True, False, True)), strict=True
            )
        }
        steps_per_upload = max(STEPS_PER_UPLOAD, self.schedule.steps_per_epoch[0])
        for start in range(first_step, step_counts[0], steps_per_upload):
            steps = np.arange(start, min(start + steps_per_upload, step_counts[0]))
            minibatches = self.schedule.draw_minibatches(steps, self.row_capacity)
            rows = minibatches.row_indices
            row_indices, offsets = (
                convert_to_tensor(values, device, torch.int64)
                for values in (
                    rows + first_rows[self.models, None],
                    (minibatches.seeds % RANDOM_TABLE_SIZE).astype(np.int64),
                )
            )
            row_mask, *value_tensors = (
                convert_to_tensor(values.astype(np.float32), device)
                for values in (
                    minibatches.row_mask,
                    *(values[self.models[:, None], rows] for values in row_values),
                )
            )
            row_counts = minibatches.row_mask[:, 0].sum(axis=1).tolist()
            for position, step in enumerate(steps.tolist()):
                row_count = self.row_capacity if self.slots.is_padded else row_counts[position]
                step_slice = np.s_[position, :, :row_count]
                indices = row_indices[step_slice]
                yield ChunkStep(
                    step,
                    features.index_select(0, indices.reshape(-1)).view(*indices.shape, -1),
                    row_mask[step_slice],
                    offsets[position],
                    [values[step_slice] for values in value_tensors],
                    finished_slots.get(step),
                )


def gather_rows(matrix: torch.Tensor, indices: np.ndarray) -> torch.Tensor:
    """Return `matrix[indices]`. One row is a view, since a copy of a large model may not fit."""
    if len(indices) == 1:
        return matrix[int(indices[0])][None]
    return matrix.index_select(0, convert_to_tensor(indices, matrix.device))


def compute_row_capacities(schedule: MinibatchSchedule) -> np.ndarray:
    """Return the rows (models,) that each model's minibatches are padded to."""
    capacities = 2 ** np.frexp(np.maximum(schedule.row_counts, MIN_ROW_CAPACITY) - 1)[1].astype(int)
    if schedule.batch_size:
        capacities = capacities.clip(max=-(-schedule.batch_size // ROW_ALIGNMENT) * ROW_ALIGNMENT)
    return capacities


def split_into_chunks(
    schedule: MinibatchSchedule, get_slots: Callable[[int], ModelSlots]
) -> Iterator[Chunk]:
    """Yield chunks that cover each model with rows once. `get_slots` takes a row capacity."""
    capacities = compute_row_capacities(schedule) * (schedule.row_counts > 0)
    for row_capacity in sorted(set(capacities.tolist()) - {0}):
        slots, models = get_slots(row_capacity), np.flatnonzero(capacities == row_capacity)
        models = models[np.argsort(-schedule.step_counts[models], kind="stable")]
        for start in range(0, len(models), slots.count):
            slot_models = models.take(np.arange(start, start + slots.count), mode="clip")
            model_count = min(slots.count, len(models) - start)
            yield Chunk(
                slots, row_capacity, slot_models, model_count, schedule.select_models(slot_models)
            )
