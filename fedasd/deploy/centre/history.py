"""The audit history of a centre, assembled from its ledger and its message log."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from fedasd.deploy.centre.approvals import USED
from fedasd.deploy.centre.message_log import read_log_entries
from fedasd.deploy.centre.run_outcomes import load_run_outcome
from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.outcome import Outcome

RESULTS_DIRECTORY = "results"
PERSON_TABLE_FILE = "persons.csv"  # personal data: an analysis's values for each of the rows


@dataclass
class RunHistory:
    """A summary of the messages that a centre received in one run."""

    run_id: str
    start_time: str
    outcome: Outcome
    end_time: str = ""
    title: str = ""
    proposal_id: str = ""  # empty if the run used no approval
    report_path: Path | None = None  # the centre's local report
    cost: float | None = None  # None if the run has no private charge
    reply_counts: Counter[str] = field(default_factory=Counter)  # by query name, without resends
    bytes_sent: int = 0
    rejection_counts: Counter[str] = field(default_factory=Counter)  # by reason

    @property
    def is_exact(self) -> bool:
        """Whether the run released sums without noise."""
        return bool(self.reply_counts) and self.cost is None

    @property
    def table_paths(self) -> list[Path]:
        """The shared tables beside the report."""
        paths = self.report_path.parent.glob("*.csv") if self.report_path else ()
        return sorted(path for path in paths if path.name != PERSON_TABLE_FILE)


def load_run_history(store: CentreStore) -> list[RunHistory]:
    """Summarise each run in the message log, oldest first."""
    runs: dict[str, RunHistory] = {}
    for entry in read_log_entries(store.directory):
        if not entry.get("run"):
            continue
        run_id = str(entry["run"])
        if run_id not in runs:
            outcome = load_run_outcome(store.directory, run_id)
            runs[run_id] = RunHistory(run_id, entry["time"], outcome)
        run = runs[run_id]
        run.end_time = entry["time"]
        run.bytes_sent += entry.get("answer_bytes", 0)
        if "refused" in entry:
            run.rejection_counts[entry["refused"]] += 1
        elif "digest" in entry and not entry.get("resent"):
            run.reply_counts[entry["kind"]] += 1

    decisions = store.ledger.list_decisions()
    # The remark of a USED decision is the run id.
    uses = {decision.remark: decision for decision in decisions if decision.action == USED}
    costs = store.ledger.get_run_costs()
    for run_id, run in runs.items():
        run.title = "approved" if run.reply_counts else "not approved"
        if use := uses.get(run_id):
            run.title, run.proposal_id = use.title, use.subject
        run.report_path = _find_report(store.directory, run_id) if run.reply_counts else None
        run.cost = costs.get(run_id)
    return list(runs.values())


def _find_report(centre_directory: Path, run_id: str) -> Path | None:
    """Find the report in the directory that `CentreSession.output_name` names."""
    pattern = f"{RESULTS_DIRECTORY}/*-{run_id[:8]}/report.html"
    return min(centre_directory.glob(pattern), default=None)
