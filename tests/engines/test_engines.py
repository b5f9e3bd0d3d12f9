"""The embedded, Ray and Flower engines: equal results, failures and cleanup."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

import numpy as np
import pytest

import fedasd
from fedasd import FedasdError, Query
from fedasd.analyses.prediction.queries.update import Update
from fedasd.engines import embedded, node, ray_actors
from fedasd.engines.ray import start_ray_engine
from fedasd.federation.client import Client
from fedasd.statistics.census import CohortCounts
from fedasd.study.settings import BUILT_IN_METHODS
from tests.consortium import FEDASD_COMMAND, find_free_port, wait_until
from tests.support import ROOT, assert_runs_equal, get_metric_values, run_cli, track_child_processes

# FedBN requires a network with batch normalisation.
LINEAR_METHODS = [method for method in BUILT_IN_METHODS if method != "fedbn"]
FAST_SETTINGS = {"training__rounds": 2, "evaluation__folds": 2, "evaluation__baselines": ["local"]}
STRATEGY_SETTINGS = {
    # One of each kind: sums, state at the server, state at the sites, and unsummed replies.
    "training__method": ["exact", "fedadam", "scaffold", "ditto", "median"],
    "training__rounds": 3,
    "evaluation__folds": 2,
}
GAN_SETTINGS = {"augment__samples": 50, "augment__epochs": 2, "evaluation__folds": 2}


@pytest.fixture
def table_path(generated_data_directory):
    return generated_data_directory / "questionnaire.csv"


@pytest.fixture(scope="module")
def ray_engine():
    """Yield one engine for consecutive tests. The last of them calls `shutdown`."""
    with ExitStack() as stack:
        engine = stack.enter_context(start_ray_engine())
        engine.shutdown = stack.close
        yield engine


@pytest.mark.parametrize(
    ("study", "relative_path", "clients", "settings"),
    [
        ("behavioral", "questionnaire.csv", 20, STRATEGY_SETTINGS),
        ("facial", "photos", 3, FAST_SETTINGS | {"training__method": "scaffold"}),
        ("merged", "merged.csv", 3, {"privacy__masking": True}),
        ("abide", "fmri", None, GAN_SETTINGS),
        ("abide-attention", "fmri", None, FAST_SETTINGS),
    ],
)
def test_ray_results_equal_embedded_results(
    study, relative_path, clients, settings, ray_engine, run_study, generated_data_directory
):
    arguments = study, generated_data_directory / relative_path, clients
    embedded_run = run_study(*arguments, "embedded", **settings)
    assert_runs_equal(embedded_run, run_study(*arguments, ray_engine, **settings))


def test_error_on_ray_names_the_client(ray_engine, run_study, generated_data_directory):
    settings = {"training__method": "fedavg", "training__rate": 1e30, "training__penalty": 0}
    with pytest.raises(FedasdError, match=r"^site \d stopped the study: .* lower training.rate"):
        run_study("abide", generated_data_directory / "fmri", engine=ray_engine, **settings)


def test_run_recovers_from_a_lost_client_actor(ray_engine, run_study, table_path, monkeypatch):
    import ray

    settings = {"training__method": "fedadam", "evaluation__baselines": ["local"]}
    round_numbers = []

    def kill_actor_once(query, *_):
        if query.round_number == 9 and 9 not in round_numbers:
            ray.kill(ray_engine._client_actors[0])
        round_numbers.append(query.round_number)

    expected_run = run_study("behavioral", table_path, 4, **settings)
    monkeypatch.setattr(Update, "progress", kill_actor_once)
    assert_runs_equal(run_study("behavioral", table_path, 4, ray_engine, **settings), expected_run)
    assert round_numbers.count(1) == 1 and len(round_numbers) == 21


def test_busy_cluster_reports_the_wait_and_times_out(
    ray_engine, run_study, table_path, monkeypatch, capsys
):
    import ray

    ray_engine.close()
    reservation = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    assert reservation.wait(60)
    monkeypatch.setattr(ray_actors, "WAIT_MESSAGE_DELAY_SECONDS", 0.2)
    monkeypatch.setattr(ray_actors, "FIRST_ACTOR_TIMEOUT_SECONDS", 1)
    try:
        with pytest.raises(FedasdError, match="could not schedule a worker with 1 core within"):
            run_study("behavioral", table_path, 3, ray_engine)
    finally:
        ray_engine.shutdown()
    assert "Waiting for Ray to start a worker with 1 core" in capsys.readouterr().err


# Runs the command in its arguments on a cluster of two nodes, one of which declares a GPU.
CLUSTER_SCRIPT = """
import os, subprocess, sys
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "resources": {"TPU": 0}, "object_store_memory": 10**8}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
cluster.add_node(num_gpus=1, **node)
sys.exit(subprocess.run(sys.argv[1:], env=os.environ | {"RAY_ADDRESS": cluster.address}).returncode)
"""
# FedAvg that records its Ray node, and terminates the first worker that reaches round 3.
CRASHING_STRATEGY = """
import os, pathlib

