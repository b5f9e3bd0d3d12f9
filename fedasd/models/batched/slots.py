"""A fixed number of models of one architecture, held on the device and called together."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedasd.models import devices
from fedasd.models.batched.layers import bind_layers
from fedasd.models.frozen_layers import get_state, list_frozen_layers

MAX_SLOT_COUNT = 32
CHUNK_BYTES = 2**30  # the device memory that one chunk's models may use
STATE_COPIES = 6  # weights, gradient, two moments, and a strategy's anchor and correction

# Called with the module and one model's inputs.
ModelFunction = Callable[..., torch.Tensor]


def count_weights(module: nn.Module) -> int:
    """Return the number of values in `get_state(module)`."""
    return sum(tensor.numel() for tensor in get_state(module).values())


def flatten_state(module: nn.Module) -> torch.Tensor:
    """Return a copy of `get_state(module)` as one vector."""
    return torch.cat([tensor.detach().reshape(-1) for tensor in get_state(module).values()])


def copy_columns(matrix: torch.Tensor, targets: Sequence[torch.Tensor]) -> None:
    """Copy consecutive blocks of `matrix`'s columns into `targets`, each shaped (slots, size)."""
    sizes = [target.shape[1] for target in targets]
    torch._foreach_copy_(list(targets), matrix[:, : sum(sizes)].split(sizes, 1))


def choose_slot_count(weight_count: int, activation_bytes: int) -> int:
    """Return the largest power of two of models that fit in `CHUNK_BYTES`, or 1."""
    model_bytes = 4 * STATE_COPIES * weight_count + 2 * activation_bytes
    return 2 ** (min(max(CHUNK_BYTES // model_bytes, 1), MAX_SLOT_COUNT).bit_length() - 1)


class BoundModule(nn.Module):
    """A module on its device, whose layers read a `ForwardContext`."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.module, self.device = module.to(device), device
        self.context = bind_layers(module)
        self._frozen_layers = tuple(list_frozen_layers(module))
        self.train()
        for tensor in get_state(module).values():
            tensor.data = tensor.data.contiguous()

    def train(self, mode: bool = True) -> "BoundModule":
        """Set the mode of every layer but the frozen ones, which always evaluate."""
        super().train(mode)
        for layer in self._frozen_layers:
            layer.eval()
        return self

    def forward(
        self,
        function: ModelFunction,
        row_mask: torch.Tensor | None,
        random_offset: torch.Tensor | None,
        *inputs: torch.Tensor,
    ) -> torch.Tensor:
        """Return `function(module, *inputs)` under the context of one model's step."""
        self.context.row_mask, self.context.random_offset = row_mask, random_offset
        self.context.draw_count = 0
        # The backward pass of CUDA's fused attention is deterministic only in PyTorch's strict
        # mode, which would reject every plug-in that has a layer without a deterministic kernel.
        is_unfused = devices.is_accelerator(self.device)
        with sdpa_kernel(SDPBackend.MATH) if is_unfused else nullcontext():
            return function(self.module, *inputs)

    def set_training(self, is_training: bool) -> None:
        """Switch between training and evaluation, skipping the layers if nothing changes."""
        if self.training != is_training:
            self.train(is_training)

    def load_weights(self, weights: torch.Tensor) -> None:
        """Copy one model's flat `weights` into the module's own tensors."""
        targets = [tensor.detach().view(1, -1) for tensor in get_state(self).values()]
        copy_columns(weights[None], targets)


class ModelSlots:
    """`count` models. One uses the module's own tensors; several are stacked and run by `vmap`.

    All share the module's frozen tensors. With `is_padded`, every minibatch has the same number of
    rows, and a mask.
    """

    def __init__(self, module: BoundModule, count: int = 1, is_padded: bool = False) -> None:
        assert is_padded or count == 1, "models that share a step need equally many rows"
        self.module, self.count, self.is_padded = module, count, is_padded
        self.device, self._state = module.device, get_state(module)
        if count > 1:
            self._state = {
                name: torch.stack([tensor.detach()] * count).requires_grad_(tensor.requires_grad)
                for name, tensor in self._state.items()
            }
        self.parameters = {
            name: tensor for name, tensor in self._state.items() if tensor.requires_grad
        }
        self._matrices = [tensor.detach().view(count, -1) for tensor in self._state.values()]

    def load_weights(self, weights: torch.Tensor) -> None:
        """Copy `weights` (count, size) into the slots."""
        copy_columns(weights, self._matrices)

    def read_weights(self, slots: slice, out: torch.Tensor) -> None:
        """Copy the flat weights of `slots` into `out`."""
        matrices = self._matrices
        if len(out) < self.count:
            matrices = [matrix[slots] for matrix in matrices]
        torch.cat(matrices, 1, out=out)

    def call_models(
        self,
        function: ModelFunction,
        row_mask: torch.Tensor,
        random_offsets: torch.Tensor,
        *inputs: torch.Tensor,
    ) -> torch.Tensor:
        """Return `function(module, *inputs)` for each slot. All tensors have the slots first."""
        if self.count == 1:
            mask = row_mask[0] if self.is_padded else None
            model_inputs = (values[0] for values in inputs)
            return self.module(function, mask, random_offsets[0], *model_inputs)[None]

        def call_model(state: dict[str, torch.Tensor], *arguments: Any) -> torch.Tensor:
            return torch.func.functional_call(self.module, state, (function, *arguments))

        return torch.func.vmap(call_model)(self._state, row_mask, random_offsets, *inputs)
