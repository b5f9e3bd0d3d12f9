"""The weight of each class in the training loss."""

import numpy as np

from fedasd.errors import RequestRejectedError
from fedasd.study import Study


def count_class_weights(study: Study) -> int:
    """Return the number of class weights of each model: 0, or the number of classes."""
    class_count = study.family.class_count
    return class_count if study.training.class_weights and class_count > 1 else 0


def compute_class_weights(study: Study, class_counts: np.ndarray) -> np.ndarray:
    """Return `ModelBatch.class_weights` for the training rows `class_counts` (models, classes).

    The weights average 1 over each model's rows, so they change no rate's or penalty's meaning.
    """
    setting, family = study.training.class_weights, study.family
    if not count_class_weights(study):
        return np.zeros((len(class_counts), 0))
    if setting == "balanced":
        weights = 1 / np.maximum(class_counts, 1)
    elif len(setting) == family.class_count:
        weights = np.broadcast_to(setting, class_counts.shape)
    else:
        raise RequestRejectedError(
            f"training.class_weights: expected 'balanced', or {family.class_count} weights for "
            f"{', '.join(family.class_names)}; got {len(setting)}."
        )
    counts = np.where(class_counts.any(axis=1, keepdims=True), class_counts, 1)
    return weights * (counts.sum(axis=1) / np.vecdot(counts, weights))[:, None]
