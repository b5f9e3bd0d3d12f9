"""The curves that a formula defines, and the sums that say where each may be drawn."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from fedasd.analyses.associate.basis import list_numeric_columns
from fedasd.analyses.associate.small_cells import count_persons
from fedasd.cohort import count_distinct
from fedasd.federation.parameters import ArraySpec, ParameterSpecs, QueryScope
from fedasd.federation.query import Query
from fedasd.federation.site import Site
from fedasd.statistics.design_matrices import build_design_matrix, read_column_values
from fedasd.study import Study
from fedasd.study.design_columns import DesignColumn, get_levels, list_fixed_columns
from fedasd.study.formula import LABEL, LABEL_TERM

GRID_SIZE = 49


@dataclass(frozen=True)
class Curve:
    """The fitted mean against the column `covariate`, with a line for each `moderator` level."""

    covariate: str
    moderator: str | None
    is_linear: bool = False  # True if the covariate has no interaction and no nonlinear term

    def count_lines(self, study: Study) -> int:
        """Return the number of lines. A numeric moderator has one on each side of its mean."""
        return (len(get_levels(self.moderator, study.data)) or 2) if self.moderator else 1


def list_curves(study: Study) -> list[Curve]:
    """Return a curve for each pair of interacting columns, and for each other numeric column."""
    formula, data = study.formula, study.data

    def get_sort_key(column: str) -> tuple[bool, bool]:
        return bool(get_levels(column, data)), column == LABEL

    curves = [
        Curve(covariate, moderator)
        for term in formula.terms
        for covariate, moderator in combinations(
            sorted(dict.fromkeys(variable.column for variable in term), key=get_sort_key), 2
        )
    ]
    variables = [variable for term in formula.terms for variable in term]
    label = LABEL if LABEL_TERM in formula.terms and get_levels(LABEL, data) else None
    for column in dict.fromkeys(variable.column for variable in variables):
        if not get_levels(column, data) and all(curve.covariate != column for curve in curves):
            is_linear = not any(item.is_transformed for item in variables if item.column == column)
            curves.append(Curve(column, label, is_linear))
    return list(dict.fromkeys(curves))


@dataclass(frozen=True)
class CurveSupportSums:
    """The lines of all of `list_curves` follow each other along the axis `lines`."""

    # (2, lines, GRID_SIZE): the persons at or below each grid value, and those at or above it.
    # For a factor, both are the persons at each level.
    tail_counts: np.ndarray
    # (curves, fixed columns): the sum of each column without the curve's own two variables
    partial_totals: np.ndarray
    design_totals: np.ndarray  # (fixed columns,)
    varying_counts: np.ndarray  # (curves,): the covariate's distinct values by person, less persons


@dataclass(frozen=True)
class CurveSupport(Query[CurveSupportSums], wire_name="CurveSupport"):
    """For fitted curves: the people below and above 49 round values of each covariate, by class or
    by the covariate that it interacts with; the sums of the model's terms; and how often a
    covariate changes between a person's rows."""

    means: np.ndarray  # of each of `list_numeric_columns`
    grids: np.ndarray  # (numeric columns, GRID_SIZE)

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        column_count = len(list_numeric_columns(scope.study))
        yield "means", ArraySpec((column_count,))
        yield "grids", ArraySpec((column_count, GRID_SIZE))

    def compute(self, site: Site) -> CurveSupportSums:
        cohort, study = site.cohort, site.study
        columns = list_fixed_columns(study.formula, study.data)
        tail_counts, partial_totals, varying_counts = [], [], []
        for curve in list_curves(study):
            values = read_column_values(curve.covariate, cohort, study.data)
            grid, lines = (
                self.get_grid(curve.covariate, study)[:, None],
                self._assign_lines(curve, site),
            )
            tails = np.array([values <= grid, values >= grid])
            if get_levels(curve.covariate, study.data):
                tails &= tails[::-1]
            for line in range(curve.count_lines(study)):
                tail_counts.append(
                    [count_persons(tail & (lines == line), cohort.groups) for tail in tails]
                )
            partial_columns = [_remove_variables(column, curve) for column in columns]
            partial_totals.append(build_design_matrix(partial_columns, cohort, study.data).sum(0))
            distinct_count = len(np.unique(np.column_stack([cohort.persons, values]), axis=0))
            varying_counts.append(distinct_count - count_distinct(cohort.persons))
        return CurveSupportSums(
            np.swapaxes(tail_counts, 0, 1),
            np.array(partial_totals),
            build_design_matrix(columns, cohort, study.data).sum(axis=0),
            np.array(varying_counts),
        )

    def get_grid(self, column: str, study: Study) -> np.ndarray:
        """Return the grid values of a numeric `column`, or the level indices of a factor."""
        if get_levels(column, study.data):
            return np.arange(GRID_SIZE, dtype=float)
        return self.grids[list_numeric_columns(study).index(column)]

    def _assign_lines(self, curve: Curve, site: Site) -> np.ndarray:
        if not curve.moderator:
            return np.zeros(len(site.cohort))
        values = read_column_values(curve.moderator, site.cohort, site.study.data)
        if get_levels(curve.moderator, site.study.data):
            return values
        return values >= self.means[list_numeric_columns(site.study).index(curve.moderator)]


def _remove_variables(column: DesignColumn, curve: Curve) -> DesignColumn:
    names = curve.covariate, curve.moderator
    return DesignColumn(
        tuple(item for item in column.components if item.variable.column not in names)
    )
