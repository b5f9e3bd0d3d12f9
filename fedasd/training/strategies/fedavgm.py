"""FedAvgM (Hsu, Qi and Brown, 2019)."""

import numpy as np

from fedasd.study import Training
from fedasd.training.strategies import ServerRound

TITLE = "FedAvgM"
SERVER_STATE = ("velocity",)


def compute_rate_factor(training: Training) -> float:
    """Return `1 - training.momentum`, since momentum amplifies each step by its reciprocal."""
    return 1 - training.momentum


def aggregate(server: ServerRound) -> np.ndarray:
    """Return a step with heavy-ball momentum on the sites' mean change."""
    velocity = server.state["velocity"]
    velocity *= server.training.momentum
    velocity += server.change
    return server.training.server_rate * velocity
