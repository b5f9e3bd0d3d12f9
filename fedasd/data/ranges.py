"""Public, data-independent ranges of features and labels, which a private study starts from."""

from collections.abc import Sequence

import numpy as np

from fedasd.cohort import Layout
from fedasd.errors import RequestRejectedError
from fedasd.study import Data, Study

# In units of the face width.
FACE_DISTANCE_RANGES = {
    "brow_to_brow": (0.35, 0.75),
    "eye_to_eye": (0.3, 0.6),
    "nose_to_lips": (0.0, 0.2),
}
# Where a private study starts to look for the values, in years and millimetres.
DEFAULT_COVARIATE_RANGES = {"age": (0.0, 120.0), "motion": (0.0, 5.0)}
NETWORK_SEPARATOR = " ~ "
FISHER_Z_RANGE = (-1.0, 2.0)
ITEM_SCALE_MAXIMA = (1.0, 5.0, 10.0)  # common maximum scores of a questionnaire item
DECLARATION_HINT = (
    "Declare it in data.ranges or data.categories; `fedasd init` with the same --set drafts them."
)


def get_public_ranges(data: Data, layout: Layout) -> np.ndarray:
    """Return the lower and upper bound of each feature, of shape (2, layout.width).

    Pixels and connectivity values are rarely all extreme at once. Their bounds are therefore
    narrower than their domain, and give a row norm that few real rows exceed.
    """
    if layout.form == "mixed":
        return np.hstack([get_public_ranges(data, part) for part in layout.parts])
    if layout.form == "connectivity" and data.connectivity == "fisher-z":
        return np.tile(np.array(FISHER_Z_RANGE)[:, None], layout.width)
    if layout.form == "image":
        return np.tile([[40.0], [215.0]], layout.width)
    if layout.form == "connectivity":
        # The squared norm grows with the region count for the matrix logarithm, and with the pair
        # count for Pearson correlations.
        is_log = data.connectivity == "log"
        bound = 0.6 * np.sqrt(layout.side / layout.width) if is_log else 0.55
        return np.tile([[-bound], [bound]], layout.width)
    return get_variable_ranges(data, layout.feature_names)


def get_variable_ranges(data: Data, names: Sequence[str]) -> np.ndarray:
    """Return the bounds (2, len(names)) of columns, and of the features that readers derive."""
    defaults = FACE_DISTANCE_RANGES | {"motion": DEFAULT_COVARIATE_RANGES["motion"]}
    if data.networks:
        bounds = FISHER_Z_RANGE if data.connectivity == "fisher-z" else (-1.0, 1.0)
        defaults |= {name: bounds for name in names if NETWORK_SEPARATOR in name}
    return get_declared_ranges(data, names, defaults)


def get_recognised_covariate_ranges(data: Data) -> dict[str, np.ndarray]:
    """Return the bounds (2,) of the parsed age, in years, and of the head motion."""
    ranges = {
        name: np.array(data.ranges.get(name, bounds))
        for name, bounds in DEFAULT_COVARIATE_RANGES.items()
    }
    if "age" in data.ranges and data.age_unit == "months":
        ranges["age"] /= 12
    return ranges


def get_label_range(data: Data) -> tuple[float, float]:
    """Return the lower and upper bound of the encoded label."""
    if data.outcome != "continuous":
        return 0.0, max(len(data.classes) - 1.0, 1.0)
    if data.label not in data.ranges:
        raise make_undeclared_error(data.label or "the column that data.label names")
    return data.ranges[data.label]


def get_label_clipping_range(study: Study) -> tuple[float, float] | None:
    """Return the range that a private study's census clips the label to, and otherwise None."""
    return get_label_range(study.data) if study.is_private else None


def require_public_ranges(study: Study, layout: Layout) -> None:
    """Raise an error if a private study lacks the range of a feature or of its label."""
    if study.is_private:
        get_public_ranges(study.data, layout)
        get_label_range(study.data)


def get_declared_ranges(
    data: Data, names: Sequence[str], defaults: dict[str, tuple[float, float]]
) -> np.ndarray:
    """Return the bounds of the columns or indicators `names`, of shape (2, len(names))."""
    ranges = defaults | data.ranges
    for name, categories in data.categories.items():
        ranges[name] = (0, max(len(categories) - 1, 1))
        ranges |= {f"{name}={category}": (0, 1) for category in categories}
    for name in names:
        if name not in ranges:
            raise make_undeclared_error(name)
    return np.array([ranges[name] for name in names], float).reshape(-1, 2).T


def has_item_scores(values: np.ndarray) -> bool:
    """Return whether `values` are small whole numbers, as a questionnaire item's scores are."""
    return bool(len(values) and ((values % 1 == 0) & (abs(values) <= ITEM_SCALE_MAXIMA[-1])).all())


def round_range(values: np.ndarray) -> tuple[float, float]:
    """Return round bounds that enclose `values` without revealing their minimum or maximum."""
    if not len(values):
        return 0.0, 1.0
    low, high = values.min(), values.max()
    if has_item_scores(values):
        bound = min(maximum for maximum in ITEM_SCALE_MAXIMA if maximum >= max(-low, high))
        return (-bound if low < 0 else 0.0), bound
    span = (high - low) or abs(high)
    magnitude = 10 ** np.floor(np.log10(span))
    step = magnitude * max(factor for factor in (0.5, 1, 2) if factor * magnitude <= span / 2)
    lower_bound = step * np.floor((low - span / 10) / step)
    upper_bound = step * np.ceil((high + span / 10) / step)
    if low >= 0:
        lower_bound = max(lower_bound, 0)
    return float(f"{lower_bound:.12g}"), float(f"{upper_bound:.12g}")


def make_undeclared_error(feature: str) -> RequestRejectedError:
    """Build the error for a `feature` of a private study that has no range or categories."""
    return RequestRejectedError(
        f"A private study may not learn the possible values of {feature!r} from the data. "
        f"{DECLARATION_HINT}"
    )
