"""The schema of centre.toml, and the creation of a centre directory."""

from pathlib import Path
from typing import Annotated, Any

import tomlkit
from pydantic import Field, field_validator

from fedasd.deploy import keys
from fedasd.errors import FedasdError
from fedasd.study import CentreMapping, Settings
from fedasd.study.settings import make_optional_field

SETTINGS_FILE = "centre.toml"
PEERS_DIRECTORY = "peers"
# Changing these does not invalidate an approval. Each is either checked again in every run, or
# enters the fingerprint in another form.
FINGERPRINT_EXCLUDED_SETTINGS = {
    "accept",
    "data",
    "coordinator",
    "allow_exact_sums",
    "privacy_budget",
    "keep_days",
    "on_proposal",
    "publish_budget",
}
SETTINGS_TEMPLATE = """\
name = ""
coordinator = ""
privacy_budget = 8           # the maximum total ε per person, over all private studies
allow_exact_sums = false     # allow studies without privacy.epsilon; read docs/privacy.md first
fewest_people = 20           # reject a study with fewer usable people
publish_own_figures = false  # release this centre's own metrics to the coordinator
publish_budget = false       # let the coordinator see the remaining privacy budget
allow_partial_sums = false   # allow held-out sites, client fractions, SCAFFOLD and mixed models
keep_days = 30               # delete a run's scores and replies after this many idle days
# plugins = ["shallow.py"]   # the only plug-in files that this centre loads
# on_proposal = ["notify.sh"]  # a program and its arguments; each new proposal's id is appended

# One table per data set, under the name that the consortium uses. Paths are relative to this file.
# [data.example]
# path = "questionnaires.csv"
# columns = { Diagnose = "class" }
# codes = { class = { A = "yes", K = "no" } }
"""


class DatasetSettings(CentreMapping):
    """A [data.NAME] table: the path of a file or directory, and its column mapping."""

    path: str

    @property
    def mapping(self) -> CentreMapping:
        """The column mapping, without `path`."""
        return CentreMapping(**self.model_dump(exclude={"path"}))


class AcceptEntry(CentreMapping):
    """An [[accept]] entry: a study, the path of the centre's data, and its column mapping."""

    study: str
    data: str
    set: dict[str, Any] = Field(default_factory=dict)  # the coordinator's --set overrides
    centres: tuple[str, ...] = ()  # empty means all peers

    @property
    def dataset(self) -> DatasetSettings:
        """The equivalent [data.NAME] table."""
        mapping = self.model_dump(include=set(CentreMapping.model_fields))
        return DatasetSettings(path=self.data, **mapping)


class CentreSettings(Settings):
    """The content of centre.toml. Field names and order are hashed into approvals."""

    name: Annotated[str, Field(pattern=keys.CENTRE_NAME_PATTERN)]
    coordinator: Annotated[str, Field(pattern=r"^[\w.\[\]:-]+:\d+$")]
    fewest_people: Annotated[int, Field(ge=5)] = 20
    publish_own_figures: bool = False
    allow_partial_sums: bool = False
    allow_exact_sums: bool = False
    privacy_budget: Annotated[float, Field(ge=0.01, le=500)] = 8.0
    plugins: tuple[str, ...] = make_optional_field(())
    keep_days: Annotated[float, Field(gt=0, le=3650)] = 30.0
    data: dict[str, DatasetSettings] = Field(default_factory=dict)
    accept: tuple[AcceptEntry, ...] = ()
    on_proposal: tuple[str, ...] = make_optional_field(())  # a program and its arguments
    publish_budget: bool = make_optional_field(False)

    @field_validator("on_proposal", mode="before")
    @classmethod
    def _parse_command(cls, value: Any) -> Any:
        """Treat a string as the program's path. It is never split or passed to a shell."""
        return (value,) if isinstance(value, str) else value


def create_centre_directory(
    directory: Path,
    name: str,
    coordinator_address: str,
    dataset_paths: dict[str, Path] | None = None,
) -> Path:
    """Write a new centre's key, card and centre.toml, and return the card's path."""
    if (directory / keys.NODE_KEY_FILE).exists() or (directory / SETTINGS_FILE).exists():
        raise FedasdError(
            f"{directory}: already contains a centre's keys, which are never overwritten. "
            "Specify another directory."
        )
    if not coordinator_address.rpartition(":")[2].isdecimal():
        raise FedasdError(f"--coordinator {coordinator_address}: expected HOST:PORT.")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    (directory / PEERS_DIRECTORY).mkdir(exist_ok=True)
    card_path = keys.generate_centre_keys(directory, name)

    document = tomlkit.parse(SETTINGS_TEMPLATE)
    document["name"] = name
    document["coordinator"] = coordinator_address
    if dataset_paths:
        document["data"] = {
            dataset_name: {"path": str(path.resolve())}
            for dataset_name, path in dataset_paths.items()
        }
    (directory / SETTINGS_FILE).write_text(tomlkit.dumps(document), encoding="utf-8")
    return card_path
