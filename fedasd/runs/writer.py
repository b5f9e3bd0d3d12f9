"""Resumable writing of a run directory, whose results are visible only once they are complete."""

import json
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pydantic_core
from filelock import FileLock, Timeout

from fedasd import __version__
from fedasd.analyses.analysis import load_analysis
from fedasd.analyses.document import Point, Row
from fedasd.analyses.guarantee import WEIGHT_TABLES, has_guarantee, has_sensitive_weights
from fedasd.errors import FedasdError
from fedasd.runs import tables
from fedasd.runs.migrations import RUN_FORMAT
from fedasd.runs.model_file import SavedModel, get_model_filename
from fedasd.runs.progress import Progress
from fedasd.runs.run_directory import RECORD_FILENAME, RunDirectory
from fedasd.storage import DirectoryStore, FitCheckpoint, SharedDirectoryStore, write_atomically
from fedasd.study import Study
from fedasd.study.files import Sweep, get_setting

RESERVED_NAMES = (RECORD_FILENAME, "study.toml", "models", "figures", "report.html", "results.csv")
RUN_ID_FILENAME = "run-id"
RECORDED_PACKAGES = ("flwr", "numpy", "ray", "scikit-learn", "torch")


class RunWriter:
    """A run in progress. Its state is in `.unfinished/IDENTITY`, where a later attempt finds it."""

    def __init__(
        self,
        output_directory: str | Path | None,
        sweep: Sweep,
        checksums: list[str],
        extra_identity: object = None,
    ) -> None:
        """Derive the run's identity. `extra_identity` is any other JSON that affects results."""
        self._sweep, self._checksums, self._plugins = sweep, checksums, sweep.points[0].plugins
        study_digests = [study.digest for study in sweep.points]
        identity = [__version__, study_digests, checksums, self._plugins.digests, extra_identity]
        self._identity = sha256(json.dumps(identity).encode()).hexdigest()[:16]
        self._output_directory = (
            Path(output_directory).expanduser()
            if output_directory
            else Path("runs", f"{sweep.name}-{self._identity[:8]}")
        )
        self._unfinished_directory = self._output_directory / ".unfinished"
        self._work_directory = self._unfinished_directory / self._identity
        self._staging_directory = self._work_directory / "staged"

    @contextmanager
    def lock_directory(self) -> Iterator["RunWriter"]:
        """Lock the output directory. On exit, clean up unless there is progress to resume."""
        self._require_no_other_results()
        is_new = not self._output_directory.exists()
        self._unfinished_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock = FileLock(self._unfinished_directory / "lock").acquire(timeout=0)
        except Timeout:
            raise FedasdError(
                f"{self._output_directory}: another run is writing here. Wait for it to finish, or "
                "pass a different --out."
            ) from None
        try:
            with lock:
                (self._staging_directory / "models").mkdir(parents=True, exist_ok=True)
                yield self
        finally:
            if not self._has_resumable_state():
                shutil.rmtree(self._unfinished_directory, ignore_errors=True)
                if is_new:
                    with suppress(OSError):
                        self._output_directory.rmdir()

    @property
    def work_directory(self) -> Path:
        """The directory of all state from which the run can resume."""
        return self._work_directory

    def get_run_id(self) -> str:
        """Return a random id, which is stored so that a resumed run has the same one."""
        path = self._work_directory / RUN_ID_FILENAME
        if not path.exists() or not path.stat().st_size:
            write_atomically(path, secrets.token_hex(16).encode(), durable=True)
        return path.read_text()

    def mark_step_completed(self, step: str) -> None:
        """Record that `step` is complete, so that a resumed run skips it."""
        write_atomically(self._work_directory / step, b"", durable=True)

    def is_step_completed(self, step: str) -> bool:
        """Return whether this attempt or an earlier one marked `step` as complete."""
        return (self._work_directory / step).exists()

    def open_checkpoints(self, point_number: int) -> DirectoryStore:
        """Return the checkpoint store of one sweep point."""
        return DirectoryStore(self._get_checkpoint_directory(point_number))

    def open_site_checkpoints(self) -> SharedDirectoryStore:
        """Return the store in which simulated sites checkpoint their long fits."""
        return SharedDirectoryStore(self._work_directory / "site-checkpoints")

    def has_point(self, point_number: int) -> bool:
        """Return whether the sweep point's result and model are saved and intact."""
        try:
            self.load_model(point_number)
        except (FileNotFoundError, ValueError, FedasdError):
            return False
        return True

    def load_model(self, point_number: int) -> SavedModel | None:
        """Load a finished point's model, or return None if its analysis produced none."""
        filename = self._load_point(point_number)["model"]
        return SavedModel.from_file(self._staging_directory / filename) if filename else None

    def save_point(
        self, point_number: int, study: Study, point: Point, model: SavedModel | None
    ) -> None:
        """Save a finished point's run.json entry and model, and delete its checkpoints."""
        model_filename = get_model_filename(point_number)
        if model:
            model = replace(model, is_sensitive=not has_guarantee(point))
            model.write_file(self._staging_directory / model_filename)
        metadata = {
            "model": model_filename if model else None,
            "swept": {key: get_setting(study, key) for key in self._sweep.swept},
            "study": study.model_dump(),
        }
        point = tables.convert_to_json(point | metadata)
        for name, rows in point["tables"].items():
            _validate_table(name, rows)
            point["tables"][name] = tables.add_sweep_columns(rows, point, point_number)
        write_atomically(self._get_point_path(point_number), tables.serialize_json(point))
        shutil.rmtree(self._get_checkpoint_directory(point_number), ignore_errors=True)

    def build_record(self) -> Row:
        """Return the content of run.json. Every point must be finished."""
        points = [self._load_point(number) for number in range(1, len(self._sweep.points) + 1)]
        sweep_tables = load_analysis(self._sweep.points[0]).build_sweep_tables(points)
        record = {
            "format": RUN_FORMAT,
            "name": self._sweep.name,
            "identity": self._identity,
            "versions": _get_package_versions(),
            "plugins": self._plugins.digests,
            "checksums": self._checksums,
            "tables": sweep_tables,
        }
        return tables.convert_to_json(record) | {"points": points}

    def publish_results(self, include_report: bool, progress: Progress) -> RunDirectory:
        """Write all outputs to the staging directory, then move them to the output directory."""
        self._write_staged_files()
        if include_report:
            progress.report_status("rendering the report")
            RunDirectory(self._staging_directory, self._plugins).write_report()
        self._require_no_other_results(*(path.name for path in self._staging_directory.iterdir()))
        try:
            self._move_staged_files()
        except KeyboardInterrupt:  # complete the move, so that no partial result remains
            self._move_staged_files()
            raise
        return RunDirectory(self._output_directory, self._plugins)

    def _write_staged_files(self) -> None:
        record, directory = self.build_record(), self._staging_directory
        is_sensitive = has_sensitive_weights(record["points"])
        content = tables.serialize_json(record)
        write_atomically(directory / RECORD_FILENAME, content, private=is_sensitive)
        resolved_studies = (Study.model_validate(point["study"]) for point in record["points"])
        study_toml = self._sweep.replace_points(resolved_studies).to_toml()
        write_atomically(directory / "study.toml", study_toml.encode(), private=False)
        for name, rows in tables.collect_tables(record).items():
            if rows:
                is_owner_only = is_sensitive and name in WEIGHT_TABLES
                path = directory / f"{name}.csv"
                tables.write_csv(path, tables.align_columns(rows), private=is_owner_only)

    def _move_staged_files(self) -> None:
        """Move run.json first, to claim the directory, and the tables and results.csv last."""

        def get_sort_key(path: Path) -> tuple[bool, ...]:
            return path.name != RECORD_FILENAME, path.suffix == ".csv", path.name == "results.csv"

        staged_paths = filter(Path.is_file, self._staging_directory.rglob("[!.]*"))
        for path in sorted(staged_paths, key=get_sort_key):
            destination = self._output_directory / path.relative_to(self._staging_directory)
            destination.parent.mkdir(exist_ok=True)
            path.replace(destination)
        for work_directory in self._unfinished_directory.iterdir():
            shutil.rmtree(work_directory, ignore_errors=True)

    def _require_no_other_results(self, *extra_names: str) -> None:
        """Raise if an output name is in use, unless by a run with the same identity."""
        directory = self._output_directory
        if directory.exists() and not directory.is_dir():
            raise FedasdError(f"{directory}: this is a file. Pass a directory as --out.")
        conflicts = [
            name for name in (*RESERVED_NAMES, *extra_names) if (directory / name).exists()
        ]
        if not conflicts:
            return
        with suppress(FedasdError):
            if RunDirectory(directory).record.get("identity") == self._identity:
                return
        raise FedasdError(
            f"{directory}: holds other results ({conflicts[0]}), which are never overwritten. "
            "Pass a different --out."
        )

    def _has_resumable_state(self) -> bool:
        return any(
            path.is_file() and not path.name.startswith(FitCheckpoint.RESULT_PREFIX)
            for path in self._unfinished_directory.glob("*/**/*")
        )

    def _get_checkpoint_directory(self, point_number: int) -> Path:
        return self._work_directory / f"checkpoints-{point_number}"

    def _get_point_path(self, point_number: int) -> Path:
        return self._work_directory / f"point-{point_number}.json"

    def _load_point(self, point_number: int) -> Point:
        return pydantic_core.from_json(self._get_point_path(point_number).read_bytes())


def delete_run_state(work_directory: Path, run_id: str) -> None:
    """Delete a `RunWriter.work_directory`, unless a later run than `run_id` now uses that path."""
    with suppress(FileNotFoundError):
        if (work_directory / RUN_ID_FILENAME).read_text() == run_id:
            shutil.rmtree(work_directory, ignore_errors=True)


def _validate_table(name: str, rows: object) -> None:
    """Raise unless `name` is a safe file name and `rows` is a list of dicts."""
    if not re.fullmatch(r"\w[\w-]*", name):
        raise FedasdError(f"The table {name!r} needs a name of letters and digits.")
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise FedasdError(f"The table {name!r} must be a DataFrame, or a list of dicts.")


def _get_package_versions() -> dict[str, str]:
    """Return the installed versions. Ray is absent on platforms without Flower's simulation."""
    versions = {"fedasd": __version__}
    for name in RECORDED_PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
