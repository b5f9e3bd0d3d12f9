"""The arms of a study: the federated model and its baselines, in one table."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from fedasd.cohort import Cohort, Layout
from fedasd.statistics.census import BASELINE_COVARIATES
from fedasd.study import Study, Training
from fedasd.study.settings import Evaluation
from fedasd.training.strategies import get_strategy

OBJECTIVE_SETTINGS = {"penalty", "table_weights", "class_weights"}  # of `training`
# By arm name: the most recent argument and result of `Arm.configure_study`.
_study_cache: dict[str, tuple[Study, Study]] = {}


class TrainedBy(Enum):
    """Where an arm's models are fitted."""

    FEDERATION = "all sites jointly, through summed replies"
    SITE = "each site independently"
    POOL = "one machine with the pooled rows"


@dataclass(frozen=True)
class Arm:
    """A method that produces out-of-fold scores. All arms of a study score the same rows."""

    name: str
    trained_by: TrainedBy
    label: str  # in figures and tables
    comparison_label: str  # in sentences that compare the federated model with it
    colour: str  # from Okabe and Ito's palette
    marker: str  # distinguishes the arms in greyscale
    configure_study: Callable[[Study], Study] = lambda study: study
    covariates: tuple[str, ...] = ()  # if given, the inputs instead of the study's features
    build_estimator: Callable[[int], Any] | None = None  # seed -> scikit-learn classifier
    block: int | None = None  # if given, the index of the only feature block that it uses

    def get_study(self, study: Study) -> Study:
        """Return `configure_study(study)`, cached because every site calls this."""
        cached = _study_cache.get(self.name)
        if cached is None or cached[0] is not study:
            cached = _study_cache[self.name] = study, self.configure_study(study)
        return cached[1]

    def get_layout(self, study_layout: Layout) -> Layout:
        """Return the layout of the arm's inputs."""
        if self.covariates:
            return Layout.table(self.covariates)
        return study_layout if self.block is None else study_layout.parts[self.block]

    def get_feature_slice(self, study_layout: Layout) -> slice:
        """Return the slice of the study's features that the arm uses."""
        return slice(None) if self.block is None else study_layout.block_slices[self.block]

    def select_features(self, cohort: Cohort, features: np.ndarray) -> np.ndarray:
        """Return the arm's inputs (rows, width). `features` are `cohort`'s, after data.adjust."""
        if self.covariates:
            return np.column_stack([cohort.get_covariate(name) for name in self.covariates])
        return np.ascontiguousarray(features[:, self.get_feature_slice(cohort.layout)])

    def find_skip_reason(self, study: Study, layout: Layout, is_simulated: bool) -> str | None:
        """Return why the settings of `study` rule the arm out, or None if they do not."""
        if self.trained_by is TrainedBy.POOL and not is_simulated:
            return "it requires the pooled rows, which exist only in simulation"
        if self.build_estimator and layout.imaging_layout.form == "image":
            return "it does not support images"
        if self.build_estimator and not (
            study.family.has_positive_class and study.data.adjust == "none"
        ):
            return "it requires data.outcome='binary' and data.adjust='none'"
        if self.block is not None and not study.has_blocks:
            return "the study has only one block of features"
        if self.trained_by is TrainedBy.SITE and study.evaluation.holds_out_sites:
            return "evaluation.scheme holds out whole sites, so a tested site has no training rows"
        if self.configure_study is _configure_unaugmented and not study.augment.samples:
            return "augment.samples is 0"
        return None


def _configure_unaugmented(study: Study) -> Study:
    return study.replace_settings(
        augment={"samples": 0}, evaluation={"calibrate": study.uses_calibration}
    )


def _configure_plain_logistic(study: Study) -> Study:
    return study.replace_settings(
        data={"scaling": "feature", "adjust": "none"},
        federation={"fraction": 1.0, "dropout": 0.0},
        model={"kind": "logistic"},
        training=dict(
            Training(
                penalty=(1.0,), table_weights=(1.0,), class_weights=study.training.class_weights
            )
        ),
        augment={"samples": 0},
        evaluation={"calibrate": False},
    )


def _configure_table_only(study: Study) -> Study:
    """Use the default logistic model for the table, or for `merged` the study's own model."""
    if study.data.kind == "merged":
        return _configure_imaging_only(study)
    return _configure_plain_logistic(study).replace_settings(
        data={"adjust": study.data.adjust}, training={"penalty": Training().penalty}
    )


def _configure_imaging_only(study: Study) -> Study:
    return study.replace_settings(training={"table_weights": (1.0,)})


