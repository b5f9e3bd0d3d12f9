"""The normative model: feature = mean(x) + site shift + site scale * sd(x) * z.

The mean and the logarithm of the SD are linear in x, the design columns of analysis.formula.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedasd.analyses.fitted_model import PersonTable
from fedasd.cohort import MIN_CELL_COUNT, TEST_SIDE, Cohort
from fedasd.data.diagnostics import ExclusionReason, format_list
from fedasd.models.adjustment import SiteEffects
from fedasd.statistics.design_matrices import build_design_matrix, read_column_values
from fedasd.storage import Arrays
from fedasd.study import Study
from fedasd.study.design_columns import DesignColumn, get_levels, list_fixed_columns
from fedasd.study.formula import FormulaVariable, Spline
from fedasd.tabulation import compute_person_weights

# The prior of a site's log scale is worth this many persons, which is a prior SD of 0.22.
SCALE_PRIOR_PERSON_COUNT = 10
MAX_LEVERAGE = 1 / MIN_CELL_COUNT  # that of the mean of MIN_CELL_COUNT persons
LOG_SD_VARIANCE = np.pi / 2 - 1  # of a fitted log SD, per unit of leverage
MIN_PERSON_WEIGHT = MIN_CELL_COUNT - 1e-6  # a person's weights sum to 1 up to rounding
UNIT_MISMATCH_Z_SCORE = 4.0  # of most of a feature's values


def find_age_column(study: Study) -> str | None:
    """Return the formula's first numeric column that is named like an age, or else its first."""
    columns = [name for name in study.formula.columns if not get_levels(name, study.data)]
    return min(columns, key=lambda name: "age" not in name.casefold(), default=None)


def read_ages(cohort: Cohort, study: Study) -> np.ndarray:
    """Return the values (rows,) of the column that `find_age_column` selects."""
    return read_column_values(str(find_age_column(study)), cohort, study.data)


def has_site_term(study: Study) -> bool:
    """Return whether analysis.formula has `site` or `(1 | site)`."""
    return study.formula.has_site_intercepts or bool(study.formula.random_terms)


def needs_pooled_knots(variable: FormulaVariable) -> bool:
    """Return whether `variable` is `ns(x)` without declared knots."""
    return isinstance(variable, Spline) and not variable.boundary_knots


def list_design_columns(study: Study, knots: np.ndarray) -> list[DesignColumn]:
    """Return the intercept and the formula's columns, with `knots` in a spline that has none."""
    low, *inner_knots, high = sorted(knots.tolist())

    def fill_knots(variable: FormulaVariable) -> FormulaVariable:
        if not needs_pooled_knots(variable):
            return variable
        return Spline(variable.column, "ns", tuple(inner_knots), (low, high), 3)

    terms = tuple(tuple(map(fill_knots, term)) for term in study.formula.terms)
    formula = replace(study.formula, terms=terms, has_intercept=True, has_site_intercepts=False)
    return list_fixed_columns(formula, study.data)


def build_design(cohort: Cohort, study: Study, knots: np.ndarray) -> np.ndarray:
    """Return the design (rows, columns), whose first column is the intercept."""
    return build_design_matrix(list_design_columns(study, knots), cohort, study.data)


def find_controls(cohort: Cohort, has_labels: bool) -> np.ndarray:
    """Return a mask of the controls, who are all the rows unless the study `has_labels`."""
    return cohort.outcome == 0 if has_labels else np.ones(len(cohort), bool)


