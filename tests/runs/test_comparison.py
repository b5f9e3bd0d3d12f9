"""`fedasd compare` and `fedasd.compare`."""

import shutil

import numpy as np
import pandas as pd
import pytest

import fedasd
from fedasd import FedasdError
from tests.support import ROOT, run_cli

FAST_SETTINGS = {"evaluation__folds": 2, "training__penalty": 1}


def test_comparison_lists_differing_settings_and_averages_seeds(run_study, table_path, tmp_path):
    seed_run = run_study(
        "behavioral", table_path, 3, out=tmp_path / "=seeds", sweep__seed=[0, 1, 2], **FAST_SETTINGS
    )
    scaffold_settings = {"training__method": "scaffold", "evaluation__baselines": ["local"]}
    scaffold_run = run_study("behavioral", table_path, 5, **scaffold_settings, **FAST_SETTINGS)

    result = run_cli("compare", seed_run.folder, scaffold_run.folder, "--out", tmp_path / "both")

    assert "folds, seeds or version" in result.stdout, result.stderr
    assert "different data" not in result.stdout
    comparison = pd.read_csv(tmp_path / "both/comparison.csv")
    assert list(comparison.columns[:4]) == ["run", "federation.clients", "training.method", "arm"]
    assert comparison.run[0] == "'=seeds"
    assert comparison.seeds.tolist() == [3, 3, 1, 1]
    auc_by_method = seed_run.results.groupby("method").auc
    np.testing.assert_allclose(comparison.auc[:2], auc_by_method.mean())
    np.testing.assert_allclose(comparison.auc_high[:2] - comparison.auc[:2], auc_by_method.std())
    columns = ["auc", "auc_low", "auc_high", "exchanges", "bytes_sent"]
    np.testing.assert_allclose(comparison[columns][2:], scaffold_run.results[columns])
    assert "Generated data" in (tmp_path / "both/comparison.svg").read_text()
    assert fedasd.compare([seed_run, scaffold_run], arms=["local"]).arm.tolist() == ["local"]


def test_format_1_run_is_compared_with_a_warning(run_study, generated_data_directory):
    path = generated_data_directory / "merged.csv"
    run = run_study("behavioral", path, 3, training__method="exact", **FAST_SETTINGS)
    comparison = fedasd.compare([ROOT / "tests/stored/format-1", run])
    assert comparison.bytes_sent.isna().tolist() == [True] * 4 + [False]
    assert comparison.caution.str.contains("different data").all()


def test_runs_with_equal_base_names_are_named_by_relative_path(tmp_path):
    names = ["first/run", "second/run"]
    directories = [
        shutil.copytree(ROOT / "tests/stored/format-2", tmp_path / name) for name in names
    ]
    assert fedasd.compare(directories).run.unique().tolist() == names


def test_invalid_comparisons_are_rejected(run_study, table_path, tmp_path):
    binary_run = run_study("behavioral", table_path, 3, training__method="exact", **FAST_SETTINGS)
    descriptive_run = run_study(
        "behavioral", table_path, analysis__kind="describe", evaluation__baselines=None
    )
    features = np.random.default_rng(0).standard_normal((60, 2))
    continuous_run = run_study(
        "behavioral", (features, features[:, 0]), 3, data__outcome="continuous", **FAST_SETTINGS
    )
    (tmp_path / "comparison.csv").write_text("unrelated")
    for runs, options, message in [
        ([], {}, "at least one run directory"),
        ([binary_run, descriptive_run], {}, "tested no model"),
        ([binary_run, continuous_run], {}, "share no metric"),
        ([binary_run, tmp_path], {}, "not a finished run directory"),
        ([binary_run], {"arms": ["local"]}, "have only federated"),
        ([binary_run], {"out": tmp_path}, "holds other files"),
    ]:
        with pytest.raises(FedasdError, match=message):
            fedasd.compare(runs, **options)
    assert (tmp_path / "comparison.csv").read_text() == "unrelated"
