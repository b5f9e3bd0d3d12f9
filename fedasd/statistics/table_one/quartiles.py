"""Pooled quartiles from counts alone, by narrowing a histogram onto each order statistic.

A quartile is interpolated between two order statistics, as in numpy, pandas and R.
"""

from dataclasses import dataclass

import numpy as np

from fedasd.federation.parameters import INTEGER, ArraySpec, ParameterSpecs, QueryScope
from fedasd.federation.query import Query, QueryRunner
from fedasd.federation.site import Site
from fedasd.statistics.table_one.persons import count_groups, get_groups
from fedasd.statistics.table_one.rows import QUARTILE_FRACTIONS, count_quartile_decimals
from fedasd.statistics.table_one.variables import list_variables
from fedasd.study import Study

BIN_COUNT = 128  # a power of two, like each width, so that every edge is an exact float
MAX_PASS_COUNT = 5
MAX_HISTOGRAM_COUNT = 2 * len(QUARTILE_FRACTIONS)  # in one pass, for a variable and a group
GUARD_DIGIT_COUNT = 2  # resolved beyond those that a report shows, or twice as many to break a tie
MAX_RECORDED_DECIMALS = 3
MAX_PERSON_COUNT = 2.0**32
# By Cantelli's inequality, a quartile is within √3 SDs of the mean.
FIRST_WINDOW_SDS = 2.0


@dataclass(frozen=True)
class CumulativeCounts:
    """The persons whose value is below each edge."""

    person_counts: np.ndarray  # (histograms, BIN_COUNT + 1)


