"""data.adjust, compared with neuroCombat and scikit-learn."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from neuroCombat import neuroCombat
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import brier_score_loss
from sklearn.preprocessing import StandardScaler

from fedasd import FedasdError, load_model
from fedasd.cohort import TERM_PREFIX
from fedasd.data.folds import Folds
from fedasd.models.adjustment import adjust_features, fit_site_effects
from fedasd.statistics.feature_adjustment import fit_fold_adjustment
from fedasd.study import Study
from tests.support import build_session, build_table_cohort, invoke_cli

FEATURES = [f"x{index}" for index in range(12)]
DATA_SETTINGS = {"data__features": FEATURES, "data__site": "site", "data__covariates": ["years"]}
PREDICTION_SETTINGS = DATA_SETTINGS | {
    "training__method": "exact",
    "training__penalty": 1,
    "evaluation__folds": 3,
}


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    site = rng.choice(4, 300, p=[0.03, 0.17, 0.3, 0.5])
    years, label = rng.uniform(6, 30, 300), rng.integers(0, 2, 300)
    noise = rng.standard_normal((300, 12)) * rng.uniform(0.5, 2, (4, 12))[site]
    values = (
        noise
        + rng.normal(0, 2, (4, 12))[site]
        + np.outer(years, rng.normal(0, 0.1, 12))
        + 0.5 * label[:, None]
    )
    return pd.DataFrame(values, columns=FEATURES).assign(site=site, years=years, label=label)


def run_neurocombat(frame, covariates=("years",)):
    design = frame[["site", *covariates]]
    return neuroCombat(frame[FEATURES].T, design, "site", continuous_cols=covariates)["data"].T


def run_federated_combat(frame, test_mask):
    fields = {
        "sites": frame.site.to_numpy(),
        "site_names": tuple("abcd"),
        "covariates": {TERM_PREFIX + "years": frame.years.to_numpy()},
    }
    cohort = build_table_cohort(frame[FEATURES].to_numpy(), frame.label, **fields)
    study, folds = Study(data={"adjust": "combat"}), Folds(1 - test_mask, np.zeros(len(frame), int))
    adjustment = fit_fold_adjustment(build_session(study, cohort, cohort.sites, folds), study, 0)
    cohort = replace(cohort, outcome=np.nan * cohort.outcome)
    site_effects = fit_site_effects(cohort, "combat", adjustment, ~test_mask)
    return adjust_features(cohort, "combat", adjustment, site_effects)


def test_combat_matches_neurocombat_and_ignores_test_rows(frame):
    test_mask = frame.index.to_numpy() % 5 == 0
    frame.loc[test_mask, FEATURES] += 100
    actual = run_federated_combat(frame, test_mask)[~test_mask]
    np.testing.assert_allclose(actual, run_neurocombat(frame[~test_mask]), rtol=0, atol=1e-3)


def test_combat_harmonizes_an_unseen_site_and_preserves_missing_values(frame):
    frame.loc[::7, "x0"] = np.nan
    new_site_mask = frame.site.to_numpy() == 2
    actual = run_federated_combat(frame, new_site_mask)
    assert (
        np.abs(np.nanmean(actual[new_site_mask], 0) - np.nanmean(actual[~new_site_mask], 0)).max()
        < 0.6
    )
    assert (np.isnan(actual) == frame[FEATURES].isna()).all(axis=None)


@pytest.mark.parametrize("method", ["regress", "combat"])
def test_saved_model_matches_sklearn_on_adjusted_features(run_study, frame, method):
    frame = frame.query("site > 0")
    run = run_study(
        "behavioral",
        frame,
        data__adjust=method,
        evaluation__baselines=["pooled", "local"],
        **PREDICTION_SETTINGS,
    )
    regression = LinearRegression().fit(frame[["years"]], frame[FEATURES])
    rows = (
        frame[FEATURES] - regression.predict(frame[["years"]])
        if method == "regress"
        else run_neurocombat(frame)
    )
    rows = StandardScaler().fit_transform(rows)
    expected = LogisticRegression(tol=1e-12).fit(rows, frame.label).predict_proba(rows)
    np.testing.assert_allclose(run.model().predict_proba(frame), expected, atol=1e-4)
    assert run.results.auc[0] == pytest.approx(run.results.auc[1], abs=1e-4)


@pytest.fixture
def combat_model(run_study, frame):
    """Return a model that has not seen site 3."""
    training_rows = frame.query("site < 3")
    return run_study(
        "behavioral", training_rows, data__adjust="combat", **PREDICTION_SETTINGS
    ).model()


def test_prediction_at_a_training_site_is_independent_of_the_other_rows(combat_model, frame):
    rows = frame.query("site == 2").reset_index(drop=True)
    expected = combat_model.predict_proba(rows)
    for subset in (rows.query("label == 1"), rows[:1]):
        np.testing.assert_allclose(combat_model.predict_proba(subset), expected[subset.index])
    named_rows = {"2": rows.drop(columns="site")}
    np.testing.assert_allclose(combat_model.predict_proba(named_rows), expected)


def test_predict_excludes_a_missing_covariate(combat_model, frame):
    predicted = combat_model.predict(frame.query("site == 2")[:2].assign(years=[10, np.nan]))
    assert predicted.reason.tolist() == ["", "a covariate missing"]


def test_new_site_without_a_reference_is_rejected(combat_model, frame, tmp_path):
    with pytest.raises(FedasdError, match=r"site '3'.*fedasd harmonize"):
        combat_model.predict(frame)
    with pytest.raises(FedasdError, match=r"site '3'.*fedasd harmonize"):
        combat_model.validate(frame, tmp_path / "validation")
    with pytest.raises(FedasdError, match="no site is named"):
        combat_model.predict(frame.drop(columns="site"))


def test_training_rows_as_a_reference_give_the_training_predictions(combat_model, frame, tmp_path):
    rows = frame.query("site == 2")
    renamed_rows = rows.assign(site="east")
    combat_model.harmonize(renamed_rows.drop(columns="label"), tmp_path / "east.safetensors")
    actual = load_model(tmp_path / "east.safetensors").predict_proba(renamed_rows[:3])
    np.testing.assert_allclose(actual, combat_model.predict_proba(rows)[:3])


@pytest.mark.parametrize("prefix", ["", "east="])
def test_harmonize_command_stores_a_site_without_a_column(combat_model, frame, tmp_path, prefix):
    rows = frame.query("site == 3").drop(columns="site")
    rows.to_csv(tmp_path / "reference.csv", index=False)
    rows[:2].to_csv(tmp_path / "new.csv", index=False)
    model_path, output_path = tmp_path / "east.safetensors", tmp_path / "predictions.csv"
    invoke_cli(
        "harmonize", combat_model.path, f"{prefix}{tmp_path}/reference.csv", "--out", model_path
    )
    invoke_cli("predict", model_path, f"{prefix}{tmp_path}/new.csv", "--out", output_path)
    expected = load_model(model_path).predict_proba({"east": rows})[:2, 1]
    np.testing.assert_allclose(pd.read_csv(output_path).probability, expected, atol=1e-4)


def test_validation_uses_the_stored_site_effects(combat_model, frame, tmp_path):
    rows = frame.query("site == 3")
    model = combat_model.harmonize(rows[:30], tmp_path / "new.safetensors")
    run = model.validate(rows[30:], tmp_path / "validation")
    expected = brier_score_loss(rows.label[30:], model.predict_proba(rows[30:])[:, 1])
    assert run.results.brier[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("selection", "message"),
    [("site == 3 and label == 1", "only one value of the label"), ("index < 9", "at least 10")],
)
def test_unrepresentative_reference_is_rejected(combat_model, frame, tmp_path, selection, message):
    with pytest.raises(FedasdError, match=message):
        combat_model.harmonize(frame.query(selection), tmp_path / "new.safetensors")


def test_associate_with_combat_matches_statsmodels(run_study, frame):
    run = run_study(
        "behavioral",
        frame,
        analysis__kind="associate",
        data__adjust="combat",
        evaluation__baselines=None,
        **DATA_SETTINGS,
    )
    harmonized = run_neurocombat(frame, ["years", "label"])
    fit = smf.ols("y ~ label + years + C(site)", frame.assign(y=harmonized[:, 0])).fit()
    assert run.table("associations").t[0] == pytest.approx(fit.tvalues.label, abs=1e-3)


def test_associate_with_combat_keeps_the_effect_of_a_label_that_differs_by_site(run_study):
    rng, site = np.random.default_rng(0), np.repeat([0, 1, 2], 100)
    age = rng.uniform(10, 30, 300) + 20 * site
    values = 3 - 0.01 * age[:, None] + rng.normal(0, 0.1, (300, 12))
    frame = pd.DataFrame(values + rng.normal(0, 0.2, (3, 12))[site], columns=FEATURES)
    run = run_study(
        "behavioral",
        frame.assign(site=site, years=age),
        analysis__kind="associate",
        data__adjust="combat",
        data__label="years",
        data__outcome="continuous",
        evaluation__baselines=None,
        **DATA_SETTINGS | {"data__covariates": None},
    )
    assert run.table("associations").estimate.mean() == pytest.approx(-0.01, abs=0.0007)


@pytest.mark.parametrize(
    ("clients", "settings", "message"),
    [
        (3, {"data__adjust": "combat"}, "requires one client per site"),
        (None, {"data__adjust": "regress", "data__covariates": []}, "name the columns"),
        (None, {"data__adjust": "combat", "privacy__epsilon": 2}, "cannot use ComBat"),
        (None, {}, "data.covariates has no effect"),
    ],
)
def test_invalid_adjustment_settings_are_rejected(run_study, frame, clients, settings, message):
    with pytest.raises(FedasdError, match=message):
        run_study("behavioral", frame, clients, **DATA_SETTINGS | settings)
