"""The decision threshold that evaluation.threshold gives a model before any tuning."""

import numpy as np

from fedasd.families.logistic import compute_logit
from fedasd.statistics.label_sums import LabelSummary
from fedasd.study import Study
from fedasd.study.settings import AUTO_THRESHOLD

RARE_CLASS_FRACTION = 0.1


def should_use_prevalence_threshold(labels: LabelSummary) -> bool:
    """Return whether the threshold is automatic, and a class is under `RARE_CLASS_FRACTION`.

    `labels` covers all sites, so that every fold and arm of a study follows the same rule.
    """
    study, class_counts = labels.study, labels.class_counts
    is_automatic = study.family.has_positive_class and study.evaluation.threshold == AUTO_THRESHOLD
    is_automatic &= not study.training.class_weights  # which already move the decision boundary
    return is_automatic and bool(class_counts.min() < RARE_CLASS_FRACTION * class_counts.sum())


def compute_initial_thresholds(
    study: Study, class_counts: np.ndarray, uses_prevalence: bool
) -> np.ndarray:
    """Return the logits (models,) for the models' training rows `class_counts` (models, classes).

    A model that lacks a class keeps a logit of 0, and so predicts its only class. So does one with
    a target sensitivity, until its threshold is fitted.
    """
    thresholds, setting = np.zeros(len(class_counts)), study.evaluation.threshold
    if not isinstance(setting, str):
        thresholds[:] = compute_logit(setting)
    elif uses_prevalence:
        has_both_classes = class_counts.all(axis=1)
        negative_counts, positive_counts = class_counts[has_both_classes].T
        thresholds[has_both_classes] = np.log(positive_counts / negative_counts)
    return thresholds


def compute_overall_threshold(labels: LabelSummary) -> float:
    """Return the initial threshold of a model that trains on the prevalence of `labels`."""
    uses_prevalence = should_use_prevalence_threshold(labels)
    (threshold,) = compute_initial_thresholds(
        labels.study, labels.class_counts[None], uses_prevalence
    )
    return float(threshold)
