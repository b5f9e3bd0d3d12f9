"""The feature matrix and outcome vector that the learners take as input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

CHUNK_CELLS = 2**21  # rows are processed in chunks of about this many values, to bound memory
MIN_CHUNK_ROW_COUNT = 64


def stack_padded(arrays: Sequence[np.ndarray], length: int, fill_value: int) -> np.ndarray:
    """Stack `arrays` on a new first axis, after padding each one's first axis to `length`."""
    if len(arrays) == 1 and len(arrays[0]) == length:
        return arrays[0][None]
    shape = len(arrays), length, *arrays[0].shape[1:]
    stacked = np.full(shape, fill_value, np.result_type(*{values.dtype for values in arrays}))
    for target, values in zip(stacked, arrays, strict=True):
        target[: len(values)] = values
    return stacked


@dataclass(frozen=True)
class FeatureRows:
    """Unscaled features and their outcome. Each model applies its own scaling and imputation.

    The result of `stack_sites` has a leading site axis.
    """

    values: np.ndarray  # (rows, width), with 0 where a value is missing
    missing: np.ndarray | None  # a mask (rows, width), or None if no value is missing
    outcome: np.ndarray  # (rows,)

    @classmethod
    def from_features(cls, features: np.ndarray, outcome: np.ndarray) -> "FeatureRows":
        """Build the rows from `features` (rows, width), in which NaN marks a missing value."""
        if not np.isnan(features.sum()):
            return cls(features, None, outcome)
        missing = np.isnan(features)
        return cls(np.where(missing, 0.0, features), missing, outcome)

    @classmethod
    def stack_sites(cls, site_rows: Sequence["FeatureRows"], row_count: int) -> "FeatureRows":
        """Stack several sites' rows, each padded with zeros to `row_count`."""
        values = stack_padded([rows.values for rows in site_rows], row_count, 0)
        outcome = stack_padded([rows.outcome for rows in site_rows], row_count, 0)
        if all(rows.missing is None for rows in site_rows):
            return cls(values, None, outcome)
        missing = [
            np.zeros(rows.values.shape, bool) if rows.missing is None else rows.missing
            for rows in site_rows
        ]
        return cls(values, stack_padded(missing, row_count, False), outcome)

    def __len__(self) -> int:
        return self.outcome.shape[-1]

    def select_rows(self, indices: np.ndarray | slice) -> "FeatureRows":
        """Return the rows at `indices`, which is an index array, a mask or a slice."""
        missing = None if self.missing is None else self.missing[..., indices, :]
        return FeatureRows(self.values[..., indices, :], missing, self.outcome[..., indices])

    def iterate_chunks(self, model_count: int) -> Iterator[tuple[slice, "FeatureRows"]]:
        """Yield slices and their rows, small enough to be scored by `model_count` models."""
        cells_per_row = self.values.shape[-1] + 32 * model_count
        chunk_size = max(MIN_CHUNK_ROW_COUNT, CHUNK_CELLS // cells_per_row)
        for start in range(0, len(self), chunk_size):
            row_slice = slice(start, start + chunk_size)
            yield row_slice, self if chunk_size >= len(self) else self.select_rows(row_slice)

    def scale_features(self, mean: np.ndarray, inverse_scale: np.ndarray) -> np.ndarray:
        """Return `(values - mean) * inverse_scale` (rows, width), with 0 for a missing value."""
        scaled = self.values - mean
        scaled *= inverse_scale
        if self.missing is not None:
            scaled[self.missing] = 0
        return scaled
