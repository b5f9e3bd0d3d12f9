"""Check the display names of a binary label's classes."""

import pandas as pd
import pytest

from fedasd.analyses.class_labels import infer_binary_labels
from fedasd.analyses.document import get_class_labels


@pytest.mark.parametrize(
    ("column", "values", "positive", "expected"),
    [
        ("class", (0, 1), None, ("control", "autism")),
        ("Class/ASD", ("NO", "YES"), None, ("control", "autism")),
        ("DX_GROUP", (2, 1), None, ("control", "autism")),
        ("group", ("TD", "ASD"), None, ("TD", "ASD")),
        ("class", ("left", "right"), "right", ("left", "right")),
        ("adhd", ("no", "yes"), None, ("adhd = no", "adhd = yes")),
    ],
)
def test_labels_follow_the_values_that_the_reader_found(
    run_study, generated_data_directory, column, values, positive, expected
):
    frame = pd.read_csv(generated_data_directory / "questionnaire.csv")
    frame[column] = frame.pop("class").map(dict(enumerate(values)))
    run = run_study(
        "behavioral",
        frame,
        data__label=column,
        data__positive=positive,
        analysis__kind="describe",
        evaluation__baselines=None,
    )
    assert tuple(get_class_labels(run.record["points"][0]).values()) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("control", "autism")),
        ({"positive": "ASC"}, ("control", "ASC")),
        ({"positive": "glasses"}, ("not glasses", "glasses")),
        ({"positive_folder": "glasses"}, ("negative", "positive")),
        ({"label": "smoker"}, ("negative", "positive")),
        ({"label": "smoker", "positive": "2"}, ("smoker ≠ 2", "smoker = 2")),
    ],
)
def test_labels_follow_the_settings_if_the_coordinator_read_no_data(settings, expected):
    assert infer_binary_labels({"label": None, "positive": None} | settings, []) == expected


def test_value_labels_replace_codes():
    interpretation = "north: label 'q7': 1 (ASD) is positive, 2 (typical) is negative"
    labels = infer_binary_labels({"label": "q7", "positive": None}, [interpretation])
    assert labels == ("typical", "ASD")
