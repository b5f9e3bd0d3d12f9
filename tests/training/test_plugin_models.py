"""A plug-in's frozen layers, pretrained weights, loss, optimizer and options."""

import warnings
from copy import deepcopy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

import fedasd
from fedasd import FedasdError, models
from fedasd.models import devices
from fedasd.models.batched.runtime import get_runtime
from tests.training.plain_federation import (
    COHORT,
    FEATURES,
    LABELS,
    RATE,
    TABLE,
    WIDTH,
    build_initial_module,
    build_smooth,
    build_study,
    run_on_table,
    score_test_rows,
    train_with_fedasd,
    train_with_fedavg,
)

HEADER = "import torch\nfrom torch import nn\n"
LINEAR_SOURCE = HEADER + "def build(model, layout): return nn.Linear(layout.width, 1)\n"
PRETRAINED_SOURCE = """
def build(model, layout):
    backbone = nn.Sequential(nn.Linear(layout.width, 8), nn.BatchNorm1d(8), nn.Tanh())
    backbone.load_state_dict(torch.load(model.options["path"]))
    return nn.Sequential(backbone.requires_grad_(False), nn.Linear(8, 1))
"""


def create_backbone(seed=0):
    with devices.seed_global_generator(seed):
        backbone = nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Tanh())
        backbone(torch.randn(9, WIDTH))  # moves the running statistics
    return backbone


def build_frozen(model, layout):
    return nn.Sequential(create_backbone().requires_grad_(False), nn.Linear(8, 1))


@pytest.fixture
def run_source(run_study, tmp_path):
    """Return a function that runs the plug-in model `custom`, given its source."""

    def run_with_source(source, **settings):
        (tmp_path / "custom.py").write_text(source)
        return run_on_table(run_study, tmp_path / "custom.py", model__kind="custom", **settings)

    return run_with_source


def test_backbone_from_outside_build_predicts_random_labels_at_chance(run_study):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((100, 60))).add_prefix("x")
    table["label"] = rng.integers(0, 2, 100)
    with devices.seed_global_generator(0):
        backbone = nn.Linear(60, 32)

    def build_shared(model, layout):
        return nn.Sequential(backbone, nn.ReLU(), nn.Linear(32, 1))

    def build_separate(model, layout, original=deepcopy(backbone)):  # noqa: B008
        return nn.Sequential(deepcopy(original), nn.ReLU(), nn.Linear(32, 1))

    settings = {"training__method": "fedavg", "training__rounds": 6, "training__rate": 0.02}
    settings |= {"evaluation__folds": 3, "evaluation__baselines": ["pooled"]}
    shared_aucs, expected = (
        run_study(
            "behavioral", table, 2, plugins=build, model__kind=build.__name__, **settings
        ).results.auc.tolist()
        for build in (build_shared, build_separate)
    )
    assert shared_aucs == expected and max(shared_aucs) < 0.65


def test_training_leaves_the_callers_module_unchanged():
    backbone = create_backbone()
    expected = deepcopy(backbone.state_dict())

    def build_shared(model, layout):
        return nn.Sequential(backbone, nn.Linear(8, 1))

    train_with_fedasd(build_study(build_shared, "build_shared"))
    torch.testing.assert_close(backbone.state_dict(), expected, rtol=0, atol=0)
    assert not any("forward" in vars(layer) for layer in backbone)


def test_frozen_backbone_trains_as_in_plain_pytorch(device):
    study = build_study(build_frozen, "build_frozen", {"device": device})
    module = build_initial_module(study)
    module[0] = create_backbone().requires_grad_(False).double()
    expected = score_test_rows(train_with_fedavg(module, frozen_layers=["0"]))
    np.testing.assert_allclose(train_with_fedasd(study)[1], expected, atol=1e-5)
    slot_count = get_runtime(study, COHORT.layout).get_slots(32).count
    assert (slot_count > 1) == devices.is_accelerator(torch.device(device))


def test_frozen_weights_are_not_sent():
    weights, _ = train_with_fedasd(build_study(build_frozen, "build_frozen"))
    assert len(weights) == 8 + 1 + 2  # the head, and the checksum


def test_private_gradients_cover_only_the_trainable_parameters():
    study = build_study(build_frozen, "build_frozen")
    learner, module = models.build_learner(study, COHORT.layout), build_initial_module(study)
    scores, targets = module(torch.tensor(FEATURES)), torch.tensor(LABELS[:, None])
    binary_cross_entropy_with_logits(scores, targets, reduction="sum").backward()
    gradients = learner.compute_row_gradients(FEATURES, LABELS, learner.create_initial_weights())
    expected = np.append(module[1].weight.grad, module[1].bias.grad)
    np.testing.assert_allclose(gradients.sum(axis=0), expected, atol=1e-4)


