"""Sweep points in worker subprocesses: equal results, recovery and cleanup."""

import subprocess
import sys

import psutil
import pytest

from fedasd import FedasdError
from fedasd.analyses.prediction.queries.update import Update
from fedasd.models.resources import get_core_count
from fedasd.runs import worker_pool
from fedasd.runs.simulator import Simulator
from tests.consortium import FEDASD_COMMAND, wait_until
from tests.support import assert_runs_equal, track_child_processes

pytestmark = pytest.mark.skipif(get_core_count() < 2, reason="workers need at least two cores")

# FedAvg that logs each round by process. MODE "exit" or "raise" makes a worker fail in round 3.
# Except in MODE "sequential", the parent waits until a worker has taken a point.
LOGGING_STRATEGY = """
import os, time
from pathlib import Path

log_directory = Path(os.environ["LOG_DIRECTORY"])

def aggregate(server):
    is_parent, mode = os.environ["PARENT_PID"] == str(os.getpid()), os.environ["MODE"]
    with (log_directory / ("parent" if is_parent else "worker")).open("a") as log:
        log.write(f"{server.number} ")
    print("a plug-in may print")
    while is_parent and mode != "sequential" and not (log_directory / "worker").exists():
        time.sleep(0.05)
    if not is_parent and mode in ("exit", "raise"):
        time.sleep(1.2)  # longer than the checkpoint interval
        if server.number == 3:
            os._exit(1) if mode == "exit" else 1 / 0
    return server.change
"""

UNGUARDED_SCRIPT = """
import sys, fedasd

print("script started")
fedasd.run("behavioral", sys.argv[1], clients=[3, 4], workers=2, report=False)
"""


@pytest.fixture
def run_logged_sweep(run_study, table_path, tmp_path, monkeypatch):
    # The comment gives each test's plug-in its own digest, so that it is imported again.
    (tmp_path / "logged.py").write_text(f"{LOGGING_STRATEGY}# {tmp_path}")
    monkeypatch.setenv("LOG_DIRECTORY", str(tmp_path))
    monkeypatch.setenv("PARENT_PID", str(psutil.Process().pid))

    def run_sweep(mode, **options):
        monkeypatch.setenv("MODE", mode)
        (tmp_path / "parent").write_text("")
        return run_study(
            "behavioral",
            table_path,
            [3, 10],
            plugins=tmp_path / "logged.py",
            workers=1 if mode == "sequential" else 2,
            training__method="logged",
            training__rounds=4,
            evaluation__folds=2,
            evaluation__by_round=True,
            **options,
        )

    return run_sweep


def test_parallel_sweep_writes_the_same_files(run_logged_sweep, tmp_path):
    initial_children = psutil.Process().children()
    settings = {"evaluation__baselines": ["local", "personalised"]}
    parallel_run = run_logged_sweep("parallel", **settings)
    sequential_run = run_logged_sweep("sequential", **settings)
    assert (tmp_path / "worker").exists()
    assert set(psutil.Process().children()) <= set(initial_children)
    for path in sequential_run.folder.rglob("*.*"):
        if path.suffix != ".safetensors":
            assert (parallel_run.folder / path.name).read_bytes() == path.read_bytes()
    assert_runs_equal(parallel_run, sequential_run)


def test_point_of_a_lost_worker_resumes_from_its_checkpoint(run_logged_sweep, tmp_path):
    recovered_run = run_logged_sweep("exit")
    assert (tmp_path / "worker").read_text() == "1 2 3 "
    assert (tmp_path / "parent").read_text().split().count("1") == 1
    sequential_run = run_logged_sweep("sequential")
    assert_runs_equal(recovered_run, sequential_run)
    assert recovered_run.table("rounds").equals(sequential_run.table("rounds"))


def test_worker_exception_is_raised_and_the_run_resumes(run_logged_sweep, tmp_path):
    with pytest.raises(ZeroDivisionError):
        run_logged_sweep("raise", out=tmp_path / "out")
    resumed_run = run_logged_sweep("sequential", out=tmp_path / "out")
    assert "1" not in (tmp_path / "parent").read_text()
    assert_runs_equal(resumed_run, run_logged_sweep("sequential"))


def test_workers_exit_when_the_parent_is_killed(table_path, tmp_path):
    command = [*FEDASD_COMMAND, "run", "behavioral", "--data", table_path, "--out", tmp_path]
    command += ["--set", "training.method=fedavg", "--set", "training.rounds=99999"]
    command += ["--set", "evaluation.baselines=[]"]
    with track_child_processes(tmp_path) as (environment, list_processes):
        process = subprocess.Popen(command, env=environment)
        wait_until(lambda: len(list(tmp_path.rglob("*-averaging"))) > 1)
        process.kill()
        process.wait()
        wait_until(lambda: not list_processes(), 20)


def test_script_without_main_guard_runs_once(table_path, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, "script.py", table_path]
    output = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
    assert output.count("script started") == 1


def test_pooled_results_are_shared_by_all_client_counts(run_study, table_path, monkeypatch):
    methods, compute_pooled_results = [], Simulator.compute_pooled_results

    def record_method(simulator, study):
        methods.append(study.training.method)
        return compute_pooled_results(simulator, study)

    monkeypatch.setattr(Simulator, "compute_pooled_results", record_method)
    settings = {"evaluation__baselines": ["pooled"], "evaluation__folds": 2}
    run_study("behavioral", table_path, [3, 4, 5], **settings)
    assert sorted(methods) == ["exact", "fedavg"]


def test_scaffold_resumes_to_equal_results_without_site_state(
    run_study, table_path, tmp_path, monkeypatch
):
    def run_scaffold(**options):
        settings = {"training__method": "scaffold", "evaluation__folds": 2}
        return run_study("behavioral", table_path, 3, **settings, **options)

    def interrupt_round(query, *_):
        if query.round_number == 9:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Update, "progress", interrupt_round)
        run_scaffold(out=tmp_path / "out")
    assert_runs_equal(run_scaffold(out=tmp_path / "out"), run_scaffold())


def test_no_worker_starts_without_free_memory(run_study, table_path, monkeypatch):
    monkeypatch.setattr(worker_pool, "PROCESS_BYTES", psutil.virtual_memory().total)
    monkeypatch.setattr(worker_pool, "SubprocessWorker", lambda: pytest.fail("a worker started"))
    run = run_study("behavioral", table_path, 3, workers=None, evaluation__folds=2)
    assert len(run.results) == 2


def test_zero_workers_is_rejected(run_study, table_path):
    with pytest.raises(FedasdError, match="--workers 0"):
        run_study("behavioral", table_path, 3, workers=0)
