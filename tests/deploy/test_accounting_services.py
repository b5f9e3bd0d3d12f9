"""Consent, reservations and ledger repair, with a SuperLink, nginx and centres as subprocesses.

A run that a test interrupts at an exact query is driven from the test's own process.
"""

import shutil
from itertools import count

import pytest

from fedasd import FedasdError
from fedasd.deploy.centre.ledger import LEDGER_FILE
from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.coordinator.proposals import create_proposal, poll_proposal_statuses
from fedasd.deploy.coordinator.runner import DeploymentPlan, run_deployment
from fedasd.deploy.deployed_study import load_deployed_sweep
from fedasd.deploy.transport.control_messages import is_control_message
from fedasd.federation.aggregation import Federation
from fedasd.federation.privacy.accounting import convert_cost_to_epsilon, convert_epsilon_to_cost
from tests.consortium import Consortium
from tests.deploy.centre_data import CENTRE_NAMES, delete_last_row
from tests.deploy.direct import edit_settings
from tests.deploy.test_deployment import requires_nginx
from tests.support import invoke_cli, run_cli

# Flower's bundle builder uses a deprecated pattern class of pathspec.
pytestmark = [requires_nginx, pytest.mark.filterwarnings("ignore:GitWildMatchPattern")]
SWEEP = load_deployed_sweep("behavioral", {"privacy.epsilon": 2})
RUN_COST = convert_epsilon_to_cost(2, 1e-5)


@pytest.fixture(scope="module")
def running_consortium(centre_table_paths, tmp_path_factory):
    directory = tmp_path_factory.mktemp("consortium")
    data_paths = {name: directory / f"{name}.csv" for name in CENTRE_NAMES}
    with Consortium(directory, CENTRE_NAMES, data_paths) as consortium:
        yield consortium


@pytest.fixture
def consortium(running_consortium, centre_table_paths):
    """Return the running consortium, with the original tables and an ample budget."""
    for name, path in centre_table_paths.items():
        shutil.copy(path, running_consortium.data_paths[name])
        edit_settings(running_consortium, name, privacy_budget=50)
    return running_consortium


def propose_and_approve(consortium):
    coordinator = consortium.coordinator
    proposal = create_proposal(
        coordinator, SWEEP, coordinator.load_cards(), proposer="A lead", purpose="A test"
    )
    for name in CENTRE_NAMES:
        store = CentreStore(consortium.directory / name)
        proposal.write_file(store.directory)
        store.approve_study(store.prepare_study(store.resolve_proposal(proposal)), "steward")
    return proposal


def run_proposal(consortium, proposal, output_directory):
    plan = DeploymentPlan(SWEEP, consortium.coordinator.load_cards(), proposal.id)
    return run_deployment(consortium.coordinator, plan, output_directory, 60, write_report=False)


def call_before_third_query(monkeypatch, callback):
    broadcast_message, query_numbers = Federation.broadcast_message, count(1)

    def call_and_broadcast(federation, content, *args, **kwargs):
        if not is_control_message(content) and next(query_numbers) == 3:
            callback()
        return broadcast_message(federation, content, *args, **kwargs)

    monkeypatch.setattr(Federation, "broadcast_message", call_and_broadcast)


def get_balance(consortium, centre_name="b"):
    return CentreStore(consortium.directory / centre_name).ledger.get_balance()


@pytest.mark.parametrize("change", ["data", "budget"])
def test_change_during_a_run_stops_it_at_the_next_query(change, consortium, tmp_path, monkeypatch):
    spent_costs = []

    def change_centre():
        spent_costs.append(get_balance(consortium).spent)
        if change == "data":
            delete_last_row(consortium.data_paths["b"])
        else:
            edit_settings(consortium, "b", privacy_budget=0.5)

    call_before_third_query(monkeypatch, change_centre)
    expected_error = "changed during this run" if change == "data" else "privacy_budget"
    with pytest.raises(FedasdError, match=f"b stopped the study: .*{expected_error}"):
        run_proposal(consortium, propose_and_approve(consortium), tmp_path / "run")
    assert [get_balance(consortium).spent] == spent_costs
    assert [get_balance(consortium, name).reserved for name in CENTRE_NAMES] == [0, 0, 0]


def test_proposal_is_outdated_after_the_data_changes(consortium):
    proposal = propose_and_approve(consortium)
    delete_last_row(consortium.data_paths["b"])
    statuses = poll_proposal_statuses(consortium.coordinator, [proposal])[proposal.id]
    assert statuses == {"a": "approved", "b": "outdated", "c": "approved"}


def test_second_run_pauses_uncharged_while_the_first_holds_the_budget(
    consortium, tmp_path, monkeypatch
):
    first, second = propose_and_approve(consortium), propose_and_approve(consortium)
    spent_cost = get_balance(consortium).spent
    budget = convert_cost_to_epsilon(spent_cost + 1.9 * RUN_COST, 1e-5)
    edit_settings(consortium, "b", privacy_budget=budget)

    def start_second_run():
        arguments = consortium.coordinator.directory, second.id, "--out", tmp_path / "second"
        assert "reserved for another run" in run_cli("coordinator", "run", *arguments).stderr
        assert "Reserved for behavioral" in invoke_cli(
            "centre", "status", consortium.directory / "b"
        )

    call_before_third_query(monkeypatch, start_second_run)
    run_proposal(consortium, first, tmp_path / "first")
    assert get_balance(consortium).spent - spent_cost == pytest.approx(RUN_COST, rel=0.05)

    edit_settings(consortium, "b", privacy_budget=50)
    assert not run_proposal(consortium, second, tmp_path / "second").results.empty


@pytest.mark.parametrize("loss", ["deleted ledger", "restored directory"])
def test_centre_stops_after_a_rollback_until_it_is_repaired(loss, consortium, tmp_path):
    directory = consortium.directory / "b"
    transient_files = shutil.ignore_patterns("work", "*-journal")  # the service may delete these
    backup_directory = shutil.copytree(directory, tmp_path / "backup", ignore=transient_files)
    run_proposal(consortium, propose_and_approve(consortium), tmp_path / "first")
    spent_cost = get_balance(consortium).spent
    if loss == "deleted ledger":
        (directory / LEDGER_FILE).unlink()
    else:
        consortium.kill_process("b")
        shutil.rmtree(directory)
        shutil.copytree(backup_directory, directory)
        consortium.start_service("b")

    proposal = propose_and_approve(consortium)
    with pytest.raises(FedasdError, match=r"b stopped the study: .*fedasd centre repair"):
        run_proposal(consortium, proposal, tmp_path / "second")
    assert "Restored the cost" in invoke_cli("centre", "repair", directory)
    assert get_balance(consortium).spent == pytest.approx(spent_cost)
    assert not run_proposal(consortium, proposal, tmp_path / "second").results.empty
