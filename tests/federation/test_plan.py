"""The query plan: the parameters that it accepts, its wire names and its budget."""

from dataclasses import fields, is_dataclass, replace
from itertools import product
from operator import attrgetter

import numpy as np
import pandas as pd
import pytest

import fedasd
from fedasd.analyses.associate.private.design_queries import DesignWindows
from fedasd.analyses.prediction.private.preprocessing import Preprocessor
from fedasd.analyses.prediction.private.training_queries import FeatureMean
from fedasd.analyses.prediction.queries.moments import Moments
from fedasd.data import generated
from fedasd.deploy.centre.approvals import load_run_approval
from fedasd.deploy.centre.store import CentreStore
from fedasd.errors import RequestRejectedError
from fedasd.evaluation.site_confounding import UNCHECKED_LEAKAGE_NOTE
from fedasd.federation import wire
from fedasd.federation.mechanisms import GaussianMechanism
from fedasd.federation.plan import QueryPlan
from fedasd.federation.privacy.accounting import BUDGET_TOLERANCE, compute_budget
from fedasd.federation.statistic import Statistic
from fedasd.statistics.standardization import Window
from tests.consortium import Consortium
from tests.deploy.direct import RUN_ID, load_study, send_query
from tests.support import list_built_in_queries

# These are stored in ledgers, logs and checkpoints, and they seed simulated noise.
STATISTIC_WIRE_NAMES = {
    "AlphaInfluence",
    "ClassItemProducts",
    "ClippedGradient",
    "CountClasses",
    "DesignSums",
    "DesignWindows",
    "FeatureMean",
    "FeatureProducts",
    "FeatureSpread",
    "HeldOutScores",
    "ItemProducts",
    "LabelImbalance",
    "LinearMoments",
    "NoisySiteValues",
    "NoisyValues",
    "OutputSpread",
    "ResidualLevels",
    "ResidualNorms",
    "ResidualProducts",
    "ResidualSquares",
    "ScoreSpread",
    "SiteItemSums",
    "SiteScores",
    "TotalScoreCounts",
    "TermWindows",
    "TrainingScores",
    "ValueWindows",
}
SITE_LEVEL_WIRE_NAMES = {
    "CurveSupport",
    "SiteEstimateCounts",
    "SiteEstimateSums",
    "SiteEstimates",
    "AbsentFeatures",
    "AssociationSums",
    "AucSpread",
    "Census",
    "ClusterSums",
    "CompleteRows",
    "CovariateSides",
    "ControlAges",
    "CovariateSums",
    "Curvature",
    "DesignMagnitudes",
    "DesignProducts",
    "FeatureImportance",
    "FeatureSides",
    "FitLocal",
    "FoldClassCounts",
    "Gradient",
    "Hessian",
    "MetricCovariance",
    "MetricSums",
    "MixedModelGroups",
    "MixedModelProducts",
    "Moments",
    "NormDeviations",
    "NormMeans",
    "NormSpreads",
    "OddsGradient",
    "Personalise",
    "RankMoments",
    "Score",
    "ScoreByPrevalence",
    "ScoreSavedModel",
    "SiteChecks",
    "SiteConsistency",
    "SiteMeanProducts",
    "SiteMetrics",
    "SiteProfiles",
    "SiteSummaries",
    "StorePriorShifts",
    "TermCells",
    "TrainGan",
    "Update",
    "Validate",
    "ValueHistograms",
    "ValueSums",
}
WIRE_NAMES = STATISTIC_WIRE_NAMES | SITE_LEVEL_WIRE_NAMES

