"""A site: the data and state that a query is computed from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, TypeVar

from fedasd.cohort import Cohort
from fedasd.data.diagnostics import Diagnostics
from fedasd.data.folds import Folds
from fedasd.models.adjustment import SiteEffects
from fedasd.storage import Arrays, NullStore, Store
from fedasd.study import Study
from fedasd.study.seeds import normalize_site_name

Value = TypeVar("Value")


class DisclosurePolicy(Enum):
    """When a site publishes the metrics of its own rows."""

    NEVER = "never"
    LARGE_CELLS = "when every cell of the confusion table is large enough"
    SIMULATED = "when enough persons were tested, since one machine holds all the data anyway"


class CacheMixin:
    """A cache of one entry in each slot, for a value that the queries of one fit share."""

    @cached_property
    def _cache_entries(self) -> dict[str, tuple[str, Any]]:
        return {}

    def get_or_build(self, key: str, build_value: Callable[[], Value], slot: str = "") -> Value:
        """Return the value cached under `key`, or replace the entry in `slot` by `build_value()`.

        Fits that run concurrently use different slots, so that they do not evict each other.
        """
        entries = self._cache_entries
        if slot not in entries or entries[slot][0] != key:
            entries[slot] = key, build_value()
        return entries[slot][1]


@dataclass
class Site(CacheMixin):
    """One client's rows, folds and stores in one sweep point."""

    name: str
    study: Study
    cohort: Cohort
    folds: Folds
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    # In simulation, this site's rows of what the analysis's `pool` computed from all rows.
    pooled: Arrays = field(default_factory=dict)
    disclosure: DisclosurePolicy = DisclosurePolicy.NEVER
    store: Store = field(default_factory=Store)  # state that one query leaves for a later one
    checkpoints: Store = field(default_factory=NullStore)  # outlives the process, for long fits
    site_effects: SiteEffects = field(default_factory=dict)  # of a ComBat model that is validated
    confirmed_columns: tuple[str, ...] = ()  # the `confirmed` of the site's mapping

    @property
    def seed_key(self) -> str:
        """The name to derive seeds from. Only a real site's name can have several spellings."""
        is_real_site = self.study.federation.clients == "sites"
        return normalize_site_name(self.name) if is_real_site else self.name

    def run_query(self, query: Any, /) -> Any:
        """Act as the `QueryRunner` of a federation of this site alone."""
        return query.compute(self)


@dataclass
class SiteStack(CacheMixin):
    """Simulated sites in one process, in descending order of size, which may reply in one call."""

    sites: list[Site]
    _split_entry: tuple[str, list["SiteStack"]] | None = None

    @cached_property
    def singletons(self) -> list["SiteStack"]:
        """One stack for each site."""
        return [SiteStack([site]) for site in self.sites]

    def split_sites(
        self, key: str, group_sites: Callable[[list[Site]], list[list[Site]]]
    ) -> list["SiteStack"]:
        """Return a stack for each of `group_sites(sites)`, and one for each site that it omits.

        The stacks, and so their caches, last until another `key` is given.
        """
        if self._split_entry is None or self._split_entry[0] != key:
            stacks = [SiteStack(sites) for sites in group_sites(self.sites)]
            grouped_names = {site.name for stack in stacks for site in stack.sites}
            ungrouped = [s for s in self.singletons if s.sites[0].name not in grouped_names]
            self._split_entry = key, ungrouped + stacks
        return self._split_entry[1]
