"""`fedasd compare`: one table and one figure from several run directories."""

import os
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from fedasd.analyses.prediction.comparison import Comparison
from fedasd.errors import FedasdError, escape_control_characters
from fedasd.runs import tables
from fedasd.runs.api import Run

if TYPE_CHECKING:
    import pandas as pd

TABLE_FILENAME = "comparison.csv"

RunSources = Iterable[Run | str | Path]


def compare(
    runs: RunSources, *, arms: Iterable[str] = (), out: str | Path | None = None
) -> "pd.DataFrame":
    """Return one row for each run, setting and arm, and write it with a figure to any `out`."""
    import pandas as pd

    comparison = load_comparison(runs, arms)
    if out is not None:
        write_comparison(comparison, Path(out).expanduser())
    return pd.DataFrame(comparison.build_rows())


def load_comparison(runs: RunSources, arms: Iterable[str] = ()) -> Comparison:
    """Load `runs`, named by their base names or, if those collide, by their relative paths."""
    runs = [runs] if isinstance(runs, Run | str | Path) else runs
    directories = (run.folder if isinstance(run, Run) else Path(run).expanduser() for run in runs)
    records = {directory.resolve(): Run(directory).record for directory in directories}
    if not records:
        raise FedasdError("`runs` is empty. Pass at least one run directory to compare.")
    names = [directory.name for directory in records]
    if len(set(names)) < len(names):
        common_path = os.path.commonpath(list(records))
        names = [directory.relative_to(common_path).as_posix() for directory in records]
    records_by_name = dict(
        zip(map(escape_control_characters, names), records.values(), strict=True)
    )
    return Comparison(records_by_name, (arms,) if isinstance(arms, str) else tuple(arms))


def get_default_directory(comparison: Comparison) -> Path:
    """Return a directory under runs/ that is named by a hash of the comparison's rows."""
    digest = sha256(repr(comparison.build_rows()).encode()).hexdigest()
    return Path("runs", f"comparison-{digest[:8]}")


def write_comparison(comparison: Comparison, output_directory: Path) -> None:
    """Write the table and figure. They may overwrite an earlier comparison, but no other file."""
    from fedasd.report.style import open_figure

    figure, table_path = comparison.build_figure(), output_directory / TABLE_FILENAME
    has_comparison = table_path.is_file() and table_path.read_bytes().startswith(b"run,")
    if any(output_directory.glob(f"{figure.name}.*")) and not has_comparison:
        raise FedasdError(
            f"{output_directory}: holds other files named {figure.name}. Pass a different --out."
        )
    output_directory.mkdir(parents=True, exist_ok=True)
    tables.write_csv(table_path, comparison.build_rows())
    footnotes = [*map(escape_control_characters, comparison.warnings), figure.caption]
    with open_figure(output_directory / figure.name, footnotes, *figure.size) as canvas:
        figure.draw(canvas.add_subplot())
