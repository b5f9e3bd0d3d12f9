"""What a steward reads before approving, as data that the terminal and the console both render."""

import numpy as np

from fedasd.analyses.guarantee import describe_guarantee
from fedasd.cohort import Cohort, count_distinct, format_class_counts
from fedasd.data.diagnostics import format_list
from fedasd.deploy import keys
from fedasd.deploy.centre.approvals import APPROVED
from fedasd.deploy.centre.balance import format_cost
from fedasd.deploy.centre.ledger import Ledger
from fedasd.deploy.centre.overlapping_runs import describe_overlapping_runs
from fedasd.deploy.centre.store import CentreStore, PreparedStudy
from fedasd.statistics.absent_features import describe_empty_features
from fedasd.statistics.census import Census
from fedasd.statistics.table_one import ValueSums
from fedasd.statistics.table_one.noisy_queries import BoundedValueSums
from fedasd.study import Settings, Study
from fedasd.study.files import find_differing_keys, format_inline_toml, get_setting

MAX_LISTED_COLUMNS = 300
SHORT_DIGEST_LENGTH = 16
EXACT_SUMS_WARNING = (
    "This study is not private. A coordinator that crafts queries can recover rows."
)


class Review(Settings):
    """The content of an approval. It is stored as JSON, so a new field needs a default."""

    proposer: str  # this and `purpose` come from the coordinator, and are not verified
    purpose: str
    centres: tuple[str, ...]
    centres_fingerprint: str
    analysis: str
    data_path: str
    rows: str
    person_count: int
    columns: str
    interpretations: tuple[str, ...]
    settings: tuple[str, ...]  # those of the first sweep point that are not defaults
    later_points: tuple[tuple[str, ...], ...]  # the settings in which each differs from the first
    previous_approval: str  # its title and date, or empty if there is none
    changes: tuple[str, ...]  # since `previous_approval`
    plugin_digests: dict[str, str]
    guarantee: str
    disclosures: dict[str, str]  # by query name
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    cost: float | None  # None for an exact study
    budget_before: str
    reservations: tuple[str, ...]
    budget_after: str  # empty for an exact study, and if `cost` exceeds the remaining budget
    fingerprint: str  # `PreparedStudy.fingerprint`


def build_review(store: CentreStore, prepared: PreparedStudy) -> Review:
    """Collect the centres, data, settings, disclosures and cost that an approval would cover."""
    request, cost, balance = prepared.request, prepared.cost, store.ledger.get_balance()
    study, dataset = next(iter(prepared.points.values()))
    cohort, diagnostics = dataset.cohort, dataset.diagnostics
    first_point, *later_points = request.sweep.points
    defaults = first_point.reset_to_defaults().replace_settings(privacy={"masking": True})
    previous_approval, changes = _compare_with_last_approval(first_point, store.ledger)
    scoring_warnings = Census.from_cohort(study, cohort, diagnostics).detect_scoring_rule()
    overlap_warnings = describe_overlapping_runs(store, prepared)
    return Review(
        proposer=request.proposal.proposer,
        purpose=request.proposal.purpose,
        centres=tuple(request.members),
        centres_fingerprint=keys.format_fingerprint(request.members),
        analysis=_describe_analysis(study),
        data_path=request.dataset.path,
        rows=f"{format_class_counts(cohort)}, {diagnostics.exclusion_counts.sum()} excluded",
        person_count=count_distinct(cohort.groups),
        columns=_describe_columns(prepared, study, cohort),
        interpretations=tuple(diagnostics.interpretations),
        settings=_list_differences(first_point, defaults),
        later_points=tuple(_list_differences(point, first_point) for point in later_points),
        previous_approval=previous_approval,
        changes=changes,
        plugin_digests=dict(study.plugins.digests),
        guarantee=_describe_total_guarantee(request.sweep.points, cost),
        disclosures={
            name: query.describe_disclosure() for name, query in prepared.list_query_types().items()
        },
        warnings=tuple(
            dict.fromkeys([*overlap_warnings, *diagnostics.warnings, *scoring_warnings])
        ),
        notes=tuple(dict.fromkeys([*diagnostics.notes, *describe_empty_features(study, cohort)])),
        cost=cost,
        budget_before=str(balance),
        reservations=tuple(balance.describe_reservations()),
        budget_after=str(balance.add_cost(cost)) if cost and balance.can_pay(cost) else "",
        fingerprint=prepared.fingerprint,
    )


def _describe_total_guarantee(points: tuple[Study, ...], cost: float | None) -> str:
    if not cost:
        return EXACT_SUMS_WARNING
    if len(points) == 1:
        return describe_guarantee(points[0])
    return (
        f"The {len(points)} sweep points together have {format_cost(cost)}. For the first alone: "
        f"{describe_guarantee(points[0])}"
    )


def _describe_analysis(study: Study) -> str:
    kind, model_digest = study.analysis.kind, study.analysis.model
    if model_digest:
        return f"Test the saved model {model_digest[:SHORT_DIGEST_LENGTH]} on all rows"
    description = study.analysis_traits.description.format(study=study)
    return description or f"Run the plug-in analysis {kind!r}"


def _describe_columns(prepared: PreparedStudy, study: Study, cohort: Cohort) -> str:
    data, layout = study.data, cohort.layout
    imaging_descriptions = {
        "connectivity": f"{layout.imaging_layout.width:,} connections of each scan",
        "image": "each photo's pixels",
    }
    features = list(layout.feature_names[: layout.table_width])
    if imaging_description := imaging_descriptions.get(layout.imaging_layout.form):
        features.append(imaging_description)
    parts = [format_list(features, MAX_LISTED_COLUMNS)]
    if not np.isnan(cohort.outcome).all():
        parts.insert(0, f"the label {data.label!r}" if data.label else "the label")
    if data.covariates:
        parts.append(f"the covariates {format_list(data.covariates, MAX_LISTED_COLUMNS)}")
    demographics = [name for name in ("age", "sex", "motion") if name in cohort.covariates]
    if demographics and {ValueSums, BoundedValueSums} & {*prepared.list_query_types().values()}:
        parts.append(f"and {', '.join(demographics)} to describe the participants")
    return "; ".join(parts)


def _compare_with_last_approval(study: Study, ledger: Ledger) -> tuple[str, tuple[str, ...]]:
    """Return the title and date of the latest approval, and the settings that differ from it."""
    approvals = [decision for decision in ledger.list_decisions() if decision.action == APPROVED]
    if not approvals:
        return "", ()
    latest = approvals[-1]
    previous_study = Study.model_validate_json(latest.settings)
    changes = tuple(
        f"{key} from {_format_setting(previous_study, key)} to {_format_setting(study, key)}"
        for key in find_differing_keys(previous_study, study)
    )
    return f"{latest.title}, approved {latest.time[:10]}", changes


def _list_differences(study: Study, reference: Study) -> tuple[str, ...]:
    differing_keys = find_differing_keys(study, reference)
    return tuple(f"{key} = {_format_setting(study, key)}" for key in differing_keys)


def _format_setting(study: Study, key: str) -> str:
    value = get_setting(study, key)
    return "none" if value is None else format_inline_toml(value)
