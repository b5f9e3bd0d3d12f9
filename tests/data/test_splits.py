"""Fixed splits from data.split."""

import cv2
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fedasd import FedasdError
from fedasd.cohort import TEST_SIDE
from tests.support import read_dataset

SETTINGS = {"data__split": "part", "training__method": "exact"}


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 3)), columns=["a", "b", "c"])
    parts = rng.choice(["Train", "validation", "test"], 200)
    return frame.assign(label=(frame.a + rng.normal(size=200) > 0).astype(int), part=parts)


def test_metrics_are_those_of_the_fixed_split(frame, run_study):
    results = run_study("behavioral", frame, 3, training__penalty=0, **SETTINGS).results
    training_rows, test_rows = frame.query("part != 'test'"), frame.query("part == 'test'")
    model = LogisticRegression(C=np.inf).fit(training_rows[["a", "b", "c"]], training_rows.label)
    expected = roc_auc_score(test_rows.label, model.decision_function(test_rows[["a", "b", "c"]]))
    assert results.n[0] == len(test_rows)
    assert results.auc[0] == pytest.approx(expected, abs=2e-3)


def test_site_may_have_only_test_rows(frame, run_study):
    frame["site"] = np.where(frame.part == "test", "external", np.where(frame.b > 0, "x", "y"))
    run = run_study("behavioral", frame, evaluation__baselines=["pooled", "local"], **SETTINGS)
    assert run.results.query("arm == 'federated'").n.item() == (frame.part == "test").sum()


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({"id": np.arange(200) // 2}, {}, "both training and test rows"),
        ({"part": np.arange(200) % 2}, {}, "line 1, column 'part': data.split expects"),
        ({"part": "train"}, {}, "data.split has no test rows"),
        ({"part": "test"}, {}, "data.split has no training rows"),
        ({}, {"evaluation__scheme": "kfold"}, "remove evaluation.scheme"),
        ({}, {"privacy__epsilon": 4}, "cannot use a fixed split"),
    ],
)
def test_invalid_split_is_rejected(columns, settings, message, frame, run_study):
    with pytest.raises(FedasdError, match=message):
        run_study("behavioral", frame.assign(**columns), 3, **SETTINGS, **settings)


def test_photo_directories_give_the_split(tmp_path):
    rng = np.random.default_rng(0)
    for part in ("test", "train", "valid"):
        for label in ("autistic", "non_autistic"):
            (tmp_path / part / label).mkdir(parents=True)
            cv2.imwrite(
                str(tmp_path / part / label / "1.png"), rng.integers(0, 256, (20, 20), np.uint8)
            )
    cohort = read_dataset("facial", tmp_path, data__align=False, data__split="folder").cohort
    expected = [path.startswith("test/") for path in cohort.ids]
    assert cohort.covariates[TEST_SIDE].tolist() == expected
