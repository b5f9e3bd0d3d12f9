"""Out-of-fold scores, which stay at the site that they belong to.

An arm's scores are shaped (rows, outputs + 1): each row's outputs, and then the threshold of the
model that produced them.
"""

from dataclasses import replace

import numpy as np

from fedasd.data.folds import NEVER_TESTED
from fedasd.errors import RequestRejectedError
from fedasd.families.metrics import HeldOutPredictions
from fedasd.federation.site import Site

# The arm that predicts from each site's label distribution alone.
SITE_BASELINE = "site"
# The scores of a private model that every person trained, each without their own terms.
LEFT_OUT_SCORES = "left-out"


def create_empty_scores(site: Site) -> np.ndarray:
    """Return scores of NaN for all the rows of `site`."""
    return np.full((len(site.cohort), site.study.family.output_count + 1), np.nan)


def load_scores(site: Site, arm: str) -> np.ndarray | None:
    """Return the scores of `arm` so far, or None if it has none."""
    arrays = site.store.get(_get_store_key(site, arm))
    return arrays["scores"] if arrays else site.pooled.get(arm)


def store_scores(site: Site, arm: str, scores: np.ndarray) -> None:
    """Keep the `scores` of `arm` at `site` until the run ends."""
    site.store.put(_get_store_key(site, arm), {"scores": scores})


def store_prior_shifts(site: Site, arm: str, shifts: np.ndarray) -> None:
    """Keep the `HeldOutPredictions.prior_shifts` (rows, outputs) of `arm` at `site`."""
    site.store.put(f"{_get_store_key(site, arm)}-shifts", {"shifts": shifts})


def load_prior_shifts(site: Site, arms: tuple[str, ...]) -> np.ndarray:
    """Return the test rows' shifts (arms, outputs, rows), which are 0 for an arm without any."""
    test_mask = get_test_mask(site)
    shifts = np.zeros((len(arms), site.study.family.output_count, test_mask.sum()))
    for arm, arm_shifts in zip(arms, shifts, strict=True):
        if arrays := site.store.get(f"{_get_store_key(site, arm)}-shifts"):
            arm_shifts[:] = arrays["shifts"][test_mask].T
    return shifts


def get_test_mask(site: Site) -> np.ndarray:
    """Return a mask of the rows that any fold tests."""
    return site.folds.outer != NEVER_TESTED


def load_predictions(site: Site, arms: tuple[str, ...]) -> HeldOutPredictions:
    """Return the predictions of `arms` for the test rows of `site`."""
    test_mask, arm_scores = get_test_mask(site), []
    for arm in arms:
        if (scores := load_scores(site, arm)) is None:
            raise RequestRejectedError(f"the scores of the {arm!r} arm are gone. Start a new run.")
        arm_scores.append(scores[test_mask])
        if np.isnan(arm_scores[-1][:, :-1]).any():
            raise RequestRejectedError(
                "some scores are NaN, so training diverged. Lower training.rate."
            )
    cohort = site.cohort
    predictions = HeldOutPredictions.from_scores(
        np.stack(arm_scores), cohort.outcome[test_mask], cohort.groups[test_mask]
    )
    return replace(predictions, prior_shifts=load_prior_shifts(site, arms))


def _get_store_key(site: Site, arm: str) -> str:
    return f"scores-{site.study.digest}-{arm}"
