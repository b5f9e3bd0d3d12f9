"""The design of a private `associate`: its cross products, and the label's fit on the rest.

The columns of the design are the sites' indicators, the covariates and then the label. The label's
fit is hardly shrunk: what shrinkage left of the sites' effects on the label and on a feature would
be confounding, with one sign at every site.
"""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from fedasd.analyses.associate.private.design_queries import (
    IMBALANCE_TERM_WEIGHT,
    MAX_INCOMPLETE_FEATURES,
    DesignSums,
    LabelImbalance,
)
from fedasd.federation.session import QuerySession
from fedasd.statistics.label_sums import LabelSummary
from fedasd.statistics.shrinkage import (
    compute_limit_widening,
    compute_posterior_gains,
    compute_posterior_mean,
)

MAX_GRAM_CELLS = 2**22  # over all the designs
MIN_MISSING_FRACTION = 0.01  # with fewer missing values, a feature shares everyone's design
# The error in an equation depends on the size of its solution, so it is solved this many times.
REFINEMENT_COUNT = 4
LABEL_EFFECT_SD = 1.2  # the prior, in SDs of the label and of a covariate; few effects reach it
SITE_COVARIATE_MEAN_SD = 0.6  # the prior, in SDs of the covariate
# A first step's variance is understated where the noise in the cross products is large.
FIRST_STEP_VARIANCE_FACTOR = 1.3
WEIGHTED_COUNT_SD = 0.1  # of a site's weighted count, as a fraction of its persons


@dataclass(frozen=True)
class NoisyGram:
    """Cross products (designs, columns, columns) of the design, and the SD of each one's error."""

    values: np.ndarray
    noise_sds: np.ndarray

    def compute_error_variances(self, coefficient_squares: np.ndarray) -> np.ndarray:
        """Return the variances of `values @ x`, for the squares (..., columns) of x."""
        return np.matvec(self.noise_sds**2, coefficient_squares)

    def shrink_towards(self, prior_values: np.ndarray, prior_sds: np.ndarray) -> "NoisyGram":
        """Return the posterior of each entry."""
        values = compute_posterior_mean(self.values, self.noise_sds, prior_values, prior_sds)
        return NoisyGram(values, self.noise_sds * prior_sds / np.hypot(self.noise_sds, prior_sds))

    def append_designs(self, other: "NoisyGram") -> "NoisyGram":
        """Return the designs of both."""
        return NoisyGram(
            np.vstack([self.values, other.values]), np.vstack([self.noise_sds, other.noise_sds])
        )


@dataclass(frozen=True)
class LabelFit:
    """The posterior of the label's coefficients on the other columns, in each design."""

    coefficients: np.ndarray  # (designs, columns - 1)
    covariance: np.ndarray  # (designs, columns - 1, columns - 1)

    @property
    def residual_weights(self) -> np.ndarray:
        """The weights (designs, columns) whose product with a row is the label's residual."""
        return np.pad(-self.coefficients, ((0, 0), (0, 1)), constant_values=1)

    def update_with_imbalance(
        self, gram: NoisyGram, imbalances: np.ndarray, noise_variances: np.ndarray
    ) -> "LabelFit":
        """Take a Newton step, given the products of the current residual with the columns."""
        steps, covariance = np.zeros(imbalances.shape), self.covariance
        for _ in range(REFINEMENT_COUNT):
            squares = np.pad(steps**2 + covariance.diagonal(axis1=1, axis2=2), ((0, 0), (0, 1)))
            variances = noise_variances + gram.compute_error_variances(squares)[:, :-1]
            gains, covariance = compute_posterior_gains(
                gram.values[:, :-1, :-1], variances, self.covariance
            )
            steps = np.matvec(gains, imbalances)
        return LabelFit(self.coefficients + steps, covariance)

    def update_with_gram(self, gram: NoisyGram, denoised_gram: NoisyGram) -> "LabelFit":
        """Take a Newton step, with the imbalance that the unbiased `gram` implies."""
        imbalances = np.matvec(gram.values, self.residual_weights)[:, :-1]
        variances = gram.compute_error_variances(self.residual_weights**2)[:, :-1]
        return self.update_with_imbalance(denoised_gram, imbalances, variances)


@dataclass(frozen=True)
class Design:
    """One design for everyone, and then one for those who have each incomplete feature."""

    gram: NoisyGram
    label_fit: LabelFit
    label_limit: float  # where the label's residual is clipped
    label_products: np.ndarray  # (2, designs): the residual's with the label, and that one's error
    design_indices: np.ndarray  # (width,): each feature's design
    count_ratios: np.ndarray  # (width,): each feature's persons over those of its design
    column_sds: np.ndarray  # (columns,): 1 for a site, and else the scaled term's
    site_count: int

    @property
    def feature_label_products(self) -> np.ndarray:
        """`label_products` for each feature, shaped (2, width)."""
        return self.label_products[:, self.design_indices] * self.count_ratios


