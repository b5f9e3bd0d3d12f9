"""How much the AUC of a binary label differs between sites."""

from dataclasses import dataclass, replace

import numpy as np

from fedasd.cohort import MIN_CELL_COUNT
from fedasd.evaluation.estimates import Row, round_for_json, round_interval
from fedasd.evaluation.queries import ScoreQuery
from fedasd.evaluation.score_store import load_predictions
from fedasd.families.binomial import rank_site
from fedasd.families.fieller import compute_newcombe_variance
from fedasd.families.logistic import compute_logit, compute_probability
from fedasd.families.site_ranking import SiteRanking
from fedasd.federation.parameters import BOOLEAN_SPEC, FloatSpec, OneOf, ParameterSpecs, QueryScope
from fedasd.federation.plan import PlanEntry
from fedasd.federation.session import QuerySession
from fedasd.federation.site import Site
from fedasd.statistics.random_effects import (
    MIN_SITES_FOR_I_SQUARED,
    MIN_SITES_FOR_RANDOM_EFFECTS,
    WeightedSums,
    compute_prediction_interval,
)


@dataclass(frozen=True)
class AucHeterogeneity(ScoreQuery[WeightedSums], wire_name="AucSpread"):
    """Weighted sums of the centres' own AUCs, for how much those differ."""

    has_squared_weights: bool  # which the between-site variance needs
    between_site_variance: float = 0.0  # added to each site's own

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        can_predict = len(scope.site_names) >= MIN_SITES_FOR_RANDOM_EFFECTS
        yield "has_squared_weights", BOOLEAN_SPEC if can_predict else OneOf([False])
        yield "between_site_variance", FloatSpec(0, np.inf if can_predict else 0)

    def compute(self, site: Site) -> WeightedSums:
        estimate, variance = _estimate_logit_auc(rank_site(load_predictions(site, self.arms)))
        sums = WeightedSums.from_estimate(
            np.array(estimate), np.array(variance + self.between_site_variance)
        )
        return sums if self.has_squared_weights else replace(sums, squared_weights=np.zeros(()))


def plan_heterogeneity(scope: QueryScope, arm: str) -> PlanEntry:
    """Return the plan entry of `estimate_heterogeneity`, with no calls where it does not apply."""
    is_applicable = scope.study.family.has_positive_class and scope.study.has_heterogeneous_clients
    is_applicable &= len(scope.site_names) >= MIN_SITES_FOR_I_SQUARED
    return PlanEntry(AucHeterogeneity, 2 * is_applicable, parameter_specs={"arms": OneOf([(arm,)])})


def estimate_heterogeneity(session: QuerySession, arm: str) -> Row | None:
    """Return I² of the sites' logit AUCs, and a new site's AUC as [mean, low, high]."""
    if AucHeterogeneity not in session.plan:
        return None
    can_predict = len(session.plan.scope.site_names) >= MIN_SITES_FOR_RANDOM_EFFECTS
    fixed_effect = session(AucHeterogeneity((arm,), can_predict))
    if fixed_effect.site_count < MIN_SITES_FOR_I_SQUARED:
        return None
    new_site_auc = None
    if fixed_effect.site_count >= MIN_SITES_FOR_RANDOM_EFFECTS:
        variance = float(fixed_effect.between_site_variance)
        random_effects = session(AucHeterogeneity((arm,), False, variance))
        logits = compute_prediction_interval(random_effects, variance)
        new_site_auc = round_interval(compute_probability(logits))
    return {
        "sites": int(fixed_effect.site_count),
        "i2": round_for_json(float(fixed_effect.i_squared)),
        "new_site": new_site_auc,
    }


def _estimate_logit_auc(ranking: SiteRanking) -> tuple[float, float]:
    """Return the logit AUC with DeLong's variance, or NaN if a class is too small."""
    if ranking.person_counts.min() < MIN_CELL_COUNT:
        return np.nan, np.nan
    auc, variance = ranking.auc[0], (ranking.compute_influence(ranking.auc)[0] ** 2).sum()
    if variance == 0:  # as in a perfect ranking: half a pair is counted the other way
        pair_count = ranking.person_counts.prod()
        auc = (auc * pair_count + 0.5) / (pair_count + 1)
        variance = compute_newcombe_variance(auc, ranking.person_counts.mean()) / pair_count
    return float(compute_logit(auc)), variance / (auc * (1 - auc)) ** 2
