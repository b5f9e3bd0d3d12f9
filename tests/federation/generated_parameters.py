"""Generators of any statistic's parameters, from the constraints that it declares."""

from dataclasses import fields, is_dataclass, replace
from functools import reduce
from types import SimpleNamespace
from typing import get_args, get_type_hints

import numpy as np

from fedasd.federation.parameters import ArraySpec, FloatSpec, OneOf

EXTREME_VALUES = [0, 1e-320, 1e-30, 1e9, 1e30, 1e160, 1e308, np.inf, np.nan]
MAX_AXIS_LENGTH = 6


def generate_normal_values(rng, *shape):
    return rng.standard_normal(shape)


def generate_values(rng, *shape):
    """Return, at random, normal values, huge values, or normal values with 10% extreme ones."""
    values, mode = rng.standard_normal(shape), rng.choice(["normal", "huge", "extreme"])
    if mode == "huge":
        return values * 10.0 ** rng.integers(3, 18)
    extremes = rng.choice(EXTREME_VALUES, shape) * rng.choice([-1, 1], shape)
    return np.where((rng.random(shape) < 0.1) & (mode == "extreme"), extremes, values)


def generate_statistic(rng, statistic_type, scope, step=0, generate_floats=generate_values):
    """Return a statistic that a centre accepts, with arbitrary values from `generate_floats`.

    It raises `KeyError` if `statistic_type` does not declare one of its parameters.
    """
    draft = object.__new__(statistic_type)
    vars(draft)["step"] = step
    for path, spec in draft.declare_parameters(scope):
        *parents, name = path.split(".")
        owner = reduce(
            lambda node, key: vars(node).setdefault(key, SimpleNamespace()), parents, draft
        )
        vars(owner)[name] = generate_parameter(rng, spec, generate_floats)
    return convert_to_dataclass(statistic_type, draft)


def generate_parameter(rng, spec, generate_floats):
    if isinstance(spec, OneOf):
        return list(spec.values)[rng.integers(len(spec.values))]
    if isinstance(spec, FloatSpec):
        value = np.nan_to_num(generate_floats(rng))
        return float(
            np.clip(abs(value) if spec.minimum >= 0 else value, spec.minimum, spec.maximum)
        )
    assert isinstance(spec, ArraySpec)
    if spec.is_optional and rng.random() < 0.3:
        return None
    max_length = len(spec.values) if spec.is_distinct else MAX_AXIS_LENGTH
    shape = [
        rng.choice(axis[: min(max_length, MAX_AXIS_LENGTH)]) if isinstance(axis, range) else axis
        for axis in spec.shape
    ]
    if spec.values is not None:
        return rng.choice(list(spec.values), shape, replace=not spec.is_distinct)
    return np.zeros(shape, int) if spec.dtypes[0] == "<i8" else generate_floats(rng, *shape)


def convert_to_dataclass(dataclass_type, draft):
    annotations, values = get_type_hints(dataclass_type), {}
    for field in fields(dataclass_type):
        value, annotation = vars(draft)[field.name], annotations[field.name]
        if isinstance(value, SimpleNamespace):
            (field_type,) = filter(is_dataclass, (annotation, *get_args(annotation)))
            value = convert_to_dataclass(field_type, value)
        values[field.name] = value
    return dataclass_type(**values)


def corrupt_parameter(rng, instance, row_count):
    """Return `instance` with one parameter of another shape, dtype or type.

    Many of the shapes broadcast against `row_count` rows, or against one fewer.
    """
    name = rng.choice([field.name for field in fields(instance)])
    value = getattr(instance, name)
    if is_dataclass(value):
        return replace(instance, **{name: corrupt_parameter(rng, value, row_count)})
    array = value if isinstance(value, np.ndarray) else np.ones(())
    leading_shapes = [(1,), (1, 1), (row_count,), (row_count - 1,), (1, row_count, 1)]
    candidates = [
        *(np.broadcast_to(array, (*shape, *array.shape)) for shape in leading_shapes),
        np.ones(array.shape, rng.choice(["<i4", "<f2", "<c16", "|b1", ">f8"])),
        np.zeros(0),
        None,
        "text",
        -1,
    ]
    return replace(instance, **{name: candidates[rng.integers(len(candidates))]})
