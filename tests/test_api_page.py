"""docs/api.md lists the public names with their signatures."""

import inspect
import re
from operator import attrgetter

import pytest

import fedasd
from tests.support import ROOT

PAGE = (ROOT / "docs/api.md").read_text()
SIGNATURE_BY_NAME = dict(re.findall(r"`fedasd\.([\w.]+)(\(.*?\))?` ?[|.]", PAGE))


def format_signature(function):
    """Format the parameters without `self` and annotations, and with ... for a complex default."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(r"<[^>]*>", "...", str(inspect.Signature(parameters)))


def test_page_lists_every_public_name():
    members = [
        f"{name}.{member}"
        for name in ("Run", "Predictor")
        for member in dir(getattr(fedasd, name))
        if not member.startswith("_")
    ]
    assert {*fedasd.__all__, *members} <= SIGNATURE_BY_NAME.keys()


@pytest.mark.parametrize("name", sorted(SIGNATURE_BY_NAME.keys() - {"FedasdError"}))
def test_documented_signature_is_the_actual_one(name):
    value = attrgetter(name)(fedasd)
    assert SIGNATURE_BY_NAME[name] == (format_signature(value) if callable(value) else "")