@dataclass(frozen=True)
class DesignRelease:
    """The noisy cross products for everyone, and for those who have each incomplete feature."""

    gram: NoisyGram
    subset_gram: NoisyGram
    feature_indices: np.ndarray  # of the designs in `subset_gram`
    missing_fractions: np.ndarray  # (width,)
    column_sds: np.ndarray  # as in `Design`
    site_count: int

    def reorder_columns(self, order: np.ndarray) -> "DesignRelease":
        """Return the release with its columns in `order`, whose last is then the label."""
        gram, subset_gram = (
            NoisyGram(*(values[:, *np.ix_(order, order)] for values in vars(item).values()))
            for item in (self.gram, self.subset_gram)
        )
        return replace(self, gram=gram, subset_gram=subset_gram, column_sds=self.column_sds[order])


def release_design_sums(
    session: QuerySession,
    statistic: DesignSums,
    term_sds: np.ndarray,
    labels: LabelSummary,
    missing_counts: np.ndarray,
) -> DesignRelease:
    """Release both steps of `statistic`.

    The second is over the persons who have each incomplete feature. If there is none, it repeats
    the first, which halves that one's variance.
    """
    site_count, gram = statistic.slot_count, _release_gram(session, statistic)
    column_sds = np.append(np.ones(site_count), term_sds)
    missing_fractions = (missing_counts / labels.person_count).clip(max=1 - 1 / labels.person_count)
    label_noise_sd = gram.noise_sds[0, 0, -1] * sqrt(site_count) / term_sds[-1]
    indices = _select_incomplete_features(
        missing_fractions, label_noise_sd / labels.person_count, len(column_sds)
    )
    second_gram = _release_gram(session, replace(statistic, feature_indices=indices, step=1))
    if not len(indices):
        gram = NoisyGram((gram.values + second_gram.values) / 2, gram.noise_sds / sqrt(2))
    return DesignRelease(gram, second_gram, indices, missing_fractions, column_sds, site_count)


def fit_design(release: DesignRelease, labels: LabelSummary, end_distance: float) -> Design:
    """Fit the label's model in each design. The scaled label is within ±`end_distance`."""
    gram, second_gram, indices, missing_fractions, column_sds, site_count = vars(release).values()
    term_sds = column_sds[site_count:]
    denoised_gram, magnitudes = _denoise_gram(gram, labels, term_sds)
    prior = np.diag(compute_label_prior_sds(column_sds) ** 2)
    fit = LabelFit(np.zeros((1, len(prior))), prior[None]).update_with_gram(gram, denoised_gram)
    design_indices, count_ratios = np.zeros(len(missing_fractions), int), 1 - missing_fractions
    if len(indices):
        fractions = missing_fractions[indices, None, None]
        subset_gram = second_gram.shrink_towards(
            (1 - fractions) * denoised_gram.values, magnitudes * fractions * (1 - fractions)
        )
        # Missing values may shift the label at all sites alike, and by less at each one.
        is_site = np.arange(len(prior)) < site_count
        shared_variances = (fractions * term_sds[-1]) ** 2 * np.outer(is_site, is_site)
        subset_fit = LabelFit(
            fit.coefficients.repeat(len(indices), axis=0),
            fit.covariance + fractions * prior / 4 + shared_variances,
        ).update_with_gram(second_gram, subset_gram)
        fit = LabelFit(
            np.vstack([fit.coefficients, subset_fit.coefficients]),
            np.vstack([fit.covariance, subset_fit.covariance]),
        )
        denoised_gram = denoised_gram.append_designs(subset_gram)
        design_indices[indices], count_ratios[indices] = np.arange(1, len(indices) + 1), 1
    limit = min(end_distance, 1) + 2 * sqrt(_compute_fitted_square(denoised_gram, fit, site_count))
    label_products = np.vecdot(denoised_gram.values[:, -1], fit.residual_weights)
    errors = np.sqrt(denoised_gram.compute_error_variances(fit.residual_weights**2)[:, -1])
    products = np.array([label_products, errors])
    return Design(
        denoised_gram, fit, limit, products, design_indices, count_ratios, column_sds, site_count
    )


def compute_label_prior_sds(column_sds: np.ndarray) -> np.ndarray:
    """Return the prior SDs of the label's coefficients on the other columns."""
    return LABEL_EFFECT_SD * column_sds[-1] / column_sds[:-1]


def _release_gram(session: QuerySession, statistic: DesignSums) -> NoisyGram:
    release, site_count = session.release_statistic(statistic), statistic.slot_count
    study = session.plan.scope.study
    selection_count, term_count = len(release.total.products), len(statistic.terms.centre)
    sites, site_weights = np.arange(site_count), statistic.get_site_sum_weights(study)
    first, second = np.add(np.triu_indices(term_count), site_count)

    def build_matrices(by_site: np.ndarray, products: np.ndarray) -> np.ndarray:
        by_site = by_site.swapaxes(0, 1) / site_weights
        upper = np.zeros((selection_count, *[site_count + term_count] * 2))
        upper[:, sites, sites] = by_site[..., 0]
        upper[:, :site_count, site_count:] = by_site[..., 1:]
        upper[:, first, second] = products / statistic.get_product_weights(study)
        return sqrt(selection_count) * (upper + np.triu(upper, 1).mT)

    sums = release.total.by_site, release.total.products
    noise_sds = (np.full(values.shape, release.noise_sd) for values in sums)
    return NoisyGram(build_matrices(*sums), build_matrices(*noise_sds))


