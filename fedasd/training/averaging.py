"""The server's side of federated averaging: rounds of local training, aggregated by a strategy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedasd.arrays import Array, convert_like, get_namespace
from fedasd.errors import FedasdError
from fedasd.models import Learner
from fedasd.storage import Store
from fedasd.study import Study
from fedasd.study.seeds import derive_rng, normalize_site_name
from fedasd.training.strategies import ServerRound, Strategy, get_strategy

# Checkpoint keys. The dot avoids a collision with the names of a strategy's state.
WEIGHTS_KEY, CURVE_KEY = ".weights", ".curve"


@dataclass(frozen=True)
class ClientUpdates:
    """Each participating client's result, shaped (clients, models, ...)."""

    changes: np.ndarray
    aggregation_weights: np.ndarray
    mean_losses: np.ndarray


@dataclass(frozen=True)
class RoundMeans:
    """Weighted means over a round's participating sites, with the models on the first axis."""

    change: Array  # (models, weight_count)
    extra: Array | None  # (models, parameters)
    participation: np.ndarray
    loss: np.ndarray
    clients: ClientUpdates | None = None  # if the strategy needs them


# Takes the round number and the strategy's shared state, as arrays (models, parameters).
RoundFunction = Callable[[int, list[Array]], RoundMeans]


def run_rounds(
    train_round: RoundFunction,
    weights: Array,
    study: Study,
    learner: Learner,
    checkpoints: Store,
    checkpoint_key: str,
    on_round_end: Callable[[int], None] = lambda round_number: None,
) -> np.ndarray:
    """Train `weights` (models, weight_count) in place, and return each round's `RoundMeans.loss`.

    Training resumes from the checkpoint under `checkpoint_key`, if there is one.
    """
    strategy = get_strategy(study)
    hook_width = learner.state_count if strategy.needs_updates else learner.parameter_count
    parameters, local_columns = (
        weights[:, :hook_width],
        strategy.get_local_mask(learner).nonzero()[0],
    )
    checkpoint = checkpoints.get(checkpoint_key) or {}
    loss_curve = list(checkpoint.get(CURVE_KEY, ()))
    if checkpoint:
        weights[:] = convert_like(checkpoint[WEIGHTS_KEY], weights)
        state_names = checkpoint.keys() - {WEIGHTS_KEY, CURVE_KEY}
        state = {name: convert_like(checkpoint[name], weights) for name in state_names}
    else:
        zeros_like = get_namespace(weights).zeros_like
        state = {name: zeros_like(parameters) for name in strategy.server_state}
    del checkpoint
    for round_number in range(len(loss_curve) + 1, study.training.rounds + 1):
        shared_state = [state[name][:, : learner.parameter_count] for name in strategy.shared_state]
        means = train_round(round_number, shared_state)
        if len(local_columns):  # the sites send them in the last round only, and no hook sees them
            local_means = weights[:, local_columns] + means.change[:, local_columns]
            for changes in (means.change, *([means.clients.changes] if means.clients else [])):
                changes[..., local_columns] = 0
        server = _build_server_round(round_number, study, learner, parameters, means, state)
        parameters += _compute_server_step(strategy, server)
        weights[:, hook_width:] += means.change[:, hook_width:]  # running statistics
        if len(local_columns):
            weights[:, local_columns] = local_means
        loss_curve.append(means.loss)
        del means, server  # as large as the model, and not needed during the next round
        on_round_end(round_number)
        checkpoints.put(
            checkpoint_key, state | {WEIGHTS_KEY: weights, CURVE_KEY: np.array(loss_curve)}
        )
    return np.array(loss_curve)


def sample_clients(
    study: Study, site_names: tuple[str, ...], round_number: int
) -> tuple[str, ...] | None:
    """Return the sites that train in `round_number`, or None if all do. At least one trains."""
    federation, site_count = study.federation, len(site_names)
    if not federation.is_sampled or site_count < 2:
        return None
    sample_size = max(1, int(site_count * federation.fraction))
    sampling_rng = derive_rng(study.seed, "members", round_number)
    sampled = sampling_rng.choice(site_count, sample_size, replace=False)
    dropout_draws = derive_rng(study.seed, "dropout", round_number).random(sample_size)
    participates = (dropout_draws >= federation.dropout) | (dropout_draws == dropout_draws.max())
    sorted_names = sorted(site_names, key=normalize_site_name)
    return tuple(sorted_names[index] for index in sorted(sampled[participates]))


def _build_server_round(
    round_number: int,
    study: Study,
    learner: Learner,
    weights: Array,
    means: RoundMeans,
    state: dict[str, Array],
) -> ServerRound:
    columns, clients = np.s_[..., : weights.shape[1]], means.clients
    return ServerRound(
        round_number,
        study.training,
        weights,
        means.change[columns],
        means.extra,
        convert_like(means.participation[:, None], weights),
        state,
        learner.split_weights,
        updates=clients.changes[columns] if clients else None,
        client_weights=clients.aggregation_weights if clients else None,
        client_losses=clients.mean_losses if clients else None,
    )


def _compute_server_step(strategy: Strategy, server: ServerRound) -> np.ndarray:
    step = strategy.aggregate(server)
    if np.shape(step) != server.weights.shape:
        raise FedasdError(
            f"training.method: `aggregate` of {server.training.method!r} must return the step with "
            f"the shape of `server.change`, {tuple(server.weights.shape)}; "
            f"got {tuple(np.shape(step))}."
        )
    return step
