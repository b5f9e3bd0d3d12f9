"""`associate` with analysis.formula, compared with statsmodels on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.stats.multitest import multipletests

from fedasd import FedasdError

FEATURES = ["y0", "y1", "y2"]
SPLINE = "bs(years, knots = c(14, 22), Boundary.knots = c(6, 30))"
REFERENCE_SPLINE = "bs(years, knots=[14, 22], lower_bound=6, upper_bound=30)"


def generate_rows(row_count=300):
    """Return rows in which the label's effect depends on `years`, with missing values."""
    rng = np.random.default_rng(0)
    site, years = rng.integers(0, 4, row_count), rng.uniform(6, 30, row_count)
    frame = pd.DataFrame({"id": range(row_count), "site": site, "years": years})
    frame["sex"], frame["town"] = rng.choice(["f", "m"], row_count), rng.choice([*"abc"], row_count)
    frame["label"] = (rng.random(row_count) < 0.3 + 0.1 * site) * 1
    for index, name in enumerate(FEATURES):
        values = 50 + site + 0.03 * index * frame.label * years + rng.normal(size=row_count)
        frame[name] = values.where(rng.random(row_count) > 0.05 * index)
    return frame


@pytest.fixture
def run_formula(run_study):
    """Return a function that runs `associate` with a formula."""

    def run_with_formula(formula, data, clients=None, **settings):
        settings = {"data__features": FEATURES, "evaluation__baselines": None} | settings
        analysis = {"analysis__kind": "associate", "analysis__formula": formula}
        return run_study("behavioral", data, clients, **analysis, **settings)

    return run_with_formula


def fit_statsmodels(frame, formula, feature, is_clustered=False):
    rows = frame.dropna(subset=feature)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": rows.id}} if is_clustered else {}
    return smf.ols(f"{feature} ~ {formula}", rows).fit(use_t=True, **options)


def assert_matches_statsmodels(run, frame, formula, names, is_clustered=False):
    """Compare coefficients.csv with the terms that `names` maps to those of statsmodels."""
    for feature, rows in run.table("coefficients").groupby("feature"):
        fit = fit_statsmodels(frame, formula, feature, is_clustered)
        expected = pd.concat([fit.params, fit.bse, fit.pvalues, fit.conf_int()], axis=1)
        assert rows.term.tolist() == list(names)
        actual = rows[["estimate", "se", "p", "estimate_low", "estimate_high"]]
        np.testing.assert_allclose(actual, expected.loc[list(names.values())], 1e-6, 1e-10)


def list_missing_terms(run, feature="y0"):
    return run.table("coefficients").query("feature == @feature and se != se").term.tolist()


def map_names(*names, **renamed):
    return {name: name for name in names} | renamed


@pytest.mark.parametrize(
    ("formula", "reference", "names"),
    [
        (
            "label * years + I(years^2) + site",
            "label * years + I(years**2) + C(site)",
            map_names("label", "years")
            | {"I(years^2)": "I(years ** 2)"}
            | map_names("label:years"),
        ),
        (
            "log(years) + sex",
            "np.log(years) + sex",
            {"Intercept": "Intercept", "log(years)": "np.log(years)", "sex": "sex[T.m]"},
        ),
        ("0 + town", "0 + town", {f"town={level}": f"town[{level}]" for level in "abc"}),
        ("years - 1", "years - 1", map_names("years")),
    ],
)
@pytest.mark.parametrize("is_clustered", [False, True])
def test_coefficients_match_statsmodels(run_formula, formula, reference, names, is_clustered):
    frame = generate_rows()
    if is_clustered:
        frame["id"] = frame.groupby(["site", "sex"]).cumcount() // 2 * 8 + frame.site * 2
        frame["id"] += frame.sex == "m"
    assert_matches_statsmodels(run_formula(formula, frame), frame, reference, names, is_clustered)


