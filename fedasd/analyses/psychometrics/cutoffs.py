"""The sensitivity and specificity of the total score at each cut-off."""

import numpy as np

from fedasd.analyses.analysis import Result
from fedasd.analyses.document import Row
from fedasd.analyses.psychometrics.moments import MIN_SIGNAL_TO_NOISE, ItemMoments
from fedasd.analyses.psychometrics.queries import MAX_BIN_COUNT, TotalScoreCounts
from fedasd.cohort import MIN_CELL_COUNT
from fedasd.families.fieller import estimate_noisy_auc, estimate_noisy_proportion
from fedasd.federation.session import QuerySession
from fedasd.statistics.table_one.small_cells import has_small_cell

MIN_BIN_COUNT = 12
RANGE_SD_COUNT = 4.0  # the bins cover the mean total ± this many SDs
SPARSE_NOTE = "There is no cut-off table, since the classes have too few people with every item."


def estimate_cutoffs(session: QuerySession, moments: ItemMoments, class_size: float) -> Result:
    """Return cutoffs.csv and the total's AUC. `class_size` is that of the smaller class."""
    noise_sd = session.compute_noise_sd(TotalScoreCounts())
    query = _build_histogram_query(
        *moments.estimate_total_range(RANGE_SD_COUNT), class_size, noise_sd
    )
    cutoffs, counts = query.cutoffs, session(query).values.round(6)  # (2, len(cutoffs) + 1)
    min_count = max(MIN_CELL_COUNT, MIN_SIGNAL_TO_NOISE * noise_sd * counts.shape[1] ** 0.5)
    if counts.sum(axis=1).min() < min_count:
        return Result({}, (SPARSE_NOTE,))
    below = counts.cumsum(axis=1)[:, :-1].T  # (cutoffs, 2)
    # Noise can make a cumulative count fall. Without noise, this changes nothing.
    below = (np.maximum.accumulate(below) + np.minimum.accumulate(below[::-1])[::-1]) / 2
    above = (counts.sum(axis=1) - below).round(6)
    youden = (below / (below + above)).clip(0, 1) @ [1, -1]
    indices = np.flatnonzero(counts[:, 1:].any(axis=0) & below.any(axis=1))
    if not noise_sd:
        indices = _select_disclosable_cutoffs(indices, below, above, youden)
    if not len(indices):
        return Result({}, (SPARSE_NOTE,))
    rows, best_index = [], indices[youden[indices].argmax()]
    for index in indices:
        variances = noise_sd**2 * (index + 1), noise_sd**2 * (len(cutoffs) - index)
        counts_by_name = {
            "sensitivity": (above[index, 1], below[index, 1], *variances[::-1]),
            "specificity": (below[index, 0], above[index, 0], *variances),
        }
        row: Row = {"cutoff": cutoffs[index]}
        for name, arguments in counts_by_name.items():
            interval = estimate_noisy_proportion(*arguments)
            row |= zip((name, f"{name}_low", f"{name}_high"), interval, strict=True)
        rows.append(row | {"youden": youden[index], "selected": index == best_index})
    auc = estimate_noisy_auc(counts, (noise_sd, noise_sd))
    return Result({"cutoffs": rows}, details={"total_auc": auc})


def _build_histogram_query(
    low: float, high: float, class_size: float, noise_sd: float
) -> TotalScoreCounts:
    """Space round cut-offs so that the bins' summed noise is about the sampling error."""
    width, bin_count = max(high - low, 1e-6), float(MAX_BIN_COUNT)
    if noise_sd:  # bins that are narrower than one point would add only noise
        useful_count = min(class_size / 4 / noise_sd**2, width)
        bin_count = np.clip(useful_count, min(MIN_BIN_COUNT, max(width, 3)), MAX_BIN_COUNT)
    steps = 10 ** np.floor(np.log10(width / bin_count)) * np.array([1, 2, 5, 10])
    step = steps[steps >= width / bin_count][0]
    start, stop = np.floor(np.round([low / step, high / step], 6)) + 1
    return TotalScoreCounts(
        float(start * step), float(step), int(np.clip(stop - start, 1, MAX_BIN_COUNT))
    )


def _select_disclosable_cutoffs(
    indices: np.ndarray, below: np.ndarray, above: np.ndarray, youden: np.ndarray
) -> np.ndarray:
    """Return those of `indices` that leave no small cell in a tail, or between any two of them.

    They are taken in descending order of Youden's index, so the best cut-off has precedence.
    """
    indices = indices[~has_small_cell(np.hstack([below, above])[indices].round(6))]
    selected: list[int] = []
    for index in indices[np.argsort(-youden[indices], kind="stable")]:
        if not has_small_cell(np.abs(below[selected] - below[index]).round(6)).any():
            selected.append(index)
    return np.sort(selected)
