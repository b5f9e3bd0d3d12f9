"""Each site's own estimate of the main coefficient, and the sums of a meta-analysis of those."""

import pickle
from dataclasses import dataclass, fields, replace
from hashlib import sha256

import numpy as np

from fedasd.analyses.associate.estimates import get_main_column_index
from fedasd.analyses.associate.queries import AssociationQuery
from fedasd.analyses.associate.small_cells import CellPartition, count_persons
from fedasd.cohort import MIN_CELL_COUNT, count_distinct
from fedasd.data.folds import group_rows
from fedasd.federation.parameters import (
    BOOLEAN,
    BOOLEAN_SPEC,
    ArraySpec,
    OneOf,
    ParameterSpecs,
    QueryScope,
)
from fedasd.federation.query import Reply
from fedasd.federation.site import Site
from fedasd.models.least_squares import CrossProducts, LeastSquaresFit
from fedasd.statistics.census import is_publishing_site
from fedasd.statistics.random_effects import MIN_SITES_FOR_RANDOM_EFFECTS, WeightedSums
from fedasd.statistics.table_one.small_cells import has_small_cell
from fedasd.study import Study
from fedasd.study.design_columns import list_fixed_columns
from fedasd.tabulation import divide_or_nan, sum_by_person

MIN_SITE_DEGREES_OF_FREEDOM = 5
MAX_FEATURES_BY_SITE = 3
MIN_RELATIVE_VARIANCE = 1e-10  # keeps a squared weight within the fixed point's range


@dataclass(frozen=True)
class SiteFit:
    """The least-squares fit of one real site's rows. Each array is shaped (features,)."""

    name: str
    estimates: np.ndarray  # NaN where the site has none
    variances: np.ndarray
    person_counts: np.ndarray
    is_publishable: np.ndarray  # whether the site has an estimate that it may publish

    def select_features(self, mask: np.ndarray) -> "SiteFit":
        """Return the fit of the features in `mask`."""
        name, *arrays = vars(self).values()
        return SiteFit(name, *(values[mask] for values in arrays))


