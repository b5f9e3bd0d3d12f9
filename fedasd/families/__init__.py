"""Outcome families: all that differs between binary, continuous and multiclass labels."""

from functools import cache
from typing import Literal

from fedasd.families.base import Family
from fedasd.families.binomial import Binomial
from fedasd.families.gaussian import Gaussian
from fedasd.families.multinomial import Multinomial

__all__ = [
    "FAMILY_TYPES",
    "Binomial",
    "Family",
    "Gaussian",
    "Multinomial",
    "OutcomeName",
    "get_family",
]

OutcomeName = Literal["binary", "continuous", "multiclass"]
FAMILY_TYPES: dict[str, type[Family]] = {
    family.name: family for family in (Binomial, Gaussian, Multinomial)
}


@cache
def get_family(outcome: str, classes: tuple[str, ...] = ()) -> Family:
    """Return the family for the values of data.outcome and data.classes."""
    return FAMILY_TYPES[outcome](classes)
