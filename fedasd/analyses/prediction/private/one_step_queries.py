"""The statistics of a private linear model that is fitted in one step."""

from dataclasses import dataclass
from math import sqrt

import numpy as np

from fedasd.analyses.prediction.private.training_queries import PreprocessedStatistic
from fedasd.evaluation.noisy_queries import ModelStatistic, declare_row_bounds
from fedasd.federation.parameters import (
    POSITIVE_FLOAT_SPEC,
    ArraySpec,
    FloatSpec,
    ParameterSpecs,
    QueryScope,
)
from fedasd.federation.site import Site
from fedasd.models.influence import RowBounds

# The weights of the sums in `LinearMoments`. That of the products with the targets is 1.
MEAN_WEIGHT, TARGET_WEIGHT, COUNT_WEIGHT, MAX_GRAM_WEIGHT = 0.3, 0.3, 0.1, 0.8


@dataclass(frozen=True)
class LinearTotals:
    """Weighted sums, with the features and the centred targets in units of their limits."""

    products: np.ndarray  # (outputs, width)
    features: np.ndarray  # (width,), times MEAN_WEIGHT
    targets: np.ndarray  # (outputs,): not weighted, times TARGET_WEIGHT
    weight: np.ndarray  # (1,), times COUNT_WEIGHT
    gram: np.ndarray  # the upper triangle, with √2 on each product of two features, or nothing


@dataclass(frozen=True)
class LinearMoments(PreprocessedStatistic[LinearTotals], wire_name="LinearMoments"):
    """Each feature's product with the label and, where the noise allows, with every other
    feature."""

    bounds: RowBounds
    calibration: np.ndarray  # (1, 2): the SD and the mean of a continuous label
    gram_weight: float

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield from declare_row_bounds("bounds", scope.study)
        yield "calibration", ArraySpec((1, 2))
        yield "gram_weight", FloatSpec(0, MAX_GRAM_WEIGHT)

    def parts(self, site: Site, rows: np.ndarray) -> LinearTotals:
        bounds, labels = self.bounds, site.cohort.outcome[rows]
        features = np.ascontiguousarray(self.preprocessor.transform_rows(site, rows))
        weights = bounds.compute_weights(features) / self.unit
        features = features / bounds.feature_limit
        targets = site.study.family.compute_targets(labels, self.calibration)[0].T
        targets = bounds.centre_targets(targets) / bounds.target_limit
        first, second, pair_weights = self.list_feature_pairs()
        return LinearTotals(
            targets[:, :, None] * (weights * features)[:, None],
            MEAN_WEIGHT * weights * features,
            TARGET_WEIGHT * targets / self.unit,
            COUNT_WEIGHT * weights,
            (weights * features)[:, first] * features[:, second] * pair_weights,
        )

    @property
    def unit(self) -> float:
        """The largest norm of a row's terms, by which they are divided."""
        return sqrt(1 + MEAN_WEIGHT**2 + TARGET_WEIGHT**2 + COUNT_WEIGHT**2 + self.gram_weight**2)

    def list_feature_pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the two features' indices and the weight of each value of `LinearTotals.gram`."""
        first, second = np.triu_indices(len(self.preprocessor.mean) * (self.gram_weight > 0))
        return first, second, self.gram_weight * np.where(first == second, 1, sqrt(2))


@dataclass(frozen=True)
class SpreadTotal:
    """One number."""

    total: np.ndarray


@dataclass(frozen=True)
class OutputSpread(ModelStatistic[SpreadTotal], wire_name="OutputSpread"):
    """One number: how widely the model's scores vary, to calibrate it."""

    typical_norm: float

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "typical_norm", POSITIVE_FLOAT_SPEC

    def parts(self, site: Site, rows: np.ndarray) -> SpreadTotal:
        slope, intercept = self.model.batch.calibration[0]
        outputs = (
            self.model.compute_outputs(site, rows).reshape(len(rows), -1) - intercept
        ) / slope
        return SpreadTotal(compress_squares((outputs**2).sum(axis=1) / self.typical_norm**2))


def compress_squares(squares: np.ndarray) -> np.ndarray:
    """Map 0, 1 and infinity to -1, 0 and 1."""
    return 1 - 2 / (1 + squares)