@dataclass(frozen=True)
class SiteFitQuery(AssociationQuery[Reply]):
    """A query about each site's own fit of the features in `feature_mask`."""

    cell_partition: CellPartition

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield from CellPartition.declare_fields("cell_partition", scope.study)

    def fit_sites(self, site: Site) -> list[SiteFit]:
        """Return the fit of each real site in the rows of `site`.

        All features are fitted once, so that later queries reuse the fits whatever their mask.
        """
        unmasked = replace(self, feature_mask=np.ones_like(self.feature_mask))
        parameters = [getattr(unmasked, item.name) for item in fields(SiteFitQuery)]
        key = sha256(pickle.dumps(parameters)).hexdigest()
        fits = site.get_or_build(key, lambda: unmasked._fit_real_sites(site), slot="site fits")
        return [fit.select_features(self.feature_mask) for fit in fits]

    def _fit_real_sites(self, site: Site) -> list[SiteFit]:
        features, design = self.compute_features(site), self.compute_design(site)
        cohort = site.cohort
        return [
            self._fit_site(
                replace(site, name=cohort.site_names[index], cohort=cohort.select_rows(rows)),
                features[rows],
                design[rows],
            )
            for index, rows in group_rows(cohort.sites)
        ]

    def _fit_site(self, site: Site, features: np.ndarray, design: np.ndarray) -> SiteFit:
        columns, persons = (
            list_fixed_columns(site.study.formula, site.study.data),
            site.cohort.groups,
        )
        main_index = get_main_column_index(columns)
        contrast = self.basis[main_index - len(columns)]
        sums = CrossProducts.from_site_rows(features, design)
        fit = LeastSquaresFit.from_cross_products(
            sums if self.has_site_terms else sums.center_on_zero()
        )
        is_present = ~np.isnan(features).T
        person_counts = count_persons(is_present, persons)
        degrees_of_freedom = person_counts - (fit.row_counts - fit.degrees_of_freedom)
        is_valid = fit.find_estimable(contrast[None])[:, 0] & ~np.isnan(fit.residual_variance)
        is_valid &= degrees_of_freedom >= MIN_SITE_DEGREES_OF_FREEDOM

        has_large_cells = person_counts >= 2 * MIN_CELL_COUNT
        main_variables = set(columns[main_index].term)
        for term in site.study.formula.terms:
            if main_variables <= set(term):
                counts = self.cell_partition.count_persons(term, is_present, site)
                has_large_cells &= ~has_small_cell(counts.T)
        if count_distinct(persons) < len(persons):
            score_squares = self._sum_squared_influences(fit, contrast, features, design, persons)
            variances = divide_or_nan(score_squares * person_counts, degrees_of_freedom)
            is_valid &= has_large_cells  # a sandwich omits most of a small cell's variance
        else:
            variances = fit.covariance @ contrast @ contrast
        is_valid &= variances > 0
        estimates = np.where(is_valid, fit.coefficients @ contrast, np.nan)
        if not main_variables:
            estimates += self.origin
        is_publishable = is_valid & has_large_cells & is_publishing_site(site)
        return SiteFit(site.name, estimates, variances, person_counts, is_publishable)

    def _sum_squared_influences(
        self,
        fit: LeastSquaresFit,
        contrast: np.ndarray,
        features: np.ndarray,
        design: np.ndarray,
        persons: np.ndarray,
    ) -> np.ndarray:
        """Return the uncorrected sandwich variance (features,) of `contrast`, by person."""
        is_present = ~np.isnan(features).T
        factors = [fit.inverse @ contrast @ design.T, features.T - fit.coefficients @ design.T]
        row_weights, residuals = (np.where(is_present, values, 0) for values in factors)
        for values in (row_weights, residuals) if self.has_site_terms else ():
            values -= values.sum(axis=1, keepdims=True) / np.maximum(fit.row_counts, 1)[:, None]
        return (sum_by_person(row_weights * residuals * is_present, persons) ** 2).sum(axis=1)


@dataclass(frozen=True)
class SiteFitCounts:
    """The sites that have each feature, have an estimate for it, and may publish that estimate."""

    present_counts: np.ndarray  # (features,)
    estimate_counts: np.ndarray  # (features,)
    publishable_counts: np.ndarray  # (features,)
    # (sites, strongest features): a site's persons if it may publish its estimate, or else 0
    person_counts: np.ndarray


@dataclass(frozen=True)
class SiteEstimateCounts(SiteFitQuery[SiteFitCounts], wire_name="SiteEstimateCounts"):
    """For each feature, how many centres have an estimate of their own, and how many would publish
    it. For three features, a centre's own number of people, only if it has set
    `publish_own_figures`."""

    site_names: tuple[str, ...]
    is_strongest: np.ndarray  # (features,), among those in `feature_mask`

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "site_names", OneOf([scope.site_names])
        yield "is_strongest", ArraySpec((int(self.feature_mask.sum()),), BOOLEAN)

    def refusal(self, study: Study, sites: tuple[str, ...]) -> str | None:
        return _check_feature_count("is_strongest", self.is_strongest)

    def compute(self, site: Site) -> SiteFitCounts:
        fits = self.fit_sites(site)
        slots = np.zeros((len(self.site_names), self.is_strongest.sum()))
        for fit in fits:
            published_counts = fit.person_counts * fit.is_publishable
            slots[self.site_names.index(fit.name)] = published_counts[self.is_strongest]
        masks = [
            (fit.person_counts > 0, ~np.isnan(fit.estimates), fit.is_publishable) for fit in fits
        ]
        present_counts, estimate_counts, publishable_counts = np.sum(masks, axis=0)
        return SiteFitCounts(present_counts, estimate_counts, publishable_counts, slots)


