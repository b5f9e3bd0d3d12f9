"""End-to-end tests on loopback of proposals, proxies, certificates and `fedasd centre check`."""

import re
import shutil
import socket
import ssl
import subprocess
import time
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fedasd
from fedasd.cli import app
from fedasd.deploy.centre import health_check
from fedasd.deploy.coordinator import certificates
from tests.consortium import COMMAND_PROCESS, COORDINATOR, FEDASD_COMMAND, Consortium, wait_until
from tests.deploy.centre_data import CENTRE_NAMES, generate_centre_data
from tests.deploy.proxy import UNLIMITED_BYTES_PER_SECOND, start_proxy
from tests.deploy.test_deployment import (
    assert_matches_simulation,
    requires_long_run,
    requires_nginx,
)

EMPTY_NO_PROXY = {"no_proxy": "", "NO_PROXY": ""}
pytestmark = requires_nginx


@pytest.fixture(scope="module")
def proxy():
    with start_proxy() as server:
        yield server


@pytest.fixture(scope="module")
def closed_address():
    """Reserve a loopback port without listening on it, so that connections to it fail."""
    with socket.socket() as reservation:
        reservation.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reservation.getsockname()[1]}"


@pytest.fixture(scope="module")
def consortium(centre_table_paths, proxy, closed_address, tmp_path_factory):
    """Start a consortium with centre c behind `proxy`, and unusable proxies at the coordinator."""
    consortium = Consortium(tmp_path_factory.mktemp("joining"), CENTRE_NAMES, centre_table_paths)
    proxy.allowed_ports.add(consortium.port)
    unusable_proxies = EMPTY_NO_PROXY | {
        "https_proxy": f"http://{closed_address}",
        "ALL_PROXY": f"socks5://{closed_address}",
    }
    consortium.environments = {
        COORDINATOR: unusable_proxies,
        COMMAND_PROCESS: unusable_proxies,
        "c": unusable_proxies | {"https_proxy": proxy.url},
    }
    with consortium:
        yield consortium


@pytest.fixture
def unadmitted_directory(consortium, tmp_path):
    """Return the directory of a centre with no admission, no peers and a missing data file."""
    name = f"new-{len(list(consortium.directory.iterdir()))}"
    return consortium.create_centre(name, {"answers": tmp_path / "missing.csv"}).parent


def run_coordinator_command(consortium, command, *arguments):
    """Run a successful `fedasd coordinator COMMAND` in the coordinator's environment."""
    directory = consortium.coordinator.directory
    exit_status, output = consortium.run_command("coordinator", command, directory, *arguments)
    assert exit_status == 0, output
    return output


def get_failed_checks(centre_directory):
    """Return the message of each failed health check, by name and in order."""
    results = health_check.run_health_checks(centre_directory)
    return {result.name: result.message for result in results if not result.passed}


def assert_first_failure(centre_directory, expected_name, message_pattern=""):
    name, message = next(iter(get_failed_checks(centre_directory).items()))
    assert name == expected_name
    assert re.search(message_pattern, message)


def test_three_of_four_centres_run_a_proposal_without_editing_a_file(
    consortium, proxy, centre_table_paths, tmp_path
):
    fourth_card = consortium.create_centre("d", {"answers": centre_table_paths["a"]})
    run_coordinator_command(consortium, "admit", fourth_card)
    output = run_coordinator_command(
        consortium,
        *("propose", "behavioral", "--purpose", "Which items differ", "--centres", "a,b,c"),
        *("--set", "analysis.kind=associate", "--set", "privacy.epsilon=4"),
    )
    proposal_id = re.search(r"Proposal (\w+)", output)[1]
    assert output.count(": waiting") == 3
    for name in CENTRE_NAMES:
        arguments = ["centre", "approve", str(consortium.directory / name)]
        assert CliRunner().invoke(app, arguments, input="y\n").exit_code == 0
    assert run_coordinator_command(consortium, "proposals").count(": approved") == 3

    output_directory = tmp_path / "run"
    run_coordinator_command(
        consortium, "run", proposal_id, "--out", output_directory, "--no-report"
    )
    assert len(fedasd.Run(output_directory).table("associations")) == 10
    assert proxy.uploaded_bytes > 0
    wait_until(lambda: list((consortium.directory / "c").glob("results/*/report.html")))
    assert consortium.read_service_log("a").count("Connected") == 1


def test_check_passes_for_a_running_centre(consortium):
    assert not get_failed_checks(consortium.directory / "a")


def test_check_reports_admission_peers_and_data(unadmitted_directory):
    assert get_failed_checks(unadmitted_directory).keys() == {"admission", "peers", "data"}


def test_check_reports_a_version_mismatch(unadmitted_directory, monkeypatch):
    monkeypatch.setattr(health_check, "__version__", "0.0.1")
    assert_first_failure(unadmitted_directory, "version", r"0\.0\.1")


@pytest.mark.parametrize(("offset_seconds", "direction"), [(60, "fast"), (-600, "slow")])
def test_check_reports_clock_skew(offset_seconds, direction, unadmitted_directory, monkeypatch):
    class SkewedDatetime(datetime):
        @classmethod
        def now(cls, timezone):
            return datetime.now(timezone) + timedelta(seconds=offset_seconds)

    monkeypatch.setattr(health_check, "datetime", SkewedDatetime)
    assert_first_failure(unadmitted_directory, "clock", rf"^\d+ s {direction}")


