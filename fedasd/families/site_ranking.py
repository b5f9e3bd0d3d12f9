"""The AUC on one site's rows alone, and each person's influence on it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedasd.cohort import count_persons_by_cell
from fedasd.tabulation import sum_by_person


@dataclass(frozen=True)
class SiteRanking:
    """The scores of one site's test rows, in two classes."""

    values: np.ndarray  # (arms, rows)
    classes: np.ndarray  # (rows,): 0 or 1
    person_ids: np.ndarray  # (rows,)

    @cached_property
    def person_counts(self) -> np.ndarray:
        """The persons in each class, shaped (2,)."""
        return count_persons_by_cell(self.person_ids, (2,), self.classes)

    @property
    def has_both_classes(self) -> bool:
        """Whether the AUC is defined."""
        return bool(self.person_counts.all())

    @cached_property
    def auc(self) -> np.ndarray:
        """Each arm's AUC. It requires `has_both_classes`."""
        return self._placements[:, self.classes == 1].mean(axis=1)

    def compute_influence(self, pooled_auc: np.ndarray) -> np.ndarray:
        """Return each person's influence (arms, persons) on `auc`, unbiased for small sites.

        A class of one person has no variance, so its deviation is taken from `pooled_auc` (arms,).
        """
        person_counts = self.person_counts[self.classes]
        correction = np.sqrt(person_counts / (person_counts - 1).clip(1))
        deviations = np.where(
            person_counts > 1,
            (self._placements - self.auc[:, None]) * correction,
            self._placements - pooled_auc[:, None],
        )
        return sum_by_person(deviations / np.bincount(self.classes)[self.classes], self.person_ids)

    @cached_property
    def _placements(self) -> np.ndarray:
        """For each arm and row, the fraction of the other class that is ranked correctly."""
        placements = np.zeros(self.values.shape)
        for arm_index, values in enumerate(self.values):
            for label in (0, 1):
                in_class = self.classes == label
                class_values, other_values = values[in_class], np.sort(values[~in_class])
                # The mean of the two insertion points counts a tie as half.
                rank_sum = other_values.searchsorted(class_values, "left")
                rank_sum += other_values.searchsorted(class_values, "right")
                fraction_below = rank_sum / (2 * len(other_values))
                placements[arm_index, in_class] = fraction_below if label else 1 - fraction_below
        return placements


def sum_site_aucs(rankings: list[SiteRanking], person_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of the defined AUCs times `person_count`, and that weight, each (arms,)."""
    aucs = [ranking.auc for ranking in rankings if ranking.has_both_classes]
    weights = np.full(len(rankings[0].values), float(person_count * bool(aucs)))
    return (weights * np.mean(aucs, axis=0) if aucs else weights), weights


def compute_site_auc_influence(
    rankings: list[SiteRanking], person_count: int, pooled_auc: np.ndarray
) -> np.ndarray:
    """Return each person's influence (arms, persons) on the first result of `sum_site_aucs`."""
    influences = [
        ranking.compute_influence(pooled_auc) for ranking in rankings if ranking.has_both_classes
    ]
    if not influences:
        return np.zeros((len(pooled_auc), person_count))
    return person_count * np.mean(influences, axis=0)
