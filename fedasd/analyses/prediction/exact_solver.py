"""The solver of a study with exact sums: every arm, in every fold."""

from dataclasses import replace
from functools import reduce
from operator import sub

import numpy as np

from fedasd.analyses.analysis import FederationContext, Result
from fedasd.analyses.prediction.arm_training import build_training_job, train_study
from fedasd.analyses.prediction.arms import FEDERATED, POOLED, SITE
from fedasd.analyses.prediction.evaluated_model import EvaluatedModel, get_saved_model
from fedasd.analyses.prediction.importance import estimate_importance
from fedasd.analyses.prediction.odds_ratios import OddsRatios, estimate_odds_ratios
from fedasd.analyses.prediction.queries.fold_priors import align_fold_scores
from fedasd.analyses.prediction.queries.odds import Hessian
from fedasd.analyses.prediction.queries.score import ScoreSavedModel
from fedasd.analyses.prediction.queries.score_by_prevalence import ScoreByPrevalence
from fedasd.analyses.prediction.thresholds import compute_overall_threshold
from fedasd.evaluation.exact import TrainingScoreCounts, evaluate_predictions
from fedasd.evaluation.heterogeneity import estimate_heterogeneity
from fedasd.federation.session import QuerySession
from fedasd.federation.traffic import Traffic
from fedasd.statistics.rare_features import query_feature_mask
from fedasd.study import Study

MIN_TRAINING_BIN_SPAN = 16


def solve_exactly(
    session: QuerySession, study: Study, context: FederationContext, has_site_effect: bool
) -> EvaluatedModel:
    """Score each arm at the sites, and evaluate. `has_site_effect` adds the site baseline."""
    labels, training_scores = context.census.labels, None
    arms: tuple[str, ...] = (FEDERATED.name,)
    if study.is_validation:
        session(ScoreSavedModel(get_saved_model(context)))
        result, traffic = Result({}), dict[str, Traffic]()
    else:
        feature_mask = query_feature_mask(session, context.census.exact_totals, context.layout)
        job = build_training_job(session, study, FEDERATED, context, feature_mask)
        trained, odds = session.run_concurrently(
            lambda: train_study(session, study, context, feature_mask),
            lambda: estimate_odds_ratios(job, context) if Hessian in session.plan else OddsRatios(),
        )
        details = {"effects": trained.result.details["effects"] | odds.details}
        result = trained.result + Result({"odds_ratios": odds.rows}, odds.notes, details=details)
        result += estimate_importance(trained.histories[FEDERATED.name].importance, context.layout)
        arms, traffic = trained.arms, trained.traffic
        align_fold_scores(session, arms)
        if _is_resolved(trained.training_scores):
            training_scores = TrainingScoreCounts(trained.training_scores, (POOLED.name,))
    if has_site_effect and ScoreByPrevalence in session.plan:
        session(ScoreByPrevalence(labels.mean, compute_overall_threshold(labels)))
        arms += (SITE.name,)
    performance = evaluate_predictions(session, arms, labels, context.is_simulated, training_scores)
    result += Result({}, details={"heterogeneity": estimate_heterogeneity(session, FEDERATED.name)})
    # All that trained no baseline counts as the first arm's.
    first_arm_traffic = reduce(sub, traffic.values(), replace(context.traffic))
    return EvaluatedModel(result, performance, traffic | {FEDERATED.name: first_arm_traffic})


def _is_resolved(histogram: np.ndarray) -> bool:
    """Return whether the training scores span enough bins of `histogram` (2, bins) for an AUC."""
    occupied_bins = np.flatnonzero(histogram.any(axis=0))
    return bool(occupied_bins.size and np.ptp(occupied_bins) >= MIN_TRAINING_BIN_SPAN)
