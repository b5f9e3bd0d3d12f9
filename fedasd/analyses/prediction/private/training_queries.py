"""The private queries over the training population that fit the model."""

from dataclasses import dataclass

import numpy as np

from fedasd import models
from fedasd.analyses.prediction.private.preprocessing import Preprocessor
from fedasd.data.ranges import get_label_range
from fedasd.federation.parameters import ArraySpec, FloatSpec, OneOf, ParameterSpecs, QueryScope
from fedasd.federation.query import Reply
from fedasd.federation.site import Site
from fedasd.federation.statistic import Statistic
from fedasd.study import Study

# A row's norm is about 1, so this clips a linear model's residual at about 0.4.
LINEAR_CLIP_NORM, NETWORK_CLIP_NORM = 0.4, 1.0


def compute_public_calibration(study: Study) -> np.ndarray:
    """Return the initial calibration (1, 2), which maps [-1, 1] to a continuous label's range."""
    low, high = get_label_range(study.data)
    return study.family.compute_calibration(
        np.array([(low + high) / 2]), np.array([(high - low) / 2])
    )


@dataclass(frozen=True)
class VectorSum:
    """A sum with one value per feature or per weight."""

    total: np.ndarray


@dataclass(frozen=True)
class PreprocessedStatistic(Statistic[Reply]):
    """A statistic of rows that are centred, scaled and perhaps smoothed by released values."""

    preprocessor: Preprocessor

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        layout = scope.layout
        yield "preprocessor.mean", ArraySpec((layout.width,))
        yield "preprocessor.inverse_scale", ArraySpec((layout.width,))
        if layout.form == "connectivity":
            yield "preprocessor.smoother", ArraySpec((layout.side, layout.side), is_optional=True)
        else:
            yield "preprocessor.smoother", OneOf([None])


@dataclass(frozen=True)
class FeatureTotals:
    """Sums over the training persons."""

    total: np.ndarray  # (width,)
    # (table's width,): 1 over the root of the width for each missing value, which takes its place
    # in the row's norm.
    missing: np.ndarray


@dataclass(frozen=True)
class FeatureMean(PreprocessedStatistic[FeatureTotals], wire_name="FeatureMean"):
    """Each feature's sum over the training people and how many lack it, to centre it."""

    def parts(self, site: Site, rows: np.ndarray) -> FeatureTotals:
        layout = site.cohort.layout
        is_missing = np.isnan(site.cohort.features[rows, : layout.table_width])
        features = self.preprocessor.transform_rows(site, rows)
        return FeatureTotals(features, is_missing / layout.width**0.5)


@dataclass(frozen=True)
class FeatureSpread(PreprocessedStatistic[VectorSum], wire_name="FeatureSpread"):
    """Each feature's summed distance from its mean, to scale it."""

    def parts(self, site: Site, rows: np.ndarray) -> VectorSum:
        return VectorSum(np.abs(self.preprocessor.transform_rows(site, rows)))


@dataclass(frozen=True)
class ClippedGradient(PreprocessedStatistic[VectorSum], wire_name="ClippedGradient"):
    """The gradient of the loss, once for each step of training."""

    weights: np.ndarray  # (size,)
    intercept_feature: float = 1.0  # the constant that a linear model's intercept multiplies

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "weights", ArraySpec((models.build_learner(scope.study, scope.layout).weight_count,))
        yield "intercept_feature", FloatSpec()

    def person_bound(self, study: Study) -> float:
        return NETWORK_CLIP_NORM if study.is_network else LINEAR_CLIP_NORM

    def parts(self, site: Site, rows: np.ndarray) -> VectorSum:
        study, features = site.study, self.preprocessor.transform_rows(site, rows)
        learner = models.build_learner(study, site.cohort.layout)
        calibration = compute_public_calibration(study)
        targets = learner.family.compute_targets(site.cohort.outcome[rows], calibration)[0].T
        if study.is_network:
            return VectorSum(learner.compute_row_gradients(features, targets, self.weights))
        output_scales = np.append(np.ones(features.shape[1]), self.intercept_feature)
        scales = np.tile(output_scales, learner.family.output_count)
        gradients = learner.compute_row_gradients(features, targets, self.weights * scales)
        return VectorSum(gradients * scales)

    def progress(self, study: Study, exchanges: int) -> tuple[str, float]:
        steps = study.privacy.step_count
        return f"private step {self.step + 1} of {steps}", 0.8 * self.step / steps
