"""The sums from which the importance of each feature is estimated."""

from dataclasses import dataclass

import numpy as np

from fedasd.analyses.prediction.arm_data import get_site_data
from fedasd.analyses.prediction.arms import FEDERATED
from fedasd.analyses.prediction.queries.base import BatchQuery
from fedasd.cohort import CLIENT_COUNT
from fedasd.federation.parameters import QueryScope
from fedasd.federation.site import Site
from fedasd.study import Study


@dataclass(frozen=True)
class ImportanceSums:
    """Sums over the test rows, in which each person's rows have a total weight of 1."""

    person_counts: np.ndarray  # (models,)
    slopes: np.ndarray  # (models, width): of the score's absolute derivative by each feature
    squared_deviations: np.ndarray  # (width,): from the training mean
    pixels: np.ndarray  # (pixels,): empty unless the features include an image


@dataclass(frozen=True)
class FeatureImportance(BatchQuery[ImportanceSums], wire_name="FeatureImportance"):
    """For each fold, the test people and the summed size of the score's slope along each feature;
    and each feature's sum of squares and, for photos, each pixel's sum."""

    def compute(self, site: Site) -> ImportanceSums:
        batch, layout = self.load_site_models(site), site.cohort.layout
        data, row_weights = get_site_data(site, self.arm, batch), _compute_row_weights(site)
        image = layout.imaging_layout
        pixel_slice = layout.block_slices[-1] if image.form == "image" else slice(0)
        slopes, squares = np.zeros((len(batch), layout.width)), np.zeros(layout.width)
        test_weights = (site.folds.outer == batch.fold[:, None]) * row_weights
        for index, fold in enumerate(batch.fold):
            test_mask, inverse_scale = site.folds.outer == fold, batch.inverse_scale[index]
            for row_slice, rows in data.rows.select_rows(test_mask).iterate_chunks(1):
                weights = row_weights[test_mask][row_slice]
                deviations = rows.scale_features(batch.mean[index].astype(float), np.ones(1))
                gradients = data.learner.compute_input_gradients(
                    deviations * inverse_scale, batch.weights[index]
                )
                magnitudes = np.broadcast_to(_compute_magnitudes(gradients), deviations.shape)
                slopes[index] += np.einsum("r,rf->f", weights, magnitudes)
                squares += np.einsum("r,rf,rf->f", weights, deviations, deviations)
        slopes *= batch.inverse_scale * np.abs(batch.calibration[:, :1])
        pixels = np.einsum("r,rf->f", test_weights.sum(axis=0), data.rows.values[:, pixel_slice])
        return ImportanceSums(test_weights.sum(axis=1), slopes, squares, pixels)

    def list_valid_arms(self, scope: QueryScope) -> list[str]:
        return [FEDERATED.name]

    def bound(self, study: Study) -> None:
        return None


def _compute_row_weights(site: Site) -> np.ndarray:
    """Return weights (rows,) that sum to 1 over each person's rows at all clients."""
    _, person_indices, row_counts = np.unique(
        site.cohort.groups, return_inverse=True, return_counts=True
    )
    client_counts = np.nan_to_num(site.cohort.get_covariate(CLIENT_COUNT), nan=1)
    return 1 / (row_counts[person_indices] * client_counts)


def _compute_magnitudes(gradients: np.ndarray) -> np.ndarray:
    """Return the mean size (rows, width) of `gradients` (rows, outputs, width) over the outputs.

    Adding one number to every class's score changes no probability, so those are centred first.
    """
    if gradients.shape[1] > 1:
        gradients = gradients - gradients.mean(axis=1, keepdims=True)
    return np.abs(gradients).mean(axis=1)
