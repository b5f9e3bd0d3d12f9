"""The REML criterion with β and σ² profiled out, and its derivatives, from the summed replies."""

from dataclasses import dataclass
from math import isqrt

import numpy as np

from fedasd.models.mixed.sums import MixedModelSums, unpack_symmetric


@dataclass(frozen=True)
class RemlProfile:
    """Each feature's fit at given variance parameters. The first axis indexes the features.

    P is V⁻¹ with the fixed design projected out, and G the derivative of V by one parameter.
    """

    criterion: np.ndarray  # -2 times the restricted log-likelihood
    gradient: np.ndarray  # (features, parameters)
    hessian: np.ndarray  # (features, parameters, parameters)
    expected_hessian: np.ndarray  # the same shape
    traces: np.ndarray  # (features, parameters): tr(PG), over the residual degrees of freedom
    information_bounds: np.ndarray  # (features, parameters): tr(V⁻¹GV⁻¹G), as if β were known
    residual_variance: np.ndarray
    estimates: np.ndarray  # (features, terms)
    covariances: np.ndarray  # (features, terms, terms): of the estimates
    covariance_gradients: np.ndarray  # (features, parameters, terms, terms)

    @classmethod
    def from_sums(
        cls, sums: MixedModelSums, is_independent: np.ndarray, residual_counts: np.ndarray
    ) -> "RemlProfile":
        """Profile the criterion on the columns that `is_independent` (features, terms) marks.

        `residual_counts` (features,) is the row count less the number of fixed effects.
        """
        parameter_count = isqrt(2 * sums.log_determinants.shape[1]) - 1
        first, second = slice(1, 1 + parameter_count), slice(1 + parameter_count, None)
        matrices = unpack_symmetric(sums.products)
        is_retained = is_independent[:, :, None] & is_independent[:, None]
        design = np.where(is_retained, matrices[:, 0, :-1, :-1], np.eye(is_retained.shape[1]))
        inverse = np.linalg.inv(design) * is_retained
        estimates = np.einsum("fij,fj->fi", inverse, matrices[:, 0, :-1, -1])

        # A times `weights` is the residual.
        weights = np.column_stack([-estimates, np.ones(len(estimates))])
        residual_products = np.einsum("fdij,fj->fdi", matrices, weights)
        squares = np.einsum("fdi,fi->fd", residual_products, weights)
        residual_squares = np.maximum(squares[:, 0], np.finfo(float).eps * matrices[:, 0, -1, -1])
        cross_terms = residual_products[:, first, :-1]
        refit_terms = cross_terms @ inverse @ cross_terms.swapaxes(1, 2)
        log_gradient = squares[:, first] / residual_squares[:, None]
        log_hessian = unpack_symmetric(squares[:, second]) - 2 * refit_terms
        log_hessian = log_hessian / residual_squares[:, None, None] - _multiply_outer(log_gradient)

        determinants = sums.log_determinants + np.einsum(
            "fij,fdij->fd", inverse, matrices[..., :-1, :-1]
        )
        ratios = inverse[:, None] @ matrices[:, first, :-1, :-1]
        information = np.einsum("fkij,flji->fkl", ratios, ratios)
        information -= unpack_symmetric(determinants[:, second])

        variance, counts = residual_squares / residual_counts, residual_counts[:, None]
        traces = determinants[:, first] / counts
        covariances = variance[:, None, None] * inverse
        relative_gradients = log_gradient[..., None, None] * np.eye(inverse.shape[1]) - ratios
        return cls(
            criterion=sums.log_determinants[:, 0]
            + np.linalg.slogdet(design)[1]
            + residual_counts * (1 + np.log(2 * np.pi * variance)),
            gradient=counts * (traces + log_gradient),
            hessian=counts[..., None] * log_hessian - information,
            expected_hessian=information - counts[..., None] * _multiply_outer(traces),
            traces=traces,
            information_bounds=-np.einsum(
                "fkk->fk", unpack_symmetric(sums.log_determinants[:, second])
            ),
            residual_variance=variance,
            estimates=estimates,
            covariances=covariances,
            covariance_gradients=relative_gradients @ covariances[:, None],
        )

    def select_features(self, indices: np.ndarray) -> "RemlProfile":
        """Return a copy with the features `indices`, which is an index array or a boolean mask."""
        return RemlProfile(*(values[indices] for values in vars(self).values()))

    def assign_features(self, indices: np.ndarray, other: "RemlProfile") -> None:
        """Overwrite the features `indices` with those of `other`."""
        for name, values in vars(other).items():
            getattr(self, name)[indices] = values

    def find_identified_features(self) -> np.ndarray:
        """Return a mask of the features whose rows determine every variance parameter."""
        scales = 1 / np.sqrt(np.maximum(self.information_bounds, 1e-12))
        return np.linalg.eigvalsh(self.expected_hessian * _multiply_outer(scales))[:, 0] > 1e-9


def solve_generalized_eigenproblem(
    matrices: np.ndarray, metrics: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues and vectors of `matrices` relative to positive definite `metrics`."""
    scales = 1 / np.sqrt(np.maximum(np.einsum("fkk->fk", metrics), 1e-300))
    eigenvalues, vectors = np.linalg.eigh(metrics * _multiply_outer(scales))
    whitening = scales[:, :, None] * vectors / np.sqrt(np.maximum(eigenvalues, 1e-14))[:, None]
    eigenvalues, vectors = np.linalg.eigh(whitening.swapaxes(1, 2) @ matrices @ whitening)
    return eigenvalues, whitening @ vectors


def _multiply_outer(vectors: np.ndarray) -> np.ndarray:
    return vectors[:, :, None] * vectors[:, None]
