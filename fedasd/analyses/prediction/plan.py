"""The query plan of a prediction study or a validation."""

from collections.abc import Callable

from fedasd.analyses.prediction.arms import FEDERATED, LOCAL, PERSONALISED, SITE, list_arms
from fedasd.analyses.prediction.batching import count_batches
from fedasd.analyses.prediction.private.calibration import TrainingScores
from fedasd.analyses.prediction.private.one_step_queries import LinearMoments, OutputSpread
from fedasd.analyses.prediction.private.training_queries import (
    ClippedGradient,
    FeatureMean,
    FeatureSpread,
)
from fedasd.analyses.prediction.queries.curvature import Curvature
from fedasd.analyses.prediction.queries.fit_local import FitLocal
from fedasd.analyses.prediction.queries.fold_priors import plan_fold_alignment
from fedasd.analyses.prediction.queries.gradient import Gradient
from fedasd.analyses.prediction.queries.importance import FeatureImportance
from fedasd.analyses.prediction.queries.moments import Moments
from fedasd.analyses.prediction.queries.odds import (
    CompleteRows,
    Hessian,
    OddsGradient,
    has_odds_ratios,
)
from fedasd.analyses.prediction.queries.personalise import Personalise
from fedasd.analyses.prediction.queries.score import Score, ScoreSavedModel
from fedasd.analyses.prediction.queries.score_by_prevalence import ScoreByPrevalence
from fedasd.analyses.prediction.queries.train_gan import TrainGan
from fedasd.analyses.prediction.queries.update import ClientUpdate, Update
from fedasd.analyses.prediction.queries.validate import Validate
from fedasd.evaluation.exact import plan_exact_evaluation
from fedasd.evaluation.heterogeneity import plan_heterogeneity
from fedasd.evaluation.noisy import plan_noisy_evaluation
from fedasd.evaluation.noisy_queries import ScoreDispersion
from fedasd.evaluation.site_confounding import plan_site_checks
from fedasd.federation.parameters import QueryScope
from fedasd.federation.plan import PlanEntry
from fedasd.federation.statistic import Population
from fedasd.models import require_trainable_model
from fedasd.models.networks import require_no_optimizer_hook
from fedasd.statistics.feature_adjustment import CovariateSums
from fedasd.statistics.rare_features import FeatureSides
from fedasd.statistics.table_one.noisy import plan_noisy_table_one
from fedasd.study import Study
from fedasd.training.exact import MAX_STEPS

TABLE_ONE_WEIGHT = 3  # of about 100
NO_IMPORTANCE_NOTE = "A private study gives no importance.csv, which would cost budget."


def plan_queries(scope: QueryScope) -> list[PlanEntry]:
    """Return the entries of the solver, and those of the checks and the evaluation."""
    study = scope.study
    if not study.is_validation:  # before any budget is spent
        require_trainable_model(study, scope.layout)
    if study.is_private:
        solver_entries = _plan_private_solver(scope)
        if not study.is_validation:
            solver_entries.append(PlanEntry(FeatureImportance, omission_note=NO_IMPORTANCE_NOTE))
    else:
        solver_entries = [PlanEntry(ScoreSavedModel)] if study.is_validation else _plan_arms(scope)
    arm_names = tuple(arm.name for arm in (*list_arms(study), SITE))
    return [
        plan_site_checks(scope),
        *solver_entries,
        *plan_exact_evaluation(study.family, arm_names),
        plan_heterogeneity(scope, FEDERATED.name),
    ]


def _plan_arms(scope: QueryScope) -> list[PlanEntry]:
    """Return the entries that train and score every arm from exact sums."""
    study, layout, arms = scope.study, scope.layout, list_arms(scope.study)

    def count_arm_batches(predicate: Callable[[Study], bool] = lambda arm_study: True) -> int:
        return count_batches(study, layout, scope.fold_count, predicate)

    batch_count, estimates_odds = count_arm_batches(), has_odds_ratios(study, layout)
    has_site_baseline = study.has_heterogeneous_clients and not study.evaluation.holds_out_sites
    return [
        PlanEntry(FeatureSides, int(layout.table_width > 0)),
        PlanEntry(CovariateSums, count_arm_batches(lambda arm: arm.data.adjust != "none")),
        # Features with large offsets need a second pass, about an origin.
        PlanEntry(Moments, 2 * (batch_count + estimates_odds)),
        PlanEntry(TrainGan, count_arm_batches(TrainGan.is_used_by)),
        PlanEntry(Gradient, MAX_STEPS * count_arm_batches(Gradient.is_used_by)),
        PlanEntry(Curvature, count_arm_batches(Curvature.is_used_by)),
        PlanEntry(Update, study.training.rounds * count_arm_batches(Update.is_used_by)),
        PlanEntry(ClientUpdate, study.training.rounds * count_arm_batches(ClientUpdate.is_used_by)),
        PlanEntry(Validate, count_arm_batches(Validate.is_used_by)),
        PlanEntry(Score, batch_count),
        PlanEntry(FeatureImportance, batch_count),
        PlanEntry(Personalise, batch_count * (PERSONALISED in arms)),
        PlanEntry(FitLocal, int(LOCAL in arms)),
        PlanEntry(CompleteRows, int(estimates_odds)),
        PlanEntry(OddsGradient, MAX_STEPS * estimates_odds),
        PlanEntry(Hessian, int(estimates_odds)),
        PlanEntry(ScoreByPrevalence, int(has_site_baseline)),
        *plan_fold_alignment(scope),
    ]


def _plan_private_solver(scope: QueryScope) -> list[PlanEntry]:
    """Return the statistics that fit and test one model. Each population has a whole budget."""
    study, training, test = scope.study, Population.TRAINING, Population.TEST
    table_one = plan_noisy_table_one(TABLE_ONE_WEIGHT)
    if study.is_validation:  # every person is a test person, and the scores' centre is unknown
        evaluation = plan_noisy_evaluation(scope, test, 82, 8)
        return [PlanEntry(ScoreDispersion, 2, 6, test), *evaluation, *table_one]
    require_no_optimizer_hook(study)
    # A linear model's one score centres on its intercept. Other centres take a second step.
    dispersion_steps = 1 + (study.is_network or study.family.test_value_count > 1)
    if study.tests_every_person:
        return [
            PlanEntry(FeatureMean, 2, 9),
            PlanEntry(FeatureSpread, 1, 3),
            PlanEntry(LinearMoments, 1, 32),
            PlanEntry(OutputSpread, 1, 2),
            PlanEntry(ScoreDispersion, dispersion_steps, 2 * dispersion_steps),
            *plan_noisy_evaluation(scope, Population.ALL, 46, 5),
            *table_one,
        ]
    training_entries = [
        PlanEntry(FeatureMean, 1, 10, training),
        PlanEntry(FeatureSpread, 1, 2.5, training),
        PlanEntry(ClippedGradient, study.privacy.step_count, 77, training),
        PlanEntry(ScoreDispersion, dispersion_steps, 2, training),
        *[PlanEntry(TrainingScores, 1, 2.5, training)] * study.family.has_positive_class,
    ]
    training_weight = sum(entry.budget_weight for entry in training_entries)
    return [
        *training_entries,
        *plan_noisy_evaluation(scope, test, training_weight, 3.5),
        *plan_noisy_table_one(TABLE_ONE_WEIGHT / 2),  # these models need more of the budget
    ]
