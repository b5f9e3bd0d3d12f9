"""The conversion between cost and (ε, δ), and the two populations that each have a budget."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy import stats
from scipy.integrate import quad

from fedasd import Allowance, PrivateQuery
from fedasd.analyses.prediction.private.training_queries import VectorSum
from fedasd.data.folds import assign_folds
from fedasd.errors import RequestRejectedError
from fedasd.federation.plan import QueryPlan, derive_plan_entries
from fedasd.federation.privacy import accounting
from fedasd.statistics.census import CohortCounts
from fedasd.statistics.label_sums import LabelSums
from tests.federation.private_sites import (
    SITE_NAMES,
    TABLE_LAYOUT,
    build_private_study,
    generate_rows,
)
from tests.support import build_plan, build_session, build_table_cohort

EPSILONS, DELTAS = [0.05, 1, 8, 50], [1e-3, 1e-5, 1e-10]


@dataclass(frozen=True)
class HalfBudgetCount(PrivateQuery[VectorSum]):
    @classmethod
    def allowance(cls, study):
        return Allowance(0.5)

    def parts(self, site, rows):
        return VectorSum(np.ones((len(rows), 1)))


@pytest.mark.parametrize("delta", DELTAS)
@pytest.mark.parametrize("epsilon", EPSILONS)
def test_delta_is_the_hockey_stick_divergence_of_two_normals(epsilon, delta):
    mu = np.sqrt(accounting.convert_epsilon_to_cost(epsilon, delta))

    def compute_excess_density(x):
        return stats.norm.pdf(x, mu) - np.exp(epsilon) * stats.norm.pdf(x)

    start = epsilon / mu + mu / 2
    divergence, _ = quad(compute_excess_density, start, start + 12, epsabs=0)
    assert divergence == pytest.approx(delta, rel=1e-5)


@pytest.mark.parametrize("delta", DELTAS)
@pytest.mark.parametrize("epsilon", EPSILONS)
def test_cost_converts_back_to_its_epsilon(epsilon, delta):
    cost = accounting.convert_epsilon_to_cost(epsilon, delta)
    assert epsilon - 1e-6 < accounting.convert_cost_to_epsilon(cost, delta) < epsilon + 1e-9


@pytest.mark.parametrize("model_kind", ["logistic", "mlp"])
def test_training_and_test_persons_each_spend_the_whole_budget(model_kind):
    entries = build_plan(build_private_study(model_kind), TABLE_LAYOUT, SITE_NAMES).entries.values()
    fractions = [entry.population.split_cost(entry.budget_weight) for entry in entries]
    np.testing.assert_allclose(np.sum(fractions, axis=0), 1)


def test_plan_over_the_budget_is_rejected():
    plan = build_plan(build_private_study(), TABLE_LAYOUT, SITE_NAMES)
    extra_entries = derive_plan_entries({"HalfBudgetCount": HalfBudgetCount}, plan.scope)
    with pytest.raises(RequestRejectedError, match="add up to 150%"):
        QueryPlan.from_entries(plan.scope, [*plan.entries.values(), *extra_entries])


def test_private_session_rejects_an_unbounded_query():
    cohort = build_table_cohort(np.zeros((3, 1)), np.zeros(3))
    session = build_session(build_private_study(), cohort, np.arange(3))
    with pytest.raises(RequestRejectedError, match="Census has no bound"):
        session(CohortCounts())


@pytest.mark.parametrize("step", [-1, 1, 0.5, 0.0, True, False, None])
def test_step_outside_the_plan_is_rejected(step):
    plan = build_plan(build_private_study(), TABLE_LAYOUT, SITE_NAMES)
    with pytest.raises(RequestRejectedError, match="`step` must be"):
        plan.check_parameters(LabelSums(step=step))


@pytest.fixture(scope="module")
def two_row_cohort():
    """Return 2,500 persons with two consecutive rows each."""
    rows = generate_rows(np.random.default_rng(0), 5000, 1)
    return build_table_cohort(*rows, groups=np.arange(5000) // 2)


def draw_test_mask(cohort, secret=b""):
    return assign_folds(cohort, build_private_study(), ["all"], secret)[1].outer == 0


def test_test_population_is_independent_of_the_labels(two_row_cohort):
    relabelled_cohort = replace(two_row_cohort, outcome=np.zeros(len(two_row_cohort)))
    np.testing.assert_array_equal(draw_test_mask(relabelled_cohort), draw_test_mask(two_row_cohort))


def test_test_population_is_a_quarter_of_the_persons_with_all_their_rows(two_row_cohort):
    is_tested = draw_test_mask(two_row_cohort)
    np.testing.assert_array_equal(is_tested[::2], is_tested[1::2])
    assert 0.22 < is_tested.mean() < 0.28


def test_centre_draws_each_side_from_that_persons_rows_alone(two_row_cohort):
    is_tested = draw_test_mask(two_row_cohort, b"secret")
    assert 0.22 < is_tested.mean() < 0.28
    rows = np.arange(len(two_row_cohort))[:1:-1]
    reversed_mask = draw_test_mask(two_row_cohort.select_rows(rows), b"secret")
    np.testing.assert_array_equal(reversed_mask, is_tested[rows])


def test_persons_with_equal_rows_get_separate_draws():
    cohort = build_table_cohort(np.zeros((1000, 1)), np.zeros(1000))
    assert 0.2 < draw_test_mask(cohort, b"secret").mean() < 0.3


def test_test_population_depends_on_the_centres_secret(two_row_cohort):
    assert (draw_test_mask(two_row_cohort, b"secret") != draw_test_mask(two_row_cohort)).any()
