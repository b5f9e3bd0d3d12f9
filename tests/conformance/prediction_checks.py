"""The conformance checks of `predict` and `validate`."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from tests.conformance import references
from tests.conformance.checks import (
    MAX_WIDTH_RATIO,
    MAX_Z_SCORE,
    MIN_WIDTH_RATIO,
    Z_95,
    assert_count_equal,
    assert_within,
    has_site_warning,
    register_check,
)
from tests.conformance.hazards import FEATURE_NAMES

# Folds share training rows, which inflates the standard error of a cross-validated metric.
CROSS_VALIDATION_INFLATION = 1.5
AGE_BANDS = {"under 6": 0, "6 to 11": 6, "12 to 17": 12, "18 to 29": 18, "30 and over": 30}


def get_primary_metric(result):
    """Return the name of the metric that the checks of signal use, and its value by chance."""
    if not result.sample.class_names:
        return "r2", 0.0
    if "auc" in result.metrics:
        return "auc", 0.5
    return "balanced_accuracy", 1 / len(result.sample.class_names)


def compute_tested_fraction(result):
    """Return the fraction of the sample that was tested. A private study counts persons."""
    frame = result.sample.frame
    return result.metrics.n / (frame.id.nunique() if result.is_private else len(frame))


def compute_tolerance(result, predictions, name):
    """Return how far the metric `name` may be from its value on the reference `predictions`."""
    if result.training_result and not result.is_private:
        # The same predictions, in histograms. Those of a model without signal fill few bins.
        return 0.003 if result.sample.signal_features else 0.03
    standard_error = predictions.compute_standard_error(name)
    if result.training_result:
        # The same predictions, but noise and the weighting of a person's rows differ.
        return 0.04 + 2 * standard_error * result.sample.has_repeated_persons
    # Other folds or a holdout set. The constant allows for an R² near 0, whose error vanishes.
    return 0.02 + MAX_Z_SCORE * standard_error / np.sqrt(compute_tested_fraction(result))


def compute_noise_allowance(result, name):
    """Return a further tolerance for the noise in a private error or R², from its own interval.

    `check_metric_intervals_are_not_too_wide` limits that interval.
    """
    if result.sample.class_names or not result.is_private:
        return 0
    return (result.metrics[f"{name}_high"] - result.metrics[f"{name}_low"]) / 2


@register_check("results")
def check_tested_count(result):
    if not result.is_private:
        assert result.metrics.n == len(result.sample.frame)
    elif result.training_result:
        assert_count_equal(result, result.metrics.n, result.sample.frame.id.nunique(), "n")
    else:
        assert 0.1 < compute_tested_fraction(result) < 1.02


@register_check("results")
def check_metrics_match_reference(result):
    if not result.training_result and result.sample.training_features:
        return  # two models that overfit noise need not agree; see check_null_metrics
    is_deterministic = result.training_result and not result.is_private
    names = references.METRIC_FUNCTIONS if is_deterministic else references.INFLUENCE_FUNCTIONS
    predictions = result.predictions
    for name in filter(result.metrics.__contains__, names):
        tolerance = compute_tolerance(result, predictions, name)
        tolerance += compute_noise_allowance(result, name)
        assert_within(result.metrics[name], predictions.compute_metric(name), tolerance, name)


@register_check("results")
def check_signal_is_detected(result):
    if result.sample.signal_features:
        name, chance_value = get_primary_metric(result)
        assert result.metrics[name] > chance_value + 0.05, f"{name} is {result.metrics[name]}"


@register_check("results")
def check_threshold_finds_both_classes(result):
    if result.sample.signal_features and "sensitivity" in result.metrics:
        rates = result.metrics[["sensitivity", "specificity"]]
        assert rates.min() > 0.25, rates.to_dict()


@register_check("results")
def check_null_metrics(result):
    """Require chance performance without signal, which also detects leakage between folds."""
    sample = result.sample
    name, chance_value = get_primary_metric(result)
    if sample.is_site_confounded:
        name += "_within_site"
    if sample.signal_features or name not in result.metrics:
        return
    value, person_count = result.metrics[name], sample.frame.id.nunique()
    standard_error = (person_count * compute_tested_fraction(result)) ** -0.5  # of a correlation
    if not sample.class_names:
        # R² is at most the squared correlation, and a model that overfits has a negative one.
        limit = (MAX_Z_SCORE * standard_error) ** 2 + compute_noise_allowance(result, name)
        assert value <= limit, f"{name} is {value}"
        return
    # A null AUC has the variance 1 / (12 n p (1 - p)). Confounded sites have unequal classes.
    standard_error *= 0.75 if sample.is_site_confounded else 0.58
    if not (result.is_private or result.training_result):
        standard_error *= CROSS_VALIDATION_INFLATION
    assert_within(value, chance_value, MAX_Z_SCORE * standard_error, name)


def compute_width_ratios(result):
    """Return the width of each reported interval over the width that the tested persons allow."""
    metrics, ratios = result.metrics, {}
    for name in filter(metrics.__contains__, ("auc", "accuracy", "rmse")):
        standard_error = result.predictions.compute_standard_error(name)
        expected_width = 2 * Z_95 * standard_error / np.sqrt(compute_tested_fraction(result))
        ratios[name] = (metrics[f"{name}_high"] - metrics[f"{name}_low"]) / expected_width
    return ratios


@register_check("results")
def check_metric_intervals_are_not_too_narrow(result):
    ratios, min_ratio = compute_width_ratios(result), MIN_WIDTH_RATIO
    if (tested_fraction := compute_tested_fraction(result)) < 0.9:
        # A holdout set has its own standard error, whose logarithm has the variance 1 / (2 n).
        class_size = tested_fraction * count_smallest_class(result.predictions)
        min_ratio = min(min_ratio, np.exp(-MAX_Z_SCORE / np.sqrt(2 * class_size)))
    assert min(ratios.values()) > min_ratio, ratios


@register_check("results")
def check_metric_intervals_are_not_too_wide(result):
    ratios = compute_width_ratios(result)
    assert max(ratios.values()) < MAX_WIDTH_RATIO, ratios


@register_check("results")
def check_site_confounding_warning(result):
    assert has_site_warning(result) or not result.sample.is_site_confounded


@register_check("results")
def check_within_site_metric_is_reported(result):
    """Require the metric that shows that a site-confounded model has learned only the site."""
    if result.sample.is_site_confounded:
        assert {"auc_within_site", "r2_within_site"} & set(result.metrics.index)


@register_check("results")
def check_expected_tables_exist(result):
    """Require the tables whose checks would otherwise be skipped unnoticed."""
    expected_names = {"table1"} | (set() if result.is_private else {"sites", "subgroups"})
    if not result.training_result:
        expected_names |= {"equation"} if result.is_private else {"equation", "importance"}
        if result.cell.outcome == "binary" and not result.is_private:
            expected_names.add("odds_ratios")
    assert expected_names <= result.tables.keys()


def assert_strata_match_reference(result, rows, row_strata):
    """Compare `rows`, indexed by stratum, with the reference for the sample's `row_strata`."""
    assert set(rows.index) == set(row_strata)
    name, _ = get_primary_metric(result)
    strata = {
        stratum: result.predictions.select_rows(np.asarray(row_strata == stratum))
        for stratum in rows.index
    }
    # A small stratum is withheld with others, and has no reliable standard error.
    if min(map(count_smallest_class, strata.values())) >= 5:
        assert rows[name].notna().all(), f"a stratum with enough persons has no {name}"
    for stratum, predictions in strata.items():
        row = rows.loc[stratum]
        if pd.isna(row.n):
            continue
        assert_count_equal(result, row.n, len(predictions.target), f"n of {stratum}")
        is_comparable = result.training_result or result.sample.signal_features
        if is_comparable and count_smallest_class(predictions) >= 20:
            expected = predictions.compute_metric(name)
            tolerance = compute_tolerance(result, predictions, name)
            assert_within(row[name], expected, tolerance, f"{name} of {stratum}")


