"""The analysis `normative`, against statsmodels on the pooled rows and the generator's truth."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from typer.testing import CliRunner

import fedasd
from fedasd.cli import studies
from fedasd.errors import FedasdError

SETTINGS = {"analysis.kind": "normative", "data.features": ["x*"], "data.age_unit": "years"}
SITE_SHIFTS, SITE_SCALES = np.array([0, 3, -2]), np.array([1, 1.5, 0.7])


def generate_table(row_count=1500, seed=0):
    """Return a normal x0 whose mean and SD depend on age, sex and site, and a skewed x1.

    The cases' x0 is lower by one SD. `truth` is its z-score.
    """
    rng, sites = np.random.default_rng(seed), np.arange(row_count) % 3
    ages, is_male = rng.uniform(6, 40, row_count).round(1), rng.random(row_count) < 0.6
    labels = (rng.random(row_count) < 0.3) * 1
    truth = rng.standard_normal(row_count) - labels
    sds = SITE_SCALES[sites] * np.exp(0.02 * ages + 0.2 * is_male)
    columns = {
        "id": np.arange(row_count) + 1,
        "site": np.array(["east", "north", "south"])[sites],
        "age": ages,
        "sex": np.where(is_male, "m", "f"),
        "label": labels,
        "x0": 5 * np.log(ages) + is_male + SITE_SHIFTS[sites] + sds * truth,
        "x1": np.where(rng.random(row_count) < 0.1, np.nan, rng.gamma(2, 1, row_count)),
        "side": np.where(np.arange(row_count) % 4, "train", "test"),
        "truth": truth,
    }
    return pd.DataFrame(columns)


TABLE = generate_table()


@pytest.fixture(scope="module")
def run_norms(tmp_path_factory):
    def run_table(table, settings=None, **options):
        directory = tmp_path_factory.mktemp("norms")
        (study := directory / "study.toml").touch()
        options = {"out": directory / "run", "report": False, "workers": 1} | options
        return fedasd.run(study, table, settings=SETTINGS | (settings or {}), **options)

    return run_table


@pytest.fixture(scope="module")
def default_run(run_norms):
    return run_norms(TABLE)


@pytest.fixture(scope="module")
def split_run(run_norms):
    return run_norms(TABLE, {"data.split": "side"})


def predict_quietly(model, table):
    return pd.DataFrame(model.compute_predictions(table).iter_rows())


def fit_reference(controls, terms, feature):
    """Return the least-squares mean, and the gamma regression of its absolute residuals."""
    controls = controls.dropna(subset=feature)
    mean = smf.ols(f"Q('{feature}') ~ {terms}", controls).fit()
    family = sm.families.Gamma(sm.families.links.Log())
    return mean, smf.glm(
        f"size ~ {terms}", controls.assign(size=mean.resid.abs()), family=family
    ).fit()


@pytest.mark.parametrize("feature", ["x0", "x1"])
def test_curves_match_statsmodels(default_run, feature):
    low, *inner, high = default_run.record["points"][0]["knots"]
    terms = f"site + sex + cr(age, None, {inner}, {low}, {high}, constraints='center')"
    controls = TABLE[TABLE.label == 0].dropna(subset=feature)
    mean, size = fit_reference(controls, terms, feature)
    curves = default_run.table("centiles").query(f"feature == '{feature}'")
    site_fractions = controls.site.value_counts(normalize=True).items()
    expected = sum(weight * mean.predict(curves.assign(site=s)) for s, weight in site_fractions)
    assert_allclose(curves["mean"], expected, atol=1e-8)
    ratios = curves.sd / size.predict(curves.assign(site="east"))
    assert_allclose(ratios, ratios.mean(), rtol=5e-3)


def test_knots_are_pooled_quantiles(default_run):
    expected = TABLE.age[TABLE.label == 0].quantile([0.05, 0.35, 0.65, 0.95])
    assert_allclose(default_run.record["points"][0]["knots"], expected, atol=1)


def test_z_scores_of_new_persons_match_the_truth(default_run):
    table = generate_table(600, seed=1).query("6.5 < age < 39.5")
    errors = default_run.model().predict(table).z_x0 - table.truth.to_numpy()
    assert np.sqrt(np.mean(errors**2)) < 0.15


def test_held_out_controls_are_calibrated(default_run):
    row = default_run.table("calibration").set_index("feature").loc["x0"]
    assert (row.n, row["shape"]) == ((TABLE.label == 0).sum(), "normal")
    assert_allclose([row.z_mean, row.z_sd], [0, 1], atol=0.03)


def test_skewed_feature_gets_empirical_centiles_and_a_warning(default_run):
    centiles = default_run.table("centiles").query("feature == 'x1'").filter(like="centile_")
    expected = stats.gamma(2).ppf([0.025, 0.05, 0.25, 0.5, 0.75, 0.95, 0.975])
    assert_allclose(centiles.mean(), expected, rtol=0.1, atol=0.1)  # a normal 2.5th would be -0.8
    assert "not standard normal in 1 of 2" in " ".join(default_run.record["points"][0]["cautions"])


def test_split_tables_match_the_saved_models_z_scores(split_run):
    tested = TABLE.assign(z=predict_quietly(split_run.model(), TABLE).z_x0).query("side == 'test'")
    controls, cases = (tested.z[tested.label == label].dropna() for label in (0, 1))
    row = split_run.table("calibration").iloc[0]
    expected = controls.mean(), controls.std(), stats.skew(controls), stats.kurtosis(controls)
    assert_allclose([row.z_mean, row.z_sd, row.skewness, row.excess_kurtosis], expected, 1e-6)
    row, limit = split_run.table("deviations").iloc[0], stats.norm.ppf(0.025)
    counts = [[sum(z < limit), sum(z >= limit)] for z in (cases, controls)]
    assert row.p == pytest.approx(2 * stats.fisher_exact(counts, "greater").pvalue)
    assert row.case_share == pytest.approx(np.mean(cases < limit))


def test_overall_comparison_matches_welchs_test(split_run):
    z_scores = predict_quietly(split_run.model(), TABLE).filter(like="z_").astype(float)
    burdens = (z_scores.abs() > stats.norm.ppf(0.975)).sum(axis=1) / z_scores.count(axis=1)
    groups = (burdens[(TABLE.side == "test") & (TABLE.label == label)].dropna() for label in (1, 0))
    expected = stats.ttest_ind(*groups, equal_var=False)
    row = split_run.table("deviations_overall").iloc[0]
    actual = row.p, row.difference_low, row.difference_high
    assert_allclose(actual, [expected.pvalue, *expected.confidence_interval()], 1e-6)


def test_model_ignores_the_test_rows_and_the_cases(run_norms, split_run):
    is_unused = (TABLE.side == "test") | (TABLE.label == 1)
    changed = TABLE.assign(x0=TABLE.x0 + is_unused, age=TABLE.age + is_unused)
    models = run_norms(changed, {"data.split": "side"}).model(), split_run.model()
    pd.testing.assert_frame_equal(*(predict_quietly(model, TABLE) for model in models))


def test_repeated_rows_count_once(run_norms, split_run):
    repeated = TABLE.loc[TABLE.index.repeat(np.where(TABLE.truth > 0, 3, 1))]
    run = run_norms(repeated, {"data.split": "side"})
    for name in ("centiles", "calibration", "deviations", "deviations_overall"):
        actual, expected = (item.table(name).drop(columns="caution") for item in (run, split_run))
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-6)


def test_controls_are_scored_out_of_sample(run_norms):
    """In sample, the RMSE would be below the noise's SD."""
    table = TABLE[:120].drop(columns=["label", "x1"]).assign(site=np.arange(120) % 12)
    table["x0"] = table.truth
    in_sample_rmse = np.sqrt(np.mean(smf.ols("x0 ~ age + C(site)", table).fit().resid ** 2))
    run = run_norms(table, {"analysis.formula": "age + site"})
    assert run.table("calibration").rmse[0] > 1.08 * in_sample_rmse


