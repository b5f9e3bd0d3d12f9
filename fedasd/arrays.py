"""Helpers for code that accepts either numpy arrays or PyTorch tensors, without importing torch."""

import sys
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a numpy array, or a tensor on any device


def is_tensor(values: object) -> bool:
    """Return whether `values` is a PyTorch tensor."""
    return isinstance(values, getattr(sys.modules.get("torch"), "Tensor", ()))


def get_namespace(values: Array) -> Any:
    """Return the module whose functions operate on `values`: torch or numpy."""
    return sys.modules["torch"] if is_tensor(values) else np


def convert_to_numpy(values: Array) -> np.ndarray:
    """Return `values` as a numpy array, copying only from another device."""
    return values.cpu().numpy() if is_tensor(values) else np.asarray(values)


def convert_to_tensor(values: Array, device: Any, dtype: Any = None) -> Any:
    """Return `values` as a tensor on `device`, without waiting for the device's queued work.

    On the CPU the result shares memory with `values`, which may be read-only.
    """
    import torch

    tensor = values if is_tensor(values) else torch.from_dlpack(np.asarray(values, order="C"))
    return tensor.to(device, dtype, non_blocking=device.type == "cuda")


def convert_like(values: Array, reference: Array) -> Array:
    """Return `values` in the library and on the device of `reference`."""
    if is_tensor(reference):
        return convert_to_tensor(values, reference.device)
    return convert_to_numpy(values)


def concatenate_float64(matrices: list[Array]) -> Array:
    """Return `matrices` of one library side by side, in a new float64 matrix."""
    if is_tensor(matrices[0]):
        return sys.modules["torch"].cat([matrix.double() for matrix in matrices], 1)
    return np.concatenate(matrices, axis=1, dtype=float)


@lru_cache(maxsize=16)
def get_upper_triangle(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `np.triu_indices(size)`, which costs more than the products of a small site."""
    rows, columns = np.triu_indices(size)
    return rows, columns


def standardize_columns(values: np.ndarray) -> np.ndarray:
    """Scale each column to mean 0 and variance 1. Missing values and constant columns become 0."""
    is_present = ~np.isnan(values)
    value_counts = np.maximum(is_present.sum(axis=0), 1)
    mean = np.sum(values, axis=0, where=is_present, dtype=float) / value_counts
    centred = np.where(is_present, values - mean, 0.0)
    standard_deviation = np.sqrt(np.sum(centred**2, axis=0) / max(len(values), 1))
    return centred / np.where(standard_deviation > 1e-12 * np.abs(mean), standard_deviation, np.inf)
