"""The interface of an analysis: its hooks, its inputs and its result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from fedasd.analyses import document
from fedasd.analyses.document import Element, Point, Row
from fedasd.analyses.fitted_model import FittedModel, PersonTable
from fedasd.cohort import Layout
from fedasd.federation.parameters import QueryScope
from fedasd.federation.plan import PlanEntry, QueryPlan, derive_plan_entries, scale_budget_weights
from fedasd.federation.query import QueryTypes, collect_query_types
from fedasd.federation.session import QuerySession
from fedasd.federation.site import Site
from fedasd.federation.traffic import Traffic
from fedasd.models.batch import ModelBatch
from fedasd.plugins import Plugins
from fedasd.statistics.absent_features import plan_absent_features
from fedasd.statistics.census import CENSUS_BUDGET_FRACTION, CENSUS_PLAN, Census
from fedasd.statistics.site_consistency import plan_site_consistency
from fedasd.statistics.table_one import TABLE_ONE_PLAN
from fedasd.storage import Arrays, Store
from fedasd.study import Study
from fedasd.study.analysis_settings import ANALYSIS_ROLE, is_analysis_available

POOLED_FIT_NOTE = (  # for an analysis that queries `FederationContext.pooled_site`
    "The clients split the real sites or their people, so the model was fitted on the pooled rows."
)


@dataclass(frozen=True)
class FederationContext:
    """What the coordinator knows of the sites before an analysis starts."""

    sites: tuple[str, ...]
    layout: Layout
    census: Census
    fold_count: int
    checkpoints: Store  # outlives an interruption
    traffic: Traffic  # so far
    model: ModelBatch | None = None  # the saved model that a validation tests
    # Only in simulation: all the rows with their real sites, and the same study with exact sums.
    pooled_site: Site | None = None
    load_exact_reference: Callable[[], "ExactReference"] | None = None

    @property
    def is_simulated(self) -> bool:
        """Whether one machine holds all the rows."""
        return self.pooled_site is not None


@dataclass(frozen=True)
class ExactReference:
    """The simulated clients of a private study, with the same folds, replying exactly."""

    session: QuerySession
    context: FederationContext
    cache: dict[str, Any] = field(default_factory=dict)  # lasts while only `privacy` changes


@dataclass(frozen=True)
class Result:
    """The output of an analysis at one sweep point."""

    # Each becomes NAME.csv. A table is a DataFrame, or a list of rows as dicts.
    tables: dict[str, Any]
    notes: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()  # warnings, shown beside every figure
    details: Row = field(default_factory=dict)  # more JSON, for the analysis's `page`
    # Saved as the point's model. Named arrays are the input of the analysis's `build_model`.
    model: ModelBatch | Arrays | None = None

    def __add__(self, other: "Result") -> "Result":
        """Merge two results. A table or detail of `other` replaces one of the same name."""
        return Result(
            self.tables | other.tables,
            self.notes + other.notes,
            self.cautions + other.cautions,
            self.details | other.details,
            self.model or other.model,
        )


@dataclass(frozen=True)
class Analysis:
    """The hooks of an analysis's module, which must define `analyse` and may define the others."""

    analyse: Callable[[QuerySession, Study, FederationContext], Result]
    query_types: QueryTypes  # the module's members, which are planned without `plan_queries`
    plan_queries: Callable[[QueryScope], list[PlanEntry]] | None = None
    # Rejects settings that the analysis cannot follow, before any data is read.
    validate: Callable[[Study], None] = lambda study: None
    # In simulation: per-row results that need all rows at one site. Each site gets its own rows.
    pool: Callable[[Site], Arrays] = lambda site: {}
    # Turns the arrays of `Result.model` into the model that `fedasd predict` applies.
    build_model: Callable[[Arrays, Study], FittedModel] | None = None
    # At a real centre, after the run: the values of persons.csv, which stays there.
    tabulate_persons: Callable[[Site], PersonTable | None] = lambda site: None
    # Tables over all the sweep's points, from run.json alone.
    build_sweep_tables: Callable[[list[Point]], dict[str, list[Row]]] = lambda points: {}
    # The report's body, the terminal's summary and the Methods paragraph, from run.json alone.
    page: Callable[[list[Point]], list[Element]] = document.build_table_elements
    summary: Callable[[list[Point]], list[Element]] = document.build_table_elements
    methods: Callable[[Point], str] = lambda point: ""

    @classmethod
    def from_members(cls, members: Mapping[str, Any]) -> "Analysis":
        """Collect the hooks among a module's `members`."""
        names = (item.name for item in fields(cls))
        hooks = {name: members[name] for name in names if callable(members.get(name))}
        return cls(query_types=collect_query_types(members), **hooks)


def load_analysis(study: Study) -> Analysis:
    """Return the built-in or plug-in analysis that analysis.kind names."""
    return Analysis.from_members(study.plugins.find_members(ANALYSIS_ROLE, study.analysis.kind))


def load_point_analysis(point: Point, plugins: Plugins) -> Analysis | None:
    """Return the analysis of a finished `point`, or None if it is a plug-in that is not loaded."""
    study = Study.model_validate(point["study"]).attach_plugins(plugins)
    return load_analysis(study) if is_analysis_available(study.analysis.kind, plugins) else None


def build_query_plan(scope: QueryScope) -> QueryPlan:
    """Return the plan of the census, the site checks, Table 1 and the study's analysis."""
    analysis = load_analysis(scope.study)
    if analysis.plan_queries:
        entries = scale_budget_weights(analysis.plan_queries(scope), 1 - CENSUS_BUDGET_FRACTION)
    else:
        entries = derive_plan_entries(analysis.query_types, scope)
    shared_entries = *CENSUS_PLAN, *TABLE_ONE_PLAN, plan_absent_features(scope)
    return QueryPlan.from_entries(scope, [*shared_entries, *plan_site_consistency(scope), *entries])