def _configure_single_site(study: Study) -> Study:
    """Fit a linear model exactly, since a single site needs no averaging.

    A network takes plain rounds if its strategy compares sites or lets them differ.
    """
    if study.is_network:
        strategy = get_strategy(study)
        needs_several_sites = strategy.needs_updates or strategy.keeps_site_weights
        return (
            study.replace_settings(training={"method": "fedavg"}) if needs_several_sites else study
        )
    # The strategy's settings are reset, so sweep points that differ only in them share this fit.
    training = Training(**study.training.model_dump(include=OBJECTIVE_SETTINGS))
    return study.replace_settings(
        training=dict(training), federation={"fraction": 1.0, "dropout": 0.0}
    )


def _configure_local(study: Study) -> Study:
    """Disable calibration, which would mostly add noise at the sample size of one site."""
    study = _configure_single_site(study)
    if study.uses_calibration:
        return study.replace_settings(evaluation={"calibrate": False})
    return study


def _configure_fine_tuning(study: Study) -> Study:
    return study.replace_settings(training={"epochs": study.training.personal_epochs})


def _build_decision_tree(seed: int) -> Any:
    from sklearn.tree import DecisionTreeClassifier

    return DecisionTreeClassifier(random_state=seed)


def _build_knn(seed: int) -> Any:
    from sklearn.neighbors import KNeighborsClassifier

    return KNeighborsClassifier(3)


def _build_mlp(seed: int) -> Any:
    from sklearn.neural_network import MLPClassifier

    return MLPClassifier(random_state=seed)


FEDERATED = Arm("federated", TrainedBy.FEDERATION, "federated", "itself", "#0072B2", "o")
LOCAL = Arm(
    "local",
    TrainedBy.SITE,
    "each site alone",
    "each site working alone",
    "#D55E00",
    "v",
    _configure_local,
)
PERSONALISED = Arm(
    "personalised",
    TrainedBy.SITE,
    "personalised",
    "fine-tuning it at each site",
    "#785EF0",
    "p",
    _configure_fine_tuning,
)
POOLED = Arm(
    "pooled",
    TrainedBy.POOL,
    "pooled",
    "pooling all the records in one place",
    "#000000",
    "s",
    _configure_single_site,
)
# Added automatically if the sites' prevalences predict the label.
SITE = Arm("site", TrainedBy.SITE, "site's prevalence", "each site's prevalence", "#8C6D31", "h")
# The two reference arms of a simulated private study.
NOISE_FREE = Arm("noise-free", TrainedBy.FEDERATION, "private, true test", "itself", "#56B4E9", "D")
EXACT = Arm(
    "exact", TrainedBy.FEDERATION, "not private", "the same study with exact sums", "#000000", "s"
)
BASELINES = {
    arm.name: arm
    for arm in (
        POOLED,
        LOCAL,
        PERSONALISED,
        Arm(
            "covariates",
            TrainedBy.FEDERATION,
            "age, sex and motion",
            "a model of age, sex and head motion only",
            "#009E73",
            "D",
            configure_study=_configure_plain_logistic,
            covariates=BASELINE_COVARIATES,
        ),
        Arm(
            "table",
            TrainedBy.FEDERATION,
            "table alone",
            "the table's columns alone",
            "#E69F00",
            "<",
            _configure_table_only,
            block=0,
        ),
        Arm(
            "imaging",
            TrainedBy.FEDERATION,
            "imaging alone",
            "the scans or photos alone",
            "#CC79A7",
            ">",
            _configure_imaging_only,
            block=1,
        ),
        Arm(
            "unaugmented",
            TrainedBy.FEDERATION,
            "unaugmented",
            "the same federation without generated rows",
            "#CC79A7",
            "P",
            configure_study=_configure_unaugmented,
        ),
        Arm(
            "tree",
            TrainedBy.POOL,
            "tree",
            "a pooled decision tree",
            "#E69F00",
            "^",
            build_estimator=_build_decision_tree,
        ),
        Arm(
            "knn",
            TrainedBy.POOL,
            "3 neighbours",
            "pooled three-nearest-neighbours",
            "#56B4E9",
            "X",
            build_estimator=_build_knn,
        ),
        Arm(
            "mlp",
            TrainedBy.POOL,
            "mlp",
            "a pooled scikit-learn network",
            "#7F7F7F",
            "*",
            build_estimator=_build_mlp,
        ),
    )
}
ARMS = {arm.name: arm for arm in (FEDERATED, NOISE_FREE, EXACT, SITE)} | BASELINES


def list_arms(study: Study) -> list[Arm]:
    """Return the federated arm and then the baselines, by default including one per block."""
    names = study.evaluation.baselines
    if study.has_blocks and names == Evaluation().baselines:
        names += ("table", "imaging")
    return [FEDERATED, *(ARMS[name] for name in names)]
