"""Fitted means of the clearest features, for interactions, nonlinear terms and repeated visits.

A mean is a linear function of the coefficients, with the other covariates averaged over all rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedasd.analyses.analysis import FederationContext
from fedasd.analyses.associate.basis import list_numeric_columns
from fedasd.analyses.associate.curve_queries import GRID_SIZE, Curve, CurveSupport, list_curves
from fedasd.analyses.associate.estimates import CoefficientEstimates
from fedasd.analyses.associate.table import compute_f_test
from fedasd.analyses.document import Row
from fedasd.cohort import MIN_CELL_COUNT
from fedasd.federation.plan import PlanEntry
from fedasd.federation.query import QueryRunner
from fedasd.statistics.design_matrices import evaluate_variable
from fedasd.statistics.rare_features import SideSums
from fedasd.study import Study
from fedasd.study.design_columns import (
    DesignColumn,
    get_levels,
    list_fixed_columns,
    list_random_columns,
)
from fedasd.study.formula import LABEL

CURVE_TABLE = "fitted_curves"
MAX_CURVES, MAX_FEATURES_PER_CURVE, POINTS_PER_LINE = 4, 4, 25
GRID_STEPS_PER_SD = 4


@dataclass(frozen=True)
class Line:
    """The points of one moderator level's line, all within that level's observed range."""

    level_name: str | None
    values: dict[str, np.ndarray]  # (points,) by column: numbers, or the indices of levels


def plan_curves(study: Study) -> PlanEntry:
    """Return the plan entry of `add_curves`."""
    return PlanEntry(CurveSupport, int(bool(list_curves(study))))


def add_curves(
    run_query: QueryRunner,
    study: Study,
    context: FederationContext,
    estimates: CoefficientEstimates,
    means: np.ndarray,
    sides: SideSums,
) -> CoefficientEstimates:
    """Return `estimates` with fitted_curves.csv, if the model or the data calls for a curve.

    `means` and `sides` describe each of `list_numeric_columns`.
    """
    curves, totals = list_curves(study), context.census.exact_totals
    if not any(totals.has_repeated_persons or not curve.is_linear for curve in curves):
        return estimates
    row_counts, deviations, squares = sides.moment_sums
    query = CurveSupport(
        means, _build_grids(means, np.sqrt(squares.sum(axis=0) / totals.row_count))
    )
    sums, side_means = run_query(query), means + deviations / np.maximum(row_counts, 1)
    time_column = _select_time_column(study, curves, sums.varying_counts)
    line_stops = np.cumsum([curve.count_lines(study) for curve in curves])
    tail_counts = np.split(sums.tail_counts, line_stops[:-1], axis=1)
    columns = list_fixed_columns(study.formula, study.data)
    selected = [
        i for i, item in enumerate(curves) if not item.is_linear or item.covariate == time_column
    ]
    rows, descriptions = [], []
    for index in selected[:MAX_CURVES]:
        curve = curves[index]
        features = _select_features(curve, columns, estimates)
        lines = list(_iterate_lines(curve, study, query, tail_counts[index], side_means))
        if not len(features) or not lines:
            continue
        # Without all the coefficients, only differences from the sample's mean are known.
        is_relative = study.formula.has_site_intercepts
        is_relative |= bool(np.isnan(estimates.estimates[features]).any())
        for feature in features:
            name = context.layout.feature_names[feature]
            for line in lines:
                totals_at_points = _evaluate_columns(columns, line) * sums.partial_totals[index]
                contrasts = (totals_at_points - is_relative * sums.design_totals) / totals.row_count
                values = _compute_means(estimates, feature, contrasts)
                components = estimates.tables.get("variance_components", [])
                person_sds = _compute_person_sds(study, components, name, line)
                values["person_sd"] = np.where(curve.covariate == time_column, person_sds, np.nan)
                rows += _build_line_rows(name, curve, line, values, study)
        flags = {"is_relative": is_relative, "is_trajectory": curve.covariate == time_column}
        descriptions.append({"covariate": curve.covariate, "moderator": curve.moderator} | flags)
    return replace(
        estimates,
        tables=estimates.tables | ({CURVE_TABLE: rows} if rows else {}),
        details=estimates.details | {"curves": descriptions, "curve_count": len(selected)},
    )


def _build_grids(means: np.ndarray, standard_deviations: np.ndarray) -> np.ndarray:
    """Return round values (columns, GRID_SIZE) about the `means`."""
    targets = np.where(standard_deviations > 0, standard_deviations, 1) / GRID_STEPS_PER_SD
    magnitudes = 10 ** np.floor(np.log10(targets))
    multiples = np.array([1, 2, 5, 10])[np.digitize(targets / magnitudes, [1.4, 3.2, 7])]
    steps = (multiples * magnitudes)[:, None]
    grids = (np.round(means[:, None] / steps) + np.arange(GRID_SIZE) - GRID_SIZE // 2) * steps
    # Rounding makes 3 * 0.1 equal to a value that was read as 0.3.
    return np.array([float(f"{value:.12g}") for value in grids.ravel()]).reshape(grids.shape)


def _select_time_column(
    study: Study, curves: list[Curve], varying_counts: np.ndarray
) -> str | None:
    """Return the first numeric column that varies within persons, preferring a random slope's."""
    random_terms = (term for term in study.formula.random_terms if term.group == "person")
    slope_columns = {
        item.column for random in random_terms for term in random.terms for item in term
    }
    candidates = [
        curve.covariate
        for curve, count in zip(curves, varying_counts, strict=True)
        if count >= MIN_CELL_COUNT and not get_levels(curve.covariate, study.data)
    ]
    return min(candidates, key=lambda column: column not in slope_columns, default=None)


