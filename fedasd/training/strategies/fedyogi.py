"""FedYogi (Reddi and others, 2021), with Flower's constants."""

import numpy as np

from fedasd.arrays import get_namespace
from fedasd.training.strategies import ServerRound

TITLE = "FedYogi"
SERVER_STATE = ("first", "second")
BETA_1, BETA_2, TAU = 0.9, 0.99, 1e-3


def aggregate(server: ServerRound) -> np.ndarray:
    """Return a Yogi step, whose second moment changes by a fraction of the squared change."""
    first_moment, second_moment = server.state["first"], server.state["second"]
    squared_change, xp = server.change**2, get_namespace(server.change)
    first_moment += (1 - BETA_1) * (server.change - first_moment)
    second_moment += (1 - BETA_2) * squared_change * xp.sign(squared_change - second_moment)
    return server.training.server_rate * first_moment / (second_moment**0.5 + TAU)
