"""Self-attention among brain regions. A region's token is its row of the connectivity matrix.

The score is a linear function of the tokens plus one of their attended values. Attention is the
only path by which two regions interact.
"""

import torch
from torch import nn

from fedasd.cohort import Layout
from fedasd.models.networks import require_form
from fedasd.study import Model

HEAD_COUNT, HEAD_WIDTH = 2, 8
QUERY_GAIN = 3.0  # gives scores of order 1 despite weight decay, so that attention is not uniform
READOUT_GAIN = 450.0


def compute_readout_gain(region_count: int) -> float:
    """Return the factor on the attended values.

    It decreases with the number of connections, since more connections allow more overfitting.
    Weight decay then suppresses the attention unless the data contains an interaction.
    """
    return READOUT_GAIN / region_count**2


class RegionAttention(nn.Module):
    """Maps (rows, connections) to (rows, 1)."""

    cells: torch.Tensor
    normalization: torch.Tensor

    def __init__(self, region_count: int, width: int, dropout: float) -> None:
        super().__init__()
        # The feature index of each cell of the matrix. The diagonal is a padding zero.
        first, second = torch.triu_indices(region_count, region_count, 1, device="cpu")
        cells = torch.full((region_count, region_count), len(first), device="cpu")
        cells[first, second] = cells[second, first] = torch.arange(len(first), device="cpu")
        self.register_buffer("cells", cells.view(-1))
        embedding = torch.randn(region_count, region_count, width) * 0.1 / region_count**0.5
        self.embedding = nn.Parameter(embedding)  # one linear map for each region
        # Without these, attention cannot select a region, and the score has no product of two.
        self.positions = nn.Parameter(torch.randn(region_count, width))
        self.projection, self.dropout = nn.Linear(width, 3 * width), nn.Dropout(dropout)
        self.readout = nn.Linear(2 * region_count * width, 1)
        nn.init.zeros_(self.readout.weight[:, region_count * width :])
        # 1 normalises the tokens before the attention. A model migrated from format 2 has 0.
        self.register_buffer("normalization", torch.ones(1))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        row_count, region_count = features.shape[0], len(self.positions)
        matrices = nn.functional.pad(features.T, (0, 0, 0, 1)).index_select(0, self.cells)
        region_tokens = matrices.view(region_count, region_count, row_count).mT @ self.embedding
        tokens = region_tokens.transpose(0, 1).contiguous()  # (rows, regions, width)
        normalized = tokens.lerp(
            nn.functional.layer_norm(tokens, tokens.shape[2:]), self.normalization
        )
        projected = self.projection(normalized + self.positions)
        heads = projected.view(row_count, region_count, 3, HEAD_COUNT, -1).permute(2, 0, 3, 1, 4)
        attended = self.attend_regions(*heads).transpose(1, 2).flatten(1)
        attended = attended * compute_readout_gain(region_count)
        return self.readout(self.dropout(torch.cat([tokens.flatten(1), attended], 1)))

    def attend_regions(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        """Return the attended values. All are shaped (rows, heads, regions, head width)."""
        scale = QUERY_GAIN / queries.shape[-1] ** 0.5
        # The fused kernel has no rule for `vmap`, which a GPU and per-row gradients use.
        if queries.is_cpu and (self.training or not torch.is_grad_enabled()):
            return nn.functional.scaled_dot_product_attention(queries, keys, values, scale=scale)
        return ((queries * scale) @ keys.mT).softmax(-1) @ values


def get_token_width(model: Model) -> int:
    """Return `model.scale` times the default token width, as a multiple of the head count."""
    return HEAD_COUNT * max(1, round(HEAD_WIDTH * (model.scale or 1.0)))


def build(model: Model, layout: Layout) -> nn.Module:
    """Return the network for the regions of `layout`."""
    require_form(model, layout, "connectivity")
    dropout = 0.3 if model.dropout is None else model.dropout
    return RegionAttention(layout.side, get_token_width(model), dropout)
