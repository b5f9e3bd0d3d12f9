"""Ditto (Li, Hu, Beirami and Smith, 2021)."""

import numpy as np

from fedasd.models.local_update import LocalUpdate
from fedasd.training.strategies import ServerRound, SiteRound

TITLE = "Ditto"
PERSONAL_MODEL = True


def train(site: SiteRound) -> LocalUpdate:
    """Train the site's personal model near the global one, and the global one as FedAvg does."""
    site.train_personal_model(proximal=site.training.proximal)
    return site.descend()


def aggregate(server: ServerRound) -> np.ndarray:
    """Return the mean change, as FedAvg does."""
    return server.change
