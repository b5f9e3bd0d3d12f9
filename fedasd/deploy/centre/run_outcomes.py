"""The outcome of each run at a centre, and the handling of the coordinator's `Outcome` message."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from fedasd.deploy.centre import approvals
from fedasd.deploy.centre.ledger import Decision
from fedasd.deploy.centre.run_paths import get_run_directory, is_run_closed
from fedasd.deploy.centre.session_cache import SessionCache
from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.outcome import (
    CANCELLED,
    FINISHED,
    MAX_REASON_LENGTH,
    OPEN,
    PAUSED,
    STOPPED,
    Outcome,
)
from fedasd.deploy.proposal import load_proposals
from fedasd.deploy.transport.control_messages import ControlMessage
from fedasd.errors import FedasdError, RequestRejectedError, escape_control_characters
from fedasd.storage import write_atomically

OUTCOME_FILE = "outcome.json"  # in a run directory: the latest outcome from the coordinator
COORDINATOR_ACTOR = "the coordinator"  # `Decision.who` for a cancelled proposal


def load_run_outcome(centre_directory: Path, run_id: str) -> Outcome:
    """Return the outcome of `run_id`, which may be any value from the message log."""
    try:
        run_directory = get_run_directory(centre_directory, run_id)
    except RequestRejectedError as error:
        return Outcome(STOPPED, str(error))
    if not run_directory.exists():
        return Outcome(STOPPED, "the centre did not accept it.")
    path = run_directory / OUTCOME_FILE
    received = Outcome(**json.loads(path.read_bytes())) if path.exists() else Outcome(OPEN)
    try:
        approvals.require_open_run(run_directory)
    except RequestRejectedError as error:
        if received.is_closed:
            return received
        is_finished = str(error) == approvals.RUN_FINISHED_MESSAGE
        return Outcome(FINISHED) if is_finished else Outcome(STOPPED, str(error))
    return received


def apply_outcome(store: CentreStore, message: ControlMessage) -> Outcome:
    """Apply the coordinator's outcome of a run or of a proposal, and return the centre's own."""
    state, reason = message["state"], escape_control_characters(message["reason"])
    if state not in (OPEN, PAUSED, STOPPED, CANCELLED):
        raise RequestRejectedError("the Outcome message has an unknown state.")
    outcome = Outcome(state, reason[:MAX_REASON_LENGTH])
    if message["run"]:
        _apply_run_outcome(get_run_directory(store.directory, message["run"]), outcome)
        return load_run_outcome(store.directory, message["run"])
    _cancel_proposal(store, message["proposal"], outcome.reason)
    return outcome


def recheck_paused_run(sessions: SessionCache, message: ControlMessage) -> None:
    """Close a paused run whose approval no longer covers the data, as its next query would."""
    if message["state"] != PAUSED or not message["run"]:
        return
    if approvals.load_run_approval(get_run_directory(sessions.centre_directory, message["run"])):
        with suppress(FedasdError):  # the reply reports only whether the run is now closed
            sessions.open_session(message["run"], message["study"])


def _apply_run_outcome(run_directory: Path, outcome: Outcome) -> None:
    """Store `outcome`, and close the run if it says so. A closed run keeps its first outcome."""
    if is_run_closed(run_directory):
        return
    # An unknown run is recorded too, so that a delayed preflight cannot open it once it is closed.
    run_directory.mkdir(parents=True, exist_ok=True)
    content = json.dumps(asdict(outcome)).encode()
    write_atomically(run_directory / OUTCOME_FILE, content, durable=True)
    if outcome.is_closed:
        approvals.close_run(run_directory, f"this run was {outcome.state}. Start a new run.")


def _cancel_proposal(store: CentreStore, proposal_id: str, reason: str) -> None:
    """Close the proposal's runs and delete its approval. A repeated call records nothing."""
    proposal = load_proposals(store.directory).get(proposal_id)
    if proposal is None or store.approvals.get_status(proposal.id).state == CANCELLED:
        return
    for run_directory in store.approvals.list_open_runs():
        approval = approvals.load_run_approval(run_directory)
        if approval and approval.subject == proposal.id:
            _apply_run_outcome(run_directory, Outcome(CANCELLED, reason))
    decision = Decision(COORDINATOR_ACTOR, CANCELLED, proposal.id, proposal.title, reason)
    store.approvals.withdraw_approval(decision)
