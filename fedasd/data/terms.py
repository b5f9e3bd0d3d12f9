"""Encoding of the columns in data.covariates as the terms of a linear model."""

from dataclasses import replace
from itertools import product

import numpy as np

from fedasd.cohort import TERM_PREFIX
from fedasd.data.dataset import Dataset
from fedasd.data.diagnostics import Diagnostics, format_count
from fedasd.data.source import Source
from fedasd.data.tables.column import Column
from fedasd.data.tables.features import encode_column, summarize_encoding
from fedasd.data.tables.missing import require_no_outliers
from fedasd.errors import FedasdError
from fedasd.study import Data
from fedasd.study.formula import LABEL, Formula, Logarithm

MAX_TERMS = 50


def resolve_covariates(
    sources: list[Source], data: Data, role_columns: list[Column]
) -> tuple[str, ...]:
    """Expand the patterns in data.covariates, and require each column in every source."""
    names = data.covariates
    if not sources[0].has_formula:
        names = sources[0].table.expand_patterns(names, role_columns)
    for source, name in product(sources, names):
        source.table.need(name, source.covariate_setting)
    return names


def read_terms(
    source: Source, data: Data, label: Column | None, sex: np.ndarray | None, check_outliers: bool
) -> tuple[dict[str, np.ndarray], Diagnostics]:
    """Return the terms, each of shape (rows,), keyed by their names in `Cohort.covariates`.

    `sex` is the parsed covariate. It replaces the raw column, whose codes may differ by centre.
    """
    table, setting = source.table, source.covariate_setting
    indicator_settings = data.model_copy(update={"encoding": "indicators"})
    terms, encoded = {}, {}
    feature_columns = [
        column for name in data.features or () for column in table.match_columns(name)
    ]
    used_columns = {label, *feature_columns}
    for name in data.covariates:
        column = table.need(name, setting)
        if column is label and source.has_formula:
            raise column.make_error(
                None, f"the column is the label. In {setting}, write label in place of {name!r}."
            )
        if column in used_columns:
            raise column.make_error(
                None, f"the column is already the label or a feature. Remove it from {setting}."
            )
        used_columns.add(column)
        if data.is_recognised_sex(name):
            terms[name] = _require_parsed_sex(column, sex)
            continue
        encoded[column] = encode_column(name, column, indicator_settings)
        terms |= encoded[column].features
        if check_outliers and name not in data.categories and name not in data.ranges:
            require_no_outliers(column, terms[name])
    if len(terms) > MAX_TERMS:
        raise FedasdError(
            f"{setting}: {len(terms)} terms, over the limit of {MAX_TERMS}. Remove some covariates."
        )
    diagnostics = replace(summarize_encoding(encoded, np.ones(len(table), bool)), issue_counts={})
    return {TERM_PREFIX + name: values for name, values in terms.items()}, diagnostics


def require_positive_log_arguments(dataset: Dataset, formula: Formula, origin: str) -> None:
    """Raise an error if a logarithm in `formula` is undefined for a usable row."""
    cohort = dataset.cohort
    for variable in formula.variables:
        if isinstance(variable, Logarithm):
            column, shift = variable.column, variable.shift
            values = (
                cohort.outcome if column == LABEL else cohort.get_covariate(TERM_PREFIX + column)
            )
            if row_count := int(np.sum(values[dataset.usable_mask] + shift <= 0)):
                raise FedasdError(
                    f"{origin}: the term {variable.name!r} of analysis.formula is undefined in "
                    f"{format_count(row_count, 'row')}, where its argument is not positive. Add a "
                    "constant, as in log(x + 1), or list codes for a missing value in data.missing."
                )


def _require_parsed_sex(column: Column, sex: np.ndarray | None) -> np.ndarray:
    if sex is None or (np.isnan(sex).all() and column.is_row_present.any()):
        raise column.make_error(
            None,
            "the sex codes are not recognised. List them in data.categories, or map them to m and "
            "f in data.centres.",
        )
    return sex
