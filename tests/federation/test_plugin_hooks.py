"""The documented hooks of a plug-in's queries and analysis, in exact and private studies."""

import numpy as np
import pandas as pd
import pytest

import fedasd
from fedasd import FedasdError
from fedasd.federation.privacy.accounting import convert_epsilon_to_cost

ROW_COUNT, CLIENT_COUNT, REPLY_SIZE, EPSILON = 60, 3, 4000, 2
PRIVATE = {"privacy.epsilon": EPSILON}
in_both_studies = pytest.mark.parametrize("settings", [{}, PRIVATE], ids=["exact", "private"])

# The first value of the reply counts the rows. The others are 0, so they hold only noise.
QUERY_SOURCE = f'''
from dataclasses import dataclass

import numpy as np

from fedasd import Allowance, PrivateQuery, Result
from fedasd.federation.parameters import OneOf
from fedasd.federation.plan import PlanEntry
from fedasd.federation.statistic import Population


@dataclass(frozen=True)
class Counts:
    values: np.ndarray


@dataclass(frozen=True)
class CountRows(PrivateQuery[Counts]):
    """The number of rows."""

    index: int = 0

    def parts(self, site, rows):
        return Counts(np.eye(1, {REPLY_SIZE}, self.index).repeat(len(rows), axis=0))
'''
ALLOWANCE_HOOK = """
    @classmethod
    def allowance(cls, study):
        return Allowance(0.5, steps=2)
"""
PLAN_HOOK = """
def plan_queries(scope):
    return [PlanEntry(CountRows, max_call_count=2, budget_weight=7)]
"""
MOST_TIMES_HOOK = """
    def most_times(self, study, layout, folds):
        return 2
"""
ANALYSIS_SOURCE = """
def analyse(ask, study, context):
    releases = [ask.release_statistic(query) for query in ({queries},)]
    rows = [
        dict(count=r.total.values[0], observed_sd=r.total.values[1:].std(), noise_sd=r.noise_sd)
        for r in releases
    ]
    return Result(dict(releases=rows), details=dict(detail={detail}))
"""


def compute_expected_noise_sd(budget_fraction):
    """Return the total noise of a unit-norm release, when one of the three clients colludes."""
    cost = budget_fraction * convert_epsilon_to_cost(EPSILON, 1e-5)
    return np.sqrt(CLIENT_COUNT / (CLIENT_COUNT - 1) / cost)


@pytest.fixture
def run_plugin(tmp_path):
    """Return a function that runs a plug-in, whose source is `QUERY_SOURCE` and then `hooks`."""
    (study_path := tmp_path / "study.toml").write_text('analysis.kind = "row_counts"')
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(0, 2, ROW_COUNT) for name in ("A1", "A2", "diagnosis")}

    def run_with_hooks(hooks, settings, queries="CountRows()", detail=None, clients=CLIENT_COUNT):
        analysis_source = ANALYSIS_SOURCE.format(queries=queries, detail=detail)
        (path := tmp_path / "row_counts.py").write_text(QUERY_SOURCE + hooks + analysis_source)
        options = {"plugins": path, "out": tmp_path / "run", "report": False, "workers": 1}
        settings = settings | {"data.features": ["A1", "A2"], "data.ranges": {"A*": [0, 1]}}
        return fedasd.run(
            study_path, pd.DataFrame(columns), clients=clients, settings=settings, **options
        )

    return run_with_hooks


def format_steps(step_count):
    """Return the source of one query for each step."""
    return ", ".join(f"CountRows(step={step})" for step in range(step_count))


@pytest.mark.parametrize("hooks", [ALLOWANCE_HOOK, PLAN_HOOK], ids=["allowance", "plan_queries"])
def test_exact_release_is_the_plain_sum_without_noise(hooks, run_plugin):
    releases = run_plugin(hooks, {}, format_steps(2)).table("releases")
    assert (
        releases[["count", "observed_sd", "noise_sd"]].to_numpy().tolist()
        == [[ROW_COUNT, 0, 0]] * 2
    )


@pytest.mark.parametrize(
    ("hooks", "budget_fraction"),
    [(ALLOWANCE_HOOK, 0.5), (PLAN_HOOK, 0.96)],
    ids=["allowance", "plan_queries"],
)
def test_private_release_has_the_noise_of_its_budget(hooks, budget_fraction, run_plugin):
    releases = run_plugin(hooks, PRIVATE, format_steps(2)).table("releases")
    expected_sd = compute_expected_noise_sd(budget_fraction / 2)
    np.testing.assert_allclose(releases.noise_sd, [expected_sd] * 2, rtol=1e-6)
    np.testing.assert_allclose(releases.observed_sd, expected_sd, rtol=0.05)
    np.testing.assert_allclose(releases["count"], ROW_COUNT, atol=4 * expected_sd)