@pytest.mark.parametrize("has_sites", [True, False])
def test_result_is_independent_of_the_clients(run_norms, has_sites):
    table, settings = TABLE[:300], {"evaluation.folds": 2}
    table = table if has_sites else table.drop(columns="site")
    first, second = (run_norms(table, settings, clients=clients) for clients in ("sites", 4))
    for name in ("centiles", "calibration"):
        assert_allclose(*(run.table(name).select_dtypes(float) for run in (first, second)), 1e-7)


def test_z_score_is_independent_of_the_other_rows(default_run):
    together, alone = (default_run.model().predict(table) for table in (TABLE, TABLE[7:8]))
    assert_allclose(alone.z_x0, together.z_x0[7], rtol=1e-12)


def test_age_outside_the_fitted_range_has_no_z_score(default_run):
    with pytest.warns(UserWarning, match="outside the fitted range, 6 to under 41"):
        table = default_run.model().predict(TABLE[:3].assign(age=[5, 20, 45]))
    assert table.z_x0.isna().tolist() == [True, False, True]
    assert table.reason[0] == "age outside the fitted range"


def test_values_in_another_unit_give_a_warning(default_run):
    with pytest.warns(UserWarning, match="Most z-scores of x0 exceed"):
        default_run.model().predict(TABLE[:20].assign(x0=TABLE.x0 * 10))


