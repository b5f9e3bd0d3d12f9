"""Give every peer fedasd's network and split, as standardised arrays.

BENCH_TASK is the path of a file written by `Task.export_arrays`.
"""

import json
import os
from functools import cache

import numpy as np
import torch

from fedasd.cohort import Layout
from fedasd.models import networks
from fedasd.study import Study

DEVICE = os.environ.get("BENCH_DEVICE", "cpu")


@cache
def load_arrays():
    return dict(np.load(os.environ["BENCH_TASK"]))


@cache
def load_settings():
    return json.loads(str(load_arrays()["settings"]))


def load_client_rows(client_index):
    row_mask = load_arrays()["client_indices"] == client_index
    return tuple(
        torch.from_numpy(load_arrays()[name][row_mask]).to(DEVICE)
        for name in ("train", "train_labels")
    )


def build_model():
    layout = Layout.from_json(load_settings()["layout"])
    if load_settings()["model"]["kind"] == "logistic":
        return torch.nn.Linear(layout.width, 1)
    return networks.build_network(Study(model=load_settings()["model"]), layout)


def build_optimizer(parameters, lr=None, **options):
    weight_decay = (
        0 if load_settings()["model"]["kind"] == "logistic" else load_settings()["penalty"][0]
    )
    optimizer_class = (
        torch.optim.Adam if load_settings()["optimizer"] == "adam" else torch.optim.SGD
    )
    return optimizer_class(
        parameters, lr=lr or load_settings()["rate"], weight_decay=weight_decay, **options
    )


def compute_loss(model, features, labels):
    return torch.nn.functional.binary_cross_entropy_with_logits(model(features).reshape(-1), labels)


def train_model(model, optimizer, features, labels):
    model.train()
    batch_count = -(-len(labels) // (load_settings()["batch"] or len(labels)))
    for _ in range(load_settings()["epochs"]):
        for batch in torch.randperm(len(labels)).tensor_split(batch_count):
            optimizer.zero_grad()
            compute_loss(model, features[batch], labels[batch]).backward()
            optimizer.step()


def print_results(model, timestamps):
    """Print the test accuracy and the median interval between the rounds' end `timestamps`."""
    with torch.no_grad():
        features = torch.from_numpy(load_arrays()["test"]).to(DEVICE)
        predictions = model.eval()(features).reshape(-1).cpu().numpy() >= 0
    results = {
        "accuracy": float((predictions == load_arrays()["test_labels"]).mean()),
        "round": float(np.median(np.diff(timestamps))),
    }
    print("RESULT", json.dumps(results), flush=True)
