"""The terms of a private `associate`: a basis for them, their scales, and which are estimated.

Terms such as age, its square and its product with the label are nearly collinear, and noise would
hide their differences. Each is therefore replaced by its residual on the earlier terms of the same
columns, in a synthetic sample with the columns' declared ranges and noisy means and SDs. That
sample only sets the basis: in any basis the coefficients estimate the same model.
"""

from dataclasses import dataclass

import numpy as np

from fedasd.analyses.associate.private.design_queries import (
    TermWindows,
    get_column_ranges,
    has_shared_design,
    list_term_columns,
)
from fedasd.cohort import TERM_PREFIX, Cohort
from fedasd.federation.session import QuerySession
from fedasd.statistics.design_matrices import build_design_matrix
from fedasd.statistics.label_sums import LabelSummary
from fedasd.statistics.standardization import ColumnScales, estimate_column_scales
from fedasd.study import Study
from fedasd.study.design_columns import DesignColumn, get_levels
from fedasd.study.formula import LABEL

SYNTHETIC_ROW_COUNT = 4096
MIN_LEVEL_FRACTION = 0.02
MIN_RESIDUAL_SD = 1e-9  # as a fraction of the term's own


@dataclass(frozen=True)
class TermScales:
    """The terms in `basis`. The other arrays are (terms,)."""

    basis: np.ndarray  # (1 + terms, terms): the weights of a constant and of the model's columns
    means: np.ndarray
    mean_errors: np.ndarray
    sds: np.ndarray
    end_distances: np.ndarray  # from the mean to the farthest possible value


def list_target_indices(study: Study) -> range:
    """Return the terms that share the budget: a formula's, or without one, the label alone."""
    term_count = len(list_term_columns(study))
    return range(0 if has_shared_design(study) else term_count - 1, term_count)


def estimate_term_scales(
    session: QuerySession, column_scales: ColumnScales, labels: LabelSummary
) -> TermScales:
    """Scale the terms, given the scales of the covariates' columns and of the label."""
    study = session.plan.scope.study
    means, sds = column_scales.means.copy(), column_scales.sds.copy()
    if not study.family.has_label_units:  # the census gives its scale
        means[-1], sds[-1] = labels.moments.mean[1], np.sqrt(labels.moments.covariance[1, 1])
    ranges = get_column_ranges(study)
    if not has_shared_design(study):  # the terms are those columns
        basis, end_distances = np.eye(len(means) + 1)[:, 1:], np.abs(ranges - means).max(axis=0)
        return TermScales(basis, means, column_scales.mean_errors, sds, end_distances)

    columns = list_term_columns(study)
    design = build_design_matrix(columns, _generate_cohort(study, means, sds, ranges), study.data)
    design = design[np.isfinite(design).all(axis=1)]
    basis = _build_basis(columns, design)
    scales = estimate_column_scales(session, TermWindows, labels, basis=basis)
    values = basis[0] + design @ basis[1:]
    return TermScales(
        basis,
        scales.means,
        scales.mean_errors,
        scales.sds,
        np.abs(values - scales.means).max(axis=0),
    )


def _generate_cohort(
    study: Study, means: np.ndarray, sds: np.ndarray, ranges: np.ndarray
) -> Cohort:
    """Draw independent columns: levels by their fractions, and numbers from beta distributions."""
    rng, data, (lows, highs) = np.random.default_rng(0), study.data, ranges
    widths = np.where(highs > lows, highs - lows, 1)
    fractions = ((means - lows) / widths).clip(1e-9, 1 - 1e-9)
    concentrations = np.maximum(fractions * (1 - fractions) * (widths / sds) ** 2 - 1, 0.1)
    shapes = fractions * concentrations, (1 - fractions) * concentrations
    values = lows + widths * rng.beta(*shapes, (SYNTHETIC_ROW_COUNT, len(means)))
    start = 0
    for name in (*data.covariates, LABEL):
        stop = start + len(data.list_column_terms(name))
        if get_levels(name, data):
            weights = np.append(1 - means[start:stop].sum(), means[start:stop])
            weights = weights.clip(min=MIN_LEVEL_FRACTION)
            values[:, start:stop] = rng.multinomial(1, weights / weights.sum(), len(values))[:, 1:]
        start = stop
    names = (TERM_PREFIX + name for name in data.term_names)
    return Cohort.from_outcome(values[:, -1], covariates=dict(zip(names, values.T, strict=False)))


def _build_basis(columns: list[DesignColumn], design: np.ndarray) -> np.ndarray:
    """Return the basis in which each column of `design` is a residual with mean 0 and SD 1."""
    means, sds = design.mean(axis=0), design.std(axis=0)
    sds[sds == 0] = 1
    standardized, weights = (design - means) / sds, np.eye(len(columns))
    sources = [{variable.column for variable in column.term} for column in columns]
    for index, source in enumerate(sources):
        earlier = [other for other in range(index) if sources[other] <= source]
        slopes = np.linalg.lstsq(standardized[:, earlier], standardized[:, index])[0]
        weights[earlier, index] = -slopes
        if (residual_sd := (standardized @ weights[:, index]).std()) > MIN_RESIDUAL_SD:
            weights[:, index] /= residual_sd
    weights /= sds[:, None]
    return np.vstack([-means @ weights, weights])
