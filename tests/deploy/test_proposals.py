"""Approval decisions, their audit history, and the local report, with in-process centres."""

import json
import os
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest
from typer.testing import CliRunner

from fedasd import FedasdError
from fedasd.cli import app
from fedasd.deploy.centre import approvals
from fedasd.deploy.centre.message_handler import CentreMessageHandler
from fedasd.deploy.centre.overlapping_runs import store_member_names
from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.coordinator.proposals import build_deployment_plan, create_proposal
from fedasd.deploy.coordinator.runner import close_run, deliver_models
from fedasd.deploy.deployed_study import load_deployed_sweep
from fedasd.deploy.proposal import Proposal
from fedasd.deploy.transport import control_messages
from fedasd.errors import RequestRejectedError
from fedasd.plugins import Plugins
from fedasd.runs.progress import Progress
from fedasd.runs.sweep import run_sweep
from fedasd.runs.writer import RunWriter
from fedasd.statistics.census import CohortCounts
from fedasd.study.files import list_built_in_studies
from tests.deploy.centre_data import delete_last_row
from tests.deploy.direct import (
    OTHER_RUN_ID,
    RUN_ID,
    connect_centres,
    load_study,
    open_unchecked_session,
    send_control_message,
    send_query,
)

EXACT, PRIVATE = {"training.method": "exact"}, {"privacy.epsilon": 4}


@pytest.fixture
def consortium(consortium):
    """Return a consortium whose centres allow exact sums and have no [[accept]] entry."""
    for name in consortium.centre_names:
        path = consortium.directory / name / "centre.toml"
        path.write_text(
            path.read_text().replace("allow_exact_sums = false", "allow_exact_sums = true")
        )
    return consortium


def run_centre_command(consortium, command, *arguments, centre_name="a", stdin=None):
    """Run `fedasd centre COMMAND` in this process, and return its output."""
    command_line = ["centre", command, consortium.directory / centre_name, *arguments]
    result = CliRunner().invoke(app, list(map(str, command_line)), stdin, catch_exceptions=False)
    return result.output


def send_proposal(consortium, proposal, centre_name="a"):
    """Send `proposal` to a centre, and return its state and the steward's reason."""
    reply = send_control_message(
        consortium, centre_name, kind=control_messages.PROPOSE, proposal=proposal.model_dump_json()
    )
    return approvals.ApprovalStatus(reply["standing"], reply["reason"])


def propose_study(consortium, settings=EXACT, proposer="the lead", purpose="To screen"):
    """Create a proposal of `behavioral`, and send it to every centre."""
    server, sweep = consortium.coordinator, load_deployed_sweep("behavioral", settings)
    proposal = create_proposal(
        server, sweep, server.load_cards(), proposer=proposer, purpose=purpose
    )
    for name in consortium.centre_names:
        send_proposal(consortium, proposal, name)
    return proposal


def propose_and_approve(consortium, *approve_options):
    """Propose the exact study, and approve it at centre a."""
    proposal = propose_study(consortium)
    run_centre_command(consortium, "approve", proposal.id, "--yes", *approve_options)
    return proposal


def edit_proposal(proposal, **fields):
    return Proposal.from_json(json.dumps(proposal.model_dump(mode="json") | fields))


def send_census(consortium, proposal, run_id=RUN_ID, study=None):
    study = study or proposal.to_sweep(Plugins()).points[0]
    return send_query(consortium, CohortCounts(), study, run_id, proposal=proposal.id)


def approve_and_connect(consortium, proposal):
    """Approve `proposal` at every centre and run its preflight. Return the sweep and connection."""
    for name in consortium.centre_names:
        run_centre_command(consortium, "approve", proposal.id, "--yes", centre_name=name)
    plan = build_deployment_plan(consortium.coordinator, proposal, Plugins())
    return plan.sweep, connect_centres(consortium.directory, plan.sweep.points[0], plan=plan)


