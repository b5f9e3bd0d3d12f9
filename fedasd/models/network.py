"""The `Learner` for any PyTorch network whose whole state is one flat vector."""

from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn

from fedasd.arrays import Array, convert_to_numpy, convert_to_tensor
from fedasd.cohort import Layout
from fedasd.errors import RequestRejectedError
from fedasd.families import Family
from fedasd.models import devices, networks
from fedasd.models.batch import ModelBatch
from fedasd.models.batched.chunks import split_into_chunks
from fedasd.models.batched.features import DeviceRows
from fedasd.models.batched.input_gradients import differentiate_scores
from fedasd.models.batched.layers import BatchNorm
from fedasd.models.batched.local_training import RoundData, StepSettings
from fedasd.models.batched.objective import TrainingLoss
from fedasd.models.batched.optimizer import OptimizerHook
from fedasd.models.batched.runtime import NetworkRuntime, get_runtime
from fedasd.models.batched.slots import flatten_state
from fedasd.models.frozen_layers import (
    CHECKSUM_TOLERANCE,
    FROZEN_WEIGHTS_SEED,
    compute_frozen_checksum,
    get_state,
)
from fedasd.models.heads import MixedInputNetwork
from fedasd.models.local_update import DescentOptions, LocalUpdate
from fedasd.models.minibatches import MinibatchSchedule
from fedasd.models.network_checks import require_trainable_network
from fedasd.models.rows import FeatureRows
from fedasd.models.scaling import get_table_block_width
from fedasd.models.weight_specs import WeightSpec, split_columns
from fedasd.study import Study
from fedasd.study.seeds import derive_seed


@dataclass(frozen=True)
class NetworkSummary:
    """The layout of a network's weight vector: `specs`, and then `frozen_checksum`."""

    specs: tuple[WeightSpec, ...]
    parameter_count: int
    frozen_checksum: np.ndarray

    @classmethod
    def from_study(cls, study: Study, layout: Layout) -> "NetworkSummary":
        """Build the network, on the meta device if it is built in, to allocate no memory.

        A plug-in may load pretrained weights, which requires real tensors.
        """
        is_built_in = study.model.kind in networks.NETWORK_ROLE.built_in
        device = torch.device("meta") if is_built_in else nullcontext()
        with devices.seed_global_generator(FROZEN_WEIGHTS_SEED), device:
            module = networks.build_network(study, layout)
        state, specs = get_state(module), []
        for name, tensor in state.items():
            is_batch_norm = isinstance(module.get_submodule(name.rpartition(".")[0]), BatchNorm)
            specs.append(WeightSpec(name, tuple(tensor.shape), is_batch_norm))
        parameter_count = sum(tensor.numel() for tensor in state.values() if tensor.requires_grad)
        return cls(tuple(specs), parameter_count, compute_frozen_checksum(module))


# Each query builds a learner, and a plug-in's `build` may read a large file.
_recent_summaries: deque[tuple[object, NetworkSummary]] = deque(maxlen=4)


