"""The registered analyses, what the layers below them must know of each, and their settings."""

from dataclasses import dataclass

from fedasd.plugins import PluginRole, Plugins


@dataclass(frozen=True)
class AnalysisTraits:
    """How the data is read and described for one analysis. The defaults are those of a plug-in."""

    package: str = ""  # in `fedasd.analyses`
    description: str = ""  # in a steward's review; a format string with the field `study`
    default_formula: str | None = None
    pools_knots: bool = False  # whether `ns(x)` without knots takes them from sums over all sites
    requires_label: bool = True  # if False, the rows that have no label are included
    fits_model: bool = True  # if False, missing values exclude no row
    # Whether each connection is a response: Fisher's z by default, and missing for a flat region.
    models_connections: bool = False
    uses_covariates: bool = True  # if False, data.covariates applies only to data.adjust
    preserves_label_effect: bool = False  # in ComBat. A predictor's features must not see the label
    lists_all_features: bool = False  # in Table 1
    absence_consequence: str = ""  # the effect of a site's lack of a feature


PREDICTION_TRAITS = AnalysisTraits(
    "prediction",
    "Train and test a {study.model.kind!r} model that predicts the {study.data.outcome} label",
    uses_covariates=False,
    absence_consequence="The model uses the training mean there, which can make sites differ.",
)
BUILT_IN_ANALYSES = {  # by analysis.kind
    "predict": PREDICTION_TRAITS,
    "validate": PREDICTION_TRAITS,  # prediction without the fit
    "describe": AnalysisTraits(
        "describe",
        "Describe the participants",
        requires_label=False,
        fits_model=False,
        models_connections=True,
        lists_all_features=True,
    ),
    "associate": AnalysisTraits(
        "associate",
        "Estimate the association of each feature with the label",
        models_connections=True,
        preserves_label_effect=True,
        absence_consequence="Each estimate comes from the other sites alone.",
    ),
    "normative": AnalysisTraits(
        "normative",
        "Estimate the typical range of each feature, given the covariates",
        default_formula="ns(age) + sex + site",
        pools_knots=True,
        models_connections=True,
    ),
    "psychometrics": AnalysisTraits(
        "psychometrics",
        "Estimate the reliability, factors and cut-offs of a questionnaire",
        requires_label=False,
        uses_covariates=False,
        lists_all_features=True,
    ),
}
PLUGIN_TRAITS = AnalysisTraits()
ANALYSIS_ROLE = PluginRole(
    "analysis.kind",
    "analyse",
    {kind: f"fedasd.analyses.{traits.package}" for kind, traits in BUILT_IN_ANALYSES.items()},
)


def get_analysis_traits(kind: object) -> AnalysisTraits:
    """Return the traits of the analysis `kind`, which may be a value that is not yet validated."""
    return BUILT_IN_ANALYSES.get(str(kind), PLUGIN_TRAITS)


def is_analysis_available(kind: str, plugins: Plugins) -> bool:
    """Return whether `kind` is built in or among `plugins`."""
    return kind in ANALYSIS_ROLE.built_in or kind in plugins.digests


def is_setting_used(key: str, kind: str, plugins: Plugins) -> bool:
    """Return whether the `SETTINGS` of the analysis `kind` list `key` or its section.

    An analysis that is not available may use any setting. Running it reports that it is missing.
    """
    if not is_analysis_available(kind, plugins):
        return True
    declared_keys = plugins.find_members(ANALYSIS_ROLE, kind).get("SETTINGS", ())
    return key in declared_keys or key.partition(".")[0] in declared_keys