def _select_features(
    curve: Curve, columns: list[DesignColumn], estimates: CoefficientEstimates
) -> np.ndarray:
    """Return the features with the smallest p for the interaction, or else for the covariate."""
    names = [{variable.column for variable in column.term} for column in columns]
    pair = {curve.covariate, curve.moderator}
    tested = [index for index, item in enumerate(names) if pair <= item]
    tested = tested or [index for index, item in enumerate(names) if curve.covariate in item]
    test = compute_f_test(estimates, tested)
    is_estimated = ~np.isnan(estimates.estimates[:, [bool(pair & item) for item in names]]).any(
        axis=1
    )
    order = np.lexsort((-test["f"], test["p"]))
    return order[(is_estimated & ~np.isnan(test["p"]))[order]][:MAX_FEATURES_PER_CURVE]


def _iterate_lines(
    curve: Curve, study: Study, query: CurveSupport, tail_counts: np.ndarray, side_means: np.ndarray
) -> Iterator[Line]:
    """Yield each level's line, which has `MIN_CELL_COUNT` persons at or beyond either end."""
    grid = query.get_grid(curve.covariate, study)
    for index, is_supported in enumerate(tail_counts.min(axis=0) >= MIN_CELL_COUNT):
        points = grid[is_supported]
        if not len(points):
            continue
        if not get_levels(curve.covariate, study.data):
            points = np.unique(np.linspace(points[0], points[-1], POINTS_PER_LINE))
        values, name = {curve.covariate: points}, None
        if curve.moderator and get_levels(curve.moderator, study.data):
            values[curve.moderator] = np.full(len(points), index)
            name = _list_level_names(curve.moderator, study)[index]
        elif curve.moderator:
            side_mean = side_means[index, list_numeric_columns(study).index(curve.moderator)]
            name = f"{round(side_mean, 10) + 0.0:.4g}"
            values[curve.moderator] = np.full(len(points), float(name))
        yield Line(name, values)


def _list_level_names(column: str, study: Study) -> tuple[str, ...]:
    return study.family.class_names if column == LABEL else get_levels(column, study.data)


def _evaluate_columns(columns: list[DesignColumn], line: Line) -> np.ndarray:
    """Return the product (points, columns) of those components whose values `line` sets."""
    matrix = np.ones((len(next(iter(line.values.values()))), len(columns)))
    for index, column in enumerate(columns):
        for item in column.components:
            if (values := line.values.get(item.variable.column)) is not None:
                matrix[:, index] *= (
                    values == item.index
                    if item.is_indicator
                    else evaluate_variable(item.variable, values)[:, item.index]
                )
    return matrix


def _compute_means(
    estimates: CoefficientEstimates, feature: int, contrasts: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the `contrasts` (points, columns) of one feature, with pointwise 95% intervals."""
    from scipy.special import stdtrit

    is_estimated = ~np.isnan(estimates.estimates[feature])  # the others' contrasts are 0
    contrasts = contrasts[:, is_estimated]
    means = contrasts @ estimates.estimates[feature, is_estimated]
    covariance = estimates.covariance[feature][np.ix_(is_estimated, is_estimated)]
    errors = np.sqrt(np.maximum(np.sum(contrasts @ covariance * contrasts, axis=1), 0))
    half_widths = stdtrit(estimates.degrees_of_freedom[feature, is_estimated].min(), 0.975) * errors
    return {
        "estimate": means,
        "se": errors,
        "estimate_low": means - half_widths,
        "estimate_high": means + half_widths,
    }


def _compute_person_sds(
    study: Study, components: list[Row], feature: str, line: Line
) -> np.ndarray:
    """Return the SD of persons' own lines, or NaN unless `line` sets all their random effects."""
    terms = [term for term in study.formula.random_terms if term.group == "person"]
    columns = list_random_columns(terms[0], study.data) if terms else []
    design = _evaluate_columns(columns, line)
    if not columns or any(item.column not in line.values for c in columns for item in c.term):
        return np.full(len(design), np.nan)
    rows = [row for row in components if (row["feature"], row["group"]) == (feature, "person")]
    lower = np.nan_to_num([[row.get(f"correlation_{c.name}", 0) for c in columns] for row in rows])
    scaled = design * np.sqrt([row["variance"] for row in rows])
    variances = np.sum(scaled @ (np.eye(len(rows)) + lower + lower.T) * scaled, axis=1)
    return np.sqrt(np.maximum(variances, 0))


def _build_line_rows(
    feature: str, curve: Curve, line: Line, columns: dict[str, np.ndarray], study: Study
) -> list[Row]:
    points = line.values[curve.covariate].tolist()
    if get_levels(curve.covariate, study.data):
        points = [_list_level_names(curve.covariate, study)[int(point)] for point in points]
    keys = {"feature": feature, "moderator": curve.moderator, "level": line.level_name}
    return [
        keys
        | {"covariate": curve.covariate, "value": point}
        | {name: float(values[index]) for name, values in columns.items()}
        for index, point in enumerate(points)
    ]
