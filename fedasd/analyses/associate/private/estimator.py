"""Each feature's slope on the label, or on each of a formula's terms in turn, from noisy sums.

The features are centred and scaled, and a first fit removes the effects of the site, the covariates
and the label. What is left is clipped near its typical norm, so that a real person fills most of
the bound. Its product with the label's residual then corrects the first fit's slope. The error that
this leaves is the product of the errors in the two fits, and is added to the variance.

Each limit widens as the noise falls, so the estimates tend to the least-squares ones as ε grows.
"""

from dataclasses import replace
from math import sqrt

import numpy as np

from fedasd.analyses.analysis import FederationContext
from fedasd.analyses.associate.estimates import CoefficientEstimates
from fedasd.analyses.associate.private.coefficients import TermSlopes, combine_slopes
from fedasd.analyses.associate.private.design import (
    Design,
    fit_design,
    rebalance_label,
    release_design_sums,
)
from fedasd.analyses.associate.private.design_queries import (
    DesignSums,
    DesignWindows,
    FeatureProducts,
    LabelImbalance,
    TermWindows,
    has_shared_design,
)
from fedasd.analyses.associate.private.first_fit import (
    FirstFit,
    fit_features,
    release_feature_products,
)
from fedasd.analyses.associate.private.residual_queries import (
    Clipping,
    ResidualLevels,
    ResidualNorms,
    ResidualProducts,
    ResidualSquares,
    scale_common_component,
)
from fedasd.analyses.associate.private.terms import (
    TermScales,
    estimate_term_scales,
    list_target_indices,
)
from fedasd.analyses.associate.private.variances import (
    ResidualScale,
    ResidualVariances,
    estimate_residual_scale,
    estimate_residual_variances,
)
from fedasd.cohort import MIN_CELL_COUNT
from fedasd.errors import RequestRejectedError
from fedasd.federation.plan import PlanEntry
from fedasd.federation.session import QuerySession
from fedasd.statistics.label_sums import MAX_LISTED_SITES, LabelSummary
from fedasd.statistics.shrinkage import compute_limit_widening
from fedasd.statistics.standardization import ColumnScales, Window, estimate_column_scales
from fedasd.study import Study

MIN_COVARIATE_LIMIT, MIN_LABEL_LIMIT = 1.9, 2.0  # in SDs; beyond it, a row's weight falls
CLIP_RMS = 0.8  # of the typical one. Clipping also gains precision where the tails are heavy.
MIN_SIGNAL_TO_NOISE = 3.0  # of a divisor
EXCESSIVE_NOISE_NOTE = (
    "Features that lack an estimate, since at this ε the noise hides how a term varies apart from "
    "the sites and the other terms among those who have them: {:,}. It takes more people, fewer "
    "terms or a larger privacy.epsilon."
)
LABEL_ONLY_NOTE = (
    "The whole budget went to the label's coefficient. To estimate the covariates' too, write the "
    "model in analysis.formula."
)
UNRESOLVED_TERM_NOTE = (
    "At this ε the noise hides how {!r} varies within its range, so nothing could be adjusted for "
    "it. Declare a narrower range in data.ranges, or raise privacy.epsilon."
)


def plan_private_estimator(study: Study) -> list[PlanEntry]:
    """Return the plan entries of `estimate_privately`."""
    target_count = len(list_target_indices(study))
    design_entries = [PlanEntry(DesignSums, 2, 11), PlanEntry(LabelImbalance, 1, 7)]
    if has_shared_design(study):
        design_entries = [PlanEntry(TermWindows, 2, 3), PlanEntry(DesignSums, 2, 22)]
    return [
        PlanEntry(DesignWindows, 4, 9),
        *design_entries,
        PlanEntry(FeatureProducts, 1, 16),
        PlanEntry(ResidualNorms, target_count, 0.7),
        PlanEntry(ResidualProducts, target_count, 47),
        PlanEntry(ResidualSquares, target_count, 3.5),
        PlanEntry(ResidualLevels, target_count, 1.8),
    ]


def require_private_formula(study: Study) -> None:
    """Reject a formula that the estimator cannot fit, since it centres every term."""
    if not (study.formula.has_baseline and study.formula.terms):
        raise RequestRejectedError(
            "analysis.formula: a private `associate` estimates slopes about the means, so it "
            "requires a term and either an intercept or `site`. Remove `0 +` or `- 1`, or for "
            "means alone set analysis.kind=describe."
        )


