"""In-memory records: feature blocks, an outcome and covariates, with one row per record."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, pairwise
from typing import Any

import numpy as np

MIN_CELL_COUNT = 5  # no estimate is reported, and no category is used, for fewer persons
UNLABELLED_GROUP, COUNT_GROUP_COUNT = 2, 3
TEST_SIDE = "test side"  # a covariate from data.split: 1 for a test row, and 0 for a training row
CLIENT_COUNT = "client count"  # a covariate in simulation: the clients that hold the row's person
TERM_PREFIX = "term: "  # prefixes the name of each covariate that comes from data.covariates


@dataclass(frozen=True)
class Layout:
    """Schema of a feature row. It contains no personal data and is common to all sites."""

    form: str  # "table", "image", "connectivity", or "mixed" for a table plus one of the others
    width: int
    names: tuple[str, ...] = ()  # feature names of a table, or region names
    coords: tuple[tuple[float, ...], ...] = ()  # MNI coordinates of the regions, if available
    codes: tuple[str, ...] = ()  # region identifiers from the scan headers, if available
    parts: tuple["Layout", ...] = ()  # layouts of the concatenated blocks; tables come first

    @classmethod
    def from_parts(cls, parts: Sequence["Layout"]) -> "Layout":
        """Build the layout of concatenated blocks, which is a table if every part is one."""
        if all(part.form == "table" for part in parts):
            names = [name for part in parts for name in part.feature_names]
            return replace(cls.table(names), parts=tuple(parts))
        return cls("mixed", sum(part.width for part in parts), parts=tuple(parts))

    @classmethod
    def table(cls, names: Sequence[str]) -> "Layout":
        """Build the layout of a table with the column names `names`."""
        return cls("table", len(names), tuple(names))

    def is_compatible_with(self, other: "Layout") -> bool:
        """Return whether `other` has the same features, ignoring the order of regions."""
        if (self.form, self.width) != (other.form, other.width):
            return False
        if self.form == "table":
            return self.names == other.names
        if self.form == "mixed":
            return len(self.parts) == len(other.parts) and all(
                map(Layout.is_compatible_with, self.parts, other.parts)
            )
        keys, other_keys = self._get_region_keys(other)
        return sorted(keys) == sorted(other_keys)

    def get_feature_order(self, other: "Layout") -> np.ndarray | None:
        """Return the indices that permute the features of `other` into this layout's order.

        `other` must be compatible. The result is None if the orders already agree.
        """
        if self.form == "mixed":
            start = self.block_slices[-1].start
            order = self.imaging_layout.get_feature_order(other.imaging_layout)
            return None if order is None else np.append(np.arange(start), start + order)
        keys, other_keys = self._get_region_keys(other)
        if keys == other_keys:
            return None
        index_by_key = {key: index for index, key in enumerate(other_keys)}
        region_order = [index_by_key[key] for key in keys]
        upper_triangle = np.triu_indices(self.side, 1)
        feature_indices = np.zeros((self.side, self.side), int)
        feature_indices[upper_triangle] = np.arange(self.width)
        symmetric_indices = feature_indices + feature_indices.T
        return symmetric_indices[np.ix_(region_order, region_order)][upper_triangle]

    def _get_region_keys(self, other: "Layout") -> tuple[list[str], list[str]]:
        """Return both layouts' region identifiers, or empty lists to match regions by position."""
        if self.codes and other.codes:
            keys, other_keys = self.codes, other.codes
        elif self.coords and other.coords:
            keys, other_keys = self.names, other.names
        else:
            return [], []
        return list(map(str.casefold, keys)), list(map(str.casefold, other_keys))

    @property
    def block_slices(self) -> list[slice]:
        """The slice of a feature row that each block occupies."""
        offsets = np.cumsum([0, *(part.width for part in self.parts or (self,))]).tolist()
        return [slice(*bounds) for bounds in pairwise(offsets)]

    @property
    def imaging_layout(self) -> "Layout":
        """The layout of the last block, or this layout if it has no parts."""
        return self.parts[-1] if self.parts else self

    @property
    def table_width(self) -> int:
        """The number of leading features that are table columns."""
        first_part = self.parts[0] if self.form == "mixed" else self
        return first_part.width if first_part.form == "table" else 0

    @property
    def side(self) -> int:
        """The side length of an image in pixels, or the number of regions."""
        if self.form == "image":
            return round(self.width**0.5)
        return round((2 * self.width) ** 0.5 + 0.5)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The names of the `width` features."""
        if self.form == "table" and self.names:
            return self.names
        if self.parts:
            return tuple(name for part in self.parts for name in part.feature_names)
        if self.form == "connectivity" and self.names:
            return tuple(f"{first} ~ {second}" for first, second in combinations(self.names, 2))
        return tuple(f"{self.form} {number}" for number in range(1, self.width + 1))

    def to_json(self) -> dict[str, Any]:
        """Serialize the layout for run directories and model files."""
        content = vars(self).copy()
        content["places"] = content.pop("coords")
        content["parts"] = [part.to_json() for part in self.parts]
        return content

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Layout":
        """Deserialize the output of `to_json`."""
        form, names = content["form"], tuple(content["names"])
        coords = tuple(map(tuple, content["places"]))
        parts = tuple(map(cls.from_json, content["parts"]))
        return cls(form, content["width"], names, coords, tuple(content["codes"]), parts)


def is_sequential_numbering(names: Sequence[str]) -> bool:
    """Return whether `names` are consecutive integers from 0 or 1, which only encode position."""
    return any(
        list(names) == [str(start + index) for index in range(len(names))] for start in (0, 1)
    )


@dataclass(frozen=True)
class Block:
    """Features of one modality, such as questionnaire items or connectivity values."""

    layout: Layout
    values: np.ndarray  # (rows, layout.width); NaN is a missing value


@dataclass(frozen=True)
class Cohort:
    """A set of records. The first axis of every array indexes the rows."""

    outcome: np.ndarray  # float; NaN is unlabelled. For a diagnosis, 1 is autism and 0 is control
    ids: np.ndarray
    groups: np.ndarray  # all rows of one person or family have the same integer
    sites: np.ndarray  # indices into site_names
    site_names: tuple[str, ...]
    # For example "sex" with 1 for male, and "age", in years unless "is_age_unitless" is 1.
    covariates: dict[str, np.ndarray]
    blocks: tuple[Block, ...]
    is_binary: bool = True  # if False, the outcome is continuous or an index into data.classes
    person_keys: np.ndarray | None = None  # only if `groups` are families of several persons

    @classmethod
    def from_outcome(cls, outcome: np.ndarray, **fields: Any) -> "Cohort":
        """Build a cohort from `outcome` and `fields`, by default one person per row at one site."""
        row_count = len(outcome)
        defaults = {
            "ids": np.arange(1, row_count + 1),
            "groups": np.arange(row_count),
            "sites": np.zeros(row_count, np.int16),
            "site_names": ("all",),
            "covariates": {},
            "blocks": (),
        }
        return cls(np.asarray(outcome, float), **defaults | fields)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.outcome)

    @property
    def persons(self) -> np.ndarray:
        """An integer (rows,) that is equal for the rows of one person."""
        return self.groups if self.person_keys is None else self.person_keys

    def with_block(self, layout: Layout, values: np.ndarray) -> "Cohort":
        """Return a copy with the features `values`, of shape (rows, layout.width), appended."""
        expected_shape = len(self), layout.width
        if np.shape(values) != expected_shape:
            raise ValueError(f"values has shape {np.shape(values)}; expected {expected_shape}")
        return replace(self, blocks=(*self.blocks, Block(layout, np.asarray(values))))

    @cached_property
    def layout(self) -> Layout:
        """The layout of `features`."""
        if len(self.blocks) == 1:
            return self.blocks[0].layout
        return Layout.from_parts([block.layout for block in self.blocks])

    @cached_property
    def features(self) -> np.ndarray:
        """The concatenated blocks, of shape (rows, layout.width)."""
        if len(self.blocks) == 1:
            return self.blocks[0].values
        return np.hstack([block.values for block in self.blocks])

    def get_covariate(self, name: str) -> np.ndarray:
        """Return the covariate `name`, of shape (rows,), or all NaN if the data lacks it."""
        return self.covariates[name] if name in self.covariates else np.full(len(self), np.nan)

    @property
    def design_matrix(self) -> np.ndarray:
        """The terms of data.covariates, of shape (rows, terms)."""
        terms = [values for name, values in self.covariates.items() if name.startswith(TERM_PREFIX)]
        return np.column_stack([np.zeros((len(self), 0)), *terms])

    @property
    def diagnosis(self) -> np.ndarray:
        """The class that rows are counted by: a binary outcome, or else 0 for any labelled row."""
        return self.outcome if self.is_binary else 0 * self.outcome

    @property
    def count_groups(self) -> np.ndarray:
        """Each row's index into `count_group_names`."""
        return np.nan_to_num(self.diagnosis, nan=UNLABELLED_GROUP).astype(np.int8)

    @property
    def count_group_names(self) -> tuple[str, str, str]:
        """The groups that a reader's counts are given in. An unused one has no name."""
        return (*(("negative", "positive") if self.is_binary else ("labelled", "")), "unlabelled")

    def select_rows(self, rows: np.ndarray) -> "Cohort":
        """Return the subset `rows`, which is an index array or a boolean mask."""
        return Cohort(
            self.outcome[rows],
            self.ids[rows],
            self.groups[rows],
            self.sites[rows],
            self.site_names,
            {name: values[rows] for name, values in self.covariates.items()},
            tuple(Block(block.layout, block.values[rows]) for block in self.blocks),
            self.is_binary,
            None if self.person_keys is None else self.person_keys[rows],
        )

    def reorder_features(self, layout: Layout) -> "Cohort":
        """Return the cohort with its regions in the order of the compatible `layout`."""
        order = layout.get_feature_order(self.layout)
        if order is None:
            return self
        return replace(self, blocks=(Block(layout, self.features[:, order]),))

    def assign_single_site(self, name: str) -> "Cohort":
        """Return a copy in which every row belongs to the site `name`."""
        return replace(self, site_names=(name,), sites=np.zeros(len(self), np.int16))


