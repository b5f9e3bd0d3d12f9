"""How a site's reply is released: exactly, or clipped and with Gaussian noise."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import sqrt
from typing import Protocol

import numpy as np

from fedasd.arrays import is_tensor
from fedasd.federation.fixedpoint import FixedPoint, Shapes, split_into_chunks
from fedasd.federation.plan import QueryPlan
from fedasd.federation.privacy.clipping import compute_clipped_sum, get_integer_scale
from fedasd.federation.privacy.noise import sample_standard_normal
from fedasd.federation.query import Query
from fedasd.federation.site import DisclosurePolicy, Site
from fedasd.federation.statistic import Statistic
from fedasd.storage import Arrays

EncodedReply = tuple[Shapes, Iterable[np.ndarray]]  # a reply's shapes, and its integers in chunks


@dataclass(frozen=True)
class PrivacyCost:
    """What one release costs, in the units of `accounting`."""

    step: int
    training: float  # for a training person
    test: float


class Mechanism(Protocol):
    """The site's and the coordinator's side of a release, under one study's query plan."""

    def release_reply(
        self, query: Query, site: Site, derive_noise_key: Callable[[Statistic], bytes]
    ) -> EncodedReply:
        """Compute the reply of `site` as integers, which the client may then mask."""

    def build_fixed_point(self, query: Query) -> FixedPoint:
        """Return the encoding of those integers."""

    def compute_noise_sd(self, query: Query) -> float:
        """Return the SD of the noise in each value of the sum over all sites."""

    def compute_cost(self, query: Query) -> PrivacyCost | None:
        """Return what a centre's ledger charges. No ε covers an exact release."""


@dataclass(frozen=True)
class ExactMechanism:
    """Release each sum as it is."""

    plan: QueryPlan

    def release_reply(
        self, query: Query, site: Site, derive_noise_key: Callable[[Statistic], bytes]
    ) -> EncodedReply:
        return encode_replies(add_site_axis(query.compute(site)), self.build_fixed_point(query))

    def build_fixed_point(self, query: Query) -> FixedPoint:
        scope = self.plan.scope
        return FixedPoint.from_bound(query.bound(scope.study), len(scope.site_names))

    def compute_noise_sd(self, query: Query) -> float:
        return 0.0

    def compute_cost(self, query: Query) -> None:
        return None


@dataclass(frozen=True)
class GaussianMechanism:
    """Clip each person's contribution, sum the contributions, and add this site's noise."""

    plan: QueryPlan

    def release_reply(
        self, query: Query, site: Site, derive_noise_key: Callable[[Statistic], bytes]
    ) -> EncodedReply:
        statistic = self._require_statistic(query)
        scale = get_integer_scale(statistic, site.study)
        shapes, total = compute_clipped_sum(statistic, site, self.plan.get_entry(query).population)
        if site.disclosure is not DisclosurePolicy.SIMULATED:
            statistic.store_local_results(site)
        draws = sample_standard_normal(derive_noise_key(statistic), len(total))
        noise = np.rint(self._compute_site_noise_sd(query) * scale * draws).astype(np.int64)
        return shapes, split_into_chunks(total + noise)

    def build_fixed_point(self, query: Query) -> FixedPoint:
        scale = get_integer_scale(self._require_statistic(query), self.plan.scope.study)
        return FixedPoint((scale,), np.inf)

    def compute_noise_sd(self, query: Query) -> float:
        return self._compute_site_noise_sd(query) * sqrt(len(self.plan.scope.site_names))

    def compute_cost(self, query: Query) -> PrivacyCost:
        allowance = self.plan.get_entry(query).allowance
        costs = allowance.population.split_cost(allowance.compute_step_cost(self.plan.scope.study))
        return PrivacyCost(self._require_statistic(query).step, *costs)

    def _compute_site_noise_sd(self, query: Query) -> float:
        scope, allowance = self.plan.scope, self.plan.get_entry(query).allowance
        clip_norm = self._require_statistic(query).person_bound(scope.study)
        return allowance.compute_site_noise_sd(scope.study, clip_norm, len(scope.site_names))

    def _require_statistic(self, query: Query) -> Statistic:
        self.plan.get_entry(query)
        assert isinstance(query, Statistic), "a private plan holds only statistics"
        return query


def create_mechanism(plan: QueryPlan) -> Mechanism:
    """Return the mechanism that the plan's study requires."""
    return GaussianMechanism(plan) if plan.scope.study.is_private else ExactMechanism(plan)


def add_site_axis(reply: object) -> Arrays:
    """Return the arrays of one site's `reply`, as those of a stack of one site."""
    return {
        name: (values if is_tensor(values) else np.asarray(values))[None]
        for name, values in vars(reply).items()
    }


def encode_replies(replies: Arrays, fixed_point: FixedPoint) -> EncodedReply:
    """Encode the sum of several sites' `replies`, whose arrays are shaped (sites, ...)."""
    shapes = {name: tuple(values.shape[1:]) for name, values in replies.items()}
    return shapes, fixed_point.encode_arrays(replies)
