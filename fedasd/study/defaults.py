"""The defaults that depend on other settings, which are applied before validation."""

from typing import Any

from fedasd.families import FAMILY_TYPES, Binomial
from fedasd.study.analysis_settings import get_analysis_traits
from fedasd.study.formula import Formula, GroupName
from fedasd.study.formula_parser import parse_formula
from fedasd.study.settings import ADAPTIVE_METHODS, METHODS_WITHOUT_SERVER_RATE, parse_list

NETWORK_TRAINING_DEFAULTS = {
    "method": "fedavg",
    "penalty": 0.0,
    "rounds": 30,
    "epochs": 1,
    "batch": 32,
    "rate": 1e-3,
    "optimizer": "adam",
    "server_rate": 0.01,
}
# By training.method, for a linear model on fMRI. Its rows have unit norm, so the loss has far less
# curvature than on a table, and the default proximal term would dominate it.
LINEAR_FMRI_TRAINING_DEFAULTS = {"fedprox": {"proximal": 0.001}, "ditto": {"proximal": 0.001}}
DITTO_PROXIMAL = 0.1
# The `data` settings whose columns a formula may name as the group of a random term.
GROUP_SETTINGS: dict[str, GroupName] = {"group": "family", "id": "person", "site": "site"}


def apply_dependent_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a study's nested `settings` with those defaults. A malformed section is unchanged."""
    return _apply_model_defaults(_apply_holdout_default(_apply_formula(settings)))


def parse_study_formula(text: str, analysis: dict[str, Any], data: dict[str, Any]) -> Formula:
    """Parse `text`, in which the columns that `data` gives a role may name a group."""
    aliases = tuple((str(data[key]), role) for key, role in GROUP_SETTINGS.items() if data.get(key))
    try:
        return parse_formula(text, aliases, get_analysis_traits(analysis.get("kind")).pools_knots)
    except ValueError as error:
        raise ValueError(f"analysis.formula: {error}") from None


def _apply_model_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Fill in the defaults that depend on the model, the data kind, the method or analysis."""
    model, training, data = (settings.get(key, {}) for key in ("model", "training", "data"))
    if not all(isinstance(section, dict) for section in (model, training, data)):
        return settings
    if model.get("kind") == "linear":  # an alias, for outcomes that are not binary
        model = model | {"kind": "logistic"}
    model_kind, method = model.get("kind", "logistic"), str(training.get("method", "exact"))
    analysis = settings.get("analysis")
    traits = get_analysis_traits(analysis.get("kind") if isinstance(analysis, dict) else None)
    if traits.models_connections and data.get("kind") == "fmri":
        data = {"connectivity": "fisher-z"} | data
    if method not in (*METHODS_WITHOUT_SERVER_RATE, *ADAPTIVE_METHODS):
        training = {"server_rate": 1.0} | training
    if model_kind != "logistic":
        training = NETWORK_TRAINING_DEFAULTS | training
    elif data.get("kind") == "fmri":
        # Shared scaling gives rows of unit norm, so that one penalty suits any atlas.
        data = {"scaling": "shared"} | data
        penalty = FAMILY_TYPES.get(str(data.get("outcome")), Binomial).fmri_penalty
        method_defaults = LINEAR_FMRI_TRAINING_DEFAULTS.get(method, {})
        training = {"penalty": penalty} | method_defaults | training
    if method == "ditto":
        training = {"proximal": DITTO_PROXIMAL} | training
    if data.get("kind") == "photos" and data.get("align") is None:
        data = data | {"align": model_kind != "mlp"}
    return {**settings, "model": model, "training": training, "data": data}


def _apply_holdout_default(settings: dict[str, Any]) -> dict[str, Any]:
    """Test one model, if the study is private or its split is fixed."""
    privacy, data, evaluation = (settings.get(key, {}) for key in ("privacy", "data", "evaluation"))
    are_sections = all(isinstance(section, dict) for section in (privacy, data, evaluation))
    if are_sections and (privacy.get("epsilon") or data.get("split")):
        return {**settings, "evaluation": {"scheme": "holdout"} | evaluation}
    return settings


def _apply_formula(settings: dict[str, Any]) -> dict[str, Any]:
    """Fill in the analysis's default formula, and list its columns as data.covariates."""
    analysis, data = settings.get("analysis", {}), settings.get("data", {})
    if not isinstance(analysis, dict) or not isinstance(data, dict):
        return settings
    text = analysis.get("formula", get_analysis_traits(analysis.get("kind")).default_formula)
    if not isinstance(text, str | int):  # `--set analysis.formula=1` gives an integer
        return settings
    text = " ".join(str(text).split())
    columns = parse_study_formula(text, analysis, data).columns
    if (covariates := parse_list(data.get("covariates"))) and covariates not in (
        columns,
        list(columns),
    ):
        raise ValueError(
            f"analysis.formula is {text!r}, and its columns replace data.covariates. Remove "
            "data.covariates, and name every covariate in analysis.formula"
        )
    analysis, data = analysis | {"formula": text}, data | {"covariates": columns}
    return {**settings, "analysis": analysis, "data": data}
