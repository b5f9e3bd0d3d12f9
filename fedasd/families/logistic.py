"""The logistic function, its inverse and its loss."""

import numpy as np

PROBABILITY_MARGIN = 1e-12


def compute_probability(logits: np.ndarray) -> np.ndarray:
    """Return the probability of the positive class."""
    # In place, this is twice as fast as scipy's expit, and training spends much of its time here.
    inverse_odds = np.asarray(np.negative(logits, dtype=float))
    with np.errstate(over="ignore"):  # infinite inverse odds give a probability of 0
        np.exp(inverse_odds, out=inverse_odds)
    inverse_odds += 1
    return np.divide(1, inverse_odds, out=inverse_odds)[()]


def compute_logit(probabilities: np.ndarray | float) -> np.ndarray:
    """Invert `compute_probability`, with a finite result at 0 and 1."""
    clipped = np.clip(probabilities, PROBABILITY_MARGIN, 1 - PROBABILITY_MARGIN)
    return np.log(clipped / (1 - clipped))


def compute_bernoulli_variance(logits: np.ndarray) -> np.ndarray:
    """Return the variance of a binary label with these `logits`."""
    probabilities = compute_probability(logits)
    return probabilities * (1 - probabilities)


def compute_log_loss(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each row's negative log likelihood, in a form that cannot overflow."""
    tail = np.asarray(np.abs(logits, dtype=float))
    np.log1p(np.exp(np.negative(tail, out=tail), out=tail), out=tail)
    loss = (logits > 0).astype(float) - labels
    loss *= logits
    loss += tail
    return loss


def compute_log_loss_from_probability(
    logits: np.ndarray, probabilities: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return `compute_log_loss` in a third of its time, given the logits' `probabilities`."""
    loss = np.maximum(probabilities, np.finfo(float).tiny)
    np.minimum(np.log(loss, out=loss), logits, out=loss)  # the logit itself, if that underflowed
    return np.subtract((1 - labels) * logits, loss, out=loss)
