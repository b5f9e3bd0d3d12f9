"""Evaluation of one model from noisy sums, for any family."""

from dataclasses import dataclass, replace

import numpy as np

from fedasd.evaluation.estimates import Estimate, PerformanceReport
from fedasd.evaluation.noisy_queries import (
    MAX_LOG_DISTANCE,
    HeldOutTerms,
    ModelStatistic,
    ScoreDispersion,
    ScoredModel,
    SiteScoreSums,
)
from fedasd.families.noisy_terms import NoisyTerms, SiteAdjustment
from fedasd.federation.parameters import QueryScope
from fedasd.federation.plan import PlanEntry
from fedasd.federation.session import QuerySession
from fedasd.federation.statistic import Population
from fedasd.statistics.shrinkage import compute_limit_widening, compute_posterior_mean
from fedasd.statistics.standardization import Window

SD_PER_GEOMETRIC_MEAN = 1.887  # of the distances from a normal distribution's centre
SITE_WINDOW_SDS = 2.0
MAX_SITE_NOISE = 0.2  # in a typical site's count, as a fraction, for a metric within sites
MIN_WITHIN_SD_FRACTION = 0.35
NO_WITHIN_SITE_NOTE = (
    "The sites are too small at this ε to compare people within them, so the metrics also reward "
    "telling the sites apart."
)


@dataclass(frozen=True)
class ValueDistribution:
    """The approximate centre and SD of each test value."""

    centres: np.ndarray
    sds: np.ndarray


@dataclass(frozen=True)
class PrivateTest:
    """A final model, and what is known of its scores before the test."""

    model: ScoredModel
    distribution: ValueDistribution
    person_count: float  # in the study
    tested_count: float
    variance_factor: float = 1.0  # above 1 if the persons' scores are correlated


def plan_noisy_evaluation(
    scope: QueryScope, population: Population, test_weight: float, site_weight: float
) -> list[PlanEntry]:
    """Return the entries of `evaluate_model_privately`, which tests `population`."""
    compares_sites = bool(ModelStatistic.list_sites(scope))
    return [
        PlanEntry(SiteScoreSums, int(compares_sites), site_weight * compares_sites),
        PlanEntry(HeldOutTerms, 1 + compares_sites, test_weight, population),
    ]


def measure_distribution(
    session: QuerySession,
    model: ScoredModel,
    guess: ValueDistribution,
    log_guess_error: float,
    sample_size: float,
) -> ValueDistribution:
    """Refine `guess` by each step of `ScoreDispersion`, over about `sample_size` persons."""
    site_names = ModelStatistic.list_sites(session.plan.scope)
    centres, distances = guess.centres, guess.sds / SD_PER_GEOMETRIC_MEAN
    for step in range(session.plan.get_entry(ScoreDispersion).allowance.steps):
        statistic = ScoreDispersion(site_names, model, Window(centres, distances), step=step)
        release = session.release_statistic(statistic)
        sums, noise_sd = release.total, release.noise_sd / sample_size
        log_ratios = compute_posterior_mean(
            sums.log_distance / sample_size, noise_sd, 0, log_guess_error
        )
        distances = distances * np.exp(log_ratios.clip(-MAX_LOG_DISTANCE, MAX_LOG_DISTANCE))
        signs = compute_posterior_mean(sums.sign / sample_size, noise_sd, 0, log_guess_error / 2)
        centres = centres + distances * signs.clip(-1, 1)
    return ValueDistribution(centres, SD_PER_GEOMETRIC_MEAN * distances)


def build_overall_statistic(session: QuerySession, test: PrivateTest) -> HeldOutTerms:
    """Return the statistic over all sites, with bins that suit the noise."""
    scope, distribution = session.plan.scope, test.distribution
    site_names, family = ModelStatistic.list_sites(scope), scope.study.family
    identity = SiteAdjustment.create_identity(len(site_names) or 1, family.test_value_count)
    statistic = HeldOutTerms(site_names, test.model, np.zeros(0), identity)
    signal_to_noise = test.tested_count / session.compute_noise_sd(statistic)
    edges = family.compute_test_edges(distribution.centres, distribution.sds, signal_to_noise)
    return replace(statistic, edges=edges)


