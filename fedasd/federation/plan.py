"""The query plan: which queries a study may run, how often, with what parameters and budget.

The coordinator and each centre derive the same plan from the approved study.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from fedasd.errors import RequestRejectedError
from fedasd.federation.parameters import OneOf, ParameterSpec, QueryScope
from fedasd.federation.privacy.accounting import BUDGET_TOLERANCE
from fedasd.federation.query import Query, QueryTypes
from fedasd.federation.statistic import Allowance, Population, Statistic


@dataclass(frozen=True)
class PlanEntry:
    """One type of query in a study."""

    query_type: type[Query]
    max_call_count: int | None = 1  # in one sweep point; None defers to the query's `most_times`
    budget_weight: float = 0.0  # in a private study, relative to the analysis's other statistics
    population: Population = Population.ALL
    # Constraints that the analysis adds to those that the query declares.
    parameter_specs: Mapping[str, ParameterSpec] = field(default_factory=dict)
    omission_note: str = ""  # tells the user what is missing when a private plan omits the query

    @property
    def allowance(self) -> Allowance:
        """The entry's budget. In a `QueryPlan`, its weight is a fraction of the whole budget."""
        return Allowance(self.budget_weight, self.max_call_count or 0, self.population)


@dataclass(frozen=True)
class QueryPlan:
    """The entries that a study's mechanism can release, by wire name."""

    scope: QueryScope
    entries: dict[str, PlanEntry]
    omission_notes: tuple[str, ...] = ()

    @classmethod
    def from_entries(cls, scope: QueryScope, entries: Iterable[PlanEntry]) -> "QueryPlan":
        """Build the plan. In a private study it omits every query that has no budget."""
        planned = [entry for entry in entries if entry.max_call_count != 0]
        notes: tuple[str, ...] = ()
        if scope.study.is_private:
            omitted = [entry for entry in planned if not entry.budget_weight]
            notes = tuple(entry.omission_note for entry in omitted if entry.omission_note)
            planned = [entry for entry in planned if entry.budget_weight]
            _require_valid_budget(planned)
        entries_by_name: dict[str, PlanEntry] = {}
        for entry in planned:
            name = entry.query_type.wire_name
            if entries_by_name.setdefault(name, entry).query_type is not entry.query_type:
                raise RequestRejectedError(f"Two queries are named {name}. Rename the plug-in's.")
            if not entry.query_type.is_summed and scope.study.protects_each_reply:
                raise RequestRejectedError(
                    f"{name} asks for each site's own reply, which masks hide. Run it in a "
                    "simulation without privacy.masking."
                )
            if entry.population is not Population.ALL and not scope.study.is_private:
                raise RequestRejectedError(
                    f"{name}: only a private study has a training and a test population. Use "
                    "Population.ALL, or set privacy.epsilon."
                )
        return cls(scope, entries_by_name, notes)

    def __contains__(self, query_type: type[Query]) -> bool:
        return query_type.wire_name in self.entries

    @property
    def query_types(self) -> QueryTypes:
        """The planned types, by wire name."""
        return {name: entry.query_type for name, entry in self.entries.items()}

    def build_budget_rows(self) -> list[dict[str, Any]]:
        """Return the rows of budget.csv, one for each statistic. An exact study has none."""
        return [
            {
                "query": name,
                "shows": entry.query_type.describe_disclosure(),
                "people": entry.population.value,
                "times": entry.max_call_count,
                "share": round(entry.budget_weight, 12),
            }
            for name, entry in self.entries.items()
            if self.scope.study.is_private
        ]

    def get_entry(self, query: Query | type[Query]) -> PlanEntry:
        """Return the entry of `query`, or raise `RequestRejectedError` if it has none."""
        if query.wire_name in self.entries:
            return self.entries[query.wire_name]
        if self.scope.study.is_private and not isinstance(query, Statistic):
            raise build_unbounded_query_error(query.wire_name)
        raise RequestRejectedError(
            f"Query {query.wire_name} is not in this study's query plan. In a private study, its "
            "entry needs a budget_weight."
        )

    def get_max_call_count(self, query: Query) -> int:
        """Return how often one sweep point may run queries of this type."""
        scope, count = self.scope, self.get_entry(query).max_call_count
        return count or query.most_times(scope.study, scope.layout, scope.fold_count)

    def check_parameters(self, query: Query) -> None:
        """Raise `RequestRejectedError` unless the approved study could run `query`."""
        entry, scope = self.get_entry(query), self.scope
        specs = dict(entry.parameter_specs)
        if isinstance(query, Statistic):
            specs["step"] = OneOf(range(self.get_max_call_count(query)))
        for path, spec in chain(specs.items(), query.declare_parameters(scope)):
            try:
                violation = spec.find_violation(attrgetter(path)(query))
            except AttributeError:
                violation = "is missing"
            if violation:
                raise RequestRejectedError(f"Query {query.wire_name}: `{path}` {violation}.")
        if reason := query.refusal(scope.study, scope.site_names):
            raise RequestRejectedError(f"Query {query.wire_name}: {reason}.")


