"""The coordinate-wise median (Yin and others, 2018), which is Flower's FedMedian."""

import numpy as np

from fedasd.training.order_statistics import average_middle_updates
from fedasd.training.strategies import ServerRound

TITLE = "the coordinate-wise median"
NEEDS_UPDATES = True


def aggregate(server: ServerRound) -> np.ndarray:
    """Return each weight's median change."""
    return average_middle_updates(server, (server.client_counts - 1) // 2)
