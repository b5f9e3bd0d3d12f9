"""The default step sizes, the baselines of a linear model, and the report of non-convergence."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from fedasd.analyses.document import list_notes
from fedasd.analyses.prediction import independent
from fedasd.analyses.prediction.arms import LOCAL, POOLED
from fedasd.analyses.prediction.independent import train_independently
from fedasd.data.folds import Folds
from fedasd.federation.site import Site
from fedasd.models import row_space
from fedasd.study import Study
from fedasd.training.convergence import is_loss_falling, is_loss_unstable
from tests.support import assert_runs_equal, build_table_cohort, get_metric_values

STRATEGIES = ["fedavg", "fedprox", "scaffold"]
ROUND_NUMBERS = np.arange(20)
CONVERGED_CURVE = 0.3 + 0.4 * np.exp(-ROUND_NUMBERS / 3)


def test_increasing_or_spiking_loss_is_unstable():
    spikes = np.tile([0.1, 0], 10)
    assert not is_loss_unstable(CONVERGED_CURVE, is_sampled=False)
    assert is_loss_unstable(CONVERGED_CURVE + spikes, is_sampled=False)
    assert is_loss_unstable(np.append(0.7, np.full(19, 1.2)), is_sampled=False)
    assert not is_loss_unstable(CONVERGED_CURVE + spikes, is_sampled=True)


def test_constant_decrease_is_detected_at_any_rate_but_noise_is_not():
    assert is_loss_falling(0.69 - 1e-2 * ROUND_NUMBERS)
    assert is_loss_falling(0.69 - 1e-7 * ROUND_NUMBERS)
    assert not is_loss_falling(CONVERGED_CURVE) and not is_loss_falling(np.full(20, 0.69))
    noise = np.random.default_rng(0).normal(0, 0.03, (200, 20))
    assert np.mean([is_loss_falling(curve) for curve in CONVERGED_CURVE + noise]) < 0.1


def test_unconverged_point_is_reported_and_baselines_are_exact_fits(
    run_study, generated_data_directory
):
    settings = {"training__method": "fedavg", "evaluation__baselines": ["pooled", "local"]}
    data = generated_data_directory / "questionnaire.csv"
    sweep_run = run_study("behavioral", data, 3, sweep__training__rate=[1.0, 0.001], **settings)
    (note,) = [note for note in list_notes(sweep_run.record["points"]) if "converge" in note]
    assert note.startswith("Point 2: Training by fedavg at 3 clients did not converge")
    exact = run_study("behavioral", data, 3, **settings | {"training__method": "exact"})
    np.testing.assert_allclose(
        get_metric_values(sweep_run, "pooled")[1], get_metric_values(exact)[0], atol=1e-9
    )
    assert np.array_equal(
        get_metric_values(sweep_run, "local")[1], get_metric_values(exact, "local")[0]
    )


@pytest.mark.parametrize("method", STRATEGIES)
def test_default_step_converges_on_wide_rows_of_unit_norm(method, run_study):
    rng = np.random.default_rng(0)
    labels = np.arange(240) % 3 == 0
    features = rng.standard_normal((240, 300)) + 0.15 * labels[:, None]
    settings = {"data__scaling": "shared", "training__penalty": 2, "evaluation__folds": 3}
    exact, averaged = (
        run_study("behavioral", (features, labels), 6, training__method=name, **settings)
        for name in ("exact", method)
    )
    assert "converge" not in str(averaged.record["points"][0]["notes"])
    assert averaged.results.brier[0] == pytest.approx(exact.results.brier[0], abs=0.01)


@pytest.mark.parametrize("batch_size", [0, 4])
@pytest.mark.parametrize("method", STRATEGIES)
def test_default_step_is_stable_for_squared_loss_at_tiny_clients(method, batch_size, run_study):
    rng = np.random.default_rng(0)
    features = rng.standard_t(4, (300, 6))
    data = features, features[:, 0] + rng.standard_normal(300)
    settings = {"data__outcome": "continuous", "federation__partition": "quantity"}
    settings |= {"evaluation__folds": 3, "training__penalty": 1}
    exact = run_study("behavioral", data, 50, training__method="exact", **settings)
    averaged = run_study(
        "behavioral", data, 50, training__method=method, training__batch=batch_size, **settings
    )
    assert averaged.results.r2[0] == pytest.approx(exact.results.r2[0], abs=0.05)


@pytest.mark.parametrize("outcome", ["binary", "continuous", "multiclass"])
@pytest.mark.parametrize("width", [5, 400])
def test_single_site_fit_matches_scikit_learn_in_feature_space_and_row_space(width, outcome):
    rng, folds = np.random.default_rng(0), np.arange(40, dtype=np.int16) % 2
    features = rng.standard_normal((40, width)) * rng.uniform(1, 5, width) + 3
    features[7] = features[5]  # the rows are not of full rank
    labels = {"binary": rng.integers(0, 2, 40), "continuous": rng.normal(9, 4, 40)}
    labels = labels.get(outcome, rng.integers(0, 3, 40))
    data = {"outcome": outcome} | ({"classes": list("abc")} if outcome == "multiclass" else {})
    study = Study(data=data, training={"method": "fedavg", "penalty": 3})
    cohort = build_table_cohort(features, labels, is_binary=outcome == "binary")
    site = Site("all", study, cohort, Folds(folds, 0 * folds))
    assert row_space.is_row_space_faster(40, width, 1) == (width > 40)
    (result,) = train_independently([site], POOLED, np.ones(width, bool), np.arange(2), 0.0)
    scaler = StandardScaler().fit(features[folds == 1])
    model = Ridge(3) if outcome == "continuous" else LogisticRegression(C=1 / 3, tol=1e-10)
    model.fit(scaler.transform(features[folds == 1]), labels[folds == 1])
    predict = getattr(model, "decision_function", model.predict)
    expected = predict(scaler.transform(features[folds == 0])).reshape(20, -1)
    scores = result.scores[folds == 0, :-1]
    if outcome == "multiclass":  # a constant added to all classes has no effect
        scores, expected = (
            values - values.mean(axis=1, keepdims=True) for values in (scores, expected)
        )
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_local_arm_is_bitwise_equal_for_stacked_and_unstacked_sites():
    rng, study, sites = np.random.default_rng(0), Study(evaluation={"folds": 4}), []
    for index, row_count in enumerate([17, 18, 20, 20]):
        features = rng.standard_normal((row_count, 5))
        features[rng.random(features.shape) < 0.1 * (index % 2)] = np.nan
        folds = Folds(*rng.integers(0, [[4], [3]], (2, row_count), np.int16))
        cohort = build_table_cohort(features, rng.random(row_count) < 0.4)
        sites.append(Site(str(index), study, cohort, folds))
    arguments = LOCAL, np.ones(5, bool), np.arange(4), 0.0
    for site, stacked in zip(sites, train_independently(sites, *arguments), strict=True):
        (unstacked,) = train_independently([site], *arguments)
        assert np.isfinite(unstacked.scores).all() and np.array_equal(
            unstacked.scores, stacked.scores
        )


@pytest.mark.parametrize("method", ["fedavg", "scaffold"])
def test_linear_minibatch_training_is_bitwise_equal_for_stacked_and_unstacked_sites(
    method, run_study, generated_data_directory, monkeypatch
):
    settings = {"training__method": method, "training__batch": 4, "training__rounds": 3}
    settings |= {"federation__partition": "dirichlet", "federation__dropout": 0.2}
    settings |= {"evaluation__folds": 2, "evaluation__baselines": ["local", "personalised"]}
    data = generated_data_directory / "questionnaire.csv"
    stacked = run_study("behavioral", data, 16, **settings)
    monkeypatch.setattr("fedasd.analyses.prediction.stacking.MAX_LINEAR_SITES", 1)
    assert_runs_equal(stacked, run_study("behavioral", data, 16, **settings))


def test_sweep_shares_a_baseline_between_strategies_but_not_between_different_rows(
    run_study, generated_data_directory, monkeypatch
):
    fitted_arms, fit_and_select = [], independent._fit_and_select

    def record_fit(members, *arguments):
        fitted_arms.append(members[0].job.arm.name)
        return fit_and_select(members, *arguments)

    monkeypatch.setattr(independent, "_fit_and_select", record_fit)
    settings = {"evaluation__baselines": ["pooled"], "evaluation__folds": 2}
    settings |= {
        "training__method": ["exact", "scaffold"],
        "sweep__federation__feature_skew": [0, 2],
    }
    sweep_run = run_study(
        "behavioral", generated_data_directory / "questionnaire.csv", 3, **settings
    )
    assert fitted_arms == ["pooled"] * 2
    assert len(np.unique(get_metric_values(sweep_run, "pooled"), axis=0)) == 2
