"""Test the manual's plug-ins, loaded from a directory outside the package."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import fedasd
from fedasd import FedasdError, Query, Result
from fedasd.analyses.document import Figure
from fedasd.engines.ray import start_ray_engine
from tests.support import assert_class_means, get_weights, read_code_blocks, run_cli

NO_BASELINES = {"evaluation__baselines": None}  # a setting that these analyses do not declare

SHALLOW_SETTINGS = {"model__kind": "shallow", "training__method": "fedavg", "training__rounds": 2}


@dataclass(frozen=True)
class ExceedanceCounts:
    row_counts: np.ndarray


@dataclass(frozen=True)
class CountExceedances(Query[ExceedanceCounts]):
    threshold: float
    column_indices: np.ndarray

    def compute(self, site):
        values = site.cohort.features[:, self.column_indices]
        return ExceedanceCounts((values > self.threshold).sum(axis=0))


def count_endorsements(run_query, study, context):
    counts = run_query(CountExceedances(np.float32(0.5), np.array([0, 9]))).row_counts
    index = pd.Index(["A1", "A10"], name="item")
    return Result({"endorsements": pd.DataFrame({"row_count": counts}, index)})


@pytest.fixture
def table_path(generated_data_directory):
    return generated_data_directory / "questionnaire.csv"


@pytest.fixture
def means_study_path(plugin_directory):
    return plugin_directory / "means.toml"


def test_documented_model_and_reader_plugins_run(plugin_directory):
    blocks = read_code_blocks("extending.md", "python")
    (script,) = [block for block in blocks if "fedasd.run(" in block]
    stdout = subprocess.check_output(
        [sys.executable, "-c", script], cwd=plugin_directory, text=True
    )
    assert float(stdout.split()[-1]) > 0.9


def test_documented_analysis_plugin_runs(plugin_directory, table_path):
    command = read_code_blocks("extending.md", "sh")[-1]
    arguments = command.replace("runs/demo/generated", str(table_path.parent)).split()[1:]
    process = run_cli(*arguments, cwd=plugin_directory)
    assert process.returncode == 0 and "A10" in process.stdout, process.stderr

    run_directory = plugin_directory / "runs/means"
    assert_class_means(pd.read_csv(run_directory / "means.csv"), pd.read_csv(table_path))
    assert not (run_directory / "models").exists()
    report = (run_directory / "report.html").read_text()
    assert "Generated data" in report and ">A10<" in report
    assert run_cli("report", run_directory).returncode == 0
    assert (run_directory / "report.html").read_text() == report


def test_plugins_give_equal_results_on_ray_and_embedded(
    run_study, plugin_directory, means_study_path, table_path
):
    def build_linear(model, layout):
        import torch

        return torch.nn.Linear(layout.width, 1)

    frame = pd.read_csv(table_path)
    plugin_paths = [plugin_directory / "class_means.py", plugin_directory / "shallow.py"]
    with start_ray_engine() as ray_engine:
        engines = ("embedded", ray_engine)
        for engine in engines:
            options = {"plugins": plugin_paths, "privacy__masking": True}
            run = run_study(means_study_path, table_path, 5, engine, **options, **NO_BASELINES)
            assert_class_means(run.table("means"), frame)

            options = {"plugins": count_endorsements, "analysis__kind": "count_endorsements"}
            run = run_study(means_study_path, table_path, 3, engine, **options, **NO_BASELINES)
            counts = run.table("endorsements").set_index("item").row_count
            assert counts.to_dict() == frame[["A1", "A10"]].sum().to_dict()
        for plugins, kind in ((plugin_paths, "shallow"), ([build_linear], "build_linear")):
            options = SHALLOW_SETTINGS | {"model__kind": kind, "plugins": plugins}
            runs = [run_study("behavioral", table_path, 3, engine, **options) for engine in engines]
            assert np.array_equal(*map(get_weights, runs))


def test_plugin_is_loaded_only_when_passed_explicitly(
    run_study, plugin_directory, table_path, monkeypatch
):
    plugin_path, import_marker = plugin_directory / "shallow.py", plugin_directory / "imported"
    run = run_study("behavioral", table_path, 3, plugins=plugin_path, **SHALLOW_SETTINGS)
    original_source = plugin_path.read_text()
    plugin_path.write_text(f"open({str(import_marker)!r}, 'w')")
    monkeypatch.chdir(plugin_directory)
    monkeypatch.syspath_prepend(plugin_directory)
    for key in ("model__kind", "data__kind", "analysis__kind"):
        with pytest.raises(FedasdError, match="--plugin"):
            run_study("behavioral", table_path, 3, training__method="fedavg", **{key: "shallow"})
    with pytest.raises(FedasdError, match="--plugin"):
        fedasd.load_model(run.folder)
    assert not import_marker.exists()

    plugin_path.write_text(original_source)
    model = fedasd.load_model(run.folder, plugins=["shallow.py"])
    assert np.array_equal(model.predict_proba(table_path), run.model().predict_proba(table_path))


def test_edited_plugin_cannot_resume_the_run_or_load_its_model(
    run_study, plugin_directory, table_path
):
    plugin_path = plugin_directory / "shallow.py"
    options = SHALLOW_SETTINGS | {"plugins": plugin_path}
    original_run = run_study("behavioral", table_path, 3, **options)
    plugin_path.write_text(plugin_path.read_text().replace("32", "8"))
    with pytest.raises(FedasdError, match="never overwritten"):
        run_study("behavioral", table_path, 3, out=original_run.folder, **options)
    with pytest.raises(FedasdError, match="weights do not fit"):
        fedasd.load_model(original_run.folder, plugins=plugin_path)
    edited_run = run_study("behavioral", table_path, 3, **options)
    assert get_weights(edited_run).size == 10 * 8 + 8 + 8 + 1


def test_report_includes_a_plugin_figure_without_the_plugin(
    run_study, plugin_directory, means_study_path, table_path
):
    plugin_path = plugin_directory / "class_means.py"
    plugin_path.write_text(
        f"{plugin_path.read_text()}\nfrom {Figure.__module__} import Figure\n"
        "def page(points):\n    return [Figure('bars', 'Means.', lambda axes: axes.bar(1, 2))]\n"
    )
    run = run_study(
        means_study_path, table_path, 3, plugins=plugin_path, report=True, **NO_BASELINES
    )
    assert "Generated data" in (run.folder / "figures/bars.svg").read_text()
    assert "data:image/png" in fedasd.Run(run.folder).write_report().read_text()


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("shallow", "import torch\nx = 1 / 0", r"shallow.py, line 2: ZeroDivisionError"),
        ("shallow", "\n\ndef build(:", r"shallow.py, line 3: SyntaxError"),
        ("shallow", "def make(model, layout): ...", "must define `build`"),
        ("mlp", "def build(model, layout): ...", "'mlp' is built in"),
    ],
)
def test_invalid_plugin_raises_a_specific_error(
    name, source, message, run_study, table_path, tmp_path
):
    plugin_path = tmp_path / f"{name}.py"
    plugin_path.write_text(source)
    settings = SHALLOW_SETTINGS | {"model__kind": name}
    with pytest.raises(FedasdError, match=message):
        run_study("behavioral", table_path, 3, plugins=plugin_path, **settings)


def test_result_rows_with_different_keys_are_aligned_by_column(
    run_study, means_study_path, table_path
):
    def build_rows(run_query, study, context):
        return Result({"ragged": [{"a": 1, "b": np.nan}, {"c": "=x", "b": np.float32(2), "a": 3}]})

    run = run_study(
        means_study_path,
        table_path,
        3,
        plugins=build_rows,
        analysis__kind="build_rows",
        **NO_BASELINES,
    )
    table = pd.read_csv(run.folder / "ragged.csv")[["a", "b", "c"]].astype(object)
    assert table.fillna(0).to_numpy().tolist() == [[1, 0, 0], [3, 2, "'=x"]]
