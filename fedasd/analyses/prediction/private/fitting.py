"""Private fitting of one model from noisy sums: centring, scaling, and one step or many."""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from fedasd import models
from fedasd.analyses.analysis import FederationContext
from fedasd.analyses.prediction.private.one_step import PrivateFit, fit_in_one_step
from fedasd.analyses.prediction.private.preprocessing import (
    Preprocessor,
    build_smoother,
    denoise_connectivity,
    smooth_connectivity,
)
from fedasd.analyses.prediction.private.training_queries import (
    ClippedGradient,
    FeatureMean,
    FeatureSpread,
    compute_public_calibration,
)
from fedasd.analyses.prediction.thresholds import compute_overall_threshold
from fedasd.cohort import Layout
from fedasd.data.folds import PRIVATE_TEST_FRACTION
from fedasd.data.ranges import get_public_ranges
from fedasd.evaluation.noisy_queries import ScoredModel
from fedasd.families import Binomial
from fedasd.federation.session import QuerySession
from fedasd.models.batch import NO_INNER_FOLD, ModelBatch
from fedasd.statistics.shrinkage import compute_posterior_mean, denoise_missing_counts
from fedasd.statistics.standardization import SD_PER_MEAN_ABSOLUTE_DEVIATION
from fedasd.study import Study
from fedasd.training import noisy_descent

# The prior for a row's distance from the mean, as a fraction of the public radius.
PRIOR_DISPERSION, PRIOR_DISPERSION_SD = 0.5, 0.25
MIN_REFINED_NORM = 0.6
MIN_RELATIVE_DISPERSION = 0.25  # of one feature, as a fraction of the mean over the features


@dataclass(frozen=True)
class PrivateTrainingJob:
    """The inputs for fitting one private model."""

    session: QuerySession
    study: Study
    layout: Layout
    training_person_count: float  # estimated from the noisy census


def fit_private_model(
    session: QuerySession, study: Study, context: FederationContext
) -> PrivateFit:
    """Fit the model on the training persons."""
    labels, layout = context.census.labels, context.layout
    training_fraction = 1 if study.tests_every_person else 1 - PRIVATE_TEST_FRACTION
    job = PrivateTrainingJob(session, study, layout, labels.person_count * training_fraction)
    centring, counts, mean_errors = _estimate_centring(job)
    unit_norm, centring_error = _estimate_scaling(job, centring, counts), 0.0
    if study.tests_every_person:
        unit_norm, centring_error = _refine_centring(job, unit_norm, counts, mean_errors)
    scale_factor = sqrt(layout.width) if study.data.scaling == "feature" else 1.0
    preprocessor = Preprocessor(unit_norm.mean, unit_norm.inverse_scale * scale_factor)
    untrained = ModelBatch(
        fold=np.zeros(1, int),
        inner=np.array([NO_INNER_FOLD]),
        penalty=np.zeros(1),
        people=np.array([job.training_person_count]),
        mean=preprocessor.mean[None],
        inverse_scale=preprocessor.inverse_scale[None],
        weights=np.zeros((1, 0)),
        threshold=np.array([compute_overall_threshold(labels)]),
        calibration=compute_public_calibration(study),
    )
    if study.tests_every_person:
        return fit_in_one_step(
            session, untrained, labels, scale_factor, scale_factor * centring_error
        )
    if study.is_network:
        weights = _train_network(job, preprocessor)
    else:
        ((slope, shift),) = untrained.calibration
        intercepts = study.family.compute_intercepts(labels.class_counts[None])[0]
        weights = _train_linear(job, unit_norm, intercepts + (labels.mean - shift) / slope)
        # A linear model trains on smoothed rows of unit norm. Both transforms are folded into its
        # weights, so the saved model needs neither.
        if unit_norm.smoother is not None:
            smooth_connectivity(weights[:, :-1], unit_norm.smoother)
        weights[:, :-1] /= scale_factor
    return PrivateFit(ScoredModel(replace(untrained, weights=weights.reshape(1, -1))))


def _estimate_centring(job: PrivateTrainingJob) -> tuple[Preprocessor, np.ndarray, np.ndarray]:
    """Return a preprocessor that subtracts the noisy mean and divides by the public radius.

    Also return the training persons (width,) who have each feature, and the noise in its mean.
    """
    study, layout, person_count = job.study, job.layout, job.training_person_count
    low, high = get_public_ranges(study.data, layout)
    radius = np.where(high > low, high - low, 1) / 2 * np.sqrt(layout.width)
    public_scaling = Preprocessor((low + high) / 2, 1 / radius)
    query = FeatureMean(public_scaling)
    release, counts = job.session.release_statistic(query), np.full(layout.width, person_count)
    if layout.table_width:
        unit = sqrt(layout.width)
        missing_counts = denoise_missing_counts(
            unit * release.total.missing, unit * release.noise_sd
        )
        counts[: layout.table_width] -= missing_counts.clip(
            max=person_count - min(unit * release.noise_sd, person_count / 2)
        )
    mean = public_scaling.mean + radius * release.total.total / counts
    smoother = None
    if layout.form == "table":
        mean = mean.clip(low, high)
    elif layout.form == "connectivity":
        noise_sd = radius[0] * release.noise_sd / person_count
        mean = denoise_connectivity(mean, noise_sd, layout.side)
        if study.data.scaling == "shared" and not study.is_network:
            smoother = build_smoother(mean, layout.side)
    return (
        Preprocessor(mean, public_scaling.inverse_scale, smoother),
        counts,
        radius * release.noise_sd / counts,
    )


