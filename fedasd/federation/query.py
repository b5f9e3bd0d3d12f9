"""A query: one computation that every site performs, and whose replies are summed."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar, get_args

from fedasd.cohort import Layout
from fedasd.errors import FedasdError
from fedasd.federation.parameters import ParameterSpecs, QueryScope
from fedasd.federation.site import Site, SiteStack
from fedasd.study import Study

Reply = TypeVar("Reply")
DEFAULT_MAX_CALL_COUNT = 100


@dataclass(frozen=True)
class Query(ABC, Generic[Reply]):
    """Subclass it as a frozen dataclass, as in `class Moments(Query[MomentSums])`.

    - Its fields are its parameters: arrays, JSON values, or dataclasses of those. They carry all
      that the reply depends on, so that the query can be repeated after a restart.
    - Its reply is a dataclass of arrays, with the same shapes at every site. The coordinator reads
      only the sum over all sites.
    - Its docstring's first paragraph tells a steward what that sum discloses.

    A reply that may depend on all of a site's rows at once has no bounded sensitivity, so a private
    study runs only the subclass `Statistic`.
    """

    # Identifies the query in messages, ledgers, logs, checkpoints and simulated noise. Built-in
    # queries set it, so that renaming a class changes nothing stored.
    # The default is the class name.
    wire_name: ClassVar[str]
    # If False, the reply's arrays have a row for each recipient. Only a simulation's nodes send
    # such a reply, and a plan with masks or noise rejects the query.
    is_summed: ClassVar[bool] = True

    def __init_subclass__(cls, wire_name: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.wire_name = wire_name or cls.__name__

    @abstractmethod
    def compute(self, site: Site) -> Reply:
        """Return the reply of one site. This runs where the data is."""

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        """Yield each parameter's constraint, which a centre checks before charging or computing."""
        yield from ()

    def split_stack(self, stack: SiteStack) -> list[SiteStack]:
        """Return the stacks to reply in. A stack of several sites uses `compute_stacked`."""
        return stack.singletons

    def compute_stacked(self, stack: SiteStack) -> Reply:
        """Return each site's result of `compute`, bit for bit, along a new first axis."""
        raise NotImplementedError

    def bound(self, study: Study) -> float | None:
        """Return the largest magnitude in one site's reply. None triples the reply's bytes."""
        return None

    def refusal(self, study: Study, sites: tuple[str, ...]) -> str | None:
        """Return why a centre must reject parameters that pass `declare_parameters`, if it must."""
        return None

    def most_times(self, study: Study, layout: Layout, folds: int) -> int:
        """Return the call limit for one sweep point, if the analysis defines no `plan_queries`."""
        return DEFAULT_MAX_CALL_COUNT

    def select_participants(self, study: Study, site_names: tuple[str, ...]) -> tuple[str, ...]:
        """Return the sites whose replies can be nonzero."""
        return site_names

    def select_recipients(self, study: Study, site_names: tuple[str, ...]) -> tuple[str, ...]:
        """Return the sites that must reply. Masks cancel and noise suffices only over all."""
        if study.protects_each_reply:
            return site_names
        participants = set(self.select_participants(study, site_names))
        return tuple(name for name in site_names if name in participants)

    def progress(self, study: Study, exchanges: int) -> tuple[str, float] | None:
        """Return the progress bar's text and completed fraction after `exchanges` exchanges."""
        return None

    @classmethod
    def get_reply_type(cls) -> type[Reply]:
        """Return the dataclass that is the type argument of `Query[...]`."""
        for parent in cls.__mro__:
            for base in getattr(parent, "__orig_bases__", ()):
                for argument in get_args(base):
                    if isinstance(argument, type) and is_dataclass(argument):
                        return argument  # type: ignore[return-value]
        raise FedasdError(f"{cls.__name__}: name its reply's dataclass, as in Query[MySums].")

    @classmethod
    def describe_disclosure(cls) -> str:
        """Return the docstring's first paragraph, which says what the summed reply discloses."""
        return " ".join((cls.__doc__ or "").strip().split("\n\n")[0].split())


class QueryRunner(Protocol):
    """A callable that returns a query's summed reply: a session, or one site's `run_query`."""

    def __call__(self, query: Query[Reply], /) -> Reply: ...


QueryTypes = Mapping[str, type[Query]]


def collect_query_types(members: Mapping[str, Any]) -> dict[str, type[Query]]:
    """Return the concrete queries among a module's `members`, by wire name."""
    return {
        member.wire_name: member
        for member in members.values()
        if isinstance(member, type) and issubclass(member, Query) and not inspect.isabstract(member)
    }