@dataclass(frozen=True)
class ControlRows:
    """The controls that one model is fitted on, with weights that count each person once."""

    design: np.ndarray  # (rows, columns)
    features: np.ndarray  # (rows, width), 0 where missing
    weights: np.ndarray  # (rows, width)
    site_indicators: np.ndarray  # (sites, rows); no sites if the model has no site effects

    @classmethod
    def from_cohort(
        cls, cohort: Cohort, design: np.ndarray, row_mask: np.ndarray, has_site_effects: bool
    ) -> "ControlRows":
        """Select `row_mask`. With site effects, a site with too few controls gets no weight."""
        features = cohort.features[row_mask].astype(float)
        weights = compute_person_weights(~np.isnan(features), cohort.groups[row_mask])
        sites = np.unique(cohort.sites if has_site_effects else [])
        indicators = 1.0 * (sites[:, None] == cohort.sites[row_mask])
        weights *= indicators.T @ (indicators @ weights < MIN_PERSON_WEIGHT) == 0
        return cls(design[row_mask], np.nan_to_num(features), weights, indicators)

    @property
    def site_counts(self) -> np.ndarray:
        """The persons (sites, width) who have each feature."""
        return self.site_indicators @ self.weights

    def average_by_site(self, values: np.ndarray) -> np.ndarray:
        """Return the means (sites, width) of `values` (rows, width), or 0 without any weight."""
        return self.site_indicators @ (self.weights * values) / np.maximum(self.site_counts, 1)

    def center_by_site(self, values: np.ndarray) -> np.ndarray:
        """Subtract each site's mean from `values` (rows, width), if there are site effects."""
        return values - self.site_indicators.T @ self.average_by_site(values)

    def standardize_residuals(self, mean: np.ndarray, log_sd: np.ndarray) -> np.ndarray:
        """Return the residuals (rows, width) about the site's shift, over the modelled SD."""
        return self.center_by_site(self.features - self.design @ mean) / np.exp(
            self.design @ log_sd
        )


@dataclass(frozen=True)
class NormativeCurves:
    """The parameters of one model. Their names are stored in model files."""

    knots: np.ndarray
    age_range: np.ndarray  # (2,): the controls' ages, rounded outwards to two significant digits
    has_labels: np.ndarray  # ()
    mean: np.ndarray  # (columns, width), NaN for a feature without a model
    log_sd: np.ndarray  # (columns, width)
    leverage: np.ndarray  # (width, columns, columns): the quadratic form of a row's leverage


