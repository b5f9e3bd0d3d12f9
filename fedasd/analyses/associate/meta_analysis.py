"""DerSimonian and Laird's meta-analysis of the sites' own estimates of the main coefficient."""

from dataclasses import dataclass, replace

import numpy as np

from fedasd.analyses.analysis import FederationContext
from fedasd.analyses.associate.estimates import (
    CoefficientEstimates,
    MetaAnalysis,
    get_main_column_index,
)
from fedasd.analyses.associate.meta_queries import (
    MAX_FEATURES_BY_SITE,
    MIN_SITE_DEGREES_OF_FREEDOM,
    SiteEstimateCounts,
    SiteEstimates,
    SiteEstimateSums,
    SiteFitCounts,
)
from fedasd.analyses.associate.queries import AssociationQuery
from fedasd.analyses.associate.small_cells import CellPartition
from fedasd.analyses.document import Row
from fedasd.cohort import MIN_CELL_COUNT
from fedasd.data.partition import has_split_groups
from fedasd.federation.plan import PlanEntry
from fedasd.federation.query import QueryRunner
from fedasd.statistics.random_effects import MIN_SITES_FOR_I_SQUARED, MIN_SITES_FOR_RANDOM_EFFECTS
from fedasd.study import Study
from fedasd.study.design_columns import list_fixed_columns
from fedasd.tabulation import divide_or_nan

META_ANALYSIS_PLAN = (
    PlanEntry(SiteEstimateCounts),
    PlanEntry(SiteEstimateSums, 2),
    PlanEntry(SiteEstimates),
)
SITE_TABLE = "associations_by_site"
FEW_SITES_REASON = f"it needs {MIN_SITES_FOR_I_SQUARED} sites (data.site), and the data has {{}}"
FEW_ESTIMATES_REASON = (
    f"under {MIN_SITES_FOR_I_SQUARED} sites have an estimate of their own, which needs the term to "
    f"vary there and {MIN_SITE_DEGREES_OF_FREEDOM} more people than coefficients"
)
DISCLOSURE_REASON = (
    f"with under {MIN_SITES_FOR_RANDOM_EFFECTS} sites its sums could be solved for each site's "
    f"estimate, and a site has not set publish_own_figures or has a cell of under {MIN_CELL_COUNT} "
    "people"
)
SHARED_PERSONS_NOTE = (
    "Some people have rows at several sites. The meta-analysis takes the sites as independent, so "
    "its intervals are too narrow if those people are many."
)


@dataclass(frozen=True)
class SiteFitRunner:
    """Runs the queries about the sites' own fits, with the parameters that they share."""

    run_query: QueryRunner
    query: AssociationQuery
    cell_partition: CellPartition
    site_names: tuple[str, ...]  # of the real sites

    def build_parameters(self, feature_indices: np.ndarray) -> Row:
        """Return the fields of a `SiteFitQuery` for the features at `feature_indices`."""
        feature_mask = np.isin(np.arange(len(self.query.feature_mask)), feature_indices)
        return vars(self.query) | {
            "feature_mask": feature_mask,
            "cell_partition": self.cell_partition,
        }


