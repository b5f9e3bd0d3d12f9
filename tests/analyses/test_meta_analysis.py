"""The meta-analysis beside `associate`, compared with statsmodels on each site's rows."""

import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
from scipy.stats import false_discovery_control, norm

from fedasd.analyses.associate import methods, page, summary
from fedasd.analyses.document import Figure, Text
from tests.meta_references import (
    FEATURES,
    META_COLUMNS,
    SETTINGS,
    combine_sites,
    fit_sites,
    generate_sites,
)


@pytest.fixture
def run_formula(run_study):
    """Return a function that runs `associate` with a formula."""

    def run_with_formula(data, formula="label + years + site", clients="sites", **settings):
        defaults = {"analysis.formula": formula, "data.site": "site", "evaluation.baselines": None}
        return run_study("behavioral", data, clients, **SETTINGS | defaults | settings)

    return run_with_formula


def get_text(run, render_elements=summary):
    elements = render_elements(run.record["points"])
    return " ".join(element.text for element in elements if isinstance(element, Text))


def list_sites(run):
    rows = run.record["points"][0]["tables"].get("associations_by_site", [])
    return "".join(row["site"] for row in rows if row["feature"] == "y0")


def assert_matches_statsmodels(run, frame, terms="label + years", term="label"):
    expected = [combine_sites(fit_sites(frame, name, terms, term)) for name in FEATURES]
    np.testing.assert_allclose(run.table("associations")[META_COLUMNS], expected, 1e-6)


def shrink_positive_class(frame, site, person_count=2):
    is_positive = (frame.site == site) & (frame.label == 1)
    return frame[~is_positive | frame.id.isin(frame.id[is_positive].unique()[:person_count])]


@pytest.mark.parametrize(
    ("formula", "terms", "term", "visit_count", "clients"),
    [
        (None, "label", "label", 1, "sites"),
        ("label + years + site", "label + years", "label", 1, 4),
        ("label * years + (1 | site)", "label * years", "label", 1, "sites"),
        ("label + years + site", "label + years", "label", 3, "sites"),
        ("label + years + (1 | person)", "label + years", "label", 3, "sites"),
        ("years", "years", "years", 1, "sites"),
        ("(1 | site)", "1", "Intercept", 1, "sites"),
    ],
)
def test_meta_analysis_matches_statsmodels(run_formula, formula, terms, term, visit_count, clients):
    frame = generate_sites(visit_count=visit_count)
    assert_matches_statsmodels(run_formula(frame, formula, clients), frame, terms, term)


def test_p_and_q_values_follow_from_the_z_test(run_formula):
    table = run_formula(generate_sites()).table("associations")
    p_values = 2 * norm.sf(np.abs(table.meta_estimate / table.meta_se))
    np.testing.assert_allclose(table.meta_p, p_values)
    np.testing.assert_allclose(table.meta_q, false_discovery_control(p_values))


def test_extreme_units_lose_no_precision(run_formula):
    frame = generate_sites().eval("y0 = y0 * 1e6").eval("y1 = y1 * 1e-5")
    assert_matches_statsmodels(run_formula(frame), frame)


def test_site_with_one_class_is_left_out_and_counted(run_formula):
    frame = generate_sites().query("site != 'b' or label == 0")
    run = run_formula(frame)
    assert_matches_statsmodels(run, frame.query("site != 'b'"))
    assert "5 of the 6 sites" in get_text(run, page)


def test_clustered_site_with_a_small_class_is_left_out(run_formula):
    frame = shrink_positive_class(generate_sites(visit_count=3), "b")
    assert_matches_statsmodels(run_formula(frame), frame.query("site != 'b'"))


def test_headline_gives_both_counts_and_explains_the_disagreement(run_formula):
    run = run_formula(generate_sites())
    for text in (get_text(run), get_text(run, page)):
        assert "the pooled model finds 1 of 2 features" in text
        assert "own estimates finds 0. What only the pooled model finds" in text


@pytest.mark.parametrize(
    ("frame", "clients", "reason"),
    [
        (generate_sites(1), 3, "needs 3 sites (data.site), and the data has 1"),
        (
            generate_sites(3).query("site != 'a'"),
            "sites",
            "needs 3 sites (data.site), and the data has 2",
        ),
        (generate_sites(3).query("site != 'b' or label == 0"), "sites", "under 3 sites have an"),
        (shrink_positive_class(generate_sites(4), "b"), "sites", "could be solved for each site"),
    ],
    ids=["one site", "two sites", "two estimates", "small cell"],
)
def test_report_says_why_there_is_no_meta_analysis(run_formula, frame, clients, reason):
    run = run_formula(frame, clients=clients)
    assert run.table("associations")[META_COLUMNS].isna().all(axis=None)
    assert reason in get_text(run) and reason in get_text(run, page)


def test_estimates_by_site_match_statsmodels(run_formula):
    frame = generate_sites()
    table = run_formula(frame).table("associations_by_site").query("feature == 'y0'")
    np.testing.assert_allclose(table[["estimate", "se"]], fit_sites(frame, "y0", "label + years"))


@pytest.mark.parametrize(("positive_count", "expected_sites"), [(2, "fgh"), (0, "gh")])
def test_unlisted_site_is_withheld_with_the_smallest(run_formula, positive_count, expected_sites):
    frame = shrink_positive_class(generate_sites(8).fillna(10), "b", positive_count)
    assert list_sites(run_formula(frame)) == expected_sites


def test_persons_at_several_sites_get_a_note(run_formula):
    frame = generate_sites(visit_count=2)
    frame.loc[0, "site"] = "b"
    notes = run_formula(frame).record["points"][0]["notes"]
    assert any("at several sites. The meta" in note for note in notes)


def test_run_stored_without_a_meta_analysis_still_renders(run_formula):
    (point,) = run_formula(generate_sites()).record["points"]
    del point["meta_omissions"], point["real_site_count"], point["tables"]["associations_by_site"]
    for row in point["tables"]["associations"]:
        for name in (*META_COLUMNS, "meta_p", "meta_q", "meta_sites"):
            del row[name]
    (forest,) = [element for element in page([point]) if isinstance(element, Figure)]
    forest.draw(axes := matplotlib.figure.Figure(layout="constrained").subplots())
    assert axes.get_legend_handles_labels()[1] == ["q < 0.05", "others"]
    assert "meta-analysis" not in methods(point)


def test_abide_thickness_matches_the_reference(run_formula, public_data_directory):
    settings = {"data.site": "SITE_ID", "data.id": None}
    settings["data.features"] = ["*_thickness", "!*_MeanThickness_*"]
    directory = public_data_directory / "abide-anatomy"
    table = run_formula(directory, "label + age + sex + site", **settings).table("associations")
    row = table.set_index("feature").loc["lh_entorhinal_thickness", ["meta_estimate", "meta_se"]]
    assert pd.to_numeric(row).round(6).tolist() == [-0.081621, 0.037783]
    assert (np.sum(table.q < 0.05), np.sum(table.meta_q < 0.05)) == (8, 0)
