"""One round of local training for many networks."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from fedasd.arrays import convert_to_tensor
from fedasd.models.batched.chunks import Chunk
from fedasd.models.batched.features import scale_features
from fedasd.models.batched.graphs import StepRunner
from fedasd.models.batched.objective import TrainingLoss
from fedasd.models.batched.optimizer import Optimizer, OptimizerHook, PluginOptimizer
from fedasd.models.batched.slots import ModelSlots, copy_columns


@dataclass(frozen=True)
class StepSettings:
    """The values that are constants in a captured step."""

    loss: TrainingLoss
    optimizer: str | OptimizerHook
    rate: float
    proximal: float
    has_penalty: bool
    has_correction: bool


@dataclass(frozen=True)
class RoundData:
    """A round's inputs and outputs, with one row for each site and model.

    A tensor that the sites share may have only one row for each model.
    """

    features: torch.Tensor  # (all rows, width)
    first_rows: np.ndarray  # where each model's site starts in `features`
    sample_weights: np.ndarray  # (models, rows)
    targets: np.ndarray  # (models, rows, outputs)
    scaling: torch.Tensor  # (models, 2, width)
    penalties: torch.Tensor  # (models, 1)
    weights: torch.Tensor  # (models, size)
    anchors: torch.Tensor | None  # (models, parameters): of the proximal term, if not `weights`
    corrections: torch.Tensor | None  # (models, parameters)
    changes: torch.Tensor  # output, (models, size)
    losses: torch.Tensor  # output, (models,): summed over the first epoch
    gradient_sums: torch.Tensor | None  # output, (models, parameters): before the correction


class LocalTrainer:
    """Trains successive chunks in one set of slots, reusing the optimizer and the graph."""

    def __init__(self, slots: ModelSlots, settings: StepSettings) -> None:
        self.slots, self.settings = slots, settings
        self._optimizer = (
            PluginOptimizer(slots, settings.optimizer)
            if isinstance(settings.optimizer, OptimizerHook)
            else Optimizer(list(slots.parameters.values()), settings.rate, settings.optimizer)
        )
        self._weights = [weights.view(slots.count, -1) for weights in self._optimizer.weights]
        self._anchors, self._corrections, self._gradient_sums = (
            [torch.zeros_like(weights) for weights in self._weights] if is_used else []
            for is_used in (settings.proximal, settings.has_correction, settings.has_correction)
        )
        self._runner = StepRunner(slots.device, slots.is_padded)

    def train_chunk(self, chunk: Chunk, data: RoundData) -> None:
        """Train the chunk's models from their initial weights, and write `data`'s outputs."""
        initial_weights = chunk.select_models(data.weights)
        self._start_chunk(initial_weights, chunk, data)
        scaling, penalties = chunk.select_models(data.scaling), chunk.select_models(data.penalties)
        epoch_lengths = convert_to_tensor(chunk.schedule.steps_per_epoch, self.slots.device)
        row_values, active_slot_count = (data.sample_weights, data.targets), chunk.model_count
        gradient_writer: AbstractContextManager[torch.Tensor | None] = nullcontext()
        if data.gradient_sums is not None:
            gradient_writer = chunk.write_results(data.gradient_sums)
        with (
            chunk.write_results(data.changes) as changes,
            chunk.write_results(data.losses) as losses,
            gradient_writer as gradient_sums,
        ):
            for step in chunk.iterate_steps(data.features, data.first_rows, row_values):
                inputs = step.features, step.row_mask, step.random_offsets, *step.row_values
                step_losses = self._runner.run_step(self._run_step, *inputs, scaling, penalties)
                self._optimizer.finish_step(active_slot_count)
                if step.index < chunk.schedule.steps_per_epoch[0]:
                    losses += step_losses.where(epoch_lengths > step.index, 0.0)
                if finished_slots := step.finished_slots:
                    active_slot_count = finished_slots.start
                    self.slots.read_weights(finished_slots, out=changes[finished_slots])
                    if gradient_sums is not None:
                        blocks = [block[finished_slots] for block in self._gradient_sums]
                        torch.cat(blocks, 1, out=gradient_sums[finished_slots])
            changes -= initial_weights

    def _start_chunk(self, initial_weights: torch.Tensor, chunk: Chunk, data: RoundData) -> None:
        self.slots.module.set_training(True)
        self.slots.load_weights(initial_weights)
        self._optimizer.reset_state()
        if self._anchors:
            anchors = initial_weights if data.anchors is None else chunk.select_models(data.anchors)
            copy_columns(anchors, self._anchors)
        if data.corrections is not None:
            copy_columns(chunk.select_models(data.corrections), self._corrections)
            torch._foreach_zero_(self._gradient_sums)

    def _run_step(
        self,
        features: torch.Tensor,
        row_mask: torch.Tensor,
        random_offsets: torch.Tensor,
        sample_weights: torch.Tensor,
        targets: torch.Tensor,
        scaling: torch.Tensor,
        penalties: torch.Tensor,
    ) -> torch.Tensor:
        """Step along each minibatch's mean gradient. Return the summed losses (slots,)."""
        scaled = scale_features(features, scaling)
        row_losses = self.slots.call_models(
            self.settings.loss.compute_row_losses, row_mask, random_offsets, scaled, targets
        )
        losses = (row_losses * (sample_weights * row_mask)).sum(-1)
        gradients = self._optimizer.compute_gradients((losses / row_mask.sum(-1)).sum())
        if self._anchors or self._corrections or self.settings.has_penalty:
            for index, gradient in enumerate(gradients):
                adjusted = self._adjust_gradient(
                    index, gradient.view(self.slots.count, -1), penalties
                )
                gradients[index] = adjusted.view(gradient.shape)
        self._optimizer.apply_gradients(gradients)
        return losses.detach()

    def _adjust_gradient(
        self, index: int, gradient: torch.Tensor, penalties: torch.Tensor
    ) -> torch.Tensor:
        """Add the strategy's correction, the proximal term and the weight decay."""
        weights = self._weights[index]
        if self._corrections:
            self._gradient_sums[index] += gradient
            gradient = gradient + self._corrections[index]
        if self._anchors:
            gradient = gradient.add(weights - self._anchors[index], alpha=self.settings.proximal)
        return gradient.addcmul(weights, penalties) if self.settings.has_penalty else gradient
