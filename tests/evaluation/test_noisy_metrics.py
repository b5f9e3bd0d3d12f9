"""The metrics that a private test releases."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import Ridge

from fedasd.families import get_family
from fedasd.families.noisy_terms import NoisyTerms
from fedasd.models.influence import Influence, RowBounds

FAMILIES = [
    get_family("binary", ()),
    get_family("continuous", ()),
    get_family("multiclass", tuple("abc")),
]


def draw_noisy_terms(family, rng, row_count, noise_sd):
    """Return the noisy terms of a model with some signal."""
    labels = rng.integers(0, max(family.class_count, 2), row_count).astype(float)
    targets = family.compute_targets(labels, np.array([[1.0, 0.0]]))[0].T
    outputs = targets + rng.uniform(0.1, 2) * rng.standard_normal(targets.shape) - 0.3
    values = family.compute_test_values(
        outputs[:, 0] if family.output_count == 1 else outputs, labels
    )
    edges = family.compute_test_edges(
        values.mean(axis=0), values.std(axis=0) + 0.1, row_count / noise_sd
    )
    edges = family.add_threshold_edge(edges, 0.0)
    sums = family.compute_bounded_terms(values, labels, edges, np.ones((len(edges), 2))).sum(axis=0)
    return NoisyTerms(rng.normal(sums, noise_sd), noise_sd, edges), values


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_metrics_are_finite_and_consistent_under_any_noise(family):
    rng = np.random.default_rng(0)
    for _ in range(150):
        terms, _ = draw_noisy_terms(
            family, rng, rng.choice([5, 60, 600]), rng.choice([0.1, 5, 300])
        )
        intervals = family.estimate_noisy_metrics(terms, 0.0)[0]
        intervals["within"] = family.estimate_noisy_within_site(terms)
        values, lows, highs = np.array(list(intervals.values())).T
        assert np.isfinite([values, lows, highs]).all()
        assert ((lows <= values + 1e-12) & (values <= highs + 1e-12)).all(), intervals
        metrics = dict(zip(intervals, values, strict=True))
        if "mae" in metrics:
            assert (np.array(intervals["mae"]) <= intervals["rmse"]).all()
            assert intervals["r2"][2] <= 1
        elif "sensitivity" in metrics:
            rates = np.array([metrics["sensitivity"], metrics["specificity"]])
            assert rates.min() - 1e-12 <= metrics["accuracy"] <= rates.max() + 1e-12
            assert rates.prod() <= metrics["auc"] <= 1 - (1 - rates).prod()


@pytest.mark.parametrize(("row_count", "noise_sd"), [(300, 0.2), (300, 3), (3000, 8)])
def test_error_intervals_cover_the_true_values(row_count, noise_sd):
    rng, family, is_covered = np.random.default_rng(0), FAMILIES[1], []
    edges = family.compute_test_edges(
        np.array([0, 50.0]), np.array([6.0, 10]), row_count / noise_sd
    )
    true_values = {"r2": 0.64, "mae": 6 * (2 / np.pi) ** 0.5, "rmse": 6}
    for _ in range(1000):
        outputs = rng.normal(50, 8, row_count)
        labels = rng.normal(outputs, 6)
        values = family.compute_test_values(outputs, labels)
        sums = family.compute_bounded_terms(values, labels, edges, None).sum(axis=0)
        terms = NoisyTerms(rng.normal(sums, noise_sd), noise_sd, edges)
        intervals = family.estimate_noisy_metrics(terms, 0.0)[0]
        is_covered.append(
            [intervals[name][1] < value < intervals[name][2] for name, value in true_values.items()]
        )
    assert np.mean(is_covered, axis=0).min() >= 0.92


def test_removing_own_terms_equals_refitting_without_the_person():
    rng = np.random.default_rng(0)
    features, targets = rng.standard_normal((30, 4)), rng.standard_normal((30, 1))
    precision = np.linalg.inv(features.T @ features + 2 * np.eye(4))
    influence = Influence(RowBounds(np.zeros(1), 99, 99), np.zeros(4), precision, np.eye(1), 1.0)
    scores = features @ precision @ features.T @ targets
    actual = influence.remove_own_terms(scores, np.zeros(1), features, targets, np.arange(30))
    for row in range(30):
        model = Ridge(2, fit_intercept=False).fit(
            np.delete(features, row, 0), np.delete(targets, row)
        )
        assert actual[row, 0] == pytest.approx(model.predict(features[[row]])[0])


def generate_site_table(site_shift, effect, person_count=3000):
    """Return three sites whose prevalence rises with their feature's mean."""
    rng, sites = np.random.default_rng(0), np.arange(person_count) % 3
    labels = (rng.random(person_count) < 0.2 + 0.3 * sites) * 1
    values = rng.standard_normal(person_count) + site_shift * sites + effect * labels
    return pd.DataFrame({"x": values, "site": sites, "label": labels})


@pytest.fixture
def run_table(run_study):
    def run_private_study(table, epsilon, **options):
        settings = {"data__features": ["x"], "data__ranges": {"x": [-6, 12]}, "data__site": "site"}
        return run_study(
            "behavioral", table, "sites", privacy__epsilon=epsilon, **settings, **options
        )

    return run_private_study


@pytest.mark.parametrize(("site_shift", "effect"), [(2, 0), (2, 1), (0, 1)])
def test_within_site_auc_agrees_with_the_exact_one(site_shift, effect, run_table):
    run = run_table(generate_site_table(site_shift, effect), 8)
    private, noise_free = run.results.itertuples()
    assert private.auc_within_site == pytest.approx(noise_free.auc_within_site, abs=0.03)
    assert private.auc_within_site_low < noise_free.auc_within_site < private.auc_within_site_high
    assert run.record["points"][0]["within_site"]


def test_sites_too_small_for_the_noise_get_a_note_and_no_within_site_auc(run_table):
    run = run_table(generate_site_table(0, 1, 150), 1)
    assert np.isnan(run.results.auc_within_site[0])
    assert any("too small at this ε" in note for note in run.record["points"][0]["notes"])


@pytest.mark.parametrize(("person_count", "has_curve"), [(6000, True), (150, False)])
def test_calibration_curve_is_released_where_the_noise_allows(person_count, has_curve, run_table):
    table = generate_site_table(0, 0, person_count)
    table["label"] = (np.random.default_rng(1).random(person_count) < expit(1.5 * table.x)) * 1
    run = run_table(table, 2, report=True)
    curve = run.record["points"][0]["arms"]["federated"].get("calibration", [])
    assert bool(curve) == has_curve == (run.folder / "figures/calibration.svg").exists()
    assert all(abs(point["observed"] - point["predicted"]) < 0.12 for point in curve)
    assert all(first["predicted"] < second["predicted"] for first, second in pairwise(curve))
