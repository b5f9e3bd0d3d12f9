"""Coefficients of a formula with random terms, which equal those of the pooled REML fit."""

from dataclasses import replace

import numpy as np

from fedasd.analyses.analysis import FederationContext
from fedasd.analyses.associate.basis import orthonormalize_columns
from fedasd.analyses.associate.estimates import CoefficientEstimates
from fedasd.analyses.associate.mixed_queries import (
    MixedModelGroups,
    MixedModelProducts,
    RandomDesign,
)
from fedasd.analyses.associate.queries import AssociationQuery
from fedasd.analyses.document import Row
from fedasd.data.diagnostics import format_list
from fedasd.errors import FedasdError
from fedasd.federation.parameters import QueryScope
from fedasd.federation.plan import PlanEntry
from fedasd.federation.query import QueryRunner
from fedasd.models.least_squares import LeastSquaresFit
from fedasd.models.mixed.fitting import MAX_EVALUATION_COUNT, FitStatus, MixedModelFits, fit_by_reml
from fedasd.models.mixed.sums import MixedModelSums
from fedasd.study import Study
from fedasd.tabulation import divide_or_nan

RESIDUAL_GROUP = "Residual"
MAX_LISTED_FEATURES = 5
MIN_WHITENING_PIVOT = 1e-13  # below it, a random slope's column follows from the earlier ones
IDENTIFICATION_REQUIREMENT = (
    "A random term needs several groups that the other terms do not explain, some of them with "
    "more rows than random effects, and a slope's covariate must vary within groups."
)
STATUS_NOTES = {
    FitStatus.SINGULAR: (
        "Singular fit for {}: a variance is 0, or a correlation is ±1. The estimates are still "
        "those of REML, but the data may not support every random term."
    ),
}
STATUS_WARNINGS = {
    FitStatus.NOT_CONVERGED: (
        "No estimate for {}, since the mixed model did not converge. Check that the values vary "
        "within groups, or simplify the random terms."
    ),
    FitStatus.NOT_IDENTIFIED: (
        "No estimate for {}, since the rows do not determine the variances. "
        + IDENTIFICATION_REQUIREMENT
    ),
}


def plan_mixed_models(scope: QueryScope) -> list[PlanEntry]:
    """Return the plan entries of `estimate_by_reml`, or none without a random term."""
    if not scope.study.formula.random_terms:
        return []
    return [PlanEntry(MixedModelGroups), PlanEntry(MixedModelProducts, MAX_EVALUATION_COUNT)]


def require_random_sites(study: Study, has_real_sites: bool) -> None:
    """Reject a random term for the site if each client holds a part of the data's only site."""
    for term in study.formula.random_terms:
        if term.group == "site" and not has_real_sites:
            raise FedasdError(
                f"analysis.formula: {term.name} needs several sites, but the data has one. Name "
                "the sites' column in data.site, or remove the term."
            )


def estimate_by_reml(
    run_query: QueryRunner,
    study: Study,
    context: FederationContext,
    query: AssociationQuery,
    initial_fit: LeastSquaresFit,
    contrasts: np.ndarray,
) -> CoefficientEstimates:
    """Return the `contrasts` of each feature that `initial_fit` leaves a residual.

    The sites send nothing about the other features.
    """
    design, is_fitted = RandomDesign.from_study(study), ~np.isnan(initial_fit.residual_variance)
    if not is_fitted.any():
        missing = np.full((len(is_fitted), len(contrasts), len(contrasts)), np.nan)
        return CoefficientEstimates(
            initial_fit.row_counts, missing[:, 0], missing, missing[:, 0], missing[:, 0, 0]
        )
    query = replace(query, feature_mask=is_fitted)
    design_sums = run_query(MixedModelGroups(**vars(query)))
    moments = design.unpack_matrices(design_sums.products / context.census.exact_totals.row_count)
    fits = _fit_features(run_query, design, query, initial_fit, moments, contrasts)
    names = np.array(context.layout.feature_names)[is_fitted]
    counts = {"n": initial_fit.row_counts[is_fitted].astype(int)} | {
        f"{group}_count": group_counts[is_fitted].astype(int)
        for group, group_counts in zip(design.groups, design_sums.group_counts, strict=True)
    }
    if set(fits.statuses) == {FitStatus.NOT_IDENTIFIED}:
        raise FedasdError(_describe_unidentified_model(study, counts))

    def expand_values(values: np.ndarray) -> np.ndarray:
        expanded = np.full((len(is_fitted), *values.shape[1:]), np.nan)
        expanded[is_fitted] = values
        return expanded

    within_site_variances = fits.residual_variances + sum(
        np.einsum("fij,ij->f", covariance, products)
        for group, covariance, products in zip(
            design.groups, fits.random_covariances, moments, strict=True
        )
        if group != "site"
    )
    columns = {"feature": names, "status": fits.statuses, "reml_criterion": fits.criteria} | counts
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    return CoefficientEstimates(
        row_counts=initial_fit.row_counts,
        estimates=expand_values(fits.estimates),
        covariance=expand_values(fits.covariance),
        degrees_of_freedom=expand_values(fits.degrees_of_freedom),
        feature_sds=expand_values(np.sqrt(within_site_variances)),
        notes=_describe_statuses(names, fits.statuses, STATUS_NOTES),
        warnings=_describe_statuses(names, fits.statuses, STATUS_WARNINGS),
        tables={
            "variance_components": _build_component_rows(names, design, fits),
            "mixed_fits": [dict(zip(columns, row, strict=True)) for row in rows],
        },
    )


