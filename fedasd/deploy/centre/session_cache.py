"""The sessions that a centre keeps in memory, so that it reads each run's data once."""

from pathlib import Path

from fedasd.deploy.centre import approvals
from fedasd.deploy.centre.run_paths import get_run_directory, is_run_closed
from fedasd.deploy.centre.session import CentreSession, RunInvalidatedError, RunRequest

MAX_SESSION_COUNT = 8


class SessionCache:
    """The latest session of each recent run, while the files that it read are unchanged."""

    def __init__(self, centre_directory: Path) -> None:
        self.centre_directory = centre_directory
        self._sessions: dict[str, CentreSession] = {}  # by run id, least recently used first

    def open_session(
        self, run_id: str, study_digest: str, run_request: RunRequest | None = None
    ) -> CentreSession:
        """Return a session for the current data and settings, or raise `RequestRejectedError`.

        A preflight passes `run_request`, and always rereads the files. A run whose approval no
        longer covers them is closed, which deletes its person-level state.
        """
        run_directory = get_run_directory(self.centre_directory, run_id)
        session = self._sessions.pop(run_id, None)
        approvals.require_open_run(run_directory)
        if (
            session is None
            or run_request
            or session.study_digest != study_digest
            or session.store.snapshot.has_changed()
        ):
            session = None  # frees the previous data before the next is read
            self.evict_closed_runs()
            try:
                session = CentreSession.open_run(
                    self.centre_directory, run_id, study_digest, run_request
                )
            except RunInvalidatedError as error:
                approvals.close_run(run_directory, str(error))
                raise
        self._sessions[run_id] = session
        if len(self._sessions) > MAX_SESSION_COUNT:
            self.evict_run(next(iter(self._sessions)))
        return session

    def evict_run(self, run_id: str) -> None:
        """Drop the session of `run_id`, if there is one."""
        self._sessions.pop(run_id, None)

    def evict_closed_runs(self) -> None:
        """Drop the sessions of closed runs."""
        for run_id, session in list(self._sessions.items()):
            if is_run_closed(session.run_directory):
                self.evict_run(run_id)
