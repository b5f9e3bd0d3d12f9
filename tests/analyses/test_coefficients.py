"""Odds ratios, the model's equation, and the exclusion of rare features."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

from tests.conformance.references import compute_clustered_inference

FEATURES = ["weight", "item", "town"]


@pytest.fixture
def table():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"weight": rng.normal(3300, 500, 600), "item": rng.integers(0, 5, 600)})
    frame["town"] = rng.choice(["a", "b", "c"], 600)
    frame["centre"] = np.array(["north", "south", "west"])[frame.index // 200]
    frame["weight"] += 300 * (frame.centre == "west")
    logits = frame.item - 2 + (frame.town == "b") + 1.5 * (frame.centre == "west")
    return frame.assign(label=(logits + rng.logistic(size=600) > 0).astype(int))


def run_exact_study(run_study, frame, clients=10, features=FEATURES, **settings):
    return run_study(
        "behavioral", frame, clients, training__method="exact", data__features=features, **settings
    )


def assert_matches_statsmodels(run, frame, terms, groups=None):
    design = sm.add_constant(pd.get_dummies(frame[terms], drop_first=True, dtype=float))
    fit = sm.Logit(frame.label, design).fit(disp=0, tol=1e-12)
    inference = np.column_stack([fit.conf_int(), fit.pvalues])
    if groups is not None:
        inference = compute_clustered_inference(fit, groups).to_numpy()
    expected = np.column_stack([np.exp(fit.params), np.exp(inference[:, :2]), inference[:, 2]])[1:5]
    actual = pd.read_csv(run.folder / "odds_ratios.csv")[["ratio", "ratio_low", "ratio_high", "p"]]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6)


def test_odds_ratios_match_statsmodels(run_study, table):
    run = run_exact_study(run_study, table.drop(columns="centre"))
    assert_matches_statsmodels(run, table, FEATURES)


@pytest.mark.parametrize("clients", ["sites", 7])
def test_each_real_site_has_an_intercept_under_any_partition(run_study, table, clients):
    assert_matches_statsmodels(
        run_exact_study(run_study, table, clients, data__site="centre"),
        table,
        [*FEATURES, "centre"],
    )


def test_q_values_match_statsmodels(run_study, table):
    rows = run_exact_study(run_study, table).table("odds_ratios")
    np.testing.assert_allclose(rows.q, sm.stats.fdrcorrection(rows.p)[1])


def test_site_terms_can_be_disabled(run_study, table):
    run = run_exact_study(
        run_study, table, "sites", data__site="centre", evaluation__site_terms=False
    )
    assert_matches_statsmodels(run, table, FEATURES)


def test_standard_errors_are_clustered_by_person(run_study, table):
    rng = np.random.default_rng(0)
    visits = table.assign(id=table.index).loc[table.index.repeat(rng.integers(1, 4, 600))]
    visits = visits.assign(weight=visits.weight + rng.normal(0, 50, len(visits))).reset_index(
        drop=True
    )
    run = run_exact_study(run_study, visits, "sites", data__site="centre")
    assert_matches_statsmodels(run, visits, [*FEATURES, "centre"], visits.id)


def test_single_class_site_does_not_affect_odds_ratios(run_study, table):
    clinic = table[:40].assign(centre="clinic", label=1, weight=np.linspace(2000, 3000, 40))
    run = run_exact_study(run_study, pd.concat([table, clinic]), "sites", data__site="centre")
    assert_matches_statsmodels(run, table, [*FEATURES, "centre"])


def test_separation_and_collinearity_are_reported_instead_of_odds_ratios(run_study, table):
    def get_omission_reason(frame, *extra_features):
        run = run_exact_study(run_study, frame, features=[*FEATURES, *extra_features])
        return run.record["points"][0]["effects"]["no_odds_ratios"]

    assert "separates" in get_omission_reason(table.assign(label=table.item > 2))
    assert "separates" in get_omission_reason(
        table.assign(rare=(table.label == 1) & (table.index % 9 == 0)), "rare"
    )
    assert "collinear" in get_omission_reason(table.assign(duplicate=table.item), "duplicate")


def test_equation_reproduces_the_saved_models_probabilities(run_study, table):
    table.loc[::10, "weight"] = np.nan
    run = run_exact_study(run_study, table, evaluation__calibrate=True)
    terms = pd.read_csv(run.folder / "equation.csv", index_col="term")
    design = pd.get_dummies(table[FEATURES], prefix_sep="=", dtype=float).assign(
        **{"(intercept)": 1}
    )
    probabilities = expit(design[terms.index].fillna(terms.if_missing) @ terms.coefficient)
    np.testing.assert_allclose(probabilities, run.model().predict_proba(table)[:, 1], atol=1e-12)


@pytest.mark.parametrize(("mode", "outlier"), [(0, 1), (1, 2), (7.5, -3)])
def test_feature_that_varies_in_under_five_persons_is_excluded(run_study, table, mode, outlier):
    table = table.assign(rare=np.where(table.index < 3, outlier, mode), id=table.index)
    table["common"] = np.where(table.index < 5, outlier, mode)
    visits = table.loc[table.index.repeat(2)]
    ranges = {name: [-5, 10] for name in ("rare", "common")}
    run = run_exact_study(run_study, visits, 3, ["item", "rare", "common"], data__ranges=ranges)
    assert (run.model().saved_model.batch.inverse_scale[0] > 0).tolist() == [True, False, True]
    assert "fewer than 5 people differ on them: rare." in " ".join(run.record["points"][0]["notes"])


def test_category_of_one_repeated_person_is_absent_from_the_run_record(run_study, table):
    table = table.assign(id=table.index)
    visits = table[:1].assign(town="lighthouse").loc[[0] * 8]
    run = run_exact_study(run_study, pd.concat([table[1:], visits]), 3)
    assert "lighthouse" not in (run.folder / "run.json").read_text()


@pytest.mark.parametrize("clients", ["sites", 7])
def test_odds_ratios_use_the_complete_rows(run_study, table, clients):
    table.loc[::3, "weight"] = np.nan
    table.loc[table.centre == "south", "item"] = np.nan  # a site without any complete row
    run = run_exact_study(run_study, table, clients, data__site="centre")
    complete_rows = table.dropna()
    assert_matches_statsmodels(run, complete_rows, [*FEATURES, "centre"])
    assert set(pd.read_csv(run.folder / "odds_ratios.csv").n) == {len(complete_rows)}
    expected_note = f"Odds ratios use the {len(complete_rows)} of 600 rows that are complete."
    assert expected_note in run.record["points"][0]["notes"]


def test_feature_that_is_rare_among_the_complete_rows_has_no_odds_ratio(run_study, table):
    table["rare"] = (table.index < 42).astype(int)
    table.loc[:39, "weight"] = np.nan
    run = run_exact_study(run_study, table.drop(columns="centre"), features=[*FEATURES, "rare"])
    assert_matches_statsmodels(run, table.dropna(), FEATURES)


def test_too_few_complete_rows_give_a_reason_instead_of_odds_ratios(run_study, table):
    table.loc[:300, "weight"] = np.nan
    table.loc[308:, "item"] = np.nan
    run = run_exact_study(run_study, table)
    assert not (run.folder / "odds_ratios.csv").exists()
    reason = run.record["points"][0]["effects"]["no_odds_ratios"]
    assert "the most often missing are weight, item" in reason
