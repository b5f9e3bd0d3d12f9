"""The coordinator's side of one sweep point. It is the same on every engine, and reads no data."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from fedasd.analyses.analysis import (
    ExactReference,
    FederationContext,
    Result,
    build_query_plan,
    load_analysis,
)
from fedasd.analyses.document import Point
from fedasd.cohort import Layout
from fedasd.data.diagnostics import Diagnostics
from fedasd.data.folds import count_folds
from fedasd.data.normalization import contains_autism_label
from fedasd.data.partition import has_split_groups
from fedasd.errors import FedasdError
from fedasd.evaluation.estimates import round_for_json
from fedasd.families.logistic import compute_probability
from fedasd.federation.aggregation import Federation
from fedasd.federation.parameters import QueryScope
from fedasd.federation.query import QueryRunner
from fedasd.federation.session import QuerySession
from fedasd.federation.site import Site
from fedasd.models.batch import ModelBatch
from fedasd.runs.model_file import SavedModel
from fedasd.statistics.absent_features import (
    PRIVATE_NOTE,
    describe_absent_features,
    describe_unused_sites,
)
from fedasd.statistics.census import Census, CohortTotals
from fedasd.statistics.site_consistency import require_consistent_centres
from fedasd.statistics.table_one import ValueSums, build_table_one, list_group_notes
from fedasd.storage import Store
from fedasd.study import Study


@dataclass(frozen=True)
class Connection:
    """The connected clients of one sweep point, and what the coordinator knows of their data."""

    federation: Federation
    layout: Layout
    real_site_count: int  # sites in the data, independent of the partition into clients
    diagnostics: Diagnostics = field(default_factory=Diagnostics)  # from reading the data
    inferred_settings: dict[str, Any] = field(default_factory=dict)  # the centres' `data` settings
    model: SavedModel | None = None  # only in a validation
    # Only in a simulation:
    pooled_site: Site | None = None
    load_exact_reference: Callable[[], ExactReference] | None = None


def run_study(
    study: Study, connection: Connection, checkpoints: Store
) -> tuple[Point, SavedModel | None]:
    """Run the census and the analysis, and return the point's run.json entry and any model."""
    session, context = open_session(study, connection, checkpoints)
    if ValueSums in session.plan:
        run_query = _select_table_one_runner(session, connection)
        rows = build_table_one(run_query, study, connection.layout)
        common_result = Result({"table1": rows}, list_group_notes(rows))
    else:
        common_result = Result({"budget": session.plan.build_budget_rows()})
    common_result += _report_absent_features(session, context)
    result = load_analysis(study).analyse(session, study, context)
    if not isinstance(result, Result):
        raise FedasdError(f"The analysis {study.analysis.kind!r} must return a fedasd.Result.")
    census = context.census
    if (site := connection.pooled_site) and not census.totals:  # a simulation has exact counts
        census = Census.from_cohort(study, site.cohort, site.diagnostics)
    point = _build_point(study, connection, census, result + common_result)
    if result.model is None:
        return point, None
    return point, SavedModel(study, connection.layout, result.model, point["cautions"])


def open_session(
    study: Study, connection: Connection, checkpoints: Store, enforces_plan: bool = True
) -> tuple[QuerySession, FederationContext]:
    """Derive the query plan and take the census. Return the inputs of an analysis."""
    federation, fold_count = connection.federation, count_folds(study, connection.real_site_count)
    plan = build_query_plan(QueryScope(study, connection.layout, federation.site_names, fold_count))
    session = QuerySession(federation, plan, checkpoints, enforces_plan)
    census = Census.from_session(session)
    if (site := connection.pooled_site) and census.totals and has_split_groups(site.cohort, study):
        # The sites' sums would count a person at each of them.
        pooled_totals = CohortTotals.from_cohort(site.cohort, site.diagnostics)
        totals = replace(
            census.totals,
            person_count=pooled_totals.person_count,
            squared_row_count=pooled_totals.squared_row_count,
        )
        census = replace(census, totals=totals)
    census.require_label_variation("The study")
    require_consistent_centres(session)
    return session, FederationContext(
        federation.site_names,
        connection.layout,
        census,
        fold_count,
        checkpoints,
        federation.traffic,
        connection.model.batch if connection.model else None,
        connection.pooled_site,
        connection.load_exact_reference,
    )


