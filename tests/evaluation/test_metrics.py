"""Every family's metrics against scikit-learn, and their intervals against a jackknife."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score

from fedasd.cohort import CLIENT_COUNT
from fedasd.evaluation.local import compute_local_metrics
from fedasd.families import FAMILY_TYPES
from fedasd.families.metrics import HeldOutPredictions, get_metric_names
from tests.evaluation.support import (
    assert_metrics_match_references,
    build_study,
    compute_reference_metrics,
    evaluate_outputs,
    generate_predictions,
    get_strata,
    stack_scores,
)

PERSON_COUNT = 240


@dataclass
class EvaluatedRows:
    """Two arms' outputs for persons with 1 to 5 similar rows each, and their evaluation."""

    outcome: str
    labels: np.ndarray
    arm_outputs: dict[str, np.ndarray]
    person_ids: np.ndarray

    def __post_init__(self):
        self.family = build_study(self.outcome).family
        self.site_indices, sex = self.person_ids % 2, self.person_ids // 2 % 2
        age = np.where(np.arange(len(self.labels)) % 3, 8.0, 14.0)  # persons are in both bands
        arguments = self.outcome, self.labels, self.arm_outputs, self.site_indices
        covariates = {"sex": sex * 1.0, "age": age}
        self.report = evaluate_outputs(*arguments, groups=self.person_ids, covariates=covariates)
        self.row_masks = {
            ("overall", ""): np.ones(len(self.labels), bool),
            ("site", "client 1"): self.site_indices == 1,
            ("sex", "male"): sex == 1,
            ("age", "6 to 11"): age == 8,
        }

    def select_predictions(self, row_mask):
        scores = np.stack([stack_scores(values[row_mask]) for values in self.arm_outputs.values()])
        return HeldOutPredictions.from_scores(
            scores, self.labels[row_mask], self.person_ids[row_mask]
        )

    def list_jackknife_masks(self, row_mask):
        """Return `row_mask` without each of its persons in turn."""
        person_ids = np.unique(self.person_ids[row_mask])
        return row_mask & (self.person_ids != person_ids[:, None])


@pytest.fixture(scope="module", params=FAMILY_TYPES)
def rows(request):
    rng = np.random.default_rng(0)
    labels, outputs = generate_predictions(request.param, rng, PERSON_COUNT)
    person_ids = rng.permutation(np.arange(PERSON_COUNT).repeat(rng.integers(1, 6, PERSON_COUNT)))
    outputs, noise_sd = outputs[person_ids], outputs.std()
    arm_outputs = {
        "federated": outputs + rng.normal(0, 0.1 * noise_sd, outputs.shape),
        "local": outputs + rng.normal(0, noise_sd, outputs.shape),
    }
    return EvaluatedRows(request.param, labels[person_ids], arm_outputs, person_ids)


@pytest.fixture(params=[("overall", ""), ("site", "client 1"), ("sex", "male"), ("age", "6 to 11")])
def stratum(request):
    return request.param


def assert_width_matches_jackknife(interval, replicates, name):
    expected = np.sqrt((len(replicates) - 1) * np.var(replicates))
    assert (interval[2] - interval[1]) / (2 * 1.96) == pytest.approx(expected, rel=0.08), name


def test_every_stratum_metric_has_a_reference(rows):
    references = compute_reference_metrics(rows.outcome, rows.labels, rows.arm_outputs["local"])
    assert tuple(references) == get_metric_names(rows.family.stratum_metrics)


def test_metrics_match_scikit_learn(rows, stratum):
    (grouping, group), row_mask = stratum, rows.row_masks[stratum]
    record = dict(get_strata(rows.report, grouping)[group])
    assert record.pop("n") == row_mask.sum()
    assert_metrics_match_references(
        {name: interval[0] for name, interval in record.items()},
        rows.outcome,
        rows.labels[row_mask],
        rows.arm_outputs["federated"][row_mask],
        tolerance_factor=0.3 if grouping == "overall" else 1,
    )


def test_within_site_metric_matches_scikit_learn(rows):
    labels, outputs = rows.labels, rows.arm_outputs["local"]
    if rows.outcome == "continuous":
        frame = pd.DataFrame({"label": labels, "output": outputs})
        centred = frame - frame.groupby(rows.site_indices).transform("mean")
        expected = pytest.approx(r2_score(centred.label, centred.output))
    else:  # the two sites have equally many persons
        aucs = [
            compute_reference_metrics(rows.outcome, labels[row_mask], outputs[row_mask])["auc"]
            for row_mask in (rows.site_indices == 0, rows.site_indices == 1)
        ]
        expected = pytest.approx(np.mean(aucs), abs=5e-4)
    record = rows.report.build_arm_records()["local"]
    assert record[rows.family.within_site_metric.name][0] == expected


def test_intervals_match_a_jackknife_over_persons(rows, stratum):
    grouping, group = stratum
    is_overall = grouping == "overall"
    metrics = rows.family.pooled_metrics if is_overall else rows.family.stratum_metrics
    replicates = [
        compute_local_metrics(rows.family, rows.select_predictions(row_mask), metrics)
        for row_mask in rows.list_jackknife_masks(rows.row_masks[stratum])
    ]
    for name in get_metric_names(metrics):
        federated, local = np.transpose([values[name] for values in replicates])
        interval = get_strata(rows.report, grouping)[group][name]
        assert_width_matches_jackknife(interval, federated, name)
        if is_overall:
            difference = get_strata(rows.report, "lead", "local")[""][name]
            assert_width_matches_jackknife(difference, federated - local, name)


def test_within_site_interval_matches_a_jackknife_over_persons(rows):
    def compute_terms(row_mask):
        return np.array(rows.family.compute_within_site_terms(rows.select_predictions(row_mask)))

    replicates, name = [], rows.family.within_site_metric.name
    for site_mask in (rows.site_indices == 0, rows.site_indices == 1):
        other_terms = compute_terms(~site_mask)
        for row_mask in rows.list_jackknife_masks(site_mask):
            numerators, denominators = compute_terms(row_mask) + other_terms
            replicates.append(numerators[0] / denominators[0])
    interval = rows.report.build_arm_records()["federated"][name]
    assert_width_matches_jackknife(interval, replicates, name)


@pytest.mark.parametrize("outcome", ["binary", "continuous"])
def test_person_at_several_clients_is_one_cluster(outcome):
    labels, outputs = generate_predictions(outcome, np.random.default_rng(0), 40)
    person_ids, site_indices = np.tile(np.arange(40), 4), np.arange(4).repeat(40)
    arguments = outcome, labels[person_ids], {"federated": outputs[person_ids]}
    covariates = {CLIENT_COUNT: np.full(160, 4.0)}
    split = evaluate_outputs(*arguments, site_indices, groups=person_ids, covariates=covariates)
    pooled = evaluate_outputs(*arguments, 0 * site_indices, groups=person_ids)
    assert split.details["tested_people"] == 40
    actual, expected = (report.build_arm_records()["federated"] for report in (split, pooled))
    for metric in build_study(outcome).family.stratum_metrics:
        np.testing.assert_allclose(actual[metric.name], expected[metric.name], atol=1e-6)
