"""Selection of a penalty from held-out losses."""

import numpy as np
import pytest

from fedasd.training.selection import choose_penalty

PENALTIES = np.array([1.0, 125.0, 5.0, 25.0])


def select_penalty(losses):
    """Return the penalty that is selected for one fold's `losses` (penalties, rows)."""
    row_counts = np.full(len(losses), losses.shape[1])
    moment_sums = np.array([row_counts, losses.sum(axis=1), (losses**2).sum(axis=1)])
    return PENALTIES[choose_penalty(PENALTIES, moment_sums[:, None])[0]]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("row_count", [99, 100, 400])
def test_one_standard_error_rule_applies_from_100_rows_and_minimum_loss_below(seed, row_count):
    rng = np.random.default_rng(seed)
    losses = rng.exponential(size=row_count) + rng.uniform(0, 0.2, (4, 1))
    means = losses.mean(axis=1)
    standard_error = losses[means.argmin()].std() / np.sqrt(row_count)
    is_within_error = means <= means.min() + standard_error
    expected = PENALTIES[is_within_error].max() if row_count >= 100 else PENALTIES[means.argmin()]
    assert select_penalty(losses) == expected


def test_rounding_error_does_not_break_a_tie():
    losses = np.full((4, 10), 0.7) + np.array([[1e-12], [0], [0], [0]])
    assert select_penalty(losses) == 1
