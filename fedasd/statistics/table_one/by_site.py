"""An exact Table 1 by site. Each site summarises its own persons, if it may publish its figures."""

from dataclasses import dataclass

import numpy as np

from fedasd.cohort import MIN_CELL_COUNT, find_suppressed_groups
from fedasd.federation.parameters import OneOf, ParameterSpecs, QueryScope
from fedasd.federation.query import Query
from fedasd.federation.session import QuerySession
from fedasd.federation.site import Site
from fedasd.statistics.census import is_publishing_site
from fedasd.statistics.table_one.exact import (
    COUNT_DECIMALS,
    NUMBER_COLUMNS,
    summarize_categories,
    summarize_numbers,
)
from fedasd.statistics.table_one.persons import PersonRows
from fedasd.statistics.table_one.quartiles import compute_quartiles
from fedasd.statistics.table_one.rows import Row, Summaries, build_group_rows
from fedasd.statistics.table_one.small_cells import (
    MIN_QUARTILE_COUNT,
    NUMERIC_CELL_COUNT,
    add_complementary_groups,
    has_small_cell,
)
from fedasd.statistics.table_one.variables import Variable, get_slot_slices, list_site_variables


@dataclass(frozen=True)
class SiteSummarySlots:
    """Each site fills its own slots with what it publishes, and leaves the others at zero.

    Each variable's cell counts, as `small_cells` defines them, follow those of the previous one.
    """

    person_counts: np.ndarray  # (sites + 1,): the last sums the sites that publish nothing
    cell_counts: np.ndarray  # (sites + 1, cells): the last sums the counts that are not published
    present_counts: np.ndarray  # (sites, variables)
    estimates: np.ndarray  # (sites, variables, NUMBER_COLUMNS)


@dataclass(frozen=True)
class SiteSummaries(Query[SiteSummarySlots], wire_name="SiteSummaries"):
    """A centre's own Table 1 without its small cells, only if it has set `publish_own_figures`."""

    site_names: tuple[str, ...]

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "site_names", OneOf([scope.site_names])

    def compute(self, site: Site) -> SiteSummarySlots:
        cohort, site_count = site.cohort, len(self.site_names)
        variables = list_site_variables(site.study, cohort.layout)
        persons, cell_slices = (
            PersonRows.from_keys(cohort.persons),
            get_slot_slices(variables, NUMERIC_CELL_COUNT),
        )
        slots = SiteSummarySlots(
            np.zeros(site_count + 1),
            np.zeros((site_count + 1, cell_slices[-1].stop)),
            np.zeros((site_count, len(variables))),
            np.zeros((site_count, len(variables), len(NUMBER_COLUMNS))),
        )
        is_publishing, slot = is_publishing_site(site), self.site_names.index(site.name)
        slots.person_counts[slot if is_publishing else -1] = persons.person_count
        for index, variable in enumerate(variables):
            counts, estimates = _summarize_persons(variable, persons, variable.get_values(cohort))
            is_published = is_publishing and not has_small_cell(counts)
            slots.cell_counts[slot if is_published else -1, cell_slices[index]] = counts
            if is_publishing:
                slots.present_counts[slot, index] = (
                    counts.sum() if variable.categories else counts[0]
                )
            if is_published:
                slots.estimates[slot, index] = estimates
        return slots


def build_site_table(session: QuerySession) -> list[Row]:
    """Return the rows of table1_by_site.csv, for the sites that may be listed."""
    scope = session.plan.scope
    slots = session(SiteSummaries(scope.site_names))
    sizes = slots.person_counts[:-1].astype(int).tolist()
    is_remainder = np.arange(len(slots.person_counts)) == len(sizes)
    is_hidden = find_suppressed_groups(slots.person_counts[:, None], is_remainder)[:-1]
    listed_sites = np.flatnonzero(np.greater(sizes, 0) & ~is_hidden).tolist()
    site_sizes = {scope.site_names[site]: sizes[site] for site in listed_sites}
    variables, rows = list_site_variables(scope.study, scope.layout), []
    for index, cells in enumerate(get_slot_slices(variables, NUMERIC_CELL_COUNT)):
        variable, counts = variables[index], slots.cell_counts[:, cells].round(COUNT_DECIMALS)
        if counts.any() or not variable.is_optional:
            is_withheld = add_complementary_groups(
                is_hidden | ~counts[:-1].any(axis=1),
                counts[:-1],
                counts[-1],
                not variable.categories,
            )
            summaries = _summarize_sites(variable, index, slots, counts[:-1], is_withheld)
            summaries = {
                category: [site_summaries[site] for site in listed_sites]
                for category, site_summaries in summaries.items()
            }
            rows += build_group_rows("site", variable, site_sizes, summaries)
    return rows


def _summarize_persons(
    variable: Variable, persons: PersonRows, row_values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cell counts, and those of `NUMBER_COLUMNS` for which there are enough persons."""
    estimates = np.zeros(len(NUMBER_COLUMNS))
    if variable.categories:
        counts = persons.count_categories(row_values, len(variable.categories))
        return counts.round(COUNT_DECIMALS), estimates
    values = persons.list_values(row_values)
    if len(values) < MIN_CELL_COUNT:
        return np.array([len(values), 0]), estimates
    quartiles, tie_count = compute_quartiles(values)
    estimates[:2] = values.mean(), values.std(ddof=1) * (tie_count < len(values))
    estimates[2:] = quartiles * (len(values) >= MIN_QUARTILE_COUNT)
    return np.array([len(values), len(values) - tie_count]), estimates


def _summarize_sites(
    variable: Variable,
    index: int,
    slots: SiteSummarySlots,
    counts: np.ndarray,
    is_withheld: np.ndarray,
) -> Summaries:
    sizes, present_counts = slots.person_counts.astype(int).tolist(), slots.present_counts[:, index]
    if not variable.categories:
        return summarize_numbers(sizes, present_counts, slots.estimates[:, index], is_withheld)
    is_withheld = np.broadcast_to(is_withheld[:, None], counts.shape)
    return summarize_categories(variable, sizes, present_counts, counts, is_withheld)
