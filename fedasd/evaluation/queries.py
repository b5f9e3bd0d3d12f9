"""The exact sums behind every metric: the scores' moments, the terms, and their influence."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedasd.cohort import CLIENT_COUNT, MIN_CELL_COUNT, count_persons_by_cell
from fedasd.evaluation.score_store import SITE_BASELINE, get_test_mask, load_predictions
from fedasd.evaluation.subgroups import SUBGROUP_BIN_COUNT, SUBGROUP_COUNT, get_subgroup_indices
from fedasd.evaluation.term_sums import (
    compute_gradients,
    compute_influence,
    get_arm_indices,
    get_block_sizes,
    join_blocks,
    split_blocks,
    sum_terms,
)
from fedasd.families import Family
from fedasd.families.metrics import (
    HeldOutPredictions,
    MetricGradient,
    TermBlock,
    TermGrid,
    sum_rank_moments,
)
from fedasd.families.score_histograms import BIN_COUNT
from fedasd.federation.parameters import ArraySpec, FloatSpec, OneOf, ParameterSpecs, QueryScope
from fedasd.federation.query import Query, Reply
from fedasd.federation.site import DisclosurePolicy, Site
from fedasd.statistics.site_consistency import get_label_name, is_confirmed
from fedasd.study import Study
from fedasd.tabulation import count_cells, divide_or_nan, sum_by_person

REVERSAL_SIGNIFICANCE_LEVEL = 0.05  # over all the sites together


@dataclass(frozen=True)
class ScoreQuery(Query[Reply]):
    """A query about stored out-of-fold scores. The plan's entry lists the valid arms."""

    arms: tuple[str, ...]


@dataclass(frozen=True)
class RankMomentSums:
    """The sums from which `TermGrid.fit_rank_bins` places the bins."""

    moment_sums: np.ndarray  # (3, arms, ranked classes)


@dataclass(frozen=True)
class RankMoments(ScoreQuery[RankMomentSums], wire_name="RankMoments"):
    """The count, sum and sum of squares of each arm's test scores, to place the AUC's bins."""

    def compute(self, site: Site) -> RankMomentSums:
        values = site.study.family.compute_rank_values(load_predictions(site, self.arms))
        return RankMomentSums(sum_rank_moments(values))


@dataclass(frozen=True)
class TermQuery(ScoreQuery[Reply]):
    """A query about the family's metric terms, for each arm and for the first arm's subgroups."""

    grid: TermGrid

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "grid.bin_count", OneOf([BIN_COUNT])
        yield "grid.label_mean", FloatSpec()
        yield "grid.label_sd", FloatSpec(0)
        ranked_class_count = scope.study.family.ranked_class_count
        shape = (len(self.arms), ranked_class_count, 1) if ranked_class_count else (1, 1, 1)
        yield "grid.rank_centres", ArraySpec(shape)
        yield "grid.rank_scales", ArraySpec(shape)

    def compute_subgroup_terms(
        self, site: Site, predictions: HeldOutPredictions
    ) -> tuple[dict[str, TermBlock], np.ndarray]:
        """Return the first arm's terms in coarser bins, and the subgroup indices (2, rows)."""
        grid = replace(self.grid.select_first_arm(), bin_count=SUBGROUP_BIN_COUNT)
        terms = site.study.family.compute_metric_terms(predictions.select_first_arm(), grid)
        return terms, get_subgroup_indices(site.cohort)[:, get_test_mask(site)]


@dataclass(frozen=True)
class MetricTotals:
    """Sums over the test rows. The subgroups are those of the first arm."""

    terms: np.ndarray  # (arms, terms)
    counts: np.ndarray  # (3,): rows, persons, and persons counted once at each of their clients
    curve_person_counts: np.ndarray  # (arms, curve bins)
    within_site: np.ndarray  # (2, arms): the numerator and the denominator
    subgroup_terms: np.ndarray  # (subgroups, terms)
    subgroup_row_counts: np.ndarray  # (subgroups,)
    subgroup_person_counts: np.ndarray  # (subgroups, classes)
    reversed_site_count: np.ndarray  # (): where the first arm ranks worse than chance
    silent_site_counts: np.ndarray  # (arms,): the sites that would not publish their own metrics