FEATURE_NAMES = generated.ITEM_NAMES[:4]
FEATURES = {"data.features": FEATURE_NAMES, "data.ranges": {"A*": [0, 1]}}
SITES = {"data.site": "centre"}
PRIVATE, ASSOCIATE = {"privacy.epsilon": 8}, {"analysis.kind": "associate"}
TRAINING = {"evaluation.folds": 2, "evaluation.baselines": []}
PRIVATE_TRAINING = PRIVATE | {"privacy.steps": 2, "evaluation.baselines": []}
CONTINUOUS = {
    "data.label": "score",
    "data.outcome": "continuous",
    "data.ranges": {"A*": [0, 1], "score": [0, 2]},
}
MULTICLASS = {"data.label": "band", "data.outcome": "multiclass", "data.classes": ["p", "q", "r"]}
# Studies of `generate_table`. Together with two validations, they run every built-in query.
STUDY_SETTINGS = {
    "exact": TRAINING | {"evaluation.baselines": ["local"]},
    "averaging": {
        "evaluation.folds": 2,
        "evaluation.baselines": ["personalised"],
        "training.method": "scaffold",
        "training.rounds": 2,
        "federation.fraction": 0.6,
        "data.adjust": "combat",
    },
    "augmented": TRAINING | {"augment.samples": 10, "augment.epochs": 1},
    "associate": ASSOCIATE | {"data.group": "family", "analysis.formula": "label * score + site"},
    "mixed": ASSOCIATE | {"analysis.formula": "label + (1 | site)"},
    "normative": {
        "analysis.kind": "normative",
        "analysis.formula": "ns(score) + site",
        "evaluation.folds": 2,
    },
    "masked": ASSOCIATE | {"privacy.masking": True},
    "private": PRIVATE_TRAINING,
    "private in one step": PRIVATE | {"evaluation.baselines": []},
    "private continuous": PRIVATE_TRAINING | CONTINUOUS,
    "private multiclass": PRIVATE_TRAINING | MULTICLASS,
    "private associate": PRIVATE | ASSOCIATE,
    "private formula": PRIVATE | ASSOCIATE | {"analysis.formula": "label + site"},
    "describe": {"analysis.kind": "describe", "data.features": [*FEATURE_NAMES, "optional"]},
    "psychometrics": {"analysis.kind": "psychometrics"},
    "private psychometrics": PRIVATE | {"analysis.kind": "psychometrics"},
    "private describe": PRIVATE | {"analysis.kind": "describe", "analysis.by_site": True},
}


