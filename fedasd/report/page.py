"""report.html: an analysis's page between the shared sections, as one self-contained file."""

import re
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedasd.analyses import document
from fedasd.analyses.analysis import load_point_analysis
from fedasd.analyses.document import Element, Figure, Point, Row, Text
from fedasd.analyses.guarantee import build_privacy_section, has_sensitive_weights
from fedasd.analyses.participants import build_participant_table
from fedasd.analyses.rendering import render_elements
from fedasd.errors import escape_control_characters
from fedasd.plugins import Plugins
from fedasd.report.style import open_figure
from fedasd.storage import write_atomically

PACKAGE = "fedasd.report"
UNBREAKABLE_TEXT = re.compile(r"\(\S+ to \S+\)|\(N . \S+\)| ± |< ")


def write_report(
    run_directory: Path, record: Row, plugins: Plugins, opening: Sequence[Element] = ()
) -> Path:
    """Write the figures and report.html for `record`, the content of run.json. Return its path.

    The `opening` elements precede all others.
    """
    record = _escape_strings(record)
    points, figure_directory = record["points"], run_directory / "figures"
    if analysis := load_point_analysis(points[0], plugins):
        body, methods = analysis.page(points), analysis.methods(points[0])
        _draw_figures(body, figure_directory, document.collect_messages(points, "cautions"))
    else:
        body = [*document.build_table_elements(points), *_list_saved_figures(figure_directory)]
        methods = ""
    closing = render_elements(
        PACKAGE, "closing.jinja", points, analysis_methods=methods, versions=record["versions"]
    )
    elements = [
        *opening,
        *(box for box in document.build_warning_boxes(points) if box not in body),
        *_insert_participants(body, points),
        *build_privacy_section(points),
        *closing,
    ]
    path = run_directory / "report.html"
    html = _render_html(record["name"], elements, figure_directory)
    write_atomically(path, html.encode(), private=has_sensitive_weights(points))
    return path


def _insert_participants(body: list[Element], points: list[Point]) -> list[Element]:
    """Insert Table 1 before the first heading, so that it follows the result and its plots."""
    section = render_elements(
        PACKAGE, "participants.jinja", points, build_participant_table=build_participant_table
    )
    is_heading = [isinstance(element, Text) and element.style == "heading" for element in body]
    index = is_heading.index(True) if any(is_heading) else len(body)
    return [*body[:index], *section, *body[index:]]


def _render_html(title: str, elements: list[Element], figure_directory: Path) -> str:
    images = {
        element.name: b64encode((figure_directory / f"{element.name}.png").read_bytes()).decode()
        for element in elements
        if isinstance(element, Figure)
    }
    loader = PackageLoader(PACKAGE)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters["unbroken"] = _insert_no_break_spaces
    template = environment.get_template("page.html")
    return template.render(title=title, elements=elements, images=images)


def _insert_no_break_spaces(cell: object) -> str:
    """Use no-break spaces inside an interval's brackets. A line may still break before them."""
    return UNBREAKABLE_TEXT.sub(lambda match: match[0].replace(" ", "\xa0"), str(cell))


def _escape_strings(value: Any) -> Any:
    """Escape the control characters of every string in a JSON `value`, since they break an SVG."""
    if isinstance(value, dict):
        return {_escape_strings(key): _escape_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escape_strings, value))
    return escape_control_characters(value) if isinstance(value, str) else value


def _draw_figures(elements: list[Element], directory: Path, warnings: list[str]) -> None:
    for element in elements:
        if isinstance(element, Figure):
            with open_figure(directory / element.name, warnings, *element.size) as figure:
                element.draw(figure.add_subplot())


def _list_saved_figures(directory: Path) -> list[Element]:
    """Return the figures that a plug-in drew earlier, for a page that is rendered without it."""
    paths = sorted(directory.glob("*.png"))
    return [Figure(path.stem, path.stem, lambda axes: None) for path in paths]
