"""The division of a network's tensors into frozen ones and the state that is trained and sent.

Each process gets the frozen tensors from the plug-in's `build`. A weight vector ends in their
checksum, so that no site, worker or later prediction can use other values without an error.
"""

import numpy as np
import torch
from torch import nn

FROZEN_WEIGHTS_SEED = 0  # not the study's, which a validation of its saved model does not have
CHECKSUM_TOLERANCE = 1e-4  # a seeded initialisation rounds differently on different processors


def list_frozen_layers(module: nn.Module) -> list[nn.Module]:
    """Return the outermost submodules that have parameters, none of which requires a gradient."""
    requires_grad = {parameter.requires_grad for parameter in module.parameters()}
    if True not in requires_grad:
        return [module] if requires_grad else []
    if False not in requires_grad:
        return []
    return [layer for child in module.children() for layer in list_frozen_layers(child)]


def _list_frozen_tensors(module: nn.Module) -> list[torch.Tensor]:
    parameters = [parameter for parameter in module.parameters() if not parameter.requires_grad]
    buffers = [buffer for layer in list_frozen_layers(module) for buffer in layer.buffers()]
    return [tensor for tensor in (*parameters, *buffers) if tensor.is_floating_point()]


def get_state(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and then the running statistics, without the frozen ones."""
    frozen_ids = set(map(id, _list_frozen_tensors(module)))
    return {
        name: tensor
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
        if tensor.is_floating_point() and id(tensor) not in frozen_ids
    }


def compute_frozen_checksum(module: nn.Module) -> np.ndarray:
    """Return the frozen values' log norm and a projection of their direction, or an empty array."""
    if not (tensors := _list_frozen_tensors(module)):
        return np.zeros(0, np.float32)
    # Each tensor is normalised, so that large running variances hide no other layer's difference.
    checksum, rng = np.zeros(2), np.random.default_rng(0)
    for tensor in tensors:
        values = np.nan_to_num(tensor.detach().cpu().double().numpy().ravel(), posinf=0, neginf=0)
        norm = np.linalg.norm(values)
        checksum += np.log1p(norm), values @ rng.uniform(-1, 1, len(values)) / (norm or 1)
    return (checksum / np.sqrt(len(tensors))).astype(np.float32)
