"""Reading scans: formats, matching to rows, ambiguous inputs and the cache."""

import os
import sqlite3
import stat
import tomllib
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from nibabel import cifti2
from scipy.io import savemat
from scipy.linalg import logm

from fedasd import FedasdError
from fedasd.data.diagnostics import DataIssue, ExclusionReason
from fedasd.data.fmri import connectivity
from tests.scans import (
    REGION_NAMES,
    UPPER_INDICES,
    build_parcel_axis,
    compute_fisher_z,
    compute_mean_correlations,
    generate_series,
    read_pearson,
    write_cifti,
    write_pconn,
    write_phenotype_table,
    write_ptseries,
    write_tsv,
)
from tests.support import format_diagnostics, invoke_cli, read_dataset

SCAN_WRITERS = {
    "sub-50003_task-rest.ptseries.nii": write_ptseries,
    "50003_parcels_first.PTSERIES.NII": lambda path, series: write_cifti(
        path, series.T, (build_parcel_axis(), cifti2.SeriesAxis(0, 2, len(series)))
    ),
    "50003.pconn.nii": lambda path, series: write_pconn(path, np.corrcoef(series.T)),
    "nested/UCLA_1_0050003_rois_aal.1D": lambda path, series: np.savetxt(
        path, series, delimiter="\t", header="\t#".join("123456"), comments="#"
    ),
    "sub-50003_task-rest_run-1.tsv": write_tsv,
    "50003.CSV": lambda path, series: pd.DataFrame(series).to_csv(path),
    "subject50003.csv": lambda path, series: pd.DataFrame(series).to_csv(
        path, sep=";", decimal=",", index=False
    ),
    "50003/series.npy": np.save,
    "50003_matrix.csv": lambda path, series: pd.DataFrame(
        np.corrcoef(series.T), REGION_NAMES, REGION_NAMES
    ).to_csv(path),
    "ROISignals_50003.mat": lambda path, series: savemat(path, {"ROISignals": series, "TR": 2.0}),
    "50003_utf16.txt": lambda path, series: pd.DataFrame(series).to_csv(
        path, sep="\t", encoding="utf-16"
    ),
    "50003_regions_in_rows.csv": lambda path, series: pd.DataFrame(series.T, REGION_NAMES).to_csv(
        path
    ),
    "50003_z.txt": lambda path, series: np.savetxt(path, compute_fisher_z(series, np.inf)),
    "50003_triangle.txt": lambda path, series: np.savetxt(path, np.tril(np.corrcoef(series.T))),
    "50003_covariance.npy": lambda path, series: np.save(path, np.cov(series.T)),
}


@pytest.mark.parametrize("file_name", SCAN_WRITERS)
def test_pearson_features_match_corrcoef_for_every_file_format(file_name, scan_directory):
    path = scan_directory / file_name
    path.parent.mkdir(exist_ok=True)
    SCAN_WRITERS[file_name](path, generate_series(3))
    dataset = read_pearson(scan_directory)
    expected = [compute_mean_correlations(1), compute_mean_correlations(3)]
    np.testing.assert_allclose(dataset.cohort.features[[0, 2]], expected, atol=1e-6)
    assert dataset.exclusion_reasons.tolist() == [0, ExclusionReason.NO_SCAN, 0]
    assert dataset.cohort.outcome.tolist() == [1, 0, 0]


def test_default_connectivity_is_the_matrix_logarithm(scan_directory):
    expected = logm((np.corrcoef(generate_series(1).T) + np.eye(6)) / 2)[UPPER_INDICES]
    features = read_dataset("abide", scan_directory).cohort.features[0]
    np.testing.assert_allclose(features, expected, atol=1e-6)


def test_runs_are_averaged(scan_directory):
    np.savetxt(scan_directory / "sub-01_run-2.1D", generate_series(4))
    features = read_pearson(scan_directory).cohort.features[0]
    np.testing.assert_allclose(features, compute_mean_correlations(1, 4), atol=1e-6)


def test_flat_region_has_zero_correlation_and_is_counted(scan_directory):
    np.savetxt(scan_directory / "sub-02.1D", np.where(np.arange(6) == 0, 0.1, generate_series(2)))
    dataset = read_pearson(scan_directory)
    assert not dataset.cohort.features[1, :5].any()
    assert dataset.cohort.features[1, 5:].all()
    assert dataset.diagnostics.issue_counts[DataIssue.PEOPLE_WITH_A_FLAT_REGION] == 1


@pytest.mark.parametrize("measure", ["pearson", "log", "fisher-z"])
def test_flat_region_is_missing_in_a_group_comparison(measure, scan_directory):
    np.savetxt(scan_directory / "sub-02.1D", np.where(np.arange(6) == 2, 0.1, generate_series(2)))
    dataset = read_dataset(
        "abide-differences", scan_directory, data__connectivity=measure, data__covariates=[]
    )
    expected = (np.array(UPPER_INDICES) == 2).any(axis=0)
    assert np.isnan(dataset.cohort.features[1]).tolist() == expected.tolist()


