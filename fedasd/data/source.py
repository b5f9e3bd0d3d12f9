"""The location of one centre's data, and the loading of its table."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from fedasd.data.in_memory import convert_data, is_array_pair, is_array_stack
from fedasd.data.labels import find_label_column
from fedasd.data.tables import prepare, site_mappings
from fedasd.data.tables.formats import BINARY_SUFFIXES, TEXT_SUFFIXES, read_table
from fedasd.data.tables.join import find_id_column, join_tables
from fedasd.data.tables.key_columns import match_id_names
from fedasd.data.tables.person_level import fill_person_level_values
from fedasd.data.tables.table import Table
from fedasd.errors import FedasdError, format_suggestion
from fedasd.study import CentreMapping, Data, Study

GENERATED_MARKER_FILE = "GENERATED.txt"  # results from its directory are labelled as synthetic
MAX_TABLE_COUNT = 100
TABLE_SOURCE_KEY = "table source"  # in `Source.memo`, if the reader selected the table itself
BIDS_PHENOTYPE_DIRECTORY = "phenotype"


@dataclass(frozen=True)
class Source:
    """One centre's file, directory or DataFrame, with the settings for reading it."""

    name: str
    path: Path | None
    in_memory_table: Table | None = None  # used instead of the table at `path`
    data: Data = field(default_factory=Data)
    mapping: CentreMapping = field(default_factory=CentreMapping)
    for_training: bool = True  # if False, label, site and group are optional and no row is filtered
    photo_directory: Path | None = None  # for data.pairing = "class"
    is_private: bool = False  # if True, no row's values may depend on another row
    is_centre: bool = False  # if True, all rows are at one site, whatever a site column says
    is_descriptive: bool = False  # if True, missing values exclude no row
    requires_label: bool = True  # if False, the label is optional, unless data.label names it
    has_formula: bool = False  # if True, `data.covariates` are the columns of analysis.formula
    feature_table_paths: tuple[Path, ...] = ()  # joined to the table at `path`
    arrays: Sequence[np.ndarray] | None = None  # the image or scan of each `in_memory_table` row
    memo: dict[str, Any] = field(default_factory=dict, init=False, compare=False)  # for the reader

    @property
    def covariate_setting(self) -> str:
        """The setting in which the user named the covariates, for messages."""
        return "analysis.formula" if self.has_formula else "data.covariates"

    @property
    def origin(self) -> str:
        """The path or name that identifies the source in messages."""
        return str(self.path or self.name)

    @property
    def directory(self) -> Path:
        """The directory to which paths in the table are relative."""
        if self.path is None:
            return Path()
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def is_generated(self) -> bool:
        """Whether the data is synthetic."""
        return self.path is not None and (self.directory / GENERATED_MARKER_FILE).exists()

    @cached_property
    def unfiltered_table(self) -> Table:
        """The table, or the join of a directory's tables, in the study's names, codes and units."""
        if self.in_memory_table:
            table = self.in_memory_table
        elif Path(self.origin).is_dir():
            table = self._join_directory_tables()
        else:
            table = self.read_table(Path(self.origin))
        if self.feature_table_paths:
            table = self._join_tables(table, list(map(self.read_table, self.feature_table_paths)))
        table = prepare.rename_columns(table, self.mapping)
        mappings = {
            name: mapping
            for name, mapping in self.data.centres.items()
            if name != self.name and not self.is_centre
        }
        if self.for_training:
            site_mappings.require_mapped_sites(table, self.data, mappings)
        table = site_mappings.recode_site_values(table, self.data, mappings)
        table = prepare.harmonize_table(
            table, self.mapping, self.data, self.for_training, self.is_private
        )
        table = site_mappings.scale_site_values(table, self.data, mappings)
        return fill_person_level_values(table, self.data)

    @cached_property
    def row_mask(self) -> np.ndarray:
        """The mask of the rows of `unfiltered_table` that satisfy `data.keep`."""
        data = self.data if self.for_training else Data()
        return prepare.compute_keep_mask(self.unfiltered_table, data)

    @cached_property
    def table(self) -> Table:
        """The rows of `unfiltered_table` that satisfy `data.keep`."""
        table = self.unfiltered_table
        return table if self.row_mask.all() else table.select_rows(np.flatnonzero(self.row_mask))

    @property
    def selected_arrays(self) -> list[np.ndarray]:
        """The image or scan of each row of `table`."""
        return list(compress(self.arrays or (), self.row_mask))

    def read_table(self, path: Path) -> Table:
        """Read `path` in the text encoding that this centre's mapping or the study declares."""
        return read_table(path, self.mapping.text_encoding or self.data.text_encoding)

    def get_local_column_name(self, name: str | None) -> str | None:
        """Return this centre's name for the study's column `name`."""
        pairs = self.mapping.columns.items()
        return next((local_name for local_name, study_name in pairs if study_name == name), name)

    @property
    def local_label_name(self) -> str | None:
        """This centre's name for the label column, or None if no setting specifies it."""
        label = self.data.label
        return self.get_local_column_name(label or "class") if self.mapping.columns else label

    def _join_directory_tables(self) -> Table:
        """Join the tables directly in the directory, and those in its BIDS `phenotype/`."""
        paths = list_table_files(self.directory)
        if not 0 < len(paths) <= MAX_TABLE_COUNT:
            raise FedasdError(
                f"{self.origin}: contains {len(paths)} tables; expected 1 to {MAX_TABLE_COUNT}. "
                "Specify the path of one table, or set data.kind."
            )
        tables = [self.read_table(path) for path in paths]
        main_table = self._select_main_table(tables)
        other_tables = [table for table in tables if table is not main_table]
        return self._join_tables(main_table, other_tables) if other_tables else main_table

    def _select_main_table(self, tables: list[Table]) -> Table:
        """Return the table that lists the persons: the labelled one, or the one with most ids.

        FreeSurfer's tables have no id column by name, and so are never preferred.
        """
        id_name = self.get_local_column_name(self.data.id)
        tables = [
            table
            for table in tables
            if match_id_names(table) or (id_name and table.match_columns(id_name))
        ] or tables
        labelled = [table for table in tables if find_label_column(table, self.local_label_name)]
        if len(labelled) > 1:
            raise FedasdError(
                f"{labelled[0].origin} and {labelled[1].origin} both have a label column. If they "
                "belong to two centres, pass --data once for each; otherwise remove one column."
            )
        return max(
            labelled or tables,
            key=lambda table: (len(find_id_column(table, id_name).values), -len(table)),
        )

    def _join_tables(self, main_table: Table, other_tables: list[Table]) -> Table:
        """Join the tables, which still have this centre's column names."""
        local_names = {"label": self.local_label_name}
        for role in ("id", "site", "visit"):
            name = getattr(self.data, role)
            is_renamed = (name or role) in self.mapping.columns.values()
            local_names[role] = self.get_local_column_name(name or role) if is_renamed else name
        local_data = self.data.model_copy(update=local_names)
        return join_tables(self.origin, main_table, other_tables, local_data)


