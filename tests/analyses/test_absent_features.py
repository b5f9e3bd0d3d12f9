"""Sites at which nobody has a feature are named beside the result."""

import numpy as np
import pandas as pd
import pytest

SETTINGS = {
    "data__features": ["iq", "srs", "scq"],
    "data__site": "site",
    "data__ranges": {"iq": [-9, 9], "srs": [-9, 9], "scq": [-9, 9]},
}
ASSOCIATE = {"analysis__kind": "associate", "evaluation__baselines": None}


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 3)), columns=["iq", "srs", "scq"])
    frame = frame.assign(site=np.repeat(list("pqrs"), 50), label=np.arange(200) % 2)
    frame.loc[frame.site.isin(["q", "s"]), ["srs", "scq"]] = np.nan
    return frame


@pytest.fixture
def list_warnings(run_study):
    def run_with_settings(data, clients=None, **settings):
        run = run_study("behavioral", data, clients, **SETTINGS | settings)
        return list(run.record["points"][0]["cautions"])

    return run_with_settings


@pytest.mark.parametrize(
    ("clients", "settings"),
    [("sites", {}), (3, {}), ("sites", ASSOCIATE), ("sites", ASSOCIATE | {"privacy__epsilon": 8})],
    ids=["predict", "dealt clients", "associate", "private"],
)
def test_sites_and_features_are_named(list_warnings, frame, clients, settings):
    warnings = list_warnings(frame, clients, **settings)
    assert any("'srs', 'scq' at 2 of 4 sites (q, s)." in warning for warning in warnings)


def test_site_with_one_value_is_not_named(list_warnings, frame):
    frame.loc[[50, 150], ["srs", "scq"]] = 0.5
    assert list_warnings(frame, **ASSOCIATE) == []


def test_site_with_too_few_persons_is_not_named(list_warnings, frame):
    assert "at 1 of 4 sites (q)." in list_warnings(frame[:154], **ASSOCIATE)[0]


def test_site_that_lacks_every_feature_is_named_unless_the_study_excludes_it(list_warnings, frame):
    settings = {"data__features": ["srs"], "data__ranges": None, "data__exclude": ["s"]}
    (warning,) = list_warnings(frame, **ASSOCIATE, **settings)
    assert warning.startswith("Every row of q was left out")
