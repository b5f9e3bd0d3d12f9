"""Writing, resuming and reading a run directory."""

import json
import resource
import shutil

import numpy as np
import pytest

import fedasd
from fedasd import FedasdError
from fedasd.federation.aggregation import Federation
from tests.support import get_metric_values, get_weights, run_cli


def limit_file_size(byte_count):
    """Return `subprocess` options that make writes beyond `byte_count` fail, as on a full disk."""
    limits = byte_count, byte_count
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits)}


def test_saved_study_file_reproduces_the_results(run_study, generated_data_directory, tmp_path):
    scan_directory = generated_data_directory / "fmri"
    first_run = run_study(
        "abide",
        scan_directory,
        [2, "sites"],
        sweep__model__kind=["logistic", "mlp"],
        training__rounds=2,
        evaluation__folds=2,
    )
    study_path = first_run.folder / "study.toml"
    second_run = fedasd.run(study_path, scan_directory, out=tmp_path / "second", report=False)
    expected_csv = (first_run.folder / "results.csv").read_text()
    assert (second_run.folder / "results.csv").read_text() == expected_csv
    assert first_run.results.method.tolist() == ["exact", "fedavg"] * 2


def test_results_of_a_different_run_are_never_overwritten(run_study, table_path):
    directory = run_study("behavioral", table_path, 3).folder
    expected_csv = (directory / "results.csv").read_text()
    with pytest.raises(FedasdError, match="never overwritten"):
        run_study("behavioral", table_path, 3, seed=1, out=directory)
    run_study("behavioral", table_path, 3, out=directory)
    assert (directory / "results.csv").read_text() == expected_csv
    assert sorted(path.name for path in directory.iterdir()) == [
        *("equation.csv", "importance.csv", "models", "odds_ratios.csv", "results.csv", "run.json"),
        *("sites.csv", "study.toml", "subgroups.csv", "summary.csv", "table1.csv"),
    ]


@pytest.mark.parametrize("method", ["exact", "fedadam"])
def test_interrupted_run_resumes_from_its_checkpoint(
    method, run_study, table_path, tmp_path, monkeypatch
):
    queries, run_queries, interrupt_at_count = [], Federation.run_queries, None

    def run_counted_queries(federation, calls):
        queries.extend(query for query, *_ in calls)
        if len(queries) == interrupt_at_count:
            raise KeyboardInterrupt
        return run_queries(federation, calls)

    monkeypatch.setattr(Federation, "run_queries", run_counted_queries)
    arguments = ("behavioral", table_path, [3, 5])
    expected_run = run_study(*arguments, training__method=method)
    query_count, interrupt_at_count = len(queries), len(queries) // 2 + 12
    queries.clear()
    with pytest.raises(KeyboardInterrupt):
        run_study(*arguments, training__method=method, out=tmp_path / "resumed")
    resumed_run = run_study(*arguments, training__method=method, out=tmp_path / "resumed")
    # Repeated: the interrupted query, the census (two), rare features, moments and any curvature.
    assert len(queries) == query_count + 5 + (method != "exact")
    assert resumed_run.results.equals(expected_run.results)
    assert np.array_equal(get_weights(resumed_run, 2), get_weights(expected_run, 2))


@pytest.mark.parametrize("method", ["exact", "fedavg"])
@pytest.mark.parametrize(
    "corrupt_content",
    [lambda content: b"", lambda content: content[:-99] + bytes(99)],
    ids=["truncated", "zeroed"],
)
def test_corrupt_checkpoint_is_recomputed(
    method, corrupt_content, run_study, table_path, tmp_path, monkeypatch
):
    arguments, run_queries = ("behavioral", table_path, [3, 4]), Federation.run_queries
    settings = {"training__method": method, "evaluation__folds": 2}
    expected_run = run_study(*arguments, **settings)

    def interrupt_second_point(federation, calls):
        if len(federation.site_names) == 4 and calls[0][0].wire_name == "Score":
            raise KeyboardInterrupt
        return run_queries(federation, calls)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Federation, "run_queries", interrupt_second_point)
        run_study(*arguments, out=tmp_path / "out", **settings)
    state_paths = [path for path in tmp_path.glob("out/.unfinished/*/**/*") if path.is_file()]
    assert len(state_paths) >= 3
    for path in state_paths:
        path.write_bytes(corrupt_content(path.read_bytes()))
    resumed_run = run_study(*arguments, out=tmp_path / "out", **settings)
    assert resumed_run.results.equals(expected_run.results)


