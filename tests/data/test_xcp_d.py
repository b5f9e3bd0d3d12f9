"""XCP-D output: censored time points and CIFTI files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from nibabel import cifti2

from fedasd import FedasdError
from fedasd.data.diagnostics import DataIssue
from tests.scans import (
    REGION_NAMES,
    UPPER_INDICES,
    compute_mean_correlations,
    generate_series,
    read_pearson,
    write_cifti,
    write_pconn,
    write_phenotype_table,
    write_ptseries,
    write_tsv,
)
from tests.support import format_diagnostics


def test_xcp_d_output_is_read_without_settings(scan_directory):
    (scan_directory / "sub-01.1D").unlink()
    prefix, is_uncovered = scan_directory / "sub-01/func/sub-01_task-rest", np.arange(6) == 2
    runs = {"_run-1": generate_series(1), "_run-2": generate_series(2)}
    runs[""] = np.vstack(list(runs.values()))
    for run, series in runs.items():
        atlas_prefix = f"{prefix}{run}_space-fsLR_seg-Toy_stat"
        masked_series = np.where(is_uncovered, np.nan, series)
        write_tsv(Path(f"{atlas_prefix}-mean_timeseries.tsv"), masked_series)
        write_tsv(Path(f"{atlas_prefix}-pearsoncorrelation_relmat.tsv"), np.eye(6))
        write_tsv(Path(f"{atlas_prefix}-coverage_bold.tsv"), np.ones((6, 1)), ["coverage"])
        for suffix in ("motion", "design"):
            write_tsv(Path(f"{prefix}{run}_{suffix}.tsv"), generate_series(9))
        write_outliers(prefix.parent, np.zeros(len(series), bool), run)
        write_tsv(Path(f"{prefix}{run}_desc-linc_qc.tsv"), [[1, 0.2]], ["subject", "mean_fd"])
    atlas_path = scan_directory / "atlases/atlas-Toy/atlas-Toy_dseg.tsv"
    write_tsv(atlas_path, [[1, "a"]], ["index", "label"])
    dataset = read_pearson(scan_directory)
    is_masked = (is_uncovered | is_uncovered[:, None])[UPPER_INDICES]
    expected = np.where(is_masked, 0, compute_mean_correlations(1, 2))
    np.testing.assert_allclose(dataset.cohort.features[0], expected, atol=1e-6)
    assert list(dataset.get_excluded_ids()) == ["no scan"]
    assert "atlas toy" in format_diagnostics(dataset)


XCP_D_SERIES_NAME = "sub-01_task-rest{}_space-fsLR_seg-Toy_stat-mean_timeseries.tsv"
IS_CENSORED = np.arange(40) % 5 == 0


def write_outliers(directory, is_censored, run=""):
    path = directory / f"sub-01_task-rest{run}_outliers.tsv"
    write_tsv(path, is_censored.astype(int), ["framewise_displacement"])
    return path


def compute_censored_correlations(seed, is_censored=IS_CENSORED):
    return pd.DataFrame(generate_series(seed)[~is_censored]).corr().to_numpy()[UPPER_INDICES]


@pytest.fixture
def xcp_d_directory(scan_directory):
    """Return a directory in which the first participant has one XCP-D series of 40 time points."""
    (scan_directory / "sub-01.1D").unlink()
    write_tsv(scan_directory / XCP_D_SERIES_NAME.format(""), generate_series(1))
    return scan_directory


@pytest.mark.parametrize(
    "series",
    [
        pytest.param(generate_series(1), id="interpolated"),
        pytest.param(generate_series(1)[~IS_CENSORED], id="removed"),
        pytest.param(np.where(IS_CENSORED[:, None], np.nan, generate_series(1)), id="missing"),
    ],
)
def test_outlier_file_censors_time_points(series, xcp_d_directory):
    write_tsv(xcp_d_directory / XCP_D_SERIES_NAME.format(""), series)
    write_outliers(xcp_d_directory, IS_CENSORED)
    features = read_pearson(xcp_d_directory).cohort.features[0]
    np.testing.assert_allclose(features, compute_censored_correlations(1), atol=1e-6)


def test_combined_mask_of_the_outlier_file_takes_precedence(xcp_d_directory):
    masks = np.column_stack([np.arange(40) == 0, IS_CENSORED]).astype(int)
    path = xcp_d_directory / "sub-01_task-rest_outliers.tsv"
    write_tsv(path, masks, ["framewise_displacement", "denoising"])
    features = read_pearson(xcp_d_directory).cohort.features[0]
    np.testing.assert_allclose(features, compute_censored_correlations(1), atol=1e-6)


def test_each_run_is_censored_by_its_own_outlier_file(xcp_d_directory):
    masks = {1: IS_CENSORED, 2: np.roll(IS_CENSORED, 1)}
    for run, is_censored in masks.items():
        write_tsv(xcp_d_directory / XCP_D_SERIES_NAME.format(f"_run-{run}"), generate_series(run))
        write_outliers(xcp_d_directory, is_censored, f"_run-{run}")
    write_outliers(xcp_d_directory, np.concatenate(list(masks.values())))
    expected = np.mean([compute_censored_correlations(*item) for item in masks.items()], axis=0)
    features = read_pearson(xcp_d_directory).cohort.features[0]
    np.testing.assert_allclose(features, expected, atol=1e-6)


def test_changed_outlier_file_changes_the_cached_features_and_the_checksum(xcp_d_directory):
    checksums = {read_pearson(xcp_d_directory).checksum}
    for is_censored in (IS_CENSORED, np.roll(IS_CENSORED, 1)):
        write_outliers(xcp_d_directory, is_censored)
        dataset = read_pearson(xcp_d_directory)
        expected = compute_censored_correlations(1, is_censored)
        np.testing.assert_allclose(dataset.cohort.features[0], expected, atol=1e-6)
        checksums.add(dataset.checksum)
    assert len(checksums) == 3


@pytest.mark.parametrize(
    ("flags", "column_name", "expected_message"),
    [
        (np.zeros(39), "framewise_displacement", "has 40 time points, but .* lists 39"),
        (np.arange(40) > 9, "framewise_displacement", "retains 10 time points"),
        (np.full(40, 0.2), "framewise_displacement", "line 2.*expected 1 for a censored"),
        (np.zeros(40), "spike", "has no column 'framewise_displacement'"),
    ],
)
def test_invalid_outlier_file_is_rejected(flags, column_name, expected_message, xcp_d_directory):
    write_tsv(xcp_d_directory / "sub-01_task-rest_outliers.tsv", flags * 1, [column_name])
    with pytest.raises(FedasdError, match=expected_message):
        read_pearson(xcp_d_directory)


def test_prediction_for_one_cifti_file_applies_its_outlier_file(run_study, tmp_path):
    write_phenotype_table(tmp_path)
    for person_id in range(20):
        path = tmp_path / f"sub-{person_id:02}_task-rest.ptseries.nii"
        write_ptseries(path, generate_series(person_id))
    write_outliers(tmp_path, IS_CENSORED)
    model = run_study("abide", tmp_path).model()
    probability = model.predict(tmp_path / "sub-01_task-rest.ptseries.nii").probability[0]
    assert probability == pytest.approx(model.predict(tmp_path).probability[1])


def test_cifti_copy_of_a_tsv_series_is_not_a_second_run(xcp_d_directory):
    name = "sub-01_task-rest_space-fsLR_seg-Toy_den-91k_stat-mean_timeseries.ptseries.nii"
    write_ptseries(xcp_d_directory / name, generate_series(1))
    dataset = read_pearson(xcp_d_directory)
    assert not dataset.diagnostics.issue_counts[DataIssue.PEOPLE_WITH_SEVERAL_RUNS]


def test_cifti_parcels_are_aligned_by_name_whatever_the_orientation_setting(scan_directory):
    (scan_directory / "sub-01.1D").unlink()
    write_ptseries(scan_directory / "sub-01.ptseries.nii", generate_series(1))
    reversed_series = generate_series(2)[:, ::-1]
    write_ptseries(scan_directory / "sub-02.ptseries.nii", reversed_series, REGION_NAMES[::-1])
    cohort = read_pearson(scan_directory, data__orientation="region-by-time").cohort
    assert cohort.layout.codes == tuple(REGION_NAMES)
    np.testing.assert_allclose(cohort.features[1], compute_mean_correlations(2), atol=1e-6)


def write_dense_series(path, series):
    vertex_axis = cifti2.BrainModelAxis.from_surface(range(6), 6, "CortexLeft")
    write_cifti(path, series, (cifti2.SeriesAxis(0, 2, len(series)), vertex_axis))


def write_truncated_ptseries(path, series):
    write_ptseries(path, series)
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("suffix", "write_scan", "expected_message"),
    [
        ("dtseries", write_dense_series, "Parcellate its NIfTI or dense CIFTI"),
        ("ptseries", write_dense_series, "neither a time series of parcels"),
        ("pconn", lambda path, series: write_pconn(path, series[:6]), "nor a symmetric matrix"),
        ("ptseries", write_truncated_ptseries, "truncated"),
        ("ptseries", lambda path, _: path.write_text("1,2\n" * 200), "not a two-dimensional CIFTI"),
    ],
)
def test_invalid_cifti_file_is_rejected(suffix, write_scan, expected_message, scan_directory):
    (scan_directory / "sub-01.1D").unlink()
    write_scan(scan_directory / f"sub-01.{suffix}.nii", generate_series(1))
    with pytest.raises(FedasdError, match=expected_message):
        read_pearson(scan_directory)
