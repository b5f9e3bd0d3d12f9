"""The sites at which nobody has a value of a feature."""

from dataclasses import dataclass

import numpy as np

from fedasd.cohort import Cohort
from fedasd.data.diagnostics import format_list
from fedasd.data.folds import group_rows, list_present_sites
from fedasd.federation.parameters import OneOf, ParameterSpecs, QueryScope
from fedasd.federation.plan import PlanEntry
from fedasd.federation.query import Query
from fedasd.federation.session import QuerySession
from fedasd.federation.site import Site
from fedasd.statistics.census import Census, find_absent_features, is_publishing_site
from fedasd.statistics.label_sums import can_list_sites
from fedasd.statistics.table_one.variables import Variable, list_feature_variables
from fedasd.study import Study
from fedasd.study.seeds import normalize_site_name

MAX_LISTED_PATTERNS, MAX_LISTED_FEATURES, MAX_NAMED_SITES = 6, 10, 20
PRIVATE_NOTE = (
    "A private study cannot tell which centres lack a feature altogether. Each steward sees their "
    "own in `fedasd centre approve`."
)


@dataclass(frozen=True)
class AbsenceSlots:
    """Each site fills its own slot, or leaves it at zero if it does not publish."""

    is_absent: np.ndarray  # (sites, table width)


@dataclass(frozen=True)
class AbsentFeatures(Query[AbsenceSlots], wire_name="AbsentFeatures"):
    """The features that nobody at a centre has, only if it has set `publish_own_figures`."""

    site_names: tuple[str, ...]

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "site_names", OneOf([scope.site_names])

    def compute(self, site: Site) -> AbsenceSlots:
        is_absent = np.zeros((len(self.site_names), site.cohort.layout.table_width))
        if is_publishing_site(site):
            is_absent[self.site_names.index(site.name)] = mark_absent_features(site.cohort)
        return AbsenceSlots(is_absent)

    def bound(self, study: Study) -> float:
        return 1.0


def plan_absent_features(scope: QueryScope) -> PlanEntry:
    """Return the entry of `AbsentFeatures`, which has no calls unless it can name a site."""
    return PlanEntry(AbsentFeatures, int(can_list_sites(scope) and scope.layout.table_width > 0))


def mark_absent_features(cohort: Cohort, rows: np.ndarray | slice = np.s_[:]) -> np.ndarray:
    """Return a mask (table width,) of the features that none of one site's `rows` has."""
    is_present = ~np.isnan(cohort.features[rows, : cohort.layout.table_width])
    return find_absent_features(is_present, cohort.persons[rows])


def describe_absent_features(
    session: QuerySession, census: Census, pooled_site: Site | None
) -> list[str]:
    """Return one message that says which sites lack which features, if any do.

    It needs `pooled_site` or the exact counts of `census`.
    """
    scope = session.plan.scope
    if pooled_site and AbsentFeatures not in session.plan:
        return describe_pooled_absences(scope.study, pooled_site.cohort)
    site_names, lacking_counts = scope.site_names, census.exact_totals.lacking_site_counts
    is_absent = np.zeros((len(site_names), len(lacking_counts)), bool)
    reason = None if pooled_site else census.explain_silence(len(site_names))
    if lacking_counts.any() and not reason and AbsentFeatures in session.plan:
        is_absent = session(AbsentFeatures(site_names)).is_absent > 0
    variables = list_feature_variables(scope.study.data, scope.layout)
    messages = _format_absences(variables, site_names, is_absent, lacking_counts)
    if (lacking_counts == is_absent.sum(axis=0)).all():
        return messages
    reason = reason or "they have not set publish_own_figures"
    return [f"{message} Centres go unnamed, since {reason}." for message in messages]


def describe_pooled_absences(study: Study, cohort: Cohort) -> list[str]:
    """Return the message of `describe_absent_features`, for rows that this process holds."""
    site_rows = {cohort.site_names[site]: rows for site, rows in group_rows(cohort.sites)}
    if len(site_rows) == 1:
        return []
    is_absent = np.array([mark_absent_features(cohort, rows) for rows in site_rows.values()])
    variables = list_feature_variables(study.data, cohort.layout)
    return _format_absences(variables, tuple(site_rows), is_absent, is_absent.sum(axis=0))


def describe_empty_features(study: Study, cohort: Cohort) -> list[str]:
    """Return a message that names the features which nobody in one centre's `cohort` has."""
    is_absent = mark_absent_features(cohort)
    names = [
        repr(variable.name)
        for variable in list_feature_variables(study.data, cohort.layout)
        if is_absent[variable.feature_indices[0]]
    ]
    return (
        [f"Missing for everyone here: {format_list(names, MAX_LISTED_FEATURES)}."] if names else []
    )


def describe_unused_sites(pooled_site: Site) -> list[str]:
    """Return a message that names the sites with no usable row, other than data.exclude's."""
    cohort, excluded_names = pooled_site.cohort, pooled_site.study.data.exclude
    expected_keys = set(map(normalize_site_name, (*list_present_sites(cohort), *excluded_names)))
    names = [name for name in cohort.site_names if normalize_site_name(name) not in expected_keys]
    if not names:
        return []
    return [
        f"Every row of {format_list(names, MAX_NAMED_SITES)} was left out, so the results describe "
        "only the other sites. `fedasd check` gives the reasons."
    ]


def _format_absences(
    variables: list[Variable],
    site_names: tuple[str, ...],
    is_absent: np.ndarray,
    lacking_counts: np.ndarray,
) -> list[str]:
    """Return a message with one clause for the features that the same sites lack.

    `is_absent` (sites, width) marks those of the `lacking_counts` (width,) sites that are named.
    """
    names_by_pattern: dict[tuple[int, tuple[str, ...]], list[str]] = {}
    for variable in variables:
        if lacking_counts[index := variable.feature_indices[0]]:
            named_sites = sorted(site_names[site] for site in np.flatnonzero(is_absent[:, index]))
            pattern = int(lacking_counts[index]), tuple(named_sites)
            names_by_pattern.setdefault(pattern, []).append(repr(variable.name))
    patterns = sorted(names_by_pattern, key=lambda pattern: -pattern[0])
    clauses = [
        f"{format_list(names_by_pattern[count, sites], MAX_LISTED_FEATURES)} at {count} of "
        f"{len(site_names)} sites{f' ({format_list(sites, MAX_NAMED_SITES)})' if sites else ''}"
        for count, sites in patterns[:MAX_LISTED_PATTERNS]
    ]
    if omitted_patterns := patterns[MAX_LISTED_PATTERNS:]:
        omitted_count = sum(len(names_by_pattern[pattern]) for pattern in omitted_patterns)
        clauses.append(f"and {omitted_count} more at some sites")
    return [f"Missing for everyone: {'; '.join(clauses)}."] if clauses else []
