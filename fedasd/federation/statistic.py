"""A statistic: a query that is a sum of per-row contributions, which any mechanism can release."""

from abc import abstractmethod
from dataclasses import dataclass, field
from enum import Enum
from math import sqrt
from typing import ClassVar

import numpy as np

from fedasd.cohort import Layout
from fedasd.data.folds import NEVER_TESTED, Folds
from fedasd.errors import FedasdError
from fedasd.federation.parameters import OneOf, ParameterSpecs, QueryScope
from fedasd.federation.privacy.accounting import compute_budget
from fedasd.federation.query import DEFAULT_MAX_CALL_COUNT, Query, Reply
from fedasd.federation.site import Site
from fedasd.study import Study


class Population(Enum):
    """The persons that a statistic sums over.

    No person both trains and is tested, so each of those populations may spend the whole budget.
    """

    TRAINING = "training people"
    TEST = "test people"
    ALL = "everyone"

    def split_cost(self, cost: float) -> tuple[float, float]:
        """Return what a release of `cost` costs a training person, and a test person."""
        return cost * (self is not Population.TEST), cost * (self is not Population.TRAINING)

    def select_rows(self, folds: Folds) -> np.ndarray:
        """Return the indices of this population's rows."""
        if self is Population.ALL:
            return np.arange(len(folds.outer))
        return np.flatnonzero((folds.outer == NEVER_TESTED) == (self is Population.TRAINING))


@dataclass(frozen=True)
class Allowance:
    """The part of a private study's budget that one type of statistic may spend."""

    share: float  # the fraction of the budget
    steps: int = 1  # the number of releases, among which `share` is split evenly
    population: Population = Population.ALL

    def compute_step_cost(self, study: Study) -> float:
        """Return what one release costs each person, in the units of `accounting`."""
        return compute_budget(study) * self.share / self.steps

    def compute_site_noise_sd(self, study: Study, clip_norm: float, site_count: int) -> float:
        """Return the noise that each site adds, so that the non-colluding sites' total suffices."""
        # One member of a family can move the family's contribution from a vector to its opposite.
        sensitivity = clip_norm * (2 if study.data.group else 1)
        honest_site_count = max(site_count - study.privacy.colluders, 1)
        return sensitivity / sqrt(self.compute_step_cost(study) * honest_site_count)


@dataclass(frozen=True)
class Statistic(Query[Reply]):
    """A query that defines each row's contribution, and leaves clipping and noise to the mechanism.

    Plug-ins import it as `fedasd.PrivateQuery`. Noise and cost follow from the query plan of the
    approved study, never from a parameter.
    """

    step: int = field(default=0, kw_only=True)  # a centre releases each step once

    @abstractmethod
    def parts(self, site: Site, rows: np.ndarray) -> Reply:
        """Return the contribution of each of `rows`, along the first axis of every array.

        A row's contribution may depend on its person's rows, the study and the parameters only.
        """

    def person_bound(self, study: Study) -> float:
        """Return the norm, over all arrays, to which a person's contribution is clipped."""
        return 1.0

    def store_local_results(self, site: Site) -> None:
        """Keep at a real centre what its own report needs from the parameters."""

    def compute(self, site: Site) -> Reply:
        """Return the unclipped sum over all rows. Override it where a fused sum is cheaper."""
        contributions = vars(self.parts(site, np.arange(len(site.cohort))))
        return self.get_reply_type()(
            **{name: values.sum(axis=0) for name, values in contributions.items()}
        )

    @classmethod
    def allowance(cls, study: Study) -> Allowance:
        """Return the budget of a statistic whose analysis defines no `plan_queries`."""
        raise FedasdError(f"{cls.wire_name}: define the class method `allowance`.")

    @classmethod
    def has_allowance(cls) -> bool:
        """Return whether the class overrides `allowance`."""
        return any("allowance" in vars(base) for base in cls.__mro__ if base is not Statistic)

    def most_times(self, study: Study, layout: Layout, folds: int) -> int:
        return self.allowance(study).steps if self.has_allowance() else DEFAULT_MAX_CALL_COUNT

    def total_noise(self, study: Study, sites: int) -> float:
        """Return the SD of the noise in each value summed over `sites` sites, under `allowance`."""
        if not study.is_private:
            return 0.0
        allowance = self.allowance(study)
        return allowance.compute_site_noise_sd(study, self.person_bound(study), sites) * sqrt(sites)


@dataclass(frozen=True)
class StratifiedStatistic(Statistic[Reply]):
    """A private statistic whose parameters or reply have a slot for each site."""

    site_names: tuple[str, ...]  # empty if all sites share one slot

    # The reply's array that gets a new first axis of slots, if any. `parts` returns the site's own
    # slot only, which saves computing the zeros of all the others.
    site_field: ClassVar[str | None] = None

    @classmethod
    @abstractmethod
    def list_sites(cls, scope: QueryScope) -> tuple[str, ...]:
        """Return the value that `site_names` must have."""

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "site_names", OneOf([self.list_sites(scope)])

    @property
    def slot_count(self) -> int:
        """The length of an axis by site."""
        return len(self.site_names) or 1

    def get_slot_index(self, site: Site) -> int:
        """Return the index of `site` on an axis by site."""
        return self.site_names.index(site.name) if self.site_names else 0
