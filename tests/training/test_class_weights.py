"""`training.class_weights` against scikit-learn and plain PyTorch."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch.nn.functional import binary_cross_entropy_with_logits

from fedasd import FedasdError
from fedasd.analyses.prediction.queries.gradient import Gradient
from fedasd.errors import RequestRejectedError
from fedasd.models.batch import FINAL_FOLD
from fedasd.study import Study
from tests.support import build_plan, build_table_cohort, fit_fold
from tests.training.plain_federation import (
    CLIENT_INDICES,
    COHORT,
    FEATURES,
    IS_TESTED,
    LABELS,
    SCALED,
    build_initial_module,
    build_smooth,
    build_study,
    run_on_table,
    score_test_rows,
    train_with_fedasd,
    train_with_fedavg,
)

TRAINING_LABELS = LABELS[~IS_TESTED]
EXACT = {"training__method": "exact", "training__rounds": None, "training__penalty": 2}


@pytest.mark.parametrize(
    "training",
    [{"method": "exact"}, {"method": "fedavg", "epochs": 1, "rounds": 70, "rate": 1}],
    ids=["exact", "fedavg"],
)
def test_balanced_linear_model_equals_scikit_learn(training):
    study = build_study(class_weights="balanced", penalty=5, **training)
    reference = LogisticRegression(C=1 / 5, class_weight="balanced", tol=1e-10)
    reference.fit(SCALED[~IS_TESTED].numpy(), TRAINING_LABELS)
    expected = np.append(reference.coef_, reference.intercept_)
    np.testing.assert_allclose(train_with_fedasd(study)[0], expected, atol=5e-4)


def test_listed_weights_of_three_classes_equal_scikit_learn():
    labels, ratios = np.digitize(FEATURES[:, 1] + LABELS, [1, 3]), np.array([1.0, 2.0, 5.0])
    study = Study(
        data={"outcome": "multiclass", "classes": list("abc")},
        training={"class_weights": list(ratios), "penalty": 2},
    )
    batch = fit_fold(study, build_table_cohort(FEATURES, labels), CLIENT_INDICES, FINAL_FOLD)
    class_weights = dict(enumerate(ratios / ratios[labels].mean()))
    reference = LogisticRegression(C=1 / 2, class_weight=class_weights, tol=1e-10)
    reference.fit(StandardScaler().fit_transform(FEATURES), labels)
    np.testing.assert_allclose(batch.weights.reshape(3, -1)[:, :-1], reference.coef_, atol=1e-4)


def test_weighted_network_trains_as_in_plain_pytorch(device):
    study = build_study(build_smooth, "build_smooth", {"device": device}, class_weights=[1, 3])
    loss_function = partial(
        binary_cross_entropy_with_logits,
        weight=torch.tensor(1 / (1 + 2 * TRAINING_LABELS.mean())),
        pos_weight=torch.tensor(3.0),
    )
    module = train_with_fedavg(build_initial_module(study), loss_function=loss_function)
    np.testing.assert_allclose(train_with_fedasd(study)[1], score_test_rows(module), atol=1e-5)


def test_pooled_and_local_baselines_use_the_class_weights(run_study):
    settings = EXACT | {"evaluation__baselines": ["pooled", "local"]}
    results = run_on_table(run_study, clients=1, training__class_weights=[1, 9], **settings).results
    unweighted = run_on_table(run_study, clients=1, **settings).results
    assert results.sensitivity.nunique() == 1 and results.sensitivity[0] > unweighted.sensitivity[0]


def test_calibration_keeps_the_effect_of_the_class_weights(run_study):
    settings = EXACT | {"evaluation__calibrate": True}
    run = run_on_table(run_study, sweep__training__class_weights=[[1, 1], [1, 9]], **settings)
    assert run.results.sensitivity[1] > run.results.sensitivity[0] + 0.1


def test_weight_count_must_match_the_classes(run_study):
    with pytest.raises(FedasdError, match=r"or 2 weights for .*; got 3"):
        run_on_table(run_study, training__class_weights=[1, 2, 3])


def test_plan_rejects_other_class_weights_than_the_approved():
    study = build_study(method="exact", class_weights=[1, 3], penalty=1)
    batch = fit_fold(study, COHORT, CLIENT_INDICES, FINAL_FOLD)
    plan = build_plan(study, COHORT.layout, "abc")
    plan.check_parameters(Gradient("federated", batch))
    query = Gradient("federated", replace(batch, class_weights=np.array([[1e-9, 1.0]])))
    with pytest.raises(RequestRejectedError, match=r"must follow training\.class_weights"):
        plan.check_parameters(query)
