"""The sums behind the normative model. A site's shifts, scales and z-scores stay with it.

Each query covers the models of `list_held_out_folds`, on the first axis of its arrays.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from fedasd.analyses.fitted_model import PersonTable
from fedasd.analyses.normative.model import (
    ControlRows,
    NormativeCurves,
    NormativeModel,
    build_design,
    build_z_columns,
    find_controls,
    list_design_columns,
    read_ages,
)
from fedasd.cohort import TEST_SIDE, Cohort
from fedasd.data.diagnostics import ExclusionReason
from fedasd.data.folds import NEVER_TESTED
from fedasd.federation.parameters import BOOLEAN_SPEC, ArraySpec, ParameterSpecs, QueryScope
from fedasd.federation.query import Query, Reply
from fedasd.federation.site import Site
from fedasd.models.batch import FINAL_FOLD
from fedasd.study import Study
from fedasd.tabulation import compute_person_weights, sum_by_person

# 0, and each number with two significant digits from 0.01 to 99,000, so that any unit fits.
AGE_EDGES = np.append(0, np.outer(10.0 ** np.arange(-3, 4), np.arange(10, 100)).round(3))
KNOT_QUANTILES = (0.05, 0.35, 0.65, 0.95)  # Harrell's
CENTILES = (2.5, 5, 25, 50, 75, 95, 97.5)
CENTILE_Z_SCORES = np.array([NormalDist().inv_cdf(centile / 100) for centile in CENTILES])
Z_GRID = np.linspace(-5, 5, 81)


def list_held_out_folds(study: Study) -> list[int]:
    """Return the fold that each model holds out. The last model is the one that is saved."""
    return [0] if study.data.split else [*range(study.evaluation.folds), FINAL_FOLD]


@dataclass(frozen=True)
class AgeHistogram:
    """Sums over the controls outside the test side of data.split."""

    person_counts: np.ndarray  # by bin of AGE_EDGES
    covariate_totals: np.ndarray  # of each of data.term_names


@dataclass(frozen=True)
class ControlAges(Query[AgeHistogram], wire_name="ControlAges"):
    """The controls by age to two significant digits, and their sum of each covariate."""

    has_labels: bool

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "has_labels", BOOLEAN_SPEC

    def compute(self, site: Site) -> AgeHistogram:
        is_training = site.cohort.get_covariate(TEST_SIDE) != 1
        cohort = site.cohort.select_rows(is_training & find_controls(site.cohort, self.has_labels))
        weights = compute_person_weights(np.ones((len(cohort), 1), bool), cohort.groups)[:, 0]
        bins = np.digitize(read_ages(cohort, site.study), AGE_EDGES[1:-1])
        counts = np.bincount(bins, weights, len(AGE_EDGES) - 1)
        return AgeHistogram(counts, weights @ cohort.design_matrix)


@dataclass(frozen=True)
class CurveQuery(Query[Reply]):
    """A query about each model's training controls."""

    has_labels: bool
    has_site_effects: bool
    knots: np.ndarray

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from (("has_labels", BOOLEAN_SPEC), ("has_site_effects", BOOLEAN_SPEC))
        knot_counts = range(2, len(KNOT_QUANTILES) + 1)
        yield "knots", ArraySpec((knot_counts,), values=AGE_EDGES.tolist(), is_distinct=True)

    def iter_controls(self, site: Site) -> Iterator[ControlRows]:
        """Yield the training controls of each model."""
        design = build_design(site.cohort, site.study, self.knots)
        for fold in list_held_out_folds(site.study):
            row_mask = find_controls(site.cohort, self.has_labels) & (site.folds.outer != fold)
            yield ControlRows.from_cohort(site.cohort, design, row_mask, self.has_site_effects)


@dataclass(frozen=True)
class MeanEquations:
    """The normal equations. With site effects, the products are about each site's means."""

    design_products: np.ndarray  # (models, width, columns, columns)
    feature_products: np.ndarray  # (models, width, columns)
    design_totals: np.ndarray  # (models, width, columns); the first column counts the persons
    feature_totals: np.ndarray  # (models, width)
    site_counts: np.ndarray  # (models, width)


@dataclass(frozen=True)
class NormMeans(CurveQuery[MeanEquations], wire_name="NormMeans"):
    """For each feature, in each fold's training controls: the products of the formula's terms with
    each other and with the feature, about each centre's own means."""

    def compute(self, site: Site) -> MeanEquations:
        model_sums = map(_sum_products, self.iter_controls(site))
        return MeanEquations(*map(np.array, zip(*model_sums, strict=True)))


def _sum_products(rows: ControlRows) -> tuple[np.ndarray, ...]:
    design, weights = rows.design, rows.weights
    products = np.tensordot(weights.T, design[:, :, None] * design[:, None], 1)
    for indicators, counts in zip(rows.site_indicators, rows.site_counts, strict=True):
        totals = weights.T @ (design * indicators[:, None])
        products -= totals[:, :, None] * totals[:, None] / np.maximum(counts, 1)[:, None, None]
    return (
        products,
        (weights * rows.center_by_site(rows.features)).T @ design,
        weights.T @ design,
        (weights * rows.features).sum(axis=0),
        (rows.site_counts > 0).sum(axis=0),
    )


@dataclass(frozen=True)
class FittedCurveQuery(CurveQuery[Reply]):
    """A query that carries each model's coefficients, shaped (models, columns, width)."""

    mean: np.ndarray
    log_sd: np.ndarray

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        column_count = len(list_design_columns(scope.study, self.knots))
        spec = ArraySpec((len(list_held_out_folds(scope.study)), column_count, scope.layout.width))
        yield from (("mean", spec), ("log_sd", spec))