def generate_table(row_count=300, site_count=5):
    """Return a questionnaire with three labels, whose prevalence differs between the sites."""
    rng, sites = np.random.default_rng(0), np.arange(row_count) % site_count
    labels = (rng.random(row_count) < 0.3 + 0.1 * sites) * 1
    items = rng.random((row_count, len(FEATURE_NAMES))) < 0.3 + 0.4 * labels[:, None]
    return pd.DataFrame(items * 1, columns=FEATURE_NAMES).assign(
        diagnosis=labels,
        score=labels + rng.random(row_count),
        band=rng.choice(["p", "q", "r"], row_count),
        centre=sites,
        optional=np.where(sites > 0, items[:, 0], np.nan),
        family=np.arange(row_count) % (row_count // 2),
    )


@pytest.fixture(scope="module")
def simulations(generated_data_directory, tmp_path_factory):
    """Return the runs by name, and each (plan, query) that their sessions checked."""
    directory, table = tmp_path_factory.mktemp("plans"), generate_table()
    (table_study := directory / "table.toml").write_text('data.kind = "questionnaire"')
    runs, checked_queries, check_parameters = {}, [], QueryPlan.check_parameters

    def record_query(plan, query):
        checked_queries.append((plan, query))
        check_parameters(plan, query)

    def simulate_study(name, study, data, settings, clients="sites"):
        options = {"clients": clients, "out": directory / name, "report": False, "workers": 1}
        runs[name] = fedasd.run(study, data, settings=settings, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(QueryPlan, "check_parameters", record_query)
        for name, settings in STUDY_SETTINGS.items():
            simulate_study(name, table_study, table, FEATURES | SITES | settings)
        for name, settings in (("validation", {}), ("private validation", PRIVATE)):
            simulate_study(name, runs["exact"].model().path, table, SITES | settings)
        simulate_study("smoothed", "abide", generated_data_directory / "fmri", PRIVATE_TRAINING)
    return runs, checked_queries


@pytest.fixture(scope="module")
def recorded_queries(simulations):
    """Return the last (plan, query) of each query type in each study."""
    return list({(id(pair[0]), pair[1].wire_name): pair for pair in simulations[1]}.values())


def iterate_leaf_fields(instance, prefix=""):
    """Yield the dotted path and the value of each field, descending into dataclasses."""
    for field in fields(instance):
        if is_dataclass(value := getattr(instance, field.name)):
            yield from iterate_leaf_fields(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value


def replace_field(instance, path, value):
    """Return a copy of `instance` with `value` at the dotted `path`."""
    name, _, nested_path = path.partition(".")
    if nested_path:
        value = replace_field(getattr(instance, name), nested_path, value)
    return replace(instance, **{name: value})


def is_accepted(plan, query):
    try:
        plan.check_parameters(query)
    except RequestRejectedError:
        return False
    return True


def change_shape(path, value):
    if isinstance(value, np.ndarray):
        for axis in range(value.ndim):
            yield np.resize(value, np.add(value.shape, 100 * (np.arange(value.ndim) == axis)))
    elif isinstance(value, tuple) and value:
        yield from ((), value + value[:1])
    elif value is None:
        yield np.zeros(1000)


def change_rank(path, value):
    if isinstance(value, np.ndarray):
        yield from (value[None], value[..., None])
        if value.size:
            yield np.asarray(value[0])
    else:
        yield np.array([value])


def change_dtype(path, value):
    if isinstance(value, np.ndarray):
        yield from (np.zeros(value.shape, dtype) for dtype in (np.complex128, np.uint8, ">f8"))


def change_type(path, value):
    """Yield an equal value of another type where there is one, and a mapping."""
    conversions = {np.ndarray: tuple, tuple: list, bool: int, int: float, float: int, str: list}
    yield from (convert(value) for cls, convert in conversions.items() if type(value) is cls)
    yield {"value": value}


def replace_with_none(path, value):
    optional_paths = {"origin", "participants", "preprocessor.smoother"}
    if value is not None and path not in optional_paths:
        yield None


def change_to_undefined_value(path, value):
    """Yield a value of the right type and shape that the study does not define."""
    if path in {"folds", "batch.fold", "batch.inner", "batch.penalty"} or type(value) is int:
        yield from (value + 1000, value - 1000)
    elif isinstance(value, float):
        yield from (np.nan, np.inf)
    elif isinstance(value, str):
        yield "undefined"
    elif isinstance(value, tuple):
        yield (*value, "undefined")


def test_wire_names_are_unchanged():
    query_types = {**list_built_in_queries(), **list_built_in_queries(epsilon=1)}
    planned_names = {query_type.wire_name for query_type, _ in query_types}
    assert planned_names | {"ScoreSavedModel"} == WIRE_NAMES  # only a validation plans that one


def test_simulations_run_every_built_in_query(recorded_queries):
    assert {query.wire_name for _, query in recorded_queries} == WIRE_NAMES


def test_every_leaf_field_has_a_declared_constraint(recorded_queries):
    undeclared_fields = set()
    for plan, query in recorded_queries:
        specs = {**plan.get_entry(query).parameter_specs}
        specs.update(query.declare_parameters(plan.scope))
        paths = dict(iterate_leaf_fields(query)).keys() - specs.keys()
        if isinstance(query, Statistic):
            paths.remove("step")  # the plan constrains it
        undeclared_fields |= {(query.wire_name, path) for path in paths}
    assert undeclared_fields == set()


def test_valid_query_is_accepted_after_serialisation(recorded_queries):
    for plan, query in recorded_queries:
        content = wire.pack_query(query, wire.QueryHeader(query.wire_name, "", "", 3))
        plan.check_parameters(wire.unpack_query(content, plan.query_types))


@pytest.mark.parametrize(
    "corrupt_value",
    [
        change_shape,
        change_rank,
        change_dtype,
        change_type,
        replace_with_none,
        change_to_undefined_value,
    ],
)
def test_query_with_one_corrupt_field_is_rejected(corrupt_value, recorded_queries):
    results = [
        (query.wire_name, path, is_accepted(plan, replace_field(query, path, corrupt)))
        for plan, query in recorded_queries
        for path, value in iterate_leaf_fields(query)
        for corrupt in corrupt_value(path, value)
    ]
    assert len(results) > len(WIRE_NAMES)
    assert {(name, path) for name, path, was_accepted in results if was_accepted} == set()


def test_nested_parameter_that_is_not_a_dataclass_is_rejected(recorded_queries):
    for plan, query in recorded_queries:
        names = [field.name for field in fields(query) if is_dataclass(getattr(query, field.name))]
        for name, value in product(names, (None, np.zeros(4))):
            assert not is_accepted(plan, replace(query, **{name: value})), query.wire_name


def test_batch_with_a_repeated_model_is_rejected(recorded_queries):
    plan, query = next(pair for pair in recorded_queries if pair[1].wire_name == "Gradient")
    with pytest.raises(RequestRejectedError, match="must not repeat"):
        plan.check_parameters(replace(query, batch=query.batch.select_models(np.zeros(2, int))))


def test_repeated_fold_is_rejected(recorded_queries):
    plan, query = next(pair for pair in recorded_queries if pair[1].wire_name == "Moments")
    with pytest.raises(RequestRejectedError, match="must not repeat"):
        plan.check_parameters(replace(query, folds=np.zeros(2, int)))


@pytest.mark.parametrize("wire_name", ["ScoreSavedModel", "ScoreSpread", "HeldOutScores"])
def test_validation_rejects_a_model_other_than_the_approved_one(wire_name, recorded_queries):
    plan, query = next(
        (plan, query)
        for plan, query in recorded_queries
        if plan.scope.study.is_validation and query.wire_name == wire_name
    )
    path = "model.weights" if wire_name == "ScoreSavedModel" else "model.batch.weights"
    with pytest.raises(RequestRejectedError, match=r"the model that analysis\.model names"):
        plan.check_parameters(replace_field(query, path, attrgetter(path)(query) + 1))


@pytest.fixture(scope="module")
def private_plans(recorded_queries):
    plans = {id(plan): plan for plan, _ in recorded_queries}.values()
    return [plan for plan in plans if plan.scope.study.is_private]


def test_private_plan_costs_each_population_at_most_the_budget(private_plans, recorded_queries):
    for plan in private_plans:
        mechanism, total_costs = GaussianMechanism(plan), np.zeros(2)
        queries = [query for query_plan, query in recorded_queries if query_plan is plan]
        assert {query.wire_name for query in queries} == plan.entries.keys()
        for query in queries:
            cost, call_count = mechanism.compute_cost(query), plan.get_max_call_count(query)
            total_costs += call_count * np.array([cost.training, cost.test])
        assert 0.999 < total_costs.max() / compute_budget(plan.scope.study) <= BUDGET_TOLERANCE


def test_private_plans_omit_every_site_level_query(private_plans):
    assert {name for plan in private_plans for name in plan.entries} == STATISTIC_WIRE_NAMES


@pytest.mark.parametrize(
    ("run_name", "expects_note"),
    [("private", True), ("private validation", True), ("exact", False)],
)
@pytest.mark.parametrize("note", [UNCHECKED_LEAKAGE_NOTE, "no tables by site or subgroup"])
def test_private_run_reports_what_its_plan_omits(note, run_name, expects_note, simulations):
    notes = simulations[0][run_name].record["points"][0]["notes"]
    assert (note in " ".join(notes)) == expects_note


def build_mean_query(shape):
    return FeatureMean(Preprocessor(np.zeros(shape), np.ones(4)))


def build_windows_query(shape):
    return DesignWindows(Window(np.zeros(shape), np.ones(4)))


def build_moments_query(shape):
    return Moments("federated", np.zeros(1, int), np.zeros(shape))


@pytest.mark.parametrize(
    ("settings", "build_centre_query"),
    [
        (PRIVATE, build_mean_query),
        (PRIVATE | ASSOCIATE | {"data.features": FEATURE_NAMES[:3]}, build_windows_query),
        ({}, build_moments_query),
    ],
    ids=["FeatureMean", "DesignWindows", "Moments"],
)
def test_centre_rejects_a_wrong_shape_before_charging_or_consuming_the_approval(
    settings, build_centre_query, tmp_path
):
    """These shapes broadcast against a centre's rows, which would mix persons before clipping."""
    generate_table(200).to_csv(data_path := tmp_path / "table.csv", index=False)
    (study_path := tmp_path / "table.toml").write_text('data.kind = "questionnaire"')
    settings = FEATURES | settings
    consortium = Consortium(tmp_path, "abc")
    consortium.accept_study(study_path, {"a": data_path}, settings)
    study, ledger = load_study(settings, study_path), CentreStore(tmp_path / "a").ledger

    def get_run_state():
        approval = load_run_approval(tmp_path / "a/runs" / RUN_ID)
        return {
            "is_charged": ledger.has_charges(RUN_ID, study.digest),
            "is_approval_consumed": bool(approval),
        }

    for shape in [(1, 200, 1, 4), (1, 160, 1, 4), (200, 4), (1, 1, 4)]:
        with pytest.raises(RequestRejectedError, match=r"must have shape \(4,\)"):
            send_query(consortium, build_centre_query(shape), study)
    assert get_run_state() == {"is_charged": False, "is_approval_consumed": False}
    send_query(consortium, build_centre_query(4), study)
    assert get_run_state() == {"is_charged": True, "is_approval_consumed": True}