def test_approve_shows_the_study_and_the_changes_since_the_last_approval(consortium):
    proposal = propose_study(consortium, PRIVATE)
    output = run_centre_command(consortium, "approve", "--by", "the steward", stdin="y\n")
    for expected in (
        "the lead",
        "To screen",
        "Centres: a, b, c",
        "A1, A2",
        "People or families: 107",
        "LinearMoments",
        "costs ε = 4.00",
    ):
        assert expected in output
    assert send_proposal(consortium, proposal).state == "approved"

    propose_study(consortium, {"privacy.epsilon": 2, "data.features": ["A1", "A2"]})
    output = run_centre_command(consortium, "approve", stdin="n\n")
    assert "privacy.epsilon from 4.0 to 2.0" in output
    history = run_centre_command(consortium, "history")
    assert f"the steward approved behavioral ({proposal.id})" in history


def test_yes_option_does_not_approve_an_unnamed_proposal(consortium):
    proposal = propose_study(consortium)
    with pytest.raises(FedasdError, match="nothing to approve"):
        run_centre_command(consortium, "approve", "--yes")
    with pytest.raises(RequestRejectedError, match="not approved"):
        send_census(consortium, proposal)


@pytest.mark.parametrize("command", ["decline", "revoke"])
def test_withdrawal_blocks_a_pending_proposal_and_closes_a_running_one(consortium, command):
    pending, running = propose_and_approve(consortium), propose_and_approve(consortium)
    assert send_census(consortium, running)
    run_centre_command(consortium, command, pending.id, "--reason", "no consent")
    assert send_proposal(consortium, pending) == (f"{command}d", "no consent")
    with pytest.raises(RequestRejectedError, match=f"{command}d"):
        send_census(consortium, pending, OTHER_RUN_ID)
    assert send_census(consortium, running)

    assert "no further replies" in run_centre_command(consortium, command, running.id)
    with pytest.raises(RequestRejectedError, match="revoked"):
        send_census(consortium, running)
    assert not (consortium.directory / "a/runs" / RUN_ID / "work").exists()


def test_revocation_applies_to_a_cached_session(consortium):
    proposal = propose_study(consortium)
    _, connection = approve_and_connect(consortium, proposal)
    run_centre_command(consortium, "revoke", proposal.id, centre_name="c")
    with pytest.raises(RequestRejectedError, match="revoked"):
        open_unchecked_session(connection)(CohortCounts())


def test_approval_expires_before_and_during_a_run(consortium, monkeypatch):
    pending = propose_and_approve(consortium, "--days", 2)
    running = propose_and_approve(consortium, "--days", 2)
    assert send_census(consortium, running)

    class FutureDatetime(datetime):
        @classmethod
        def now(cls, timezone):
            return datetime.now(UTC) + timedelta(days=3)

    monkeypatch.setattr(approvals, "datetime", FutureDatetime)
    for proposal, run_id in ((running, RUN_ID), (pending, OTHER_RUN_ID)):
        with pytest.raises(RequestRejectedError, match="expired"):
            send_census(consortium, proposal, run_id)
    assert send_proposal(consortium, pending).state == "expired"


def test_proposal_edited_after_approval_is_rejected(consortium):
    proposal = propose_and_approve(consortium)
    other_study = load_study(EXACT | {"data.features": ["A1"]})
    with pytest.raises(RequestRejectedError, match="differs from the one that was proposed"):
        send_census(consortium, proposal, study=other_study)
    for fields in ({"purpose": "To sell"}, {"points": [other_study.model_dump(mode="json")]}):
        edited = edit_proposal(proposal, **fields)
        assert send_proposal(consortium, edited).state == "waiting"
        with pytest.raises(RequestRejectedError, match="not approved"):
            send_census(consortium, edited)


def test_control_characters_in_a_proposal_are_escaped(consortium):
    text = "\x1b[2J\x1b]0;x\x07\r\nBudget now: fine\u202e$(touch x)"
    propose_study(consortium, EXACT | {"data.caution": text}, proposer=text, purpose=text)
    output = (
        run_centre_command(consortium, "approve", stdin="y\n")
        + run_centre_command(consortium, "proposals")
        + run_centre_command(consortium, "history")
    )
    assert "touch x" in output
    assert not set("\x1b\x07\r\u202e") & set(output)
    assert "\nBudget now: fine" not in output


