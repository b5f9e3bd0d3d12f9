"""XCP-D's outlier files, which mark the time points of a run that are censored for head motion."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from fedasd.data.fmri.scan_files import ScanFile, ScanKind
from fedasd.data.tables.formats import read_table
from fedasd.errors import FedasdError

OUTLIER_FILE_PATTERN = "sub-*_outliers.tsv"
# Entities that name a processing step. The others identify the acquisition, which has one mask.
DERIVATIVE_ENTITIES = {"space", "cohort", "res", "den", "atlas", "stat", "measure", "desc"}
# In order of preference. Where it exists, `denoising` combines all of XCP-D's censoring criteria.
MASK_COLUMN_NAMES = ("denoising", "framewise_displacement")

AcquisitionKey = tuple[Path, frozenset[tuple[str, str]]]


def find_outlier_files(scans: list[ScanFile]) -> dict[Path, Path]:
    """Map each scan's path to the outlier file of the same acquisition in its directory, if any."""
    series_scans = [scan for scan in scans if scan.kind in (ScanKind.SERIES, ScanKind.UNKNOWN)]
    paths_by_acquisition = defaultdict(list)
    for directory in {scan.path.parent for scan in series_scans}:
        for path in sorted(directory.glob(OUTLIER_FILE_PATTERN)):
            paths_by_acquisition[_get_acquisition_key(path)].append(path)
    outlier_paths = {}
    for scan in series_scans if paths_by_acquisition else ():
        paths = paths_by_acquisition.get(_get_acquisition_key(scan.path), [])
        if len(paths) > 1:
            raise FedasdError(
                f"{paths[0]} and {paths[1]} could both censor {scan.path.name}. Remove one."
            )
        if paths:
            outlier_paths[scan.path] = paths[0]
    return outlier_paths


def compute_retained_mask(scan_path: Path, time_point_count: int, outlier_path: Path) -> np.ndarray:
    """Return the mask (time_point_count,) of the scan's rows that `outlier_path` does not censor.

    Depending on its mode, XCP-D either interpolates the censored time points or removes them. In
    the second case, every row of the scan is retained.
    """
    is_retained = _read_retained_mask(outlier_path)
    if time_point_count == len(is_retained):
        return is_retained
    if time_point_count == is_retained.sum():
        return np.ones(time_point_count, bool)
    raise FedasdError(
        f"{scan_path}: has {time_point_count} time points, but {outlier_path.name} lists "
        f"{len(is_retained)} and retains {is_retained.sum()}. Use the files of one XCP-D run."
    )


def _get_acquisition_key(path: Path) -> AcquisitionKey:
    entities = ScanFile.from_path(path.parent, path).entities
    pairs = frozenset(pair for pair in entities.items() if pair[0] not in DERIVATIVE_ENTITIES)
    return path.parent, pairs


def _read_retained_mask(path: Path) -> np.ndarray:
    table = read_table(path)
    column = next(filter(None, map(table.find_column, MASK_COLUMN_NAMES)), None)
    if column is None:
        raise FedasdError(
            f"{path}: has no column {MASK_COLUMN_NAMES[-1]!r}, so its censored time points are "
            "unknown. Add that column, with 1 for each censored time point and otherwise 0."
        )
    flags = column.to_numbers()
    if (is_invalid := ~np.isin(flags, (0, 1))).any():
        raise column.make_error(is_invalid, "expected 1 for a censored time point, or 0.")
    return flags == 0