def aggregate(server):
    if directory := os.environ.get("MARKER_DIRECTORY"):
        import ray

        pathlib.Path(directory, f"node-{ray.get_runtime_context().get_node_id()}").touch()
        if server.number == 3 and not (marker := pathlib.Path(directory, "crashed")).exists():
            marker.touch()
            os._exit(1)
    return server.change
"""


def test_mixed_cluster_uses_every_node_and_replaces_a_lost_worker(run_study, table_path, tmp_path):
    output_directory, plugin_path = tmp_path / "ray", tmp_path / "crashing.py"
    plugin_path.write_text(CRASHING_STRATEGY)
    methods = ["crashing", *LINEAR_METHODS]
    command = [*FEDASD_COMMAND, "run", "behavioral", "--data", table_path, "--engine", "ray"]
    command += ["--clients", "3,10", "--plugin", plugin_path, "--no-report"]
    command += ["--out", output_directory, "--set", f"training.method={methods}"]
    command += ["--set", "evaluation.folds=2", "--set", "training.penalty=1"]
    # Ray's directory holds Unix sockets, whose paths must be shorter than those under `tmp_path`.
    with TemporaryDirectory() as ray_directory, track_child_processes(tmp_path) as (environment, _):
        environment |= {"RAY_TMPDIR": ray_directory, "MARKER_DIRECTORY": str(tmp_path)}
        result = run_cli("offline", sys.executable, "-c", CLUSTER_SCRIPT, *command, env=environment)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "crashed").exists()
    assert len(list(tmp_path.glob("node-*"))) == 2
    expected_run = run_study(
        "behavioral",
        table_path,
        [3, 10],
        plugins=plugin_path,
        training__method=methods,
        training__penalty=1,
        evaluation__folds=2,
        evaluation__baselines=None,
    )
    assert_runs_equal(fedasd.Run(output_directory), expected_run)


# The `flwr` command. Its 15 s timeout for starting the SuperLink expires on a loaded machine.
FLOWER_SCRIPT = """
from flwr.cli import app, local_superlink

