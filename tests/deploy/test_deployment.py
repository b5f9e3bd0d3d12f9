"""End-to-end tests with a SuperLink, nginx and three centres as subprocesses on loopback."""

import os
import shutil
import signal
import ssl
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import psutil
import pytest
from flwr.supercore.constant import OBJECT_PUSH_SESSION_TTL_SECONDS

import fedasd
from fedasd.deploy.coordinator.certificates import create_authority
from fedasd.deploy.coordinator.server import SUPERLINK_MODULE
from fedasd.deploy.transport.object_transfer import MAX_INLINE_BYTES
from tests.consortium import COORDINATOR, STUDY_PROCESS, Consortium, wait_until
from tests.deploy.centre_data import CENTRE_NAMES, split_table
from tests.support import assert_class_means, get_metric_values, get_weights, invoke_cli

ECHO_PLUGIN_PATH = Path(__file__).with_name("echo_plugin.py")
SUPERLINK = "superlink"
ALL_PROCESSES = (*CENTRE_NAMES, STUDY_PROCESS, SUPERLINK, COORDINATOR)
requires_nginx = pytest.mark.skipif(
    not shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin"), reason="requires nginx"
)
requires_long_run = pytest.mark.skipif(
    not os.environ.get("FEDASD_LONG"), reason="takes minutes; set FEDASD_LONG=1"
)
pytestmark = requires_nginx


@pytest.fixture(scope="module")
def consortium(tmp_path_factory):
    with Consortium(tmp_path_factory.mktemp("consortium"), CENTRE_NAMES) as running_consortium:
        yield running_consortium


def assert_matches_simulation(output_directory, study, data_paths, settings):
    deployed = fedasd.Run(output_directory)
    simulated = fedasd.run(
        study, data_paths, settings=settings, out=f"{output_directory}-simulated", report=False
    )
    for arm in set(deployed.results.arm):
        np.testing.assert_array_equal(
            get_metric_values(deployed, arm), get_metric_values(simulated, arm)
        )
    np.testing.assert_array_equal(get_weights(deployed), get_weights(simulated))


def run_and_compare(consortium, study, data_paths, settings, output_directory):
    """Deploy `study`, assert that it matches its simulation, and return the deployed run."""
    consortium.accept_study(study, data_paths, settings)
    exit_status, output = consortium.run_study(study, output_directory, settings)
    assert exit_status == 0, output
    assert_matches_simulation(output_directory, study, data_paths, settings)
    return fedasd.Run(output_directory)


def list_query_entries(consortium, centre_name):
    """Return the log entries of the queries in the centre's latest run."""
    entries = [entry for entry in consortium.read_query_log(centre_name) if "digest" in entry]
    return [entry for entry in entries if entry["run"] == entries[-1]["run"]]


def wait_in_single_steps(consortium, condition):
    """Wait for `condition`, which is tested at least once for each query of the run.

    One of two centres is always suspended, so a delayed test cannot miss the end of a fast run.
    """
    processes = [consortium.processes[name] for name in consortium.centre_names[:2]]

    def advance_run():
        processes[0].send_signal(signal.SIGSTOP)
        processes[1].send_signal(signal.SIGCONT)
        processes.reverse()
        return condition()

    wait_until(advance_run, 300)


def run_with_kills(consortium, study, settings, output_directory, process_names, query_interval):
    """Send SIGKILL to each process in turn, `query_interval` queries apart. Return the output."""

    def count_distinct_queries():
        entries = consortium.read_query_log(consortium.centre_names[-1])
        return len({entry["digest"] for entry in entries if "digest" in entry})

    def count_server_starts():
        return consortium.read_service_log(COORDINATOR).count("Serving")

    def kill_and_restart(name):
        if name == SUPERLINK:
            start_count = count_server_starts()
            children = psutil.Process(consortium.processes[COORDINATOR].pid).children()
            next(child for child in children if SUPERLINK_MODULE in child.cmdline()).kill()
            wait_until(lambda: count_server_starts() > start_count)
        else:
            consortium.kill_process(name)
        if name in (COORDINATOR, *consortium.centre_names):
            consortium.start_service(name)
            wait_until(count_server_starts)
        if name not in consortium.centre_names:
            exit_status, output = consortium.wait_for_exit(STUDY_PROCESS)
            assert exit_status == -signal.SIGKILL or "repeat the command to resume" in output
            consortium.start_study(study, output_directory, settings)

    query_count = count_distinct_queries()
    consortium.start_study(study, output_directory, settings)
    try:
        for name in process_names:
            query_count += query_interval
            wait_in_single_steps(consortium, lambda n=query_count: count_distinct_queries() >= n)
            kill_and_restart(name)
    finally:
        for name in consortium.centre_names:
            consortium.processes[name].send_signal(signal.SIGCONT)
    exit_status, output = consortium.wait_for_exit(STUDY_PROCESS)
    assert exit_status == 0, output
    return output