def count_smallest_class(predictions):
    _, first_rows = np.unique(predictions.person_indices, return_index=True)
    if predictions.values.ndim == 1:
        return len(first_rows)
    return predictions.indicators[first_rows].sum(axis=0).min()


@register_check("sites")
def check_sites_match_reference(result):
    table = result.tables["sites"]
    rows = table[table.arm == "federated"].set_index("site")
    assert_strata_match_reference(result, rows, result.sample.frame.site)


@register_check("subgroups")
def check_subgroups_match_reference(result):
    frame, table = result.sample.frame, result.tables["subgroups"].set_index("group")
    age_bands = pd.cut(frame.age, [*AGE_BANDS.values(), np.inf], right=False, labels=[*AGE_BANDS])
    assert_strata_match_reference(result, table[table.by == "sex"], frame.sex)
    assert_strata_match_reference(result, table[table.by == "age"], age_bands)


@register_check("summary")
def check_summary_matches_results(result):
    name, _ = get_primary_metric(result)
    assert_allclose(result.tables["summary"][name], result.tables["results"][name])


@register_check("equation")
def check_equation_matches_reference(result):
    """Compare the equation's predictions with those of scikit-learn's fit on all rows."""
    sample = result.sample
    if result.is_private and not sample.signal_features:
        return  # a model that is fitted on part of the persons overfits other noise
    actual = references.apply_equation(sample, result.tables["equation"])
    expected = references.predict_in_sample(sample, result.feature_names)
    # A private model has other training rows, clipped gradients and a fixed number of steps.
    scale = 1 if sample.class_names else 2 * sample.frame.target.std()
    tolerance = scale * (0.075 if result.is_private else 0.01)
    assert_within(np.sqrt(np.mean((actual - expected) ** 2)), 0, tolerance, "the RMS difference")


@register_check("equation")
def check_imputed_values_are_means(result):
    frame, equation = result.sample.frame, result.tables["equation"]
    # A private mean has noise, and is over the training persons only.
    tolerance = 0.75 if result.is_private else 1e-6
    for row in equation[equation.term.isin(FEATURE_NAMES)].itertuples():
        assert_within(row.if_missing, frame[row.term].mean(), tolerance, f"{row.term} if missing")


@register_check("importance")
def check_importance_ranks_signal_first(result):
    features, signal_features = result.tables["importance"].feature, result.sample.signal_features
    assert sorted(features) == sorted(result.feature_names)
    assert not signal_features or features.iloc[0] in signal_features


@register_check("odds_ratios")
def check_odds_ratios_match_reference(result):
    expected = references.estimate_odds_ratios(result.sample, result.feature_names)
    actual = result.tables["odds_ratios"].set_index("feature")
    assert_allclose(actual.loc[expected.index, expected.columns], expected, rtol=1e-4)
