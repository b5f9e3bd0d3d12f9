"""Approvals and the lifecycle of the runs that they authorise.

Every decision is a ledger row. An approval is also a file in `approvals/`, which the first run to
use it moves into its own directory, so that no second run can use it.
"""

import shutil
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from fedasd.deploy.centre.ledger import Decision, Ledger
from fedasd.deploy.centre.migrations import migrate_approval
from fedasd.deploy.centre.run_paths import (
    APPROVAL_FILE,
    CLOSED_FILE,
    RUNS_DIRECTORY,
    WORK_DIRECTORY,
    is_run_closed,
)
from fedasd.errors import RequestRejectedError
from fedasd.storage import sync_directory, write_atomically
from fedasd.study import Settings

DEFAULT_VALIDITY_DAYS = 30
SYSTEM_ACTOR = "fedasd"  # `Decision.who` for automatic decisions
RUN_FINISHED_MESSAGE = "this run has finished. Start a new run with another --out."

# Values of `Decision.action`, which the ledger stores.
APPROVED, DECLINED, REVOKED, USED, CLOSED = "approved", "declined", "revoked", "used", "closed"
# States that are derived and never stored.
WAITING, EXPIRED = "waiting", "expired"


class Approval(Settings):
    """Authorisation for one run, valid while `fingerprint` matches and `expires` has not passed."""

    fingerprint: str
    subject: str = ""  # the proposal id
    expires: datetime | None = None
    data: str | None = None  # the name of the data set that was selected for the proposal

    @classmethod
    def from_file(cls, path: Path) -> "Approval | None":
        """Read an approval of any format. Return None if `path` does not exist."""
        if not path.exists():
            return None
        return cls.model_validate_json(migrate_approval(path.read_text(), path.name))

    @property
    def has_expired(self) -> bool:
        """Whether `expires` has passed."""
        return self.expires is not None and datetime.now(UTC) > self.expires


class ApprovalStatus(NamedTuple):
    """The state of a proposal at one centre."""

    state: str  # WAITING, APPROVED, EXPIRED, DECLINED, REVOKED or USED
    reason: str = ""  # the steward's --reason for declining or revoking


@dataclass(frozen=True)
class ApprovalStore:
    """The approvals in one centre directory."""

    centre_directory: Path
    ledger: Ledger

    def load_pending(self, proposal_id: str) -> Approval | None:
        """Load the approval of `proposal_id` that is not yet bound to a run, if there is one."""
        return Approval.from_file(self._get_pending_path(proposal_id))

    def grant_approval(self, approval: Approval, decision: Decision) -> None:
        """Record `decision` and then write `approval`, so a crash leaves no unrecorded approval."""
        self.ledger.record_decision(decision)
        self._write_pending(approval.subject, approval)

    def withdraw_approval(self, decision: Decision) -> int:
        """Record a decline or a revocation, close the affected runs, and return their count."""
        self.ledger.record_decision(decision)
        self._get_pending_path(decision.subject).unlink(missing_ok=True)
        affected_runs = [
            run_directory
            for run_directory in self.list_open_runs()
            if (approval := load_run_approval(run_directory))
            and approval.subject == decision.subject
        ]
        for run_directory in affected_runs:
            close_run(run_directory, "the approval was revoked.")
        return len(affected_runs)

    def bind_to_run(self, proposal_id: str, title: str, run_directory: Path) -> None:
        """Move the pending approval of `proposal_id` into `run_directory`."""
        approval = self.load_pending(proposal_id)
        if approval is None:
            raise RequestRejectedError("the approval no longer exists (`fedasd centre approve`).")
        # Persist the migrated form: a format 1 file would lose its subject when it is renamed.
        self._write_pending(proposal_id, approval)
        self.ledger.record_decision(
            Decision(SYSTEM_ACTOR, USED, proposal_id, title, run_directory.name)
        )
        self._get_pending_path(proposal_id).replace(run_directory / APPROVAL_FILE)
        sync_directory(run_directory)

    def get_status(self, proposal_id: str) -> ApprovalStatus:
        """Derive the status from the pending approval, or else from the latest decision."""
        if approval := self.load_pending(proposal_id):
            return ApprovalStatus(EXPIRED if approval.has_expired else APPROVED)
        decisions = [
            decision
            for decision in self.ledger.list_decisions()
            if decision.subject == proposal_id and decision.action != CLOSED
        ]
        if not decisions or decisions[-1].action == APPROVED:
            return ApprovalStatus(WAITING)
        latest = decisions[-1]
        return ApprovalStatus(latest.action, "" if latest.action == USED else latest.remark)

    def list_open_runs(self) -> list[Path]:
        """List the run directories that still contain person-level state."""
        work_directories = (self.centre_directory / RUNS_DIRECTORY).glob(f"*/{WORK_DIRECTORY}")
        return sorted(path.parent for path in work_directories)

    def close_idle_runs(self, max_idle_days: float) -> None:
        """Close each run whose work directory has not been modified for `max_idle_days`."""
        for run_directory in self.list_open_runs():
            modified = datetime.fromtimestamp((run_directory / WORK_DIRECTORY).stat().st_mtime, UTC)
            if datetime.now(UTC) - modified > timedelta(max_idle_days):
                self.ledger.record_decision(
                    Decision(SYSTEM_ACTOR, CLOSED, "", "an idle run", run_directory.name)
                )
                close_run(
                    run_directory,
                    f"this run was closed after {max_idle_days:g} days without a query "
                    "(keep_days).",
                )

    def _get_pending_path(self, proposal_id: str) -> Path:
        return self.centre_directory / "approvals" / proposal_id

    def _write_pending(self, proposal_id: str, approval: Approval) -> None:
        path = self._get_pending_path(proposal_id)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, approval.model_dump_json().encode(), durable=True)


def load_run_approval(run_directory: Path) -> Approval | None:
    """Load the approval that is bound to a run, if there is one."""
    return Approval.from_file(run_directory / APPROVAL_FILE)


def close_run(run_directory: Path, reason: str, keep_work: bool = False) -> None:
    """Mark a run as closed, and delete its replies, keys and scores unless `keep_work` is set.

    Later messages of the run are rejected with the first `reason` that was stored.
    """
    if not is_run_closed(run_directory):
        write_atomically(run_directory / CLOSED_FILE, reason.encode(), durable=True)
    if not keep_work:
        shutil.rmtree(run_directory / WORK_DIRECTORY, ignore_errors=True)


def require_open_run(run_directory: Path) -> None:
    """Raise `RequestRejectedError` if the run is closed or its approval has expired."""
    if is_run_closed(run_directory):
        reason = (run_directory / CLOSED_FILE).read_text()
        raise RequestRejectedError(reason or RUN_FINISHED_MESSAGE)
    if (approval := load_run_approval(run_directory)) and approval.has_expired:
        raise RequestRejectedError("the approval has expired. Start a new run with new approvals.")
