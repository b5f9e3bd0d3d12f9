"""Forward functions for the layers that depend on randomness, on padding, or on the batching."""

from dataclasses import dataclass
from functools import cache, partial
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import nn

from fedasd.arrays import convert_to_tensor

RANDOM_TABLE_SIZE = 2**22
RANDOM_DRAW_STRIDE = 2_592_223  # between one forward pass's draws; about 0.618 of the table

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d


@cache
def load_random_table(device: torch.device) -> torch.Tensor:
    """Return standard normal values that are the same on every device."""
    values = np.random.default_rng(0).standard_normal(RANDOM_TABLE_SIZE, np.float32)
    return convert_to_tensor(values, device)


@dataclass
class ForwardContext:
    """The inputs of one model's forward pass that its layers need besides their argument."""

    row_mask: torch.Tensor | None = None  # (rows,): 0.0 for padding; None if there is no padding
    random_offset: torch.Tensor | None = None  # a scalar index into the random table
    draw_count: int = 0

    def draw_normal(self, shape: tuple[int, ...]) -> torch.Tensor:
        """Return the window of the random table that starts at this model's next offset.

        Unlike a generator, it gives a model the same values in any slot and on any device.
        """
        assert self.random_offset is not None
        device, start = self.random_offset.device, self.draw_count * RANDOM_DRAW_STRIDE
        self.draw_count += 1
        indices = torch.arange(start, start + int(np.prod(shape)), device=device)
        indices = (indices + self.random_offset) & (RANDOM_TABLE_SIZE - 1)
        return load_random_table(device).index_select(0, indices).view(shape)


def bind_layers(module: nn.Module) -> ForwardContext:
    """Make `module`'s dropout, batch norm and convolutions read the returned context."""
    context = ForwardContext()
    layer: Any
    for layer in module.modules():
        if type(layer).forward is nn.Dropout.forward:  # a subclass keeps a `forward` of its own
            layer.forward = partial(_apply_dropout, layer, context)
        elif isinstance(layer, BatchNorm):
            layer.forward = partial(_apply_batch_norm, layer, context)  # type: ignore[method-assign]
        elif _is_plain_convolution(layer):
            layer.forward = partial(_apply_convolution, layer, context)
    return context


def _apply_dropout(
    layer: nn.Dropout, context: ForwardContext, values: torch.Tensor
) -> torch.Tensor:
    if not layer.training or not layer.p:
        return values
    if layer.p == 1:
        return values * 0
    keep_mask = context.draw_normal(values.shape) >= NormalDist().inv_cdf(layer.p)
    return values * (keep_mask * (1 / (1 - layer.p)))


def _apply_batch_norm(
    layer: BatchNorm, context: ForwardContext, values: torch.Tensor
) -> torch.Tensor:
    """Normalise over the rows that are not padding. A single row uses the running statistics."""
    if context.row_mask is None or not (layer.training or layer.running_mean is None):
        was_training, layer.training = layer.training, layer.training and len(values) > 1
        values = type(layer).forward(layer, values)
        layer.training = was_training
        return values
    if type(layer).forward is not nn.BatchNorm1d.forward:
        raise NotImplementedError("masked batch norm cannot replace a subclass's own forward")
    if layer.running_mean is None or layer.running_var is None or layer.momentum is None:
        raise NotImplementedError("masked batch norm needs running statistics and a momentum")
    axes, trailing = [0, *range(2, values.dim())], [1] * (values.dim() - 2)
    row_count = context.row_mask.sum()
    value_count = row_count * int(np.prod(values.shape[2:]))
    weights = (context.row_mask / value_count).view(-1, 1, *trailing)
    mean = (values * weights).sum(axes)
    variance = ((values - mean.view(-1, *trailing)).square() * weights).sum(axes)
    mean = torch.where(row_count > 1, mean, layer.running_mean)
    variance = torch.where(row_count > 1, variance, layer.running_var)
    with torch.no_grad():
        momentum = layer.momentum * (row_count > 1)
        unbiased_variance = variance * value_count / (value_count - 1).clamp(min=1)
        layer.running_mean += momentum * (mean - layer.running_mean)
        layer.running_var += momentum * (unbiased_variance - layer.running_var)
    values = (values - mean.view(-1, *trailing)) * (variance + layer.eps).rsqrt().view(
        -1, *trailing
    )
    if layer.weight is not None:
        values = values * layer.weight.view(-1, *trailing)
    return values if layer.bias is None else values + layer.bias.view(-1, *trailing)


def _is_plain_convolution(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and not isinstance(layer.padding, str)
    )


def _apply_convolution(
    layer: nn.Conv2d, context: ForwardContext, images: torch.Tensor
) -> torch.Tensor:
    """Convolve as a matrix product of patches, which `vmap` turns into one batched product."""
    if context.row_mask is None:
        return nn.Conv2d.forward(layer, images)
    row_padding, column_padding = map(int, layer.padding)
    padding = (0, 0, column_padding, column_padding, row_padding, row_padding)
    patches = nn.functional.pad(images.permute(0, 2, 3, 1), padding)
    for axis in (0, 1):
        patches = patches.unfold(axis + 1, layer.kernel_size[axis], layer.stride[axis])
    patches = patches.permute(0, 1, 2, 4, 5, 3).flatten(3)  # (rows, height, width, patch)
    kernels = layer.weight.permute(0, 2, 3, 1).flatten(1)
    outputs = torch.einsum("nhwp,op->nhwo", patches, kernels)
    outputs = outputs if layer.bias is None else outputs + layer.bias
    return outputs.permute(0, 3, 1, 2).contiguous()  # `vmap` has no channels-last format
