"""The models and their local training. This package uses neither Flower nor the file system."""

from typing import Protocol

import numpy as np

from fedasd.arrays import Array
from fedasd.cohort import Layout
from fedasd.families import Family
from fedasd.models.batch import ModelBatch
from fedasd.models.linear import LinearLearner
from fedasd.models.local_update import DescentOptions, LocalUpdate
from fedasd.models.rows import FeatureRows
from fedasd.models.weight_specs import WeightSpec
from fedasd.study import Study


class Learner(Protocol):
    """Scoring and training for one architecture. A `ModelBatch` holds the flat weight vectors."""

    family: Family

    @property
    def weight_count(self) -> int:
        """The length of a weight vector: parameters, running statistics, and any checksum."""

    @property
    def state_count(self) -> int:
        """The number of weights that are parameters or running statistics."""

    @property
    def parameter_count(self) -> int:
        """The number of weights that are parameters."""

    @property
    def weight_specs(self) -> tuple[WeightSpec, ...]:
        """The name and shape of each parameter and running statistic that is not frozen."""

    def split_weights(self, values: Array) -> dict[str, Array]:
        """Return views of `values` (..., parameter_count or more) by name, each (..., *shape)."""

    def create_initial_weights(self) -> np.ndarray:
        """Return the weights that training starts from, shaped (weight_count,)."""

    def move_to_device(self, values: Array) -> Array:
        """Return `values` as the type of this learner's results: a numpy array or a GPU tensor."""

    def compute_logits(
        self, rows: FeatureRows, batch: ModelBatch, row_mask: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each model's calibrated score for each row, shaped (..., models, rows).

        With several classes, it is shaped (..., models, classes, rows). Scores outside `row_mask`
        (..., models, rows) may be left uncomputed.
        """

    def compute_row_scores(self, features: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return one model's scores, shaped (rows,) or (rows, classes), for scaled `features`.

        Each row's score is bitwise independent of the other rows.
        """

    def compute_row_gradients(
        self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> Array:
        """Return each row's loss gradient (rows, parameter_count) for scaled `features`."""

    def compute_input_gradients(self, features: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the derivatives (rows, outputs, width) of one model's scores by scaled `features`.

        The first axis has length 1 if they are the same for every row.
        """

    def train_locally(
        self,
        rows: FeatureRows,
        sample_weight: np.ndarray,
        batch: ModelBatch,
        descent: DescentOptions,
    ) -> LocalUpdate:
        """Run one round at each site of stacked `rows`, with `sample_weight` (sites, models, rows).

        The sites share `batch`, unless its arrays have a leading site axis.
        """


def require_trainable_model(study: Study, layout: Layout) -> None:
    """Raise if the trial pass of a plug-in network fails. `create_initial_weights` runs it."""
    if study.model.kind in study.plugins.digests:
        build_learner(study, layout).create_initial_weights()


def build_learner(study: Study, layout: Layout) -> Learner:
    """Return the learner that `model.kind` selects, for features of `layout`."""
    if not study.is_network:
        return LinearLearner(study.family, study.training, layout.width)
    from fedasd.models.network import NetworkLearner

    return NetworkLearner(study.family, study, layout)
