"""Matching of scans to the rows of a phenotype table."""

import numpy as np
import pytest

from fedasd import FedasdError
from tests.data.test_fmri import compute_mean_correlations, generate_series, read_pearson


def write_sessions(directory, table_text, scan_names):
    (directory / "participants.tsv").write_text(table_text.replace(" ", "\t"))
    for seed, name in enumerate(scan_names):
        np.savetxt(directory / f"{name}.1D", generate_series(seed))


def test_scans_are_matched_by_person_and_session(tmp_path):
    table_text = "participant_id session label\n1 1 1\n1 2 1\n2 1 0\n2 2 0\n"
    write_sessions(tmp_path, table_text, ["sub-01_ses-02", "sub-01_ses-01", "sub-02_ses-02"])
    cohort = read_pearson(tmp_path).drop_excluded_rows().cohort
    expected = [compute_mean_correlations(seed) for seed in (1, 0, 2)]
    np.testing.assert_allclose(cohort.features, expected, atol=1e-6)
    assert cohort.groups.tolist() == [0, 0, 2]


def test_scan_without_a_session_is_not_matched_to_two_visits(tmp_path):
    write_sessions(tmp_path, "participant_id session label\n1 1 1\n1 2 1\n", ["sub-01"])
    with pytest.raises(FedasdError, match="one scan matches two rows"):
        read_pearson(tmp_path)


def test_bids_phenotype_tables_are_joined_to_scans(tmp_path):
    write_sessions(tmp_path, "participant_id sex\n1 f\n2 m\n", ["sub-01", "sub-02"])
    (tmp_path / "phenotype").mkdir()
    (tmp_path / "phenotype" / "dx.tsv").write_text("participant_id\tlabel\n2\t1\n1\t0\n")
    cohort = read_pearson(tmp_path).cohort
    assert (cohort.outcome.tolist(), cohort.covariates["sex"].tolist()) == ([0, 1], [0, 1])


def test_filter_ignores_the_other_tables_beside_the_scans(tmp_path):
    write_sessions(tmp_path, "participant_id label\n1 1\n2 0\n", ["sub-01", "sub-02"])
    (tmp_path / "regions.csv").write_text("code,name,x,y,z\n2001,Precentral,0,0,0\n")
    assert read_pearson(tmp_path, data__keep={"participant_id": [2]}).usable_mask.sum() == 1
