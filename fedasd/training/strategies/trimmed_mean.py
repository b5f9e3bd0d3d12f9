"""The coordinate-wise trimmed mean (Yin and others, 2018), which is Flower's FedTrimmedAvg."""

import numpy as np

from fedasd.training.order_statistics import average_middle_updates
from fedasd.training.strategies import ServerRound

TITLE = "the coordinate-wise trimmed mean"
NEEDS_UPDATES = True


def aggregate(server: ServerRound) -> np.ndarray:
    """Return each weight's mean change, without the fraction `training.trim` at each end."""
    return average_middle_updates(server, (server.training.trim * server.client_counts).astype(int))
