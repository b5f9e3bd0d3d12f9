"""Strategies that read each client's update: order statistics, and stock Flower strategies."""

import random
from copy import deepcopy

import numpy as np
import pytest
import torch
from flwr.serverapp import strategy as flower
from scipy.stats import trim_mean

from fedasd import FedasdError, models
from fedasd.deploy.centre.policy import require_allowed_sweep
from fedasd.deploy.deployed_study import load_deployed_sweep
from fedasd.errors import RequestRejectedError
from tests.support import build_plan
from tests.training.plain_federation import (
    COHORT,
    ROUND_COUNT,
    TABLE,
    build_initial_module,
    build_network_study,
    build_study,
    run_on_table,
    score_test_rows,
    train_client,
    train_with_fedasd,
)

SHARED_STRATEGY = flower.FedAvg()


def wrap_strategy(create_strategy):
    def build_strategy():
        return create_strategy()

    return build_strategy


def train_with_flower(create_strategy, **training):
    study = build_study(wrap_strategy(create_strategy), method="build_strategy", **training)
    return train_with_fedasd(study)[0]


@pytest.mark.parametrize(
    ("method", "reduce_values"),
    [
        ("median", lambda values: np.median(values, 0)),
        ("trimmed-mean", lambda v: trim_mean(v, 0.2)),
    ],
)
def test_order_statistic_of_a_network_equals_numpy(method, reduce_values, device):
    study = build_network_study(method, device)
    module = build_initial_module(study)
    for _ in range(ROUND_COUNT):
        states = [train_client(deepcopy(module), client).state_dict() for client in range(5)]
        stacks = {name: np.array([state[name].numpy() for state in states]) for name in states[0]}
        module.load_state_dict({n: torch.tensor(reduce_values(v)) for n, v in stacks.items()})
    np.testing.assert_allclose(train_with_fedasd(study)[1], score_test_rows(module), atol=1e-5)


def test_median_of_a_network_equals_fedmedian_through_build_strategy():
    study = build_network_study("build_strategy", plugins=[wrap_strategy(flower.FedMedian)])
    expected, _ = train_with_fedasd(build_network_study("median"))
    np.testing.assert_allclose(train_with_fedasd(study)[0], expected, atol=1e-6)


def test_median_equals_the_documented_fedmedian_plugin(run_study, plugin_directory):
    settings = {"training__method": ["median", "flower_median"], "training__rounds": 2}
    settings |= {"training__penalty": [1, 25], "federation__dropout": 0.2}
    run = run_on_table(run_study, plugin_directory / "flower_median.py", 6, **settings)
    np.testing.assert_allclose(*(run.model(point).predict_proba(TABLE) for point in (1, 2)))
    assert run.results.auc[0] == pytest.approx(run.results.auc[1])


@pytest.mark.parametrize(
    ("create_strategy", "training"),
    [
        (flower.FedAvg, {}),
        (flower.FedTrimmedAvg, {"method": "trimmed-mean"}),
        (lambda: flower.FedProx(proximal_mu=0.5), {"method": "fedprox", "proximal": 0.5}),
        (lambda: flower.FedAdam(eta=0.2), {"method": "fedadam", "server_rate": 0.2}),
        (lambda: flower.FedYogi(eta=0.2), {"method": "fedyogi", "server_rate": 0.2}),
        (lambda: flower.FedAdagrad(eta=0.2), {"method": "fedadagrad", "server_rate": 0.2}),
        (lambda: flower.FedAvgM(server_momentum=0.9), {"method": "fedavgm"}),
        (lambda: flower.MultiKrum(num_nodes_to_select=5), {}),
        (lambda: flower.QFedAvg(0.1, q=0), {"weighting": "equal"}),
    ],
)
def test_stock_strategy_equals_the_built_in_one(create_strategy, training):
    expected, _ = train_with_fedasd(build_study(**training))
    np.testing.assert_allclose(train_with_flower(create_strategy), expected, atol=1e-9)


@pytest.mark.parametrize(
    "wrapper_type",
    [
        flower.DifferentialPrivacyServerSideFixedClipping,
        flower.DifferentialPrivacyClientSideFixedClipping,
    ],
)
def test_clipping_wrapper_bounds_the_step(wrapper_type):
    weights = train_with_flower(lambda: wrapper_type(flower.FedAvg(), 0, 0.001, 5), rounds=1)
    assert 0 < np.linalg.norm(weights) <= 0.001


def test_sampling_and_noise_follow_the_seed_and_leave_the_global_generators():
    def create_strategy():
        inner = flower.FedAvg(fraction_train=0.6)
        return flower.DifferentialPrivacyServerSideFixedClipping(inner, 1.0, 1.0, 3)

    state, weights = random.getstate(), train_with_flower(create_strategy)
    assert random.getstate() == state
    random.random()
    np.testing.assert_array_equal(train_with_flower(create_strategy), weights)


def test_median_leaves_the_checksum_of_frozen_weights():
    def build_frozen(model, layout):
        frozen = torch.nn.Linear(layout.width, 3).requires_grad_(False)
        return torch.nn.Sequential(frozen, torch.nn.Linear(3, 1))

    study = build_study(build_frozen, "build_frozen", method="median")
    expected = models.build_learner(study, COHORT.layout).create_initial_weights()[-2:]
    np.testing.assert_array_equal(train_with_fedasd(study)[0][-2:], expected)


class RateSchedule(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] = 1 / server_round
        return super().configure_train(server_round, arrays, config, grid)


@pytest.mark.parametrize(
    ("create_strategy", "message"),
    [
        (lambda: None, "must be from flwr.serverapp.strategy"),
        (flower.FedXgbBagging, "aggregates trees"),
        (lambda: SHARED_STRATEGY, "is one object"),
        (lambda: flower.FedAvg(min_available_nodes=4), "waits for more clients than the 3"),
        (lambda: flower.Bulyan(num_malicious_nodes=1), "did not return the model's arrays"),
        (RateSchedule, "sends lr to the clients"),
    ],
)
def test_unusable_flower_strategy_is_rejected(create_strategy, message, run_study, monkeypatch):
    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", lambda seconds: None)
    with pytest.raises(FedasdError, match=message):
        run_on_table(run_study, wrap_strategy(create_strategy), training__method="build_strategy")


@pytest.mark.parametrize("method", ["median", "trimmed-mean"])
def test_centre_refuses_a_method_that_reads_each_update(method):
    sweep = load_deployed_sweep("behavioral", {"training.method": method})
    with pytest.raises(RequestRejectedError, match="one update can expose that centre's people"):
        require_allowed_sweep(sweep, 3, settings=None)


def test_masked_plan_has_no_query_for_each_update():
    study = build_study(method="median").replace_settings(privacy={"masking": True})
    with pytest.raises(RequestRejectedError, match="ClientUpdate asks for each site's own reply"):
        build_plan(study, COHORT.layout, "abc")


def test_clients_that_all_flip_their_labels_reverse_only_the_federated_ranking(run_study):
    settings = {"training__method": "exact", "training__rounds": None, "training__penalty": 1}
    settings |= {"evaluation__baselines": ["pooled"], "federation__label_flip": 1}
    flipped = run_on_table(run_study, **settings)
    original = run_on_table(run_study, **settings | {"federation__label_flip": None})
    np.testing.assert_allclose(
        flipped.model().predict_proba(TABLE), 1 - original.model().predict_proba(TABLE), atol=1e-6
    )
    assert flipped.results.auc[0] < 0.3 and flipped.results.auc[1] == original.results.auc[1]
