"""The exact sums behind a linear model for each feature."""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from fedasd.analyses.associate.basis import DesignQuery
from fedasd.analyses.associate.small_cells import count_persons
from fedasd.data.folds import group_rows
from fedasd.federation.model_parameters import count_adjustment_values
from fedasd.federation.parameters import BOOLEAN, ArraySpec, ParameterSpecs, QueryScope
from fedasd.federation.query import Reply
from fedasd.federation.site import Site
from fedasd.models.adjustment import adjust_features, fit_site_effects
from fedasd.models.least_squares import CrossProducts
from fedasd.statistics.feature_adjustment import compute_site_products, select_adjustment_terms
from fedasd.tabulation import sum_by_person

MAX_CHUNK_VALUES = 2**22  # in the scores of one chunk of features


@dataclass(frozen=True)
class AssociationQuery(DesignQuery[Reply]):
    """A query about the models of all the features."""

    adjustment: np.ndarray  # flat, and empty without data.adjust
    origin: np.ndarray  # (width,): subtracted first, so that a large offset loses no digits
    feature_mask: np.ndarray  # (width,): False for a feature that is withheld

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "adjustment", ArraySpec((count_adjustment_values(scope.study, scope.layout),))
        yield "origin", ArraySpec((scope.layout.width,))
        yield "feature_mask", ArraySpec((scope.layout.width,), BOOLEAN)

    def compute_features(self, site: Site) -> np.ndarray:
        """Return the adjusted features (rows, width) about `origin`, and NaN if withheld."""
        cohort, method = site.cohort, site.study.data.adjust
        cohort = cohort if method == "none" else select_adjustment_terms(cohort, site.study)
        site_effects = fit_site_effects(cohort, method, self.adjustment, np.ones(len(cohort), bool))
        features = adjust_features(cohort, method, self.adjustment, site_effects)
        offsets = np.where(self.feature_mask, self.origin, np.nan)
        return features - offsets if offsets.any() else features


@dataclass(frozen=True)
class AssociationSums(AssociationQuery[CrossProducts], wire_name="AssociationSums"):
    """For each feature: its products with the model's terms, about each centre's own means if
    the site is a term."""

    def compute(self, site: Site) -> CrossProducts:
        cohort, features = site.cohort, self.compute_features(site)
        site_sums = compute_site_products(cohort, features, self.compute_design(site))
        if not self.has_site_terms:
            site_sums = [sums.center_on_zero() for sums in site_sums]
        return reduce(add, site_sums)


@dataclass(frozen=True)
class ClusterScoreSums:
    """Sums over persons."""

    score_products: np.ndarray  # (width, model columns, model columns)
    person_counts: np.ndarray  # (width,)


@dataclass(frozen=True)
class ClusterSums(AssociationQuery[ClusterScoreSums], wire_name="ClusterSums"):
    """For each feature, the products of each person's influences on its estimates, if people
    repeat."""

    coefficients: np.ndarray  # (width, model columns), in `basis`

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "coefficients", ArraySpec((scope.layout.width, len(self.basis)))

    def compute(self, site: Site) -> ClusterScoreSums:
        cohort, design = site.cohort, self.compute_design(site).T
        residuals = self.compute_features(site).T - self.coefficients @ design
        site_rows = group_rows(cohort.sites) if self.has_site_terms else []
        chunk_size, products = max(MAX_CHUNK_VALUES // design.size, 1), []
        for chunk in np.split(residuals, range(chunk_size, len(residuals), chunk_size)):
            is_present = ~np.isnan(chunk)[:, None]
            columns = np.hstack([is_present * design, np.nan_to_num(chunk)[:, None]])
            for _, rows in site_rows:  # about the means of those who have each feature
                row_counts = np.maximum(is_present[..., rows].sum(axis=2, keepdims=True), 1)
                columns[..., rows] -= columns[..., rows].sum(axis=2, keepdims=True) / row_counts
            scores = sum_by_person(columns[:, :-1] * (columns[:, -1:] * is_present), cohort.groups)
            products.append(scores @ scores.mT)
        person_counts = count_persons(~np.isnan(residuals), cohort.groups)
        return ClusterScoreSums(np.vstack(products), person_counts)
