"""The options and the result of one round of local training."""

from dataclasses import dataclass

import numpy as np

from fedasd.arrays import Array


@dataclass(frozen=True)
class DescentOptions:
    """The inputs of a round that the study's `training` settings do not determine."""

    seeds: np.ndarray  # (sites,)
    proximal: float = 0.0  # FedProx's mu
    anchor: Array | None = None  # (..., models, parameters): of the proximal term, if not the start
    correction: Array | None = None  # (sites, models, parameters): added to each step's gradient
    rates: np.ndarray | None = None  # (..., models): the learning rates of a linear model's slopes


@dataclass(frozen=True)
class LocalUpdate:
    """The result of a round, with leading site and model axes. A strategy sees them flattened."""

    change: Array  # the trained weights minus the initial weights
    loss: np.ndarray  # summed over the first epoch
    steps: np.ndarray  # the number of gradient steps
    mean_gradient: Array | None = None  # over the steps, uncorrected; None without a correction
    extra: Array | None = None  # shaped like `change`: a second array for the server to average
