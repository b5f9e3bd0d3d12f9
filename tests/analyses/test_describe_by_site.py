"""Table 1 by site, compared with pandas."""

import numpy as np
import pandas as pd
import pytest

SITE_SIZES = {"east": 40, "north": 60, "south": 80, "west": 100}
SETTINGS = {
    "analysis__kind": "describe",
    "data__features": ["iq", "item"],
    "data__site": "site",
    "data__ranges": {"iq": [40, 160], "item": [0, 1]},
    "evaluation__baselines": None,
}


@pytest.fixture
def frame():
    rng, sites = np.random.default_rng(0), np.repeat(list(SITE_SIZES), list(SITE_SIZES.values()))
    iq = rng.normal(100, 12, len(sites)) + 10 * (sites == "west")
    return pd.DataFrame(
        {
            "site": sites,
            "iq": np.where(rng.random(len(sites)) < 0.1, np.nan, iq),
            "item": rng.integers(0, 2, len(sites)),
            "sex": rng.choice(["f", "m"], len(sites)),
            "label": rng.integers(0, 2, len(sites)),
        }
    )


@pytest.fixture
def build_site_table(run_study):
    """Return a function that returns table1_by_site.csv, by variable, category and site."""

    def run_with_settings(data, **settings):
        table = run_study("behavioral", data, **SETTINGS | settings).table("table1_by_site")
        index_columns = ["variable", "category", "site"]
        return table.fillna({"category": ""}).set_index(index_columns).sort_index()

    return run_with_settings


def test_summaries_match_pandas(build_site_table, frame):
    table = build_site_table(frame)
    expected = frame.groupby("site").iq.describe()[["count", "mean", "std", "25%", "50%", "75%"]]
    actual = table.loc["iq", ""][["n", "mean", "sd", "q1", "median", "q3"]]
    np.testing.assert_allclose(actual, expected, 0, 1e-3)
    for key, is_member in [
        (("sex", "male"), frame.sex == "m"),
        (("label", "positive"), frame.label),
    ]:
        assert table.n[key].to_dict() == is_member.groupby(frame.site).sum().to_dict()


def test_small_site_is_omitted_with_the_next_smallest(build_site_table, frame):
    frame.loc[277:, "site"] = "clinic"
    assert build_site_table(frame).n["iq", ""].index.tolist() == ["north", "south", "west"]


@pytest.mark.parametrize(
    ("column", "common_value", "key"),
    [("iq", np.nan, ("iq", "")), ("item", 0, ("item", "")), ("sex", "m", ("sex", "male"))],
)
def test_small_cell_is_withheld_with_the_smallest_other_site(
    build_site_table, frame, column, common_value, key
):
    west_rows = frame.index[frame.site == "west"]
    frame.loc[west_rows[4:], column] = common_value
    is_shown = build_site_table(frame).loc[key][["mean", "share"]].notna().any(axis=1)
    assert is_shown[is_shown].index.tolist() == ["north", "south"]


def test_report_has_a_column_for_each_site(run_study, frame):
    run = run_study("behavioral", frame, report=True, **SETTINGS)
    page = (run.folder / "report.html").read_text().replace("\xa0", " ")
    assert all(f"{site} (N = {size})" in page for site, size in SITE_SIZES.items())


def test_private_table_by_site_approaches_the_exact_one(build_site_table, frame):
    exact = build_site_table(frame)
    private = build_site_table(frame, privacy__epsilon=100, analysis__by_site=True)
    np.testing.assert_allclose(private["mean"]["iq"], exact["mean"]["iq"], 0, 1.5)
    np.testing.assert_allclose(private.share["sex"], exact.share["sex"], 0, 0.03)


def test_private_study_spends_no_budget_on_sites_by_default(run_study, frame):
    run = run_study("behavioral", frame, privacy__epsilon=4, **SETTINGS)
    point = run.record["points"][0]
    assert "table1_by_site" not in point["tables"]
    assert any("analysis.by_site" in note for note in point["notes"])
