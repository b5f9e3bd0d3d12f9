"""The default decision threshold, which is the training prevalence if a class is rare."""

import numpy as np
import pandas as pd
import pytest

from fedasd.study import Study

FEATURES = ["a", "b"]


def generate_table(intercept, row_count=2000):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=FEATURES)
    return frame.assign(label=(frame.a + intercept + rng.logistic(size=row_count) > 0).astype(int))


@pytest.fixture
def run_table(run_study):
    def run_with_defaults(frame, **settings):
        defaults = {"data__features": FEATURES, "training__method": "exact"}
        return run_study("behavioral", frame, 3, **defaults | settings)

    return run_with_defaults


@pytest.mark.parametrize("intercept", [-3.5, 3.5])
def test_saved_model_predicts_from_the_prevalence_of_a_rare_class(run_table, intercept):
    frame = generate_table(intercept)
    model = run_table(frame).model()
    expected = model.predict_proba(frame)[:, 1] >= frame.label.mean()
    np.testing.assert_array_equal(model.predict(frame).prediction.astype(bool), expected)


def test_every_arm_finds_both_classes(run_table):
    baselines = ["pooled", "local", "personalised"]
    run = run_table(generate_table(-3.5), evaluation__baselines=baselines, evaluation__folds=2)
    assert run.results[["sensitivity", "specificity"]].min(axis=None) > 0.4


@pytest.mark.parametrize("settings", [{}, {"privacy__steps": 10}])
def test_private_model_finds_both_classes(run_table, settings):
    ranges = dict.fromkeys(FEATURES, (-4, 4))
    private = {"privacy__epsilon": 4, "data__ranges": ranges, "training__method": None}
    results = run_table(generate_table(-3.5), **private, **settings).results.set_index("arm")
    assert results.loc["noise-free", ["sensitivity", "specificity"]].min() > 0.25


@pytest.mark.parametrize(
    ("intercept", "threshold"), [(-3.5, 0.5), (-2, "auto")], ids=["explicit", "common class"]
)
def test_threshold_is_one_half(run_table, intercept, threshold):
    run = run_table(generate_table(intercept), evaluation__threshold=threshold)
    assert run.record["points"][0]["threshold"] == 0.5


def test_automatic_threshold_keeps_an_approval_of_one_half_and_has_its_own_digest():
    automatic, explicit = Study(), Study(evaluation={"threshold": 0.5})
    assert automatic.approval_digest == explicit.digest != automatic.digest