local_superlink.LOCAL_SUPERLINK_STARTUP_TIMEOUT *= 20
app.app()
"""


@pytest.fixture(scope="module")
def run_flower(tmp_path_factory):
    """Yield a function that returns the output of `flwr run`, with an empty Flower home."""
    directory = tmp_path_factory.mktemp("flower")
    with track_child_processes(directory) as (environment, _):
        environment |= {
            "FLWR_HOME": str(directory / "home"),
            "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(find_free_port()),
        }

        def run_app(run_config, federation_config=None):
            arguments = ["offline", sys.executable, "-c", FLOWER_SCRIPT, "run", ROOT, "--stream"]
            arguments += ["--run-config", run_config]
            arguments += ["--federation-config", federation_config] if federation_config else []
            result = run_cli(*arguments, env=environment, cwd=directory)
            assert "Wrote " in result.stdout, result.stdout + result.stderr
            return result.stdout

        yield run_app


def test_flwr_run_plots_the_accuracy_of_3_10_and_50_clients(run_flower):
    overrides = "training.method=fedavg;training.penalty=1;evaluation.folds=2"
    output = run_flower(f'num-server-rounds=1 set="{overrides};evaluation.baselines=[]"')
    plot_path = Path(re.search(r"Accuracy plot: (.+)", output)[1])
    assert plot_path.read_bytes().startswith(b"\x89PNG")
    assert fedasd.Run(plot_path.parents[1]).results.clients.tolist() == [3, 10, 50]


def test_flwr_run_results_equal_embedded_results(
    run_flower, run_study, table_path, plugin_directory, tmp_path
):
    methods = ["clipped", "scaffold", "median"]  # a plug-in, state at the sites, unsummed replies
    plugin_path = plugin_directory / "clipped.py"
    run_config = (
        f'data="{table_path}" out="{tmp_path}/flwr" plugins="{plugin_path}" clients="2,4" '
        "report=false num-server-rounds=2 "
        f'set="training.penalty=25;evaluation.folds=2;training.method={methods}"'
    )
    # Of three nodes, one hosts no client or two clients. Messages go to any of several workers.
    run_flower(run_config, "num-supernodes=3 client-resources-num-cpus=1")
    settings = FAST_SETTINGS | {"training__penalty": 25, "training__method": methods}
    settings["evaluation__baselines"] = None
    expected_run = run_study("behavioral", table_path, [2, 4], plugins=plugin_path, **settings)
    assert_runs_equal(fedasd.Run(tmp_path / "flwr"), expected_run)


def test_sigint_leaves_no_ray_process_and_no_result(table_path, tmp_path):
    command = [*FEDASD_COMMAND, "run", "behavioral", "--data", table_path, "--engine", "ray"]
    command += ["--out", tmp_path, "--set", "evaluation.baselines=[]"]
    command += ["--set", "training.method=fedavg", "--set", "training.rounds=99999"]
    with track_child_processes(tmp_path) as (environment, list_processes):
        process = subprocess.Popen(
            command,
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        wait_until(lambda: any(tmp_path.rglob("*-averaging")))
        assert len(list_processes()) > 3
        os.killpg(process.pid, signal.SIGINT)
        _, stderr = process.communicate(timeout=60)
        assert "Traceback" not in stderr and process.returncode == 130
        wait_until(lambda: not list_processes(), 20)
    assert [path.name for path in tmp_path.iterdir()] == [".unfinished"]


def test_embedded_error_names_the_client(run_study, table_path, monkeypatch):
    compute_census = CohortCounts.compute

    def raise_at_second_client(query, site):
        if site.name == "client 2":
            raise ZeroDivisionError
        return compute_census(query, site)

    monkeypatch.setattr(CohortCounts, "compute", raise_at_second_client)
    with pytest.raises(FedasdError, match="client 2 stopped the study: ZeroDivisionError"):
        run_study("behavioral", table_path, 3)


def test_encoding_replies_in_groups_changes_no_result(run_study, table_path, monkeypatch):
    expected_run = run_study("behavioral", table_path, 10, **FAST_SETTINGS)
    monkeypatch.setattr(node, "MAX_GROUP_VALUES", 1)
    assert run_study("behavioral", table_path, 10, **FAST_SETTINGS).record == expected_run.record


@dataclass(frozen=True)
class Values:
    values: np.ndarray


@dataclass(frozen=True)
class QueryValues(Query[Values]):
    invalid_values: tuple  # replied by all clients but the first, which has the most rows

    def compute(self, site):
        return Values(np.array((0.0,) if site.name == "client 1" else self.invalid_values))


@pytest.mark.parametrize(("values", "message"), [((0, 0), "array shapes"), ((1e99,), "too large")])
def test_invalid_reply_in_a_group_names_its_client(values, message, run_study, table_path):
    def sum_values(run_query, study, context):
        run_query(QueryValues(values))

    settings = {"analysis__kind": "sum_values", "evaluation__baselines": None}
    with pytest.raises(FedasdError, match=rf"^client [2-5] stopped the study: .*{message}"):
        run_study("behavioral", table_path, 5, plugins=sum_values, **settings)


@pytest.mark.parametrize("failing_stage", ["client", "summation"])
def test_no_client_thread_outlives_a_failure(failing_stage, run_study, table_path, monkeypatch):
    call_indices, running_clients, other_client_started = count(), [], Event()

    def compute_reply(client, query, content):
        if next(call_indices) == 0:
            other_client_started.wait()
            if failing_stage == "client":
                raise ZeroDivisionError
            return {}, []
        running_clients.append(client.site.name)
        other_client_started.set()
        time.sleep(0.3)
        running_clients.remove(client.site.name)
        return {}, []

    def raise_overflow(total, chunks):
        raise FedasdError("overflow")

    monkeypatch.setattr(embedded, "choose_thread_count", lambda *_: 3)
    monkeypatch.setattr(Client, "compute_protected_reply", compute_reply)
    monkeypatch.setattr(node, "accumulate_chunks", raise_overflow)
    with pytest.raises(FedasdError, match=r"ZeroDivisionError|overflow"):
        run_study("behavioral", table_path, 3)
    assert not running_clients


def test_results_depend_only_on_the_seed(run_study, generated_data_directory):
    first_run, repeated_run, reseeded_run = (
        run_study("facial", generated_data_directory / "photos", 3, seed=seed, **FAST_SETTINGS)
        for seed in (0, 0, 1)
    )
    assert_runs_equal(first_run, repeated_run)
    assert not np.array_equal(get_metric_values(first_run), get_metric_values(reseeded_run))


def test_importing_fedasd_sets_the_offline_variables():
    code = "import fedasd, os; print(*map(os.environ.get, fedasd.offline.OFFLINE_VARIABLES))"
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("FLWR", "RAY"))
    }
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == ["0", "1", "1", "0", "http://127.0.0.1:9"]


def test_ray_is_initialized_with_the_offline_settings(monkeypatch):
    import ray

    init_state, home_directory = {}, os.environ["HOME"]
    monkeypatch.setattr(ray, "init", lambda *_, **options: init_state.update(os.environ, **options))
    with start_ray_engine():
        assert os.environ["HOME"] == home_directory
    assert init_state["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert init_state["RAY_USAGE_STATS_ENABLED"] == "0"
    assert init_state["resources"] == {"TPU": 0} and not init_state["include_dashboard"]
    for home_variable in ("HOME", "USERPROFILE"):
        assert Path(init_state[home_variable], "ray_bootstrap_config.yaml").read_text() == "{}\n"


CLI_WITHOUT_RAY = """
import importlib.metadata as metadata, sys
get_version = metadata.version
metadata.version = lambda name: get_version("no-such-package" if name == "ray" else name)
sys.modules["ray"] = None
from fedasd.cli import main
main()
"""


def test_without_ray_only_the_ray_engine_fails(table_path, tmp_path):
    command = [sys.executable, "-c", CLI_WITHOUT_RAY, "run", "behavioral", "--data", table_path]
    command += ["--clients", "3", "--no-report"]
    subprocess.run([*command, "--out", tmp_path / "run"], check=True, capture_output=True)
    assert "ray" not in fedasd.Run(tmp_path / "run").record["versions"]
    result = subprocess.run(
        [*command, "--engine", "ray"], capture_output=True, text=True, cwd=tmp_path
    )
    assert result.stderr == "Error: Ray is not installed. Omit --engine ray.\n"
