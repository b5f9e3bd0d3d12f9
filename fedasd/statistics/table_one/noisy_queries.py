"""The statistics behind a private Table 1, and the slots in which they encode each person."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedasd.cohort import Cohort, Layout
from fedasd.data.ranges import get_recognised_covariate_ranges, get_variable_ranges
from fedasd.federation.parameters import ArraySpec, ParameterSpecs, QueryScope
from fedasd.federation.site import Site
from fedasd.federation.statistic import Statistic, StratifiedStatistic
from fedasd.statistics.standardization import ColumnBlock, WindowStatistic
from fedasd.statistics.table_one.persons import PersonRows, count_groups, get_class_indices
from fedasd.statistics.table_one.variables import Variable, list_site_variables, list_variables
from fedasd.study import Study

BIN_COUNT = 16
# A number's position p in its window adds 1 - p, p, 2p(1 - p) and 1 in its bin to these slots.
LOW_SLOT, HIGH_SLOT, PRODUCT_SLOT, FIRST_BIN_SLOT = range(4)
SLOT_COUNT = FIRST_BIN_SLOT + BIN_COUNT


@dataclass(frozen=True)
class ValueWindows(WindowStatistic, wire_name="ValueWindows"):
    """For each of Table 1's numbers: who lacks it, and its sum and spread in a narrowing window."""

    @classmethod
    def list_blocks(cls, study: Study, layout: Layout) -> Sequence[ColumnBlock]:
        ranges = get_ranges(study, layout)
        return [ColumnBlock(bounds[:, None], 1.0) for bounds in ranges.T]

    def get_values(self, site: Site, rows: np.ndarray) -> np.ndarray:
        variables = _list_numbers(site.study, site.cohort.layout)
        person_values = _PersonValues.from_rows(site, rows)
        return np.column_stack([person_values.get_numbers(variable) for variable in variables])


@dataclass(frozen=True)
class VariableSlots:
    """Each variable's slots follow those of the previous one. A category has one, for its count."""

    slots: np.ndarray  # (classes, slots); if the label is optional, the last is the unlabelled
    person_counts: np.ndarray  # (classes,)


@dataclass(frozen=True)
class BoundedValueSums(Statistic[VariableSlots], wire_name="NoisyValues"):
    """By class: the people, and the sum, spread and a wide histogram of age, sex, motion, the
    covariates and a table's features."""

    # (numeric variables, 2, 2): the ends of the window for the moments, and of that for the bins
    windows: np.ndarray

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "windows", _get_windows_spec(scope)

    def parts(self, site: Site, rows: np.ndarray) -> VariableSlots:
        study, variables = site.study, list_variables(site.study, site.cohort.layout)
        person_values = _PersonValues.from_rows(site, rows, is_by_class=True)
        slots = person_values.encode_variables(variables, self.windows)
        in_class = np.eye(_count_class_slots(study))[person_values.class_indices]
        in_class /= compute_row_norm(variables)
        return VariableSlots(in_class[:, :, None] * slots[:, None], in_class)


@dataclass(frozen=True)
class SiteSlots:
    """The slots of `VariableSlots` over all classes, and last the count of persons."""

    slots: np.ndarray  # (sites, slots + 1)


@dataclass(frozen=True)
class SiteValueSums(StratifiedStatistic[SiteSlots], wire_name="NoisySiteValues"):
    """Only with `analysis.by_site`: each centre's people by class, and its sum, spread and wide
    histogram of the variables of Table 1."""

    windows: np.ndarray  # as in `BoundedValueSums`

    site_field = "slots"

    @classmethod
    def list_sites(cls, scope: QueryScope) -> tuple[str, ...]:
        return scope.site_names

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "windows", _get_windows_spec(scope)

    def parts(self, site: Site, rows: np.ndarray) -> SiteSlots:
        variables = list_site_variables(site.study, site.cohort.layout)
        slots = _PersonValues.from_rows(site, rows).encode_variables(variables, self.windows)
        return SiteSlots(np.column_stack([slots, np.ones(len(rows))]) / compute_row_norm(variables))


