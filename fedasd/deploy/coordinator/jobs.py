"""The coordinator's persistent record of each run and its outcome, shared between its processes.

Commands only write the record. `JobNotifier`, in the server's process, sends it to the centres.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from fedasd.deploy.outcome import CANCELLED, FINISHED, OPEN, PAUSED, STOPPED, Outcome
from fedasd.deploy.proposal import Proposal
from fedasd.errors import FedasdError, ResumableError, SiteFailureError
from fedasd.runs.writer import delete_run_state
from fedasd.storage import write_atomically

JOBS_DIRECTORY = "jobs"
INTERRUPTED_REASON = "the coordinator's `run` command was interrupted."


class Job(BaseModel, frozen=True):
    """A run, or the cancellation of a proposal, which has no `run_id`."""

    run_id: str | None
    proposal_id: str | None  # None for a run of [[accept]] entries
    title: str
    centre_names: tuple[str, ...]
    study_digest: str | None = None  # of the first sweep point
    output_directory: Path | None = None
    work_directory: Path | None = None  # the checkpoints, which are deleted when the run is closed
    start_time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    outcome: Outcome = Outcome(OPEN)
    # Sent instead of `outcome.reason`, which may describe one centre's data or the totals.
    shared_reason: str = ""
    unnotified_names: tuple[str, ...] = ()  # the centres that have not acknowledged `outcome`
    revision: int = 0  # incremented with each change of `outcome`

    @property
    def id(self) -> str:
        """The base name of the job's files."""
        return self.run_id or f"proposal-{self.proposal_id}"


