"""An AUC depends on the order of the scores, however narrow a strong penalty makes them."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

FEATURES = ["a", "b", "c"]
STRONG_PENALTY = 1e6
OUTCOME_SETTINGS = {
    "binary": {"data__label": "label"},
    "multiclass": {
        "data__label": "kind",
        "data__outcome": "multiclass",
        "data__classes": list("pqr"),
    },
}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(607, 3)), columns=FEATURES)
    latent = frame.a + frame.b + rng.logistic(size=len(frame))
    return frame.assign(
        site=rng.integers(0, 4, len(frame)),
        label=(latent > 1).astype(int),
        kind=np.array(list("pqr"))[np.digitize(latent, [-1.5, 0])],
    )


@pytest.fixture
def run_penalised(run_study, table):
    def run_with_defaults(outcome="binary", **settings):
        defaults = OUTCOME_SETTINGS[outcome] | {
            "data__features": FEATURES,
            "data__ranges": dict.fromkeys(FEATURES, (-5, 5)),
            "data__site": "site",
            "training__method": "exact",
            "training__penalty": STRONG_PENALTY,
        }
        return run_study("behavioral", table, "sites", **defaults | settings)

    return run_with_defaults


def compute_reference_auc(run, table):
    probabilities = run.model().predict_proba(table)
    if probabilities.shape[1] == 2:
        return roc_auc_score(table.label, probabilities[:, 1])
    return roc_auc_score(table.kind, probabilities, multi_class="ovr")


@pytest.mark.parametrize("outcome", OUTCOME_SETTINGS)
def test_cross_validated_aucs_are_those_of_the_saved_model(run_penalised, table, outcome):
    run = run_penalised(outcome, evaluation__baselines=["pooled", "local"])
    expected = compute_reference_auc(run, table)
    np.testing.assert_allclose(run.results.query("arm != 'local'").auc, expected, atol=0.015)
    np.testing.assert_allclose(run.results.auc_within_site, expected, atol=0.03)
    assert run.sites.auc.min() > expected - 0.1


def test_calibration_and_target_sensitivity_survive_a_strong_penalty(run_penalised, table):
    run = run_penalised(
        training__penalty=1e4, evaluation__calibrate=True, evaluation__threshold="sensitivity:0.8"
    )
    result = run.results.iloc[0]
    assert result.auc == pytest.approx(compute_reference_auc(run, table), abs=0.015)
    assert result.sensitivity == pytest.approx(0.8, abs=0.06)
    assert 0.5 < result.calibration_slope < 1.5


@pytest.mark.parametrize("outcome", OUTCOME_SETTINGS)
@pytest.mark.parametrize(("epsilon", "tolerance"), [(None, 0.001), (50, 0.03)])
def test_validation_gives_the_true_auc(
    run_penalised, run_study, table, outcome, epsilon, tolerance
):
    run = run_penalised(outcome, evaluation__scheme="holdout")
    model_path = run.folder / "models/point-1.safetensors"
    validation = run_study(
        model_path, table, data__site="site", privacy__epsilon=epsilon, evaluation__baselines=None
    )
    expected = compute_reference_auc(run, table)
    assert validation.results.auc[0] == pytest.approx(expected, abs=tolerance)


def test_small_sites_without_signal_rank_by_chance(run_study):
    """Each fold's intercept is lower the more cases it tests, which must not count."""
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.normal(size=(900, 3)), columns=FEATURES)
    frame = frame.assign(site=frame.index // 15, label=rng.integers(0, 2, len(frame)))
    run = run_study(
        "behavioral",
        frame,
        "sites",
        data__features=FEATURES,
        data__site="site",
        training__method="exact",
        training__penalty=125,
        evaluation__baselines=["local"],
    )
    np.testing.assert_allclose(run.results.auc_within_site, 0.5, atol=0.1)
