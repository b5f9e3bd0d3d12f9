"""Terminal output. Text may come from data files, so its control characters are escaped."""

from collections.abc import Iterable, Sequence

from fedasd.errors import escape_control_characters


def print_line(text: str) -> None:
    """Print `text` on one line, with control characters escaped."""
    print(escape_control_characters(text))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print `rows` in left-aligned columns."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (str(cell).ljust(width) for cell, width in zip(row, widths, strict=True))
        print_line("  ".join(cells).rstrip())


def print_diagnostics(warnings: Iterable[str], notes: Iterable[str]) -> None:
    """Print `warnings` and then `notes`, without duplicates."""
    for prefix, messages in (("Caution", warnings), ("Note", notes)):
        for message in dict.fromkeys(messages):
            print_line(f"{prefix}: {message}")


def print_recognised(interpretations: Iterable[str]) -> None:
    """Print how the reader interpreted the data's columns and values."""
    for interpretation in interpretations:
        print_line(f"Recognised: {interpretation}")
