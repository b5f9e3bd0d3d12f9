"""Fold assignment, and partitioning of rows among clients."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedasd import FedasdError
from fedasd.data.folds import assign_folds
from fedasd.data.partition import partition_rows
from fedasd.study import Study
from tests.support import build_table_cohort, get_metric_values

SITES = ("a", "b", "c")


def build_cohort(seed, has_repeated_persons):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, 120, 300) if has_repeated_persons else np.arange(300)
    return build_table_cohort(
        np.zeros((300, 1)), rng.random(300) < 0.3, groups=groups, sites=groups % 3, site_names=SITES
    )


@given(st.integers(0, 10**6), st.integers(1, 50), st.sampled_from(["iid", "dirichlet"]))
def test_each_group_has_one_fold_and_one_client(seed, client_count, partition):
    federation = {"clients": client_count, "partition": partition, "alpha": 0.1}
    study = Study(seed=seed, federation=federation)
    cohort, folds = assign_folds(build_cohort(seed, has_repeated_persons=True), study, SITES)
    clients = [cohort.select_rows(rows) for rows in partition_rows(cohort, study).values()]
    group_count = len(set(cohort.groups))
    assert len(set(zip(cohort.groups, folds.outer, folds.inner, strict=True))) == group_count
    assert len(clients) == client_count
    assert sum(len(set(client.groups)) for client in clients) == group_count
    assert sorted(np.concatenate([client.ids for client in clients])) == list(range(1, 301))


@given(st.integers(0, 10**6))
def test_folds_are_stratified_within_each_site_and_independent_of_other_sites(seed):
    study = Study(seed=seed)
    cohort, folds = assign_folds(build_cohort(seed, has_repeated_persons=False), study, SITES)
    for site in range(3):
        is_at_site = cohort.sites == site
        _, site_folds = assign_folds(cohort.select_rows(is_at_site), study, SITES)
        assert np.array_equal(site_folds.outer, folds.outer[is_at_site])
        for label in (0, 1):
            class_folds = folds.outer[is_at_site & (cohort.outcome == label)]
            assert np.ptp(np.bincount(class_folds, minlength=10)) <= 1


@pytest.mark.parametrize(
    ("scheme", "tested_count"),
    [("kfold", 160), ("holdout", 32), ("leave-site-out", 160), ("train-site", 120)],
)
def test_test_set_is_independent_of_client_count(
    scheme, tested_count, run_study, generated_data_directory
):
    run = run_study(
        "abide",
        generated_data_directory / "fmri",
        ["sites", 7],
        evaluation__scheme=scheme,
        evaluation__baselines=["pooled", "local"],
        **{"evaluation__train_site": "Site 2"} if scheme == "train-site" else {},
    )
    assert set(run.results.n) == {tested_count}
    np.testing.assert_allclose(get_metric_values(run), get_metric_values(run, "pooled"), atol=1e-9)
    assert ("local" in set(run.results.arm)) == ("site" not in scheme)


def test_leave_site_out_rejects_groups_that_span_sites():
    cohort = build_table_cohort(
        np.zeros((6, 1)),
        np.arange(6) % 2,
        groups=np.arange(6) // 2,
        sites=np.arange(6) % 3,
        site_names=SITES,
    )
    with pytest.raises(FedasdError, match="two sites"):
        assign_folds(cohort, Study(evaluation={"scheme": "leave-site-out"}), SITES)
