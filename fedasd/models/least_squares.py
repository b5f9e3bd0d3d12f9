"""One least squares fit for each feature, on its non-missing rows, from sums over the sites.

A product matrix is shaped (terms + 1, terms + 1). Its columns are the design's terms, followed by
the feature.
"""

from dataclasses import dataclass

import numpy as np

from fedasd.arrays import get_upper_triangle
from fedasd.tabulation import divide_or_nan

# A term is dropped if its residual sum of squares is below this fraction of its total.
COLLINEARITY_TOLERANCE = 1e-10
MAX_NULL_COSINE = 1e-6  # between an estimable contrast and a null vector of the design


@dataclass(frozen=True)
class CrossProducts:
    """Each feature's sufficient statistics, over the rows in which it is not missing."""

    products: np.ndarray  # (pairs, width): the upper triangle of the product matrix
    totals: np.ndarray  # (terms + 1, width): the column sums
    rows: np.ndarray  # (width,): the row count
    intercepts: np.ndarray  # (width,): the number of site means that the products are centred on

    @classmethod
    def from_site_rows(cls, features: np.ndarray, design: np.ndarray) -> "CrossProducts":
        """Compute the products of one site's `features` and `design` (rows, terms).

        They are centred on the site's means, so the coordinator never needs those means.
        """
        is_present, term_count = ~np.isnan(features), design.shape[1]
        presence, row_counts = is_present.astype(float), is_present.sum(axis=0)
        feature_sums = np.sum(features, axis=0, where=is_present, dtype=float)
        centered = np.where(is_present, features - feature_sums / np.maximum(row_counts, 1), 0)
        shifted = design - design[:1]  # so that a constant term is exactly zero
        shifted_sums = shifted.T @ presence
        products = []
        for first, second in zip(*get_upper_triangle(term_count + 1), strict=True):
            if first == term_count:
                products.append(np.einsum("ij,ij->j", centered, centered))
            elif second == term_count:
                products.append(shifted[:, first] @ centered)
            else:
                uncentered = (shifted[:, first] * shifted[:, second]) @ presence
                correction = shifted_sums[first] * shifted_sums[second] / np.maximum(row_counts, 1)
                products.append(uncentered - correction)
        totals = np.vstack([design.T @ presence, feature_sums])
        return cls(np.array(products), totals, row_counts, row_counts > 0)

    def center_on_zero(self) -> "CrossProducts":
        """Return the uncentred products: a client's term in a model with one shared intercept."""
        products = self.products + self._compute_mean_products()
        return CrossProducts(products, self.totals, self.rows, 0 * self.rows)

    def center_on_mean(self) -> "CrossProducts":
        """Centre the sum of the clients' `center_on_zero` results on the overall mean."""
        products = self.products - self._compute_mean_products()
        return CrossProducts(products, self.totals, self.rows, self.rows > 0)

    def __add__(self, other: "CrossProducts") -> "CrossProducts":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        # Without the conversion to float, a boolean `intercepts` would add as a logical or.
        return CrossProducts(*(1.0 * left + right for left, right in pairs))

    def _compute_mean_products(self) -> np.ndarray:
        first, second = get_upper_triangle(len(self.totals))
        return self.totals[first] * self.totals[second] / np.maximum(self.rows, 1)

    def build_matrices(self) -> np.ndarray:
        """Return the symmetric product matrices, shaped (width, terms + 1, terms + 1)."""
        column_count = len(self.totals)
        first, second = get_upper_triangle(column_count)
        matrices = np.zeros((len(self.rows), column_count, column_count))
        matrices[:, first, second] = matrices[:, second, first] = self.products.T
        return matrices


@dataclass(frozen=True)
class PartialRegression:
    """The regression of product matrices' trailing columns (responses) on the leading ones."""

    slopes: np.ndarray  # (width, predictors, responses)
    residual: np.ndarray  # (width, responses, responses): the cross products of the residuals
    rank: np.ndarray  # (width,): the number of linearly independent predictors


def sweep_columns(
    matrices: np.ndarray, predictor_count: int, total_squares: np.ndarray | None = None
) -> PartialRegression:
    """Eliminate the first `predictor_count` columns of all `matrices`, by Gauss-Jordan steps.

    Pivots are compared with `total_squares`, by default each column's largest in any matrix.
    """
    if total_squares is None:
        total_squares = np.diagonal(matrices, axis1=1, axis2=2).max(axis=0)
    min_pivots, rank = COLLINEARITY_TOLERANCE * total_squares, np.zeros(len(matrices))
    cells = np.moveaxis(matrices, 0, -1).copy()  # so that numpy's inner loop is over the matrices
    for column in range(predictor_count):
        pivot = cells[column, column]
        is_independent = pivot > min_pivots[column]
        pivot_row = cells[column] / np.where(is_independent, pivot, np.inf)
        for row in cells:
            row -= row[column] * pivot_row
        cells[column] = pivot_row
        rank += is_independent
    matrices = np.moveaxis(cells, -1, 0).copy()
    predictors, responses = slice(predictor_count), slice(predictor_count, None)
    return PartialRegression(
        matrices[:, predictors, responses], matrices[:, responses, responses], rank
    )


@dataclass(frozen=True)
class LeastSquaresFit:
    """Each feature's ordinary least squares. A column that earlier ones span has coefficient 0."""

    coefficients: np.ndarray  # (width, terms)
    inverse: np.ndarray  # (width, terms, terms): a generalised inverse of the design's products
    null_vectors: np.ndarray  # (width, terms, terms): a column for each dependent term, or zeros
    residual_variance: np.ndarray  # (width,): NaN if no residual is left
    degrees_of_freedom: np.ndarray
    row_counts: np.ndarray

    @classmethod
    def from_cross_products(cls, sums: CrossProducts) -> "LeastSquaresFit":
        """Fit the `sums` of a design whose columns have a norm of about 1 over all sites' rows."""
        matrices, term_count = sums.build_matrices(), len(sums.totals) - 1
        identity = np.broadcast_to(np.eye(term_count + 1, term_count), matrices[..., :-1].shape)
        regression = sweep_columns(np.dstack([matrices, identity]), term_count, np.ones(term_count))
        coefficients, inverse = regression.slopes[..., 0], regression.slopes[..., 1:]
        is_dependent = inverse.diagonal(axis1=1, axis2=2) == 0
        null_vectors = (np.eye(term_count) - inverse @ matrices[:, :-1, :-1]) * is_dependent[
            :, None
        ]
        degrees_of_freedom = sums.rows - sums.intercepts - regression.rank
        squares = regression.residual[:, 0, 0]
        rounding_error = COLLINEARITY_TOLERANCE * matrices[:, -1, -1] + 1e-24 * sums.totals[-1] ** 2
        variance = divide_or_nan(squares, degrees_of_freedom * (squares > rounding_error))
        return cls(coefficients, inverse, null_vectors, variance, degrees_of_freedom, sums.rows)

    @property
    def covariance(self) -> np.ndarray:
        """The covariance (width, terms, terms) of `coefficients`, assuming independent rows."""
        return self.residual_variance[:, None, None] * self.inverse

    def find_estimable(self, contrasts: np.ndarray) -> np.ndarray:
        """Return whether each of `contrasts` (count, terms) is unique, shaped (width, count)."""
        norms = np.linalg.norm(contrasts, axis=1)
        limits = (
            MAX_NULL_COSINE * norms[:, None] * np.linalg.norm(self.null_vectors, axis=1)[:, None]
        )
        return (np.abs(contrasts @ self.null_vectors) <= limits).all(axis=2) & (norms > 0)
