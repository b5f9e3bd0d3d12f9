"""The conformance checks of `associate`."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.stats import false_discovery_control

from tests.conformance import references
from tests.conformance.checks import (
    MAX_Z_SCORE,
    MIN_NULL_Q_VALUE,
    MIN_WIDTH_RATIO,
    assert_count_equal,
    assert_within,
    register_check,
)

MAX_PRIVATE_SLOPE_WIDTH_RATIO = 5  # its noise is scaled to the ranges of the label and the feature


def iter_associations(result):
    """Yield each feature's name, its row of associations.csv and its reference row."""
    table = result.tables["associations"].set_index("feature")
    expected = references.estimate_associations(result.sample, result.feature_names)
    for name in result.feature_names:
        yield name, table.loc[name], expected.loc[name]


@register_check("associations")
def check_associations_match_reference(result):
    for name, row, expected in iter_associations(result):
        if result.is_private:
            if not result.sample.has_repeated_persons:  # a private n is of persons, not rows
                assert_count_equal(result, row.n, expected.n, f"n of {name}")
            noise_sd = np.sqrt(max(row.se**2 - expected.se**2, 0))
            tolerance = 2 * expected.se + MAX_Z_SCORE * noise_sd
            assert_within(row.estimate, expected.estimate, tolerance, f"the estimate of {name}")
            assert row.se < MAX_PRIVATE_SLOPE_WIDTH_RATIO * expected.se, f"se of {name}: {row.se}"
        else:
            columns = ["n", "estimate", "se"]
            assert_allclose(row[columns].astype(float), expected[columns], 1e-5, err_msg=name)


@register_check("associations")
def check_association_intervals_are_not_too_narrow(result):
    """Test the largest ratio, since a private error rests on its feature's noisy variance."""
    ratios = [row.se / expected.se for _, row, expected in iter_associations(result)]
    assert max(ratios) > MIN_WIDTH_RATIO, ratios


@register_check("associations")
def check_cohens_d_uses_residual_sd(result):
    if result.cell.outcome != "binary":
        return
    for name, row, expected in iter_associations(result):
        if name in result.sample.signal_features:
            relative_tolerance = 0.2 if result.is_private else 1e-5
            assert_allclose(row.estimate / row.cohens_d, expected.residual_sd, relative_tolerance)


@register_check("associations")
def check_discoveries_are_true_effects(result):
    table = result.tables["associations"]
    assert_allclose(table.q, false_discovery_control(table.p))
    discoveries = tuple(table.feature[table.q < MIN_NULL_Q_VALUE])
    assert discoveries == result.sample.signal_features, f"the discoveries are {discoveries}"


@register_check("coefficients")
def check_coefficients_match_reference(result):
    """Without a formula, a private study estimates the label's coefficient only."""
    associations = result.tables["associations"].set_index("feature")
    predictors = [*result.sample.covariates, "target"]
    for name, rows in result.tables["coefficients"].groupby("feature"):
        assert rows.term.tolist() == [*result.sample.covariates, "label"], rows.term
        assert rows.estimate.iloc[-1] == associations.estimate[name]
        if not result.is_private:
            fit = references.fit_regression(references.OLS, result.sample, name, predictors)
            # An age is in its column's unit, which t does not depend on.
            assert_allclose(rows.t, fit.tvalues[predictors], 1e-5, err_msg=name)