def _estimate_scaling(
    job: PrivateTrainingJob, centring: Preprocessor, counts: np.ndarray
) -> Preprocessor:
    """Rescale `centring` so that the L2 norm of a row is about 1."""
    query, sqrt_width = FeatureSpread(centring), np.sqrt(len(centring.mean))
    norm_factor = SD_PER_MEAN_ABSOLUTE_DEVIATION * sqrt_width / job.training_person_count
    dispersions = job.session(query).total * norm_factor * job.training_person_count / counts
    noise_sd = job.session.compute_noise_sd(query) * norm_factor
    mean_noise_sd = noise_sd / sqrt_width
    scale = compute_posterior_mean(
        dispersions.mean(), mean_noise_sd, PRIOR_DISPERSION, PRIOR_DISPERSION_SD
    )
    scale = max(scale, mean_noise_sd, 1e-3)
    if job.study.data.scaling == "feature":
        # Only the variance between features that clearly exceeds the noise is treated as real.
        between_sd = np.sqrt(max(dispersions.var() - noise_sd**2 * (1 + 3 / sqrt_width), 0))
        feature_scales = compute_posterior_mean(dispersions, noise_sd, scale, between_sd)
        scale = np.maximum(feature_scales, MIN_RELATIVE_DISPERSION * scale)
    return replace(centring, inverse_scale=centring.inverse_scale / scale)


def _refine_centring(
    job: PrivateTrainingJob, preprocessor: Preprocessor, counts: np.ndarray, mean_errors: np.ndarray
) -> tuple[Preprocessor, float]:
    """Measure the means again, with noise in proportion to the spread and not to the ranges.

    Also return the typical error that remains in a scaled feature's mean.
    """
    release = job.session.release_statistic(FeatureMean(preprocessor, step=1))
    noise_sds, prior_sds = release.noise_sd / counts, mean_errors * preprocessor.inverse_scale
    shifts = compute_posterior_mean(release.total.total / counts, noise_sds, 0, prior_sds)
    errors = noise_sds * prior_sds / np.hypot(noise_sds, prior_sds)
    # The spread was measured about the old means, and so included the shifts.
    norm = sqrt(max(1 - shifts @ shifts, MIN_REFINED_NORM**2))
    low, high = get_public_ranges(job.study.data, job.layout)
    mean = (preprocessor.mean + shifts / preprocessor.inverse_scale).clip(low, high)
    return Preprocessor(mean, preprocessor.inverse_scale / norm), float(errors.mean() / norm)


def _train_linear(
    job: PrivateTrainingJob, preprocessor: Preprocessor, intercepts: np.ndarray
) -> np.ndarray:
    """Run noisy gradient descent, and return the weights (outputs, width + 1)."""
    step_count, width = job.study.privacy.step_count, job.layout.width
    person_count = job.training_person_count
    intercept_feature = noisy_descent.compute_intercept_feature(width)
    initial_weights = np.zeros((len(intercepts), width + 1))
    initial_weights[:, -1] = intercepts / intercept_feature
    noise_sd = (
        job.session.compute_noise_sd(ClippedGradient(preprocessor, initial_weights)) / person_count
    )
    rate = noisy_descent.compute_linear_rate(noise_sd, step_count, width)
    rate *= Binomial.curvature / job.study.family.curvature

    def query_gradient(step: int, weights: np.ndarray) -> np.ndarray:
        query = ClippedGradient(preprocessor, weights, intercept_feature, step=step)
        return job.session(query).total / person_count

    weights = noisy_descent.run_gradient_descent(
        query_gradient, initial_weights.ravel(), step_count, rate
    ).reshape(initial_weights.shape)
    weights[:, -1] *= intercept_feature
    return weights


def _train_network(job: PrivateTrainingJob, preprocessor: Preprocessor) -> np.ndarray:
    """Run Adam on noisy gradients, and return the weights (size,). Buffers stay frozen."""
    privacy, learner = job.study.privacy, models.build_learner(job.study, job.layout)
    parameters, buffers = np.split(learner.create_initial_weights(), [learner.parameter_count])

    def append_buffers(parameters: np.ndarray) -> np.ndarray:
        return np.concatenate([parameters, buffers], dtype=np.float32)

    def query_gradient(step: int, parameters: np.ndarray) -> np.ndarray:
        query = ClippedGradient(preprocessor, append_buffers(parameters), step=step)
        return job.session(query).total

    parameters = noisy_descent.run_adam(
        query_gradient, parameters, privacy.step_count, privacy.rate
    )
    return append_buffers(parameters)
