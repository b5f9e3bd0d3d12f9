"""Study files: parsing, overrides, sweep expansion and serialization to TOML."""

import tomllib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from fedasd.errors import FedasdError, format_suggestion
from fedasd.plugins import Plugins
from fedasd.study.analysis_settings import is_setting_used
from fedasd.study.applicability import NON_PRIVATE_KEYS, TRAINING_KEYS, require_effect
from fedasd.study.settings import NO_COLUMN, Settings, parse_list
from fedasd.study.study import Study

BUILT_IN_DIRECTORY = Path(__file__).parents[1] / "studies"
CLIENTS_KEY = "federation.clients"
PARTITION_KEY = "federation.partition"
EPSILON_KEY = "privacy.epsilon"
FORMULA_KEY = "analysis.formula"
# Dropped at the point with real sites, in a sweep that also has client counts.
PARTITIONING_KEYS = (PARTITION_KEY, "federation.feature_skew", "federation.label_flip")
DEFAULT_CLIENT_COUNTS = [3, 10, 50]
MAX_POINTS = 1000

ClientCounts = str | int | Sequence[int | str] | None


@dataclass(frozen=True)
class Sweep:
    """A study expanded to one point for each combination of its swept values."""

    name: str
    swept: dict[str, list[Any]]  # dotted key -> values
    points: tuple[Study, ...]
    model_file: Path | None = None  # the saved model that the sweep validates

    def replace_points(self, points: Iterable[Study]) -> "Sweep":
        """Return a copy with other `points`, such as ones whose data settings are resolved."""
        return replace(self, points=tuple(points))

    def to_toml(self) -> str:
        """Return a study file that expands to `points`: their shared settings and the sweep."""
        first_point, *other_points = (
            _flatten_settings(point.model_dump(mode="json", exclude_none=True))
            for point in self.points
        )
        shared_settings = {
            key: value
            for key, value in first_point.items()
            if key not in self.swept and all(point.get(key) == value for point in other_points)
        }
        sweep_table = {format_inline_toml(key): values for key, values in self.swept.items()}
        lines = []
        for name, section in (_nest_settings(shared_settings) | {"sweep": sweep_table}).items():
            if not isinstance(section, dict):
                lines.append(f"{name} = {format_inline_toml(section)}")
            elif section:
                lines += ["", f"[{name}]"]
                lines += [f"{key} = {format_inline_toml(value)}" for key, value in section.items()]
        return "\n".join([*lines, ""])


def list_built_in_studies() -> list[str]:
    """Return the sorted names of the built-in studies."""
    return sorted(path.stem for path in BUILT_IN_DIRECTORY.glob("*.toml"))


@cache
def list_setting_keys() -> list[str]:
    """Return the dotted key of every setting."""
    keys = []
    for name, field in Study.model_fields.items():
        section = field.annotation
        if isinstance(section, type) and issubclass(section, Settings):
            keys += [f"{name}.{key}" for key in section.model_fields]
        else:
            keys.append(name)
    return keys


def get_setting(study: Study, key: str) -> Any:
    """Return the value of the dotted `key`, such as `training.rounds`."""
    value: Any = study
    for part in key.split(".", 2):
        value = value[part] if isinstance(value, dict) else getattr(value, part)
    return value


def find_differing_keys(first: Study, second: Study) -> list[str]:
    """Return the keys of the settings whose values differ between two studies."""
    return [
        key for key in list_setting_keys() if get_setting(first, key) != get_setting(second, key)
    ]


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` assignments. A value that is not valid TOML is taken as a string."""
    overrides = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise FedasdError(
                f"--set {assignment}: expected KEY=VALUE, such as training.rounds=10."
            )
        try:
            overrides[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[key.strip()] = text.strip()
    return overrides


def format_inline_toml(value: Any) -> str:
    """Format `value` as single-line TOML."""
    value = value.model_dump() if hasattr(value, "model_dump") else value
    if isinstance(value, dict):
        pairs = (" = ".join(map(format_inline_toml, pair)) for pair in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(format_inline_toml, value)) + "]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").strip()


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`. A syntax or encoding error names the file."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise FedasdError(f"{path}: not valid TOML in UTF-8 ({error}). Correct the file.") from None


