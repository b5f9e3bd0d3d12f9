"""Delivery of each job's outcome to its centres, including those that come online later."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from flwr.app import RecordDict

from fedasd.deploy.coordinator.control import open_control_federation
from fedasd.deploy.coordinator.jobs import Job, JobStore
from fedasd.deploy.coordinator.reservations import relay_final_receipts
from fedasd.deploy.coordinator.server import CoordinatorServer
from fedasd.deploy.outcome import PAUSED, Outcome
from fedasd.deploy.receipts import ReceiptStore
from fedasd.deploy.transport import control_messages
from fedasd.errors import FedasdError, ResumableError
from fedasd.federation.aggregation import Federation

POLL_INTERVAL_SECONDS = 0.5
REPLY_TIMEOUT_SECONDS = 5.0
# Also how often a paused run is sent again, to detect that a centre has closed it meanwhile.
MAX_RETRY_INTERVAL_SECONDS = 600.0
DELIVERY_TIMEOUT_SECONDS = 10.0  # for a command that waits for the acknowledgements
logger = logging.getLogger("fedasd.coordinator")


@dataclass
class DeliveryAttempts:
    """The exponential backoff of one revision of a job at one centre."""

    count: int = 0
    last_time: float = 0.0

    def is_due(self, is_acknowledged: bool) -> bool:
        """Return whether the outcome should be sent now."""
        interval = MAX_RETRY_INTERVAL_SECONDS
        if not is_acknowledged:
            interval = min(2**self.count, interval)
        return not self.count or time.monotonic() - self.last_time >= interval


class JobNotifier:
    """The only sender of `Outcome` messages, so that a centre receives a job's changes in order."""

    def __init__(self, server: CoordinatorServer) -> None:
        self._server = server
        self._jobs = JobStore(server.directory)
        self._settled_ids: set[str] = set()  # closed and acknowledged by all, so never reread
        self._attempts: dict[tuple[str, int, str], DeliveryAttempts] = {}

    def start_thread(self) -> None:
        """Send outcomes in a daemon thread until the process exits."""
        threading.Thread(target=self._run_forever, daemon=True).start()

    def _run_forever(self) -> None:
        last_error = ""
        while True:
            time.sleep(POLL_INTERVAL_SECONDS)
            try:
                with suppress(ResumableError):  # the SuperLink is starting or restarting
                    self._send_due_outcomes()
            except Exception as error:
                if str(error) != last_error:
                    logger.error("Failed to send the outcome of a run: %s", error)
                last_error = str(error)

    def _send_due_outcomes(self) -> None:
        jobs = self._jobs.list_jobs(self._settled_ids)
        self._settled_ids |= {
            job.id for job in jobs if job.outcome.is_closed and not job.unnotified_names
        }
        due_jobs = [(job, names) for job in jobs if (names := self._list_due_centres(job))]
        if not due_jobs:
            return
        is_online = self._server.get_connection_status()
        centre_names = {name for _, names in due_jobs for name in names if is_online.get(name)}
        if not centre_names:
            return
        server = self._server
        with open_control_federation(server, centre_names, REPLY_TIMEOUT_SECONDS) as federation:
            for job, names in due_jobs:
                online_names = tuple(name for name in names if name in federation.site_names)
                self._send_outcome(federation, job, online_names)
            # A closed run has released its reservation, which the stored receipts still include.
            if any(job.run_id and job.outcome.is_closed for job, _ in due_jobs):
                receipts = ReceiptStore(server.directory, server.load_cards())
                relay_final_receipts(federation, receipts)

    def _list_due_centres(self, job: Job) -> list[str]:
        names = job.centre_names if job.outcome.state == PAUSED else job.unnotified_names
        return [
            name
            for name in names
            if self._get_attempts(job, name).is_due(name not in job.unnotified_names)
        ]

    def _get_attempts(self, job: Job, centre_name: str) -> DeliveryAttempts:
        return self._attempts.setdefault((job.id, job.revision, centre_name), DeliveryAttempts())

    def _send_outcome(self, federation: Federation, job: Job, names: tuple[str, ...]) -> None:
        for name in names:
            attempts = self._get_attempts(job, name)
            attempts.count, attempts.last_time = attempts.count + 1, time.monotonic()
        replies = federation.broadcast_message(pack_outcome(job), names, collect_all_errors=True)
        with suppress(FedasdError):  # a centre that did not acknowledge stays in `unnotified_names`
            for name, content in replies:
                reply = control_messages.unpack_control_message(content)
                outcome = Outcome(str(reply["state"]), str(reply["reason"]))
                self._jobs.record_acknowledgement(job, name, outcome)


def pack_outcome(job: Job) -> RecordDict:
    """Build the `Outcome` message of `job`."""
    return control_messages.pack_control_message(
        kind=control_messages.OUTCOME,
        run=job.run_id,
        proposal=job.proposal_id,
        study=job.study_digest,
        state=job.outcome.state,
        reason=job.shared_reason,
    )


def wait_for_acknowledgements(server: CoordinatorServer, jobs: list[Job]) -> list[Job]:
    """Wait briefly until the online centres have acknowledged `jobs`, and reload the jobs."""
    store, deadline = JobStore(server.directory), time.monotonic() + DELIVERY_TIMEOUT_SECONDS
    try:
        is_online = server.get_connection_status()
    except ResumableError:
        is_online = {}
    while True:
        jobs = [store.load_job(job.id) for job in jobs]
        is_pending = any(is_online.get(name) for job in jobs for name in job.unnotified_names)
        if not is_pending or time.monotonic() > deadline:
            return jobs
        time.sleep(POLL_INTERVAL_SECONDS / 5)
