"""The result of each of `associate`'s estimators, from which its tables are built."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedasd.analyses.document import Row
from fedasd.study.design_columns import DesignColumn
from fedasd.study.formula import LABEL_TERM


@dataclass(frozen=True)
class MetaAnalysis:
    """The sites' own estimates of the main coefficient, combined. Each array is shaped (width,)."""

    estimates: np.ndarray
    standard_errors: np.ndarray
    between_site_variances: np.ndarray
    i_squared: np.ndarray
    site_counts: np.ndarray


@dataclass(frozen=True)
class CoefficientEstimates:
    """Each feature's fixed effects, in the order of `list_fixed_columns`. NaN means unknown."""

    row_counts: np.ndarray  # (width,)
    estimates: np.ndarray  # (width, columns)
    covariance: np.ndarray  # (width, columns, columns)
    # (width, columns). A joint test uses the smallest among its columns.
    degrees_of_freedom: np.ndarray
    feature_sds: np.ndarray  # (width,): the divisor of Cohen's d
    meta_analysis: MetaAnalysis | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    details: Row = field(default_factory=dict)  # for the templates
    tables: dict[str, list[Row]] = field(default_factory=dict)  # the estimator's own


def get_main_column_index(columns: Sequence[DesignColumn]) -> int:
    """Return the index of the coefficient in associations.csv: the label's, or else the first."""
    terms = [column.term for column in columns]
    if LABEL_TERM in terms:
        return len(terms) - 1 - terms[::-1].index(LABEL_TERM)
    return next((index for index, term in enumerate(terms) if term), 0)
