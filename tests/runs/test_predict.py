"""Saved models, and their validation of new data."""

import os

import numpy as np
import pytest

from fedasd import FedasdError


def format_warnings(model, data):
    return " ".join(model.compute_predictions(data).dataset.diagnostics.warnings)


def test_new_rows_are_preprocessed_as_in_training(run_study, table):
    table = table.assign(town=["north", "south"] * 160)
    model = run_study("behavioral", table, 3, data__features=["A9", "A10", "age", "town"]).model()
    probabilities = model.predict_proba(table)
    assert probabilities.shape == (320, 2) and np.allclose(probabilities.sum(axis=1), 1)
    reordered_row = table.drop(columns="class").iloc[7:8, ::-1]
    np.testing.assert_allclose(model.predict_proba(reordered_row), probabilities[7:8])
    predictions = model.compute_predictions(table.assign(town="west"))
    assert "unknown category in 320 cells" in str(predictions.dataset.diagnostics.notes)
    assert np.isfinite(predictions.logits).all()


def test_missing_values_are_reported_and_mostly_missing_rows_excluded(run_study, table):
    model = run_study("behavioral", table, 3, data__features=["A8", "A9", "A10", "age"]).model()
    assert format_warnings(model, table) == ""
    new_rows = table.head(40).astype({"age": float})
    new_rows.loc[0, ["A8", "A9", "A10"]] = np.nan
    new_rows.loc[1, ["A8", "A9"]] = np.nan
    with pytest.warns(UserWarning, match="Filled in 2 missing values .* in 1 row"):
        assert model.predict(new_rows).reason.tolist()[:3] == ["most answers missing", "", ""]
    assert "'A9' is empty in every row" in format_warnings(model, table.assign(A9=np.nan))


def test_shifted_column_is_reported_and_outlier_excluded(run_study, table):
    run = run_study("behavioral", table.assign(x=table.age), 3, data__features=["A10", "x"])
    model = run.model()
    rescaled_table = table.assign(x=table.age * 12)
    assert "'x' is far from the training data" in format_warnings(model, rescaled_table)
    outlier_table = table.assign(x=[99999, *table.age[1:]])
    assert model.predict(outlier_table).reason.tolist()[:2] == ["an extreme value", ""]


def test_corrupt_model_file_is_rejected(run_study, generated_data_directory):
    settings = {"model__kind": "mlp", "training__rounds": 1, "evaluation__folds": 2}
    run = run_study("abide", generated_data_directory / "fmri", **settings)
    with (run.folder / "models/point-1.safetensors").open("r+b") as file:
        file.seek(-9000, os.SEEK_END)
        file.write(bytes(4096))
    with pytest.raises(FedasdError, match="damaged"):
        run.model()