def run_echo_study(consortium, data_paths, directory, timeout_seconds=120, **environment):
    """Run tests/deploy/echo_plugin.py, check its sum, and return centre a's entries for it."""
    study_path = directory / "echo.toml"
    study_path.write_text('[analysis]\nkind = "echo_plugin"\n')
    consortium.accept_study(study_path, data_paths, plugins=[str(ECHO_PLUGIN_PATH)])
    consortium.environments[STUDY_PROCESS] = environment
    exit_status, output = consortium.run_study(
        study_path, directory / "run", timeout_seconds=timeout_seconds, plugins=[ECHO_PLUGIN_PATH]
    )
    assert exit_status == 0, output
    assert fedasd.Run(directory / "run").table("echo").is_correct.all()
    return [entry for entry in list_query_entries(consortium, "a") if entry["kind"] == "Echo"]


def test_adult_screening_data_matches_simulation(consortium, public_data_directory, tmp_path):
    frame = pd.read_csv(public_data_directory / "screening/as-saved/autism_screening.csv")
    data_paths, settings = split_table(frame, tmp_path), {"training.method": "exact"}
    deployed = run_and_compare(consortium, "behavioral", data_paths, settings, tmp_path / "run")
    assert deployed.results.arm.tolist() == ["federated", "local"]
    assert deployed.sites.empty
    assert "threshold of the item sum" in deployed.results.caution[0]
    delivered_path = max((consortium.directory / "b/models").iterdir(), key=os.path.getmtime)
    np.testing.assert_array_equal(
        fedasd.load_model(delivered_path).predict_proba(frame),
        deployed.model().predict_proba(frame),
    )


def test_query_and_reply_of_several_objects_are_summed(consortium, centre_table_paths, tmp_path):
    (entry,) = run_echo_study(consortium, centre_table_paths, tmp_path, ECHO_VALUE_COUNT="400000")
    assert entry["question_bytes"] > MAX_INLINE_BYTES
    assert entry["answer_bytes"] > 8 * 2**20  # the gateway's limit for one request


@requires_long_run
def test_query_that_outlasts_flowers_object_expiry_is_sent_once(
    consortium, centre_table_paths, tmp_path
):
    delay_seconds = str(OBJECT_PUSH_SESSION_TTL_SECONDS + 15)
    entries = run_echo_study(
        consortium, centre_table_paths, tmp_path, 600, ECHO_DELAY_SECONDS=delay_seconds
    )
    assert len(entries) == 1


def test_documented_plugin_analysis_runs_masked(
    consortium, centre_table_paths, plugin_directory, tmp_path
):
    study_path, plugin_path = plugin_directory / "means.toml", plugin_directory / "class_means.py"
    consortium.accept_study(study_path, centre_table_paths, plugins=[str(plugin_path)])
    exit_status, output = consortium.run_study(study_path, tmp_path / "run", plugins=[plugin_path])
    assert exit_status == 0, output
    run = fedasd.Run(tmp_path / "run")
    assert_class_means(run.table("means"), pd.concat(map(pd.read_csv, centre_table_paths.values())))
    assert run.record["points"][0]["study"]["privacy"]["masking"]
    assert "SumByClass" in [entry["kind"] for entry in consortium.read_query_log("a")]


def test_gateway_forwards_only_the_listed_fleet_routes(consortium):
    blocked_routes = [
        "control/start-run",
        "control/register-node",
        "runtime/acquire-task",
        "fleet/get-fab",
        "fleet/register-node",
    ]
    with httpx.Client(
        base_url=f"https://{consortium.address}",
        verify=ssl.create_default_context(cafile=consortium.coordinator.directory / "ca.pem"),
        headers={"content-type": "application/protobuf"},
        trust_env=False,
    ) as client:
        assert {client.post(f"/v1/{route}").status_code for route in blocked_routes} == {403}
        for route in ("activate-node", "exchange-messages", "pull-messages", "push-messages"):
            assert client.post(f"/v1/fleet/{route}").status_code == 401


def test_unadmitted_centre_and_wrong_authority_are_rejected(consortium):
    consortium.create_centre("unadmitted")
    consortium.start_service("unadmitted")
    wait_until(lambda: "not admitted" in consortium.read_service_log("unadmitted"))
    consortium.kill_process("unadmitted")

    create_authority(consortium.directory / "unadmitted")  # overwrites the centre's ca.pem
    consortium.start_service("unadmitted")
    exit_status, output = consortium.wait_for_exit("unadmitted")
    assert exit_status == 1
    assert "certificate verification failed" in output


