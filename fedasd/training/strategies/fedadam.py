"""FedAdam (Reddi and others, 2021), with Flower's constants and bias correction."""

import numpy as np

from fedasd.training.strategies import ServerRound

TITLE = "FedAdam"
SERVER_STATE = ("first", "second")
BETA_1, BETA_2, TAU = 0.9, 0.99, 1e-3


def aggregate(server: ServerRound) -> np.ndarray:
    """Return an Adam step, with the sites' mean change as the negative gradient."""
    first_moment, second_moment = server.state["first"], server.state["second"]
    first_moment += (1 - BETA_1) * (server.change - first_moment)
    second_moment += (1 - BETA_2) * (server.change**2 - second_moment)
    step = server.number + 1
    rate = server.training.server_rate * (1 - BETA_2**step) ** 0.5 / (1 - BETA_1**step)
    return rate * first_moment / (second_moment**0.5 + TAU)