@in_both_studies
def test_total_noise_is_the_noise_of_a_release(settings, run_plugin):
    detail = "CountRows().total_noise(study, len(context.sites))"
    run = run_plugin(ALLOWANCE_HOOK, settings, detail=detail)
    assert run.record["points"][0]["detail"] == pytest.approx(run.table("releases").noise_sd[0])


@in_both_studies
@pytest.mark.parametrize("hooks", [ALLOWANCE_HOOK, PLAN_HOOK], ids=["allowance", "plan_queries"])
def test_call_beyond_the_planned_steps_is_rejected(hooks, settings, run_plugin):
    with pytest.raises(FedasdError, match="more than 2 times"):
        run_plugin(hooks, settings, format_steps(3))


def test_call_beyond_most_times_is_rejected(run_plugin):
    with pytest.raises(FedasdError, match="more than 2 times"):
        run_plugin(MOST_TIMES_HOOK, {}, format_steps(3))


def test_most_times_raises_the_default_limit(run_plugin):
    hooks = MOST_TIMES_HOOK.replace("return 2", "return 101")
    assert len(run_plugin(hooks, {}, "*[CountRows()] * 101").table("releases")) == 101


def test_repeated_private_step_is_rejected(run_plugin):
    with pytest.raises(FedasdError, match="twice at one step"):
        run_plugin(ALLOWANCE_HOOK, PRIVATE, "CountRows(), CountRows(index=1)")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("0.97", "add up to 101%"), ("-0.5", "`share` above 0"), ("0.5, steps=0", "`steps` of 1")],
)
def test_invalid_allowance_is_rejected(arguments, message, run_plugin):
    with pytest.raises(FedasdError, match=message):
        run_plugin(ALLOWANCE_HOOK.replace("0.5, steps=2", arguments), PRIVATE)


@in_both_studies
def test_query_outside_plan_queries_is_rejected(settings, run_plugin):
    with pytest.raises(FedasdError, match="CountRows is not in this study's query plan"):
        run_plugin(ALLOWANCE_HOOK + "\ndef plan_queries(scope):\n    return []\n", settings)


def test_exact_plan_rejects_a_partial_population(run_plugin):
    hooks = PLAN_HOOK.replace("budget_weight=7", "population=Population.TEST")
    with pytest.raises(FedasdError, match="only a private study has a training and a test"):
        run_plugin(hooks, {})


def test_query_with_a_built_in_wire_name_is_rejected(run_plugin):
    with pytest.raises(FedasdError, match="Two queries are named Census"):
        run_plugin("\nclass Census(CountRows):\n    pass\n", {})


REFUSAL_HOOK = """
    def refusal(self, study, sites):
        return f"index {self.index} is undefined at {len(sites)} sites" if self.index else None
"""
PARAMETER_HOOK = """
    def declare_parameters(self, scope):
        yield "index", OneOf([0])
"""


@in_both_studies
@pytest.mark.parametrize(
    ("hook", "message"),
    [(REFUSAL_HOOK, "index 1 is undefined at 3 sites"), (PARAMETER_HOOK, "`index` must be")],
    ids=["refusal", "declare_parameters"],
)
def test_hook_rejects_an_invalid_parameter(hook, message, settings, run_plugin):
    with pytest.raises(FedasdError, match=message):
        run_plugin(ALLOWANCE_HOOK + hook, settings, "CountRows(index=1)")


@in_both_studies
def test_hooks_accept_a_valid_parameter(settings, run_plugin):
    run = run_plugin(ALLOWANCE_HOOK + REFUSAL_HOOK + PARAMETER_HOOK, settings)
    assert len(run.table("releases")) == 1


def test_plugin_analysis_runs_one_point_by_default(run_plugin):
    assert len(run_plugin("", {}, clients=None).record["points"]) == 1


def test_plugin_analysis_rejects_a_training_setting(run_plugin):
    with pytest.raises(FedasdError, match=r"training\.rounds has no effect .* SETTINGS"):
        run_plugin("", {"training.rounds": 7})


@in_both_studies
@pytest.mark.parametrize("listed_name", ["training.rounds", "training"])
def test_plugin_analysis_accepts_a_setting_that_it_lists(listed_name, settings, run_plugin):
    hooks = f"{ALLOWANCE_HOOK}\nSETTINGS = ({listed_name!r},)\n"
    run = run_plugin(hooks, settings | {"training.rounds": 7}, detail="study.training.rounds")
    assert run.record["points"][0]["detail"] == 7
