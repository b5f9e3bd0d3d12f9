"""Per-row scores and gradients of a network, each bitwise independent of the other rows.

Kernels round differently for batches of different sizes, and crafted weights can amplify a last bit
into a whole gradient. Adding one row would then change many. So every group of rows has one size.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch

from fedasd.arrays import convert_to_tensor
from fedasd.models import devices
from fedasd.models.batched.graphs import StepRunner
from fedasd.models.batched.objective import TrainingLoss, compute_scores
from fedasd.models.batched.slots import BoundModule, ModelFunction, count_weights

MAX_GROUP_SIZE = 64
MAX_GROUP_VALUES = 2**22  # weights times rows
ACCELERATOR_GROUP_FACTOR = 4


def _join_gradients(gradients: Iterable[torch.Tensor], row_count: int) -> torch.Tensor:
    return torch.cat([gradient.reshape(row_count, -1) for gradient in gradients], 1)


class PerRowFunction:
    """Computes each row's gradient of `loss`, or its scores if `loss` is None."""

    def __init__(
        self, module: BoundModule, width: int, output_count: int, loss: TrainingLoss | None = None
    ) -> None:
        self._module, self._loss = module, loss
        self._trainable_parameters = {
            name: values for name, values in module.named_parameters() if values.requires_grad
        }
        self._parameters = {n: values.detach() for n, values in self._trainable_parameters.items()}
        # Frozen parameters count too, since the size of the activations grows with them.
        parameter_count = sum(values.numel() for values in module.parameters())
        factor = ACCELERATOR_GROUP_FACTOR if devices.is_accelerator(module.device) else 1
        capacity = min(
            MAX_GROUP_SIZE * factor, max(1, MAX_GROUP_VALUES * factor // (parameter_count + width))
        )
        self._group_size = 2 ** (capacity.bit_length() - 1)
        module.set_training(False)
        if self._group_size > 1 and not self._is_position_invariant(width, output_count):
            self._group_size = 1
        self._runner = StepRunner(module.device, is_padded=self._group_size > 1)

    def compute_rows(
        self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> torch.Tensor:
        """Return (rows, values) for scaled `features` (rows, width) and their `targets`."""
        device, group_count = self._module.device, max(1, -(-len(features) // self._group_size))
        self._module.set_training(False)
        self._module.load_weights(convert_to_tensor(weights, device, torch.float32))
        groups = []
        for values in (features, targets):
            padded = np.zeros((group_count * self._group_size, values.shape[1]), np.float32)
            padded[: len(values)] = values
            groups.append(convert_to_tensor(padded, device).split(self._group_size))
        function = self._compute_group if self._group_size > 1 else self._compute_row
        # Each group is cloned, since some kernels round by the alignment of an address.
        results = [
            self._runner.run_step(function, group_features.clone(), group_targets.clone()).clone()
            for group_features, group_targets in zip(*groups, strict=True)
        ]
        return torch.cat(results)[: len(features)]

    def _compute_row(self, features: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Compute a group of one row without `vmap`, which is slower and runs fewer plug-ins."""
        if self._loss is None:
            return self._module(compute_scores, None, None, features).detach()
        loss = self._module(self._loss.compute_row_losses, None, None, features, targets).sum()
        parameters = list(self._trainable_parameters.values())
        return _join_gradients(torch.autograd.grad(loss, parameters, materialize_grads=True), 1)

    def _compute_group(self, features: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        def call_row(function: ModelFunction, parameters: dict, *row: torch.Tensor) -> torch.Tensor:
            arguments = function, None, None, *(values[None] for values in row)
            return torch.func.functional_call(self._module, parameters, arguments)[0]

        if self._loss is None:
            return torch.func.vmap(partial(call_row, compute_scores, self._parameters))(features)
        compute_gradient = torch.func.grad(partial(call_row, self._loss.compute_row_losses))
        compute_gradients = torch.func.vmap(compute_gradient, (None, 0, 0))
        gradients = compute_gradients(self._parameters, features, targets)
        return _join_gradients(gradients.values(), len(features))

    def _is_position_invariant(self, width: int, output_count: int) -> bool:
        """Check on random inputs that `vmap` runs, and that no result depends on its row index."""
        rng, device = np.random.default_rng(0), self._module.device
        weights = torch.ones(count_weights(self._module), device=device)
        random_parameters = [
            rng.normal(0, values.numel() ** -0.25, values.numel())
            for values in self._parameters.values()
        ]
        parameters = convert_to_tensor(np.concatenate(random_parameters), device, torch.float32)
        weights[: len(parameters)] = parameters  # running statistics stay at 1
        self._module.load_weights(weights)
        features, targets = (
            convert_to_tensor(rng.standard_normal((self._group_size, size), np.float32), device)
            for size in (width, output_count)
        )
        if self._loss and self._loss.hook:  # which may be undefined for other targets
            targets = self._loss.create_trial_targets(self._group_size, device)
        try:
            expected = self._compute_group(features, targets)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # vmap cannot run the network
            return False
        return all(
            self._compute_group(features.roll(shift, 0), targets.roll(shift, 0)).equal(
                expected.roll(shift, 0)
            )
            for shift in (1, self._group_size // 2 + 1)
        )
