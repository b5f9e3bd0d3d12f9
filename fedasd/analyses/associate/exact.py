"""Coefficients from exact sums, which equal those of the pooled fit."""

from dataclasses import replace

import numpy as np

from fedasd.analyses.analysis import POOLED_FIT_NOTE, FederationContext
from fedasd.analyses.associate.basis import BASIS_PLAN, DesignMagnitudes, query_design_basis
from fedasd.analyses.associate.curves import add_curves, plan_curves
from fedasd.analyses.associate.estimates import CoefficientEstimates
from fedasd.analyses.associate.meta_analysis import (
    META_ANALYSIS_PLAN,
    SiteFitRunner,
    add_meta_analysis,
)
from fedasd.analyses.associate.mixed import (
    estimate_by_reml,
    plan_mixed_models,
    require_random_sites,
)
from fedasd.analyses.associate.queries import AssociationQuery, AssociationSums, ClusterSums
from fedasd.analyses.associate.small_cells import apply_small_cell_rules, plan_small_cells
from fedasd.data.diagnostics import format_list
from fedasd.data.partition import has_split_groups
from fedasd.federation.parameters import QueryScope
from fedasd.federation.plan import PlanEntry
from fedasd.federation.query import QueryRunner
from fedasd.federation.session import QuerySession
from fedasd.federation.site import DisclosurePolicy
from fedasd.models.batch import FINAL_FOLD
from fedasd.models.least_squares import LeastSquaresFit
from fedasd.statistics.feature_adjustment import CovariateSums, fit_fold_adjustment
from fedasd.statistics.rare_features import FeatureSides, describe_rare_features, query_feature_mask
from fedasd.study import Study
from fedasd.study.design_columns import DesignColumn, list_fixed_columns

MAX_LISTED_TERMS = 10
UNFITTED_FEATURE_NOTE = (
    "Features with no estimate, since too few people have them in some class or cell, or the "
    "model leaves them no residual: {:,}."
)
ALIASING_NOTE = (
    "Coefficients with no estimate for {:,} features, since they are constant, or follow from the "
    "site and the other terms: {}."
)


def plan_exact_estimator(scope: QueryScope) -> list[PlanEntry]:
    """Return the plan entries of `estimate_exactly`."""
    return [
        PlanEntry(FeatureSides, int(scope.layout.table_width > 0)),
        *BASIS_PLAN,
        *plan_small_cells(scope),
        PlanEntry(CovariateSums, int(scope.study.data.adjust != "none")),
        PlanEntry(AssociationSums),
        *(plan_mixed_models(scope) or [PlanEntry(ClusterSums)]),
        *META_ANALYSIS_PLAN,
        plan_curves(scope.study),
    ]


