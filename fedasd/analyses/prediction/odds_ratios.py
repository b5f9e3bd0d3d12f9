"""Odds ratios from an unpenalised fit, adjusted for site and clustered by person.

The fit uses the complete rows. An imputed mean would leave part of a feature's effect to the
features that correlate with it.
"""

from dataclasses import dataclass, field, replace
from itertools import compress, repeat
from math import erfc

import numpy as np

from fedasd.analyses.analysis import FederationContext
from fedasd.analyses.document import Row
from fedasd.analyses.prediction.candidates import TrainingJob, build_candidates
from fedasd.analyses.prediction.cross_validation import build_checkpointed_objective
from fedasd.analyses.prediction.queries.odds import (
    CompleteRows,
    CompleteRowTotals,
    Hessian,
    HessianSums,
    OddsGradient,
)
from fedasd.cohort import MIN_CELL_COUNT, Layout
from fedasd.data.diagnostics import format_count, format_list
from fedasd.data.partition import has_split_groups
from fedasd.families.fieller import Z_95
from fedasd.models.batch import FINAL_FOLD, ModelBatch
from fedasd.statistics.false_discovery import compute_q_values
from fedasd.training import exact

MAX_LISTED_FEATURES = 5
MAX_STANDARD_ERROR = 30.0  # of a standardised slope; above it, the Hessian counts as singular
# With a singular Hessian, a larger standardised slope indicates separation and not collinearity.
DIVERGENCE_WEIGHT_THRESHOLD = 1.5
SEPARATION_MESSAGE = (
    "Some combination of the features separates the classes, completely or partly, so the odds "
    "ratios are infinite and are not reported."
)
COLLINEARITY_MESSAGE = (
    "Some features are collinear with other features or with the sites, so their odds ratios are "
    "not identifiable."
)
SINGLE_CLASS_SITES_MESSAGE = (
    "No site has both classes, so the odds ratios cannot be distinguished from site differences."
)


@dataclass(frozen=True)
class OddsRatios:
    """The rows of odds_ratios.csv, and the details and notes that the report needs."""

    rows: list[Row] = field(default_factory=list)
    details: Row = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def estimate_odds_ratios(job: TrainingJob, context: FederationContext) -> OddsRatios:
    """Estimate the odds ratios, with Wald intervals from the Hessian at the optimum."""
    if (pooled_site := context.pooled_site) and (
        job.study.federation.clients != "sites" or has_split_groups(pooled_site.cohort, job.study)
    ):
        # No client could solve for a split site's intercept, or sum a split person's gradient.
        job = replace(job, run_query=pooled_site.run_query)
    model, required_mask = _build_standardised_model(job)
    totals = job.run_query(CompleteRows(required_mask, model.mean[0]))
    # Among the complete rows, a further feature may be constant, or single out a few persons.
    feature_mask = required_mask & totals.compute_feature_mask()
    if totals.class_person_counts.min() < max(MIN_CELL_COUNT, required_mask.sum()):
        note = _explain_too_few_persons(totals, required_mask, job.layout)
        return OddsRatios(details={"no_odds_ratios": note}, notes=(note,))

    model = replace(model, inverse_scale=model.inverse_scale * feature_mask)
    solution = _fit_unpenalised(job, model, required_mask)
    model = solution.batch
    is_clustered = context.census.exact_totals.has_repeated_persons
    sums = job.run_query(Hessian(required_mask, *_get_parameters(model), is_clustered))
    row_count, _, site_term_count = sums.counts.round().astype(int).tolist()
    complete_count, total_count = totals.row_counts.round().astype(int).tolist()
    notes: tuple[str, ...] = ()
    if complete_count < total_count:
        notes = (_describe_complete_rows(totals, required_mask & ~feature_mask, job.layout),)
    # The common intercept is a parameter only if there are no site terms.
    term_indices = np.flatnonzero(np.append(feature_mask, not site_term_count))
    if reason := _find_unidentifiable_reason(solution, sums, feature_mask, term_indices):
        return OddsRatios(details={"no_odds_ratios": " ".join((*notes, reason))})

    inverse_scale = model.inverse_scale[0, feature_mask]
    covariance, degrees_of_freedom = _compute_covariance(sums, term_indices)
    variances = np.diag(covariance)[: feature_mask.sum()]
    standard_errors = np.sqrt(variances) * inverse_scale
    names = np.array(job.layout.feature_names)[feature_mask].tolist()
    slopes = model.weights[0, :-1][feature_mask] * inverse_scale
    details = {"site_terms": site_term_count, "rows": row_count, "is_clustered": is_clustered}
    rows = list(map(_build_row, names, slopes, standard_errors, repeat(degrees_of_freedom)))
    q_values = compute_q_values(np.array([row["p"] for row in rows]))
    rows = [row | {"q": q, "n": row_count} for row, q in zip(rows, q_values, strict=True)]
    return OddsRatios(rows, details, notes)


