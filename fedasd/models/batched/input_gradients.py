"""The derivatives of a network's scores by its inputs."""

import numpy as np
import torch

from fedasd.arrays import convert_to_numpy, convert_to_tensor
from fedasd.models.batched.objective import compute_scores
from fedasd.models.batched.slots import BoundModule

BLOCK_ROW_COUNT = 32  # bounds the memory of the activations


def differentiate_scores(
    module: BoundModule, features: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the derivatives (rows, outputs, width) for scaled `features` (rows, width)."""
    module.set_training(False)
    module.load_weights(convert_to_tensor(weights, module.device, torch.float32))
    blocks = convert_to_tensor(features, module.device, torch.float32).split(BLOCK_ROW_COUNT)
    return convert_to_numpy(torch.cat([_differentiate_block(module, block) for block in blocks]))


@torch.enable_grad()
def _differentiate_block(module: BoundModule, features: torch.Tensor) -> torch.Tensor:
    """Return zeros if the network has no derivative, as when a plug-in detaches its inputs."""
    inputs = features.detach().requires_grad_()
    try:
        # In evaluation mode no row depends on another, so one backward pass serves all rows.
        totals = module(compute_scores, None, None, inputs.clone()).sum(0)
        gradients = [torch.autograd.grad(total, inputs, retain_graph=True)[0] for total in totals]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return torch.zeros_like(features)[:, None]
    return torch.stack(gradients, 1).nan_to_num(0, 0, 0)
