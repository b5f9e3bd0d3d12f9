"""The batched trainer against a plain PyTorch loop, and its independence of the batch."""

import weakref
from dataclasses import replace
from statistics import NormalDist

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils._python_dispatch import TorchDispatchMode

from fedasd import models
from fedasd.analyses.prediction import stacking
from fedasd.analyses.prediction.arms import FEDERATED
from fedasd.analyses.prediction.candidates import TrainingJob
from fedasd.analyses.prediction.cross_validation import train_folds
from fedasd.cohort import Layout
from fedasd.data.folds import Folds
from fedasd.models import devices, network, networks
from fedasd.models.batched import layers
from fedasd.models.batched.graphs import CapturedStep
from fedasd.models.batched.local_training import StepSettings
from fedasd.models.batched.runtime import get_runtime, release_runtime
from fedasd.models.minibatches import MinibatchSchedule
from fedasd.plugins import Plugins
from fedasd.study import Study
from fedasd.study.seeds import derive_seed, normalize_site_name
from tests.support import assert_runs_equal, build_session, build_table_cohort
from tests.training.references import (
    AVERAGING_METHODS,
    aggregate_with_flower,
    build_flower_strategy,
)

CLIENT_SIZES = [2, 9, 21, 58]  # fold 0 leaves the first client one row
CLIENT_INDICES = np.repeat(range(4), CLIENT_SIZES)
FOLDS = Folds(np.arange(90, dtype=np.int16) % 2, np.zeros(90, np.int16))
DROPOUT = 0.25
SMALL_GAN = {"augment__samples": 40, "augment__epochs": 1, "augment__scale": 0.002}


