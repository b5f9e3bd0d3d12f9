"""A basis in which the pooled design is orthonormal, so that no fit loses digits to its products.

A calendar year and its square differ by a part in a million, which their products square. Two
rounds of Cholesky QR, the first with a shift, give the accuracy of a QR factorisation of the rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedasd.cohort import Cohort
from fedasd.data.folds import group_rows
from fedasd.federation.parameters import BOOLEAN_SPEC, ArraySpec, ParameterSpecs, QueryScope
from fedasd.federation.plan import PlanEntry
from fedasd.federation.query import Query, QueryRunner, Reply
from fedasd.federation.site import Site
from fedasd.statistics.design_matrices import build_design_matrix, read_column_values
from fedasd.study import Study
from fedasd.study.design_columns import DesignColumn, get_levels, list_fixed_columns

CHOLESKY_SHIFT = 1e-12  # as a fraction of each column's sum of squares
# A column is aliased if the norm of its residual is below this fraction of its own norm.
ALIASING_TOLERANCE = 1e-10
MIN_NULL_VECTOR_WEIGHT = 1e-6  # relative to the vector's largest; less is rounding error


def list_model_columns(study: Study) -> list[DesignColumn]:
    """Return the fixed columns, after a constant that stands for the intercepts of fixed sites."""
    formula = study.formula
    constant = [DesignColumn(())] * formula.has_site_intercepts
    return constant + list_fixed_columns(formula, study.data)


def get_model_design(site: Site) -> np.ndarray:
    """Return the values (rows, model columns) of `list_model_columns`, which `site` caches."""
    study = site.study
    return site.get_or_build(
        study.digest,
        lambda: build_design_matrix(list_model_columns(study), site.cohort, study.data),
        slot="model design",
    )


def list_numeric_columns(study: Study) -> list[str]:
    """Return the data's numeric columns that the formula uses."""
    names = dict.fromkeys(variable.column for variable in study.formula.variables)
    return [name for name in names if not get_levels(name, study.data)]


def read_numeric_columns(cohort: Cohort, study: Study) -> np.ndarray:
    """Return the values (rows, columns) of `list_numeric_columns`."""
    columns = [read_column_values(name, cohort, study.data) for name in list_numeric_columns(study)]
    return np.reshape(columns, (len(columns), len(cohort))).T


@dataclass(frozen=True)
class DesignMagnitudeSums:
    """Sums over all rows."""

    magnitudes: np.ndarray  # (model columns,): of the absolute values
    numeric_totals: np.ndarray  # of each of `list_numeric_columns`


@dataclass(frozen=True)
class DesignMagnitudes(Query[DesignMagnitudeSums], wire_name="DesignMagnitudes"):
    """The sum of each numeric covariate, and the summed size of each of the model's terms."""

    def compute(self, site: Site) -> DesignMagnitudeSums:
        totals = read_numeric_columns(site.cohort, site.study).sum(axis=0)
        return DesignMagnitudeSums(np.abs(get_model_design(site)).sum(axis=0), totals)


@dataclass(frozen=True)
class DesignQuery(Query[Reply]):
    """A query that uses the fixed design, in the coordinator's basis."""

    basis: np.ndarray  # (model columns, model columns), upper triangular
    has_site_terms: bool  # whether each site removes its own means, in place of the constant

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "basis", ArraySpec((len(list_model_columns(scope.study)),) * 2)
        yield "has_site_terms", BOOLEAN_SPEC

    def compute_design(self, site: Site) -> np.ndarray:
        """Return the design (rows, model columns) in `basis`."""
        design = get_model_design(site).copy()
        for _, rows in group_rows(site.cohort.sites) if self.has_site_terms else ():
            shifted = design[rows] - design[rows[0]]  # so that a constant column is exactly zero
            design[rows] = shifted - shifted.mean(axis=0)
        return design @ self.basis


@dataclass(frozen=True)
class DesignProductSums:
    """Sums over all rows, in the query's basis."""

    products: np.ndarray  # (model columns, model columns)
    uncentred_squares: np.ndarray  # (model columns,)


@dataclass(frozen=True)
class DesignProducts(DesignQuery[DesignProductSums], wire_name="DesignProducts"):
    """Products of the model's terms with each other, to find those that duplicate others."""

    def compute(self, site: Site) -> DesignProductSums:
        design = self.compute_design(site)
        uncentred = replace(self, has_site_terms=False).compute_design(site)
        return DesignProductSums(design.T @ design, (uncentred**2).sum(axis=0))


BASIS_PLAN = PlanEntry(DesignMagnitudes), PlanEntry(DesignProducts, 2)


@dataclass(frozen=True)
class DesignBasis:
    """A model's coefficients are `matrix` times those of the orthonormal design."""

    matrix: np.ndarray  # (model columns, model columns); an aliased column is zero
    is_estimable: np.ndarray  # (model columns,): False for each column of a linear dependence


def query_design_basis(
    run_query: QueryRunner, magnitudes: np.ndarray, has_site_terms: bool
) -> DesignBasis:
    """Orthonormalise the pooled design, whose columns have the summed `magnitudes`."""
    scaling = np.diag(1 / np.where(magnitudes > 0, magnitudes, 1))
    sums = run_query(DesignProducts(scaling, has_site_terms))
    norms = np.sqrt(np.where(sums.uncentred_squares > 0, sums.uncentred_squares, 1))
    shifted = sums.products / np.outer(norms, norms) + CHOLESKY_SHIFT * np.eye(len(norms))
    first_step, _ = orthonormalize_columns(shifted, np.zeros(len(norms)))
    unit_scaling = scaling / norms

    products = run_query(DesignProducts(unit_scaling @ first_step, has_site_terms)).products
    min_pivots = (ALIASING_TOLERANCE * first_step.diagonal()) ** 2
    second_step, is_aliased = orthonormalize_columns(products, min_pivots)
    basis = first_step @ second_step
    null_vectors = np.abs(basis[:, is_aliased])
    is_dependent = null_vectors > MIN_NULL_VECTOR_WEIGHT * null_vectors.max(axis=0, initial=0)
    return DesignBasis(unit_scaling @ basis * ~is_aliased, ~is_dependent.any(axis=1))


def orthonormalize_columns(
    products: np.ndarray, min_pivots: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Run modified Gram-Schmidt on the columns that have the inner `products`.

    Return the basis and a mask of the aliased columns, each of which is a null vector in it.
    """
    basis, is_aliased = np.eye(len(products)), np.zeros(len(products), bool)
    for index, min_pivot in enumerate(min_pivots):
        pivot = basis[:, index] @ products @ basis[:, index]
        is_aliased[index] = pivot <= min_pivot
        if not is_aliased[index]:
            basis[:, index] /= np.sqrt(pivot)
            overlaps = basis[:, index] @ products @ basis[:, index + 1 :]
            basis[:, index + 1 :] -= np.outer(basis[:, index], overlaps)
    return basis, is_aliased