def _build_standardised_model(job: TrainingJob) -> tuple[ModelBatch, np.ndarray]:
    """Return the untrained model, and a mask (width,) of the features that vary."""
    candidates = build_candidates(job, np.array([FINAL_FOLD]), np.zeros(job.layout.width + 1))
    model, variance = candidates.batch.select_model(0), candidates.variance[0]
    feature_mask = variance > 0
    # An unpenalised fit does not depend on data.scaling, so the features are always standardised.
    inverse_scale = model.inverse_scale / np.sqrt(np.where(feature_mask, variance, 1))
    return replace(model, inverse_scale=inverse_scale, penalty=np.zeros(1)), feature_mask


def _fit_unpenalised(
    job: TrainingJob, model: ModelBatch, required_mask: np.ndarray
) -> exact.ExactSolution:
    """Maximise the likelihood of the rows that have every feature in `required_mask`."""
    objective = build_checkpointed_objective(
        replace(job, name="odds"),
        model,
        lambda batch: OddsGradient(required_mask, *_get_parameters(batch)),
    )
    variance = (model.inverse_scale > 0) * 1.0
    return exact.solve_models(objective, model, variance, np.ones(1, bool), job.study.family)


def _get_parameters(model: ModelBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return model.mean[0], model.inverse_scale[0], model.weights[0]


def _explain_too_few_persons(
    totals: CompleteRowTotals, required_mask: np.ndarray, layout: Layout
) -> str:
    feature_count = int(required_mask.sum())
    missing_counts = totals.missing_counts.round() * required_mask
    order = np.argsort(-missing_counts, kind="stable")[: np.count_nonzero(missing_counts)]
    names = [layout.feature_names[index] for index in order]
    remedy = "Name fewer in data.features"
    if names:
        remedy += f"; the most often missing are {format_list(names, MAX_LISTED_FEATURES)}"
    return (
        f"There are no odds ratios: {format_count(feature_count, 'feature')} require "
        f"{max(MIN_CELL_COUNT, feature_count)} people of each class with no missing value, and "
        f"there are fewer. {remedy}."
    )


def _describe_complete_rows(
    totals: CompleteRowTotals, omitted_mask: np.ndarray, layout: Layout
) -> str:
    complete_count, total_count = totals.row_counts
    note = (
        f"Odds ratios use the {complete_count:,.0f} of {total_count:,.0f} rows that are complete."
    )
    if omitted_mask.any():
        names = format_list(list(compress(layout.feature_names, omitted_mask)), MAX_LISTED_FEATURES)
        note += f" Fewer than {MIN_CELL_COUNT} of those people differ on {names}."
    return note


def _find_unidentifiable_reason(
    solution: exact.ExactSolution,
    sums: HessianSums,
    feature_mask: np.ndarray,
    term_indices: np.ndarray,
) -> str | None:
    """Return why the odds ratios cannot be estimated, or None if they can."""
    if not sums.counts[0].round():
        return SINGLE_CLASS_SITES_MESSAGE
    if solution.separated[0] or not solution.converged[0]:
        return SEPARATION_MESSAGE
    hessian = _select_submatrix(sums.hessian, term_indices)
    if not feature_mask.any() or np.linalg.eigvalsh(hessian)[0] < MAX_STANDARD_ERROR**-2:
        is_diverging = np.abs(solution.batch.weights[0, :-1]).max() > DIVERGENCE_WEIGHT_THRESHOLD
        return SEPARATION_MESSAGE if is_diverging else COLLINEARITY_MESSAGE
    return None


def _compute_covariance(
    sums: HessianSums, term_indices: np.ndarray
) -> tuple[np.ndarray, float | None]:
    """Return the covariance and, if persons repeat, the degrees of freedom of Student's t.

    It is the inverse Hessian or the cluster-robust sandwich. With few persons for the parameters,
    the sandwich is too small, so it is scaled by the persons over their degrees of freedom.
    """
    inverse = np.linalg.inv(_select_submatrix(sums.hessian, term_indices))
    if not sums.gradient_products.size:
        return inverse, None
    _, person_count, site_term_count = sums.counts
    degrees_of_freedom = max(person_count - len(term_indices) - site_term_count, 1)
    sandwich = inverse @ _select_submatrix(sums.gradient_products, term_indices) @ inverse
    return person_count / degrees_of_freedom * sandwich, degrees_of_freedom


def _select_submatrix(matrix: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return matrix[np.ix_(indices, indices)]


def _build_row(
    feature: str, slope: float, standard_error: float, degrees_of_freedom: float | None
) -> Row:
    statistic = abs(slope) / standard_error
    if degrees_of_freedom is None:
        quantile, p_value = Z_95, erfc(statistic / 2**0.5)
    else:
        from scipy.special import stdtr, stdtrit

        quantile = stdtrit(degrees_of_freedom, 0.975)
        p_value = 2 * stdtr(degrees_of_freedom, -statistic)
    log_ratios = slope + quantile * standard_error * np.array([0, -1, 1])
    ratio, low, high = np.exp(np.clip(log_ratios, -700, 700))  # exp overflows above 709
    return {"feature": feature, "ratio": ratio, "ratio_low": low, "ratio_high": high, "p": p_value}