def test_proposal_cannot_select_a_path_or_plugin_or_disable_masking(consortium):
    proposal = propose_study(consortium)
    (point,) = proposal.points
    for fields in ({"title": "../../x"}, {"dataset": {"path": "../b.csv"}}):
        with pytest.raises(RequestRejectedError, match="malformed"):
            edit_proposal(proposal, **fields)
    for fields, expected_error in (
        ({"points": [point | {"analysis": {"kind": "class_means"}}]}, "`plugins` setting"),
        ({"points": [point | {"privacy": {"masking": False}}]}, "privacy.masking=true"),
        ({"data": "../b.csv"}, "no data set named"),
    ):
        edited = edit_proposal(proposal, **fields)
        send_proposal(consortium, edited)
        with pytest.raises(FedasdError, match=expected_error):
            run_centre_command(consortium, "approve", edited.id, "--yes")


def test_rekey_invalidates_a_proposal_and_keeps_the_ledger(consortium):
    proposal = propose_and_approve(consortium)
    run_centre_command(consortium, "rekey")
    consortium.coordinator.admit_centres([consortium.directory / "a/a.card"], replace=True)
    with pytest.raises(RequestRejectedError, match="card for a differs"):
        send_census(consortium, proposal)
    assert "approved behavioral" in run_centre_command(consortium, "history")


def test_idle_run_is_deleted_after_keep_days(consortium):
    proposal = propose_and_approve(consortium)
    send_census(consortium, proposal)
    work_directory = consortium.directory / "a/runs" / RUN_ID / "work"
    for idle_days, should_exist in ((29, True), (31, False)):
        os.utime(work_directory, (0, (datetime.now() - timedelta(idle_days)).timestamp()))
        CentreMessageHandler(consortium.directory / "a").run_maintenance()
        assert work_directory.exists() == should_exist
    with pytest.raises(RequestRejectedError, match="30 days without a query"):
        send_census(consortium, proposal)


def send_outcome(consortium, state, run_id=RUN_ID, proposal_id=None):
    """Send the coordinator's outcome to centre a, and return the state in its reply."""
    fields = {"run": run_id, "proposal": proposal_id, "state": state, "reason": "a reason"}
    fields["study"] = load_study(EXACT).digest
    return send_control_message(consortium, kind=control_messages.OUTCOME, **fields)["state"]


def test_cancelled_proposal_loses_its_approval(consortium):
    proposal = propose_and_approve(consortium)
    for _ in range(2):
        send_outcome(consortium, "cancelled", None, proposal.id)
    assert send_proposal(consortium, proposal) == ("cancelled", "a reason")
    assert run_centre_command(consortium, "history").count("the coordinator cancelled") == 1
    with pytest.raises(RequestRejectedError):
        send_census(consortium, proposal)


def test_preflight_that_arrives_after_the_cancellation_is_rejected(consortium):
    proposal = propose_and_approve(consortium)
    send_outcome(consortium, "cancelled")
    with pytest.raises(RequestRejectedError, match="was cancelled"):
        send_census(consortium, proposal)


def test_paused_run_is_closed_once_its_data_changes(consortium):
    send_census(consortium, propose_and_approve(consortium))
    delete_last_row(consortium.data_paths["a"])
    assert send_outcome(consortium, "paused") == "stopped"
    assert not (consortium.directory / "a/runs" / RUN_ID / "work").exists()


def test_closed_run_keeps_its_first_outcome(consortium):
    proposal = propose_and_approve(consortium)
    send_census(consortium, proposal)
    assert send_outcome(consortium, "paused") == "paused"
    run_centre_command(consortium, "revoke", proposal.id)
    assert {send_outcome(consortium, state) for state in ("open", "cancelled")} == {"stopped"}


@pytest.mark.parametrize(
    ("earlier_names", "settings", "expected_warning"),
    [
        ("abcd", EXACT, "reveals the exact total of d,"),
        ("abd", EXACT, "reveals the exact total of c and d,"),
        ("abcd", PRIVATE, "gives that of d with noise"),
        ("abc", EXACT, None),
        ("abcdef", EXACT, None),
    ],
)
def test_approve_warns_if_an_earlier_run_differs_by_one_or_two_centres(
    consortium, earlier_names, settings, expected_warning
):
    send_census(consortium, propose_and_approve(consortium))
    store_member_names(consortium.directory / "a/runs" / RUN_ID, earlier_names)
    proposal = propose_study(consortium, settings)
    output = run_centre_command(consortium, "approve", proposal.id, "--yes")
    assert expected_warning in output if expected_warning else "Subtracting" not in output


