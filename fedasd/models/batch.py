"""The weights and preprocessing of several models that are trained together."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedasd.models.minibatches import hash_integers
from fedasd.storage import hash_arrays

FINAL_FOLD = -2  # no row is in this fold, so a model that holds it out trains on all rows
NO_INNER_FOLD = -1  # the inner fold of a model that holds out only its outer fold
PREDICTION_FIELDS = ("mean", "inverse_scale", "weights", "threshold", "calibration", "adjustment")


def create_identity_calibration(model_count: int) -> np.ndarray:
    """Return the `ModelBatch.calibration` (model_count, 2) that leaves scores unchanged."""
    return np.tile([1.0, 0.0], (model_count, 1))


@dataclass(frozen=True)
class ModelBatch:
    """Models on the first axis of every array, so that one query carries all folds and penalties.

    The field names are stored in model files. The result of `stack_batches` has a leading site
    axis, and is only for training.
    """

    fold: np.ndarray  # the held-out outer fold
    inner: np.ndarray  # the held-out inner fold
    penalty: np.ndarray
    people: np.ndarray  # the number of training rows over all sites
    mean: np.ndarray  # (models, width): centres the features, and imputes missing values
    inverse_scale: np.ndarray  # (models, width): 0 excludes a feature
    weights: np.ndarray  # (models, weight_count)
    threshold: np.ndarray  # the smallest logit that predicts the positive class
    calibration: np.ndarray  # (models, 2): the slope and intercept that map scores to logits
    # (models, values): the flattened result of `fit_adjustment`. Empty without data.adjust.
    adjustment: np.ndarray = field(default_factory=lambda: np.zeros(0))
    # (models, classes): each class's weight in the training loss. Empty without class weights.
    class_weights: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def __post_init__(self) -> None:
        for name in ("adjustment", "class_weights"):
            if np.shape(getattr(self, name)) == (0,):
                object.__setattr__(self, name, np.zeros((np.size(self.fold), 0)))

    def __len__(self) -> int:
        return self.fold.shape[-1]

    @classmethod
    def stack_batches(cls, batches: Sequence["ModelBatch"]) -> "ModelBatch":
        """Stack `batches` of equal length, one for each site that trains separate models."""
        fields = {name: [getattr(batch, name) for batch in batches] for name in vars(batches[0])}
        if len(batches) == 1:  # views, since a copy of a large model may not fit in memory
            return cls(**{name: values[None] for name, (values,) in fields.items()})
        return cls(**{name: np.stack(values) for name, values in fields.items()})

    def merge_sites(self) -> "ModelBatch":
        """Return a stacked batch with its site and model axes flattened into one."""
        return ModelBatch(
            **{
                name: values.reshape(self.fold.size, *values.shape[2:])
                for name, values in vars(self).items()
            }
        )

    def derive_seeds(self, site_seeds: np.ndarray) -> np.ndarray:
        """Return a seed (sites, models) for each site's rows in each fold and inner fold."""
        return hash_integers(hash_integers(site_seeds[:, None], self.fold), self.inner)

    def get_row_weights(self, outcome: np.ndarray) -> np.ndarray | float:
        """Return the class weight (sites, models, rows) for each `outcome` (sites, rows), or 1."""
        if not self.class_weights.size:
            return 1.0
        weights = np.broadcast_to(
            self.class_weights, (len(outcome), *self.class_weights.shape[-2:])
        )
        return np.take_along_axis(weights, outcome[:, None].astype(int), axis=2)

    def weigh_class_counts(self, class_counts: np.ndarray) -> np.ndarray:
        """Return `class_counts` (models, classes) as the training loss counts them."""
        return class_counts * self.class_weights if self.class_weights.size else class_counts

    def select_models(self, indices: np.ndarray | slice) -> "ModelBatch":
        """Return the models at `indices`, which is an index array, a mask or a slice."""
        return ModelBatch(**{name: values[indices] for name, values in vars(self).items()})

    def select_model(self, index: int) -> "ModelBatch":
        """Return a batch of the model at `index`, whose arrays are views of this batch's."""
        return self.select_models(slice(index, index + 1))

    def calibrate_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the logits of `scores` (models, outputs, rows), without a single output's axis."""
        logits = scores * self.calibration[:, :1, None] + self.calibration[:, 1:, None]
        return logits[..., 0, :] if scores.shape[-2] == 1 else logits

    def compute_digest(self) -> str:
        """Return a digest of the fields that determine the predictions."""
        return hash_arrays({name: getattr(self, name) for name in PREDICTION_FIELDS})

    def replace_weights(self, weights: np.ndarray) -> "ModelBatch":
        """Return a shallow copy of this batch with `weights`."""
        return replace(self, weights=weights)
