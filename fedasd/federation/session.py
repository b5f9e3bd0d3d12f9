"""The coordinator's handle on the sites during one sweep point."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic

from fedasd.errors import FedasdError
from fedasd.federation.concurrency import QueryScheduler
from fedasd.federation.mechanisms import create_mechanism
from fedasd.federation.plan import QueryPlan
from fedasd.federation.query import Query, Reply
from fedasd.storage import NullStore, Store

if TYPE_CHECKING:  # importing Flower takes a quarter of a second
    from fedasd.federation.aggregation import Federation


@dataclass(frozen=True)
class Release(Generic[Reply]):
    """A reply summed over all sites. An exact release has `noise_sd` 0."""

    total: Reply
    noise_sd: float  # in each value


@dataclass
class QuerySession:
    """Run queries within the plan, so that what passes in simulation also passes at a centre.

    An analysis receives it as `ask`. Calling it returns a query's summed reply.
    """

    federation: "Federation"
    plan: QueryPlan
    checkpoints: Store = field(default_factory=NullStore)
    enforces_plan: bool = True  # off only for comparisons that no centre would take part in
    _call_counts: Counter[str] = field(default_factory=Counter)
    _released_steps: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._mechanism = create_mechanism(self.plan)
        self._scheduler = QueryScheduler(self.federation)

    def __call__(self, query: Query[Reply], /) -> Reply:
        if self.enforces_plan:
            self._check_query(query)
        if (cost := self._mechanism.compute_cost(query)) is None:
            return self._run_query(query)
        return self._run_step(query, f"{query.wire_name}-{cost.step}")

    def run_concurrently(self, *functions: Callable[[], Any]) -> list[Any]:
        """Call functions that query this session, and return their results in order.

        Across real centres, their queries share messages. So no function may read state, here or
        at the sites, that another writes. A simulation calls them one after another.
        """
        return self._scheduler.run_concurrently(*functions)

    def release_statistic(self, query: Query[Reply]) -> Release[Reply]:
        """Run `query`, and return its sum with the size of the noise in it."""
        return Release(self(query), self.compute_noise_sd(query))

    def compute_noise_sd(self, query: Query) -> float:
        """Return the SD of the noise that a release of `query` has, without running it."""
        return self._mechanism.compute_noise_sd(query)

    def _check_query(self, query: Query) -> None:
        name, max_call_count = query.wire_name, self.plan.get_max_call_count(query)
        self._call_counts[name] += 1
        if self._call_counts[name] > max_call_count:
            raise FedasdError(
                f"{name} is asked more than {max_call_count} times. Raise its `most_times`."
            )
        self.plan.check_parameters(query)

    def _run_query(self, query: Query[Reply]) -> Reply:
        return self._scheduler.run_query(query, self._mechanism.build_fixed_point(query))

    def _run_step(self, query: Query[Reply], key: str) -> Reply:
        """Run a step that costs budget once. A resumed run replays it from the checkpoints."""
        if key in self._released_steps:
            raise FedasdError(
                f"{query.wire_name} is asked twice at one step. Give each call its own `step`."
            )
        self._released_steps.add(key)
        if (arrays := self.checkpoints.get(key)) is None:
            self.checkpoints.put(key, arrays := vars(self._run_query(query)))
        return query.get_reply_type()(**arrays)
