"""Training of a study's arms, for any outcome type. The test scores are stored at the sites."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from fedasd.analyses.analysis import FederationContext, Result
from fedasd.analyses.document import Row
from fedasd.analyses.prediction.arms import (
    BASELINES,
    FEDERATED,
    LOCAL,
    PERSONALISED,
    Arm,
    TrainedBy,
    list_arms,
)
from fedasd.analyses.prediction.candidates import TrainingJob
from fedasd.analyses.prediction.cross_validation import train_folds
from fedasd.analyses.prediction.model_coefficients import (
    build_equation_rows,
    find_strongest_connections,
)
from fedasd.analyses.prediction.queries.fit_local import FitLocal
from fedasd.analyses.prediction.queries.importance import FeatureImportance, ImportanceSums
from fedasd.analyses.prediction.queries.personalise import Personalise
from fedasd.analyses.prediction.queries.score import TRAINING_BIN_COUNT, Score
from fedasd.analyses.prediction.queries.train_gan import GanQuality
from fedasd.analyses.prediction.round_metrics import RoundScoreRecorder
from fedasd.analyses.prediction.thresholds import should_use_prevalence_threshold
from fedasd.data.diagnostics import format_count
from fedasd.errors import FedasdError, RequestRejectedError, format_suggestion
from fedasd.federation.query import QueryRunner
from fedasd.federation.traffic import Traffic, TrafficCheckpointStore
from fedasd.models import networks
from fedasd.models.batch import FINAL_FOLD, ModelBatch
from fedasd.plugins import MODEL_HOOKS
from fedasd.statistics.feature_adjustment import require_unsplit_sites
from fedasd.statistics.rare_features import describe_rare_features
from fedasd.study import Study
from fedasd.study.settings import METHODS_WITHOUT_SERVER_RATE
from fedasd.training.convergence import is_loss_falling, is_loss_unstable
from fedasd.training.strategies import get_strategy, require_usable_strategy

MISSING_CLASS_MESSAGE = (
    "A training fold has no rows of some class, or fewer than two rows. Add data, or change "
    "evaluation.scheme."
)


@dataclass
class TrainingHistory:
    """The coordinator's record of one arm's federated training."""

    final_model: ModelBatch | None = None
    loss_curve: list[float] = field(default_factory=list)  # of the last model trained
    penalties: list[float] = field(default_factory=list)
    augmentation: list[GanQuality] = field(default_factory=list)
    converged: bool = True
    tables: dict[str, list[Row]] = field(default_factory=dict)
    table_weights: list[float] = field(default_factory=list)
    importance: list[ImportanceSums] = field(default_factory=list)  # for each batch of folds
    training_scores: np.ndarray = field(default_factory=lambda: np.zeros((2, TRAINING_BIN_COUNT)))


@dataclass(frozen=True)
class TrainedStudy:
    """A study whose arms are trained and ready for evaluation."""

    arms: tuple[str, ...]
    histories: dict[str, TrainingHistory]
    traffic: dict[str, Traffic]  # the communication cost of training each baseline
    result: Result  # the tables, notes and details that do not depend on the evaluation

    @property
    def training_scores(self) -> np.ndarray:
        """The federated arm's histogram (2, bins) of training rows by class and score."""
        return self.histories[FEDERATED.name].training_scores


def validate(study: Study) -> None:
    """Reject an unknown baseline, model or strategy, and ComBat on partitioned sites."""
    for name in study.evaluation.baselines:
        if name not in BASELINES:
            hint = format_suggestion(name, BASELINES)
            raise RequestRejectedError(
                f"evaluation.baselines: expected any of {', '.join(BASELINES)}; got {name!r}.{hint}"
            )
    networks.require_effective_hooks(study)
    if study.training.method != "exact":
        require_usable_strategy(study)
    require_unsplit_sites(study)


def train_study(
    run_query: QueryRunner, study: Study, context: FederationContext, feature_mask: np.ndarray
) -> TrainedStudy:
    """Train every runnable arm of `study` on the features in `feature_mask` (width,)."""
    layout = context.layout
    arms, skip_notes = select_runnable_arms(list_arms(study), study, context)
    histories, traffic, baseline_notes = train_arms(run_query, study, context, arms, feature_mask)
    history = histories[FEDERATED.name]
    model = history.final_model
    assert model is not None
    details = {
        "curve": history.loss_curve,
        "penalties": history.penalties,
        "table_weights": history.table_weights,
        "calibration": model.calibration[0] if study.uses_calibration else None,
        "has_slope_rates": study.uses_derived_rate,
        **_describe_plugin_training(study),
        "augmentation": _average_gan_quality(history.augmentation),
        "effects": find_strongest_connections(study, layout, model),
    }
    notes = (
        *describe_rare_features(feature_mask, layout),
        *skip_notes,
        *baseline_notes,
        *_build_training_notes(study, history),
    )
    tables = {"equation": build_equation_rows(study, layout, model)} | history.tables
    result = Result(tables, notes, _warn_of_flipped_labels(study), details=details, model=model)
    return TrainedStudy(tuple(arm.name for arm in arms), histories, traffic, result)


