"""The autoencoder, the generator and the discriminator."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn

from fedasd.models import devices
from fedasd.models.networks import scale_widths
from fedasd.study import Augment

AUTOENCODER_WIDTHS = (4000, 3000, 2000, 1000, 500, 1000, 2000, 3000, 4000)
GENERATOR_WIDTHS = (2000, 3000, 4000, 5000)
DISCRIMINATOR_WIDTHS = (4000, 2000, 1000, 500)
NOISE_WIDTH = 500  # also the width of the class embedding


class SpectralLinear(nn.Linear):
    """A linear layer divided by its largest singular value, with one power iteration a step.

    PyTorch's version does not run under `vmap`, and writes a scaled copy of the weights.
    """

    left_vector: torch.Tensor

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__(input_width, output_width)
        self.register_buffer(
            "left_vector", nn.functional.normalize(torch.randn(output_width), dim=0)
        )

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        right_vector = nn.functional.normalize(self.left_vector[None] @ self.weight.detach())
        # As one more row, the vector shares the pass over the weights, forward and backward.
        outputs, image = nn.functional.linear(torch.cat([values, right_vector]), self.weight).split(
            [len(values), 1]
        )
        singular_value = image.norm()
        if self.training:
            self.left_vector.copy_((image[0] / singular_value).detach())
        return outputs / singular_value + self.bias


class ConditionalNetwork(nn.Module):
    """A network whose input is followed by an embedding of the class."""

    def __init__(self, embedding_width: int, layers: nn.Module) -> None:
        super().__init__()
        self.embedding, self.layers = nn.Parameter(torch.randn(2, embedding_width)), layers

    def forward(self, values: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        embedded = torch.where(labels[:, None] > 0, self.embedding[1], self.embedding[0])
        return self.layers(torch.cat([values, embedded], dim=1))


class Gan(nn.Module):
    """The three networks, for rows of `width` values."""

    def __init__(self, width: int, scale: float) -> None:
        super().__init__()
        (self.noise_width,) = scale_widths((NOISE_WIDTH,), scale)
        self.autoencoder = _build_layers(
            [width, *scale_widths(AUTOENCODER_WIDTHS, scale), width],
            nn.Linear,
            lambda size: [nn.BatchNorm1d(size), nn.ReLU()],
        )
        generator = _build_layers(
            [2 * self.noise_width, *scale_widths(GENERATOR_WIDTHS, scale), width],
            SpectralLinear,
            lambda size: [nn.BatchNorm1d(size), nn.LeakyReLU(0.1)],
        )
        discriminator = _build_layers(
            [width + self.noise_width, *scale_widths(DISCRIMINATOR_WIDTHS, scale), 1],
            SpectralLinear,
            lambda size: [nn.LeakyReLU(0.1)],
        )
        self.generator = ConditionalNetwork(self.noise_width, generator)
        self.discriminator = ConditionalNetwork(self.noise_width, discriminator)


def get_code_width(settings: Augment, width: int) -> int:
    """Return the width of the rows that the networks see, for features of `width`."""
    return min(width, settings.components or width)


def count_parameters(settings: Augment, width: int) -> int:
    """Return the number of parameters of all three networks, for features of `width`."""
    with devices.seed_global_generator(0), torch.device("meta"):
        gan = Gan(get_code_width(settings, width), settings.scale)
    return sum(tensor.numel() for tensor in gan.parameters())


def _build_layers(
    sizes: list[int],
    build_linear: Callable[[int, int], nn.Module],
    build_activation: Callable[[int], list[nn.Module]],
) -> nn.Module:
    """Return an MLP whose output has no activation, since features are signed and unbounded."""
    hidden_layers = [
        layer
        for input_width, output_width in pairwise(sizes[:-1])
        for layer in (build_linear(input_width, output_width), *build_activation(output_width))
    ]
    return nn.Sequential(*hidden_layers, nn.Linear(sizes[-2], sizes[-1]))
