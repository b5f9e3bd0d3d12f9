"""The gradient query, which is one L-BFGS step of the exact fit."""

from dataclasses import dataclass

import numpy as np

from fedasd.analyses.prediction.arm_data import StackData
from fedasd.analyses.prediction.queries.base import StackableQuery
from fedasd.federation.site import Site
from fedasd.study import Study


@dataclass(frozen=True)
class GradientSums:
    """Sums over each model's training rows, excluding the penalty."""

    gradient: np.ndarray  # (models, size)
    loss: np.ndarray  # (models,)


@dataclass(frozen=True)
class Gradient(StackableQuery[GradientSums], wire_name="Gradient"):
    """The loss and its gradient, for each fold and inner fold."""

    def compute_replies(self, sites: list[Site], data: StackData) -> GradientSums:
        rows, sample_weight = data.get_training_rows(self.batch)
        return GradientSums(*data.linear.compute_gradient(rows, sample_weight, self.batch))

    @staticmethod
    def is_used_by(arm_study: Study) -> bool:
        return arm_study.training.method == "exact"

    def progress(self, study: Study, exchanges: int) -> tuple[str, float]:
        return f"{self.arm}, exchange {exchanges}", min(0.9, exchanges / 50)
