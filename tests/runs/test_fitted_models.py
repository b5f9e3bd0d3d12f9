"""A plug-in analysis's own saved model."""

import pandas as pd
from numpy.testing import assert_allclose

import fedasd

PLUGIN_SOURCE = """
from dataclasses import dataclass

from fedasd import PersonTable, Result


@dataclass
class Centring:
    means: object

    def score_rows(self, cohort, site_effects):
        return PersonTable({"centred": (cohort.features - self.means)[:, 0]})


def analyse(ask, study, context):
    return Result({}, model={"means": context.census.exact_totals.feature_means})


def build_model(arrays, study):
    return Centring(arrays["means"])
"""


def test_predict_applies_a_plugins_arrays(generated_data_directory, tmp_path):
    (plugin := tmp_path / "centring.py").write_text(PLUGIN_SOURCE)
    table = pd.read_csv(generated_data_directory / "questionnaire.csv")
    settings, options = {"analysis.kind": "centring"}, {"out": tmp_path / "run", "report": False}
    fedasd.run("behavioral", table, settings=settings, plugins=[plugin], **options)
    model = fedasd.load_model(tmp_path / "run", plugins=[plugin])
    assert_allclose(model.predict(table).centred, table.A1 - table.A1.mean(), atol=1e-6)