def _build_point(study: Study, connection: Connection, census: Census, result: Result) -> Point:
    """Return the point's entry of run.json."""
    totals = census.totals
    census_diagnostics = totals.build_diagnostics() if totals else Diagnostics()
    warnings = (
        *census_diagnostics.warnings,
        *census.detect_scoring_rule(),
        *result.cautions,
        *_list_setting_warnings(study, connection.real_site_count),
        *connection.diagnostics.warnings,
        *(connection.model.training_warnings if connection.model else ()),
    )
    model = connection.model.batch if connection.model else result.model
    threshold = None
    if isinstance(model, ModelBatch) and study.family.has_positive_class:
        threshold = round_for_json(float(compute_probability(model.threshold[0])))
    return result.details | {
        "layout": connection.layout.to_json(),
        "clients": len(connection.federation.site_names),
        "simulated": connection.pooled_site is not None,
        "people": census.people,
        "persons": int(totals.person_count) if totals else None,
        "autistic": census.positives,
        "unlabelled": census.labels.unlabelled_count,
        "threshold": threshold,
        "left_out": totals.build_exclusion_rows() if totals else [],
        "recognised": connection.diagnostics.interpretations,
        "cautions": tuple(dict.fromkeys(warnings)),
        "notes": [*connection.diagnostics.notes, *census_diagnostics.notes, *result.notes],
        "tables": result.tables,
    }


def _select_table_one_runner(session: QuerySession, connection: Connection) -> QueryRunner:
    """Query the pooled site if a person is at several sites, or if the clients are dealt.

    Many dealt clients take seconds to give the same sums.
    """
    study, site = session.plan.scope.study, connection.pooled_site
    is_incidental = study.federation.clients != "sites" and not study.is_descriptive
    if site and (is_incidental or has_split_groups(site.cohort, study)):
        return site.run_query
    return session


def _report_absent_features(session: QuerySession, context: FederationContext) -> Result:
    """Name the sites that lack a feature altogether: beside the result, or below a description."""
    study, site = session.plan.scope.study, context.pooled_site
    if not context.layout.table_width:
        return Result({})
    if not site and not context.census.totals:
        return Result({}, (PRIVATE_NOTE,))
    messages = describe_absent_features(session, context.census, site)
    if study.is_descriptive:
        return Result({}, tuple(messages))
    consequence = study.analysis_traits.absence_consequence
    warnings = [f"{message} {consequence}".strip() for message in messages]
    return Result({}, cautions=(*warnings, *(describe_unused_sites(site) if site else ())))


def _list_setting_warnings(study: Study, real_site_count: int) -> list[str]:
    """Return the warnings that follow from the settings alone."""
    data_settings, warnings = study.data, []
    if data_settings.pairing == "class":
        warnings.append(
            "Artificial data: random rows were added and paired with photos by class, so no row "
            "is a real person."
        )
    photo_labels = {"merged": data_settings.positive_folder, "photos": data_settings.positive}
    photo_label = photo_labels.get(data_settings.kind)
    if photo_label and not contains_autism_label(photo_label):
        warnings.append(
            f"The photo label {photo_label!r} is a stand-in: these results say nothing about "
            "autism."
        )
    if study.federation.feature_skew:
        warnings.append("Artificial data: each client's features were shifted at random.")
    if study.evaluation.shuffle_labels:
        warnings.append(
            "Labels were shuffled: these results show chance performance."
            if real_site_count == 1
            else "Labels were shuffled inside each site: within-site metrics show chance "
            "performance. The others still reflect each site's prevalence."
        )
    return [*warnings, data_settings.caution] if data_settings.caution else warnings