def estimate_exactly(
    session: QuerySession, study: Study, context: FederationContext
) -> CoefficientEstimates:
    """Fit each feature's model, and withhold what is aliased or rests on too few persons."""
    layout, totals, formula = context.layout, context.census.exact_totals, study.formula
    run_query = _select_runner(session, study, context)
    has_real_sites = study.federation.clients == "sites" or run_query is not session
    require_random_sites(study, has_real_sites)
    has_site_terms = formula.has_site_intercepts and has_real_sites
    design_sums = run_query(DesignMagnitudes())
    basis = query_design_basis(run_query, design_sums.magnitudes, has_site_terms)
    means = design_sums.numeric_totals / totals.row_count
    suppression = apply_small_cell_rules(run_query, study, basis.matrix, has_site_terms, means)
    common_mask = query_feature_mask(run_query, totals, layout)
    origin = np.zeros(layout.width)
    if formula.has_baseline:
        origin[: layout.table_width] = totals.feature_means
    adjustment = fit_fold_adjustment(run_query, study, FINAL_FOLD)
    feature_mask = common_mask & suppression.feature_mask
    query = AssociationSums(basis.matrix, has_site_terms, adjustment, origin, feature_mask)

    columns = list_fixed_columns(formula, study.data)
    contrasts = basis.matrix[-len(columns) :]
    sums = run_query(query)
    fit = LeastSquaresFit.from_cross_products(sums)
    estimate_contrasts = estimate_by_reml if formula.random_terms else _estimate_by_least_squares
    estimates = estimate_contrasts(run_query, study, context, query, fit, contrasts)

    is_fitted = ~np.isnan(fit.residual_variance)
    is_estimable = fit.find_estimable(contrasts) & basis.is_estimable[-len(columns) :]
    notes = [POOLED_FIT_NOTE] * (run_query is not session)
    notes += [*describe_rare_features(common_mask, layout), *suppression.notes]
    if unfitted_count := np.count_nonzero(common_mask & ~is_fitted):
        notes.append(UNFITTED_FEATURE_NOTE.format(unfitted_count))
    notes += _describe_aliasing(~is_estimable[is_fitted], columns)
    values = estimates.estimates + np.outer(origin, [not column.term for column in columns])
    is_shown = is_fitted[:, None] & is_estimable & suppression.coefficient_mask
    site_count = int(sums.intercepts.max()) if has_site_terms else 0
    estimates = replace(
        estimates,
        row_counts=suppression.row_counts,
        estimates=np.where(is_shown, values, np.nan),
        notes=(*notes, *estimates.notes),
        details={"site_terms": site_count} | estimates.details,
    )
    site_names = _list_real_sites(study, context)
    runner = SiteFitRunner(run_query, query, suppression.cell_partition, site_names)
    estimates = add_meta_analysis(runner, study, context, estimates)
    return add_curves(run_query, study, context, estimates, means, suppression.sides)


def _list_real_sites(study: Study, context: FederationContext) -> tuple[str, ...]:
    site = context.pooled_site
    return site.cohort.site_names if site and study.federation.clients != "sites" else context.sites


def _select_runner(session: QuerySession, study: Study, context: FederationContext) -> QueryRunner:
    """Query the pooled rows if simulated clients split the real sites or their persons."""
    site = context.pooled_site
    if not site or not np.ptp(site.cohort.sites):
        return session
    is_split = study.federation.clients != "sites" or has_split_groups(site.cohort, study)
    return replace(site, disclosure=DisclosurePolicy.SIMULATED).run_query if is_split else session


def _estimate_by_least_squares(
    run_query: QueryRunner,
    study: Study,
    context: FederationContext,
    query: AssociationQuery,
    fit: LeastSquaresFit,
    contrasts: np.ndarray,
) -> CoefficientEstimates:
    """Return the `contrasts` of `fit`, with errors clustered by person where persons repeat."""
    covariance, degrees_of_freedom = fit.covariance, np.maximum(fit.degrees_of_freedom, 1)
    if is_clustered := context.census.exact_totals.has_repeated_persons:
        scores = run_query(ClusterSums(**vars(query), coefficients=fit.coefficients))
        # The small-sample factor of Stata and statsmodels.
        factors = (fit.row_counts - 1) / degrees_of_freedom
        degrees_of_freedom = np.maximum(scores.person_counts - 1, 1)
        factors *= scores.person_counts / degrees_of_freedom
        covariance = factors[:, None, None] * (fit.inverse @ scores.score_products @ fit.inverse)
    return CoefficientEstimates(
        row_counts=fit.row_counts,
        estimates=fit.coefficients @ contrasts.T,
        covariance=contrasts @ covariance @ contrasts.T,
        degrees_of_freedom=np.outer(degrees_of_freedom, np.ones(len(contrasts))),
        feature_sds=np.sqrt(fit.residual_variance),
        details={"is_clustered": is_clustered},
    )


def _describe_aliasing(is_aliased: np.ndarray, columns: list[DesignColumn]) -> list[str]:
    """Return a note on the coefficients that `is_aliased` (features, columns) marks, if any."""
    names = [repr(columns[index].name) for index in np.flatnonzero(is_aliased.any(axis=0))]
    feature_count = np.count_nonzero(is_aliased.any(axis=1))
    return (
        [ALIASING_NOTE.format(feature_count, format_list(names, MAX_LISTED_TERMS))] if names else []
    )
