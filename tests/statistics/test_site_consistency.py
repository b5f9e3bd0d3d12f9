"""A site with reversed labels or another unit stops the study, until its mapping says otherwise."""

import numpy as np
import pandas as pd
import pytest

from fedasd import FedasdError
from fedasd.cohort import Cohort, Layout
from fedasd.statistics.site_consistency import require_consistent_sites
from fedasd.study import Study
from tests.support import build_table_cohort, get_weights

SETTINGS = {
    "data__features": ["weight", "rating"],
    "training__method": "exact",
    "training__penalty": 1,
    "evaluation__folds": 2,
}
CORRECTIONS = {
    "label": {"codes": {"label": {"0": "1", "1": "0"}}},
    "weight": {"scale": {"weight": 1 / 2.54}},
}


def generate_sites(site_names=("north", "south", "west")):
    rng, row_count = np.random.default_rng(0), 60 * len(site_names)
    label = np.arange(row_count) % 2
    weight, rating = rng.normal(105 - 10 * label, 12), rng.normal(20 + 9 * label, 6)
    site = np.repeat(site_names, 60)
    return pd.DataFrame({"weight": weight, "rating": rating, "label": label, "site": site})


def add_fault(frame, column, factor=2.54):
    faulty_values = 1 - frame.label if column == "label" else frame[column] * factor
    return frame.assign(**{column: frame[column].mask(frame.site == "west", faulty_values)})


@pytest.fixture(params=["one table", "separate tables"])
def arrange_sites(request):
    if request.param == "one table":
        return lambda frame: frame
    return lambda frame: {name: rows.drop(columns="site") for name, rows in frame.groupby("site")}


@pytest.mark.parametrize("site_names", [("a", "b", "west"), ("a", "b", "c", "d", "e", "west")])
@pytest.mark.parametrize(
    ("column", "factor", "message"),
    [("label", 1, "reversed"), ("weight", 2.54, "another unit"), ("weight", 1e-3, "another unit")],
)
def test_stop_names_only_the_faulty_site(run_study, site_names, column, factor, message):
    frame = add_fault(generate_sites(site_names), column, factor)
    with pytest.raises(FedasdError, match=rf"^At west, .*'{column}'.*{message}.*there\.$"):
        run_study("behavioral", frame, "sites", **SETTINGS)


@pytest.mark.parametrize("column", CORRECTIONS)
def test_mapping_corrects_the_site(run_study, arrange_sites, column):
    frame, centres = generate_sites(), {"west": CORRECTIONS[column]}
    faulty_data = arrange_sites(add_fault(frame, column))
    corrected = run_study("behavioral", faulty_data, "sites", data__centres=centres, **SETTINGS)
    expected = run_study("behavioral", frame, "sites", **SETTINGS)
    np.testing.assert_allclose(get_weights(corrected), get_weights(expected), atol=1e-5)
    np.testing.assert_allclose(
        corrected.model().predict_proba(faulty_data), expected.model().predict_proba(frame), 1e-4
    )


@pytest.mark.parametrize("column", CORRECTIONS)
def test_mapping_confirms_only_its_columns(run_study, arrange_sites, column):
    data = arrange_sites(add_fault(generate_sites(), column))
    settings = SETTINGS | {"data__centres": {"west": {"confirmed": ["rating"]}}}
    with pytest.raises(FedasdError, match="At west"):
        run_study("behavioral", data, "sites", **settings)
    settings["data__centres"] = {"west": {"confirmed": [column]}}
    assert run_study("behavioral", data, "sites", **settings).results.n[0] == 180


@pytest.mark.parametrize(
    "settings",
    [
        {"data__label": "weight", "data__outcome": "continuous"},
        {"data__covariates": ["weight"], "data__adjust": "regress"},
    ],
)
def test_unit_of_a_label_or_a_covariate_is_checked(run_study, settings):
    frame, settings = (
        add_fault(generate_sites(), "weight"),
        settings | {"data__features": ["rating"]},
    )
    with pytest.raises(FedasdError, match="values of 'weight'"):
        run_study("behavioral", frame, "sites", **settings)


def test_mapping_of_an_unknown_site_is_rejected(run_study):
    centres = {"wesst": {"confirmed": ["label"]}}
    with pytest.raises(FedasdError, match=r"data.centres.wesst: .*west"):
        run_study("behavioral", generate_sites(), "sites", data__centres=centres, **SETTINGS)


def test_repeated_visits_without_an_effect_cause_no_stop():
    rng, persons = np.random.default_rng(0), np.repeat(np.arange(90), 8)
    fields = {"groups": persons, "sites": persons // 30, "site_names": ("a", "b", "c")}
    for _ in range(30):
        features = rng.lognormal(size=(90, 20))[persons]
        require_consistent_sites(Study(), build_table_cohort(features, persons % 2, **fields))


def test_effect_at_only_one_site_is_not_a_reversal():
    rng, stop_count = np.random.default_rng(0), 0
    sites, labels = np.repeat(np.arange(4), 100), np.arange(400) % 2
    cohort = Cohort.from_outcome(labels, sites=sites, site_names=tuple("abcd"))
    for _ in range(40):
        features = rng.normal(1.5 * (labels * (sites == 0))[:, None], size=(400, 2))
        try:
            require_consistent_sites(Study(), cohort.with_block(Layout.table("xy"), features))
        except FedasdError:
            stop_count += 1
    assert stop_count <= 2
