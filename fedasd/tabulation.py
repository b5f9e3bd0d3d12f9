"""Counting, summing and hashing rows by table cell and by person."""

from collections.abc import Callable, Iterable
from math import prod

import numpy as np


def count_cells(shape: tuple[int, ...], *indices: np.ndarray) -> np.ndarray:
    """Count the rows in each cell of a table of `shape`, given their index along each axis."""
    cells = np.ravel_multi_index(indices, shape).ravel()
    return np.bincount(cells, minlength=prod(shape)).reshape(shape)


def sum_by_person(values: np.ndarray, person_ids: np.ndarray) -> np.ndarray:
    """Sum `values` (..., rows) over each person's rows, giving (..., persons)."""
    order = np.argsort(person_ids, kind="stable")
    sorted_ids = person_ids[order]
    is_new_person = sorted_ids[1:] != sorted_ids[:-1]
    if is_new_person.all():
        return values
    starts = np.append(0, np.flatnonzero(is_new_person) + 1)
    return np.add.reduceat(values[..., order], starts, axis=-1)


def compute_person_weights(is_present: np.ndarray, person_ids: np.ndarray) -> np.ndarray:
    """Return weights that sum to 1 over each person's rows in each column of `is_present`.

    `is_present` and the result are shaped (rows, columns).
    """
    persons, inverse = np.unique(person_ids, return_inverse=True)
    if len(persons) == len(person_ids):
        return is_present.astype(float)
    return is_present / np.maximum(sum_by_person(is_present.T * 1.0, person_ids).T[inverse], 1)


def average_by_person(
    person_ids: np.ndarray, rows: np.ndarray, compute_values: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return, for each of `rows`, the mean of `compute_values` (rows, size) over its person's rows.

    `person_ids` covers all rows, so the result does not depend on how rows are split into chunks.
    """
    persons, inverse = np.unique(person_ids[rows], return_inverse=True)
    person_rows = np.flatnonzero(np.isin(person_ids, persons))
    if len(person_rows) == len(persons):
        return compute_values(rows)
    person_rows = person_rows[np.argsort(person_ids[person_rows], kind="stable")]
    _, starts, counts = np.unique(person_ids[person_rows], return_index=True, return_counts=True)
    return (np.add.reduceat(compute_values(person_rows), starts) / counts[:, None])[inverse]


def hash_rows(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Compute a 64-bit hash of each row of the numeric `columns`."""
    hashes = np.zeros(1, np.uint64)
    for column in columns:
        bits = column.astype(float).view(np.uint64)
        # An integer-valued float has only high bits set, and multiplication only carries upwards.
        hashes = (hashes ^ bits ^ (bits >> 32)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> 29
    return hashes


def divide_or_nan(numerator: np.ndarray | float, denominator: np.ndarray) -> np.ndarray:
    """Return the quotient, or NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)
