"""The tables of `normative`, under the small-cell rules."""

from itertools import product

import numpy as np

from fedasd.analyses.analysis import Result
from fedasd.analyses.document import Row
from fedasd.analyses.normative.model import (
    MIN_PERSON_WEIGHT,
    NormativeModel,
    build_design,
    find_age_column,
)
from fedasd.analyses.normative.queries import CENTILE_Z_SCORES, CENTILES, Z_GRID, DeviationSums
from fedasd.cohort import TERM_PREFIX, Cohort, Layout
from fedasd.data.diagnostics import ExclusionReason
from fedasd.statistics.false_discovery import compute_q_values
from fedasd.study.design_columns import get_levels

CENTILE_COLUMNS = tuple(f"centile_{centile:g}" for centile in CENTILES)
MIN_AGE_COUNT, MAX_AGE_COUNT = 10, 100  # in centiles.csv; it has fewer ages for more features
MAX_CURVE_POINT_COUNT = 25_000
# Held-out controls' z-scores are not standard normal if their mean, SD, skewness or excess kurtosis
# is off by more than its tolerance, and by more than MAX_STANDARD_ERRORS.
NORMAL_MOMENTS = np.array([[0], [1], [0], [0]])
MOMENT_TOLERANCES = np.array([[0.1], [0.15], [0.5], [1]])
MOMENT_VARIANCES = np.array([[1], [0.5], [6], [24]])  # for one person
MAX_STANDARD_ERRORS = 3.5


def build_result(
    model: NormativeModel,
    sums: DeviationSums,
    layout: Layout,
    age_range: np.ndarray,
    covariate_means: np.ndarray,
) -> Result:
    """Return the centiles over `age_range`, the calibration, and any comparison of the classes."""
    names, is_fitted = np.array(layout.feature_names), ~np.isnan(model.curves.mean[0])
    counts = np.where(sums.moments[:, 0] >= MIN_PERSON_WEIGHT, sums.moments[:, 0], np.nan)
    calibration = _compute_calibration(sums, counts[0])
    is_miscalibrated = calibration["shape"] == "empirical"
    z_scores = np.repeat(CENTILE_Z_SCORES[:, None], layout.width, axis=1)
    for index in np.flatnonzero(is_miscalibrated):
        z_scores[:, index] = _interpolate_quantiles(sums.grid_counts[:, index], counts[0, index])
    tables = {
        "centiles": _build_centile_rows(model, names, z_scores, age_range, covariate_means),
        "calibration": _convert_to_rows({"feature": names} | calibration, is_fitted),
    }
    if not np.isnan(counts.sum(axis=0)).all():
        tables["deviations"] = _build_deviation_rows(sums, counts, names, is_fitted)
        tables["deviations_overall"] = [_compare_burdens(sums.burden_moments)]
    warnings = []
    if is_miscalibrated.any():
        warnings.append(
            f"Held-out controls' z-scores are not standard normal in {is_miscalibrated.sum():,} of "
            f"{is_fitted.sum():,} features (calibration.csv). Those have empirical centiles. Do "
            "not convert their z-scores to centiles."
        )
    if np.isnan(counts[0]).all():
        warnings.append("Too few held-out controls have z-scores, so the centiles are unchecked.")
    notes = tuple(
        f"Held-out rows without z-scores ({reason}): {count:,.0f}."
        for reason, count in zip(ExclusionReason, sums.reason_counts, strict=True)
        if reason and count
    )
    details = {
        "age_column": find_age_column(model.study),
        "knots": model.curves.knots,
        "has_site_effects": model.has_site_effects,
    }
    return Result(tables, notes, tuple(warnings), details)


def _convert_to_rows(columns: dict[str, np.ndarray], row_mask: np.ndarray) -> list[Row]:
    cells = zip(*(values[row_mask].tolist() for values in columns.values()), strict=True)
    return [dict(zip(columns, values, strict=True)) for values in cells]