def concatenate_cohorts(cohorts: Sequence[Cohort]) -> Cohort:
    """Concatenate the rows of `cohorts`, offsetting groups and sites so that they stay distinct."""
    has_families = any(cohort.person_keys is not None for cohort in cohorts)
    site_offsets = np.cumsum([0, *(len(cohort.site_names) for cohort in cohorts)])
    covariate_names = dict.fromkeys(name for cohort in cohorts for name in cohort.covariates)
    return Cohort(
        outcome=np.concatenate([cohort.outcome for cohort in cohorts]),
        ids=np.concatenate([cohort.ids.astype(str) for cohort in cohorts]),
        groups=_concatenate_keys([cohort.groups for cohort in cohorts]),
        sites=np.concatenate(
            [cohort.sites + site_offsets[index] for index, cohort in enumerate(cohorts)]
        ),
        site_names=tuple(name for cohort in cohorts for name in cohort.site_names),
        covariates={
            name: np.concatenate([cohort.get_covariate(name) for cohort in cohorts])
            for name in covariate_names
        },
        blocks=tuple(
            Block(blocks[0].layout, np.concatenate([block.values for block in blocks]))
            for blocks in zip(*(cohort.blocks for cohort in cohorts), strict=True)
        ),
        is_binary=cohorts[0].is_binary,
        person_keys=(
            _concatenate_keys([cohort.persons for cohort in cohorts]) if has_families else None
        ),
    )


