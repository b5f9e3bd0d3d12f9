"""The cost of Gaussian releases, in Dong, Roth and Su's Gaussian differential privacy.

A release's cost is the square of its sensitivity divided by its noise's standard deviation. Costs
add exactly, even when later queries depend on earlier replies, and a total has an exact (ε, δ).
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from math import erfc, exp, sqrt

from fedasd.study import Study

RESOLUTION = 1e-10
BUDGET_TOLERANCE = 1 + 1e-9  # rounding may make a sum of costs exceed its budget by this factor
MAX_EXPONENT = 700.0  # e to this power is still a float


def compute_budget(study: Study) -> float:
    """Return the total cost that a private study's ε and δ allow."""
    assert study.privacy.epsilon
    return convert_epsilon_to_cost(study.privacy.epsilon, study.privacy.delta)


@cache
def convert_epsilon_to_cost(epsilon: float, delta: float) -> float:
    """Return the largest total cost that is (`epsilon`, `delta`)-differentially private."""
    violating_mu = _find_threshold(lambda mu: _compute_delta(mu, epsilon) > delta)
    return (violating_mu - RESOLUTION) ** 2


def convert_cost_to_epsilon(cost: float, delta: float) -> float:
    """Return the smallest ε for which a total `cost` is (ε, `delta`)-differentially private."""
    return _find_threshold(lambda epsilon: _compute_delta(sqrt(max(cost, 0)), epsilon) <= delta)


def compute_max_attack_auc(cost: float) -> float:
    """Return the highest AUC that any membership inference can reach at a total `cost`."""
    return _compute_normal_cdf(sqrt(cost / 2))


def _compute_delta(mu: float, epsilon: float) -> float:
    """Return Balle and Wang's δ, for a sensitivity of `mu` standard deviations."""
    if mu == 0:
        return 0.0
    upper_tail = _compute_normal_cdf(mu / 2 - epsilon / mu)
    return upper_tail - exp(epsilon) * _compute_normal_cdf(-mu / 2 - epsilon / mu)


def _compute_normal_cdf(z: float) -> float:
    return erfc(-z / sqrt(2)) / 2


def _find_threshold(predicate: Callable[[float], bool]) -> float:
    """Return the smallest multiple of `RESOLUTION` at which a monotone `predicate` is true."""
    multiples = range(int(MAX_EXPONENT / RESOLUTION))
    return RESOLUTION * bisect_left(multiples, True, key=lambda n: predicate(n * RESOLUTION))
