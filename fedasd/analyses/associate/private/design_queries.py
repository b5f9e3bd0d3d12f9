"""The statistics of a private `associate` that find the scales and the effects to remove.

Here and in the estimator, the label is the term whose slope is being estimated, and the covariates
are the other terms. Each of a formula's terms takes its turn as the label.

A row's terms are its covariates and then its label, centred and scaled so that nearly all rows have
covariates of norm at most 1 and a label in [-1, 1]. A row beyond that is given a lower weight in
every sum. Unlike clipping its terms, that leaves no confounding. With a formula, the bound is on
the norm of all the terms, so that a row has the same weight at every turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import hypot, sqrt

import numpy as np

from fedasd.cohort import TERM_PREFIX, Layout
from fedasd.data.ranges import (
    DEFAULT_COVARIATE_RANGES,
    get_declared_ranges,
    get_label_range,
    get_public_ranges,
)
from fedasd.federation.parameters import (
    INTEGER,
    POSITIVE_FLOAT_SPEC,
    ArraySpec,
    ParameterSpecs,
    QueryScope,
)
from fedasd.federation.query import Reply
from fedasd.federation.site import Site
from fedasd.federation.statistic import StratifiedStatistic
from fedasd.statistics.design_matrices import build_design_matrix
from fedasd.statistics.standardization import ColumnBlock, Window, WindowStatistic, declare_window
from fedasd.study import Study
from fedasd.study.design_columns import DesignColumn, list_slope_columns

TERM_WINDOW_WEIGHT = 0.25  # of each term in `DesignWindows`, where all features together have 1
TERM_RANGE_SDS = 5.0  # the half width of the first window of `TermWindows`
MAX_INCOMPLETE_FEATURES = 256  # that get sums of the design of their own
# The weights of `DesignSums`. An error in a site's label sum unbalances the label's residual in
# full, and an error in any other sum only in proportion to a small coefficient.
COUNT_WEIGHT, COVARIATE_WEIGHT, LABEL_PRODUCT_WEIGHT, PRODUCT_WEIGHT = 0.35, 0.35, 0.4, 0.22
# A formula's terms all share one release, so its weights favour none: of a count, a sum, a product.
SHARED_COUNT_WEIGHT, SHARED_SUM_WEIGHT, SHARED_PRODUCT_WEIGHT = 0.35, 1.0, 1.5
# The weight of the covariates, and that of the label, in `FeatureProducts`. A site's is 1.
TERM_WEIGHT = 0.45
IMBALANCE_TERM_WEIGHT = 0.45  # the same, in `LabelImbalance`


@dataclass(frozen=True)
class DesignWindows(WindowStatistic, wire_name="DesignWindows"):
    """For each covariate, the label and each feature: who lacks it, and its sum and spread in a
    narrowing window, to centre and scale it."""

    @classmethod
    def list_blocks(cls, study: Study, layout: Layout) -> Sequence[ColumnBlock]:
        *ranges, label_range = get_column_ranges(study).T
        # The census gives a binary label's scale.
        needs_label_scale = study.family.has_label_units and study.formula.uses_label
        label_weight = TERM_WINDOW_WEIGHT if needs_label_scale else 1e-6
        return (
            *(ColumnBlock(bounds[:, None], TERM_WINDOW_WEIGHT) for bounds in ranges),
            ColumnBlock(label_range[:, None], label_weight),
            ColumnBlock(get_public_ranges(study.data, layout), 1.0),
        )

    def get_values(self, site: Site, rows: np.ndarray) -> np.ndarray:
        cohort, names = site.cohort, site.study.data.term_names
        columns = *(cohort.get_covariate(TERM_PREFIX + name) for name in names), cohort.outcome
        return np.column_stack([*(values[rows] for values in columns), cohort.features[rows]])


@dataclass(frozen=True)
class TermWindows(WindowStatistic, wire_name="TermWindows"):
    """For each of a formula's terms: its sum and spread in a narrowing window, to centre and scale
    it."""

    basis: np.ndarray  # as in `TermScales`

    @classmethod
    def list_blocks(cls, study: Study, layout: Layout) -> Sequence[ColumnBlock]:
        bounds = np.array([[-TERM_RANGE_SDS], [TERM_RANGE_SDS]])
        return [ColumnBlock(bounds, 1.0)] * len(list_term_columns(study))

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "basis", _get_basis_spec(scope)

    def get_values(self, site: Site, rows: np.ndarray) -> np.ndarray:
        return _compute_terms(site, rows, self.basis)


@dataclass(frozen=True)
class DesignStatistic(StratifiedStatistic[Reply]):
    """A statistic of each row's site and scaled terms."""

    basis: np.ndarray  # that of `TermScales`, with the label's column last
    terms: Window

    @classmethod
    def list_sites(cls, scope: QueryScope) -> tuple[str, ...]:
        """Return the sites that have an intercept of their own. Simulated clients share one."""
        study = scope.study
        has_site_terms = study.formula.has_site_intercepts and study.federation.clients == "sites"
        return scope.site_names if has_site_terms else ()

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "basis", _get_basis_spec(scope)
        yield from declare_window("terms", len(list_term_columns(scope.study)))

    def scale_terms(self, site: Site, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the terms (rows, terms), and the weights (rows, 1) that bound their products."""
        terms = self.terms.scale_values(_compute_terms(site, rows, self.basis))
        squared_norms = np.maximum((terms[:, :-1] ** 2).sum(axis=1), terms[:, -1] ** 2)
        if has_shared_design(site.study):
            squared_norms = (terms**2).sum(axis=1)
        return terms, 1 / np.maximum(squared_norms, 1)[:, None]

    def compute_fitted_values(
        self, site: Site, terms: np.ndarray, coefficients: np.ndarray
    ) -> np.ndarray:
        """Add up one term at a time, since a matrix product's rounding depends on the row index."""
        fitted = np.tile(coefficients[self.get_slot_index(site)].astype(float), (len(terms), 1))
        for values, slopes in zip(terms.T, coefficients[self.slot_count :], strict=True):
            fitted += values[:, None] * slopes
        return fitted

    def compute_label_residuals(
        self, site: Site, rows: np.ndarray, coefficients: np.ndarray, limit: float
    ) -> np.ndarray:
        """Return the weighted and clipped residuals (rows, models) of the label's models."""
        terms, row_weights = self.scale_terms(site, rows)
        fitted = self.compute_fitted_values(site, terms[:, :-1], coefficients)
        return (row_weights * (terms[:, -1:] - fitted)).clip(-limit, limit)


@dataclass(frozen=True)
class SelectionStatistic(DesignStatistic[Reply]):
    """A statistic of the persons who have each of some features."""

    feature_indices: np.ndarray

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        shape = (range(MAX_INCOMPLETE_FEATURES + 1),)
        yield "feature_indices", ArraySpec(shape, INTEGER, range(scope.layout.width), True)

    def get_presence_mask(self, site: Site, rows: np.ndarray) -> np.ndarray:
        """Return whether each of `rows` has each selected feature, shaped (rows, selections)."""
        return ~np.isnan(site.cohort.features[np.ix_(rows, self.feature_indices)])


@dataclass(frozen=True)
class DesignTotals:
    """Weighted sums over the persons who have each selected feature, or over everyone."""

    by_site: np.ndarray  # (sites, selections, 1 + terms): persons, and each term's sum
    products: np.ndarray  # (selections, pairs): the upper triangle


@dataclass(frozen=True)
class DesignSums(SelectionStatistic[DesignTotals], wire_name="DesignSums"):
    """Each centre's people and its sums of the label and the covariates, and their products over
    all centres: for everyone, and for those who have each feature that many lack.

    If `feature_indices` is empty, the one selection is everyone.
    """

    site_field = "by_site"

    def person_bound(self, study: Study) -> float:
        if has_shared_design(study):
            return hypot(SHARED_COUNT_WEIGHT, SHARED_SUM_WEIGHT, SHARED_PRODUCT_WEIGHT)
        covariate_squares = COVARIATE_WEIGHT**2 + LABEL_PRODUCT_WEIGHT**2 + PRODUCT_WEIGHT**2
        squares = 1 + COUNT_WEIGHT**2 + PRODUCT_WEIGHT**2
        return sqrt(squares + covariate_squares * _has_covariates(study))

    def parts(self, site: Site, rows: np.ndarray) -> DesignTotals:
        terms, row_weights = self.scale_terms(site, rows)
        if len(self.feature_indices):
            row_weights = row_weights * self.get_presence_mask(site, rows)
        row_weights = row_weights[:, :, None] / sqrt(row_weights.shape[1])
        first, second = np.triu_indices(terms.shape[1])
        by_site = np.column_stack([np.ones(len(rows)), terms]) * self.get_site_sum_weights(
            site.study
        )
        products = self.get_product_weights(site.study) * terms[:, first] * terms[:, second]
        return DesignTotals(row_weights * by_site[:, None], row_weights * products[:, None])

    def get_product_weights(self, study: Study) -> np.ndarray:
        """Return the weights (pairs,) of the products."""
        first, second = np.triu_indices(term_count := len(self.terms.centre))
        if has_shared_design(study):
            return np.full(len(first), SHARED_PRODUCT_WEIGHT)
        is_with_label = (first < second) & (second == term_count - 1)
        return np.where(is_with_label, LABEL_PRODUCT_WEIGHT, PRODUCT_WEIGHT)

    def get_site_sum_weights(self, study: Study) -> np.ndarray:
        """Return the weights (1 + terms,) of the sums by site."""
        if has_shared_design(study):
            return np.array([SHARED_COUNT_WEIGHT, *[SHARED_SUM_WEIGHT] * len(self.terms.centre)])
        return np.array([COUNT_WEIGHT, *[COVARIATE_WEIGHT] * (len(self.terms.centre) - 1), 1])


@dataclass(frozen=True)
class ImbalanceTotals:
    """Weighted products with the label's residual, in units of its limit."""

    by_site: np.ndarray  # (sites, 1 + selections): for everyone first
    products: np.ndarray  # (1 + selections, terms)


@dataclass(frozen=True)
class LabelImbalance(SelectionStatistic[ImbalanceTotals], wire_name="LabelImbalance"):
    """What the centre and the covariates leave of the label: its sum at each centre, and its
    products with the covariates and the label, over the same groups of people."""

    label_coefficients: np.ndarray  # (sites + covariates, 1 + selections)
    label_limit: float

    site_field = "by_site"

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        shape = self.slot_count + len(self.terms.centre) - 1, 1 + len(self.feature_indices)
        yield "label_coefficients", ArraySpec(shape)
        yield "label_limit", POSITIVE_FLOAT_SPEC

    def person_bound(self, study: Study) -> float:
        return sqrt(1 + IMBALANCE_TERM_WEIGHT**2 * (1 + _has_covariates(study)))

    def parts(self, site: Site, rows: np.ndarray) -> ImbalanceTotals:
        limit, (terms, _) = self.label_limit, self.scale_terms(site, rows)
        residuals = self.compute_label_residuals(site, rows, self.label_coefficients, limit)
        residuals[:, 1:] *= self.get_presence_mask(site, rows)
        residuals *= self.get_selection_weights(site.cohort.layout.width) / limit
        products = IMBALANCE_TERM_WEIGHT * residuals[:, :, None] * terms[:, None]
        return ImbalanceTotals(residuals, products)

    def get_selection_weights(self, width: int) -> np.ndarray:
        """Return weights (1 + selections,) of unit norm. Complete features share the first."""
        selection_count = len(self.feature_indices)
        squares = np.append(sqrt(width - selection_count + 0.1), np.ones(selection_count))
        return np.sqrt(squares / squares.sum())


@dataclass(frozen=True)
class FeatureStatistic(DesignStatistic[Reply]):
    """A statistic of each row's site, scaled terms and standardised features."""

    features: Window

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield from declare_window("features", scope.layout.width)


@dataclass(frozen=True)
class FeatureProductTotals:
    """Weighted sums of the features, in units of the clip norm."""

    by_site: np.ndarray  # (sites, width)
    products: np.ndarray  # (terms, width)


@dataclass(frozen=True)
class FeatureProducts(FeatureStatistic[FeatureProductTotals], wire_name="FeatureProducts"):
    """Each feature's sum at each centre, and its products with the covariates and the label."""

    clip_norm: float  # of a row's standardised features

    site_field = "by_site"

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "clip_norm", POSITIVE_FLOAT_SPEC

    def person_bound(self, study: Study) -> float:
        return sqrt(1 + TERM_WEIGHT**2 * (1 + _has_covariates(study)))

    def parts(self, site: Site, rows: np.ndarray) -> FeatureProductTotals:
        terms, row_weights = self.scale_terms(site, rows)
        features = np.nan_to_num(self.features.scale_values(site.cohort.features[rows]))
        features *= row_weights / np.maximum(compute_row_norms(features), self.clip_norm)
        return FeatureProductTotals(features, TERM_WEIGHT * terms[:, :, None] * features[:, None])


def compute_row_norms(values: np.ndarray) -> np.ndarray:
    """Return the norms (rows, 1), with rounding that does not depend on the other rows."""
    return np.sqrt((values * values).sum(axis=1, keepdims=True))


def has_shared_design(study: Study) -> bool:
    """Return whether every term is estimated, as for a formula, and not the label alone."""
    return study.analysis.formula is not None


def list_term_columns(study: Study) -> list[DesignColumn]:
    """Return the model's columns, except any intercept."""
    return list_slope_columns(study.formula, study.data)


def get_column_ranges(study: Study) -> np.ndarray:
    """Return the declared bounds (2, columns) of the covariates' columns and of the label."""
    data = study.data
    sex_ranges = {name: (0.0, 1.0) for name in data.covariates if name.casefold() == "sex"}
    ranges = get_declared_ranges(data, data.term_names, DEFAULT_COVARIATE_RANGES | sex_ranges)
    return np.column_stack([ranges, get_label_range(data)])


def _has_covariates(study: Study) -> bool:
    return len(list_term_columns(study)) > 1


def _get_basis_spec(scope: QueryScope) -> ArraySpec:
    term_count = len(list_term_columns(scope.study))
    return ArraySpec((1 + term_count, term_count))


def _compute_terms(site: Site, rows: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Add up one column at a time, since a matrix product's rounding depends on the row index."""
    cohort = replace(site.cohort, blocks=()).select_rows(rows)
    design = build_design_matrix(list_term_columns(site.study), cohort, site.study.data)
    terms = np.tile(basis[0].astype(float), (len(rows), 1))
    for values, weights in zip(design.T, basis[1:], strict=True):
        terms += values[:, None] * weights
    return terms