@dataclass(frozen=True)
class MetricSums(TermQuery[MetricTotals], wire_name="MetricSums"):
    """Confusion counts and score histograms by class, or summed errors, overall and by sex and age
    band; the mean of the centres' own AUC or R²; and at how many the ranking is reversed."""

    site_count: int

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "site_count", OneOf([len(scope.site_names)])

    def compute(self, site: Site) -> MetricTotals:
        family, predictions = site.study.family, load_predictions(site, self.arms)
        arm_indices, arm_count = get_arm_indices(predictions), len(self.arms)
        terms = family.compute_metric_terms(predictions, self.grid)
        subgroup_terms, subgroups = self.compute_subgroup_terms(site, predictions)
        person_ids, classes = predictions.person_ids, family.get_class_indices(predictions.labels)
        curve_bins = family.get_curve_bins(predictions, self.grid)
        client_counts = _count_clients_by_person(site, get_test_mask(site))
        significance = REVERSAL_SIGNIFICANCE_LEVEL / self.site_count
        is_label_confirmed = is_confirmed(get_label_name(site.study), site.confirmed_columns)
        is_reversed = not is_label_confirmed and family.is_ranking_reversed(
            predictions, significance
        )
        return MetricTotals(
            terms=join_blocks(sum_terms(terms, arm_indices, arm_count)),
            counts=np.array([len(classes), np.sum(1 / client_counts), predictions.person_count]),
            curve_person_counts=count_persons_by_cell(
                person_ids, (arm_count, family.curve_bin_count), arm_indices, curve_bins
            ),
            within_site=np.array(family.compute_within_site_terms(predictions)),
            subgroup_terms=join_blocks(sum_terms(subgroup_terms, subgroups, SUBGROUP_COUNT)),
            subgroup_row_counts=count_cells((SUBGROUP_COUNT,), subgroups),
            subgroup_person_counts=count_persons_by_cell(
                person_ids, (SUBGROUP_COUNT, family.class_count), subgroups, classes
            ),
            reversed_site_count=np.array(is_reversed),
            silent_site_counts=~find_publishable_arms(site, predictions),
        )

    def bound(self, study: Study) -> float | None:
        return study.family.max_term_sum


@dataclass(frozen=True)
class InfluenceProducts:
    """Sums over persons. The metrics are `pooled_metrics` and then the within-site metric."""

    covariance: np.ndarray  # (metrics, arms, arms)
    subgroup_variance: np.ndarray  # (stratum metrics, subgroups)


