"""Each strategy against Flower's, or against its paper's algorithm, with PyTorch at the clients."""

import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedasd import FedasdError, models
from fedasd.errors import RequestRejectedError
from fedasd.models import networks
from fedasd.models.batch import FINAL_FOLD
from fedasd.plugins import Plugins
from fedasd.storage import Store
from fedasd.study import Study
from fedasd.study.settings import BUILT_IN_METHODS
from fedasd.training.averaging import sample_clients
from fedasd.training.site_weights import SiteStateStore
from fedasd.training.strategies import STRATEGY_ROLE
from tests.support import build_table_cohort, fit_fold, get_weights
from tests.training.references import (
    AVERAGING_METHODS,
    aggregate_with_flower,
    build_flower_strategy,
)

ROUND_COUNT, EPOCH_COUNT, RATE, SERVER_RATE, MU = 4, 3, 0.3, 0.2, 0.5
CLIENT_ROW_COUNTS = [10, 10, 20, 50]
CLIENT_INDICES = np.repeat(range(4), CLIENT_ROW_COUNTS)


def smooth(model, layout):
    """Build a network that is differentiable everywhere. The name is its `model.kind`."""
    return torch.nn.Sequential(
        torch.nn.Linear(layout.width, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)
    )


def build_cohort():
    rng = np.random.default_rng(1)
    features = rng.standard_normal((90, 5)) + CLIENT_INDICES[:, None] / 2
    return build_table_cohort(features, features[:, 0] + rng.standard_normal(90) > 1)


def build_study(method, kind="logistic", weighting="samples", **federation):
    training = {"method": method, "weighting": weighting, "penalty": 0, "rounds": ROUND_COUNT}
    training |= {"epochs": EPOCH_COUNT, "rate": RATE, "server_rate": SERVER_RATE, "proximal": MU}
    training |= {"batch": 0, "optimizer": "sgd", "trim": 0.3}
    study = Study(training=training, model={"kind": kind}, federation=federation)
    return study.attach_plugins(Plugins.load_sources(smooth))


class ReferenceClients:
    """Local training written directly in PyTorch, independently of the package's trainers."""

    def __init__(self, study, cohort):
        self.study, self.labels = study, torch.tensor(cohort.outcome)
        self.features = torch.tensor(StandardScaler().fit_transform(cohort.features))
        if study.is_network:
            self.module = networks.build_network(study, cohort.layout).double()
        else:
            self.module = torch.nn.Linear(5, 1).double()
        learner = models.build_learner(study, cohort.layout)
        self.initial_weights = learner.create_initial_weights().astype(float)
        is_weighted = study.training.weighting == "samples"
        self.averaging_weights = np.array(CLIENT_ROW_COUNTS if is_weighted else [1] * 4)

    def sample_indices(self, round_number):
        names = tuple(f"client {index}" for index in range(4))
        sampled_names = sample_clients(self.study, names, round_number) or names
        return [names.index(name) for name in sampled_names]

    def train_client(self, client_index, global_weights, correction=0.0):
        weights, row_mask = global_weights, torch.tensor(client_index == CLIENT_INDICES)
        mu = MU * (self.study.training.method == "fedprox")
        for _ in range(EPOCH_COUNT):
            vector_to_parameters(torch.tensor(weights), self.module.parameters())
            logits = self.module(self.features[row_mask]).ravel()
            loss = binary_cross_entropy_with_logits(logits, self.labels[row_mask])
            gradients = torch.autograd.grad(loss, list(self.module.parameters()))
            step = RATE * (parameters_to_vector(gradients).numpy() + correction)
            if self.study.is_network:
                weights = weights - step - RATE * mu * (weights - global_weights)
            else:  # the proximal operator
                weights = (weights - step + RATE * mu * global_weights) / (1 + RATE * mu)
        return weights


def train_with_flower(clients):
    strategy, weights = build_flower_strategy(clients.study.training), clients.initial_weights
    for round_number in range(1, ROUND_COUNT + 1):
        indices = clients.sample_indices(round_number)
        client_weights = [clients.train_client(index, weights) for index in indices]
        weights = aggregate_with_flower(
            strategy, round_number, weights, client_weights, clients.averaging_weights[indices]
        )
    return weights


def train_with_reference_scaffold(clients):
    """Run the paper's Algorithm 1 with option II, and with weighted means."""
    weights = clients.initial_weights
    controls = np.zeros((4, len(weights)))
    for round_number in range(1, ROUND_COUNT + 1):
        server_control = np.average(controls, 0, clients.averaging_weights)
        indices = clients.sample_indices(round_number)
        client_weights = [
            clients.train_client(index, weights, server_control - controls[index])
            for index in indices
        ]
        changes = np.array(client_weights) - weights
        controls[indices] -= changes / (EPOCH_COUNT * RATE) + server_control
        weights = weights + SERVER_RATE * np.average(changes, 0, clients.averaging_weights[indices])
    return weights


@pytest.mark.parametrize("method", [*AVERAGING_METHODS, "median", "trimmed-mean", "ditto"])
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"weighting": "equal", "fraction": 0.75},
        {"dropout": 0.4},
        {"kind": "smooth", "fraction": 0.5},
    ],
)
def test_strategy_matches_its_reference_implementation(method, case):
    study, cohort = build_study(method, **case), build_cohort()
    train_reference = train_with_reference_scaffold if method == "scaffold" else train_with_flower
    expected = train_reference(ReferenceClients(study, cohort))
    actual = fit_fold(study, cohort, CLIENT_INDICES, FINAL_FOLD).weights[0]
    np.testing.assert_allclose(actual, expected, atol=2e-5 if study.is_network else 1e-9)


