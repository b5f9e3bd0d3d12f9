"""Baselines that are trained on the pooled rows, and so exist only in simulation."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from fedasd.analyses.prediction.arms import Arm, TrainedBy, list_arms
from fedasd.analyses.prediction.independent import hash_site_inputs, train_independently
from fedasd.analyses.prediction.thresholds import (
    compute_initial_thresholds,
    should_use_prevalence_threshold,
)
from fedasd.errors import FedasdError
from fedasd.evaluation.score_store import create_empty_scores
from fedasd.families.logistic import compute_logit
from fedasd.families.score_histograms import BIN_COUNT, find_threshold, get_bin_indices
from fedasd.federation.site import Site
from fedasd.models.resources import choose_thread_count
from fedasd.models.rows import FeatureRows
from fedasd.models.scaling import compute_moment_sums, fit_scaling, get_table_block_width
from fedasd.statistics.label_sums import LabelSummary
from fedasd.statistics.rare_features import compute_pooled_feature_mask
from fedasd.storage import Arrays, Store
from fedasd.study.seeds import derive_seed
from fedasd.study.settings import INNER_FOLD_COUNT
from fedasd.tabulation import count_cells

MIN_SKLEARN_ROW_COUNT = 3  # the number of neighbours of the `knn` baseline


def score_pooled_arms(pooled_site: Site) -> Arrays:
    """Return the out-of-fold scores of each pooled arm, by arm name."""
    study, layout = pooled_site.study, pooled_site.cohort.layout
    get_feature_mask = cache(partial(compute_pooled_feature_mask, pooled_site.cohort))
    labels = LabelSummary.from_labels(study, pooled_site.cohort.outcome)
    uses_prevalence, scores = should_use_prevalence_threshold(labels), {}
    for arm in list_arms(study):
        is_skipped = arm.find_skip_reason(study, layout, is_simulated=True)
        if arm.trained_by is TrainedBy.POOL and not is_skipped:
            score_model = _score_sklearn_model if arm.build_estimator else _score_study_model
            scores[arm.name] = score_model(pooled_site, arm, get_feature_mask(), uses_prevalence)
    return scores


def _score_study_model(
    pooled_site: Site, arm: Arm, feature_mask: np.ndarray, uses_prevalence_threshold: bool
) -> np.ndarray:
    """Cross-validate the study's model. On the CPU, a network's folds train in parallel threads."""
    study, tested_folds = pooled_site.study, pooled_site.folds.tested_folds
    fingerprints = [hash_site_inputs(pooled_site, feature_mask)]

    def score_folds(folds: np.ndarray) -> np.ndarray:
        site = replace(pooled_site, store=Store())
        (result,) = train_independently(
            [site], arm, feature_mask, folds, 0.0, fingerprints, uses_prevalence_threshold
        )
        return result.scores

    thread_count = 1
    if study.is_network:
        thread_count = choose_thread_count(study, pooled_site.cohort, len(tested_folds))
    if thread_count == 1:
        return score_folds(tested_folds)
    with ThreadPoolExecutor(thread_count) as executor:
        # Each result is NaN outside its fold, and fmax ignores NaN.
        return np.fmax.reduce(list(executor.map(score_folds, tested_folds[:, None])))


def _score_sklearn_model(
    pooled_site: Site, arm: Arm, feature_mask: np.ndarray, uses_prevalence_threshold: bool
) -> np.ndarray:
    """Cross-validate `arm`'s scikit-learn classifier, with the study's scaling and threshold."""
    assert arm.build_estimator
    study, cohort, folds = pooled_site.study, pooled_site.cohort, pooled_site.folds
    rows = FeatureRows.from_features(cohort.features, cohort.outcome)
    classes, table_width = cohort.outcome.astype(int), get_table_block_width(cohort.layout)
    scores = create_empty_scores(pooled_site)
    for fold in folds.tested_folds:
        train_mask, test_mask = folds.outer != fold, folds.outer == fold
        sum_moments = partial(compute_moment_sums, rows, train_mask[None])
        row_counts = train_mask.sum(keepdims=True)
        scaling = fit_scaling(
            sum_moments, row_counts, feature_mask, study.data.scaling, table_width
        )
        features = rows.scale_features(scaling.mean[0], scaling.inverse_scale[0])
        estimator = arm.build_estimator(derive_seed(study.seed, arm.name, fold) % 2**32)
        predict_logits = partial(_fit_and_predict_logits, estimator, features, classes)
        scores[test_mask, 0] = predict_logits(train_mask, test_mask)
        if sensitivity := study.evaluation.target_sensitivity:
            histogram = np.zeros(BIN_COUNT)
            for inner_mask in folds.inner == np.arange(INNER_FOLD_COUNT)[:, None]:
                positive_mask = train_mask & inner_mask & (classes == 1)
                logits = predict_logits(train_mask & ~inner_mask, positive_mask)
                histogram += count_cells((BIN_COUNT,), get_bin_indices(logits))
            scores[test_mask, 1] = find_threshold(histogram, sensitivity)
        else:
            class_counts = np.bincount(classes[train_mask], minlength=2)[None]
            scores[test_mask, 1] = compute_initial_thresholds(
                study, class_counts, uses_prevalence_threshold
            )
    return scores


def _fit_and_predict_logits(
    estimator: Any,
    features: np.ndarray,
    classes: np.ndarray,
    train_mask: np.ndarray,
    test_mask: np.ndarray,
) -> np.ndarray:
    from sklearn.exceptions import ConvergenceWarning

    if not test_mask.any():
        return np.zeros(0)
    if train_mask.sum() < MIN_SKLEARN_ROW_COUNT:
        raise FedasdError(
            f"The tree, knn and mlp baselines require {MIN_SKLEARN_ROW_COUNT} training rows per "
            f"fold; got {train_mask.sum()}. Remove them from evaluation.baselines."
        )
    # MLPClassifier warns when it stops at its default of 200 epochs.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        estimator.fit(features[train_mask], classes[train_mask])
    return compute_logit(estimator.predict_proba(features[test_mask]) @ estimator.classes_)
