"""The label's distribution, which every study sums first, under either mechanism.

Each label is encoded as weights that add up to 1: its class's indicator, or a continuous label's
weights on the two ends of its range. So one statistic, with one clip norm, serves every family.
"""

from dataclasses import dataclass, field

import numpy as np

from fedasd.cohort import Cohort
from fedasd.data.ranges import get_label_clipping_range
from fedasd.federation.parameters import OneOf, ParameterSpecs, QueryScope
from fedasd.federation.session import QuerySession
from fedasd.federation.site import Site
from fedasd.federation.statistic import Statistic
from fedasd.study import Study

MIN_COUNT_TO_NOISE = 3.0  # a smaller noisy count of the labelled, or of the others, is taken as 0
MAX_LISTED_SITES = 200  # a reply by site has a slot for every site
VARIANCE_MARGIN = 2.0  # noise SDs, added to a continuous label's variance to keep tests valid


@dataclass(frozen=True)
class LabelTotals:
    """Sums of the label's weights."""

    overall: np.ndarray  # (weights,)
    by_site: np.ndarray  # (listed sites, weights)
    # 1 minus a row's squared norm, which gives a continuous label's variance. For an indicator it
    # is 0, and so has no slot.
    impurity: np.ndarray  # (1,) or (0,)
    # Only a study that includes rows without a label has this slot.
    unlabelled: np.ndarray = field(default_factory=lambda: np.zeros(0))  # (1,) or (0,)


@dataclass(frozen=True)
class LabelSums(Statistic[LabelTotals], wire_name="CountClasses"):
    """People by class, or a continuous label's sum and sum of squares. With noise, also at each
    centre."""

    site_names: tuple[str, ...] = ()  # the sites that get a slot of their own

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "site_names", OneOf([_list_sites(scope)])

    def person_bound(self, study: Study) -> float:
        return 2**0.5 if study.releases_labels_by_site else 1.0

    def parts(self, site: Site, rows: np.ndarray) -> LabelTotals:
        labels = fill_labels(site.cohort)[rows]
        weights, impurity = encode_labels(site.study, labels)
        is_site_slot = np.array([name == site.name for name in self.site_names], bool)
        by_site = weights[:, None] * is_site_slot[:, None]
        return LabelTotals(weights, by_site, impurity, _mark_unlabelled(site.study, labels))


@dataclass(frozen=True)
class LabelMoments:
    """The moments of one row's label weights."""

    mean: np.ndarray  # (weights,)
    covariance: np.ndarray  # (weights, weights)