def _fit_features(
    run_query: QueryRunner,
    design: RandomDesign,
    query: AssociationQuery,
    initial_fit: LeastSquaresFit,
    moments: list[np.ndarray],
    contrasts: np.ndarray,
) -> MixedModelFits:
    """Fit the features of `query.feature_mask`, and return the fits in the data's units.

    The sites use the standardised residuals of `initial_fit` and whitened random designs. That
    leaves the model the same, and makes the iterations independent of offsets and units.
    """
    indices = np.flatnonzero(query.feature_mask)
    coefficients, variances = (
        initial_fit.coefficients[indices],
        initial_fit.residual_variance[indices],
    )
    scales, whitening = np.sqrt(variances), list(map(_compute_whitening, moments))

    def evaluate_sums(subset: np.ndarray, covariances: list[np.ndarray]) -> MixedModelSums:
        feature_mask = np.isin(np.arange(len(query.feature_mask)), indices[subset])
        return run_query(
            MixedModelProducts(
                **vars(replace(query, feature_mask=feature_mask)),
                coefficients=coefficients[subset],
                residual_scales=scales[subset],
                variance_parameters=design.pack_matrices(covariances),
                whitening=design.pack_matrices([matrix.T for matrix in whitening]),
            )
        )

    is_independent = initial_fit.inverse[indices].diagonal(axis1=1, axis2=2) != 0
    residual_counts = initial_fit.degrees_of_freedom[indices]
    fits = fit_by_reml(
        evaluate_sums, list(map(len, moments)), is_independent, residual_counts, contrasts
    )
    log_pivots = np.log(np.where(is_independent, query.basis.diagonal(), 1)).sum(axis=1)
    return replace(
        fits,
        estimates=coefficients @ contrasts.T + scales[:, None] * fits.estimates,
        covariance=variances[:, None, None] * fits.covariance,
        residual_variances=variances * fits.residual_variances,
        random_covariances=[
            variances[:, None, None] * (matrix @ covariance @ matrix.T)
            for matrix, covariance in zip(whitening, fits.random_covariances, strict=True)
        ],
        criteria=fits.criteria + residual_counts * np.log(variances) - 2 * log_pivots,
    )


def _compute_whitening(products: np.ndarray) -> np.ndarray:
    """Return an upper triangular T that orthonormalises the columns with the inner `products`."""
    scales = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), 1))
    min_pivots = np.full(len(scales), MIN_WHITENING_PIVOT)
    basis, is_aliased = orthonormalize_columns(products / np.outer(scales, scales), min_pivots)
    return basis * ~is_aliased / scales[:, None]


def _describe_unidentified_model(study: Study, counts: dict[str, np.ndarray]) -> str:
    terms = " + ".join(term.name for term in study.formula.random_terms)
    sizes = ", ".join(f"{name} = {values.max():,}" for name, values in counts.items())
    return (
        f"analysis.formula: the data ({sizes}) does not determine the variances of {terms}. "
        f"{IDENTIFICATION_REQUIREMENT} Simplify the random terms, or name the groups' column in "
        "data.site, data.id or data.group."
    )


def _describe_statuses(
    names: np.ndarray, statuses: np.ndarray, templates: dict[FitStatus, str]
) -> tuple[str, ...]:
    messages = []
    for status, template in templates.items():
        if matches := names[statuses == status].tolist():
            listing = format_list(matches, MAX_LISTED_FEATURES)
            features = f"{len(matches):,} of {len(names):,} features ({listing})"
            messages.append(template.format(features if len(names) > 1 else listing))
    return tuple(messages)


def _build_component_rows(
    names: np.ndarray, design: RandomDesign, fits: MixedModelFits
) -> list[Row]:
    """Return the rows of variance_components.csv, which has the layout that lme4 prints."""
    components: list[tuple[str, str | None, dict[str, np.ndarray]]] = []
    levels = zip(design.groups, design.columns, fits.random_covariances, strict=True)
    for group, columns, covariance in levels:
        variances = np.maximum(covariance.diagonal(axis1=1, axis2=2), 0)
        products = np.sqrt(variances[:, None] * variances[:, :, None])
        correlations = divide_or_nan(covariance, products).clip(-1, 1)
        for index, column in enumerate(columns):
            values = {"variance": variances[:, index]} | {
                f"correlation_{earlier.name}": correlations[:, index, earlier_index]
                for earlier_index, earlier in enumerate(columns[:index])
            }
            components.append((group, column.name, values))
    components.append((RESIDUAL_GROUP, None, {"variance": fits.residual_variances}))
    keys = dict.fromkeys(key for *_, values in components for key in values)
    return [
        {"feature": str(names[index]), "group": group, "term": term}
        | {key: float(values[key][index]) if key in values else np.nan for key in keys}
        for index in np.flatnonzero(np.isfinite(fits.residual_variances))
        for group, term, values in components
    ]
