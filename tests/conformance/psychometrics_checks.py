"""The conformance checks of the tables of `psychometrics`, whose items are the features."""

import numpy as np
import pandas as pd

from tests.conformance.checks import (
    MAX_NOISE_PERSONS,
    MAX_Z_SCORE,
    MIN_NULL_Q_VALUE,
    MIN_WIDTH_RATIO,
    Z_95,
    assert_within,
    register_check,
)
from tests.conformance.hazards import FEATURE_NAMES

ITEM_NAMES = list(FEATURE_NAMES)


def select_responses(result, group="overall"):
    """Return the complete rows of `group`, with weights that add up to 1 for each person."""
    frame = result.sample.frame.dropna(subset=ITEM_NAMES)
    frame = frame.assign(weight=1 / frame.groupby("id").id.transform("size"))
    if group == "within sites":
        sums = frame[ITEM_NAMES].mul(frame.weight, axis=0).groupby(frame.site).transform("sum")
        means = sums.div(frame.groupby("site").weight.transform("sum"), axis=0)
        return frame.assign(**(frame[ITEM_NAMES] - means))
    names = (
        ("negative", "positive") if result.cell.outcome == "binary" else result.sample.class_names
    )
    return frame if group == "overall" else frame[frame.target == names.index(group)]


def compute_covariance(frame):
    return np.cov(frame[ITEM_NAMES].T, aweights=frame.weight)


def assert_estimate_matches(result, row, name, expected):
    """Require equality, or in a private study, an error that the reported interval allows."""
    if result.is_private and pd.isna(row[name]):
        return
    margin = max(row[f"{name}_high"] - row[name], row[name] - row[f"{name}_low"])
    tolerance = 1e-7 + result.is_private * MAX_Z_SCORE / Z_95 * margin
    assert_within(row[name], expected, tolerance, f"{name} of {row.name}")


@register_check("reliability")
def check_alpha_matches_reference(result):
    table = result.tables["reliability"].set_index("group")
    assert len(table) == 2 + len(result.sample.class_names) and pd.notna(table.alpha["overall"])
    for group, row in table.iterrows():
        frame = select_responses(result, group)
        covariance = compute_covariance(frame)
        alpha = 1.5 * (1 - covariance.trace() / covariance.sum())
        assert_estimate_matches(result, row, "alpha", alpha)
        assert_within(row.people, frame.id.nunique(), MAX_NOISE_PERSONS * result.is_private, group)
        standard_error = (1 - alpha) * np.sqrt(3 / frame.id.nunique())  # Feldt's, for three items
        width_ratio = (row.alpha_high - row.alpha_low) / (2 * Z_95 * standard_error)
        assert result.is_private or width_ratio > MIN_WIDTH_RATIO, f"{group}: {width_ratio}"


@register_check("items")
def check_item_rest_correlations_match_reference(result):
    frame = select_responses(result)
    for name, row in result.tables["items"].set_index("item").iterrows():
        rest = frame[ITEM_NAMES].sum(axis=1) - frame[name]
        covariance = np.cov(frame[name], rest, aweights=frame.weight)
        correlation = covariance[0, 1] / np.sqrt(covariance.diagonal().prod())
        assert_estimate_matches(result, row, "item_rest", correlation)


@register_check("items")
def check_no_false_dif(result):
    assert not (result.tables["items"].filter(["dif_q"]) < MIN_NULL_Q_VALUE).any(axis=None)


def compute_correlation(result):
    covariance = compute_covariance(select_responses(result))
    return covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))


@register_check("eigenvalues")
def check_eigenvalues_match_reference(result):
    table = result.tables["eigenvalues"].astype({"eigenvalue": float, "threshold": float})
    errors = table.eigenvalue - np.linalg.eigvalsh(compute_correlation(result))[::-1]
    # The first threshold's excess over 1 is about two standard errors, with the noise.
    tolerance = 1e-7 + result.is_private * MAX_Z_SCORE / Z_95 * (table.threshold[0] - 1)
    assert (result.is_private and errors.isna().all()) or (errors.abs() <= tolerance).all(), errors


@register_check("loadings")
def check_loadings_reproduce_correlations(result):
    """Require a closer fit than that of no factor, and valid communalities."""
    table = result.tables["loadings"]
    assert table.communality.between(0, 1 + 1e-9).all()
    correlation, pairs = compute_correlation(result), np.triu_indices(len(table), 1)
    residuals = correlation - np.outer(table.factor_1, table.factor_1)
    assert result.is_private or np.linalg.norm(residuals[pairs]) < np.linalg.norm(
        correlation[pairs]
    )


@register_check("cutoffs")
def check_cutoffs_match_reference(result):
    frame = select_responses(result)
    totals, is_positive = frame[ITEM_NAMES].sum(axis=1).round(9), frame.target == 1
    assert result.tables["cutoffs"].selected.sum() == 1
    for cutoff, row in result.tables["cutoffs"].set_index("cutoff").iterrows():
        is_correct = (totals >= cutoff) == is_positive
        for name, mask in (("sensitivity", is_positive), ("specificity", ~is_positive)):
            expected = np.average(is_correct[mask], weights=frame.weight[mask])
            assert_estimate_matches(result, row, name, expected)