def select_runnable_arms(
    requested_arms: list[Arm], study: Study, context: FederationContext
) -> tuple[list[Arm], list[str]]:
    """Return the `requested_arms` that can run, and a note for each one that is skipped."""
    arms, notes = [], []
    for arm in requested_arms:
        skip_reason = arm.find_skip_reason(study, context.layout, context.is_simulated)
        if arm.covariates and not context.census.exact_totals.covariate_counts.any():
            skip_reason = "the data has no age, sex or head motion"
        if skip_reason:
            notes.append(f"The {arm.name} baseline is left out: {skip_reason}.")
        else:
            arms.append(arm)
    return arms, notes


def train_arms(
    run_query: QueryRunner,
    study: Study,
    context: FederationContext,
    arms: list[Arm],
    feature_mask: np.ndarray,
) -> tuple[dict[str, TrainingHistory], dict[str, Traffic], list[str]]:
    """Train `arms` on the features in `feature_mask`, and store their test scores at the sites.

    Return the history of each arm that the federation trains, each baseline's traffic, and notes.
    """
    histories, notes = {}, []
    traffic = {arm.name: Traffic() for arm in arms if arm is not FEDERATED}

    def personalise_models(batch: ModelBatch) -> None:
        with context.traffic.track_into(traffic[PERSONALISED.name]):
            run_query(Personalise(PERSONALISED.name, batch))

    for arm in arms:
        job = build_training_job(run_query, study, arm, context, feature_mask)
        if arm is FEDERATED and study.evaluation.by_round and study.training.method != "exact":
            assert context.pooled_site, "real centres reject evaluation.by_round"
            recorder = RoundScoreRecorder(context.pooled_site, context.checkpoints)
            job = replace(job, round_recorder=recorder)
        with context.traffic.track_into(traffic.get(arm.name, Traffic())):
            if arm.trained_by is TrainedBy.FEDERATION:
                callback = personalise_models if arm is FEDERATED and PERSONALISED in arms else None
                histories[arm.name] = _train_across_sites(job, context.fold_count, callback)
            elif arm is LOCAL:
                notes += _train_at_each_site(job, context.census.labels.mean)
    return histories, traffic, notes


def build_training_job(
    run_query: QueryRunner,
    study: Study,
    arm: Arm,
    context: FederationContext,
    feature_mask: np.ndarray,
) -> TrainingJob:
    """Return the job that trains `arm`. `feature_mask` (width,) covers all the study's features."""
    layout = arm.get_layout(context.layout)
    if arm.covariates:
        arm_mask = np.ones(layout.width, bool)
    else:
        arm_mask = feature_mask[arm.get_feature_slice(context.layout)]
    return TrainingJob(
        run_query,
        study,
        arm,
        layout,
        arm_mask,
        context.sites,
        TrafficCheckpointStore(context.checkpoints, context.traffic),
        is_site_state_persistent=not context.is_simulated,
        uses_prevalence_threshold=should_use_prevalence_threshold(context.census.labels),
    )


def _train_across_sites(
    job: TrainingJob, fold_count: int, on_scored: Callable[[ModelBatch], None] | None
) -> TrainingHistory:
    """Train and score each fold's model, calling `on_scored` with each scored batch.

    The federated arm also fits a final model on all rows.
    """
    history, is_main_arm = TrainingHistory(), job.arm is FEDERATED
    for trained in train_folds(job, np.array([*range(fold_count), *[FINAL_FOLD] * is_main_arm])):
        if trained.is_degenerate.any() or not trained.class_counts.all():
            raise FedasdError(MISSING_CLASS_MESSAGE)
        is_final = trained.batch.fold == FINAL_FOLD
        if not is_final.all():
            fold_models = trained.batch.select_models(~is_final)
            counts = job.run_query(Score(job.arm.name, fold_models, with_training=is_main_arm))
            history.training_scores += counts.training
            if is_main_arm:
                history.importance.append(
                    job.run_query(FeatureImportance(job.arm.name, fold_models))
                )
            if on_scored:
                on_scored(fold_models)
            del fold_models
        if is_final.any():
            final_model = trained.batch.select_models(is_final)
            history.final_model = replace(final_model, class_weights=np.zeros(0))
        history.loss_curve = trained.loss_curve[:, -1].tolist()
        history.penalties += trained.batch.penalty.tolist()
        history.table_weights += trained.table_weight.tolist()
        history.augmentation += [trained.augmentation] if trained.augmentation else []
        history.converged &= trained.converged
        del trained  # frees the weights before the next batch is trained
    if job.round_recorder:
        history.tables["rounds"] = job.round_recorder.build_metric_rows()
    return history


