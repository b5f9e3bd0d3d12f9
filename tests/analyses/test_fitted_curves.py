"""The fitted curves of `associate`, compared with the average predictions of statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from tests.meta_references import SETTINGS, generate_sites
from tests.mixed_references import fit_statsmodels, generate_visits

LEVEL_VALUES = {"negative": 0, "positive": 1}


@pytest.fixture
def frame():
    rows, rng = generate_sites().fillna(12), np.random.default_rng(1)
    return rows.assign(score=rng.normal(50, 9, len(rows)), town=rng.choice(list("pqr"), len(rows)))


@pytest.fixture
def run_formula(run_study):
    """Return a function that runs `associate` with a formula."""

    def run_with_formula(data, formula, **options):
        settings = {"analysis.formula": formula, "data.site": "site", "evaluation.baselines": None}
        return run_study("behavioral", data, "sites", **SETTINGS | settings | options)

    return run_with_formula


def select_curves(run):
    rows = run.record["points"][0]["tables"].get("fitted_curves", [])
    return [row for row in rows if row["feature"] == "y0"]


def compute_margin(fit, frame, row, is_relative):
    """Return the mean prediction with the row's two columns set for everyone, and its interval."""
    level = LEVEL_VALUES.get(row["level"], row["level"])
    values = {row["covariate"]: LEVEL_VALUES.get(row["value"], row["value"])}
    if row["moderator"]:
        values[row["moderator"]] = float(level) if row["moderator"] == "score" else level
    # The original rows keep every factor's levels in the design.
    design = smf.ols(
        fit.model.formula, pd.concat([frame, frame.assign(**values)], ignore_index=True)
    ).exog
    observed_means, means = design.reshape(2, len(frame), -1).mean(axis=1)
    test = fit.t_test(means - is_relative * observed_means)
    return [test.effect.item(), *test.conf_int()[0]]


@pytest.mark.parametrize(
    "formula",
    [
        "label * years + I(years^2) + score * town",
        "label + I(years^2) + score + site",
        "years * score",
        "label * town + years",
    ],
)
def test_curves_match_average_predictions(run_formula, frame, formula):
    rows = select_curves(run_formula(frame, formula))[::11]
    fit = smf.ols(f"y0 ~ {formula.replace('^', '**')}", frame).fit()
    expected = [compute_margin(fit, frame, row, "site" in formula) for row in rows]
    actual = [[row["estimate"], row["estimate_low"], row["estimate_high"]] for row in rows]
    assert rows
    np.testing.assert_allclose(actual, expected, 1e-6, 1e-8)


def test_each_line_has_five_persons_at_or_beyond_either_end(run_formula, frame):
    frame["years"] += 3 * frame.label
    rows = select_curves(run_formula(frame, "label * years"))
    for name, label in LEVEL_VALUES.items():
        observed = np.sort(frame.years[frame.label == label])
        values = [row["value"] for row in rows if row["level"] == name]
        assert observed[4] <= min(values) < observed[4] + 0.5
        assert observed[-5] - 0.5 < max(values) <= observed[-5]


def test_linear_model_of_single_visits_has_no_curve(run_formula, frame):
    assert not select_curves(run_formula(frame, "label + years"))


def test_trajectory_follows_the_covariate_that_varies_within_persons(run_formula):
    frame = generate_visits().eval("score = id % 17")
    rows = select_curves(run_formula(frame, "label + score + years + site"))
    assert {(row["covariate"], row["moderator"]) for row in rows} == {("years", "label")}


def test_person_sd_matches_the_random_effects(run_formula):
    frame = generate_visits()
    rows = select_curves(run_formula(frame, "years + (years | person)"))
    covariance = fit_statsmodels(frame, "y0 ~ years", "id", re_formula="years").cov_re.values
    design = np.array([[1, row["value"]] for row in rows])
    expected = np.sqrt(np.sum(design @ covariance * design, axis=1))
    np.testing.assert_allclose([row["person_sd"] for row in rows], expected, 1e-4)


def test_report_draws_the_curves_and_forests(run_formula, tmp_path):
    frame = generate_visits().assign(town=lambda rows: np.array(list("pq"))[rows.id % 2])
    options = {"report": True, "out": tmp_path / "run", "data.features": ["y0"]}
    frame = frame.fillna(10).eval("site = id % 3")
    run_formula(frame, "years + label * town + (1 | id)", **options)
    names = {path.stem for path in (tmp_path / "run/figures").glob("*.png")}
    assert {"forest", "curves-1", "trajectories-2"} <= names
