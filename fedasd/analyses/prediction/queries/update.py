"""The query for one round of FedAvg or another averaging strategy."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fedasd.analyses.prediction.arm_data import StackData
from fedasd.analyses.prediction.arms import ARMS
from fedasd.analyses.prediction.queries.base import StackableQuery
from fedasd.arrays import convert_like, get_namespace
from fedasd.federation.parameters import ArraySpec, OneOf, ParameterSpecs, QueryScope, SubsetOf
from fedasd.federation.site import Site, SiteStack
from fedasd.models import build_learner
from fedasd.models.local_update import DescentOptions
from fedasd.storage import NullStore
from fedasd.study import Study
from fedasd.training.local import LocalRound
from fedasd.training.site_weights import SiteStateStore
from fedasd.training.strategies import get_strategy


@dataclass(frozen=True)
class UpdateSums:
    """Sums over the sites, with a leading model axis. `aggregation_weight` weights the updates."""

    change: np.ndarray  # (models, size): the weighted change in the model's weights
    extra: np.ndarray  # (models, parameters or 0): the strategy's weighted extra array
    aggregation_weight: np.ndarray  # each site's weight in the mean update
    loss: np.ndarray  # summed over the first epoch
    sample_weight_sum: np.ndarray  # the denominator of the mean loss


@dataclass(frozen=True)
class Update(StackableQuery[UpdateSums], wire_name="Update"):
    """The loss, and the weighted change in weights after local training, for each fold and inner
    fold. SCAFFOLD adds the weighted change in the mean gradient."""

    round_number: int
    participants: tuple[str, ...] | None  # the sites sampled for this round, or None for all
    rates: np.ndarray | None = None  # (models,): learning rates for a linear model's slopes
    server_state: np.ndarray = field(default_factory=lambda: np.zeros(0))  # of the strategy

    def compute_replies(self, sites: list[Site], data: StackData) -> UpdateSums:
        updates = self.train_sites(sites, data)
        change, xp = updates.change, get_namespace(updates.change)
        factor = convert_like(updates.aggregation_weight[..., None], change)
        factor = xp.asarray(factor, dtype=change.dtype)
        change *= factor
        return replace(updates, extra=updates.extra * factor)

    def train_sites(self, sites: list[Site], data: StackData) -> UpdateSums:
        """Return each site's reply, before its `aggregation_weight` is applied."""
        study, batch = data.study, self.batch
        rows, sample_weight = data.get_training_rows(batch)
        is_participant = np.array(
            [not self.participants or site.name in self._participant_set for site in sites]
        )
        sample_weight[~is_participant] = 0
        stores, weight_stores = [], []
        keeps_site_weights = get_strategy(study).keeps_site_weights
        for site, participates in zip(sites, is_participant, strict=True):
            store = site.store if participates else NullStore()
            stores.append(SiteStateStore(store, f"strategy-{study.digest}-{self.arm}", batch.fold))
            if keeps_site_weights:
                weight_stores.append(replace(self.get_weight_store(site), store=store))
        options = DescentOptions(data.derive_seeds(self.round_number), rates=self.rates)
        local_round = LocalRound(study, data.learner, rows, sample_weight, batch, options)
        server_state = list(self.server_state)
        update = local_round.run_round(self.round_number, server_state, stores, weight_stores)

        sample_weight_sums = site_sizes = sample_weight.sum(axis=-1)
        if study.augment.samples or batch.class_weights.size:
            # Generated rows do not count. A site counts by the divisor of its mean gradient, which
            # is its row count for a network, and the sum of its class weights for a linear model.
            row_weights = 1.0 if study.is_network else batch.get_row_weights(data.rows.outcome)
            site_sizes = (data.get_training_mask(batch) * row_weights).sum(axis=-1)
            site_sizes *= is_participant[:, None]
        is_weighted = study.training.weighting == "samples"
        aggregation_weight = site_sizes if is_weighted else np.sign(site_sizes)
        extra = update.change[..., :0] if update.extra is None else update.extra
        return UpdateSums(update.change, extra, aggregation_weight, update.loss, sample_weight_sums)

    @cached_property
    def _participant_set(self) -> frozenset[str]:
        return frozenset(self.participants or ())

    def split_stack(self, stack: SiteStack) -> list[SiteStack]:
        """Return one stack per site for a plug-in's `train` hook, which takes a single site."""
        strategy = get_strategy(ARMS[self.arm].get_study(stack.sites[0].study))
        has_plugin_hook = strategy.train and not strategy.is_built_in
        return stack.singletons if has_plugin_hook else super().split_stack(stack)

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        study, model_count = ARMS[self.arm].get_study(scope.study), len(self.batch)
        no_value = OneOf([None])
        yield "round_number", OneOf(range(1, study.training.rounds + 1))
        any_sites = SubsetOf(scope.site_names, is_optional=True)
        yield "participants", any_sites if study.federation.is_sampled else no_value
        yield "rates", ArraySpec((model_count,)) if study.uses_derived_rate else no_value
        learner = build_learner(study, ARMS[self.arm].get_layout(scope.layout))
        state_shape = len(get_strategy(study).server_state), model_count, learner.parameter_count
        yield "server_state", ArraySpec(state_shape if np.size(self.server_state) else (0,))

    @staticmethod
    def is_used_by(arm_study: Study) -> bool:
        return arm_study.training.method != "exact" and not get_strategy(arm_study).needs_updates

    def select_participants(self, study: Study, site_names: tuple[str, ...]) -> tuple[str, ...]:
        return self.participants or site_names

    def progress(self, study: Study, exchanges: int) -> tuple[str, float]:
        number, round_count = self.round_number, study.training.rounds
        return f"{self.arm}, round {number} of {round_count}", 0.9 * number / round_count


@dataclass(frozen=True)
class ClientUpdate(Update, wire_name="ClientUpdate"):
    """Each client's own loss and change in weights after local training. Only in simulation."""

    is_summed = False

    def compute_replies(self, sites: list[Site], data: StackData) -> UpdateSums:
        return self.train_sites(sites, data)

    @staticmethod
    def is_used_by(arm_study: Study) -> bool:
        return arm_study.training.method != "exact" and get_strategy(arm_study).needs_updates
