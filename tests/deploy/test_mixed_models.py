"""Mixed models through the centres' message handlers."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import fedasd
from fedasd.analyses.associate.mixed_queries import MixedModelProducts
from fedasd.cohort import Layout
from fedasd.errors import RequestRejectedError
from fedasd.models.mixed.fitting import MAX_EVALUATION_COUNT
from fedasd.runs.tables import convert_to_json
from tests.deploy.centre_data import CENTRE_NAMES
from tests.deploy.direct import load_study, run_across_centres
from tests.mixed_references import FEATURES, SETTINGS, generate_visits
from tests.support import build_plan

NESTED_SETTINGS = SETTINGS | {"analysis.formula": "label + years + (1 | site) + (years | person)"}


@pytest.fixture
def data_paths(tmp_path):
    paths = {name: tmp_path / f"visits-{name}.csv" for name in CENTRE_NAMES}
    for index, rows in generate_visits(site_count=3, person_count=90).groupby("site"):
        rows.drop(columns="site").to_csv(paths[CENTRE_NAMES[index]], index=False)
    return paths


def test_deployed_fit_matches_simulation(consortium, data_paths, tmp_path):
    consortium.accept_study("behavioral", data_paths, NESTED_SETTINGS, allow_partial_sums=True)
    record, _ = run_across_centres(consortium.directory, load_study(NESTED_SETTINGS))
    options = {"settings": NESTED_SETTINGS, "out": tmp_path / "run", "report": False}
    simulated = fedasd.run("behavioral", data_paths, **options)
    assert simulated.table("coefficients").p.notna().all()
    for name in ("coefficients", "variance_components", "mixed_fits"):
        actual = pd.DataFrame(convert_to_json(record["tables"][name]))
        pd.testing.assert_frame_equal(actual, simulated.table(name)[actual.columns], rtol=1e-9)


def test_random_terms_require_allow_partial_sums(consortium, data_paths):
    with pytest.raises(RequestRejectedError, match="allow_partial_sums"):
        consortium.accept_study("behavioral", data_paths, NESTED_SETTINGS)


@pytest.mark.parametrize(
    "parameters", [[1, 0, 1, -0.01], [1, 2, 1, 1], [1, 0, 1, 1e9], [1, 0, np.nan, 1]]
)
def test_plan_rejects_parameters_that_are_not_covariances(parameters):
    plan = build_plan(load_study(NESTED_SETTINGS), Layout.table(FEATURES), CENTRE_NAMES)
    query = MixedModelProducts(
        basis=np.eye(3),
        has_site_terms=False,
        adjustment=np.zeros(0),
        origin=np.zeros(2),
        feature_mask=np.array([True, False]),
        coefficients=np.zeros((1, 3)),
        residual_scales=np.ones(1),
        variance_parameters=np.ones((1, 4)),
        whitening=np.ones(4),
    )
    plan.check_parameters(query)
    with pytest.raises(RequestRejectedError, match="eigenvalues from 0"):
        plan.check_parameters(replace(query, variance_parameters=np.array([parameters], float)))


def test_disclosure_states_the_call_limit():
    assert f"up to {MAX_EVALUATION_COUNT} times" in MixedModelProducts.describe_disclosure()