def list_table_files(directory: Path) -> list[Path]:
    """Return the tables in `directory` and its `phenotype/`, without documentation files."""
    return [
        path
        for path in sorted([*directory.iterdir(), *directory.glob(f"{BIDS_PHENOTYPE_DIRECTORY}/*")])
        if path.suffix.lower() in (*TEXT_SUFFIXES, *BINARY_SUFFIXES)
        and not path.name.upper().startswith((".", "~$", "README", "LICENSE", "GENERATED"))
        and path.is_file()
    ]


def list_files_recursively(directory: Path) -> list[Path]:
    """Return files in sorted order, skipping hidden files, Office lock files and symlink loops."""
    paths = []
    for parent_name, subdirectory_names, file_names in os.walk(directory, followlinks=True):
        parent = Path(parent_name)
        subdirectory_names[:] = [
            name
            for name in sorted(subdirectory_names)
            if not name.startswith((".", "__MACOSX"))
            and not parent.resolve().is_relative_to((parent / name).resolve())
        ]
        paths += [parent / name for name in sorted(file_names) if not name.startswith((".", "~$"))]
    return paths


def create_sources(data: Any) -> list[Source]:
    """Create sources from a path, DataFrame or array pair, or a list or dict of one per centre."""
    if isinstance(data, Mapping):
        sources = [_create_source(part, str(name)) for name, part in data.items()]
    elif isinstance(data, list | tuple) and not (is_array_pair(data) or is_array_stack(data)):
        sources = [
            _create_source(part, None, f"centre {number}") for number, part in enumerate(data, 1)
        ]
    else:
        sources = [_create_source(data, None)]
    if not sources:
        raise FedasdError("No data was specified. Pass a file, a directory or a DataFrame.")
    if len({source.name for source in sources}) < len(sources):
        raise FedasdError(
            "Two data sources have the same name. Name each centre, as in --data north=PATH."
        )
    return sources


def configure_sources(
    sources: list[Source], data: Data, study: Study | None = None
) -> list[Source]:
    """Attach the `data` settings, each centre's mapping, and what `study` requires of the rows."""
    study = study or Study()
    if data.pairing == "class" and sources[0].for_training:
        directories = [source for source in sources if source.path and source.path.is_dir()]
        tables = [source for source in sources if source not in directories]
        if len(tables) != 1 or len(directories) != 1:
            raise FedasdError(
                "data.pairing='class' requires one table and one photo directory. Pass "
                "--data TABLE --data DIRECTORY."
            )
        sources = [replace(tables[0], photo_directory=directories[0].path)]
    if data.kind in ("questionnaire", "merged") and any(source.arrays for source in sources):
        raise FedasdError(
            f"data.kind={data.kind!r} requires a table, but X has more than two axes. Use a study "
            "of photos or scans, such as 'facial' or 'abide', or flatten each row of X."
        )
    source_names = [source.name for source in sources]
    # Otherwise `Source.unfiltered_table` looks for the names in its site column.
    has_no_site_column = len(sources) > 1 or (data.kind == "photos" and not data.site)
    for name in data.centres:
        if name not in source_names and sources[0].for_training and has_no_site_column:
            raise FedasdError(
                f"data.centres.{name}: no data source has that name. Pass --data {name}=PATH."
                + format_suggestion(name, source_names)
            )
    return [
        replace(
            source,
            data=data,
            mapping=data.centres.get(source.name, source.mapping),
            is_private=study.requires_declared_ranges,
            is_centre=source.is_centre or len(sources) > 1,
            is_descriptive=study.is_descriptive,
            requires_label=study.requires_label,
            has_formula=study.analysis.formula is not None,
        )
        for source in sources
    ]


def _create_source(data: Any, name: str | None, default_name: str = "the table") -> Source:
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if not path.exists() and name is None and "=" in str(data):
            name, _, path_text = str(data).partition("=")
            path = Path(path_text).expanduser()
        if not path.exists():
            raise FedasdError(f"{path}: no such file or directory. Check the path.")
        return Source(name or path.resolve().stem, path)
    name = name or default_name
    table, arrays = convert_data(name, data)
    return Source(name, None, table, arrays=arrays)
