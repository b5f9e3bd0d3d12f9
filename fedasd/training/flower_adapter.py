"""The hooks that run a stock Flower strategy, from a plug-in's `build_strategy`.

Each fold and candidate has an instance of its own. The clients have trained before its
`configure_train` runs, so it samples among their finished updates.
"""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp.mod import adaptiveclipping_mod
from flwr.serverapp.exception import AggregationError, InconsistentMessageReplies
from flwr.serverapp.strategy import FedXgbBagging, FedXgbCyclic, Strategy

from fedasd.errors import RequestRejectedError
from fedasd.models.local_update import LocalUpdate
from fedasd.plugins import call_hook
from fedasd.study import Training
from fedasd.study.seeds import derive_seed

INSTANCES_KEY = ".flower"  # in the server's state
PROXIMAL_KEY, CLIPPING_KEY, ROUND_KEY = "proximal-mu", "clipping_norm", "server-round"
FIRST_NODE_ID = 2
MAX_NODE_POLLS = 3  # FedAvg lists the nodes twice, and then once a second while it has too few


def _build_error(training: Training, reason: str) -> RequestRejectedError:
    return RequestRejectedError(
        f"training.method: the Flower strategy of {training.method!r} {reason}"
    )


@dataclass
class FinishedClients:
    """The part of a `Grid` that `configure_train` uses. It raises where Flower would wait."""

    node_ids: list[int]
    training: Training
    poll_count: int = 0

    def get_node_ids(self) -> list[int]:
        """Return the nodes that have an update in this round."""
        self.poll_count += 1
        if self.poll_count > MAX_NODE_POLLS:
            raise _build_error(
                self.training,
                f"waits for more clients than the {len(self.node_ids)} that trained in this round. "
                "Lower its min_train_nodes and min_available_nodes.",
            )
        return list(self.node_ids)


@dataclass(frozen=True)
class FlowerAdapter:
    """A `train` and an `aggregate` hook around the strategies that `build_strategy` returns."""

    build_strategy: Callable[..., Any]
    seed: int

    def create_instance(self, training: Training) -> Strategy:
        """Return a new strategy, if it is one that can aggregate weights."""
        with _silence_flower():
            strategy = call_hook(self.build_strategy, training=training)
        if not isinstance(strategy, Strategy):
            name = f"{type(strategy).__module__}.{type(strategy).__name__}"
            raise _build_error(training, f"must be from flwr.serverapp.strategy; got {name}.")
        if isinstance(strategy, FedXgbBagging | FedXgbCyclic):
            raise _build_error(training, "aggregates trees, not weights. Choose another.")
        return strategy

    def train(self, site: Any) -> LocalUpdate:
        """Train as a Flower client would, with the proximal term of any FedProx."""
        return site.descend(proximal=_find_proximal_mu(self.create_instance(site.training)))

    def aggregate(self, server: Any) -> np.ndarray:
        """Return the step from each model's weights to those that its strategy aggregates."""
        if INSTANCES_KEY not in server.state:
            instances = [self.create_instance(server.training) for _ in server.weights]
            if len(set(map(id, instances))) < len(instances):
                raise _build_error(
                    server.training,
                    "is one object, whose state all folds would share. Create it inside "
                    "`build_strategy`.",
                )
            server.state[INSTANCES_KEY] = instances
        weights = server.weights.astype(float)
        for model, strategy in enumerate(server.state[INSTANCES_KEY]):
            if server.client_counts[model]:
                seed = derive_seed(self.seed, "flower", server.number) % 2**32
                with _silence_flower(), _seed_global_generators(seed):
                    arrays = _run_round(strategy, server, model)
                for name, view in server.split_by_name(weights[model]).items():
                    view[...] = arrays[name].numpy()
        return weights - server.weights


def _run_round(strategy: Strategy, server: Any, model: int) -> ArrayRecord:
    """Run `configure_train` and `aggregate_train` for the model at index `model`."""
    training, weights = server.training, server.weights[model].astype(float)

    def pack_arrays(values: np.ndarray) -> ArrayRecord:
        views = server.split_by_name(values)
        return ArrayRecord({name: Array(view.copy()) for name, view in views.items()})

    def reply_to_message(message: Message, context: object = None) -> Message:
        client = message.metadata.dst_node_id - FIRST_NODE_ID
        metrics = {
            "num-examples": float(server.client_weights[client, model]),
            "train_loss": float(server.client_losses[client, model]),
        }
        content = RecordDict()
        content["arrays"] = pack_arrays(weights + server.updates[client, model])
        content["metrics"] = MetricRecord(metrics)  # type: ignore[arg-type]
        return Message(content, reply_to=message)

    node_ids = np.flatnonzero(server.client_weights[:, model]) + FIRST_NODE_ID
    grid: Any = FinishedClients(node_ids.tolist(), training)
    arrays, replies = pack_arrays(weights), []
    try:
        messages = strategy.configure_train(server.number, arrays, ConfigRecord(), grid)
        for message in sorted(messages, key=lambda message: message.metadata.dst_node_id):
            config = _read_config(message, strategy, arrays, training)
            if CLIPPING_KEY in config:  # it clips as `fixedclipping_mod` does, and reports if so
                replies.append(adaptiveclipping_mod(message, grid, reply_to_message))
            else:
                replies.append(reply_to_message(message))
        aggregated, _ = strategy.aggregate_train(server.number, replies)
    except (AggregationError, InconsistentMessageReplies, ValueError) as error:
        reason = str(error).rstrip(".")
        raise _build_error(training, f"failed in round {server.number}: {reason}.") from None
    if aggregated is None or set(aggregated) != set(server.split_by_name(weights)):
        raise _build_error(
            training,
            f"did not return the model's arrays in round {server.number}, from {len(replies)} "
            "replies. Check that its parameters suit that client count.",
        )
    return aggregated


def _read_config(
    message: Message, strategy: Strategy, arrays: ArrayRecord, training: Training
) -> dict[str, Any]:
    """Return the configuration in `message`, if the finished local training has followed it."""
    records = message.content.config_records.values()
    config = {key: value for record in records for key, value in record.items()}
    unsupported = sorted(config.keys() - {ROUND_KEY, CLIPPING_KEY, PROXIMAL_KEY})
    if config.get(PROXIMAL_KEY, 0.0) != _find_proximal_mu(strategy):
        unsupported.append(PROXIMAL_KEY)
    if any(record is not arrays for record in message.content.array_records.values()):
        unsupported.append("other arrays")
    if unsupported:
        raise _build_error(
            training,
            f"sends {', '.join(unsupported)} to the clients, where that has no effect. Write the "
            "clients' side as a `train` hook.",
        )
    return config


def _find_proximal_mu(strategy: Strategy) -> float:
    """Return FedProx's mu, also from inside Flower's wrappers, or 0 for another strategy."""
    if isinstance(wrapped := getattr(strategy, "strategy", None), Strategy):
        return _find_proximal_mu(wrapped)
    return float(getattr(strategy, "proximal_mu", 0.0))


@contextmanager
def _silence_flower() -> Iterator[None]:
    """Drop Flower's log lines, which would repeat for every model in every round."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger("flwr")
    logger.addFilter(is_error)
    try:
        yield
    finally:
        logger.removeFilter(is_error)


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Seed the generators from which Flower samples nodes and noise, and restore them on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
