"""The page, terminal summary and Methods paragraph of `describe`."""

from fedasd.analyses.document import Element, Point, Text
from fedasd.analyses.participants import build_participant_table, build_site_tables
from fedasd.analyses.rendering import build_point_variables, render_elements, render_text
from fedasd.statistics.table_one.rows import SITE_TABLE

PACKAGE = "fedasd.analyses.describe"


def page(points: list[Point]) -> list[Element]:
    """Return the headline and the table by site. The report adds Table 1 to every analysis."""
    return render_elements(PACKAGE, "page.jinja", points, site_tables=build_site_tables(points[0]))


def summary(points: list[Point]) -> list[Element]:
    """Return Table 1, or the reason why it is empty."""
    tables = points[0]["tables"]
    if not tables["table1"]:
        return page(points)[:1]
    site_text = [Text(f"{SITE_TABLE}.csv has it by site.")] if tables.get(SITE_TABLE) else []
    return [build_participant_table(points[0]), *site_text]


def methods(point: Point) -> str:
    """Return the Methods paragraph."""
    return render_text(PACKAGE, "methods.jinja", **build_point_variables(point))
