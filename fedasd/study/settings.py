"""The sections of a study's settings, which docs/settings.md documents.

Field names and field order are stored data: they determine `Study.digest`.
"""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from fedasd.families import Binomial, Family, OutcomeName, get_family

MAX_CLIENTS = 5000
MAX_MASKED_CLIENTS = 200
MAX_CLASSES = 20
INNER_FOLD_COUNT = 3
NO_COLUMN = "none"  # as data.site or data.visit, it disables the recognition of that column
DEFAULT_DELTA = 1e-5
DEFAULT_PRIVATE_STEP_COUNT = 20
DEFAULT_LINEAR_RATE = 1.0
AUTO_THRESHOLD = "auto"  # DEFAULT_THRESHOLD, or the training prevalence if a class is rare
DEFAULT_THRESHOLD = 0.5
ADAPTIVE_METHODS = ("fedadam", "fedyogi", "fedadagrad")  # server_rate is their step size
ROBUST_METHODS = ("median", "trimmed-mean")  # they count each client once
METHODS_WITHOUT_SERVER_RATE = ("exact", "fedavg", "fedprox", "fedbn", "ditto", *ROBUST_METHODS)
BUILT_IN_METHODS = (*METHODS_WITHOUT_SERVER_RATE, *ADAPTIVE_METHODS, "fedavgm", "scaffold")

PositiveFloat = Annotated[float, Field(gt=0)]
Penalty = Annotated[float, Field(ge=0)]
Penalties = Annotated[tuple[Penalty, ...], Field(min_length=1, max_length=16)]
TableWeights = Annotated[tuple[PositiveFloat, ...], Field(max_length=8)]
PositiveInt = Annotated[int, Field(ge=1)]
InstrumentName = Literal["aq-10", "q-chat-10", "q-chat-25", "none"]
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]
OptionValue = bool | int | float | str
ClassWeights = Annotated[tuple[PositiveFloat, ...], Field(max_length=MAX_CLASSES)]


