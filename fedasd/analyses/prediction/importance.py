"""What the federated model uses: the rows of importance.csv, for any model and outcome.

A feature's importance is the mean size of the score's derivative by it, over the test persons,
times the feature's SD. For a linear model that is the size of the standardised coefficient.
"""

from collections.abc import Sequence

import numpy as np

from fedasd.analyses.analysis import Result
from fedasd.analyses.document import Row
from fedasd.analyses.prediction.queries.importance import ImportanceSums
from fedasd.cohort import MIN_CELL_COUNT, Layout

FEATURE, REGION = "feature", "region"  # the values of the `kind` column
MIN_IMAGE_PERSON_COUNT = 20  # the mean of fewer faces can resemble one of them
SIGNIFICANT_DIGITS = 6


def estimate_importance(batches: Sequence[ImportanceSums], layout: Layout) -> Result:
    """Return importance.csv and any mean image, from the sums of each batch of folds."""
    person_counts = np.concatenate([sums.person_counts for sums in batches])
    slopes, imaging = np.concatenate([sums.slopes for sums in batches]), layout.imaging_layout
    person_count = person_counts.sum()
    min_count = MIN_IMAGE_PERSON_COUNT if imaging.form == "image" else MIN_CELL_COUNT
    if round(person_count) < min_count:
        return Result({}, (f"Importance is left out: it requires {min_count} tested people.",))
    if not slopes.any():
        return Result({}, ("Importance is left out: the scores have no slope along any feature.",))

    sds = np.sqrt(np.sum([sums.squared_deviations for sums in batches], axis=0) / person_count)
    # A fold of few persons counts in the mean, but gives no figure of its own.
    is_shown = person_counts.round() >= MIN_CELL_COUNT
    fold_slopes = slopes[is_shown] / person_counts[is_shown, None]
    values = np.vstack([slopes.sum(axis=0) / person_count, fold_slopes]) * sds
    rows, details = _build_rows(FEATURE, layout.feature_names, values), {}
    if imaging.form == "connectivity":
        region_values = _combine_by_region(values[:, layout.block_slices[-1]], imaging.side)
        rows = _build_rows(REGION, list_region_names(imaging), region_values) + rows
    elif imaging.form == "image":
        mean_image = np.sum([sums.pixels for sums in batches], axis=0) / person_count
        details["mean_image"] = _round_significant(mean_image, 3)
    return Result({"importance": rows}, details=details)


def list_region_names(scans: Layout) -> Sequence[str]:
    """Return the regions' names, or else their numbers from 1."""
    return scans.names or [str(number) for number in range(1, scans.side + 1)]


def _combine_by_region(values: np.ndarray, region_count: int) -> np.ndarray:
    """Return the root mean square (sets, regions) of `values` (sets, connections) by region."""
    endpoints = np.concatenate(np.triu_indices(region_count, 1))
    squares = [np.bincount(endpoints, np.tile(row**2, 2), region_count) for row in values]
    return np.sqrt(np.array(squares) / (region_count - 1))


def _build_rows(kind: str, names: Sequence[str], values: np.ndarray) -> list[Row]:
    """Return rows by descending importance. `values` holds the mean, and then each fold's."""
    ranks = np.array([_rank_descending(row) for row in values])
    columns: dict[str, Sequence] = {
        "feature": names,
        "importance": _round_significant(values[0], SIGNIFICANT_DIGITS),
        "rank": ranks[0].tolist(),
    }
    fold_values, fold_ranks, empty_column = values[1:], ranks[1:], [None] * len(names)
    fold_columns: dict[str, Sequence] = dict.fromkeys(
        ("importance_sd", "best_fold_rank", "worst_fold_rank", "fold_agreement"), empty_column
    )
    if len(fold_values) > 1:
        fold_columns = {
            "importance_sd": _round_significant(fold_values.std(axis=0, ddof=1), 3),
            "best_fold_rank": fold_ranks.min(axis=0).tolist(),
            "worst_fold_rank": fold_ranks.max(axis=0).tolist(),
            "fold_agreement": [_compute_rank_agreement(fold_ranks)] * len(names),
        }
    columns |= fold_columns
    return [
        {"kind": kind} | {name: column[index] for name, column in columns.items()}
        for index in np.argsort(ranks[0], kind="stable").tolist()
    ]


def _rank_descending(values: np.ndarray) -> np.ndarray:
    """Return 1 plus the number of larger values, so that equal values share a rank."""
    return np.sort(-values).searchsorted(-values) + 1


def _compute_rank_agreement(ranks: np.ndarray) -> float | None:
    """Return the mean correlation between two folds' `ranks` (folds, items), if each one varies."""
    if not np.ptp(ranks, axis=1).all():
        return None
    return round(float(np.corrcoef(ranks)[np.triu_indices(len(ranks), 1)].mean()), 3)


def _round_significant(values: np.ndarray, digit_count: int) -> list[float]:
    return [float(f"{value:.{digit_count}g}") for value in values.tolist()]
