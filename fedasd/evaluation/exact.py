"""Evaluation from exact sums, for any family."""

from dataclasses import dataclass

import numpy as np

from fedasd.cohort import MIN_CELL_COUNT
from fedasd.evaluation.by_site import SiteMetrics, estimate_by_site
from fedasd.evaluation.estimates import LEAD, Estimate, PerformanceReport
from fedasd.evaluation.intervals import compute_variance_inflation, compute_wald_interval
from fedasd.evaluation.local import compute_intervals
from fedasd.evaluation.queries import (
    InfluenceProducts,
    MetricCovariance,
    MetricSums,
    MetricTotals,
    RankMoments,
)
from fedasd.evaluation.score_store import SITE_BASELINE
from fedasd.evaluation.subgroups import SUBGROUP_BIN_COUNT, build_subgroup_estimates
from fedasd.evaluation.term_sums import split_blocks
from fedasd.families import Family
from fedasd.families.metrics import TermGrid, TermSums, get_metric_names
from fedasd.families.score_histograms import BIN_COUNT, compute_auc
from fedasd.federation.parameters import SubsetOf
from fedasd.federation.plan import PlanEntry
from fedasd.federation.session import QuerySession
from fedasd.statistics.label_sums import LabelSummary
from fedasd.tabulation import divide_or_nan


@dataclass(frozen=True)
class TrainingScoreCounts:
    """The first arm's training rows by class and score, over all its folds."""

    histogram: np.ndarray  # (2, bins)
    similar_arms: tuple[str, ...] = ()  # other arms that overfit as much


def plan_exact_evaluation(family: Family, arms: tuple[str, ...]) -> list[PlanEntry]:
    """Return the plan entries of `evaluate_predictions` for any of `arms`."""
    specs = {"arms": SubsetOf(arms)}
    omission_note = "A private study gives no tables by site or subgroup."
    return [
        PlanEntry(RankMoments, int(family.ranked_class_count > 0), parameter_specs=specs),
        PlanEntry(MetricSums, parameter_specs=specs, omission_note=omission_note),
        PlanEntry(MetricCovariance, parameter_specs=specs),
        PlanEntry(SiteMetrics, parameter_specs=specs),
    ]


def evaluate_predictions(
    session: QuerySession,
    arms: tuple[str, ...],
    labels: LabelSummary,
    is_simulated: bool,
    training_scores: TrainingScoreCounts | None = None,
) -> PerformanceReport:
    """Evaluate the sites' stored scores of `arms`, and compare each arm with the first."""
    scope = session.plan.scope
    family, grid = scope.study.family, TermGrid(BIN_COUNT, labels.mean, labels.sd)
    if RankMoments in session.plan:
        grid = grid.fit_rank_bins(session(RankMoments(arms)).moment_sums)
    totals = session(MetricSums(arms, grid, len(scope.site_names)))
    products = session(
        MetricCovariance(arms, grid, totals.terms, totals.within_site, totals.subgroup_terms)
    )
    sums = split_blocks(family, totals.terms, BIN_COUNT)
    values = _compute_values(family, arms, sums, totals)
    inflation = _compute_inflation(arms, scope.fold_count, values, training_scores)
    site_estimates, notes = estimate_by_site(session, arms, totals, inflation, is_simulated)
    estimates = [
        *_estimate_overall(family, arms, sums, values, totals, products, inflation),
        *_estimate_leads(family, arms, values, products, scope.fold_count),
        *_estimate_subgroups(family, arms[0], totals, products, inflation[0]),
        *site_estimates,
    ]
    arm_sums = [{name: block[index] for name, block in sums.items()} for index in range(len(arms))]
    is_bin_shown = totals.curve_person_counts >= MIN_CELL_COUNT
    curves = {
        arm: family.build_curves(arm_sums[index], is_bin_shown[index])
        for index, arm in enumerate(arms)
        if arm != SITE_BASELINE
    }
    details = family.summarize_model(arm_sums[0], is_bin_shown[0]) | {
        "tested_people": round(totals.counts[1]),
        "widening": float(np.sqrt(inflation[0])),
        "reversed_sites": round(float(totals.reversed_site_count)),
    }
    return PerformanceReport(estimates, curves, details, notes)