def test_flat_region_is_exactly_zero_after_the_logarithm():
    series = generate_series(0, region_count=30) * (np.arange(30) != 11)
    features = connectivity.compute_features(connectivity.compute_correlation(series), "log")
    assert np.count_nonzero(features == 0) == 29


def test_unmatched_scan_is_counted_as_excluded(scan_directory):
    np.savetxt(scan_directory / "sub-99.1D", generate_series(9))
    diagnostics = read_pearson(scan_directory).drop_excluded_rows().diagnostics
    assert diagnostics.exclusion_counts[ExclusionReason.SCAN_NOT_IN_THE_TABLE].sum() == 1


def test_scans_of_filtered_rows_are_not_reported_as_unmatched(scan_directory):
    np.savetxt(scan_directory / "sub-02.1D", generate_series(2))
    dataset = read_pearson(scan_directory, data__keep={"Subject": [1]})
    assert dataset.get_excluded_ids() == {"not kept": ["2", "50003"]}


@pytest.mark.parametrize(
    ("file_name", "series", "expected_message"),
    [
        ("other/sub-01.1D", generate_series(5), "two pipelines"),
        ("sub-02.1D", generate_series(5, region_count=7), "sub-02.1D have different regions"),
        ("sub-02.1D", generate_series(5, time_point_count=8), "sub-02.1D: .* too short"),
        ("sub-02.1D", np.where(np.eye(40, 6, -3), np.nan, generate_series(5)), "time point 4"),
        ("01_smoothed.1D", generate_series(5), "do not identify them as runs"),
        ("sub-01_ses-2.1D", generate_series(5), "data.entities.ses"),
        ("2_rois_cc200.1D", generate_series(5), "data.atlas to one of: cc200"),
    ],
)
def test_invalid_scan_is_rejected(file_name, series, expected_message, scan_directory):
    (scan_directory / file_name).parent.mkdir(exist_ok=True)
    np.savetxt(scan_directory / file_name, series)
    with pytest.raises(FedasdError, match=expected_message):
        read_pearson(scan_directory)


def test_identical_scans_under_two_ids_share_a_group(scan_directory):
    np.savetxt(scan_directory / "sub-02.1D", generate_series(1))
    dataset = read_pearson(scan_directory)
    assert dataset.cohort.groups.tolist() == [0, 0, 2]
    assert "repeat" in format_diagnostics(dataset)


def test_cache_is_keyed_by_content_and_has_private_permissions(scan_directory, monkeypatch):
    original_features = read_pearson(scan_directory).cohort.features[0]
    with monkeypatch.context() as patch:
        patch.setattr(connectivity, "read_matrix", None)
        (scan_directory / "sub-01.1D").rename(scan_directory / "0001.1D")
        assert np.array_equal(read_pearson(scan_directory).cohort.features[0], original_features)
    np.savetxt(scan_directory / "0001.1D", generate_series(8))
    assert not np.allclose(read_pearson(scan_directory).cohort.features[0], original_features)
    assert stat.S_IMODE((Path(os.environ["FEDASD_CACHE"]) / "features").stat().st_mode) == 0o700


def overwrite_values(entry):
    """Zero part of the values but not the header or digest, so only the digest check detects it."""
    values_start = 8 + int.from_bytes(entry[:8], "little")
    middle = (values_start + len(entry)) // 2
    return entry[: middle - 40] + bytes(40) + entry[middle:]


def test_corrupt_cache_entry_is_recomputed(scan_directory, monkeypatch):
    monkeypatch.setenv("FEDASD_CACHE", str(scan_directory / ".cache"))
    expected = read_pearson(scan_directory).cohort.features
    database_path = next(scan_directory.rglob("*.sqlite"))
    for corrupt_entry in (overwrite_values, lambda entry: b""):
        with closing(sqlite3.connect(database_path)) as database, database:
            (entry,) = database.execute("SELECT result FROM results").fetchone()
            database.execute("UPDATE results SET result = ?", (corrupt_entry(entry),))
        np.testing.assert_equal(read_pearson(scan_directory).cohort.features, expected)


def test_prediction_requires_no_phenotype_table(run_study, generated_data_directory, tmp_path):
    training_directory, input_directory = generated_data_directory / "fmri", tmp_path / "input"
    model = run_study("abide", training_directory).model()
    input_directory.mkdir()
    (input_directory / "patient.1D").write_bytes((training_directory / "sub-0001.1D").read_bytes())
    expected = model.predict(training_directory).probability[0]
    assert model.predict(input_directory).probability[0] == pytest.approx(expected)