class NetworkLearner:
    """A `Learner` for the network that `model.kind` names."""

    def __init__(self, family: Family, study: Study, layout: Layout) -> None:
        self.family, self.study, self.layout = family, study, layout
        self._device_rows: DeviceRows | None = None

    @cached_property
    def _summary(self) -> NetworkSummary:
        key = self.study.model, self.layout, self.family, self.study.plugins.load_ids
        for cached_key, summary in _recent_summaries.copy():
            if cached_key == key:
                return summary
        summary = NetworkSummary.from_study(self.study, self.layout)
        _recent_summaries.append((key, summary))
        return summary

    @property
    def weight_specs(self) -> tuple[WeightSpec, ...]:
        """The trainable parameters, and then the running statistics."""
        return self._summary.specs

    @cached_property
    def state_count(self) -> int:
        """The number of parameters and running statistics that are not frozen."""
        return sum(spec.size for spec in self.weight_specs)

    @property
    def weight_count(self) -> int:
        """`state_count`, and the length of any checksum of frozen weights."""
        return self.state_count + len(self._summary.frozen_checksum)

    @property
    def parameter_count(self) -> int:
        """The number of trainable parameters."""
        return self._summary.parameter_count

    def split_weights(self, values: Array) -> dict[str, Array]:
        """Return a view of `values` for each parameter, and each running statistic that it has."""
        return split_columns(values, self.weight_specs)

    def create_initial_weights(self) -> np.ndarray:
        """Return the weights that `build` gives under the study's seed, as a flat vector."""
        with devices.seed_global_generator(derive_seed(self.study.seed, "initial weights")):
            module = networks.build_network(self.study, self.layout)
            if self.study.model.kind not in networks.NETWORK_ROLE.built_in:
                self._require_trainable_plugin(module)
        weights, checksum = flatten_state(module).numpy(), self._summary.frozen_checksum
        return np.append(weights, checksum) if len(checksum) else weights

    def _require_trainable_plugin(self, module: nn.Module) -> None:
        study, kind = self.study, self.study.model.kind
        network = module.network if isinstance(module, MixedInputNetwork) else module
        width = self.layout.width - get_table_block_width(self.layout)
        require_trainable_network(network, kind, width, self.family.output_count)
        has_row_weights = study.training.class_weights or study.augment.weight != 1
        if TrainingLoss.from_study(study).returns_mean(module) and has_row_weights:
            raise RequestRejectedError(
                f"model.kind: training.class_weights and augment.weight require `compute_loss` of "
                f"{kind!r} to return each row's loss. Use reduction='none'."
            )

    def build_module(self, weights: np.ndarray) -> nn.Module:
        """Return a new module with `weights` (weight_count,), on the CPU and in evaluation mode."""
        with devices.seed_global_generator(FROZEN_WEIGHTS_SEED):
            module = networks.build_network(self.study, self.layout)
        views = self.split_weights(self._strip_checksum(weights, compute_frozen_checksum(module)))
        for name, tensor in get_state(module).items():
            tensor.detach().copy_(torch.tensor(views[name]))
        return module.eval()

    def _strip_checksum(self, weights: Array, checksum: np.ndarray) -> Array:
        """Return `weights` (..., state_count), if they were trained beside these frozen weights."""
        if not len(checksum):
            return weights
        expected = convert_to_numpy(weights[..., self.state_count :])
        if not np.allclose(expected, checksum, rtol=0, atol=CHECKSUM_TOLERANCE):
            raise RequestRejectedError(
                f"model.kind: the frozen weights of {self.study.model.kind!r} differ from those "
                "that the model is trained with. Make `build` load the same pretrained weights "
                "everywhere, and create any random frozen layer inside it."
            )
        return weights[..., : self.state_count]

    def move_to_device(self, values: Array) -> Array:
        """Return `values` on the GPU, or else in numpy. Metal lacks the float64 that sums need."""
        device = devices.select_device(self.study.model.device)
        if devices.is_accelerator(device) and device.type != "mps":
            return convert_to_tensor(values, device)
        return convert_to_numpy(values)

    @devices.report_out_of_memory()
    def compute_logits(
        self, rows: FeatureRows, batch: ModelBatch, row_mask: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the calibrated scores of the `rows` in `row_mask`. The others are not computed."""
        shape = *rows.outcome.shape[:-1], len(batch), len(rows)
        row_mask = np.broadcast_to(True if row_mask is None else row_mask, shape)
        scores = np.zeros((*shape, self.family.output_count))
        if row_mask.any():
            runtime = get_runtime(self.study, self.layout)
            device_rows = DeviceRows.upload_rows(rows, runtime.device)
            row_indices = [
                np.flatnonzero(mask) + index // len(batch) * len(rows)
                for index, mask in enumerate(row_mask.reshape(-1, len(rows)))
            ]
            weights = self._upload_weights(batch, runtime)
            scores[row_mask] = runtime.scorer.score_rows(
                device_rows.features, row_indices, weights, device_rows.upload_scaling(batch)
            )
        return batch.calibrate_scores(scores.mT)

    @devices.report_out_of_memory()
    def compute_row_gradients(
        self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> Array:
        """Return each row's loss gradient (rows, parameter_count), in evaluation mode."""
        runtime = get_runtime(self.study, self.layout)
        function, weights = (
            runtime.row_gradient_function,
            self._strip_checksum(weights, runtime.frozen_checksum),
        )
        targets = targets.reshape(len(features), self.family.output_count)
        return self.move_to_device(function.compute_rows(features, targets, weights))

    @devices.report_out_of_memory()
    def compute_row_scores(self, features: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return each row's scores (rows,) or (rows, classes), in evaluation mode."""
        runtime = get_runtime(self.study, self.layout)
        function, weights = (
            runtime.row_score_function,
            self._strip_checksum(weights, runtime.frozen_checksum),
        )
        targets = np.zeros((len(features), self.family.output_count))
        scores = convert_to_numpy(function.compute_rows(features, targets, weights)).astype(float)
        return scores[:, 0] if self.family.output_count == 1 else scores

    @devices.report_out_of_memory()
    def compute_input_gradients(self, features: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the scores' derivatives (rows, outputs, width), in evaluation mode."""
        runtime = get_runtime(self.study, self.layout)
        weights = self._strip_checksum(weights, runtime.frozen_checksum)
        return differentiate_scores(runtime.module, features, weights)

    @devices.report_out_of_memory()
    def train_locally(
        self,
        rows: FeatureRows,
        sample_weight: np.ndarray,
        batch: ModelBatch,
        descent: DescentOptions,
    ) -> LocalUpdate:
        """Train every site's copy of every model for one round, chunk by chunk."""
        runtime, training = get_runtime(self.study, self.layout), self.study.training
        data = self._prepare_round(runtime, rows, sample_weight, batch, descent)
        seeds = batch.derive_seeds(descent.seeds).ravel()
        schedule = MinibatchSchedule(
            data.sample_weights > 0, seeds, training.batch, training.epochs
        )
        hook = networks.get_hooks(self.study).get("build_optimizer")
        settings = StepSettings(
            runtime.loss,
            OptimizerHook(hook, training, self.study.model) if hook else training.optimizer,
            training.rate,
            descent.proximal,
            has_penalty=any(training.penalty),
            has_correction=descent.correction is not None,
        )
        for chunk in split_into_chunks(schedule, runtime.get_slots):
            runtime.get_trainer(chunk.slots, settings).train_chunk(chunk, data)

        def split_sites(values: torch.Tensor) -> Array:
            return self.move_to_device(values.unflatten(0, sample_weight.shape[:2]))

        mean_gradient = None
        if data.gradient_sums is not None:
            step_counts = np.maximum(schedule.step_counts[:, None], 1)
            mean_gradient = split_sites(
                data.gradient_sums.div_(_upload_matrix(step_counts, runtime.device))
            )
        changes = data.changes
        if checksum_size := len(runtime.frozen_checksum):
            changes = nn.functional.pad(changes, (0, checksum_size))
        return LocalUpdate(
            change=split_sites(changes),
            loss=convert_to_numpy(split_sites(data.losses)).astype(float),
            steps=schedule.step_counts.reshape(sample_weight.shape[:2]),
            mean_gradient=mean_gradient,
        )

    def _upload_weights(self, batch: ModelBatch, runtime: NetworkRuntime) -> torch.Tensor:
        weights = self._strip_checksum(batch.weights, runtime.frozen_checksum)
        return _upload_matrix(weights, runtime.device)

    def _prepare_round(
        self,
        runtime: NetworkRuntime,
        rows: FeatureRows,
        sample_weight: np.ndarray,
        batch: ModelBatch,
        descent: DescentOptions,
    ) -> RoundData:
        device = runtime.device
        if self._device_rows is None or self._device_rows.source is not rows:
            self._device_rows = DeviceRows.upload_rows(rows, device)
        site_count, model_count, row_count = sample_weight.shape
        fit_count = site_count * model_count
        targets = self.family.compute_targets(rows.outcome, batch.calibration).mT
        targets = np.broadcast_to(targets, (*sample_weight.shape, self.family.output_count))
        corrections = gradient_sums = None
        if descent.correction is not None:
            corrections = _upload_matrix(descent.correction, device)
            gradient_sums = _allocate_zeros((fit_count, self.parameter_count), device)
        return RoundData(
            features=self._device_rows.features,
            first_rows=np.arange(fit_count) // model_count * row_count,
            sample_weights=sample_weight.reshape(fit_count, row_count),
            targets=targets.reshape(fit_count, row_count, -1),
            scaling=self._device_rows.upload_scaling(batch),
            penalties=_upload_matrix(batch.penalty[..., None], device),
            weights=self._upload_weights(batch, runtime),
            anchors=None if descent.anchor is None else _upload_matrix(descent.anchor, device),
            corrections=corrections,
            changes=_allocate_zeros((fit_count, self.state_count), device),
            losses=_allocate_zeros((fit_count,), device),
            gradient_sums=gradient_sums,
        )


def _upload_matrix(values: Array, device: torch.device) -> torch.Tensor:
    """Return `values` as a float32 tensor, with all axes but the last merged."""
    return convert_to_tensor(values, device, torch.float32).flatten(0, -2)


def _allocate_zeros(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Return float32 zeros. On the CPU they come from numpy, which maps their pages lazily."""
    if device.type == "cpu":
        return torch.from_numpy(np.zeros(shape, np.float32))
    return torch.zeros(shape, device=device)
