"""The `attention` network uses its attention, and loads models of format 2."""

import json

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import fedasd
from experiments.interaction import write_interaction_task
from fedasd.models.batched.runtime import release_runtime
from fedasd.models.networks.attention import RegionAttention
from tests.support import ROOT


def test_built_in_study_learns_an_interaction_through_its_attention(
    run_study, tmp_path, monkeypatch
):
    write_interaction_task(tmp_path / "training", seed=0)
    run = run_study("abide-attention", tmp_path / "training", evaluation__scheme="holdout")
    assert run.results.auc[0] >= 0.95

    labels = write_interaction_task(tmp_path / "new", seed=1, person_count=300)
    model = run.model()
    assert roc_auc_score(labels, model.predict_proba(tmp_path / "new")[:, 1]) >= 0.95
    attend_regions = RegionAttention.attend_regions
    monkeypatch.setattr(
        RegionAttention,
        "attend_regions",
        lambda self, queries, *keys_and_values: attend_regions(
            self, torch.zeros_like(queries), *keys_and_values
        ),
    )
    release_runtime()  # a GPU would replay the earlier forward pass
    assert roc_auc_score(labels, model.predict_proba(tmp_path / "new")[:, 1]) < 0.65


@pytest.mark.parametrize("name", ["binary", "multiclass-with-table"])
def test_format_2_model_reproduces_its_stored_predictions(name, tmp_path):
    directory = ROOT / "tests/stored/format-2-attention" / name
    expected = json.loads((directory / "expected.json").read_text())
    model = fedasd.Run(directory).model()
    model.saved_model.write_file(tmp_path / "rewritten.safetensors")
    for predictor in (model, fedasd.load_model(tmp_path / "rewritten.safetensors")):
        probabilities = predictor.predict_proba(np.array(expected["features"]))
        np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-5)
