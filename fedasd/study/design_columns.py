"""The columns of a formula's design matrices, which follow from the resolved settings alone."""

from dataclasses import dataclass
from itertools import product
from math import prod

from fedasd.errors import RequestRejectedError
from fedasd.study.formula import LABEL, Formula, FormulaVariable, RandomTerm, Term, format_term
from fedasd.study.settings import Data

INTERCEPT = "Intercept"
MAX_DESIGN_COLUMNS = 60


@dataclass(frozen=True)
class Component:
    """One column of a variable: the indicator of a level, or a function of a number."""

    variable: FormulaVariable
    index: int  # of the level or the basis function
    name: str
    is_indicator: bool


@dataclass(frozen=True)
class DesignColumn:
    """The product of one component of each of a term's variables. The intercept has none."""

    components: tuple[Component, ...]

    @property
    def name(self) -> str:
        """The coefficient's name, such as `Intercept`, `label:age`, `hand=left` or `ns(age)2`."""
        return ":".join(component.name for component in self.components) or INTERCEPT

    @property
    def term(self) -> Term:
        """The term that the column belongs to, which is empty for the intercept."""
        return tuple(component.variable for component in self.components)

    @property
    def term_name(self) -> str:
        """The name of `term`, which all the columns of a spline or a factor share."""
        return format_term(self.term) or INTERCEPT


def list_fixed_columns(formula: Formula, data: Data) -> list[DesignColumn]:
    """Return the fixed design's columns, with any intercept first. Fixed sites have no columns."""
    columns = _expand_terms(formula.terms, formula.has_baseline, data)
    return [DesignColumn(())] * formula.has_intercept + columns


def list_slope_columns(formula: Formula, data: Data) -> list[DesignColumn]:
    """Return the fixed design's columns without the intercept."""
    return [column for column in list_fixed_columns(formula, data) if column.term]


def list_random_columns(random_term: RandomTerm, data: Data) -> list[DesignColumn]:
    """Return the columns of one group's random effects, with any intercept first."""
    columns = _expand_terms(random_term.terms, random_term.has_intercept, data)
    return [DesignColumn(())] * random_term.has_intercept + columns


def get_levels(column: str, data: Data) -> tuple[str, ...]:
    """Return the levels of a factor, with the reference first, or () for a numeric column."""
    if column == LABEL:
        return ("0", "1") if data.family.has_positive_class else data.classes
    if data.is_recognised_sex(column):
        return ("f", "m")
    return data.categories.get(column, ())


def _expand_terms(terms: tuple[Term, ...], spans_constant: bool, data: Data) -> list[DesignColumn]:
    """Code each factor as R does: without its reference level, if the model spans that already."""
    columns: list[DesignColumn] = []
    for index, term in enumerate(terms):
        components = []
        for variable in term:
            margin = set(term) - {variable}
            is_contrast = not margin or any(margin <= set(earlier) for earlier in terms[:index])
            if not spans_constant and get_levels(variable.column, data):
                is_contrast, spans_constant = False, True
            components.append(_list_components(variable, is_contrast, data))
        if len(columns) + prod(map(len, components)) > MAX_DESIGN_COLUMNS:
            raise RequestRejectedError(
                f"analysis.formula: with the term {format_term(term)!r}, the model exceeds the "
                f"limit of {MAX_DESIGN_COLUMNS} coefficients. Remove terms, levels or knots."
            )
        # The first variable varies fastest.
        columns += [DesignColumn(parts[::-1]) for parts in product(*components[::-1])]
    return columns


def _list_components(variable: FormulaVariable, is_contrast: bool, data: Data) -> list[Component]:
    column, levels = variable.column, get_levels(variable.column, data)
    if not levels:
        names = enumerate(variable.list_basis_names())
        return [Component(variable, index, name, False) for index, name in names]
    if variable.is_transformed:
        raise RequestRejectedError(
            f"analysis.formula: the term {variable.name!r} requires numbers, but {column!r} is "
            "categorical. Use the column by itself."
        )
    if is_contrast and (len(levels) == 1 or (len(levels) == 2 and column not in data.categories)):
        return [Component(variable, 1, column, True)]
    indicators = [Component(variable, i, f"{column}={name}", True) for i, name in enumerate(levels)]
    return indicators[is_contrast:]
