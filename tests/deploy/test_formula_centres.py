"""A study with analysis.formula, across in-process centres."""

import pandas as pd
import pytest

import fedasd
from fedasd.deploy.centre.review import build_review
from fedasd.deploy.centre.store import CentreStore
from fedasd.runs.tables import convert_to_json
from tests.analyses.test_associate_formula import FEATURES, generate_rows
from tests.deploy.centre_data import CENTRE_NAMES
from tests.deploy.direct import load_study, run_across_centres

FORMULA = "sex * years + I(years^2) + site"
SETTINGS = {"analysis.kind": "associate", "analysis.formula": FORMULA, "data.features": FEATURES}


@pytest.fixture
def data_paths(consortium, tmp_path):
    """Return each centre's table, which has no label, once the centre has approved the study."""
    rows, paths = generate_rows().drop(columns="label"), {}
    for index, name in enumerate(CENTRE_NAMES):
        paths[name] = tmp_path / f"{name}.csv"
        rows[rows.site == index].drop(columns="site").to_csv(paths[name], index=False)
    consortium.accept_study("behavioral", paths, SETTINGS)
    return paths


def test_centres_give_the_coefficients_of_a_simulation(consortium, data_paths, tmp_path):
    record, _ = run_across_centres(consortium.directory, load_study(SETTINGS, "behavioral"))
    run = fedasd.run(
        "behavioral", data_paths, settings=SETTINGS, out=tmp_path / "run", report=False
    )
    actual = pd.DataFrame(convert_to_json(record["tables"]["coefficients"]))
    pd.testing.assert_frame_equal(actual, run.table("coefficients")[actual.columns], rtol=1e-9)


def test_review_shows_the_formula(consortium, data_paths):
    store = CentreStore(consortium.directory / CENTRE_NAMES[0])
    proposal = store.build_accept_proposal(store.settings.accept[0])
    review = build_review(store, store.prepare_study(store.resolve_proposal(proposal)))
    assert FORMULA in str(review.settings)
