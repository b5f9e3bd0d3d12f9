"""The subgroups by sex and age band that the first arm is also evaluated in."""

import numpy as np

from fedasd.cohort import Cohort, find_suppressed_groups
from fedasd.evaluation.estimates import Estimate
from fedasd.families import Family
from fedasd.families.score_histograms import BIN_COUNT

AGE_EDGES = (6, 12, 18, 30)
SUBGROUPS = {
    "sex": ("female", "male", "not given"),
    "age": ("under 6", "6 to 11", "12 to 17", "18 to 29", "30 and over", "not given"),
}
SUBGROUP_COUNT = sum(map(len, SUBGROUPS.values()))
SUBGROUP_BIN_COUNT = BIN_COUNT // 4


def get_subgroup_indices(cohort: Cohort) -> np.ndarray:
    """Return each row's subgroup by sex and by age (2, rows), indexing all the subgroups."""
    sex_count, age_count = map(len, SUBGROUPS.values())
    is_unitless = cohort.get_covariate("is_age_unitless") == 1
    age = np.where(is_unitless, np.nan, cohort.get_covariate("age"))
    sex_indices = np.nan_to_num(cohort.get_covariate("sex"), nan=sex_count - 1).astype(int)
    age_indices = np.where(np.isnan(age), age_count - 1, np.digitize(age, AGE_EDGES))
    return np.stack([sex_indices, sex_count + age_indices])


def build_subgroup_estimates(
    family: Family,
    arm: str,
    intervals: np.ndarray,
    row_counts: np.ndarray,
    person_counts: np.ndarray,
) -> list[Estimate]:
    """Return estimates for each occupied subgroup, under the small-cell rules.

    `intervals` is shaped (subgroups, metrics, 3), and `person_counts` (subgroups, classes).
    """
    estimates, stop = [], 0
    for grouping, groups in SUBGROUPS.items():
        indices = np.arange(stop, stop := stop + len(groups))
        if not person_counts[indices[:-1]].any():  # all are "not given"
            continue
        suppressed_mask = find_suppressed_groups(person_counts[indices])
        for index, group, is_suppressed in zip(indices, groups, suppressed_mask, strict=True):
            if not person_counts[index].any():
                continue
            row_count = None if is_suppressed else round(row_counts[index])
            shown = np.full_like(intervals[index], np.nan) if is_suppressed else intervals[index]
            estimates += [
                Estimate(arm, metric.name, tuple(interval), row_count, grouping, group)
                for metric, interval in zip(family.stratum_metrics, shown, strict=True)
            ]
    return estimates
