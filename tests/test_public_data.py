"""Check the documented results on the public data sets."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedasd.data import folds
from fedasd.study import Study
from tests.support import count_persons, get_metric_values, invoke_cli, read_dataset

POLISH_FILE_NAME = "polish-qchat25.sav"
POLISH_SETTINGS = {"data__label": "group", "data__positive": 1}
ACCURACY, AUC = 0, 1  # column indices of get_metric_values


@pytest.fixture
def screening_directory(public_data_directory):
    return public_data_directory / "screening"


@pytest.fixture
def abide_directory(public_data_directory):
    return public_data_directory / "abide"


def test_adult_accuracy_does_not_decrease_with_client_count(run_study, adult_screening_path):
    results = run_study("behavioral", adult_screening_path).results
    exact, fedavg = results.query("method == 'exact'"), results.query("method == 'fedavg'")
    assert exact.clients.tolist() == [3, 10, 50] and set(results.n) == {704}
    assert exact.accuracy.min() >= 0.99 and fedavg.accuracy.min() >= 0.97
    assert exact.exchanges.max() <= 60
    assert results.caution.str.contains(r"threshold of the item sum \(7 or more\)").all()


def test_federated_auc_exceeds_local_auc_on_clinical_labels(run_study, screening_directory):
    path = screening_directory / POLISH_FILE_NAME
    run = run_study("behavioral", path, evaluation__baselines=["local"], **POLISH_SETTINGS)
    federated, local = (get_metric_values(run, arm)[:, AUC] for arm in ("federated", "local"))
    assert federated.min() >= 0.93 and (federated > local).all()


@pytest.mark.parametrize(
    ("file_name", "row_count", "positive_count", "has_threshold_label"),
    [
        ("Autism-Adult-Data.arff", 704, 189, True),
        ("Autism-Child-Data.arff", 292, 141, True),
        ("Autism-Adolescent-Data.arff", 104, 63, True),
        ("toddler-qchat10.csv", 1054, 728, True),
        ("competition-train.csv", 800, 161, False),
        ("as-saved/Autism_Data.arff", 704, 189, True),
        ("as-saved/autism_screening.csv", 704, 189, True),
        ("as-saved/Autism-Child-Data.csv", 292, 141, True),
        ("as-saved/Autism_Screening_Data_Combined.csv", 6075, 1804, False),
    ],
)
def test_check_reads_every_row_of_a_screening_file(
    file_name, row_count, positive_count, has_threshold_label, screening_directory
):
    stdout = invoke_cli("check", "behavioral", "--data", screening_directory / file_name)
    assert f"{row_count:,} read, {row_count:,} used" in stdout
    assert f"{positive_count:,} positive" in stdout
    assert ("threshold of the item sum" in stdout) == has_threshold_label


def test_label_leakage_is_reported_for_the_polish_file(screening_directory):
    dataset = read_dataset("behavioral", screening_directory / POLISH_FILE_NAME, **POLISH_SETTINGS)
    notes = " ".join(dataset.diagnostics.notes)
    for column_name in ("sibling_withASD", "qchat4recode"):
        assert column_name in notes


def test_model_predicts_the_unlabelled_competition_file(run_study, screening_directory):
    model = run_study("behavioral", screening_directory / "competition-train.csv", 3).model()
    predictions = model.predict(screening_directory / "competition-unlabelled.csv")
    assert len(predictions) == 200 and 0.1 < predictions.prediction.mean() < 0.35


@pytest.mark.parametrize(
    ("file_name", "settings"),
    [(POLISH_FILE_NAME, POLISH_SETTINGS), ("competition-train.csv", {})],
    ids=["polish", "competition"],
)
def test_default_strategies_reach_the_exact_auc_on_screening_files(
    file_name, settings, run_study, screening_directory
):
    methods = ["exact", "fedavg", "fedprox", "scaffold"]
    path = screening_directory / file_name
    results = run_study("behavioral", path, "3,50", training__method=methods, **settings).results
    np.testing.assert_allclose(results.auc, results.auc[0], atol=0.01)


def test_default_fedavg_reaches_the_exact_auc_on_abide(run_study, abide_directory):
    settings = {"sweep__training__method": ["exact", "fedavg"], "evaluation__calibrate": False}
    run = run_study("abide", abide_directory, evaluation__folds=4, **settings)
    assert run.results.auc[1] == pytest.approx(run.results.auc[0], abs=0.01)
    assert "converge" not in str(run.record["points"][1]["notes"])


def test_abide_federated_metrics_match_pooled_and_exceed_local(run_study, abide_directory):
    settings = {"sweep__seed": [0, 1], "evaluation__baselines": ["pooled", "local"]}
    run = run_study("abide", abide_directory, **settings)
    federated, pooled, local = (
        get_metric_values(run, arm).mean(axis=0) for arm in ("federated", "pooled", "local")
    )
    assert federated[ACCURACY] >= 0.68 and federated[AUC] >= 0.75
    assert federated[AUC] - local[AUC] >= 0.06
    np.testing.assert_allclose(federated, pooled, atol=0.002)
    assert run.results.exchanges.max() <= 45
    sizes = run.sites.groupby("site").n.first()
    assert (len(sizes), sizes.sum(), sizes["UM"], sizes["CMU"]) == (17, 884, 113, 5)


def test_abide_model_generalizes_to_held_out_sites(run_study, abide_directory):
    run = run_study("abide", abide_directory, evaluation__scheme="leave-site-out")
    assert get_metric_values(run)[0, AUC] >= 0.73


def test_abide_auc_is_at_chance_with_shuffled_labels(run_study, abide_directory):
    run = run_study("abide", abide_directory, evaluation__shuffle_labels=True)
    assert get_metric_values(run)[0, AUC] < 0.56


def test_abide_missing_value_code_is_read_as_missing(run_study, abide_directory, tmp_path):
    original_path, cleaned_path = next(abide_directory.glob("Phenotypic*")), tmp_path / "clean.csv"
    pd.read_csv(original_path, na_values=[-9999, "-9999"]).to_csv(cleaned_path, index=False)
    features = ["FIQ", "VIQ", "PIQ", "AGE_AT_SCAN", "SEX", "SRS_RAW_TOTAL"]
    settings = {"data__features": features, "data__site": "SITE_ID"}
    actual, expected = (
        get_metric_values(run_study("behavioral", path, **settings))
        for path in (original_path, cleaned_path)
    )
    assert np.array_equal(actual, expected) and expected[0, AUC] > 0.76
    assert count_persons(read_dataset("behavioral", original_path, **settings)) == 1112


def test_abide_anatomy_auc_matches_scikit_learn(run_study, public_data_directory):
    directory = public_data_directory / "abide-anatomy"
    settings = {"data__features": "?h_*_thickness", "data__site": "SITE_ID"}
    results = run_study("behavioral", directory, training__method="exact", **settings).results

    hemispheres = [
        pd.read_csv(directory / f"{prefix}.aparc_table_thickness.tsv", sep="\t", index_col=0)
        for prefix in ("lh", "rh")
    ]
    thickness = pd.concat(hemispheres, axis=1).rename(lambda name: int(name.rpartition("_")[2]))
    phenotypes = pd.read_csv(next(directory.glob("Phenotypic*")), index_col="SUB_ID")
    cohort = read_dataset("behavioral", directory, **settings).drop_excluded_rows().cohort
    table = phenotypes.join(thickness, how="inner").loc[cohort.ids.astype(int)]
    split = PredefinedSplit(folds.assign_folds(cohort, Study(), cohort.site_names)[1].outer)
    classifier = LogisticRegressionCV(
        Cs=[1, 1 / 5, 1 / 25, 1 / 125],
        cv=3,
        scoring="neg_log_loss",
        l1_ratios=[0],
        max_iter=999,
        use_legacy_attributes=False,
    )
    logits = cross_val_predict(
        make_pipeline(StandardScaler(), classifier),
        table[thickness.columns],
        table.DX_GROUP == 1,
        cv=split,
        method="decision_function",
    )
    assert results.n[0] == 1035
    assert results.auc[0] == pytest.approx(roc_auc_score(table.DX_GROUP == 1, logits), abs=0.015)
