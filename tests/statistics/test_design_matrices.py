"""The values of a formula's design columns."""

import numpy as np

from fedasd.cohort import TERM_PREFIX, Cohort
from fedasd.statistics.design_matrices import build_design_matrix
from fedasd.study import Data
from fedasd.study.design_columns import list_fixed_columns
from fedasd.study.formula_parser import parse_formula


def build_matrix(formula, ages):
    cohort = Cohort.from_outcome(np.zeros(len(ages)), covariates={TERM_PREFIX + "age": ages})
    return build_design_matrix(list_fixed_columns(parse_formula(formula), Data()), cohort, Data())


def test_natural_spline_equals_that_of_r_inside_and_outside_its_boundary():
    formula = "0 + ns(age, knots = c(12, 18), Boundary.knots = c(6, 40))"
    expected = [
        [0.2266716622, -0.5151628687, 0.2884912065],
        [-0.1782064658, 0.4644324015, -0.2600821448],
        [0.4593948627, 0.3860982094, -0.0066370752],
        [-0.4739915074, 0.3954352442, 1.0785562633],
    ]
    actual = build_matrix(formula, np.array([2.0, 10, 25, 45]))
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_missing_or_undefined_value_gives_nan():
    matrix = build_matrix("0 + log(age) + bs(age, Boundary.knots = c(0, 9))", np.array([np.nan, 0]))
    assert np.isnan(matrix).tolist() == [[True] * 4, [True, False, False, False]]
