"""The elements of a report or a terminal summary, and accessors for the points in run.json."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from fedasd.analyses.class_labels import infer_binary_labels
from fedasd.families import Family, get_family

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Row = dict[str, Any]
Point = dict[str, Any]  # one sweep point's entry in run.json
DISCLAIMER = "fedasd is a research tool. It does not diagnose anyone."
MAX_DISPLAYED_ROWS = 50
DEDICATED_COLUMN_SETTINGS = ("federation.clients", "training.method", "model.kind")
SHARED_TABLES = ("budget", "table1")  # the page has a section for these in every analysis


@dataclass(frozen=True)
class Text:
    """Plain text, whose `style` is "heading", "lead", "body", "small" or "caution"."""

    kind: ClassVar = "text"
    text: str
    style: str = "body"


@dataclass(frozen=True)
class Bullets:
    """An unordered list of sentences."""

    kind: ClassVar = "bullets"
    items: Sequence[str]


@dataclass(frozen=True)
class TextTable:
    """A table of formatted cells."""

    kind: ClassVar = "table"
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    emphasised: Sequence[int] = ()  # indices into `rows`


@dataclass(frozen=True)
class Figure:
    """A plot that is saved as figures/NAME.png and .svg, with the run's warnings written on it."""

    kind: ClassVar = "figure"
    name: str
    caption: str
    draw: Callable[["Axes"], object]
    size: tuple[float, float] = (7.0, 4.4)  # inches


Element = Text | Bullets | TextTable | Figure


def collect_messages(points: list[Point], key: str) -> list[str]:
    """Return the distinct messages of all `points`, where `key` is "notes" or "cautions"."""
    return list(dict.fromkeys(message for point in points for message in point[key]))


def list_notes(points: list[Point]) -> list[str]:
    """Return each note once. One that only some sweep points have starts with their numbers."""
    notes = []
    for note in collect_messages(points, "notes"):
        numbers = [str(number) for number, point in enumerate(points, 1) if note in point["notes"]]
        prefix = f"Point{'s' * (len(numbers) > 1)} {', '.join(numbers)}: "
        notes.append(note if len(numbers) == len(points) else prefix + note)
    return notes


def build_warning_boxes(points: list[Point]) -> list[Element]:
    """Return one element for each distinct warning of the run."""
    return [Text(warning, "caution") for warning in collect_messages(points, "cautions")]


def collect_table_rows(points: list[Point], table: str) -> list[Row]:
    """Concatenate the rows of `table` over `points`, as its CSV file holds them."""
    return [row for point in points for row in point["tables"].get(table, [])]


def build_swept_columns(swept: dict[str, Any]) -> Row:
    """Return the `swept` settings as cells, except those in `DEDICATED_COLUMN_SETTINGS`."""
    return {
        key: format_setting_cell(value)
        for key, value in swept.items()
        if key not in DEDICATED_COLUMN_SETTINGS
    }


def format_setting_cell(setting: object) -> object:
    """Convert a setting's value to a number or a string."""
    value = setting[0] if isinstance(setting, list) and len(setting) == 1 else setting
    return json.dumps(value) if isinstance(value, list | dict) else value


def has_noisy_counts(point: Point) -> bool:
    """Return whether the point's counts are a private release.

    A simulation that also took an exact census stores that one, which includes `persons`.
    """
    return "budget" in point["tables"] and not (point["simulated"] and point.get("persons"))


def get_outcome_type(point: Point) -> str:
    """Return the point's data.outcome."""
    return point["study"]["data"].get("outcome", "binary")


def get_point_family(point: Point) -> Family:
    """Return the outcome family of the point's study."""
    return get_family(get_outcome_type(point), tuple(point["study"]["data"].get("classes", ())))


def get_class_labels(point: Point) -> dict[str, str]:
    """Map each of the family's `class_names`, which the stored tables use, to its display name."""
    family = get_point_family(point)
    labels = family.class_names
    if family.has_positive_class:
        labels = infer_binary_labels(point["study"]["data"], point["recognised"])
    return dict(zip(family.class_names, labels, strict=True))


def format_sample_size(point: Point) -> str:
    """Format the point's counts, as in `252 people, 135 labelled autism`."""
    qualifier = "about " if has_noisy_counts(point) else ""
    total = qualifier + format_row_and_person_counts(point["people"], point.get("persons"))
    if (unlabelled_count := point.get("unlabelled", 0)) == point["people"]:
        return total
    if get_point_family(point).has_positive_class:
        total += (
            f", {qualifier}{point['autistic']:,} labelled {get_class_labels(point)['positive']}"
        )
    return (
        f"{total}, {qualifier}{unlabelled_count:,} without a label" if unlabelled_count else total
    )


def format_row_and_person_counts(row_count: int, person_count: int | None) -> str:
    """Return `252 people`, or `480 rows of 120 people or families` if persons repeat."""
    if person_count is None or person_count >= row_count:
        return f"{row_count:,} people"
    return f"{row_count:,} rows of {person_count:,} people or families"


def get_client_noun(point: Point) -> str:
    """Return "centre" if the point's clients are real sites, and otherwise "client"."""
    return "centre" if point["study"]["federation"]["clients"] == "sites" else "client"


def format_client_count(point: Point) -> str:
    """Format the point's client count, as in `10 clients` or `3 centres`."""
    return f"{point['clients']:,} {get_client_noun(point)}{'' if point['clients'] == 1 else 's'}"


def format_sentence_case(text: str) -> str:
    """Capitalise `text` if it is one lower-case word, and otherwise keep the user's spelling."""
    return text.capitalize() if text.isalpha() and text.islower() else text


def build_table_elements(points: list[Point]) -> list[Element]:
    """Return the first rows of each table. It is the default for `page` and `summary`."""
    elements: list[Element] = []
    for name in dict.fromkeys(name for point in points for name in point["tables"]):
        if name not in SHARED_TABLES and (rows := collect_table_rows(points, name)):
            header = [key for key in rows[0] if key != "caution"]
            cells = [
                [_format_cell(row.get(key)) for key in header] for row in rows[:MAX_DISPLAYED_ROWS]
            ]
            elements += [Text(name, "heading"), TextTable(header, cells)]
            if len(rows) > MAX_DISPLAYED_ROWS:
                elements.append(Text(f"{name}.csv has all {len(rows):,} rows.", "small"))
    return elements


def format_interval(interval: Sequence[float | None], signed: bool = False) -> str:
    """Format [value, low, high] as in `0.812 (0.783 to 0.838)`."""
    value, low, high = interval
    if value is None:
        return "undefined"
    if high is None:
        return format_decimal(value)
    if low is None:
        return f"{format_decimal(value)} (at most {format_decimal(high)})"
    sign = "+" if signed else ""
    # Adding 0.0 turns a rounded -0.0 into 0.0.
    numbers = (f"{round(number, 3) + 0.0:{sign}.3f}" for number in (value, low, high))
    return "{} ({} to {})".format(*numbers)


def format_decimal(value: float | None) -> str:
    """Format `value` with three decimals, or as a dash if it is undefined."""
    return "-" if value is None else f"{value:.3f}"


def format_p_value(p: float | None) -> str:
    """Format `p` with three decimals, or as `< 0.001`."""
    return "< 0.001" if p is not None and p < 0.001 else format_decimal(p)


def _format_cell(value: object) -> object:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else value