def test_new_site_is_calibrated_on_its_own_controls(default_run, tmp_path):
    table = generate_table(1200, seed=2).query("site == 'east'").assign(site="west")
    table["x0"] += 4
    with pytest.raises(FedasdError, match=r"site 'west'.*fedasd harmonize"):
        default_run.model().predict(table)
    with pytest.raises(FedasdError, match=r"has 0 usable people.*controls"):
        default_run.model().harmonize(table[table.label == 1], tmp_path / "west.safetensors")
    default_run.model().harmonize(table, tmp_path / "west.safetensors")
    z_scores = predict_quietly(fedasd.load_model(tmp_path / "west.safetensors"), table).z_x0
    assert_allclose(z_scores.groupby(table.label.to_numpy()).mean(), [0, -1], atol=0.2)


def test_site_with_under_five_controls_has_no_z_scores(run_norms):
    table = TABLE[:300].copy()
    table.loc[table.index[table.label == 0][:4], "site"] = "tiny"
    model = run_norms(table, {"evaluation.folds": 2}).model()
    reasons = predict_quietly(model, table[table.site == "tiny"]).reason
    assert set(reasons) == {"too few controls at the site"}
    assert np.isnan(model.saved_model.site_effects["TINY"]).all()


def test_sex_with_under_five_controls_has_no_curve(run_norms):
    table = TABLE[:300].copy()
    table["sex"] = np.where(table.index.isin(table.index[table.label == 0][:4]), "f", "m")
    run = run_norms(table)
    assert set(run.table("centiles").sex) == {"m"}
    assert predict_quietly(run.model(), table[table.sex == "f"]).z_x0.isna().all()


def test_curves_exclude_the_outermost_ages(default_run):
    ages, control_ages = default_run.table("centiles").age, np.sort(TABLE.age[TABLE.label == 0])
    assert control_ages[4] - 0.1 <= ages.min() and ages.max() <= control_ages[-5]


def test_tail_of_under_five_persons_is_withheld(split_run):
    table = split_run.table("deviations")
    counts = np.concatenate(
        [table.control_share * table.control_n, table.case_share * table.case_n]
    )
    assert np.isnan(counts).any() and not ((counts > 0) & (counts < 4.99)).any()
    assert table.p.isna().equals(table.control_share.isna() | table.case_share.isna())


def test_predict_command_replaces_only_its_own_output(default_run, tmp_path):
    TABLE[:5].to_csv(data_path := tmp_path / "new.csv", index=False)
    arguments = ["predict", str(default_run.folder), str(data_path), "--out"]
    for _ in range(2):
        assert CliRunner().invoke(studies.app, [*arguments, str(tmp_path / "z.csv")]).exit_code == 0
    assert list(pd.read_csv(tmp_path / "z.csv")) == ["id", "z_x0", "z_x1", "reason"]
    assert CliRunner().invoke(studies.app, [*arguments, str(data_path)]).exit_code != 0


@pytest.mark.parametrize("method", ["predict_proba", "evaluate", "validate", "to_sklearn"])
def test_methods_of_a_predictor_are_rejected(default_run, method):
    with pytest.raises(FedasdError, match="does not predict the label"):
        getattr(default_run.model(), method)(*[TABLE] * (method != "to_sklearn"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"privacy.epsilon": 2}, "private study cannot fit norms"),
        ({"analysis.formula": "age + label"}, "Remove `label`"),
        ({"analysis.formula": "sex"}, "needs a numeric age"),
        ({"analysis.formula": "0 + age"}, "needs its intercept"),
        ({"analysis.formula": "age + (1 | person)"}, "only random term"),
        ({"analysis.formula": "age + ns(truth)"}, "knots only for 'age'"),
        ({"evaluation.scheme": "leave-site-out"}, "has no effect"),
        ({"data.keep": {"id": [str(number) for number in range(20)]}}, "at least 20 controls"),
    ],
)
def test_unsupported_study_is_rejected(run_norms, settings, message):
    with pytest.raises(FedasdError, match=message):
        run_norms(TABLE[:60], settings)


def test_fcon1000_reproduces_pcntoolkits_tutorial(run_norms, public_data_directory):
    directory = public_data_directory / "published/normative"
    table = pd.read_csv(directory / "fcon1000.csv").copy()
    is_test = table.sub_id.isin(pd.read_csv(directory / "fcon1000_tutorial_test_ids.csv").sub_id)
    table = table.assign(side=np.where(is_test, "test", "train"))
    settings = {"data.split": "side", "data.features": ["Left-Lateral-Ventricle"]}
    run = run_norms(table, settings | {"analysis.formula": "age"})
    assert run.table("calibration").rmse[0] == pytest.approx(4168, abs=1)


def test_small_sample_is_calibrated(run_norms):
    """Without the curves' sampling errors in the divisor, the SD would be 1.07."""
    noise = np.random.default_rng(0).standard_normal((150, 60))
    table = TABLE[:150][["id", "site", "age", "sex"]].join(pd.DataFrame(noise).add_prefix("x"))
    assert run_norms(table).table("calibration").z_sd.mean() == pytest.approx(1, abs=0.04)
