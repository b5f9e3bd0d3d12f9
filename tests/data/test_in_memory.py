"""Data from Python: DataFrames, and arrays of rows, images, time series and matrices."""

import cv2
import numpy as np
import pandas as pd
import pytest

from fedasd import FedasdError
from tests.support import read_dataset

LABELS = np.arange(24) % 2


def generate_images(channel_count=3):
    return np.random.default_rng(0).integers(0, 256, (24, 32, 32, channel_count), np.uint8)


def generate_series():
    """Generate time series (time points, regions) of unequal lengths."""
    rng = np.random.default_rng(0)
    return [rng.standard_normal((30 + index, 5)) for index in range(24)]


def test_plain_dataframe_uses_every_column_without_a_role():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(24, 2)), columns=["b", "a"])
    frame = frame.assign(id=range(24), site=["north", "south", "west"] * 8, label=LABELS)
    assert read_dataset("behavioral", frame).cohort.layout.names == ("a", "b")


def test_dict_of_pairs_has_one_site_per_key():
    features = np.random.default_rng(0).normal(size=(24, 3))
    pairs = {"north": (features[:10], LABELS[:10]), "south": (features[10:], list(LABELS[10:]))}
    cohort = read_dataset("behavioral", pairs).cohort
    np.testing.assert_equal(cohort.features, features)
    assert (cohort.site_names, cohort.sites.sum()) == (("north", "south"), 14)


@pytest.mark.parametrize("form", ["channels last", "channels first", "floats", "list"])
def test_image_arrays_equal_the_same_images_in_files(form, tmp_path):
    images = generate_images()
    for index, image in enumerate(images):
        cv2.imwrite(str(tmp_path / f"{index}.png"), image[..., ::-1])
    table = pd.DataFrame({"photo": [f"{index}.png" for index in range(24)], "label": LABELS})
    table.to_csv(tmp_path / "photos.csv")
    expected = read_dataset("facial", tmp_path / "photos.csv", data__align=False).cohort.features
    arrays = {
        "channels last": images,
        "channels first": images.transpose(0, 3, 1, 2),
        "floats": images / 255,
        "list": list(images),
    }[form]
    actual = read_dataset("facial", (arrays, LABELS)).cohort.features
    np.testing.assert_allclose(actual.astype(int), expected, atol=1)  # libpng rounds differently


@pytest.mark.parametrize("form", ["series", "matrices"])
def test_scan_arrays_give_their_correlations(form):
    series = generate_series()
    matrices = np.array([np.corrcoef(values.T) for values in series])
    arrays = series if form == "series" else matrices
    cohort = read_dataset("abide", (arrays, LABELS), data__connectivity="pearson").cohort
    np.testing.assert_allclose(cohort.features, matrices[:, *np.triu_indices(5, 1)], atol=1e-6)


def test_dataframe_of_labels_gives_sites_and_filters_the_scans():
    series, sites = generate_series(), ["north", "south", "west"] * 8
    phenotypes = pd.DataFrame({"label": LABELS, "site": sites})
    expected = read_dataset("abide", (series, phenotypes)).cohort.features[1::3]
    dataset = read_dataset("abide", (series, phenotypes), data__keep={"site": ["south"]})
    np.testing.assert_equal(dataset.drop_excluded_rows().cohort.features, expected)


def test_model_of_scan_arrays_predicts_from_arrays(run_study):
    series = generate_series()
    model = run_study("abide", (series, LABELS), 2, evaluation__folds=2).model()
    expected = model.predict_proba(read_dataset("abide", (series, LABELS)).cohort.features)
    np.testing.assert_allclose(model.predict_proba(series), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("study", "data", "message"),
    [
        ("behavioral", (generate_images(), LABELS), "more than two axes"),
        ("facial", (generate_images() * 1.0, LABELS), "floats from 0 to 1"),
        ("facial", (generate_images(2), LABELS), "1, 3 or 4 channels"),
        ("facial", (generate_images(), LABELS[1:]), "one label"),
        ("abide", (generate_images(), LABELS), r"X\[0\]: has 3 axes"),
        ("abide", (np.ones((24, 30, 5)), LABELS), "constant signal"),
    ],
)
def test_invalid_arrays_are_rejected(study, data, message):
    with pytest.raises(FedasdError, match=message):
        read_dataset(study, data)
