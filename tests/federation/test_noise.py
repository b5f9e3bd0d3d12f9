"""The noise that sites add, and an empirical audit of the resulting ε."""

import numpy as np
import pytest
from scipy import stats

from fedasd.analyses.prediction.private.preprocessing import Preprocessor
from fedasd.analyses.prediction.private.training_queries import ClippedGradient, FeatureMean
from fedasd.errors import RequestRejectedError
from fedasd.federation import wire
from fedasd.federation.client import Client
from fedasd.federation.mechanisms import GaussianMechanism
from fedasd.federation.privacy import clipping
from fedasd.federation.privacy.accounting import compute_budget
from fedasd.federation.privacy.noise import sample_standard_normal
from fedasd.statistics.census import CohortCounts
from fedasd.statistics.label_sums import LabelSums
from tests.federation.private_sites import (
    SITE_NAMES,
    TABLE_LAYOUT,
    build_private_study,
    build_site,
    build_site_plan,
    generate_rows,
    remove_person,
)
from tests.support import build_session, build_table_cohort

SAMPLE_SIZE = 400_000
AUDIT_TRIAL_COUNT = 1000
AUDIT_THRESHOLD = 1.5  # in SDs of the test statistic, and chosen before any trial


def test_noise_is_standard_normal():
    samples = sample_standard_normal(bytes(32), SAMPLE_SIZE)
    assert stats.kstest(samples, "norm").pvalue > 0.01
    assert np.abs(samples).max() > 4


def test_noise_from_different_keys_is_uncorrelated():
    samples = [sample_standard_normal(key, SAMPLE_SIZE) for key in (bytes(32), bytes(31) + b"1")]
    assert abs(np.corrcoef(samples)[0, 1]) < 0.01


@pytest.mark.parametrize(
    ("site_count", "colluder_count", "group_column"), [(3, 1, None), (5, 3, None), (4, 1, "family")]
)
def test_non_colluding_sites_add_all_the_required_noise(site_count, colluder_count, group_column):
    study = build_private_study(colluders=colluder_count)
    study = study.replace_settings(data={"group": group_column})
    cohort = build_table_cohort(np.zeros((site_count, 20_000)), np.zeros(site_count))
    statistic = FeatureMean(Preprocessor(np.zeros(20_000), np.ones(20_000)))
    session = build_session(study, cohort, np.arange(site_count))
    release, entry = session.release_statistic(statistic), session.plan.get_entry(statistic)

    sensitivity, observed_sd = 2 if group_column else 1, release.total.total.std()
    required_sd = sensitivity / np.sqrt(entry.budget_weight * compute_budget(study))
    honest_fraction = (site_count - colluder_count) / site_count
    assert observed_sd * np.sqrt(honest_fraction) == pytest.approx(required_sd, rel=0.02)
    assert observed_sd == pytest.approx(release.noise_sd, rel=0.02)


@pytest.mark.parametrize(
    ("query", "noise_secret", "message"),
    [(CohortCounts(), bytes(32), "Census has no bound"), (LabelSums(), b"", "no secret")],
    ids=["unbounded query", "no secret"],
)
def test_client_rejects_a_query_that_it_cannot_add_noise_to(query, noise_secret, message):
    site = build_site(build_private_study(), TABLE_LAYOUT, np.zeros((3, 7)), np.zeros(3))
    client = Client(site, GaussianMechanism(build_site_plan(site)), noise_secret=noise_secret)
    with pytest.raises(RequestRejectedError, match=message):
        client.handle_query(query, None)


def list_audit_statistics(plan):
    """Return each step of the training statistics, which have most of the budget."""
    preprocessor = Preprocessor(np.zeros(7), np.full(7, 0.3))
    steps = range(plan.scope.study.privacy.steps)
    gradients = [ClippedGradient(preprocessor, np.ones(8), step=step) for step in steps]
    return [FeatureMean(preprocessor), *gradients]


def sum_noisy_replies(mechanism, statistic, sites, trial):
    """Return the summed integer replies of `sites` as real centres, in the run `trial`."""
    content = wire.pack_query(statistic, wire.QueryHeader("", str(trial), "", len(SITE_NAMES)))
    clients = [
        Client(site, mechanism, noise_secret=bytes([index])) for index, site in enumerate(sites)
    ]
    replies = [client.handle_query(statistic, content) for client in clients]
    return sum(wire.unpack_reply(reply)[1][0] for reply in replies)


def run_audit():
    """Return a 95% lower bound on ε, and the fraction of the charge that an outlier pays.

    Odd trials include a training person far outside the public ranges. The likelihood-ratio test
    for that person combines the statistics, and knows the other rows and one centre's noise.
    """
    study = build_private_study(steps=2)
    features, labels = generate_rows(np.random.default_rng(0), 21, 7)
    features[0], labels[0] = 100, 0
    with_outlier = build_site(study, TABLE_LAYOUT, features, labels)
    without_outlier, plan = remove_person(with_outlier, 0), build_site_plan(with_outlier)
    mechanism, scores, squared_distance = GaussianMechanism(plan), np.zeros(AUDIT_TRIAL_COUNT), 0.0
    for statistic in list_audit_statistics(plan):
        baseline, shifted = (
            clipping.compute_clipped_sum(statistic, site, plan.get_entry(statistic).population)[1]
            for site in (without_outlier, with_outlier)
        )
        if (baseline == shifted).all():
            continue
        honest_noise_sd = mechanism.compute_noise_sd(statistic) * np.sqrt(2 / len(SITE_NAMES))
        noise_sd = honest_noise_sd * clipping.get_integer_scale(statistic, study)
        shift = (shifted - baseline) / noise_sd
        squared_distance += shift @ shift
        for trial in range(AUDIT_TRIAL_COUNT):
            sites = with_outlier if trial % 2 else without_outlier, without_outlier
            total = sum_noisy_replies(mechanism, statistic, sites, trial)
            scores[trial] += shift @ (total - 2 * baseline) / noise_sd
    is_detected = scores / np.sqrt(squared_distance) > AUDIT_THRESHOLD
    false_positive_rate, true_positive_rate = (
        stats.binomtest(int(detections.sum()), len(detections)).proportion_ci(0.95)
        for detections in (is_detected[::2], is_detected[1::2])
    )
    ratio = max(true_positive_rate.low - study.privacy.delta, 1e-9) / false_positive_rate.high
    charged_cost = sum(
        mechanism.compute_cost(query).training for query in list_audit_statistics(plan)
    )
    return np.log(ratio), squared_distance / charged_cost


def test_audited_epsilon_is_below_the_declared_epsilon():
    epsilon_lower_bound, budget_fraction = run_audit()
    assert epsilon_lower_bound < 1
    assert 0.99 < budget_fraction <= 1


def test_audit_detects_a_tenfold_clip_norm(monkeypatch):
    sum_clipped = clipping._sum_clipped
    monkeypatch.setattr(
        clipping,
        "_sum_clipped",
        lambda contributions, scale, max_norm: sum_clipped(contributions, scale, 10 * max_norm),
    )
    epsilon_lower_bound, _ = run_audit()
    assert epsilon_lower_bound > 1
