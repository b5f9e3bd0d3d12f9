"""A private `associate` with analysis.formula, against the exact one."""

import numpy as np
import pandas as pd
import pytest

from fedasd import FedasdError

PERSON_COUNT = 2000


def generate_rows():
    """Return a score with an interaction and a curve, and a label that the site confounds."""
    rng = np.random.default_rng(0)
    sites, ages = np.arange(PERSON_COUNT) % 3, rng.uniform(6, 30, PERSON_COUNT)
    labels = (rng.random(PERSON_COUNT) < 0.3 + 0.15 * sites) * 1
    scores = 8 + 0.3 * sites + 0.04 * labels * ages + 0.004 * ages**2
    frame = pd.DataFrame({"site": sites, "age": ages, "label": labels})
    return frame.assign(town=rng.choice([*"abc"], PERSON_COUNT), y=rng.normal(scores))


@pytest.fixture
def run_formula(run_study):
    """Return a function that runs `associate` and returns coefficients.csv by term."""

    def compute_coefficients(formula, epsilon, rows=None, **settings):
        run = run_study(
            "behavioral",
            generate_rows() if rows is None else rows,
            analysis__kind="associate",
            analysis__formula=formula,
            data__features=["y"],
            data__ranges={"y": [0, 25], "age": [0, 60]},
            evaluation__baselines=None,
            privacy__epsilon=epsilon,
            **settings,
        )
        return run.table("coefficients").set_index("term")

    return compute_coefficients


@pytest.mark.parametrize(
    ("formula", "dropped_columns", "settings"),
    [
        ("label * age + I(age^2) + site", [], {}),
        ("log(age) + town", ["label"], {"data__categories": {"town": [*"abc"]}}),
        ("ns(age, knots = c(14, 22), Boundary.knots = c(6, 30)) + site", ["label"], {}),
    ],
)
def test_large_epsilon_agrees_with_the_exact_study(run_formula, formula, dropped_columns, settings):
    rows = generate_rows().drop(columns=dropped_columns)
    exact, private = (run_formula(formula, epsilon, rows, **settings) for epsilon in (None, 100))
    assert private.index.equals(exact.index)
    assert ((private.estimate - exact.estimate).abs() < exact.se).all()
    assert (private.se / exact.se).between(0.85, 1.4).all()


def test_intervals_include_the_noise(run_formula):
    exact, private = (run_formula("label * age + site", epsilon) for epsilon in (None, 2))
    assert (private.se > 1.2 * exact.se).all()
    assert ((private.estimate - exact.estimate).abs() < 3 * private.se).all()


def test_default_model_estimates_only_the_label(run_formula):
    table = run_formula(None, 4, data__covariates=["age"])
    assert table.estimate.notna().to_dict() == {"age": False, "label": True}


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("age + (1 | site)", r"cannot fit the random term \(1 \| site\), because"),
        ("0 + age", "requires a term and either an intercept or `site`"),
        ("age + town", "may not learn the possible values of 'town'"),
    ],
)
def test_unsupported_formula_is_rejected(run_formula, formula, message):
    with pytest.raises(FedasdError, match=message):
        run_formula(formula, 2)
