"""The conversion of an analysis's results to JSON and CSV."""

import json
from datetime import date

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from fedasd.runs.tables import convert_to_json, serialize_json, write_csv

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.floats(-1e308, 1e308),
    lambda values: st.lists(values) | st.dictionaries(st.text(), values),
)


@given(JSON_VALUES)
def test_serialized_value_is_ascii_and_is_read_back_unchanged(value):
    assert json.loads(serialize_json(convert_to_json(value)).decode("ascii")) == value


def test_values_without_a_json_type_are_converted():
    value = {
        1: (np.float32(0.5), np.int64(3), np.bool_(True), np.inf, np.float64("nan")),
        "array": np.array([[1.5, np.nan]]),
        "longdouble": np.array([2.5], np.longdouble),
        "frame": pd.DataFrame({"visit": [date(2020, 1, 2), pd.NaT]}),
        "caf\udce9.csv": "caf\udce9.csv",  # a file name in Latin-1, as Python decodes it
    }
    assert json.loads(serialize_json(convert_to_json(value))) == {
        "1": [0.5, 3, True, None, None],
        "array": [[1.5, None]],
        "longdouble": [2.5],
        "frame": [{"visit": "2020-01-02"}, {"visit": "NaT"}],
        "caf\\udce9.csv": "caf\\udce9.csv",
    }


def test_csv_escapes_text_and_leaves_numbers_unchanged(tmp_path):
    write_csv(tmp_path / "table.csv", [{"=name": "-1\n", "value": -1e-5}] * 2)
    assert (tmp_path / "table.csv").read_text() == "'=name,value\n" + "'-1\\n,-1e-05\n" * 2