@dataclass(frozen=True)
class MetricCovariance(TermQuery[InfluenceProducts], wire_name="MetricCovariance"):
    """The variance of each metric, overall and by sex and age band, and its covariance between
    arms."""

    # The totals of `MetricSums`.
    terms: np.ndarray
    within_site: np.ndarray
    subgroup_terms: np.ndarray

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        term_count, subgroup_term_count = (
            sum(get_block_sizes(scope.study.family, bin_count).values())
            for bin_count in (BIN_COUNT, SUBGROUP_BIN_COUNT)
        )
        yield "terms", ArraySpec((len(self.arms), term_count))
        yield "within_site", ArraySpec((2, len(self.arms)))
        yield "subgroup_terms", ArraySpec((SUBGROUP_COUNT, subgroup_term_count))

    def compute(self, site: Site) -> InfluenceProducts:
        family, predictions = site.study.family, load_predictions(site, self.arms)
        arm_gradients, subgroup_gradients = self._get_gradients(family)
        terms = family.compute_metric_terms(predictions, self.grid)
        row_influence = compute_influence(arm_gradients, terms, get_arm_indices(predictions))
        influence = np.concatenate(
            [
                sum_by_person(row_influence, predictions.person_ids),
                self._compute_within_site_influence(family, predictions)[None],
            ]
        )
        influence *= np.sqrt(_count_clients_by_person(site, get_test_mask(site)))
        subgroup_variance = self._sum_subgroup_variance(site, predictions, subgroup_gradients)
        return InfluenceProducts(influence @ influence.mT, subgroup_variance)

    def _compute_within_site_influence(
        self, family: Family, predictions: HeldOutPredictions
    ) -> np.ndarray:
        numerator, denominator = self.within_site
        pooled_values = np.nan_to_num(divide_or_nan(numerator, denominator))
        influence = family.compute_within_site_influence(predictions, pooled_values)
        is_estimated = (denominator > 0) & (np.array(self.arms) != SITE_BASELINE)
        return influence / np.where(is_estimated, denominator, np.inf)[:, None]

    def _sum_subgroup_variance(
        self, site: Site, predictions: HeldOutPredictions, gradients: list[MetricGradient]
    ) -> np.ndarray:
        terms, subgroups = self.compute_subgroup_terms(site, predictions)
        influence = compute_influence(gradients, terms, subgroups)
        variance = np.zeros((len(gradients), SUBGROUP_COUNT))
        test_rows = np.flatnonzero(get_test_mask(site))
        for subgroup in np.unique(subgroups):
            grouping, rows = np.nonzero(subgroups == subgroup)
            by_person = sum_by_person(influence[:, grouping, rows], predictions.person_ids[rows])
            variance[:, subgroup] = by_person**2 @ _count_clients_by_person(site, test_rows[rows])
        return variance

    def _get_gradients(self, family: Family) -> tuple[list[MetricGradient], list[MetricGradient]]:
        """Return the arms' and the subgroups' gradients, computed once for all a node's sites."""
        if family not in self._gradient_cache:
            arm_sums = split_blocks(family, self.terms, BIN_COUNT)
            subgroup_sums = split_blocks(family, self.subgroup_terms, SUBGROUP_BIN_COUNT)
            self._gradient_cache[family] = (
                compute_gradients(family, arm_sums, family.pooled_metrics),
                compute_gradients(family, subgroup_sums, family.stratum_metrics),
            )
        return self._gradient_cache[family]

    @cached_property
    def _gradient_cache(self) -> dict[Family, tuple[list[MetricGradient], list[MetricGradient]]]:
        return {}


def _count_clients_by_person(site: Site, rows: np.ndarray) -> np.ndarray:
    """Return how many clients hold each person of `rows`, in the order of `sum_by_person`.

    No client can sum the influence of a person who is at k clients. k times the squares of the
    parts is at least the square of their sum, and equal to it if the parts are equal.
    """
    client_counts = np.nan_to_num(site.cohort.get_covariate(CLIENT_COUNT)[rows], nan=1)
    values = np.array([client_counts, np.ones(len(client_counts))])
    return np.divide(*sum_by_person(values, site.cohort.groups[rows]))


def find_publishable_arms(site: Site, predictions: HeldOutPredictions) -> np.ndarray:
    """Return a mask of the arms whose metrics on the rows of `site` alone may leave it."""
    if site.disclosure is not DisclosurePolicy.LARGE_CELLS:
        is_simulated = site.disclosure is DisclosurePolicy.SIMULATED
        is_publishable = is_simulated and predictions.person_count >= MIN_CELL_COUNT
        return np.full(predictions.arm_count, is_publishable)
    cells = site.study.family.get_disclosure_cells(predictions)
    person_counts = count_persons_by_cell(
        predictions.person_ids,
        (predictions.arm_count, cells.size),
        get_arm_indices(predictions),
        np.asarray(cells.indices),
    )
    return person_counts.min(axis=1) >= MIN_CELL_COUNT
