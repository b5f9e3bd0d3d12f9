"""Cross-validation: agreement with the pooled fit, and isolation of the test rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedasd import models
from fedasd.data.folds import Folds
from fedasd.families.logistic import compute_probability
from fedasd.models.batch import FINAL_FOLD
from fedasd.models.rows import FeatureRows
from fedasd.study import Study
from tests.support import build_table_cohort, fit_fold, get_weights


def generate_cohort(seed, row_count=90, width=5, missing_fraction=0.0):
    rng = np.random.default_rng(seed)
    features = rng.standard_normal((row_count, width)) + rng.standard_normal((row_count, 1))
    labels = features[:, 0] + rng.standard_normal(row_count) > 0
    labels[:4] = True, False, True, False
    features[4:][rng.random((row_count - 4, width)) < missing_fraction] = np.nan
    return build_table_cohort(features, labels)


def predict_probabilities(cohort, model):
    rows = FeatureRows.from_features(cohort.features, cohort.outcome)
    return compute_probability(
        models.build_learner(Study(), cohort.layout).compute_logits(rows, model)
    )[0]


@pytest.mark.parametrize(
    ("kind", "offset"),
    [("logistic", 20_200_615), ("logistic", -999_000_000), ("mlp", -999_000_000)],
)
def test_predictions_are_invariant_to_a_large_feature_offset(offset, kind, run_study):
    cohort = generate_cohort(0, 300, missing_fraction=0.05)
    settings = {
        "model__kind": kind,
        "training__method": "exact" if kind == "logistic" else "fedavg",
    }
    predictions = []
    for features in (cohort.features, cohort.features + np.array([offset, 0, 0, 0, 0])):
        run = run_study(
            "behavioral", (features, cohort.outcome), 3, evaluation__folds=2, **settings
        )
        assert kind == "mlp" or "converge" not in str(run.record["points"][0]["notes"])
        predictions.append(compute_probability(run.model().compute_predictions(features).logits))
    assert np.abs(predictions[0] - predictions[1]).mean() < (1e-4 if kind == "logistic" else 0.03)


@given(
    seed=st.integers(0, 10**6),
    row_count=st.integers(12, 200),
    width=st.integers(1, 30),
    penalty=st.sampled_from([0.1, 1.0, 100.0]),
    partition=st.sampled_from(["random", "one row each", "one class each"]),
    missing_fraction=st.sampled_from([0.0, 0.1]),
)
def test_exact_fit_matches_sklearn_on_the_pooled_rows(
    seed, row_count, width, penalty, partition, missing_fraction
):
    cohort, rng = (
        generate_cohort(seed, row_count, width, missing_fraction),
        np.random.default_rng(seed),
    )
    units = 10.0 ** rng.integers(-4, 7, width)
    cohort = build_table_cohort((cohort.features + 20) * units, cohort.outcome)
    client_indices = {
        "random": rng.integers(0, 7, row_count),
        "one row each": np.arange(row_count),
        "one class each": cohort.outcome,
    }
    model = fit_fold(
        Study(training={"penalty": penalty}), cohort, client_indices[partition], FINAL_FOLD
    )
    solver = LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-12, max_iter=200)
    reference = make_pipeline(SimpleImputer(), StandardScaler(), solver).fit(
        cohort.features, cohort.outcome
    )
    actual = predict_probabilities(cohort, model)
    np.testing.assert_allclose(
        actual, reference.predict_proba(cohort.features)[:, 1], atol=1e-6, rtol=0
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"evaluation": {"threshold": "sensitivity:0.9"}},
        {"training": {"method": "fedavg", "batch": 8}},
        {"training": {"method": "fedadam"}},
        {"training": {"method": "scaffold"}},
        {"training": {"rounds": 2}, "model": {"kind": "mlp"}},
        {"augment": {"samples": 40, "epochs": 2}},
    ],
)
def test_fold_model_is_independent_of_its_test_rows(settings):
    study, cohort, client_indices = (
        Study(**settings),
        generate_cohort(0, 180, missing_fraction=0.05),
        np.arange(180) % 2,
    )
    folds = Folds(np.arange(180) % 3, np.random.default_rng(0).integers(0, 3, 180))
    test_mask = folds.outer == 0
    altered_cohort = build_table_cohort(
        np.where(test_mask[:, None], 1000 - 7 * cohort.features, cohort.features),
        np.where(test_mask, 1 - cohort.outcome, cohort.outcome),
    )

    def fit_both_cohorts(fold):
        cohorts = cohort, altered_cohort
        return [fit_fold(study, data, client_indices, fold, folds) for data in cohorts]

    np.testing.assert_equal(*map(vars, fit_both_cohorts(0)))
    assert not np.array_equal(*(model.weights for model in fit_both_cohorts(1)))


def test_client_sampling_changes_the_model_and_masking_does_not(
    run_study, generated_data_directory
):
    table_path = generated_data_directory / "questionnaire.csv"

    def fit_weights(**settings):
        run = run_study("behavioral", table_path, 6, training__method="fedavg", **settings)
        return get_weights(run)

    weights = fit_weights(federation__fraction=0.5)
    assert not np.allclose(weights, fit_weights())
    assert np.array_equal(weights, fit_weights(federation__fraction=0.5, privacy__masking=True))


def test_target_sensitivity_is_met_on_test_rows(run_study):
    rng = np.random.default_rng(0)
    labels = rng.random(4000) < 0.1
    data = rng.standard_normal((4000, 3)) + 0.7 * labels[:, None], labels
    default_run = run_study("behavioral", data, 3, training__method="exact")
    target_run = run_study(
        "behavioral",
        data,
        3,
        training__method="exact",
        evaluation__threshold="sensitivity:0.9",
        evaluation__baselines=["mlp"],
        evaluation__folds=2,
    )
    assert default_run.results.sensitivity[0] < 0.4
    np.testing.assert_allclose(target_run.results.sensitivity, 0.9, atol=0.04)
    assert target_run.model().evaluate(data).value["sensitivity"] == pytest.approx(0.9, abs=0.03)