def test_rejection_names_the_centre(consortium, centre_table_paths, tmp_path):
    consortium.accept_study("behavioral", centre_table_paths)
    consortium.accept_study("behavioral", {"b": centre_table_paths["b"]}, {"seed": 5})
    exit_status, output = consortium.run_study("behavioral", tmp_path / "run")
    assert exit_status == 1
    assert "b stopped the study: no [[accept]] entry matches" in output


def test_killing_each_process_does_not_change_an_exact_run(
    consortium, centre_table_paths, tmp_path
):
    settings = {"training.method": "exact"}
    consortium.accept_study("behavioral", centre_table_paths, settings)
    run_with_kills(consortium, "behavioral", settings, tmp_path / "run", ALL_PROCESSES, 7)
    assert_matches_simulation(tmp_path / "run", "behavioral", centre_table_paths, settings)


def test_killed_averaging_run_resends_at_most_one_round(consortium, centre_table_paths, tmp_path):
    settings = {"training.method": "fedadam", "training.rounds": 20, "evaluation.baselines": []}
    consortium.accept_study("behavioral", centre_table_paths, settings)
    run_with_kills(consortium, "behavioral", settings, tmp_path / "run", ("b", STUDY_PROCESS), 12)
    assert_matches_simulation(tmp_path / "run", "behavioral", centre_table_paths, settings)
    kinds = [entry["kind"] for entry in list_query_entries(consortium, "a")]
    assert kinds.count("Update") <= 21


def test_killed_private_run_is_charged_once(consortium, centre_table_paths, tmp_path):
    settings = {"privacy.epsilon": 6}
    consortium.accept_study("behavioral", centre_table_paths, settings)
    output = run_with_kills(consortium, "behavioral", settings, tmp_path / "run", ALL_PROCESSES, 1)
    assert "about" in output and "ε = 6" in output, output
    model = fedasd.Run(tmp_path / "run").model()
    assert model.evaluate(centre_table_paths["a"]).value["auc"] > 0.85
    for name in consortium.centre_names:
        assert "ε = 6.00 spent of 8" in invoke_cli("centre", "status", consortium.directory / name)

    for name in consortium.centre_names:
        consortium.approve_study(name)
    exit_status, output = consortium.run_study("behavioral", tmp_path / "second", settings)
    assert exit_status == 1
    assert "remaining privacy_budget" in output


def test_offline_centre_is_named_and_removed_centre_is_rejected(
    consortium, centre_table_paths, tmp_path
):
    consortium.accept_study("behavioral", centre_table_paths)
    consortium.kill_process("c")
    exit_status, output = consortium.run_study("behavioral", tmp_path / "run", timeout_seconds=1)
    assert exit_status == 1
    # The SuperLink lists a killed centre as online until its heartbeat times out.
    assert "No answer from c." in output or "Not connected: c." in output

    invoke_cli("coordinator", "remove", consortium.coordinator.directory, "c")
    wait_until(lambda: "Serving a, b on" in consortium.read_service_log(COORDINATOR))
    consortium.start_service("c")
    wait_until(lambda: "not admitted" in consortium.read_service_log("c"))


def split_abide_by_site(abide_directory, output_directory):
    """Create one directory of phenotypes and scan symlinks per site, and return the paths."""
    phenotypes = pd.read_csv(next(abide_directory.glob("Phenotypic*")))
    scan_paths = {int(path.name.split("_")[-3]): path for path in abide_directory.rglob("*.1D")}
    data_paths = {}
    for site, rows in phenotypes.groupby(phenotypes.SITE_ID.str.replace(r"_\d", "", regex=True)):
        directory = data_paths[site] = output_directory / site
        directory.mkdir(parents=True)
        rows.to_csv(directory / "people.csv", index=False)
        for subject_id in set(rows.SUB_ID) & scan_paths.keys():
            (directory / scan_paths[subject_id].name).symlink_to(scan_paths[subject_id])
    return data_paths


@requires_long_run
def test_abide_at_17_centres_with_restarts_matches_simulation(public_data_directory, tmp_path):
    abide_directory = public_data_directory / "abide"
    data_paths = split_abide_by_site(abide_directory, tmp_path / "data")
    exact_settings, private_settings = {"evaluation.baselines": ["local"]}, {"privacy.epsilon": 8}
    with Consortium(tmp_path, data_paths) as consortium:
        for name, settings in (("exact", exact_settings), ("private", private_settings)):
            consortium.accept_study("abide", data_paths, settings, fewest_people=5)
            run_with_kills(consortium, "abide", settings, tmp_path / name, ("NYU", COORDINATOR), 7)
    assert_matches_simulation(tmp_path / "exact", "abide", abide_directory, exact_settings)
    assert "ε = 8.00 spent of 8" in invoke_cli("centre", "status", tmp_path / "NYU")
    private_model = fedasd.Run(tmp_path / "private").model()
    assert private_model.evaluate(abide_directory).value["auc"] > 0.7