@pytest.mark.parametrize("diagonal", [0.0, np.nan, np.arctanh(0.999), 18.7])
def test_ambiguous_diagonal_requires_the_matrix_setting(diagonal, scan_directory):
    np.savetxt(scan_directory / "sub-01.1D", compute_fisher_z(generate_series(1), diagonal))
    with pytest.raises(FedasdError, match=r"Set data\.matrix"):
        read_pearson(scan_directory)
    features = read_pearson(scan_directory, data__matrix="fisher-z").cohort.features[0]
    np.testing.assert_allclose(features, compute_mean_correlations(1), atol=1e-6)


@pytest.mark.parametrize("shape", [(60, 24), (40, 90)])
def test_possibly_transposed_scans_require_the_orientation_setting(shape, scan_directory):
    series = np.random.default_rng(0).standard_normal(shape).cumsum(axis=0)
    np.savetxt(scan_directory / "sub-01.1D", series.T)
    with pytest.raises(FedasdError, match=r"data\.orientation"):
        read_pearson(scan_directory)
    features = read_pearson(scan_directory, data__orientation="region-by-time").cohort.features[0]
    expected = np.corrcoef(series.T)[np.triu_indices(shape[1], 1)]
    np.testing.assert_allclose(features, expected, atol=1e-6)


@pytest.mark.parametrize(
    "file_name", ["sub-01_task-rest_desc-confounds_timeseries.tsv", "sub-01.tsv"]
)
def test_confounds_file_is_not_read_as_a_scan(file_name, scan_directory):
    (scan_directory / "sub-01.1D").unlink()
    confound_names = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]
    write_tsv(scan_directory / file_name, generate_series(1), confound_names)
    with pytest.raises(FedasdError, match="confounds"):
        read_pearson(scan_directory)


@pytest.mark.parametrize(
    ("path_template", "setting"),
    [
        ("sub-01_atlas-{}_timeseries.tsv", "atlas"),
        ("sub-01_seg-{}_stat-mean_timeseries.tsv", "atlas"),
        ("sub-01_atlas-x_desc-{}_timeseries.tsv", "entities.desc"),
        ("sub-01_task-{}_timeseries.tsv", "entities.task"),
        ("sub-01/ses-{}/func/sub-01_timeseries.tsv", "entities.ses"),
        ("{}/sub-01.tsv", "entities.folder"),
    ],
)
def test_scans_that_differ_in_a_non_run_entity_require_a_selection(
    path_template, setting, scan_directory
):
    (scan_directory / "sub-01.1D").unlink()
    write_tsv(scan_directory / path_template.format("First"), generate_series(1))
    write_tsv(scan_directory / path_template.format("Second"), generate_series(2))
    with pytest.raises(FedasdError, match=rf"Set data\.{setting}"):
        read_pearson(scan_directory)
    features = read_pearson(scan_directory, **{f"data.{setting}": "second"}).cohort.features[0]
    np.testing.assert_allclose(features, compute_mean_correlations(2), atol=1e-6)


def test_different_tasks_across_persons_are_rejected(scan_directory):
    for person_id, task in ((2, "rest"), (50003, "nback")):
        path = scan_directory / f"sub-{person_id}_task-{task}_timeseries.tsv"
        write_tsv(path, generate_series(person_id))
    with pytest.raises(FedasdError, match="one of: nback, rest"):
        read_pearson(scan_directory)


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("pattern", "expected_names"),
    [
        ("?h_*", ["lh_G&S_area", "rh_G&S_area"]),
        ("[l]H_G&S*", ["lh_G&S_area"]),
        ("3rd-Ventricle", ["3rd-Ventricle"]),
    ],
)
def test_feature_pattern_selects_columns_beside_scans(
    pattern, expected_names, suffix, scan_directory
):
    columns = {"lh_G&S_area": [2.1, 2.2, 2.3], "rh_G&S_area": [2.6, 2.5, 2.4]}
    anatomy = pd.DataFrame({"Subject": [1, 2, 50003], "3rd-Ventricle": [7.5, 7.1, 7.3]} | columns)
    write_table = anatomy.to_csv if suffix == "csv" else anatomy.to_excel
    write_table(scan_directory / f"anatomy.{suffix}", index=False)
    features = read_pearson(scan_directory, data__features=[pattern]).cohort.features
    np.testing.assert_allclose(features[:, :-15], anatomy[expected_names], rtol=1e-6)


def draft_data_settings(data_directory):
    study_path = data_directory.parent / "draft.toml"
    invoke_cli("init", "custom", "--data", data_directory, "--out", study_path)
    return tomllib.loads(study_path.read_text())["data"]


