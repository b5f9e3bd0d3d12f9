"""The small-cell rules for a model's terms, applied before any sum of a feature is requested.

A term divides the rows into cells: by a factor's levels, by the intervals between a spline's knots,
and by the side of its mean on which a column lies if one side is constant, as for yes and no.
"""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from fedasd.analyses.associate.basis import (
    DesignQuery,
    list_model_columns,
    list_numeric_columns,
    read_numeric_columns,
)
from fedasd.cohort import MIN_CELL_COUNT, Block, Layout
from fedasd.data.folds import group_rows
from fedasd.errors import RequestRejectedError
from fedasd.federation.parameters import BOOLEAN, ArraySpec, ParameterSpecs, QueryScope
from fedasd.federation.plan import PlanEntry
from fedasd.federation.query import Query, QueryRunner
from fedasd.federation.site import Site
from fedasd.statistics.design_matrices import read_column_values
from fedasd.statistics.rare_features import SideSums
from fedasd.study import Study
from fedasd.study.design_columns import get_levels, list_fixed_columns
from fedasd.study.formula import LABEL, LABEL_TERM, FormulaVariable, Spline, Term, format_term
from fedasd.tabulation import sum_by_person

MAX_LEVERAGE = 0.9  # beyond it, a person's fitted value is nearly their own value
SMALL_CELL_NOTE = (
    "Withheld for {feature_count:,} features, since fewer than {min_count} people determine it: "
    "the term {name!r}, and with it any intercept."
)
LEVERAGE_NOTE = (
    "The covariates' coefficients are withheld, since one person nearly determines that of "
    "{name!r}. If that person's value is an error, set data.ranges."
)


@dataclass(frozen=True)
class CovariateSides(Query[SideSums], wire_name="CovariateSides"):
    """For each numeric covariate: the people, sum and sum of squares on either side of its mean,
    to find those that divide people into groups."""

    means: np.ndarray  # of each of `list_numeric_columns`

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "means", ArraySpec((len(list_numeric_columns(scope.study)),))

    def compute(self, site: Site) -> SideSums:
        layout = Layout.table(list_numeric_columns(site.study))
        block = Block(layout, read_numeric_columns(site.cohort, site.study))
        return SideSums.from_cohort(replace(site.cohort, blocks=(block,)), self.means)


@dataclass(frozen=True)
class CellPartition:
    """The division of the rows into each term's cells."""

    means: np.ndarray  # of each of `list_numeric_columns`
    is_discrete: np.ndarray  # whether each of those is split at its mean

    @staticmethod
    def declare_fields(path: str, study: Study) -> ParameterSpecs:
        """Yield the constraints on a query's parameter at `path`."""
        shape = (len(list_numeric_columns(study)),)
        yield f"{path}.means", ArraySpec(shape)
        yield f"{path}.is_discrete", ArraySpec(shape, BOOLEAN)

    def count_persons(self, term: Term, is_present: np.ndarray, site: Site) -> np.ndarray:
        """Count the persons (cells, width) in `term`'s cells, among `is_present` (width, rows)."""
        cohort, study = site.cohort, site.study
        cells = np.zeros(len(cohort), int)
        for variable in term:
            cut_points = self._list_cut_points(variable, study)
            values = read_column_values(variable.column, cohort, study.data)
            cells = cells * (len(cut_points) + 1) + np.digitize(values, cut_points)
        counts = np.zeros((self.count_cells(term, study), len(is_present)))
        for cell, rows in group_rows(cells):
            counts[cell] = count_persons(is_present[:, rows], cohort.groups[rows])
        return counts

    def count_cells(self, term: Term, study: Study) -> int:
        """Return the number of cells of `term`."""
        return prod(len(self._list_cut_points(variable, study)) + 1 for variable in term)

    def _list_cut_points(self, variable: FormulaVariable, study: Study) -> list[float]:
        """Return the values of `variable`'s column at which a new cell starts."""
        if levels := get_levels(variable.column, study.data):
            return list(range(1, len(levels)))
        index = list_numeric_columns(study).index(variable.column)
        knots = variable.knots if isinstance(variable, Spline) else ()
        return sorted([*knots, *[self.means[index]] * bool(self.is_discrete[index])])


@dataclass(frozen=True)
class CellCounts:
    """The counts that the rules need. None depends on a feature's values."""

    # (cells, width + 1): those who have each feature, and then everyone. The first cell is all.
    person_counts: np.ndarray
    row_counts: np.ndarray  # (width,)
    # (model columns,): the persons beyond `MAX_LEVERAGE`, at each column that they weigh most on
    isolated_counts: np.ndarray


