"""Check the page and the summary on data for which a naive metric would mislead."""

import re

import numpy as np
import pandas as pd
import pytest

from fedasd.analyses.prediction import page, summary

BY_SITE = {"training__method": "exact", "data__site": "site", "evaluation__baselines": ["local"]}


def render_prose(run, build_elements=page):
    elements = build_elements(run.record["points"])
    blocks = [getattr(item, "items", None) or [getattr(item, "text", "")] for item in elements]
    return " ".join(text for block in blocks for text in block)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_items_that_predict_only_the_site_score_chance_within_sites(
    run_study, public_data_directory, is_shuffled
):
    path = public_data_directory / "cases/sites/confounded.csv"
    run = run_study("behavioral", path, evaluation__shuffle_labels=is_shuffled, **BY_SITE)
    results = run.results.set_index("arm")
    assert results.auc_within_site_low.federated < 0.5 < results.auc_within_site_high.federated
    assert results.auc.federated > 0.8 and results.auc.site > 0.8
    headline = r"Trained across 4 centres, the model had an AUC within sites of 0\.[45]"
    assert re.match(headline, render_prose(run))
    assert summary(run.record["points"])[0].header[4] == "AUC within sites (95%)"
    assert run.table("odds_ratios").p.min() > 0.05 / 10


def test_clients_that_mix_confounded_sites_raise_a_warning(run_study, public_data_directory):
    path = public_data_directory / "cases/sites/confounded.csv"
    assert "--clients sites" in run_study("behavioral", path, 3, **BY_SITE).results.caution[0]


def test_site_prevalence_gives_the_local_arm_no_advantage(run_study, public_data_directory):
    path = public_data_directory / "cases/sites/prevalence-only.csv"
    prose = render_prose(run_study("behavioral", path, **BY_SITE))
    assert "alone, its AUC within sites was not clearly different" in prose
    assert not re.search("was (lower|higher)", prose)


def test_one_person_site_is_suppressed_with_another(run_study, public_data_directory):
    path = public_data_directory / "cases/sites/one-person-site.csv"
    run = run_study("behavioral", path, **BY_SITE)
    assert run.results.n[0] - run.sites.query("arm == 'federated'").n.sum() >= 5


def test_default_averaging_converges_on_correlated_items(run_study, public_data_directory):
    path = public_data_directory / "cases/fits/correlated-items.csv"
    settings = {"evaluation__baselines": ["pooled"]}
    assert np.ptp(run_study("behavioral", path, **settings).results.auc) < 0.01
    run = run_study("behavioral", path, 3, training__method="fedavg", training__rate=3, **settings)
    assert "rising or jumping" in " ".join(run.record["points"][0]["notes"])


def test_zero_sensitivity_opens_the_headline(run_study, public_data_directory):
    path = public_data_directory / "cases/fits/rare-class.csv"
    run = run_study("behavioral", path, 3, training__method="exact", evaluation__threshold=0.5)
    assert render_prose(run).startswith("No case was found")
    assert all("evaluation.threshold" in render_prose(run, build) for build in (page, summary))


def test_headline_states_that_sites_were_held_out(run_study, generated_data_directory):
    run = run_study("abide", generated_data_directory / "fmri", evaluation__scheme="leave-site-out")
    assert "unseen sites" in page(run.record["points"])[0].text


def test_abide_is_calibrated_and_beats_the_local_arm_within_sites(run_study, public_data_directory):
    run = run_study("abide", public_data_directory / "abide", evaluation__baselines=["local"])
    arms = run.record["points"][0]["arms"]
    assert 0.85 < arms["federated"]["calibration_slope"][0] < 1.15
    auc, low, high = arms["federated"]["auc"]
    assert auc == pytest.approx(0.758, abs=0.005) and high - low < 1.5 * (0.788 - 0.725)
    assert arms["local"]["lead"]["auc_within_site"][1] > 0.03


def test_calibration_preserves_the_target_sensitivity(run_study, generated_data_directory):
    calibrated, uncalibrated = (
        run_study(
            "abide",
            generated_data_directory / "fmri",
            evaluation__threshold="sensitivity:0.9",
            evaluation__calibrate=calibrate,
        ).results
        for calibrate in (True, False)
    )
    assert calibrated.sensitivity[0] == uncalibrated.sensitivity[0]
    assert calibrated.brier[0] != uncalibrated.brier[0]


def test_seeds_are_summarised_by_mean_and_sd(run_study, generated_data_directory):
    path = generated_data_directory / "questionnaire.csv"
    run = run_study("behavioral", path, [2, 3], sweep__seed=[0, 1, 2])
    expected = run.results.groupby(["clients", "method"]).auc.agg(["mean", "std"])
    actual = pd.read_csv(run.folder / "summary.csv")
    np.testing.assert_allclose(actual[["auc", "auc_sd"]], expected)
    assert actual.seeds.tolist() == [3] * 4 == run.table("summary").seeds.tolist()
    assert "mean ± SD over seeds" in render_prose(run)
