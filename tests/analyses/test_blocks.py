"""Studies with two feature blocks: a table, and scans or photos."""

import shutil

import numpy as np
import pandas as pd
import pytest

from tests.support import read_dataset

BLOCK_BASELINES = {"evaluation__baselines": ["table", "imaging"], "evaluation__folds": 3}


@pytest.fixture
def fmri_directory(generated_data_directory):
    return generated_data_directory / "fmri"


@pytest.fixture
def photo_table_path(generated_data_directory):
    return generated_data_directory / "merged.csv"


def test_blocks_are_scaled_separately_and_imaging_baseline_matches_its_study(
    run_study, fmri_directory
):
    run = run_study("abide-anatomy", fmri_directory, report=True, **BLOCK_BASELINES)
    imaging_run = run_study("abide", fmri_directory, evaluation__folds=3)
    assert run.results.set_index("arm").auc.imaging == imaging_run.results.auc[0]
    features = read_dataset("abide-anatomy", fmri_directory).cohort.features
    variances = features.var(axis=0) * run.model().saved_model.batch.inverse_scale[0] ** 2
    table_weight = run.record["points"][0]["table_weights"][-1]
    np.testing.assert_allclose(variances[:8], table_weight**2 / 8)
    assert variances[8:].sum() == pytest.approx(1)
    assert run.model().predict(fmri_directory).probability.notna().all()


@pytest.mark.parametrize(("effect", "expected_weight"), [(0.5, 0.4), (0.0, 0.1)])
def test_selected_table_weight_increases_with_the_tables_effect(
    run_study, fmri_directory, tmp_path, effect, expected_weight
):
    directory = shutil.copytree(fmri_directory, tmp_path / "fmri")
    labels = pd.read_csv(directory / "participants.csv")["class"].to_numpy()
    table_path = directory / "lh.aparc_table.csv"
    table = pd.read_csv(table_path, index_col=0)
    table[:] = np.random.default_rng(0).normal(2.5, 0.3, table.shape) + effect * labels[:, None]
    table.to_csv(table_path)
    run = run_study("abide-anatomy", directory, data__features=["lh_*"], data__ranges={})
    assert np.median(run.record["points"][0]["table_weights"]) == expected_weight


def test_duplicate_phenotype_table_and_moved_anatomy_table_preserve_the_features(
    fmri_directory, tmp_path
):
    directory = shutil.copytree(fmri_directory, tmp_path / "fmri")
    (directory / "anatomy").mkdir()
    shutil.copy(directory / "participants.csv", directory / "anatomy")
    shutil.move(directory / "lh.aparc_table.csv", directory / "anatomy")
    for study in ("abide", "abide-anatomy"):
        actual, expected = read_dataset(study, directory), read_dataset(study, fmri_directory)
        assert actual.usable_mask.all()
        assert np.array_equal(actual.cohort.features, expected.cohort.features)


def test_network_trains_on_table_columns_and_photos(run_study, photo_table_path):
    settings = {"data__features": ["A*", "!age"], "training__rounds": 2, "data__size": 16}
    run = run_study("facial", photo_table_path, 3, **settings | BLOCK_BASELINES)
    assert run.results.arm.tolist() == ["federated", "table", "imaging"]
    assert run.model().saved_model.batch.weights[0, -10:].any()
    assert run.model().predict(photo_table_path).probability.notna().all()


def test_merged_study_has_one_baseline_per_block_by_default(run_study, photo_table_path):
    run = run_study("merged", photo_table_path, 3, evaluation__baselines=None)
    assert run.results.arm.tolist() == ["federated", "pooled", "local", "table", "imaging"]
