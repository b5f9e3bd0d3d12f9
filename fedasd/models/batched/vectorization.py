"""Choosing how many models of a network share a step."""

import warnings
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn

from fedasd.arrays import convert_to_tensor
from fedasd.models import devices
from fedasd.models.batched.objective import TrainingLoss, compute_scores
from fedasd.models.batched.slots import (
    BoundModule,
    ModelFunction,
    ModelSlots,
    choose_slot_count,
    count_weights,
)
from fedasd.models.frozen_layers import list_frozen_layers

FROZEN_OUTPUT_COPIES = 5  # a convolution's patches take several times the bytes of its output


def build_slots(
    module: BoundModule, loss: TrainingLoss, row_capacity: int, width: int
) -> ModelSlots | None:
    """Return several slots where that is faster and gives the same results, or else None.

    The choice depends on the network, its loss, `row_capacity` and the device alone.
    """
    if not devices.is_accelerator(module.device) or loss.returns_mean(module.module):
        return None
    rng, weight_count = np.random.default_rng(0), count_weights(module)
    if choose_slot_count(weight_count, 0) == 1:
        return None
    features = convert_to_tensor(
        rng.standard_normal((row_capacity, width), np.float32), module.device
    )
    random_offset = torch.zeros((), dtype=torch.int64, device=module.device)
    targets = loss.create_trial_targets(row_capacity, module.device)
    saved_bytes, frozen_output_bytes = {}, [0]

    def compute_outputs(network: nn.Module, *inputs: torch.Tensor) -> torch.Tensor:
        scores = compute_scores(network, inputs[0])
        return torch.cat([scores, loss.compute_from_scores(network, scores, inputs[1])[:, None]], 1)

    def record_frozen_output(layer: nn.Module, inputs: tuple, output: object) -> None:
        frozen_output_bytes.append(getattr(output, "nbytes", 0))

    def record_size(tensor: torch.Tensor) -> torch.Tensor:
        saved_bytes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    module.set_training(True)
    with ExitStack() as stack:
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(record_size, lambda x: x))
        # Frozen layers save nothing for the backward pass, but their outputs take memory too.
        for layer in (part for frozen in list_frozen_layers(module) for part in frozen.modules()):
            stack.enter_context(layer.register_forward_hook(record_frozen_output))
        unpadded_inputs = features[:-3].clone(), targets[:-3]
        expected = module(compute_outputs, None, random_offset, *unpadded_inputs).detach()
    activation_bytes = sum(saved_bytes.values()) + FROZEN_OUTPUT_COPIES * max(frozen_output_bytes)
    slot_count = choose_slot_count(weight_count, activation_bytes)
    if slot_count > 1:
        slots = ModelSlots(module, slot_count, is_padded=True)
        row_mask = (torch.arange(row_capacity, device=module.device) < len(expected)).float()
        inputs = row_mask, random_offset, features, targets
        if _check_against_plain_module(slots, compute_outputs, inputs, expected):
            return slots
    return None


def _check_against_plain_module(
    slots: ModelSlots,
    function: ModelFunction,
    inputs: tuple[torch.Tensor, ...],
    expected: torch.Tensor,
) -> bool:
    """Check that `vmap` runs `function`, that padding has no effect, and that no slot differs.

    `expected` holds the plain module's scores and losses for the rows that are not padding.
    """
    stacked_inputs = (torch.stack([values] * slots.count) for values in inputs)
    parameters = list(slots.parameters.values())
    try:
        with warnings.catch_warnings():
            # Without a batching rule, vmap loops over the slots, and warns at every step.
            warnings.filterwarnings("error", "There is a performance drop")
            outputs = slots.call_models(function, *stacked_inputs)[:, : len(expected)]
            gradients = torch.autograd.grad(outputs.sin().sum(), parameters, materialize_grads=True)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, UserWarning):
        return False
    is_close = ((outputs[0] - expected).abs() <= 1e-4 * expected.abs().amax(0)).all()
    return bool(is_close) and all((values == values[0]).all() for values in (outputs, *gradients))
