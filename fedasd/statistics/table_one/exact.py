"""Table 1 from exact sums: one query for the counts and moments, and a search for the quartiles."""

from dataclasses import dataclass

import numpy as np

from fedasd.cohort import MIN_CELL_COUNT, Layout, find_suppressed_groups
from fedasd.federation.parameters import ArraySpec, ParameterSpecs, QueryScope
from fedasd.federation.plan import PlanEntry
from fedasd.federation.query import Query, QueryRunner
from fedasd.federation.site import Site
from fedasd.statistics.table_one.persons import get_groups
from fedasd.statistics.table_one.quartiles import (
    MAX_PASS_COUNT,
    MAX_RECORDED_DECIMALS,
    ValueHistograms,
    ValueMoments,
    count_recorded_decimals,
    search_quartiles,
)
from fedasd.statistics.table_one.rows import (
    OVERALL,
    QUARTILE_COLUMNS,
    Row,
    Summaries,
    build_variable_rows,
)
from fedasd.statistics.table_one.small_cells import (
    MIN_QUARTILE_COUNT,
    add_complementary_groups,
    has_small_cell,
)
from fedasd.statistics.table_one.variables import Variable, get_slot_slices, list_variables
from fedasd.study import Study

NUMBER_COLUMNS = ("mean", "sd", *QUARTILE_COLUMNS)
# Below these fractions of the mean square, a variance has lost digits, or is rounding error.
IMPRECISE_VARIANCE_RATIO, ZERO_VARIANCE_RATIO = 1e-5, 1e-13
COUNT_DECIMALS = 6  # persons who are divided among categories add up to this precision
CLASS_GROUPS = np.s_[1:-1]  # between everyone and the unlabelled


@dataclass(frozen=True)
class VariableSums:
    """Sums over persons, for each group of `get_groups`."""

    group_sizes: np.ndarray  # (groups,)
    moment_sums: np.ndarray  # (3, variables, groups): a number's count, sum and sum of squares
    category_counts: np.ndarray  # (all variables' categories, groups)
    # (variables, groups, MAX_RECORDED_DECIMALS + 1): the sites whose values have more decimals
    decimal_site_counts: np.ndarray


@dataclass(frozen=True)
class ValueSums(Query[VariableSums], wire_name="ValueSums"):
    """Overall, by class and for the unlabelled: the people, and the count, sum, sum of squares and
    decimals, or the categories, of age, sex, motion, the covariates and a table's features."""

    origins: np.ndarray  # (variables,): subtracted from the values

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "origins", ArraySpec((len(list_variables(scope.study, scope.layout)),))

    def compute(self, site: Site) -> VariableSums:
        cohort = site.cohort
        variables = list_variables(site.study, cohort.layout)
        groups = get_groups(site)
        moment_sums, category_counts = np.zeros((3, len(variables), len(groups))), []
        decimal_counts = np.zeros((len(variables), len(groups), 1))
        for index, variable in enumerate(variables):
            row_values = variable.get_values(cohort)
            if category_count := len(variable.categories):
                counts = [group.count_categories(row_values, category_count) for group in groups]
                category_counts.append(np.column_stack(counts))
                continue
            for group_index, group in enumerate(groups):
                values = group.list_values(row_values)
                offsets = values - self.origins[index]
                moment_sums[:, index, group_index] = len(values), offsets.sum(), (offsets**2).sum()
                decimal_counts[index, group_index] = count_recorded_decimals(values)
        return VariableSums(
            np.array([group.person_count for group in groups]),
            moment_sums,
            np.vstack([np.zeros((0, len(groups))), *category_counts]),
            decimal_counts > np.arange(MAX_RECORDED_DECIMALS + 1),
        )


TABLE_ONE_PLAN = PlanEntry(ValueSums, 2), PlanEntry(ValueHistograms, MAX_PASS_COUNT)


def build_table_one(run_query: QueryRunner, study: Study, layout: Layout) -> list[Row]:
    """Return the rows of table1.csv. A value that the small-cell rules suppress is empty."""
    variables = list_variables(study, layout)
    sums, moments = _query_moments(run_query, len(variables))
    estimates, cell_counts = _estimate_numbers(run_query, moments)
    class_names, sizes = study.family.class_names, sums.group_sizes.astype(int).tolist()
    groups = {OVERALL: 0} | {
        name: index for index, name in enumerate(class_names, 1) if sizes[index] and class_names[1:]
    }
    group_sizes, rows = {name: sizes[index] for name, index in groups.items()}, []
    category_slices = get_slot_slices(variables, numeric_slot_count=0)
    for index, variable in enumerate(variables):
        if variable.categories:
            counts = sums.category_counts[category_slices[index]].T.round(COUNT_DECIMALS)
            summaries = summarize_categories(
                variable, sizes, counts.sum(axis=1), counts, _mask_categories(counts)
            )
        else:
            counts = cell_counts[index]
            summaries = summarize_numbers(
                sizes, counts[:, 0], estimates[index], _mask_numbers(counts)
            )
        if counts.any() or not variable.is_optional:
            summaries = {
                category: [group_summaries[group] for group in groups.values()]
                for category, group_summaries in summaries.items()
            }
            rows += build_variable_rows(variable, group_sizes, summaries)
    return rows


