"""Conditions under which each setting applies. Specifying an inapplicable setting is an error."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from fedasd.errors import FedasdError
from fedasd.study.analysis_settings import BUILT_IN_ANALYSES, is_setting_used
from fedasd.study.settings import (
    ADAPTIVE_METHODS,
    BUILT_IN_METHODS,
    ROBUST_METHODS,
    Evaluation,
    Training,
)
from fedasd.study.study import Study

BUILT_IN_READERS = ("questionnaire", "merged", "photos", "fmri")

# In a private study these settings affect only the non-private baselines of a simulation.
NON_PRIVATE_KEYS = (*(f"training.{name}" for name in Training.model_fields), "model.dropout")
TRAINING_KEYS = (
    *NON_PRIVATE_KEYS,
    *(f"evaluation.{name}" for name in Evaluation.model_fields if name != "shuffle_labels"),
    "augment.samples",
    "federation.label_flip",
    "data.scaling",
    "data.split",
    "privacy.steps",
    "privacy.rate",
)
# These have an effect only if the study's analysis declares them.
ANALYSIS_SPECIFIC_KEYS = (*TRAINING_KEYS, "model.kind", "data.adjust")


class ApplicabilityRule(NamedTuple):
    """The settings in `keys` have an effect only in a study for which `predicate` is true."""

    predicate: Callable[[Study], bool]
    description: str  # completes the sentence "KEY has no effect unless ..."
    keys: tuple[str, ...]


def _uses_reader(study: Study, *kinds: str) -> bool:
    """Return whether `data.kind` is in `kinds` or is a plug-in, which may use any setting."""
    return study.data.kind in kinds or study.data.kind not in BUILT_IN_READERS


def _build_method_rule(name: str, *methods: str) -> ApplicabilityRule:
    """Return the rule for `training.{name}`, which of the built-in methods only `methods` read."""

    def is_read(study: Study) -> bool:
        if (method := study.training.method) in BUILT_IN_METHODS:
            return method in methods
        return study.plugins.can_read_setting(method, name)

    description = f"training.method is {', '.join(map(repr, methods))} or a plug-in that reads it"
    return ApplicabilityRule(is_read, description, (f"training.{name}",))


def _build_network_rule(name: str) -> ApplicabilityRule:
    return ApplicabilityRule(
        lambda study: study.plugins.can_read_setting(study.model.kind, name),
        "the plug-in model reads it",
        (f"model.{name}",),
    )


def _build_optimizer_rule(name: str) -> ApplicabilityRule:
    return ApplicabilityRule(
        lambda study: (
            not study.plugins.has_hook(study.model.kind, "build_optimizer")
            or study.plugins.can_read_setting(study.model.kind, name)
        ),
        "the model's `build_optimizer` reads it",
        (f"training.{name}",),
    )


def _has_table_features(study: Study) -> bool:
    return _uses_reader(study, "questionnaire", "merged") or study.has_blocks


def _uses_rounds(study: Study) -> bool:
    return study.training.method != "exact"


def _build_analysis_rule(key: str) -> ApplicabilityRule:
    return ApplicabilityRule(
        lambda study: is_setting_used(key, study.analysis.kind, study.plugins),
        "the study trains a model, or its analysis lists the setting in SETTINGS",
        (key,),
    )


RULES = (
    *map(_build_analysis_rule, ANALYSIS_SPECIFIC_KEYS),
    ApplicabilityRule(
        lambda study: not study.is_private,
        "the study is not private: private training is configured by privacy.steps",
        NON_PRIVATE_KEYS,
    ),
    ApplicabilityRule(
        lambda study: not study.is_private,
        "the study is not private",
        ("evaluation.calibrate", "evaluation.site_terms", "evaluation.by_round"),
    ),
    ApplicabilityRule(
        lambda study: study.data.kind not in ("fmri", "photos") and not _uses_rounds(study),
        "training.method is 'exact' and the data is tabular, so that odds ratios are estimated",
        ("evaluation.site_terms",),
    ),
    ApplicabilityRule(
        lambda study: not study.analysis.model, "the study trains a model", TRAINING_KEYS
    ),
    ApplicabilityRule(
        lambda study: not study.analysis.model,
        "the study does not validate a saved model",
        ("evaluation.shuffle_labels",),
    ),
    ApplicabilityRule(
        lambda study: study.is_private,
        "privacy.epsilon is set",
        ("privacy.delta", "privacy.colluders", "privacy.steps", "privacy.rate"),
    ),
    ApplicabilityRule(
        _has_table_features,
        "the features include table columns",
        ("data.gaps", "data.encoding", "data.instrument"),
    ),
    ApplicabilityRule(
        lambda study: (
            _has_table_features(study)
            or bool(study.data.covariates)
            or not study.family.has_positive_class
            or study.is_descriptive
        ),
        "the features or covariates include table columns",
        ("data.categories", "data.ranges"),
    ),
    ApplicabilityRule(
        lambda study: study.is_descriptive and study.federation.clients == "sites",
        "analysis.kind is 'describe' and the clients are the data's sites",
        ("analysis.by_site",),
    ),
    ApplicabilityRule(
        lambda study: is_setting_used("analysis.formula", study.analysis.kind, study.plugins),
        "the analysis fits a model to each feature, as 'associate' does",
        ("analysis.formula",),
    ),
    ApplicabilityRule(
        lambda study: is_setting_used("data.reverse", study.analysis.kind, study.plugins),
        "the analysis scores a scale, as 'psychometrics' does",
        ("data.reverse",),
    ),
    ApplicabilityRule(
        lambda study: study.has_blocks,
        "the features combine table columns with scans or photos",
        ("training.table_weights",),
    ),
    ApplicabilityRule(
        lambda study: study.family.has_positive_class,
        "data.outcome is 'binary'",
        (
            "data.positive",
            "data.pairing",
            "evaluation.threshold",
            "evaluation.calibrate",
            "evaluation.site_terms",
        ),
    ),
    ApplicabilityRule(
        lambda study: study.family.has_listed_classes,
        "data.outcome is 'multiclass'",
        ("data.classes",),
    ),
    ApplicabilityRule(
        lambda study: study.analysis_traits.uses_covariates or study.data.adjust != "none",
        "data.adjust is set, or analysis.kind is "
        + " or ".join(
            repr(kind) for kind, item in BUILT_IN_ANALYSES.items() if item.uses_covariates
        ),
        ("data.covariates",),
    ),
    ApplicabilityRule(
        lambda study: _uses_reader(study, "fmri"),
        "data.kind is 'fmri'",
        (
            "data.atlas",
            "data.connectivity",
            "data.entities",
            "data.matrix",
            "data.orientation",
            "data.networks",
        ),
    ),
    ApplicabilityRule(
        lambda study: _uses_reader(study, "photos", "merged"),
        "data.kind is 'photos' or 'merged'",
        ("data.photo", "data.size"),
    ),
    ApplicabilityRule(
        lambda study: _uses_reader(study, "photos"), "data.kind is 'photos'", ("data.align",)
    ),
    ApplicabilityRule(
        lambda study: _uses_reader(study, "merged"), "data.kind is 'merged'", ("data.pairing",)
    ),
    ApplicabilityRule(
        lambda study: study.data.pairing == "class",
        "data.pairing is 'class'",
        ("data.positive_folder",),
    ),
    ApplicabilityRule(
        lambda study: study.federation.partition in ("dirichlet", "quantity"),
        "federation.partition is 'dirichlet' or 'quantity'",
        ("federation.alpha",),
    ),
    ApplicabilityRule(
        lambda study: study.is_network,
        "the model is a network",
        ("model.scale", "model.dropout", "privacy.rate"),
    ),
    ApplicabilityRule(
        lambda study: study.uses_torch, "a network or a GAN is trained", ("model.device",)
    ),
    ApplicabilityRule(
        _uses_rounds,
        "training.method is not 'exact'",
        ("training.rounds", "training.epochs", "training.weighting", "evaluation.by_round"),
    ),
    ApplicabilityRule(
        lambda study: _uses_rounds(study) or "personalised" in study.evaluation.baselines,
        "training.method is not 'exact'",
        ("training.batch", "training.rate"),
    ),
    ApplicabilityRule(
        lambda study: "personalised" in study.evaluation.baselines,
        "evaluation.baselines contains 'personalised'",
        ("training.personal_epochs",),
    ),
    _build_method_rule("proximal", "fedprox", "ditto"),
    _build_method_rule("momentum", "fedavgm"),
    _build_method_rule("server_rate", *ADAPTIVE_METHODS, "fedavgm", "scaffold"),
    _build_method_rule("trim", "trimmed-mean"),
    *map(_build_network_rule, ("scale", "dropout")),
    *map(_build_optimizer_rule, ("optimizer", "rate")),
    ApplicabilityRule(
        lambda study: study.training.method not in ROBUST_METHODS,
        "training.method takes a weighted mean, unlike 'median' and 'trimmed-mean'",
        ("training.weighting",),
    ),
    ApplicabilityRule(
        lambda study: study.family.class_count > 1 or study.family.has_listed_classes,
        "the label has classes",
        ("training.class_weights", "federation.label_flip"),
    ),
    ApplicabilityRule(
        lambda study: study.model.kind in study.plugins.digests,
        "model.kind names a plug-in that is loaded",
        ("model.options",),
    ),
    ApplicabilityRule(
        lambda study: study.training.method not in BUILT_IN_METHODS,
        "training.method names a plug-in",
        ("training.options",),
    ),
    ApplicabilityRule(
        lambda study: study.augment.samples > 0,
        "augment.samples is above 0",
        ("augment.weight", "augment.components", "augment.scale", "augment.epochs", "augment.rate"),
    ),
    ApplicabilityRule(
        lambda study: study.evaluation.scheme == "kfold",
        "evaluation.scheme is 'kfold'",
        ("evaluation.folds",),
    ),
    ApplicabilityRule(
        lambda study: study.evaluation.scheme == "train-site",
        "evaluation.scheme is 'train-site'",
        ("evaluation.train_site",),
    ),
)

# The `data` settings whose effect depends on the input files, and what those must contain.
DATA_REQUIREMENTS = {
    "age_unit": "an age column",
    "atlas": "file names that specify an atlas",
    "entities": "file names that contain each of these entities",
    "id_scope": "an id column",
    "matrix": "scans that are matrices",
    "orientation": "scans that are time series",
    "text_encoding": "a table in a text file",
}


def _is_satisfied(rule: ApplicabilityRule, key: str, study: Study) -> bool:
    """Apply `rule`, unless a plug-in analysis declares `key`, and so may use it in its own way."""
    kind, plugins = study.analysis.kind, study.plugins
    if (
        kind in plugins.digests
        and key in ANALYSIS_SPECIFIC_KEYS
        and is_setting_used(key, kind, plugins)
    ):
        return True
    return rule.predicate(study)


def has_effect(key: str, study: Study) -> bool:
    """Return whether the setting `key` applies to `study`."""
    return all(_is_satisfied(rule, key, study) for rule in RULES if key in rule.keys)


def require_effect(origin: str, keys: Iterable[str], points: Iterable[Study]) -> None:
    """Raise an error, prefixed with `origin`, if one of `keys` applies to none of `points`."""
    points = list(points)
    for key in keys:
        setting_key = ".".join(key.split(".")[:2])
        for rule in RULES:
            if setting_key in rule.keys and not any(
                _is_satisfied(rule, setting_key, point) for point in points
            ):
                raise FedasdError(
                    f"{origin}: {key} has no effect unless {rule.description}. Change or remove it."
                )
        if setting_key in ("model.options", "training.options"):
            _require_options_read(origin, setting_key.partition(".")[0], points)


def _require_options_read(origin: str, section: str, points: list[Study]) -> None:
    """Raise an error for an entry of `{section}.options` that no point's plug-in reads."""
    plugin_names = {p.model.kind if section == "model" else p.training.method for p in points}
    plugins = points[0].plugins
    loaded_names = plugin_names & plugins.digests.keys()
    for option in dict.fromkeys(name for p in points for name in getattr(p, section).options):
        if loaded_names and not any(plugins.can_read_setting(n, option) for n in loaded_names):
            raise FedasdError(
                f"{origin}: {section}.options.{option} has no effect unless the plug-in reads it. "
                "Change or remove it."
            )


def require_effect_on_data(origin: str, study: Study, applied_settings: frozenset[str]) -> None:
    """Raise an error for a non-default data setting that the reader did not apply."""
    default_data = study.reset_to_defaults().data
    for name, requirement in DATA_REQUIREMENTS.items():
        is_set = getattr(study.data, name) != getattr(default_data, name)
        if is_set and name not in applied_settings and study.data.kind in BUILT_IN_READERS:
            raise FedasdError(
                f"{origin}: data.{name} has no effect without {requirement}. Remove it."
            )
