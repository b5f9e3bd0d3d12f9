"""Coordinate-wise order statistics of the clients' updates."""

import numpy as np

from fedasd.training.strategies import ServerRound


def average_middle_updates(server: ServerRound, cut_counts: np.ndarray) -> np.ndarray:
    """Return each weight's mean update without the `cut_counts` (models,) smallest and largest.

    Each client that has training rows for a model counts once.
    """
    assert server.updates is not None and server.client_weights is not None
    steps = np.zeros(server.weights.shape)
    for model, cut_count in enumerate(cut_counts):
        updates = server.updates[server.client_weights[:, model] > 0, model]
        if len(updates):
            updates.sort(axis=0)
            steps[model] = updates[cut_count : len(updates) - cut_count].mean(axis=0)
    return steps