def estimate_privately(
    session: QuerySession, study: Study, context: FederationContext
) -> CoefficientEstimates:
    """Estimate each feature's coefficients, with errors that include the noise."""
    site_names, labels = DesignSums.list_sites(session.plan.scope), context.census.labels
    if study.formula.has_site_intercepts:
        _require_site_intercepts(site_names, context)
    width, scales = context.layout.width, estimate_column_scales(session, DesignWindows, labels)
    features, columns = scales.select_columns(np.s_[-width:]), scales.select_columns(np.s_[:-width])
    terms = estimate_term_scales(session, columns, labels)
    counts = np.maximum(labels.person_count - features.missing_counts, 1)
    slopes = _estimate_slopes(session, labels, terms, features, counts)
    estimates, covariance = combine_slopes(slopes, terms, features, counts)

    pairs = zip(study.data.term_names, columns.is_resolved, strict=False)
    notes = [UNRESOLVED_TERM_NOTE.format(name) for name, is_resolved in pairs if not is_resolved]
    estimates[(counts < 2 * MIN_CELL_COUNT) | bool(notes)] = np.nan
    untested_count = np.isnan(estimates[:, 1:][:, list(slopes)]).any(axis=1).sum()
    if untested_count and not notes:
        notes.append(EXCESSIVE_NOISE_NOTE.format(untested_count))
    if len(slopes) < len(terms.means):
        notes.append(LABEL_ONLY_NOTE)
    shown = slice(0 if study.formula.has_intercept else 1, None)
    degrees_of_freedom = np.maximum(counts - (len(site_names) or 1) - len(terms.means), 1)
    return CoefficientEstimates(
        row_counts=counts,
        estimates=estimates[:, shown],
        covariance=covariance[:, shown, shown],
        degrees_of_freedom=np.broadcast_to(degrees_of_freedom[:, None], estimates.shape)[:, shown],
        feature_sds=np.sqrt(np.mean([item.residual_variances for item in slopes.values()], axis=0)),
        notes=tuple(notes),
        details={"site_terms": len(site_names), "is_robust": True},
    )


def _estimate_slopes(
    session: QuerySession,
    labels: LabelSummary,
    term_scales: TermScales,
    scales: ColumnScales,
    counts: np.ndarray,
) -> dict[int, TermSlopes]:
    """Estimate each target term's slope in the models of the features, which have `scales`."""
    study, site_names = session.plan.scope.study, DesignSums.list_sites(session.plan.scope)
    basis, features = term_scales.basis, Window(scales.means, scales.sds)
    statistic = DesignSums(
        site_names, basis, Window(term_scales.means, term_scales.sds), np.zeros(0, int)
    )
    terms = _widen_term_window(session, statistic, term_scales, labels.person_count)
    statistic, term_sds = replace(statistic, terms=terms), term_scales.sds / terms.half_width
    design_release = release_design_sums(
        session, statistic, term_sds, labels, scales.missing_counts
    )
    statistic = replace(statistic, feature_indices=design_release.feature_indices)
    product_release = release_feature_products(
        session, FeatureProducts(site_names, basis, terms, features, clip_norm=1.0), counts
    )
    slopes, site_count = {}, statistic.slot_count
    for step, index in enumerate(list_target_indices(study)):
        order = np.append(np.delete(np.arange(len(term_sds)), index), index)
        column_order = np.append(np.arange(site_count), site_count + order)
        end_distance = term_scales.end_distances[index] / terms.half_width[index]
        design = fit_design(design_release.reorder_columns(column_order), labels, end_distance)
        if LabelImbalance in session.plan:
            design = rebalance_label(session, statistic, design)
        products = replace(product_release, sums=product_release.sums[:, column_order])
        first_fit = fit_features(products, design, counts, scales.mean_errors / scales.sds)
        window = Window(terms.centre[order], terms.half_width[order])
        norms = ResidualNorms(
            site_names, basis[:, order], window, features, first_fit.coefficients, step=step
        )
        scale = estimate_residual_scale(session, norms, scales, labels.person_count)
        slopes[index] = _estimate_label_slopes(session, norms, design, first_fit, scale, counts)
    return slopes


