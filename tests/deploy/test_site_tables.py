"""Table 1 and absent features at in-process centres, under the rules on a centre's own figures."""

import numpy as np
import pandas as pd
import pytest

from tests.deploy.centre_data import CENTRE_NAMES, split_table
from tests.deploy.direct import load_study, run_across_centres

FEATURES = {"data.features": ["iq", "srs"], "data.ranges": {"iq": [40, 160], "srs": [0, 100]}}
DESCRIBE = FEATURES | {"analysis.kind": "describe"}
ASSOCIATE = FEATURES | {"analysis.kind": "associate"}


@pytest.fixture
def frame():
    """Return rows of which those of centre b lack `srs`."""
    rng, rows = np.random.default_rng(0), np.arange(180)
    srs = np.where(rows % 3 == 1, np.nan, rng.normal(50, 10, 180))
    return pd.DataFrame({"iq": rng.normal(100, 12, 180), "srs": srs, "class": rows % 2})


@pytest.fixture
def run_at_centres(consortium, tmp_path):
    """Return a function that runs a study on a table's rows, and returns the point."""

    def run_with_settings(data, settings, publishing_centres=""):
        for name, path in split_table(data, tmp_path).items():
            is_publishing = name in publishing_centres
            consortium.accept_study(
                "behavioral", {name: path}, settings, publish_own_figures=is_publishing
            )
        return run_across_centres(consortium.directory, load_study(settings))[0]

    return run_with_settings


@pytest.mark.parametrize("privacy", [{}, {"privacy.epsilon": 7.9}], ids=["exact", "private"])
def test_centres_describe_persons_without_a_label(run_at_centres, frame, privacy):
    point = run_at_centres(frame.drop(columns="class"), DESCRIBE | privacy)
    (row,) = [row for row in point["tables"]["table1"] if row["variable"] == "iq"]
    assert row["mean"] == pytest.approx(frame.iq.mean(), abs=4 if privacy else 1e-9)
    assert point["unlabelled"] == point["people"]


@pytest.mark.parametrize(
    ("publishing_centres", "expected_sites"), [("abc", "abc"), ("a", "a"), ("ab", ""), ("", "")]
)
def test_table_by_site_lists_publishing_centres_unless_one_alone_is_silent(
    run_at_centres, frame, publishing_centres, expected_sites
):
    point = run_at_centres(frame, DESCRIBE, publishing_centres)
    rows = point["tables"].get("table1_by_site", [])
    means = {row["site"]: row["mean"] for row in rows if row["variable"] == "iq"}
    expected = {name: frame.iq[CENTRE_NAMES.index(name) :: 3].mean() for name in expected_sites}
    assert means == pytest.approx(expected)
    assert any("not given by site" in note for note in point["notes"]) == (not expected_sites)


@pytest.mark.parametrize(
    ("publishing_centres", "expected_text"),
    [
        ("abc", "'srs' at 1 of 3 sites (b)."),
        ("a", "'srs' at 1 of 3 sites. Centres go unnamed, since they have not set"),
        ("ab", "'srs' at 1 of 3 sites. Centres go unnamed, since one centre would stay silent"),
    ],
)
def test_centre_that_lacks_a_feature_is_named_only_if_it_may_be(
    run_at_centres, frame, publishing_centres, expected_text
):
    warnings = run_at_centres(frame, ASSOCIATE, publishing_centres)["cautions"]
    assert any(expected_text in warning for warning in warnings)


def test_private_study_says_that_it_cannot_name_absent_features(run_at_centres, frame):
    notes = run_at_centres(frame, ASSOCIATE | {"privacy.epsilon": 4})["notes"]
    assert any("cannot tell which centres lack a feature" in note for note in notes)
