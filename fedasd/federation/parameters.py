"""Declared types, shapes and values of query parameters, which a centre checks before all else."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from math import inf, isfinite
from typing import Any, Protocol

import numpy as np

from fedasd.cohort import Layout
from fedasd.study import Study

FLOAT, INTEGER, BOOLEAN = ("<f8", "<f4"), ("<i8",), ("|b1",)


@dataclass(frozen=True)
class QueryScope:
    """The approved study and its public dimensions. Nothing in it depends on a person's data."""

    study: Study
    layout: Layout
    site_names: tuple[str, ...]
    fold_count: int


class ParameterSpec(Protocol):
    """A constraint on one parameter."""

    def find_violation(self, value: Any) -> str | None:
        """Return the requirement that `value` fails, such as "must be a float", if any."""


# Each parameter's dotted path and constraint. A constraint is checked before the next one is
# generated, so later ones may rely on earlier parameters.
ParameterSpecs = Iterator[tuple[str, ParameterSpec]]


@dataclass(frozen=True)
class ArraySpec:
    """A numpy array. An axis's length is one number, or any in a range."""

    shape: tuple[int | range, ...]
    dtypes: tuple[str, ...] = FLOAT
    values: Collection[float] | None = None
    is_distinct: bool = False
    is_optional: bool = False

    def find_violation(self, value: Any) -> str | None:
        if value is None and self.is_optional:
            return None
        if type(value) is not np.ndarray or value.dtype.str not in self.dtypes:
            return f"must be an array of {' or '.join(str(np.dtype(t)) for t in self.dtypes)}"
        has_shape = value.ndim == len(self.shape) and all(
            length in expected if isinstance(expected, range) else length == expected
            for length, expected in zip(value.shape, self.shape, strict=True)
        )
        if not has_shape:
            return f"must have shape {self.shape}, not {value.shape}"
        if self.values is not None and not set(value.ravel().tolist()) <= set(self.values):
            return f"must hold only values that the study defines ({sorted(self.values)})"
        if self.is_distinct and len(np.unique(value)) < value.size:
            return "must not repeat a value"
        return None


@dataclass(frozen=True)
class OneOf:
    """One of some values, and of the same type: 1.0 and True do not pass for 1."""

    values: Collection[Any]

    def find_violation(self, value: Any) -> str | None:
        if any(type(value) is type(valid) and value == valid for valid in self.values):
            return None
        return f"must be one that the study defines ({self.values!r:.200})"


@dataclass(frozen=True)
class FloatSpec:
    """A finite Python float in a closed interval."""

    minimum: float = -inf
    maximum: float = inf

    def find_violation(self, value: Any) -> str | None:
        if isinstance(value, float) and isfinite(value) and self.minimum <= value <= self.maximum:
            return None
        return f"must be a finite float from {self.minimum} to {self.maximum}"


@dataclass(frozen=True)
class SubsetOf:
    """A non-empty tuple of distinct names."""

    names: Collection[str]
    is_optional: bool = False

    def find_violation(self, value: Any) -> str | None:
        if value is None and self.is_optional:
            return None
        is_names = type(value) is tuple and value and all(type(name) is str for name in value)
        if is_names and len(set(value).intersection(self.names)) == len(value):
            return None
        return f"must list distinct names that the study defines ({self.names!r:.200})"


BOOLEAN_SPEC = OneOf((False, True))
POSITIVE_FLOAT_SPEC = FloatSpec(1e-100, 1e100)  # so that a product of two can be a divisor
