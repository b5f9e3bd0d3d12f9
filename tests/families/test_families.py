"""What every family must satisfy: its gradients are derivatives, and its two losses agree."""

import numpy as np
import pytest

from fedasd.evaluation.term_sums import get_arm_indices, sum_terms
from fedasd.families import FAMILY_TYPES
from fedasd.families.base import IDENTITY_CALIBRATION
from fedasd.families.metrics import HeldOutPredictions, TermGrid, get_metric_names
from tests.evaluation.support import build_study, generate_predictions, stack_scores

ROW_COUNT = 200
STEP = 1e-4  # of the finite differences


@pytest.fixture(params=FAMILY_TYPES)
def family(request):
    return build_study(request.param).family


@pytest.fixture
def labels_and_outputs(family):
    return generate_predictions(family.name, np.random.default_rng(0), ROW_COUNT)


@pytest.fixture
def scores_and_targets(family, labels_and_outputs):
    """Return both, shaped (outputs, rows)."""
    labels, outputs = labels_and_outputs
    targets = family.compute_targets(labels.astype(float), IDENTITY_CALIBRATION)[0]
    return np.atleast_2d(outputs.T), targets


def test_metric_gradients_match_finite_differences(family, labels_and_outputs):
    labels, outputs = labels_and_outputs
    scores = np.stack([stack_scores(outputs), stack_scores(outputs[::-1])])
    predictions = HeldOutPredictions.from_scores(scores, labels, np.arange(ROW_COUNT))
    # A `label_mean` far from the labels' own, as in a subgroup, gives every term a derivative.
    terms = family.compute_metric_terms(predictions, TermGrid(256, label_mean=30.0, label_sd=10.0))
    sums = sum_terms(terms, get_arm_indices(predictions), predictions.arm_count)
    names, rng = get_metric_names(family.pooled_metrics), np.random.default_rng(1)
    gradients = family.compute_metric_gradients(sums, names)
    for block, values in sums.items():
        direction = values * rng.standard_normal(values.shape)  # empty cells stay empty
        above, below = (
            family.compute_metrics(sums | {block: values + step * direction}, names)
            for step in (STEP, -STEP)
        )
        for name in names:
            actual = (gradients[name].get(block, 0) * direction).sum(axis=1)
            expected = (above[name] - below[name]) / (2 * STEP)
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-6, err_msg=f"{name} by {block}")


@pytest.mark.parametrize("score_scale", [1, 1000])
def test_numpy_loss_equals_the_tensor_loss(family, scores_and_targets, score_scale):
    import torch

    scores, targets = score_scale * scores_and_targets[0], scores_and_targets[1]
    expected = family.compute_tensor_loss(torch.tensor(scores.T), torch.tensor(targets.T)).numpy().T
    for means in (None, family.compute_means(scores)):
        actual = family.compute_loss(scores, targets, means)
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12)


def test_loss_gradient_is_the_mean_minus_the_target(family, scores_and_targets):
    scores, targets = scores_and_targets
    direction = np.random.default_rng(1).standard_normal(scores.shape)
    above, below = (family.compute_loss(scores + h * direction, targets) for h in (STEP, -STEP))
    actual = ((family.compute_means(scores) - targets) * direction).sum(axis=0)
    np.testing.assert_allclose(actual, (above - below).sum(axis=0) / (2 * STEP), atol=1e-6)


@pytest.mark.parametrize("output_scale", [1, -1e6])
def test_bounded_terms_are_within_their_declared_norm(family, labels_and_outputs, output_scale):
    labels, outputs = labels_and_outputs
    values, count = (
        family.compute_test_values(output_scale * outputs, labels),
        family.test_value_count,
    )
    edges = family.compute_test_edges(np.zeros(count), np.ones(count), 100)
    terms = family.compute_bounded_terms(values, labels, edges, np.ones((count, 2)))
    norms = np.linalg.norm(terms.reshape(ROW_COUNT, -1), axis=1)
    assert norms.max() <= family.bounded_term_norm + 1e-12