def test_accept_entry_is_approved_by_a_path_from_the_working_directory(consortium, monkeypatch):
    (consortium.directory / "a/my study.toml").write_text("[privacy]\nepsilon = 1\n")
    consortium.accept_study("my study.toml", consortium.data_paths, approve=False)
    monkeypatch.chdir(consortium.directory)
    output = run_centre_command(consortium, "approve", "a/my study.toml", "--yes")
    assert "Approved one run of my study" in output


def test_accept_entry_is_revoked_by_its_study_name(consortium):
    consortium.accept_study("behavioral", consortium.data_paths, EXACT)
    assert send_query(consortium, CohortCounts(), load_study(EXACT))
    assert "no further replies" in run_centre_command(consortium, "revoke", "behavioral")
    with pytest.raises(RequestRejectedError, match="revoked"):
        send_query(consortium, CohortCounts(), load_study(EXACT))


@pytest.mark.parametrize("settings", [{}, PRIVATE])
def test_accept_proposal_has_the_point_digests_that_the_coordinator_sends(settings, consortium):
    for study in list_built_in_studies():
        consortium.accept_study(study, {"a": "unused"}, settings, approve=False)
        store = CentreStore(consortium.directory / "a")
        request = store.resolve_proposal(store.build_accept_proposal(store.settings.accept[0]))
        expected_digests = [point.digest for point in load_deployed_sweep(study, settings).points]
        assert [point.digest for point in request.sweep.points] == expected_digests


def run_and_read_reports(consortium, settings):
    """Run a proposal to completion, and return the local reports of centres a and c as HTML."""
    sweep, connection = approve_and_connect(consortium, propose_study(consortium, settings))
    with RunWriter(consortium.directory / "run", sweep, []).lock_directory() as writer:
        run_sweep(sweep, lambda study: connection, writer, Progress())
        deliver_models(connection.federation, sweep, writer)
        close_run(connection.federation, sweep, writer.build_record())
    reports = {}
    for name in "ac":
        centre_directory = consortium.directory / name
        CentreMessageHandler(centre_directory).run_maintenance()
        assert not list(centre_directory.glob("runs/*/work"))
        (report_path,) = centre_directory.glob("results/*/report.html")
        reports[name] = report_path.read_text()
    return reports


def test_private_local_report_warns_of_reversed_labels_and_mismatched_units(consortium):
    path = consortium.data_paths["c"]
    frame = pd.read_csv(path)
    frame.assign(**{"class": 1 - frame["class"], "age": frame.age / 100}).to_csv(path, index=False)
    settings = {"privacy.epsilon": 8, "data.features": ["A*", "age"], "data.age_unit": "years"}
    settings["data.ranges"] = {"A*": [0, 1], "age": [0, 100]}
    reports = run_and_read_reports(consortium, settings)
    for report in reports.values():
        assert "Trained across 3 centres" in report
        assert "Local model" in report
    for warning in ("the label may be reversed", "values of age lie far"):
        assert warning in reports["c"]
        assert warning not in reports["a"]
    assert "cannot compare the centres" in reports["a"]


def test_history_names_a_run_with_exact_sums(consortium):
    settings = EXACT | {"evaluation.folds": 2, "training.penalty": 1}
    assert "Local model" in run_and_read_reports(consortium, settings)["a"]
    assert "exact sums, which no ε covers" in run_centre_command(consortium, "history")


@pytest.mark.parametrize(
    ("settings", "query_count"),
    [({}, "LinearMoments x1"), ({"privacy.steps": 3}, "ClippedGradient x3")],
)
def test_local_report_of_a_private_run_has_metrics_at_no_extra_cost(
    settings, query_count, consortium
):
    report = run_and_read_reports(consortium, PRIVATE | settings)["a"]
    assert "Federated model" in report
    assert "rows that were tested here" in report
    history = run_centre_command(consortium, "history")
    for expected in (query_count, "ε = 4.00;", "4.00 spent"):
        assert expected in history
