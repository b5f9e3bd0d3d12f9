"""Connectivity features of one scan file, computed independently of every other scan."""

from pathlib import Path

import numpy as np

from fedasd.cohort import Layout, is_sequential_numbering
from fedasd.data.fmri.censoring import compute_retained_mask
from fedasd.data.fmri.formats import SYMMETRY_TOLERANCE, LabelledMatrix, read_matrix
from fedasd.errors import FedasdError
from fedasd.storage import Arrays

MAX_REGION_COUNT = 1100
MIN_TIME_POINT_COUNT = 20
MAX_ABSOLUTE_CORRELATION = 1 - 1e-7  # keeps Fisher's z finite
# A time series has a higher lag-1 autocorrelation along time than across regions. A reversed
# difference above this margin suggests that the array is transposed.
AUTOCORRELATION_MARGIN = 0.3
CONFOUND_NAMES = {"trans_x", "rot_x", "framewise_displacement", "global_signal", "a_comp_cor_00"}
REGION_BY_TIME = "region-by-time"
AMBIGUOUS_ORIENTATION_KEY = "may_be_turned"  # stored in the feature cache


def extract_connectivity(
    path: Path,
    measure: str,
    matrix_kind: str | None,
    orientation: str | None,
    outlier_path: Path | None = None,
    array: np.ndarray | None = None,
) -> Arrays:
    """Return a scan's `features` (connections,), its region `codes` as bytes, and format flags.

    `measure`, `matrix_kind` and `orientation` are the values of data.connectivity, data.matrix and
    data.orientation. The time points that the file at `outlier_path` censors are omitted. An
    `array` replaces the file's content, and `path` then only names it in messages.
    """
    if array is not None and array.ndim != 2:
        raise FedasdError(f"{path}: has {array.ndim} axes; expected time points and regions.")
    scan = read_matrix(path) if array is None else LabelledMatrix(array.astype(float))
    if CONFOUND_NAMES.intersection(scan.column_names):
        raise FedasdError(
            f"{path}: its columns are confounds, not regions. Move it out of the data directory."
        )
    symmetric_matrix = _to_symmetric_matrix(scan.values)
    is_transposed = orientation == REGION_BY_TIME if orientation else _has_only_row_names(scan)
    if symmetric_matrix is not None:
        values, codes = symmetric_matrix, scan.column_names or scan.row_names
    elif is_transposed and not scan.has_declared_axes:
        values, codes = scan.values.T, scan.row_names
    else:
        values, codes = scan.values, scan.column_names
    _validate_regions(path, values.shape[1], codes)
    if is_matrix := symmetric_matrix is not None:
        correlation = convert_to_correlation(path, values, matrix_kind)
    else:
        correlation = compute_correlation(_select_time_points(path, values, outlier_path))
    is_flat = _find_flat_regions(correlation)
    if is_flat.all():
        raise FedasdError(f"{path}: every region has a constant signal. Remove the scan.")
    has_region_names = bool(codes) and not is_sequential_numbering(codes)
    is_orientation_known = is_matrix or orientation or has_region_names or scan.has_declared_axes
    dtype = float if measure == "fisher-z" else np.float32
    return {
        "features": compute_features(correlation, measure).astype(dtype),
        "codes": np.frombuffer("\t".join(codes).encode(), np.uint8),
        "has_flat_region": np.array(is_flat.any()),
        "is_matrix": np.array(is_matrix),
        AMBIGUOUS_ORIENTATION_KEY: np.array(
            not is_orientation_known and _is_likely_transposed(values)
        ),
    }


def compute_correlation(series: np.ndarray) -> np.ndarray:
    """Return the Pearson correlation matrix of `series` (time points, regions).

    A flat region, whose signal is constant, has zero correlation with every other region.
    """
    centred = series - series.mean(axis=0)
    norms = np.linalg.norm(centred, axis=0)
    centred /= np.where(norms > 1e-10 * np.abs(series).max(axis=0), norms, np.inf)
    correlation = centred.T @ centred
    np.fill_diagonal(correlation, 1)
    return correlation


def compute_features(correlation: np.ndarray, measure: str) -> np.ndarray:
    """Return the strict upper triangle of a function of the correlation matrix R.

    By `measure`, that is R for "pearson", the matrix logarithm of (R + I) / 2 for "log", or
    arctanh(R) for "fisher-z", which is NaN for the connections of a flat region.
    """
    upper_mask = ~np.tri(len(correlation), dtype=bool)
    if measure == "fisher-z":
        is_flat = _find_flat_regions(correlation)
        clipped = correlation[upper_mask].clip(-MAX_ABSOLUTE_CORRELATION, MAX_ABSOLUTE_CORRELATION)
        return np.where((is_flat | is_flat[:, None])[upper_mask], np.nan, np.arctanh(clipped))
    if measure == "log":
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)
        logarithm = (eigenvectors * np.log((eigenvalues.clip(min=0) + 1) / 2)) @ eigenvectors.T
        # Feature scaling would amplify the rounding errors of a flat region.
        logarithm[np.abs(logarithm) < 1e-12] = 0
        return logarithm[upper_mask]
    return correlation[upper_mask]


def mark_flat_regions_missing(features: np.ndarray) -> np.ndarray:
    """Return `features` (connections,) with NaN for each region whose connections are all zero."""
    region_count = Layout("connectivity", len(features)).side
    ends = np.array(np.triu_indices(region_count, 1))
    has_signal = np.bincount(ends[:, features != 0].ravel(), minlength=region_count) > 0
    return np.where(has_signal[ends].all(axis=0), features, np.nan)


