"""Detection of rare features: constant for all but a few persons, whom they could identify."""

from dataclasses import dataclass

import numpy as np

from fedasd.cohort import MIN_CELL_COUNT, Cohort, Layout
from fedasd.data.diagnostics import Diagnostics, format_list
from fedasd.federation.parameters import ArraySpec, ParameterSpecs, QueryScope
from fedasd.federation.query import Query, QueryRunner
from fedasd.federation.site import Site
from fedasd.models.rows import FeatureRows
from fedasd.statistics.census import CohortTotals
from fedasd.tabulation import sum_by_person

MAX_LISTED_FEATURES = 200


@dataclass(frozen=True)
class SideSums:
    """Sums on each side of a feature's mean: side 0 is below it, and side 1 is at or above it."""

    person_counts: np.ndarray  # (2, width)
    moment_sums: np.ndarray  # (3, 2, width): row count, sum and sum of squares of the deviations

    @classmethod
    def from_cohort(cls, cohort: Cohort, mean: np.ndarray) -> "SideSums":
        """Compute the sums of `cohort`'s tabular features about `mean` (width,)."""
        width = len(mean)
        moment_sums, side_masks = np.zeros((3, 2, width)), np.zeros((2, width, len(cohort)), bool)
        features = cohort.features[:, :width]
        for row_slice, _ in FeatureRows(features, None, cohort.outcome).iterate_chunks(1):
            deviations = features[row_slice] - mean
            for side, mask in enumerate((deviations < 0, deviations >= 0)):
                values = np.where(mask, deviations, 0)
                moment_sums[:, side] += [term.sum(axis=0) for term in (mask, values, values**2)]
                side_masks[side, :, row_slice] = mask.T
        return cls(np.count_nonzero(sum_by_person(side_masks, cohort.groups), axis=2), moment_sums)

    def compute_feature_mask(self) -> np.ndarray:
        """Return a mask (width,) that is False for rare features.

        A feature is rare if one side is constant and the other has under `MIN_CELL_COUNT` persons.
        """
        is_constant = self.find_constant_sides()
        return ~((self.person_counts < MIN_CELL_COUNT) & is_constant[::-1]).any(axis=0)

    def find_constant_sides(self) -> np.ndarray:
        """Return a mask (2, width) of the sides on which all values are equal."""
        row_counts, sums, squares = self.moment_sums
        return row_counts * squares - sums**2 <= 1e-9 * row_counts * squares


@dataclass(frozen=True)
class FeatureSides(Query[SideSums], wire_name="FeatureSides"):
    """For each of a table's features: the people, sum and sum of squares on either side of its
    mean, to find those that single out a few people."""

    mean: np.ndarray  # (width,)

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "mean", ArraySpec((scope.layout.table_width,))

    def compute(self, site: Site) -> SideSums:
        return SideSums.from_cohort(site.cohort, self.mean)


def query_feature_mask(run_query: QueryRunner, totals: CohortTotals, layout: Layout) -> np.ndarray:
    """Query the sites for a mask (width,) of the features that are not rare."""
    feature_mask = np.ones(layout.width, bool)
    if layout.table_width:
        sums = run_query(FeatureSides(totals.feature_means))
        feature_mask[: layout.table_width] = sums.compute_feature_mask()
    return feature_mask


def compute_pooled_feature_mask(cohort: Cohort) -> np.ndarray:
    """Compute the result of `query_feature_mask` directly from the pooled `cohort`."""
    feature_mask = np.ones(cohort.layout.width, bool)
    if table_width := cohort.layout.table_width:
        means = CohortTotals.from_cohort(cohort, Diagnostics()).feature_means
        feature_mask[:table_width] = SideSums.from_cohort(cohort, means).compute_feature_mask()
    return feature_mask


def describe_rare_features(feature_mask: np.ndarray, layout: Layout) -> tuple[str, ...]:
    """Return a note that lists the features which `feature_mask` excludes, if there are any."""
    if feature_mask.all():
        return ()
    names = format_list(np.array(layout.feature_names)[~feature_mask].tolist(), MAX_LISTED_FEATURES)
    return (f"Not used, since fewer than {MIN_CELL_COUNT} people differ on them: {names}.",)
