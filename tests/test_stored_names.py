"""Names that are stored data, pinned as literals so that a rename fails here.

Changing one of these breaks existing model files, ledgers or approvals, or changes the results for
a given seed. It then needs a migration, and not an edit to this file alone.
"""

import ast
from dataclasses import fields

import pytest

from fedasd.cohort import Layout
from fedasd.deploy.centre.approvals import Approval
from fedasd.deploy.centre.session import RunRequest
from fedasd.deploy.centre.settings import AcceptEntry, CentreSettings, DatasetSettings
from fedasd.deploy.coordinator.server import CoordinatorSettings
from fedasd.deploy.keys import Card
from fedasd.deploy.proposal import Proposal
from fedasd.federation.traffic import Traffic
from fedasd.federation.wire import QueryHeader
from fedasd.models.batch import FINAL_FOLD, NO_INNER_FOLD, ModelBatch
from fedasd.runs.model_file import TENSOR_NAMES
from fedasd.study.seeds import derive_seed
from fedasd.study.settings import (
    AnalysisSettings,
    Augment,
    CentreMapping,
    Data,
    Evaluation,
    FederationSettings,
    Model,
    Privacy,
    Training,
    ValueLimits,
)
from fedasd.study.study import Study
from tests.support import ROOT

# Approvals hash the JSON of these models, so the order of their fields is significant too.
SETTINGS_FIELDS = {
    CentreMapping: "columns codes scale",
    ValueLimits: "min max",
    AnalysisSettings: "kind model",
    Data: (
        "kind label positive features categories ranges id site group exclude centres gaps "
        "encoding scaling atlas connectivity photo align size pairing positive_folder caution "
        "missing keep instrument age_unit entities matrix orientation outcome classes "
        "covariates adjust"
    ),
    FederationSettings: "clients partition alpha fraction dropout feature_skew",
    Model: "kind scale dropout device",
    Training: (
        "method penalty rounds epochs batch rate optimizer weighting proximal server_rate "
        "table_weights momentum personal_epochs options"
    ),
    Augment: "samples weight components scale epochs rate",
    Evaluation: (
        "scheme folds train_site baselines threshold shuffle_labels calibrate site_terms by_round"
    ),
    Privacy: "masking epsilon delta colluders steps rate",
    Study: "seed analysis data federation model training augment evaluation privacy",
    DatasetSettings: "columns codes scale path",
    AcceptEntry: "columns codes scale study data set centres",
    Approval: "fingerprint subject expires data",
    Card: "name node_key mask_key",
    CentreSettings: (
        "name coordinator fewest_people publish_own_figures allow_partial_sums allow_exact_sums "
        "privacy_budget plugins keep_days data accept"
    ),
    Proposal: "title proposer purpose made centres data swept points plugins",
    RunRequest: "members proposal settings",
    CoordinatorSettings: "port listen",
}
DATACLASS_FIELDS = {
    ModelBatch: (
        "fold inner penalty people mean inverse_scale weights threshold calibration adjustment "
        "class_weights"
    ),
    Layout: "form width names coords codes parts",
    QueryHeader: "query run study sites",
    Traffic: "exchanges bytes_sent",
}
SEED_FUNCTIONS = {"derive_key", "derive_seed", "derive_rng"}
SEED_PURPOSES = {
    "clients",
    "dropout",
    "feature skew",
    "folds",
    "gan",
    "generated",
    "generated brains",
    "held out",
    "initial weights",
    "inner",
    "members",
    "noise",
    "pairing",
    "shuffle",
}


def find_seed_purposes():
    """Return the string literals that the package passes to the functions in `SEED_FUNCTIONS`."""
    return {
        argument.value
        for path in (ROOT / "fedasd").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in SEED_FUNCTIONS
        for argument in node.args
        if isinstance(argument, ast.Constant) and isinstance(argument.value, str)
    }


@pytest.mark.parametrize("model", SETTINGS_FIELDS)
def test_settings_fields_keep_their_names_and_relative_order(model):
    expected = SETTINGS_FIELDS[model].split()
    assert [name for name in model.model_fields if name in expected] == expected


@pytest.mark.parametrize("cls", DATACLASS_FIELDS)
def test_serialized_dataclass_fields_are_unchanged(cls):
    assert [field.name for field in fields(cls)] == DATACLASS_FIELDS[cls].split()


def test_model_file_tensor_names_and_fold_markers_are_unchanged():
    assert TENSOR_NAMES == {"inverse_scale": "gain", "threshold": "cut"}
    assert (FINAL_FOLD, NO_INNER_FOLD) == (-2, -1)


def test_seed_purposes_are_still_in_use():
    assert SEED_PURPOSES - find_seed_purposes() == set()


def test_seed_derivation_is_unchanged():
    assert derive_seed(1, "folds", "NORTH") == 51691829433817401
