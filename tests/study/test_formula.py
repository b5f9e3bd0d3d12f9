"""The syntax of analysis.formula, and its place among a study's settings."""

import re

import pytest

from fedasd import FedasdError
from fedasd.study import files
from fedasd.study.design_columns import list_fixed_columns

CATEGORIES = {"town": ["x", "y", "z"], "hand": ["l", "r"]}


def load_study(formula, base_study="behavioral", **data):
    settings = {"analysis.kind": "associate", "analysis.formula": formula}
    settings |= {f"data.{key}": value for key, value in data.items()}
    return files.load_sweep(base_study, settings).points[0]


def list_column_names(formula):
    study = load_study(formula, categories=CATEGORIES)
    return [column.name for column in list_fixed_columns(study.formula, study.data)]


# The expected names are those of R's model.matrix.
@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("a:b + c", "(Intercept) c a:b"),
        ("(a + b + c)^2 - a:c", "(Intercept) a b c a:b b:c"),
        ("a * b * c", "(Intercept) a b c a:b a:c b:c a:b:c"),
        ("b:a + a * b - 1", "a b b:a"),
        ("(a + b) / c", "(Intercept) a b a:b:c"),
        ("(a + b):(c + hand)", "(Intercept) a:c a:handr b:c b:handr"),
        ("town * a", "(Intercept) towny townz a towny:a townz:a"),
        ("town / a", "(Intercept) towny townz townx:a towny:a townz:a"),
        ("0 + a + town + hand", "a townx towny townz handr"),
        ("town + town:hand", "(Intercept) towny townz townx:handr towny:handr townz:handr"),
    ],
)
def test_terms_expand_as_in_r(formula, expected):
    names = [name.replace("=", "") for name in list_column_names(formula)]
    assert names == expected.replace("(Intercept)", "Intercept").split()


def test_functions_have_canonical_names():
    names = list_column_names("~ I( (a-10) ^2 ) + log(`b c`+1) + I(a-2.5) + site")
    assert names == ["I((a - 10)^2)", "log(b c + 1)", "I(a - 2.5)"]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("a + (a | Subject)", ["(1 + a | person)"]),
        ("a + (a || family)", ["(1 | family)", "(0 + a | family)"]),
        ("a + (1 | site/person)", ["(1 | site)", "(1 | person)"]),
    ],
)
def test_random_terms_expand_as_in_lme4(formula, expected):
    assert [
        term.name for term in load_study(formula, id="Subject").formula.random_terms
    ] == expected


@pytest.mark.parametrize(
    "term",
    [
        "exp(a + 1)",
        "__import__('os')",
        "I(a * b)",
        "I(a^0.5)",
        "a^2",
        "a b",
        "2",
        "poly(a, 2)",
        "ns(a)",
        "ns(a, df = 3)",
        "ns(a, knots = 5)",
        "bs(a, knots = c(5, 4), Boundary.knots = c(0, 9))",
        "log(a + 1e999)",
        "(1 | school)",
        "a * (1 | site)",
        "site:a",
        "a:b:c:d:e",
        "a * b * c * d * e * f",
        "(" * 11 + "a" + ")" * 11,
    ],
)
def test_error_names_the_unsupported_term(term):
    with pytest.raises(FedasdError, match=re.escape(f"analysis.formula: the term {term!r}")):
        load_study(f"x + {term} + z")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (" ", "it is empty"),
        ("y ~ a", "only the terms to the right"),
        ("site", "no fixed term"),
        ("a + `b\x1b`", "control character"),
        ("a" * 1001, "the limit is 1,000"),
        ("a + site + (1 | site)", "repeats another term's effect"),
    ],
)
def test_invalid_formula_is_rejected(formula, message):
    with pytest.raises(FedasdError, match=message):
        load_study(formula)


def test_coefficient_count_is_limited():
    study = load_study("town * a * b", categories={"town": list(map(str, range(20)))})
    with pytest.raises(FedasdError, match="limit of 60 coefficients"):
        list_fixed_columns(study.formula, study.data)


def test_formula_override_replaces_the_covariates_of_a_study_file():
    assert load_study("label * age", "abide-differences").data.covariates == ("age",)


def test_formula_with_other_covariates_is_rejected():
    with pytest.raises(FedasdError, match=r"Remove data\.covariates"):
        load_study("label * age", covariates=["sex"])


def test_formula_has_no_effect_in_prediction():
    overrides = {"analysis.formula": "age"}
    sweep = files.load_sweep("behavioral", overrides)
    with pytest.raises(FedasdError, match=r"analysis\.formula has no effect"):
        files.require_effective_settings("behavioral", overrides, sweep)