def _require_text_codec(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("expected a text encoding, such as 'utf-8' or 'cp1252'") from None
    return name


TextEncodingName = Annotated[str, AfterValidator(_require_text_codec)]


def make_optional_field(default: Any) -> Any:
    """Return a field that is serialized only when its value differs from `default`.

    An approval is keyed by the digest of the serialized settings. Declare every new setting with
    this function, so that approvals of studies that do not use it remain valid after an upgrade.
    """
    return Field(default, exclude_if=lambda value: value == default)


class Settings(BaseModel):
    """Base class of immutable settings that are validated on construction."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
    )


class CentreMapping(Settings):
    """The conversion of one centre's column names, codes and units to those of the study."""

    columns: dict[str, str] = {}  # centre column -> study column
    codes: dict[str, dict[str, str]] = {}  # study column -> centre code -> study code
    scale: dict[str, PositiveFloat] = make_optional_field({})  # study column -> multiplier
    text_encoding: TextEncodingName | None = make_optional_field(
        None
    )  # replaces data.text_encoding
    confirmed: tuple[str, ...] = make_optional_field(())  # study columns whose coding is correct

    @field_validator("confirmed", mode="before")
    @classmethod
    def _parse_name_list(cls, value: Any) -> Any:
        return parse_list(value)


class ValueLimits(Settings):
    """Inclusive bounds on a column's values, for `data.keep`."""

    min: float | None = make_optional_field(None)
    max: float | None = make_optional_field(None)


class AnalysisSettings(Settings):
    """The analysis that the study runs."""

    kind: Identifier = "predict"
    # The digest of the saved model to validate.
    model: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = make_optional_field(None)
    # Whether `describe` also gives Table 1 by site. None means yes, unless it would cost budget.
    by_site: bool | None = make_optional_field(None)
    # The right-hand side of the model, in lme4's syntax. `Study.formula` is its parsed form.
    formula: str | None = make_optional_field(None)


class Data(Settings):
    """The conversion of input files to rows, labels and features."""

    kind: Identifier = "questionnaire"
    label: str | None = None
    positive: str | None = None
    features: tuple[str, ...] | None = None
    categories: dict[str, tuple[str, ...]] = {}
    ranges: dict[str, tuple[float, float]] = {}
    id: str | None = None
    site: str | None = None
    group: str | None = None
    exclude: tuple[str, ...] = ()
    centres: dict[str, CentreMapping] = {}
    gaps: Literal["impute", "drop"] = "impute"
    encoding: Literal["indicators", "codes"] = "indicators"
    scaling: Literal["feature", "shared", "none"] = "feature"
    atlas: Identifier = "aal"
    connectivity: Literal["log", "pearson", "fisher-z"] = "log"
    photo: str | None = None
    align: bool | None = None
    size: Annotated[int, Field(ge=16, le=256)] = 48
    pairing: Literal["person", "class"] = "person"
    positive_folder: str | None = None
    caution: str | None = None
    missing: tuple[str, ...] | dict[str, tuple[str, ...]] = make_optional_field(())
    keep: dict[str, tuple[str, ...] | ValueLimits] = make_optional_field({})
    instrument: InstrumentName | None = make_optional_field(None)
    age_unit: Literal["years", "months"] | None = make_optional_field(None)
    entities: dict[str, str] = make_optional_field({})
    matrix: Literal["correlation", "covariance", "fisher-z"] | None = make_optional_field(None)
    orientation: Literal["time-by-region", "region-by-time"] | None = make_optional_field(None)
    outcome: OutcomeName = make_optional_field(Binomial.name)
    classes: Annotated[tuple[str, ...], Field(max_length=MAX_CLASSES)] = make_optional_field(())
    covariates: tuple[str, ...] = make_optional_field(())
    adjust: Literal["none", "regress", "combat"] = make_optional_field("none")
    networks: bool = make_optional_field(False)
    split: str | None = make_optional_field(None)
    id_scope: Literal["site", "study"] | None = make_optional_field(None)
    visit: str | None = make_optional_field(None)
    text_encoding: TextEncodingName | None = make_optional_field(None)
    reverse: tuple[str, ...] = make_optional_field(())

    @property
    def family(self) -> Family:
        """The loss, predictions and metrics for `outcome`."""
        return get_family(self.outcome, self.classes)

    @property
    def term_names(self) -> list[str]:
        """The design matrix's columns for `covariates`."""
        return [term for name in self.covariates for term in self.list_column_terms(name)]

    def list_column_terms(self, column: str) -> list[str]:
        """Return the indicators of a categorical `column` but the first, or else its own name."""
        indicators = [f"{column}={category}" for category in self.categories.get(column, ())[1:]]
        return indicators or [column]

    def is_recognised_sex(self, column: str) -> bool:
        """Return whether the covariate `column` is encoded as 1 for male and 0 for female."""
        is_declared = column in self.categories or column in self.ranges
        return column.casefold() == "sex" and not is_declared

    @field_validator("positive", mode="before")
    @classmethod
    def _convert_boolean_label(cls, value: Any) -> Any:
        return _to_cell_value(value)

    @field_validator("instrument", mode="before")
    @classmethod
    def _normalize_instrument_name(cls, value: Any) -> Any:
        names = {"aq10": "aq-10", "qchat10": "q-chat-10", "qchat25": "q-chat-25", "none": "none"}
        return names.get(str(value).lower().replace("-", ""), value) if value else value

    @field_validator("missing", mode="before")
    @classmethod
    def _parse_missing_codes(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {column: _to_cell_values(codes) for column, codes in value.items()}
        return _to_cell_values(value)

    @field_validator("keep", mode="before")
    @classmethod
    def _parse_keep_rules(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("expected a list of values or a table such as {min = 6} per column")
        return {
            column: ValueLimits(**rule) if isinstance(rule, dict) else _to_cell_values(rule)
            for column, rule in value.items()
        }

    @field_validator("features", "exclude", "classes", "covariates", "reverse", mode="before")
    @classmethod
    def _parse_name_list(cls, value: Any) -> Any:
        return parse_list(value)


class FederationSettings(Settings):
    """The partition of rows among clients, and the fraction of clients sampled in each round."""

    clients: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | Literal["sites"] = "sites"
    partition: Literal["iid", "dirichlet", "quantity", "sites"] = "sites"
    alpha: PositiveFloat = 0.5
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    dropout: Annotated[float, Field(ge=0, lt=1)] = make_optional_field(0.0)
    feature_skew: Annotated[float, Field(ge=0, le=100)] = make_optional_field(0.0)
    label_flip: Annotated[float, Field(ge=0, le=1)] = make_optional_field(0.0)  # of the clients

    @model_validator(mode="before")
    @classmethod
    def _resolve_partition(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        uses_real_sites = settings.get("clients", "sites") == "sites"
        settings = {"partition": "sites" if uses_real_sites else "iid", **settings}
        if uses_real_sites != (settings["partition"] == "sites"):
            raise ValueError(
                "partition='sites' requires clients='sites', and any other partition requires a "
                "client count"
            )
        return settings

    @property
    def is_sampled(self) -> bool:
        """Whether a round may include only a subset of the clients."""
        return self.fraction < 1 or self.dropout > 0

    @property
    def flipped_client_count(self) -> int:
        """The number of clients that train on flipped labels. A real site never does."""
        return 0 if self.clients == "sites" else round(self.label_flip * self.clients)


class Model(Settings):
    """The model architecture and its device. A plug-in's `build` receives this section."""

    kind: Identifier = "logistic"
    scale: PositiveFloat | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    # The hyperparameters of a plug-in model.
    options: dict[Identifier, OptionValue | tuple[OptionValue, ...]] = make_optional_field({})


class Training(Settings):
    """Training hyperparameters. `NETWORK_TRAINING_DEFAULTS` replaces the defaults for networks."""

    method: Identifier = "exact"
    penalty: Penalties = (1.0, 5.0, 25.0, 125.0)
    rounds: Annotated[int, Field(ge=1, le=100_000)] = 20
    epochs: PositiveInt = 5
    batch: Annotated[int, Field(ge=0)] = 0
    rate: PositiveFloat = DEFAULT_LINEAR_RATE
    optimizer: Literal["sgd", "adam"] = "sgd"
    weighting: Literal["samples", "equal"] = "samples"
    proximal: PositiveFloat = 0.01
    server_rate: PositiveFloat = 0.5
    table_weights: TableWeights = make_optional_field(())
    momentum: Annotated[float, Field(ge=0, lt=1)] = make_optional_field(0.9)
    personal_epochs: PositiveInt = make_optional_field(5)
    options: dict[Identifier, float] = make_optional_field({})  # for a plug-in strategy
    class_weights: Literal["balanced"] | ClassWeights = make_optional_field(())
    trim: Annotated[float, Field(gt=0, lt=0.5)] = make_optional_field(0.2)  # at each end

    @field_validator("class_weights", mode="before")
    @classmethod
    def _parse_class_weights(cls, value: Any) -> Any:
        return value if value == "balanced" else parse_list(value)

    @field_validator("penalty", "table_weights", mode="before")
    @classmethod
    def _parse_number_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, int | float) else parse_list(value)


class Augment(Settings):
    """Data augmentation by a GAN that each site trains locally."""

    samples: Annotated[int, Field(ge=0, le=1_000_000)] = 0
    weight: PositiveFloat = 1.0
    components: Annotated[int, Field(ge=0)] = 64
    scale: PositiveFloat = 0.02
    epochs: PositiveInt = 100
    rate: PositiveFloat = 1e-3


class Evaluation(Settings):
    """The resampling scheme, the decision threshold and the baselines."""

    scheme: Literal["kfold", "holdout", "leave-site-out", "train-site"] = "kfold"
    folds: Annotated[int, Field(ge=2, le=100)] = 10
    train_site: str | None = None
    baselines: tuple[str, ...] = ("pooled", "local")
    threshold: float | str = AUTO_THRESHOLD
    shuffle_labels: bool = False
    calibrate: bool | None = make_optional_field(None)
    site_terms: bool = make_optional_field(True)
    by_round: bool = make_optional_field(False)

    @field_validator("baselines", mode="before")
    @classmethod
    def _remove_duplicate_baselines(cls, value: Any) -> Any:
        value = parse_list(value)
        return list(dict.fromkeys(map(str, value))) if isinstance(value, list | tuple) else value

    @field_validator("threshold")
    @classmethod
    def _parse_threshold(cls, value: float | str) -> float | str:
        if value == AUTO_THRESHOLD:
            return value
        fraction = str(value).removeprefix("sensitivity:")
        if not (fraction.replace(".", "", 1).isdecimal() and 0 < float(fraction) < 1):
            raise ValueError(
                "expected 'auto', a probability in (0, 1), or a target such as 'sensitivity:0.9'"
            )
        return value if fraction != str(value) else float(fraction)

    @property
    def holds_out_sites(self) -> bool:
        """Whether each test fold consists of entire sites."""
        return self.scheme in ("leave-site-out", "train-site")

    @property
    def target_sensitivity(self) -> float | None:
        """The sensitivity for which the threshold is selected, if one is specified."""
        sensitivity = str(self.threshold).partition(":")[2]
        return float(sensitivity) if sensitivity else None


class Privacy(Settings):
    """Masking and differential privacy of the sites' replies."""

    masking: bool = False
    epsilon: Annotated[float, Field(ge=0.01, le=100)] | None = make_optional_field(None)
    delta: Annotated[float, Field(ge=1e-15, le=0.01)] = make_optional_field(DEFAULT_DELTA)
    colluders: Annotated[int, Field(ge=0)] = make_optional_field(1)
    steps: Annotated[int, Field(ge=1, le=10_000)] | None = make_optional_field(None)
    rate: PositiveFloat = make_optional_field(0.02)

    @property
    def step_count(self) -> int:
        """The gradient steps of a model that is not fitted in one."""
        return self.steps or DEFAULT_PRIVATE_STEP_COUNT


def _to_cell_value(value: Any) -> Any:
    """Convert a TOML boolean to the text of a table cell, and return other values unchanged."""
    return str(value).lower() if isinstance(value, bool) else value


def _to_cell_values(value: Any) -> Any:
    """Convert a scalar or a list to a list of table cell values."""
    values = [value] if isinstance(value, int | float) else parse_list(value)
    return list(map(_to_cell_value, values)) if isinstance(values, list | tuple) else values


def parse_list(value: Any) -> Any:
    """Split a string `a,b`, or `[a,b]` with its quotes removed by the shell, into a list."""
    if not isinstance(value, str):
        return value
    return [part.strip() for part in value.strip("[]").split(",") if part.strip()]
