"""SCAFFOLD (Karimireddy and others, 2020).

A site's control variate is the mean of its gradients over its last round. With SGD that equals the
paper's option II, and it is also defined under Adam.
"""

from dataclasses import replace

import numpy as np

from fedasd.models.local_update import LocalUpdate
from fedasd.training.strategies import ServerRound, SiteRound

TITLE = "SCAFFOLD"
SERVER_STATE = SITE_STATE = ("control",)
SENDS_EXTRA = True


def train(site: SiteRound) -> LocalUpdate:
    """Train locally, correcting each gradient by the server's control variate minus the site's."""
    control = site.state["control"]
    update = site.descend(correction=site.server_state["control"] - control)
    assert update.mean_gradient is not None
    site.state["control"] = update.mean_gradient
    return replace(update, extra=update.mean_gradient - control)


def aggregate(server: ServerRound) -> np.ndarray:
    """Return the step, and keep the control variate the mean over all sites, sampled or not."""
    assert server.extra is not None
    server.state["control"] += server.participation * server.extra
    return server.training.server_rate * server.change