@pytest.mark.parametrize("formula", ["years", "years + site"])
def test_masked_clients_fit_a_formula_without_a_label_or_sites(run_formula, formula):
    frame = generate_rows().drop(columns=["site", "label"])
    run = run_formula(formula, frame, 5, privacy__masking=True)
    names = map_names(*["Intercept"] * ("site" not in formula), "years")
    assert_matches_statsmodels(run, frame, "years", names)


def test_formula_without_the_label_keeps_unlabelled_rows(run_formula):
    frame = generate_rows()
    table = run_formula("years", frame.assign(label=frame.label.mask(frame.id < 50)))
    assert table.table("associations").loc[0, ["term", "n"]].tolist() == ["years", len(frame)]


def test_default_model_equals_its_formula(run_formula):
    frame = generate_rows()
    default_run = run_formula(None, frame, data__covariates=["years", "town"])
    formula_run = run_formula("years + town + label + site", frame)
    for name in ("associations", "coefficients", "joint_tests"):
        pd.testing.assert_frame_equal(default_run.table(name), formula_run.table(name))


def test_q_values_are_computed_within_each_term(run_formula):
    for _, rows in (
        run_formula("label * years", generate_rows()).table("coefficients").groupby("term")
    ):
        np.testing.assert_allclose(rows.q, multipletests(rows.p, method="fdr_bh")[1])


def test_joint_tests_match_statsmodels(run_formula):
    frame = generate_rows()
    table = run_formula(f"{SPLINE} + town + site", frame).table("joint_tests")
    for feature, rows in table.groupby("feature"):
        fit = fit_statsmodels(frame, f"{REFERENCE_SPLINE} + town + C(site)", feature)
        expected = sm.stats.anova_lm(fit, typ=2).loc[[REFERENCE_SPLINE, "town"]]
        np.testing.assert_allclose(rows[["df", "f", "p"]], expected[["df", "F", "PR(>F)"]], 1e-6)


@pytest.mark.parametrize("site_term", ["", " + site"])
def test_cube_of_a_calendar_year_loses_no_precision(run_formula, site_term):
    frame = generate_rows()
    formula = f"label + year + I(year^2) + I(year^3){site_term}"
    table = run_formula(formula, frame.assign(year=frame.years + 2000)).table("coefficients")
    reference = f"label + years + I(years**2) + I(years**3){site_term.replace('site', 'C(site)')}"
    expected = fit_statsmodels(frame, reference, "y0").tvalues[["label", "I(years ** 3)"]]
    actual = table.query("feature == 'y0'").set_index("term").t[["label", "I(year^3)"]]
    np.testing.assert_allclose(actual, expected, 1e-5)


def test_feature_in_a_large_unit_is_exact_or_rejected(run_formula):
    frame = generate_rows()
    expected = run_formula("label + years", frame).table("coefficients").t
    actual = run_formula("label + years", frame.assign(y1=frame.y1 * 1e-7)).table("coefficients").t
    np.testing.assert_allclose(actual, expected, 1e-5)
    with pytest.raises(FedasdError, match=r"column 'y1': the values differ by under 1e-08"):
        run_formula("label + years", frame.assign(y1=frame.y1 * -1e-12))


def test_aliased_terms_have_no_estimates_and_leave_the_others_unchanged(run_formula):
    frame = generate_rows().eval("months = 12 * years + 3").eval("scanner = 0.1 * site")
    run = run_formula("years + months + scanner + label + site", frame)
    assert list_missing_terms(run) == ["years", "months", "scanner"]
    expected = fit_statsmodels(frame, "years + label + C(site)", "y0").pvalues.label
    assert run.table("associations").p[0] == pytest.approx(expected)


