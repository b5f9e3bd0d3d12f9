"""`psychometrics` across in-process centres."""

import pandas as pd
import pytest

import fedasd
from fedasd import FedasdError
from fedasd.runs.tables import convert_to_json
from tests.deploy.direct import load_study, run_across_centres

SETTINGS = {"analysis.kind": "psychometrics", "data.reverse": ["A1"]}


def test_centres_give_the_simulated_tables(consortium, tmp_path):
    data_paths = consortium.data_paths
    consortium.accept_study("behavioral", data_paths, SETTINGS)
    record, _ = run_across_centres(consortium.directory, load_study(SETTINGS))
    run = fedasd.run("behavioral", data_paths, settings=SETTINGS, out=tmp_path / "r", report=False)
    for name in ("reliability", "items", "eigenvalues", "loadings", "cutoffs"):
        actual = pd.DataFrame(convert_to_json(record["tables"][name]))
        pd.testing.assert_frame_equal(actual, run.table(name)[actual.columns], rtol=1e-6)


def test_private_centres_need_no_label(consortium):
    data_paths, settings = consortium.data_paths, SETTINGS | {"privacy.epsilon": 8}
    for path in data_paths.values():
        pd.read_csv(path).drop(columns="class").to_csv(path, index=False)
    consortium.accept_study("behavioral", data_paths, settings)
    record, _ = run_across_centres(consortium.directory, load_study(settings))
    assert [row["group"] for row in record["tables"]["reliability"]] == ["overall", "within sites"]


def test_unknown_reversed_item_is_rejected(consortium):
    settings = SETTINGS | {"data.reverse": ["A11"]}
    consortium.accept_study("behavioral", consortium.data_paths, settings)
    with pytest.raises(FedasdError, match="'A11' is not an item"):
        run_across_centres(consortium.directory, load_study(settings))
