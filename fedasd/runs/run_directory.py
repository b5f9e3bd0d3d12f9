"""Read access to a finished run directory."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from fedasd.analyses.document import Row
from fedasd.errors import FedasdError, format_suggestion
from fedasd.plugins import Plugins
from fedasd.runs import tables
from fedasd.runs.migrations import RUN_FORMAT, migrate_record
from fedasd.runs.model_file import require_supported_format

if TYPE_CHECKING:
    import pandas as pd

RECORD_FILENAME = "run.json"
REQUIRED_RECORD_KEYS = {"name", "versions", "points"}
REQUIRED_POINT_KEYS = {"study", "tables", "notes", "cautions", "left_out"}
# Raised by code that reads valid JSON with an unexpected structure.
SCHEMA_ERRORS = (KeyError, IndexError, TypeError, AttributeError)


@dataclass(frozen=True)
class RunDirectory:
    """The record, tables and report of the run at the path `folder`."""

    folder: Path  # the manual documents this name
    plugins: Plugins = field(default_factory=Plugins)

    def __post_init__(self) -> None:
        object.__setattr__(self, "folder", Path(self.folder))

    @cached_property
    def record(self) -> Row:
        """The content of run.json, migrated to `RUN_FORMAT`."""
        path = self.folder / RECORD_FILENAME
        try:
            record = json.loads(path.read_text(encoding="utf-8"))
            require_supported_format(path, record["format"], RUN_FORMAT)
            record = migrate_record(record)
            if _has_required_keys(record):
                return record
        except (FileNotFoundError, NotADirectoryError):
            raise FedasdError(
                f"{self.folder}: not a finished run directory, since it has no {RECORD_FILENAME}. "
                "Pass the output directory of `fedasd run`."
            ) from None
        except (ValueError, *SCHEMA_ERRORS):
            pass
        raise self._build_corruption_error()

    def table(self, name: str) -> "pd.DataFrame":
        """Return the table `name` over all sweep points, as in NAME.csv."""
        import pandas as pd

        rows_by_table = tables.collect_tables(self.record)
        if name not in rows_by_table:
            raise FedasdError(
                f"{self.folder}: has no table {name!r}, only {', '.join(rows_by_table) or 'none'}."
                + format_suggestion(name, rows_by_table)
            )
        return pd.DataFrame(rows_by_table[name])

    @property
    def results(self) -> "pd.DataFrame":
        """One row for each sweep point and arm."""
        return self.table("results")

    @property
    def sites(self) -> "pd.DataFrame":
        """One row for each sweep point, client and arm."""
        return self.table("sites")

    @property
    def subgroups(self) -> "pd.DataFrame":
        """One row for each sweep point, and each sex and age band."""
        return self.table("subgroups")

    def write_report(self) -> Path:
        """Render the figures and report.html from the record, and return the report's path."""
        from fedasd.report.page import write_report

        try:
            return write_report(self.folder, self.record, self.plugins)
        except (ValidationError, *SCHEMA_ERRORS):
            if self.plugins.loaded:  # probably a bug in a plug-in, whose author needs the traceback
                raise
            raise self._build_corruption_error() from None

    def _build_corruption_error(self) -> FedasdError:
        return FedasdError(
            f"{self.folder / RECORD_FILENAME}: incomplete or damaged. Restore it from a backup, or "
            "run the study again."
        )


def _has_required_keys(record: Row) -> bool:
    return (
        record.keys() >= REQUIRED_RECORD_KEYS
        and bool(record["points"])
        and all(point.keys() >= REQUIRED_POINT_KEYS for point in record["points"])
    )