def scale_budget_weights(entries: list[PlanEntry], budget_fraction: float) -> list[PlanEntry]:
    """Scale the weights so that training persons and test persons each spend `budget_fraction`."""
    training_total, test_total = _sum_weights_by_population(entries)
    totals = {Population.TRAINING: training_total, Population.TEST: test_total}
    if any(entry.budget_weight and entry.population is Population.ALL for entry in entries):
        totals = dict.fromkeys(Population, max(training_total, test_total))
    return [
        replace(
            entry, budget_weight=budget_fraction * entry.budget_weight / totals[entry.population]
        )
        if entry.budget_weight
        else entry
        for entry in entries
    ]


def derive_plan_entries(query_types: QueryTypes, scope: QueryScope) -> list[PlanEntry]:
    """Return the entries of a plug-in that defines no `plan_queries`, from its queries' hooks."""
    if not scope.study.is_private:
        return [PlanEntry(query_type, None) for query_type in query_types.values()]
    entries = []
    for name, query_type in query_types.items():
        # A class without an allowance of its own is only a base of other statistics.
        if issubclass(query_type, Statistic) and query_type.has_allowance():
            allowance = query_type.allowance(scope.study)
            if not (allowance.share > 0 and allowance.steps >= 1):
                raise RequestRejectedError(
                    f"{name}: its allowance needs `share` above 0 and `steps` of 1 or more."
                )
            entries.append(
                PlanEntry(query_type, allowance.steps, allowance.share, allowance.population)
            )
    if query_types and not entries:
        raise build_unbounded_query_error(next(iter(query_types)))
    return entries


def build_unbounded_query_error(query_name: str) -> RequestRejectedError:
    """Return the error for a query that a private study cannot run."""
    return RequestRejectedError(
        f"{query_name} has no bound on one person's contribution, so a private study cannot run "
        "it. Write it as a PrivateQuery with an `allowance`, or remove privacy.epsilon."
    )


def _sum_weights_by_population(entries: list[PlanEntry]) -> np.ndarray:
    costs = [entry.population.split_cost(entry.budget_weight) for entry in entries]
    return np.sum([(0.0, 0.0), *costs], axis=0)


def _require_valid_budget(entries: list[PlanEntry]) -> None:
    for entry in entries:
        if not issubclass(entry.query_type, Statistic):
            raise build_unbounded_query_error(entry.query_type.wire_name)
        if not (entry.budget_weight > 0 and entry.allowance.steps >= 1):
            raise RequestRejectedError(
                f"{entry.query_type.wire_name}: budget_weight and max_call_count must be positive."
            )
    if (total := _sum_weights_by_population(entries).max()) > BUDGET_TOLERANCE:
        names = ", ".join(entry.query_type.wire_name for entry in entries)
        raise RequestRejectedError(
            f"the shares of {names} add up to {total:.0%} of the budget. Lower them."
        )
