"""A network of three strided convolutions, for greyscale face images."""

import torch
from torch import nn

from fedasd.cohort import Layout
from fedasd.models.networks import require_form
from fedasd.study import Model

CHANNEL_COUNTS = (16, 32, 32)
NORM_GROUP_COUNT = 4


class Cnn(nn.Module):
    """Maps (rows, pixels) to (rows, 1). It has no running statistics for small clients to skew."""

    def __init__(self, side: int, scale: float, dropout: float) -> None:
        super().__init__()
        self.side, input_channels, layers = side, 1, []
        for default_channels in CHANNEL_COUNTS:
            channels = NORM_GROUP_COUNT * max(1, round(default_channels * scale / NORM_GROUP_COUNT))
            layers += [nn.Conv2d(input_channels, channels, 3, stride=2, padding=1), nn.ReLU(True)]
            input_channels, side = channels, (side + 1) // 2
        # Normalising the earlier, larger feature maps would double the time of a step.
        layers.insert(-1, nn.GroupNorm(NORM_GROUP_COUNT, channels))
        self.layers = nn.Sequential(
            *layers, nn.Flatten(), nn.Dropout(dropout), nn.Linear(channels * side**2, 1)
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        # Standardising each image separately removes differences in exposure and contrast.
        pixels = nn.functional.layer_norm(pixels, pixels.shape[1:])
        return self.layers(pixels.view(-1, self.side, self.side, 1).permute(0, 3, 1, 2))


def build(model: Model, layout: Layout) -> nn.Module:
    """Return the network, with `model.scale` times `CHANNEL_COUNTS`."""
    require_form(model, layout, "image")
    return Cnn(layout.side, model.scale or 1.0, model.dropout or 0.0)
