"""Alignment of atlas regions across scans, and their names and coordinates."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedasd.cohort import Layout, is_sequential_numbering
from fedasd.data.fmri.scan_files import REGIONS_FILE_NAME
from fedasd.data.source import Source
from fedasd.data.tables.table import Table
from fedasd.errors import FedasdError
from fedasd.storage import Arrays

REGION_HEADER = "a header of code,name,x,y,z"


class RegionAligner:
    """Reorders each scan's features to the region order of the first scan with region codes."""

    def __init__(self) -> None:
        self._reference: tuple[Path, Layout] | None = None
        # (header, feature count) -> permutation, which is None for the identity.
        self._permutations: dict[tuple[bytes, int], np.ndarray | None] = {}
        self._unnamed_path: Path | None = None  # a scan without region codes
        self._reordered_path: Path | None = None  # a scan whose order differs from the reference

    @property
    def codes(self) -> tuple[str, ...]:
        """The region codes in the reference order. Empty if no scan has any."""
        return self._reference[1].codes if self._reference else ()

    @property
    def has_mixed_headers(self) -> bool:
        """Whether any two of the aligned scans have different headers."""
        return len(self._permutations) > 1

    def align_features(self, path: Path, result: Arrays) -> np.ndarray:
        """Return the features in a `result` of `extract_connectivity`, in the reference order."""
        features, header = result["features"], result["codes"].tobytes()
        if (key := (header, len(features))) not in self._permutations:
            codes = tuple(filter(None, header.decode().split("\t")))
            layout = Layout("connectivity", len(features), codes=codes)
            self._permutations[key] = self._compute_permutation(path, layout)
        permutation = self._permutations[key]
        return features if permutation is None else features[permutation]

    def _compute_permutation(self, path: Path, layout: Layout) -> np.ndarray | None:
        if self._reference is None or (
            layout.codes and not self.codes and layout.is_compatible_with(self._reference[1])
        ):
            self._reference = path, layout
        reference_path, reference_layout = self._reference
        if is_sequential_numbering(layout.codes) and layout.codes != reference_layout.codes:
            layout = replace(layout, codes=())
        if not reference_layout.is_compatible_with(layout):
            raise FedasdError(
                f"{reference_path} and {path} have different regions. Use one atlas or, if their "
                "rows are the regions, set data.orientation to 'region-by-time'."
            )
        permutation = reference_layout.get_feature_order(layout)
        if not layout.codes:
            self._unnamed_path = path
        if permutation is not None:
            self._reordered_path = path
        if self._unnamed_path and self._reordered_path:
            raise FedasdError(
                f"{self._unnamed_path} has no region names, and {self._reordered_path} shows that "
                "the region order varies between scans. Add a header to every scan."
            )
        return permutation


def read_region_tables(source: Source, paths: list[Path]) -> Iterator[Table]:
    """Yield each regions.csv among `paths`, in the text encoding of `source`."""
    return (source.read_table(path) for path in paths if path.name.lower() == REGIONS_FILE_NAME)


def iterate_region_tables(
    tables: Iterable[Table], region_count: int, codes: tuple[str, ...]
) -> Iterator[Table]:
    """Yield each of `tables` that lists all the regions, with its rows in the order of `codes`."""
    for table in tables:
        row_by_code = {
            code: row
            for name in ("name", "code")
            for row, code in enumerate(table.need(name, REGION_HEADER).text())
        }
        rows = [row_by_code.get(code, -1) for code in codes] if codes else list(range(len(table)))
        if len(rows) == region_count and -1 not in rows:
            yield table.select_rows(np.array(rows))


def build_region_layout(
    tables: Iterable[Table], feature_count: int, codes: tuple[str, ...]
) -> Layout:
    """Return the layout, with names and coordinates if one of `tables` lists the regions."""
    layout = Layout(
        "connectivity", feature_count, codes=() if is_sequential_numbering(codes) else codes
    )
    for table in iterate_region_tables(tables, layout.side, codes):
        name_column, *axis_columns = (table.need(name, REGION_HEADER) for name in ("name", *"xyz"))
        coordinates = np.column_stack([column.to_numbers() for column in axis_columns])
        if np.isfinite(coordinates).all():
            names = tuple(name_column.text().tolist())
            return replace(layout, names=names, coords=tuple(map(tuple, coordinates.tolist())))
    return replace(layout, names=codes or tuple(str(index + 1) for index in range(layout.side)))