def test_settings_list_every_built_in_strategy():
    assert sorted(BUILT_IN_METHODS) == sorted(["exact", *STRATEGY_ROLE.built_in])


def test_scaffold_converges_to_the_exact_fit_under_client_drift():
    cohort = build_cohort()
    training = {"penalty": 5, "rounds": 150, "epochs": 20, "rate": 0.3}
    exact, scaffold, fedavg = (
        fit_fold(
            Study(training=training | {"method": method}), cohort, cohort.outcome, FINAL_FOLD
        ).weights
        for method in ("exact", "scaffold", "fedavg")
    )
    assert np.abs(scaffold - exact).max() < 1e-5 < 0.05 < np.abs(fedavg - exact).max()


@pytest.mark.parametrize("method", ["exact", *AVERAGING_METHODS, "ditto"])
def test_masked_unstacked_clients_match_unmasked_stacked_clients(
    method, run_study, generated_data_directory
):
    settings = {"training__method": method, "evaluation__folds": 2}
    if method != "exact":
        settings |= {"training__rounds": 4, "federation__dropout": 0.3}
    data = generated_data_directory / "questionnaire.csv"
    unmasked, masked = (
        run_study("behavioral", data, 20, privacy__masking=masking, **settings)
        for masking in (False, True)
    )
    assert np.array_equal(get_weights(unmasked), get_weights(masked))
    assert unmasked.results.drop(columns="bytes_sent").equals(
        masked.results.drop(columns="bytes_sent")
    )


def test_dropout_removes_the_expected_fraction_of_clients_but_never_all():
    site_names = tuple(map(str, range(20)))
    study = Study(training={"method": "fedavg"}, federation={"dropout": 0.3})
    sample_sizes = [
        len(sample_clients(study, site_names, round_number)) for round_number in range(300)
    ]
    assert np.mean(sample_sizes) == pytest.approx(14, abs=0.4)
    study = study.replace_settings(federation={"dropout": 0.99})
    assert all(sample_clients(study, site_names[:3], round_number) for round_number in range(50))


def test_repeated_round_starts_from_the_same_site_state():
    store = SiteStateStore(Store(), "state", np.array([FINAL_FOLD]))
    assert store.load_state(1) is None
    store.save_state(3, np.zeros(1), np.ones(1))
    assert (store.load_state(3), store.load_state(5)) == (0, 1)
    assert store.load_state(1) is None  # a restarted fit
    with pytest.raises(RequestRejectedError, match="later round"):
        store.load_state(2)


def test_documented_strategy_plugin_clips_each_site_change(plugin_directory):
    def fit_weights(method, **options):
        study = build_study(method).replace_settings(
            training={"options": options, "rounds": 1, "server_rate": 1}
        )
        study = study.attach_plugins(Plugins.load_sources(plugin_directory / "clipped.py"))
        return fit_fold(study, build_cohort(), CLIENT_INDICES, FINAL_FOLD).weights

    assert np.allclose(fit_weights("clipped", longest=100), fit_weights("fedavg"))
    assert 0.005 < np.linalg.norm(fit_weights("clipped", longest=0.01)) <= 0.01


UNDECLARED_EXTRA = "from fedasd.training.strategies.scaffold import *\nSENDS_EXTRA = False"
REPLACED_FIELDS = """
from dataclasses import replace
SENDS_EXTRA = True
def aggregate(server): return server.change
def train(site):
    update = site.descend()
    return replace(update, {})
"""


@pytest.mark.parametrize("field", ["change", "loss", "extra"])
def test_train_hook_may_return_lists(field, tmp_path):
    source_field = "loss" if field == "loss" else "change"
    path = tmp_path / "custom.py"
    path.write_text(REPLACED_FIELDS.format(f"{field}=update.{source_field}.tolist()"))
    studies = (
        build_study("custom").attach_plugins(Plugins.load_sources(path)),
        build_study("fedavg"),
    )
    actual, expected = (
        fit_fold(study, build_cohort(), CLIENT_INDICES, FINAL_FOLD) for study in studies
    )
    np.testing.assert_array_equal(actual.weights, expected.weights)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def aggregate(server): pass", "`aggregate` of 'custom' must return the step"),
        ("def aggregate(server): pass\ndef train(site): pass", "must return an update"),
        (UNDECLARED_EXTRA, "Set SENDS_EXTRA"),
        (REPLACED_FIELDS.format("loss=0.0"), r"`loss` with shape \(\d+,\); got \(\)"),
        (REPLACED_FIELDS.format("change=update.change[0]"), "must return `change` with shape"),
        (REPLACED_FIELDS.format("extra=1.0"), "must return `extra` with shape"),
        ("def train(site): pass", "must define `aggregate`"),
    ],
)
def test_invalid_strategy_plugin_is_rejected_with_the_reason(
    source, message, run_study, generated_data_directory, tmp_path
):
    (tmp_path / "custom.py").write_text(source)
    with pytest.raises(FedasdError, match=message):
        run_study(
            "behavioral",
            generated_data_directory / "questionnaire.csv",
            3,
            plugins=tmp_path / "custom.py",
            training__method="custom",
        )


def test_misspelled_method_suggests_the_closest_name(run_study, generated_data_directory):
    with pytest.raises(FedasdError, match="Did you mean 'scaffold'"):
        run_study(
            "behavioral",
            generated_data_directory / "questionnaire.csv",
            3,
            training__method="scafold",
        )
