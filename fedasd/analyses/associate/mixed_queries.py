"""The exact sums behind a mixed model for each feature."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fedasd.analyses.associate.queries import AssociationQuery
from fedasd.cohort import Cohort, count_distinct
from fedasd.errors import RequestRejectedError
from fedasd.federation.parameters import ArraySpec, ParameterSpecs, QueryScope
from fedasd.federation.site import Site
from fedasd.models.mixed.optimizer import MAX_RELATIVE_VARIANCE
from fedasd.models.mixed.sums import (
    GroupedDesign,
    GroupingLevel,
    MixedModelSums,
    pack_symmetric,
    unpack_symmetric,
)
from fedasd.statistics.design_matrices import build_design_matrix, get_group_keys
from fedasd.study import Study
from fedasd.study.design_columns import DesignColumn, list_random_columns
from fedasd.study.formula import GroupName
from fedasd.tabulation import sum_by_person

NESTING_ORDER = ("person", "family", "site")


@dataclass(frozen=True)
class RandomDesign:
    """The random terms of a formula, innermost first."""

    groups: list[GroupName]
    columns: list[list[DesignColumn]]

    @classmethod
    def from_study(cls, study: Study) -> "RandomDesign":
        """Expand the random terms of analysis.formula."""
        terms = sorted(study.formula.random_terms, key=lambda term: NESTING_ORDER.index(term.group))
        columns = [list_random_columns(term, study.data) for term in terms]
        return cls([term.group for term in terms], columns)

    @property
    def parameter_counts(self) -> list[int]:
        """The number of variances and covariances of each term."""
        return [len(columns) * (len(columns) + 1) // 2 for columns in self.columns]

    def build_matrices(self, site: Site) -> list[np.ndarray]:
        """Return each term's design (rows, columns) at `site`."""
        return [build_design_matrix(item, site.cohort, site.study.data) for item in self.columns]

    def pack_matrices(self, matrices: list[np.ndarray]) -> np.ndarray:
        """Join the lower triangles of each term's `matrices` into (..., parameters)."""
        return np.concatenate(list(map(pack_symmetric, matrices)), axis=-1)

    def unpack_matrices(self, triangles: np.ndarray) -> list[np.ndarray]:
        """Return the symmetric matrices of `triangles`, which come from `pack_matrices`."""
        parts = np.split(triangles, np.cumsum(self.parameter_counts)[:-1], axis=-1)
        return list(map(unpack_symmetric, parts))


@dataclass(frozen=True)
class RandomDesignSums:
    """Sums over all rows."""

    group_counts: np.ndarray  # (random terms, width): the groups that have each feature
    products: np.ndarray  # (parameters,): of each term's columns, from `pack_matrices`


@dataclass(frozen=True)
class MixedModelGroups(AssociationQuery[RandomDesignSums], wire_name="MixedModelGroups"):
    """For a formula with random terms: how many sites, families or people have each feature, and
    the products of the random slopes' covariates, to scale them."""

    def compute(self, site: Site) -> RandomDesignSums:
        design, cohort = RandomDesign.from_study(site.study), site.cohort
        _require_nested_groups(design.groups + ["site"] * self.has_site_terms, cohort)
        is_present = ~np.isnan(self.compute_features(site)).T
        group_counts = [
            np.count_nonzero(sum_by_person(is_present, get_group_keys(group, cohort)), axis=1)
            for group in design.groups
        ]
        products = [matrix.T @ matrix for matrix in design.build_matrices(site)]
        return RandomDesignSums(np.array(group_counts), design.pack_matrices(products))


@dataclass(frozen=True)
class MixedModelProducts(AssociationQuery[MixedModelSums], wire_name="MixedModelProducts"):
    """For a formula with random terms, up to 24 times: each feature's products with the model's
    terms, weighted by trial variances, and their derivatives. Together these can be solved for the
    means of the features, label and covariates of a centre, family or person whose number of rows,
    or pattern of visits, is unique. So it needs `allow_partial_sums`."""

    # The first three have a row for each feature in `feature_mask`.
    coefficients: np.ndarray  # (features, model columns), in `basis`: a fit to subtract first
    residual_scales: np.ndarray  # (features,): the divisor of what is left
    variance_parameters: np.ndarray  # (features, parameters): each term's Γ
    whitening: np.ndarray  # (parameters,): an upper triangular factor for each term's design

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        feature_count = int(self.feature_mask.sum())
        parameter_count = sum(RandomDesign.from_study(scope.study).parameter_counts)
        yield "coefficients", ArraySpec((feature_count, len(self.basis)))
        yield "residual_scales", ArraySpec((feature_count,))
        yield "variance_parameters", ArraySpec((feature_count, parameter_count))
        yield "whitening", ArraySpec((parameter_count,))

    def refusal(self, study: Study, sites: tuple[str, ...]) -> str | None:
        if not self.feature_mask.any():
            return "`feature_mask` must select a feature"
        # A variance near -1/n would give all the weight to the groups of n rows.
        covariances = RandomDesign.from_study(study).unpack_matrices(self.variance_parameters)
        if all(map(_is_valid_covariance, covariances)):
            return None
        return (
            "`variance_parameters` must hold covariance matrices with eigenvalues from 0 to "
            f"{MAX_RELATIVE_VARIANCE:g}"
        )

    def compute(self, site: Site) -> MixedModelSums:
        key = repr(
            (self.wire_name, self.has_site_terms, self.basis.tobytes(), self.whitening.tobytes())
        )
        design, fixed_design, grouped = site.get_or_build(key, lambda: self._build_designs(site))
        residuals = self.compute_features(site)[:, self.feature_mask]
        residuals = (residuals - fixed_design @ self.coefficients.T) / self.residual_scales
        covariances = design.unpack_matrices(self.variance_parameters)
        return grouped.compute_sums(residuals, [*covariances, *[None] * self.has_site_terms])

    def _build_designs(self, site: Site) -> tuple[RandomDesign, np.ndarray, GroupedDesign]:
        design, cohort = RandomDesign.from_study(site.study), site.cohort
        matrices, factors = design.build_matrices(site), design.unpack_matrices(self.whitening)
        levels = [
            GroupingLevel(get_group_keys(group, cohort), matrix @ np.triu(factor))
            for group, matrix, factor in zip(design.groups, matrices, factors, strict=True)
        ]
        if self.has_site_terms:
            levels.append(GroupingLevel(cohort.sites, np.ones((len(cohort), 1))))
        fixed_design = self.compute_design(site)
        return design, fixed_design, GroupedDesign.from_levels(fixed_design, levels)


def _is_valid_covariance(matrices: np.ndarray) -> bool:
    """Return whether all `matrices` have eigenvalues in the permitted range, up to rounding."""
    if not np.isfinite(matrices).all():
        return False
    eigenvalues = np.linalg.eigvalsh(matrices)
    is_semidefinite = (eigenvalues >= -1e-14 * eigenvalues[:, -1:]).all()
    return bool(is_semidefinite and eigenvalues.max() <= (1 + 1e-9) * MAX_RELATIVE_VARIANCE)


def _require_nested_groups(groups: list[GroupName], cohort: Cohort) -> None:
    for inner, outer in pairwise(groups):
        keys = np.column_stack([get_group_keys(group, cohort) for group in (inner, outer)])
        if len(np.unique(keys, axis=0)) > count_distinct(keys[:, 0]):
            raise RequestRejectedError(
                f"analysis.formula: a {inner} has rows in more than one {outer}, and crossed "
                f"groups are not supported. Remove the term for {inner} or for {outer}, or keep "
                f"only one {outer}'s rows of each {inner}."
            )
