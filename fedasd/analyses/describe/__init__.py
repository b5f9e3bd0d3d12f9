"""The analysis `describe`: Table 1 alone."""

from fedasd.analyses.analysis import FederationContext, Result
from fedasd.analyses.describe.presentation import methods, page, summary
from fedasd.federation.parameters import QueryScope
from fedasd.federation.plan import PlanEntry
from fedasd.federation.session import QuerySession
from fedasd.statistics.label_sums import MAX_LISTED_SITES, can_list_sites
from fedasd.statistics.table_one.by_site import SiteSummaries, build_site_table
from fedasd.statistics.table_one.noisy import estimate_table_one, plan_noisy_table_one
from fedasd.statistics.table_one.noisy_queries import BoundedValueSums
from fedasd.statistics.table_one.rows import SITE_TABLE
from fedasd.study import Study

__all__ = ["analyse", "methods", "page", "plan_queries", "summary"]


def plan_queries(scope: QueryScope) -> list[PlanEntry]:
    """Return the entries beyond the exact Table 1, which every exact study has in its plan."""
    study, can_list = scope.study, can_list_sites(scope)
    if study.is_private:
        return plan_noisy_table_one(1, is_by_site=can_list and bool(study.analysis.by_site))
    return [PlanEntry(SiteSummaries)] if can_list and study.analysis.by_site is not False else []


def analyse(session: QuerySession, study: Study, context: FederationContext) -> Result:
    """Estimate a private Table 1, or add the table by site to an exact one."""
    notes = _explain_omitted_sites(session, context)
    if BoundedValueSums in session.plan:
        return Result(estimate_table_one(session, context.census.labels), notes)
    if notes or SiteSummaries not in session.plan:
        return Result({}, notes)
    return Result({SITE_TABLE: build_site_table(session)})


def _explain_omitted_sites(session: QuerySession, context: FederationContext) -> tuple[str, ...]:
    """Return why there is no table by site, if there is none and the user could expect one."""
    study, site_count, reason = session.plan.scope.study, len(context.sites), None
    if study.federation.clients != "sites" or study.analysis.by_site is False:
        return ()
    if site_count > MAX_LISTED_SITES:
        reason = f"there are over {MAX_LISTED_SITES} sites"
    elif site_count == 1:
        reason = "the data has one site" if study.analysis.by_site else None
    elif study.is_private and not study.analysis.by_site:
        reason = "it takes a third of the privacy budget. To have it, set analysis.by_site=true"
    elif not study.is_private and not context.is_simulated:
        reason = context.census.explain_silence(site_count)
    return (f"Table 1 is not given by site, since {reason}.",) if reason else ()
