"""The multilayer perceptron of Khan and Shang's ablation study."""

from itertools import pairwise

from torch import nn

from fedasd.cohort import Layout
from fedasd.models.networks import scale_widths
from fedasd.study import Model

PUBLISHED_WIDTHS = (4000, 3000, 2000, 1000, 500, 50)


def build(model: Model, layout: Layout) -> nn.Module:
    """Return layers with batch norm and dropout, of `model.scale` times `PUBLISHED_WIDTHS`."""
    widths = [layout.width, *scale_widths(PUBLISHED_WIDTHS, model.scale or 0.02)]
    dropout = 0.1 if model.dropout is None else model.dropout
    layers: list[nn.Module] = []
    for input_width, output_width in pairwise(widths):
        linear = nn.Linear(input_width, output_width)
        layers += [linear, nn.BatchNorm1d(output_width), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 1))
