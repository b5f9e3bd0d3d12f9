"""FedProx (Li and others, 2020)."""

import numpy as np

from fedasd.models.local_update import LocalUpdate
from fedasd.training.strategies import ServerRound, SiteRound

TITLE = "FedProx"


def train(site: SiteRound) -> LocalUpdate:
    """Train locally, with a proximal term on the distance from the round's initial weights."""
    return site.descend(proximal=site.training.proximal)


def aggregate(server: ServerRound) -> np.ndarray:
    """Return the mean change, as FedAvg does."""
    return server.change
