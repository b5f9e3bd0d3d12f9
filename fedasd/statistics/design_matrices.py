"""The values of a formula's design columns. A row's values depend on that row alone."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from fedasd.cohort import TERM_PREFIX, Cohort
from fedasd.study import Data
from fedasd.study.design_columns import DesignColumn, get_levels
from fedasd.study.formula import LABEL, FormulaVariable, GroupName, Logarithm, Power, Spline

if TYPE_CHECKING:
    from scipy.interpolate import BSpline


def build_design_matrix(columns: Sequence[DesignColumn], cohort: Cohort, data: Data) -> np.ndarray:
    """Return the `columns` of `cohort`, shaped (rows, columns), with NaN where one is undefined."""

    @cache
    def compute_variable(variable: FormulaVariable) -> np.ndarray:
        values = read_column_values(variable.column, cohort, data)
        if levels := get_levels(variable.column, data):
            indicators = values[:, None] == np.arange(max(len(levels), 2))
            return np.where(np.isnan(values)[:, None], np.nan, indicators)
        return evaluate_variable(variable, values)

    matrix = np.ones((len(cohort), len(columns)))
    for index, column in enumerate(columns):
        for component in column.components:
            matrix[:, index] *= compute_variable(component.variable)[:, component.index]
    return matrix


def read_column_values(column: str, cohort: Cohort, data: Data) -> np.ndarray:
    """Return the numbers (rows,) in a formula's `column`, or the indices of a factor's levels."""
    if column == LABEL:
        return cohort.outcome
    # A factor is stored as the indicators of all its levels but the first.
    names = enumerate(data.list_column_terms(column), 1)
    weighted_values = (index * cohort.get_covariate(TERM_PREFIX + name) for index, name in names)
    return sum(weighted_values, np.zeros(len(cohort)))


def get_group_keys(group: GroupName, cohort: Cohort) -> np.ndarray:
    """Return an integer (rows,) that is equal for the rows of one site, person or family."""
    return {"site": cohort.sites, "person": cohort.persons, "family": cohort.groups}[group]


def evaluate_variable(variable: FormulaVariable, values: np.ndarray) -> np.ndarray:
    """Return the basis (rows, functions) of a numeric `variable` at its column's `values`."""
    match variable:
        case Power(shift=shift, exponent=exponent):
            return np.prod([values + shift] * exponent, axis=0)[:, None]
        case Logarithm(shift=shift):
            return np.log(np.where(values + shift > 0, values + shift, np.nan))[:, None]
        case Spline(function="ns"):
            spline, (low, high) = build_spline(variable), variable.boundary_knots
            inner_values = values.clip(low, high)
            return spline(inner_values) + (values - inner_values)[:, None] * spline(inner_values, 1)
        case Spline():
            return build_spline(variable)(values)
    return values[:, None]


@lru_cache(maxsize=64)
def build_spline(spline: Spline) -> "BSpline":
    """Return the vector-valued function that equals R's basis between the boundary knots."""
    from scipy.interpolate import BSpline

    (low, high), order = spline.boundary_knots, spline.degree + 1
    knots = np.array([*[low] * order, *spline.knots, *[high] * order])
    coefficients = np.eye(len(knots) - order)[:, 1:]
    if spline.function == "ns":  # the subspace whose second derivative is 0 at the boundary
        curvatures = BSpline(knots, coefficients, spline.degree)([low, high], 2)
        coefficients = coefficients @ np.linalg.qr(curvatures.T, "complete").Q[:, 2:]
    return BSpline(knots, coefficients, spline.degree)
