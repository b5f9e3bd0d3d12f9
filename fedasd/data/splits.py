"""Parsing of data.split, which fixes the rows that train and the rows that are tested."""

from pathlib import PurePath

import numpy as np

from fedasd.data.normalization import normalize_name
from fedasd.data.tables.column import Column
from fedasd.errors import FedasdError

DIRECTORY_SPLIT = "folder"  # the value of data.split that selects the photos' directory names
# Validation rows train, since hyperparameters are selected on inner folds of the training rows.
SIDE_BY_NAME = {
    **dict.fromkeys(("train", "training", "val", "valid", "validation", "dev"), 0.0),
    **dict.fromkeys(("test", "testing"), 1.0),
}


def read_split_column(column: Column) -> np.ndarray:
    """Return the side (rows,) that each cell of `column` names."""
    sides = np.array([SIDE_BY_NAME.get(label, np.nan) for label in column.labels])[column.codes]
    if np.isnan(sides).any():
        raise column.make_error(
            np.isnan(sides),
            "data.split expects 'train', 'validation' or 'test'. Correct the cell, or map the "
            "codes in data.centres.",
        )
    return sides


def require_both_sides(sides: np.ndarray, origin: str) -> None:
    """Raise unless `sides` (rows,) has both training and test rows."""
    for side, name in enumerate(("training", "test")):
        if side not in sides:
            raise FedasdError(f"{origin}: data.split has no {name} rows. Correct or remove it.")


def read_split_directories(root: PurePath, relative_paths: list[str]) -> np.ndarray:
    """Return the side (photos,) that a directory in each of `relative_paths` names."""
    sides = []
    for path in relative_paths:
        names = map(normalize_name, PurePath(path).parent.parts)
        if (
            side := next((SIDE_BY_NAME[name] for name in names if name in SIDE_BY_NAME), None)
        ) is None:
            raise FedasdError(
                f"{root}: data.split={DIRECTORY_SPLIT!r} requires every photo to be in a train, "
                "valid or test directory. Move the others, or remove data.split."
            )
        sides.append(side)
    return np.array(sides)
