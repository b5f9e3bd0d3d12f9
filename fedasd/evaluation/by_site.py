"""Each site's own metrics, under the small-cell rules."""

from dataclasses import dataclass

import numpy as np

from fedasd.cohort import MIN_CELL_COUNT, find_suppressed_groups
from fedasd.evaluation.estimates import BY_SITE, Estimate
from fedasd.evaluation.local import estimate_local_metrics
from fedasd.evaluation.queries import MetricTotals, ScoreQuery, find_publishable_arms
from fedasd.evaluation.score_store import SITE_BASELINE, load_predictions
from fedasd.federation.parameters import ArraySpec, OneOf, ParameterSpecs, QueryScope
from fedasd.federation.session import QuerySession
from fedasd.federation.site import Site
from fedasd.statistics.label_sums import MAX_LISTED_SITES
from fedasd.study import Study

MAX_RATIO_METRIC = 2.0**24  # also bounds a site's row count
MAX_ERROR_METRIC = 2.0**80  # a larger bound of an interval is reported as undefined
SMALL_SITES_NOTE = (
    f"Sites with under {MIN_CELL_COUNT} test people have no figures of their own, and neither has "
    "any site that would reveal theirs by subtraction."
)


@dataclass(frozen=True)
class SiteMetricSlots:
    """Each site fills its own slot, or leaves it at zero if it does not publish."""

    counts: np.ndarray  # (2, sites, arms): test rows and persons
    intervals: np.ndarray  # (sites, arms, stratum metrics, 3)
    is_defined: np.ndarray  # of each value of `intervals`


@dataclass(frozen=True)
class SiteMetrics(ScoreQuery[SiteMetricSlots], wire_name="SiteMetrics"):
    """A centre's own metrics, only if it has set `publish_own_figures`."""

    site_names: tuple[str, ...]
    inflation: np.ndarray  # (arms,): the factor for each variance

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "site_names", OneOf([scope.site_names])
        yield "inflation", ArraySpec((len(self.arms),))

    def compute(self, site: Site) -> SiteMetricSlots:
        family, predictions = site.study.family, load_predictions(site, self.arms)
        shape = len(self.site_names), len(self.arms)
        counts = np.zeros((2, *shape))
        intervals = np.full((*shape, len(family.stratum_metrics), 3), np.nan)
        if (is_published := find_publishable_arms(site, predictions)).any():
            slot = self.site_names.index(site.name), is_published
            counts[0][slot], counts[1][slot] = len(predictions.labels), predictions.person_count
            intervals[slot] = estimate_local_metrics(
                family, predictions, family.stratum_metrics, self.inflation
            )[is_published]
        is_defined = np.abs(intervals) <= MAX_ERROR_METRIC
        return SiteMetricSlots(counts, np.where(is_defined, intervals, 0), is_defined)

    def bound(self, study: Study) -> float | None:
        return study.family.max_term_sum and MAX_RATIO_METRIC


def estimate_by_site(
    session: QuerySession,
    arms: tuple[str, ...],
    totals: MetricTotals,
    inflation: np.ndarray,
    is_simulated: bool,
) -> tuple[list[Estimate], tuple[str, ...]]:
    """Return the estimates of each site and arm that may be shown, and notes on the others."""
    site_names, family = session.plan.scope.site_names, session.plan.scope.study.family
    if len(site_names) > MAX_LISTED_SITES:
        return [], (f"Figures by site are given for up to {MAX_LISTED_SITES} sites.",)
    silent_counts, person_count = totals.silent_site_counts, totals.counts[2]
    # A lone silent centre's metrics would follow from the total and the other centres'.
    is_listed = (silent_counts < len(site_names)) & (is_simulated | (silent_counts != 1))
    is_listed &= np.array(arms) != SITE_BASELINE
    if not is_listed.any():
        return [], () if is_simulated else (_explain_silence(silent_counts[0], len(site_names)),)
    listed_arms = tuple(np.array(arms)[is_listed].tolist())
    slots = session(SiteMetrics(listed_arms, site_names, inflation[is_listed]))
    row_counts, person_counts = slots.counts
    is_shown = np.array([_find_shown_sites(counts, person_count) for counts in person_counts.T]).T
    intervals = np.where(slots.is_defined, slots.intervals, np.nan)
    estimates = [
        Estimate(
            listed_arms[arm],
            metric.name,
            tuple(interval),
            round(row_counts[site, arm]),
            BY_SITE,
            site_names[site],
        )
        for site, arm in np.argwhere(is_shown)
        for metric, interval in zip(
            family.stratum_metrics, intervals[site, arm].tolist(), strict=True
        )
    ]
    has_hidden_sites = is_simulated and person_counts[is_shown[:, 0], 0].sum() < person_count
    return estimates, (SMALL_SITES_NOTE,) if has_hidden_sites else ()


def _find_shown_sites(person_counts: np.ndarray, total: float) -> np.ndarray:
    """Return a mask of the publishing sites to show. The other sites together are one more cell."""
    cells = np.append(person_counts, total - person_counts.sum())
    is_remainder = np.arange(len(cells)) == len(person_counts)
    return (person_counts > 0) & ~find_suppressed_groups(cells[:, None], is_remainder)[:-1]


def _explain_silence(silent_count: int, site_count: int) -> str:
    reason = (
        "none has both set publish_own_figures and enough people in each confusion cell"
        if silent_count == site_count
        else "one would stay silent, and its figures would follow from the others'"
    )
    return f"The centres' own figures stay with them: {reason}."
