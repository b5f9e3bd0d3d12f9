"""A client's log|V| and AᵀV⁻¹A with their derivatives, for A = [fixed design, feature].

The levels are eliminated one at a time, so no matrix grows with the size of a group.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import isqrt

import numpy as np

MAX_CHUNK_VALUES = 2**22  # bounds the largest intermediate array


@dataclass(frozen=True)
class GroupingLevel:
    """One grouping factor. Each of its groups lies inside one group of the next level."""

    group_ids: np.ndarray  # (rows,)
    design: np.ndarray  # (rows, columns): Z


@dataclass(frozen=True)
class MixedModelSums:
    """Sums over the rows that have each feature. Symmetric axes hold their lower triangle.

    The second axis has the value, the first derivatives, and then the second derivatives. They are
    taken in steps of `compute_step_units`, so that none underflows the fixed-point encoding.
    """

    log_determinants: np.ndarray  # (features, derivatives)
    products: np.ndarray  # (features, derivatives, pairs of columns of A)


@cache
def get_triangle_indices(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column indices of a lower triangle, in row-major order."""
    rows, columns = np.tril_indices(size)
    return rows, columns


@cache
def get_symmetric_basis(size: int) -> np.ndarray:
    """Return the derivative (pairs, size, size) of a symmetric matrix by each lower element."""
    return unpack_symmetric(np.eye(size * (size + 1) // 2))


def pack_symmetric(matrices: np.ndarray) -> np.ndarray:
    """Return the lower triangles (..., pairs) of `matrices` (..., size, size)."""
    return matrices[(..., *get_triangle_indices(matrices.shape[-1]))]


def unpack_symmetric(triangles: np.ndarray) -> np.ndarray:
    """Invert `pack_symmetric`."""
    return triangles[..., _get_pair_indices(isqrt(2 * triangles.shape[-1]))]


@cache
def _get_pair_indices(size: int) -> np.ndarray:
    rows, columns = get_triangle_indices(size)
    indices = np.empty((size, size), int)
    indices[rows, columns] = indices[columns, rows] = np.arange(len(rows))
    return indices


def compute_step_units(covariances: np.ndarray) -> np.ndarray:
    """Return the unit (features,) of the parameters of one level's Γ (features, size, size)."""
    return 1 + np.trace(covariances, axis1=1, axis2=2)


@dataclass(frozen=True)
class GroupedDesign:
    """A client's designs and groups, which are the same for all features and variances."""

    columns: np.ndarray  # (rows, columns): Z of each level, and then the fixed design
    groupings: list["_Grouping"]
    parameter_count: int

    @classmethod
    def from_levels(cls, design: np.ndarray, levels: Sequence[GroupingLevel]) -> "GroupedDesign":
        """Join the fixed `design` (rows, terms) and the `levels`, which are innermost first."""
        return cls(
            np.hstack([*(level.design for level in levels), design]),
            _build_groupings([level.group_ids for level in levels]),
            sum(len(get_symmetric_basis(level.design.shape[1])) for level in levels),
        )

    def compute_sums(
        self, features: np.ndarray, covariances: Sequence[np.ndarray | None]
    ) -> MixedModelSums:
        """Compute the sums of `features` (rows, features), in which NaN is missing.

        `covariances` has each level's Γ (features, columns, columns). None gives each group of a
        one-column level a fixed effect, which is the limit of an infinite variance.
        """
        group_count = sum(map(len, self.groupings[0].batches))
        feature_size = group_count * ((self.columns.shape[1] + 1) * (self.parameter_count + 1)) ** 2
        chunk_size, chunks = max(MAX_CHUNK_VALUES // feature_size, 1), []
        for start in range(0, features.shape[1], chunk_size):
            chunk = slice(start, start + chunk_size)
            sums = _LevelSums.from_rows(features[:, chunk], self.columns, self.groupings[0])
            for covariance, parents in zip(covariances, self.groupings[1:], strict=True):
                sums = sums.eliminate_level(
                    None if covariance is None else covariance[chunk], parents
                )
            chunks.append(sums.pack_total())
        return MixedModelSums(*map(np.concatenate, zip(*chunks, strict=True)))


@dataclass(frozen=True)
class _Grouping:
    """The members of each group, in batches of groups of equal size."""

    batches: list[np.ndarray]  # each (groups, members): indices along axis 1 of the values

    def sum_values(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` (features, members, ...) to (features, groups, ...)."""
        return np.concatenate([values[:, batch].sum(axis=2) for batch in self.batches], axis=1)

    def sum_products(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Sum leftᵀright over each group. Both are (features, members, rows, columns)."""
        products = []
        for batch in self.batches:
            shape = len(left), len(batch), batch.shape[1] * left.shape[2]
            stacked_left = left.take(batch, axis=1).reshape(*shape, left.shape[3])
            stacked_right = right.take(batch, axis=1).reshape(*shape, right.shape[3])
            products.append(stacked_left.swapaxes(2, 3) @ stacked_right)
        return np.concatenate(products, axis=1)


def _build_groupings(group_ids_by_level: list[np.ndarray]) -> list[_Grouping]:
    """Group the rows by the first level, its groups by the next, and finally all into one."""
    groupings, member_rows = [], np.arange(len(group_ids_by_level[0]))
    for group_ids in group_ids_by_level:
        order = np.argsort(group_ids[member_rows], kind="stable")
        _, starts, sizes = np.unique(
            group_ids[member_rows[order]], return_index=True, return_counts=True
        )
        batches = [
            order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)
        ]
        groupings.append(_Grouping(batches))
        member_rows = member_rows[np.concatenate([batch[:, 0] for batch in batches])]
    return [*groupings, _Grouping([np.arange(len(member_rows))[None]])]


@dataclass(frozen=True)
class _LevelSums:
    """The sums of each group of one level, given the random effects of the levels inside it.

    The columns are Z of this level, Z of each outer level, and A.
    """

    products: np.ndarray  # (features, groups, columns, columns)
    first_derivatives: np.ndarray  # (features, groups, parameters, columns, columns)
    second_derivatives: np.ndarray  # (features, groups, pairs of parameters, columns, columns)
    log_determinant: np.ndarray  # (features,): summed over the groups, as are the next two
    determinant_gradient: np.ndarray  # (features, parameters)
    determinant_hessian: np.ndarray  # (features, pairs of parameters)

    @classmethod
    def from_rows(
        cls, features: np.ndarray, columns: np.ndarray, groups: _Grouping
    ) -> "_LevelSums":
        """Compute the plain products of `columns` and each of `features` (rows, features)."""
        is_present, size, blocks = ~np.isnan(features), columns.shape[1], []
        features = np.where(is_present, features, 0)
        for batch in groups.batches:
            design, values = columns[batch], features[batch].swapaxes(1, 2)
            pairs = (design[..., None] * design[:, :, None]).reshape(*batch.shape, size**2)
            block = np.empty((*values.shape[:2], size + 1, size + 1))
            design_products = is_present[batch].swapaxes(1, 2).astype(float) @ pairs
            block[..., :-1, :-1] = design_products.reshape(*values.shape[:2], size, size)
            block[..., -1, :-1] = block[..., :-1, -1] = values @ design
            block[..., -1, -1] = np.einsum("gfi,gfi->gf", values, values)
            blocks.append(block.swapaxes(0, 1))
        products = np.concatenate(blocks, axis=1)
        empty, zeros = products[:, :, None][:, :, :0], np.zeros((len(products), 0))
        return cls(products, empty, empty, np.zeros(len(products)), zeros, zeros)

    def eliminate_level(self, covariance: np.ndarray | None, parents: _Grouping) -> "_LevelSums":
        """Integrate out this level's effects, and sum its groups into `parents`.

        With S for `products`, the result is the Schur complement of the pivot [[S_zz, I], [I, -Γ]],
        whose determinant is ±|I + S_zz Γ|. That pivot is linear in Γ, and is invertible even
        where Γ is singular.
        """
        size = 1 if covariance is None else covariance.shape[1]
        level, rest = slice(size), slice(size, None)
        feature_count, group_count, inner_count = self.first_derivatives.shape[:3]
        pivot, pivot_derivatives = self._build_pivot(covariance, size)
        parameter_count, column_count = pivot_derivatives.shape[2], self.products.shape[2] - size
        inverse = np.linalg.inv(pivot)
        solution = inverse[..., level] @ self.products[..., level, rest]

        # The derivatives of the pivot's equations, with their solution held constant.
        residuals = -(pivot_derivatives @ solution[:, :, None])
        residuals[:, :, :inner_count, level] += self.first_derivatives[..., level, rest]
        first_terms = residuals.copy()
        first_terms[:, :, :inner_count, level] += self.first_derivatives[..., level, rest]
        first = -_sum_stacked_products(parents, solution, first_terms)
        first[:, :, :inner_count] += parents.sum_values(self.first_derivatives[..., rest, rest])

        residuals = _join_columns(residuals)
        blocks = parents.sum_products(residuals, inverse @ residuals)
        blocks = blocks.reshape(*blocks.shape[:2], *(parameter_count, column_count) * 2)
        rows, columns = get_triangle_indices(parameter_count)
        second = -2 * blocks.swapaxes(3, 4)[:, :, rows, columns]

        ratios = inverse[:, :, None] @ pivot_derivatives
        gradient = np.einsum("fgkii->fk", ratios)
        shape = feature_count, parameter_count, group_count * 4 * size**2
        traces = ratios.swapaxes(1, 2).reshape(shape)
        traces = traces @ ratios.transpose(0, 2, 1, 4, 3).reshape(shape).swapaxes(1, 2)
        hessian = -pack_symmetric(traces)

        if inner_count:  # the inner parameters' pairs come first in a row-major lower triangle
            inner, pairs = self.second_derivatives, slice(self.second_derivatives.shape[2])
            effects = solution[:, :, level]
            terms = 2 * inner[..., level, rest] - inner[..., level, level] @ effects[:, :, None]
            second[:, :, pairs] += parents.sum_values(inner[..., rest, rest])
            second[:, :, pairs] -= _sum_stacked_products(parents, effects, terms)
            gradient[:, :inner_count] += self.determinant_gradient
            hessian[:, pairs] += self.determinant_hessian + np.einsum(
                "fgij,fgkij->fk", inverse[..., level, level], inner[..., level, level]
            )
        return _LevelSums(
            parents.sum_values(self.products[..., rest, rest])
            - parents.sum_products(self.products[..., level, rest], solution[:, :, level]),
            (first + first.swapaxes(3, 4)) / 2,
            (second + second.swapaxes(3, 4)) / 2,
            self.log_determinant + np.linalg.slogdet(pivot)[1].sum(axis=1),
            gradient,
            hessian,
        )

    def _build_pivot(self, covariance: np.ndarray | None, size: int) -> tuple[np.ndarray, ...]:
        """Return each group's pivot, and its derivatives by the inner parameters and then by Γ."""
        level, dual = slice(size), slice(size, None)
        feature_count, group_count, inner_count = self.first_derivatives.shape[:3]
        parameter_count = inner_count + (0 if covariance is None else size * (size + 1) // 2)
        pivot = np.zeros((feature_count, group_count, 2 * size, 2 * size))
        derivatives = np.zeros((feature_count, group_count, parameter_count, 2 * size, 2 * size))
        pivot[..., level, level] = self.products[..., level, level]
        derivatives[:, :, :inner_count, level, level] = self.first_derivatives[..., level, level]
        if covariance is None:
            pivot[..., 0, 0] += pivot[..., 0, 0] == 0  # a group in which the feature is missing
            pivot[..., 1, 1] = 1
        else:
            pivot[..., level, dual] = pivot[..., dual, level] = np.eye(size)
            pivot[..., dual, dual] = -covariance[:, None]
            units = compute_step_units(covariance)[:, None, None, None, None]
            derivatives[:, :, inner_count:, dual, dual] = -units * get_symmetric_basis(size)
        return pivot, derivatives

    def pack_total(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the fields of `MixedModelSums`, once the last level has been eliminated."""
        determinants = self.log_determinant, self.determinant_gradient, self.determinant_hessian
        products = self.products[:, :, None], self.first_derivatives, self.second_derivatives
        return np.column_stack(determinants), pack_symmetric(np.concatenate(products, axis=2)[:, 0])


def _join_columns(stack: np.ndarray) -> np.ndarray:
    """Concatenate the matrices of `stack` (features, groups, matrices, rows, columns) sideways."""
    *leading_shape, matrix_count, row_count, column_count = stack.shape
    return stack.swapaxes(2, 3).reshape(*leading_shape, row_count, matrix_count * column_count)


def _sum_stacked_products(groups: _Grouping, left: np.ndarray, stack: np.ndarray) -> np.ndarray:
    """Sum Mᵀleft over each group, for each matrix M along axis 2 of `stack`."""
    products = groups.sum_products(_join_columns(stack), left)
    return products.reshape(*products.shape[:2], stack.shape[2], stack.shape[4], left.shape[3])
