"""The layout of a run's directory at a centre."""

import re
from pathlib import Path

from fedasd.errors import RequestRejectedError

RUNS_DIRECTORY = "runs"
# Entries of a run directory. All person-level state is under WORK_DIRECTORY.
WORK_DIRECTORY, APPROVAL_FILE, CLOSED_FILE = "work", "approval", "closed"


def get_run_directory(centre_directory: Path, run_id: str) -> Path:
    """Validate the untrusted `run_id`, and return the path of its directory."""
    if not re.fullmatch("[0-9a-f]{32}", run_id):
        raise RequestRejectedError("the run id is malformed: expected 32 hexadecimal digits.")
    return centre_directory / RUNS_DIRECTORY / run_id


def is_run_closed(run_directory: Path) -> bool:
    """Return whether the run has been closed, after which it receives no replies."""
    return (run_directory / CLOSED_FILE).exists()
