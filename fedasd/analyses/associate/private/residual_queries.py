"""The statistics of a private `associate` that sum what the site and the terms leave."""

from dataclasses import dataclass
from functools import partial
from math import sqrt

import numpy as np

from fedasd.analyses.associate.private.design_queries import FeatureStatistic, compute_row_norms
from fedasd.federation.parameters import POSITIVE_FLOAT_SPEC, ArraySpec, ParameterSpecs, QueryScope
from fedasd.federation.query import Reply
from fedasd.federation.site import Site
from fedasd.study import Study
from fedasd.tabulation import average_by_person

MAX_RESIDUAL_RMS = 2.5  # of a row, in the features' rough SDs, where `ResidualNorms` clips it
PRESENCE_WEIGHT = 0.5
ROW_SQUARE_WEIGHT = 0.6  # relative to a person's squares, which the standard errors depend on


@dataclass(frozen=True)
class ResidualStatistic(FeatureStatistic[Reply]):
    """A statistic of the features' residuals on the site, the covariates and the label."""

    coefficients: np.ndarray  # (sites + terms, width)

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        coefficient_count = self.slot_count + len(self.terms.centre)
        yield "coefficients", ArraySpec((coefficient_count, scope.layout.width))

    def compute_residuals(
        self, site: Site, rows: np.ndarray, terms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the residuals (rows, width), with 0 for a missing value, and a mask of others."""
        features = site.cohort.features[rows]
        fitted = self.compute_fitted_values(site, terms, self.coefficients)
        is_present = np.ascontiguousarray(~np.isnan(features))
        return np.where(is_present, self.features.scale_values(features) - fitted, 0), is_present


@dataclass(frozen=True)
class NormTotals:
    """Three numbers. The first two are in units of `MAX_RESIDUAL_RMS`."""

    common: np.ndarray  # the magnitude of a row's mean residual
    specific: np.ndarray  # the root mean square of its residuals about that mean
    presence: np.ndarray  # PRESENCE_WEIGHT for a row that has any feature


@dataclass(frozen=True)
class ResidualNorms(ResidualStatistic[NormTotals], wire_name="ResidualNorms"):
    """Three numbers: how large people's residuals are, to set where they are clipped."""

    def person_bound(self, study: Study) -> float:
        return sqrt(1 + PRESENCE_WEIGHT**2)

    def parts(self, site: Site, rows: np.ndarray) -> NormTotals:
        residuals, is_present = self.compute_residuals(site, rows, self.scale_terms(site, rows)[0])
        common = residuals.mean(axis=1, keepdims=True)
        specific = compute_row_norms(residuals - common) / sqrt(residuals.shape[1])
        limits = np.maximum(np.hypot(common, specific), MAX_RESIDUAL_RMS)[:, 0]
        presence = np.where(is_present.any(axis=1), PRESENCE_WEIGHT, 0)
        return NormTotals(np.abs(common[:, 0]) / limits, specific[:, 0] / limits, presence)


@dataclass(frozen=True)
class Clipping:
    """How a row's residuals are bounded."""

    damping: float  # the factor for the component that all features share
    feature_norm: float  # the limit on the norm of the features' damped residuals
    label_limit: float  # the limit on the label's residual


@dataclass(frozen=True)
class RowResiduals:
    """Arrays (rows, width), which are 0 where a feature is missing."""

    features: np.ndarray
    labels: np.ndarray  # weighted and clipped, on the model of those who have each feature
    clip_factors: np.ndarray  # (rows, 1), for `features`
    responses: np.ndarray  # the derivative of a clipped residual by the residual

    @property
    def products(self) -> np.ndarray:
        """The terms of each feature's estimating equation."""
        return self.clip_factors * self.features * self.labels


@dataclass(frozen=True)
class ProductStatistic(ResidualStatistic[Reply]):
    """A statistic of the products of the features' residuals with the label's."""

    label_coefficients: np.ndarray  # (sites + covariates, width)
    clipping: Clipping

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "label_coefficients", ArraySpec((len(self.coefficients) - 1, scope.layout.width))
        for name in ("damping", "feature_norm", "label_limit"):
            yield f"clipping.{name}", POSITIVE_FLOAT_SPEC

    def compute_row_residuals(self, site: Site, rows: np.ndarray) -> RowResiduals:
        """Return the residuals of `rows`. The features' clip factor ignores the label's."""
        clipping, (terms, _) = self.clipping, self.scale_terms(site, rows)
        residuals, is_present = self.compute_residuals(site, rows, terms)
        label_residuals = is_present * self.compute_label_residuals(
            site, rows, self.label_coefficients, clipping.label_limit
        )
        norms = compute_row_norms(scale_common_component(residuals, clipping.damping))
        clip_factors = clipping.feature_norm / np.maximum(norms, clipping.feature_norm)
        # A clipped row does not respond to a shift along its own direction.
        present_counts = np.maximum(is_present.sum(axis=1, keepdims=True), 1)
        responses = clip_factors * (1 - (clip_factors < 1) / present_counts)
        return RowResiduals(residuals, label_residuals, clip_factors, responses * is_present)


@dataclass(frozen=True)
class ProductTotals:
    """Damped sums (width,), in units of the product of the two limits of `Clipping`."""

    products: np.ndarray


@dataclass(frozen=True)
class ResidualProducts(ProductStatistic[ProductTotals], wire_name="ResidualProducts"):
    """Each feature's residual, times what the centre and the covariates leave of the label."""

    def parts(self, site: Site, rows: np.ndarray) -> ProductTotals:
        clipping, products = self.clipping, self.compute_row_residuals(site, rows).products
        damped_products = scale_common_component(products, clipping.damping)
        return ProductTotals(damped_products / (clipping.feature_norm * clipping.label_limit))


@dataclass(frozen=True)
class SquareStatistic(ProductStatistic[Reply]):
    """A statistic of squared residuals, for the standard errors and for Cohen's d."""

    square_limit: float

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "square_limit", POSITIVE_FLOAT_SPEC

    def compute_person_squares(self, site: Site, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the square of each row's person's mean product, and that without the label's part.

        For a person with one row, the second is the square of their clipped residual.
        """
        compute_terms = partial(self._compute_person_terms, site)
        means = average_by_person(site.cohort.groups, rows, compute_terms)
        products, label_squares = np.hsplit(means, 2)
        return products**2, products**2 / np.where(label_squares > 0, label_squares, 1)

    def _compute_person_terms(self, site: Site, rows: np.ndarray) -> np.ndarray:
        residuals = self.compute_row_residuals(site, rows)
        return np.hstack([residuals.products, residuals.labels**2])


@dataclass(frozen=True)
class SquareTotals:
    """Sums (width,) of squared residuals, in units of `square_limit`."""

    by_person: np.ndarray  # of a person's clipped residuals, averaged as in their product
    by_row: np.ndarray  # of each row's own, times ROW_SQUARE_WEIGHT


@dataclass(frozen=True)
class ResidualSquares(SquareStatistic[SquareTotals], wire_name="ResidualSquares"):
    """Each feature's squared residuals."""

    def parts(self, site: Site, rows: np.ndarray) -> SquareTotals:
        _, person_squares = self.compute_person_squares(site, rows)
        residuals, _ = self.compute_residuals(site, rows, self.scale_terms(site, rows)[0])
        row_squares = ROW_SQUARE_WEIGHT * residuals**2
        return SquareTotals(person_squares / self.square_limit, row_squares / self.square_limit)


@dataclass(frozen=True)
class LevelTotals:
    """Four means over the features, each scaled to at most 1 for a row."""

    response: np.ndarray
    product_square: np.ndarray  # in units of `product_limit`
    person_square: np.ndarray  # in units of `square_limit`
    row_square: np.ndarray


@dataclass(frozen=True)
class ResidualLevels(SquareStatistic[LevelTotals], wire_name="ResidualLevels"):
    """Four numbers over all features: how much was clipped, and the size of the residuals and of
    their products with the label's."""

    product_limit: float

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "product_limit", POSITIVE_FLOAT_SPEC

    def person_bound(self, study: Study) -> float:
        return 2.0

    def parts(self, site: Site, rows: np.ndarray) -> LevelTotals:
        residuals = self.compute_row_residuals(site, rows)
        product_squares, person_squares = self.compute_person_squares(site, rows)
        terms = (
            residuals.responses,
            product_squares / self.product_limit,
            person_squares / self.square_limit,
            residuals.features**2 / self.square_limit,
        )
        return LevelTotals(*(values.mean(axis=1).clip(max=1) for values in terms))


def scale_common_component(values: np.ndarray, factor: float) -> np.ndarray:
    """Multiply the mean of `values` (..., width) over the features by `factor`."""
    return values - (1 - factor) * values.mean(axis=-1, keepdims=True)