def test_check_reports_a_proxy_that_blocks_the_port(unadmitted_directory, monkeypatch):
    with start_proxy() as blocking_proxy:
        for name, value in (EMPTY_NO_PROXY | {"https_proxy": blocking_proxy.url}).items():
            monkeypatch.setenv(name, value)
        assert_first_failure(unadmitted_directory, "proxy", "403.*port 443")


def test_check_reports_a_wrong_authority(unadmitted_directory):
    certificates.create_authority(unadmitted_directory)  # overwrites the centre's ca.pem
    assert_first_failure(unadmitted_directory, "certificate")


def test_check_reports_a_closed_port(consortium, unadmitted_directory, closed_address):
    path = unadmitted_directory / "centre.toml"
    path.write_text(path.read_text().replace(consortium.address, closed_address))
    assert_first_failure(unadmitted_directory, "port")


def test_check_reports_a_dns_failure(unadmitted_directory, monkeypatch):
    def raise_lookup_error(*args, **kwargs):
        raise OSError

    monkeypatch.setattr(socket, "getaddrinfo", raise_lookup_error)
    assert_first_failure(unadmitted_directory, "DNS")


@requires_long_run
def test_upload_longer_than_a_minute_is_sent_once(consortium, proxy, tmp_path):
    def find_log_entries(kind):
        return [entry for entry in consortium.read_query_log("c") if entry["kind"] == kind]

    data_paths = generate_centre_data("facial", tmp_path, person_count=40)
    settings = {"evaluation.scheme": "holdout", "training.rounds": 1, "model.scale": 3}
    consortium.accept_study("facial", data_paths, settings)
    process = consortium.start_study("facial", tmp_path / "run", settings, timeout_seconds=150)
    wait_until(lambda: find_log_entries("Update"))
    (update_entry,) = find_log_entries("Update")
    proxy.bytes_per_second = update_entry["answer_bytes"] / 80
    start_time = time.monotonic()
    wait_until(lambda: find_log_entries("Score"), 200)
    upload_seconds = time.monotonic() - start_time
    proxy.bytes_per_second = UNLIMITED_BYTES_PER_SECOND

    assert process.wait(120) == 0
    assert upload_seconds > 60
    assert len(find_log_entries("Update")) == 1
    assert_matches_simulation(tmp_path / "run", "facial", data_paths, settings)


def test_centre_of_another_version_and_its_coordinator_name_both_versions(consortium, tmp_path):
    shutil.copytree(Path(fedasd.__file__).parent, tmp_path / "fedasd")
    init_path = tmp_path / "fedasd/__init__.py"
    init_path.write_text(init_path.read_text().replace(fedasd.__version__, "99.0"))
    consortium.kill_process("b")
    with (consortium.directory / "b.log").open("w") as log_file:
        command = [*FEDASD_COMMAND, "centre", "serve", consortium.directory / "b"]
        consortium.processes["b"] = subprocess.Popen(command, cwd=tmp_path, stderr=log_file)
    expected_error = f"runs fedasd 99.0, and the coordinator runs {fedasd.__version__}. Install"
    wait_until(lambda: expected_error in consortium.read_service_log("b"))
    exit_status, output = consortium.run_study("behavioral", tmp_path / "run")
    assert exit_status == 1
    assert expected_error in output


def test_terminated_centre_goes_offline_at_once(consortium):
    consortium.processes["b"].terminate()
    assert consortium.processes["b"].wait(10) == 0
    assert not consortium.coordinator.get_connection_status()["b"]


def test_renewed_certificate_adds_a_host_and_stays_trusted(consortium):
    def count_server_starts():
        return consortium.read_service_log(COORDINATOR).count("Serving")

    start_count = count_server_starts()
    output = run_coordinator_command(consortium, "certify", "--host", "hub.example.org")
    assert "remains valid" in output
    wait_until(lambda: count_server_starts() > start_count)
    wait_until(lambda: not get_failed_checks(consortium.directory / "a"))
    certificate = (consortium.coordinator.directory / "server.pem").read_text()
    assert b"hub.example.org" in ssl.PEM_cert_to_DER_cert(certificate)


def test_external_certificate_requires_its_key_and_a_new_ca_file(consortium, tmp_path):
    certificates.create_authority(tmp_path)
    certificates.issue_certificate(tmp_path, [])
    options = "--certificate", tmp_path / "server.pem", "--key"
    _, output = consortium.run_command(
        "coordinator", "certify", consortium.coordinator.directory, *options, tmp_path / "ca.key"
    )
    assert "not a PEM certificate and its key" in output

    centre_directory = consortium.directory / "a"
    consortium.kill_process("a")
    run_coordinator_command(consortium, "certify", *options, tmp_path / "server.key")
    wait_until(lambda: "certificate" in get_failed_checks(centre_directory))
    shutil.copy(tmp_path / "ca.pem", centre_directory)
    wait_until(lambda: not get_failed_checks(centre_directory))
