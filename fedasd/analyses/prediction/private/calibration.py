"""Calibrating a private model on its training persons."""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from fedasd.analyses.prediction.thresholds import should_use_prevalence_threshold
from fedasd.evaluation.noisy import PrivateTest, ValueDistribution, build_overall_statistic
from fedasd.evaluation.noisy_queries import HeldOutTerms, ScoredModel
from fedasd.families.calibration import fit_platt_scaling
from fedasd.families.noisy_terms import compute_bin_midpoints
from fedasd.federation.session import QuerySession
from fedasd.statistics.label_sums import LabelSummary

MIN_SIGNAL_TO_NOISE = 4  # of a count that is calibrated on
MIN_COVERED_FRACTION = 0.8  # of the training persons, in bins that are calibrated on
MIN_BIN_COUNT = 3
QUANTILE_COUNT = 100
# A linear model's steps stop before it overfits, so it needs less correction than a network.
MIN_LINEAR_SLOPE, MIN_NETWORK_SLOPE = 0.5, 0.1


@dataclass(frozen=True)
class TrainingScores(HeldOutTerms, wire_name="TrainingScores"):
    """Training people by class and score, in wide bins, to calibrate the model."""


def calibrate_model(session: QuerySession, test: PrivateTest, labels: LabelSummary) -> PrivateTest:
    """Correct the bias that clipping leaves in the scores.

    The training counts overstate the model's performance, so its slope is never raised. If they
    are too noisy, only a rare class's intercept is corrected, since its threshold depends on it.
    """
    statistic = TrainingScores(**vars(build_overall_statistic(session, test)))
    release = session.release_statistic(statistic)
    histogram, min_count = release.total.terms, MIN_SIGNAL_TO_NOISE * release.noise_sd
    bin_totals = histogram.sum(axis=0)
    is_usable = bin_totals > min_count
    if (
        histogram.sum(axis=1).min() <= min_count * np.sqrt(len(bin_totals))
        or is_usable.sum() < MIN_BIN_COUNT
        or bin_totals[is_usable].sum() < MIN_COVERED_FRACTION * bin_totals.sum()
    ):
        return _match_prevalence(test, labels) if should_use_prevalence_threshold(labels) else test
    min_slope = MIN_NETWORK_SLOPE if session.plan.scope.study.is_network else MIN_LINEAR_SLOPE
    midpoints = compute_bin_midpoints(statistic.edges[0])
    slope, intercept = fit_platt_scaling(
        histogram[:, is_usable].clip(min=0), midpoints[is_usable], (min_slope, 1.0)
    )
    return _apply_calibration(test, slope, intercept)


def _match_prevalence(test: PrivateTest, labels: LabelSummary) -> PrivateTest:
    """Shift the scores, which are taken to be normal, so that their mean risk is the prevalence."""
    quantiles = np.array(NormalDist().quantiles(QUANTILE_COUNT + 1))
    scores = test.distribution.centres + test.distribution.sds * quantiles
    histogram = np.outer(labels.class_counts, np.ones(QUANTILE_COUNT))
    return _apply_calibration(test, *fit_platt_scaling(histogram, scores, (1.0, 1.0)))


def _apply_calibration(test: PrivateTest, slope: float, intercept: float) -> PrivateTest:
    model = ScoredModel(replace(test.model.batch, calibration=np.array([[slope, intercept]])))
    centres, sds = test.distribution.centres, test.distribution.sds
    distribution = ValueDistribution(slope * centres + intercept, slope * sds)
    return replace(test, model=model, distribution=distribution)
