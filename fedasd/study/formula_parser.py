"""A recursive descent parser for analysis.formula. No part of the text is evaluated.

sum         = ["+" | "-"] product {("+" | "-") product}
product     = interaction {("*" | "/") interaction}
interaction = power {":" power}
power       = atom ["^" integer]
atom        = "0" | "1" | column | function "(" ... ")" | "(" sum [("|" | "||") groups] ")"
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from math import isfinite
from typing import NoReturn

from fedasd.study.formula import (
    LABEL,
    SITE,
    SITE_TERM,
    Formula,
    FormulaVariable,
    GroupName,
    Logarithm,
    Power,
    RandomTerm,
    Spline,
    Term,
    format_term,
)

MAX_FORMULA_LENGTH = 1000
MAX_TERM_COUNT = 50
MAX_INTERACTION_ORDER = 4
MAX_NESTING_DEPTH = 10
MAX_KNOT_COUNT = 20
MAX_EXPONENT = 5
MAX_SPLINE_DEGREE = 3
MAX_CONSTANT = 1e9

NUMBER_PATTERN = re.compile(r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?![\w.])")
NAME_PATTERN = re.compile(r"`[^`]+`|[^\W\d][\w.]*")
TOKEN_PATTERN = re.compile(rf"{NUMBER_PATTERN.pattern}|{NAME_PATTERN.pattern}|\|\||\S")
SYNTAX_HINT = (
    "A term is a column, I(x^2), I(x - 10), log(x), ns(...), bs(...), an interaction of those, or "
    "(x | group). Put a name with spaces or punctuation in backticks"
)
SPLINE_HINT = (
    "A spline's knots must be declared, and cannot be learned from the data: write "
    "ns(age, knots = c(12, 18), Boundary.knots = c(6, 40))"
)
FUNCTION_HINTS = {
    "I": f"I() takes x^k, x - c or (x - c)^k, for a number c and a whole k up to {MAX_EXPONENT}",
    "log": "log() takes x or x + c, for a number c",
    "ns": SPLINE_HINT,
    "bs": SPLINE_HINT,
}
UNSUPPORTED_FUNCTION_HINTS = {
    **dict.fromkeys(("factor", "as.factor", "C"), "List the column's levels in data.categories"),
    "poly": "Its basis is learned from the data. Write x + I(x^2)",
    "scale": "Its centre is learned from the data. Write I(x - c), for a number c",
    "s": SPLINE_HINT,
}
GROUP_HINT = "The group is site, person or family, or the column that has that role"

VariableSet = frozenset[FormulaVariable]
GroupAliases = tuple[tuple[str, GroupName], ...]  # (column, the role that the study gives it)


@dataclass(frozen=True)
class _Expansion:
    """The terms of a part of a formula, in order of appearance."""

    terms: tuple[VariableSet, ...] = ()
    has_intercept: bool | None = None  # None if neither 0 nor 1 is written
    random_terms: tuple[RandomTerm, ...] = ()


@lru_cache(maxsize=256)
def parse_formula(
    text: str, group_aliases: GroupAliases = (), allows_pooled_knots: bool = False
) -> Formula:
    """Parse `text`, or raise a `ValueError` that names the term at fault.

    With `allows_pooled_knots`, `ns(x)` is valid, and the analysis must then supply its knots.
    """
    if len(text) > MAX_FORMULA_LENGTH:
        raise ValueError(f"it has {len(text):,} characters; the limit is {MAX_FORMULA_LENGTH:,}")
    if not "".join(text.split()).isprintable():
        raise ValueError("it contains a control character. Remove it")
    formula = _Parser(text, group_aliases, allows_pooled_knots).parse_formula()
    _require_supported_terms(formula)
    return formula


def _require_supported_terms(formula: Formula) -> None:
    for term in formula.all_terms:
        if any(variable.column == SITE for variable in term):
            raise ValueError(
                f"the term {format_term(term)!r} is not supported, since it would release each "
                "site's own estimate. Write site alone, (1 | site) or (x | site)"
            )
        if len(term) > MAX_INTERACTION_ORDER:
            raise ValueError(
                f"the term {format_term(term)!r} has {len(term)} variables; the limit is "
                f"{MAX_INTERACTION_ORDER}"
            )
    variable_names = [variable.name for variable in formula.variables]
    for name in variable_names:
        if variable_names.count(name) > 1:
            raise ValueError(f"the term {name!r} has two definitions. Use the same knots in both")
    effects: list[tuple[str, VariableSet]] = [
        (item.group, frozenset(term))
        for item in formula.random_terms
        for term in (*[()] * item.has_intercept, *item.terms)
    ]
    effects += [(SITE, frozenset())] * formula.has_site_intercepts
    for item in reversed(formula.random_terms):
        terms = (*[()] * item.has_intercept, *item.terms)
        if any(effects.count((item.group, frozenset(term))) > 1 for term in terms):
            raise ValueError(f"the term {item.name!r} repeats another term's effect. Remove one")
    if not formula.terms and not formula.has_intercept:
        raise ValueError("it has no fixed term to estimate. Add one, as in 'label + age + site'")


class _Parser:
    """The tokens of one formula, and the index of the next one."""

    def __init__(self, text: str, group_aliases: GroupAliases, allows_pooled_knots: bool) -> None:
        self.text, self.tokens, self.index = text, list(TOKEN_PATTERN.finditer(text)), 0
        self.groups: dict[str, GroupName] = {name.casefold(): role for name, role in group_aliases}
        self.groups |= {"site": "site", "person": "person", "family": "family"}
        self.variable_order: dict[FormulaVariable, int] = {}
        self.depth, self.allows_pooled_knots = 0, allows_pooled_knots

    def parse_formula(self) -> Formula:
        self.accept_token("~")
        if not self.peek_token():
            raise ValueError("it is empty. Write terms, as in 'label + age + site'")
        if any(token[0] == "~" for token in self.tokens[self.index :]):
            raise ValueError(
                "write only the terms to the right of '~'. Each of data.features is a response"
            )
        expansion = self.parse_sum()
        if self.peek_token():
            self.reject_term()
        terms = self.sort_terms(expansion.terms)
        return Formula(
            tuple(term for term in terms if term != SITE_TERM),
            expansion.has_intercept is not False and SITE_TERM not in terms,
            SITE_TERM in terms,
            expansion.random_terms,
        )

    def sort_terms(self, terms: Iterable[VariableSet]) -> tuple[Term, ...]:
        """Order terms by degree, and their variables by first appearance, as R does."""
        get_order = self.variable_order.__getitem__
        return tuple(tuple(sorted(term, key=get_order)) for term in sorted(terms, key=len))

    def peek_token(self) -> str:
        return self.tokens[self.index][0] if self.index < len(self.tokens) else ""

    def accept_token(self, *symbols: str) -> str:
        """Consume and return the next token if it is one of `symbols`, or else return ''."""
        token = self.peek_token() if self.peek_token() in symbols else ""
        self.index += bool(token)
        return token

    def expect_token(self, symbol: str, hint: str) -> None:
        if not self.accept_token(symbol):
            self.reject_term(hint)

    def reject_term(self, hint: str = SYNTAX_HINT, offset: int = 0) -> NoReturn:
        """Raise an error that quotes the top-level term around the token at `index + offset`."""
        start, end, depth = 0, len(self.text), 0
        for index, token in enumerate(self.tokens):
            depth += (token[0] == "(") - (token[0] == ")")
            if depth == 0 and token[0] == "+" and index != self.index + offset:
                if index > self.index + offset:
                    end = token.start()
                    break
                start = token.end() if index + 1 < len(self.tokens) else start
        raise ValueError(f"the term {self.text[start:end].strip()!r} is not supported. {hint}")

    def deduplicate_terms(self, *terms: VariableSet) -> tuple[VariableSet, ...]:
        if len(distinct_terms := tuple(dict.fromkeys(terms))) > MAX_TERM_COUNT:
            self.reject_term(f"With it the formula exceeds the limit of {MAX_TERM_COUNT} terms", -1)
        return distinct_terms

    def parse_sum(self) -> _Expansion:
        total, operator = _Expansion(), self.accept_token("+", "-") or "+"
        while operator:
            operand = self.parse_product()
            if operator == "+":
                terms = self.deduplicate_terms(*total.terms, *operand.terms)
            elif operand.random_terms:
                self.reject_term("A random term cannot be subtracted", -1)
            else:
                terms = tuple(term for term in total.terms if term not in operand.terms)
            has_intercept = total.has_intercept
            if operand.has_intercept is not None:
                has_intercept = operand.has_intercept == (operator == "+")
            total = _Expansion(terms, has_intercept, total.random_terms + operand.random_terms)
            operator = self.accept_token("+", "-")
        return total

    def parse_product(self) -> _Expansion:
        left = self.parse_interaction()
        while operator := self.accept_token("*", "/"):
            right = self.parse_interaction()
            if operator == "*":
                added_terms = right.terms + self.cross_terms(left, right)
            else:
                nesting = replace(left, terms=(VariableSet().union(*left.terms),))
                added_terms = self.cross_terms(nesting, right)
            left = _Expansion(self.deduplicate_terms(*left.terms, *added_terms))
        return left

    def parse_interaction(self) -> _Expansion:
        left = self.parse_power()
        while self.accept_token(":"):
            left = _Expansion(self.cross_terms(left, self.parse_power()))
        return left

    def parse_power(self) -> _Expansion:
        base = result = self.parse_atom()
        if self.accept_token("^"):
            # R would silently read x^2 as x.
            hint = "Write a power as I(x^2). Outside I(), ^ crosses terms, as in (a + b + c)^2"
            if len(base.terms) < 2:
                self.reject_term(hint, -1)
            for _ in range(self.parse_integer(MAX_EXPONENT, hint) - 1):
                result = _Expansion(self.cross_terms(base, result))
        return result

    def cross_terms(self, left: _Expansion, right: _Expansion) -> tuple[VariableSet, ...]:
        if any(side.random_terms or side.has_intercept is not None for side in (left, right)):
            self.reject_term("An interaction cannot contain 0, 1 or a random term", -1)
        return self.deduplicate_terms(*(a | b for a in left.terms for b in right.terms))

    def parse_atom(self) -> _Expansion:
        if constant := self.accept_token("0", "1"):
            return _Expansion(has_intercept=constant == "1")
        if self.accept_token("("):
            self.depth += 1
            if self.depth > MAX_NESTING_DEPTH:
                self.reject_term(f"Parentheses nest at most {MAX_NESTING_DEPTH} deep")
            expansion = self.parse_sum()
            if bar := self.accept_token("|", "||"):
                expansion = _Expansion(random_terms=self.parse_groups(expansion, bar == "|"))
            self.expect_token(")", GROUP_HINT if bar else SYNTAX_HINT)
            self.depth -= 1
            return expansion
        name = self.parse_name(SYNTAX_HINT)
        is_call = self.accept_token("(")
        variable = self.parse_call(name) if is_call else FormulaVariable(self.resolve_column(name))
        self.variable_order.setdefault(variable, len(self.variable_order))
        return _Expansion((frozenset([variable]),))

    def parse_groups(self, effects: _Expansion, is_correlated: bool) -> tuple[RandomTerm, ...]:
        """Parse `g` or `g/h`. Persons and families are always nested in their site."""
        terms, has_intercept = self.sort_terms(effects.terms), effects.has_intercept is not False
        if effects.random_terms or not (terms or has_intercept):
            self.reject_term("A random term reads (1 | group), (x | group) or (0 + x | group)", -1)
        blocks = [(terms, has_intercept)]
        if not is_correlated:
            blocks = [((), True)] * has_intercept
            blocks += [((term,), False) for term in terms]
        groups: list[GroupName] = []
        while not groups or self.accept_token("/"):
            if (name := self.parse_name(GROUP_HINT).casefold()) not in self.groups:
                self.reject_term(f"{GROUP_HINT}: name it in data.site, data.id or data.group", -1)
            groups.append(self.groups[name])
        if groups != sorted(groups, key=("site", "family", "person").index):
            self.reject_term("Groups nest in the order site/family/person", -1)
        return tuple(RandomTerm(group, *block) for group in groups for block in blocks)

    def parse_name(self, hint: str) -> str:
        if not NAME_PATTERN.fullmatch(token := self.peek_token()) or not token.strip("` "):
            self.reject_term(hint)
        self.index += 1
        return token.strip("`")

    def resolve_column(self, name: str) -> str:
        if self.groups.get(name.casefold()) == SITE:
            return SITE
        return LABEL if name.casefold() == LABEL else name

    def parse_number(self, hint: str) -> float:
        sign = self.accept_token("+", "-")
        if not NUMBER_PATTERN.fullmatch(token := self.peek_token()):
            self.reject_term(hint)
        if not isfinite(value := float(sign + token)) or abs(value) > MAX_CONSTANT:
            self.reject_term(f"A number's magnitude may be at most {MAX_CONSTANT:.0e}")
        self.index += 1
        return value

    def parse_integer(self, maximum: int, hint: str) -> int:
        if (value := self.parse_number(hint)) not in range(1, maximum + 1):
            self.reject_term(hint, -1)
        return int(value)

    def parse_call(self, function: str) -> FormulaVariable:
        if function not in FUNCTION_HINTS:
            self.reject_term(UNSUPPORTED_FUNCTION_HINTS.get(function, SYNTAX_HINT), -1)
        hint = FUNCTION_HINTS[function]
        is_parenthesized = function == "I" and self.accept_token("(")
        column = self.resolve_column(self.parse_name(hint))
        if function in ("ns", "bs"):
            return self.parse_spline(function, column)
        shift = self.parse_number(hint) if self.peek_token() in ("+", "-") else 0.0
        if is_parenthesized:
            self.expect_token(")", hint)
        variable: FormulaVariable = Logarithm(column, shift)
        if function == "I":
            has_exponent = (is_parenthesized or not shift) and self.accept_token("^")
            exponent = self.parse_integer(MAX_EXPONENT, hint) if has_exponent else 1
            variable = Power(column, shift, exponent)
        self.expect_token(")", hint)
        return variable

    def parse_spline(self, function: str, column: str) -> Spline:
        arguments: dict[str, tuple[float, ...]] = {}
        valid_names = ["knots", "Boundary.knots", *["degree"] * (function == "bs")]
        while self.accept_token(","):
            if not (name := self.accept_token(*valid_names)) or name in arguments:
                self.reject_term(SPLINE_HINT)
            self.expect_token("=", SPLINE_HINT)
            arguments[name] = self.parse_vector()
        self.expect_token(")", SPLINE_HINT)
        if function == "ns" and not arguments and self.allows_pooled_knots:
            return Spline(column, function, (), (), MAX_SPLINE_DEGREE)
        if len(arguments.get("Boundary.knots", ())) != 2:
            self.reject_term(SPLINE_HINT, -1)
        knots, (low, high) = arguments.get("knots", ()), arguments["Boundary.knots"]
        if len(knots) > MAX_KNOT_COUNT or any(a >= b for a, b in pairwise((low, *knots, high))):
            self.reject_term(
                f"Give up to {MAX_KNOT_COUNT} increasing knots inside Boundary.knots", -1
            )
        degree, *extra_values = arguments.get("degree", (MAX_SPLINE_DEGREE,))
        if extra_values or degree not in range(1, MAX_SPLINE_DEGREE + 1):
            self.reject_term(f"The degree is a whole number from 1 to {MAX_SPLINE_DEGREE}", -1)
        return Spline(column, function, knots, (low, high), int(degree))

    def parse_vector(self) -> tuple[float, ...]:
        """Parse `c(1, 2)`, or one number."""
        if not self.accept_token("c"):
            return (self.parse_number(SPLINE_HINT),)
        self.expect_token("(", SPLINE_HINT)
        values = [self.parse_number(SPLINE_HINT)]
        while self.accept_token(","):
            values.append(self.parse_number(SPLINE_HINT))
        self.expect_token(")", SPLINE_HINT)
        return tuple(values)