@dataclass(frozen=True)
class NormativeModel:
    """The `FittedModel` and the `SiteEffectModel` of a normative study."""

    study: Study
    curves: NormativeCurves
    has_site_effects: bool

    def compute_moments(self, design: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the mean, SD and leverage (rows, width), or NaN beyond `MAX_LEVERAGE`."""
        products = (design[:, :, None] * design[:, None]).reshape(-1, design.shape[1] ** 2)
        leverages = products @ self.curves.leverage.reshape(-1, products.shape[1]).T
        offsets = np.where(leverages <= MAX_LEVERAGE + 1e-9, 0, np.nan)
        means, log_sds = design @ self.curves.mean, design @ self.curves.log_sd
        return means + offsets, np.exp(log_sds + offsets), leverages + offsets

    def fit_site_effects(self, cohort: Cohort, row_mask: np.ndarray | bool = True) -> SiteEffects:
        """Return each site's shift and scale (2, width), from its training controls in `row_mask`.

        They are NaN for a feature that under `MIN_CELL_COUNT` of them have, or that is constant.
        """
        curves, design = self.curves, build_design(cohort, self.study, self.curves.knots)
        is_training = row_mask & (cohort.get_covariate(TEST_SIDE) != 1)
        is_training &= find_controls(cohort, bool(curves.has_labels)) & ~np.isnan(design).any(
            axis=1
        )
        rows = ControlRows.from_cohort(cohort, design, is_training, has_site_effects=True)
        shifts = rows.average_by_site(rows.features - rows.design @ curves.mean)
        squares = rows.average_by_site(rows.standardize_residuals(curves.mean, curves.log_sd) ** 2)
        counts = np.where(squares > 1e-20, rows.site_counts, np.nan)
        # The posterior mean of the variance, with a normal prior and likelihood for its logarithm.
        log_variances = (counts - 1) * np.log(squares * counts / (counts - 1)) + 2
        variances = np.exp(log_variances / (counts - 1 + SCALE_PRIOR_PERSON_COUNT))
        scales = np.sqrt(variances * (1 + 1 / counts))  # with the shift's own sampling error
        effects = np.stack([np.where(np.isnan(scales), np.nan, shifts), scales], axis=1)
        names = (cohort.site_names[site] for site in np.unique(cohort.sites))
        return dict(zip(names, effects, strict=True))

    def select_reference(self, cohort: Cohort) -> Cohort:
        """Return the controls within the fitted ages. Without labels, all rows are controls."""
        has_labels = bool(self.curves.has_labels) and not np.isnan(cohort.outcome).all()
        reference = cohort.select_rows(
            find_controls(cohort, has_labels) & self._is_in_range(cohort)
        )
        covariates = {name: v for name, v in reference.covariates.items() if name != TEST_SIDE}
        return replace(reference, outcome=np.zeros(len(reference)), covariates=covariates)

    def compute_residuals(
        self, cohort: Cohort, site_effects: SiteEffects
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the residuals and the z-scores (rows, width), and why a row can have none."""
        design = build_design(cohort, self.study, self.curves.knots)
        means, sds, leverages = self.compute_moments(design)
        sds *= np.sqrt(1 + leverages) * np.exp(LOG_SD_VARIANCE * leverages)  # the curves' errors
        is_in_range, is_supported = self._is_in_range(cohort), ~np.isnan(sds).all(axis=1)
        for site in np.unique(cohort.sites) if self.has_site_effects else ():
            shift, scale = site_effects[cohort.site_names[site]]
            means[cohort.sites == site] += shift
            sds[cohort.sites == site] *= scale
        reasons = {
            ExclusionReason.AGE_OUTSIDE_THE_FITTED_RANGE: ~is_in_range,
            ExclusionReason.TOO_FEW_CONTROLS_WITH_SUCH_COVARIATES: ~is_supported,
            ExclusionReason.TOO_FEW_CONTROLS_AT_THE_SITE: np.isnan(sds).all(axis=1),
        }
        residuals = np.where(is_in_range[:, None], cohort.features - means, np.nan)
        return residuals, residuals / sds, np.select(list(reasons.values()), list(reasons))

    def score_rows(self, cohort: Cohort, site_effects: SiteEffects) -> PersonTable:
        """Return `z_FEATURE` for each feature, with warnings on ages and units."""
        _, z_scores, reasons = self.compute_residuals(cohort, site_effects)
        names, warnings = np.array(cohort.layout.feature_names), []
        if not self._is_in_range(cohort).all():
            warnings.append(
                "Ages outside the fitted range, {:g} to under {:g}, are not extrapolated to. Check "
                "that the age has the training data's unit.".format(*self.curves.age_range)
            )
        far_counts = (np.abs(z_scores) > UNIT_MISMATCH_Z_SCORE).sum(axis=0)
        if (
            is_far := (2 * far_counts > (~np.isnan(z_scores)).sum(axis=0)) & (far_counts > 1)
        ).any():
            warnings.append(
                f"Most z-scores of {format_list(names[is_far], 5)} exceed "
                f"{UNIT_MISMATCH_Z_SCORE:g}. Check the units and the site."
            )
        return PersonTable(build_z_columns(cohort, z_scores), reasons, tuple(warnings))

    def _is_in_range(self, cohort: Cohort) -> np.ndarray:
        ages, (low, high) = read_ages(cohort, self.study), self.curves.age_range
        return (ages >= low) & (ages < high)


def build_z_columns(cohort: Cohort, z_scores: np.ndarray) -> Arrays:
    """Return the columns of `z_scores` (rows, width) as `z_FEATURE`."""
    names = cohort.layout.feature_names
    return {f"z_{name}": values for name, values in zip(names, z_scores.T, strict=True)}


def build_model(arrays: Arrays, study: Study) -> NormativeModel:
    """Return the saved model with the parameters `arrays`."""
    return NormativeModel(study, NormativeCurves(**arrays), has_site_term(study))
