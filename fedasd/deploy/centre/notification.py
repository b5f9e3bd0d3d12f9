"""Run the steward's `on_proposal` command when a proposal arrives."""

import logging
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from fedasd.deploy.centre.store import CentreStore

COMMAND_TIMEOUT_SECONDS = 60.0
logger = logging.getLogger("fedasd.centre")


def notify_steward(store: CentreStore, proposal_id: str) -> None:
    """Start the `on_proposal` command, if any, with `proposal_id` as its last argument.

    This returns at once and never raises: a background thread logs any failure.
    """
    if store.settings.on_proposal:
        command = [*store.settings.on_proposal, proposal_id]
        threading.Thread(target=_run_command, args=(command, store.directory), daemon=True).start()


def _run_command(command: list[str], centre_directory: Path) -> None:
    try:
        # Windows would not look for a relative program in `cwd`.
        if (local_program := centre_directory.absolute() / command[0]).is_file():
            command = [str(local_program), *command[1:]]
        process = subprocess.Popen(command, cwd=centre_directory, stdin=subprocess.DEVNULL)
    except (OSError, ValueError) as error:
        logger.error("on_proposal: the command did not start (%s).", error)
        return
    try:
        if exit_status := process.wait(COMMAND_TIMEOUT_SECONDS):
            logger.error("on_proposal: the command exited with status %d.", exit_status)
    except subprocess.TimeoutExpired:
        _kill_process_tree(process)
        logger.error("on_proposal: the command was killed after %g s.", COMMAND_TIMEOUT_SECONDS)


def _kill_process_tree(process: subprocess.Popen) -> None:
    descendants = []
    with suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True)
    for member in (process, *descendants):
        with suppress(psutil.Error, OSError):
            member.kill()
    process.wait()