def evaluate_model_privately(
    session: QuerySession, arm: str, test: PrivateTest
) -> PerformanceReport:
    """Evaluate the model of `test`, over all sites and within them.

    If the sites are too small for a metric within them, its budget repeats the overall release.
    """
    family, threshold = session.plan.scope.study.family, float(test.model.batch.threshold[0])
    overall = build_overall_statistic(session, test)
    overall = replace(overall, edges=family.add_threshold_edge(overall.edges, threshold))
    terms, within_terms = _release_terms(session, overall, test), None
    if overall.site_names:
        within_terms = _release_within_site_terms(session, overall, test)
        if within_terms is None:
            sums = (terms.sums + _release_terms(session, replace(overall, step=1), test).sums) / 2
            terms = replace(terms, sums=sums, noise_sd=terms.noise_sd / 2**0.5)

    intervals, person_count = family.estimate_noisy_metrics(terms, threshold)
    if within_terms:
        intervals[family.within_site_metric.name] = family.estimate_noisy_within_site(within_terms)
    tested_count = test.tested_count if test.tested_count == test.person_count else person_count
    estimates = [
        Estimate(arm, name, interval, max(round(tested_count), 0))
        for name, interval in intervals.items()
    ]
    notes = (NO_WITHIN_SITE_NOTE,) if overall.site_names and not within_terms else ()
    return PerformanceReport(estimates, {arm: family.build_noisy_curves(terms)}, {}, notes)


def _release_terms(session: QuerySession, statistic: HeldOutTerms, test: PrivateTest) -> NoisyTerms:
    release = session.release_statistic(statistic)
    return NoisyTerms(release.total.terms, release.noise_sd, statistic.edges, test.variance_factor)


def _release_within_site_terms(
    session: QuerySession, overall: HeldOutTerms, test: PrivateTest
) -> NoisyTerms | None:
    """Release the terms of values about their site's own, unless the sites are too small."""
    family, centres, sds = session.plan.scope.study.family, *vars(test.distribution).values()
    site_size, value_count = test.person_count / len(overall.site_names), len(centres)
    statistic = SiteScoreSums(overall.site_names, test.model, Window(centres, sds))
    noise_sd = session.compute_noise_sd(statistic)
    if noise_sd > MAX_SITE_NOISE * site_size:
        return None
    widening = compute_limit_widening(site_size**0.5, SITE_WINDOW_SDS * noise_sd)
    half_widths = SITE_WINDOW_SDS * widening * sds
    totals = session(replace(statistic, window=Window(centres, half_widths))).by_site
    counts, units = totals[..., 0], half_widths * value_count**0.5
    adjustment = family.build_site_adjustment(counts, totals[..., 1:] * units / sds)

    sizes = np.maximum(counts.sum(axis=1), noise_sd)
    offsets = (adjustment.offsets * sds).clip(-half_widths, half_widths)
    offset_variances = (
        family.class_count * (noise_sd * units) ** 2 * np.sum(1 / sizes) / sizes.sum()
    )
    mean_offsets = np.average(offsets, 0, sizes)
    between_variances = np.average((offsets - mean_offsets) ** 2, 0, sizes) - 2 * offset_variances
    within_variances = np.clip(
        sds**2 - between_variances, (MIN_WITHIN_SD_FRACTION * sds) ** 2, None
    )
    mean_values = centres + totals[..., 1:].sum(axis=(0, 1)) * units / sizes.sum()
    within_test = replace(
        test, distribution=ValueDistribution(mean_values, np.sqrt(within_variances))
    )
    within = replace(
        build_overall_statistic(session, within_test),
        adjustment=replace(adjustment, offsets=offsets - mean_offsets),
        step=1,
    )
    return replace(_release_terms(session, within, test), offset_variances=offset_variances)
