"""One sweep point of `psychometrics`."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fedasd.analyses.analysis import FederationContext, Result
from fedasd.analyses.document import Row
from fedasd.analyses.psychometrics import factors, items, queries
from fedasd.analyses.psychometrics.cutoffs import estimate_cutoffs
from fedasd.analyses.psychometrics.moments import MIN_SIGNAL_TO_NOISE, ItemMoments, summarize_stack
from fedasd.analyses.psychometrics.scale import ITEMS, LABEL, Scale
from fedasd.errors import RequestRejectedError
from fedasd.federation.parameters import QueryScope
from fedasd.federation.plan import PlanEntry
from fedasd.federation.session import QuerySession
from fedasd.statistics.census import Census
from fedasd.statistics.label_sums import can_list_sites
from fedasd.statistics.table_one.noisy import estimate_table_one, plan_noisy_table_one
from fedasd.statistics.table_one.noisy_queries import BoundedValueSums
from fedasd.study import Study
from fedasd.study.seeds import derive_rng

WITHIN_SITES = "within sites"
MIN_COMPLETE_FRACTION = 0.8  # of the persons; a lower one gets a warning


def validate(study: Study) -> None:
    """Reject data that is not a table of items."""
    if study.data.kind != "questionnaire":
        raise RequestRejectedError(
            f"`psychometrics` needs data.kind='questionnaire'; got {study.data.kind!r}."
        )


def plan_queries(scope: QueryScope) -> list[PlanEntry]:
    """Return the entries. A centre's own sums are released only with noise."""
    study, family = scope.study, scope.study.family
    if study.data.features:
        Scale.from_settings(study.data)  # rejects unusable items before any query
    entries = [
        PlanEntry(queries.ItemProducts, 1, 64),
        PlanEntry(queries.AlphaInfluence, 1, 3),
        PlanEntry(queries.ClassItemProducts, int(family.class_count > 1), 10),
        PlanEntry(queries.TotalScoreCounts, int(family.has_positive_class), 10),
    ]
    if not study.is_private:
        return [*entries, PlanEntry(queries.SiteMeanProducts)]
    site_entry = PlanEntry(queries.SiteItemSums, int(can_list_sites(scope)), 8)
    return [*entries, site_entry, *plan_noisy_table_one(5)]


def analyse(session: QuerySession, study: Study, context: FederationContext) -> Result:
    """Estimate the scale's reliability, structure and, with a binary label, cut-offs."""
    scale, census = Scale.from_settings(study.data), context.census
    groups = _release_moments(session, scale, census.labels.has_labels)
    overall = groups["overall"]
    if within_sites := overall and _remove_site_means(session, context, overall):
        groups[WITHIN_SITES] = within_sites
    rows = [_estimate_reliability(name, moments) for name, moments in groups.items()]
    result = Result({"reliability": rows}, cautions=_warn_of_incomplete_responses(overall, census))
    if BoundedValueSums in session.plan:
        result += Result(estimate_table_one(session, census.labels))
    if other_names := [name for name in study.data.features or () if name not in scale.names]:
        result += Result({}, (f"Features that are not items: {', '.join(other_names)}.",))
    if not overall:
        return result
    result += _describe_items(overall, within_sites or overall)
    if census.labels.has_labels and queries.TotalScoreCounts in session.plan:
        result += estimate_cutoffs(session, overall, census.classes.min())
        result += Result({}, cautions=census.totals.detect_scoring_rule() if census.totals else ())
    if within_sites:
        result += Result({}, cautions=_list_site_warnings(overall, within_sites, result))
    return result


def _release_moments(
    session: QuerySession, scale: Scale, has_labels: bool
) -> dict[str, ItemMoments | None]:
    """Return the moments of everyone and of each class, or None for a group that is too small."""
    study = session.plan.scope.study
    rng, release = (
        derive_rng(study.seed, "bootstrap"),
        session.release_statistic(queries.ItemProducts()),
    )
    groups = {
        "overall": ItemMoments.from_products(scale, release.total.values, release.noise_sd, rng)
    }
    if has_labels and queries.ClassItemProducts in session.plan:
        release = session.release_statistic(queries.ClassItemProducts())
        for name, products in zip(study.family.class_names, release.total.values, strict=True):
            groups[name] = ItemMoments.from_products(scale, products, release.noise_sd, rng)
    parameters = np.zeros((1 + study.family.class_count, len(scale.names) + 2))
    for index, moments in enumerate(groups.values()):
        parameters[index] = moments.compute_influence_parameters() if moments else 0
    squares = session(queries.AlphaInfluence(parameters)).values
    return {
        name: moments and replace(moments, variance_inflation=max(total / moments.person_count, 1))
        for (name, moments), total in zip(groups.items(), squares, strict=False)
    }


