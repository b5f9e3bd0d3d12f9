"""Base classes of the prediction queries, and the constraints on their common parameters."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedasd.analyses.prediction.arm_data import StackData, get_site_data, get_stack_data
from fedasd.analyses.prediction.arms import ARMS, NOISE_FREE, TrainedBy, list_arms
from fedasd.analyses.prediction.stacking import split_for_training
from fedasd.errors import RequestRejectedError
from fedasd.evaluation.score_store import create_empty_scores, load_scores, store_scores
from fedasd.federation.model_parameters import (
    count_adjustment_values,
    declare_model_batch,
    list_folds,
)
from fedasd.federation.parameters import INTEGER, ArraySpec, OneOf, ParameterSpecs, QueryScope
from fedasd.federation.query import Query, Reply
from fedasd.federation.site import DisclosurePolicy, Site, SiteStack
from fedasd.models.batch import NO_INNER_FOLD, ModelBatch
from fedasd.study import Study
from fedasd.training.class_weights import count_class_weights
from fedasd.training.site_weights import SiteStateStore, compute_model_ids
from fedasd.training.strategies import get_strategy


def list_federated_arms(scope: QueryScope, predicate: Callable[[Study], bool]) -> list[str]:
    """Return the arms that the federation trains with settings that satisfy `predicate`."""
    return [
        arm.name
        for arm in list_arms(scope.study)
        if arm.trained_by is TrainedBy.FEDERATION
        and not arm.find_skip_reason(scope.study, scope.layout, is_simulated=False)
        and predicate(arm.get_study(scope.study))
    ]


@dataclass(frozen=True)
class DistinctFitSpec:
    """A batch that holds each of the study's candidates at most once."""

    table_weight_count: int

    def find_violation(self, value: ModelBatch) -> str | None:
        fits = zip(value.fold.tolist(), value.inner.tolist(), value.penalty.tolist(), strict=True)
        if max(Counter(fits).values()) <= self.table_weight_count:
            return None
        return "must not repeat a combination of fold, inner fold and penalty"


@dataclass(frozen=True)
class ClassWeightSpec:
    """Positive class weights, in the ratios of training.class_weights if that lists them."""

    setting: str | tuple[float, ...]

    def find_violation(self, value: np.ndarray) -> str | None:
        is_valid = np.isfinite(value).all() and (value > 0).all()
        if is_valid and not isinstance(self.setting, str):
            factors = value / self.setting
            is_valid = np.allclose(factors, factors[:, :1], atol=0)
        return None if is_valid else "must follow training.class_weights"


@dataclass(frozen=True)
class BatchQuery(Query[Reply]):
    """A query whose parameters are a batch of one arm's models."""

    arm: str
    batch: ModelBatch

    def store_test_scores(self, site: Site, batch: ModelBatch) -> None:
        """Score the test rows of `batch`, and merge the scores into those that `site` stores."""
        scores = load_scores(site, self.arm)
        if scores is None:
            scores = create_empty_scores(site)
        get_site_data(site, self.arm, batch).score_test_rows(batch, scores)
        store_scores(site, self.arm, scores)

    def has_site_weights(self, study: Study) -> bool:
        """Return whether the arm's strategy leaves each site weights of its own."""
        arm = ARMS[self.arm]
        arm_study = arm.get_study(study)
        is_trained_in_rounds = arm_study.training.method != "exact" and arm is not NOISE_FREE
        return is_trained_in_rounds and get_strategy(arm_study).keeps_site_weights

    def get_weight_store(self, site: Site) -> SiteStateStore:
        """Return the store of `site`'s own weights for the batch.

        A real centre keeps every batch's, since a resumed run scores finished batches again.
        """
        suffix = "" if site.disclosure is DisclosurePolicy.SIMULATED else self.batch.fold[0]
        key = f"weights-{site.study.digest}-{self.arm}{suffix}"
        return SiteStateStore(site.store, key, self._model_ids)

    @cached_property
    def _model_ids(self) -> np.ndarray:
        return compute_model_ids(self.batch)

    def load_site_models(self, site: Site) -> ModelBatch:
        """Return the batch with any weights of `site`'s own, for the models that it has trained."""
        batch = self.batch
        if not self.has_site_weights(site.study):
            return batch
        data = get_stack_data(site, self.arm, batch.fold[0], batch.adjustment[0])
        if (site_weights := self.get_weight_store(site).load_final_rows()) is None:
            if data.study.federation.is_sampled:  # no round included this site
                return batch
            raise RequestRejectedError("its own weights are not in its store. Start a new run.")
        weights, has_rows = batch.weights.copy(), data.get_training_mask(batch)[0].any(axis=1)
        columns = get_strategy(data.study).get_site_mask(data.learner)
        weights[np.ix_(has_rows, columns)] = site_weights[has_rows]
        return batch.replace_weights(weights)

    def bound(self, study: Study) -> float | None:
        """Return 4,096 per training row, which covers scaled features and weight changes."""
        return (float(self.batch.people.max()) + study.augment.samples + 1) * 2.0**12

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "arm", OneOf(self.list_valid_arms(scope))
        arm, folds = ARMS[self.arm], list_folds(scope)
        study = arm.get_study(scope.study)
        inner_folds = NO_INNER_FOLD, *range(study.inner_fold_count)
        max_model_count = len(folds) * len(inner_folds) * study.candidate_count
        yield "batch.fold", ArraySpec((range(1, max_model_count + 1),), INTEGER, folds)
        model_count, adjustment_size = len(self.batch), count_adjustment_values(study, scope.layout)
        layout = arm.get_layout(scope.layout)
        class_weight_count = count_class_weights(study)
        yield from declare_model_batch(
            "batch", model_count, study, layout, adjustment_size, class_weight_count
        )
        if class_weight_count:
            yield "batch.class_weights", ClassWeightSpec(study.training.class_weights)
        yield "batch.inner", ArraySpec((model_count,), INTEGER, inner_folds)
        yield "batch.penalty", ArraySpec((model_count,), values=study.training.penalty)
        yield "batch", DistinctFitSpec(len(study.table_weights))

    def list_valid_arms(self, scope: QueryScope) -> list[str]:
        """Return the arms that the study runs this query for."""
        return list_federated_arms(scope, self.is_used_by)

    @staticmethod
    def is_used_by(arm_study: Study) -> bool:
        """Return whether an arm with the settings `arm_study` runs this query."""
        return True


@dataclass(frozen=True)
class StackableQuery(BatchQuery[Reply]):
    """A query that is computed for a stack of sites. A real centre is a stack of one site."""

    @abstractmethod
    def compute_replies(self, sites: list[Site], data: StackData) -> Reply:
        """Return the replies of `sites`, whose rows are in `data`, with a leading site axis."""

    def compute(self, site: Site) -> Reply:
        replies = self.compute_replies([site], self._get_data(site))
        return self.get_reply_type()(**{name: values[0] for name, values in vars(replies).items()})

    def split_stack(self, stack: SiteStack) -> list[SiteStack]:
        return split_for_training(stack, ARMS[self.arm])

    def compute_stacked(self, stack: SiteStack) -> Reply:
        return self.compute_replies(stack.sites, self._get_data(stack))

    def _get_data(self, sites: Site | SiteStack) -> StackData:
        return get_stack_data(sites, self.arm, self.batch.fold[0], self.batch.adjustment[0])
