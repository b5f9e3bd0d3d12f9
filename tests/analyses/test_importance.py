"""importance.csv: what each built-in model uses, by feature and by region."""

import stat

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression

from fedasd import models
from fedasd.analyses.prediction.importance import estimate_importance
from fedasd.analyses.prediction.queries.importance import FeatureImportance, ImportanceSums
from fedasd.cohort import Cohort, Layout
from fedasd.data.folds import Folds
from fedasd.study import Study
from tests.support import build_session, build_table_cohort, fit_fold

FEATURES = ["strong", "weak", "noise"]
REGION_COUNT, PLANTED_REGIONS = 12, [2, 5, 9]
IMAGE_LAYOUT = Layout("image", 16**2)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, 3)), columns=FEATURES)
    latent = 2 * frame.strong + frame.weak + rng.logistic(size=len(frame))
    return frame.assign(
        noise=1000 * frame.noise, label=(latent > 0).astype(int), kind=np.digitize(latent, [-1, 1])
    )


def read_importance(run, kind="feature"):
    rows = pd.read_csv(run.folder / "importance.csv", dtype={"feature": str})
    return rows[rows.kind == kind].set_index("feature")


def write_planted_scans(output_directory, person_count=120, seed=0):
    """Write time series in which the cases' `PLANTED_REGIONS` share a signal."""
    rng, labels = np.random.default_rng(seed), np.arange(person_count) % 2
    for index, label in enumerate(labels):
        series = rng.standard_normal((80, REGION_COUNT)) + 0.5 * rng.standard_normal((80, 1))
        series[:, PLANTED_REGIONS] += 0.5 * label * rng.standard_normal((80, 1))
        np.savetxt(output_directory / f"sub-{index + 1:04}.1D", series, fmt="%.4f")
    columns = {"id": np.arange(person_count) + 1, "site": np.arange(person_count) % 3}
    pd.DataFrame(columns | {"class": labels}).to_csv(
        output_directory / "participants.csv", index=False
    )


def test_linear_importance_is_the_size_of_the_standardised_coefficient(run_study, table):
    settings = {"data__features": FEATURES, "training__method": "exact", "training__penalty": 1}
    run = run_study("behavioral", table, 3, **settings)
    standardised = (table[FEATURES] - table[FEATURES].mean()) / table[FEATURES].std(ddof=0)
    expected = np.abs(LogisticRegression().fit(standardised, table.label).coef_[0])
    np.testing.assert_allclose(read_importance(run).importance[FEATURES], expected, atol=0.03)
    assert stat.S_IMODE((run.folder / "importance.csv").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("kind", "outcome"),
    [("logistic", "multiclass"), ("mlp", "continuous"), ("gannet", "multiclass")],
)
def test_feature_with_the_largest_effect_ranks_first(run_study, table, kind, outcome):
    settings = {"data__classes": ["0", "1", "2"]} if outcome == "multiclass" else {}
    if kind != "logistic":
        settings |= {"training__rounds": 8, "training__rate": 0.01}
    run = run_study(
        "behavioral",
        table,
        2,
        data__features=FEATURES,
        data__label="kind",
        data__outcome=outcome,
        model__kind=kind,
        training__method="exact" if kind == "logistic" else "fedavg",
        evaluation__scheme="holdout",
        **settings,
    )
    assert read_importance(run).index[0] == "strong"


@pytest.mark.parametrize("study", ["abide", "abide-attention"])
def test_planted_regions_rank_first(run_study, tmp_path, study):
    (scan_directory := tmp_path / "scans").mkdir()
    write_planted_scans(scan_directory)
    run = run_study(study, scan_directory, evaluation__folds=2)
    expected = {str(region + 1) for region in PLANTED_REGIONS}
    assert set(read_importance(run, "region").index[: len(expected)]) == expected


def test_network_gradients_match_finite_differences():
    study = Study(model={"kind": "cnn"}, data={"outcome": "multiclass", "classes": list("abc")})
    learner, rng = models.build_learner(study, IMAGE_LAYOUT), np.random.default_rng(0)
    weights, step = learner.create_initial_weights(), 1e-3
    features, direction = rng.standard_normal((2, 40, IMAGE_LAYOUT.width))
    above, below = (
        learner.compute_row_scores(features + h * direction, weights) for h in (step, -step)
    )
    actual = np.vecdot(learner.compute_input_gradients(features, weights), direction[:, None])
    assert np.median(np.abs(actual - (above - below) / (2 * step))) < 0.01 * actual.std()


def query_importance(cohort, client_indices):
    study, folds = Study(training={"penalty": 1}), Folds(*np.zeros((2, len(cohort)), int))
    batch = fit_fold(study, cohort, client_indices, 0)
    session = build_session(study, cohort, client_indices, folds)
    return estimate_importance([session(FeatureImportance("federated", batch))], cohort.layout)


def test_importance_does_not_depend_on_the_clients(table):
    cohort = build_table_cohort(table[FEATURES].to_numpy(), table.label.to_numpy(float))
    first, second = (query_importance(cohort, np.arange(len(table)) % count) for count in (1, 7))
    pd.testing.assert_frame_equal(*(pd.DataFrame(r.tables["importance"]) for r in (first, second)))


def build_image_cohort(person_ids):
    pixels = np.random.default_rng(0).random((person_ids.max() + 1, IMAGE_LAYOUT.width))
    cohort = Cohort.from_outcome(person_ids % 2.0, groups=person_ids)
    return cohort.with_block(IMAGE_LAYOUT, pixels[person_ids]), pixels


def test_mean_image_counts_a_person_with_many_photos_once():
    person_ids = np.append(np.arange(20), np.zeros(100, int))
    cohort, pixels = build_image_cohort(person_ids)
    mean_image = query_importance(cohort, person_ids % 3).details["mean_image"]
    np.testing.assert_allclose(mean_image, pixels.mean(axis=0), atol=1e-3)


def test_few_persons_give_no_map_however_many_photos_they_have():
    person_ids = np.arange(19).repeat(5)
    result = query_importance(build_image_cohort(person_ids)[0], person_ids % 3)
    assert not result.tables and not result.details
    assert "requires 20 tested people" in result.notes[0]


def test_agreement_is_spearmans_correlation_between_folds_of_five_or_more_persons():
    slopes, layout = np.random.default_rng(0).random((3, 8)), Layout.table(list("abcdefgh"))
    sums = ImportanceSums(np.array([5.0, 9, 4]), slopes, np.ones(8), np.zeros(0))
    row = estimate_importance([sums], layout).tables["importance"][0]
    assert row["fold_agreement"] == pytest.approx(spearmanr(*slopes[:2]).statistic, abs=1e-3)


def test_private_study_says_that_importance_is_left_out(run_study, table):
    ranges = dict.fromkeys(FEATURES[:2], (-4, 4))
    settings = {"data__features": list(ranges), "data__ranges": ranges, "privacy__epsilon": 4}
    run = run_study("behavioral", table, 3, **settings)
    assert not (run.folder / "importance.csv").exists()
    assert "no importance.csv" in " ".join(run.record["points"][0]["notes"])
