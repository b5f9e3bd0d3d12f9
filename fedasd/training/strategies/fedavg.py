"""FedAvg (McMahan and others, 2017)."""

import numpy as np

from fedasd.training.strategies import ServerRound

TITLE = "FedAvg"


def aggregate(server: ServerRound) -> np.ndarray:
    """Return the mean change, so that the new weights are the mean of the sites' weights."""
    return server.change
