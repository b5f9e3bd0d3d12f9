"""Check that one page, summary and Methods paragraph serve every outcome and mechanism."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure as Canvas

from fedasd.analyses.document import Figure, Text, TextTable
from fedasd.analyses.prediction import methods, page, summary
from fedasd.families import FAMILY_TYPES

LABEL_SETTINGS = {
    "binary": {"data__label": "class"},
    "continuous": {"data__label": "score"},
    "multiclass": {"data__label": "subtype", "data__classes": ["a", "b", "c"]},
}


@pytest.fixture(scope="module")
def cohort_frame():
    rng, row_count = np.random.default_rng(0), 600
    features = rng.standard_normal((row_count, 2)).clip(-4, 4)
    score = (features.sum(axis=1) + rng.standard_normal(row_count)).clip(-6, 6)
    return pd.DataFrame(features, columns=["x1", "x2"]).assign(
        centre=rng.choice(["north", "south", "west"], row_count),
        sex=rng.choice(["f", "m"], row_count),
        score=score,
        subtype=np.array(["a", "b", "c"])[np.digitize(score, [-0.7, 0.7])],
        **{"class": (score > 0).astype(int)},
    )


@pytest.fixture
def train_model(run_study, cohort_frame):
    def run_prediction(outcome, **settings):
        ranges = {"x*": [-4, 4]} | ({"score": [-6, 6]} if outcome == "continuous" else {})
        data_settings = {"data__features": ["x1", "x2"], "data__site": "centre"}
        data_settings |= {"data__outcome": outcome, "data__ranges": ranges}
        return run_study(
            "behavioral",
            cohort_frame,
            "sites",
            **data_settings,
            **LABEL_SETTINGS[outcome],
            **settings,
        )

    return run_prediction


def list_headings(elements):
    return [item.text for item in elements if isinstance(item, Text) and item.style == "heading"]


@pytest.mark.parametrize("epsilon", [None, 8])
@pytest.mark.parametrize("outcome", FAMILY_TYPES)
def test_sections_follow_the_record(train_model, run_study, cohort_frame, outcome, epsilon):
    solver_settings = {"privacy__epsilon": epsilon} if epsilon else {"training__method": "exact"}
    prediction = train_model(outcome, **solver_settings)
    validation = run_study(
        prediction.folder / "models/point-1.safetensors",
        cohort_frame,
        "sites",
        data__site="centre",
        privacy__epsilon=epsilon,
        evaluation__baselines=None,
    )
    for run, opening in (prediction, "Trained across"), (validation, "Applied unchanged at"):
        points = run.record["points"]
        elements, paragraph = page(points), methods(points[0])
        headings = list_headings(elements)
        assert elements[0].text.startswith(f"{opening} 3 centres")
        assert ("By site" in headings) == ("By sex and age" in headings) == (not epsilon)
        assert ("People by site" in headings) == bool(points[0]["tables"]["site_counts"])
        assert ("The model's equation" in headings) == (run is prediction)
        assert ("differentially private" in paragraph) == bool(epsilon)
        assert ("a probability of 0.5" in paragraph) == (outcome == "binary")
        for element in [*elements, *summary(points)]:
            if isinstance(element, TextTable):
                assert {len(row) for row in element.rows} == {len(element.header)}
            elif isinstance(element, Figure):
                element.draw(Canvas().add_subplot())


def test_threshold_selected_for_a_sensitivity_is_stated(train_model):
    run = train_model("binary", training__method="exact", evaluation__threshold="sensitivity:0.9")
    points = run.record["points"]
    expected = f"the saved model's is a probability of {points[0]['threshold']:.3g}."
    assert expected in methods(points[0])
    for elements in page(points), summary(points):
        assert any(expected in item.text for item in elements if isinstance(item, Text))
