"""A worker subprocess on this machine, which handles requests until its stdin closes.

`multiprocessing` would execute the caller's script again in the worker. loky avoids that, but it
starts two resource-tracker processes that outlive the call. The workers of both survive a killed
parent.
"""

import os
import pickle
import subprocess
import sys
from contextlib import suppress

from fedasd.engines.base import WorkerLostError, handle_request


class SubprocessWorker:
    """A `Worker` in its own session, so that Ctrl-C reaches only the parent, which closes it."""

    def __init__(self) -> None:
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | environment,
            start_new_session=True,
        )

    def send_request(self, request: bytes) -> bytes:
        """Implement `Worker.send_request`."""
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (OSError, ValueError, EOFError, pickle.UnpicklingError):
            raise WorkerLostError("A worker process exited, possibly out of memory.") from None

    def close(self) -> None:
        """Implement `Worker.close`."""
        with suppress(OSError), self._process:
            self._process.kill()


def _serve_requests() -> None:
    reply_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # redirects stdout to stderr, so that a plug-in's output cannot corrupt a reply
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            pickle.dump(handle_request(pickle.load(sys.stdin.buffer)), reply_stream)
            reply_stream.flush()
    os._exit(0)  # does not join the thread of an abandoned sweep point


if __name__ == "__main__":
    _serve_requests()