def list_group_notes(rows: list[Row]) -> tuple[str, ...]:
    """Return a note if the sizes of the classes in `rows` do not add up to the overall size."""
    sizes = {row["group"]: row["people"] for row in rows}
    unlabelled_count = sizes.pop(OVERALL, 0) - sum(sizes.values())
    if sizes and unlabelled_count < 0:
        return ("In Table 1, a person whose label changes counts in each class, and once overall.",)
    if sizes and 0 < unlabelled_count < MIN_CELL_COUNT:
        return (
            f"Table 1 withholds a class, since subtraction would reveal the under {MIN_CELL_COUNT} "
            "people without a label. To show every class, list the label's values in data.keep.",
        )
    return ()


def summarize_numbers(
    group_sizes: list[int],
    present_counts: np.ndarray,
    estimates: np.ndarray,
    is_withheld: np.ndarray,
) -> Summaries:
    """Return each group's counts and, unless withheld, its `estimates` (groups, NUMBER_COLUMNS)."""
    summaries: list[Row] = []
    for index, count in enumerate(present_counts.astype(int).tolist()):
        summaries.append({"n": count, "missing": group_sizes[index] - count})
        if count and not is_withheld[index]:
            columns = NUMBER_COLUMNS if count >= MIN_QUARTILE_COUNT else NUMBER_COLUMNS[:2]
            summaries[-1].update(zip(columns, estimates[index].tolist(), strict=False))
    return {None: summaries}


def summarize_categories(
    variable: Variable,
    group_sizes: list[int],
    present_counts: np.ndarray,
    counts: np.ndarray,
    is_withheld: np.ndarray,
) -> Summaries:
    """Return each group's `counts` (groups, categories) and shares, except where `is_withheld`."""
    summaries: Summaries = {category: [] for category in variable.categories}
    for group, present_count in enumerate(map(round, present_counts.tolist())):
        for index, count in enumerate(counts[group].tolist()):
            summary: Row = {"missing": group_sizes[group] - present_count}
            if not present_count:
                summary["n"] = 0
            elif not is_withheld[group, index]:
                summary.update(n=count if count % 1 else int(count), share=count / present_count)
            summaries[variable.categories[index]].append(summary)
    return summaries


def _query_moments(
    run_query: QueryRunner, variable_count: int
) -> tuple[VariableSums, ValueMoments]:
    """Query the sums, and again about the means if those are too large for a precise variance."""
    origins = np.zeros(variable_count)
    sums = run_query(ValueSums(origins))
    means, mean_squares = sums.moment_sums[1:, :, 0] / np.maximum(sums.moment_sums[0, :, 0], 1)
    if (is_imprecise := mean_squares - means**2 < IMPRECISE_VARIANCE_RATIO * mean_squares).any():
        origins = np.where(is_imprecise, means.round(MAX_RECORDED_DECIMALS), 0)
        sums = run_query(ValueSums(origins))
    counts, offset_sums, square_sums = sums.moment_sums
    mean_offsets = offset_sums / np.maximum(counts, 1)
    deviations = square_sums - mean_offsets * offset_sums
    deviations[deviations < ZERO_VARIANCE_RATIO * square_sums] = 0
    decimal_counts = np.count_nonzero(sums.decimal_site_counts, axis=2)
    return sums, ValueMoments(
        counts,
        origins[:, None] + mean_offsets,
        np.sqrt(deviations / np.maximum(counts - 1, 1)),
        np.where(decimal_counts > MAX_RECORDED_DECIMALS, np.inf, decimal_counts),
    )


def _estimate_numbers(
    run_query: QueryRunner, moments: ValueMoments
) -> tuple[np.ndarray, np.ndarray]:
    """Return, by variable and group, the `NUMBER_COLUMNS` and the cell counts."""
    is_searched = moments.counts >= MIN_CELL_COUNT
    is_searched[:, -1] = False
    searched_moments = ValueMoments(*(values[is_searched] for values in vars(moments).values()))
    quartiles = np.zeros((*is_searched.shape, len(QUARTILE_COLUMNS)))
    differing_counts = np.zeros(is_searched.shape)
    quartiles[is_searched], tie_counts = search_quartiles(
        run_query, np.flatnonzero(is_searched), searched_moments
    )
    differing_counts[is_searched] = searched_moments.counts - tie_counts
    estimates = np.dstack([moments.means, moments.sds, quartiles])
    return estimates, np.dstack([moments.counts, differing_counts])


def _mask_numbers(cell_counts: np.ndarray) -> np.ndarray:
    """Return a mask (groups,) of the summaries to withhold."""
    is_withheld = has_small_cell(cell_counts)
    is_withheld[CLASS_GROUPS] = add_complementary_groups(
        is_withheld[CLASS_GROUPS],
        cell_counts[CLASS_GROUPS],
        cell_counts[-1] * is_withheld[-1],
        True,
    )
    return is_withheld


def _mask_categories(counts: np.ndarray) -> np.ndarray:
    """Return a mask (groups, categories) of the counts to withhold.

    A category that is rare in one class is withheld in all, or the others would reveal it.
    """
    is_withheld, present_counts = np.zeros(counts.shape, bool), counts.sum(axis=1).round()
    is_withheld[0] = find_suppressed_groups(counts[:1].T)
    classes = 1 + np.flatnonzero(present_counts[CLASS_GROUPS])
    if len(classes):
        is_withheld[classes] = find_suppressed_groups(counts[classes].T, is_withheld[0])
        is_withheld[classes[present_counts[classes].argmin()]] |= has_small_cell(
            present_counts[-1:]
        )
    return is_withheld