def _compute_values(
    family: Family, arms: tuple[str, ...], sums: TermSums, totals: MetricTotals
) -> dict[str, np.ndarray]:
    """Return each metric's values, shaped (arms,)."""
    metric, within_site = family.within_site_metric, divide_or_nan(*totals.within_site)
    # Within a site, the site baseline's scores differ only by fold, so its value is known.
    within_site[(np.array(arms) == SITE_BASELINE) & ~np.isnan(within_site)] = metric.chance_value
    return family.compute_metrics(sums, get_metric_names(family.metrics)) | {
        metric.name: within_site
    }


def _compute_inflation(
    arms: tuple[str, ...],
    fold_count: int,
    values: dict[str, np.ndarray],
    training_scores: TrainingScoreCounts | None,
) -> np.ndarray:
    """Return each arm's factor for its variances. Without training scores, it is the largest."""
    inflation = np.full(len(arms), compute_variance_inflation(fold_count))
    if training_scores:
        training_auc = float(compute_auc(training_scores.histogram))
        is_measured = np.isin(arms, (arms[0], *training_scores.similar_arms))
        inflation[is_measured] = compute_variance_inflation(
            fold_count, training_auc, values["auc"][0]
        )
    return inflation


def _estimate_overall(
    family: Family,
    arms: tuple[str, ...],
    sums: TermSums,
    values: dict[str, np.ndarray],
    totals: MetricTotals,
    products: InfluenceProducts,
    inflation: np.ndarray,
) -> list[Estimate]:
    metrics = *family.pooled_metrics, family.within_site_metric
    variances = products.covariance.diagonal(axis1=1, axis2=2)
    row_count, person_count, _ = totals.counts
    intervals = compute_intervals(family, metrics, sums, values, variances, person_count, inflation)
    if SITE_BASELINE in arms:
        known_interval = intervals[arms.index(SITE_BASELINE), -1]
        known_interval[:] = known_interval[0]
    return [
        Estimate(arm, metric.name, tuple(interval), round(row_count))
        for arm, arm_intervals in zip(arms, intervals.tolist(), strict=True)
        for metric, interval in zip(metrics, arm_intervals, strict=True)
    ]


def _estimate_leads(
    family: Family,
    arms: tuple[str, ...],
    values: dict[str, np.ndarray],
    products: InfluenceProducts,
    fold_count: int,
) -> list[Estimate]:
    """Return the paired differences between the first arm and each arm."""
    metrics = *family.pooled_metrics, family.within_site_metric
    inflation, estimates = compute_variance_inflation(fold_count), []
    for metric, covariance in zip(metrics, products.covariance, strict=True):
        differences = values[metric.name][0] - values[metric.name]
        variances = covariance[0, 0] + covariance.diagonal() - 2 * covariance[0]
        for arm, difference, variance in zip(arms, differences, variances, strict=True):
            interval = compute_wald_interval(difference, variance * inflation)
            estimates.append(Estimate(arm, metric.name, interval, None, LEAD))
    return estimates


def _estimate_subgroups(
    family: Family, arm: str, totals: MetricTotals, products: InfluenceProducts, inflation: float
) -> list[Estimate]:
    metrics, person_counts = family.stratum_metrics, totals.subgroup_person_counts
    sums = split_blocks(family, totals.subgroup_terms, SUBGROUP_BIN_COUNT)
    values = family.compute_metrics(sums, get_metric_names(metrics))
    intervals = compute_intervals(
        family, metrics, sums, values, products.subgroup_variance, person_counts.sum(1), inflation
    )
    return build_subgroup_estimates(
        family, arm, intervals, totals.subgroup_row_counts, person_counts
    )
