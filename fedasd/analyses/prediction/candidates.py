"""Each fold's candidate models, and the selection among them by inner cross-validation."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product, starmap

import numpy as np

from fedasd.analyses.prediction.arms import Arm
from fedasd.analyses.prediction.queries.moments import Moments
from fedasd.analyses.prediction.queries.validate import (
    HISTOGRAM_RESOLUTION,
    Validate,
    ValidationSums,
)
from fedasd.analyses.prediction.round_metrics import RoundScoreRecorder
from fedasd.analyses.prediction.thresholds import compute_initial_thresholds
from fedasd.cohort import Layout
from fedasd.families import Family
from fedasd.families.calibration import fit_platt_scaling
from fedasd.families.score_histograms import compute_auc, find_threshold, get_bin_midpoints
from fedasd.federation.query import QueryRunner
from fedasd.models.batch import NO_INNER_FOLD, ModelBatch
from fedasd.models.scaling import fit_scaling, get_table_block_width
from fedasd.statistics.feature_adjustment import fit_fold_adjustment
from fedasd.storage import NullStore, Store
from fedasd.study import Study
from fedasd.training.class_weights import compute_class_weights
from fedasd.training.selection import choose_penalty

# Prevents inverted and overconfident scores. Scores with an SD below `MIN_CALIBRATED_SD` are first
# scaled up to it, so that the penalty does not limit the calibration.
CALIBRATION_SLOPE_RANGE = (0.05, 10.0)
MIN_CALIBRATED_SD = 0.25


@dataclass(frozen=True)
class TrainingJob:
    """The inputs for training one arm, through a federation or at a single site."""

    run_query: QueryRunner
    study: Study
    arm: Arm
    layout: Layout  # of the arm's inputs
    feature_mask: np.ndarray  # (width,): True for the features to use
    site_names: tuple[str, ...] = ()  # for sampling each round's clients; empty for a single site
    checkpoints: Store = field(default_factory=NullStore)
    name: str = ""  # the prefix of the job's checkpoint keys
    is_site_state_persistent: bool = False  # whether the sites' stores survive an interruption
    round_recorder: RoundScoreRecorder | None = None
    uses_prevalence_threshold: bool = False  # decided once for the study, from all sites' labels

    @cached_property
    def arm_study(self) -> Study:
        """The study with the arm's settings applied."""
        return self.arm.get_study(self.study)


@dataclass(frozen=True)
class Candidates:
    """Untrained models, ordered by fold, then table weight, then penalty, then inner fold."""

    batch: ModelBatch
    variance: np.ndarray  # (models, width): of the scaled features
    class_counts: np.ndarray  # (models, classes): training rows
    table_weight: np.ndarray  # (models,)

    @property
    def is_degenerate(self) -> np.ndarray:
        """A mask (models,) of the models with too few classes or rows to be fitted."""
        return find_degenerate_fits(self.class_counts)

    def initialize_intercepts(self, family: Family) -> None:
        """Set linear models' intercepts from their class fractions. Degenerate ones keep these."""
        intercepts = self.batch.weights.reshape(len(self.batch), family.output_count, -1)[..., -1]
        intercepts[:] = family.compute_intercepts(self.batch.weigh_class_counts(self.class_counts))


