"""The names and shapes of the tensors in a model's flat weight vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from fedasd.arrays import Array


@dataclass(frozen=True)
class WeightSpec:
    """One parameter or running statistic."""

    name: str  # as in PyTorch's `state_dict`
    shape: tuple[int, ...]
    is_batch_norm: bool = False  # whether it belongs to a batch normalisation layer

    @property
    def size(self) -> int:
        """The number of values."""
        return prod(self.shape)


def split_columns(values: Array, specs: Sequence[WeightSpec]) -> dict[str, Array]:
    """Return a view (..., *shape) for each of the consecutive `specs` that `values` covers."""
    views, start = {}, 0
    for spec in specs:
        if start + spec.size <= values.shape[-1]:
            columns = values[..., start : start + spec.size]
            views[spec.name] = columns.reshape((*values.shape[:-1], *spec.shape))
        start += spec.size
    return views
