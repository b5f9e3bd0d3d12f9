"""One sweep point of `normative`: fit each fold's curves, and score the persons it holds out."""

from dataclasses import replace

import numpy as np

from fedasd.analyses.analysis import POOLED_FIT_NOTE, FederationContext, Result
from fedasd.analyses.normative import tables
from fedasd.analyses.normative.model import (
    MIN_PERSON_WEIGHT,
    find_age_column,
    has_site_term,
    needs_pooled_knots,
)
from fedasd.analyses.normative.queries import (
    AGE_EDGES,
    KNOT_QUANTILES,
    ControlAges,
    NormDeviations,
    NormMeans,
    NormSpreads,
)
from fedasd.data.partition import has_split_groups
from fedasd.errors import FedasdError, RequestRejectedError
from fedasd.federation.parameters import QueryScope
from fedasd.federation.plan import PlanEntry
from fedasd.federation.query import QueryRunner
from fedasd.federation.session import QuerySession
from fedasd.statistics.rare_features import FeatureSides, describe_rare_features, query_feature_mask
from fedasd.study import Study
from fedasd.study.formula import RandomTerm

MIN_CONTROL_COUNT = 20  # who have a feature, in every model's training rows
MAX_ITERATION_COUNT = 30
LOG_SD_TOLERANCE = 1e-3  # on the root mean square of a step's change in the controls' log SD
MAX_LOG_SD_STEP = 0.5  # likewise
COLLINEARITY_TOLERANCE = 1e-10  # on the eigenvalues of the design's scaled products
NO_SITE_TERM_WARNING = (
    "analysis.formula lacks `site`, so the sites' differences are in the z-scores."
)


def validate(study: Study) -> None:
    """Reject a study that is private, has no controls, or defines no curves over age."""
    formula, age_column = study.formula, find_age_column(study)
    problems = {
        "a private study cannot fit norms, because each z-score depends on its site's other "
        "controls, and clipping would distort the tails. Remove privacy.epsilon; real centres "
        "then need allow_exact_sums": study.is_private,
        "it needs a binary label or none, to find the controls. Pick two classes in data.keep": (
            not study.family.has_positive_class
        ),
        "it fits controls only. Remove `label` from analysis.formula": formula.uses_label,
        "analysis.formula needs a numeric age, as in `ns(age) + sex + site`": not age_column,
        "analysis.formula needs its intercept. Remove `0` or `- 1`": not (
            formula.has_intercept or formula.has_site_intercepts
        ),
        "its only random term is `(1 | site)`, and each person counts once. Remove the others": any(
            term != RandomTerm("site", (), True) for term in formula.random_terms
        ),
        f"it selects knots only for {age_column!r}. Declare those of other splines": any(
            needs_pooled_knots(item) and item.column != age_column for item in formula.variables
        ),
    }
    if problem := next((text for text, is_present in problems.items() if is_present), None):
        raise RequestRejectedError(f"analysis.kind='normative': {problem}.")


def plan_queries(scope: QueryScope) -> list[PlanEntry]:
    """Return the plan entries of `analyse`."""
    return [
        PlanEntry(FeatureSides, int(scope.layout.table_width > 0)),
        PlanEntry(ControlAges),
        PlanEntry(NormMeans),
        PlanEntry(NormSpreads, MAX_ITERATION_COUNT),
        PlanEntry(NormDeviations),
    ]


def analyse(session: QuerySession, study: Study, context: FederationContext) -> Result:
    """Fit the curves on the controls, and compare the held-out controls and cases with them."""
    run_query: QueryRunner = session
    site, notes = context.pooled_site, []
    has_several_sites = bool(np.ptp(site.cohort.sites)) if site else len(context.sites) > 1
    has_site_effects = has_several_sites and has_site_term(study)
    splits_sites = has_site_effects and study.federation.clients != "sites"
    if site and (splits_sites or has_split_groups(site.cohort, study)):
        run_query = site.run_query
        notes.append(POOLED_FIT_NOTE)
    has_labels = bool(context.census.classes.any())
    ages = run_query(ControlAges(has_labels))
    knots, age_range, chart_range = _select_ages(ages.person_counts)
    feature_mask = query_feature_mask(run_query, context.census.exact_totals, context.layout)
    query, fit_notes = _fit_curves(
        run_query, NormMeans(has_labels, has_site_effects, knots), age_range, feature_mask
    )
    model = query.get_model(study, -1)
    covariate_means = ages.covariate_totals / ages.person_counts.sum()
    result = tables.build_result(
        model, run_query(query), context.layout, chart_range, covariate_means
    )
    notes += [*describe_rare_features(feature_mask, context.layout), *fit_notes]
    warnings = (NO_SITE_TERM_WARNING,) if has_several_sites and not has_site_effects else ()
    details = {"control_count": round(ages.person_counts.sum())}
    return result + Result({}, tuple(notes), warnings, details, vars(model.curves))


