"""A saved model without a privacy guarantee is marked, and closed to other users."""

import os

import numpy as np
import pytest
from safetensors import safe_open

from fedasd.cli.summaries import print_run_summary
from fedasd.runs.model_file import SavedModel
from fedasd.runs.progress import open_progress_bar
from fedasd.runs.writer import RunWriter
from fedasd.storage import DirectoryStore
from fedasd.study.files import Sweep

MODEL_FILE = "models/point-1.safetensors"
EQUATION_FILES = {"equation.csv", "run.json", "report.html"}


@pytest.fixture(autouse=True)
def permissive_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def list_owner_only_files(directory):
    paths = filter(os.path.isfile, directory.rglob("*"))
    return {str(path.relative_to(directory)) for path in paths if not path.stat().st_mode & 0o077}


def read_notice(directory):
    with safe_open(directory / MODEL_FILE, "numpy") as file:
        return file.metadata()["notice"]


@pytest.mark.parametrize("epsilon", [None, 2])
def test_model_without_a_guarantee_is_sensitive(run_study, table, epsilon):
    run = run_study("behavioral", table, 3, report=True, privacy__epsilon=epsilon)
    model_files = {f"models/{path.name}" for path in (run.folder / "models").iterdir()}
    importance_files = set() if epsilon else {"importance.csv"}
    assert list_owner_only_files(run.folder) == model_files | EQUATION_FILES | importance_files
    assert read_notice(run.folder).startswith("Personal data")
    page = (run.folder / "report.html").read_text()
    assert "Do not publish it" in page
    assert f"--set privacy.epsilon={epsilon or 4}" in page


def test_deployed_private_model_is_publishable(run_study, table, tmp_path):
    run = run_study("behavioral", table, 3, privacy__epsilon=2)
    model, (point,) = SavedModel.from_file(run.folder / MODEL_FILE), run.record["points"]
    directory = tmp_path / "deployed"
    writer = RunWriter(directory, Sweep("behavioral", {}, (model.study,)), [])
    with writer.lock_directory(), open_progress_bar() as progress:
        writer.save_point(1, model.study, point | {"simulated": False}, model)
        writer.publish_results(True, progress)
    assert list_owner_only_files(directory) == set()
    assert read_notice(directory).startswith("Trained with differential privacy")
    assert "Do not publish it" not in (directory / "report.html").read_text()


def test_checkpoint_is_closed_to_other_users(tmp_path):
    DirectoryStore(tmp_path).put("fit", {"weights": np.zeros(3)})
    assert list_owner_only_files(tmp_path) == {"fit"}


def test_run_prints_no_id(run_study, table, capsys):
    table = table.assign(id=[f"person-{index}" for index in range(len(table))])
    run = run_study("behavioral", table.assign(**{"class": table["class"][1:]}), 3, data__id="id")
    print_run_summary(run)
    output = capsys.readouterr().out
    assert "Left out (no label)" in output
    assert "person-" not in output + repr(run)
