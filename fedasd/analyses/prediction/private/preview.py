"""What only a simulation can show beside a private model: its true score, and exact baselines."""

from dataclasses import replace

from fedasd.analyses.analysis import ExactReference, Result
from fedasd.analyses.prediction.arm_training import select_runnable_arms, train_arms
from fedasd.analyses.prediction.arms import EXACT, NOISE_FREE, PERSONALISED, POOLED, list_arms
from fedasd.analyses.prediction.evaluated_model import EvaluatedModel
from fedasd.analyses.prediction.pooled import score_pooled_arms
from fedasd.analyses.prediction.queries.fold_priors import align_fold_scores
from fedasd.analyses.prediction.queries.score import Score
from fedasd.evaluation.estimates import LEAD, OVERALL, PerformanceReport
from fedasd.evaluation.exact import TrainingScoreCounts, evaluate_predictions
from fedasd.evaluation.noisy_queries import ScoredModel
from fedasd.federation.site import Site
from fedasd.statistics.rare_features import query_feature_mask
from fedasd.storage import Arrays


def score_pooled_baselines(pooled_site: Site) -> Arrays:
    """Score the pooled arms but `pooled` itself, which the exact federated model replaces."""
    study = pooled_site.study.disable_privacy()
    baselines = [name for name in study.evaluation.baselines if name != POOLED.name]
    study = study.replace_settings(evaluation={"baselines": baselines})
    return score_pooled_arms(replace(pooled_site, study=study))


def add_preview(
    evaluated: EvaluatedModel, model: ScoredModel, reference: ExactReference
) -> EvaluatedModel:
    """Add the exact metrics of `model` and of the baselines, on the same test persons."""
    session, context = reference.session, reference.context
    baseline_names, notes = _score_baselines(reference)
    histogram = session(Score(NOISE_FREE.name, model.batch, True, model.influence)).training
    if model.influence:  # as if each row had trained in all of the baselines' folds but one
        histogram = histogram * (context.fold_count - 1)
    training_scores = TrainingScoreCounts(histogram) if histogram.any() else None
    arms = NOISE_FREE.name, *baseline_names
    align_fold_scores(session, arms)
    preview = evaluate_predictions(session, arms, context.census.labels, True, training_scores)
    released = evaluated.performance
    performance = PerformanceReport(
        released.estimates + [e for e in preview.estimates if e.grouping in (OVERALL, LEAD)],
        released.curves | preview.curves,
        released.details,
        released.notes,
    )
    result = evaluated.result + Result({}, notes)
    return EvaluatedModel(result, performance, reference.cache["traffic"] | evaluated.traffic)


def _score_baselines(reference: ExactReference) -> tuple[list[str], tuple[str, ...]]:
    """Leave the baselines' test scores at the sites. Return their names, and notes on them."""
    session, context, cache = reference.session, reference.context, reference.cache
    study = session.plan.scope.study
    baselines = [EXACT if arm is POOLED else arm for arm in list_arms(study)[1:]]
    arms, notes = select_runnable_arms(baselines, study, context)
    if PERSONALISED in arms:
        arms.remove(PERSONALISED)
        notes.append("The personalised baseline is left out: it is for studies with exact sums.")
    if "notes" not in cache:  # the sites keep the baselines' scores from one ε to the next
        feature_mask = query_feature_mask(session, context.census.exact_totals, context.layout)
        _, cache["traffic"], cache["notes"] = train_arms(
            session, study, context, arms, feature_mask
        )
    return [arm.name for arm in arms], (*notes, *cache["notes"])
