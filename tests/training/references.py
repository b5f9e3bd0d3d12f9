"""Flower's server-side strategies, as reference implementations."""

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from fedasd.engines.base import set_task_identity

AVERAGING_METHODS = ("fedavg", "fedprox", "fedavgm", "fedadam", "fedyogi", "fedadagrad", "scaffold")


def build_flower_strategy(training):
    rate = training.server_rate
    return {
        "fedavg": flower.FedAvg,
        "fedprox": lambda: flower.FedProx(proximal_mu=training.proximal),
        "fedavgm": lambda: flower.FedAvgM(server_learning_rate=rate, server_momentum=0.9),
        "fedadam": lambda: flower.FedAdam(eta=rate),
        "fedyogi": lambda: flower.FedYogi(eta=rate),
        "fedadagrad": lambda: flower.FedAdagrad(eta=rate),
        "median": flower.FedMedian,
        "trimmed-mean": lambda: flower.FedTrimmedAvg(beta=training.trim),
        "ditto": flower.FedAvg,  # its global model
    }[training.method]()


def aggregate_with_flower(strategy, round_number, weights, client_weights, sample_counts):
    """Return the global weights after `strategy` aggregates one round's `client_weights`."""
    set_task_identity()
    has_record = isinstance(strategy, flower.FedAvgM)
    strategy.current_arrays = ArrayRecord({"w": Array(weights)}) if has_record else {"w": weights}
    replies = []
    for node_id, (values, count) in enumerate(zip(client_weights, sample_counts, strict=True), 2):
        arrays = ArrayRecord({"w": Array(values)})
        metrics = MetricRecord({"num-examples": int(count)})
        request = Message(RecordDict(), node_id, "train")
        replies.append(Message(RecordDict({"a": arrays, "m": metrics}), reply_to=request))
    return np.asarray(strategy.aggregate_train(round_number, replies)[0]["w"].numpy())