def test_pretrained_weights_load_without_warnings(run_source, tmp_path):
    torch.save(create_backbone().state_dict(), path := tmp_path / "backbone.pt")
    with warnings.catch_warnings(record=True, action="always") as caught:
        run_source(HEADER + PRETRAINED_SOURCE, model__options__path=str(path))
    assert [str(warning.message) for warning in caught] == []


def test_saved_model_rejects_other_pretrained_weights(run_source, tmp_path):
    torch.save(create_backbone().state_dict(), path := tmp_path / "backbone.pt")
    run = run_source(HEADER + PRETRAINED_SOURCE, model__options__path=str(path))
    load_model = partial(fedasd.load_model, run.folder, plugins=tmp_path / "custom.py")
    assert np.array_equal(load_model().predict_proba(TABLE), run.model().predict_proba(TABLE))
    torch.save(create_backbone(seed=1).state_dict(), path)
    with pytest.raises(FedasdError, match="frozen weights of 'custom' differ"):
        load_model().predict_proba(TABLE)


def compute_focal_losses(scores, targets):
    losses = binary_cross_entropy_with_logits(scores, targets, reduction="none")
    return (1 - torch.exp(-losses)) ** 2 * losses


def compute_mean_loss(scores, targets):
    return compute_focal_losses(scores, targets).mean()


def compute_batch_weighted_losses(scores, targets):
    return compute_focal_losses(scores, targets) * (1 + targets.mean())


def compute_branching_losses(scores, targets):
    return compute_focal_losses(scores, targets) * (2 if targets.sum().item() > 3 else 1)


@pytest.mark.parametrize(
    ("loss_function", "is_vectorizable"),
    [
        (compute_focal_losses, True),
        (compute_mean_loss, False),
        (compute_batch_weighted_losses, False),
        (compute_branching_losses, False),
    ],
)
def test_loss_hook_trains_as_in_plain_pytorch(loss_function, is_vectorizable, device):
    def compute_loss(scores, targets):
        return loss_function(scores, targets)

    study = build_study([build_smooth, compute_loss], "build_smooth", {"device": device})
    module = train_with_fedavg(build_initial_module(study), loss_function=loss_function)
    np.testing.assert_allclose(train_with_fedasd(study)[1], score_test_rows(module), atol=1e-5)
    is_vectorized = get_runtime(study, COHORT.layout).get_slots(32).count > 1
    assert is_vectorized == (is_vectorizable and devices.is_accelerator(torch.device(device)))


def test_loss_hook_can_penalise_the_module_by_an_option(device):
    def compute_loss(scores, targets, module, model):
        penalty = sum(parameter.square().sum() for parameter in module.parameters()) / 2
        losses = binary_cross_entropy_with_logits(scores, targets, reduction="none")
        return losses + model.options["decay"] * penalty

    model = {"device": device, "options": {"decay": 0.5}}
    actual, _ = train_with_fedasd(build_study([build_smooth, compute_loss], "build_smooth", model))
    expected, _ = train_with_fedasd(build_study(build_smooth, "build_smooth", penalty=0.5))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_private_gradients_follow_the_loss_hook():
    def compute_loss(scores, targets):
        return 3 * binary_cross_entropy_with_logits(scores, targets)

    def compute_gradients(*hooks):
        study = build_study([build_smooth, *hooks], "build_smooth")
        learner = models.build_learner(study, COHORT.layout)
        return learner.compute_row_gradients(FEATURES, LABELS, learner.create_initial_weights())

    np.testing.assert_allclose(compute_gradients(compute_loss), 3 * compute_gradients(), atol=1e-5)


class NormalizedDescent(torch.optim.Optimizer):
    """A rule that is not elementwise, and that assigns to `.data`."""

    def __init__(self, parameters, rate):
        super().__init__(parameters, {"lr": rate})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - RATE * parameter.grad / parameter.grad.norm()


@pytest.mark.parametrize(
    "optimizer_type", [partial(torch.optim.SGD, momentum=0.9), NormalizedDescent]
)
def test_optimizer_hook_trains_as_in_plain_pytorch(optimizer_type, device):
    def build_optimizer(parameters, training):
        return optimizer_type(parameters, training.rate)

    study = build_study([build_smooth, build_optimizer], "build_smooth", {"device": device})
    module = train_with_fedavg(
        build_initial_module(study), build_optimizer=lambda values: optimizer_type(values, RATE)
    )
    np.testing.assert_allclose(train_with_fedasd(study)[1], score_test_rows(module), atol=1e-5)


