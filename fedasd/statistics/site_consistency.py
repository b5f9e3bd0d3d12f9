"""Detection of a site whose label is reversed, or whose values are in another unit.

Each site compares its own rows with the sum of all sites' profiles. A simulation does so for the
data's real sites before any client starts. Real centres do so in two exact queries.
"""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import reduce
from operator import add

import numpy as np

from fedasd.arrays import standardize_columns
from fedasd.cohort import MIN_CELL_COUNT, TERM_PREFIX, Cohort, Layout
from fedasd.data.diagnostics import format_list
from fedasd.data.folds import find_first_occurrences, group_rows
from fedasd.errors import FedasdError, RequestRejectedError
from fedasd.federation.parameters import INTEGER, ArraySpec, FloatSpec, ParameterSpecs, QueryScope
from fedasd.federation.plan import PlanEntry
from fedasd.federation.query import Query
from fedasd.federation.session import QuerySession
from fedasd.federation.site import Site
from fedasd.study import Study
from fedasd.study.seeds import normalize_site_name

MIN_PERSON_COUNT = 10  # a smaller site, or a column with fewer values there, is not compared
MAX_PERSON_COUNT = 2000  # per site
MAX_COLUMN_COUNT = 1500
# Quantiles are compared in logarithmic bins. Bin 0 holds the values that are not positive.
BINS_PER_OCTAVE, MIN_EXPONENT, BIN_COUNT = 4, -20, 200
# Ratios of medians that indicate a different unit. Ages legitimately vary more between sites.
MIN_UNIT_RATIO, MIN_AGE_UNIT_RATIO = 2.0, 6.0
SIGNIFICANCE_LEVEL = 0.001  # of a reversal at any site, where the features have no effect
OTHER_SITES_SIGNIFICANCE_LEVEL = 0.01  # of their effect, opposite to that of a reversed site
MAX_LISTED_COUNT = 4
PRIVATE_CENTRES_NOTE = (
    "A private study cannot compare the centres' units or label codes, since one centre's noisy "
    "sums are too imprecise. Each centre's local report compares its own with the results."
)