@dataclass(frozen=True)
class SiteEstimateSums(SiteFitQuery[WeightedSums], wire_name="SiteEstimateSums"):
    """For each feature, twice: weighted sums of the centres' own estimates, for I² and the
    meta-analysis. Under five centres, these could be solved for each estimate, so a centre then
    gives only what I² needs unless it has set `publish_own_figures`."""

    scales: np.ndarray  # (features,): the unit of the estimates in the reply
    between_site_variances: np.ndarray  # (features,), in that unit; used in the second round
    is_first_round: bool
    has_random_effects: np.ndarray  # (features,): False requests only the sums of I²
    requires_consent: bool  # whether only publishable estimates enter the other sums

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        shape = (int(self.feature_mask.sum()),)
        has_few_sites = len(scope.site_names) < MIN_SITES_FOR_RANDOM_EFFECTS
        yield "scales", ArraySpec(shape)
        yield "between_site_variances", ArraySpec(shape)
        yield "is_first_round", BOOLEAN_SPEC
        yield "has_random_effects", ArraySpec(shape, BOOLEAN)
        yield "requires_consent", OneOf([True]) if has_few_sites else BOOLEAN_SPEC

    def refusal(self, study: Study, sites: tuple[str, ...]) -> str | None:
        # A negative variance could give one site all the weight.
        if (self.between_site_variances >= 0).all():
            return None
        return "`between_site_variances` must not be negative"

    def compute(self, site: Site) -> WeightedSums:
        terms = []
        for fit in self.fit_sites(site):
            is_included = self.has_random_effects & (
                fit.is_publishable | (not self.requires_consent)
            )
            estimates = fit.estimates / self.scales
            variances = np.maximum(fit.variances / self.scales**2, MIN_RELATIVE_VARIANCE)
            if self.is_first_round:
                sums = WeightedSums.from_estimate(estimates, variances)
                sums = replace(sums, squared_weights=sums.squared_weights * is_included)
            else:
                estimates = np.where(is_included, estimates, np.nan)
                sums = WeightedSums.from_estimate(
                    estimates, variances + self.between_site_variances
                )
                zeros = np.zeros(len(estimates))
                sums = replace(sums, squared_estimates=zeros, squared_weights=zeros)
            terms.append(list(vars(sums).values()))
        return WeightedSums(*np.sum(terms, axis=0))


@dataclass(frozen=True)
class SiteEstimateSlots:
    """Each site fills its own row of the arrays (sites, features), or leaves it at zero."""

    estimates: np.ndarray
    standard_errors: np.ndarray


@dataclass(frozen=True)
class SiteEstimates(SiteFitQuery[SiteEstimateSlots], wire_name="SiteEstimates"):
    """A centre's own estimate and standard error for three features, only if it has set
    `publish_own_figures` and the estimate rests on no small cell."""

    site_names: tuple[str, ...]
    is_requested: np.ndarray  # (sites, features)

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        yield "site_names", OneOf([scope.site_names])
        shape = len(scope.site_names), int(self.feature_mask.sum())
        yield "is_requested", ArraySpec(shape, BOOLEAN)

    def refusal(self, study: Study, sites: tuple[str, ...]) -> str | None:
        return _check_feature_count("feature_mask", self.feature_mask)

    def compute(self, site: Site) -> SiteEstimateSlots:
        slots = np.zeros((2, *self.is_requested.shape))
        for fit in self.fit_sites(site):
            index = self.site_names.index(fit.name)
            is_published = self.is_requested[index] & fit.is_publishable
            slots[0, index] = np.where(is_published, fit.estimates, 0)
            slots[1, index] = np.sqrt(np.where(is_published, fit.variances, 0))
        return SiteEstimateSlots(*slots)


def _check_feature_count(name: str, mask: np.ndarray) -> str | None:
    if mask.sum() <= MAX_FEATURES_BY_SITE:
        return None
    return f"`{name}` must select at most {MAX_FEATURES_BY_SITE} features, not {mask.sum()}"
