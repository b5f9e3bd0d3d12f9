"""Adapters that extend a single-output network to several classes or to extra table columns."""

import torch
from torch import nn

from fedasd.errors import RequestRejectedError


def replace_output_layer(module: nn.Module, output_count: int) -> nn.Module:
    """Return `module` with `output_count` outputs in its last single-output `Linear` layer."""
    container = nn.Sequential(module)  # `module` itself may be the layer to replace
    candidates = [
        (name, layer.in_features)
        for name, layer in container.named_modules()
        if isinstance(layer, nn.Linear) and layer.out_features == 1
    ]
    if not candidates:
        raise RequestRejectedError(
            f"model.kind: to predict {output_count} classes, the network must end in "
            "nn.Linear(..., 1)."
        )
    name, input_width = candidates[-1]
    container.set_submodule(name, nn.Linear(input_width, output_count))
    return container[0]


class MixedInputNetwork(nn.Module):
    """The sum of a linear model on the first `table_width` columns and `network` on the others."""

    def __init__(self, network: nn.Module, table_width: int, output_count: int) -> None:
        super().__init__()
        self.network, self.table = network, nn.Linear(table_width, output_count, bias=False)
        nn.init.zeros_(self.table.weight)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        table_width = self.table.in_features
        table_scores = self.table(features[:, :table_width])
        network_scores = self.network(features[:, table_width:].contiguous())
        return table_scores + network_scores.reshape(table_scores.shape)