def test_shuffled_labels_score_at_chance_level(run_study, table_path):
    run = run_study(
        "behavioral", table_path, 10, evaluation__shuffle_labels=True, sweep__seed=[0, 1, 2]
    )
    assert 0.4 < get_metric_values(run)[:, 1].mean() < 0.56


def test_name_of_a_single_input_file_has_no_effect(run_study, table_path, tmp_path):
    paths = [shutil.copy(table_path, tmp_path / name) for name in ("a.csv", "b.csv")]
    first_run, second_run = (run_study("behavioral", path, 3) for path in paths)
    assert first_run.results.equals(second_run.results)
    assert first_run.record["identity"] == second_run.record["identity"]


def test_swapping_centre_names_changes_the_run_identity(run_study, table):
    run = run_study("behavioral", {"north": table[:160], "south": table[160:]})
    with pytest.raises(FedasdError, match="never overwritten"):
        run_study("behavioral", {"south": table[:160], "north": table[160:]}, out=run.folder)


def test_case_and_unicode_form_of_site_names_have_no_effect(run_study, table):
    settings = {
        "data__site": "site",
        "training__method": "fedavg",
        "training__batch": 16,
        "federation__fraction": 0.5,
    }
    first_run, second_run = (
        run_study("behavioral", table.assign(site=site_names * 160), **settings)
        for site_names in (["Z\u00fcrich", "st gallen"], ["zu\u0308rich", "ST  GALLEN"])
    )
    assert first_run.results.equals(second_run.results)


@pytest.mark.parametrize(
    "missing_key", ["points", "versions", "tables", "arms", "layout", "study", None]
)
def test_incomplete_record_is_rejected(missing_key, run_study, table_path):
    path = run_study("behavioral", table_path, 3).folder / "run.json"
    record = json.loads(path.read_text())
    for mapping in (*record["points"], record):
        mapping.pop(missing_key, None)
    content = json.dumps(record)
    path.write_text(content if missing_key else content[:999])
    with pytest.raises(FedasdError, match=r"run\.json: incomplete"):
        fedasd.Run(path.parent).write_report()


@pytest.mark.parametrize("max_file_bytes", [0, 5_000, 40_000])
def test_full_disk_gives_a_one_line_error_and_the_run_resumes(max_file_bytes, table_path, tmp_path):
    arguments = ["run", "behavioral", "--data", table_path, "--clients", 3, "--out", tmp_path]
    result = run_cli(*arguments, **limit_file_size(max_file_bytes))
    assert result.returncode == 1
    assert "disk" in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "results.csv").exists()
    assert run_cli(*arguments, "--no-report").returncode == 0


def test_prediction_file_is_private_and_survives_a_full_disk(run_study, table_path, tmp_path):
    output_path = tmp_path / "out/predicted.csv"
    run = run_study("behavioral", table_path, 3)
    arguments = ["predict", run.folder, table_path, "--out", output_path]
    assert run_cli(*arguments).returncode == 0
    assert output_path.stat().st_mode & 0o777 == 0o600
    expected_csv = output_path.read_text()
    assert "disk" in run_cli(*arguments, **limit_file_size(999)).stderr
    assert output_path.read_text() == expected_csv
    assert list(output_path.parent.iterdir()) == [output_path]