def _train_at_each_site(job: TrainingJob, label_mean: float) -> list[str]:
    """Train the `local` baseline, and return a note if any site had a degenerate fold."""
    query = FitLocal(job.feature_mask, label_mean, job.uses_prevalence_threshold)
    degenerate_count = int(job.run_query(query).site_count)
    if not degenerate_count:
        return []
    return [
        f"In the local baseline, {degenerate_count} of {len(job.site_names)} sites had one class "
        "or under two rows in a training fold, and predicted the prevalence or the mean there."
    ]


def _find_nonconvergence(study: Study, history: TrainingHistory) -> str | None:
    """Return why the final model did not converge, with the remedy, or None if it converged."""
    curve = np.array(history.loss_curve)
    if study.training.method == "exact":
        remedy = "L-BFGS reached its step limit. Raise training.penalty or scale the features."
        return None if history.converged else remedy
    if is_loss_unstable(curve, study.federation.is_sampled):
        uses_server_rate = study.training.method not in METHODS_WITHOUT_SERVER_RATE
        setting = "training.server_rate" if uses_server_rate else "training.rate"
        remedy = f"Lower {setting} or training.epochs"
        return f"the loss was rising or jumping in the last rounds. {remedy}."
    if is_loss_falling(curve):
        remedy = "Raise training.rounds" + ", though a network may then overfit" * study.is_network
        return f"the loss was still falling in round {len(curve)}. {remedy}."
    return None


def _build_training_notes(study: Study, history: TrainingHistory) -> list[str]:
    """Return notes on non-convergence, and on sites that could not train a GAN."""
    notes = []
    if reason := _find_nonconvergence(study, history):
        method, clients = study.training.method, study.federation.clients
        scope = (
            "across the sites" if clients == "sites" else f"at {format_count(clients, 'client')}"
        )
        notes.append(f"Training by {method} {scope} did not converge: {reason}")
    if site_count := _count_small_sites(history.augmentation):
        notes.append(f"{site_count} sites were too small for a GAN and trained on real rows only.")
    if _has_site_weights(study):
        saved = "global model" if get_strategy(study).has_personal_model else "mean of those"
        notes.append(
            f"Under {study.training.method}, each site's people were scored with weights of its "
            f"own. The saved model has the {saved}, and may score them less well."
        )
    return notes


def _has_site_weights(study: Study) -> bool:
    return study.training.method != "exact" and get_strategy(study).keeps_site_weights


def _describe_plugin_training(study: Study) -> Row:
    """Return what the Methods say of hooks. A report may be written without the plug-ins."""
    hooks = [hook for hook in MODEL_HOOKS if study.plugins.has_hook(study.model.kind, hook)]
    details = {"model_hooks": hooks, "has_site_weights": _has_site_weights(study)}
    return {name: value for name, value in details.items() if value}


def _warn_of_flipped_labels(study: Study) -> tuple[str, ...]:
    if not (client_count := study.federation.flipped_client_count):
        return ()
    return (
        f"Artificial data: {client_count} of {study.federation.clients} clients trained on flipped "
        "labels. Everyone was tested on true labels, and the pooled baselines trained on them.",
    )


def _count_small_sites(fold_qualities: list[GanQuality]) -> int:
    """Return the maximum over folds of the number of sites that were too small for a GAN."""
    return max((int(fold.small_site_count) for fold in fold_qualities), default=0)


def _average_gan_quality(fold_qualities: list[GanQuality]) -> Row | None:
    """Return the mean error and distance per row over all folds, for generated and real rows."""
    if not fold_qualities:
        return None
    totals = np.sum([fold.quality for fold in fold_qualities], axis=0)
    quality = {"rows": round(totals[0, 0] / len(fold_qualities))}
    for kind, sums in zip(("generated", "real"), totals.tolist(), strict=True):
        row_count, error_sum, distance_sum = sums
        quality[f"{kind}_error"] = error_sum / max(row_count, 1)
        quality[f"{kind}_distance"] = distance_sum / max(row_count, 1)
    return quality | {"small_sites": _count_small_sites(fold_qualities)}
