"""Run directories and model files that earlier releases wrote."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import fedasd
from fedasd import FedasdError
from fedasd.runs.model_migrations import migrate_layout
from tests.support import ROOT


def copy_stored_run(name, tmp_path):
    return fedasd.Run(shutil.copytree(ROOT / "tests/stored" / name, tmp_path / name))


def test_format_1_tables_equal_the_stored_csv_files(tmp_path):
    run = copy_stored_run("format-1", tmp_path)
    for name in ("results", "sites", "subgroups"):
        expected = pd.read_csv(run.folder / f"{name}.csv")
        actual = run.table(name).fillna(np.nan)
        pd.testing.assert_frame_equal(actual[expected.columns], expected, check_dtype=False)
        assert actual.drop(columns=expected.columns).isna().all(axis=None)


def test_format_2_tables_equal_the_stored_csv_files(tmp_path):
    run = copy_stored_run("format-2", tmp_path)
    paths = sorted(run.folder.glob("*.csv"))
    assert len(paths) >= 6
    for path in paths:
        expected = pd.read_csv(path).select_dtypes("number").dropna(axis=1, how="all")
        np.testing.assert_allclose(run.table(path.stem)[expected.columns].astype(float), expected)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_stored_run_renders_a_report(name, tmp_path):
    assert copy_stored_run(name, tmp_path).write_report().exists()


@pytest.mark.parametrize(
    ("name", "tolerance"), [("format-1", {"atol": 1e-5}), ("format-2", {"rtol": 1e-7})]
)
def test_stored_models_reproduce_their_predictions(name, tolerance, tmp_path):
    run = copy_stored_run(name, tmp_path)
    items = pd.DataFrame([[0] * 10, [1] * 10], columns=[f"A{number}" for number in range(1, 11)])
    probabilities = [run.model(point).predict_proba(items)[:, 1] for point in (1, 2)]
    expected = json.loads((run.folder / "expected.json").read_text())
    np.testing.assert_allclose(probabilities, expected, **tolerance)


def test_format_1_study_file_runs_again(table_path, tmp_path):
    stored_run = copy_stored_run("format-1", tmp_path)
    study_path = stored_run.folder / "study.toml"
    new_run = fedasd.run(study_path, table_path, out=tmp_path / "new", report=False)
    assert new_run.results[["arm", "model"]].equals(stored_run.results[["arm", "model"]])


@pytest.mark.parametrize(
    ("names", "coordinates", "expected_codes"),
    [
        (["2001", "2002"], [], ["2001", "2002"]),
        (["1", "2"], [], []),
        (["left", "right"], [[0, 0, 0], [1, 1, 1]], []),
    ],
)
def test_format_1_region_names_become_codes_without_coordinates(names, coordinates, expected_codes):
    layout = {"form": "connectivity", "width": 1, "names": names, "places": coordinates}
    assert migrate_layout(layout, 1) == layout | {"codes": expected_codes, "parts": []}


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(FedasdError, match="newer fedasd"):
        fedasd.Run(tmp_path).write_report()
