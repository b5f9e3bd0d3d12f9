"""The tables of `associate`, from any estimator's coefficients."""

from collections.abc import Sequence

import numpy as np

from fedasd.analyses.associate.estimates import (
    CoefficientEstimates,
    MetaAnalysis,
    get_main_column_index,
)
from fedasd.analyses.document import Row
from fedasd.statistics.false_discovery import compute_q_values
from fedasd.study import Study
from fedasd.study.design_columns import list_fixed_columns

FALSE_DISCOVERY_RATE = 0.05
MIN_CORRELATION_EIGENVALUE = 1e-10  # a joint test needs a covariance of full rank

Columns = dict[str, np.ndarray]  # a table's columns, each shaped (width,)


def build_tables(
    feature_names: Sequence[str], estimates: CoefficientEstimates, study: Study
) -> dict[str, list[Row]]:
    """Return associations.csv, coefficients.csv and, for terms of several columns, joint tests."""
    columns = list_fixed_columns(study.formula, study.data)
    tests = {item.name: _compute_t_test(estimates, index) for index, item in enumerate(columns)}
    main_column = columns[get_main_column_index(columns)]
    is_difference = all(component.is_indicator for component in main_column.components)
    is_difference &= bool(main_column.term) and study.formula.has_baseline
    associations = _add_effect_sizes(tests[main_column.name], estimates, is_difference)
    associations |= _compute_meta_test(estimates)
    tables = {
        "associations": _build_rows(feature_names, {main_column.name: associations}),
        "coefficients": _build_rows(feature_names, tests),
    }
    indices_by_term: dict[str, list[int]] = {}
    for index, column in enumerate(columns):
        indices_by_term.setdefault(column.term_name, []).append(index)
    joint_tests = {
        name: compute_f_test(estimates, indices)
        for name, indices in indices_by_term.items()
        if len(indices) > 1
    }
    if joint_tests:
        tables["joint_tests"] = _build_rows(feature_names, joint_tests)
    return tables | estimates.tables


def select_discoveries(rows: list[Row], column: str = "q") -> list[Row]:
    """Return the `rows` whose q value, in `column`, is below `FALSE_DISCOVERY_RATE`."""
    return [row for row in rows if row[column] is not None and row[column] < FALSE_DISCOVERY_RATE]


def _compute_t_test(estimates: CoefficientEstimates, index: int) -> Columns:
    """Return the t test and 95% interval of one column, with q over the features."""
    from scipy.special import stdtr, stdtrit

    values, degrees_of_freedom = (
        estimates.estimates[:, index],
        estimates.degrees_of_freedom[:, index],
    )
    errors = np.sqrt(np.where(np.isnan(values), np.nan, estimates.covariance[:, index, index]))
    t_values = values / errors
    p_values = 2 * stdtr(degrees_of_freedom, -np.abs(t_values))
    distinct_freedoms, inverse = np.unique(degrees_of_freedom, return_inverse=True)
    half_widths = stdtrit(distinct_freedoms, 0.975)[inverse] * errors
    return {
        "estimate": values,
        "se": errors,
        "t": t_values,
        "p": p_values,
        "q": compute_q_values(p_values),
        "estimate_low": values - half_widths,
        "estimate_high": values + half_widths,
    }


def _add_effect_sizes(
    test: Columns, estimates: CoefficientEstimates, is_difference: bool
) -> Columns:
    """Return the columns of associations.csv. Only a difference between groups has Cohen's d."""
    feature_sds = estimates.feature_sds if is_difference else np.nan
    return {
        "n": estimates.row_counts.round().astype(int),
        **{name: test[name] for name in ("estimate", "se", "t", "p", "q")},
        "cohens_d": test["estimate"] / feature_sds,
        **{name: test[name] for name in ("estimate_low", "estimate_high")},
        **{f"cohens_d_{end}": test[f"estimate_{end}"] / feature_sds for end in ("low", "high")},
    }


def _compute_meta_test(estimates: CoefficientEstimates) -> Columns:
    """Return the columns of the meta-analysis with its z test, which are NaN without one."""
    from scipy.special import ndtr

    meta = estimates.meta_analysis or MetaAnalysis(*np.full((5, len(estimates.estimates)), np.nan))
    p_values = 2 * ndtr(-np.abs(meta.estimates / meta.standard_errors))
    return {
        "i2": meta.i_squared,
        "meta_estimate": meta.estimates,
        "meta_se": meta.standard_errors,
        "meta_p": p_values,
        "meta_q": compute_q_values(p_values),
        "tau2": meta.between_site_variances,
        "meta_sites": np.array([None if np.isnan(n) else int(n) for n in meta.site_counts], object),
    }


def compute_f_test(estimates: CoefficientEstimates, indices: list[int]) -> Columns:
    """Return Wald's F test that the coefficients at `indices` are all zero."""
    from scipy.special import fdtrc

    values, f_values = estimates.estimates[:, indices], np.full(len(estimates.estimates), np.nan)
    is_estimated = ~np.isnan(values).any(axis=1)
    covariance = estimates.covariance[np.ix_(is_estimated, indices, indices)]
    errors = np.sqrt(covariance.diagonal(axis1=1, axis2=2))
    eigenvalues, vectors = np.linalg.eigh(covariance / (errors[:, None] * errors[:, :, None]))
    eigenvalues[eigenvalues < MIN_CORRELATION_EIGENVALUE] = np.nan
    f_values[is_estimated] = (
        np.vecmat(values[is_estimated] / errors, vectors) ** 2 / eigenvalues
    ).mean(1)
    degrees_of_freedom = estimates.degrees_of_freedom[:, indices].min(axis=1)
    p_values = fdtrc(len(indices), degrees_of_freedom, f_values)
    return {
        "df": np.full(len(values), len(indices)),
        "df_denominator": np.where(is_estimated, degrees_of_freedom, np.nan),
        "f": f_values,
        "p": p_values,
        "q": compute_q_values(p_values),
    }


def _build_rows(feature_names: Sequence[str], columns_by_term: dict[str, Columns]) -> list[Row]:
    """Return a row for each feature and term, with each feature's terms together."""
    rows_by_term = [
        [
            dict(zip(("feature", "term", *columns), (feature, term, *values), strict=True))
            for feature, *values in zip(
                feature_names, *(values.tolist() for values in columns.values()), strict=True
            )
        ]
        for term, columns in columns_by_term.items()
    ]
    return [row for feature_rows in zip(*rows_by_term, strict=True) for row in feature_rows]
