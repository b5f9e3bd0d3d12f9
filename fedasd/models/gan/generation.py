"""Generating synthetic rows from each site's training rows."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from fedasd.arrays import convert_to_numpy, convert_to_tensor
from fedasd.models import devices
from fedasd.models.batched.chunks import split_into_chunks
from fedasd.models.batched.runtime import get_cached_runtime, release_runtime
from fedasd.models.gan.networks import get_code_width
from fedasd.models.gan.training import BATCH_SIZE, GanData, GanTrainer, compute_squared_errors
from fedasd.models.minibatches import MinibatchSchedule
from fedasd.models.resources import LARGE_MODEL_WEIGHT_COUNT
from fedasd.models.rows import stack_padded
from fedasd.storage import Arrays, FitCheckpoint, NullStore, Store, hash_arrays
from fedasd.study import Study

MIN_CLASS_COUNT = 10
MAX_DISTANCE_ROWS = 2000  # nearest-row distances use at most this many rows of each kind


@dataclass(frozen=True)
class GanRequest:
    """One GAN to train, on scaled `rows` (rows, width), and how many rows it is to generate."""

    rows: np.ndarray
    labels: np.ndarray
    generated_count: int
    seed: int

    @cached_property
    def is_too_small(self) -> bool:
        """Whether a class has too few rows to train on."""
        return bool(np.bincount(self.labels, minlength=2).min() < MIN_CLASS_COUNT)

    @cached_property
    def generated_labels(self) -> np.ndarray:
        """The generated rows' labels, in the same class proportions as `labels`."""
        positive_count = round(self.generated_count * self.labels.mean())
        return (np.arange(self.generated_count) < positive_count).astype(self.labels.dtype)


@dataclass(frozen=True)
class GeneratedRows:
    """New rows (rows, width), their labels, and how similar they are to the real rows."""

    rows: np.ndarray
    labels: np.ndarray
    # For the generated rows, then the real: their count, and sums over them of the autoencoder's
    # error and of the distance to the nearest other real row.
    quality: np.ndarray = field(default_factory=lambda: np.zeros((2, 3)))


class PcaCompression:
    """Rows projected on their leading principal components, and scaled to unit mean variance."""

    def __init__(self, rows: np.ndarray, width: int) -> None:
        self._mean, self._axes = rows.mean(axis=0), None
        codes = rows - self._mean
        if width < rows.shape[1]:
            self._axes = np.linalg.svd(codes, full_matrices=False)[2][:width]
            codes = codes @ self._axes.T
        self._scale, self.rank = codes.std() or 1.0, codes.shape[1]
        self.codes = np.pad(codes / self._scale, [(0, 0), (0, width - self.rank)]).astype(
            np.float32
        )

    def restore_rows(self, codes: np.ndarray) -> np.ndarray:
        """Return the features that `codes` (rows, width) encode."""
        codes = codes[:, : self.rank]
        return self._mean + self._scale * (codes if self._axes is None else codes @ self._axes)


@devices.report_out_of_memory()
def generate_rows(
    study: Study, requests: list[GanRequest], checkpoints: Store | None = None
) -> list[GeneratedRows]:
    """Train and sample a GAN for each of the `requests`. A long fit resumes from `checkpoints`."""
    results = [GeneratedRows(request.rows[:0], request.labels[:0]) for request in requests]
    indices = [
        index
        for index, request in enumerate(requests)
        if request.generated_count and not request.is_too_small
    ]
    if not (requests := [requests[index] for index in indices]):
        return results
    device = devices.select_device(study.model.device)
    width = get_code_width(study.augment, requests[0].rows.shape[1])
    compressions = [PcaCompression(request.rows, width) for request in requests]
    data, schedule = stack_requests(requests, compressions, study.augment.epochs, device)
    arguments = study.augment, width, device
    trainer = get_cached_runtime(GanTrainer, arguments, lambda: GanTrainer(*arguments))
    for chunk in split_into_chunks(schedule, trainer.get_slots):
        models = chunk.models[: chunk.model_count].tolist()
        inputs = {str(requests[model].seed): compressions[model].codes for model in models}
        identity = study.digest, str(device), hash_arrays(inputs)
        checkpoint = FitCheckpoint(checkpoints or NullStore(), *identity)
        if (samples := checkpoint.load_result()) is None:
            weights, samples = trainer.train_chunk(chunk, data, checkpoint), {}
            for slot, model in enumerate(models):
                trainer.module.load_weights(weights[slot])
                sample = _sample_gan(trainer, requests[model], compressions[model])
                samples |= {f"{name}-{slot}": values for name, values in sample.items()}
            checkpoint.save_result(samples)
        for slot, model in enumerate(models):
            rows = compressions[model].restore_rows(samples[f"codes-{slot}"])
            labels, quality = requests[model].generated_labels, samples[f"quality-{slot}"]
            results[indices[model]] = GeneratedRows(rows, labels, quality)
    if trainer.size >= LARGE_MODEL_WEIGHT_COUNT:  # free its gigabytes before the classifier's fit
        del trainer, chunk
        release_runtime(GanTrainer)
    return results


def stack_requests(
    requests: list[GanRequest],
    compressions: list[PcaCompression],
    epochs: int,
    device: torch.device,
) -> tuple[GanData, MinibatchSchedule]:
    """Return the compressed rows of `requests` on `device`, and their minibatch schedule."""
    row_counts = np.array([len(request.rows) for request in requests])
    codes = stack_padded([compression.codes for compression in compressions], row_counts.max(), 0)
    ranks = np.array([compression.rank for compression in compressions])
    data = GanData(
        convert_to_tensor(codes, device).flatten(0, 1),
        stack_padded([request.labels for request in requests], row_counts.max(), 0),
        convert_to_tensor(np.arange(codes.shape[2]) < ranks[:, None], device, torch.float32),
        np.array([request.seed for request in requests]),
    )
    row_mask = np.arange(row_counts.max()) < row_counts[:, None]
    return data, MinibatchSchedule(row_mask, data.seeds, BATCH_SIZE, epochs)


@torch.no_grad()
def _sample_gan(trainer: GanTrainer, request: GanRequest, compression: PcaCompression) -> Arrays:
    """Return the `codes` and `quality` of rows from the weights in the trainer's module."""
    gan, device = trainer.gan.eval(), trainer.module.device
    trainer.module.context.row_mask = None
    noise_shape = request.generated_count, gan.noise_width
    noise = np.random.default_rng(request.seed).standard_normal(noise_shape, np.float32)
    real, noise, labels = (
        convert_to_tensor(values, device)
        for values in (compression.codes, noise, request.generated_labels)
    )
    column_mask = torch.arange(real.shape[1], device=device) < compression.rank
    fake, quality = gan.generator(noise, labels) * column_mask, []
    for rows in (fake, real):
        distances = torch.cdist(rows[:MAX_DISTANCE_ROWS], real[:MAX_DISTANCE_ROWS])
        if rows is real:
            distances.fill_diagonal_(torch.inf)
        distance = distances.min(dim=1).values.mean().item() / compression.rank**0.5
        error = compute_squared_errors(gan.autoencoder(rows), rows, column_mask).sum().item()
        quality.append([len(rows), error, distance * len(rows)])
    return {"codes": convert_to_numpy(fake), "quality": np.array(quality)}