def add_meta_analysis(
    runner: SiteFitRunner, study: Study, context: FederationContext, pooled: CoefficientEstimates
) -> CoefficientEstimates:
    """Return `pooled` with a meta-analysis of each feature whose main coefficient it shows.

    `details` gains the reasons why features have none, by their number.
    """
    site_names, width = runner.site_names, len(pooled.estimates)
    main_index = get_main_column_index(list_fixed_columns(study.formula, study.data))
    variances = pooled.covariance[:, main_index, main_index]
    indices = np.flatnonzero(~np.isnan(pooled.estimates[:, main_index]) & (variances > 0))
    if len(site_names) < MIN_SITES_FOR_I_SQUARED or not len(indices):
        omissions = {FEW_SITES_REASON.format(len(site_names)): len(indices)}
        return replace(pooled, details=pooled.details | {"meta_omissions": omissions})
    scales = np.sqrt(variances[indices])
    order = np.argsort(-np.abs(pooled.estimates[indices, main_index]) / scales, kind="stable")
    is_strongest = np.isin(np.arange(len(indices)), order[:MAX_FEATURES_BY_SITE])
    counts = runner.run_query(
        SiteEstimateCounts(
            **runner.build_parameters(indices), site_names=site_names, is_strongest=is_strongest
        )
    )
    is_compared = counts.estimate_counts >= MIN_SITES_FOR_I_SQUARED
    is_protected = counts.estimate_counts >= MIN_SITES_FOR_RANDOM_EFFECTS
    is_combined = is_protected | is_compared & (counts.publishable_counts == counts.estimate_counts)

    columns = np.full((5, width), np.nan)
    if is_compared.any():
        columns[:, indices[is_compared]] = _combine_estimates(
            runner, indices[is_compared], scales[is_compared], is_combined[is_compared]
        )
    is_listed = _select_listed_sites(counts, is_strongest) & is_combined[is_strongest]
    tables = {}
    if is_listed.any():
        rows = _build_site_rows(runner, context, indices[is_strongest], is_listed, counts)
        tables[SITE_TABLE] = rows
    site = context.pooled_site
    is_dependent = bool(site and is_combined.any() and has_split_groups(site.cohort, study))
    site_count = int(counts.present_counts.max())
    omissions = {
        FEW_ESTIMATES_REASON: int(np.sum(~is_compared)),
        DISCLOSURE_REASON: int(np.sum(is_compared & ~is_combined)),
    }
    return replace(
        pooled,
        notes=(*pooled.notes, *[SHARED_PERSONS_NOTE] * is_dependent),
        meta_analysis=MetaAnalysis(*columns),
        details=pooled.details | {"meta_omissions": omissions, "real_site_count": site_count},
        tables=pooled.tables | tables,
    )


def _combine_estimates(
    runner: SiteFitRunner, indices: np.ndarray, scales: np.ndarray, is_combined: np.ndarray
) -> list[np.ndarray]:
    """Return the fields of `MetaAnalysis` for the features at `indices`."""
    query = SiteEstimateSums(
        **runner.build_parameters(indices),
        scales=scales,
        between_site_variances=np.zeros(len(indices)),
        is_first_round=True,
        has_random_effects=is_combined,
        requires_consent=len(runner.site_names) < MIN_SITES_FOR_RANDOM_EFFECTS,
    )
    fixed_effect = runner.run_query(query)
    between_site_variances = np.where(is_combined, fixed_effect.between_site_variance, 0)
    estimates = variances = np.full(len(indices), np.nan)
    if is_combined.any():
        query = replace(query, between_site_variances=between_site_variances, is_first_round=False)
        sums = runner.run_query(query)
        variances = divide_or_nan(1, sums.weights)
        estimates = sums.estimates * variances
    return [
        scales * estimates,
        scales * np.sqrt(variances),
        np.where(is_combined, scales**2 * between_site_variances, np.nan),
        fixed_effect.i_squared,
        fixed_effect.site_count,
    ]


def _select_listed_sites(counts: SiteFitCounts, is_strongest: np.ndarray) -> np.ndarray:
    """Return a mask (sites, strongest features) of the estimates that may be requested.

    Subtraction gives the sums over the unlisted sites. So if there is any such site, the smallest
    others are withheld until those sums cannot be solved.
    """
    is_publishable = counts.person_counts > 0
    publishable_counts = is_publishable.sum(axis=0)
    unlisted_counts = counts.estimate_counts[is_strongest] - publishable_counts
    is_complete = counts.present_counts[is_strongest] == publishable_counts
    complement_counts = np.where(is_complete, 0, MIN_SITES_FOR_RANDOM_EFFECTS - unlisted_counts)
    sizes = np.where(is_publishable, counts.person_counts, np.inf)
    ranks = sizes.argsort(axis=0, kind="stable").argsort(axis=0)
    return is_publishable & (ranks >= complement_counts)


def _build_site_rows(
    runner: SiteFitRunner,
    context: FederationContext,
    indices: np.ndarray,
    is_listed: np.ndarray,
    counts: SiteFitCounts,
) -> list[Row]:
    """Query the estimates that `is_listed` (sites, indices) marks, for associations_by_site.csv."""
    site_names, feature_names = runner.site_names, context.layout.feature_names
    slots = runner.run_query(
        SiteEstimates(
            **runner.build_parameters(indices), site_names=site_names, is_requested=is_listed
        )
    )
    return [
        {
            "feature": feature_names[indices[column]],
            "site": site_names[site],
            "people": int(counts.person_counts[site, column]),
            "estimate": float(slots.estimates[site, column]),
            "se": float(slots.standard_errors[site, column]),
        }
        for column, site in np.argwhere(is_listed.T)
    ]
