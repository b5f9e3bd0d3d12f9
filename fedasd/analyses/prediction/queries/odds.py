"""The queries of the unpenalised fit on the complete rows, which estimates the odds ratios.

Each site solves for its own intercept at the given weights, and never sends it. The sum is the
profile likelihood, which has the same optimum as the model with one term per site.
"""

from dataclasses import dataclass

import numpy as np

from fedasd.analyses.prediction.queries.gradient import GradientSums
from fedasd.cohort import Layout, count_distinct, count_persons_by_cell
from fedasd.federation.parameters import (
    BOOLEAN,
    BOOLEAN_SPEC,
    ArraySpec,
    ParameterSpecs,
    QueryScope,
)
from fedasd.federation.query import Query, Reply
from fedasd.federation.site import Site
from fedasd.models.profile_likelihood import ProfileLikelihood
from fedasd.models.rows import FeatureRows
from fedasd.statistics.rare_features import SideSums
from fedasd.study import Study

MAX_ODDS_RATIOS = 200


def has_odds_ratios(study: Study, layout: Layout) -> bool:
    """Return whether `study` reports odds ratios for features with `layout`."""
    is_exact_fit = study.training.method == "exact" and not study.augment.samples
    is_unadjusted_binary = study.family.has_positive_class and study.data.adjust == "none"
    is_small_table = layout.form == "table" and layout.width <= MAX_ODDS_RATIOS
    return is_exact_fit and is_unadjusted_binary and is_small_table


@dataclass(frozen=True)
class CompleteRowQuery(Query[Reply]):
    """A query about the rows that have a value of every feature in `required_mask`."""

    required_mask: np.ndarray  # (width,)
    mean: np.ndarray  # (width,)

    def find_complete_rows(self, site: Site) -> np.ndarray:
        """Return a mask (rows,) of `site`'s complete rows."""
        return ~(np.isnan(site.cohort.features) & self.required_mask).any(axis=1)

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "required_mask", ArraySpec((scope.layout.width,), BOOLEAN)
        yield "mean", ArraySpec((scope.layout.width,))


@dataclass(frozen=True)
class CompleteRowTotals(SideSums):
    """The `SideSums` of the complete rows, and the counts that decide whether they suffice."""

    class_person_counts: np.ndarray  # (2,): of the complete rows
    row_counts: np.ndarray  # (2,): the complete rows, and all rows
    missing_counts: np.ndarray  # (width,): the rows that lack each feature


@dataclass(frozen=True)
class CompleteRows(CompleteRowQuery[CompleteRowTotals], wire_name="CompleteRows"):
    """For odds ratios: the people by class who have every feature and, among them, each feature's
    people, sum and sum of squares on either side of its mean."""

    def compute(self, site: Site) -> CompleteRowTotals:
        cohort = site.cohort.select_rows(self.find_complete_rows(site))
        return CompleteRowTotals(
            **vars(SideSums.from_cohort(cohort, self.mean)),
            class_person_counts=count_persons_by_cell(
                cohort.groups, (2,), cohort.outcome.astype(int)
            ),
            row_counts=np.array([len(cohort), len(site.cohort)]),
            missing_counts=np.isnan(site.cohort.features).sum(axis=0),
        )


@dataclass(frozen=True)
class OddsQuery(CompleteRowQuery[Reply]):
    """A query whose parameters are the single model that is fitted on the complete rows."""

    inverse_scale: np.ndarray  # (width,)
    weights: np.ndarray  # (width + 1,); the intercept is used only without site terms

    def build_profile(self, site: Site) -> ProfileLikelihood:
        """Return `site`'s profile likelihood at `weights`."""
        cohort = site.cohort
        rows, row_mask = site.get_or_build(
            self.required_mask.tobytes().hex(),
            lambda: (
                FeatureRows.from_features(cohort.features, cohort.outcome),
                self.find_complete_rows(site),
            ),
            slot="odds",
        )
        sites = cohort.sites if site.study.evaluation.site_terms else None
        return ProfileLikelihood.from_weights(
            rows, row_mask, sites, self.mean, self.inverse_scale, self.weights
        )

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "inverse_scale", ArraySpec((scope.layout.width,))
        yield "weights", ArraySpec((scope.layout.width + 1,))


@dataclass(frozen=True)
class OddsGradient(OddsQuery[GradientSums], wire_name="OddsGradient"):
    """The loss and its gradient over the complete rows, for odds ratios."""

    def compute(self, site: Site) -> GradientSums:
        profile = self.build_profile(site)
        return GradientSums(profile.compute_gradient()[None], np.array([profile.compute_loss()]))


@dataclass(frozen=True)
class HessianSums:
    """Sums over the sites that have both classes, in terms of the scaled features."""

    hessian: np.ndarray  # (size, size)
    gradient_products: np.ndarray  # (size, size): of per-person gradients; empty unless clustered
    counts: np.ndarray  # (3,): rows, persons and site terms


@dataclass(frozen=True)
class Hessian(OddsQuery[HessianSums], wire_name="Hessian"):
    """One matrix of products of features over the complete rows, for odds ratios, and a second
    if people have several rows."""

    is_clustered: bool

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "is_clustered", BOOLEAN_SPEC

    def compute(self, site: Site) -> HessianSums:
        profile, groups = self.build_profile(site), site.cohort.groups
        products = profile.sum_gradient_products(groups) if self.is_clustered else np.zeros((0, 0))
        counts = (
            profile.is_used.sum(),
            count_distinct(groups[profile.is_used]),
            profile.site_intercept_count,
        )
        return HessianSums(profile.compute_hessian(), products, np.array(counts))
