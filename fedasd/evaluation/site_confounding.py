"""Whether a person's site alone predicts their label, so that a model could learn the site."""

from dataclasses import dataclass, replace

import numpy as np

from fedasd.data.diagnostics import SITE_CONFOUNDING_WARNING
from fedasd.data.folds import group_rows
from fedasd.federation.parameters import ArraySpec, ParameterSpecs, QueryScope
from fedasd.federation.plan import PlanEntry
from fedasd.federation.query import Query
from fedasd.federation.session import QuerySession
from fedasd.federation.site import Site
from fedasd.statistics.label_sums import LabelMoments, LabelSummary, encode_labels

BASELINE_SIGNIFICANCE_LEVEL = 0.05  # below it, the site baseline is evaluated
WARNING_SIGNIFICANCE_LEVEL = 0.01
# Fractions of the label's variance. For two equal classes, the first is an AUC of about 0.6.
MIN_EXPLAINED_FRACTION, NEAR_TOTAL_FRACTION = 0.03, 0.9
UNCHECKED_LEAKAGE_NOTE = (
    "A private study cannot check whether a feature or the scoring rule gives the label away. Each "
    "steward is shown that before approving."
)


@dataclass(frozen=True)
class SiteCheckSums:
    """Each is a single number."""

    leaking_site_count: np.ndarray  # the sites where a feature gives the label away
    chi_squared: np.ndarray  # of the label against the site


@dataclass(frozen=True)
class SiteChecks(Query[SiteCheckSums], wire_name="SiteChecks"):
    """At how many centres a feature gives the label away, and one number for how much the centres'
    labels differ."""

    moments: LabelMoments

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        weight_count = max(scope.study.family.class_count, 2)
        yield "moments.mean", ArraySpec((weight_count,))
        yield "moments.covariance", ArraySpec((weight_count, weight_count))

    def compute(self, site: Site) -> SiteCheckSums:
        site_totals = encode_labels(site.study, site.cohort.outcome)[0].sum(0, keepdims=True)
        return SiteCheckSums(
            np.array(bool(site.diagnostics.warnings)),
            np.array(compute_chi_squared(site_totals, self.moments)),
        )


@dataclass(frozen=True)
class SiteEffect:
    """How much of the label's variance the site explains."""

    p_value: float = 1.0
    explained_fraction: float = 0.0  # beyond what chance explains
    is_noisy: bool = False

    def build_warnings(self, suffix: str = "") -> tuple[str, ...]:
        """Return a warning that ends in `suffix`, if the effect is both clear and large."""
        fraction = self.explained_fraction
        if not (self.p_value < WARNING_SIGNIFICANCE_LEVEL and fraction >= MIN_EXPLAINED_FRACTION):
            return ()
        if fraction >= NEAR_TOTAL_FRACTION and not (suffix or self.is_noisy):
            return (SITE_CONFOUNDING_WARNING,)
        # Noisy sums pass the test mostly when the noise adds to the effect, so its size is biased.
        finding = (
            f"The label's noisy sums differ between the sites (p < {WARNING_SIGNIFICANCE_LEVEL})"
            if self.is_noisy
            else f"The site alone explains about {fraction:.0%} of the label's variance"
        )
        return (f"{finding}, so the model may recognise sites and not the label.{suffix}",)


@dataclass(frozen=True)
class SiteCheckResult:
    """What the checks across the sites found."""

    is_label_site_dependent: bool = False
    warnings: tuple[str, ...] = ()


def plan_site_checks(scope: QueryScope) -> PlanEntry:
    """Return the plan entry of `check_sites`."""
    is_applicable = scope.study.has_heterogeneous_clients and len(scope.site_names) > 1
    return PlanEntry(SiteChecks, int(is_applicable), omission_note=UNCHECKED_LEAKAGE_NOTE)