@dataclass(frozen=True)
class ValueHistograms(Query[CumulativeCounts], wire_name="ValueHistograms"):
    """For each of Table 1's numbers alone, overall and by class: up to six histograms of 128 bins,
    which narrow onto its quartiles in at most five passes."""

    cells: np.ndarray  # (histograms,): flat indices into (variables, groups)
    first_edges: np.ndarray
    bin_widths: np.ndarray

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        variables, group_count = (
            list_variables(scope.study, scope.layout),
            count_groups(scope.study),
        )
        valid_cells = [
            index * group_count + group
            for index, variable in enumerate(variables)
            for group in range(group_count - 1)  # the unlabelled have no summaries of their own
            if not variable.categories
        ]
        counts = range(1, MAX_HISTOGRAM_COUNT * len(valid_cells) + 1)
        yield "cells", ArraySpec((counts,), INTEGER, valid_cells)
        yield "first_edges", ArraySpec(self.cells.shape)
        yield "bin_widths", ArraySpec(self.cells.shape)

    def refusal(self, study: Study, sites: tuple[str, ...]) -> str | None:
        if np.bincount(self.cells).max() > MAX_HISTOGRAM_COUNT:
            return f"`cells` has over {MAX_HISTOGRAM_COUNT} histograms of one variable and group"
        return None

    def compute(self, site: Site) -> CumulativeCounts:
        cohort = site.cohort
        variables = list_variables(site.study, cohort.layout)
        groups = get_groups(site)
        edges = self.first_edges[:, None] + self.bin_widths[:, None] * np.arange(BIN_COUNT + 1)
        counts = np.zeros(edges.shape)
        for cell in set(self.cells.tolist()):
            variable, group = variables[cell // len(groups)], groups[cell % len(groups)]
            values, is_cell = group.list_values(variable.get_values(cohort)), self.cells == cell
            counts[is_cell] = np.sort(values).searchsorted(edges[is_cell])
        return CumulativeCounts(counts)

    def bound(self, study: Study) -> float:
        return MAX_PERSON_COUNT


@dataclass(frozen=True)
class ValueMoments:
    """Summaries of some persons' values, with one element for each cell."""

    counts: np.ndarray
    means: np.ndarray
    sds: np.ndarray
    decimal_counts: np.ndarray  # in which the values are recorded; infinite if there are many


def count_recorded_decimals(values: np.ndarray) -> int:
    """Return the decimals that `values` have, or one more than `MAX_RECORDED_DECIMALS`."""
    for decimal_count in range(MAX_RECORDED_DECIMALS + 1):
        if (np.abs(values.round(decimal_count) - values) <= 1e-12 * np.abs(values)).all():
            return decimal_count
    return MAX_RECORDED_DECIMALS + 1


def search_quartiles(
    run_query: QueryRunner, cells: np.ndarray, moments: ValueMoments
) -> tuple[np.ndarray, np.ndarray]:
    """Return the quartiles (cells, 3), and the most persons who tie at one (cells,)."""
    ranks = _get_ranks(moments.counts)
    # A smaller SD may be lost in the rounding of the sums.
    sds = np.hypot(moments.sds, 1e-6 * moments.means) + 1e-9
    first_widths = 2 ** np.ceil(np.log2(FIRST_WINDOW_SDS * sds / (BIN_COUNT / 2 - 1)))
    first_edges = (np.round(moments.means / first_widths) - BIN_COUNT / 2) * first_widths
    # Each order statistic lies in an interval, of which a pass keeps one bin.
    lows, widths = (
        np.repeat(values[:, None], ranks.shape[1], axis=1)
        for values in (first_edges, first_widths * BIN_COUNT)
    )
    tie_counts, is_open = np.zeros(ranks.shape), np.ones(ranks.shape, bool)
    decimal_counts = np.zeros(len(cells))
    for _ in range(MAX_PASS_COUNT):
        if not is_open.any():
            break
        widths[is_open] /= BIN_COUNT
        windows = np.column_stack([cells[np.nonzero(is_open)[0]], lows[is_open], widths[is_open]])
        windows, inverse = np.unique(windows, axis=0, return_inverse=True)
        query = ValueHistograms(windows[:, 0].astype(np.int64), *windows.T[1:].copy())
        counts = run_query(query).person_counts[inverse.ravel()]
        bins = (counts[:, 1:-1] <= ranks[is_open][:, None]).sum(axis=1)
        lows[is_open] += bins * widths[is_open]
        tie_counts[is_open] = np.diff(counts)[np.arange(len(bins)), bins]
        decimal_counts = _count_resolved_decimals(lows + widths / 2, moments)
        is_open = widths >= 10.0 ** -decimal_counts[:, None]
    quartiles = _round_and_interpolate(lows + widths / 2, moments.counts, decimal_counts)
    return quartiles, tie_counts.max(axis=1)


def compute_quartiles(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the results of `search_quartiles` for one cell, whose `values` this process holds."""
    counts = np.array([len(values)])
    order_statistics = np.sort(values)[_get_ranks(counts)]
    moments = ValueMoments(counts, values.mean()[None], values.std()[None], np.array([np.inf]))
    decimal_counts = _count_resolved_decimals(order_statistics, moments)
    tie_count = max(np.isclose(values, value, 1e-12, 0).sum() for value in order_statistics[0])
    return _round_and_interpolate(order_statistics, counts, decimal_counts)[0], int(tie_count)


def _get_ranks(counts: np.ndarray) -> np.ndarray:
    """Return the 0-based ranks (cells, 6) below each quartile, and then those above."""
    positions = np.outer(counts - 1, QUARTILE_FRACTIONS)
    return np.hstack([np.floor(positions), np.ceil(positions)]).astype(int)


def _interpolate_quartiles(order_statistics: np.ndarray, counts: np.ndarray) -> np.ndarray:
    below, above = np.hsplit(order_statistics, 2)
    return below + np.outer(counts - 1, QUARTILE_FRACTIONS) % 1 * (above - below)


def _count_resolved_decimals(order_statistics: np.ndarray, moments: ValueMoments) -> np.ndarray:
    """Return the decimals that decide how each cell's quartiles are rounded in a report."""
    quartiles = _interpolate_quartiles(order_statistics, moments.counts)
    shown_counts = count_quartile_decimals(moments.sds, quartiles[:, 0], quartiles[:, 2])
    distances = np.abs(quartiles * 10.0 ** shown_counts[:, None] % 1 - 0.5)
    is_near_tie = distances.min(axis=1) < 2 * 10.0**-GUARD_DIGIT_COUNT
    return np.minimum(shown_counts + GUARD_DIGIT_COUNT * (1 + is_near_tie), moments.decimal_counts)


def _round_and_interpolate(
    order_statistics: np.ndarray, counts: np.ndarray, decimal_counts: np.ndarray
) -> np.ndarray:
    factors = 10.0 ** decimal_counts[:, None]
    units = _interpolate_quartiles(np.round(order_statistics * factors), counts)
    return units / factors + 0.0  # turns -0.0 into 0.0
