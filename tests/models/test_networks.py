"""The built-in networks and the GAN, at the default and at the published widths."""

import os

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedasd import FedasdError, models
from fedasd.cohort import Cohort, Layout
from fedasd.models import networks
from fedasd.models.batch import FINAL_FOLD
from fedasd.models.gan import generation
from fedasd.models.gan.generation import GanRequest, generate_rows
from fedasd.models.gan.networks import count_parameters
from fedasd.models.networks.gannet import Gannet
from fedasd.study import Study
from tests.support import build_table_cohort, fit_fold, get_metric_values

AAL_LAYOUT = Layout("connectivity", 6670)
requires_full_width = pytest.mark.skipif(
    not os.environ.get("FEDASD_FULL_WIDTH"), reason="set FEDASD_FULL_WIDTH=1; needs 10 GB"
)


def test_gannet_without_queries_and_keys_matches_multihead_attention():
    torch.manual_seed(0)
    published = torch.nn.MultiheadAttention(120, 10, batch_first=True)
    network = Gannet(120, 1.0, 0.0)
    value_projection, output_projection = network.attention
    value_projection.load_state_dict(
        {"weight": published.in_proj_weight[240:], "bias": published.in_proj_bias[240:]}
    )
    output_projection.load_state_dict(published.out_proj.state_dict())
    token = torch.randn(5, 1, 120)
    expected = published(token, token, token)[0][:, 0]
    torch.testing.assert_close(network.attention(token[:, 0]), expected)


def test_region_token_indexes_its_row_of_the_connectivity_matrix():
    network = networks.build_network(Study(model={"kind": "attention"}), Layout("connectivity", 6))
    assert network.cells.view(4, 4).tolist() == [
        [6, 0, 1, 2],
        [0, 6, 3, 4],
        [1, 3, 6, 5],
        [2, 4, 5, 6],
    ]


@pytest.mark.parametrize("method", ["fedavg", "fedprox"])
def test_round_at_one_site_matches_a_pytorch_training_loop(method):
    rng = np.random.default_rng(0)
    cohort = build_table_cohort(rng.standard_normal((30, 4)), np.arange(30) % 2)
    training = {"method": method, "rounds": 1, "epochs": 3, "batch": 0, "proximal": 5.0}
    study = Study(model={"kind": "gannet"}, training=training)
    batch = fit_fold(study, cohort, np.zeros(30), FINAL_FOLD)

    network = networks.build_network(study, cohort.layout)
    initial_weights = models.build_learner(study, cohort.layout).create_initial_weights()
    vector_to_parameters(torch.tensor(initial_weights), network.parameters())
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    inputs = torch.tensor((cohort.features - batch.mean) * batch.inverse_scale, dtype=torch.float32)
    for _ in range(3):
        optimizer.zero_grad()
        loss = torch.nn.BCEWithLogitsLoss()(
            network(inputs)[:, 0], torch.tensor(cohort.outcome).float()
        )
        change = parameters_to_vector(network.parameters()) - torch.tensor(initial_weights)
        (loss + (method == "fedprox") * 2.5 * change.square().sum()).backward()
        optimizer.step()
    expected = parameters_to_vector(network.parameters()).detach()
    np.testing.assert_allclose(batch.weights[0], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("kind", "method", "rate"),
    [("attention", "fedavg", 0.003), ("gannet", "fedprox", 0.003), ("mlp", "fedadam", 0.01)],
)
def test_each_network_learns_and_predicts(kind, method, rate, run_study, generated_data_directory):
    run = run_study(
        "abide",
        generated_data_directory / "fmri",
        model__kind=kind,
        training__method=method,
        training__rate=rate,
        evaluation__folds=2,
    )
    assert get_metric_values(run)[0, 1] > 0.7
    assert run.model().evaluate(generated_data_directory / "fmri").value["auc"] > 0.9


def test_batch_norm_gives_finite_predictions_with_single_row_clients(run_study):
    features = np.random.default_rng(0).standard_normal((20, 3))
    run = run_study(
        "behavioral",
        (features, np.arange(20) % 2),
        20,
        model__kind="mlp",
        training__method="fedavg",
        training__rounds=2,
        evaluation__folds=2,
    )
    assert np.isfinite(run.model().predict_proba(features)).all()


def test_generated_rows_match_their_class_and_differ_from_the_real_rows():
    labels = np.arange(120) % 2
    rows = np.random.default_rng(0).standard_normal((120, 6)) + 3 * labels[:, None]
    (generated,) = generate_rows(Study(augment={"epochs": 200}), [GanRequest(rows, labels, 400, 0)])
    assert np.bincount(generated.labels).tolist() == [200, 200]
    assert (
        generated.rows[generated.labels == 1].mean() - generated.rows[generated.labels == 0].mean()
        > 1.5
    )
    assert generated.quality[0, 2] / 400 > 0.05


def test_gan_trains_once_per_fold_and_unaugmented_baseline_matches_a_run_without_it(
    run_study, generated_data_directory, monkeypatch
):
    requests = []

    def record_requests(study, new_requests, checkpoints):
        requests.extend(new_requests)
        return generate_rows(study, new_requests, checkpoints)

    monkeypatch.setattr(generation, "generate_rows", record_requests)
    settings = {
        "augment__samples": 100,
        "augment__epochs": 2,
        "evaluation__folds": 3,
        "training__method": "fedavg",
    }
    data = generated_data_directory / "fmri"
    run = run_study("abide", data, evaluation__baselines=["unaugmented"], **settings)
    assert len(requests) == 4 * (3 + 1)
    assert run.results.n.tolist() == [160, 160]
    unaugmented_run = run_study(
        "abide", data, evaluation__folds=3, training__method="fedavg", evaluation__calibrate=False
    )
    assert np.array_equal(get_metric_values(run, "unaugmented"), get_metric_values(unaugmented_run))
    assert run.record["points"][0]["augmentation"]["rows"] == pytest.approx(100, abs=3)
    (small_client_point,) = run_study("abide", data, 20, **settings).record["points"]
    assert any("too small for a GAN" in note for note in small_client_point["notes"])


def test_network_that_exceeds_available_memory_is_rejected(run_study, generated_data_directory):
    with pytest.raises(FedasdError, match="GB of memory"):
        run_study("abide", generated_data_directory / "fmri", model__kind="mlp", model__scale=100)


@requires_full_width
@pytest.mark.parametrize("kind", ["gannet", "mlp"])
def test_published_classifier_takes_a_step_at_full_width(kind):
    study = Study(
        model={"kind": kind, "scale": 1}, training={"rounds": 1, "batch": 64, "rate": 1e-4}
    )
    cohort = Cohort.from_outcome(np.arange(64) % 2).with_block(
        AAL_LAYOUT, np.random.default_rng(0).standard_normal((64, 6670))
    )
    change = (
        fit_fold(study, cohort, np.zeros(64), FINAL_FOLD).weights[0]
        - models.build_learner(study, AAL_LAYOUT).create_initial_weights()
    )
    assert len(change) > 40e6
    assert np.median(np.abs(change)) == pytest.approx(1e-4, rel=0.2)


@requires_full_width
def test_published_autoencoder_and_gan_take_a_step_at_full_width():
    study = Study(augment={"scale": 1, "components": 0, "epochs": 1, "rate": 1e-5})
    rows = np.random.default_rng(0).standard_normal((64, 6670))
    (generated,) = generate_rows(study, [GanRequest(rows, np.arange(64) % 2, 8, 0)])
    assert count_parameters(study.augment, 6670) > 200e6
    assert generated.rows.shape == (8, 6670) and np.isfinite(generated.rows).all()