@dataclass(frozen=True)
class TermCells(DesignQuery[CellCounts], wire_name="TermCells"):
    """The people who have each feature, in each class, category and cell of the model's terms, and
    how many people a term would single out."""

    cell_partition: CellPartition

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield from CellPartition.declare_fields("cell_partition", scope.study)

    def compute(self, site: Site) -> CellCounts:
        cohort, terms = site.cohort, ((), *site.study.formula.all_terms)
        is_present = np.vstack([~np.isnan(cohort.features).T, np.ones(len(cohort), bool)])
        person_counts = [
            self.cell_partition.count_persons(term, is_present, site) for term in terms
        ]
        return CellCounts(
            np.vstack(person_counts), is_present[:-1].sum(axis=1), self._count_isolated(site)
        )

    def _count_isolated(self, site: Site) -> np.ndarray:
        design, persons = self.compute_design(site), site.cohort.groups
        norms = np.linalg.norm(self.basis, axis=1, keepdims=True)
        contrasts, counts = self.basis / np.where(norms > 0, norms, 1), np.zeros(len(self.basis))
        # The sum of a person's rows' leverages bounds the largest of any combination of them.
        person_ids, indices = np.unique(persons, return_inverse=True)
        for person in person_ids[np.bincount(indices, (design**2).sum(axis=1)) > MAX_LEVERAGE]:
            _, singular_values, directions = np.linalg.svd(design[persons == person], False)
            if singular_values[0] ** 2 > MAX_LEVERAGE:
                weights = (contrasts @ directions[0]) ** 2
                counts += weights > weights.max() / 2
        return counts


def count_persons(is_present: np.ndarray, person_ids: np.ndarray) -> np.ndarray:
    """Count the persons who have each feature in any row of `is_present` (width, rows)."""
    return np.count_nonzero(sum_by_person(is_present, person_ids), axis=1)


def plan_small_cells(scope: QueryScope) -> list[PlanEntry]:
    """Return the plan entries of `apply_small_cell_rules`."""
    return [
        PlanEntry(CovariateSides, int(bool(list_numeric_columns(scope.study)))),
        PlanEntry(TermCells),
    ]


@dataclass(frozen=True)
class Suppression:
    """What may be fitted and shown."""

    row_counts: np.ndarray  # (width,)
    feature_mask: np.ndarray  # (width,): the features that may be fitted
    coefficient_mask: np.ndarray  # (width, fixed columns): those of theirs that may be shown
    notes: tuple[str, ...]
    cell_partition: CellPartition
    sides: SideSums  # of each of `list_numeric_columns`


def apply_small_cell_rules(
    run_query: QueryRunner, study: Study, basis: np.ndarray, has_site_terms: bool, means: np.ndarray
) -> Suppression:
    """Count each term's cells, given the `means` of `list_numeric_columns`.

    A small cell of a plain covariate withholds its coefficients. One of any other term withholds
    the feature, and is an error if the formula would make it whatever the feature.
    """
    sides = SideSums(np.zeros((2, 0)), np.zeros((3, 2, 0)))
    if len(means):
        sides = run_query(CovariateSides(means))
    cell_partition = CellPartition(means, np.logical_or(*sides.find_constant_sides()))
    counts, formula = run_query(TermCells(basis, has_site_terms, cell_partition)), study.formula
    stops = np.cumsum(
        [cell_partition.count_cells(term, study) for term in ((), *formula.all_terms)]
    )
    total_counts, *term_counts = np.split(counts.person_counts, stops[:-1])
    # A continuous label has one class, which needs as many persons as two classes together.
    feature_mask = total_counts[0, :-1] >= MIN_CELL_COUNT * (1 + formula.uses_label)
    columns, notes = list_fixed_columns(formula, study.data), []
    coefficient_mask = np.ones((len(feature_mask), len(columns)), bool)
    for term, cell_counts in zip(formula.all_terms, term_counts, strict=True):
        small_counts = np.sum((cell_counts > 0) & (cell_counts < MIN_CELL_COUNT), axis=0)
        is_small, is_always_small = small_counts[:-1] > 0, small_counts[-1] > 0
        is_plain = not _is_derived(term) and term not in formula.slopes
        if is_always_small and not is_plain:
            raise _make_isolation_error(
                term,
                f"has a cell, or an interval between knots, with under {MIN_CELL_COUNT} people",
            )
        if term == LABEL_TERM or not is_plain:
            feature_mask &= ~is_small
        elif is_small.any():
            coefficient_mask &= ~np.outer(is_small, [item.term in (term, ()) for item in columns])
            name, feature_count = format_term(term), is_small.sum()
            notes.append(
                SMALL_CELL_NOTE.format(
                    feature_count=feature_count, min_count=MIN_CELL_COUNT, name=name
                )
            )
    pairs = zip(list_model_columns(study), counts.isolated_counts, strict=True)
    for term in dict.fromkeys(column.term for column, count in pairs if count and column.term):
        if _is_derived(term) or term in formula.slopes:
            raise _make_isolation_error(term, "is nearly determined by one person")
        feature_mask &= term != LABEL_TERM
        coefficient_mask &= [FormulaVariable(LABEL) in column.term for column in columns]
        notes.append(LEVERAGE_NOTE.format(name=format_term(term)))
    return Suppression(
        counts.row_counts, feature_mask, coefficient_mask, tuple(notes), cell_partition, sides
    )


def _is_derived(term: Term) -> bool:
    return len(term) > 1 or term[0].is_transformed


def _make_isolation_error(term: Term, problem: str) -> RequestRejectedError:
    return RequestRejectedError(
        f"analysis.formula: the term {format_term(term)!r} {problem}, so its estimates would "
        "disclose individuals' values. Remove the term, use fewer knots or levels, or narrow the "
        "sample with data.keep."
    )