def load_sweep(
    study: str | Path,
    overrides: dict[str, Any] | None = None,
    clients: ClientCounts = None,
    has_multiple_centres: bool = False,
    plugins: Plugins | None = None,
    content: dict[str, Any] | None = None,
) -> Sweep:
    """Load a study file or a built-in study, apply `overrides` and `clients`, and expand it.

    If `content` is not None, it replaces the parsed content of the file.
    """
    path = _locate_study(study)
    content = read_toml(path) if content is None else dict(content)
    if not isinstance(sweep_table := content.pop("sweep", {}), dict):
        raise FedasdError(f"{study}: sweep must be a [sweep] table that maps settings to lists.")
    fixed, swept = _flatten_settings(content), _flatten_settings(sweep_table)
    overrides = dict(overrides or {})
    if clients is not None:
        overrides[f"sweep.{CLIENTS_KEY}"] = _parse_client_counts(clients)
    if {EPSILON_KEY, f"sweep.{EPSILON_KEY}"} & overrides.keys():
        _remove_non_private_settings(fixed, swept)
    if overrides.get("data.split"):  # it replaces the file's resampling
        fixed.pop("evaluation.scheme", None)
    if {FORMULA_KEY, f"sweep.{FORMULA_KEY}"} & overrides.keys():  # it replaces the file's model
        fixed.pop("data.covariates", None)
    plugins = plugins or Plugins()
    if kind := overrides.get("analysis.kind"):  # the file may sweep settings of another analysis
        unused_keys = [key for key in TRAINING_KEYS if not is_setting_used(key, str(kind), plugins)]
        swept = {key: values for key, values in swept.items() if key not in unused_keys}
    _apply_overrides(fixed, swept, overrides)
    uses_real_sites = _uses_real_sites(fixed, has_multiple_centres, plugins)
    if CLIENTS_KEY not in fixed | swept and not uses_real_sites:
        swept[CLIENTS_KEY] = DEFAULT_CLIENT_COUNTS
    # The client count is the outermost loop.
    swept = dict(sorted(swept.items(), key=lambda item: item[0] != CLIENTS_KEY))
    _check_keys(str(study), fixed, swept)
    points: dict[str, Study] = {}
    for values in product(*swept.values()):
        settings = fixed | dict(zip(swept, values, strict=True))
        if settings.get(CLIENTS_KEY) == "sites" and len(swept.get(CLIENTS_KEY, ())) > 1:
            settings = {key: settings[key] for key in settings if key not in PARTITIONING_KEYS}
        point = _build_study(str(study), settings)
        points.setdefault(point.digest, point.attach_plugins(plugins))
    return Sweep(path.stem, swept, tuple(points.values()))


def require_effective_settings(study: str | Path, overrides: dict[str, Any], sweep: Sweep) -> None:
    """Raise an error for a user-specified setting that applies to no point of `sweep`.

    Every override is checked. A setting in the study file is checked only if it differs from its
    default, and may instead apply to a point of the file without overrides. Built-in studies, model
    files and a run directory's study.toml are exempt, because the user did not write them.
    """
    require_effect(str(study), (key.removeprefix("sweep.") for key in overrides), sweep.points)
    path = _locate_study(study)
    is_run_output = path.name == "study.toml" and path.with_name("run.json").exists()
    if path.parent == BUILT_IN_DIRECTORY or is_run_output or sweep.model_file:
        return
    points = list(sweep.points)
    with suppress(FedasdError):  # the file may be valid only with its overrides
        points += load_sweep(study, plugins=points[0].plugins).points
    non_default_keys = dict.fromkeys(
        key for point in points for key in find_differing_keys(point, point.reset_to_defaults())
    )
    require_effect(str(study), non_default_keys, points)


def format_validation_error(error: ValidationError) -> str:
    """Format the first failure in `error` as one line that starts with its dotted key."""
    failure = error.errors()[0]
    # pydantic also lists the branch of a union that failed, as in `constrained-int`.
    key = ".".join(part for part in map(str, failure["loc"]) if "[" not in part and "-" not in part)
    message = failure["msg"].removeprefix("Value error, ")
    message = message.replace("Extra inputs are not permitted", "unknown")
    return f"{key}: {message}." if key else f"{message}."


def _locate_study(study: str | Path) -> Path:
    if Path(study).is_file():
        return Path(study)
    names = list_built_in_studies()
    if str(study) in names:
        return BUILT_IN_DIRECTORY / f"{study}.toml"
    hint = format_suggestion(str(study), names)
    raise FedasdError(
        f"{study}: no such study. Specify a TOML file or one of {', '.join(names)}.{hint}"
    )