def _concatenate_keys(key_arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenate arrays of non-negative integers, offset so that no two arrays share a value."""
    offsets = np.cumsum([0, *(keys.max(initial=0) + 1 for keys in key_arrays)])
    return np.concatenate(
        [keys + offset for keys, offset in zip(key_arrays, offsets[:-1], strict=True)]
    )


def binarize_outcome(outcome: np.ndarray) -> np.ndarray:
    """Split a non-binary `outcome` at its median, for checks that need two classes."""
    labelled = outcome[~np.isnan(outcome)]
    if np.isin(labelled, (0, 1)).all():
        return outcome
    median = np.median(labelled)
    is_upper = outcome > median if (labelled > median).any() else outcome >= median
    return np.where(np.isnan(outcome), np.nan, is_upper)


def count_distinct(values: np.ndarray) -> int:
    """Count the distinct `values` (rows,), much faster than `np.unique` when most are distinct."""
    sorted_values = np.sort(values)
    return int(np.count_nonzero(sorted_values[1:] != sorted_values[:-1])) + (len(values) > 0)


def count_persons_by_cell(
    groups: np.ndarray, shape: tuple[int, ...], *indices: np.ndarray
) -> np.ndarray:
    """Count the distinct persons in each cell of a contingency table of shape `shape`.

    `groups`, of shape (rows,), identifies each row's person. `indices` has one array for each axis
    of the table, of shape (..., rows).
    """
    cells, cell_count = np.ravel_multi_index(indices, shape), int(np.prod(shape))
    if count_distinct(groups) < len(groups):
        cells = np.unique(groups.astype(np.int64) * cell_count + cells) % cell_count
    return np.bincount(cells.ravel(), minlength=cell_count).reshape(shape)


def find_suppressed_groups(counts: np.ndarray, is_hidden: np.ndarray | None = None) -> np.ndarray:
    """Return a mask of the groups to suppress, from person `counts` of shape (groups, classes).

    The sum over the suppressed groups, including those in `is_hidden`, can be recovered from the
    total by subtraction. Complementary suppression therefore adds the smallest remaining groups
    until that sum reaches `MIN_CELL_COUNT` in every class.
    """
    group_sizes = counts.sum(axis=1)
    is_small = counts.min(axis=1) < MIN_CELL_COUNT
    is_suppressed = (group_sizes > 0) & (is_small if is_hidden is None else is_small | is_hidden)
    for index in np.argsort(group_sizes, kind="stable"):
        is_exposed = (
            is_suppressed.any() and counts[is_suppressed].sum(axis=0).min() < MIN_CELL_COUNT
        )
        is_suppressed[index] |= is_exposed and group_sizes[index] > 0
    return is_suppressed


def format_class_counts(cohort: Cohort) -> str:
    """Format the row counts for the data owner to verify, as in `135 positive, 117 negative`."""
    unlabelled_count = int(np.isnan(cohort.outcome).sum())
    labelled_count, positive_count = (
        len(cohort) - unlabelled_count,
        int(np.nansum(cohort.diagnosis)),
    )
    counts = [f"{labelled_count:,} with a label"]
    if cohort.is_binary:
        counts = [f"{positive_count:,} positive", f"{labelled_count - positive_count:,} negative"]
    if unlabelled_count:
        counts = [*(counts if labelled_count else ()), f"{unlabelled_count:,} without a label"]
    return ", ".join(counts)
