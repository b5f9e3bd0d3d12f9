"""Evaluating given scores on embedded clients, and scikit-learn's metrics of the same scores."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from fedasd.data.folds import Folds
from fedasd.evaluation.estimates import pivot_estimates
from fedasd.evaluation.exact import evaluate_predictions
from fedasd.statistics.label_sums import summarize_labels
from fedasd.study import Study
from tests.support import build_session, build_table_cohort

CLASSES = ("a", "b", "c")
# Metrics from histograms of the scores. All others must match to rounding error.
BINNED_METRIC_TOLERANCES = {"auc": 1e-3, "brier": 3e-4}


def build_study(outcome):
    """Return a study of real sites with one fold, so that no variance is inflated."""
    return Study(
        data={"outcome": outcome, "classes": CLASSES if outcome == "multiclass" else ()},
        federation={"clients": "sites"},
        evaluation={"scheme": "holdout"},
    )


def generate_predictions(outcome, rng, row_count):
    """Return labels (rows,) and imperfect outputs, shaped (rows,) or (rows, classes)."""
    if outcome == "continuous":
        labels = rng.normal(50, 10, row_count)
        return labels, 20 + 0.6 * labels + rng.normal(0, 5, row_count)
    if outcome == "binary":
        labels = (rng.random(row_count) < 0.4).astype(int)
        return labels, 1.5 * labels - 1 + rng.standard_normal(row_count)
    labels = rng.choice(len(CLASSES), row_count, p=[0.25, 0.3, 0.45])
    return labels, np.eye(len(CLASSES))[labels] + rng.standard_normal((row_count, len(CLASSES)))


def stack_scores(outputs):
    """Append a threshold of 0 to `outputs`, as a site stores them."""
    return np.column_stack([outputs, np.zeros(len(outputs))])


def build_scored_session(outcome, labels, arm_outputs, site_indices, **cohort_fields):
    """Open a session whose sites hold `arm_outputs`, each (rows,) or (rows, classes)."""
    scores = {arm: stack_scores(outputs) for arm, outputs in arm_outputs.items()}
    cohort = build_table_cohort(np.zeros((len(labels), 1)), labels, **cohort_fields)
    folds = Folds(*np.zeros((2, len(labels)), int))
    return build_session(build_study(outcome), cohort, site_indices, folds, scores)


def evaluate_outputs(outcome, labels, arm_outputs, site_indices, **cohort_fields):
    """Return the `PerformanceReport` of `arm_outputs`."""
    session = build_scored_session(outcome, labels, arm_outputs, site_indices, **cohort_fields)
    return evaluate_predictions(session, tuple(arm_outputs), summarize_labels(session), True)


def get_strata(report, grouping, arm="federated"):
    """Return `n` and each metric's [value, low, high], by the groups of `grouping`."""
    records = pivot_estimates(report.estimates, [grouping])
    return {group: record for (name, _, group), record in records.items() if name == arm}


def compute_reference_metrics(outcome, labels, outputs):
    """Return scikit-learn's value of each metric that sites.csv has."""
    if outcome == "continuous":
        return {
            "r2": metrics.r2_score(labels, outputs),
            "mae": metrics.mean_absolute_error(labels, outputs),
            "rmse": metrics.root_mean_squared_error(labels, outputs),
        }
    if outcome == "multiclass":
        probabilities, predicted = softmax(outputs, axis=1), outputs.argmax(axis=1)
        return {
            "accuracy": metrics.accuracy_score(labels, predicted),
            "auc": metrics.roc_auc_score(labels, probabilities, multi_class="ovr"),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
            "log_loss": metrics.log_loss(labels, probabilities),
        }
    predicted = (outputs >= 0).astype(int)
    precisions, recalls, *_ = metrics.precision_recall_fscore_support(labels, predicted)
    return {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "auc": metrics.roc_auc_score(labels, outputs),
        "sensitivity": recalls[1],
        "specificity": recalls[0],
        "precision": precisions[1],
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "npv": precisions[0],
        "brier": metrics.brier_score_loss(labels, expit(outputs)),
    }


def assert_metrics_match_references(values, outcome, labels, outputs, tolerance_factor=1.0):
    """Assert that `values`, by metric name, match `compute_reference_metrics`."""
    for name, expected in compute_reference_metrics(outcome, labels, outputs).items():
        tolerance = tolerance_factor * BINNED_METRIC_TOLERANCES.get(name, 1e-8)
        assert values[name] == pytest.approx(expected, abs=tolerance), name
