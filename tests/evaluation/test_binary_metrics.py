"""The metrics, intervals and curves of a binary label, compared with independent references."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit, logit
from sklearn import metrics
from sklearn.calibration import calibration_curve
from statsmodels.stats.meta_analysis import combine_effects
from statsmodels.stats.proportion import proportion_confint

from fedasd.evaluation.heterogeneity import estimate_heterogeneity
from fedasd.families import Binomial
from tests.evaluation.support import build_scored_session, evaluate_outputs, get_strata

ROW_COUNT, SITE_COUNT = 500, 7
INTERVAL_SIGNS = np.array([0, -1, 1])


def evaluate_logits(labels, arm_logits, site_count=SITE_COUNT, **cohort_fields):
    site_indices = cohort_fields.get("groups", np.arange(len(labels))) % site_count
    return evaluate_outputs("binary", labels, arm_logits, site_indices, **cohort_fields)


def compute_delong_by_site(site_indices, labels, logits):
    """Return each site's AUC and DeLong's variance, from all pairs of rows."""
    aucs, variances = [], []
    for row_mask in site_indices == np.arange(SITE_COUNT)[:, None]:
        is_ordered = logits[row_mask & labels][:, None] > logits[row_mask & ~labels]
        placements = is_ordered.mean(axis=0), is_ordered.mean(axis=1)
        aucs.append(is_ordered.mean())
        variances.append(sum(values.var(ddof=1) / len(values) for values in placements))
    return np.array(aucs), np.array(variances)


@pytest.fixture(scope="module")
def scored_rows():
    rng = np.random.default_rng(0)
    labels = rng.random(ROW_COUNT) < 0.3
    logits = 1.5 * labels - 1 + rng.standard_normal(ROW_COUNT)
    return labels, {"federated": logits, "local": logits + rng.standard_normal(ROW_COUNT)}


@pytest.fixture(scope="module")
def arm_records(scored_rows):
    return evaluate_logits(*scored_rows).build_arm_records()


@pytest.fixture(scope="module")
def heterogeneous_rows():
    rng = np.random.default_rng(2)
    site_indices = np.arange(1400) % SITE_COUNT
    labels = rng.random(1400) < 0.2 + 0.1 * site_indices
    logits = labels * (0.3 + 0.3 * site_indices) + site_indices - 3 + rng.standard_normal(1400)
    return site_indices, labels, {"federated": logits, "local": logits + rng.standard_normal(1400)}


def test_accuracy_has_wilsons_interval(scored_rows, arm_records):
    labels, arm_logits = scored_rows
    correct_count = (labels == (arm_logits["federated"] >= 0)).sum()
    expected = proportion_confint(correct_count, ROW_COUNT, method="wilson")
    assert arm_records["federated"]["accuracy"][1:] == pytest.approx(expected)


def test_calibration_slope_and_intercept_match_statsmodels(scored_rows, arm_records):
    labels, logits = scored_rows[0], scored_rows[1]["local"]
    family = sm.families.Binomial()
    models = {
        "calibration_slope": sm.GLM(labels, sm.add_constant(logits), family),
        "calibration_intercept": sm.GLM(labels, np.ones(ROW_COUNT), family, offset=logits),
    }
    for name, model in models.items():
        fit = model.fit(cov_type="HC0")
        expected = [fit.params[-1], *fit.conf_int()[-1]]
        assert arm_records["local"][name] == pytest.approx(expected, abs=2e-3)


def test_net_benefit_matches_its_definition(scored_rows, arm_records):
    labels, arm_logits = scored_rows
    is_referred = expit(arm_logits["local"]) >= 0.2
    expected = np.mean(is_referred & labels) - np.mean(is_referred & ~labels) * 0.2 / 0.8
    assert arm_records["local"]["net_benefit"][9] == pytest.approx(expected, abs=2e-3)


def test_stored_roc_curve_matches_scikit_learn(scored_rows, arm_records):
    labels, arm_logits = scored_rows
    false_positive_rate, true_positive_rate, _ = metrics.roc_curve(labels, arm_logits["local"])
    expected = np.interp(np.linspace(0, 1, 101), false_positive_rate, true_positive_rate)
    assert arm_records["local"]["roc"] == pytest.approx(expected, abs=0.02)


def test_stored_calibration_curve_matches_scikit_learn(scored_rows, arm_records):
    labels, arm_logits = scored_rows
    observed, predicted = calibration_curve(labels, expit(arm_logits["local"]), n_bins=10)
    curve = arm_records["local"]["calibration"]
    assert [point["observed"] for point in curve] == pytest.approx(observed, abs=0.02)
    assert [point["predicted"] for point in curve] == pytest.approx(predicted, abs=0.005)


def test_auc_difference_has_delongs_paired_interval(scored_rows, arm_records):
    labels, arm_logits = scored_rows
    differences = np.subtract(
        *((logits[labels][:, None] > logits[~labels]) * 1.0 for logits in arm_logits.values())
    )
    placements = differences.mean(axis=0), differences.mean(axis=1)
    standard_error = np.sqrt(sum(values.var() / len(values) for values in placements))
    expected = differences.mean() + 1.96 * standard_error * INTERVAL_SIGNS
    assert arm_records["local"]["lead"]["auc"] == pytest.approx(expected, abs=3e-4)


def test_accuracy_difference_has_mcnemars_paired_interval(scored_rows, arm_records):
    labels, arm_logits = scored_rows
    differences = np.subtract(*(((logits >= 0) == labels) * 1.0 for logits in arm_logits.values()))
    expected = differences.mean() + 1.96 * differences.std() / ROW_COUNT**0.5 * INTERVAL_SIGNS
    assert arm_records["local"]["lead"]["accuracy"] == pytest.approx(expected, abs=1e-5)


def test_duplicated_rows_do_not_narrow_an_interval(scored_rows, arm_records):
    labels, arm_logits = scored_rows
    duplicated_logits = {arm: np.tile(logits, 4) for arm, logits in arm_logits.items()}
    person_ids = np.tile(np.arange(ROW_COUNT), 4)
    report = evaluate_logits(np.tile(labels, 4), duplicated_logits, groups=person_ids)
    actual, expected = report.build_arm_records()["local"], arm_records["local"]
    for name in ("accuracy", "auc"):
        assert actual[name] == pytest.approx(expected[name])
        assert actual["lead"][name] == pytest.approx(expected["lead"][name])


def test_within_site_auc_is_the_mean_of_the_site_aucs(heterogeneous_rows):
    site_indices, labels, arm_logits = heterogeneous_rows
    aucs, variances = compute_delong_by_site(site_indices, labels, arm_logits["local"])
    records = evaluate_logits(labels, arm_logits).build_arm_records()
    value, low, high = records["local"]["auc_within_site"]
    assert value == pytest.approx(aucs.mean(), abs=5e-4)
    assert high - low == pytest.approx(2 * 1.96 * variances.sum() ** 0.5 / SITE_COUNT, rel=0.02)
    difference, difference_low, difference_high = records["local"]["lead"]["auc_within_site"]
    assert difference == pytest.approx(records["federated"]["auc_within_site"][0] - value)
    assert 0 < difference_high - difference_low < high - low


def test_heterogeneity_matches_statsmodels(heterogeneous_rows):
    site_indices, labels, arm_logits = heterogeneous_rows
    aucs, variances = compute_delong_by_site(site_indices, labels, arm_logits["federated"])
    expected = combine_effects(logit(aucs), variances / (aucs * (1 - aucs)) ** 2, method_re="dl")
    standard_error = np.sqrt(expected.tau2 + expected.sd_eff_w_re**2)
    offsets = stats.t.ppf(0.975, SITE_COUNT - 2) * standard_error * INTERVAL_SIGNS
    session = build_scored_session("binary", labels, arm_logits, site_indices)
    actual = estimate_heterogeneity(session, "federated")
    assert expected.i2 > 0.5
    assert actual["i2"] == pytest.approx(expected.i2, abs=2e-3)
    assert actual["new_site"] == pytest.approx(expit(expected.mean_effect_re + offsets), abs=2e-3)


def test_sites_and_subgroups_have_the_intervals_of_their_rows_alone(heterogeneous_rows):
    site_indices, labels, arm_logits = heterogeneous_rows
    row_mask = site_indices == 3
    report = evaluate_logits(labels, arm_logits, covariates={"sex": row_mask * 1.0})
    subset = evaluate_logits(labels[row_mask], {"federated": arm_logits["federated"][row_mask]})
    expected = subset.build_arm_records()["federated"]
    for record in (get_strata(report, "site")["client 3"], get_strata(report, "sex")["male"]):
        for metric in Binomial.stratum_metrics:
            assert record[metric.name] == pytest.approx(expected[metric.name], abs=2e-3)
