"""The analysis `associate`, compared with statsmodels on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.stats.meta_analysis import combine_effects
from statsmodels.stats.multitest import multipletests

from fedasd import FedasdError

FEATURES = [f"y{index}" for index in range(6)]
EFFECT_PER_INDEX = 0.15  # the label's true effect on feature y<index> is this times the index
SETTINGS = {
    "analysis__kind": "associate",
    "data__features": FEATURES,
    "data__covariates": ["years", "sex", "town"],
    "evaluation__baselines": None,
}
TERMS = "label + years + sex + town"
TERMS_WITH_SITE = f"{TERMS} + C(site)"


def generate_rows(seed=0, row_count=500):
    """Return rows in which the site and the age confound the label, with missing values."""
    rng = np.random.default_rng(seed)
    site, years = rng.integers(0, 5, row_count), rng.uniform(6, 30, row_count)
    frame = pd.DataFrame({"id": range(row_count), "site": site, "years": years})
    frame["sex"] = np.where(site == 0, "m", rng.choice(["f", "m"], row_count))
    frame["town"] = rng.choice(["a", "b", "c"], row_count)
    frame["label"] = (rng.random(row_count) < 0.1 + 0.1 * site + years / 100) * 1
    for index, name in enumerate(FEATURES):
        means = index * EFFECT_PER_INDEX * frame.label + 0.5 * site + 0.05 * years
        values = means + rng.normal(size=row_count)
        frame[name] = values.where(rng.random(row_count) > 0.05 * index)
    return frame


@pytest.fixture
def run_associations(run_study):
    """Return a function that runs `associate` and returns associations.csv."""

    def run_with_settings(data, clients=None, **settings):
        return run_study("behavioral", data, clients, **SETTINGS | settings).table("associations")

    return run_with_settings


def fit_statsmodels(frame, terms, is_clustered=False):
    """Return one least-squares fit for each feature, on its complete rows."""
    fits = []
    for name in FEATURES:
        rows = frame.dropna(subset=[name, "years"])
        options = {"cov_type": "cluster", "cov_kwds": {"groups": rows.id}} if is_clustered else {}
        fits.append(smf.ols(f"{name} ~ {terms}", rows).fit(use_t=True, **options))
    return fits


def assert_matches_fits(table, fits):
    expected = [
        [
            fit.nobs,
            fit.params.label,
            fit.tvalues.label,
            fit.pvalues.label,
            *fit.conf_int().loc["label"],
        ]
        for fit in fits
    ]
    actual = table[["n", "estimate", "t", "p", "estimate_low", "estimate_high"]]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-7)
    np.testing.assert_allclose(table.q, multipletests(table.p, method="fdr_bh")[1])


@pytest.mark.parametrize("clients", [None, 7])
def test_estimates_match_statsmodels_with_missing_values(run_associations, clients):
    frame = generate_rows()
    frame.loc[frame.site == 1, "y2"] = frame.loc[::50, "years"] = np.nan
    table = run_associations(frame, clients, data__site="site")
    fits = fit_statsmodels(frame, TERMS_WITH_SITE)
    assert_matches_fits(table, fits)
    np.testing.assert_allclose(table.cohens_d, [fit.params.label / fit.scale**0.5 for fit in fits])


@pytest.mark.parametrize("has_sites", [True, False])
def test_standard_errors_are_clustered_by_person(run_associations, has_sites):
    frame, rng = generate_rows(), np.random.default_rng(1)
    frame = frame.loc[frame.index.repeat(rng.integers(1, 4, len(frame)))].reset_index(drop=True)
    frame[FEATURES] += rng.normal(0, 0.3, (len(frame), len(FEATURES)))
    if has_sites:
        table, terms = run_associations(frame), TERMS_WITH_SITE
    else:
        table, terms = run_associations(frame.drop(columns="site"), 4), TERMS
    assert_matches_fits(table, fit_statsmodels(frame, terms, is_clustered=True))


@pytest.mark.parametrize("offset", [0, 2e7])
def test_masked_simulated_clients_share_one_intercept_at_any_offset(run_associations, offset):
    frame = generate_rows().drop(columns="site")
    table = run_associations(frame.assign(y0=frame.y0 + offset), 10, privacy__masking=True)
    assert_matches_fits(table, fit_statsmodels(frame, TERMS))


def test_continuous_label_matches_statsmodels_and_has_no_cohens_d(run_associations):
    frame = generate_rows().eval("label = 3 * label + y5").dropna(subset="label")
    frame["y5"] = frame.y4**2
    table = run_associations(frame, data__site="site", data__outcome="continuous")
    assert_matches_fits(table, fit_statsmodels(frame, TERMS_WITH_SITE))
    assert table.cohens_d.isna().all()


def test_i_squared_matches_a_meta_analysis_of_the_sites(run_associations):
    frame = generate_rows().eval("y0 = y0 + 0.4 * label * site")
    fits = [smf.ols(f"y0 ~ {TERMS}", rows).fit() for _, rows in frame.groupby("site")]
    effects, variances = np.transpose([[fit.params.label, fit.bse.label**2] for fit in fits])
    expected = combine_effects(effects, variances).i2
    assert expected > 0.5
    assert run_associations(frame, data__site="site").i2[0] == pytest.approx(expected)


def test_unidentifiable_or_disclosive_features_have_no_estimate(run_associations):
    frame = generate_rows()
    frame["y0"] = frame.site * 0.1  # collinear with the site
    frame["y1"] = frame.y1.where((frame.label == 0) | (frame.label.cumsum() < 4))  # 3 positives
    frame["y2"] = (frame.index < 3) * 1.0  # constant for all but 3 persons
    table = run_associations(frame, data__site="site")
    assert table.t.isna().tolist() == [True] * 3 + [False] * 3


def test_label_that_is_collinear_with_the_site_has_no_estimates(run_associations):
    table = run_associations(generate_rows().eval("label = site % 2"), data__site="site")
    assert table.t.isna().all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data__outcome": "multiclass"}, "binary or a continuous"),
        ({"data__covariates": ["y0"]}, "the label or a feature"),
        ({"data__covariates": ["yaers"]}, "no column 'yaers'"),
        ({"training__rounds": 3}, "no effect"),
        ({"privacy__epsilon": 2}, "may not learn the possible values"),
    ],
)
def test_unsupported_settings_are_rejected(run_associations, settings, message):
    with pytest.raises(FedasdError, match=message):
        run_associations(generate_rows(), **settings)


def test_private_intervals_cover_the_true_effects_despite_confounding(run_associations):
    settings = {
        "data__ranges": {"y*": [-3, 8], "years": [6, 30]},
        "data__categories": {"town": list("abc")},
        "data__site": "site",
        "privacy__epsilon": 4,
    }
    table = pd.concat(
        run_associations(generate_rows(seed, 3000), seed=seed, **settings) for seed in range(15)
    )
    true_effects = EFFECT_PER_INDEX * table.index
    is_covered = (table.estimate_low < true_effects) & (true_effects < table.estimate_high)
    assert is_covered.mean() > 0.92
    assert (table.q[5] < 0.05).mean() > 0.5  # the intervals are narrow enough to have power


def test_abide_connectivity_has_the_reference_counts(run_study, public_data_directory):
    run = run_study(
        "abide-differences", public_data_directory / "abide", evaluation__baselines=None
    )
    t_values = run.table("associations").query("q < 0.05").t
    assert (len(t_values), (t_values < 0).sum()) == (1791, 1744)
    assert round(t_values.abs().max(), 2) == 8.03


def test_abide_thickness_has_the_reference_counts(run_associations, public_data_directory):
    table = run_associations(
        public_data_directory / "abide-anatomy",
        data__site="SITE_ID",
        data__features=["*_thickness", "!*Mean*"],
        data__covariates=["age", "sex"],
    )
    assert (len(table), table.n.max(), (table.q < 0.05).sum()) == (68, 1035, 8)
