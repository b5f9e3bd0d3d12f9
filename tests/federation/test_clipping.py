"""The sensitivity of a clipped sum, and the per-row contributions that it relies on."""

from dataclasses import fields

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedasd import models
from fedasd.analyses.prediction.private.calibration import TrainingScores
from fedasd.analyses.prediction.private.one_step_queries import LinearMoments, OutputSpread
from fedasd.analyses.prediction.private.preprocessing import (
    Preprocessor,
    build_smoother,
    smooth_connectivity,
)
from fedasd.analyses.prediction.private.training_queries import ClippedGradient, FeatureMean
from fedasd.cohort import TERM_PREFIX, Layout
from fedasd.federation.mechanisms import GaussianMechanism
from fedasd.federation.privacy import clipping
from fedasd.federation.statistic import Population
from fedasd.models import networks
from tests.federation.generated_parameters import (
    generate_normal_values,
    generate_statistic,
    generate_values,
)
from tests.federation.private_sites import (
    TABLE_LAYOUT,
    build_private_study,
    build_site,
    build_site_plan,
    generate_rows,
    remove_person,
)
from tests.support import list_built_in_queries

SMOOTHED = "smoothed"  # a logistic model on smoothed connectivity
ONE_STEP = "one step"  # a linear model that every person both trains and tests
LAYOUTS = {
    "logistic": TABLE_LAYOUT,
    ONE_STEP: TABLE_LAYOUT,
    SMOOTHED: Layout("connectivity", 15),
    "mlp": TABLE_LAYOUT,
    "gannet": TABLE_LAYOUT,
    "cnn": Layout("image", 256),
    "attention": Layout("connectivity", 15),
}
WIDE_LAYOUT = Layout.table([f"x{index}" for index in range(21)])
DATA_SETTINGS = {
    "label": "y",
    "features": list("abcdefg"),
    "covariates": ["age", "town"],
    "categories": {"town": ["x", "y", "z"]},
    "ranges": dict.fromkeys([*"abcdefgy", "age"], (-1, 2)),
}
COVARIATE_NAMES = ("age", "sex", *(TERM_PREFIX + term for term in ("age", "town=y", "town=z")))
REMOVED_GROUP = 0


def build_model_study(model_name):
    return build_private_study("logistic" if model_name in (SMOOTHED, ONE_STEP) else model_name)


def build_case_study(planning_study, model_name):
    data, analysis = planning_study.data, dict(planning_study.analysis)
    if analysis["formula"]:
        analysis["formula"] = "label * ns(age, knots = 0, Boundary.knots = c(-1, 2)) + town"
    return build_model_study(model_name).replace_settings(
        analysis=analysis,
        data=DATA_SETTINGS | {"outcome": data.outcome, "classes": data.classes},
        privacy={"steps": None if model_name == ONE_STEP else 20},
    )


def list_model_names(statistic_type, outcome):
    """Return the keys of `LAYOUTS` that change what `statistic_type` computes."""
    field_names = {field.name for field in fields(statistic_type)}
    if statistic_type in (LinearMoments, OutputSpread):
        return [ONE_STEP]
    if "model" in field_names or {"preprocessor", "weights"} <= field_names:
        names = list(LAYOUTS) if outcome == "binary" else ["logistic", ONE_STEP, "mlp"]
        is_stepwise = statistic_type in (ClippedGradient, TrainingScores)
        return [name for name in names if not (is_stepwise and name == ONE_STEP)]
    is_smoothed = "preprocessor" in field_names and outcome == "binary"
    return ["logistic", SMOOTHED] if is_smoothed else ["logistic"]


SENSITIVITY_CASES = [
    pytest.param(statistic_type, study, name, id=f"{statistic_type.__name__}-{outcome}-{name}")
    for (statistic_type, outcome), study in list_built_in_queries(epsilon=1).items()
    for name in list_model_names(statistic_type, outcome)
    if not (outcome == "multiclass" and study.analysis.kind == "associate")
]


