"""The items of a scale, and their encoding as a vector with a public bound on its norm."""

from dataclasses import dataclass

import numpy as np

from fedasd.cohort import Cohort
from fedasd.data.tables.names import ALIASES, TOTAL_SCORE_NAMES, get_canonical_name
from fedasd.errors import RequestRejectedError, format_suggestion
from fedasd.study import Data

MIN_ITEM_COUNT, MAX_ITEM_COUNT = 3, 128
NON_ITEM_NAMES = {"age", *ALIASES, *TOTAL_SCORE_NAMES}
SEX, UNKNOWN_SEX, LABEL = -3, -2, -1  # the indices of the variables that follow the items
ITEMS = slice(SEX)
# The squared weights of the constant and of an indicator, per item. With these, the means are about
# as precise as the products.
CONSTANT_WEIGHT, INDICATOR_WEIGHT = 0.5, 0.1


@dataclass(frozen=True)
class Scale:
    """The items whose sum is the total score. It follows from the study alone."""

    names: tuple[str, ...]
    ranges: np.ndarray  # (items, 2); NaN if not declared
    is_reversed: np.ndarray  # (items,)

    @classmethod
    def from_settings(cls, data: Data) -> "Scale":
        """Select the items among the resolved data.features, or raise `RequestRejectedError`."""
        names = [n for n in data.features or () if get_canonical_name(n) not in NON_ITEM_NAMES]
        ranges = data.ranges | {n: (0, len(values) - 1) for n, values in data.categories.items()}
        reversed_names = [_find_item(name, names) for name in data.reverse]
        if not MIN_ITEM_COUNT <= len(names) <= MAX_ITEM_COUNT:
            raise RequestRejectedError(
                f"`psychometrics` takes {MIN_ITEM_COUNT} to {MAX_ITEM_COUNT} items, not counting "
                f"columns such as age; got {len(names)}. List one scale's items in data.features."
            )
        for name in names:
            if name in data.categories and data.encoding != "codes":
                raise RequestRejectedError(
                    f"The item {name!r} is categorical. Declare its scores in data.ranges; or list "
                    "its answers in order in data.categories, with data.encoding='codes'; or "
                    "remove it from data.features."
                )
            if name in reversed_names and name not in ranges:
                raise RequestRejectedError(
                    f"data.reverse: {name!r} needs its lowest and highest score in data.ranges."
                )
        bounds = np.array([ranges.get(name, (np.nan, np.nan)) for name in names], float)
        return cls(tuple(names), bounds, np.isin(names, reversed_names))

    @property
    def midpoints(self) -> np.ndarray:
        """The centre (items,) of each range, or 0 without one."""
        return np.nan_to_num(self.ranges.mean(axis=1))

    @property
    def weights(self) -> np.ndarray:
        """The factors (items + 4,) of the constant, the centred items and the three indicators."""
        constant, indicator = np.sqrt(len(self.names) * np.r_[CONSTANT_WEIGHT, INDICATOR_WEIGHT])
        half_widths = np.diff(self.ranges)[:, 0] / 2
        return np.r_[constant, 1 / np.where(half_widths > 0, half_widths, 1), [indicator] * 3]

    @property
    def max_squared_norm(self) -> float:
        """The bound on a row of `encode_rows`, in which at most two indicators are nonzero."""
        return len(self.names) * (1 + CONSTANT_WEIGHT + 2 * INDICATOR_WEIGHT)

    def compute_scores(self, cohort: Cohort) -> np.ndarray:
        """Return the item scores (rows, items), reversed within their declared ranges."""
        scores = cohort.features[:, list(map(cohort.layout.feature_names.index, self.names))]
        # In row-major order, the rounding of a row's sum does not depend on the number of rows.
        return np.ascontiguousarray(np.where(self.is_reversed, 2 * self.midpoints - scores, scores))

    def encode_rows(self, cohort: Cohort) -> np.ndarray:
        """Return each row's vector (rows, items + 4). A missing item is 0."""
        sex, scores = cohort.get_covariate("sex"), self.compute_scores(cohort) - self.midpoints
        columns = np.ones(len(cohort)), scores, 2 * sex - 1, np.isnan(sex), 2 * cohort.diagnosis - 1
        return np.nan_to_num(np.column_stack(columns)) * self.weights


def _find_item(name: str, item_names: list[str]) -> str:
    matches = [item for item in item_names if get_canonical_name(item) == get_canonical_name(name)]
    if name not in item_names and len(matches) != 1:
        raise RequestRejectedError(
            f"data.reverse: {name!r} is not an item. Spell it as in data.features."
            + format_suggestion(name, item_names)
        )
    return name if name in item_names else matches[0]
