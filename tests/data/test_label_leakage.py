"""A total score leaks the label only if it determines it."""

import numpy as np
import pandas as pd
import pytest

from fedasd.runs.inputs import load_inputs


@pytest.fixture
def frame():
    """Return totals from 0 to 9, whose extreme values occur in one class only."""
    rng, diagnosis = np.random.default_rng(0), np.arange(600) % 2
    return pd.DataFrame({"total": rng.integers(0, 7, 600) + 3 * diagnosis, "class": diagnosis})


def list_warnings(frame):
    inputs = load_inputs("behavioral", frame, 3, {"data.features": ["total"]})
    return inputs.get_dataset(inputs.sweep.points[0]).diagnostics.warnings


def test_total_score_against_a_clinical_diagnosis_gives_no_warning(frame):
    assert list_warnings(frame) == ()


def test_total_score_that_defines_the_label_gives_a_warning(frame):
    (warning,) = list_warnings(frame.assign(**{"class": (frame.total > 5) * 1}))
    assert "'total' predicts the label almost perfectly" in warning