def _compute_fractions(cell_counts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return `cell_counts / counts`, or NaN where the cell or its complement is a small cell."""
    smaller_counts = np.minimum(cell_counts, counts - cell_counts)
    is_small = (smaller_counts > 1e-6) & (smaller_counts < MIN_PERSON_WEIGHT)
    return np.where(is_small, np.nan, cell_counts / counts)


def _compute_calibration(sums: DeviationSums, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Return the columns of calibration.csv, given the held-out controls' `counts` (width,)."""
    mean, second, third, fourth = sums.moments[0, 1:] / counts
    variance = np.maximum(second - mean**2, 1e-30)
    moments = {
        "z_mean": mean,
        "z_sd": np.sqrt(variance * counts / (counts - 1)),
        "skewness": (third - 3 * mean * variance - mean**3) / variance**1.5,
        "excess_kurtosis": (fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4)
        / variance**2
        - 3,
    }
    limits = np.maximum(MOMENT_TOLERANCES, MAX_STANDARD_ERRORS * np.sqrt(MOMENT_VARIANCES / counts))
    is_miscalibrated = (np.abs(np.array([*moments.values()]) - NORMAL_MOMENTS) > limits).any(axis=0)
    fractions = _compute_fractions(sums.centile_counts[0], counts)
    return {
        "n": counts.round(),
        "rmse": np.sqrt(sums.squared_errors[0] / counts),
        **moments,
        "shape": np.where(is_miscalibrated, "empirical", "normal"),
        **{f"below_{centile:g}": row for centile, row in zip(CENTILES, fractions, strict=True)},
    }


def _interpolate_quantiles(grid_counts: np.ndarray, count: float) -> np.ndarray:
    """Return the z-score of each centile, or NaN if too few persons lie beyond it."""
    ranks = np.array(CENTILES) / 100 * count
    quantiles = np.interp(ranks + 1e-6, grid_counts, Z_GRID, left=np.nan, right=np.nan)
    return np.where(np.minimum(ranks, count - ranks) >= MIN_PERSON_WEIGHT, quantiles, np.nan)


def _build_centile_rows(
    model: NormativeModel,
    names: np.ndarray,
    z_scores: np.ndarray,
    age_range: np.ndarray,
    covariate_means: np.ndarray,
) -> list[Row]:
    """Evaluate the curves by sex and age, with the other covariates at the controls' means."""
    data, age_column = model.study.data, str(find_age_column(model.study))
    sex_column = next((name for name in data.covariates if "sex" in name.casefold()), "")
    sex_levels = get_levels(sex_column, data)
    age_count = np.clip(MAX_CURVE_POINT_COUNT // len(names), MIN_AGE_COUNT, MAX_AGE_COUNT)
    grid = product(range(len(sex_levels) or 1), _list_round_ages(age_range, age_count))
    sex_indices, ages = map(np.array, zip(*grid, strict=True))
    terms = dict(zip(data.term_names, np.outer(covariate_means, np.ones(len(ages))), strict=True))
    for name in data.covariates:  # a factor is at its first level, unless it is the sex
        for index, term in enumerate(data.list_column_terms(name), 1):
            if get_levels(name, data):
                terms[term] = 1.0 * (name == sex_column) * (sex_indices == index)
    covariates = {
        TERM_PREFIX + name: values for name, values in (terms | {age_column: ages}).items()
    }
    cohort = Cohort.from_outcome(np.zeros(len(ages)), covariates=covariates)
    means, sds, _ = model.compute_moments(build_design(cohort, model.study, model.curves.knots))
    columns = {
        "feature": names,
        "sex": np.array(sex_levels or ("all",))[sex_indices, None],
        "age": ages[:, None],
        "mean": means,
        "sd": sds,
        **{name: means + z * sds for name, z in zip(CENTILE_COLUMNS, z_scores, strict=True)},
    }
    columns = {name: np.broadcast_to(values, sds.shape).T for name, values in columns.items()}
    return _convert_to_rows(columns, ~np.isnan(sds.T))


def _list_round_ages(age_range: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` multiples of 1, 2 or 5 times a power of 10, within the range."""
    low, high = age_range
    steps = np.outer(10.0 ** np.arange(-5, 6), [1, 2, 5]).ravel()
    step = steps[np.searchsorted(steps, (high - low) / (max_count - 1))]
    return (np.arange(np.ceil(low / step - 1e-9), high / step + 1e-9) * step).round(5)


def _build_deviation_rows(
    sums: DeviationSums, counts: np.ndarray, names: np.ndarray, is_fitted: np.ndarray
) -> list[Row]:
    """Compare the classes in each tail of each feature, by Fisher's exact test."""
    from scipy.stats import hypergeom

    # (classes, width, tails)
    tail_counts = np.stack([sums.centile_counts[:, 0], counts - sums.centile_counts[:, -1]], axis=2)
    totals = np.repeat(counts[..., None], 2, axis=2)
    fractions = _compute_fractions(tail_counts, totals)
    (control_tails, case_tails), (controls, cases) = tail_counts.round(), totals.round()
    distribution = hypergeom(controls + cases, control_tails + case_tails, cases)
    p = np.minimum(2 * np.minimum(distribution.cdf(case_tails), distribution.sf(case_tails - 1)), 1)
    q = compute_q_values(p.ravel()).reshape(p.shape)  # over the withheld tests too
    is_shown = ~np.isnan(fractions).any(axis=0)
    columns = {
        "feature": names[:, None],
        "tail": np.array(["low", "high"]),
        "control_n": controls,
        "case_n": cases,
        "control_share": fractions[0],
        "case_share": fractions[1],
        "p": np.where(is_shown, p, np.nan),
        "q": np.where(is_shown, q, np.nan),
        "case_z_mean": (sums.moments[1, 1] / counts[1])[:, None],
    }
    columns = {name: np.broadcast_to(values, p.shape) for name, values in columns.items()}
    return _convert_to_rows(columns, np.broadcast_to(is_fitted[:, None], p.shape))


def _compare_burdens(moments: np.ndarray) -> Row:
    """Compare the classes' mean fractions of extreme features, by Welch's test."""
    from scipy.stats import t

    counts, sums, squares = moments.T
    # By the Cauchy-Schwarz inequality, at least sums² / squares persons have an extreme feature.
    is_small = (sums > 0) & (sums**2 < MIN_PERSON_WEIGHT * squares)
    means = np.where(is_small, np.nan, sums / counts)
    variances = np.maximum(squares - counts * means**2, 1e-30) / (counts - 1) / counts
    distribution = t(variances.sum() ** 2 / (variances**2 / (counts - 1)).sum())
    difference, standard_error = means[1] - means[0], np.sqrt(variances.sum())
    margin = distribution.ppf(0.975) * standard_error
    return {
        "control_n": round(counts[0]),
        "case_n": round(counts[1]),
        "control_share": means[0],
        "case_share": means[1],
        "difference": difference,
        "difference_low": difference - margin,
        "difference_high": difference + margin,
        "p": 2 * distribution.sf(abs(difference) / standard_error),
    }
