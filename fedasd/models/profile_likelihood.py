"""Logistic regression with one intercept per site, which is profiled out and never transmitted."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedasd.families.logistic import (
    compute_bernoulli_variance,
    compute_log_loss,
    compute_logit,
    compute_probability,
)
from fedasd.models.rows import FeatureRows

MAX_ITERATION_COUNT = 200
PROBABILITY_TOLERANCE = 1e-13


@dataclass(frozen=True)
class ProfileLikelihood:
    """One model's likelihood on `rows`. Its terms are the scaled features, then an intercept."""

    rows: FeatureRows
    mean: np.ndarray  # (width,)
    inverse_scale: np.ndarray  # (width,)
    sites: np.ndarray | None  # (rows,): indices from 0, or None if all rows share the intercept
    logits: np.ndarray  # (rows,)
    is_used: np.ndarray  # (rows,): a single-class site has no information about the slopes

    @classmethod
    def from_weights(
        cls,
        rows: FeatureRows,
        row_mask: np.ndarray,
        sites: np.ndarray | None,
        mean: np.ndarray,
        inverse_scale: np.ndarray,
        weights: np.ndarray,
    ) -> "ProfileLikelihood":
        """Evaluate the model at `weights` (width + 1,), with each site's optimal intercept.

        The rows outside `row_mask` contribute nothing.
        """
        chunks = (chunk.scale_features(mean, inverse_scale) for _, chunk in rows.iterate_chunks(1))
        logits = np.concatenate([features @ weights[:-1] for features in chunks])
        if sites is None:
            return cls(rows, mean, inverse_scale, None, logits + weights[-1], row_mask)
        sites = np.where(row_mask, sites + 1, 0)  # so that unused rows affect no site's intercept
        sites = (np.cumsum(np.bincount(sites) > 0) - 1)[sites]  # renumbered consecutively
        prevalences = np.bincount(sites, rows.outcome) / np.bincount(sites)
        has_both_classes = (prevalences > 0) & (prevalences < 1)
        prevalences = np.where(has_both_classes, prevalences, 0.5)
        logits += _solve_site_intercepts(logits, sites, prevalences)[sites]
        return cls(rows, mean, inverse_scale, sites, logits, has_both_classes[sites] & row_mask)

    @property
    def site_intercept_count(self) -> int:
        """The number of intercepts that were profiled out."""
        return 0 if self.sites is None else len(np.unique(self.sites[self.is_used]))

    def compute_loss(self) -> float:
        """Return the negative log likelihood, summed over the rows."""
        return compute_log_loss(self.logits, self.rows.outcome) @ self.is_used

    def compute_gradient(self) -> np.ndarray:
        """Return the gradient (width + 1,) of the loss.

        Each site's residuals sum to zero, so the design needs no centring.
        """
        residuals, chunks = self._compute_residuals(), self._iterate_design()
        return np.sum([residuals[row_slice] @ design for row_slice, design in chunks], axis=0)

    def compute_hessian(self) -> np.ndarray:
        """Return the Hessian (width + 1, width + 1) of the loss."""
        row_weights = compute_bernoulli_variance(self.logits) * self.is_used
        chunk_hessians = [
            (design.T * row_weights[row_slice]) @ design
            for row_slice, design in self._iterate_centered_design()
        ]
        return np.sum(chunk_hessians, axis=0)

    def sum_gradient_products(self, groups: np.ndarray) -> np.ndarray:
        """Return the sum over `groups` (rows,) of the outer product of each group's gradient."""
        group_indices = np.unique(groups, return_inverse=True)[1]
        residuals = self._compute_residuals()
        gradients = np.zeros((group_indices.max() + 1, len(self.mean) + 1))
        for row_slice, design in self._iterate_centered_design():
            np.add.at(gradients, group_indices[row_slice], design * residuals[row_slice, None])
        return gradients.T @ gradients

    def _compute_residuals(self) -> np.ndarray:
        return (compute_probability(self.logits) - self.rows.outcome) * self.is_used

    def _iterate_design(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the design in chunks. With site intercepts, the shared intercept's column is 0."""
        for row_slice, chunk in self.rows.iterate_chunks(1):
            features = chunk.scale_features(self.mean, self.inverse_scale)
            constant = np.full(len(chunk), float(self.sites is None))
            yield row_slice, np.column_stack([features, constant])

    def _iterate_centered_design(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the design minus each site's weighted mean, which the site's intercept absorbs."""
        if self.sites is None:
            yield from self._iterate_design()
            return
        row_weights, sites = compute_bernoulli_variance(self.logits), self.sites
        site_means = np.zeros((sites.max() + 1, len(self.mean) + 1))
        for row_slice, design in self._iterate_design():
            np.add.at(site_means, sites[row_slice], design * row_weights[row_slice, None])
        site_means /= np.maximum(np.bincount(sites, row_weights), 1e-300)[:, None]
        for row_slice, design in self._iterate_design():
            yield row_slice, design - site_means[sites[row_slice]]


def _solve_site_intercepts(
    logits: np.ndarray, sites: np.ndarray, prevalences: np.ndarray
) -> np.ndarray:
    """Return the offsets to `logits` that make each site's mean probability equal its prevalence.

    This is Newton's method, with bisection wherever a step would leave the bracket.
    """
    row_counts, max_abs_logit = np.bincount(sites), np.abs(logits).max()
    lower, upper = (
        compute_logit(prevalences) - max_abs_logit,
        compute_logit(prevalences) + max_abs_logit,
    )
    intercepts = compute_logit(prevalences) - np.bincount(sites, logits) / row_counts
    for _ in range(MAX_ITERATION_COUNT):
        predicted = compute_probability(logits + intercepts[sites])
        gradient = np.bincount(sites, predicted) - prevalences * row_counts
        has_converged = np.abs(gradient) <= PROBABILITY_TOLERANCE * row_counts
        if has_converged.all():
            break
        lower = np.where(gradient < 0, intercepts, lower)
        upper = np.where(gradient > 0, intercepts, upper)
        curvature = np.maximum(np.bincount(sites, predicted * (1 - predicted)), 1e-200)
        trial = intercepts - gradient / curvature
        trial = np.where((lower < trial) & (trial < upper), trial, (lower + upper) / 2)
        intercepts = np.where(has_converged, intercepts, trial)
    return intercepts
