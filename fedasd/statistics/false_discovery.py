"""The adjustment of p values for their number."""

import numpy as np


def compute_q_values(p_values: np.ndarray) -> np.ndarray:
    """Return Benjamini and Hochberg's q values, over the features that have a p value."""
    order = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    q_values = np.full(len(p_values), np.nan)
    scaled = p_values[order] * len(order) / np.arange(1, len(order) + 1)
    q_values[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return q_values