def _warn_of_incomplete_responses(overall: ItemMoments | None, census: Census) -> tuple[str, ...]:
    if not overall:
        return ("Too few people answered every item. Check data.features and Table 1.",)
    person_count = census.totals.person_count if census.totals else census.labels.person_count
    noise_sd = np.hypot(census.labels.person_count_noise_sd, overall.count_noise_sd)
    if overall.person_count + MIN_SIGNAL_TO_NOISE * noise_sd > MIN_COMPLETE_FRACTION * person_count:
        return ()
    return (
        f"Only {overall.person_count / person_count:.0%} of the people answered every item, and "
        "the others are not scored. If one item causes that, remove it from data.features.",
    )


def _remove_site_means(
    session: QuerySession, context: FederationContext, overall: ItemMoments
) -> ItemMoments | None:
    """Return the moments about each real site's means, or None if there is one site."""
    if queries.SiteItemSums in session.plan:
        release = session.release_statistic(queries.SiteItemSums(context.sites))
        return overall.remove_site_sums(release.total.values, release.noise_sd)
    site = context.pooled_site
    site_count = len(np.unique(site.cohort.sites) if site else context.sites)
    if queries.SiteMeanProducts not in session.plan or site_count == 1:
        return None
    # Dealt clients each hold a part of a site, and so cannot compute its means.
    run_query = site.run_query if site and site.study.federation.clients != "sites" else session
    return overall.remove_site_products(run_query(queries.SiteMeanProducts()).values)


def _estimate_reliability(group: str, moments: ItemMoments | None) -> Row:
    alphas = omegas = np.full(2, np.nan)
    if moments:
        covariances = moments.draw_covariances()[:, ITEMS, ITEMS]
        alphas = _compute_alphas(covariances)
        if factors.Scree.from_moments(moments).factor_count:
            omegas = factors.compute_omega(covariances, factors.fit_common_factor(covariances))
    row = {"group": group, "people": round(moments.person_count) if moments else None}
    return row | summarize_stack("alpha", alphas) | summarize_stack("omega", omegas)


def _compute_alphas(covariances: np.ndarray) -> np.ndarray:
    item_variances = factors.get_variances(covariances).sum(axis=1)
    return factors.compute_alpha(item_variances, covariances.sum(axis=(1, 2)), covariances.shape[1])


def _describe_items(overall: ItemMoments, within_sites: ItemMoments) -> Result:
    """Return items.csv, eigenvalues.csv and, if the items share a factor, loadings.csv."""
    scale, scree = overall.scale, factors.Scree.from_moments(overall)
    covariances = overall.draw_covariances()[:, ITEMS, ITEMS]
    loadings, dif_columns = np.full(covariances.shape[:2], np.nan), None
    scree_columns = {"eigenvalue": scree.eigenvalues, "threshold": scree.thresholds}
    tables = {"eigenvalues": _build_rows(number=range(1, len(scale.names) + 1), **scree_columns)}
    details = {}
    if scree.factor_count:
        loadings = factors.fit_common_factor(covariances)
        dif_columns = items.compute_dif_columns(within_sites)
        correlations = factors.compute_correlations(covariances[:1])[0]
        rotated = factors.fit_factors(correlations, scree.factor_count)
        columns = {f"factor_{number}": values for number, values in enumerate(rotated.T, 1)}
        details["factor_names"] = list(columns)
        tables["loadings"] = _build_rows(
            item=scale.names, **columns, communality=(rotated**2).sum(1)
        )
    columns = items.compute_item_columns(covariances, loadings) | (dif_columns or {})
    tables["items"] = _build_rows(item=scale.names, reversed=scale.is_reversed, **columns)
    warnings = items.list_item_warnings(tables["items"], factors.get_variances(covariances))
    return Result(tables, cautions=tuple(warnings), details=details)


def _list_site_warnings(
    overall: ItemMoments, within_sites: ItemMoments, result: Result
) -> tuple[str, ...]:
    """Warn where a pooled estimate exceeds the whole interval of the one within sites."""
    pooled, within = overall.scatter[:1], within_sites.draw_covariances()
    warnings = []
    if _compute_alphas(pooled[:, ITEMS, ITEMS])[0] > _get_upper_bound(
        _compute_alphas(within[:, ITEMS, ITEMS])
    ):
        warnings.append(
            "Differences between sites raise the overall reliability and the loadings. The "
            f"reliability {WITHIN_SITES} describes people."
        )
    pooled, within = (
        factors.divide_by_variance(stack[:, ITEMS, LABEL].sum(axis=1), stack[:, LABEL, LABEL])
        for stack in (pooled, within)
    )
    if "cutoffs" in result.tables and pooled[0] > _get_upper_bound(within):
        warnings.append(
            "The classes' total scores differ less within sites than overall, so the cut-offs "
            "partly recognise sites, and not people."
        )
    return tuple(warnings)


def _get_upper_bound(stack: np.ndarray) -> float:
    return summarize_stack("value", stack, high=np.inf)["value_high"]


def _build_rows(**columns: Iterable) -> list[Row]:
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