def find_degenerate_fits(class_counts: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of `class_counts` (models, classes) with under two classes.

    A continuous label has a single column, and requires two training rows instead.
    """
    if class_counts.shape[1] == 1:
        return class_counts[:, 0] < 2
    return np.count_nonzero(class_counts, axis=1) < 2


def build_candidates(
    job: TrainingJob, folds: np.ndarray, initial_weights: np.ndarray
) -> Candidates:
    """Build the candidates of `folds`, each scaled by the moments of its fold's training rows."""
    study = job.arm_study
    adjustment = fit_fold_adjustment(job.run_query, study, folds[0])
    sums = job.run_query(Moments(job.arm.name, folds, None, adjustment))

    def query_moments(origin: np.ndarray | None) -> np.ndarray:
        if origin is None:
            return sums.feature_moments
        return job.run_query(Moments(job.arm.name, folds, origin, adjustment)).feature_moments

    row_counts = sums.class_counts.sum(axis=(1, 2))
    table_width = get_table_block_width(job.layout)
    scaling = fit_scaling(
        query_moments, row_counts, job.feature_mask, study.data.scaling, table_width
    )
    mean_dtype = float if scaling.has_large_offsets else initial_weights.dtype
    inner_folds = [NO_INNER_FOLD, *range(study.inner_fold_count)]
    grid = product(range(len(folds)), study.table_weights, study.training.penalty, inner_folds)
    fold_index, table_weight, penalty, inner = map(np.array, zip(*grid, strict=True))
    held_out_counts = sums.class_counts[fold_index, inner] * (inner != NO_INNER_FOLD)[:, None]
    class_counts = sums.class_counts[fold_index].sum(axis=1) - held_out_counts
    inverse_scale, variance = scaling.inverse_scale[fold_index], scaling.variance[fold_index]
    if job.layout.parts:
        inverse_scale[:, job.layout.block_slices[0]] *= table_weight[:, None]
        variance[:, job.layout.block_slices[0]] *= table_weight[:, None] ** 2
    model_count = len(fold_index)
    batch = ModelBatch(
        fold=folds[fold_index],
        inner=inner,
        penalty=penalty,
        people=class_counts.sum(axis=1),
        mean=scaling.mean[fold_index].astype(mean_dtype, copy=False),
        inverse_scale=inverse_scale.astype(initial_weights.dtype, copy=False),
        weights=np.tile(initial_weights, (model_count, 1)),
        threshold=compute_initial_thresholds(study, class_counts, job.uses_prevalence_threshold),
        calibration=_compute_initial_calibration(study, sums.label_moments, row_counts)[fold_index],
        adjustment=np.tile(adjustment, (model_count, 1)),
        class_weights=compute_class_weights(study, class_counts),
    )
    return Candidates(batch, variance, class_counts, table_weight)


def _compute_initial_calibration(
    study: Study, label_moments: np.ndarray, row_counts: np.ndarray
) -> np.ndarray:
    """Return each fold's calibration (folds, 2): the identity, or the label's SD and mean.

    A continuous label is fitted in standardised units, and the calibration converts them back.
    """
    mean, mean_square = label_moments / np.maximum(row_counts, 1)
    return study.family.compute_calibration(mean, np.sqrt((mean_square - mean**2).clip(min=0)))


def select_models(
    job: TrainingJob, batch: ModelBatch, class_counts: np.ndarray, fold_count: int
) -> tuple[ModelBatch, np.ndarray]:
    """Select each fold's candidate on its inner folds, and fit its calibration and threshold.

    `class_counts` (models, classes) are the training rows. Return the updated `batch`, and the
    indices (folds,) of the selected models in it.
    """
    study, is_inner = job.arm_study, batch.inner != NO_INNER_FOLD
    null_scores = study.family.compute_null_scores(batch.weigh_class_counts(class_counts))[:, 0]
    query = Validate(job.arm.name, batch.select_models(is_inner), null_scores[is_inner])
    inner_sums = job.run_query(query)
    shape = fold_count, study.candidate_count, study.inner_fold_count
    sums = ValidationSums(
        inner_sums.loss_moments.reshape(3, *shape).sum(axis=3),
        inner_sums.positive_histogram.reshape(*shape, inner_sums.positive_histogram.shape[1]).sum(
            axis=2
        ),
        inner_sums.class_histogram.reshape(*shape, *inner_sums.class_histogram.shape[1:]).sum(
            axis=2
        ),
    )
    best = np.arange(fold_count), _find_best_candidates(study, sums)
    selected_indices = np.flatnonzero(~is_inner).reshape(fold_count, -1)[best]
    calibration, threshold = batch.calibration.copy(), batch.threshold.copy()
    if study.uses_calibration:
        class_weights = batch.weigh_class_counts(np.ones(class_counts.shape))[selected_indices]
        weighted_counts = sums.class_histogram[best] * class_weights[..., None]
        histograms = zip(weighted_counts, null_scores[selected_indices], strict=True)
        calibration[selected_indices] = list(starmap(_fit_calibration, histograms))
    if sensitivity := study.evaluation.target_sensitivity:
        slope, intercept = calibration[selected_indices].T
        raw_threshold = find_threshold(
            sums.positive_histogram[best], sensitivity, HISTOGRAM_RESOLUTION
        )
        raw_threshold += null_scores[selected_indices]
        threshold[selected_indices] = slope * raw_threshold + intercept
    return replace(batch, calibration=calibration, threshold=threshold), selected_indices


def _fit_calibration(histogram: np.ndarray, null_score: float) -> tuple[float, float]:
    """Return Platt's slope and intercept, from a histogram (2, bins) about `null_score`."""
    offsets = get_bin_midpoints(histogram.shape[1], HISTOGRAM_RESOLUTION)
    fractions = histogram.sum(axis=0) / max(histogram.sum(), 1)
    sd = np.sqrt(fractions @ (offsets - fractions @ offsets) ** 2)
    gain = MIN_CALIBRATED_SD / np.clip(sd, HISTOGRAM_RESOLUTION, MIN_CALIBRATED_SD)
    slope, intercept = fit_platt_scaling(histogram, gain * offsets, CALIBRATION_SLOPE_RANGE)
    return gain * slope, intercept - gain * slope * null_score


def _find_best_candidates(study: Study, sums: ValidationSums) -> np.ndarray:
    """Return each fold's best candidate index: a penalty per table weight, then a table weight.

    Table weights are ranked by AUC if it is available, since the loss also rewards larger scores.
    """
    penalties, (_, fold_count, _) = np.array(study.training.penalty), sums.loss_moments.shape
    penalty_indices = choose_penalty(penalties, sums.loss_moments.reshape(3, -1, len(penalties)))
    offsets = len(penalties) * np.arange(len(study.table_weights))
    candidate_indices = penalty_indices.reshape(fold_count, -1) + offsets
    criterion = (
        np.nan_to_num(compute_auc(sums.class_histogram))
        if sums.class_histogram.size
        else -sums.loss_moments[1]
    )
    weight_indices = np.take_along_axis(criterion.round(9), candidate_indices, axis=1).argmax(1)
    return candidate_indices[np.arange(fold_count), weight_indices]
