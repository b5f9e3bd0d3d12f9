"""The `personalised` baseline, in which each site fine-tunes the federated model."""

from dataclasses import dataclass

import numpy as np

from fedasd.analyses.prediction.arm_data import StackData
from fedasd.analyses.prediction.arms import PERSONALISED
from fedasd.analyses.prediction.queries.base import StackableQuery
from fedasd.analyses.prediction.queries.fit_local import SiteCount
from fedasd.arrays import convert_to_numpy
from fedasd.federation.parameters import QueryScope
from fedasd.federation.site import Site
from fedasd.models.local_update import DescentOptions
from fedasd.study.settings import DEFAULT_LINEAR_RATE


@dataclass(frozen=True)
class Personalise(StackableQuery[SiteCount], wire_name="Personalise"):
    """Nothing itself. Each centre fine-tunes each fold's model on its own training rows, and keeps
    only their scores."""

    def compute_replies(self, sites: list[Site], data: StackData) -> SiteCount:
        study, batch = data.study, self.batch
        row_weights, rates = data.get_real_row_weights(batch), None
        if not study.is_network and study.training.rate == DEFAULT_LINEAR_RATE:
            eigenvalues = data.linear.estimate_eigenvalues(data.rows, row_weights, batch)
            rates = data.linear.compute_slope_rates(eigenvalues, row_weights.sum(axis=-1))
        options = DescentOptions(data.derive_seeds(self.arm), rates=rates)
        update = data.learner.train_locally(data.rows, row_weights, batch, options)
        changes = convert_to_numpy(update.change)
        changes[~row_weights.any(axis=-1)] = 0  # without rows, only the penalty changes the weights
        for site, change in zip(sites, changes, strict=True):
            self.store_test_scores(site, batch.replace_weights(batch.weights + change))
        return SiteCount(np.ones(len(sites)))

    def list_valid_arms(self, scope: QueryScope) -> list[str]:
        """Allow no other arm, whose scores this query would overwrite."""
        return [PERSONALISED.name]
