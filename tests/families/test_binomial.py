"""The binary label's loss and curves, compared with scipy and scikit-learn."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn import calibration, metrics

from fedasd.families import logistic, score_histograms
from fedasd.tabulation import count_cells


@pytest.fixture(scope="module")
def labels_and_logits():
    rng = np.random.default_rng(0)
    logits = rng.normal(-0.5, 1.5, 20_000)
    return (rng.random(20_000) < expit(0.7 * logits)).astype(int), logits


def build_histogram(labels, logits):
    bins = score_histograms.get_bin_indices(logits)
    return count_cells((2, score_histograms.BIN_COUNT), labels, bins)


def test_roc_curve_matches_scikit_learn(labels_and_logits):
    false_positive_rate, true_positive_rate, _ = metrics.roc_curve(*labels_and_logits)
    expected = np.interp(np.linspace(0, 1, 101), false_positive_rate, true_positive_rate)
    actual = score_histograms.compute_roc_curve(build_histogram(*labels_and_logits))
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_calibration_curve_matches_scikit_learn(labels_and_logits):
    labels, logits = labels_and_logits
    observed, predicted = calibration.calibration_curve(labels, expit(logits), n_bins=10)
    curve = score_histograms.compute_calibration_curve(build_histogram(labels, logits))
    row_counts, probability_sums, positive_counts = curve.T
    np.testing.assert_allclose(probability_sums / row_counts, predicted, atol=5e-3)
    np.testing.assert_allclose(positive_counts / row_counts, observed, atol=5e-3)


def test_log_loss_matches_scikit_learn(labels_and_logits):
    labels, logits = labels_and_logits
    expected = metrics.log_loss(labels, expit(logits))
    assert logistic.compute_log_loss(logits, labels).mean() == pytest.approx(expected)


def test_log_loss_does_not_overflow():
    assert logistic.compute_log_loss(np.array([1e4, -1e4]), np.array([0, 0])).tolist() == [1e4, 0]


@pytest.mark.filterwarnings("error")
def test_probability_matches_scipy_at_any_logit():
    logits = np.array([-np.inf, -1e4, -700, -30, 0, 30, 1e4, np.inf])
    np.testing.assert_allclose(logistic.compute_probability(logits), expit(logits), rtol=1e-14)


@pytest.mark.parametrize("label", [0.0, 1.0])
def test_loss_from_probability_equals_the_log_loss_at_any_logit(label):
    logits = np.array([-1e6, -800, -709, -40, -1, 0, 1e-9, 3, 40, 800, 1e6])
    probabilities = logistic.compute_probability(logits)
    losses = logistic.compute_log_loss_from_probability(logits, probabilities, label)
    np.testing.assert_allclose(losses, np.logaddexp(0, logits) - label * logits, 1e-14, 1e-13)
