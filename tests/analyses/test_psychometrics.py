"""`psychometrics` against pandas, statsmodels and scikit-learn, and its small cells and errors."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import f as f_distribution
from sklearn.metrics import roc_auc_score, roc_curve
from statsmodels.multivariate.factor import Factor
from statsmodels.multivariate.factor_rotation import rotate_factors
from statsmodels.stats.proportion import proportion_confint

import fedasd
from fedasd import FedasdError
from tests.support import invoke_cli

ITEM_NAMES = [f"item{number}" for number in range(1, 7)]
SETTINGS = {"analysis.kind": "psychometrics", "data.ranges": {"item*": (0, 4)}}


def generate_responses(person_count=600, sex_difference=0.0, offset=2.0):
    """Return six items scored 0 to 4 on one trait, which is higher in the positive class."""
    rng = np.random.default_rng(0)
    labels, is_male = rng.integers(0, 2, (2, person_count))
    trait = rng.normal(labels - 0.5 + sex_difference * (is_male - 0.5))
    scores = rng.normal(offset + trait[:, None] * np.linspace(0.4, 1, 6)).round().clip(0, 4)
    return pd.DataFrame(scores, columns=ITEM_NAMES).assign(
        id=range(person_count), sex=np.where(is_male, "m", "f"), label=labels
    )


def compute_alpha(table):
    items = table[ITEM_NAMES].dropna()
    return 6 / 5 * (1 - items.var().sum() / items.sum(axis=1).var())


def get_reliability(run, group="overall"):
    return run.table("reliability").set_index("group").loc[group]


def get_warnings(run):
    return " ".join(run.record["points"][0]["cautions"])


@pytest.fixture(scope="module")
def run_psychometrics(tmp_path_factory):
    def run_with_defaults(table, settings=None, **options):
        options = {"out": tmp_path_factory.mktemp("run"), "report": False, "workers": 1} | options
        return fedasd.run("behavioral", table, settings=SETTINGS | (settings or {}), **options)

    return run_with_defaults


@pytest.fixture(scope="module")
def responses():
    return generate_responses()


@pytest.fixture(scope="module")
def exact_run(run_psychometrics, responses):
    return run_psychometrics(responses, clients=3)


def test_alpha_matches_pandas_overall_and_by_class(exact_run, responses):
    expected = [
        compute_alpha(responses),
        *map(compute_alpha, dict(list(responses.groupby("label"))).values()),
    ]
    assert_allclose(exact_run.table("reliability").alpha, expected)


def test_alpha_interval_is_close_to_feldts(exact_run):
    row = get_reliability(exact_run)
    expected = 1 - (1 - row.alpha) * f_distribution.ppf([0.975, 0.025], 599, 599 * 5)
    assert_allclose([row.alpha_low, row.alpha_high], expected, atol=0.005)


def test_alpha_interval_of_skewed_items_is_as_wide_as_a_bootstrap(run_psychometrics):
    table = generate_responses(offset=-2)
    row = get_reliability(run_psychometrics(table))
    rng = np.random.default_rng(0)
    samples = table[ITEM_NAMES].to_numpy()[rng.integers(0, 600, (400, 600))]
    alphas = 6 / 5 * (1 - samples.var(axis=1).sum(axis=1) / samples.sum(axis=2).var(axis=1))
    assert row.alpha_high - row.alpha_low == pytest.approx(3.92 * alphas.std(), rel=0.2)


def test_loadings_and_omega_match_statsmodels(exact_run, responses):
    items = responses[ITEM_NAMES]
    loadings = np.abs(Factor(items, 1).fit(maxiter=1000, tol=1e-10).loadings.real[:, 0])
    common_variance = (loadings @ items.std()) ** 2
    omega = common_variance / (common_variance + (1 - loadings**2) @ items.var())
    assert_allclose(exact_run.table("loadings").factor_1, loadings, atol=1e-6)
    assert get_reliability(exact_run).omega == pytest.approx(omega)


def test_two_factors_match_statsmodels_varimax(run_psychometrics, responses):
    table = responses.copy()
    table[ITEM_NAMES[:3]] = table[ITEM_NAMES[:3]].to_numpy()[::-1]
    unrotated = Factor(table[ITEM_NAMES], 2).fit(maxiter=1000, tol=1e-10).loadings.real
    loadings = run_psychometrics(table).table("loadings").filter(like="factor_")
    assert_allclose(loadings.abs(), np.abs(rotate_factors(unrotated, "varimax")[0]), atol=1e-3)


def test_item_statistics_match_pandas(exact_run, responses):
    for row in exact_run.table("items").itertuples():
        others = responses[ITEM_NAMES].drop(columns=row.item)
        rest = others.sum(axis=1)
        assert row.item_rest == pytest.approx(rest.corr(responses[row.item]))
        assert row.alpha_if_deleted == pytest.approx(5 / 4 * (1 - others.var().sum() / rest.var()))


def test_cutoffs_match_scikit_learn(exact_run, responses):
    totals, table = responses[ITEM_NAMES].sum(axis=1), exact_run.table("cutoffs")
    false_rates, true_rates, cutoffs = roc_curve(responses.label, totals, drop_intermediate=False)
    expected = pd.DataFrame({"sensitivity": true_rates, "specificity": 1 - false_rates}, cutoffs)
    assert_allclose(table[expected.columns], expected.loc[table.cutoff])
    assert table.cutoff[table.selected].item() == expected.sum(axis=1).idxmax()
    auc = exact_run.record["points"][0]["total_auc"][0]
    assert auc == pytest.approx(roc_auc_score(responses.label, totals))


def test_sensitivity_has_wilsons_interval(exact_run, responses):
    table, count = exact_run.table("cutoffs"), responses.label.sum()
    expected = proportion_confint((table.sensitivity * count).round(), count, method="wilson")
    assert_allclose([table.sensitivity_low, table.sensitivity_high], expected, atol=1e-3)


def test_no_difference_of_cutoff_rows_is_a_small_cell(run_psychometrics, responses):
    table = run_psychometrics(responses[:150]).table("cutoffs")
    for label, fractions in enumerate([table.specificity, 1 - table.sensitivity]):
        counts = (np.diff([0, *fractions, 1]) * (responses.label[:150] == label).sum()).round()
        assert len(counts) > 3 and not np.isin(counts, [1, 2, 3, 4]).any()


def test_class_and_sex_of_four_persons_get_no_estimates(run_psychometrics, responses):
    is_rare = responses.id < 4
    run = run_psychometrics(responses.assign(label=is_rare, sex=np.where(is_rare, "f", "m")))
    assert get_reliability(run, "positive")[["people", "alpha", "omega"]].isna().all()
    assert "cutoffs" not in run.record["points"][0]["tables"] and "dif" not in run.table("items")


def test_repeated_visits_change_no_estimate_or_interval(run_psychometrics, responses, exact_run):
    visits = responses.loc[responses.index.repeat(1 + responses.id % 3)]
    run = run_psychometrics(visits, clients=3)
    for name in ("reliability", "items", "cutoffs"):
        pd.testing.assert_frame_equal(run.table(name), exact_run.table(name), atol=1e-6)


def test_incomplete_responses_are_excluded_with_a_warning(run_psychometrics, responses):
    table = responses.assign(item1=responses.item1.mask(responses.id < 200))
    run = run_psychometrics(table)
    assert get_reliability(run).alpha == pytest.approx(compute_alpha(table))
    assert "Only 67% of the people" in get_warnings(run)


def test_label_is_optional_and_age_is_no_item(run_psychometrics, responses):
    run = run_psychometrics(responses.drop(columns="label").assign(age=20 + responses.id % 40))
    assert run.table("reliability").alpha.tolist() == [pytest.approx(compute_alpha(responses))]


def test_reversal_uses_the_declared_range(run_psychometrics, responses, exact_run):
    settings = {"data.reverse": ["item2"], "data.ranges": {"item*": (0, 4), "item2": (0, 9)}}
    run = run_psychometrics(responses.assign(item2=9 - responses.item2), settings)
    columns = ["cutoff", "sensitivity", "specificity"]
    assert_allclose(run.table("cutoffs")[columns], exact_run.table("cutoffs")[columns])


@pytest.mark.parametrize(
    ("change_item", "warning"),
    [
        (lambda scores: 4 - scores, "lowers its reliability: item2."),
        (lambda scores: 0 * scores, "nobody differs: item2."),
        (lambda scores: 20 * scores, "dominate the total score: item2."),
    ],
)
def test_unusual_item_is_named(change_item, warning, run_psychometrics, responses):
    table = responses.assign(item2=change_item(responses.item2))
    assert warning in get_warnings(run_psychometrics(table, {"data.ranges": {}}))


def test_dif_is_found_in_its_item_alone_when_the_trait_differs(run_psychometrics):
    table = generate_responses(3000, sex_difference=1)
    table["item5"] += 0.5 * (table.sex == "m")
    table["sex"] = table.sex.mask(table.id < 900)
    items = run_psychometrics(table, {"data.ranges": {}}).table("items").set_index("item")
    assert items.index[items.dif_q < 0.01].tolist() == ["item5"]


def test_dif_is_the_shift_in_standard_deviations(run_psychometrics):
    table = generate_responses(10_000, sex_difference=1)
    table["item5"] += 0.5 * (table.sex == "m")
    expected = 0.5 * (np.array(ITEM_NAMES) == "item5") / table.groupby("sex").item5.std().mean()
    items = run_psychometrics(table, {"data.ranges": {}}).table("items")
    assert_allclose(items.dif, expected, atol=0.06)


@pytest.mark.parametrize(
    ("settings", "clients"), [({}, "sites"), ({}, 2), ({"privacy.epsilon": 30}, "sites")]
)
def test_site_differences_are_no_finding_about_people(settings, clients, run_psychometrics):
    table = generate_responses(3000)
    sites = np.arange(3000) % 3
    draws = np.random.default_rng(1).random((2, 3000)) < 0.2 + 0.3 * sites
    table = table.assign(site=sites, label=draws[0], sex=np.where(draws[1], "m", "f"))
    expected_alpha = compute_alpha(table)
    table[ITEM_NAMES] += np.outer(sites, [1.5, 1, 1, 1, 0.5, 0.5])
    run = run_psychometrics(table, settings | {"data.ranges": {"item*": (0, 7)}}, clients=clients)
    row = get_reliability(run, "within sites")
    assert row.alpha_low < expected_alpha < row.alpha_high < get_reliability(run).alpha
    assert run.table("items").dif_q.min() > 0.01
    assert "raise the overall" in get_warnings(run) and "recognise sites" in get_warnings(run)


def test_private_interval_includes_the_noise(run_psychometrics, responses, exact_run):
    row = get_reliability(run_psychometrics(responses, {"privacy.epsilon": 2}))
    exact = get_reliability(exact_run)
    assert row.alpha_low < exact.alpha < row.alpha_high
    assert row.alpha_high - row.alpha_low > 1.5 * (exact.alpha_high - exact.alpha_low)


def test_overwhelming_noise_gives_no_estimate(run_psychometrics, responses):
    run = run_psychometrics(responses[:60], {"privacy.epsilon": 0.1}, report=True)
    assert run.table("reliability").alpha.isna().all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.reverse": ["itme1"]}, "'itme1' is not an item"),
        ({"data.reverse": ["item1"], "data.ranges": {}}, "'item1' needs its lowest and highest"),
        ({"data.features": ["item1", "item2", "sex"]}, "3 to 128 items.*got 2"),
        ({"data.categories": {"item1": list("01234")}}, "'item1' is categorical"),
        ({"data.covariates": ["sex"]}, "data.covariates has no effect"),
        ({"analysis.kind": "describe", "data.reverse": ["item1"]}, "data.reverse has no effect"),
    ],
)
def test_invalid_settings_are_rejected(settings, message, run_psychometrics, responses):
    with pytest.raises(FedasdError, match=message):
        run_psychometrics(responses, settings)


def test_polish_file_gives_the_reference_values(run_psychometrics, public_data_directory):
    path = public_data_directory / "screening/polish-qchat25.sav"
    run = run_psychometrics(path, {"data.ranges": {}}, clients=3)
    assert_allclose(get_reliability(run)[["people", "alpha"]].tolist(), [251, 0.822775], atol=1e-6)
    assert run.table("eigenvalues").eigenvalue[0] == pytest.approx(6.38123, abs=1e-5)
    cutoff = run.table("cutoffs").query("selected")[["cutoff", "sensitivity", "specificity"]]
    assert_allclose(cutoff, [[31, 0.7926, 0.7328]], atol=1e-4)


@pytest.fixture
def six_point_path(tmp_path):
    """Return a table of four items that are scored 1 to 6. Nobody gives the first item a 6."""
    scores = np.random.default_rng(0).integers(1, 7, (60, 4)).clip(max=[5, 6, 6, 6])
    pd.DataFrame(scores, columns=list("wxyz")).to_csv(tmp_path / "scale.csv", index=False)
    return tmp_path / "scale.csv"


def test_init_drafts_the_range_of_the_response_scale(six_point_path):
    study_path = six_point_path.with_suffix(".toml")
    options = "--set", "analysis.kind=psychometrics", "--set", "privacy.epsilon=8"
    invoke_cli("init", study_path, "--data", six_point_path, *options)
    ranges = tomllib.loads(study_path.read_text())["data"]["ranges"]
    assert ranges == {name: [1, 6] for name in "wxyz"}


def test_check_rejects_a_reversed_item_that_does_not_exist(six_point_path):
    settings = "analysis.kind=psychometrics", "data.features=w,x,y,z", "data.reverse=v"
    with pytest.raises(FedasdError, match="'v' is not an item"):
        invoke_cli(
            "check", "behavioral", "--data", six_point_path, *(f"--set={s}" for s in settings)
        )
