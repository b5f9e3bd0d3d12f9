"""Detected and declared encodings of text tables."""

import numpy as np
import pandas as pd
import pytest

from fedasd import FedasdError
from tests.support import format_diagnostics, read_dataset

FEATURES = ["score", "answer"]


def write_answers(path, encoding, word="Sì", **columns):
    """Write a table with so little non-ASCII text that its code page is detected wrongly."""
    rows = np.arange(60)
    frame = pd.DataFrame({"id": rows, "score": rows % 7, "answer": np.where(rows % 3, "No", word)})
    frame.assign(label=rows % 2, **columns).to_csv(path, index=False, encoding=encoding)
    return path


def read_answers(data, **settings):
    return read_dataset("behavioral", data, **{"data__features": FEATURES} | settings)


@pytest.fixture
def centre_paths(tmp_path):
    return {
        "north": write_answers(tmp_path / "north.csv", "utf-8"),
        "south": write_answers(tmp_path / "south.csv", "cp1252"),
    }


@pytest.mark.parametrize("settings", [{}, {"data__text_encoding": "cp1252"}])
def test_category_split_by_decoding_is_rejected(settings, centre_paths):
    with pytest.raises(FedasdError, match=r"line 2, column 'answer'.*data\.text_encoding"):
        read_answers(centre_paths, **settings)


def test_centre_encoding_overrides_the_study_encoding(centre_paths):
    centres = {"north": {"text_encoding": "utf-8"}}
    dataset = read_answers(centre_paths, data__text_encoding="Windows-1252", data__centres=centres)
    assert dataset.cohort.layout.names == ("score", "answer=sì")
    assert "north: text encoding utf-8\n" in format_diagnostics(dataset)
    assert "south: text encoding cp1252\n" in format_diagnostics(dataset)


def test_different_words_in_different_code_pages_are_different_categories(tmp_path):
    words = {"north": "Zürich", "south": "São Paulo"}
    data = {name: write_answers(tmp_path / name, "cp1252", word) for name, word in words.items()}
    assert read_answers(data).cohort.layout.names[1:] == ("answer=são paulo", "answer=zürich")


@pytest.mark.parametrize(
    "settings",
    [
        {"data__categories": {"answer": ["No", "Sì"]}},
        {"data__missing": ["Sì"]},
        {"data__keep": {"answer": ["Sì"]}},
        {"data__centres": {"table": {"codes": {"answer": {"Sì": "yes"}}}}},
        {"data__features": ["score", "Età"]},
    ],
)
def test_setting_that_matches_only_garbled_text_is_rejected(settings, tmp_path):
    path = write_answers(tmp_path / "table.csv", "utf-8", **{"Età": 1})
    with pytest.raises(FedasdError, match=r"decoded as cp1252.*data\.text_encoding"):
        read_answers(path, data__text_encoding="cp1252", **settings)


def test_declared_utf8_allows_a_byte_order_mark(tmp_path):
    path = write_answers(tmp_path / "table.csv", "utf-8-sig")
    assert "id 'id'" in format_diagnostics(read_answers(path, data__text_encoding="utf-8"))


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("utf-8", "not text in utf-8"), ("cp9999", "a text encoding"), ("zlib", "a text encoding")],
)
def test_invalid_declared_encoding_is_rejected(encoding, message, centre_paths):
    with pytest.raises(FedasdError, match=message):
        read_answers(centre_paths["south"], data__text_encoding=encoding)


@pytest.mark.parametrize(("encoding", "inference_count"), [(None, 1), ("cp1252", 0)])
def test_detected_code_page_is_an_inference(encoding, inference_count, centre_paths):
    dataset = read_answers(centre_paths["south"], data__text_encoding=encoding)
    assert len(dataset.diagnostics.inferences) == inference_count
