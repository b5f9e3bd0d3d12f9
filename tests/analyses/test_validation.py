"""External validation of a saved binary model."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fedasd
from tests.support import run_cli


@pytest.fixture(scope="module")
def frame(generated_data_directory):
    frame = pd.read_csv(generated_data_directory / "questionnaire.csv")
    return frame.assign(centre=np.array(["a", "b", "c"])[frame.index % 3])


@pytest.fixture(scope="module")
def training_run(frame, tmp_path_factory):
    """Return a run on the even rows."""
    settings = {"training.method": "exact", "data.site": "centre", "evaluation.baselines": []}
    output_directory = tmp_path_factory.mktemp("training")
    return fedasd.run(
        "behavioral", frame[::2], settings=settings, out=output_directory, report=False, workers=1
    )


@pytest.fixture(scope="module")
def held_out_rows(frame):
    return frame[1::2]


@pytest.fixture(scope="module")
def prediction_directory(training_run, held_out_rows, tmp_path_factory):
    """Return the directory in which `fedasd predict` wrote predictions.csv and validation/."""
    directory = tmp_path_factory.mktemp("prediction")
    held_out_rows.to_csv(directory / "test.csv", index=False)
    options = "--out", "predictions.csv", "--report", "validation"
    process = run_cli("predict", training_run.folder, "test.csv", *options, cwd=directory)
    assert process.returncode == 0, process.stderr
    return directory


def test_validation_aucs_match_scikit_learn_on_the_predictions(held_out_rows, prediction_directory):
    probabilities = pd.read_csv(prediction_directory / "predictions.csv").probability.to_numpy()
    rows = held_out_rows.assign(probability=probabilities)
    result = fedasd.Run(prediction_directory / "validation").results.iloc[0]
    assert result.n == len(rows)
    assert result.auc == pytest.approx(roc_auc_score(rows["class"], probabilities), abs=1e-3)
    sites = [site_rows for _, site_rows in rows.groupby("centre")]
    site_aucs = [roc_auc_score(site["class"], site.probability) for site in sites]
    expected = np.average(site_aucs, weights=list(map(len, sites)))
    assert result.auc_within_site == pytest.approx(expected, abs=1e-3)


def test_validation_intervals_equal_those_of_evaluate(
    training_run, held_out_rows, prediction_directory
):
    result = fedasd.Run(prediction_directory / "validation").results.iloc[0]
    for name, expected in training_run.model().evaluate(held_out_rows).iterrows():
        actual = result[[name, f"{name}_low", f"{name}_high"]]
        assert actual.tolist() == pytest.approx(expected.tolist())


def test_validation_report_counts_the_clients_and_has_the_checklist(prediction_directory):
    page = (prediction_directory / "validation/report.html").read_text()
    assert "Applied unchanged at 3 centres" in page
    assert "TRIPOD+AI" in page


def test_private_validation_covers_the_exact_metrics(training_run, held_out_rows, tmp_path):
    rows, model = pd.concat([held_out_rows] * 10), training_run.model()
    rows["id"] = range(len(rows))
    run = fedasd.run(model.path, rows, clients=3, settings={"privacy.epsilon": 2}, out=tmp_path)
    exact_values, result = model.evaluate(rows).value, run.results.iloc[0]
    assert set(run.table("budget").people) == {"everyone", "test people"}
    for name in ("auc", "accuracy"):
        low, high = result[f"{name}_low"], result[f"{name}_high"]
        assert low < exact_values[name] < high < low + 0.15
        assert result[name] != exact_values[name]


def test_training_setting_is_rejected(training_run, held_out_rows, tmp_path):
    settings = {"evaluation.threshold": 0.3}
    with pytest.raises(fedasd.FedasdError, match="no effect unless the study trains a model"):
        fedasd.run(training_run.model().path, held_out_rows, settings=settings, out=tmp_path)


@pytest.mark.parametrize(
    ("study", "settings"), [("abide", {}), ("abide-attention", {"training__rounds": 1})]
)
def test_fmri_validation_has_the_auc_of_evaluate(
    study, settings, run_study, generated_data_directory, tmp_path
):
    data_directory = generated_data_directory / "fmri"
    model = run_study(study, data_directory, evaluation__folds=2, **settings).model()
    results = model.validate(data_directory, tmp_path / "validation").results
    assert results.auc[0] == pytest.approx(model.evaluate(data_directory).value["auc"])