def _parse_client_counts(clients: ClientCounts) -> list[int | str]:
    parts = clients if isinstance(clients, list | tuple | range) else str(clients).split(",")
    tokens = [str(part).strip() for part in parts]
    if not all(token.isdecimal() or token == "sites" for token in tokens):
        raise FedasdError(f"--clients {clients}: expected counts such as 3,10,50, or 'sites'.")
    return [int(token) if token.isdecimal() else token for token in dict.fromkeys(tokens)]


def _uses_real_sites(fixed: dict[str, Any], has_multiple_centres: bool, plugins: Plugins) -> bool:
    """Return whether `federation.clients` defaults to the data's sites instead of to counts."""
    if PARTITION_KEY in fixed:
        return fixed[PARTITION_KEY] == "sites"
    # Only a model's results are compared across client counts.
    has_model = is_setting_used("model.kind", str(fixed.get("analysis.kind", "predict")), plugins)
    return has_multiple_centres or fixed.get("data.site", NO_COLUMN) != NO_COLUMN or not has_model


def _remove_non_private_settings(fixed: dict[str, Any], swept: dict[str, Any]) -> None:
    """Remove a file's training sweeps and cross-validation: a private study fits one model."""
    for key in NON_PRIVATE_KEYS:
        swept.pop(key, None)
    for key, default in (("evaluation.scheme", "kfold"), ("training.method", "exact")):
        if fixed.get(key) == default:
            del fixed[key]


def _apply_overrides(
    fixed: dict[str, Any], swept: dict[str, Any], overrides: dict[str, Any]
) -> None:
    """Update the `fixed` and `swept` settings in place."""
    # Clients and partition constrain each other, so overriding one drops the file's other.
    fixed_counts = [overrides[CLIENTS_KEY]] if CLIENTS_KEY in overrides else []
    client_counts = overrides.get(f"sweep.{CLIENTS_KEY}", fixed_counts)
    if client_counts and (fixed.get(PARTITION_KEY) == "sites" or client_counts == ["sites"]):
        fixed.pop(PARTITION_KEY, None)
    is_site_partition = overrides.get(PARTITION_KEY) == "sites"
    if PARTITION_KEY in overrides and is_site_partition != (fixed.get(CLIENTS_KEY) == "sites"):
        fixed.pop(CLIENTS_KEY, None)
        if is_site_partition:
            swept.pop(CLIENTS_KEY, None)
    for override_key, value in overrides.items():
        key = override_key.removeprefix("sweep.")
        if key != override_key or key in swept:
            fixed.pop(key, None)
            if isinstance(value, str) and value.startswith("["):  # the shell removed its quotes
                value = parse_list(value)
            swept[key] = list(value) if isinstance(value, list | tuple) and value else [value]
        else:
            fixed[key] = value


def _check_keys(origin: str, fixed: dict[str, Any], swept: dict[str, Any]) -> None:
    valid_keys = list_setting_keys()
    for key in [*fixed, *swept]:
        if ".".join(key.split(".")[:2]) not in valid_keys:
            hint = format_suggestion(key, valid_keys) or " See docs/settings.md."
            raise FedasdError(f"{origin}: unknown setting {key!r}.{hint}")
    for key, values in swept.items():
        if not isinstance(values, list) or not values:
            raise FedasdError(f"{origin}: sweep.{key} must be a list of one or more values.")
    if (point_count := prod(map(len, swept.values()))) > MAX_POINTS:
        raise FedasdError(
            f"{origin}: the sweep has {point_count} points; the limit is {MAX_POINTS}. Split it."
        )


def _build_study(origin: str, settings: dict[str, Any]) -> Study:
    try:
        return Study.model_validate(_nest_settings(settings))
    except ValidationError as error:
        raise FedasdError(f"{origin}: {format_validation_error(error)}") from None


def _flatten_settings(content: dict[str, Any]) -> dict[str, Any]:
    """Key each setting by `section.key`. Deeper tables, such as `data.categories`, stay values."""
    flat_settings: dict[str, Any] = {}
    for name, section in content.items():
        if isinstance(section, dict) and "." not in name:
            flat_settings |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            flat_settings[name] = section
    return flat_settings


def _nest_settings(flat_settings: dict[str, Any]) -> dict[str, Any]:
    """Convert dotted keys to nested dictionaries, without modifying the input's dictionaries."""
    nested_settings: dict[str, Any] = {}
    for key, value in flat_settings.items():
        *table_names, leaf_name = key.split(".")
        parent = nested_settings
        for table_name in table_names:
            child = parent.get(table_name)
            parent[table_name] = dict(child) if isinstance(child, dict) else {}
            parent = parent[table_name]
        parent[leaf_name] = value
    return nested_settings
