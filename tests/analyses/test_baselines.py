"""The `covariates` and `local` baselines."""

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedasd import FedasdError
from fedasd.analyses.prediction.arms import LOCAL
from fedasd.analyses.prediction.independent import train_independently
from fedasd.data import folds
from fedasd.data.folds import Folds
from fedasd.federation.site import Site
from fedasd.study import Study
from tests.support import build_table_cohort, read_dataset


def test_covariates_baseline_matches_sklearn_on_age_sex_and_motion(run_study):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=400), "age": rng.uniform(3, 40, 400)})
    frame["sex"], frame["mean_fd"] = rng.choice(["f", "m"], 400), rng.gamma(4, 0.03, 400)
    risk = 2 * frame.x + (frame.sex == "m") + 12 * frame.mean_fd - 0.08 * frame.age
    frame["label"] = (risk + rng.logistic(size=400) > 0).astype(int)
    frame.loc[::9, "age"] = np.nan
    run = run_study(
        "behavioral", frame, 4, data__features=["x"], evaluation__baselines=["covariates"]
    )

    cohort = read_dataset("behavioral", frame, data__features=["x"]).cohort
    outer = folds.assign_folds(cohort, Study(), cohort.site_names)[1].outer
    reference = make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression(tol=1e-10))
    inputs = frame[["age", "mean_fd"]].assign(male=frame.sex == "m").astype(float)
    logits = cross_val_predict(
        reference, inputs, frame.label, cv=PredefinedSplit(outer), method="decision_function"
    )
    for row in run.results.query("arm == 'covariates'").itertuples():
        assert (row.method, row.model) == ("exact", "logistic")
        assert row.accuracy == pytest.approx(np.mean((logits >= 0) == frame.label))
        assert row.auc == pytest.approx(roc_auc_score(frame.label, logits), abs=3e-4)


@pytest.mark.parametrize("method", ["exact", "fedavg"])
def test_local_baseline_predicts_smoothed_prevalence_for_a_single_class_fold(method):
    labels, outer = np.array([1, 0, 0, 0, 0, 0, 0, 0]), np.array([0, 0, 1, 1, 1, 1, 1, 1])
    cohort = build_table_cohort(np.random.default_rng(0).normal(size=(8, 2)), labels)
    study = Study(training={"method": method})
    site = Site("small", study, cohort, Folds(outer, np.arange(8) % 3))
    (result,) = train_independently([site], LOCAL, np.ones(2, bool), np.array([0, 1]), 0.0)
    assert result.lacks_class and result.scores[:2, 0] == pytest.approx(np.log(1 / 7))
    assert len(set(result.scores[2:, 0])) == 6


def test_note_counts_the_sites_with_a_single_class_fold(run_study, generated_data_directory):
    frame = pd.read_csv(generated_data_directory / "questionnaire.csv")
    frame["site"] = np.where((frame["class"] == 0) & (frame.index < 60), "school", "clinic")
    run = run_study("behavioral", frame, data__site="site", evaluation__baselines=["local"])
    assert "1 of 2 sites had one class" in " ".join(run.record["points"][0]["notes"])
    assert set(run.sites.query("site == 'school' and arm == 'local'").specificity) == {1}


def test_unknown_baseline_is_rejected_before_the_data_is_read(run_study, tmp_path):
    (tmp_path / "empty.csv").touch()
    with pytest.raises(FedasdError, match="Did you mean 'pooled'"):
        run_study("behavioral", tmp_path / "empty.csv", evaluation__baselines=["poled"])
