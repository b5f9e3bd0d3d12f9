"""The shift that each fold's class fractions give a linear model's scores.

A fold that tests more cases trains on fewer, so its intercept is lower. Where the slopes are small,
that difference would decide the ranking of rows from different folds, and lower the AUC.
"""

from dataclasses import dataclass

import numpy as np

from fedasd.analyses.prediction.arms import ARMS, LOCAL, NOISE_FREE, TrainedBy
from fedasd.analyses.prediction.queries.fit_local import SiteCount
from fedasd.evaluation.score_store import store_prior_shifts
from fedasd.families import Family
from fedasd.federation.parameters import ArraySpec, OneOf, ParameterSpecs, QueryScope, SubsetOf
from fedasd.federation.plan import PlanEntry
from fedasd.federation.query import Query
from fedasd.federation.session import QuerySession
from fedasd.federation.site import Site
from fedasd.study import Study
from fedasd.tabulation import count_cells


@dataclass(frozen=True)
class FoldCounts:
    """The test rows of each fold."""

    class_counts: np.ndarray  # (folds, classes)


@dataclass(frozen=True)
class FoldClassCounts(Query[FoldCounts], wire_name="FoldClassCounts"):
    """The rows by class in each fold."""

    fold_count: int

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "fold_count", OneOf([scope.fold_count])

    def compute(self, site: Site) -> FoldCounts:
        return FoldCounts(_count_test_rows(site, self.fold_count))


@dataclass(frozen=True)
class StorePriorShifts(Query[SiteCount], wire_name="StorePriorShifts"):
    """Nothing itself. Each centre aligns the scores of different folds, for the AUC."""

    arms: tuple[str, ...]
    class_counts: np.ndarray  # (folds, classes): the total of `FoldClassCounts`

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "arms", SubsetOf(ARMS)
        yield "class_counts", ArraySpec((scope.fold_count, scope.study.family.class_count))

    def compute(self, site: Site) -> SiteCount:
        site_counts = _count_test_rows(site, len(self.class_counts))
        for arm in self.arms:
            class_counts = site_counts if arm == LOCAL.name else self.class_counts
            shifts = _compute_prior_shifts(site.study.family, class_counts)
            store_prior_shifts(site, arm, shifts[site.folds.outer])
        return SiteCount(np.array(1))


def plan_fold_alignment(scope: QueryScope) -> list[PlanEntry]:
    """Return the entries of `align_fold_scores`, which has no effect on a single fold."""
    call_count = int(scope.fold_count > 1 and scope.study.family.ranked_class_count > 0)
    return [PlanEntry(FoldClassCounts, call_count), PlanEntry(StorePriorShifts, call_count)]


def align_fold_scores(session: QuerySession, arms: tuple[str, ...]) -> None:
    """Have the sites store the prior shifts of those of `arms` that fit an intercept."""
    scope = session.plan.scope
    shifted_arms = tuple(arm for arm in arms if _has_fitted_intercept(arm, scope.study))
    if shifted_arms and StorePriorShifts in session.plan:
        counts = session(FoldClassCounts(scope.fold_count)).class_counts
        session(StorePriorShifts(shifted_arms, counts))


def _has_fitted_intercept(arm_name: str, study: Study) -> bool:
    """Return whether the arm is a linear model whose intercept follows its training labels.

    Subtracting a shift that a model does not have would leak the test labels into its ranking.
    """
    arm = ARMS[arm_name]
    is_fitted = arm is LOCAL or (arm.trained_by is not TrainedBy.SITE and arm is not NOISE_FREE)
    has_flipped_labels = study.federation.label_flip and arm.trained_by is not TrainedBy.POOL
    if has_flipped_labels or study.training.class_weights == "balanced":
        return False
    return is_fitted and not arm.build_estimator and not arm.get_study(study).is_network


def _count_test_rows(site: Site, fold_count: int) -> np.ndarray:
    family = site.study.family
    classes = family.get_class_indices(site.cohort.outcome)
    return count_cells((fold_count, family.class_count), site.folds.outer.astype(int), classes)


def _compute_prior_shifts(family: Family, test_counts: np.ndarray) -> np.ndarray:
    """Return each fold's null scores (folds, outputs), less those of a model of all rows."""
    totals = test_counts.sum(axis=0, keepdims=True)
    return family.compute_null_scores(totals - test_counts) - family.compute_null_scores(totals)
