"""The moment sums from which scaling and imputation are fitted."""

from dataclasses import dataclass, field

import numpy as np

from fedasd.analyses.prediction.arm_data import get_stack_data
from fedasd.analyses.prediction.arms import ARMS
from fedasd.analyses.prediction.queries.base import list_federated_arms
from fedasd.federation.model_parameters import count_adjustment_values, list_folds
from fedasd.federation.parameters import INTEGER, ArraySpec, OneOf, ParameterSpecs, QueryScope
from fedasd.federation.query import Query
from fedasd.federation.site import Site
from fedasd.models.scaling import compute_moment_sums
from fedasd.study.settings import INNER_FOLD_COUNT
from fedasd.tabulation import count_cells


@dataclass(frozen=True)
class MomentSums:
    """Sums over each fold's training rows."""

    feature_moments: np.ndarray  # (3, folds, width): count, sum and sum of squares
    class_counts: np.ndarray  # (folds, inner folds, classes)
    label_moments: np.ndarray  # (2, folds): the label's sum and sum of squares


@dataclass(frozen=True)
class Moments(Query[MomentSums], wire_name="Moments"):
    """The count, sum and sum of squares of each feature and the label, and people by class, in each
    fold's training rows."""

    arm: str
    folds: np.ndarray
    origin: np.ndarray | None = None  # (width,): subtracted from the features before summing
    adjustment: np.ndarray = field(default_factory=lambda: np.zeros(0))  # if nonempty, of one fold

    def compute(self, site: Site) -> MomentSums:
        training_mask = site.folds.outer != self.folds[:, None]
        (data,) = get_stack_data(site, self.arm, self.folds[0], self.adjustment).sites
        family, labels = data.learner.family, data.rows.outcome
        shape = INNER_FOLD_COUNT, family.class_count
        inner, classes = site.folds.inner, family.get_class_indices(labels)
        # Subtracting the test rows from the total visits each row twice, not once per fold.
        fold_indices, test_rows = np.nonzero(~training_mask)
        test_counts = count_cells(
            (len(self.folds), *shape), fold_indices, inner[test_rows], classes[test_rows]
        )
        return MomentSums(
            compute_moment_sums(data.rows, training_mask, self.origin),
            count_cells(shape, inner, classes) - test_counts,
            np.array([labels, labels**2]) @ training_mask.T,
        )

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "arm", OneOf(list_federated_arms(scope, lambda arm_study: True))
        arm, folds = ARMS[self.arm], list_folds(scope)
        yield "folds", ArraySpec((range(1, len(folds) + 1),), INTEGER, folds, is_distinct=True)
        yield "origin", ArraySpec((arm.get_layout(scope.layout).width,), is_optional=True)
        adjustment_size = count_adjustment_values(arm.get_study(scope.study), scope.layout)
        yield "adjustment", ArraySpec((adjustment_size,))
