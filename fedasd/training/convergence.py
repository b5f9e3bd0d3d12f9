"""Convergence checks for federated averaging, based only on each round's training loss."""

import numpy as np

MAX_LOSS_INCREASE = 0.03  # per row
MIN_ROUND_COUNT = 4
# A loss that decreases at a constant rate gives 0.29. One within 3% of its limit gives 0.07, if it
# approaches the limit exponentially.
MAX_LATE_FRACTION = 0.07
NEGLIGIBLE_DECREASE = 1e-12


def is_loss_unstable(curve: np.ndarray, is_sampled: bool) -> bool:
    """Return whether the loss (rounds,) ends well above its minimum, or spikes in its last quarter.

    With `is_sampled` each round sums over different clients, so it only has to end below its start.
    """
    tail = curve[-(len(curve) // 4 + 2) :]
    if is_sampled:
        return not tail.mean() <= curve[0] + MAX_LOSS_INCREASE
    ends_near_minimum = curve[-1] <= curve.min() + MAX_LOSS_INCREASE
    return not (ends_near_minimum and np.all(np.diff(tail) <= MAX_LOSS_INCREASE))


def is_loss_falling(curve: np.ndarray) -> bool:
    """Return whether the loss (rounds,) still decreases between its last two quarters.

    The decrease must exceed `MAX_LATE_FRACTION` of the total, and twice its standard error.
    """
    if len(curve) < MIN_ROUND_COUNT:
        return True
    window_size = len(curve) // 4
    previous_mean = curve[-2 * window_size : -window_size].mean()
    last_mean = curve[-window_size:].mean()
    # Second differences remove the trend, and have six times the variance of independent noise.
    noise_variance = np.mean(np.diff(curve[-2 * window_size - 1 :], 2) ** 2) / 6
    threshold = max(
        MAX_LATE_FRACTION * (curve[0] - last_mean),
        2 * np.sqrt(2 * noise_variance / window_size),
        NEGLIGIBLE_DECREASE,
    )
    return bool(previous_mean - last_mean > threshold)