def build_batch_norm_network(model, layout):
    return nn.Sequential(
        nn.Unflatten(1, (1, 4, 4)),
        nn.Conv2d(1, 3, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(3),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(12, 6, bias=False),
        nn.BatchNorm1d(6),
        nn.Tanh(),
        nn.Dropout(DROPOUT),
        nn.Linear(6, 1),
    )


def make_cohort():
    rng = np.random.default_rng(1)
    features = rng.standard_normal((90, 16)) + CLIENT_INDICES[:, None] / 2
    features[rng.random(features.shape) < 0.05] = np.nan
    return build_table_cohort(features, np.nan_to_num(features[:, 0]) + rng.standard_normal(90) > 1)


def make_study(device, build=build_batch_norm_network, **training):
    defaults = {"rounds": 3, "epochs": 2, "batch": 8, "rate": 0.01, "penalty": 0.02}
    defaults |= {"server_rate": 0.02, "proximal": 0.5}
    study = Study(model={"kind": build.__name__, "device": device}, training=defaults | training)
    return study.attach_plugins(Plugins.load_sources(build))


def train_both_folds(study, cohort):
    session = build_session(study, cohort, CLIENT_INDICES, FOLDS)
    feature_mask = np.ones(cohort.layout.width, bool)
    job = TrainingJob(
        session, study, FEDERATED, cohort.layout, feature_mask, session.plan.scope.site_names
    )
    (trained,) = train_folds(job, np.arange(2))
    return trained


class ReferenceTrainer:
    """Trains one model at a time with `torch.optim`, in float64.

    Only the row order and the dropout draws are taken from fedasd.
    """

    def __init__(self, study, cohort, model):
        self.study, self.model, self.cohort = study, model, cohort
        self.module = networks.build_network(study, cohort.layout).double()
        self.module[-2] = nn.Identity()
        self.module[-2].register_forward_hook(lambda _, inputs, output: self.apply_dropout(output))
        self.parameters = list(self.module.parameters())
        self.statistics = [buffer for buffer in self.module.buffers() if buffer.is_floating_point()]
        self.row_masks = [
            FOLDS.outer[client == CLIENT_INDICES] != model.fold[0] for client in range(4)
        ]
        self.row_counts = np.array([mask.sum() for mask in self.row_masks])

    def apply_dropout(self, values):
        table = layers.load_random_table(torch.device("cpu"))
        draws = table[(self.offset + torch.arange(values.numel())) % len(table)].view(values.shape)
        return values * (draws >= NormalDist().inv_cdf(DROPOUT)) / (1 - DROPOUT)

    def train_client(self, client, round_number, weights, statistics, correction):
        """Return the parameters, the running statistics, the mean gradient and the first loss."""
        training, rows = self.study.training, client == CLIENT_INDICES
        scaled = (self.cohort.features[rows] - self.model.mean) * self.model.inverse_scale
        features = torch.tensor(np.nan_to_num(scaled))
        labels = torch.tensor(self.cohort.outcome[rows])
        vector_to_parameters(torch.tensor(weights), self.parameters)
        vector_to_parameters(torch.tensor(statistics), self.statistics)
        optimizer_type = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[training.optimizer]
        optimizer = optimizer_type(self.parameters, training.rate, weight_decay=training.penalty[0])
        site_seed = derive_seed(
            self.study.seed, normalize_site_name(f"client {client}"), round_number
        )
        seeds = self.model.derive_seeds(np.array([site_seed]))[0]
        schedule = MinibatchSchedule(self.row_masks[client][None], seeds, 8, training.epochs)
        batches = schedule.draw_minibatches(np.arange(schedule.step_counts[0]), 8)
        gradients, losses = [], []
        for indices, mask, seed in zip(
            *(array[:, 0] for array in vars(batches).values()), strict=True
        ):
            self.offset, indices = int(seed) % layers.RANDOM_TABLE_SIZE, indices[mask]
            for layer in (self.module[2], self.module[6]):
                layer.train(len(indices) > 1)
            loss = nn.BCEWithLogitsLoss()(self.module(features[indices])[:, 0], labels[indices])
            gradient = torch.autograd.grad(loss, self.parameters, retain_graph=True)
            gradients.append(parameters_to_vector(gradient).numpy())
            losses.append(loss.item() * len(indices))
            drift = parameters_to_vector(self.parameters) - torch.tensor(weights)
            loss = loss + drift @ torch.tensor(correction)
            if training.method == "fedprox":
                loss = loss + training.proximal / 2 * drift.square().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        state = (
            parameters_to_vector(tensors).detach().numpy()
            for tensors in (self.parameters, self.statistics)
        )
        return *state, np.mean(gradients, 0), sum(losses[: schedule.steps_per_epoch[0]])

    def train_federation(self):
        """Return the final weights and each round's loss."""
        training = self.study.training
        learner = models.build_learner(self.study, self.cohort.layout)
        weights, statistics = np.split(
            learner.create_initial_weights().astype(float), [learner.parameter_count]
        )
        is_scaffold, curve = training.method == "scaffold", []
        strategy = None if is_scaffold else build_flower_strategy(training)
        controls = np.zeros((4, len(weights)))
        for round_number in range(1, training.rounds + 1):
            corrections = np.average(controls, 0, self.row_counts) - controls
            results = [
                self.train_client(client, round_number, weights, statistics, corrections[client])
                for client in range(4)
            ]
            trained, client_statistics, gradients, losses = map(
                np.array, zip(*results, strict=True)
            )
            statistics = np.average(client_statistics, 0, self.row_counts)
            curve.append(losses.sum() / self.row_counts.sum())
            if is_scaffold:
                controls, change = gradients, np.average(trained - weights, 0, self.row_counts)
                weights = weights + training.server_rate * change
            else:
                weights = aggregate_with_flower(
                    strategy, round_number, weights, trained, self.row_counts
                )
        return np.append(weights, statistics), curve


@pytest.mark.parametrize(
    ("method", "optimizer"),
    [
        *((method, "adam") for method in AVERAGING_METHODS),
        ("fedprox", "sgd"),
        ("scaffold", "sgd"),
    ],
)
def test_strategy_equals_reference_with_unequal_clients_batch_norm_and_dropout(
    method, optimizer, device
):
    study, cohort = make_study(device, method=method, optimizer=optimizer), make_cohort()
    trained = train_both_folds(study, cohort)
    slot_count = get_runtime(study, cohort.layout).get_slots(8).count
    assert (slot_count > 1) == devices.is_accelerator(torch.device(device))
    for fold in range(2):
        reference = ReferenceTrainer(study, cohort, trained.batch.select_model(fold))
        expected, curve = reference.train_federation()
        np.testing.assert_allclose(trained.batch.weights[fold], expected, atol=2e-5)
        np.testing.assert_allclose(trained.loss_curve[:, fold], curve, atol=1e-5)


@pytest.mark.parametrize("batch_size", [0, 1, 7, 100])
def test_each_epoch_uses_each_training_row_once_in_nearly_equal_minibatches(batch_size):
    row_mask = np.random.default_rng(0).random((6, 40)) < np.linspace(0.1, 1, 6)[:, None]
    schedule = MinibatchSchedule(row_mask, np.arange(6), batch_size, epoch_count=2)
    batches = schedule.draw_minibatches(np.arange(schedule.step_counts.max()), 40)
    for model, length in enumerate(schedule.steps_per_epoch):
        indices = batches.row_indices[: 2 * length, model]
        mask = batches.row_mask[: 2 * length, model]
        first, second = np.split(indices[mask], 2)
        assert sorted(first) == sorted(second) == np.flatnonzero(row_mask[model]).tolist()
        assert len(first) < 8 or first.tolist() != second.tolist()
        assert np.ptp(mask.sum(axis=1)) <= 1 and mask.sum(axis=1).max() <= (batch_size or 40)
    resumed = schedule.select_models(np.array([5])).draw_minibatches(np.array([1]), 40)
    assert np.array_equal(resumed.row_indices[0, 0], batches.row_indices[1, 5])


@pytest.mark.parametrize(
    ("study", "data", "settings"),
    [
        ("facial", "photos", {"data__size": 16, "training__method": "scaffold"}),
        ("abide-attention", "fmri", {"training__penalty": [0.01, 0.1]}),
        ("abide", "fmri", {"model__kind": "mlp"} | SMALL_GAN),
    ],
)
def test_stacked_sites_are_bitwise_equal_to_unstacked_sites(
    study, data, settings, device, run_study, generated_data_directory, monkeypatch
):
    if not devices.is_accelerator(torch.device(device)):
        pytest.skip("a CPU does not stack a network's sites")
    settings = settings | {"model__device": device, "training__rounds": 2, "evaluation__folds": 2}
    settings |= {"evaluation__baselines": ["local", "personalised"], "training__personal_epochs": 1}
    settings |= {"federation__partition": "quantity", "federation__alpha": 5}
    stacked = run_study(study, generated_data_directory / data, 3, **settings)
    monkeypatch.setattr(stacking, "GPU_STACK_BYTES", 0)
    assert_runs_equal(stacked, run_study(study, generated_data_directory / data, 3, **settings))


@pytest.mark.parametrize(
    ("study", "data", "settings"),
    [
        ("facial", "photos", {"data__size": 16, "training__rounds": 3}),
        ("abide-attention", "fmri", {"training__rounds": 3}),
        ("abide", "fmri", {"model__kind": "attention", "privacy__epsilon": 8, "privacy__steps": 3}),
    ],
)
def test_probabilities_agree_with_the_cpu(
    study, data, settings, device, run_study, generated_data_directory
):
    if not devices.is_accelerator(torch.device(device)):
        pytest.skip("the CPU is the reference")
    settings = settings | {"evaluation__scheme": "holdout"}
    data_path = generated_data_directory / data
    run = run_study(study, data_path, 3, model__device=device, **settings)
    probabilities = run.model().predict_proba(data_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "is_accelerator", lambda device: False)
        release_runtime()
        cpu_run = run_study(study, data_path, 3, model__device="cpu", **settings)
        expected = cpu_run.model().predict_proba(data_path)
    np.testing.assert_allclose(probabilities, expected, atol=1e-3)


class CopyingFromHost(nn.Linear):
    def forward(self, values):
        return super().forward(values) * torch.tensor([2.0]).to(values.device)


class ReadingFromDevice(nn.Linear):
    def forward(self, values):
        return super().forward(values) * torch.full((), 2.0, device=values.device).item()


@pytest.fixture
def replays(monkeypatch):
    """Return a list that gets an entry for each replay of a CUDA graph."""
    replayed_steps, replay_graph = [], CapturedStep.replay_graph

    def record_replay(step, inputs):
        replayed_steps.append(id(step))
        return replay_graph(step, inputs)

    monkeypatch.setattr(CapturedStep, "replay_graph", record_replay)
    return replayed_steps


@pytest.mark.parametrize(
    ("study", "data", "settings", "graph_count"),
    [
        ("facial", "photos", {"data__size": 16}, 2),  # training and scoring
        ("abide-attention", "fmri", {}, 2),
        ("abide", "fmri", {"model__kind": "gannet"} | SMALL_GAN, 4),  # and the GAN's two stages
    ],
)
def test_built_in_network_is_replayed_from_graphs_on_cuda(
    study, data, settings, graph_count, device, replays, run_study, generated_data_directory
):
    if device != "cuda":
        pytest.skip("only CUDA has graphs")
    settings = settings | {"training__rounds": 2, "evaluation__folds": 2}
    run_study(study, generated_data_directory / data, 2, model__device=device, **settings)
    assert len(set(replays)) >= graph_count


@pytest.mark.parametrize("layer_type", [CopyingFromHost, ReadingFromDevice])
def test_network_that_cannot_be_captured_runs_without_a_graph(layer_type, device, replays):
    def build_uncapturable_network(model, layout):
        return layer_type(layout.width, 1)

    weights, expected = (
        train_both_folds(make_study(name, build_uncapturable_network), make_cohort()).batch.weights
        for name in (device, "cpu")
    )
    np.testing.assert_allclose(weights, expected, atol=1e-5)
    assert not replays
    assert torch.rand(1, device=device) < 1  # raises if the generator is still in capture mode


def test_replaced_trainer_is_freed_without_a_garbage_collection(device):
    study, cohort = make_study(device, rounds=1), make_cohort()
    runtime = get_runtime(study, cohort.layout)
    settings = StepSettings("binary", "adam", 0.01, 0.0, has_penalty=True, has_correction=False)
    trainer = weakref.ref(runtime.get_trainer(runtime.get_slots(8), settings))
    runtime.get_trainer(runtime.get_slots(8), replace(settings, rate=0.1))
    assert trainer() is None


def test_dropout_with_probability_one_zeroes_its_input(device):
    def build_dropout_network(model, layout):
        return nn.Sequential(nn.Linear(layout.width, 4), nn.Dropout(1.0), nn.Linear(4, 1))

    study, cohort = make_study(device, build_dropout_network, penalty=0.0), make_cohort()
    initial_weights = models.build_learner(study, cohort.layout).create_initial_weights()
    is_changed = train_both_folds(study, cohort).batch.weights != initial_weights
    assert not is_changed[:, :-1].any() and is_changed[:, -1].all()


class InheritedBatchNorm(nn.BatchNorm1d):
    pass


class BatchNormWithTanh(nn.BatchNorm1d):
    def forward(self, values):
        return super().forward(values).tanh()


@pytest.mark.parametrize(
    ("layer_type", "activation_type"),
    [(InheritedBatchNorm, nn.Tanh), (BatchNormWithTanh, nn.Identity)],
)
def test_batch_norm_subclass_trains_like_batch_norm_on_a_one_row_client(
    layer_type, activation_type, device
):
    def build_subclass_network(model, layout):
        module = build_batch_norm_network(model, layout)
        module[6], module[7] = layer_type(6), activation_type()
        return module

    weights, expected = (
        train_both_folds(make_study(device, build), make_cohort()).batch.weights
        for build in (build_subclass_network, build_batch_norm_network)
    )
    np.testing.assert_allclose(weights, expected, atol=2e-5)


class CenteredByBatch(nn.Linear):
    def forward(self, values):
        return super().forward(values - values.mean(0))


class BranchingOnValues(nn.Linear):
    def forward(self, values):
        return super().forward(values if values.sum().item() > 0 else -values)


@pytest.mark.parametrize("layer_type", [CenteredByBatch, BranchingOnValues])
def test_network_that_cannot_be_padded_or_vectorized_trains_one_model_at_a_time(layer_type, device):
    def build_unbatchable_network(model, layout):
        return layer_type(layout.width, 1)

    study, cohort = make_study(device, build_unbatchable_network), make_cohort()
    weights = train_both_folds(study, cohort).batch.weights
    assert get_runtime(study, cohort.layout).get_slots(8).count == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "is_accelerator", lambda device: False)
        expected = train_both_folds(
            make_study("cpu", build_unbatchable_network), cohort
        ).batch.weights
    np.testing.assert_allclose(weights, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("cnn", Layout("image", 48 * 48)),
        ("attention", Layout("connectivity", 6670)),
        ("gannet", Layout("connectivity", 276)),
        ("mlp", Layout.table("abc")),
    ],
)
def test_built_in_network_is_vectorized_on_an_accelerator(kind, layout, device):
    runtime = get_runtime(Study(model={"kind": kind, "device": device}), layout)
    assert (runtime.get_slots(32).count > 1) == devices.is_accelerator(runtime.device)


class ScalarReadCounter(TorchDispatchMode):
    """Counts the operations that make the host wait for the device."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += any(name in str(function) for name in ("_local_scalar", "nonzero", "equal"))
        return function(*args, **(kwargs or {}))


def test_transfers_and_synchronizations_do_not_grow_with_the_step_count(device, monkeypatch):
    cohort, transfers, counts = make_cohort(), [], []
    from_dlpack, convert_to_numpy = torch.from_dlpack, network.convert_to_numpy
    monkeypatch.setattr(
        torch, "from_dlpack", lambda array: transfers.append(1) or from_dlpack(array)
    )
    monkeypatch.setattr(
        network, "convert_to_numpy", lambda tensor: transfers.append(1) or convert_to_numpy(tensor)
    )
    study = make_study(device, rounds=1)
    train_both_folds(study, cohort)  # builds the slots
    for epoch_count in (1, 20):
        transfers.clear()
        with ScalarReadCounter() as counter:
            train_both_folds(study.replace_settings(training={"epochs": epoch_count}), cohort)
        counts.append((len(transfers), counter.count))
    assert counts[0] == counts[1] and counts[0][0] > 0
