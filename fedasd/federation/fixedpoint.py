"""Fixed-point encoding of replies as 64-bit integers, whose sum is associative and maskable."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil, log2, prod

import numpy as np

from fedasd.arrays import (
    Array,
    concatenate_float64,
    convert_like,
    convert_to_numpy,
    get_namespace,
    is_tensor,
)
from fedasd.errors import RequestRejectedError
from fedasd.storage import Arrays

CHUNK_SIZE = 2**19  # integers per chunk: 4 MiB, within the gateway's limit on a request body
UNBOUNDED_SCALES = (2.0**-32, 2.0**16, 2.0**64)  # three limbs, for a value without a bound

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class FixedPoint:
    """An encoding of each float as one int64 limb per scale."""

    scales: tuple[float, ...]
    limit: float  # the largest magnitude at one site for which the sum cannot overflow

    @classmethod
    def from_bound(cls, bound: float | None, site_count: int) -> "FixedPoint":
        """Return the most precise encoding for a sum of `site_count` values within ±`bound`."""
        value_bits = 62 - ceil(log2(site_count))
        if bound is None:
            return cls(UNBOUNDED_SCALES, 2.0**value_bits / UNBOUNDED_SCALES[0])
        return cls((2.0 ** (value_bits - ceil(log2(bound))),), bound)

    def encode_arrays(self, arrays: Arrays) -> Iterator[np.ndarray]:
        """Encode `arrays`, each shaped (sites, ...), and yield their sum over sites in chunks.

        Tensors are encoded and summed on their device, with the same result as in numpy.
        """
        for values in _iterate_float_chunks(arrays, CHUNK_SIZE // len(self.scales)):
            if not (values.min() >= -self.limit and values.max() <= self.limit):
                raise RequestRejectedError(
                    f"a value in the reply is NaN or too large to encode (limit {self.limit:.3g}). "
                    "If training diverged, lower training.rate; otherwise set data.scaling."
                )
            xp, shape = get_namespace(values), (len(values), len(self.scales), values.shape[1])
            limbs = xp.empty(shape, dtype=xp.int64, device=values.device)
            for index, scale in enumerate(self.scales[:-1]):
                limbs[:, index] = rounded = (values * scale).round()
                values -= rounded / scale
            values *= self.scales[-1]
            limbs[:, -1] = xp.round(values, out=values)
            yield convert_to_numpy(limbs if len(limbs) == 1 else limbs.sum(axis=0)).ravel()

    def decode_chunks(self, chunks: Iterable[np.ndarray], shapes: Shapes) -> Arrays:
        """Decode summed `chunks` into float64 arrays with the given `shapes`."""
        flat, start = np.empty(sum(map(prod, shapes.values()))), 0
        for chunk in chunks:
            limbs = chunk.reshape(len(self.scales), -1)
            end = start + limbs.shape[1]
            np.divide(limbs[0], self.scales[0], out=flat[start:end])
            for limb, scale in zip(limbs[1:], self.scales[1:], strict=True):
                flat[start:end] += limb / scale
            start = end
        arrays, start = {}, 0
        for name, shape in shapes.items():
            arrays[name] = flat[start : start + prod(shape)].reshape(shape)
            start += prod(shape)
        return arrays


def split_into_chunks(integers: np.ndarray) -> list[np.ndarray]:
    """Split already encoded `integers` into chunks of at most `CHUNK_SIZE`."""
    return [integers[start : start + CHUNK_SIZE] for start in range(0, len(integers), CHUNK_SIZE)]


def accumulate_chunks(total: list[np.ndarray], chunks: Iterable[np.ndarray]) -> None:
    """Add one reply's `chunks` to `total` in place. `total` is empty before the first reply."""
    for index, chunk in enumerate(chunks):
        if index == len(total):
            total.append(chunk)
        else:  # the addition wraps modulo 2**64, which cancels the masks
            is_writeable = total[index].flags.writeable
            total[index] = np.add(total[index], chunk, out=total[index] if is_writeable else None)


def _iterate_float_chunks(arrays: Arrays, size: int) -> Iterator[Array]:
    """Yield each site's flattened values as new float64 arrays (sites, at most `size`)."""
    reference = next(filter(is_tensor, arrays.values()), None)
    pending: list[Array] = []
    remaining = size
    for array in arrays.values():
        values = array if reference is None else convert_like(array, reference)
        values = values.reshape(len(array), prod(array.shape[1:]))
        while values.shape[1] >= remaining:
            yield concatenate_float64([*pending, values[:, :remaining]])
            values, pending, remaining = values[:, remaining:], [], size
        pending.append(values)
        remaining -= values.shape[1]
    if remaining < size:
        yield concatenate_float64(pending)
