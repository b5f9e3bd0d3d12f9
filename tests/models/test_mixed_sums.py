"""The clients' sums and the REML optimiser, compared with dense matrices and with scipy."""

import numpy as np
import pytest
from scipy.optimize import minimize

from fedasd.models.mixed import fitting, sums
from fedasd.models.mixed.fitting import FitStatus, fit_by_reml
from fedasd.models.mixed.sums import GroupedDesign, GroupingLevel, unpack_symmetric


def generate_model(seed, level_sizes, feature_count=2):
    """Return incomplete features, a design, and levels with `level_sizes` random effects."""
    rng = np.random.default_rng(seed)
    persons = rng.permutation(np.repeat(np.arange(24), rng.integers(1, 6, 24)))
    design = np.column_stack([np.ones(len(persons)), rng.normal(size=(len(persons), 2))])
    group_ids = persons, persons // 2, persons // 6
    levels = [
        GroupingLevel(ids, design[:, :size])
        for ids, size in zip(group_ids, level_sizes, strict=True)
        if size
    ]
    features = rng.normal(size=(len(persons), feature_count))
    for level in levels:
        effects = rng.normal(size=(24, feature_count, level.design.shape[1]))
        effects *= rng.choice([0, 0.3, 3], effects.shape[1:])
        features += np.einsum("ni,nfi->nf", level.design, effects[level.group_ids])
    return np.where(rng.random(features.shape) < 0.15, np.nan, features), design, levels


def build_covariance(level, covariance):
    return (
        level.design @ covariance @ level.design.T * (level.group_ids == level.group_ids[:, None])
    )


def compute_dense_criterion(feature, design, levels, covariances):
    is_present = ~np.isnan(feature)
    total = np.eye(len(feature)) + sum(map(build_covariance, levels, covariances))
    factor = np.linalg.cholesky(total[np.ix_(is_present, is_present)])
    whitened = np.linalg.solve(factor, np.column_stack([design, feature])[is_present])
    diagonal = np.abs(np.linalg.qr(whitened, "r").diagonal())
    count = is_present.sum() - design.shape[1]
    log_determinants = 2 * np.log([*factor.diagonal(), *diagonal[:-1]]).sum()
    return log_determinants + count * (1 + np.log(2 * np.pi * diagonal[-1] ** 2 / count))


def fit_features(features, design, levels):
    """Return the fits, and the feature indices of each evaluation."""
    (_, feature_count), term_count, calls = features.shape, design.shape[1], []

    def evaluate_sums(indices, covariances):
        calls.append(indices)
        return GroupedDesign.from_levels(design, levels).compute_sums(
            features[:, indices], covariances
        )

    level_sizes = [level.design.shape[1] for level in levels]
    is_independent = np.ones((feature_count, term_count), bool)
    counts = (~np.isnan(features)).sum(axis=0) - term_count
    return fit_by_reml(
        evaluate_sums, level_sizes, is_independent, counts, np.eye(term_count)
    ), calls


@pytest.mark.parametrize("level_sizes", [(1, 0, 0), (3, 0, 0), (2, 0, 1), (2, 1, 2)])
def test_sums_and_derivatives_match_dense_matrices(level_sizes, monkeypatch):
    monkeypatch.setattr(sums, "MAX_CHUNK_VALUES", 1)
    features, design, levels = generate_model(0, level_sizes)
    rng = np.random.default_rng(1)
    factors = [rng.normal(size=(2, size, max(size - 1, 1))) for size in level_sizes if size]
    covariances = [factor @ factor.swapaxes(1, 2) for factor in factors]  # singular for slopes
    actual = GroupedDesign.from_levels(design, levels).compute_sums(features, covariances)

    is_present = ~np.isnan(features[:, 1])
    columns, rows = np.column_stack([design, features[:, 1]])[is_present], np.ix_(*[is_present] * 2)
    total, derivatives = np.eye(is_present.sum()), []
    for level, (_, covariance) in zip(levels, covariances, strict=True):
        total += build_covariance(level, covariance)[rows]
        steps = (1 + np.trace(covariance)) * sums.get_symmetric_basis(len(covariance))
        derivatives += [build_covariance(level, step)[rows] for step in steps]
    inverse = np.linalg.inv(total)
    ratios = [inverse @ derivative for derivative in derivatives]
    pairs = [(ratios[i], ratios[j]) for i, j in zip(*np.tril_indices(len(ratios)), strict=True)]
    traces = [*map(np.trace, ratios), *(-np.trace(a @ b) for a, b in pairs)]
    weights = [inverse, *(-ratio @ inverse for ratio in ratios)]
    weights += [(a @ b + b @ a) @ inverse for a, b in pairs]
    expected_determinants = [np.linalg.slogdet(total)[1], *traces]
    np.testing.assert_allclose(actual.log_determinants[1], expected_determinants, atol=1e-8)
    expected_products = columns.T @ np.array(weights) @ columns
    np.testing.assert_allclose(unpack_symmetric(actual.products[1]), expected_products, atol=1e-7)


@pytest.mark.parametrize("level_sizes", [(0, 0, 1), (2, 0, 0), (1, 1, 1), (2, 0, 2)])
def test_scipy_cannot_improve_a_fit_on_or_off_the_boundary(level_sizes):
    features, design, levels = generate_model(2, level_sizes, feature_count=4)
    fits, _ = fit_features(features, design, levels)
    assert set(fits.statuses) <= {FitStatus.CONVERGED, FitStatus.SINGULAR}
    assert FitStatus.SINGULAR in set(fits.statuses)
    sizes = [size for size in level_sizes if size]

    def compute_criterion(parameters, feature):
        factors = np.split(parameters, np.cumsum(np.square(sizes))[:-1])
        factors = [f.reshape(size, size) for f, size in zip(factors, sizes, strict=True)]
        return compute_dense_criterion(feature, design, levels, [f @ f.T for f in factors])

    for index, feature in enumerate(features.T):
        relative = [c[index] / fits.residual_variances[index] for c in fits.random_covariances]
        criterion = compute_dense_criterion(feature, design, levels, relative)
        assert fits.criteria[index] == pytest.approx(criterion, abs=1e-8)
        start = np.concatenate(
            [np.linalg.cholesky(c + 0.01 * np.eye(len(c))) for c in relative], None
        )
        assert minimize(compute_criterion, start, (feature,), "L-BFGS-B").fun > criterion - 1e-8


def test_many_features_converge_in_few_evaluations():
    fits, calls = fit_features(*generate_model(3, (2, 0, 1), feature_count=100))
    assert np.isfinite(fits.estimates).all() and len(calls) <= 15


def test_converged_features_are_not_evaluated_again():
    _, calls = fit_features(*generate_model(3, (2, 0, 0), feature_count=20))
    assert len(calls[0]) == 20 and len(calls[-1]) < 10


def test_feature_has_no_estimate_when_the_evaluations_run_out(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_EVALUATION_COUNT", 1)
    fits, calls = fit_features(*generate_model(3, (2, 0, 0)))
    assert len(calls) == 1 and set(fits.statuses) == {FitStatus.NOT_CONVERGED}
    assert np.isnan(fits.estimates).all() and np.isnan(fits.criteria).all()
