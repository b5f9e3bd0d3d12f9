"""Masking of missing-value codes, and detection of outliers that may be undeclared codes."""

import re
from collections.abc import Collection

import numpy as np

from fedasd.data.tables.column import Column
from fedasd.data.tables.table import Table
from fedasd.study import Data

DEFAULT_MISSING_CODES = (-99999.0, -9999.0, -999.0)
# A value is an outlier if its distance from the other values exceeds this multiple of their range.
OUTLIER_GAP_RATIO = 20.0
CODE_GAP_RATIO = 1.0  # applies to a value that resembles a missing-value code
MIN_DISTINCT_VALUES = 5
MAX_OUTLIER_VALUES = 3  # distinct values at one end of a column
_MISSING_CODE = re.compile(r"-?(9+|9+[678]|6{3,}|7{2,}|8{2,})(\.9+)?|-[1-8]")

# FreeSurfer writes 0 for a cortical parcel that it did not find. The second pattern is ENIGMA's.
_PARCEL_MEASURE = re.compile(
    r"[lr]h[_.](?P<parcel>.+)[_.](?P<measure>thickness|area|volume|meancurv)"
    r"|[lr]_.+_(thickavg|surfavg)"
)
# The Desikan-Killiany and Destrieux parcels. In another, such as a lesion, a volume can be 0.
_ATLAS_PARCEL = re.compile(
    r"(\w*(cingulate|frontal|temporal|parietal|occipital|central|cuneus)|(frontal|temporal)pole"
    r"|pars(opercularis|orbitalis|triangularis)|bankssts|entorhinal|fusiform|insula|lingual"
    r"|parahippocampal|pericalcarine|supramarginal|(g|s|g&s|lat_fis|pole)[_.].+)"
)


def mask_missing_codes(
    table: Table, data: Data, exempt_columns: Collection[Column], is_private: bool
) -> Table:
    """Mask missing-value codes in all columns but `exempt_columns`.

    These are `data.missing`, `DEFAULT_MISSING_CODES`, codes with a value label such as "missing",
    and FreeSurfer's zero.
    """
    codes_by_pattern = data.missing if isinstance(data.missing, dict) else {}
    global_codes = data.missing if isinstance(data.missing, tuple) else ()
    codes_by_column = {
        column: codes
        for pattern, codes in codes_by_pattern.items()
        for name in table.expand_patterns([pattern])
        for column in table.match_columns(name)
    }
    lower_bounds = {
        column: low
        for pattern, (low, _) in data.ranges.items()
        for column in table.match_pattern(pattern)
    }
    replacements = {}
    for column in table.columns:
        if column not in exempt_columns:
            is_code = _match_default_codes(column, lower_bounds.get(column, np.inf), is_private)
            if codes := codes_by_column.get(column, global_codes):
                is_code |= column.match_values(codes)
            if "" in column.value_labels.values():
                is_code |= column.is_value_present & (np.array(column.labels) == "")
            if _is_parcel_measure(column.name, table):
                is_code |= column.numeric_values == 0
            if is_code.any():
                replacements[column] = column.mask_values(is_code)
    return table.replace_columns(replacements)


def _is_parcel_measure(name: str, table: Table) -> bool:
    """Return whether the column `name` is a size of a cortical parcel, which cannot be 0."""
    match = _PARCEL_MEASURE.fullmatch(name.casefold())
    if not match or match["measure"] in (None, "thickness"):
        return bool(match)
    thickness_name = f"{name[:2]}_{match['parcel']}_thickness"
    return bool(_ATLAS_PARCEL.fullmatch(match["parcel"]) or table.match_columns(thickness_name))


def _match_default_codes(column: Column, lower_bound: float, is_private: bool) -> np.ndarray:
    """Return a mask of the distinct values that are default codes and below the column's range.

    A private study may not infer that range from the data, so only the declared `lower_bound`
    applies.
    """
    numbers = column.numeric_values
    if not (numbers <= max(DEFAULT_MISSING_CODES)).any():
        return np.zeros(len(numbers), bool)
    is_code = np.isin(numbers, DEFAULT_MISSING_CODES)
    observed_minimum = 0 if is_private else np.nanmin(numbers[~is_code], initial=0)
    return is_code & (numbers < 10 * observed_minimum) & (numbers < lower_bound)


def require_no_outliers(column: Column, numbers: np.ndarray) -> None:
    """Raise if `numbers` (rows,) contains an outlier, and give the line of the first one."""
    if (is_outlier := find_outliers(numbers)).any():
        raise column.make_error(
            is_outlier,
            "this value lies far from all the others. If it is a missing-value code, list it in "
            "data.missing; otherwise declare the column's range in data.ranges.",
        )


def find_outliers(numbers: np.ndarray) -> np.ndarray:
    """Return a mask of the `numbers` (rows,) that are extreme enough to dominate a model fit."""
    sorted_values = np.unique(numbers[~np.isnan(numbers)])
    outliers = [
        *_find_tail_outliers(sorted_values),
        *_find_tail_outliers(sorted_values[::-1]),
        *_find_negative_codes(sorted_values),
    ]
    return np.isin(numbers, outliers) if outliers else np.zeros(len(numbers), bool)


def _find_tail_outliers(sorted_values: np.ndarray) -> np.ndarray:
    """Return the last few of the distinct `sorted_values` if a wide gap precedes them."""
    for tail_size in range(min(MAX_OUTLIER_VALUES, len(sorted_values) - 2), 0, -1):
        inliers, tail = sorted_values[:-tail_size], sorted_values[-tail_size:]
        gap_ratio = abs(tail[0] - inliers[-1]) / abs(inliers[-1] - inliers[0])
        has_enough_inliers = len(inliers) >= MIN_DISTINCT_VALUES
        is_code = gap_ratio > CODE_GAP_RATIO and all(map(is_likely_missing_code, tail))
        # With only three or four other values, a 9 is more likely a count than a code.
        if is_code and (abs(tail[0]) > 9 or gap_ratio > 3 or has_enough_inliers):
            return tail
        if gap_ratio > OUTLIER_GAP_RATIO and has_enough_inliers:
            return tail
    return sorted_values[:0]


def _find_negative_codes(sorted_values: np.ndarray) -> np.ndarray:
    """Return the negative values if all resemble codes, such as -9, and are not a signed scale."""
    negatives, others = sorted_values[sorted_values < 0], sorted_values[sorted_values >= 0]
    is_consecutive = len(negatives) > 1 and negatives[-1] == -1 and (np.diff(negatives) == 1).all()
    is_short_scale = negatives.tolist() == [-1] and len(others) < MIN_DISTINCT_VALUES - 1
    if is_consecutive or is_short_scale or len(others) < 2 or len(negatives) > MAX_OUTLIER_VALUES:
        return sorted_values[:0]
    return negatives if all(map(is_likely_missing_code, negatives)) else sorted_values[:0]


def is_likely_missing_code(number: float) -> bool:
    """Return whether `number` has the form of a missing-value code, such as 999 or -7."""
    return bool(_MISSING_CODE.fullmatch(f"{number:.12g}"))
