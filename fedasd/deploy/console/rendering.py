"""Render the console's templates. Every value is escaped, because some come from a coordinator."""

from datetime import datetime
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fedasd.deploy.centre.balance import format_cost
from fedasd.deploy.centre.decisions import compute_record_id
from fedasd.errors import escape_control_characters


def render_template(name: str, **variables: Any) -> str:
    """Render the template `name` as HTML."""
    return _create_environment().get_template(name).render(variables)


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("fedasd.deploy.console"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_escape_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "cost": format_cost,
        "date": _format_date,
        "percent": _format_percent,
        "record_id": compute_record_id,
        "time": _format_time,
    }
    return environment


def _escape_value(value: object) -> object:
    """Escape control characters too: a bidirectional override could reorder the page's own text."""
    return value if isinstance(value, Markup) else escape_control_characters(str(value))


def _format_date(time: datetime) -> str:
    return f"{time.day} {time:%b %Y}"


def _format_time(utc_timestamp: str) -> str:
    time = datetime.fromisoformat(utc_timestamp)
    return f"{_format_date(time)}, {time:%H:%M} UTC"


def _format_percent(fraction: float) -> str:
    """Format `fraction` as a whole percentage, without rounding a small one to zero."""
    return "<1%" if 1e-6 < fraction < 0.005 else f"{fraction:.0%}"