def generate_site(rng, study, layout, other_row_count):
    """Return a site with 1 to 30 rows of `REMOVED_GROUP` among `other_row_count` others."""
    removed_groups = [REMOVED_GROUP] * rng.choice([1, 1, 4, 30])
    groups = rng.permutation([*rng.integers(1, 30, other_row_count), *removed_groups])
    features = np.stack([generate_values(rng, layout.width) for _ in groups])
    labels = rng.integers(0, study.family.class_count, len(groups))
    if study.data.outcome == "continuous":
        labels = np.nan_to_num(generate_values(rng, len(groups)), posinf=0, neginf=0)
    site = build_site(study, layout, features, labels, groups, (rng.random(30) < 0.5)[groups])
    for name in COVARIATE_NAMES:
        site.cohort.covariates[name] = generate_values(rng, len(groups))
    return site


def release_with_fixed_noise(mechanism, statistic, site):
    shapes, chunks = mechanism.release_reply(statistic, site, lambda statistic: bytes(32))
    return shapes, np.concatenate(list(chunks))


@pytest.mark.parametrize(("statistic_type", "planning_study", "model_name"), SENSITIVITY_CASES)
@settings(max_examples=8)
@given(seed=st.integers(0, 2**32), other_row_count=st.sampled_from([0, 1, 9, 40]))
def test_removing_one_person_changes_a_reply_by_at_most_the_clip_norm(
    statistic_type, planning_study, model_name, seed, other_row_count
):
    rng, study = np.random.default_rng(seed), build_case_study(planning_study, model_name)
    site = generate_site(rng, study, LAYOUTS[model_name], other_row_count)
    mechanism = GaussianMechanism(build_site_plan(site))
    generate_floats = generate_values if rng.random() < 0.6 else generate_normal_values
    statistic = generate_statistic(rng, statistic_type, mechanism.plan.scope, 0, generate_floats)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clipping, "CHUNK_CELLS", int(rng.choice([1, 100, 2**22])))
        shapes, total = release_with_fixed_noise(mechanism, statistic, site)
        neighbour_shapes, neighbour_total = release_with_fixed_noise(
            mechanism, statistic, remove_person(site, REMOVED_GROUP)
        )

    cost = mechanism.compute_cost(statistic)
    is_tested = site.folds.outer[site.cohort.groups == REMOVED_GROUP][0] == 0
    is_charged = (cost.test if is_tested else cost.training) > 0
    assert shapes == neighbour_shapes
    assert np.linalg.norm(total - neighbour_total) <= clipping.CLIP_NORM_UNITS * is_charged


