"""A linear model that is one step from sums, so that any person's part in it can be taken out."""

from dataclasses import dataclass

import numpy as np

from fedasd.tabulation import average_by_person


@dataclass(frozen=True)
class RowBounds:
    """The centre of the targets, and the limits that bound a row's terms in the model's sums."""

    target_means: np.ndarray  # (outputs,)
    target_limit: float  # on the norm of a row's centred targets
    feature_limit: float  # on the norm of a row's features; beyond it, the row's weight falls

    def compute_weights(self, features: np.ndarray) -> np.ndarray:
        """Return the weights (rows, 1) of scaled `features` (rows, width)."""
        squared_norms = np.vecdot(features, features)[:, None]
        return 1 / np.maximum(squared_norms / self.feature_limit**2, 1)

    def centre_targets(self, targets: np.ndarray) -> np.ndarray:
        """Centre and clip `targets` (rows, outputs)."""
        residuals = np.ascontiguousarray(targets - self.target_means)
        norms = np.sqrt(np.vecdot(residuals, residuals))[:, None]
        return residuals / np.maximum(norms / self.target_limit, 1)


@dataclass(frozen=True)
class Influence:
    """How a person's terms enter the slopes, which are `output_map @ products @ precision`."""

    bounds: RowBounds
    mean_row: np.ndarray  # (width,): of the scaled features
    precision: np.ndarray  # (width, width)
    output_map: np.ndarray  # (outputs, outputs)
    # 1 if `precision` inverts products that the person is in, and 0 if it is a constant.
    leverage_factor: float

    def remove_own_terms(
        self,
        scores: np.ndarray,
        intercepts: np.ndarray,
        features: np.ndarray,
        targets: np.ndarray,
        person_ids: np.ndarray,
    ) -> np.ndarray:
        """Return the `scores` (rows, outputs) that the model would give without each row's person.

        `features` and `targets` must hold all the rows of each person in `person_ids`.
        """
        bounds, (row_count, width) = self.bounds, features.shape
        factors = np.column_stack([np.ones(row_count), bounds.centre_targets(targets)])
        terms = factors[:, :, None] * (bounds.compute_weights(features) * features)[:, None]
        terms = terms.reshape(row_count, -1)
        person_terms = average_by_person(person_ids, np.arange(row_count), terms.__getitem__)
        directions = np.vecdot((features - self.mean_row)[:, None], self.precision)
        products = np.vecdot(person_terms.reshape(row_count, -1, width), directions[:, None])
        own_scores = np.vecdot(products[:, None, 1:], self.output_map)
        leverages = (self.leverage_factor * products[:, :1]).clip(0, 0.8)
        return intercepts + (scores - intercepts - own_scores) / (1 - leverages)
