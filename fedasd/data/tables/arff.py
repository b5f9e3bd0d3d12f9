"""Parser for Weka's ARFF format.

scipy supports neither string attributes nor sparse rows, and liac-arff does not support tabs.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fedasd.data.tables.grid import build_grid
from fedasd.data.tables.table import Table, check_table_size
from fedasd.errors import FedasdError

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*" """.strip()
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
_TOKEN = re.compile(rf"{_QUOTED}|%.*|[,{{}}]|[^\s,{{}}%]+")
_PLAIN_ROW = re.compile(r"[^'\"%{]*")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


@dataclass(frozen=True)
class Attribute:
    """A column declaration. `default` is the column's value in a sparse row that omits it."""

    name: str
    default: str


def is_arff(lines: Iterable[str]) -> bool:
    """Return whether the first statement in `lines` is an ARFF declaration."""
    _, statement = next(_iter_statements(lines), (0, ""))
    return statement.lower().startswith(("@relation", "@attribute"))


def read_arff(path: Path, lines: Iterable[str], checksum: str) -> Table:
    """Parse dense and sparse rows whose values are separated by commas or whitespace."""
    statements = _iter_statements(lines)
    attributes = _parse_attributes(path, statements)
    rows, line_numbers = [], []
    for line_number, line in statements:
        try:
            rows.append(_parse_row(line, attributes))
        except ValueError as error:
            raise FedasdError(
                f"{path}, line {line_number}: {error}. Correct or remove the line."
            ) from None
        line_numbers.append(line_number)
        check_table_size(path, len(rows), len(attributes))
    names = [attribute.name for attribute in attributes]
    grid = build_grid(str(path), rows, line_numbers)
    return Table(str(path), grid.build_columns(names, slice(None)), checksum)


def _iter_statements(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line that is neither blank nor a comment."""
    for line_number, line in enumerate(lines, 1):
        if (line := line.strip()) and not line.startswith("%"):
            yield line_number, line


def _parse_attributes(path: Path, statements: Iterator[tuple[int, str]]) -> list[Attribute]:
    """Parse the header, consuming `statements` up to and including the @data line."""
    attributes: list[Attribute] = []
    for line_number, line in statements:
        if line.lower().startswith("@data"):
            return attributes
        if declaration := _ATTRIBUTE.match(line):
            type_tokens = [*_split_tokens(declaration[2]), ""]
            type_name = type_tokens[0].lower()
            if type_name == "relational":
                raise FedasdError(
                    f"{path}, line {line_number}: a relational attribute is not supported. "
                    "Flatten it."
                )
            # Sparse rows omit zeros, and the zero of a nominal attribute is its first value.
            first_value = _strip_quotes(type_tokens[1 % len(type_tokens)])
            default = {"{": first_value, "string": "", "date": ""}.get(type_name, "0")
            attributes.append(Attribute(_strip_quotes(declaration[1]).strip(), default))
    raise FedasdError(f"{path}: the ARFF file has no @data line. Download or export it again.")


def _parse_row(line: str, attributes: list[Attribute]) -> list[str]:
    if _PLAIN_ROW.fullmatch(line) and len(cells := line.split(",")) == len(attributes):
        return cells
    tokens = _split_tokens(line)
    if len(tokens) > 3 and (tokens[-3], tokens[-1]) == ("{", "}"):
        if tokens[-2] not in ("1", "1.0"):
            raise ValueError("row weights other than 1 are not supported")
        tokens = tokens[:-3]
    if tokens[0] == "{":
        return _parse_sparse_row([token for token in tokens[1:-1] if token != ","], attributes)
    cells = [_strip_quotes(token) for token in tokens if token != ","]
    if len(cells) != len(attributes):
        cells = _split_at_commas(tokens)
    if len(cells) != len(attributes):
        raise ValueError(f"{len(cells)} values for {len(attributes)} attributes")
    return cells


def _split_at_commas(tokens: list[str]) -> list[str]:
    """Split only at commas, because many writers emit empty values or unquoted spaces."""
    tokens_by_cell: list[list[str]] = [[]]
    for token in tokens:
        if token == ",":
            tokens_by_cell.append([])
        else:
            tokens_by_cell[-1].append(_strip_quotes(token))
    return [" ".join(cell_tokens) for cell_tokens in tokens_by_cell]


def _parse_sparse_row(tokens: list[str], attributes: list[Attribute]) -> list[str]:
    cells = [attribute.default for attribute in attributes]
    indices, values = tokens[::2], tokens[1::2]
    if len(indices) != len(values) or not all(
        index.isdecimal() and int(index) < len(cells) for index in indices
    ):
        raise ValueError("a sparse row must consist of pairs of an attribute index and a value")
    for index, value in zip(indices, values, strict=True):
        cells[int(index)] = _strip_quotes(value)
    return cells


def _split_tokens(text: str) -> list[str]:
    return [token for token in _TOKEN.findall(text) if not token.startswith("%")]


def _strip_quotes(token: str) -> str:
    """Remove the quotes of a quoted `token`, and resolve its backslash escapes."""
    if len(token) < 2 or token[0] not in "'\"" or token[-1] != token[0]:
        return token
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), token[1:-1])
