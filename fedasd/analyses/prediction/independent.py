"""Independent training at each site: the `local` baseline, and `pooled` as a single site.

Scaling, selection and scoring reuse the federated code, with each site running the queries on its
own rows. The fit dominates the run time, so it is batched over a stack of sites.
"""

from dataclasses import dataclass

import numpy as np

from fedasd import models
from fedasd.analyses.prediction.arm_data import StackData, get_site_data
from fedasd.analyses.prediction.arms import Arm
from fedasd.analyses.prediction.batching import count_folds_per_batch
from fedasd.analyses.prediction.candidates import (
    Candidates,
    TrainingJob,
    build_candidates,
    find_degenerate_fits,
    select_models,
)
from fedasd.analyses.prediction.independent_fits import ExactFit, fit_by_averaging
from fedasd.analyses.prediction.queries.train_gan import generate_training_rows
from fedasd.analyses.prediction.thresholds import compute_initial_thresholds
from fedasd.evaluation.score_store import create_empty_scores
from fedasd.federation.site import Site
from fedasd.models.batch import NO_INNER_FOLD, ModelBatch
from fedasd.storage import FitCheckpoint, hash_arrays


@dataclass(frozen=True)
class IndependentSite:
    """One site's training job and test scores."""

    site: Site
    job: TrainingJob
    fingerprint: str  # from `hash_site_inputs`
    scores: np.ndarray  # (rows, outputs + 1), filled fold by fold
    trained_folds: np.ndarray  # the folds that have test rows at this site and are not degenerate
    lacks_class: bool  # whether a fold with test rows is degenerate, and so predicts a constant


def hash_site_inputs(site: Site, feature_mask: np.ndarray) -> str:
    """Return a checkpoint key for `site`'s rows and folds, which differ between sweep points."""
    arrays = {"features": site.cohort.features, "labels": site.cohort.outcome}
    return site.seed_key + hash_arrays(arrays | vars(site.folds) | {"mask": feature_mask})


def train_independently(
    sites: list[Site],
    arm: Arm,
    feature_mask: np.ndarray,
    folds: np.ndarray,
    label_mean: float,
    fingerprints: list[str] | None = None,
    uses_prevalence_threshold: bool = False,
) -> list[IndependentSite]:
    """Train `arm` separately at each of `sites`, and score the site's test rows of `folds`.

    A degenerate fold predicts its smoothed class fractions, or `label_mean` for a continuous label.
    A caller that trains the same sites repeatedly can pass their `hash_site_inputs`.
    """
    fingerprints = fingerprints or [hash_site_inputs(site, feature_mask) for site in sites]
    results = [
        _prepare_site(
            site, fingerprint, arm, feature_mask, folds, label_mean, uses_prevalence_threshold
        )
        for site, fingerprint in zip(sites, fingerprints, strict=True)
    ]
    study = results[0].job.arm_study
    learner = models.build_learner(study, results[0].job.layout)
    batch_size = count_folds_per_batch(study, learner)
    for start in range(0, len(folds), batch_size):
        batch_folds = folds[start : start + batch_size]
        members = [result for result in results if np.isin(batch_folds, result.trained_folds).any()]
        if members:
            _train_folds(members, batch_folds, learner)
    return results


def _prepare_site(
    site: Site,
    fingerprint: str,
    arm: Arm,
    feature_mask: np.ndarray,
    folds: np.ndarray,
    label_mean: float,
    uses_prevalence_threshold: bool,
) -> IndependentSite:
    """Build `site`'s job, and fill in the constant scores of its degenerate folds."""
    scores, family = create_empty_scores(site), site.study.family
    folds, classes = (
        folds[np.isin(folds, site.folds.outer)],
        family.get_class_indices(site.cohort.outcome),
    )
    class_counts = np.array(
        [np.bincount(classes[site.folds.outer != fold], None, family.class_count) for fold in folds]
    ).reshape(-1, family.class_count)
    is_degenerate = find_degenerate_fits(class_counts)
    constants = family.compute_intercepts(class_counts[is_degenerate]) + label_mean
    thresholds = compute_initial_thresholds(
        site.study, class_counts[is_degenerate], uses_prevalence_threshold
    )
    for fold, constant, threshold in zip(folds[is_degenerate], constants, thresholds, strict=True):
        scores[site.folds.outer == fold] = *constant, threshold
    job = TrainingJob(
        site.run_query,
        site.study,
        arm,
        site.cohort.layout,
        feature_mask,
        uses_prevalence_threshold=uses_prevalence_threshold,
    )
    lacks_class = bool(is_degenerate.any())
    return IndependentSite(site, job, fingerprint, scores, folds[~is_degenerate], lacks_class)


def _train_folds(
    members: list[IndependentSite], folds: np.ndarray, learner: models.Learner
) -> None:
    """Fill each member's scores for `folds`, from a checkpoint of the same fit if there is one."""
    job, fingerprints = members[0].job, [member.fingerprint for member in members]
    identity = job.arm_study.digest, job.arm.name, fingerprints, folds.tolist()
    store = members[0].site.checkpoints
    checkpoint = FitCheckpoint(store, *identity, job.uses_prevalence_threshold)
    if (saved := checkpoint.load_result()) is not None:
        for index, member in enumerate(members):
            member.scores[np.isin(member.site.folds.outer, folds)] = saved[str(index)]
        return
    initial_weights = learner.create_initial_weights()
    candidates = [build_candidates(member.job, folds, initial_weights) for member in members]
    del initial_weights
    batches = _fit_and_select(members, candidates, len(folds), checkpoint)
    for member, batch in zip(members, batches, strict=True):
        trained = batch.select_models(np.isin(batch.fold, member.trained_folds))
        get_site_data(member.site, job.arm.name, batch).score_test_rows(trained, member.scores)
    scores = (member.scores[np.isin(member.site.folds.outer, folds)] for member in members)
    checkpoint.save_result({str(index): values for index, values in enumerate(scores)})


def _fit_and_select(
    members: list[IndependentSite],
    candidates: list[Candidates],
    fold_count: int,
    checkpoint: FitCheckpoint,
) -> list[ModelBatch]:
    """Fit each member's `candidates`, and return its selected model of each fold."""
    job, batches = members[0].job, [site_candidates.batch for site_candidates in candidates]
    study, pairs = job.arm_study, list(zip(members, batches, strict=True))
    data = StackData([get_site_data(member.site, job.arm.name, batch) for member, batch in pairs])
    is_needed = np.array([np.isin(batch.fold, member.trained_folds) for member, batch in pairs])
    if study.augment.samples:
        generate_training_rows(data, batches)
    exact_fit = ExactFit(data, candidates, is_needed) if study.training.method == "exact" else None
    if exact_fit is None:
        fit_by_averaging(data, batches, is_needed, checkpoint)
    indices = np.tile(np.arange(len(batches[0])), (len(members), 1))
    if study.inner_fold_count:
        if exact_fit:  # only the selected candidates are then fitted on the whole fold
            exact_fit.fit_models(indices[:, batches[0].inner != NO_INNER_FOLD])
        selections = [
            select_models(member.job, fits.batch, fits.class_counts, fold_count)
            for member, fits in zip(members, candidates, strict=True)
        ]
        batches = [batch for batch, _ in selections]
        indices = np.array([selected_indices for _, selected_indices in selections])
    if exact_fit:
        exact_fit.fit_models(indices)
    return [batch.select_models(index) for batch, index in zip(batches, indices, strict=True)]
