"""The small-cell rules of an exact Table 1, for groups that partition a published total.

A number's cell counts are (persons with a value, persons who differ from the commonest value). A
categorical variable's are its persons in each category.
"""

import numpy as np

from fedasd.cohort import MIN_CELL_COUNT

NUMERIC_CELL_COUNT = 2
MIN_QUARTILE_COUNT = 2 * MIN_CELL_COUNT  # with fewer, the summaries would give nearly every value


def has_small_cell(cell_counts: np.ndarray) -> np.ndarray:
    """Return whether any of `cell_counts` (..., cells) is neither 0 nor large enough to show."""
    return np.asarray(((cell_counts > 0) & (cell_counts < MIN_CELL_COUNT)).any(axis=-1))


def add_complementary_groups(
    is_withheld: np.ndarray, cell_counts: np.ndarray, remainder: np.ndarray, is_numeric: bool
) -> np.ndarray:
    """Return `is_withheld` (groups,) with the smallest groups that protect the withheld ones.

    Subtraction from the total reveals the union of the withheld groups and of `remainder`, the cell
    counts of the persons who are in no group.
    """
    is_withheld = is_withheld.copy()
    # A union has at least as many persons who differ as its parts have together.
    is_constant = is_numeric & (cell_counts[:, -1] == 0)
    sizes = cell_counts[:, 0] if is_numeric else cell_counts.sum(axis=1)
    for index in np.lexsort((sizes, is_constant)):
        union = remainder + cell_counts[is_withheld].sum(axis=0)
        if not (has_small_cell(union) or (is_numeric and union[0] and not union[1])):
            break
        is_withheld[index] = True
    return is_withheld
