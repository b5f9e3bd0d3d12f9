"""The column roles that `fedasd init` drafts."""

import tomllib

import numpy as np
import pandas as pd
import pytest

from tests.support import invoke_cli

ROW_INDICES = np.arange(160)


def draft_data_settings(directory, columns, *options):
    """Draft a study for 80 persons with two rows each, in 40 families with one label each."""
    values = np.random.default_rng(0).normal(size=len(ROW_INDICES)).round(3)
    table = pd.DataFrame(columns | {"volume": values, "class": ROW_INDICES // 4 % 2})
    table.to_csv(directory / "table.csv", index=False)
    study_path = directory / "draft.toml"
    invoke_cli("init", "custom", "--data", directory / "table.csv", "--out", study_path, *options)
    return tomllib.loads(study_path.read_text())["data"]


@pytest.mark.parametrize(
    ("rows_per_value", "expected_name"),
    [
        ({"record_id": 1, "subjectkey": 2}, "subjectkey"),
        ({"record_id": 1, "pseudonym": 2}, "pseudonym"),
        ({"subjectkey": 2, "household": 4}, "subjectkey"),
    ],
)
def test_drafted_id_identifies_persons(rows_per_value, expected_name, tmp_path):
    columns = {
        name: [f"k{index}" for index in ROW_INDICES // row_count]
        for name, row_count in rows_per_value.items()
    }
    assert draft_data_settings(tmp_path, columns)["id"] == expected_name


@pytest.mark.parametrize(
    ("options", "expected_site"), [([], "site"), (["--set", "data.site=none"], "none")]
)
def test_recognised_site_column_is_drafted_unless_disabled(options, expected_site, tmp_path):
    columns = {"site": np.where(ROW_INDICES < 80, "north", "south")}
    assert draft_data_settings(tmp_path, columns, *options)["site"] == expected_site


def test_column_that_mixes_numbers_and_text_is_not_drafted(tmp_path):
    answers = np.where(ROW_INDICES % 7 == 0, "don't know", (ROW_INDICES % 5).astype(str))
    assert draft_data_settings(tmp_path, {"sleep": answers})["features"] == ["volume"]


def test_age_unit_of_a_sidecar_is_not_guessed(tmp_path):
    (tmp_path / "table.json").write_text('{"age": {"Units": "weeks"}}')
    assert "age_unit" not in draft_data_settings(tmp_path, {"age": 20 + ROW_INDICES % 30})


def test_analysis_with_an_optional_label_is_drafted_without_one(tmp_path):
    table = pd.DataFrame(dict.fromkeys(("x", "y", "z"), ROW_INDICES % 5))
    table.to_csv(data_path := tmp_path / "table.csv", index=False)
    options = "--out", tmp_path / "draft.toml", "--set", "analysis.kind=psychometrics"
    invoke_cli("init", "custom", "--data", data_path, *options)
    data_settings = tomllib.loads((tmp_path / "draft.toml").read_text())["data"]
    assert data_settings["features"] == ["x", "y", "z"] and "label" not in data_settings
