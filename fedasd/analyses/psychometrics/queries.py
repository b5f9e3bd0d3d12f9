"""Sums over the responses that have every item. The rows of a person have a total weight of 1."""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from fedasd.analyses.psychometrics.scale import Scale
from fedasd.cohort import CLIENT_COUNT, Cohort
from fedasd.federation.parameters import (
    POSITIVE_FLOAT_SPEC,
    ArraySpec,
    FloatSpec,
    OneOf,
    ParameterSpecs,
    QueryScope,
)
from fedasd.federation.query import Query
from fedasd.federation.site import Site
from fedasd.federation.statistic import Statistic, StratifiedStatistic
from fedasd.statistics.label_sums import fill_labels
from fedasd.study import Study

MAX_BIN_COUNT = 1000
SCORE_DECIMALS = 9  # totals and cut-offs are rounded alike, so that equal values compare equal
CHUNK_ROW_COUNT = 256
MAX_SQUARED_INFLUENCE = 60.0  # in a private study; for normal scores its mean is 1


@dataclass(frozen=True)
class ResponseSums:
    """The reply of every query here."""

    values: np.ndarray


@dataclass(frozen=True)
class ResponseStatistic(Statistic[ResponseSums]):
    """A sum over persons of the mean of `compute_values` over their complete rows."""

    @abstractmethod
    def compute_values(self, study: Study, cohort: Cohort) -> np.ndarray:
        """Return an array (rows, ...) that is finite for incomplete rows too."""

    def parts(self, site: Site, rows: np.ndarray) -> ResponseSums:
        cohort, weights = _compute_row_weights(site)
        # The mechanism divides by the number of all the person's rows.
        weights = weights * np.bincount(cohort.groups)[cohort.groups]
        values = self.compute_values(site.study, cohort.select_rows(rows))
        return ResponseSums((values.T * weights[rows]).T)

    def compute(self, site: Site) -> ResponseSums:
        cohort, weights = _compute_row_weights(site)
        total = np.zeros(())
        for rows in np.array_split(np.arange(len(cohort)), 1 + len(cohort) // CHUNK_ROW_COUNT):
            values = self.compute_values(site.study, cohort.select_rows(rows))
            total = total + np.tensordot(weights[rows], values, 1)
        return ResponseSums(total)


@dataclass(frozen=True)
class ItemProducts(ResponseStatistic):
    """The people who answered every item, and the sums and products of their items, sex and
    label."""

    def person_bound(self, study: Study) -> float:
        return Scale.from_settings(study.data).max_squared_norm

    def compute_values(self, study: Study, cohort: Cohort) -> np.ndarray:
        vectors = Scale.from_settings(study.data).encode_rows(cohort)
        first, second = np.triu_indices(vectors.shape[1])
        # With this factor, the triangle has the whole matrix's norm: the vector's squared norm.
        return vectors[:, first] * vectors[:, second] * np.where(first == second, 1, 2**0.5)


@dataclass(frozen=True)
class ClassItemProducts(ItemProducts):
    """By class: the people who answered every item, and the sums and products of their items and
    sex."""

    def compute_values(self, study: Study, cohort: Cohort) -> np.ndarray:
        return _mark_classes(study, cohort) * super().compute_values(study, cohort)[:, None]


@dataclass(frozen=True)
class AlphaInfluence(ResponseStatistic):
    """One number overall and one for each class: the squares of each person's influence on alpha,
    to widen the intervals if the answers are skewed."""

    # (1 + classes, items + 2): the results of `ItemMoments.compute_influence_parameters`
    parameters: np.ndarray

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        item_count = len(Scale.from_settings(scope.study.data).names)
        yield "parameters", ArraySpec((1 + scope.study.family.class_count, item_count + 2))

    def person_bound(self, study: Study) -> float:
        return MAX_SQUARED_INFLUENCE

    def compute_values(self, study: Study, cohort: Cohort) -> np.ndarray:
        scores = np.nan_to_num(Scale.from_settings(study.data).compute_scores(cohort))
        deviations, (ratios, scales) = (
            scores[:, None] - self.parameters[:, 2:],
            self.parameters.T[:2],
        )
        influences = scales * ((deviations**2).sum(axis=2) - ratios * deviations.sum(axis=2) ** 2)
        return np.c_[np.ones(len(cohort)), _mark_classes(study, cohort)[..., 0]] * influences**2


@dataclass(frozen=True)
class TotalScoreCounts(ResponseStatistic):
    """The people who answered every item, by class and total score."""

    first_cutoff: float = 0.0
    bin_width: float = 1.0
    cutoff_count: int = 1

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "first_cutoff", FloatSpec()
        yield "bin_width", POSITIVE_FLOAT_SPEC
        yield "cutoff_count", OneOf(range(1, MAX_BIN_COUNT + 1))

    @property
    def cutoffs(self) -> np.ndarray:
        """The lower edges of all bins but the first."""
        offsets = self.bin_width * np.arange(self.cutoff_count)
        return (self.first_cutoff + offsets).round(SCORE_DECIMALS)

    def compute_values(self, study: Study, cohort: Cohort) -> np.ndarray:
        totals = Scale.from_settings(study.data).compute_scores(cohort).sum(axis=1)
        bins = (totals.round(SCORE_DECIMALS)[:, None] >= self.cutoffs).sum(axis=1)
        is_in_bin = bins[:, None, None] == np.arange(self.cutoff_count + 1)
        return _mark_classes(study, cohort) * is_in_bin


@dataclass(frozen=True)
class SiteItemSums(ResponseStatistic, StratifiedStatistic[ResponseSums]):
    """Each centre's people who answered every item, and its sums of their items, sex and label, to
    compare people within centres."""

    site_field = "values"

    @classmethod
    def list_sites(cls, scope: QueryScope) -> tuple[str, ...]:
        return scope.site_names

    def person_bound(self, study: Study) -> float:
        return Scale.from_settings(study.data).max_squared_norm ** 0.5

    def compute_values(self, study: Study, cohort: Cohort) -> np.ndarray:
        return Scale.from_settings(study.data).encode_rows(cohort)


@dataclass(frozen=True)
class SiteMeanProducts(Query[ResponseSums]):
    """One weighted sum of the products of each centre's means of the items, sex and label, to
    compare people within centres."""

    def compute(self, site: Site) -> ResponseSums:
        cohort, weights = _compute_row_weights(site)
        site_weights = weights * (cohort.sites == np.unique(cohort.sites[weights > 0])[:, None])
        sums = site_weights @ Scale.from_settings(site.study.data).encode_rows(cohort)
        return ResponseSums(sums.T / site_weights.sum(axis=1) @ sums)


def _compute_row_weights(site: Site) -> tuple[Cohort, np.ndarray]:
    """Return the site's rows with each person's label on all of them, and their weights (rows,)."""
    cohort = replace(site.cohort, outcome=fill_labels(site.cohort))
    is_complete = ~np.isnan(Scale.from_settings(site.study.data).compute_scores(cohort)).any(axis=1)
    complete_counts = np.bincount(cohort.groups, is_complete)[cohort.groups]
    client_counts = np.nan_to_num(cohort.get_covariate(CLIENT_COUNT), nan=1)
    return cohort, is_complete / complete_counts.clip(min=1) / client_counts


def _mark_classes(study: Study, cohort: Cohort) -> np.ndarray:
    """Return the class indicators (rows, classes, 1), which are all 0 without a label."""
    return cohort.outcome[:, None, None] == np.arange(study.family.class_count)[:, None]
