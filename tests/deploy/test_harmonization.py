"""A ComBat model at real centres, whose shifts and scales stay with them."""

import numpy as np
import pytest

import fedasd
from fedasd.deploy.transport import control_messages
from fedasd.errors import RequestRejectedError
from tests.deploy.direct import (
    OTHER_RUN_ID,
    RUN_ID,
    load_study,
    run_across_centres,
    send_control_message,
)

SETTINGS = {
    "data.adjust": "combat",
    "data.features": ["A*"],
    "training.method": "exact",
    "training.penalty": 1,
    "evaluation.folds": 2,
    "evaluation.baselines": [],
}


@pytest.fixture
def simulated_model(consortium, tmp_path):
    options = {"settings": SETTINGS, "out": tmp_path / "run", "report": False}
    return fedasd.run("behavioral", consortium.data_paths, clients="sites", **options).model()


def test_delivered_model_holds_only_the_centres_own_effects(consortium, simulated_model):
    study = load_study(SETTINGS)
    consortium.accept_study("behavioral", consortium.data_paths, SETTINGS)
    _, model = run_across_centres(consortium.directory, study)
    fields = {"kind": control_messages.DELIVER, "run": RUN_ID, "study": study.digest}
    send_control_message(consortium, arrays=vars(model.batch), cautions=[], **fields)
    (path,) = (consortium.directory / "a/models").iterdir()
    delivered, data = fedasd.load_model(path), {"a": consortium.data_paths["a"]}
    assert (list(model.site_effects), list(delivered.saved_model.site_effects)) == ([], ["A"])
    expected = simulated_model.predict_proba(data)
    np.testing.assert_allclose(delivered.predict_proba(data), expected, atol=1e-6)


def test_validating_centres_need_their_own_reference(consortium, simulated_model):
    directory, model_path = consortium.directory, simulated_model.path
    study = load_study({}, model_path)
    consortium.accept_study(model_path, consortium.data_paths)
    with pytest.raises(RequestRejectedError, match="fedasd harmonize MODEL a=REFERENCE"):
        run_across_centres(directory, study, model_path)
    for name, path in consortium.data_paths.items():
        simulated_model.harmonize({name: path}, directory / name / "harmonized/own.safetensors")
    record, _ = run_across_centres(directory, study, model_path, OTHER_RUN_ID)
    simulated = simulated_model.validate(consortium.data_paths, directory / "validation")
    assert (
        record["arms"]["federated"]["auc"]
        == simulated.record["points"][0]["arms"]["federated"]["auc"]
    )
