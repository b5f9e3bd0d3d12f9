"""Khan and Shang's ASD-GANNet classifier. `model.scale = 1` gives its published widths.

Its attention treats the whole input as one token. A softmax over one key is always 1, so queries
and keys have no effect for any number of heads. Only the value and output projections are built.
"""

from itertools import pairwise

import torch
from torch import nn

from fedasd.cohort import Layout
from fedasd.models.networks import scale_widths
from fedasd.study import Model

PUBLISHED_WIDTHS = (3000, 2000, 1000)


class ResidualBlock(nn.Module):
    """A dense layer and a skip connection, which is a projection since the widths differ."""

    def __init__(self, input_width: int, output_width: int, dropout: float) -> None:
        super().__init__()
        self.layer = nn.Sequential(
            nn.Linear(input_width, output_width), nn.ReLU(), nn.Dropout(dropout)
        )
        self.skip = nn.Linear(input_width, output_width, bias=False)
        self.norm = nn.LayerNorm(output_width)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self.norm(self.layer(values) + self.skip(values))


class Gannet(nn.Module):
    """Maps (rows, width) to (rows, 1)."""

    def __init__(self, width: int, scale: float, dropout: float) -> None:
        super().__init__()
        value_width, *hidden_widths = scale_widths((width, *PUBLISHED_WIDTHS), scale)
        self.attention = nn.Sequential(nn.Linear(width, value_width), nn.Linear(value_width, width))
        self.norm = nn.LayerNorm(width)
        blocks = [
            ResidualBlock(input_width, output_width, dropout)
            for input_width, output_width in pairwise([width, *hidden_widths])
        ]
        self.layers = nn.Sequential(*blocks, nn.Linear(hidden_widths[-1], 1))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.layers(self.norm(features + self.attention(features)))


def build(model: Model, layout: Layout) -> nn.Module:
    """Return the classifier, with `model.scale` times `PUBLISHED_WIDTHS`."""
    return Gannet(layout.width, model.scale or 0.005, model.dropout or 0.0)