def _select_ages(person_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the knots, the controls' age range, and that range without the outermost persons."""
    cumulative_counts = person_counts.cumsum()
    if (total := cumulative_counts[-1]) < MIN_CONTROL_COUNT - 1e-6:
        raise FedasdError(
            f"A normative model needs at least {MIN_CONTROL_COUNT} controls to train on. Add data, "
            "or check data.positive and data.split."
        )

    def find_bins(*ranks: float) -> np.ndarray:
        return np.searchsorted(cumulative_counts, ranks)

    knots = np.unique(AGE_EDGES[find_bins(*np.multiply(KNOT_QUANTILES, total) - 1e-6)])
    if len(knots) < 2:
        raise FedasdError(
            "Nearly all controls have one age, to two significant digits, so no curve can be "
            "fitted. Use a sample with a wider range of ages."
        )
    age_range = AGE_EDGES[find_bins(1e-6, total - 1e-6) + np.arange(2)]
    return knots, age_range, AGE_EDGES[find_bins(MIN_PERSON_WEIGHT, total - MIN_PERSON_WEIGHT)]


def _fit_curves(
    run_query: QueryRunner, query: NormMeans, age_range: np.ndarray, feature_mask: np.ndarray
) -> tuple[NormDeviations, list[str]]:
    """Fit each model's mean by least squares, and its log SD to the absolute residuals.

    Return the query that evaluates the models, and notes.
    """
    sums = run_query(query)
    totals, counts = sums.design_totals, np.maximum(sums.design_totals[..., :1], 1)
    products, targets = sums.design_products, sums.feature_products
    if query.has_site_effects:  # the intercept is then the sites' mean, weighted by their controls
        products = products + totals[..., None] * (totals / counts)[..., None, :]
        targets = targets + totals * sums.feature_totals[..., None] / counts
    inverse, leverage = _invert_products(products)
    mean = np.einsum("mwcd,mwd->mcw", inverse, targets)

    # Fisher scoring of a gamma regression. Absolute residuals resist outliers better than squares.
    spreads = NormSpreads(**vars(query), mean=mean, log_sd=np.zeros(mean.shape))
    step, rates = np.zeros(totals.shape), np.ones(counts.shape)
    for _ in range(MAX_ITERATION_COUNT):
        spreads = replace(spreads, log_sd=spreads.log_sd + step.swapaxes(1, 2))
        sizes = run_query(spreads)
        mean_sizes = sizes.products[..., :1] / counts
        gradient = (sizes.products - mean_sizes * totals) / np.maximum(mean_sizes, 1e-300)
        rates[(gradient * step).sum(axis=2) < 0] *= 0.7  # the last step passed the optimum
        step = np.einsum("mwcd,mwd->mwc", inverse, gradient)
        lengths = np.sqrt(np.abs((gradient * step).sum(axis=2, keepdims=True)) / counts)
        is_moving = lengths > LOG_SD_TOLERANCE
        step *= is_moving * rates / np.maximum(lengths / MAX_LOG_SD_STEP, 1)
        if not is_moving[:, feature_mask].any():
            break

    # The intercept makes the standardised residuals' variance 1.
    parameter_counts = np.einsum("mwcd,mwdc->mw", inverse, products)
    degrees_of_freedom = counts[..., 0] - parameter_counts - np.maximum(sums.site_counts - 1, 0)
    variances = sizes.squares / np.maximum(degrees_of_freedom, 1)
    has_variance = variances > (1e-9 * sums.feature_totals / counts[..., 0]) ** 2
    is_valid = has_variance & (counts[..., 0] > MIN_CONTROL_COUNT - 1e-6) & ~is_moving[..., 0]
    is_fitted = is_valid.all(axis=0) & feature_mask
    log_sd = spreads.log_sd + np.where(is_fitted, 0, np.nan)
    log_sd[:, 0] += np.log(np.where(is_fitted, variances, 1)) / 2
    problem = (
        f"under {MIN_CONTROL_COUNT} training controls have a value, at sites with enough controls, "
        "or the values are constant within a site or a subgroup"
    )
    if not is_fitted.any():
        raise FedasdError(f"No feature has a normative model: {problem}. Add controls.")
    unfitted_count = np.count_nonzero(feature_mask & ~is_fitted)
    notes = [f"Features without a model, since {problem}: {unfitted_count:,}."][:unfitted_count]
    arrays = {"mean": np.where(is_fitted, mean, np.nan), "log_sd": log_sd, "leverage": leverage}
    return NormDeviations(**vars(query), **arrays, age_range=age_range), notes


def _invert_products(products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pseudo-inverse, and an inverse that is huge along the undetermined directions."""
    norms = np.sqrt(np.abs(np.diagonal(products, axis1=-2, axis2=-1)))
    norms = np.where(norms > 0, norms, 1)
    eigenvalues, vectors = np.linalg.eigh(products / norms[..., None] / norms[..., None, :])
    vectors /= norms[..., None]
    reciprocals = 1 / np.maximum(eigenvalues, COLLINEARITY_TOLERANCE)
    is_determined = eigenvalues > COLLINEARITY_TOLERANCE
    return (
        (vectors * (is_determined * reciprocals)[..., None, :]) @ vectors.swapaxes(-1, -2),
        (vectors * reciprocals[..., None, :]) @ vectors.swapaxes(-1, -2),
    )