@dataclass(frozen=True)
class SiteProfile:
    """What a site contributes to the comparison. Profiles are summed over sites."""

    site_count: np.ndarray  # (): the sites that have a label direction
    label_direction: np.ndarray  # (columns,): the features' correlations with it, at unit norm
    label_z_scores: np.ndarray  # (columns,): those correlations times the root of the person count
    quantile_counts: np.ndarray  # (3, columns, BIN_COUNT): sites by low, median and high quantile

    def __add__(self, other: "SiteProfile") -> "SiteProfile":
        return SiteProfile(*map(add, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class SiteReference:
    """What each site is compared with."""

    site_count: float
    label_direction: np.ndarray  # (columns,): summed over the sites
    label_z_scores: np.ndarray  # (columns,): summed over the sites
    quantile_bins: np.ndarray  # (3, columns): the median site's bin for each quantile

    @classmethod
    def from_profile(cls, total: SiteProfile) -> "SiteReference":
        """Reduce the sum of all sites' profiles. Of two middle sites, the lower is the median."""
        cumulative_counts = np.rint(total.quantile_counts).cumsum(axis=-1)
        quantile_bins = np.argmax(2 * cumulative_counts >= cumulative_counts[..., -1:], axis=-1)
        site_count = float(np.rint(total.site_count))
        return cls(site_count, total.label_direction, total.label_z_scores, quantile_bins)


@dataclass(frozen=True)
class SiteConflict:
    """The columns in which a site disagrees with the others."""

    reversed_label: str | None
    rescaled_columns: list[str]

    def format_message(self, mapping_name: str) -> str:
        """Describe the conflict, and its remedy in `mapping_name`. It is empty if there is none."""
        sentences = []
        if label := self.reversed_label:
            sentences.append(
                f"the features relate to the label {label!r} in the opposite direction to the "
                "other sites', so its codes may be reversed. Swap them with `codes` in "
                f"{mapping_name} or, if they are correct, list the label in `confirmed` there."
            )
        if self.rescaled_columns:
            names = format_list(map(repr, self.rescaled_columns), MAX_LISTED_COUNT)
            sentences.append(
                f"the values of {names} lie far from the other sites', and may be in another "
                f"unit. Convert them with `scale` in {mapping_name} or, if they are correct, list "
                "the columns in `confirmed` there."
            )
        return " Also, ".join(sentences)


class SiteSample:
    """One row for each of a site's persons, reduced to what the comparison needs."""

    def __init__(self, study: Study, cohort: Cohort, rows: np.ndarray) -> None:
        rows = rows[np.unique(find_first_occurrences(cohort.groups[rows]))]
        self._study, self._cohort = study, cohort
        self._rows = rows[_build_stride(len(rows), MAX_PERSON_COUNT)]
        self._column_names, measures = self._select_measures()
        self._quantile_bins = _compute_quantile_bins(measures)

    def build_profile(self) -> SiteProfile:
        """Return the site's contribution to the reference."""
        z_scores = _compute_z_scores(*self._standardize_labelled_rows())
        direction = _normalize_vector(z_scores)
        quantile_counts = self._quantile_bins[..., None] == np.arange(BIN_COUNT)
        return SiteProfile(
            np.array(int(direction.any())), direction, z_scores, quantile_counts.astype(np.int32)
        )

    def find_conflict(self, reference: SiteReference, confirmed: tuple[str, ...]) -> SiteConflict:
        """Compare the site with `reference`, except in the columns that match `confirmed`."""
        label = get_label_name(self._study)
        is_reversed = not is_confirmed(label, confirmed) and self._is_label_reversed(reference)
        names = self._column_names[self._find_rescaled_columns(reference)].tolist()
        return SiteConflict(
            label if is_reversed else None,
            [name for name in dict.fromkeys(names) if not is_confirmed(name, confirmed)],
        )

    def _select_measures(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the names and values (rows, columns) of the inputs that may have a unit."""
        cohort, rows, layout = self._cohort, self._rows, self._cohort.layout
        columns = _select_table_columns(layout)
        names = [*layout.feature_names[columns]] if layout.table_width else []
        terms = [name for name in cohort.covariates if name.startswith(TERM_PREFIX)]
        names += [name.removeprefix(TERM_PREFIX) for name in terms]
        values = [cohort.features[rows, columns], cohort.design_matrix[rows]]
        if self._study.family.class_count == 1:
            names.append(get_label_name(self._study))
            values.append(cohort.outcome[rows])
        return np.array(names, str), np.column_stack(values)

    def _find_rescaled_columns(self, reference: SiteReference) -> np.ndarray:
        """Return a mask of the positive columns that do not overlap the median site's values."""
        low, median, high = self._quantile_bins
        reference_low, reference_median, reference_high = reference.quantile_bins
        is_age = ["age" in name.lower().replace("_", " ").split() for name in self._column_names]
        min_distances = BINS_PER_OCTAVE * np.log2(
            np.where(is_age, MIN_AGE_UNIT_RATIO, MIN_UNIT_RATIO)
        )
        is_far = np.abs(median - reference_median) >= min_distances
        is_disjoint = (low > reference_high) | (high < reference_low)
        return (low > 0) & (reference_low > 0) & is_far & is_disjoint

    def _is_label_reversed(self, reference: SiteReference) -> bool:
        """Test the label along the other sites' direction, and their labels along this site's.

        The first test alone would reject half of the sites whose effect no other site has.
        """
        features, labels = self._standardize_labelled_rows()
        z_scores = _compute_z_scores(features, labels)
        direction = _normalize_vector(z_scores)
        if not direction.any() or reference.site_count < 2:
            return False
        from scipy.special import ndtri, stdtr

        other_direction = np.round(reference.label_direction - direction, 9)
        correlation = np.mean(standardize_columns(features @ other_direction) * labels)
        degrees_of_freedom = len(labels) - 2
        statistic = correlation * np.sqrt(degrees_of_freedom / max(1 - correlation**2, 1e-12))
        if stdtr(degrees_of_freedom, statistic) >= SIGNIFICANCE_LEVEL / reference.site_count:
            return False
        # Without an effect, each other site's z has about this site's variance within classes.
        scores = features @ direction
        variance = np.var(scores - np.mean(scores * labels) * labels) * (reference.site_count - 1)
        other_z_sum = (reference.label_z_scores - z_scores) @ direction
        return other_z_sum < ndtri(OTHER_SITES_SIGNIFICANCE_LEVEL) * np.sqrt(variance)

    def _standardize_labelled_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and the binary labels. The labels are 0 if they cannot be tested."""
        cohort = self._cohort
        rows = self._rows[~np.isnan(cohort.outcome[self._rows])]
        labels = cohort.outcome[rows]
        is_testable = self._study.family.has_positive_class and (
            MIN_CELL_COUNT <= labels.sum() <= len(rows) - MIN_CELL_COUNT
        )
        features = cohort.features[rows, _build_stride(cohort.layout.width, MAX_COLUMN_COUNT)]
        return standardize_columns(features), standardize_columns(labels * is_testable)


def _compute_z_scores(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return labels @ features / np.sqrt(max(len(labels), 1))


def _normalize_vector(values: np.ndarray) -> np.ndarray:
    return values / norm if (norm := np.linalg.norm(values)) > 1e-9 else 0 * values


def get_label_name(study: Study) -> str:
    """Return the name under which a mapping confirms the label."""
    return study.data.label or "label"


def get_confirmed_columns(study: Study, site_name: str) -> tuple[str, ...]:
    """Return the `confirmed` of the mapping that data.centres has for a simulated site."""
    mappings = {normalize_site_name(name): mapping for name, mapping in study.data.centres.items()}
    mapping = mappings.get(normalize_site_name(site_name))
    return mapping.confirmed if mapping else ()


def is_confirmed(name: str, confirmed: tuple[str, ...]) -> bool:
    """Return whether the column `name` is among the names or glob patterns `confirmed`."""
    name = name.casefold()
    return any(name == item or fnmatchcase(name, item) for item in map(str.casefold, confirmed))


def require_consistent_sites(study: Study, cohort: Cohort) -> None:
    """Raise if a real site of `cohort` has a conflict that data.centres does not confirm."""
    samples = {
        cohort.site_names[site]: SiteSample(study, cohort, rows)
        for site, rows in (group_rows(cohort.sites) if np.ptp(cohort.sites) else [])
        if len(rows) >= MIN_PERSON_COUNT
    }
    if len(samples) < 2:
        return
    total = reduce(add, (sample.build_profile() for sample in samples.values()))
    reference, messages = SiteReference.from_profile(total), {}
    for name, sample in samples.items():
        conflict = sample.find_conflict(reference, get_confirmed_columns(study, name))
        key = name if name.replace("-", "").replace("_", "").isalnum() else f'"{name}"'
        if message := conflict.format_message(f"[data.centres.{key}]"):
            messages[name] = message
    if messages:
        name, *other_names = messages
        suffix = f" Also check {format_list(other_names, MAX_LISTED_COUNT)}." if other_names else ""
        raise FedasdError(f"At {name}, {messages[name]}{suffix}")


@dataclass(frozen=True)
class SiteProfiles(Query[SiteProfile], wire_name="SiteProfiles"):
    """The direction in which the features differ by class, and how many centres have each table
    column's median and outer deciles in each of some wide bins, to find reversed labels and other
    units."""

    def compute(self, site: Site) -> SiteProfile:
        return SiteSample(site.study, site.cohort, np.arange(len(site.cohort))).build_profile()

    def bound(self, study: Study) -> float:
        return 2 * MAX_PERSON_COUNT**0.5


@dataclass(frozen=True)
class ConsistentSites:
    """The reply of the centres that have no conflict."""

    site_count: np.ndarray


@dataclass(frozen=True)
class SiteConsistency(Query[ConsistentSites], wire_name="SiteConsistency"):
    """Nothing itself. A centre that disagrees with the others stops the run and names the
    columns, unless its mapping confirms them."""

    reference: SiteReference

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        study, layout = scope.study, scope.layout
        width = len(range(layout.width)[_build_stride(layout.width, MAX_COLUMN_COUNT)])
        measure_count = len(range(layout.width)[_select_table_columns(layout)])
        measure_count += len(study.data.term_names) + (study.family.class_count == 1)
        yield "reference.site_count", FloatSpec(0, len(scope.site_names))
        yield "reference.label_direction", ArraySpec((width,))
        yield "reference.label_z_scores", ArraySpec((width,))
        yield "reference.quantile_bins", ArraySpec((3, measure_count), INTEGER)

    def compute(self, site: Site) -> ConsistentSites:
        sample = SiteSample(site.study, site.cohort, np.arange(len(site.cohort)))
        conflict = sample.find_conflict(self.reference, site.confirmed_columns)
        if message := conflict.format_message("the data set's table in centre.toml"):
            raise RequestRejectedError(message)
        return ConsistentSites(np.array(1))


def plan_site_consistency(scope: QueryScope) -> list[PlanEntry]:
    """Return the entries of `require_consistent_centres`. Real centres always mask replies."""
    study = scope.study
    call_count = int(study.privacy.masking and study.federation.clients == "sites")
    return [PlanEntry(SiteProfiles, call_count), PlanEntry(SiteConsistency, call_count)]


def require_consistent_centres(session: QuerySession) -> None:
    """Have each real centre compare itself with the others, unless the plan omits that."""
    if SiteProfiles in session.plan:
        session(SiteConsistency(SiteReference.from_profile(session(SiteProfiles()))))


def _build_stride(count: int, max_count: int) -> slice:
    """Return a slice of at most `max_count` evenly spaced indices below `count`."""
    return slice(0, count, max(-(-count // max_count), 1))


def _select_table_columns(layout: Layout) -> slice:
    return _build_stride(layout.table_width, MAX_COLUMN_COUNT)


def _compute_quantile_bins(values: np.ndarray) -> np.ndarray:
    """Return the bins (3, columns) of the outer deciles and the median, or -1 if not comparable.

    Under 15 values the extremes replace the deciles, so that chance rarely separates two sites.
    """
    sorted_values, counts = np.sort(values, axis=0), (~np.isnan(values)).sum(axis=0)
    tail_counts = np.maximum(counts - 5, 0) // 10
    ranks = np.maximum([tail_counts, (counts - 1) // 2, counts - 1 - tail_counts], 0)
    quantiles = np.take_along_axis(sorted_values, ranks, axis=0).astype(float)
    exponents = np.log2(np.where(quantiles > 0, quantiles, 1))
    bins = np.rint(BINS_PER_OCTAVE * (exponents - MIN_EXPONENT)).clip(1, BIN_COUNT - 1)
    is_comparable = (counts >= MIN_PERSON_COUNT) & (quantiles[2] > quantiles[0])
    return np.where(is_comparable, np.where(quantiles > 0, bins, 0), -1).astype(np.int64)
