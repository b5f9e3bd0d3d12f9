"""`associate` with random terms, compared with statsmodels and with lme4's published fits."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedasd import FedasdError
from tests.mixed_references import (
    FEATURES,
    SETTINGS,
    compute_gls_errors,
    fit_statsmodels,
    generate_visits,
)
from tests.support import invoke_cli

SLOPE_FORMULA = "label + years + (years | person)"
VALUE_COLUMNS = {
    "coefficients": ["estimate", "se", "p"],
    "variance_components": ["variance"],
    "mixed_fits": ["reml_criterion"],
}


@pytest.fixture
def run_formula(run_study):
    """Return a function that runs `associate` with a formula."""

    def run_with_formula(formula, data, clients=None, **settings):
        defaults = SETTINGS | {"analysis.formula": formula, "evaluation.baselines": None}
        return run_study("behavioral", data, clients, **defaults | settings)

    return run_with_formula


def select_feature(run, table_name, feature="y0"):
    return run.table(table_name).query("feature == @feature")


def get_messages(run, kind):
    return " ".join(run.record["points"][0][kind])


def assert_matches_statsmodels(run, feature, fit, variances):
    """Compare the fit of `feature`. `variances` are in the order of variance_components.csv."""
    coefficients = select_feature(run, "coefficients", feature)
    terms = slice(-len(coefficients), None)  # fixed sites come first, and are not reported
    np.testing.assert_allclose(coefficients.estimate, fit.fe_params[terms], 1e-5, 1e-6)
    np.testing.assert_allclose(coefficients.se, compute_gls_errors(fit)[terms], 1e-5)
    actual_variances = select_feature(run, "variance_components", feature).variance
    np.testing.assert_allclose(actual_variances, [*variances, fit.scale], 1e-4)
    criterion = select_feature(run, "mixed_fits", feature).reml_criterion.item()
    assert criterion == pytest.approx(-2 * fit.llf, abs=1e-6)


def assert_runs_agree(run, expected_run):
    for name, columns in VALUE_COLUMNS.items():
        np.testing.assert_allclose(
            run.table(name)[columns], expected_run.table(name)[columns], 1e-9
        )


@pytest.mark.parametrize(
    ("seed", "terms", "fixed_sites", "groups", "re_formula"),
    [
        (0, "(1 | site)", "", "site", "1"),
        (1, "(years | site)", "", "site", "years"),
        (2, "(years | person)", "", "id", "years"),
        (3, "(0 + years | person)", "", "id", "0 + years"),
        (4, "site + (1 | person)", "C(site) +", "id", "1"),
    ],
)
def test_one_level_matches_statsmodels(run_formula, seed, terms, fixed_sites, groups, re_formula):
    frame = generate_visits(seed, site_count=10)
    run = run_formula(f"label * years + {terms}", frame)
    formula = f"y0 ~ {fixed_sites} label * years"
    fit = fit_statsmodels(frame, formula, groups, re_formula=re_formula)
    assert_matches_statsmodels(run, "y0", fit, np.diag(fit.cov_re))


def test_nested_levels_match_statsmodels(run_formula):
    frame = generate_visits()
    run = run_formula(
        "years + (1 | site) + (1 | family) + (1 | person)", frame, data__group="household"
    )
    components = {"a": "0 + C(id)", "b": "0 + C(household)"}
    fit = fit_statsmodels(frame, "y0 ~ years", "site", re_formula="1", vc_formula=components)
    assert_matches_statsmodels(run, "y0", fit, [*fit.vcomp, *np.diag(fit.cov_re)])


def test_slopes_within_sites_match_lmertest(run_formula):
    """The expected values are from lme4 2.0.6 and lmerTest 3.2.1, on the same generated rows."""
    run = run_formula("label * years + (1 | site) + (years | person)", generate_visits())
    coefficients = select_feature(run, "coefficients", "y1")
    np.testing.assert_allclose(
        coefficients.se, [0.42608289, 0.54079987, 0.26057233, 0.3469052], 1e-6
    )
    p_values = 2 * stats.t.sf(coefficients.t.abs(), [10.16577, 45.88661, 43.31408, 45.64902])
    np.testing.assert_allclose(coefficients.p, p_values, 1e-5)


def test_correlation_matches_statsmodels(run_formula):
    frame = generate_visits()
    covariance = fit_statsmodels(
        frame, "y0 ~ label + years", "id", re_formula="years"
    ).cov_re.values
    components = select_feature(run_formula(SLOPE_FORMULA, frame), "variance_components")
    expected = [np.nan, covariance[0, 1] / np.sqrt(covariance.diagonal().prod()), np.nan]
    np.testing.assert_allclose(components.correlation_Intercept, expected, atol=1e-5)


def test_cohens_d_includes_the_variance_between_persons(run_formula):
    run = run_formula("label + (1 | site) + (1 | person)", generate_visits())
    variance = select_feature(run, "variance_components").query("group != 'site'").variance.sum()
    row = select_feature(run, "associations").iloc[0]
    assert row.cohens_d == pytest.approx(row.estimate / variance**0.5)


@pytest.mark.parametrize(("clients", "masking"), [(7, False), (3, True)])
def test_fit_does_not_depend_on_the_clients(run_formula, clients, masking):
    frame = generate_visits().drop(columns="site")
    run = run_formula(SLOPE_FORMULA, frame, clients, privacy__masking=masking)
    assert_runs_agree(run, run_formula(SLOPE_FORMULA, frame, 1))


def test_dealt_clients_do_not_replace_the_real_sites(run_formula):
    formula, frame = "label + (1 | site)", generate_visits()
    assert_runs_agree(run_formula(formula, frame, 3), run_formula(formula, frame, "sites"))


@pytest.mark.parametrize(("offset", "unit"), [(1e7, 1), (0, 1e-8), (0, 1e7)])
def test_fit_does_not_depend_on_offsets_and_units(run_formula, offset, unit):
    frame = generate_visits()
    converted = frame.assign(y0=offset + unit * frame.y0, years=2000 + frame.years)
    expected, actual = (
        select_feature(run_formula(SLOPE_FORMULA, rows), "coefficients")[1:]
        for rows in (frame, converted)
    )
    np.testing.assert_allclose(
        actual[["estimate", "se"]] / unit, expected[["estimate", "se"]], 1e-6
    )
    np.testing.assert_allclose(actual.p, expected.p, 1e-6)


@pytest.fixture
def singular_run(run_formula):
    """Return a run on four sites of equal size, whose means of y0 are equal."""
    frame = generate_visits()[:120].assign(
        id=range(120), site=np.arange(120) % 4, y0=np.sin(range(120))
    )
    frame["y0"] += 0.1 - frame.groupby("site").y0.transform("mean")
    return run_formula("1 + (1 | site)", frame.assign(y1=frame.y0 + frame.site), report=True)


def test_singular_fit_is_reported(singular_run):
    assert singular_run.table("mixed_fits").status.tolist() == ["singular", "converged"]
    assert select_feature(singular_run, "variance_components").variance.iloc[0] == 0
    assert "Singular fit for 1 of 2 features (y0)" in get_messages(singular_run, "notes")
    report = (singular_run.folder / "report.html").read_text()
    assert "Random effects" in report and "singular for 1 of 2 features" in report


def test_singular_fit_keeps_the_degrees_of_freedom_of_the_sites(singular_run):
    row = select_feature(singular_run, "coefficients").iloc[0]
    assert row.p == pytest.approx(2 * stats.t.sf(abs(row.t), 3))


def test_feature_that_is_constant_within_persons_has_no_estimate(run_formula):
    frame = generate_visits()
    run = run_formula("label + (1 | person)", frame.assign(y0=np.sin(frame.id)))
    assert run.table("associations").estimate.isna().tolist() == [True, False]
    assert "(y0), since the mixed model did not converge" in get_messages(run, "cautions")


def test_feature_of_one_site_has_no_estimate(run_formula):
    frame = generate_visits(person_count=120)
    run = run_formula("label + (1 | site)", frame.assign(y0=frame.y0.where(frame.site == 0)))
    assert run.table("mixed_fits").status.tolist() == ["not identified", "converged"]
    assert run.table("associations").estimate.isna().tolist() == [True, False]


@pytest.mark.parametrize("withheld_features", [["y0"], FEATURES])
def test_feature_of_few_persons_has_no_variance_components(run_formula, withheld_features):
    frame = generate_visits()
    frame.loc[frame.id >= 4, withheld_features] = np.nan
    tables = run_formula("1 + (1 | person)", frame, report=True).record["points"][0]["tables"]
    rows = tables.get("variance_components", []) + tables.get("mixed_fits", [])
    fitted_features = {row["feature"] for row in rows}
    assert fitted_features == set(FEATURES) - set(withheld_features)


@pytest.mark.parametrize(
    ("formula", "change_rows", "message"),
    [
        ("(1 | person)", lambda rows: rows.drop_duplicates("id"), "does not determine"),
        ("(label | person)", lambda rows: rows, "does not determine"),
        ("(1 | site)", lambda rows: rows.drop(columns="site"), "needs several sites"),
        ("(1 | site) + (1 | person)", lambda rows: rows.assign(site=rows.index % 3), "crossed"),
        ("(rare | site)", lambda rows: rows.assign(rare=(rows.id < 3) * 1), "under 5 people"),
    ],
)
def test_model_that_cannot_be_fitted_is_an_error(run_formula, formula, change_rows, message):
    with pytest.raises(FedasdError, match=message):
        run_formula(f"label + {formula}", change_rows(generate_visits()), 3)


@pytest.mark.parametrize("clients", [1, 3, 6])
def test_sleepstudy_matches_lme4(run_formula, public_data_directory, clients):
    path = public_data_directory / "published/mixed/sleepstudy.csv"
    settings = {"data.id": "Subject", "data.features": ["Reaction"]}
    run = run_formula("Days + (Days | Subject)", path, clients, **settings)
    coefficients = run.table("coefficients")[["estimate", "se"]].round(3)
    assert coefficients.values.tolist() == [[251.405, 6.825], [10.467, 1.546]]
    # lme4 prints 612.10, at its default tolerance.
    assert run.table("variance_components").variance.round(2).tolist() == [612.09, 35.07, 654.94]
    assert run.table("mixed_fits").reml_criterion.round(1).item() == 1743.6


@pytest.mark.parametrize("clients", [1, 3, 6])
def test_dyestuff_matches_lme4_on_the_command_line(public_data_directory, tmp_path, clients):
    path = public_data_directory / "published/mixed/Dyestuff.csv"
    settings = ("analysis.kind=associate", "analysis.formula=(1 | Batch)", "data.id=Batch")
    options = [item for text in (*settings, "data.features=Yield") for item in ("--set", text)]
    options += ["--clients", clients, "--out", tmp_path / "run", "--no-report"]
    invoke_cli("run", "behavioral", "--data", path, *options)
    components = pd.read_csv(tmp_path / "run/variance_components.csv")
    assert components.variance.round().tolist() == [1764, 2451]
    assert pd.read_csv(tmp_path / "run/mixed_fits.csv").reml_criterion.round(1).item() == 319.7


def test_autism_trajectories_match_statsmodels(run_formula, public_data_directory):
    path = public_data_directory / "published/mixed/autism.csv"
    settings = {"data.id": "childid", "data.features": ["vsae"]}
    run = run_formula("age2 + I(age2^2) + (0 + age2 + I(age2^2) | childid)", path, 3, **settings)
    terms = "age2 + I(age2**2)"
    fit = fit_statsmodels(
        pd.read_csv(path), f"vsae ~ {terms}", "childid", re_formula=f"0 + {terms}"
    )
    assert_matches_statsmodels(run, "vsae", fit, np.diag(fit.cov_re))


def test_abide_thickness_matches_the_pooled_fit(run_formula, public_data_directory):
    feature, formula = "lh_entorhinal_thickness", "label + age + sex + (1 | site)"
    settings = {"data.features": [feature], "data.site": "SITE_ID", "data.id": None}
    run = run_formula(formula, public_data_directory / "abide-anatomy", **settings)
    row, components = run.table("associations").iloc[0], run.table("variance_components")
    actual = [row.n, row.estimate, row.se, *components.variance]
    assert actual == pytest.approx([1035, -0.108024, 0.027092, 0.094649, 0.186173], abs=1e-6)
