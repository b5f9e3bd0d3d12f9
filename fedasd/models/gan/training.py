"""Training many sites' autoencoders and GANs on the batched trainer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch.nn.functional import softplus

from fedasd.arrays import convert_to_tensor
from fedasd.models import devices
from fedasd.models.batched.chunks import Chunk, ChunkStep
from fedasd.models.batched.graphs import StepRunner
from fedasd.models.batched.optimizer import Optimizer
from fedasd.models.batched.slots import (
    BoundModule,
    ModelFunction,
    ModelSlots,
    choose_slot_count,
    count_weights,
    flatten_state,
)
from fedasd.models.gan.networks import Gan
from fedasd.storage import FitCheckpoint
from fedasd.study import Augment

BATCH_SIZE = 64
INPUT_NOISE_SD = 0.3
ADVERSARIAL_BETA1 = 0.5


@dataclass(frozen=True)
class GanData:
    """The training rows of several GANs, padded to one shape."""

    codes: torch.Tensor  # (models * rows, width)
    labels: np.ndarray  # (models, rows)
    column_masks: torch.Tensor  # (models, width): 0.0 beyond a small site's principal components
    seeds: np.ndarray  # (models,)


@dataclass(frozen=True)
class GanMinibatch:
    """One step's tensors, each with the slots first."""

    codes: torch.Tensor
    row_mask: torch.Tensor
    random_offsets: torch.Tensor
    labels: torch.Tensor
    column_masks: torch.Tensor

    def sum_row_means(self, losses: torch.Tensor) -> torch.Tensor:
        """Return the sum over the slots of the mean of `losses` (slots, rows), without padding."""
        return ((losses * self.row_mask).sum(-1) / self.row_mask.sum(-1)).sum()


class GanTrainer:
    """Trains successive chunks: first the autoencoders, and then the GANs."""

    def __init__(self, settings: Augment, width: int, device: torch.device) -> None:
        self._settings, self._width = settings, width
        with devices.seed_global_generator(0):
            self.gan = Gan(width, settings.scale)
        self.module = BoundModule(self.gan, device)
        self.size = count_weights(self.module)
        is_padded = devices.is_accelerator(device)
        slot_count = choose_slot_count(self.size, 0) if is_padded else 1
        self._slots = ModelSlots(self.module, slot_count, is_padded)

    def get_slots(self, row_capacity: int) -> ModelSlots:
        """Return the slots, which are the same for every `row_capacity`."""
        return self._slots

    @cached_property
    def _stages(self) -> "list[TrainingStage]":
        stage_types = AutoencoderStage, AdversarialStage
        return [stage_type(self._slots, self._settings.rate) for stage_type in stage_types]

    def train_chunk(self, chunk: Chunk, data: GanData, checkpoint: FitCheckpoint) -> torch.Tensor:
        """Return the trained weights (slots, size), resuming from `checkpoint` if it has a step."""
        saved_state = checkpoint.get("")
        if saved_state is None:
            weights, first_stage, first_step = self.initialize_weights(chunk, data), 0, 0
        else:
            weights = convert_to_tensor(saved_state["weights"], self.module.device).clone()
            first_stage, first_step = saved_state["position"].tolist()
        for stage_index, stage in list(enumerate(self._stages))[first_stage:]:
            stage.start_stage(weights, saved_state)
            for step, _ in stage.run_steps(chunk, data, first_step):
                if finished_slots := step.finished_slots:
                    chunk.slots.read_weights(finished_slots, out=weights[finished_slots])
                if checkpoint.is_due():
                    active_slots = slice(np.count_nonzero(chunk.schedule.step_counts > step.index))
                    chunk.slots.read_weights(active_slots, out=weights[active_slots])
                    position = np.array([stage_index, step.index + 1])
                    checkpoint.put(
                        "", stage.get_state() | {"weights": weights, "position": position}
                    )
            saved_state, first_step = None, 0
        return weights

    def initialize_weights(self, chunk: Chunk, data: GanData) -> torch.Tensor:
        """Return each slot's initial weights (slots, size), drawn from its model's seed."""
        weights = []
        for seed in data.seeds[chunk.models[: chunk.model_count]].tolist():
            with devices.seed_global_generator(seed):
                weights.append(flatten_state(Gan(self._width, self._settings.scale)))
        weights += weights[-1:] * (chunk.slots.count - chunk.model_count)
        return torch.stack(weights).to(self.module.device)


