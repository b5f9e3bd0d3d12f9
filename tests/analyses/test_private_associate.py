"""A private `associate` against the exact one."""

import numpy as np
import pandas as pd
import pytest

from fedasd import FedasdError

PERSON_COUNT = 1000


@pytest.fixture
def run_associate(run_study):
    def compute_associations(data, epsilon, study="behavioral", **settings):
        settings |= {"analysis__kind": "associate", "evaluation__baselines": None}
        run = run_study(study, data, "sites", privacy__epsilon=epsilon, **settings)
        return run.table("associations").set_index("feature")

    return compute_associations


def generate_table(rng, site_count=4):
    """Return a label and a score y that both depend on the site and on the age in months."""
    sites, ages = np.arange(PERSON_COUNT) % site_count, rng.uniform(100, 220, PERSON_COUNT).round()
    site_effects = sites / (site_count - 1) - 0.5
    labels = rng.random(PERSON_COUNT) < 0.5 + 0.5 * site_effects + (ages - 160) / 300
    scores = 40 + 10 * site_effects + ages / 6 + 5 * rng.standard_normal(PERSON_COUNT)
    return pd.DataFrame({"site": sites, "age": ages, "label": labels * 1, "y": scores})


SETTINGS = {
    "data__features": ["y"],
    "data__ranges": {"y": [0, 400]},
    "data__site": "site",
    "data__covariates": ["age"],
    "data__age_unit": "months",
}


def remove_by_class(table, rng):
    return table.assign(y=table.y.mask(rng.random(PERSON_COUNT) < 0.05 + 0.6 * table.label))


@pytest.mark.parametrize(
    ("site_count", "transform_table"), [(4, remove_by_class), (25, lambda table, rng: table)]
)
def test_confounded_null_is_not_significant(site_count, transform_table, run_associate):
    z_scores = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        table = transform_table(generate_table(rng, site_count), rng)
        z_scores.append(run_associate(table, 4, seed=seed, **SETTINGS).t["y"])
    assert abs(np.mean(z_scores)) < 0.9
    assert np.abs(z_scores).max() < 3.3


def test_estimate_and_cohens_d_survive_missing_values(run_associate):
    rng = np.random.default_rng(0)
    table = generate_table(rng)
    table = remove_by_class(table.assign(y=table.y + 3 * table.label), rng)
    exact, private = (run_associate(table, epsilon, **SETTINGS).loc["y"] for epsilon in (None, 100))
    assert private.estimate == pytest.approx(exact.estimate, abs=exact.se / 2)
    assert private.cohens_d == pytest.approx(exact.cohens_d, rel=0.1)
    assert private.se == pytest.approx(exact.se, rel=0.15)
    assert private.n == pytest.approx(exact.n, abs=5)


def test_difference_between_rare_proportions_is_not_clipped_away(run_associate):
    rng = np.random.default_rng(0)
    table = generate_table(rng)
    table["y"] = (rng.random(PERSON_COUNT) < 0.02 + 0.1 * table.label) * 1
    settings = SETTINGS | {"data__ranges": {"y": [0, 1]}}
    exact, private = (run_associate(table, epsilon, **settings).loc["y"] for epsilon in (None, 4))
    assert private.estimate == pytest.approx(exact.estimate, abs=1.5 * exact.se)


def test_covariate_that_the_noise_hides_gives_no_estimate_and_a_remedy(run_study):
    table = generate_table(np.random.default_rng(0))
    ranges = {"y": [0, 400], "age": [-1e9, 1e9]}
    settings = SETTINGS | {"data__ranges": ranges, "evaluation__baselines": None}
    run = run_study(
        "behavioral", table, "sites", analysis__kind="associate", privacy__epsilon=2, **settings
    )
    assert run.table("associations").estimate.isna().all()
    assert any(
        "'age'" in note and "data.ranges" in note for note in run.record["points"][0]["notes"]
    )


def test_ados_total_agrees_with_the_exact_estimate(public_data_directory, run_associate):
    """Nearly all who have this score are in one class, and some sites have none."""
    (path,) = (public_data_directory / "abide").glob("Phenotypic*")
    settings = {
        "data__features": ["ADOS_TOTAL"],
        "data__ranges": {"ADOS_TOTAL": [0, 30]},
        "data__site": "SITE_ID",
    }
    exact, private = (run_associate(path, epsilon, **settings).iloc[0] for epsilon in (None, 100))
    assert private.estimate == pytest.approx(exact.estimate, abs=1.5 * exact.se)


@pytest.fixture
def scan_directory(tmp_path):
    """Return scans whose first two regions are anticorrelated, more so in the positive class."""
    rng, ids = np.random.default_rng(0), [f"sub-{number:03}" for number in range(200)]
    (directory := tmp_path / "scans").mkdir()
    labels = np.arange(len(ids)) % 2
    pd.DataFrame({"participant_id": ids, "label": labels}).to_csv(
        directory / "participants.csv", index=False
    )
    for person_id, label in zip(ids, labels, strict=True):
        series = rng.standard_normal((60, 5))
        series[:, 1] -= (1 + label) * series[:, 0]
        np.save(directory / f"{person_id}_timeseries.npy", series)
    regions = {
        "code": range(5),
        "name": list("abcde"),
        "network": ["DMN", "Visual", "dmn", "DMN", ""],
    }
    pd.DataFrame(regions).assign(x=0, y=0, z=0).to_csv(directory / "regions.csv", index=False)
    return directory


def test_correlation_beyond_the_built_in_range_is_not_clipped(scan_directory, run_associate):
    settings = {"study": "abide", "data__connectivity": "pearson"}
    exact, private = (run_associate(scan_directory, epsilon, **settings) for epsilon in (None, 100))
    assert exact.estimate["a ~ b"] < -0.15
    assert private.estimate["a ~ b"] == pytest.approx(exact.estimate["a ~ b"], abs=0.01)
    assert private.cohens_d["a ~ b"] == pytest.approx(exact.cohens_d["a ~ b"], rel=0.15)


@pytest.mark.parametrize(("epsilon", "tolerance"), [(None, 1e-9), (100, 0.01)])
def test_network_effect_is_the_mean_of_its_connections(
    epsilon, tolerance, scan_directory, run_associate
):
    connections = run_associate(scan_directory, None, "abide").estimate
    networks = run_associate(scan_directory, epsilon, "abide", data__networks=True).estimate
    expected = {
        "dmn ~ dmn": connections[["a ~ c", "a ~ d", "c ~ d"]].mean(),
        "dmn ~ visual": connections[["a ~ b", "b ~ c", "b ~ d"]].mean(),
    }
    assert networks.to_dict() == pytest.approx(expected, abs=tolerance)


def test_networks_need_their_column(scan_directory, run_associate):
    path = scan_directory / "regions.csv"
    pd.read_csv(path).drop(columns="network").to_csv(path, index=False)
    with pytest.raises(FedasdError, match=r"code, name and network.*5 regions"):
        run_associate(scan_directory, None, "abide", data__networks=True)
