"""The test of the label against the site, compared with scipy."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedasd.evaluation.site_confounding import (
    BASELINE_SIGNIFICANCE_LEVEL,
    check_sites,
    compute_chi_squared,
    estimate_site_effect,
)
from fedasd.families import FAMILY_TYPES
from fedasd.statistics.label_sums import LabelSummary, encode_labels, summarize_labels
from tests.evaluation.support import build_scored_session, build_study, generate_predictions

SITE_COUNT = 4


def generate_labels(outcome, site_effect, row_count=400):
    """Return sorted labels and site indices, which are balanced but for `site_effect` of rows."""
    rng = np.random.default_rng(1)
    labels = np.sort(generate_predictions(outcome, rng, row_count)[0])
    ordered_sites = (SITE_COUNT * (np.arange(row_count) / row_count) ** 2).astype(int)
    is_ordered = rng.random(row_count) < site_effect
    return labels, np.where(is_ordered, ordered_sites, np.arange(row_count) % SITE_COUNT)


def sum_labels_by_site(study, labels, site_indices):
    """Return the `LabelSummary` and the totals (sites, weights)."""
    site_totals = np.eye(SITE_COUNT)[site_indices].T @ encode_labels(study, labels)[0]
    return LabelSummary.from_labels(study, labels), site_totals


def check_labels(outcome, labels, site_indices, rows_per_person=1.0):
    session = build_scored_session(outcome, labels, {}, site_indices)
    return check_sites(session, summarize_labels(session), rows_per_person, None)


@pytest.mark.parametrize("outcome", ["binary", "multiclass"])
def test_classes_have_pearsons_statistic_and_p_value(outcome):
    labels, site_indices = generate_labels(outcome, 0.15)
    summary, site_totals = sum_labels_by_site(build_study(outcome), labels, site_indices)
    expected = stats.chi2_contingency(pd.crosstab(site_indices, labels), correction=False)
    assert compute_chi_squared(site_totals, summary.moments) == pytest.approx(expected.statistic)
    assert estimate_site_effect(summary, site_totals).p_value == pytest.approx(expected.pvalue)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e6, 1), (0, 1e-6)])
def test_continuous_label_has_the_between_site_sum_of_squares_of_anova(offset, scale):
    labels, site_indices = generate_labels("continuous", 0.15)
    f_value = stats.f_oneway(*(labels[site_indices == index] for index in range(SITE_COUNT)))[0]
    between_to_within = f_value * (SITE_COUNT - 1) / (len(labels) - SITE_COUNT)
    expected = len(labels) * between_to_within / (1 + between_to_within)
    study, labels = build_study("continuous"), offset + scale * labels
    summary, site_totals = sum_labels_by_site(study, labels, site_indices)
    assert compute_chi_squared(site_totals, summary.moments) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("outcome", FAMILY_TYPES)
@pytest.mark.parametrize("site_effect", [0, 0.5])
def test_sites_warn_only_if_they_predict_the_label(outcome, site_effect):
    result = check_labels(outcome, *generate_labels(outcome, site_effect))
    assert result.is_label_site_dependent == bool(site_effect)
    assert ["site alone explains" in text for text in result.warnings] == [True] * bool(site_effect)


@pytest.mark.parametrize("outcome", FAMILY_TYPES)
def test_duplicated_rows_do_not_change_the_result(outcome):
    labels, site_indices = generate_labels(outcome, 0.5)
    duplicated = check_labels(outcome, labels.repeat(4), site_indices.repeat(4), 4.0)
    assert duplicated == check_labels(outcome, labels, site_indices)


@pytest.mark.parametrize("clients", ["sites", 3])
def test_few_persons_with_many_rows_cause_no_warning(run_study, clients):
    """The sites' persons have the same labels, but five positives at one site have 12 rows each."""
    person_ids = np.append(np.arange(200), np.repeat([1, 3, 5, 7, 9], 11))
    features = np.random.default_rng(0).standard_normal(len(person_ids))
    frame = pd.DataFrame(
        {"id": person_ids, "site": person_ids // 50, "label": person_ids % 2, "x0": features}
    )
    columns = {"data__features": ["x0"], "data__id": "id", "data__site": "site"}
    run = run_study("behavioral", frame, clients, training__method="exact", **columns)
    (point,) = run.record["points"]
    assert point["persons"] == 200
    assert not [text for text in point["cautions"] if "site alone" in text]


@pytest.mark.parametrize("outcome", FAMILY_TYPES)
def test_false_positive_rate_is_nominal_with_repeated_persons(outcome):
    study, rng, p_values = build_study(outcome), np.random.default_rng(0), []
    for _ in range(300):
        person_ids = np.arange(200).repeat(row_counts := rng.geometric(0.4, 200))
        design_effect = row_counts @ row_counts / row_counts.sum()
        labels = generate_predictions(outcome, rng, 200)[0][person_ids]
        summary, site_totals = sum_labels_by_site(study, labels, person_ids % SITE_COUNT)
        p_values.append(estimate_site_effect(summary, site_totals, design_effect).p_value)
    assert 0.02 < np.mean(np.less(p_values, BASELINE_SIGNIFICANCE_LEVEL)) < 0.1