def check_sites(
    session: QuerySession, labels: LabelSummary, design_effect: float, pooled_site: Site | None
) -> SiteCheckResult:
    """Test the label against the site, from whichever sums the plan releases.

    `pooled_site` holds all the rows in a simulation, where the readers have checked each site.
    """
    scope, effect, warnings = session.plan.scope, SiteEffect(), []
    if labels.site_names:
        effect = estimate_site_effect(labels, labels.totals.by_site)
    elif SiteChecks in session.plan:
        sums, site_count = session(SiteChecks(labels.moments)), len(scope.site_names)
        effect = _test_site_effect(labels, float(sums.chi_squared), site_count, design_effect)
        if pooled_site is None and (leaking_count := round(float(sums.leaking_site_count))):
            warnings.append(
                f"At {leaking_count} of {site_count} centres a feature gives the label away, "
                "which inflates every figure. Their stewards' screens say which."
            )
    federation = scope.study.federation
    if federation.clients == "sites" or federation.feature_skew:  # the features tell sites apart
        warnings += effect.build_warnings()
    if pooled_site and federation.clients != "sites":
        warnings += _estimate_pooled_site_effect(pooled_site).build_warnings(
            " Give `--clients sites` to compare within the sites."
        )
    is_dependent = effect.p_value < BASELINE_SIGNIFICANCE_LEVEL
    return SiteCheckResult(is_dependent, tuple(warnings))


def estimate_site_effect(
    labels: LabelSummary, site_totals: np.ndarray, design_effect: float = 1.0
) -> SiteEffect:
    """Estimate the effect from `site_totals` (sites, weights), with the noise of `labels`."""
    # The overall sums have noise of their own, which would count as a deviation of every site.
    pooled_labels = replace(labels, totals=replace(labels.totals, overall=site_totals.sum(axis=0)))
    moments = replace(labels.moments, mean=pooled_labels.moments.mean)
    statistic = compute_chi_squared(site_totals, moments, labels.noise_sd)
    effect = _test_site_effect(labels, statistic, len(site_totals), design_effect)
    if not (labels.noise_sd and statistic):
        return effect
    # The test weighs each deviation against the noise too, but the effect's size must not.
    rescaling = compute_chi_squared(site_totals, moments) / statistic
    return SiteEffect(effect.p_value, effect.explained_fraction * rescaling, is_noisy=True)


def compute_chi_squared(
    site_totals: np.ndarray, moments: LabelMoments, noise_sd: float = 0.0
) -> float:
    """Sum the sites' squared Mahalanobis distances from `moments`.

    Without noise, this is Pearson's statistic for classes, and the between-site sum of squares over
    the variance for a continuous label.
    """
    # The weights add up to 1, so the first one is redundant.
    centring = (np.eye(len(moments.mean)) - moments.mean[:, None])[1:]
    deviations, counts = site_totals @ centring.T, np.maximum(site_totals.sum(axis=1), 1)
    covariances = counts[:, None, None] * moments.covariance[1:, 1:]
    covariances += noise_sd**2 * centring @ centring.T
    precisions = np.linalg.pinv(covariances, hermitian=True)
    return float(np.einsum("si,sij,sj->", deviations, precisions, deviations))


def _test_site_effect(
    labels: LabelSummary, statistic: float, site_count: int, design_effect: float
) -> SiteEffect:
    """Test `statistic`, taking a person's rows to be copies so that repeats raise no warning."""
    from scipy.special import chdtrc

    dimension = len(labels.totals.overall) - 1
    statistic, degrees_of_freedom = statistic / design_effect, (site_count - 1) * dimension
    if not degrees_of_freedom:
        return SiteEffect()
    effective_count = labels.class_counts.sum() / design_effect
    explained_fraction = (statistic - degrees_of_freedom) / (effective_count * dimension)
    return SiteEffect(float(chdtrc(degrees_of_freedom, statistic)), explained_fraction)


def _estimate_pooled_site_effect(pooled_site: Site) -> SiteEffect:
    """Estimate the effect of the real sites, which simulated clients mix."""
    cohort = pooled_site.cohort
    if len(site_rows := group_rows(cohort.sites)) < 2:
        return SiteEffect()
    labels = LabelSummary.from_labels(pooled_site.study, cohort.outcome)
    weights, _ = encode_labels(pooled_site.study, cohort.outcome)
    totals = [weights[rows].sum(axis=0) for _, rows in site_rows]
    _, row_counts = np.unique(cohort.groups, return_counts=True)
    design_effect = float(row_counts @ row_counts / len(cohort))
    return estimate_site_effect(labels, np.array(totals), design_effect)