def _denoise_gram(
    gram: NoisyGram, labels: LabelSummary, term_sds: np.ndarray
) -> tuple[NoisyGram, np.ndarray]:
    """Combine everyone's `gram` with the census and the terms' SDs.

    Also return the largest plausible magnitude of each entry.
    """
    site_count = gram.values.shape[1] - len(term_sds)
    census_sizes = labels.totals.by_site.sum(axis=1) if site_count > 1 else labels.person_count
    census_sds = np.hypot(labels.person_count_noise_sd, WEIGHTED_COUNT_SD * census_sizes)
    if site_count > 1 and labels.unlabelled_count:  # whom the census does not count by site
        census_sds = np.hypot(census_sds, labels.unlabelled_count)
    sizes, noise_sds = gram.values[0].diagonal()[:site_count], gram.noise_sds[0, 0, 0]
    sizes = compute_posterior_mean(sizes, noise_sds, census_sizes, census_sds)
    size_errors = noise_sds * census_sds / np.hypot(noise_sds, census_sds)
    sizes = np.maximum(sizes, size_errors)

    counts = np.append(sizes, [labels.person_count] * len(term_sds))
    column_sds = np.append(np.ones(site_count), term_sds)
    magnitudes = np.minimum.outer(counts, counts) * np.outer(column_sds, column_sds)
    prior_sds = magnitudes.copy()
    prior_sds[:site_count, site_count:-1] *= SITE_COVARIATE_MEAN_SD
    prior_sds[site_count:, site_count:] /= 2
    denoised = gram.shrink_towards(
        np.diag(counts * column_sds**2), np.minimum(prior_sds, prior_sds.T)
    )
    sites = np.arange(site_count)
    denoised.values[0, sites, sites], denoised.noise_sds[0, sites, sites] = sizes, size_errors
    return denoised, magnitudes


def _select_incomplete_features(
    missing_fractions: np.ndarray, noise_fraction: float, column_count: int
) -> np.ndarray:
    """Return the most incomplete features, as many as the noise in their label sums allows.

    `noise_fraction` is that noise for a single feature, as a fraction of the persons.
    """
    max_count = min(MAX_INCOMPLETE_FEATURES, MAX_GRAM_CELLS // column_count**2)
    indices = np.argsort(-missing_fractions, kind="stable")[:max_count]
    noise_fractions = noise_fraction * np.sqrt(np.arange(1, len(indices) + 1))
    is_selected = missing_fractions[indices] > np.maximum(MIN_MISSING_FRACTION, noise_fractions / 2)
    return indices[is_selected]


def _count_persons(gram: NoisyGram, site_count: int) -> np.ndarray:
    """Return the weighted number of persons (designs,)."""
    return np.maximum(gram.values.diagonal(axis1=1, axis2=2)[:, :site_count].sum(axis=1), 1)


def _compute_fitted_square(gram: NoisyGram, fit: LabelFit, site_count: int) -> float:
    """Return the mean square of the label's fitted values, over the persons and the designs."""
    sums = np.vecdot(fit.coefficients, np.matvec(gram.values[:, :-1, :-1], fit.coefficients))
    return float(np.clip(np.mean(sums / _count_persons(gram, site_count)), 0, 1))


def rebalance_label(session: QuerySession, design_sums: DesignSums, design: Design) -> Design:
    """Release `LabelImbalance`, and correct what the noise in `design_sums` left in the fit."""
    gram, fit, site_count = design.gram, design.label_fit, design.site_count
    statistic = LabelImbalance(
        **vars(design_sums), label_coefficients=fit.coefficients.T.copy(), label_limit=1.0
    )
    sizes, width = _count_persons(gram, site_count), len(design.design_indices)
    limit = 1 + _compute_fitted_square(gram, fit, site_count)
    selection_weights = statistic.get_selection_weights(width)
    noise_sd = session.compute_noise_sd(statistic)
    sampling_sd = sqrt(sizes.mean() / site_count) * selection_weights[-1]
    limit = min(limit * compute_limit_widening(sampling_sd, noise_sd * limit) ** 0.5, 3.0)
    totals = session(replace(statistic, label_limit=limit))

    term_count = totals.products.shape[1]
    column_weights = np.repeat([1, IMBALANCE_TERM_WEIGHT], [site_count, term_count])
    units = limit / np.outer(selection_weights, column_weights)
    sums, noise_sds = np.hstack([totals.by_site.T, totals.products]) * units, noise_sd * units
    cautious_fit = LabelFit(fit.coefficients, FIRST_STEP_VARIANCE_FACTOR * fit.covariance)
    new_fit = cautious_fit.update_with_imbalance(gram, sums[:, :-1], noise_sds[:, :-1] ** 2)
    steps = new_fit.coefficients - fit.coefficients
    label_products = sums[:, -1] - np.vecdot(gram.values[:, -1, :-1], steps)
    products = np.array([label_products, noise_sds[:, -1]])
    return replace(design, label_fit=new_fit, label_limit=limit, label_products=products)
