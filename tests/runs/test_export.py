"""`to_torch` and `to_sklearn` predict as the saved model does."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.inspection import permutation_importance

from fedasd import FedasdError

pytestmark = pytest.mark.filterwarnings("ignore:Filled in")

QUICK = {"evaluation__folds": 2, "training__penalty": 1}
NETWORK = QUICK | {"training__method": "fedavg", "training__rounds": 2}
EXACT = QUICK | {"training__method": "exact"}
MULTICLASS = {"data__label": "band", "data__outcome": "multiclass"}
CONTINUOUS = {"data__label": "score", "data__outcome": "continuous"}
TABLE_SETTINGS = {
    "calibrated": EXACT | {"evaluation__calibrate": True, "evaluation__threshold": 0.3},
    "multiclass": EXACT | MULTICLASS,
    "continuous": EXACT | CONTINUOUS,
    "regress": EXACT | {"data__adjust": "regress", "data__covariates": ["years", "town"]},
    "combat": EXACT | {"data__adjust": "combat", "data__covariates": ["years"]},
    "mlp": NETWORK | {"model__kind": "mlp", "evaluation__calibrate": True},
    "gannet": NETWORK | MULTICLASS | {"model__kind": "gannet"},
    "plug-in": NETWORK | CONTINUOUS | {"model__kind": "shallow"},
}


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    signal, site = rng.normal(size=120), np.arange(120) % 3
    columns = {
        "signal": signal + site / 4,
        "noise": np.where(rng.random(120) < 0.1, np.nan, rng.normal(size=120)),
        "offset": 1e7 + rng.normal(size=120),
        "colour": rng.choice(["red", "green", "blue"], 120),
        "years": rng.uniform(5, 30, 120),
        "town": rng.choice(["east", "west"], 120),
        "site": np.array(["a", "b", "c"])[site],
        "score": 10 + 3 * signal + rng.normal(size=120),
    }
    frame = pd.DataFrame(columns)
    band = pd.qcut(frame.score, 3, labels=["low", "mid", "top"]).astype(str)
    return frame.assign(label=(frame.score > 10) * 1, band=band)


@pytest.fixture
def train_model(run_study, frame, plugin_directory):
    def train_on_table(settings):
        plugins = plugin_directory / "shallow.py" if "shallow" in settings.values() else None
        settings = {"data__features": ["signal", "noise", "offset", "colour"]} | settings
        return run_study("behavioral", frame, "sites", plugins=plugins, **settings).model()

    return train_on_table


def assert_exports_match(model, data, site=None):
    features = model.read_features(data)
    module, estimator = model.to_torch(site), model.to_sklearn(site)
    batch_axis = {0: torch.export.Dim("rows")}
    program = torch.export.export(
        module, (torch.tensor(features[:3]),), dynamic_shapes=[batch_axis]
    )
    outputs = program.module()(torch.tensor(features)).detach()
    torch.testing.assert_close(module(torch.tensor(features)), outputs, atol=1e-5, rtol=1e-5)
    if hasattr(estimator, "predict_proba"):
        expected, predict = model.predict_proba(data), estimator.predict_proba
        outputs = torch.nn.functional.pad(outputs, (int(outputs.shape[1] == 1), 0)).softmax(1)
        assert estimator.predict(features).tolist() == model.predict(data).prediction.tolist()
    else:
        expected, predict = model.predict(data).prediction, estimator.predict
    for actual in (outputs.squeeze(1), predict(features), predict(data)):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", TABLE_SETTINGS)
def test_exports_of_a_table_model_match_its_predictions(train_model, frame, name):
    site = "b" if name == "combat" else None
    assert_exports_match(train_model(TABLE_SETTINGS[name]), frame.query("site == 'b'"), site)


@pytest.mark.parametrize(
    ("study", "directory", "settings"),
    [
        ("abide-attention", "fmri", {"data__features": ["age"]}),
        ("facial", "photos", {"data__size": 20}),
    ],
)
def test_exports_of_an_imaging_model_match_its_predictions(
    run_study, generated_data_directory, study, directory, settings
):
    data = generated_data_directory / directory
    run = run_study(study, data, 2, training__rounds=1, evaluation__folds=2, **settings)
    assert_exports_match(run.model(), data)


@pytest.mark.parametrize(
    ("name", "label"), [("calibrated", "label"), ("multiclass", "band"), ("continuous", "score")]
)
def test_permutation_importance_ranks_the_signal_first(train_model, frame, name, label):
    estimator = pickle.loads(pickle.dumps(train_model(TABLE_SETTINGS[name]).to_sklearn()))
    inputs = frame[["noise", "colour", "signal", "offset"]]
    result = permutation_importance(estimator, inputs, frame[label], n_repeats=1, random_state=0)
    assert inputs.columns[result.importances_mean.argmax()] == "signal"


def test_estimator_sorts_its_classes(train_model, frame):
    model = train_model(EXACT | MULTICLASS | {"data__classes": ["top", "low", "mid"]})
    estimator = model.to_sklearn()
    assert estimator.classes_.tolist() == ["low", "mid", "top"]
    np.testing.assert_allclose(
        estimator.predict_proba(frame), model.predict_proba(frame)[:, [1, 2, 0]]
    )


def test_combat_module_requires_a_stored_site(train_model):
    model = train_model(TABLE_SETTINGS["combat"])
    for site in (None, "elsewhere"):
        with pytest.raises(FedasdError, match="pass `site`"):
            model.to_torch(site)
