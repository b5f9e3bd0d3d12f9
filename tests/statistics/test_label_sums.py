"""The label's distribution from its summed weights, compared with numpy."""

import numpy as np
import pytest

from fedasd.statistics.label_sums import summarize_labels
from tests.evaluation.support import build_scored_session, generate_predictions

ROW_COUNT = 200


def summarize_across_sites(outcome, labels):
    return summarize_labels(build_scored_session(outcome, labels, {}, np.arange(ROW_COUNT) % 3))


@pytest.mark.parametrize("outcome", ["binary", "multiclass"])
def test_class_counts_match_numpy(outcome):
    labels, _ = generate_predictions(outcome, np.random.default_rng(0), ROW_COUNT)
    class_counts = summarize_across_sites(outcome, labels).class_counts
    assert class_counts.tolist() == np.bincount(labels).tolist()


@pytest.mark.parametrize(("mean", "sd"), [(50, 10), (-3, 1), (1e6, 1), (1e-6, 1e-7), (0, 1e10)])
def test_continuous_moments_match_numpy(mean, sd):
    labels = np.random.default_rng(0).normal(mean, sd, ROW_COUNT)
    summary = summarize_across_sites("continuous", labels)
    assert summary.class_counts.tolist() == [ROW_COUNT]
    np.testing.assert_allclose([summary.mean, summary.sd], [labels.mean(), labels.std()], 1e-3)


@pytest.mark.parametrize(
    "value",
    [
        0,
        0.1,
        37.3,
        -1e6 - 0.1,
        1e-3,
    ],
)
def test_constant_label_has_a_standard_deviation_of_zero(value):
    assert summarize_across_sites("continuous", np.full(ROW_COUNT, value)).sd == 0