def test_term_can_be_aliased_for_one_feature(run_formula):
    frame = generate_rows()
    run = run_formula("sex + years", frame.assign(y1=frame.y1.where(frame.sex == "m")))
    assert (list_missing_terms(run), list_missing_terms(run, "y1")) == ([], ["Intercept", "sex"])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("label * rare", "'label:rare' has a cell"),
        ("label * coded", "'label:coded' has a cell"),
        ("ns(years, knots = 29.9, Boundary.knots = c(29, 30))", r"'ns\(years\)' has a cell"),
        ("label + I(outlier^5)", r"'I\(outlier\^5\)' is nearly determined by one person"),
    ],
)
def test_term_that_isolates_persons_is_rejected(run_formula, formula, message):
    frame = generate_rows()
    is_rare = np.where(frame.label, frame.label.cumsum() < 4, frame.id % 2)  # 3 positives
    frame["rare"], frame["coded"] = np.where(is_rare, "u", "v"), 2 - is_rare
    frame["outlier"] = frame.years.mask(frame.id == 0, 90)
    with pytest.raises(FedasdError, match=message):
        run_formula(
            formula, frame, data__ranges={"outlier": [0, 99]} if "outlier" in formula else None
        )


def test_feature_with_a_small_interaction_cell_is_withheld(run_formula):
    frame = generate_rows()
    is_in_cell = (frame.label == 1) & (frame.sex == "f")
    frame["y1"] = frame.y1.mask(is_in_cell & (is_in_cell.cumsum() > 3))
    table = run_formula("label * sex", frame).table("coefficients")
    assert table.groupby("feature").estimate.count().tolist() == [4, 0, 4]


def test_rare_covariate_is_withheld_with_the_intercept(run_formula):
    run = run_formula("label + years + rare", generate_rows().eval("rare = (id < 3) * 1"))
    assert list_missing_terms(run) == ["Intercept", "rare"]


def test_covariates_that_differ_in_one_person_are_withheld(run_formula):
    frame = generate_rows().eval("first = id % 2").eval("second = first + (id == 0)")
    run = run_formula("label + first + second", frame)
    assert list_missing_terms(run) == ["Intercept", "first", "second"]


def test_combat_keeps_the_effect_of_an_interaction(run_formula):
    frame = generate_rows()
    runs = (
        run_formula("label * years + site", frame, data__adjust=name) for name in (None, "combat")
    )
    plain, adjusted = (run.table("coefficients").query("term == 'label:years'") for run in runs)
    np.testing.assert_allclose(adjusted.estimate, plain.estimate, atol=plain.se.min() / 2)


def test_column_name_with_punctuation_is_read_in_backticks(run_formula):
    frame = generate_rows()
    run = run_formula("`Age (y), at scan?`", frame.rename(columns={"years": "Age (y), at scan?"}))
    names = {"Intercept": "Intercept", "Age (y), at scan?": "years"}
    assert_matches_statsmodels(run, frame, "years", names)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("yaers", "no column 'yaers'.*analysis.formula"),
        ("`yea*`", r"no column 'yea\*'"),
        ("log(years - 7)", r"'log\(years - 7\)' of analysis.formula is undefined"),
        ("I(town^2)", "'town' is categorical"),
        ("y0", "already the label or a feature. Remove it from analysis.formula"),
    ],
)
def test_term_that_the_data_cannot_supply_is_rejected(run_formula, formula, message):
    with pytest.raises(FedasdError, match=message):
        run_formula(formula, generate_rows())


def test_report_states_the_model_and_where_the_label_coefficient_holds(run_formula):
    run = run_formula("label * years + town + site", generate_rows(), report=True)
    text = (run.folder / "report.html").read_text()
    assert "regressed on label * years + town + site" in text
    assert "coefficient of label where years = 0" in text


def test_abide_thickness_has_the_reference_counts(run_formula, public_data_directory):
    """The counts are those of statsmodels, with FreeSurfer's zeros read as missing."""
    settings = {"data__site": "SITE_ID", "data__features": ["*_thickness", "!*Mean*"]}
    for term, expected_count in [("label:age", 12), ("I(age^2)", 61)]:
        formula = f"label + age + sex + site + {term}"
        table = run_formula(formula, public_data_directory / "abide-anatomy", **settings)
        assert (
            len(table.table("coefficients").query("term == @term and q < 0.05")) == expected_count
        )
