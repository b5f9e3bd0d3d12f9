"""The curvature of a linear model's loss, which bounds the stable learning rate."""

from dataclasses import dataclass

import numpy as np

from fedasd.analyses.prediction.arm_data import StackData
from fedasd.analyses.prediction.queries.base import StackableQuery
from fedasd.federation.site import Site
from fedasd.study import Study


@dataclass(frozen=True)
class CurvatureSums:
    """The sum of the sites' curvatures, since it is the local steps that must be stable."""

    eigenvalues: np.ndarray  # (models,): the largest eigenvalue of X'X for the scaled features X


@dataclass(frozen=True)
class Curvature(StackableQuery[CurvatureSums], wire_name="Curvature"):
    """One number for each fold, for how strongly the features go together, to set the step."""

    def compute_replies(self, sites: list[Site], data: StackData) -> CurvatureSums:
        weights = data.get_real_row_weights(self.batch)
        return CurvatureSums(data.linear.estimate_eigenvalues(data.rows, weights, self.batch))

    def bound(self, study: Study) -> None:
        return None

    @staticmethod
    def is_used_by(arm_study: Study) -> bool:
        return arm_study.uses_derived_rate