def _estimate_label_slopes(
    session: QuerySession,
    norms: ResidualNorms,
    design: Design,
    first_fit: FirstFit,
    scale: ResidualScale,
    counts: np.ndarray,
) -> TermSlopes:
    """Estimate the slopes of the last term of `norms`, from the residuals of `first_fit`."""
    products = ResidualProducts(
        **vars(norms),
        label_coefficients=design.label_fit.coefficients[design.design_indices].T,
        clipping=Clipping(1.0, 1.0, 1.0),
    )
    clipping = _select_clipping(session, products, design, scale)
    products = replace(products, clipping=clipping)
    variances = estimate_residual_variances(
        session, products, scale, counts, design.feature_label_products[0], first_fit.squared_error
    )
    slopes, errors, sampling_sds = _correct_slopes(session, products, design, first_fit, variances)

    feature_sds, term_sds = norms.features.half_width, design.column_sds[design.site_count :]
    units = feature_sds / norms.terms.half_width[-1]
    coefficients = design.label_fit.coefficients[0, design.site_count :]
    return TermSlopes(
        estimates=slopes * units,
        variances=(errors * units) ** 2,
        sampling_sds=sampling_sds * units,
        residual_variances=variances.rows * feature_sds**2,
        term_coefficients=coefficients * term_sds[:-1] / term_sds[-1],
    )


def _require_site_intercepts(site_names: tuple[str, ...], context: FederationContext) -> None:
    """Raise an error unless each real site can have an intercept."""
    if len(site_names) > MAX_LISTED_SITES:
        raise RequestRejectedError(
            f"A private `associate` takes up to {MAX_LISTED_SITES} sites; got {len(site_names)}. "
            "Merge some."
        )
    if not site_names and context.pooled_site and np.ptp(context.pooled_site.cohort.sites):
        raise RequestRejectedError(
            "A private `associate` requires federation.clients='sites' for data with several "
            f"sites; got {len(context.sites)}. Give `--clients sites`."
        )


def _widen_term_window(
    session: QuerySession, statistic: DesignSums, scales: TermScales, person_count: float
) -> Window:
    """Return the terms' limits, beyond which a row's weight falls."""
    study, term_count = session.plan.scope.study, len(scales.means)
    noise_sd, site_size = session.compute_noise_sd(statistic), person_count / statistic.slot_count
    widening = compute_limit_widening(sqrt(site_size), MIN_LABEL_LIMIT * noise_sd)
    if has_shared_design(study):  # two SDs above the mean of the squared norm, for normal terms
        squared_limit = term_count + 2 * sqrt(2 * term_count)
        return Window(scales.means, scales.sds * sqrt(squared_limit * widening))
    limits = [MIN_COVARIATE_LIMIT * sqrt(term_count - 1)] * (term_count - 1) + [MIN_LABEL_LIMIT]
    half_widths = scales.sds * limits * sqrt(widening)
    if not study.family.has_label_units or half_widths[-1] > scales.end_distances[-1]:
        half_widths[-1] = scales.end_distances[-1]
    return Window(scales.means, half_widths)


def _select_clipping(
    session: QuerySession,
    statistic: ResidualProducts,
    design: Design,
    scale: ResidualScale,
) -> Clipping:
    width, label_limit = len(design.design_indices), design.label_limit
    damping = scale.compute_damping(width)
    typical_norm = CLIP_RMS * sqrt(width) * float(np.hypot(damping * scale.common, scale.specific))
    sampling_sd = sqrt(max(design.feature_label_products[0].mean(), 1)) * scale.total
    noise_sd = session.compute_noise_sd(statistic) * label_limit * typical_norm
    feature_norm = typical_norm * compute_limit_widening(sampling_sd, noise_sd)
    return Clipping(damping, max(feature_norm, scale.min_norm), label_limit)


def _correct_slopes(
    session: QuerySession,
    statistic: ResidualProducts,
    design: Design,
    first_fit: FirstFit,
    variances: ResidualVariances,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Take one Newton step. Return the scaled slopes, their errors, and those from sampling."""
    clipping, release = statistic.clipping, session.release_statistic(statistic)
    unit, width = clipping.feature_norm * clipping.label_limit, len(design.design_indices)
    sums = unit * scale_common_component(release.total.products, 1 / clipping.damping)
    noise_variance = (unit * release.noise_sd) ** 2 * (1 + (clipping.damping**-2 - 1) / width)
    label_products, errors = design.feature_label_products
    label_products = np.where(label_products > MIN_SIGNAL_TO_NOISE * errors, label_products, np.nan)
    divisors = variances.response * label_products
    relative_errors = np.hypot(
        errors / label_products, variances.response_error / variances.response
    )
    steps, bias_variances = sums / divisors, variances.response**2 * first_fit.bias_variances
    sum_variances = variances.products + noise_variance + bias_variances
    slope_errors = np.sqrt(sum_variances / divisors**2 + (steps * relative_errors) ** 2)
    return first_fit.coefficients[-1] + steps, slope_errors, np.sqrt(variances.products) / divisors