@pytest.mark.parametrize("id_name", ["participant_id", "code"])
def test_init_joins_tables_with_digits_in_their_names(id_name, tmp_path):
    write_phenotype_table(tmp_path / "data")
    for number in (1, 2, 3):
        values = generate_series(number)[:20, 0].round(3)
        table = pd.DataFrame({id_name: range(20), f"volume{number}": values})
        table.to_csv(tmp_path / f"data/roi{number}_volumes.csv", index=False)
    data_settings = draft_data_settings(tmp_path / "data")
    assert data_settings["kind"] == "questionnaire"
    assert {"volume1", "volume2", "volume3"} <= set(data_settings["features"])


@pytest.mark.parametrize(
    ("file_name", "write_scan"), [("{}.tsv", write_tsv), ("sub-{}.ptseries.nii", write_ptseries)]
)
def test_init_recognises_scans_beside_a_pipeline_figure(file_name, write_scan, tmp_path):
    write_phenotype_table(tmp_path / "data")
    (tmp_path / "data/registration.png").touch()
    for person_id in range(20):
        write_scan(tmp_path / "data" / file_name.format(person_id), generate_series(person_id))
    assert draft_data_settings(tmp_path / "data")["kind"] == "fmri"


def test_dparsf_output_is_read_without_settings(scan_directory):
    (scan_directory / "sub-01.1D").unlink()
    results_directory = scan_directory / "Results/ROISignals_FunImgARWSCF"
    motion_directory = scan_directory / "RealignParameter/Sub001"
    results_directory.mkdir(parents=True)
    motion_directory.mkdir(parents=True)
    series = generate_series(1)
    outputs = {
        "ROISignals": series,
        "ROICorrelation": np.corrcoef(series.T),
        "ROICorrelation_FisherZ": compute_fisher_z(series, np.inf),
    }
    for name, values in outputs.items():
        savemat(results_directory / f"{name}_Sub001.mat", {name: values})
        np.savetxt(results_directory / f"{name}_Sub001.txt", values)
    (results_directory / "ROI_OrderKey_Sub001.tsv").write_text("Order\tLabel in Mask\n1\t1\n")
    np.savetxt(motion_directory / "rp_aSub001.txt", generate_series(2))
    np.savetxt(motion_directory / "FD_Power_Sub001.txt", generate_series(2)[:, 0])
    dataset = read_pearson(scan_directory).drop_excluded_rows()
    np.testing.assert_allclose(dataset.cohort.features, [compute_mean_correlations(1)], atol=1e-6)
    assert not dataset.diagnostics.issue_counts[DataIssue.PEOPLE_WITH_SEVERAL_RUNS]


def test_regions_are_aligned_by_name_across_scans_centres_and_predictions(run_study, tmp_path):
    def write_centre(name, region_orders, region_names=REGION_NAMES):
        directory = tmp_path / name
        write_phenotype_table(directory)
        for person_id in range(20):
            order = region_orders[person_id % len(region_orders)]
            series = generate_series(person_id)[:, order]
            write_tsv(directory / f"sub-{person_id}.tsv", series, np.array(region_names)[order])
        return directory

    identity, permutation = list(range(6)), [4, 0, 5, 2, 1, 3]
    reference = write_centre("reference", [identity])
    mixed = write_centre("mixed", [identity, permutation])
    permuted = write_centre("permuted", [permutation])
    expected = read_dataset("abide", reference).cohort.features
    pooled_features = read_dataset("abide", [reference, mixed, permuted]).cohort.features
    np.testing.assert_allclose(pooled_features, np.tile(expected, (3, 1)), atol=1e-6)
    model = run_study("abide", reference).model()
    np.testing.assert_allclose(
        model.predict_proba(permuted), model.predict_proba(reference), atol=1e-6
    )
    incompatible = write_centre("incompatible", [identity], list("abcdeX"))
    with pytest.raises(FedasdError, match="other regions"):
        model.predict(incompatible)
    with pytest.raises(FedasdError, match="features differ"):
        read_dataset("abide", [reference, incompatible])


def test_region_names_are_read_in_the_declared_text_encoding(scan_directory):
    names = [f"Área {code}" for code in REGION_NAMES]
    regions = pd.DataFrame({"code": range(6), "name": names, "x": 0, "y": 0, "z": 0})
    regions.to_csv(scan_directory / "regions.csv", index=False, encoding="mac_roman")
    layout = read_pearson(scan_directory, data__text_encoding="mac_roman").cohort.layout
    assert list(layout.names) == names


def test_model_rejects_another_atlas_of_the_same_size(run_study, tmp_path):
    for atlas in ("Alpha", "Beta"):
        write_phenotype_table(tmp_path / atlas)
        for person_id in range(20):
            path = tmp_path / atlas / f"sub-{person_id}_atlas-{atlas}_timeseries.tsv"
            np.savetxt(path, generate_series(person_id))
    model = run_study("abide", tmp_path / "Alpha").model()
    with pytest.raises(FedasdError, match="no scans have the atlas 'alpha'"):
        model.predict(tmp_path / "Beta")