@pytest.mark.parametrize(
    ("statistic_type", "planning_study", "model_name"),
    [case for case in SENSITIVITY_CASES if case.values[2] in ("logistic", ONE_STEP)],
)
def test_every_statistic_is_bitwise_independent_of_the_other_persons(
    statistic_type, planning_study, model_name
):
    rng, study = np.random.default_rng(0), build_case_study(planning_study, model_name)
    features = np.asfortranarray(rng.standard_normal((75, WIDE_LAYOUT.width)))
    features[rng.random(features.shape) < 0.1] = np.nan
    ranges = dict.fromkeys([*WIDE_LAYOUT.names, "y"], (-1, 2))
    study = study.replace_settings(data={"features": WIDE_LAYOUT.names, "ranges": ranges})
    labels = rng.integers(0, study.family.class_count, 75)
    site = build_site(study, WIDE_LAYOUT, features, labels, np.arange(75) // 2)
    site.cohort.covariates.update({name: rng.random(75) for name in COVARIATE_NAMES})
    scope = build_site_plan(site).scope
    statistic = generate_statistic(rng, statistic_type, scope, 0, generate_normal_values)
    expected = vars(statistic.parts(site, np.arange(75)))
    for rows in (np.arange(2, 75), np.array([74])):
        neighbour = remove_person(site, 0)
        for name, values in vars(statistic.parts(neighbour, rows - 2)).items():
            np.testing.assert_array_equal(values, expected[name][rows], name)


@pytest.mark.parametrize("model_name", LAYOUTS)
def test_contribution_is_bitwise_independent_of_the_row_index(model_name):
    """Large weights would amplify a rounding difference to the clip norm, for many persons."""
    rng, study = np.random.default_rng(0), build_model_study(model_name)
    layout = LAYOUTS[model_name]
    site = build_site(study, layout, *generate_rows(rng, 75, layout.width))
    smoother = rng.standard_normal((6, 6)) if model_name == SMOOTHED else None
    preprocessor = Preprocessor(np.zeros(layout.width), np.ones(layout.width), smoother)
    weights = 0.3 * rng.random(models.build_learner(study, layout).weight_count)
    if model_name != "mlp":
        weights *= rng.choice([-1, 1], len(weights))
    statistic = ClippedGradient(preprocessor, weights)
    contributions = statistic.parts(site, np.arange(75)).total
    assert np.isfinite(contributions).all() and contributions.any()
    for rows in (np.arange(1, 75), np.arange(70, 75), np.array([33])):
        np.testing.assert_array_equal(statistic.parts(site, rows).total, contributions[rows])


@pytest.mark.parametrize("row_count", [0, 1, 3])
def test_wrong_parameter_shape_fails_for_any_row_count(row_count):
    rows = generate_rows(np.random.default_rng(0), row_count, 7)
    site = build_site(build_private_study(), TABLE_LAYOUT, *rows)
    statistic = FeatureMean(Preprocessor(np.zeros(7), np.ones((3, 7))))
    with pytest.raises(ValueError, match="broadcast"):
        clipping.compute_clipped_sum(statistic, site, Population.TRAINING)


def test_sum_below_the_clip_norm_is_that_of_each_training_persons_mean():
    features = 0.1 * np.random.default_rng(0).random((9, 7))
    groups = np.array([0, 1, 1, 2, 1, 3, 0, 4, 5])
    study = build_private_study()
    site = build_site(study, TABLE_LAYOUT, features, np.zeros(9), groups, is_tested=groups == 5)
    statistic = FeatureMean(Preprocessor(np.zeros(7), np.ones(7)))
    _, total = clipping.compute_clipped_sum(statistic, site, Population.TRAINING)
    expected = sum(features[groups == group].mean(axis=0) for group in range(5))
    np.testing.assert_allclose(total[:7] / clipping.CLIP_NORM_UNITS, expected, atol=1e-6)


@pytest.mark.parametrize("model_name", ["cnn", "attention", "mlp"])
def test_row_gradients_match_autograd(model_name):
    study, layout = build_model_study(model_name), LAYOUTS[model_name]
    learner = models.build_learner(study, layout)
    network = networks.build_network(study, layout).eval()
    weights = learner.create_initial_weights()
    torch.nn.utils.vector_to_parameters(torch.tensor(weights), network.parameters())
    features, labels = generate_rows(np.random.default_rng(0), 3, layout.width)
    row_gradients = learner.compute_row_gradients(features, labels, weights)
    for row, label, row_gradient in zip(features, labels, row_gradients, strict=True):
        score = network(torch.tensor(row[None]).float())[0, 0]
        loss = torch.nn.functional.softplus(score) - label * score
        gradients = torch.autograd.grad(loss, network.parameters())
        expected = torch.cat([gradient.ravel() for gradient in gradients])
        np.testing.assert_allclose(row_gradient, expected, atol=1e-5)


def test_smoothing_the_weights_equals_smoothing_the_rows():
    mean, weights, row = np.random.default_rng(0).standard_normal((3, 1, 15))
    smoother = build_smoother(mean[0], 6)
    expected = np.vecdot(weights, smooth_connectivity(row.copy(), smoother))
    np.testing.assert_allclose(np.vecdot(smooth_connectivity(weights, smoother), row), expected)