def convert_to_correlation(path: Path, matrix: np.ndarray, matrix_kind: str | None) -> np.ndarray:
    """Convert a symmetric `matrix` of correlations, covariances or Fisher's z to correlations."""
    matrix_kind = matrix_kind or _infer_matrix_kind(np.diag(matrix))
    if matrix_kind is None:
        raise FedasdError(
            f"{path}: the matrix type cannot be inferred from its diagonal. Set data.matrix to "
            "'correlation', 'fisher-z' or 'covariance'."
        )
    correlation = np.nan_to_num(np.tanh(matrix) if matrix_kind == "fisher-z" else matrix, posinf=0)
    if matrix_kind == "covariance":
        standard_deviations = np.sqrt(np.diag(correlation).clip(min=0))
        standard_deviations[standard_deviations == 0] = np.inf
        correlation = correlation / standard_deviations / standard_deviations[:, None]
    np.fill_diagonal(correlation, 1)
    if np.abs(correlation).max() > 1.001:
        raise FedasdError(
            f"{path}: as a {matrix_kind} matrix, it has correlations outside [-1, 1]. Set "
            "data.matrix to its actual type, such as 'fisher-z'."
        )
    return correlation


def _find_flat_regions(correlation: np.ndarray) -> np.ndarray:
    return np.count_nonzero(correlation, axis=0) == 1


def _infer_matrix_kind(diagonal: np.ndarray) -> str | None:
    """Return the value of data.matrix that `diagonal` implies, or None if it is ambiguous.

    Tools write the infinite diagonal of Fisher's z as 0, or as the z of a value just below 1.
    """
    if np.isposinf(diagonal).any():
        return "fisher-z"
    positive_values = diagonal[diagonal > 0]
    if not len(positive_values):
        return None
    is_constant = np.ptp(positive_values) < 0.1 * positive_values.max()
    return None if is_constant and not 0.9 < positive_values.max() < 1.1 else "covariance"


def _to_symmetric_matrix(values: np.ndarray) -> np.ndarray | None:
    """Return `values` if symmetric, its symmetric completion if triangular, and otherwise None."""
    if values.shape[0] != values.shape[1]:
        return None
    if np.allclose(values, values.T, atol=SYMMETRY_TOLERANCE, equal_nan=True):
        return values
    lower_mask = np.tri(len(values), k=-1, dtype=bool)
    for upper_triangle in (values, values.T):
        if not np.nan_to_num(upper_triangle[lower_mask]).any():
            return np.where(lower_mask, upper_triangle.T, upper_triangle)
    return None


def _has_only_row_names(scan: LabelledMatrix) -> bool:
    """Return whether the rows are named while the columns are unnamed or only numbered."""
    return bool(scan.row_names) and all(map(str.isdecimal, scan.column_names))


def _validate_regions(path: Path, region_count: int, codes: tuple[str, ...]) -> None:
    if not 2 <= region_count <= MAX_REGION_COUNT:
        raise FedasdError(
            f"{path}: has {region_count} regions; expected 2 to {MAX_REGION_COUNT}. Use one column "
            f"per region, or set data.orientation to {REGION_BY_TIME!r}."
        )
    if len(set(map(str.casefold, codes))) < len(codes):
        raise FedasdError(f"{path}: two regions have the same name. Make the names unique.")


def _select_time_points(path: Path, series: np.ndarray, outlier_path: Path | None) -> np.ndarray:
    """Return the uncensored rows of `series`, with zeros for regions outside the field of view.

    Any other NaN in those rows is an error.
    """
    is_retained = np.ones(len(series), bool)
    if outlier_path:
        is_retained = compute_retained_mask(path, len(series), outlier_path)
        if is_retained.sum() < MIN_TIME_POINT_COUNT:
            raise FedasdError(
                f"{path}: {outlier_path.name} retains {is_retained.sum()} time points; the minimum "
                f"is {MIN_TIME_POINT_COUNT}. Remove the scan."
            )
        series = series[is_retained]
    if len(series) < MIN_TIME_POINT_COUNT:
        raise FedasdError(
            f"{path}: a scan of {len(series)} time points is too short; the minimum is "
            f"{MIN_TIME_POINT_COUNT}. Remove it or, if its rows are regions, set data.orientation "
            f"to {REGION_BY_TIME!r}."
        )
    series = np.where(np.isnan(series).all(axis=0), 0, series)
    if not np.isfinite(series).all():
        time_point = np.flatnonzero(is_retained)[np.argmin(np.isfinite(series).all(axis=1))] + 1
        raise FedasdError(
            f"{path}, time point {time_point}: a value is missing. Remove that time point."
        )
    return series


def _is_likely_transposed(values: np.ndarray) -> bool:
    """Return whether `values` has more columns than rows, or is more autocorrelated along rows."""
    if values.shape[1] > values.shape[0]:
        return True
    values = np.nan_to_num(values)
    values = values - values.mean(axis=0) - values.mean(axis=1, keepdims=True) + values.mean()
    row_lag_product = np.vdot(values[1:], values[:-1])
    column_lag_product = np.vdot(values[:, 1:], values[:, :-1])
    margin = AUTOCORRELATION_MARGIN * np.vdot(values, values)
    return bool(column_lag_product - row_lag_product > margin)
