"""One sweep point: its settings, and the properties that follow from them."""

from functools import cached_property
from hashlib import sha256
from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr, model_validator

from fedasd.families import Family
from fedasd.plugins import Plugins
from fedasd.study.analysis_settings import AnalysisTraits, get_analysis_traits
from fedasd.study.defaults import apply_dependent_defaults, parse_study_formula
from fedasd.study.formula import Formula
from fedasd.study.settings import (
    AUTO_THRESHOLD,
    DEFAULT_LINEAR_RATE,
    DEFAULT_THRESHOLD,
    INNER_FOLD_COUNT,
    AnalysisSettings,
    Augment,
    Data,
    Evaluation,
    FederationSettings,
    Model,
    Privacy,
    Settings,
    Training,
    make_optional_field,
)

DEFAULT_TABLE_WEIGHTS = {  # by data.kind
    "fmri": (0.1, 0.2, 0.4),
    "photos": (1.0, 3.0, 9.0),
    "merged": (0.5, 1.0, 2.0),
}
MAX_ONE_STEP_WIDTH = 128
PREVIEW_FOLD_COUNT = 5  # of a simulation's exact baselines, beside a private model that tests all


class Study(Settings):
    """One sweep point: its settings, and the plug-ins that those settings may name."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    analysis: AnalysisSettings = make_optional_field(AnalysisSettings())
    data: Data = Field(default_factory=Data)
    federation: FederationSettings = Field(default_factory=FederationSettings)
    model: Model = Field(default_factory=Model)
    training: Training = Field(default_factory=Training)
    augment: Augment = Field(default_factory=Augment)
    evaluation: Evaluation = Field(default_factory=Evaluation)
    privacy: Privacy = Field(default_factory=Privacy)
    _plugins: Plugins = PrivateAttr(default_factory=Plugins)  # never stored, never sent to a centre

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return apply_dependent_defaults(settings)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        training, evaluation = self.training, self.evaluation
        if self.is_private and (conflict := _find_privacy_conflict(self)):
            raise ValueError(f"a private study cannot {conflict}")
        if self.augment.samples and not self.family.has_positive_class:
            raise ValueError("the GAN requires data.outcome='binary'; remove augment.samples")
        if self.data.adjust == "regress" and not self.data.covariates:
            raise ValueError(
                "data.adjust='regress' requires covariates; name the columns in data.covariates"
            )
        if training.method == "exact" and self.is_network:
            raise ValueError(
                "training.method='exact' fits logistic regression only; set training.method=fedavg"
            )
        if training.method == "exact" and self.federation.is_sampled:
            raise ValueError(
                "training.method='exact' requires every client; to use federation.fraction or "
                "federation.dropout, set training.method=fedavg"
            )
        if training.optimizer == "adam" and not self.is_network:
            raise ValueError(
                "training.optimizer='adam' requires a network; set training.optimizer=sgd"
            )
        if self.federation.feature_skew and self.federation.clients == "sites":
            raise ValueError(
                "federation.feature_skew is for dealt clients, not for real sites; set "
                "federation.clients to a count"
            )
        if self.federation.label_flip and not self.federation.flipped_client_count:
            raise ValueError(
                f"federation.label_flip={self.federation.label_flip:g} selects no client of "
                f"federation.clients={self.federation.clients!r}; set a larger client count"
            )
        if self.data.split and evaluation.scheme != "holdout":
            raise ValueError("data.split fixes the test rows; remove evaluation.scheme")
        if evaluation.scheme == "train-site" and not evaluation.train_site:
            raise ValueError("evaluation.scheme='train-site' requires evaluation.train_site")
        return self

    @property
    def is_network(self) -> bool:
        """Whether the model is a PyTorch network."""
        return self.model.kind != "logistic"

    @property
    def family(self) -> Family:
        """The loss, predictions and metrics for data.outcome."""
        return self.data.family

    @property
    def analysis_traits(self) -> AnalysisTraits:
        """How the data is read and described for analysis.kind."""
        return get_analysis_traits(self.analysis.kind)

    @property
    def formula(self) -> Formula:
        """The parsed analysis.formula, or without one, `COVARIATES + label + site`."""
        if self.analysis.formula is None:
            return Formula.from_covariates(self.data.covariates)
        return parse_study_formula(self.analysis.formula, vars(self.analysis), vars(self.data))

    @property
    def requires_label(self) -> bool:
        """Whether the data must have a label, and a row without one is excluded."""
        return self.analysis_traits.requires_label and self.formula.uses_label

    @property
    def is_validation(self) -> bool:
        """Whether the study tests a saved model, and trains none."""
        return self.analysis.kind == "validate"

    @property
    def has_heterogeneous_clients(self) -> bool:
        """Whether the clients are real sites or skewed, so that results must hold within them."""
        return self.federation.partition != "iid" or self.federation.feature_skew > 0

    @property
    def is_descriptive(self) -> bool:
        """Whether the study fits no model, and so includes rows without a label or features."""
        return not self.analysis_traits.fits_model

    @property
    def releases_labels_by_site(self) -> bool:
        """Whether each site's label sums are released, which only noise makes safe."""
        return self.is_private and self.federation.partition != "iid"

    @property
    def has_blocks(self) -> bool:
        """Whether each row combines table columns with features from a scan or a photo."""
        if self.data.kind == "merged":
            return self.data.pairing == "person"
        return self.data.kind in ("fmri", "photos") and bool(self.data.features)

    @property
    def table_weights(self) -> tuple[float, ...]:
        """The candidate multipliers of the table block, applied after each block is scaled."""
        if self.training.table_weights or not self.has_blocks:
            return self.training.table_weights or (1.0,)
        return (1.0,) if self.is_network else DEFAULT_TABLE_WEIGHTS[self.data.kind]

    @property
    def is_private(self) -> bool:
        """Whether every reply from a site is differentially private."""
        return self.privacy.epsilon is not None

    @property
    def tests_every_person(self) -> bool:
        """Whether a private model is fitted in one step, from which any person can be removed.

        It depends on the resolved `data.features`.
        """
        data = self.data
        width = sum(len(data.list_column_terms(name)) for name in data.features or ())
        is_narrow_table = data.kind in ("questionnaire", "merged") and width <= MAX_ONE_STEP_WIDTH
        has_steps = self.is_network or self.privacy.steps is not None
        is_private_fit = self.is_private and self.analysis.kind == "predict"
        return is_private_fit and is_narrow_table and not has_steps

    @property
    def protects_each_reply(self) -> bool:
        """Whether each site adds masks or noise, so that all sites must reply, one by one."""
        return self.privacy.masking or self.is_private

    @property
    def requires_declared_ranges(self) -> bool:
        """Whether features are bounded by public ranges, since their exact moments are unknown."""
        return self.is_private

    @property
    def exact_reference_key(self) -> str:
        """A key that is equal for private studies that differ only in `privacy`."""
        return f"private {self.disable_privacy().digest}" if self.is_private else self.digest

    @property
    def uses_torch(self) -> bool:
        """Whether the study trains a network or a GAN with PyTorch."""
        return self.is_network or self.augment.samples > 0

    @property
    def candidate_count(self) -> int:
        """The number of combinations of penalty and table weight from which each fold selects."""
        return len(self.training.penalty) * len(self.table_weights)

    @property
    def inner_fold_count(self) -> int:
        """The number of folds within the training rows, or 0 if nothing is tuned on them."""
        needs_tuning = self.candidate_count > 1 or self.evaluation.target_sensitivity is not None
        return INNER_FOLD_COUNT if needs_tuning or self.uses_calibration else 0

    @property
    def models_per_scaling(self) -> int:
        """The number of adjacent models that share a scaling: one per penalty and inner split."""
        return len(self.training.penalty) * (1 + self.inner_fold_count)

    @property
    def uses_calibration(self) -> bool:
        """Whether scores are calibrated on the inner folds."""
        if not self.family.has_positive_class:
            return False
        if self.evaluation.calibrate is not None:
            return self.evaluation.calibrate
        # Uncalibrated fMRI scores are underconfident. With PyTorch, inner folds take too long.
        return self.data.kind == "fmri" and not self.uses_torch

    @property
    def uses_derived_rate(self) -> bool:
        """Whether the learning rate of a linear model's slopes is derived from the curvature."""
        is_default_rate = self.training.rate == DEFAULT_LINEAR_RATE
        return is_default_rate and self.training.method != "exact" and not self.is_network

    @property
    def plugins(self) -> Plugins:
        """The plug-ins that were loaded for this study."""
        return self._plugins

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the settings, which identifies the study to coordinator and centres."""
        return sha256(self.model_dump_json().encode()).hexdigest()

    @property
    def approval_digest(self) -> str:
        """The digest that a centre's stored approval covers.

        It equates `AUTO_THRESHOLD` with `DEFAULT_THRESHOLD`, since both run the same queries. A
        study file without evaluation.threshold thus keeps an approval that was given for 0.5.
        """
        if self.evaluation.threshold != AUTO_THRESHOLD:
            return self.digest
        return self.replace_settings(evaluation={"threshold": DEFAULT_THRESHOLD}).digest

    def reset_to_defaults(self) -> "Study":
        """Return the default study for the same analysis, data kind, outcome and model kind."""
        settings = {
            "analysis": self.analysis.model_dump(exclude={"formula"}),
            "data": self.data.model_dump(include={"kind", "outcome"}),
            "evaluation": {"scheme": "holdout"} if self.is_private or self.data.split else {},
            "model": {"kind": self.model.kind},
        }
        return Study.model_validate(settings)

    def disable_privacy(self) -> "Study":
        """Return a copy with exact sums and no masking, which tests the same persons."""
        evaluation = (
            {"scheme": "kfold", "folds": PREVIEW_FOLD_COUNT} if self.tests_every_person else {}
        )
        return self.replace_settings(privacy=dict(Privacy()), evaluation=evaluation)

    def attach_plugins(self, plugins: Plugins) -> "Study":
        """Return a copy whose settings may name any of `plugins`."""
        study = self.model_copy()
        study._plugins = plugins
        return study

    def replace_settings(self, **sections: dict[str, Any]) -> "Study":
        """Return a validated copy with the settings in `sections` replaced."""
        settings = self.model_dump()
        for name, section in sections.items():
            settings[name] = settings.get(name, {}) | section
        return Study.model_validate(settings).attach_plugins(self.plugins)


def _find_privacy_conflict(study: Study) -> str | None:
    """Describe the first setting that is incompatible with privacy.epsilon, and its remedy."""
    random_terms = " + ".join(term.name for term in study.formula.random_terms)
    conflicts = [
        (
            bool(random_terms),
            f"fit the random term {random_terms}, because a person's weight in a mixed model "
            "depends on the other rows of their group, and on variances that take many queries to "
            "estimate. Remove it from analysis.formula: `site` gives each site a fixed intercept, "
            "and each person or family counts once already",
        ),
        (
            study.augment.samples > 0,
            "train a GAN, because each generated row depends on all of a site's rows. Remove "
            "augment.samples",
        ),
        (
            study.federation.is_sampled,
            "sum over a subset of sites, because the guarantee requires the noise of every site. "
            "Remove federation.fraction and federation.dropout",
        ),
        (
            study.federation.label_flip > 0,
            "simulate clients with flipped labels. Remove federation.label_flip",
        ),
        (
            study.evaluation.scheme != "holdout",
            "spend its budget on several models. It evaluates one: remove evaluation.scheme",
        ),
        (
            study.evaluation.target_sensitivity is not None,
            "select a threshold for a target sensitivity, because noisy counts are too imprecise. "
            "Specify evaluation.threshold as a probability",
        ),
        (
            study.data.split is not None,
            "use a fixed split, because its noise is planned for test rows that it draws itself. "
            "Remove data.split",
        ),
        (
            study.data.pairing == "class",
            "pair rows with photos by class, because a row then depends on other rows. Remove "
            "data.pairing",
        ),
        (
            study.data.adjust == "combat",
            "use ComBat, because a row then depends on the other rows of its site. Remove "
            "data.adjust",
        ),
        (
            study.data.adjust == "regress",
            "regress covariates out of each feature, because the noise in the slopes would exceed "
            "the variation that they remove. Remove data.adjust",
        ),
        (
            study.data.scaling == "none",
            "clip unscaled features. Set data.scaling to 'feature' or 'shared'",
        ),
    ]
    return next((message for is_conflict, message in conflicts if is_conflict), None)
