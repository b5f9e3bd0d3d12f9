"""Rendering of Jinja templates to document elements or to a paragraph.

A template renders plain text, in which a line break is a space. It creates elements only by calling
the `add_*` methods of `DocumentBuilder`, so a user's text can never become structure or markup.
Templates are in the `templates` directory of an analysis's package, or in the shared one here.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from fedasd.analyses import document
from fedasd.analyses.document import Bullets, Element, Figure, Point, Row, Text, TextTable
from fedasd.cohort import MIN_CELL_COUNT
from fedasd.models.adjustment import MIN_NEW_SITE_ROW_COUNT
from fedasd.study import Study

if TYPE_CHECKING:
    from jinja2 import Environment

SHARED_PACKAGE = "fedasd.analyses"
Caller = Callable[[], str]  # renders the body of a `{% call %}` block


class DocumentBuilder:
    """The elements that one template adds, in order. Its methods are the template's functions."""

    def __init__(self) -> None:
        self.elements: list[Element] = []

    def add_elements(self, *elements: Element) -> None:
        """Add `elements` that were built in Python."""
        self.elements += elements

    def add_heading(self, text: str) -> None:
        """Start a section."""
        self.elements.append(Text(text, "heading"))

    def add_text(self, style: str = "body", *, caller: Caller) -> str:
        """Add the block as a paragraph, unless it is empty."""
        if text := _join_lines(caller()):
            self.elements.append(Text(text, style))
        return ""

    def add_bullet(self, caller: Caller) -> str:
        """Add the block to the current list, or start a list with it."""
        items: Sequence[str] = ()
        if self.elements and isinstance(previous := self.elements[-1], Bullets):
            items = previous.items
            self.elements.pop()
        self.elements.append(Bullets([*items, _join_lines(caller())]))
        return ""

    def add_table(self, *header: str) -> None:
        """Start a table, which `add_row` fills."""
        self.elements.append(TextTable(list(header), []))

    def add_row(self, *cells: object) -> None:
        """Append a row to the table that was added last."""
        table = self.elements[-1]
        assert isinstance(table, TextTable)
        self.elements[-1] = replace(table, rows=[*table.rows, list(cells)])

    def add_figure(
        self,
        name: str,
        plot: Callable[..., object],
        *arguments: object,
        size: tuple[float, float],
        caller: Caller,
    ) -> str:
        """Add a figure that `plot(*arguments, axes)` draws, with the block as its caption."""
        self.elements.append(Figure(name, _join_lines(caller()), partial(plot, *arguments), size))
        return ""


def render_elements(
    package: str, name: str, points: list[Point], **variables: Any
) -> list[Element]:
    """Return the elements that template `name` of `package` adds for a run's `points`."""
    builder = DocumentBuilder()
    functions = {key: getattr(builder, key) for key in dir(builder) if key.startswith("add_")}
    variables = build_point_variables(points[0]) | functions | variables | {"points": points}
    if stray_text := render_text(package, name, **variables):
        raise ValueError(f"Template {name} has text outside of an element: {stray_text[:60]!r}")
    return builder.elements


def render_text(package: str, name: str, **variables: Any) -> str:
    """Return template `name` of `package` as one paragraph.

    An undefined variable raises `KeyError`, as a key that is missing from run.json does in Python.
    """
    from jinja2 import UndefinedError

    try:
        return _join_lines(_load_environment(package).get_template(name).render(variables))
    except UndefinedError as error:
        raise KeyError(f"template {name}: {error}") from error


def build_point_variables(point: Point) -> Row:
    """Return the variables that every template has for `point`."""
    study = Study.model_validate(point["study"])
    return {
        "point": point,
        "tables": point["tables"],
        "study": study,
        "family": document.get_point_family(point),
        "epsilon": study.privacy.epsilon,
        "class_labels": document.get_class_labels(point),
        "has_noisy_counts": document.has_noisy_counts(point),
        "sample_size": document.format_sample_size(point),
    }


@cache
def _load_environment(package: str) -> "Environment":
    # Centres and workers import the analyses but render nothing, so Jinja is imported late.
    from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader(SHARED_PACKAGE)]),
        undefined=StrictUndefined,
        extensions=["jinja2.ext.do"],
    )
    environment.filters |= {
        "number": format,
        "decimal": document.format_decimal,
        "interval": document.format_interval,
        "p_value": document.format_p_value,
        "sentence_case": document.format_sentence_case,
        "clients": document.format_client_count,
    }
    environment.globals.update(
        document=document,
        MIN_CELL_COUNT=MIN_CELL_COUNT,
        MIN_NEW_SITE_ROW_COUNT=MIN_NEW_SITE_ROW_COUNT,
    )
    return environment


def _join_lines(text: str) -> str:
    """Replace each line break by a space, or by nothing if punctuation follows it."""
    text = re.sub(r" *\n\s*(?=[.,;:](\s|$))", "", text)
    return re.sub(r"[ \n]+", " ", text).strip()