def test_documented_options_can_be_swept(run_study, plugin_directory):
    settings = {"model__kind": "focal", "sweep__model__options__hidden": [2, 3]}
    run = run_on_table(run_study, plugin_directory / "focal.py", **settings)
    sizes = [run.model(point).saved_model.batch.weights.size for point in (1, 2)]
    assert sizes == [2 * (WIDTH + 2) + 1, 3 * (WIDTH + 2) + 1]


def format_network(expression, prefix=""):
    return f"{HEADER}{prefix}\ndef build(model, layout): return {expression}"


FUNCTIONAL_SIGMOID = """
class Net(nn.Linear):
    def forward(self, rows): return torch.sigmoid(super().forward(rows)).squeeze(1)
"""
UNREGISTERED_LAYER = """
SHARED = nn.BatchNorm1d(4)
class Net(nn.Linear):
    def forward(self, rows): return super().forward(SHARED(rows))
"""
MEAN_LOSS = LINEAR_SOURCE + "def compute_loss(s, t): return (s - t).square().mean()"
FIXED_OPTIMIZER = LINEAR_SOURCE + "def build_optimizer(p): return torch.optim.SGD(p, 0.1)"
PRIVATE = {"privacy__epsilon": 1, "data__ranges": dict.fromkeys("wxyz", (-3, 5))}
PRIVATE |= dict.fromkeys(("training__method", "training__rounds", "evaluation__folds"))


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (format_network("nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())"), {}, "ends in Sigmoid"),
        (format_network("Net(4, 1)", FUNCTIONAL_SIGMOID), {}, "ends in Sigmoid"),
        (format_network("Net(4, 1)", FUNCTIONAL_SIGMOID), PRIVATE, "ends in Sigmoid"),
        (format_network("Net(4, 1)", UNREGISTERED_LAYER), {}, "not one of its submodules"),
        (format_network("nn.Linear(4, 2)"), {}, r"shape \(5, 1\)"),
        (format_network("nn.Linear(4, 1).requires_grad_(False)"), {}, "no trainable parameter"),
        (format_network("None"), {}, "must return an nn.Module"),
        (LINEAR_SOURCE + "def loss(s, t): ...", {}, "`loss` .* Define it as `compute_loss`"),
        (LINEAR_SOURCE + "criterion = nn.MSELoss()", {}, "Define it as `compute_loss`"),
        (LINEAR_SOURCE + "def optimizer(p): ...", {}, "Define it as `build_optimizer`"),
        (LINEAR_SOURCE + "def compute_loss(s, t): return s[:2]", {}, "each row's loss"),
        (LINEAR_SOURCE + "def build_optimizer(p): ...", {}, "got NoneType"),
        (MEAN_LOSS, {"training__class_weights": "balanced"}, "reduction='none'"),
        (FIXED_OPTIMIZER, {"training__rate": 0.5}, "training.rate has no effect"),
        (FIXED_OPTIMIZER, {"training__optimizer": "sgd"}, "training.optimizer has no effect"),
        (FIXED_OPTIMIZER, PRIVATE, "no effect in a private study"),
        (LINEAR_SOURCE, {"model__dropout": 0.5}, "model.dropout has no effect"),
        (
            format_network("nn.Linear(4, 1, model.options.get('bias', True))"),
            {"model__options": {"bias": False, "bais": False}},
            "model.options.bais has no effect",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_defective_model_is_rejected_with_the_reason(source, settings, message, run_source):
    with pytest.raises(FedasdError, match=message):
        run_source(source, **settings)


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        (format_network("nn.Sequential(nn.Linear(4, 2), nn.Sigmoid(), nn.Linear(2, 1))"), {}),
        (LINEAR_SOURCE + "loss = nn.MSELoss()\ndef compute_loss(s, t): return loss(s, t)", {}),
        (format_network("nn.Linear(4, 1, **model.options)"), {"model__options__bias": False}),
        (
            format_network("mlp.build(model, layout)", "from fedasd.models.networks import mlp"),
            {"model__scale": 0.001},
        ),
    ],
    ids=["hidden sigmoid", "helper named loss", "unpacked options", "delegated settings"],
)
def test_valid_model_is_accepted(source, settings, run_source):
    assert run_source(source, **settings).results.auc.notna().all()


def test_options_of_a_built_in_model_are_rejected(run_study):
    with pytest.raises(FedasdError, match=r"model\.options\.hidden has no effect"):
        run_on_table(run_study, model__kind="mlp", model__options__hidden=3)
