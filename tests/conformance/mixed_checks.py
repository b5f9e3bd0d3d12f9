"""The conformance checks of `associate` with a random intercept for each site.

The optimiser of statsmodels stops short of a singular fit, so these use its likelihood directly.
"""

import numpy as np
from numpy.testing import assert_allclose
from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMParams

from tests.conformance.checks import register_check

MIXED_MODEL_TABLES = ("mixed_fits", "variance_components")
MIN_VARIANCE_RATIO = 2e-10  # statsmodels mistakes a ratio below 1e-10 for an infinite one
NO_COMPONENTS = np.zeros(0)


def build_reference(result, feature_name):
    """Return a feature's `MixedLM`, and the reported ratio of site to residual variance."""
    sample, variances = result.sample, result.tables["variance_components"]
    frame = sample.frame.dropna(subset=feature_name)
    frame = frame.assign(age=frame.age * (12 if sample.has_age_in_months else 1))
    formula = f"{feature_name} ~ " + " + ".join(["target", *sample.covariates])
    model = MixedLM.from_formula(formula, frame, groups="site")
    model.reml, model.cov_pen, model.fe_pen = True, None, None
    site_variance, residual_variance = variances.variance[variances.feature == feature_name]
    return model, site_variance / residual_variance + MIN_VARIANCE_RATIO


def compute_criterion(model, ratio):
    return -2 * model.loglike(MixedLMParams.from_components(cov_re=np.array([[ratio]])))


@register_check("mixed_fits")
def check_reml_criterion_is_minimal(result):
    for row in result.tables["mixed_fits"].itertuples():
        model, ratio = build_reference(result, row.feature)
        assert row.status in ("converged", "singular") and row.n == model.nobs, row
        assert_allclose(row.reml_criterion, compute_criterion(model, ratio), atol=1e-5)
        other_ratios = 0.99 * ratio, 1.01 * ratio, *np.logspace(-6, 2, 9)
        lowest = min(compute_criterion(model, other_ratio) for other_ratio in other_ratios)
        assert row.reml_criterion < lowest + 1e-6, row


@register_check("variance_components")
def check_variances_give_the_estimates(result):
    estimates = result.tables["associations"].set_index("feature").estimate
    for row in result.tables["variance_components"].query("group == 'Residual'").itertuples():
        model, ratio = build_reference(result, row.feature)
        slopes, _ = model.get_fe_params(np.array([[ratio]]), NO_COMPONENTS)
        assert_allclose(estimates[row.feature], slopes[1], 1e-5, err_msg=row.feature)
        expected_variance = model.get_scale(slopes, np.array([[ratio]]), NO_COMPONENTS)
        assert_allclose(row.variance, expected_variance, 1e-5, err_msg=row.feature)
