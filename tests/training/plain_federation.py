"""A small federation, trained by fedasd and by full-batch steps in plain PyTorch."""

from copy import deepcopy
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from fedasd import models
from fedasd.analyses.prediction.arms import FEDERATED
from fedasd.analyses.prediction.candidates import TrainingJob
from fedasd.analyses.prediction.cross_validation import train_folds
from fedasd.analyses.prediction.queries.score import Score
from fedasd.data.folds import NEVER_TESTED, Folds
from fedasd.evaluation.score_store import load_scores
from fedasd.plugins import Plugins
from fedasd.study import Study
from tests.support import build_session, build_table_cohort

WIDTH, ROUND_COUNT, EPOCH_COUNT, RATE = 4, 3, 2, 0.1
CLIENT_INDICES = np.repeat(range(5), [8, 10, 12, 14, 36])
IS_TESTED = np.arange(80) % 4 == 0
FOLDS = Folds(np.where(IS_TESTED, 0, NEVER_TESTED).astype(np.int16), np.arange(80) % 3)
FEATURES = np.random.default_rng(0).standard_normal((80, WIDTH)) + CLIENT_INDICES[:, None] / 2
LABELS = (FEATURES[:, 0] + np.random.default_rng(1).standard_normal(80) > 2).astype(float)
COHORT = build_table_cohort(FEATURES, LABELS)
SCALED = torch.tensor(StandardScaler().fit(FEATURES[~IS_TESTED]).transform(FEATURES))
TRAINING_MASKS = [(client == CLIENT_INDICES) & ~IS_TESTED for client in range(5)]
TABLE = pd.DataFrame(FEATURES, columns=list("wxyz")).assign(label=LABELS.astype(int))


def build_study(plugins=(), kind="logistic", model=None, federation=None, **training):
    defaults = {"method": "fedavg", "rounds": ROUND_COUNT, "epochs": EPOCH_COUNT, "rate": RATE}
    defaults |= {"batch": 0, "optimizer": "sgd", "penalty": 0}
    study = Study(
        model={"kind": kind} | (model or {}),
        federation=federation or {},
        training=defaults | training,
    )
    return study.attach_plugins(Plugins.load_sources(plugins))


def build_smooth(model, layout):
    return nn.Sequential(nn.Linear(layout.width, 3), nn.Tanh(), nn.Linear(3, 1))


def build_normalized(model, layout):
    layers = nn.Linear(layout.width, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1)
    return nn.Sequential(*layers)


def build_network_study(method, device="cpu", plugins=(), **training):
    plugins, model = [build_normalized, *plugins], {"device": device}
    return build_study(plugins, "build_normalized", model, method=method, **training)


def train_with_fedasd(study):
    """Return fold 0's weights, and the logits with which the clients score their test rows."""
    session = build_session(study, COHORT, CLIENT_INDICES, FOLDS)
    site_names, sites = session.plan.scope.site_names, {}
    job = TrainingJob(session, study, FEDERATED, COHORT.layout, np.ones(WIDTH, bool), site_names)
    (trained,) = train_folds(job, np.array([0]))

    def record_site(query, site, compute=Score.compute):
        sites[site.name] = site
        return compute(query, site)

    with patch.object(Score, "compute", record_site):
        session(Score(FEDERATED.name, trained.batch))
    scores = np.concatenate([load_scores(sites[name], FEDERATED.name) for name in site_names])
    return trained.batch.weights[0], scores[IS_TESTED, 0]


def build_initial_module(study):
    """Return the study's model in float64, with its initial weights."""
    learner = models.build_learner(study, COHORT.layout)
    if study.is_network:
        return learner.build_module(learner.create_initial_weights()).double()
    module = torch.nn.Linear(WIDTH, 1).double()
    torch.nn.utils.vector_to_parameters(torch.zeros(WIDTH + 1).double(), module.parameters())
    return module


def train_client(module, client, loss_function=None, build_optimizer=None, frozen_layers=()):
    """Train `module` in place on one client's rows, and return it."""
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimizer = (build_optimizer or (lambda values: torch.optim.SGD(values, RATE)))(parameters)
    mask = TRAINING_MASKS[client]
    module.train()
    for name in frozen_layers:
        module.get_submodule(name).eval()
    for _ in range(EPOCH_COUNT):
        optimizer.zero_grad()
        scores, targets = module(SCALED[mask]), torch.tensor(LABELS[mask, None])
        (loss_function or binary_cross_entropy_with_logits)(scores, targets).mean().backward()
        optimizer.step()
    return module


def average_states(modules):
    """Return the modules' mean `state_dict`, weighted by the clients' training rows."""
    row_counts, states = [mask.sum() for mask in TRAINING_MASKS], [m.state_dict() for m in modules]
    return {
        name: torch.tensor(np.average([s[name].numpy() for s in states], 0, row_counts))
        for name in states[0]
    }


def train_with_fedavg(module, **options):
    for _ in range(ROUND_COUNT):
        clients = [train_client(deepcopy(module), client, **options) for client in range(5)]
        module.load_state_dict(average_states(clients))
    return module


@torch.no_grad()
def score_test_rows(modules):
    """Return the test rows' logits under one module, or under a list with one for each client."""
    modules = modules if isinstance(modules, list) else [modules] * 5
    scores = np.array([module.eval()(SCALED)[:, 0].numpy() for module in modules])
    return scores[CLIENT_INDICES, np.arange(len(SCALED))][IS_TESTED]


def run_on_table(run_study, plugins=None, clients=3, **settings):
    """Run two folds of one round on `TABLE` through the public interface."""
    defaults = {"training__method": "fedavg", "training__rounds": 1, "evaluation__folds": 2}
    return run_study("behavioral", TABLE, clients, plugins=plugins, **defaults | settings)
