"""FedBN (Li and others, 2021)."""

from collections.abc import Sequence

import numpy as np

from fedasd.errors import RequestRejectedError
from fedasd.models.weight_specs import WeightSpec
from fedasd.training.strategies import ServerRound

TITLE = "FedBN"


def select_local_weights(weights: Sequence[WeightSpec]) -> list[str]:
    """Keep the parameters and running statistics of batch normalisation at each site."""
    if names := [weight.name for weight in weights if weight.is_batch_norm]:
        return names
    raise RequestRejectedError(
        "training.method='fedbn' requires a network with batch normalisation that is not frozen, "
        "such as model.kind='mlp'. Otherwise set training.method=fedavg."
    )


def aggregate(server: ServerRound) -> np.ndarray:
    """Return the mean change, as FedAvg does."""
    return server.change