class JobStore:
    """The jobs in one coordinator directory. Every change holds one lock across processes."""

    def __init__(self, coordinator_directory: Path) -> None:
        self._directory = coordinator_directory / JOBS_DIRECTORY
        self._directory.mkdir(exist_ok=True)
        self._lock = FileLock(self._directory / "lock")

    def list_jobs(self, excluded_ids: Container[str] = ()) -> list[Job]:
        """List the jobs, oldest first. An open run whose process has died becomes paused."""
        jobs = []
        with self._lock:
            for path in self._directory.glob("*.json"):
                if path.stem not in excluded_ids:
                    job = self.load_job(path.stem)
                    if job.outcome.state == OPEN and not self._has_live_process(job):
                        job = self._set_outcome(job, Outcome(PAUSED, INTERRUPTED_REASON))
                    jobs.append(job)
        return sorted(jobs, key=lambda job: job.start_time)

    def load_job(self, job_id: str) -> Job:
        """Load the current record of an existing job."""
        path = self._get_path(job_id)
        try:
            return Job.model_validate_json(path.read_bytes())
        except ValidationError:
            raise FedasdError(f"{path}: not a valid job record. Restore or delete it.") from None

    def find_run(self, run_id: str) -> Job:
        """Load the run with the user-supplied `run_id`, or raise `FedasdError`."""
        for job in self.list_jobs():
            if job.run_id == run_id:
                return job
        raise FedasdError(
            f"{self._directory.parent}: no run or proposal has the id {run_id}. "
            "`fedasd coordinator runs` and `proposals` list the ids."
        )

    def find_cancellation(self, proposal_id: str | None) -> Job | None:
        """Return the job that cancelled the proposal, if there is one."""
        job_id = f"proposal-{proposal_id}"
        return self.load_job(job_id) if self._get_path(job_id).exists() else None

    @contextmanager
    def track_run(self, job: Job, has_results: Callable[[], bool]) -> Iterator[None]:
        """Record `job` as open during the context, and afterwards record how the context ended.

        Once `has_results` returns True, every error pauses the run, so that none discards them.
        """
        try:
            with self._get_process_lock(job):
                self._open_run(job)
                try:
                    yield
                except BaseException as error:
                    self.require_open_run(job)  # a cancellation explains any error that followed it
                    self._record_error(job, error, has_results())
                    raise
                with self._lock:  # also after a late cancellation, since the results are published
                    self._set_outcome(self.load_job(job.id), Outcome(FINISHED))
        finally:
            self._delete_checkpoints_if_closed(job)

    def require_active_proposal(self, proposal_id: str | None) -> None:
        """Raise `FedasdError` if the proposal has been cancelled."""
        if cancellation := self.find_cancellation(proposal_id):
            raise FedasdError(f"Proposal {proposal_id} cannot run. It was {cancellation.outcome}")

    def require_open_run(self, job: Job) -> None:
        """Raise `FedasdError` if another process has closed the run."""
        outcome = self.load_job(job.id).outcome
        if outcome.is_closed:
            raise FedasdError(f"Run {job.id} cannot continue. It was {outcome}")

    def cancel_run(self, job: Job, reason: str) -> Job:
        """Close the run as cancelled, unless it is already closed, and return its record."""
        with self._lock:
            job = self.load_job(job.id)
            if job.outcome.state == FINISHED:
                raise FedasdError(f"Run {job.id} has finished, so it cannot be cancelled.")
            if not job.outcome.is_closed:
                job = self._set_outcome(job, Outcome(CANCELLED, reason))
        self._delete_checkpoints_if_closed(job)
        return job

    def cancel_proposal(self, proposal: Proposal, reason: str) -> list[Job]:
        """Cancel `proposal` and its runs. Return its unfinished runs, and then its own job."""
        with self._lock:
            runs = [
                job for job in self.list_jobs() if job.run_id and job.proposal_id == proposal.id
            ]
            unfinished_runs = [job for job in runs if job.outcome.state != FINISHED]
            if runs != unfinished_runs and all(job.outcome.is_closed for job in runs):
                raise FedasdError(
                    f"Proposal {proposal.id} has finished, so it cannot be cancelled."
                )
            cancelled_runs = [self.cancel_run(job, reason) for job in unfinished_runs]
            if not (cancellation := self.find_cancellation(proposal.id)):
                job = Job(
                    run_id=None,
                    proposal_id=proposal.id,
                    title=proposal.title,
                    centre_names=tuple(proposal.centres),
                )
                cancellation = self._set_outcome(job, Outcome(CANCELLED, reason))
        return [*cancelled_runs, cancellation]

    def record_acknowledgement(self, job: Job, centre_name: str, centre_outcome: Outcome) -> None:
        """Record a centre's reply to `job.outcome`. Stop a paused run that it has closed."""
        with self._lock:
            current = self.load_job(job.id)
            if current.revision != job.revision:
                return
            if current.outcome.state == PAUSED and centre_outcome.state in (STOPPED, CANCELLED):
                reason = f"{centre_name} closed it: {centre_outcome.reason}"
                self._set_outcome(current, Outcome(STOPPED, reason), _format_stop([centre_name]))
                self._delete_checkpoints_if_closed(current)
            elif centre_name in current.unnotified_names:
                names = tuple(name for name in current.unnotified_names if name != centre_name)
                self._write_job(current.model_copy(update={"unnotified_names": names}))

    def _open_run(self, job: Job) -> None:
        with self._lock:
            self.require_active_proposal(job.proposal_id)
            if not self._get_path(job.id).exists():
                self._write_job(job)
                return
            self.require_open_run(job)
            # The output directory may have been moved since the last attempt.
            paths = {"output_directory": job.output_directory, "work_directory": job.work_directory}
            self._set_outcome(self.load_job(job.id).model_copy(update=paths), Outcome(OPEN))

    def _record_error(self, job: Job, error: BaseException, has_results: bool) -> None:
        """Stop the run if `error` is known to be permanent, and otherwise pause it."""
        is_permanent = isinstance(error, FedasdError) and not isinstance(error, ResumableError)
        if is_permanent and not has_results:
            site_names = error.site_names if isinstance(error, SiteFailureError) else ()
            outcome, shared_reason = Outcome(STOPPED, str(error)), _format_stop(site_names)
        elif isinstance(error, Exception):
            outcome = Outcome(PAUSED, str(error) or type(error).__name__)
            shared_reason = "a centre or the coordinator was unavailable."
        else:
            outcome, shared_reason = Outcome(PAUSED, INTERRUPTED_REASON), INTERRUPTED_REASON
        with self._lock:
            if not (job := self.load_job(job.id)).outcome.is_closed:
                self._set_outcome(job, outcome, shared_reason)

    def _set_outcome(self, job: Job, outcome: Outcome, shared_reason: str | None = None) -> Job:
        changes = {
            "outcome": outcome,
            "shared_reason": outcome.reason if shared_reason is None else shared_reason,
            # The centres learn of a finished run from its `Close` message.
            "unnotified_names": () if outcome.state == FINISHED else job.centre_names,
            "revision": job.revision + 1,
        }
        job = job.model_copy(update=changes)
        self._write_job(job)
        return job

    def _delete_checkpoints_if_closed(self, job: Job) -> None:
        """Delete the totals of a closed run. A live process does that itself when it exits."""
        with self._lock:
            is_closed = self._get_path(job.id).exists() and self.load_job(job.id).outcome.is_closed
            if is_closed and job.work_directory and not self._has_live_process(job):
                delete_run_state(job.work_directory, job.id)

    def _has_live_process(self, job: Job) -> bool:
        try:
            with self._get_process_lock(job).acquire(timeout=0):
                return False
        except Timeout:
            return True

    def _get_process_lock(self, job: Job) -> FileLock:
        """Return the lock that the `run` command holds, and that the OS releases if it dies."""
        return FileLock(self._directory / f"{job.id}.lock")

    def _get_path(self, job_id: str) -> Path:
        return self._directory / f"{job_id}.json"

    def _write_job(self, job: Job) -> None:
        write_atomically(self._get_path(job.id), job.model_dump_json().encode(), durable=True)


def _format_stop(centre_names: Iterable[str]) -> str:
    names = ", ".join(centre_names)
    return f"{names} rejected it." if names else "the analysis failed at the coordinator."