@dataclass(frozen=True)
class _PersonValues:
    """Gives each of some rows the mean of its person's rows, wherever in the site those are."""

    cohort: Cohort  # all the rows of those persons
    rows: np.ndarray  # indices into `cohort`
    persons: PersonRows
    class_indices: np.ndarray  # of `rows`

    @classmethod
    def from_rows(cls, site: Site, rows: np.ndarray, is_by_class: bool = False) -> "_PersonValues":
        """Select the persons of `rows`. If `is_by_class`, a mean is over the rows of one class."""
        person_rows = np.flatnonzero(np.isin(site.cohort.persons, site.cohort.persons[rows]))
        cohort, rows = site.cohort.select_rows(person_rows), np.searchsorted(person_rows, rows)
        class_indices = get_class_indices(site.study, cohort)
        keys = cohort.persons.astype(np.int64) * count_groups(site.study)
        persons = PersonRows.from_keys(keys + class_indices * is_by_class)
        return cls(cohort, rows, persons, class_indices[rows])

    def get_numbers(self, variable: Variable) -> np.ndarray:
        """Return the values (rows,) of a numeric `variable`."""
        return self._average_values(variable.get_values(self.cohort))

    def encode_variables(self, variables: list[Variable], windows: np.ndarray) -> np.ndarray:
        """Return the slots (rows, slots) of `variables`, whose numbers have `windows`."""
        remaining_windows = iter(windows)
        return np.hstack(
            [
                self._encode_categories(variable)
                if variable.categories
                else _encode_numbers(self.get_numbers(variable), next(remaining_windows))
                for variable in variables
            ]
        )

    def _encode_categories(self, variable: Variable) -> np.ndarray:
        codes = variable.get_values(self.cohort)
        fractions = [
            self._average_values(np.where(np.isnan(codes), np.nan, codes == code))
            for code in range(len(variable.categories))
        ]
        return np.nan_to_num(np.column_stack(fractions))

    def _average_values(self, values: np.ndarray) -> np.ndarray:
        return self.persons.compute_means(values)[self.persons.person_indices[self.rows]]


def _count_class_slots(study: Study) -> int:
    """Count the classes, and one more if the study includes persons without a label."""
    return study.family.class_count + (not study.requires_label)


def _get_windows_spec(scope: QueryScope) -> ArraySpec:
    return ArraySpec((len(_list_numbers(scope.study, scope.layout)), 2, 2))


def _list_numbers(study: Study, layout: Layout) -> list[Variable]:
    return [variable for variable in list_variables(study, layout) if not variable.categories]


def get_ranges(study: Study, layout: Layout) -> np.ndarray:
    """Return the public ranges (2, numeric variables)."""
    recognised_ranges = get_recognised_covariate_ranges(study.data)
    return np.column_stack(
        [
            recognised_ranges[variable.name]
            if variable.covariate_names == (variable.name,)
            else get_variable_ranges(study.data, [variable.name])
            for variable in _list_numbers(study, layout)
        ]
    )


def compute_row_norm(variables: list[Variable]) -> float:
    """Allow a squared norm of 2 for each number, and of 1 for each category and for the count."""
    return (1 + sum(1 if variable.categories else 2 for variable in variables)) ** 0.5


def _encode_numbers(values: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Return each row's slots (rows, slots), which are all 0 where the value is missing."""
    lows, highs = window.T
    spans = np.where(highs != lows, highs - lows, 1)
    positions, bin_positions = ((values[:, None] - lows) / spans).clip(0, 1).T
    bins = np.minimum(np.floor(bin_positions * BIN_COUNT), BIN_COUNT - 1)
    products, in_bin = 2 * positions * (1 - positions), bins[:, None] == range(BIN_COUNT)
    return np.nan_to_num(np.column_stack([1 - positions, positions, products, in_bin]))
