"""Selection of a penalty from the held-out losses of the inner folds."""

import numpy as np

MIN_ROWS_FOR_ONE_SE_RULE = 100
TIE_TOLERANCE = 1e-6  # covers the rounding that depends on how the rows are divided among sites


def choose_penalty(penalties: np.ndarray, moment_sums: np.ndarray) -> np.ndarray:
    """Return each fold's index into `penalties`.

    `moment_sums` (3, folds, penalties) holds the held-out rows' count, loss and squared loss. With
    few rows one standard error spans every penalty, and the one-standard-error rule would select a
    constant model. Such a fold uses the minimum loss instead.
    """
    row_counts, loss, squared_loss = moment_sums
    standard_error = np.sqrt((squared_loss - loss**2 / np.maximum(row_counts, 1)).clip(min=0))
    return np.where(
        row_counts[:, 0] >= MIN_ROWS_FOR_ONE_SE_RULE,
        choose_by_one_standard_error(penalties, loss, standard_error),
        choose_by_minimum_loss(penalties, loss),
    )


def choose_by_one_standard_error(
    penalties: np.ndarray, loss: np.ndarray, standard_error: np.ndarray
) -> np.ndarray:
    """Return the index of each fold's largest penalty within one standard error of the minimum.

    `loss` and `standard_error` are of sums over the rows, and are shaped (folds, penalties).
    """
    minimum_index = np.arange(len(loss)), loss.argmin(axis=1)
    max_loss = loss[minimum_index] + standard_error[minimum_index] + TIE_TOLERANCE
    return np.where(loss <= max_loss[:, None], penalties, -np.inf).argmax(axis=1)


def choose_by_minimum_loss(penalties: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """Return the index of each fold's smallest penalty with minimal `loss` (folds, penalties)."""
    is_minimal = loss <= loss.min(axis=1, keepdims=True) + TIE_TOLERANCE
    return np.where(is_minimal, penalties, np.inf).argmin(axis=1)