@dataclass(frozen=True)
class ResidualSizes:
    """Sums of the residuals over the modelled SD."""

    products: np.ndarray  # (models, width, columns): of their sizes, relative to the site's mean
    squares: np.ndarray  # (models, width)


@dataclass(frozen=True)
class NormSpreads(FittedCurveQuery[ResidualSizes], wire_name="NormSpreads"):
    """For each feature, in each fold's training controls: the squared residuals, and the products
    of their sizes with the formula's terms, to fit the SD."""

    def compute(self, site: Site) -> ResidualSizes:
        products, squares = [], []
        for index, rows in enumerate(self.iter_controls(site)):
            sizes = np.abs(rows.standardize_residuals(self.mean[index], self.log_sd[index]))
            squares.append((rows.weights * sizes**2).sum(axis=0))
            if self.has_site_effects:
                site_means = rows.site_indicators.T @ rows.average_by_site(sizes)
                sizes = np.divide(sizes, site_means, np.ones(sizes.shape), where=site_means > 1e-10)
            products.append((rows.weights * sizes).T @ rows.design)
        return ResidualSizes(np.array(products), np.array(squares))


@dataclass(frozen=True)
class DeviationSums:
    """Sums over the held-out persons. The first axis has the controls, and then the cases."""

    moments: np.ndarray  # (2, 5, width): of z to the powers 0 to 4
    squared_errors: np.ndarray  # (2, width)
    centile_counts: np.ndarray  # (2, centiles, width): the persons below each normal centile
    burden_moments: np.ndarray  # (2, 3): of a person's fraction of extreme features, likewise
    grid_counts: np.ndarray  # (len(Z_GRID), width): the controls below each z-score
    reason_counts: np.ndarray  # (exclusion reasons,): the rows without z-scores


@dataclass(frozen=True)
class NormDeviations(FittedCurveQuery[DeviationSums], wire_name="NormDeviations"):
    """By class, for each feature: the moments of the held-out z-scores, the squared errors and the
    people below each centile; the controls' histogram; and how many features are extreme in a
    person. The z-scores stay at the centre."""

    age_range: np.ndarray
    leverage: np.ndarray  # (models, width, columns, columns)

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield from super().declare_parameters(scope)
        model_count, column_count, width = self.mean.shape
        yield "age_range", ArraySpec((2,), values=AGE_EDGES.tolist())
        yield "leverage", ArraySpec((model_count, width, column_count, column_count))

    def get_model(self, study: Study, index: int) -> NormativeModel:
        """Return the model at `index` of `list_held_out_folds`."""
        arrays = self.mean[index], self.log_sd[index], self.leverage[index]
        curves = NormativeCurves(self.knots, self.age_range, np.array(self.has_labels), *arrays)
        return NormativeModel(study, curves, self.has_site_effects)

    def compute(self, site: Site) -> DeviationSums:
        cohort, folds = site.cohort, site.folds.outer
        residuals, z_scores = np.empty((2, *cohort.features.shape))
        reasons, model_indices = np.zeros(len(cohort), int), np.maximum(folds, 0)
        for index in np.unique(model_indices):
            model, row_mask = self.get_model(site.study, index), model_indices == index
            effects = model.fit_site_effects(cohort, folds != index)
            results = model.compute_residuals(cohort.select_rows(row_mask), effects)
            residuals[row_mask], z_scores[row_mask], reasons[row_mask] = results
        site.store.put(_get_store_key(site), {"z_scores": z_scores, "reasons": reasons})
        is_tested = folds != NEVER_TESTED
        class_masks = find_controls(cohort, self.has_labels), cohort.outcome == 1
        controls, cases = (
            _sum_deviations(cohort, residuals, z_scores, mask & is_tested) for mask in class_masks
        )
        moments, errors, centiles, burdens, grid = map(np.array, zip(controls, cases, strict=True))
        reason_counts = np.bincount(reasons[is_tested], minlength=len(ExclusionReason))
        return DeviationSums(moments, errors, centiles, burdens, grid[0], reason_counts)


def _sum_deviations(
    cohort: Cohort, residuals: np.ndarray, z_scores: np.ndarray, row_mask: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the first five fields of `DeviationSums` for the rows of one class."""
    row_mask = row_mask & ~np.isnan(z_scores).all(axis=1)
    is_scored, groups = ~np.isnan(z_scores[row_mask]), cohort.groups[row_mask]
    weights, z_scores = compute_person_weights(is_scored, groups), np.nan_to_num(z_scores[row_mask])
    row_counts = np.array([np.abs(z_scores) > CENTILE_Z_SCORES[-1], is_scored]).sum(axis=2)
    burdens = np.divide(*sum_by_person(row_counts, groups))
    return (
        np.array([(weights * z_scores**power).sum(axis=0) for power in range(5)]),
        (weights * np.nan_to_num(residuals[row_mask]) ** 2).sum(axis=0),
        np.array([(weights * (z_scores < limit)).sum(axis=0) for limit in CENTILE_Z_SCORES]),
        np.array([(burdens**power).sum() for power in range(3)]),
        np.array([(weights * (z_scores < limit)).sum(axis=0) for limit in Z_GRID]),
    )


def tabulate_persons(site: Site) -> PersonTable | None:
    """Return the z-scores that `NormDeviations` left at `site`, and whether each was held out."""
    if (arrays := site.store.get(_get_store_key(site))) is None:
        return None
    columns = {"held_out": site.folds.outer != NEVER_TESTED}
    return PersonTable(
        columns | build_z_columns(site.cohort, arrays["z_scores"]), arrays["reasons"]
    )


def _get_store_key(site: Site) -> str:
    return f"z-scores-{site.study.digest}"
