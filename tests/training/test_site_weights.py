"""Strategies whose sites keep weights of their own, against their papers' algorithms."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils import parameters_to_vector

from fedasd import FedasdError, models
from fedasd.analyses.prediction.queries.update import Update
from tests.training.plain_federation import (
    COHORT,
    RATE,
    ROUND_COUNT,
    TABLE,
    average_states,
    build_initial_module,
    build_network_study,
    build_study,
    run_on_table,
    score_test_rows,
    train_client,
    train_with_fedasd,
)

LAMBDA = 0.7
AGGREGATE = "def aggregate(server): return server.change\n"


def train_with_local_layer(module, prefix):
    """Return each client's module, when all tensors but those named `prefix` are averaged."""
    modules = [deepcopy(module) for _ in range(5)]
    for _ in range(ROUND_COUNT):
        state = average_states([train_client(modules[client], client) for client in range(5)])
        shared = {name: values for name, values in state.items() if not name.startswith(prefix)}
        for client_module in modules:
            client_module.load_state_dict(shared, strict=False)
    return modules


def train_with_ditto(module, is_network):
    """Run the paper's Algorithm 1, and return the personal modules."""
    personal_modules = [deepcopy(module) for _ in range(5)]
    # A linear model takes the proximal term implicitly, which equals a shorter explicit step.
    rate = RATE if is_network else RATE / (1 + RATE * LAMBDA)
    for _ in range(ROUND_COUNT):
        anchor = parameters_to_vector(module.parameters()).detach()
        for client, personal in enumerate(personal_modules):

            def compute_loss(scores, targets, personal=personal, anchor=anchor):
                distance = (parameters_to_vector(personal.parameters()) - anchor).square().sum()
                return binary_cross_entropy_with_logits(scores, targets) + LAMBDA / 2 * distance

            train_client(personal, client, compute_loss, lambda p: torch.optim.SGD(p, rate))
        clients = [train_client(deepcopy(module), client) for client in range(5)]
        module.load_state_dict(average_states(clients))
    return personal_modules


def test_fedbn_scores_each_site_as_the_reference_does(device):
    study = build_network_study("fedbn", device)
    expected = score_test_rows(train_with_local_layer(build_initial_module(study), "1."))
    np.testing.assert_allclose(train_with_fedasd(study)[1], expected, atol=1e-5)


def test_fedbn_saves_the_mean_of_the_sites_batch_norm():
    study = build_network_study("fedbn")
    expected = average_states(train_with_local_layer(build_initial_module(study), "1."))
    weights, _ = train_with_fedasd(study)
    for name, values in models.build_learner(study, COHORT.layout).split_weights(weights).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-5)


def test_fedbn_sends_no_batch_norm_before_the_last_round(monkeypatch):
    study, sent_rounds = build_network_study("fedbn"), set()
    learner, compute = models.build_learner(study, COHORT.layout), Update.compute

    def record_reply(query, site):
        reply = compute(query, site)
        changes = learner.split_weights(reply.change)
        if any(values.any() for name, values in changes.items() if name.startswith("1.")):
            sent_rounds.add(query.round_number)
        return reply

    monkeypatch.setattr(Update, "compute", record_reply)
    train_with_fedasd(study)
    assert sent_rounds == {ROUND_COUNT}


def test_ditto_scores_each_site_with_its_personal_network(device):
    study = build_network_study("ditto", device, proximal=LAMBDA)
    expected = score_test_rows(train_with_ditto(build_initial_module(study), is_network=True))
    np.testing.assert_allclose(train_with_fedasd(study)[1], expected, atol=1e-5)


def test_ditto_scores_each_site_with_its_personal_linear_model():
    study = build_study(method="ditto", proximal=LAMBDA)
    expected = score_test_rows(train_with_ditto(build_initial_module(study), is_network=False))
    np.testing.assert_allclose(train_with_fedasd(study)[1], expected, atol=1e-9)


def test_ditto_finds_the_selected_candidate_among_the_stored_ones():
    _, scores = train_with_fedasd(build_study(method="ditto", penalty=[1e6, 1.0]))
    _, expected = train_with_fedasd(build_study(method="ditto", penalty=1.0))
    np.testing.assert_allclose(scores, expected, atol=1e-9)


def test_held_out_site_is_scored_with_the_global_model(run_study):
    settings = {"training__method": ["fedavg", "ditto"], "training__rounds": 3}
    settings |= {"evaluation__scheme": "leave-site-out", "data__site": "site"}
    table = TABLE.assign(site=np.tile(["north", "south"], len(TABLE) // 2))
    results = run_study("behavioral", table, training__penalty=1, **settings).results
    assert results.brier[0] == results.brier[1]


def test_plugin_keeps_a_parameter_at_the_sites_by_name(plugin_directory):
    study = build_study(plugin_directory / "own_bias.py", method="own_bias")
    expected = score_test_rows(train_with_local_layer(build_initial_module(study), "bias"))
    np.testing.assert_allclose(train_with_fedasd(study)[1], expected, atol=1e-9)


def test_server_hook_reaches_a_parameter_by_name():
    def drop_bias(server):
        server.split_by_name(server.change)["3.bias"][:] = 0
        return server.change

    study = build_network_study("drop_bias", plugins=[drop_bias])
    learner = models.build_learner(study, COHORT.layout)
    changes = learner.split_weights(train_with_fedasd(study)[0] - learner.create_initial_weights())
    assert [name for name, values in changes.items() if not values.any()] == ["3.bias"]


def test_site_trains_from_given_weights(device, tmp_path):
    path = tmp_path / "custom.py"
    path.write_text(AGGREGATE + "def train(site): return site.descend(start=site.weights / 2)")
    study = build_network_study("custom", device, [path])
    module = build_initial_module(study)
    for _ in range(ROUND_COUNT):
        for parameter in module.parameters():
            parameter.data /= 2
        clients = [train_client(deepcopy(module), client) for client in range(5)]
        module.load_state_dict(average_states(clients))
    np.testing.assert_allclose(train_with_fedasd(study)[1], score_test_rows(module), atol=1e-5)


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("def select_local_weights(weights): return ['bais']", {}, "Did you mean 'bias'"),
        ("def train(site): return site.descend(start=[1, 2])", {}, "must give `start` the shape"),
        ("def train(site): site.train_personal_model()", {}, "needs PERSONAL_MODEL"),
        ("PERSONAL_MODEL = True", {}, "no `train` hook"),
        ("NEED_UPDATES = True", {}, "Define it as `NEEDS_UPDATES`"),
        ("LOCAL_PARAMETERS = ['bias']", {}, "Define it as `select_local_weights`"),
        ("", {"training__options__clip": 1}, "training.options.clip has no effect"),
        ("", {"training__server_rate": 0.1}, "training.server_rate has no effect"),
        ("", {"training__method": "fedbn"}, "requires a network with batch normalisation"),
        ("", {"training__method": "ditto", "evaluation__by_round": True}, "Remove evaluation"),
    ],
)
def test_unusable_strategy_is_rejected_with_the_reason(
    source, settings, message, run_study, tmp_path
):
    (path := tmp_path / "custom.py").write_text(AGGREGATE + source)
    with pytest.raises(FedasdError, match=message):
        run_on_table(run_study, path, **{"training__method": "custom"} | settings)
