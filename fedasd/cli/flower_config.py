"""The run config of `flwr run .`, whose keys and defaults are in pyproject.toml."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedasd.data import generated
from fedasd.errors import FedasdError
from fedasd.study import files

ROUNDS_KEY = "training.rounds"


@dataclass(frozen=True)
class RunConfig:
    """The arguments of `fedasd.run` that a Flower run config specifies."""

    study: str
    data_paths: list[str]
    clients: str | None
    settings: dict[str, Any]
    plugin_paths: list[str]
    output_directory: str | None
    has_report: bool

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "RunConfig":
        """Parse and validate `values`, which is Flower's `Context.run_config`."""
        data_paths, plugin_paths, assignments = (
            list(filter(None, str(values[key]).split(";"))) for key in ("data", "plugins", "set")
        )
        study, output_directory = str(values["study"]), str(values["out"])
        _require_absolute_paths("study", [] if study in files.list_built_in_studies() else [study])
        _require_absolute_paths("data", data_paths)
        _require_absolute_paths("plugins", plugin_paths)
        _require_absolute_paths("out", [output_directory] if output_directory else [])
        settings = files.parse_overrides(assignments)
        if round_count := values["num-server-rounds"]:
            if ROUNDS_KEY in settings:
                raise FedasdError(
                    f"`num-server-rounds` and `set` both specify {ROUNDS_KEY}. Remove one."
                )
            settings[ROUNDS_KEY] = round_count
        return cls(
            study=study,
            data_paths=data_paths,
            clients=str(values["clients"]) or None,
            settings=settings,
            plugin_paths=plugin_paths,
            output_directory=output_directory or None,
            has_report=bool(values["report"]),
        )

    @contextmanager
    def open_data(self) -> Iterator[list[str]]:
        """Yield `data_paths` or, if it is empty, the path of temporary generated data."""
        if self.data_paths:
            yield self.data_paths
            return
        with TemporaryDirectory() as directory:
            generated.write_datasets(Path(directory))
            relative_path = generated.DATA_PATHS.get(self.study, "questionnaire.csv")
            yield [f"generated={directory}/{relative_path}"]


def _require_absolute_paths(key: str, values: list[str]) -> None:
    """Raise unless each of `values` is an absolute path, optionally after a centre's `NAME=`."""
    for value in values:
        if not (Path(value).is_absolute() or Path(value.partition("=")[2]).is_absolute()):
            alternative = " or the name of a built-in study" if key == "study" else ""
            raise FedasdError(
                f"{key}={value!r}: expected an absolute path{alternative}. The app runs in the "
                "working directory of Flower's SuperLink, which may not be the current one."
            )
