"""What a centre does between messages: write local reports, and delete the state of ended runs."""

import json
import logging
from pathlib import Path

from fedasd.deploy.centre import approvals
from fedasd.deploy.centre.policy_history import record_policy_changes
from fedasd.deploy.centre.run_paths import WORK_DIRECTORY, is_run_closed
from fedasd.deploy.centre.session import CentreSession
from fedasd.deploy.centre.store import CentreStore
from fedasd.errors import escape_control_characters

SHARED_RESULTS_FILE = "shared-results.json"  # in a work directory, from the `Close` message
logger = logging.getLogger("fedasd.centre")


def maintain_centre(centre_directory: Path) -> None:
    """Write the local reports of closed runs, and delete the state of closed and idle runs."""
    store = CentreStore(centre_directory)
    for run_directory in store.approvals.list_open_runs():
        if is_run_closed(run_directory):
            _write_report(centre_directory, run_directory)
            approvals.close_run(run_directory, approvals.RUN_FINISHED_MESSAGE)
    store.approvals.close_idle_runs(store.settings.keep_days)
    record_policy_changes(store)


def _write_report(centre_directory: Path, run_directory: Path) -> None:
    """Write the local report. Errors depend on the data, so they are only logged."""
    results_path = run_directory / WORK_DIRECTORY / SHARED_RESULTS_FILE
    if not results_path.exists():
        return
    try:
        from fedasd.deploy.centre.local_report import write_local_report

        results = json.loads(results_path.read_bytes())
        session = CentreSession.open_run(centre_directory, run_directory.name, results["study"])
        report_path = write_local_report(session, results["record"])
        logger.info("Wrote the local report: %s", report_path)
    except Exception as error:
        reason = escape_control_characters(str(error))
        logger.error("Failed to write the local report: %s", reason)
