"""Fitting data.adjust (covariate regression or ComBat) from sums over the training rows."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from fedasd.cohort import TERM_PREFIX, Cohort
from fedasd.data.folds import group_rows
from fedasd.errors import RequestRejectedError
from fedasd.federation.model_parameters import list_folds
from fedasd.federation.parameters import OneOf, ParameterSpecs, QueryScope
from fedasd.federation.query import Query, QueryRunner
from fedasd.federation.site import Site
from fedasd.models.adjustment import fit_adjustment
from fedasd.models.least_squares import CrossProducts
from fedasd.statistics.design_matrices import build_design_matrix
from fedasd.study import Study
from fedasd.study.design_columns import list_slope_columns


@dataclass(frozen=True)
class CovariateSums(Query[CrossProducts], wire_name="CovariateSums"):
    """Products of the covariates with each other and with each feature, in a fold's training rows,
    to adjust the features. In `associate`, the label is among the covariates."""

    fold: int

    def compute(self, site: Site) -> CrossProducts:
        cohort = site.cohort.select_rows(site.folds.outer != self.fold)
        cohort = select_adjustment_terms(cohort, site.study)
        if site.study.data.adjust == "combat" and len(cohort):
            return reduce(add, compute_site_products(cohort, cohort.features, cohort.design_matrix))
        return CrossProducts.from_site_rows(cohort.features, cohort.design_matrix).center_on_zero()

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "fold", OneOf(list_folds(scope))


def select_adjustment_terms(cohort: Cohort, study: Study) -> Cohort:
    """Return `cohort` with a `design_matrix` of the terms that data.adjust is fitted on."""
    if not study.analysis_traits.preserves_label_effect:
        return cohort
    design = build_design_matrix(list_slope_columns(study.formula, study.data), cohort, study.data)
    terms = {f"{TERM_PREFIX}{index}": values for index, values in enumerate(design.T)}
    return replace(cohort, covariates=terms)


def compute_site_products(
    cohort: Cohort, features: np.ndarray, design: np.ndarray
) -> list[CrossProducts]:
    """Return the cross products of `features` and `design` within each real site of `cohort`."""
    site_rows = group_rows(cohort.sites)
    if len(site_rows) == 1:
        return [CrossProducts.from_site_rows(features, design)]
    return [CrossProducts.from_site_rows(features[rows], design[rows]) for _, rows in site_rows]


def fit_fold_adjustment(run_query: QueryRunner, study: Study, fold: int) -> np.ndarray:
    """Return `fold`'s adjustment as a row of `ModelBatch.adjustment`, empty without data.adjust."""
    if study.data.adjust == "none":
        return np.zeros(0)
    sums = run_query(CovariateSums(int(fold)))
    return fit_adjustment(sums if study.data.adjust == "combat" else sums.center_on_mean()).ravel()


def require_unsplit_sites(study: Study) -> None:
    """Reject ComBat if a real site's rows would be partitioned among several clients."""
    if study.data.adjust == "combat" and study.federation.clients != "sites":
        raise RequestRejectedError(
            "data.adjust='combat' requires one client per site; got federation.clients="
            f"{study.federation.clients}. Set data.site or pass one --data per centre, and use "
            "`--clients sites`."
        )
