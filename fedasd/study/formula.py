"""The closed set of terms that analysis.formula is parsed into."""

from dataclasses import dataclass
from typing import Literal

LABEL, SITE = "label", "site"  # in a formula, these stand for the columns with those roles
GroupName = Literal["site", "person", "family"]


def _format_shifted_column(column: str, shift: float) -> str:
    return f"{column} {'-' if shift < 0 else '+'} {abs(shift):.12g}" if shift else column


@dataclass(frozen=True)
class FormulaVariable:
    """A column as it is read. Each subclass is a function of a numeric column."""

    column: str

    @property
    def name(self) -> str:
        """The name in tables and messages."""
        return self.column

    @property
    def is_transformed(self) -> bool:
        """Whether this is a function of the column."""
        return type(self) is not FormulaVariable

    def list_basis_names(self) -> list[str]:
        """Return the name of each column that a numeric variable adds to a design matrix."""
        return [self.name]


@dataclass(frozen=True)
class Power(FormulaVariable):
    """`I((column + shift)^exponent)`."""

    shift: float
    exponent: int

    @property
    def name(self) -> str:
        base = _format_shifted_column(self.column, self.shift)
        if self.exponent == 1:
            return f"I({base})"
        return f"I(({base})^{self.exponent})" if self.shift else f"I({base}^{self.exponent})"


@dataclass(frozen=True)
class Logarithm(FormulaVariable):
    """`log(column + shift)`, in base e."""

    shift: float

    @property
    def name(self) -> str:
        return f"log({_format_shifted_column(self.column, self.shift)})"


@dataclass(frozen=True)
class Spline(FormulaVariable):
    """R's `ns` (natural cubic) or `bs` (B-spline) basis, without an intercept."""

    function: str
    knots: tuple[float, ...]
    boundary_knots: tuple[float, ...]  # two, or none until the analysis supplies the knots
    degree: int

    @property
    def name(self) -> str:
        return f"{self.function}({self.column})"

    def list_basis_names(self) -> list[str]:
        basis_size = len(self.knots) + (1 if self.function == "ns" else self.degree)
        return [f"{self.name}{number}" for number in range(1, basis_size + 1)]


Term = tuple[FormulaVariable, ...]  # a main effect has one variable, and an interaction several
LABEL_TERM: Term = (FormulaVariable(LABEL),)
SITE_TERM: Term = (FormulaVariable(SITE),)


def format_term(term: Term) -> str:
    """Return the name of `term`, such as `label:age`."""
    return ":".join(variable.name for variable in term)


@dataclass(frozen=True)
class RandomTerm:
    """`(terms | group)`: effects that vary between groups, and may be correlated."""

    group: GroupName
    terms: tuple[Term, ...]
    has_intercept: bool

    @property
    def name(self) -> str:
        """The term in lme4's syntax."""
        parts = [str(int(self.has_intercept)), *map(format_term, self.terms)]
        return f"({' + '.join(parts)} | {self.group})"


@dataclass(frozen=True)
class Formula:
    """The right-hand side of a model, with its terms expanded and in R's order."""

    terms: tuple[Term, ...]  # the fixed terms, except the intercept and `site`
    has_intercept: bool = True  # a shared one; False with `has_site_intercepts`
    has_site_intercepts: bool = False  # whether `site` is a fixed term
    random_terms: tuple[RandomTerm, ...] = ()

    @classmethod
    def from_covariates(cls, covariates: tuple[str, ...]) -> "Formula":
        """Build `COVARIATES + label + site`, the model of a study without a formula."""
        terms = (*((FormulaVariable(name),) for name in covariates), LABEL_TERM)
        return cls(terms, has_intercept=False, has_site_intercepts=True)

    @property
    def has_baseline(self) -> bool:
        """Whether the model has an intercept, either shared or at each site."""
        return self.has_intercept or self.has_site_intercepts

    @property
    def slopes(self) -> tuple[Term, ...]:
        """The terms whose effects vary between groups."""
        return tuple(term for random_term in self.random_terms for term in random_term.terms)

    @property
    def all_terms(self) -> tuple[Term, ...]:
        """The fixed terms, and then the `slopes` that are not among them."""
        return tuple(dict.fromkeys((*self.terms, *self.slopes)))

    @property
    def variables(self) -> tuple[FormulaVariable, ...]:
        """The distinct variables of `all_terms`."""
        return tuple(dict.fromkeys(item for term in self.all_terms for item in term))

    @property
    def uses_label(self) -> bool:
        """Whether any term contains the label."""
        return any(variable.column == LABEL for variable in self.variables)

    @property
    def columns(self) -> tuple[str, ...]:
        """The table columns to read as data.covariates."""
        return tuple(dict.fromkeys(item.column for item in self.variables if item.column != LABEL))
