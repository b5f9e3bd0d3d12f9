"""The persons in each group of Table 1. A person's value is the mean of their rows."""

from dataclasses import dataclass

import numpy as np

from fedasd.cohort import Cohort, count_distinct
from fedasd.federation.site import Site
from fedasd.statistics.label_sums import fill_labels
from fedasd.study import Study
from fedasd.tabulation import divide_or_nan


@dataclass(frozen=True)
class PersonRows:
    """Some rows of a cohort, by person. The methods take `values` for all of the cohort's rows."""

    rows: np.ndarray
    person_indices: np.ndarray  # of each of `rows`
    person_count: int

    @classmethod
    def from_keys(cls, person_keys: np.ndarray, rows: np.ndarray | None = None) -> "PersonRows":
        """Group `rows`, by default all, by their `person_keys`."""
        rows = np.arange(len(person_keys)) if rows is None else rows
        if (person_count := count_distinct(person_keys[rows])) == len(rows):
            return cls(rows, np.arange(person_count), person_count)
        return cls(rows, np.unique(person_keys[rows], return_inverse=True)[1], person_count)

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """Return each person's mean (persons,), which is NaN if all their values are."""
        values = values[self.rows]
        if self.person_count == len(values):
            return values
        is_present = ~np.isnan(values)
        sums = np.bincount(self.person_indices, np.where(is_present, values, 0))
        return divide_or_nan(sums, np.bincount(self.person_indices, is_present))

    def list_values(self, values: np.ndarray) -> np.ndarray:
        """Return the means of the persons who have one."""
        means = self.compute_means(values)
        return means[~np.isnan(means)]

    def count_categories(self, values: np.ndarray, category_count: int) -> np.ndarray:
        """Count the persons in each category. One whose rows differ is divided among them."""
        values = values[self.rows]
        is_present = ~np.isnan(values)
        person_indices = self.person_indices[is_present]
        weights = 1 / np.bincount(person_indices)[person_indices]
        return np.bincount(values[is_present].astype(int), weights, category_count)


def get_class_indices(study: Study, cohort: Cohort) -> np.ndarray:
    """Return each row's class, or the class count if none of its person's rows has a label."""
    labels, family = fill_labels(cohort), study.family
    class_indices = family.get_class_indices(np.nan_to_num(labels))
    return np.where(np.isnan(labels), family.class_count, class_indices)


def count_groups(study: Study) -> int:
    """Return the length of the result of `get_groups`."""
    return study.family.class_count + 2


def get_groups(site: Site) -> list[PersonRows]:
    """Return everyone, each class, and the unlabelled. A person is in each class of their rows."""
    return site.get_or_build("", lambda: _split_into_groups(site.study, site.cohort), "table 1")


def _split_into_groups(study: Study, cohort: Cohort) -> list[PersonRows]:
    class_indices = get_class_indices(study, cohort)
    class_rows = (
        np.flatnonzero(class_indices == index) for index in range(study.family.class_count + 1)
    )
    return [PersonRows.from_keys(cohort.persons, rows) for rows in (None, *class_rows)]
