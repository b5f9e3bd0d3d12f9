"""FedAdagrad (Reddi and others, 2021), with Flower's constants."""

import numpy as np

from fedasd.training.strategies import ServerRound

TITLE = "FedAdagrad"
SERVER_STATE = ("squares",)
TAU = 1e-3


def aggregate(server: ServerRound) -> np.ndarray:
    """Return the mean change, divided by the root of each weight's summed squared changes."""
    sum_of_squares = server.state["squares"]
    sum_of_squares += server.change**2
    return server.training.server_rate * server.change / (sum_of_squares**0.5 + TAU)
