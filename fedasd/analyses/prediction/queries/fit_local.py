"""The `local` baseline, in which each site trains independently."""

from dataclasses import dataclass

import numpy as np

from fedasd.analyses.prediction.arms import LOCAL
from fedasd.analyses.prediction.independent import IndependentSite, train_independently
from fedasd.analyses.prediction.stacking import split_for_training
from fedasd.data.folds import count_folds
from fedasd.evaluation.score_store import store_scores
from fedasd.federation.parameters import (
    BOOLEAN,
    ArraySpec,
    FloatSpec,
    OneOf,
    ParameterSpecs,
    QueryScope,
)
from fedasd.federation.query import Query
from fedasd.federation.site import Site, SiteStack
from fedasd.study import Study
from fedasd.training.strategies import get_strategy


def train_local_arm(
    sites: list[Site],
    feature_mask: np.ndarray,
    label_mean: float,
    uses_prevalence_threshold: bool = False,
) -> list[IndependentSite]:
    """Train the `local` baseline on every fold, so that all sites' batches have equal shapes."""
    folds = np.arange(count_folds(sites[0].study, 1))
    return train_independently(
        sites,
        LOCAL,
        feature_mask,
        folds,
        label_mean,
        uses_prevalence_threshold=uses_prevalence_threshold,
    )


@dataclass(frozen=True)
class SiteCount:
    """The number of sites that meet the query's condition."""

    site_count: np.ndarray  # a scalar


@dataclass(frozen=True)
class FitLocal(Query[SiteCount], wire_name="FitLocal"):
    """How many centres lacked a class when each trained alone. Those models stay at the centre."""

    feature_mask: np.ndarray  # (width,): True for the features to use
    label_mean: float = 0.0  # of a continuous label: the prediction of a degenerate fold
    uses_prevalence_threshold: bool = False

    def compute(self, site: Site) -> SiteCount:
        return SiteCount(self.compute_stacked(SiteStack([site])).site_count[0])

    def split_stack(self, stack: SiteStack) -> list[SiteStack]:
        study = LOCAL.get_study(stack.sites[0].study)
        has_plugin_hooks = study.is_network and not get_strategy(study).is_built_in
        return stack.singletons if has_plugin_hooks else split_for_training(stack, LOCAL)

    def compute_stacked(self, stack: SiteStack) -> SiteCount:
        results = train_local_arm(
            stack.sites, self.feature_mask, self.label_mean, self.uses_prevalence_threshold
        )
        for result in results:
            store_scores(result.site, LOCAL.name, result.scores)
        return SiteCount(np.array([result.lacks_class for result in results]))

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "feature_mask", ArraySpec((scope.layout.width,), BOOLEAN)
        yield "label_mean", FloatSpec()
        yield "uses_prevalence_threshold", OneOf({False, scope.study.family.has_positive_class})

    def progress(self, study: Study, exchanges: int) -> tuple[str, float]:
        return LOCAL.label, 0.9