@dataclass(frozen=True)
class LabelSummary:
    """The released sums and what follows from them. A noisy sum can be negative or fractional."""

    study: Study
    totals: LabelTotals
    site_names: tuple[str, ...] = ()  # of `totals.by_site`
    noise_sd: float = 0.0

    @classmethod
    def from_labels(cls, study: Study, labels: np.ndarray) -> "LabelSummary":
        """Summarise `labels` that this process holds, without noise."""
        weights, impurity = (values.sum(axis=0) for values in encode_labels(study, labels))
        unlabelled = _mark_unlabelled(study, labels).sum(axis=0)
        return cls(study, LabelTotals(weights, np.zeros((0, len(weights))), impurity, unlabelled))

    @property
    def class_counts(self) -> np.ndarray:
        """The rows in each class. With noise, they are persons, and at least 1."""
        return np.maximum(self._count_classes(self.totals.overall), self.noise_sd > 0)

    @property
    def person_count(self) -> float:
        """Everyone, labelled or not: neither rounded nor below its own noise."""
        total = self.totals.overall.sum() + self.totals.unlabelled.sum()
        return max(float(total), self.person_count_noise_sd, 1.0)

    @property
    def person_count_noise_sd(self) -> float:
        """The SD of the noise in `person_count`."""
        return self.noise_sd * (len(self.totals.overall) + len(self.totals.unlabelled)) ** 0.5

    @property
    def unlabelled_count(self) -> int:
        """The rows, or with noise the persons, that have no label."""
        count = float(self.totals.unlabelled.sum())
        return round(count) if count > MIN_COUNT_TO_NOISE * self.noise_sd else 0

    @property
    def has_labels(self) -> bool:
        """Whether anyone has a label, as far as the noise shows."""
        min_count = MIN_COUNT_TO_NOISE * self.noise_sd * len(self.totals.overall) ** 0.5
        return not self.unlabelled_count or round(self.totals.overall.sum()) > min_count

    @property
    def site_class_counts(self) -> np.ndarray:
        """The counts (listed sites, classes), none of them negative."""
        return np.maximum(self._count_classes(self.totals.by_site), 0)

    @property
    def moments(self) -> LabelMoments:
        """The estimated moments. With noise, the covariance errs on the large side."""
        count, weight_count = max(self.class_counts.sum(), 1), len(self.totals.overall)
        mean = self.totals.overall / count
        if self.noise_sd:
            mean = mean.clip(0.01, 0.99) / mean.clip(0.01, 0.99).sum()
        impurity = (self.totals.impurity - VARIANCE_MARGIN * self.noise_sd).sum() / count
        covariance = np.diag(mean) - np.outer(mean, mean)
        if self.noise_sd:  # leave a positive variance
            impurity = np.clip(impurity, 0, 0.99 * covariance.trace())
        return LabelMoments(mean, covariance - impurity * (np.eye(weight_count) - 1 / weight_count))

    @property
    def mean(self) -> float:
        """A continuous label's mean, and otherwise 0."""
        return self._decode_moments()[0]

    @property
    def sd(self) -> float:
        """A continuous label's standard deviation, and otherwise 1."""
        return self._decode_moments()[1]

    def _count_classes(self, weight_sums: np.ndarray) -> np.ndarray:
        shape = *weight_sums.shape[:-1], self.study.family.class_count, -1
        return weight_sums.reshape(shape).sum(axis=-1).round() if weight_sums.size else weight_sums

    def _decode_moments(self) -> tuple[float, float]:
        moments, label_range = self.moments, get_label_clipping_range(self.study)
        return self.study.family.decode_label_moments(moments.mean, moments.covariance, label_range)


def summarize_labels(session: QuerySession) -> LabelSummary:
    """Release `LabelSums`."""
    scope = session.plan.scope
    statistic = LabelSums(_list_sites(scope))
    release = session.release_statistic(statistic)
    return LabelSummary(scope.study, release.total, statistic.site_names, release.noise_sd)


def encode_labels(study: Study, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's weights and impurity, as `LabelTotals` sums them. NaN gives zeros."""
    weights = study.family.encode_labels(np.nan_to_num(labels), get_label_clipping_range(study))
    weights[np.isnan(labels)] = 0
    impurity = 2 * weights[:, :1] * weights[:, 1:2]
    return weights, impurity if study.family.has_label_units else impurity[:, :0]


def fill_labels(cohort: Cohort) -> np.ndarray:
    """Return the labels (rows,), where a row without one has the largest of its person's."""
    if not (is_unlabelled := np.isnan(cohort.outcome)).any():
        return cohort.outcome
    person_keys, person_indices = np.unique(cohort.persons, return_inverse=True)
    person_labels = np.full(len(person_keys), np.nan)
    np.fmax.at(person_labels, person_indices, cohort.outcome)
    return np.where(is_unlabelled, person_labels[person_indices], cohort.outcome)


def can_list_sites(scope: QueryScope) -> bool:
    """Return whether the clients are several real sites, and few enough for a slot each."""
    is_real = scope.study.federation.clients == "sites"
    return is_real and 1 < len(scope.site_names) <= MAX_LISTED_SITES


def _mark_unlabelled(study: Study, labels: np.ndarray) -> np.ndarray:
    return np.isnan(labels)[:, None][:, : int(not study.requires_label)].astype(float)


def _list_sites(scope: QueryScope) -> tuple[str, ...]:
    is_listed = scope.study.releases_labels_by_site and len(scope.site_names) <= MAX_LISTED_SITES
    return scope.site_names if is_listed else ()
