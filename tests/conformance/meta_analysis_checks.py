"""The conformance checks of the meta-analysis and the fitted curves of `associate`."""

from numpy.testing import assert_allclose
from scipy.stats import false_discovery_control, norm

from tests.conformance.checks import register_check
from tests.meta_references import META_COLUMNS, combine_sites, fit_sites


def fit_sample_sites(sample, feature_name):
    return fit_sites(
        sample.frame, feature_name, " + ".join(["target", *sample.covariates]), "target"
    )


@register_check("associations")
def check_meta_analysis_matches_reference(result):
    """Three sites give a meta-analysis unless one has a small class. A private study has none."""
    table, sample = result.tables["associations"].set_index("feature"), result.sample
    for name, row in table.iterrows():
        persons = sample.frame.dropna(subset=name).drop_duplicates("id")
        class_sizes = persons.groupby(["site", "target"]).size().unstack(fill_value=0)
        if result.is_private or (sample.class_names and class_sizes.min(axis=None) < 5):
            assert row[[*META_COLUMNS, "meta_p", "meta_q"]].isna().all(), name
        else:
            expected = combine_sites(fit_sample_sites(sample, name))
            assert_allclose(row[META_COLUMNS].astype(float), expected, 1e-5, err_msg=name)


@register_check("associations")
def check_meta_analysis_uses_a_z_test(result):
    if len(table := result.tables["associations"].dropna(subset="meta_p")):
        assert_allclose(table.meta_p, 2 * norm.sf((table.meta_estimate / table.meta_se).abs()))
        assert_allclose(table.meta_q, false_discovery_control(table.meta_p))


@register_check("associations_by_site")
def check_site_estimates_match_reference(result):
    for name, rows in result.tables["associations_by_site"].groupby("feature"):
        expected = fit_sample_sites(result.sample, name).loc[rows.site]
        assert_allclose(rows[["estimate", "se"]], expected, 1e-5, err_msg=name)


@register_check("fitted_curves")
def check_trajectories_follow_the_coefficients(result):
    """Without a formula, a trajectory is a straight line with its covariate's slope."""
    coefficients = result.tables["coefficients"].set_index(["feature", "term"]).estimate
    lines = result.tables["fitted_curves"].groupby(["feature", "covariate", "level"], dropna=False)
    for (name, covariate, _), rows in lines:
        slopes = (rows.estimate.diff() / rows.value.diff()).dropna()
        assert_allclose(slopes, coefficients[name, covariate], 1e-6, err_msg=name)