class TrainingStage(ABC):
    """The optimizers and the step of one stage. `network_names` are those that it trains."""

    network_names: tuple[str, ...]
    beta1 = 0.9

    def __init__(self, slots: ModelSlots, rate: float) -> None:
        self._slots, self._context = slots, slots.module.context
        self._optimizers = [
            Optimizer(
                [
                    parameter
                    for name, parameter in slots.parameters.items()
                    if name.split(".")[1] == network_name
                ],
                rate,
                beta1=self.beta1,
            )
            for network_name in self.network_names
        ]
        self._runner = StepRunner(slots.device, slots.is_padded)

    def get_state(self) -> dict[str, torch.Tensor]:
        """Return the optimizers' tensors, for a checkpoint."""
        tensors = (tensor for optimizer in self._optimizers for tensor in optimizer.state)
        return {f"optimizer-{index}": tensor for index, tensor in enumerate(tensors)}

    def start_stage(self, weights: torch.Tensor, saved_state: dict[str, np.ndarray] | None) -> None:
        """Load `weights`, and restore the optimizers from `saved_state` or else reset them."""
        self._slots.load_weights(weights)
        for name, network in self._slots.module.module.named_children():
            network.train(name in self.network_names)
        for optimizer in self._optimizers:
            optimizer.reset_state()
        for name, tensor in self.get_state().items() if saved_state else ():
            tensor.copy_(convert_to_tensor(saved_state[name], tensor.device))  # type: ignore[index]

    def run_steps(
        self, chunk: Chunk, data: GanData, first_step: int = 0
    ) -> Iterator[tuple[ChunkStep, torch.Tensor]]:
        """Take each step from `first_step` on, and yield it with the sum of the slots' losses."""
        column_masks = chunk.select_models(data.column_masks)
        first_rows = np.arange(len(data.labels)) * data.labels.shape[1]
        for step in chunk.iterate_steps(data.codes, first_rows, [data.labels], first_step):
            inputs = step.features, step.row_mask, step.random_offsets, *step.row_values
            yield step, self._runner.run_step(self._run_step, *inputs, column_masks)

    def _run_step(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self._train_networks(GanMinibatch(*tensors)).detach()

    def _call_models(
        self, function: ModelFunction, minibatch: GanMinibatch, *inputs: torch.Tensor
    ) -> torch.Tensor:
        mask, offsets = minibatch.row_mask, minibatch.random_offsets
        return self._slots.call_models(function, mask, offsets, *inputs)

    @abstractmethod
    def _train_networks(self, minibatch: GanMinibatch) -> torch.Tensor:
        """Step each optimizer once, and return the last one's loss."""


class AutoencoderStage(TrainingStage):
    """Reconstructs each row from a noisy copy."""

    network_names = ("autoencoder",)

    def _train_networks(self, minibatch: GanMinibatch) -> torch.Tensor:
        def compute_errors(gan: Gan, rows: torch.Tensor, column_mask: torch.Tensor) -> torch.Tensor:
            noisy = rows + INPUT_NOISE_SD * column_mask * self._context.draw_normal(rows.shape)
            return compute_squared_errors(gan.autoencoder(noisy), rows, column_mask)

        errors = self._call_models(
            compute_errors, minibatch, minibatch.codes, minibatch.column_masks
        )
        self._optimizers[0].minimize_loss(loss := minibatch.sum_row_means(errors))
        return loss


class AdversarialStage(TrainingStage):
    """Steps the discriminator, and then the generator, whose loss includes the autoencoder's."""

    network_names = ("discriminator", "generator")
    beta1 = ADVERSARIAL_BETA1

    def _train_networks(self, minibatch: GanMinibatch) -> torch.Tensor:
        def generate_rows(
            gan: Gan, labels: torch.Tensor, column_mask: torch.Tensor
        ) -> torch.Tensor:
            noise = self._context.draw_normal((len(labels), gan.noise_width))
            return gan.generator(noise, labels) * column_mask

        real, labels, column_masks = minibatch.codes, minibatch.labels, minibatch.column_masks
        fake = self._call_models(generate_rows, minibatch, labels, column_masks)
        losses = self._call_models(
            _compute_discriminator_losses, minibatch, real, fake.detach(), labels
        )
        self._optimizers[0].minimize_loss(minibatch.sum_row_means(losses))
        losses = self._call_models(_compute_generator_losses, minibatch, fake, labels, column_masks)
        self._optimizers[1].minimize_loss(loss := minibatch.sum_row_means(losses))
        return loss


def compute_squared_errors(
    reconstructed: torch.Tensor, rows: torch.Tensor, column_mask: torch.Tensor
) -> torch.Tensor:
    """Return each row's mean squared error over the columns of `column_mask`."""
    return ((reconstructed - rows).square() * column_mask).sum(-1) / column_mask.sum()


def _compute_discriminator_losses(
    gan: Gan, real: torch.Tensor, fake: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    scores = gan.discriminator(torch.cat([real, fake]), labels.repeat(2))
    real_scores, fake_scores = scores[:, 0].chunk(2)
    return softplus(-real_scores) + softplus(fake_scores)


def _compute_generator_losses(
    gan: Gan, fake: torch.Tensor, labels: torch.Tensor, column_mask: torch.Tensor
) -> torch.Tensor:
    reconstruction_errors = compute_squared_errors(gan.autoencoder(fake), fake, column_mask)
    return softplus(-gan.discriminator(fake, labels)[:, 0]) + reconstruction_errors
