"""The statistics of each item, its differential functioning by sex, and warnings about it."""

from dataclasses import replace
from math import erfc

import numpy as np

from fedasd.analyses.document import Row
from fedasd.analyses.psychometrics import factors
from fedasd.analyses.psychometrics.factors import divide_by_variance, get_variances
from fedasd.analyses.psychometrics.moments import (
    MIN_VARIANCE,
    ItemMoments,
    is_resolved,
    summarize_stack,
)
from fedasd.analyses.psychometrics.scale import ITEMS, SEX, UNKNOWN_SEX
from fedasd.cohort import MIN_CELL_COUNT
from fedasd.statistics.false_discovery import compute_q_values

FALSE_DISCOVERY_RATE = 0.05
MIN_UNIQUENESS = 0.1  # limits one item's weight in the estimate of the trait
MAX_SD_RATIO = 5  # of an item's SD to the median item's


def compute_item_columns(covariances: np.ndarray, loadings: np.ndarray) -> Row:
    """Return the columns of items.csv that follow from the stack of item covariances."""
    variances, row_sums = get_variances(covariances), covariances.sum(axis=2)
    rest_variances = row_sums.sum(axis=1, keepdims=True) - 2 * row_sums + variances
    other_variances = variances.sum(axis=1, keepdims=True) - variances
    alphas = factors.compute_alpha(other_variances, rest_variances, variances.shape[1] - 1)
    scales = divide_by_variance(divide_by_variance(np.ones(1), variances), rest_variances)
    return (
        summarize_stack("item_rest", (row_sums - variances) * np.sqrt(scales), low=-1)
        | summarize_stack("alpha_if_deleted", alphas)
        | summarize_stack("loading", loadings, low=-1)
    )


def compute_dif_columns(moments: ItemMoments) -> Row | None:
    """Test each item's difference by sex, given the common factor. None if a sex is too rare.

    Matching on the observed total would leave part of a difference in the trait in every item. The
    factor model removes all of it: without DIF, each difference is proportional to the loading.
    """
    # Skewed scores make variances more uncertain, but not a difference in means.
    covariances = replace(moments, variance_inflation=1).draw_covariances()
    if is_resolved(covariances[:, UNKNOWN_SEX, UNKNOWN_SEX]):
        covariances = _partial_out_variable(covariances, UNKNOWN_SEX)
    sex_variances = covariances[:, SEX, SEX]  # the sexes are coded -1 and 1
    rarer_count = sex_variances[0] * (moments.person_count - 1) / 4  # a lower bound
    if rarer_count < MIN_CELL_COUNT or not is_resolved(sex_variances):
        return None
    within_sex = _partial_out_variable(covariances, SEX)[:, ITEMS, ITEMS]
    scales = np.sqrt(divide_by_variance(np.ones(1), get_variances(within_sex)))
    differences = 2 * covariances[:, ITEMS, SEX] / sex_variances[:, None] * scales
    loadings = factors.fit_common_factor(within_sex)
    weights = loadings / (1 - loadings**2).clip(min=MIN_UNIQUENESS)
    # An item with DIF biases the trait's difference, so the clearest are removed one at a time.
    is_anchor = np.ones(loadings.shape[1], bool)
    while True:
        terms = np.nan_to_num([differences, loadings]) * weights * is_anchor
        trait_differences = divide_by_variance(*(terms.sum(axis=2, keepdims=True) - terms))
        effects = differences - loadings * trait_differences
        columns = summarize_stack("dif", effects, high=np.inf)
        standard_errors = np.ma.masked_invalid(effects).std(axis=0).filled(np.nan)
        z_scores = np.abs(divide_by_variance(np.array(columns["dif"]), standard_errors))
        p_values = np.array([erfc(z / 2**0.5) for z in z_scores])
        q_values = compute_q_values(p_values)
        is_candidate = is_anchor & (q_values < FALSE_DISCOVERY_RATE)
        if not is_candidate.any() or is_anchor.sum() <= len(is_anchor) // 2 + 1:
            return columns | {"dif_p": p_values, "dif_q": q_values}
        is_anchor[np.argmax(np.where(is_candidate, z_scores, 0))] = False


def list_item_warnings(rows: list[Row], variances: np.ndarray) -> list[str]:
    """Return a warning for each way in which items of `rows` seem not to belong to the scale."""
    median_variances = np.median(variances, axis=1, keepdims=True)
    is_dominant = is_resolved(variances - MAX_SD_RATIO**2 * median_variances)
    masks = {
        "Items that run against the scale, which lowers its reliability: {}. If they are worded "
        "in reverse, correct data.reverse.": [row["loading_high"] < 0 for row in rows],
        "Items on which nobody differs: {}.": np.abs(variances[0]) < MIN_VARIANCE,
        "Items that vary far more than the others, and so dominate the total score: {}. If they "
        "are not items, remove them from data.features.": is_dominant
        & is_resolved(median_variances),
    }
    names = np.array([row["item"] for row in rows])
    return [text.format(", ".join(names[mask])) for text, mask in masks.items() if any(mask)]


def _partial_out_variable(covariances: np.ndarray, index: int) -> np.ndarray:
    column = covariances[:, :, index, None]
    return covariances - column * column.mT / column[:, index, None]
